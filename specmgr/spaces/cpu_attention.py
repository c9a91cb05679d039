"""Attention on the CPU: a register tile of queries and value columns, which steps through the keys."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from specmgr.compiler.config_printer import cpu_config, cpu_lowering
from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Annotation, Config, Dispatch, Knobs, tiles
from specmgr.spaces.cpu_blocks import balance
from specmgr.spaces.space import Estimate, Space
from specmgr.spaces.tile_arithmetic import Table, divides, spread

_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)
_KEYS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 16, 20, 24, 32)
_MOST_UNROLLED_VECTORS = 512


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op, default = dispatch.op, dispatch.default.knobs
    usable = "pipeline" in default and op.roles["n"] and op.roles["k2"]
    tilings = list(_tilings(op, chip, str(default["pipeline"]))) if usable else []
    return Space(tilings, partial(_config, dispatch), partial(_estimate, op, chip))


def _tilings(op: Op, chip: Chip, pipeline: str) -> Iterator[Knobs]:
    """Yield register tiles. A masked one is slow, so those are offered only where few tiles divide the loop."""
    lanes, queries = chip.vector_bytes // 4, op.roles["m"][-1:]
    n, k2 = op.roles["n"][-1], op.roles["k2"][-1]

    def usable(loop: int, sizes: Sequence[int], masked: Sequence[int]) -> list[int]:
        whole = [size for size in sizes if divides(op, loop, size)]
        return whole if len(whole) > 2 else sorted({*whole, *(s for s in masked if s < op.sizes[loop])})

    heights = usable(queries[0], _ROWS, (4, 8)) if queries else [1]
    widths = [width for width in range(lanes // 2, 129, lanes // 2) if divides(op, n, width)] or [lanes]
    for height, width, step in itertools.product(heights, widths, usable(k2, _KEYS, (8, 16))):
        if height * step * (width + op.extent("k1")) > _MOST_UNROLLED_VECTORS * lanes:
            continue
        for rows in sorted({height * max(count // height, 1) for count in (16, 64)} if queries else {1}):
            block = {loop: min(rows, -(-op.sizes[loop] // height) * height) for loop in queries}
            yield {
                "pipeline": pipeline,
                "distribution": spread(op, {**block, n: max(op.sizes[n], width)}, parallel=1),
                "vector_common_parallel": spread(
                    op, {**dict.fromkeys(queries, height), n: width}, parallel=1
                ),
                "vector_reduction": spread(op, {**dict.fromkeys(op.roles["k2"], 1), k2: step}),
            }


def _config(dispatch: Dispatch, knobs: Knobs) -> Config:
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


def _estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    """Estimate the cycles for each query and key. A tile narrower than the values computes the scores again."""
    table, lanes = Table(op, points), chip.vector_bytes // 4
    height, width = (table.product("vector_common_parallel", op.roles[role]) for role in "mn")
    step = table.product("vector_reduction", op.roles["k2"])
    scores = (op.extent("k1") + 16) / np.minimum(step, lanes) * (1 + 1 / height)
    values = np.ceil(width / lanes) * (1 + 1 / height + 2 / step)
    busy = balance(table, op, chip)
    cost = op.extent("n") / width * (scores + values) / busy
    return Estimate(cost, {"height": height, "width": width, "step": step, "balance": busy})
