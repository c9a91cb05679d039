"""Find the sliding window of a pool or a depthwise convolution. Neighbours that one lane computes share its loads."""

from collections.abc import Collection
from dataclasses import dataclass

from specmgr.core import graph
from specmgr.core.graph import Nest
from specmgr.generators.triton.axes import Axes, Axis

_MOST_UNROLLED, _WIDEST = 8, 11
# A lane usually reads this many elements in one load.
_VECTOR_LENGTH = 2
# What one term of a warp costs a compute unit, with its conversions.
_TERM_CYCLES = 0.5


@dataclass(frozen=True)
class Window:
    """A reduction's `loop`, which slides along an `axis` of the results that has this `length`."""

    nest: Nest
    loop: int
    width: int
    axis: Axis
    length: int

    @property
    def unrolls(self) -> list[int]:
        """How many neighbours a lane may compute. They divide the axis, so that none needs a mask."""
        return [1, *[count for count in range(2, _MOST_UNROLLED + 1) if not self.length % count][-2:]]

    def cycles_per_term(self, unroll: int, each: float, lanes: int, run: int) -> float:
        """Estimate a warp's time for one term of its results, by the cache lines that it reads.

        A lane has `each` groups of neighbours, and `run` contiguous elements of the input are in the tile.
        """
        nest, across = self.nest, min(run, lanes)
        along, contiguous = (
            graph.dimensions_in(nest.maps[0][-1:]),
            lanes / across * max(each / _VECTOR_LENGTH, 1),
        )
        lines = contiguous * (self.width + unroll - 1) / self.width
        for weights in range(1, nest.inputs):
            strided = graph.dimensions_in(nest.maps[weights][:-1]) & along & set(nest.parallel)
            lines += across * each if strided else contiguous
        return max(lines, unroll * each * _TERM_CYCLES)


def find_window(nest: Nest, axes: Axes, among: Collection[Axis]) -> Window | None:
    """Find the innermost of these axes along which a window slides, unless the input is contiguous along it."""
    for result in reversed(nest.maps[0][:-1]):
        loops = graph.dimensions_in([result])
        match list(loops & set(nest.parallel)), list(loops & set(nest.reductions)):
            case [outer], [inner] if (axis := axes.of_loop(nest, outer)) in among:
                width, length = nest.sizes[inner].constant, nest.sizes[outer].constant
                if width and length and 1 < width <= _WIDEST:
                    return Window(nest, inner, width, axis, length)
    return None
