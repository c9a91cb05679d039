"""The configs of IREE's own choosing that are known to give wrong results on NVIDIA."""

import dataclasses

from specmgr.records import Config, Dispatch
from specmgr.spaces.configs import read_knobs, tiles
from specmgr.spaces.loop_order import is_transposed
from specmgr.spaces.space import Space
from specmgr.target import Chip


def is_miscompiled(dispatch: Dispatch, chip: Chip, config: Config) -> bool:
    return chip.backend == "cuda" and (
        _misplaces_results(dispatch, chip, config) or _reads_garbage(dispatch, config)
    )


def stand_in(dispatch: Dispatch, space: Space) -> Config:
    """A config to take the place of a miscompiled default. Where that is possible, it has the same tiles."""
    if dispatch.kind == "contraction" and space.default and "mma_kind" in space.default:
        return space.config(space.default)
    return space.config(space.tilings[int(space.estimate(space.tilings).cost.argmin())])


def _misplaces_results(dispatch: Dispatch, chip: Chip, config: Config) -> bool:
    """See `loop_order`. A direct convolution is a matmul of its image by its output channels."""
    op, info = dispatch.op, config.compilation_info
    if op.kind == "convolution" and "igemm" not in read_knobs(info):
        op = dataclasses.replace(op, roles={"m": op.roles["image"], "n": op.roles["n"]})
    return op.kind != "attention" and "NV_MMA_SYNC" in info and is_transposed(op, chip)


def _reads_garbage(dispatch: Dispatch, config: Config) -> bool:
    """A strided 1x1 convolution that is run as a reduction is right only if it sums in a single step."""
    op, steps = dispatch.op, tiles(read_knobs(config.compilation_info), "partial_reduction")
    strided = dispatch.rewrite is not None and config == dispatch.default and len(steps) == len(op.sizes)
    return strided and any(0 < steps[loop] < op.sizes[loop] for loop in op.reductions)
