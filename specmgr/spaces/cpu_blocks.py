"""CPU spaces that mainly choose the block of results that one thread works on at a time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from specmgr import elements
from specmgr.compiler.config_printer import cpu_config
from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Dispatch, Knobs, tiles
from specmgr.spaces.space import Column, Estimate, Space
from specmgr.spaces.tile_arithmetic import Table, divides, powers_of_two, spread

_BLOCK_ELEMENTS = (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18)
_SQUARE_BLOCKS = (32, 64, 128)
_USUAL_CORES = 8
# Starting a block costs about as much as this many iterations of a simple loop.
_BLOCK_OVERHEAD = 2048


def distribution_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Keep IREE's own config, and vary only how the parallel loops are shared out among threads."""
    op, default = dispatch.op, dispatch.default.knobs
    usual, vector = tiles(default, "distribution"), tiles(default, "vector_common_parallel")
    tilings: list[Knobs] = []
    if len(usual) == len(vector) == len(op.sizes):
        loops = [loop for loop in op.parallel if vector[loop] == 1 and op.sizes[loop] > 1][-2:]
        for sizes in itertools.product(*(powers_of_two(1, min(op.sizes[loop], 64)) for loop in loops)):
            block = dict(enumerate(usual)) | dict(zip(loops, sizes, strict=True))
            tilings.append({**default, "distribution": spread(op, block)})
    config = partial(cpu_config, annotations=dispatch.default.annotations)
    return Space([tiling for tiling in tilings if tiling != default], config, partial(_estimate, op, chip))


def elementwise_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Vary the blocks, and also the vector tile unless a fused op, such as a pack, depends on it."""
    op, default = dispatch.op, dispatch.default.knobs
    if "pipeline" not in default or len(tiles(default, "vector_common_parallel")) != len(op.sizes):
        return distribution_space(dispatch, chip)
    followers = dispatch.default.annotations
    vectors = [tiles(default, "vector_common_parallel")] if followers else _vector_tiles(op, chip)
    tilings: list[Knobs] = []
    for vector in vectors:
        whole = all(divides(op, loop, size) for loop, size in enumerate(vector) if size)
        peels = not whole and default["pipeline"] == "DoubleTilingExpert"
        for block in dict.fromkeys(_blocks(op, vector)):
            tiling = {
                "pipeline": default["pipeline"],
                "distribution": block,
                "vector_common_parallel": vector,
            }
            tilings.append({**tiling, "peel": 1} if peels else tiling)
    return Space(tilings, partial(cpu_config, annotations=followers), partial(_estimate, op, chip))


def balance(table: Table, op: Op, chip: Chip) -> Column:
    """Return the share of the cores that is busy, on average, while the blocks are worked through."""
    blocks, cores = table.count("distribution", op.parallel), chip.compute_units or _USUAL_CORES
    busy: Column = blocks / (np.ceil(blocks / cores) * cores)
    return busy


def _contiguous_loops(op: Op) -> list[int]:
    """Return the loop along which the result is contiguous, and for a transposition, that of an input too."""
    innermost = (
        next((dim[-1] for dim in reversed(operand.loops) if dim and op.sizes[dim[-1]] > 1), None)
        for operand in reversed(op.operands)
        if len(operand.loops) == len(op.sizes)
    )
    return list(dict.fromkeys(loop for loop in innermost if loop is not None))[:2] or [len(op.sizes) - 1]


def _vector_tiles(op: Op, chip: Chip) -> list[tuple[int, ...]]:
    lanes = max(chip.vector_bytes * 8 // max(elements.bits(operand.element) for operand in op.operands), 2)
    columns, *rows = _contiguous_loops(op)
    widths = {min(width, op.sizes[columns]) for width in (lanes // 2, lanes, 2 * lanes, 4 * lanes)}
    heights = [height for height in (1, 4, 8, 16) if height == 1 or (rows and divides(op, rows[0], height))]
    return [
        spread(op, {columns: width, **dict.fromkeys(rows, height)}, parallel=1)
        for width, height in itertools.product(sorted(widths), heights)
        if width * height <= 16 * lanes
    ]


def _blocks(op: Op, vector: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield blocks of whole rows, and for a transposition, square ones that keep both sides in the cache."""
    contiguous = _contiguous_loops(op)
    for count in _BLOCK_ELEMENTS:
        yield _filled(op, vector, count, {})
    for side in _SQUARE_BLOCKS if len(contiguous) > 1 else ():
        yield _filled(op, vector, side * side, dict.fromkeys(contiguous, side))


def _filled(op: Op, vector: Sequence[int], count: int, fixed: Mapping[int, int]) -> tuple[int, ...]:
    """Make a block of about `count` elements, in whole vector tiles, from the innermost loop outwards."""
    block: dict[int, int] = {}
    for loop in dict.fromkeys([*fixed, *reversed(range(len(op.sizes)))]):
        wanted = min(fixed.get(loop) or max(count // math.prod(block.values()), 1), op.sizes[loop])
        step = max(vector[loop], 1)
        block[loop] = -(-wanted // step) * step
    return spread(op, block)


def _estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    block, vector = (table.product(name, op.parallel) for name in ("distribution", "vector_common_parallel"))
    busy = balance(table, op, chip)
    iterations = math.prod(op.sizes) / table.count("distribution", op.parallel)
    cost = (1 + _BLOCK_OVERHEAD / iterations) * (1 + 2 / vector) / busy
    return Estimate(cost, {"block": block, "vector": vector, "balance": busy})
