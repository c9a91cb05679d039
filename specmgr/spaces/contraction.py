"""Matmuls, batch matmuls and matvecs, in any layout and of any form."""

import functools

from specmgr.records import Dispatch, Matcher, Op
from specmgr.spaces import (
    data_tiled,
    matching,
    matmul,
    matmul_cost,
    matmul_knobs,
    reduction,
    scaled_matmul,
    streaming,
)
from specmgr.spaces.space import Space
from specmgr.target import Chip

_SKINNY = 8
_FEW_TILINGS = 24


def matcher(op: Op) -> Matcher:
    results = {role: op.roles[role] for role in ("batch", "m", "n", "k")}
    return matching.structured(op, "contraction", {"lhs": 0, "rhs": 1, "output": 2}, results)


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    if op.form == "data_tiled":
        return data_tiled.space(dispatch, chip)
    if op.form == "scaled" and (scaled := scaled_matmul.space(op, chip)):
        return scaled
    tilings = list(matmul.mma_tilings(op, chip, distributed=True))
    if not tilings and op.roles["m"] and op.roles["n"]:
        tilings += matmul.thread_tilings(op, chip)
    # With few rows or columns there is little to reuse, and splitting K is what fills the chip.
    if min(op.extent("m"), op.extent("n")) <= _SKINNY:
        tilings += reduction.split_tilings(op, chip)
        tilings += reduction.column_tilings(op, chip)
    if len(tilings) < _FEW_TILINGS or not matmul.can_pad(op):
        tilings += streaming.tilings(op, chip)
    return Space(
        tilings,
        config=functools.partial(matmul_knobs.config, op, chip),
        estimate=functools.partial(matmul_cost.estimate, op, chip),
        fine=matmul_knobs.fine_knobs(op, chip),
    )
