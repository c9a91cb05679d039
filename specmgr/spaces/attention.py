"""Attention, as `online_attention` with the configs of the two matmuls that it decomposes into."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from specmgr import elements
from specmgr.compiler.config_printer import PLAIN_COPY, basis, gpu_config, gpu_lowering, mma_attribute
from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Annotation, Config, Dispatch, Knobs, tiles
from specmgr.spaces import attention_tilings, gpu_estimate, mfma_prior
from specmgr.spaces.space import Choices, Estimate, Space
from specmgr.spaces.tile_arithmetic import Table

_FEW_QUERIES = 16


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    tilings = list(attention_tilings.mma_tilings(dispatch, chip))
    rows = (tiles(tiling, "workgroup")[op.roles["m"][-1]] for tiling in tilings)
    if min(max(rows, default=0), op.extent("m")) < _FEW_QUERIES:
        tilings += attention_tilings.key_tilings(op, chip)
        if op.extent("m") >= _FEW_QUERIES and not (dispatch.may_be_empty and any(op.dynamic)):
            tilings += attention_tilings.query_tilings(op, chip)
    if "flush_denormals" in dispatch.default.knobs:  # Keep the numerics that IREE chose.
        tilings = [{**tiling, "flush_denormals": 1} for tiling in tilings]
    return Space(tilings, partial(_config, dispatch), partial(_estimate, op, chip), _fine_knobs)


def _fine_knobs(tiling: Knobs) -> Choices:
    if "qk_mma" not in tiling:
        return {}
    promoted = tiles(tiling, "promote_operands")
    choices: Choices = {"unpadded_banks": (1,), "reorder": (1,)}
    return {**choices, "promote_operands": (promoted[1:],)} if 0 in promoted else choices


def _config(dispatch: Dispatch, knobs: Knobs) -> Config:
    op = dispatch.op
    promoted = tiles(knobs, "promote_operands")

    def matmul(name: str, without: str, vectorized: str, operands: Sequence[int]) -> str:
        loops = [loop for loop in range(len(op.sizes)) if loop not in op.roles[without]]
        entries = [f"subgroup_basis = {basis(tiles(knobs, 'subgroups'), loops)}"]
        if "qk_mma" in knobs:
            entries.append(f"mma_kind = {mma_attribute(knobs[f'{name}_mma'], 'col_major' in knobs)}")
            entries += _promotion(operands)
        else:
            along, lanes = op.roles[vectorized][-1], list(tiles(knobs, "lanes"))
            lanes[along] = int(str(knobs.get("lanes_per_query", 1)))
            thread = [knobs["vector"] if loop == along else 0 for loop in loops]
            entries += [f"lane_basis = {basis(tuple(lanes), loops)}", f"thread = {thread}"]
        return f"{name}_attrs = {{lowering_config = {gpu_lowering({}, *entries)}}}"

    qk = matmul("qk", "n", "k1", [operand for operand in promoted if operand < 2])
    pv = matmul("pv", "k1", "n", [1] * (2 in promoted))
    decomposition = Annotation(dispatch.root or 0, "decomposition_config", f"{{{pv}, {qk}}}")
    return gpu_config(knobs, gpu_lowering(knobs, *_promotion(promoted)[1:]), (decomposition,))


def _promotion(operands: Sequence[int]) -> list[str]:
    types = ", ".join([PLAIN_COPY] * len(operands))
    return [f"promote_operands = {list(operands)}", f"promotion_types = [{types}]"] if operands else []


def _estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    width, depth = elements.bits(op.operands[0].element) / 8, op.extent("k1")
    threads = table.number("threads", 1)
    m, n = (table.product("workgroup", op.roles[role]) for role in "mn")
    step = table.product("reduction", op.roles["k2"]) * table.product("partial_reduction", op.roles["k2"])
    steps = np.ceil(op.extent("k2") / step)
    matrix = table.has("qk_mma") > 0
    by_key = ~matrix & (table.has("lanes_per_query") == 0)
    tile_bytes = step * (depth + n) * width
    subgroups = threads / table.number("subgroup_size", 1)
    memory = (
        tile_bytes / gpu_estimate.GLOBAL_BYTES_PER_CYCLE
        + ~by_key * tile_bytes * subgroups / gpu_estimate.SHARED_BYTES_PER_CYCLE
    )
    rows = np.where(matrix, np.maximum(m, _FEW_QUERIES), m)  # An instruction takes as long for one row.
    compute = rows * step * ((depth + n) / np.where(matrix, 4096 / width, 128) + 1 / 16) + m * n / 32
    held = np.where(by_key, m * n, m * (n + step + depth * width / 4) / threads)
    demand = gpu_estimate.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=2 * gpu_estimate.BASE_REGISTERS + held + tile_bytes / (4 * threads),
        shared_bytes=matrix * (tile_bytes + m * depth * width),
        steps=2 * steps + 1,
        busy_cycles=steps * (memory + compute),
    )
    found = gpu_estimate.estimate(
        chip, demand, tile_m=m, tile_n=n, tile_k=step, held=held, each_m=m / subgroups
    )
    factors = mfma_prior.attention_factors(chip, found.traits) if mfma_prior.has_mfma(chip) else 1
    return Estimate(found.cost * np.where(matrix, factors, 1), found.traits)
