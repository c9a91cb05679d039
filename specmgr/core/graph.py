"""What a dispatch computes, as an expression graph that needs no MLIR. A generator of kernels works from this.

Nodes are compared by identity. An index map is a tuple of `Index` in the names that `coordinates` gives.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from specmgr.core.index import Index, volume

Indices: TypeAlias = tuple[Index, ...]


class InexpressibleError(Exception):
    """A dispatch has no graph, or no kernel. The message says why, as a clause."""


def coordinates(count: int) -> Indices:
    return tuple(Index.of(f"d{number}") for number in range(count))


def mapped(index_map: Sequence[Index], point: Sequence[Index]) -> Indices:
    values = dict(zip(map(str, coordinates(len(point))), point, strict=True))
    return tuple(result.where(values) for result in index_map)


def dimensions_in(index_map: Sequence[Index]) -> frozenset[int]:
    return frozenset(int(name[1:]) for result in index_map for name in result.names if name.startswith("d"))


@dataclass(frozen=True, eq=False)
class Scalar:
    """One value. The type `index` counts as `i64`."""

    element: str


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array of elements. Its sizes may name the dispatch's dynamic sizes."""

    element: str
    shape: Indices


@dataclass(frozen=True, eq=False)
class Constant(Scalar):
    """A number. That of an integer type is signed."""

    value: float


@dataclass(frozen=True, eq=False)
class Parameter(Scalar):
    """A dynamic size, a push constant, or a name of `Parts`."""

    name: str


@dataclass(frozen=True, eq=False)
class Argument(Scalar):
    """In the body of a loop nest, the current element of one of its operands."""

    operand: int


@dataclass(frozen=True, eq=False)
class LoopIndex(Scalar):
    """In the body of a loop nest, the current index of one of its loops."""

    loop: int


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """An op of `arith` or `math`, by its name within the dialect."""

    name: str
    inputs: tuple[Scalar, ...]
    predicate: int = 0


@dataclass(frozen=True, eq=False)
class Affine(Scalar):
    """An `affine.apply`. In its expression, `d0` is the first input, `d1` the second, and so on."""

    expression: Index
    inputs: tuple[Scalar, ...]


@dataclass(frozen=True, eq=False)
class Extract(Scalar):
    """The element of a tensor at computed indices."""

    tensor: Tensor
    inputs: tuple[Scalar, ...]


@dataclass(frozen=True, eq=False)
class Buffer(Tensor):
    """A contiguous part of a binding."""

    name: str
    alignment_bytes: int
    written: bool
    type: str
    """As MLIR prints it."""


@dataclass(frozen=True, eq=False)
class View(Tensor):
    """A slice or a reshape."""

    source: Tensor
    index_map: Indices
    offsets: tuple[Scalar, ...] = ()
    """Offsets that are computed at run time. In `index_map`, they are the coordinates after the view's own."""


@dataclass(frozen=True, eq=False)
class Pad(Tensor):
    """A tensor with `fill` around it, `low` elements deep before each dimension."""

    source: Tensor
    low: Indices
    fill: Scalar


@dataclass(frozen=True, eq=False)
class Splat(Tensor):
    """A tensor whose elements are all the same. One whose elements are undefined counts as zeros."""

    fill: Scalar


@dataclass(frozen=True, eq=False)
class Nest:
    """A loop nest. Its last operands are the initial values of its results."""

    kind: Literal["generic", "attention"]
    sizes: Indices
    operands: tuple[Tensor, ...]
    maps: tuple[Indices, ...]
    outputs: int
    yields: tuple[Scalar, ...] = ()

    @property
    def inputs(self) -> int:
        return len(self.operands) - self.outputs

    def results(self) -> list["Result"]:
        return [Result(one.element, one.shape, self, n) for n, one in enumerate(self.operands[self.inputs :])]

    def loops_of(self, operand: int) -> frozenset[int]:
        return self._loops[operand]

    def size_of(self, loops: Iterable[int]) -> Index:
        return volume(self.sizes[loop] for loop in loops)

    @functools.cached_property
    def _loops(self) -> list[frozenset[int]]:
        return list(map(dimensions_in, self.maps))

    @functools.cached_property
    def parallel(self) -> list[int]:
        return sorted(self.loops_of(self.inputs))

    @functools.cached_property
    def reductions(self) -> list[int]:
        return sorted(set(range(len(self.sizes))) - self.loops_of(self.inputs))


@dataclass(frozen=True, eq=False)
class Result(Tensor):
    """One of the results of a loop nest."""

    nest: Nest
    number: int


@dataclass(frozen=True, eq=False)
class Scatter:
    """Where each element of a stored value goes. These tensors have the shape of that value."""

    place: tuple[Tensor, ...]
    """One for each dimension of the destination."""
    mask: Tensor | None
    combiner: str | None
    """Where places may repeat, the op of `arith` that combines an element with what is there already."""


@dataclass(frozen=True, eq=False)
class Store:
    """The writing of one of a dispatch's results."""

    value: Tensor
    destination: Tensor
    """A `Buffer`, or a `View` of one."""
    type: str
    """That of the tensor which the op stores, or of the memref which a copy fills, as MLIR prints it."""
    dynamic_sizes: Indices
    """The sizes that this type leaves open."""
    scatter: Scatter | None = None
    copies_to: str | None = None
    """For a copy between buffers, the memory space of its destination."""


@dataclass(frozen=True)
class GpuTarget:
    """What a dispatch is compiled for."""

    attribute: str
    arch: str
    features: str
    subgroup_size: int
    shared_memory_bytes: int

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's matrix instruction for a group of warps."""
        return self.arch == "sm_90a"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


@dataclass(frozen=True)
class Parts:
    """How a reduction is split. A graph is then that of one part, and its sizes and offsets may use these names."""

    counts: Mapping[str, int] = field(default_factory=dict)
    """For each loop that is split, the name of the part's number, and how many parts there are."""
    lengths: Mapping[str, Indices] = field(default_factory=dict)
    """The sizes that are smaller in the last part. Each is the least of some others."""

    @property
    def total(self) -> int:
        return math.prod(self.counts.values())

    @property
    def first_lengths(self) -> dict[str, int]:
        first = dict.fromkeys(self.counts, 0)
        return {
            name: min(one.where(first).constant or 0 for one in own) for name, own in self.lengths.items()
        }


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole dispatch. Its buffers, sizes and constants are each in the order of their ops in the function."""

    nests: tuple[Nest, ...]
    stores: tuple[Store, ...]
    buffers: tuple[Buffer, ...]
    in_place: bool
    """Whether it reads a buffer that it also writes."""
    sizes: Mapping[str, tuple[int, int]]
    """By name, each dynamic size's place in the workload, and what it is known to be a multiple of."""
    constants: tuple[str, ...]
    """The names of all the push constants, if any of them is computed with."""
    rounds_to_integers: bool
    """Whether it rounds floats to whole numbers, so that the last bit of a quotient can matter."""
    compute_ops: int
    parts: Parts
    target: GpuTarget
    text: str
    """The module around the function, as a spec sees it."""

    @property
    def reducing(self) -> list[Nest]:
        return [nest for nest in self.nests if nest.reductions]


def nests_of(stores: Iterable[Store]) -> tuple[Nest, ...]:
    """Return the nests that some stores are computed by, each after those that it reads."""
    seen: set[Tensor | Scalar] = set()
    found: dict[Nest, None] = {}

    def visit(*nodes: Tensor | Scalar) -> None:
        for node in (node for node in nodes if node not in seen):
            seen.add(node)
            match node:
                case Result():
                    visit(*node.nest.operands, *node.nest.yields)
                    found[node.nest] = None
                case View():
                    visit(node.source, *node.offsets)
                case Pad():
                    visit(node.source, node.fill)
                case Splat():
                    visit(node.fill)
                case Extract():
                    visit(node.tensor, *node.inputs)
                case Scalar():
                    visit(*inputs_of(node))

    for store in stores:
        visit(store.value, store.destination)
    return tuple(found)


def scalars_in(root: Scalar) -> list[Scalar]:
    """Return a value and all the values of its body that it is computed from."""
    found = [root]
    for node in found:
        found += [one for one in dict.fromkeys(inputs_of(node)) if one not in found]
    return found


def inputs_of(node: Scalar) -> tuple[Scalar, ...]:
    return node.inputs if isinstance(node, Apply | Affine | Extract) else ()
