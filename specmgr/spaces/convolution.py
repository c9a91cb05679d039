"""Convolutions and poolings: as an implicit GEMM, or direct."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from specmgr.compiler.miscompiles import is_transposed
from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Config, Dispatch, Knobs
from specmgr.spaces import matmul_config, matmul_cost, matmul_tilings, mfma_prior, thread_tiles
from specmgr.spaces.space import Estimate, Space
from specmgr.spaces.thread_tiles import block_tilings


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op, gemm = dispatch.op, dispatch.op.as_matmul
    tilings: list[Knobs] = []
    if gemm is not None and gemm.roles["m"] and gemm.roles["n"]:
        tilings += matmul_tilings.mma_tilings(gemm, chip, distributed=False, igemm=1)
        tilings += (
            _direct_tilings(op, chip) if tilings else matmul_tilings.thread_tilings(gemm, chip, igemm=1)
        )
    if gemm is None or not tilings:
        return thread_tiles.space(op, chip, block_tilings(op, chip))
    direct = _direct_view(op)

    def config(knobs: Knobs) -> Config:
        return matmul_config.config(gemm if knobs.get("igemm") else direct, chip, knobs)

    def estimate(points: Sequence[Knobs]) -> Estimate:
        implicit = np.array([bool(point.get("igemm")) for point in points])
        one, other = matmul_cost.estimate(gemm, chip, points), matmul_cost.estimate(direct, chip, points)
        traits = {name: np.where(implicit, one.traits[name], other.traits[name]) for name in one.traits}
        handicap = mfma_prior.DIRECT_CONVOLUTION if mfma_prior.has_mfma(chip) else 1
        return Estimate(np.where(implicit, one.cost, handicap * other.cost), traits)

    implicit, usual = matmul_config.fine_knobs(gemm, chip), matmul_config.fine_knobs(direct, chip)
    return Space(tilings, config, estimate, lambda tiling: (implicit if "igemm" in tiling else usual)(tiling))


def _direct_view(op: Op) -> Op:
    """View a convolution as the matmul that is left once its filter loops are tiled to 1."""
    roles = op.roles
    m, k = tuple(sorted(roles["batch"] + roles["image"])), roles["filter"] + roles["channel"]
    return replace(op, roles={"batch": roles["group"], "m": m, "n": roles["n"], "k": k})


def _direct_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield the tilings of IREE's direct path, which needs unit strides and whole tiles."""
    strided = set(op.strided) & set(op.roles["image"])
    direct = _direct_view(op)
    if op.roles["filter"] and op.roles["image"] and not strided and not is_transposed(direct, chip):
        tilings = matmul_tilings.mma_tilings(direct, chip, distributed=False, prefetch=0)
        yield from (tiling for tiling in tilings if "padding" not in tiling)
