"""Elementwise ops, and all tilings in which each thread owns a few results and reads its inputs from memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from specmgr.core import elements
from specmgr.core.ops import GATHER, SCATTER, Op
from specmgr.core.records import Config, Dispatch, Knobs, tiles
from specmgr.generators import gpu_model
from specmgr.generators.iree.tiles import Table, divides, fits, gpu_knobs, spread
from specmgr.iree.knobs import buffer_copy_config, gpu_config
from specmgr.iree.target import Chip
from specmgr.search.space import Column, Estimate, Space, powers_of_two

LARGEST_BLOCK = 8192

_VECTORS = (1, 2, 4, 8, 16)
_STEPS = (1, 2, 3, 4, 8, 16)
_ODD_COUNTS = (3, 6, 12, 24, 48, 96, 192, 384, 768)


def space(
    op: Op, chip: Chip, points: Iterable[Knobs], config: Callable[[Knobs], Config] = gpu_config
) -> Space:
    return Space(list(points), config, partial(_estimate, op, chip))


def elementwise_space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    tilings = block_tilings(op, chip)
    if not op.operands[-1].type.startswith("memref"):
        return space(op, chip, tilings)
    # A copy between slices is on buffers already. It has a pipeline of its own, with no thread tiles.
    flat = (tiling for tiling in tilings if max(tiles(tiling, "thread")[:-1], default=1) == 1)
    return space(op, chip, ({**tiling, "pipeline": "Distribute"} for tiling in flat), buffer_copy_config)


def other_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Build the space of a gather, a scatter, a sort or a scan.

    One thread goes through a whole row of a sort or a scan, and through the whole batch of a scatter whose indices
    may repeat. A config then only distributes the other loops.
    """
    op = dispatch.op
    if op.name not in (GATHER, SCATTER):
        return space(op, chip, whole_row_tilings(op, chip))
    is_shared = any(op.sizes[loop] > 1 or op.dynamic[loop] for loop in op.parallel)
    return space(op, chip, _blocks(op, chip) if is_shared else ())


def block_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield every block, with every step through the reduction loop that suits it."""
    for tiling in _blocks(op, chip):
        if not op.reductions:
            yield tiling
            continue
        last, each = op.reductions[-1], max(tiles(tiling, "thread"))
        for step in _STEPS:
            if ((op.dynamic[last] and step != 3) or divides(op, last, step)) and step * each <= 64:
                yield {**tiling, "reduction": spread(op, {last: step}, reduction=1)}


def whole_row_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield tilings in which each thread goes through one whole row. With more, IREE would unroll them all."""
    return (tiling for tiling in _blocks(op, chip) if max(tiles(tiling, "thread")) <= 1)


def _blocks(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield blocks along the innermost parallel loop, and 2-D blocks with one more. No reduction loop is tiled."""
    loops = [loop for loop in op.parallel if op.sizes[loop] > 1 or op.dynamic[loop]] or list(op.parallel)
    if not loops:
        yield from _for_each_subgroup_size(op, chip, {}, {}, 1)
        return
    # In a transposition, an input is contiguous along another loop than the result is.
    contiguous = [loop for operand in reversed(op.operands) for dim in operand.loops[-1:] for loop in dim]
    inner = next((loop for loop in contiguous if loop in loops), loops[-1])
    others = [loop for loop in dict.fromkeys([*contiguous, *reversed(loops)]) if loop in {*loops} - {inner}]
    counts = [*powers_of_two(1, chip.max_threads), *_ODD_COUNTS]
    vectors = (vector for vector in _VECTORS if divides(op, inner, vector))
    along = [(vector, count) for vector in vectors for count in counts if fits(op, inner, vector * count)]
    across: list[tuple[dict[int, int], dict[int, int], int]] = [({}, {}, 1)]
    for loop, each, count in itertools.product(others[:2], (1, 2, 4), powers_of_two(1, 256)):
        if each * count > 1 and fits(op, loop, each * count) and divides(op, loop, each):
            across.append(({loop: each * count}, {loop: each}, count))
    widest = max(count for _, count in along) * max(count for _, _, count in across)
    for (vector, count), (block, each_across, rows) in itertools.product(along, across):
        threads, size = count * rows, vector * count * max(block.values(), default=1)
        coalesced = vector * count >= min(16, op.sizes[inner] // 2)
        small = size <= min(LARGEST_BLOCK, 32 * threads)
        if coalesced and small and min(32, widest) <= threads <= chip.max_threads:
            workgroup, thread = {inner: vector * count, **block}, {inner: vector, **each_across}
            yield from _for_each_subgroup_size(op, chip, workgroup, thread, threads)


def _estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    """Estimate these tilings, and also reductions that are split among threads."""
    table = Table(op, points)
    threads = table.number("threads", 1)
    step = table.product("reduction", op.reductions) * table.product("partial_reduction", op.reductions)
    steps = table.count("reduction", op.reductions) * table.count("partial_reduction", op.reductions)
    block = table.product("workgroup", op.parallel)
    each = np.maximum(block * step / threads, 1)
    sizes = np.maximum.reduce([table.tiles(name) for name in ("workgroup", "reduction", "partial_reduction")])
    vectors = np.maximum(table.tiles("thread"), table.tiles("reduction"))
    busy: Column = np.zeros(len(points))
    for operand in op.operands:
        loops = sorted({loop for dim in operand.loops for loop in dim})
        if not loops or not operand.loops[-1]:
            continue
        width, inner = elements.bits(operand.element) / 8, operand.loops[-1][-1]
        moved = np.maximum(sizes[:, loops], 1).prod(axis=1) * width
        wasted = np.maximum(gpu_model.CACHE_LINE_BYTES / (np.maximum(sizes[:, inner], 1) * width), 1) ** 0.5
        narrow = 1 + 1 / np.clip(vectors[:, inner] * width, 1, 16)
        busy += moved * wasted * narrow * (steps if set(loops) & set(op.reductions) else 1)
    split = table.has("partial_reduction")
    demand = gpu_model.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=gpu_model.BASE_REGISTERS + each * max(len(op.operands) - 1, 1),
        shared_bytes=np.zeros(len(points)),
        steps=steps + split * np.log2(threads) / 8,
        busy_cycles=busy / gpu_model.GLOBAL_BYTES_PER_CYCLE + split * threads / 8,
    )
    vector = np.maximum(vectors, 1).max(axis=1, initial=1)
    return gpu_model.estimate(chip, demand, block=block, step=step, each=each, vector=vector)


def _for_each_subgroup_size(
    op: Op, chip: Chip, workgroup: dict[int, int], thread: dict[int, int], threads: int
) -> Iterator[Knobs]:
    for subgroup_size in chip.subgroup_sizes:
        yield {
            **gpu_knobs("TileAndFuse", -(-threads // subgroup_size) * subgroup_size, subgroup_size),
            "workgroup": spread(op, workgroup, parallel=1),
            "thread": spread(op, thread, parallel=1),
        }
