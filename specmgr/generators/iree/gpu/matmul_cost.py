"""Estimate a matmul's tilings from their reuse of data, their registers and their shared memory.

For AMD's MFMA instructions, factors correct the estimate by what AMD's published winners have in common. Those for
matmuls are a conditional logit fit to the winners of half of the public specs, with the terms that cross-validation
within that half kept. `benchmarks/amd_winners.py` reports on the other half. The factors only order a search's trials,
and rule no tiling out.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from specmgr.core.ops import Op
from specmgr.core.records import Knobs
from specmgr.generators import gpu_model
from specmgr.generators.iree.gpu.matmul_tilings import COPY_BYTES, widths
from specmgr.generators.iree.tiles import Table, divides
from specmgr.iree.target import Chip, Mma
from specmgr.search.space import Column, Estimate

DIRECT_CONVOLUTION = 1.75
"""The factor for a convolution that is not an implicit GEMM."""

_USUAL_SHARED_BYTES = 16 << 10
_USUAL_THREADS = 256
_MOST_ACCUMULATORS = 128
_MOST_THREADS = 512
_SECTOR_BYTES = 64
_MOST_KEYS = 64


def estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    lhs, rhs, accumulator = widths(op)
    known = {mma.name: (mma.m, mma.n, mma.k) for mma in chip.mmas}
    unit_m, unit_n, unit_k = np.array([known.get(str(p.get("mma_kind")), (1, 1, 1)) for p in points], float).T
    matrix, distributed = table.has("mma_kind"), table.has("subgroup_basis")
    threads = table.number("threads", 1)
    batch, m, n = (table.product("workgroup", op.roles[role]) for role in ("batch", "m", "n"))
    k = table.product("reduction", op.roles["k"]) * np.where(distributed, 1, unit_k)
    k *= table.product("partial_reduction", op.roles["k"])

    def each(role: str, tile: Column, unit: Column) -> Column:
        loops = op.roles[role]
        fused = np.where(matrix, table.product("subgroup", loops) * unit, table.product("thread", loops))
        return np.where(distributed, tile / table.product("subgroup_basis", loops), fused)

    each_m, each_n = each("m", m, unit_m), each("n", n, unit_n) * op.outputs
    n *= op.outputs
    lanes = np.where(matrix, table.number("subgroup_size", 1), 1)
    steps = np.ceil(op.extent("k") / k)
    tile_bytes = batch * k * (m * lhs + n * rhs)
    read_bytes = threads / lanes * (each_m * lhs + each_n * rhs) * k
    promoted = table.has("promote_operands")

    def row_use(operand: int, width: float, tile: Column) -> Column:
        innermost = op.operands[operand].loops[-1] if op.operands[operand].loops else ()
        row = k if set(innermost) & set(op.reductions) else tile
        return np.sqrt(np.minimum(row * width / gpu_model.CACHE_LINE_BYTES, 1))

    fetched = batch * k * (m * lhs / row_use(0, lhs, m) + n * rhs / row_use(1, rhs, n))
    split_k = table.has("partial_reduction")
    # Lanes of a subgroup that read the same value share one access.
    reread = np.where(split_k, 0, np.where(matrix, read_bytes, read_bytes / 2))
    shared_cycles = (reread + tile_bytes) / gpu_model.SHARED_BYTES_PER_CYCLE
    reread_cycles = np.where(promoted, shared_cycles, reread / gpu_model.GLOBAL_BYTES_PER_CYCLE)
    memory = fetched / gpu_model.GLOBAL_BYTES_PER_CYCLE + reread_cycles
    compute = batch * m * n * k / np.where(matrix, 4096 / lhs, 128)
    held = np.where(split_k, m * n, batch * m * n * max(accumulator, 2) / (4 * threads))
    operands = (each_m * lhs + each_n * rhs) * np.minimum(k, 2 * unit_k) / (4 * lanes)
    demand = gpu_model.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=gpu_model.BASE_REGISTERS + held + np.maximum(operands, tile_bytes / (4 * threads)),
        shared_bytes=np.where(promoted, tile_bytes, 0),
        steps=steps + 1,
        busy_cycles=steps * (memory + compute)
        + batch * m * n * accumulator / gpu_model.GLOBAL_BYTES_PER_CYCLE,
    )
    copied = np.minimum(m * lhs, n * rhs) * k / threads
    even = (m * lhs * k % (threads * COPY_BYTES) == 0) & (n * rhs * k % (threads * COPY_BYTES) == 0)
    shape = {"tile_m": m, "tile_n": n, "tile_k": k, "each_m": each_m, "each_n": each_n, "held": held}
    reuse = {"reuse": m * n / (m + n), "register_reuse": each_m * each_n / (each_m + each_n)}
    found = gpu_model.estimate(chip, demand, **shape, **reuse, copied_bytes=copied, even_copies=1.0 + even)
    # Copies that do not split evenly into full vectors get narrow loads, or a tail loop.
    cost = found.cost * np.where(even | ~promoted, 1, 1.25)
    if has_mfma(chip):
        cost *= _matmul_factors(op, chip, points, found.traits)
    return Estimate(cost, found.traits)


def has_mfma(chip: Chip) -> bool:
    return any("MFMA" in mma.name for mma in chip.mmas)


def _matmul_factors(op: Op, chip: Chip, points: Sequence[Knobs], traits: Mapping[str, Column]) -> Column:
    """Return what to multiply each point's cost by: about 1 for a usual winner, and 1 for one without MFMA."""
    table, mmas = Table(op, points), {mma.name: mma for mma in chip.mmas if "MFMA" in mma.name}
    chosen = [mmas.get(str(point.get("mma_kind"))) for point in points]
    dividing = {mma for mma in mmas.values() if _divides(op, mma)}
    subgroups = traits["threads"] / chip.subgroup_sizes[0]
    drawbacks = (
        # The op is padded, though the instruction divides it.
        (2.0, table.has("padding") & np.array([mma in dividing for mma in chosen], bool)),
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
    """Return the cost factors for attention. Its few published winners have a subgroup per SIMD and short steps."""
    other_subgroups = traits["threads"] != chip.simds * chip.subgroup_sizes[0]
    return np.where(other_subgroups, 1.3, 1) * np.where(traits["tile_k"] > _MOST_KEYS, 1.3, 1)


def _divides(op: Op, mma: Mma) -> bool:
    units = {"m": mma.m, "n": mma.n, "k": mma.k}
    return all(divides(op, op.roles[role][-1], unit) for role, unit in units.items() if op.roles[role])
