"""GPU tilings of anything with the loops of a matmul: contractions, and convolutions seen as one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from specmgr import elements
from specmgr.records import Config, Knobs, Op
from specmgr.spaces import occupancy
from specmgr.spaces.configs import gpu_config, gpu_lowering, tiles
from specmgr.spaces.space import Choices, Column, Estimate
from specmgr.spaces.tiles import Table, divides, fits, is_power_of_two, spread
from specmgr.target import Chip, Mma

_INSTRUCTIONS_PER_SUBGROUP = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_SUBGROUPS = (1, 2, 3, 4, 5, 6, 8, 16)
_K_INSTRUCTIONS = (1, 2, 3, 4, 5, 6, 8, 16)
_THREAD_TILES = (1, 2, 3, 4, 6, 8, 12, 16)
_THREADS_ALONG = (1, 2, 4, 8, 16, 32, 64, 128)
_K_STEPS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
_BANK_PADDING_BYTES = 8
_COPY_BYTES = 16


class _Side(NamedTuple):
    """How the M loops or the N loops are split among the workers: subgroups, or threads."""

    workgroup: dict[int, int]
    each: dict[int, int]
    counts: dict[int, int]
    tile: int
    workers: int
    whole: bool


class Shape(NamedTuple):
    """What the pruning rules need to know of a tiling."""

    m: int
    n: int
    k: int
    threads: int
    batch: int = 1


def usable_mmas(op: Op, chip: Chip) -> list[Mma]:
    """A block instruction needs a batch loop. The sparse ones serve only the few rows that they are for."""
    types = tuple(operand.element for operand in op.operands)
    if not (op.roles["m"] and op.roles["n"]):
        return []
    return [
        mma
        for mma in chip.mmas
        if mma.types == types
        and "_WMMA_" not in mma.name  # NVIDIA's WMMA has no layout that IREE can distribute.
        and (mma.batch == 1 or any(divides(op, loop, mma.batch) for loop in op.roles["batch"][-1:]))
        and (not mma.name.startswith("VD") or op.extent("m") <= 2 * mma.m)
    ]


def left_out(op: Op, chip: Chip, shape: Shape) -> str | None:
    """Name the rule by which a tiling is not worth compiling."""
    lhs, rhs, accumulator = _widths(op)
    if shape.threads > chip.max_threads:
        return "too many threads"
    words = shape.batch * shape.m * shape.n * max(accumulator, 2) // (4 * shape.threads)
    if words > 0.75 * occupancy.register_limit(chip, shape.threads):
        return "the accumulators would spill"
    padding = _BANK_PADDING_BYTES * (max(shape.m, shape.k) + max(shape.n, shape.k))
    tile_bytes = (shape.m * lhs + shape.n * rhs) * shape.k
    if shape.batch * (tile_bytes + padding) > chip.shared_memory_bytes:
        return "too much shared memory"
    if shape.batch * tile_bytes > 4 * 128 * shape.threads:
        return "the copies to shared memory would spill"
    short, long = sorted((shape.m, shape.n))
    if long > 16 * short and min(op.extent("m"), op.extent("n")) > 2 * short:
        return "a sliver reuses too little"
    return None


def mma_tilings(op: Op, chip: Chip, distributed: bool, **fixed: int) -> Iterator[Knobs]:
    """Tiles in units of a matrix instruction, padded where they do not divide."""
    subgroup_size = chip.subgroup_sizes[0]
    k_loop = op.roles["k"][-1]
    prefetch = {"prefetch": 2} if chip.backend == "hip" and "prefetch" not in fixed else {}
    for mma in usable_mmas(op, chip):
        batch = dict.fromkeys(op.roles["batch"][-1:], mma.batch)
        steps = [(n, n * mma.k) for n in _K_INSTRUCTIONS if fits(op, k_loop, n * mma.k, mma.k)]
        sides = (
            _sides(op, "m", mma.m, _INSTRUCTIONS_PER_SUBGROUP, _SUBGROUPS),
            _sides(op, "n", mma.n, _INSTRUCTIONS_PER_SUBGROUP, _SUBGROUPS),
        )
        in_instructions = {n: spread(op, {k_loop: n}, reduction=1) for n, _ in steps}
        in_elements = {k: spread(op, {k_loop: k}, reduction=1) for _, k in steps}
        for m, n in itertools.product(*sides):
            threads = m.workers * n.workers * subgroup_size
            allowed = [
                (count, k)
                for count, k in (steps if threads <= chip.max_threads else ())
                if _is_regular(m, n, count)
                and not left_out(op, chip, Shape(m.tile, n.tile, k, threads, mma.batch))
            ]
            if not allowed:
                continue
            workgroup = spread(op, batch | m.workgroup | n.workgroup, parallel=1)
            common: Knobs = {
                "threads": threads,
                "subgroup_size": subgroup_size,
                "mma_kind": mma.name,
                "workgroup": workgroup,
                "promote_operands": (0, 1),
                **prefetch,
                **fixed,
            }
            subgroup = spread(op, (dict.fromkeys(batch, 1) if mma.batch > 1 else {}) | m.each | n.each)
            counts = spread(op, m.counts | n.counts, parallel=1, reduction=1)
            for count, k in allowed:
                whole = m.whole and n.whole and divides(op, k_loop, k)
                if _fuses(mma):
                    padding = {} if whole else {"padding": tuple(map(max, workgroup, in_elements[k]))}
                    yield {
                        "pipeline": "TileAndFuse",
                        "reduction": in_instructions[count],
                        "subgroup": subgroup,
                        **common,
                        **padding,
                    }
                if distributed and whole and _distributes(op, mma, m, n, k, threads):
                    yield {
                        "pipeline": "VectorDistribute",
                        "reduction": in_elements[k],
                        "subgroup_basis": counts,
                        **common,
                    }


def thread_tilings(op: Op, chip: Chip, **fixed: int) -> Iterator[Knobs]:
    """Each thread keeps a small tile of the result, and the operands pass through shared memory."""
    subgroup_size = chip.subgroup_sizes[0]
    k_loop = op.roles["k"][-1]
    least = min(8, op.sizes[k_loop])
    steps = {k: spread(op, {k_loop: k}, reduction=1) for k in _K_STEPS if k >= least and fits(op, k_loop, k)}
    sides = (_sides(op, role, 1, _THREAD_TILES, _THREADS_ALONG) for role in "mn")
    for m, n in itertools.product(*sides):
        threads = m.workers * n.workers
        each = m.tile * n.tile // threads
        too_few = each < 4 and op.extent("m") * op.extent("n") > 1 << 16
        if threads % subgroup_size or threads > 512 or each > 128 or too_few:
            continue
        workgroup = spread(op, m.workgroup | n.workgroup, parallel=1)
        thread = spread(op, m.each | n.each, parallel=1)
        for k, reduction in steps.items():
            # Every step of K is unrolled, so this bounds the compile time.
            if (
                each * k <= 2048
                and _is_regular(m, n, k)
                and not left_out(op, chip, Shape(m.tile, n.tile, k, threads))
            ):
                whole = m.whole and n.whole and divides(op, k_loop, k)
                yield {
                    "pipeline": "TileAndFuse",
                    "threads": threads,
                    "subgroup_size": subgroup_size,
                    "workgroup": workgroup,
                    "reduction": reduction,
                    "thread": thread,
                    "promote_operands": (0, 1),
                    **({} if whole else {"padding": tuple(map(max, workgroup, reduction))}),
                    **fixed,
                }


def fine_knobs(op: Op, chip: Chip, tiling: Knobs) -> Choices:
    if "promote_operands" not in tiling:
        return {}
    fused, padded = tiling["pipeline"] == "TileAndFuse", "padding" in tiling
    choices: dict[str, Sequence[int | str | tuple[int, ...]]] = {"unpadded_banks": (1,)}
    if _transposes(op, tiling):
        choices["reorder"] = (1,)
    if not padded:
        choices["promote_operands"] = ((0,), (1,))
    if fused:
        direct = chip.direct_loads and "mma_kind" in tiling and not padded and "igemm" not in tiling
        choices["promotion"] = ("swizzle", "direct_load") if direct else ("swizzle",)
    if chip.backend == "hip":  # Only the ROCDL pipeline prefetches.
        choices["prefetch"] = (0, 3) if tiling.get("prefetch") else (2, 3)
    return choices


def config(op: Op, chip: Chip, knobs: Knobs) -> Config:
    more = []
    if knobs["pipeline"] == "TileAndFuse":
        if str(knobs.get("mma_kind")).startswith("NV_MMA_SYNC"):
            more.append("convert_acc_gemm")  # Without it, these instructions misread a nonzero accumulator.
        if knobs.get("reorder"):
            more.append(f"workgroup_reordering_strategy = {_transposition(chip)}")
    if "promotion" in knobs:
        types = (_promotion(op, chip, knobs, operand) for operand in tiles(knobs, "promote_operands"))
        more.append(f"promotion_types = [{', '.join(types)}]")
    return gpu_config(knobs, gpu_lowering(knobs, *more))


def estimate(op: Op, chip: Chip, points: Sequence[Knobs]) -> Estimate:
    table = Table(op, points)
    lhs, rhs, accumulator = _widths(op)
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

    each_m, each_n = each("m", m, unit_m), each("n", n, unit_n)
    lanes = np.where(matrix, table.number("subgroup_size", 1), 1)
    steps = np.ceil(op.extent("k") / k)
    tile_bytes = batch * (m * lhs + n * rhs) * k
    read_bytes = threads / lanes * (each_m * lhs + each_n * rhs) * k
    promoted = table.has("promote_operands") > 0

    def row_use(operand: int, width: float, tile: Column) -> Column:
        innermost = op.operands[operand].loops[-1] if op.operands[operand].loops else ()
        row = k if set(innermost) & set(op.reductions) else tile
        return np.sqrt(np.minimum(row * width / occupancy.CACHE_LINE_BYTES, 1))

    fetched = batch * k * (m * lhs / row_use(0, lhs, m) + n * rhs / row_use(1, rhs, n))
    split_k = table.has("partial_reduction") > 0
    # Lanes of a subgroup that read the same value share one access.
    reread = np.where(split_k, 0, np.where(matrix, read_bytes, read_bytes / 2))
    memory = fetched / occupancy.GLOBAL_BYTES_PER_CYCLE + np.where(
        promoted,
        (reread + tile_bytes) / occupancy.SHARED_BYTES_PER_CYCLE,
        reread / occupancy.GLOBAL_BYTES_PER_CYCLE,
    )
    compute = batch * m * n * k / np.where(matrix, 4096 / lhs, 128)
    held = np.where(split_k, m * n, batch * m * n * max(accumulator, 2) / (4 * threads))
    operands = (each_m * lhs + each_n * rhs) * np.minimum(k, 2 * unit_k) / (4 * lanes)
    demand = occupancy.Demand(
        workgroups=table.count("workgroup", op.parallel),
        threads=threads,
        registers=occupancy.BASE_REGISTERS + held + np.maximum(operands, tile_bytes / (4 * threads)),
        shared_bytes=np.where(promoted, tile_bytes, 0),
        steps=steps + 1,
        busy_cycles=steps * (memory + compute)
        + batch * m * n * accumulator / occupancy.GLOBAL_BYTES_PER_CYCLE,
    )
    copied = np.minimum(m * lhs, n * rhs) * k / threads
    even = (m * lhs * k % (threads * _COPY_BYTES) == 0) & (n * rhs * k % (threads * _COPY_BYTES) == 0)
    found = occupancy.estimate(
        chip,
        demand,
        tile_m=m,
        tile_n=n,
        tile_k=k,
        each_m=each_m,
        each_n=each_n,
        held=held,
        reuse=m * n / (m + n),
        register_reuse=each_m * each_n / (each_m + each_n),
        copied_bytes=copied,
        even_copies=1.0 + even,
    )
    # Copies that do not split evenly into full vectors get narrow loads, or a tail loop.
    return Estimate(found.cost * np.where(even | ~promoted, 1, 1.25), found.traits)


def _widths(op: Op) -> tuple[int, int, int]:
    lhs, rhs, accumulator = (max(elements.bits(operand.element) // 8, 1) for operand in op.operands[:3])
    return lhs, rhs, accumulator


def _sides(op: Op, role: str, unit: int, per_worker: Sequence[int], workers: Sequence[int]) -> list[_Side]:
    """Split the innermost loop, and where that one is short, the next one out too."""
    *outer, inner = op.roles[role]
    splits = [
        (each, count)
        for each, count in itertools.product(per_worker, workers)
        if fits(op, inner, each * count * unit, unit) and each * count * unit <= 512
    ]
    ones = dict.fromkeys(outer, 1)
    sides = [
        _Side(
            {inner: each * count * unit},
            {**ones, inner: each},
            {inner: count},
            each * count * unit,
            count,
            divides(op, inner, each * count * unit),
        )
        for each, count in splits
    ]
    second = next((loop for loop in reversed(outer) if op.sizes[loop] > 1), None)
    if second is None or op.sizes[inner] >= 128:
        return sides
    widest = max((side.tile for side in sides), default=0)
    return sides + [
        _Side(
            {**side.workgroup, second: each * count},
            {**side.each, second: each},
            {**side.counts, second: count},
            side.tile * each * count,
            side.workers * count,
            side.whole and divides(op, second, each * count),
        )
        for side in sides
        for each, count in itertools.product(per_worker[:8], workers[:7])
        if 2 * side.tile >= widest
        and 1 < each * count <= 256 // side.tile
        and each * side.each[inner] <= per_worker[-1]
        and (divides(op, second, each * count) or (op.dynamic[second] and fits(op, second, each * count)))
    ]


def _is_regular(m: _Side, n: _Side, k: int) -> bool:
    """Allow factors other than two in one of a tiling's three directions, which keeps a space in the thousands."""
    return is_power_of_two(m.tile) + is_power_of_two(n.tile) + is_power_of_two(k) >= 2 or (
        is_power_of_two(k) and is_power_of_two(m.workers * n.workers)
    )


def _fuses(mma: Mma) -> bool:
    """TileAndFuse cannot place the accumulator of a virtual 32x32 instruction."""
    return not (mma.name.startswith("VMFMA") and mma.m == 32)


def _distributes(op: Op, mma: Mma, m: _Side, n: _Side, k: int, threads: int) -> bool:
    """VectorDistribute fails unless each operand's tile splits evenly into one vector for each thread."""
    if mma.batch > 1 or mma.name.startswith("VD") or len(m.workgroup) + len(n.workgroup) > 2:
        return False
    for operand, tile, width in zip(op.operands, (m.tile, n.tile), _widths(op), strict=False):
        vectors = (k if set(operand.loops[-1]) & set(op.reductions) else tile) * width // _COPY_BYTES
        if (
            not vectors
            or (vectors % threads and threads % vectors)
            or tile * k * width % (threads * _COPY_BYTES)
        ):
            return False
    return True


def _transposes(op: Op, tiling: Knobs) -> bool:
    """IREE transposes only a grid of two loops, and under TileAndFuse only one that is wider than high."""
    if len(op.sizes) - len(op.reductions) != 2:
        return False
    rows, columns = (op.sizes[loop] / tiles(tiling, "workgroup")[loop] for loop in op.parallel)
    return tiling["pipeline"] == "VectorDistribute" or rows < columns


def _transposition(chip: Chip) -> str:
    """IREE transposes the grid where that would load fewer tiles on a chip of this many dies and units."""
    dies = 8 if chip.arch in ("gfx942", "gfx950") else 1
    return f"#iree_gpu.conditional_transpose<{dies}, {max((chip.compute_units or 304) // dies, 1)}>"


def _promotion(op: Op, chip: Chip, knobs: Knobs, operand: int) -> str:
    if knobs["promotion"] == "direct_load":
        return "#iree_gpu.use_global_load_dma"
    unit_k = next((mma.k for mma in chip.mmas if mma.name == knobs.get("mma_kind")), 1)
    sizes = list(map(max, tiles(knobs, "workgroup"), tiles(knobs, "reduction")))
    sizes[op.roles["k"][-1]] *= unit_k
    width = _widths(op)[operand]
    row = sizes[op.operands[operand].loops[-1][-1]]
    total = math.prod(sizes[dim[-1]] for dim in op.operands[operand].loops if dim)
    # Permute vectors within a row of banks, or within a row of the tile where that is longer.
    row, vector = max(row, occupancy.CACHE_LINE_BYTES // width), _COPY_BYTES // width
    if not is_power_of_two(row) or total % row:
        return "#iree_gpu.derived_thread_config"
    return (
        "#iree_gpu.swizzle_operand<copy_config = #iree_gpu.derived_thread_config, "
        f"swizzle = #iree_codegen.xor_shuffle<{row}, {vector}>>"
    )
