"""Contractions, convolutions and reductions on the CPU: tiles for threads, and tiles for vector registers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from specmgr import elements
from specmgr.compiler.config_printer import cpu_config, cpu_lowering
from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Annotation, Config, Dispatch, Knobs, tiles
from specmgr.spaces.cpu_blocks import balance
from specmgr.spaces.space import Column, Estimate, Space
from specmgr.spaces.tile_arithmetic import Table, divides, spread

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14, 16)
_THREAD_TILES = (16, 32, 48, 64, 96, 128, 192, 256)
_MOST_UNROLLED_VECTORS = 256
_MOST_ACCUMULATORS = 32
_MOST_IMAGE_LINES = 16
_LATENCY_CYCLES = 4
# Round figures for a core's own cache, and for how fast it is filled from beyond that.
_CACHE_BYTES = 1 << 20
_FILL_BYTES_PER_CYCLE = 8


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    default = dispatch.default.knobs
    return Space(
        list(_tilings(op, chip, default)), partial(_config, dispatch, chip), partial(_estimate, op, chip)
    )


def _lanes(op: Op, chip: Chip) -> int:
    return max(chip.vector_bytes * 8 // elements.bits(op.operands[-1].element), 1)


def _register_loops(op: Op) -> tuple[int | None, int | None, int]:
    """Return the loops of a register tile: its rows, its vectors, and the reduction that it steps through."""
    written = [dim[-1] for dim in op.operands[-1].loops if dim and op.sizes[dim[-1]] > 1]
    columns = written[-1] if written else None
    rows = written[-2] if len(written) > 1 else None
    if op.kind == "convolution":
        image = op.roles["image"][-1:]
        if columns in image:  # Channels come first, so the vectors run along the image.
            # A pooling's channels count as a batch.
            channels = op.roles["n"] or op.roles["group"] or op.roles["batch"][1:]
            rows = next(reversed(channels), None)
        return rows, columns, (op.roles["channel"] or op.reductions)[-1]
    return rows, columns, op.reductions[-1]


def _reduces_rows(op: Op) -> bool:
    """Whether it is contiguous along the loop that it reduces, so that its vectors run along that loop."""
    return op.kind == "reduction" and op.reductions[-1] in op.operands[0].loops[-1]


def _image_lines(op: Op) -> list[dict[int, int]]:
    """Return how many lines of an image a thread may take. With several, it reuses its filters from the cache."""
    if op.kind != "convolution" or len(op.roles["image"]) < 2:
        return [{}]
    loop = op.roles["image"][-2]
    most = max((count for count in range(2, _MOST_IMAGE_LINES + 1) if divides(op, loop, count)), default=1)
    return [{loop: count} for count in sorted({1, most})]


def _tilings(op: Op, chip: Chip, default: Knobs) -> Iterator[Knobs]:
    lanes = _lanes(op, chip)
    rows, columns, reduced = _register_loops(op)
    decomposes = default.get("pipeline") == "ConvTileAndDecomposeExpert"

    def usable(loop: int | None, sizes: Sequence[int]) -> list[int]:
        if loop is None:
            return [1]
        whole = [size for size in sizes if divides(op, loop, size)]
        peeled = [size for size in sizes if size <= op.sizes[loop] and not decomposes]
        return (whole if len(whole) > 2 else peeled) or whole or [1]

    def blocks(loop: int | None, tile: int) -> list[int]:
        if loop is None:
            return [1]
        size = op.sizes[loop]
        whole = [n for n in _THREAD_TILES if n % tile == 0 and divides(op, loop, n)]
        if (
            decomposes
        ):  # That pipeline cannot peel, so a partial block is not vectorized, and is 30 times slower.
            return (
                whole
                or [n for n in range(tile, _THREAD_TILES[-1] + 1, tile) if divides(op, loop, n)]
                or [tile]
            )
        rounded = {-(-min(n, size) // tile) * tile for n in (32, 64, 128)}
        return whole if len(whole) > 1 else sorted({*whole, *rounded})

    widths = [1, 2, lanes // 2, *(lanes * count for count in (1, 2, 3, 4, 8))]
    depths = [1, 2, 4, *(lanes * count for count in (1, 2, 4, 8))]
    widths, depths = sorted(set(widths) - {0}), sorted(set(depths))
    choices = usable(rows, _ROWS), usable(columns, widths), usable(reduced, depths)
    least = min(lanes, math.prod(map(max, choices)))
    for height, width, depth in itertools.product(*choices):
        unrolled = height * width * depth
        # Each row that is reduced needs vectors of its own. A softmax with hundreds takes half a minute to compile.
        vectors = width * math.ceil(depth / lanes) if _reduces_rows(op) else math.ceil(width / lanes)
        if not least <= unrolled <= _MOST_UNROLLED_VECTORS * lanes or height * vectors > _MOST_ACCUMULATORS:
            continue
        vector = {loop: size for loop, size in ((rows, height), (columns, width)) if loop is not None}
        for *sizes, lines in itertools.product(
            blocks(rows, height), blocks(columns, width), _image_lines(op)
        ):
            sides = zip((rows, columns), sizes, strict=True)
            block = lines | {loop: size for loop, size in sides if loop is not None}
            yield {
                "pipeline": "ConvTileAndDecomposeExpert" if decomposes else "DoubleTilingExpert",
                "distribution": spread(op, block, parallel=1),
                "vector_common_parallel": spread(op, vector, parallel=1),
                "vector_reduction": spread(op, {reduced: depth}, reduction=1),
                **({} if decomposes else {"peel": 1}),
            }


def _config(dispatch: Dispatch, chip: Chip, knobs: Knobs) -> Config:
    """Make the config. The other ops of a softmax or a norm get the same rows, or each would be one huge vector."""
    root = dispatch.op
    if root.kind != "reduction":
        return cpu_config(knobs)
    rows, last = {"vector_common_parallel": knobs["vector_common_parallel"]}, root.reductions[-1]
    steps = tiles(knobs, "vector_reduction")
    vectors = tuple(n and max(n, _lanes(root, chip)) if loop == last else n for loop, n in enumerate(steps))
    followers = tuple(
        Annotation(
            index,
            "lowering_config",
            cpu_lowering(
                rows | ({"vector_reduction": steps} if op.reductions else {"vector_inner_parallel": vectors})
            ),
        )
        for index, op in enumerate(dispatch.ops)
        if op is not root
        and op.sizes == root.sizes
        and op.reductions in ((), root.reductions)
        and (op.reductions or index > (dispatch.root or 0))
    )
    return cpu_config(knobs, followers)


def _estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    """Estimate cycles for each multiply-add, from the loads and arithmetic of one step of the register tile."""
    table = Table(op, points)
    lanes = _lanes(op, chip)
    rows, columns, reduced = _register_loops(op)
    height, width = (
        table.product("vector_common_parallel", [] if loop is None else [loop]) for loop in (rows, columns)
    )
    depth = table.product("vector_reduction", [reduced])
    along = _reduces_rows(op)
    vectors = np.ceil((depth if along else width) / lanes)
    held = height * vectors * (width if along else 1)
    repeats = 1 if along else depth
    registers = 16 if chip.vector_bytes == 32 else 32  # AVX2 has fewer than AVX-512 and Arm.
    # The operands of an unrolled step are loaded ahead, and take registers too.
    spilled = np.maximum(held + vectors + 1 + repeats * vectors / 2 - registers, 0)
    arithmetic = np.maximum(held / 2, _LATENCY_CYCLES)
    cycles = repeats * (arithmetic + (height + vectors) / 4 + spilled) + 0.5
    busy = balance(table, op, chip)
    block = table.product("distribution", op.parallel)
    each = cycles / (height * width * depth) + _filter_cycles(op, table, height)
    cost = each / busy * (1 + 4 / np.sqrt(block))
    traits = {"height": height, "width": width, "depth": depth, "held": held, "block": block, "balance": busy}
    return Estimate(cost, traits)


def _filter_cycles(op: Op, table: Table, height: Column) -> Column | float:
    """Estimate the cycles, for each multiply-add, that go to fetching a filter which is too large for the cache."""
    if op.kind != "convolution" or not op.roles["n"]:
        return 0.0
    width = elements.bits(op.operands[1].element) / 8
    channel_bytes = width * math.prod(op.sizes[loop] for loop in op.reductions)
    if channel_bytes * op.extent("n") <= _CACHE_BYTES:
        return 0.0
    # If a block's part of the filter fits, all of the block's pixels share one fetch of it.
    fits = channel_bytes * table.product("distribution", op.roles["n"]) <= _CACHE_BYTES
    pixels = np.where(fits, table.product("distribution", op.roles["image"]), height)
    return np.asarray(width / _FILL_BYTES_PER_CYCLE / pixels, np.float64)
