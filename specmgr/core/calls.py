"""Records that say how a model is called: its arguments, their values and sizes, and its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:  # `specmgr --help` imports this file, and should not wait for NumPy.
    from numpy.typing import NDArray

ASSUMED_SIZES = (128, 32, 8, 2, 1)
"""Where nothing has to run, a dynamic size is taken to be the first of these that the model accepts."""

SCOPE = "model"
"""That of an imported model's weights."""

OWN_FUNCTIONS = "__specmgr_"
"""How the names start of the functions that a model with state is given. IREE's tools pass over such names."""
READ = f"{OWN_FUNCTIONS}read$"
"""With a global's name after it, this function returns a copy of that global."""
WAIT, GET, SET, BUFFERS = (OWN_FUNCTIONS + name for name in ("wait", "get", "set", "buffers"))
"""`WAIT` returns once the globals have been written. `GET` returns the values and handles that `SET` takes back,
and `BUFFERS` returns the memory that calls may write."""

_RUNTIME_FUNCTIONS = ("__init", "__deinit")


def twin_name(function: str) -> str:
    """Name the asynchronous twin that an imported function has."""
    return f"{function}$async"


def user_functions(public: Sequence[str]) -> list[str]:
    """Leave out of a module's public functions the asynchronous twins that imported ones have, IREE's own and ours."""
    others = {*_RUNTIME_FUNCTIONS, *map(twin_name, public)}
    return [name for name in public if name not in others and not name.startswith(OWN_FUNCTIONS)]


@dataclass(frozen=True)
class Argument:
    """A function's argument. Its shape is None for a scalar, and -1 in it marks a dynamic size."""

    element: str
    shape: tuple[int, ...] | None
    used: bool = True
    storage: bool = False
    """Whether it is a bare buffer, as for an output that the caller provides."""
    updated: bool = False
    """Whether the function updates it in place."""

    @property
    def dynamic(self) -> bool:
        return self.shape is not None and -1 in self.shape

    def __str__(self) -> str:
        return "x".join([*("?" if size < 0 else str(size) for size in self.shape or ()), self.element])


@dataclass(frozen=True)
class Input:
    """A value for an argument. With no data it is filled at random."""

    element: str
    shape: tuple[int, ...] | None
    data: "NDArray[Any] | None" = field(default=None, repr=False, compare=False)
    storage: bool = False
    given: bool = field(default=False, compare=False)
    """Whether its data is the user's."""
    updated: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Call:
    """One call of a model's function."""

    function: str
    inputs: tuple[Input, ...]
    repeats: int = field(default=1, compare=False)
    """How many times it counts in a run of the model. It is made only once."""


Request: TypeAlias = tuple[Call, ...]
"""The calls of one run of a model, in order. The first starts from the model's initial state, and each of the others
from the state that the one before it leaves."""


@dataclass(frozen=True)
class Slot:
    """Where a request leaves one of its outputs: in a call's result or updated argument, or at its end in a global."""

    kind: Literal["result", "argument", "global"]
    name: str
    """The name of the call's function, or of the global."""
    call: int = 0
    """The call's place in the request."""
    number: int = 0

    def __str__(self) -> str:
        return (
            f"the global @{self.name}"
            if self.kind == "global"
            else f"{self.kind} {self.number} of @{self.name}"
        )


@dataclass(frozen=True)
class StateCopy:
    """A copy that a call makes of the model's state, outside of any kernel."""

    function: str
    repeats: int
    argument: int | None
    """The position of the updated argument that it copies, or None for a global."""
    size_bytes: int


@dataclass(frozen=True)
class Size:
    """A request to a dynamic model at one of the sizes that it is tuned for."""

    at: str
    """The shapes of its dynamic arguments, as `--at` spells them."""
    weight: float
    """Its share of the model's runs."""
    request: Request


@dataclass(frozen=True)
class SizeUse:
    """How a run of a dynamic model at one size launches a dispatch."""

    at: str
    launch: int
    """An index into the dispatch's launches."""
    calls: int
    tuned: bool = True
    """False for a size that only shows how a winner does beyond the one that it was tuned for."""


@dataclass(frozen=True)
class SizeRange:
    """The sizes that one dimension may have."""

    low: int = 0
    high: int | None = None
    multiple: int = 1

    def __and__(self, other: "SizeRange") -> "SizeRange":
        high = min((end for end in (self.high, other.high) if end is not None), default=None)
        return SizeRange(max(self.low, other.low), high, math.lcm(self.multiple, other.multiple))

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= (size if self.high is None else self.high) and size % self.multiple == 0

    @classmethod
    def around(cls, ranges: Sequence["SizeRange"]) -> "SizeRange":
        """Return the narrowest range that holds all of these."""
        highs = [own.high for own in ranges if own.high is not None]
        high = max(highs) if len(highs) == len(ranges) else None
        return cls(min(own.low for own in ranges), high, math.gcd(*(own.multiple for own in ranges)))


@dataclass(frozen=True)
class Parameter:
    """A weight that the model loads by name."""

    scope: str
    key: str
    element: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """Where in a model a dispatch comes from."""

    source: str | None = None
    """The place of its op, as `file:line`."""
    node: str | None = None
    """The name that the model gives the op, as ONNX does its nodes."""
    weights: tuple[str, ...] = ()
    """The names of the weights that its launches read."""
