"""Convolutions and poolings: as an implicit GEMM, or direct."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from specmgr.records import Config, Dispatch, Knobs, Matcher, Op
from specmgr.spaces import loop_order, matching, matmul, matmul_cost, matmul_knobs, streaming
from specmgr.spaces.configs import gpu_config
from specmgr.spaces.space import Estimate, Space
from specmgr.target import Chip


def matcher(op: Op) -> Matcher:
    """Strides and dilations are in the indexing maps already."""
    roles = ("batch", "image", "n", "filter", "channel", "group")
    results = {**{role: op.roles[role] for role in roles}, "strides": (), "dilations": ()}
    return matching.structured(op, "convolution", {"lhs": 0, "rhs": 1, "output": 2}, results)


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op, gemm = dispatch.op, dispatch.op.as_matmul
    tilings: list[Knobs] = []
    if gemm is not None and gemm.roles["m"] and gemm.roles["n"]:
        tilings += matmul.mma_tilings(gemm, chip, distributed=False, igemm=1)
        tilings += _direct_tilings(op, chip) if tilings else matmul.thread_tilings(gemm, chip, igemm=1)
    if gemm is None or not tilings:
        return Space(
            list(streaming.tilings(op, chip)), gpu_config, functools.partial(streaming.estimate, op, chip)
        )
    direct = _direct_view(op)

    def config(knobs: Knobs) -> Config:
        return matmul_knobs.config(gemm if knobs.get("igemm") else direct, chip, knobs)

    def estimate(points: Sequence[Knobs]) -> Estimate:
        implicit = np.array([bool(point.get("igemm")) for point in points])
        one, other = matmul_cost.estimate(gemm, chip, points), matmul_cost.estimate(direct, chip, points)
        traits = {name: np.where(implicit, one.traits[name], other.traits[name]) for name in one.traits}
        return Estimate(np.where(implicit, one.cost, other.cost), traits)

    implicit, usual = matmul_knobs.fine_knobs(gemm, chip), matmul_knobs.fine_knobs(direct, chip)
    return Space(tilings, config, estimate, lambda tiling: (implicit if "igemm" in tiling else usual)(tiling))


def _direct_view(op: Op) -> Op:
    """With the filter loops tiled to 1, what is left of a convolution is a matmul."""
    roles = op.roles
    m, k = tuple(sorted(roles["batch"] + roles["image"])), roles["filter"] + roles["channel"]
    return dataclasses.replace(op, roles={"batch": roles["group"], "m": m, "n": roles["n"], "k": k})


def _direct_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """IREE's direct path needs unit strides, and whole tiles."""
    strided = any(re.search(rf"d{loop} \*", op.maps) for loop in op.roles["image"])
    direct = _direct_view(op)
    if (
        op.roles["filter"]
        and op.roles["image"]
        and not strided
        and not loop_order.is_transposed(direct, chip)
    ):
        tilings = matmul.mma_tilings(direct, chip, distributed=False, prefetch=0)
        yield from (tiling for tiling in tilings if "padding" not in tiling)
