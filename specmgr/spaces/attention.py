"""Attention, as `online_attention` with the configs of the two matmuls that it decomposes into."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from specmgr import elements
from specmgr.records import Annotation, Config, Dispatch, Knobs, Matcher, Op
from specmgr.spaces import matching, occupancy
from specmgr.spaces.configs import (
    FLUSH_DENORMALS,
    PLAIN_COPY,
    basis,
    gpu_config,
    gpu_lowering,
    mma_attribute,
    tiles,
)
from specmgr.spaces.space import Choices, Estimate, Space
from specmgr.spaces.tiles import Table, divides, powers_of_two, spread
from specmgr.target import Chip, Mma

_UNMASKED_OPERANDS = 7


def matcher(op: Op) -> Matcher | None:
    """IREE's matcher takes no mask."""
    if len(op.operands) != _UNMASKED_OPERANDS:
        return None
    types = {name: i for i, name in enumerate(("query", "key", "value", "scale", "output", "max", "sum"))}
    return matching.structured(op, "online_attention", types, op.roles)


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    tilings = list(_mma_tilings(op, chip)) or list(_lane_tilings(op, chip))
    if FLUSH_DENORMALS in dispatch.default.compilation_info:  # Keep the numerics that IREE chose.
        tilings = [{**tiling, "flush_denormals": 1} for tiling in tilings]
    return Space(
        tilings, functools.partial(_config, dispatch), functools.partial(_estimate, op, chip), _fine_knobs
    )


def _mma_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    if not all(op.roles[role] for role in ("m", "n", "k1", "k2")):
        return
    m, n, k1, k2 = (op.roles[role][-1] for role in ("m", "n", "k1", "k2"))
    query, key, value = (operand.element for operand in op.operands[:3])
    width, subgroup_size = elements.bits(query) // 8, chip.subgroup_sizes[0]
    plain = [mma for mma in chip.mmas if mma.batch == 1 and not mma.name.startswith(("VD", "NV_WMMA"))]
    firsts = [mma for mma in plain if mma.types == (query, key, "f32") and divides(op, k1, mma.k)]
    seconds = [mma for mma in plain if mma.types == (value, value, "f32")]
    for qk, pv in itertools.product(firsts, seconds):
        if (qk.m, qk.n) != (pv.m, pv.n):
            continue
        rows = [
            (each * count * pv.m, count)
            for each, count in itertools.product(
                (1, 2, 3, 4), powers_of_two(1, chip.max_threads // subgroup_size)
            )
            if divides(op, m, each * count * pv.m)
        ]
        columns = [
            tile for tile in range(pv.n, 257, pv.n) if divides(op, n, tile) and 4 * tile >= op.sizes[n]
        ]
        unit = max(pv.k, qk.n)
        steps = [unit * count for count in (1, 2, 3, 4, 6, 8, 16) if divides(op, k2, unit * count)]
        for (tile_m, count), tile_n, step in itertools.product(rows, columns, steps):
            threads = count * subgroup_size
            shared = ((tile_m + step) * (op.extent("k1") + 8) + step * (tile_n + 8) + tile_m * step) * width
            held = tile_m * (tile_n + step) // threads
            copies_divide = all(
                size * width % (threads * 4) == 0 for size in (step * op.extent("k1"), step * tile_n)
            )
            if (
                shared <= chip.shared_memory_bytes
                and copies_divide
                and held <= 0.75 * occupancy.register_limit(chip, threads)
            ):
                yield {
                    "pipeline": "VectorDistribute",
                    "threads": threads,
                    "subgroup_size": subgroup_size,
                    "workgroup": spread(op, {m: tile_m, n: tile_n}, parallel=1),
                    "reduction": spread(op, {**dict.fromkeys(op.roles["k2"], 1), k2: step}),
                    "promote_operands": (0, 1, 2),
                    "qk_mma": qk.name,
                    "pv_mma": pv.name,
                    "subgroups": spread(op, {m: count}, parallel=1, reduction=1),
                    **({"col_major": 1} if _transposes(qk) else {}),
                }


def _transposes(mma: Mma) -> bool:
    """With both of AMD's instructions transposed, the first's result is laid out as the second reads it."""
    return not mma.name.startswith(("NV_", "WMMAR3"))


def _lane_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """With no instruction to use, as in decoding, each lane takes one key at a time."""
    if not (op.roles["n"] and op.roles["k1"] and op.roles["k2"]):
        return
    n, k1, k2 = (op.roles[role][-1] for role in ("n", "k1", "k2"))
    subgroup_size = chip.subgroup_sizes[0]
    vector = max(
        v
        for v in powers_of_two(1, 128 // elements.bits(op.operands[0].element))
        if divides(op, k1, v) and divides(op, n, v)
    )
    for keys, tile_n in itertools.product(powers_of_two(1, chip.max_threads), powers_of_two(vector, 64)):
        usable = (
            subgroup_size <= keys <= max(2 * op.sizes[k2], subgroup_size)
            if op.dynamic[k2]
            else divides(op, k2, keys)
        )
        if usable and divides(op, n, tile_n):
            yield {
                "pipeline": "VectorDistribute",
                "threads": max(keys, subgroup_size),
                "subgroup_size": subgroup_size,
                "workgroup": spread(op, {n: tile_n}, parallel=1),
                "partial_reduction": spread(op, {**dict.fromkeys(op.roles["k2"], 1), k2: keys}),
                "lanes": spread(op, {k2: min(keys, subgroup_size)}, parallel=1, reduction=1),
                "subgroups": spread(op, {k2: max(keys // subgroup_size, 1)}, parallel=1, reduction=1),
                "vector": vector,
            }


def _fine_knobs(tiling: Knobs) -> Choices:
    if "qk_mma" not in tiling:
        return {}
    return {"unpadded_banks": (1,), "reorder": (1,), "promote_operands": ((1, 2),)}


def _config(dispatch: Dispatch, knobs: Knobs) -> Config:
    op = dispatch.op
    promoted = tiles(knobs, "promote_operands")

    def matmul(name: str, without: str, vectorized: str, operands: Sequence[int]) -> str:
        loops = [loop for loop in range(len(op.sizes)) if loop not in op.roles[without]]
        entries = [f"subgroup_basis = {basis(tiles(knobs, 'subgroups'), loops)}"]
        if promoted:
            entries.append(f"mma_kind = {mma_attribute(knobs[f'{name}_mma'], 'col_major' in knobs)}")
            entries += _promotion(operands)
        else:
            thread = [knobs["vector"] if loop == op.roles[vectorized][-1] else 0 for loop in loops]
            entries += [f"lane_basis = {basis(tiles(knobs, 'lanes'), loops)}", f"thread = {thread}"]
        return f"{name}_attrs = {{lowering_config = {gpu_lowering({}, *entries)}}}"

    qk = matmul("qk", "n", "k1", [operand for operand in promoted if operand < 2])
    decomposition = Annotation(
        dispatch.root or 0, "decomposition_config", f"{{{matmul('pv', 'k1', 'n', [1])}, {qk}}}"
    )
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
    matrix = table.has("promote_operands") > 0
    tile_bytes = step * (depth + n) * width
    subgroups = threads / table.number("subgroup_size", 1)
    memory = (
        tile_bytes / occupancy.GLOBAL_BYTES_PER_CYCLE
        + matrix * tile_bytes * subgroups / occupancy.SHARED_BYTES_PER_CYCLE
    )
    compute = m * step * ((depth + n) / np.where(matrix, 4096 / width, 128) + 1 / 16) + m * n / 32
    held = np.where(matrix, m * (n + step + depth * width / 4) / threads, m * n)
    demand = occupancy.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=2 * occupancy.BASE_REGISTERS + held + tile_bytes / (4 * threads),
        shared_bytes=matrix * (tile_bytes + m * depth * width),
        steps=2 * steps + 1,
        busy_cycles=steps * (memory + compute),
    )
    return occupancy.estimate(chip, demand, tile_m=m, tile_n=n, tile_k=step, held=held, each_m=m / subgroups)
