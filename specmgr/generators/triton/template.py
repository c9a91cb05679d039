"""What a template is: one way to write a kernel for a graph, with its tilings and what each asks of a chip."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from specmgr.core import elements
from specmgr.core.graph import Graph, Nest
from specmgr.core.index import Index, volume
from specmgr.core.records import Knobs
from specmgr.generators.triton.writer import Kernel
from specmgr.iree.target import Chip
from specmgr.search.space import Choices, powers_of_two


class Usage(NamedTuple):
    """One tiling's row of a `gpu_model.Demand`."""

    workgroups: float
    threads: float
    registers: float
    shared_bytes: float
    steps: float
    busy_cycles: float


class Setting:
    """The chip and the dynamic sizes that a graph is tuned for. Each of a space's tilings asks it the same things."""

    def __init__(self, graph: Graph, chip: Chip, sizes: Mapping[str, int]) -> None:
        self.graph, self.chip, self._sizes = graph, chip, {**sizes, **graph.parts.first_lengths}
        self._counts: dict[tuple[Index, ...], int] = {}
        # Of a table or a cache, no more is touched than the loops have points.
        most = max((self.count(nest.sizes) for nest in graph.nests), default=math.inf)
        self.moved_bytes = sum(
            elements.size_bytes(one.element, int(min(self.count(one.shape) / graph.parts.total, most)))
            for one in graph.buffers
        )

    def count(self, sizes: Iterable[Index]) -> int:
        """Return the product of some sizes."""
        if (key := tuple(sizes)) not in self._counts:
            self._counts[key] = max(volume(key).where(self._sizes).constant or 0, 1)
        return self._counts[key]

    def count_loops(self, nest: Nest, loops: Iterable[int]) -> int:
        return self.count(nest.sizes[loop] for loop in loops)

    def threads(self, knobs: Knobs) -> int:
        return number(knobs, "warps") * self.graph.target.subgroup_size


class Template(Protocol):
    """If it does not fit its graph, making it or writing its `simplest` kernel raises `InexpressibleError`."""

    name: str
    simplest: Knobs

    def __init__(self, graph: Graph) -> None: ...

    def write(self, knobs: Knobs) -> Kernel: ...

    def tilings(self, setting: Setting) -> Iterator[Knobs]:
        """Yield knobs with a `block` and `warps`. Those that do not fit the chip are dropped later."""

    def fine(self, setting: Setting, tiling: Knobs) -> Choices: ...

    def usage(self, setting: Setting, knobs: Knobs) -> Usage: ...


def number(knobs: Knobs, name: str, usual: int = 0) -> int:
    value = knobs.get(name, usual)
    assert isinstance(value, int)
    return value


def covering(size: int) -> int:
    """Return the least power of two that is no smaller, since Triton's tiles can have no other length."""
    return 1 << (size - 1).bit_length()


def lengths(size: int, least: int, most: int) -> list[int]:
    """Return the powers of two between two bounds, but none that is more than a dimension of this size needs."""
    return powers_of_two(least, max(min(covering(size), most), least))


def ceil_div(size: int, length: int) -> int:
    return -(-size // length)
