"""Correct the estimate of tilings on AMD's MFMA instructions, by what AMD's published winners have in common.

The factors for matmuls are a conditional logit fit to the winners of half of the public specs, with the terms that
cross-validation within that half kept. `benchmarks/amd_winners.py` reports on the other half. The factors only order
a search's trials, and rule no tiling out.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Knobs
from specmgr.spaces.matmul_tilings import widths
from specmgr.spaces.space import Column
from specmgr.spaces.tile_arithmetic import Table, divides

DIRECT_CONVOLUTION = 1.75
"""The factor for a convolution that is not an implicit GEMM."""

_USUAL_SHARED_BYTES = 16 << 10
_USUAL_THREADS = 256
_MOST_ACCUMULATORS = 128
_MOST_THREADS = 512
_SECTOR_BYTES = 64
_MOST_KEYS = 64


def has_mfma(chip: Chip) -> bool:
    return any("MFMA" in mma.name for mma in chip.mmas)


def matmul_factors(op: Op, chip: Chip, points: Sequence[Knobs], traits: Mapping[str, Column]) -> Column:
    """Return what to multiply each point's cost by: about 1 for a usual winner, and 1 for one without MFMA."""
    table, mmas = Table(op, points), {mma.name: mma for mma in chip.mmas if "MFMA" in mma.name}
    chosen = [mmas.get(str(point.get("mma_kind"))) for point in points]
    dividing = {mma for mma in mmas.values() if _divides(op, {"m": mma.m, "n": mma.n, "k": mma.k})}
    subgroups = traits["threads"] / chip.subgroup_sizes[0]
    drawbacks = (
        # The op is padded, though the instruction divides it.
        (2.0, (table.has("padding") > 0) & np.array([mma in dividing for mma in chosen], bool)),
        # The copies to shared memory do not split evenly into full vectors.
        (1.8, traits["even_copies"] == 1),
        # Some of a compute unit's SIMDs get more subgroups than others.
        (1.25, (subgroups > 2) & (subgroups % chip.simds > 0)),
        # The instruction is a virtual one, which is made of several.
        (1.1, np.array([bool(mma and mma.name.startswith("V")) for mma in chosen], bool)),
    )
    # Winners use little shared memory, in steps of K that are short but read whole sectors. They spread their
    # accumulators over many threads, but seldom over more than 512.
    trends = (
        (traits["shared_bytes"] / _USUAL_SHARED_BYTES) ** 0.37,
        np.maximum(_SECTOR_BYTES / (traits["tile_k"] * widths(op)[0]), 1) ** 0.23,
        np.maximum(traits["held"] / _MOST_ACCUMULATORS, 1) ** 0.5,
        (traits["threads"] / _USUAL_THREADS) ** -0.24,
        np.maximum(traits["threads"] / _MOST_THREADS, 1) ** 0.8,
    )
    product = np.prod([*(np.where(holds, factor, 1) for factor, holds in drawbacks), *trends], axis=0)
    return np.where([mma is not None for mma in chosen], product, 1)


def attention_factors(chip: Chip, traits: Mapping[str, Column]) -> Column:
    """Return the same for attention, whose few published winners have a subgroup for each SIMD and short steps."""
    other_subgroups = traits["threads"] != chip.simds * chip.subgroup_sizes[0]
    return np.where(other_subgroups, 1.3, 1) * np.where(traits["tile_k"] > _MOST_KEYS, 1.3, 1)


def _divides(op: Op, units: Mapping[str, int]) -> bool:
    inner = {loop: unit for role, unit in units.items() for loop in op.roles[role][-1:]}
    return all(divides(op, loop, unit) for loop, unit in inner.items())
