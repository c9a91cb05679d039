"""Elementwise ops, broadcasts and transpositions."""

import functools

from specmgr.records import Config, Dispatch, Knobs
from specmgr.spaces import streaming
from specmgr.spaces.configs import gpu_config, tiles
from specmgr.spaces.space import Space
from specmgr.target import Chip


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    tilings, estimate = list(streaming.tilings(op, chip)), functools.partial(streaming.estimate, op, chip)
    if not op.operands[-1].type.startswith("memref"):
        return Space(tilings, gpu_config, estimate)
    # A copy between slices is on buffers already. It has a pipeline of its own, with no thread tiles.
    blocks = [
        {**tiling, "pipeline": "Distribute"}
        for tiling in tilings
        if max(tiles(tiling, "thread")[:-1], default=1) == 1
    ]
    return Space(blocks, _copy_config, estimate)


def _copy_config(knobs: Knobs) -> Config:
    return gpu_config(
        knobs, f"#iree_codegen.lowering_config<tile_sizes = [{list(tiles(knobs, 'workgroup'))}]>"
    )
