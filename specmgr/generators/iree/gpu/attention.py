"""Attention, as `online_attention`: on matrix instructions, with a query for each lane, or with a key for each lane."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from specmgr.core import elements
from specmgr.core.ops import Op, Operand
from specmgr.core.records import Annotation, Config, Dispatch, Knobs, tiles
from specmgr.generators import gpu_model
from specmgr.generators.iree.gpu import matmul_cost
from specmgr.generators.iree.gpu.copies import can_share_copy
from specmgr.generators.iree.tiles import Table, divides, fits, gpu_knobs, key_step, spread
from specmgr.iree.knobs import PLAIN_COPY, basis, gpu_config, gpu_lowering, mma_attribute
from specmgr.iree.target import Chip, Mma, shared_bytes
from specmgr.search.space import Choices, Estimate, Space, powers_of_two

_ROW_INSTRUCTIONS = (1, 2, 3, 4)
_KEY_INSTRUCTIONS = (1, 2, 3, 4, 6, 8, 16)
_WIDEST_COLUMNS = 256
_FEW_QUERIES = 16


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    tilings = list(_mma_tilings(dispatch, chip))
    rows = (tiles(tiling, "workgroup")[op.roles["m"][-1]] for tiling in tilings)
    if min(max(rows, default=0), op.extent("m")) < _FEW_QUERIES:
        tilings += _key_tilings(op, chip)
        if op.extent("m") >= _FEW_QUERIES and not (dispatch.may_be_empty and any(op.dynamic)):
            tilings += _query_tilings(op, chip)
    if "flush_denormals" in dispatch.default.knobs:  # Keep the numerics that IREE chose.
        tilings = [{**tiling, "flush_denormals": 1} for tiling in tilings]
    return Space(tilings, partial(_config, dispatch), partial(_estimate, op, chip), _fine_knobs)


def _mma_tilings(dispatch: Dispatch, chip: Chip) -> Iterator[Knobs]:
    """Yield tilings on matrix instructions. IREE masks partial tiles, so no length has to be a multiple."""
    op = dispatch.op
    if not all(op.roles[role] for role in ("m", "n", "k1", "k2")) or op.dynamic[op.roles["k1"][-1]]:
        return
    m, n, k2 = (op.roles[role][-1] for role in ("m", "n", "k2"))
    query, key, value = (operand.element for operand in op.operands[:3])
    width, subgroup_size = elements.bits(query) // 8, chip.subgroup_sizes[0]
    plain = [mma for mma in chip.mmas if mma.batch == 1 and not mma.name.startswith(("VD", "NV_WMMA"))]
    firsts = [mma for mma in plain if mma.types == (query, key, "f32")]
    seconds = [mma for mma in plain if mma.types == (value, value, "f32")]
    masking = [pv for pv in seconds if _keeps_scores_in_registers(pv, chip)]
    for qk, pv in itertools.product(firsts, seconds):
        if (qk.m, qk.n) != (pv.m, pv.n):
            continue
        splits = itertools.product(_ROW_INSTRUCTIONS, powers_of_two(1, chip.max_threads // subgroup_size))
        heights = ((each * count * pv.m, count) for each, count in splits)
        rows = [(height, count) for height, count in heights if fits(op, m, height, pv.m)]
        if (not masking or dispatch.may_be_empty) and not divides(op, m, pv.m):
            rows.append((1, 1))  # One row at a time needs no mask along the queries.
        unit = max(pv.k, qk.n)
        lengths = (unit * count for count in _KEY_INSTRUCTIONS if count == 1 or unit * count <= op.sizes[k2])
        steps = [step for step in lengths if fits(op, k2, step, unit)]
        for (tile_m, count), tile_n, step in itertools.product(rows, _columns(op, pv), steps):
            threads = count * subgroup_size
            # The queries and keys, the values, and the scores. Rows of operands are padded by 8 elements.
            shapes = ((tile_m + step, op.extent("k1"), 8), (step, tile_n, 8), (tile_m, step, 0))
            shared = sum(shared_bytes(height, row * width, pad * width) for height, row, pad in shapes)
            held = tile_m * (tile_n + step) // threads
            if shared > chip.shared_memory_bytes or held > 0.75 * gpu_model.register_limit(chip, threads):
                continue
            # If the loop over the keys may not run at all, nothing is hoisted out of it, and a mask then clashes.
            if op.dynamic[m] and op.dynamic[k2] and tile_m > 1 and dispatch.may_be_empty:
                continue
            whole = (divides(op, m, tile_m) and tile_m > 1) or divides(op, k2, step)
            # A single row needs no mask of its own, but IREE cannot mask its keys under a virtual instruction.
            masks = pv in masking if tile_m > 1 else not any(mma.name.startswith("V") for mma in (qk, pv))
            if not whole and (not masks or _masks_clash(op, qk, tile_m, step)):
                continue
            tile = {m: tile_m, n: tile_n, k2: step, **{loop: op.sizes[loop] for loop in op.roles["k1"]}}
            promoted = tuple(i for i in range(3) if _can_promote(op, op.operands[i], tile, threads))
            yield {
                **gpu_knobs("VectorDistribute", threads, subgroup_size),
                "workgroup": spread(op, {m: tile_m, n: tile_n}, parallel=1),
                "reduction": key_step(op, step),
                "promote_operands": promoted,
                "qk_mma": qk.name,
                "pv_mma": pv.name,
                "subgroups": spread(op, {m: count}, parallel=1, reduction=1),
                **({"col_major": 1} if _transposes(qk) else {}),
            }


def _query_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield tilings in which a lane, or a few, keeps one query, and a subgroup's lanes read the same keys."""
    if not all(op.roles[role] for role in ("m", "n", "k1", "k2")):
        return
    m, n, k1, k2 = (op.roles[role][-1] for role in ("m", "n", "k1", "k2"))
    subgroup_size, vector = chip.subgroup_sizes[0], _vector(op)
    for share, subgroups, step in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8, 16)):
        rows = subgroup_size // share * subgroups
        held = (op.extent("k1") + op.sizes[n]) // share
        if (
            all(divides(op, loop, share * vector) for loop in (n, k1))
            and fits(op, m, rows)
            and (divides(op, k2, step) or divides(op, m, rows))
            and held <= 0.5 * chip.registers
            and held * step <= 512  # Every step is unrolled, so this bounds the compile time.
        ):
            yield {
                **gpu_knobs("VectorDistribute", subgroups * subgroup_size, subgroup_size),
                "workgroup": spread(op, {m: rows, n: op.sizes[n]}, parallel=1),
                "reduction": key_step(op, step),
                "lanes": spread(op, {m: subgroup_size // share}, parallel=1, reduction=1),
                "lanes_per_query": share,
                "subgroups": spread(op, {m: subgroups}, parallel=1, reduction=1),
                "vector": vector,
            }


def _key_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield tilings in which a workgroup has one query, as in decoding, and each lane takes one key at a time."""
    if not (op.roles["n"] and op.roles["k1"] and op.roles["k2"]):
        return
    n, k2 = (op.roles[role][-1] for role in ("n", "k2"))
    subgroup_size, vector = chip.subgroup_sizes[0], _vector(op)
    for keys, tile_n in itertools.product(powers_of_two(1, chip.max_threads), powers_of_two(vector, 64)):
        padded = subgroup_size <= keys <= max(2 * op.sizes[k2], subgroup_size)
        whole = divides(op, k2, keys) and not op.dynamic[k2]
        # For a partial reduction IREE pads the keys, which needs a mask operand and is very slow to compile.
        # A plain one masks them, at the price of summing across the lanes in every step.
        level = "partial_reduction" if whole else "reduction"
        if (whole or padded) and divides(op, n, tile_n):
            yield {
                **gpu_knobs("VectorDistribute", max(keys, subgroup_size), subgroup_size),
                "workgroup": spread(op, {n: tile_n}, parallel=1),
                level: key_step(op, keys),
                "lanes": spread(op, {k2: min(keys, subgroup_size)}, parallel=1, reduction=1),
                "subgroups": spread(op, {k2: max(keys // subgroup_size, 1)}, parallel=1, reduction=1),
                "vector": vector,
            }


def _vector(op: Op) -> int:
    loops = (op.roles["k1"][-1], op.roles["n"][-1])
    lengths = powers_of_two(1, 128 // elements.bits(op.operands[0].element))
    return max(length for length in lengths if all(divides(op, loop, length) for loop in loops))


def _columns(op: Op, pv: Mma) -> list[int]:
    """List tiles of the values' width. A width that no instruction divides is left whole, and masked."""
    n = op.roles["n"][-1]
    widths = range(pv.n, _WIDEST_COLUMNS + 1, pv.n)
    dividing = [width for width in widths if divides(op, n, width) and 4 * width >= op.sizes[n]]
    return dividing or ([] if op.dynamic[n] else [-(-op.sizes[n] // pv.n) * pv.n])


def _masks_clash(op: Op, qk: Mma, rows: int, step: int) -> bool:
    """Whether IREE would report "failed to distribute" for a tile that is masked along queries and keys.

    It builds each mask from a vector of indices, and merges those of equal length. A merged one is hoisted out
    of the loop over the keys, where it can have only one layout, though its two uses need different ones. The
    lengths are those of the tile, counted both in elements and in instructions.
    """
    row_instructions = -(-rows // qk.m)
    return step in (row_instructions * qk.m, row_instructions) or (
        rows == op.extent("k1") and row_instructions == step // qk.n and qk.m != qk.n
    )


def _keeps_scores_in_registers(pv: Mma, chip: Chip) -> bool:
    """Whether the second instruction reads the scores as the first one leaves them.

    Otherwise they pass through shared memory, and IREE cannot store a mask of two dimensions there.
    """
    each = pv.m * pv.k // chip.subgroup_sizes[0]
    return pv.name.startswith(("NV_", "WMMAR4")) or (pv.name.startswith("MFMA") and each == 4)


def _can_promote(op: Op, operand: Operand, tile: Mapping[int, int], threads: int) -> bool:
    """Whether the threads can copy an operand's tile. One that is longer than its loop shrinks to the loop."""
    loops = [dim[-1] for dim in operand.loops if dim and dim[-1] in tile]
    shape = tuple(tile[loop] if op.dynamic[loop] else min(tile[loop], op.sizes[loop]) for loop in loops)
    return 1 not in shape and can_share_copy(shape, elements.bits(operand.element), threads)


def _transposes(mma: Mma) -> bool:
    """Whether to transpose both instructions, so that the first's result is laid out as the second reads it."""
    return not mma.name.startswith(("NV_", "WMMAR3"))


def _fine_knobs(tiling: Knobs) -> Choices:
    if "qk_mma" not in tiling:
        return {}
    promoted = tiles(tiling, "promote_operands")
    choices: Choices = {"unpadded_banks": (1,), "reorder": (1,)}
    without_queries = tuple(index for index in promoted if index != 0)
    return {**choices, "promote_operands": (without_queries,)} if 0 in promoted else choices


def _config(dispatch: Dispatch, knobs: Knobs) -> Config:
    op = dispatch.op
    promoted = tiles(knobs, "promote_operands")

    def matmul(name: str, without: str, vectorized: str, operands: Sequence[int]) -> str:
        loops = [loop for loop in range(len(op.sizes)) if loop not in op.roles[without]]
        entries = [f"subgroup_basis = {basis(tiles(knobs, 'subgroups'), loops)}"]
        if "qk_mma" in knobs:
            entries.append(f"mma_kind = {mma_attribute(knobs[f'{name}_mma'], 'col_major' in knobs)}")
            if operands:
                entries += [f"promote_operands = {list(operands)}", _plain_copies(operands)]
        else:
            along, lanes = op.roles[vectorized][-1], list(tiles(knobs, "lanes"))
            lanes[along] = int(str(knobs.get("lanes_per_query", 1)))
            thread = [knobs["vector"] if loop == along else 0 for loop in loops]
            entries += [f"lane_basis = {basis(tuple(lanes), loops)}", f"thread = {thread}"]
        return f"{name}_attrs = {{lowering_config = {gpu_lowering({}, *entries)}}}"

    qk = matmul("qk", without="n", vectorized="k1", operands=[index for index in promoted if index < 2])
    # The values are operand 2 of the attention, and operand 1 of its second matmul.
    pv = matmul("pv", without="k1", vectorized="n", operands=[1] if 2 in promoted else [])
    decomposition = Annotation(dispatch.root or 0, "decomposition_config", f"{{{pv}, {qk}}}")
    lowering = gpu_lowering(knobs, _plain_copies(promoted)) if promoted else gpu_lowering(knobs)
    return gpu_config(knobs, lowering, (decomposition,))


def _plain_copies(operands: Sequence[int]) -> str:
    return f"promotion_types = [{', '.join([PLAIN_COPY] * len(operands))}]"


def _estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    width, depth = elements.bits(op.operands[0].element) / 8, op.extent("k1")
    threads = table.number("threads", 1)
    m, n = (table.product("workgroup", op.roles[role]) for role in "mn")
    step = table.product("reduction", op.roles["k2"]) * table.product("partial_reduction", op.roles["k2"])
    steps = np.ceil(op.extent("k2") / step)
    matrix = table.has("qk_mma")
    by_key = ~matrix & ~table.has("lanes_per_query")
    tile_bytes = step * (depth + n) * width
    subgroups = threads / table.number("subgroup_size", 1)
    shared_cycles = np.where(by_key, 0, tile_bytes * subgroups / gpu_model.SHARED_BYTES_PER_CYCLE)
    memory = tile_bytes / gpu_model.GLOBAL_BYTES_PER_CYCLE + shared_cycles
    rows = np.where(matrix, np.maximum(m, _FEW_QUERIES), m)  # An instruction takes as long for one row.
    compute = rows * step * ((depth + n) / np.where(matrix, 4096 / width, 128) + 1 / 16) + m * n / 32
    held = np.where(by_key, m * n, m * (n + step + depth * width / 4) / threads)
    demand = gpu_model.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=2 * gpu_model.BASE_REGISTERS + held + tile_bytes / (4 * threads),
        shared_bytes=matrix * (tile_bytes + m * depth * width),
        steps=2 * steps + 1,
        busy_cycles=steps * (memory + compute),
    )
    found = gpu_model.estimate(chip, demand, tile_m=m, tile_n=n, tile_k=step, held=held, each_m=m / subgroups)
    factors = matmul_cost.attention_factors(chip, found.traits) if matmul_cost.has_mfma(chip) else 1
    return Estimate(found.cost * np.where(matrix, factors, 1), found.traits)
