"""The spaces of IREE's CPU pipelines: a block of results for each thread, and tiles for vector registers."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from specmgr.core import elements
from specmgr.core.ops import SCATTER, Op
from specmgr.core.records import Annotation, Config, Dispatch, Knobs, tiles
from specmgr.generators.iree.tiles import Table, divides, key_step, spread
from specmgr.iree.knobs import cpu_config, cpu_lowering
from specmgr.iree.target import Chip
from specmgr.search.space import Column, Estimate, Space, powers_of_two

# For spaces that vary the blocks.
_BLOCK_ELEMENTS = (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18)
_SQUARE_BLOCKS = (32, 64, 128)
_USUAL_CORES = 8
# Starting a block costs about as much as this many iterations of a simple loop.
_BLOCK_OVERHEAD = 2048

# For the register tiles of matmuls, convolutions and reductions.
_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14, 16)
_THREAD_TILES = (16, 32, 48, 64, 96, 128, 192, 256)
_MOST_UNROLLED_VECTORS = 256
_MOST_ACCUMULATORS = 32
_MOST_IMAGE_LINES = 16
_LATENCY_CYCLES = 4
# Round figures for a core's own cache, and for how fast it is filled from beyond that.
_CACHE_BYTES = 1 << 20
_FILL_BYTES_PER_CYCLE = 8

_ATTENTION_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)
_ATTENTION_KEYS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 16, 20, 24, 32)
_ATTENTION_MOST_UNROLLED_VECTORS = 512


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op, default = dispatch.op, dispatch.default.knobs
    if op.kind == "attention":
        tilings = list(_attention_tilings(op, chip, default))
        return Space(tilings, partial(_attention_config, dispatch), partial(_attention_estimate, op, chip))
    if op.kind == "elementwise":
        return _elementwise_space(dispatch, chip)
    if op.name == SCATTER:
        return _scatter_space(dispatch, chip)
    # IREE does not vectorize an argmax or a sort, and a data-tiled op has its register tile in its types.
    if default.get("pipeline") == "Default" or op.kind == "other" or op.form == "data_tiled":
        return _distribution_space(dispatch, chip)
    tilings = list(_register_tilings(op, chip, default))
    return Space(tilings, partial(_register_config, dispatch, chip), partial(_register_estimate, op, chip))


def _distribution_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Keep IREE's own config, and vary only how the parallel loops are shared out among threads."""
    op, default = dispatch.op, dispatch.default.knobs
    usual, vector = tiles(default, "distribution"), tiles(default, "vector_common_parallel")
    tilings: list[Knobs] = []
    if len(usual) == len(vector) == len(op.sizes):
        loops = [loop for loop in op.parallel if vector[loop] == 1 and op.sizes[loop] > 1][-2:]
        for sizes in itertools.product(*(powers_of_two(1, min(op.sizes[loop], 64)) for loop in loops)):
            block = dict(enumerate(usual)) | dict(zip(loops, sizes, strict=True))
            tilings.append({**default, "distribution": spread(op, block)})
    config = partial(cpu_config, annotations=dispatch.followers)
    return Space([one for one in tilings if one != default], config, partial(_block_estimate, op, chip))


def _scatter_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Vary the blocks. IREE vectorizes no scatter, and keeps one whose indices may repeat on a single thread."""
    op, default = dispatch.op, dispatch.default.knobs
    blocks = dict.fromkeys(_filled(op, [1] * len(op.sizes), count, {}) for count in _BLOCK_ELEMENTS)
    tilings: list[Knobs] = [
        {**default, "distribution": block, "vector_common_parallel": block}
        for block in blocks
        if default.get("pipeline") == "Default" and not op.reductions and block != default.get("distribution")
    ]
    config = partial(cpu_config, annotations=dispatch.followers)
    return Space(tilings, config, partial(_block_estimate, op, chip))


def _elementwise_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Vary the blocks, and also the vector tile unless a fused op, such as a pack, depends on it."""
    op, default = dispatch.op, dispatch.default.knobs
    if "pipeline" not in default or len(tiles(default, "vector_common_parallel")) != len(op.sizes):
        return _distribution_space(dispatch, chip)
    followers, pipeline = dispatch.followers, default["pipeline"]
    vectors = [tiles(default, "vector_common_parallel")] if followers else _vector_tiles(op, chip)
    tilings: list[Knobs] = []
    for vector in vectors:
        whole = all(divides(op, loop, size) for loop, size in enumerate(vector) if size)
        peels = not whole and pipeline == "DoubleTilingExpert"
        for block in dict.fromkeys(_blocks(op, vector)):
            tiling = {"pipeline": pipeline, "distribution": block, "vector_common_parallel": vector}
            tilings.append({**tiling, "peel": 1} if peels else tiling)
    return Space(tilings, partial(cpu_config, annotations=followers), partial(_block_estimate, op, chip))


def _balance(table: Table, op: Op, chip: Chip) -> Column:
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
    if len(contiguous) > 1:
        for side in _SQUARE_BLOCKS:
            yield _filled(op, vector, side * side, dict.fromkeys(contiguous, side))


def _filled(op: Op, vector: Sequence[int], count: int, fixed: Mapping[int, int]) -> tuple[int, ...]:
    """Make a block of about `count` elements, in whole vector tiles, from the innermost loop outwards."""
    block: dict[int, int] = {}
    for loop in dict.fromkeys([*fixed, *reversed(range(len(op.sizes)))]):
        wanted = min(fixed.get(loop) or max(count // math.prod(block.values()), 1), op.sizes[loop])
        step = max(vector[loop], 1)
        block[loop] = -(-wanted // step) * step
    return spread(op, block)


def _block_estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    block, vector = (table.product(name, op.parallel) for name in ("distribution", "vector_common_parallel"))
    busy = _balance(table, op, chip)
    iterations = math.prod(op.sizes) / table.count("distribution", op.parallel)
    cost = (1 + _BLOCK_OVERHEAD / iterations) * (1 + 2 / vector) / busy
    return Estimate(cost, {"block": block, "vector": vector, "balance": busy})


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


def _register_tilings(op: Op, chip: Chip, default: Knobs) -> Iterator[Knobs]:
    lanes = _lanes(op, chip)
    rows, columns, reduced = _register_loops(op)
    decomposes = default.get("pipeline") == "ConvTileAndDecomposeExpert"

    def by_loop(height: int, width: int) -> dict[int, int]:
        return {loop: size for loop, size in ((rows, height), (columns, width)) if loop is not None}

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
        # That pipeline cannot peel, so a partial block is not vectorized, and is 30 times slower.
        if decomposes:
            multiples = range(tile, _THREAD_TILES[-1] + 1, tile)
            return whole or [n for n in multiples if divides(op, loop, n)] or [tile]
        rounded = {-(-min(n, size) // tile) * tile for n in (32, 64, 128)}
        return whole if len(whole) > 1 else sorted({*whole, *rounded})

    widths = sorted({1, 2, lanes // 2, *(lanes * count for count in (1, 2, 3, 4, 8))} - {0})
    depths = sorted({1, 2, 4, *(lanes * count for count in (1, 2, 4, 8))})
    choices = usable(rows, _ROWS), usable(columns, widths), usable(reduced, depths)
    least = min(lanes, math.prod(map(max, choices)))
    for height, width, depth in itertools.product(*choices):
        unrolled = height * width * depth
        # Each row that is reduced needs vectors of its own. A softmax with hundreds takes half a minute to compile.
        vectors = width * math.ceil(depth / lanes) if _reduces_rows(op) else math.ceil(width / lanes)
        if not least <= unrolled <= _MOST_UNROLLED_VECTORS * lanes or height * vectors > _MOST_ACCUMULATORS:
            continue
        sides = itertools.product(blocks(rows, height), blocks(columns, width), _image_lines(op))
        for block_height, block_width, lines in sides:
            yield {
                "pipeline": "ConvTileAndDecomposeExpert" if decomposes else "DoubleTilingExpert",
                "distribution": spread(op, lines | by_loop(block_height, block_width), parallel=1),
                "vector_common_parallel": spread(op, by_loop(height, width), parallel=1),
                "vector_reduction": spread(op, {reduced: depth}, reduction=1),
                **({} if decomposes else {"peel": 1}),
            }


def _register_config(dispatch: Dispatch, chip: Chip, knobs: Knobs) -> Config:
    """Make the config. The other ops of a softmax or a norm get the same rows, or each would be one huge vector."""
    root = dispatch.op
    if root.kind != "reduction":
        return cpu_config(knobs)
    rows, last = {"vector_common_parallel": knobs["vector_common_parallel"]}, root.reductions[-1]
    steps = tiles(knobs, "vector_reduction")
    vectors = tuple(n and max(n, _lanes(root, chip)) if loop == last else n for loop, n in enumerate(steps))
    followers = []
    for index, op in enumerate(dispatch.ops):
        follows = op.reductions == root.reductions or (not op.reductions and index > (dispatch.root or 0))
        if follows and op is not root and op.sizes == root.sizes:
            inner = {"vector_reduction": steps} if op.reductions else {"vector_inner_parallel": vectors}
            followers.append(Annotation(index, "lowering_config", cpu_lowering(rows | inner)))
    return cpu_config(knobs, tuple(followers))


def _register_estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    """Estimate cycles for each multiply-add, from the loads and arithmetic of one step of the register tile."""
    table = Table(op, points)
    lanes = _lanes(op, chip)
    rows, columns, reduced = _register_loops(op)
    height = table.product("vector_common_parallel", [] if rows is None else [rows])
    width = table.product("vector_common_parallel", [] if columns is None else [columns])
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
    busy = _balance(table, op, chip)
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


def _attention_tilings(op: Op, chip: Chip, default: Knobs) -> Iterator[Knobs]:
    """Yield register tiles. A masked one is slow, so those are offered only where few tiles divide the loop."""
    if not ("pipeline" in default and op.roles["n"] and op.roles["k2"]):
        return
    lanes, queries = chip.vector_bytes // 4, op.roles["m"][-1:]
    n, k2 = op.roles["n"][-1], op.roles["k2"][-1]

    def usable(loop: int, sizes: Sequence[int], masked: Sequence[int]) -> list[int]:
        whole = [size for size in sizes if divides(op, loop, size)]
        return whole if len(whole) > 2 else sorted({*whole, *(s for s in masked if s < op.sizes[loop])})

    heights = usable(queries[0], _ATTENTION_ROWS, (4, 8)) if queries else [1]
    widths = [width for width in range(lanes // 2, 129, lanes // 2) if divides(op, n, width)] or [lanes]
    for height, width, step in itertools.product(heights, widths, usable(k2, _ATTENTION_KEYS, (8, 16))):
        if height * step * (width + op.extent("k1")) > _ATTENTION_MOST_UNROLLED_VECTORS * lanes:
            continue
        vector = {**dict.fromkeys(queries, height), n: width}
        for rows in sorted({height * max(count // height, 1) for count in (16, 64)} if queries else {1}):
            block = {loop: min(rows, -(-op.sizes[loop] // height) * height) for loop in queries}
            yield {
                "pipeline": default["pipeline"],
                "distribution": spread(op, {**block, n: max(op.sizes[n], width)}, parallel=1),
                "vector_common_parallel": spread(op, vector, parallel=1),
                "vector_reduction": key_step(op, step),
            }


def _attention_config(dispatch: Dispatch, knobs: Knobs) -> Config:
    """Make the config. The three fills and the final division get the root's tile along their loops."""
    root, vector = dispatch.op, tiles(knobs, "vector_common_parallel")
    by_sizes = {
        tuple(root.sizes[dim[-1]] for dim in result.loops): tuple(vector[dim[-1]] for dim in result.loops)
        for result in root.operands[-root.outputs :]
    }
    followers = tuple(
        Annotation(index, "lowering_config", cpu_lowering({"vector_common_parallel": by_sizes[op.sizes]}))
        for index, op in enumerate(dispatch.ops)
        if op is not root and op.sizes in by_sizes
    )
    return cpu_config(knobs, followers)


def _attention_estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    """Estimate the cycles for each query and key. A tile narrower than the values computes the scores again."""
    table, lanes = Table(op, points), chip.vector_bytes // 4
    height, width = (table.product("vector_common_parallel", op.roles[role]) for role in "mn")
    step = table.product("vector_reduction", op.roles["k2"])
    scores = (op.extent("k1") + 16) / np.minimum(step, lanes) * (1 + 1 / height)
    values = np.ceil(width / lanes) * (1 + 1 / height + 2 / step)
    busy = _balance(table, op, chip)
    cost = op.extent("n") / width * (scores + values) / busy
    return Estimate(cost, {"height": height, "width": width, "step": step, "balance": busy})
