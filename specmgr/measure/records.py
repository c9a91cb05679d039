"""The records that pass to and from a runner. Its workers import these, and need not load the compiler."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any, TypeVar

from specmgr.bench import Timing
from specmgr.core import stats
from specmgr.core.agreement import ExpectedOutput
from specmgr.core.calls import Parameter, Request, Slot
from specmgr.core.records import Backend, Config, Status, Trial
from specmgr.core.stats import Rounds
from specmgr.results import ReferenceName

_Output = TypeVar("_Output")


@dataclass(frozen=True)
class Failure:
    """Why a candidate, or a whole model, did not compile or run."""

    status: Status
    message: str
    limit_s: float | None = None
    transient: bool = False
    """Whether the machine or specmgr may be at fault, and not the config."""

    def trial(self, dispatch: str, config: Config, **details: Any) -> Trial:
        return Trial(dispatch, config, **(asdict(self) | details))


@dataclass(frozen=True)
class RunSettings:
    """How a runner times."""

    backend: Backend
    timing: Timing
    timeout_s: float | None = None
    """For one launch. By default it is 3 s plus ten times the default config's time."""


@dataclass(frozen=True)
class RaceEntry:
    """One contestant's samples from each round of a race, or why it did not start."""

    rounds: Rounds = ()
    failure: Failure | None = None
    bank_conflicts: float | None = None


@dataclass(frozen=True)
class Race:
    """The result of timing several artifacts of one dispatch in turns."""

    entries: tuple[RaceEntry, ...]
    """The default first."""
    drift: float | None = None
    """The default's time after the race over its time before."""
    finite: bool = True
    """Whether enough of the default's outputs are finite for a comparison with them to show faults."""


@dataclass(frozen=True)
class DispatchOutputs:
    """The outputs of a launch on another device."""

    outputs: tuple[tuple[bytes, ...], ...] = field(repr=False)
    """Each in pieces."""
    positive: bool
    """Whether it took the inputs that have no negative value."""


@dataclass(frozen=True)
class CompiledModel:
    """The result of compiling a whole model."""

    vmfb: bytes | None = field(repr=False)
    fault: str | None
    """Why it did not compile, or which dispatch did not get the config that it was meant to."""
    elapsed_s: float = 0.0
    cubins: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)
    """Its PTX, assembled for the device that is to race it. The module that is delivered keeps the PTX."""


MOST_TAMENESS = 3
"""See `devices/model_data.py`."""


@dataclass(frozen=True)
class ModelOutputs:
    """The outputs of a whole model, from a reference that does not depend on the build."""

    reference: ReferenceName
    by_request: Mapping[Request, Mapping[Slot, ExpectedOutput]]
    tameness: int


def telling(outputs: Mapping[Slot, _Output]) -> list[_Output]:
    """Return the outputs that have to be able to show a fault: the results, or else the state that is left."""
    return [output for slot, output in outputs.items() if slot.kind == "result"] or list(outputs.values())


class Weakness(enum.StrEnum):
    """Why a comparison of a model's outputs could not show a fault."""

    NO_OUTPUTS = "the model returns nothing"
    NOT_FINITE = "the model's outputs are not finite"
    UNSTABLE = "the model's outputs are random, all zero, or swamped by rounding errors"


@dataclass(frozen=True)
class ModelJob:
    """Compiled models to compare and race, and how to call them."""

    modules: tuple[bytes, ...] = field(repr=False)
    """The baseline's vmfb, and then each contestant's."""
    requests: tuple[Request, ...]
    other_requests: tuple[Request, ...]
    parameters: tuple[Parameter, ...]
    parameter_files: tuple[tuple[str, str], ...]
    tolerance: float
    """Of one dispatch. Rounding errors grow from layer to layer, so the model is allowed more."""
    timed: bool = True
    time_s: float = math.inf
    """How long all of it may take. The race is cut short to fit, down to one round."""
    weights: tuple[float, ...] = ()
    """Each request's share of the runs. With these, each call is timed by itself, and counts by its repeats."""
    tameness: int = 0
    expected: ModelOutputs | None = field(default=None, compare=False, repr=False)
    """What each module has to agree with, besides the first."""
    roundoff: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class ModelRace:
    """The result of comparing and timing whole models. The first is what the others are compared with."""

    faults: tuple[Failure | None, ...]
    """How each failed, or differed from the first."""
    rounds: Sequence[Rounds] = ()
    """Each one's, if the race was timed. One that has a fault has none."""
    drift: float | None = None
    weakness: Weakness | None = None
    """Of the first one's outputs."""
    by_size: Sequence[Sequence[Rounds]] = ()
    """For a job with weights, each one's rounds at each size."""
    by_call: Sequence[Sequence[Rounds]] = ()
    """The same for one call of each of a request's functions, as a mean over the sizes."""
    crash: Failure | None = None
    """What ended the timing, after each had run once. Any of them may be to blame."""

    def part(self, rounds: Sequence[Rounds]) -> "ModelRace":
        """Return the race at one size, or of one call."""
        return replace(self, rounds=rounds, by_size=(), by_call=())

    def compare(self, index: int, to: int = 0) -> stats.Comparison:
        before, after = (stats.medians(self.rounds[own]) for own in (to, index))
        return stats.compare(before, after, stats.MODEL_MARGIN)

    def time_us(self, index: int) -> float:
        """Return a model's time such that its ratio to the first's is its speedup."""
        return median(stats.medians(self.rounds[0])) / self.compare(index).speedup

    def loses_at_a_size(self, index: int) -> bool:
        return any(stats.is_slower_at_a_size(size[0], size[index]) for size in self.by_size)
