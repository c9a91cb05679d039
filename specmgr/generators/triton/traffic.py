"""Estimate how well a tile's loads use the memory's bandwidth."""

import functools
from collections.abc import Mapping

from specmgr.core import elements, graph
from specmgr.core.graph import Nest
from specmgr.generators.triton.writer import VECTOR_BYTES

# Memory is read in sectors of this size.
_SECTOR_BYTES = 32
# With more elements for each thread, fewer warps are left to wait for memory side by side.
_USUAL_PER_THREAD = 8


def waste(nest: Nest, runs: Mapping[int, int], per_thread: float) -> float:
    """Return how many times longer a nest's widest operand takes to read than it could.

    `runs` has how many consecutive indices of each loop are in a tile, where that is more than one.
    """
    size, inner = _widest(nest)
    run = max((runs.get(loop, 1) for loop in inner), default=1)
    return slowdown(run, per_thread, size)


def slowdown(run: int, per_thread: float, element_bytes: float) -> float:
    """Return how many times longer a tensor takes to read than it could, in runs of so many contiguous elements."""
    scattered = max(_SECTOR_BYTES / (run * element_bytes), 1)
    narrow = max(VECTOR_BYTES / (min(run, per_thread) * element_bytes), 1)
    return float(scattered * (narrow * max(per_thread / _USUAL_PER_THREAD, 1)) ** 0.25)


@functools.lru_cache(256)
def term_bytes(nest: Nest) -> float:
    """Return how much a reduction reads for one term."""
    varying = (one for one in range(nest.inputs) if nest.loops_of(one) & set(nest.reductions))
    return sum(elements.bits(nest.operands[one].element) for one in varying) / 8


def widest_operand(nest: Nest) -> int:
    return max(range(len(nest.operands)), key=lambda operand: len(nest.loops_of(operand)))


@functools.lru_cache(256)
def _widest(nest: Nest) -> tuple[float, frozenset[int]]:
    """Return the bytes of an element of the widest operand, and the loops of its last dimension."""
    widest = widest_operand(nest)
    return elements.bits(nest.operands[widest].element) / 8, graph.dimensions_in(nest.maps[widest][-1:])
