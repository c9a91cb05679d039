"""Data-tiled matmuls on a GPU.

The encoding has fixed the instruction, the workgroup's tile and its threads. A config still chooses how many
tiles of K go into one step, which operands pass through shared memory, and how far ahead they are fetched.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from specmgr.records import Dispatch, Knobs
from specmgr.spaces.configs import gpu_config, read_knobs, tiles
from specmgr.spaces.space import Choices, Estimate, Space
from specmgr.spaces.tiles import Table, divides, spread
from specmgr.target import Chip

_STEPS = (1, 2, 4, 8)
_PROMOTIONS = ((0, 1), (0,), (1,), ())


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op, default = dispatch.op, read_knobs(dispatch.default.compilation_info)
    k = op.roles["k"][-1]
    tilings: list[Knobs] = [
        {
            "pipeline": "TileAndFuse",
            "threads": default["threads"],
            "subgroup_size": default["subgroup_size"],
            "workgroup": spread(op, {}, parallel=1),
            "reduction": spread(op, {k: step}, reduction=1),
            "unpadded_banks": 1,
            **({"promote_operands": promoted} if promoted else {}),
        }
        for step, promoted in itertools.product(_STEPS, _PROMOTIONS)
        if divides(op, k, step)
        and step * sum(op.operands[index].tile_bytes for index in promoted) <= chip.shared_memory_bytes
    ]

    def estimate(points: Sequence[Knobs]) -> Estimate:
        """IREE chose the tiles for one step at a time with both promoted, so the nearest to that go first."""
        steps = Table(op, points).product("reduction", [k])
        direct = np.array([3 - len(tiles(point, "promote_operands")) for point in points], float)
        return Estimate(np.sqrt(steps * direct), {"tile_k": steps, "direct": direct})

    def fine(tiling: Knobs) -> Choices:
        return {"prefetch": (2, 3)} if chip.backend == "hip" and "promote_operands" in tiling else {}

    return Space(tilings, gpu_config, estimate, fine)
