"""Estimate a matmul's tilings from their reuse of data, their registers and their shared memory."""

from collections.abc import Sequence

import numpy as np

from specmgr.compiler.target import Chip, shared_bytes
from specmgr.op_records import Op
from specmgr.records import Knobs
from specmgr.spaces import gpu_estimate, mfma_prior
from specmgr.spaces.matmul_tilings import COPY_BYTES, widths
from specmgr.spaces.space import Column, Estimate
from specmgr.spaces.tile_arithmetic import Table


def estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    lhs, rhs, accumulator = widths(op)
    known = {mma.name: (mma.m, mma.n, mma.k) for mma in chip.mmas}
    unit_m, unit_n, unit_k = np.array([known.get(str(p.get("mma_kind")), (1, 1, 1)) for p in points], float).T
    matrix, distributed = table.has("mma_kind") > 0, table.has("subgroup_basis") > 0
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
    tile_bytes = batch * (shared_bytes(m, k * lhs, padding=0) + shared_bytes(n, k * rhs, padding=0))
    read_bytes = threads / lanes * (each_m * lhs + each_n * rhs) * k
    promoted = table.has("promote_operands") > 0

    def row_use(operand: int, width: float, tile: Column) -> Column:
        innermost = op.operands[operand].loops[-1] if op.operands[operand].loops else ()
        row = k if set(innermost) & set(op.reductions) else tile
        return np.sqrt(np.minimum(row * width / gpu_estimate.CACHE_LINE_BYTES, 1))

    fetched = batch * k * (m * lhs / row_use(0, lhs, m) + n * rhs / row_use(1, rhs, n))
    split_k = table.has("partial_reduction") > 0
    # Lanes of a subgroup that read the same value share one access.
    reread = np.where(split_k, 0, np.where(matrix, read_bytes, read_bytes / 2))
    memory = fetched / gpu_estimate.GLOBAL_BYTES_PER_CYCLE + np.where(
        promoted,
        (reread + tile_bytes) / gpu_estimate.SHARED_BYTES_PER_CYCLE,
        reread / gpu_estimate.GLOBAL_BYTES_PER_CYCLE,
    )
    compute = batch * m * n * k / np.where(matrix, 4096 / lhs, 128)
    held = np.where(split_k, m * n, batch * m * n * max(accumulator, 2) / (4 * threads))
    operands = (each_m * lhs + each_n * rhs) * np.minimum(k, 2 * unit_k) / (4 * lanes)
    demand = gpu_estimate.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=gpu_estimate.BASE_REGISTERS + held + np.maximum(operands, tile_bytes / (4 * threads)),
        shared_bytes=np.where(promoted, tile_bytes, 0),
        steps=steps + 1,
        busy_cycles=steps * (memory + compute)
        + batch * m * n * accumulator / gpu_estimate.GLOBAL_BYTES_PER_CYCLE,
    )
    copied = np.minimum(m * lhs, n * rhs) * k / threads
    even = (m * lhs * k % (threads * COPY_BYTES) == 0) & (n * rhs * k % (threads * COPY_BYTES) == 0)
    shape = {"tile_m": m, "tile_n": n, "tile_k": k, "each_m": each_m, "each_n": each_n, "held": held}
    reuse = {"reuse": m * n / (m + n), "register_reuse": each_m * each_n / (each_m + each_n)}
    found = gpu_estimate.estimate(chip, demand, **shape, **reuse, copied_bytes=copied, even_copies=1.0 + even)
    # Copies that do not split evenly into full vectors get narrow loads, or a tail loop.
    cost = found.cost * np.where(even | ~promoted, 1, 1.25)
    if mfma_prior.has_mfma(chip):
        cost *= mfma_prior.matmul_factors(op, chip, points, found.traits)
    return Estimate(cost, found.traits)
