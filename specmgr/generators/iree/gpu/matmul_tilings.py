"""GPU tilings of anything with the loops of a matmul: contractions, and convolutions seen as one."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from specmgr.core import elements
from specmgr.core.ops import Op
from specmgr.core.records import Knobs
from specmgr.generators import gpu_model
from specmgr.generators.iree.gpu.copies import can_share_copy
from specmgr.generators.iree.tiles import (
    covers,
    divides,
    fits,
    gpu_knobs,
    is_power_of_two,
    spread,
)
from specmgr.iree.target import Chip, Mma, shared_bytes
from specmgr.search.space import powers_of_two

COPY_BYTES = 16
K_INSTRUCTIONS = (*range(1, 17), 32)
_COMMON_K_INSTRUCTIONS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 32)
_K_STEPS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
_MOST_UNROLLED = 2048
_LONGEST_TILE = 512
_MOST_SUBGROUPS = 16
_MOST_INSTRUCTIONS = 20
_COMMON_INSTRUCTIONS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_COMMON_SUBGROUPS = (1, 2, 3, 4, 5, 6, 8, 16)
_THREAD_TILES = (1, 2, 3, 4, 6, 8, 12, 16)
_THREADS_ALONG = (1, 2, 4, 8, 16, 32, 64, 128)
# IREE lists a sparse instruction for these chips, which have none.
_NO_SPARSE_MFMA = ("gfx908", "gfx90a")


class _Side(NamedTuple):
    """The M or the N side of a workgroup's tile, and how its workers (subgroups or threads) share it."""

    workgroup: dict[int, int]
    """By loop, the tile's size. `each` has what one worker takes of it, and `counts` the number of workers."""
    each: dict[int, int]
    counts: dict[int, int]
    tile: int
    workers: int
    whole: bool
    """Whether the tile divides all of these loops."""


class _Step(NamedTuple):
    """A step along K."""

    instructions: int
    length: int
    in_instructions: tuple[int, ...]
    """The reduction tile as TileAndFuse takes it. VectorDistribute takes `in_elements`."""
    in_elements: tuple[int, ...]
    whole: bool
    """Whether it divides K."""


class TileShape(NamedTuple):
    """What the pruning rules need to know of a tiling."""

    m: int
    n: int
    k: int
    threads: int
    batch: int = 1


def left_out(op: Op, chip: Chip, shape: TileShape) -> str | None:
    """Say why a tiling is not worth compiling, or return None if it is."""
    shape = shape._replace(n=shape.n * op.outputs)  # Horizontally fused matmuls lie side by side.
    if reason := _why_too_large(chip, widths(op), shape):
        return reason
    return "a sliver reuses too little" if _is_sliver(op, shape.m, shape.n) else None


def _is_sliver(op: Op, m: int, n: int) -> bool:
    short, long = (m, n) if m < n else (n, m)
    return long > 16 * short and min(op.extent("m"), op.extent("n")) > 2 * short


def _why_too_large(chip: Chip, element_bytes: tuple[int, int, int], shape: TileShape) -> str | None:
    lhs, rhs, accumulator = element_bytes
    if shape.threads > chip.max_threads:
        return "too many threads"
    words = shape.batch * shape.m * shape.n * max(accumulator, 2) // (4 * shape.threads)
    if words > 0.75 * gpu_model.register_limit(chip, shape.threads):
        return "the accumulators would spill"
    # Either side of a tile may run along the rows, so count the layout that needs more padding.
    sides = ((shape.m, lhs), (shape.n, rhs))
    promoted = sum(shared_bytes(max(side, shape.k), min(side, shape.k) * width) for side, width in sides)
    if shape.batch * promoted > chip.shared_memory_bytes:
        return "too much shared memory"
    if shape.batch * (shape.m * lhs + shape.n * rhs) * shape.k > 4 * 128 * shape.threads:
        return "the copies to shared memory would spill"
    return None


@functools.lru_cache(64)
def _most_instructions(
    chip: Chip, element_bytes: tuple[int, int, int], mma: Mma
) -> Callable[[int, int, int], int]:
    """Return a function of a tile's M, N and threads, which gives how many instructions a step along K has room for.

    It does not depend on an op's sizes, so all of a model's matmuls share its answers.
    """

    @functools.cache
    def most(m: int, n: int, threads: int) -> int:
        def is_too_large(count: int) -> bool:
            return bool(
                _why_too_large(chip, element_bytes, TileShape(m, n, count * mma.k, threads, mma.batch))
            )

        fitting = bisect.bisect_left(K_INSTRUCTIONS, True, key=is_too_large)
        return K_INSTRUCTIONS[fitting - 1] if fitting else 0

    return most


def mma_tilings(op: Op, chip: Chip, distributed: bool, **fixed: int) -> Iterator[Knobs]:
    """Yield tiles in units of a matrix instruction, padded where they do not divide."""
    subgroup_size, promoted = chip.subgroup_sizes[0], tuple(range(op.outputs + 1))
    prefetch = {"prefetch": 2} if chip.backend == "hip" and "prefetch" not in fixed else {}
    # AMD's published winners have all manner of counts, often with odd factors in several directions.
    any_count, pads = chip.backend == "hip", can_pad(op)
    common_sides = partial(_sides_from, per_worker=_COMMON_INSTRUCTIONS, workers=_COMMON_SUBGROUPS)
    sides_of = functools.cache(partial(_all_subgroup_sides if any_count else common_sides, op))
    threads_can_copy = _copy_check(op)
    for mma in _usable_mmas(op, chip):
        batch = dict.fromkeys(op.roles["batch"][-1:], mma.batch)
        each_batch = dict.fromkeys(batch, 1) if mma.batch > 1 else {}
        steps, most_instructions = _steps(op, mma, any_count), _most_instructions(chip, widths(op), mma)
        fuses, distributes = op.outputs == 1 and _fuses(mma), distributed and _distributes(op, mma)
        n_sides = [n for n in sides_of("n", mma.n) if not _cannot_store(op, chip, n)]
        for m, n in itertools.product(sides_of("m", mma.m), n_sides):
            threads, all_n = m.workers * n.workers * subgroup_size, n.tile * op.outputs
            if threads > chip.max_threads or not (most := most_instructions(m.tile, all_n, threads)):
                continue
            allowed = [
                step
                for step in steps
                if step.instructions <= most and (any_count or _is_regular(m, n, step.instructions))
            ]
            if not allowed or _is_sliver(op, m.tile, all_n):
                continue
            workgroup = spread(op, batch | m.workgroup | n.workgroup, parallel=1)
            common: Knobs = {
                "threads": threads,
                "subgroup_size": subgroup_size,
                "mma_kind": mma.name,
                "workgroup": workgroup,
                "promote_operands": promoted,
                **prefetch,
                **fixed,
            }
            subgroup, whole_sides = spread(op, each_batch | m.each | n.each), m.whole and n.whole
            counts = None
            if distributes and whole_sides and len(m.workgroup) + len(n.workgroup) <= 2:
                counts = spread(op, m.counts | n.counts, parallel=1, reduction=1)
            for _, k, in_instructions, in_elements, whole_k in allowed:
                whole = whole_sides and whole_k
                if fuses and (whole or pads):
                    padding = {} if whole else {"padding": tuple(map(max, workgroup, in_elements))}
                    levels: Knobs = {"reduction": in_instructions, "subgroup": subgroup}
                    yield {"pipeline": "TileAndFuse", **levels, **common, **padding}
                # TileAndFuse spills a whole tile of a dynamic K, even of one that is known to be a multiple.
                if (
                    counts
                    and (whole or op.k_multiple % k == 0)
                    and threads_can_copy(m.tile, n.tile, k, threads)
                ):
                    levels = {"reduction": in_elements, "subgroup_basis": counts}
                    yield {"pipeline": "VectorDistribute", **levels, **common}


def _steps(op: Op, mma: Mma, any_count: bool) -> list[_Step]:
    loop = op.roles["k"][-1]
    counts, suits = (K_INSTRUCTIONS, covers) if any_count else (_COMMON_K_INSTRUCTIONS, fits)
    return [
        _Step(
            n, k, spread(op, {loop: n}, reduction=1), spread(op, {loop: k}, reduction=1), divides(op, loop, k)
        )
        for n in counts
        if suits(op, loop, k := n * mma.k, mma.k)
    ]


def thread_tilings(op: Op, chip: Chip, **fixed: int) -> Iterator[Knobs]:
    """Yield tilings in which each thread keeps a small tile of the result, and operands are promoted."""
    subgroup_size = chip.subgroup_sizes[0]
    k_loop = op.roles["k"][-1]
    least = min(8, op.sizes[k_loop])
    steps = {k: spread(op, {k_loop: k}, reduction=1) for k in _K_STEPS if k >= least and fits(op, k_loop, k)}
    # Every step of K is unrolled, so this bounds the compile time.
    most_unrolled = _MOST_UNROLLED if op.form == "plain" else _MOST_UNROLLED // 8
    m_sides, n_sides = (_sides_from(op, role, 1, _THREAD_TILES, _THREADS_ALONG) for role in "mn")
    for m, n in itertools.product(m_sides, n_sides):
        threads = m.workers * n.workers
        each = m.tile * n.tile // threads
        too_few = each < 4 and op.extent("m") * op.extent("n") > 1 << 16
        if threads % subgroup_size or threads > 512 or each > 128 or too_few:
            continue
        workgroup = spread(op, m.workgroup | n.workgroup, parallel=1)
        thread = spread(op, m.each | n.each, parallel=1)
        if not can_pad(op) and not all(divides(op, loop, thread[loop]) for loop in op.parallel):
            continue  # The accumulators would live in memory.
        for k, reduction in steps.items():
            shape = TileShape(m.tile, n.tile, k, threads)
            usable = each * k <= most_unrolled and _copies_whole_words(op, shape) and _is_regular(m, n, k)
            if usable and not left_out(op, chip, shape):
                padded = can_pad(op) and not (m.whole and n.whole and divides(op, k_loop, k))
                yield {
                    **gpu_knobs("TileAndFuse", threads, subgroup_size),
                    "workgroup": workgroup,
                    "reduction": reduction,
                    "thread": thread,
                    "promote_operands": (0, 1),
                    **({"padding": tuple(map(max, workgroup, reduction))} if padded else {}),
                    **fixed,
                }


def can_pad(op: Op) -> bool:
    """Whether K is static. IREE pads a dynamic K to its upper bound, usually 2**53, and the kernel never ends."""
    return not any(op.dynamic[loop] for loop in op.reductions)


def widths(op: Op) -> tuple[int, int, int]:
    """Return the bytes of an element of each of an op's factors."""
    lhs, rhs, accumulator = op.factors
    return _width(lhs.element), _width(rhs.element), _width(accumulator.element)


@functools.cache
def _width(element: str) -> int:
    """A packed type counts as one byte."""
    return max(elements.bits(element) // 8, 1)


def _usable_mmas(op: Op, chip: Chip) -> list[Mma]:
    """List the op's instructions. A blocked one needs a batch loop, and a sparse one suits only few rows."""
    types = tuple(operand.element for operand in op.factors)
    if not (op.roles["m"] and op.roles["n"]) or op.form not in ("plain", "horizontal"):
        return []
    has_sparse = chip.arch not in _NO_SPARSE_MFMA
    return [
        mma
        for mma in chip.mmas
        if mma.types == types
        and "_WMMA_" not in mma.name  # NVIDIA's WMMA has no layout that IREE can distribute.
        and (mma.batch == 1 or any(divides(op, loop, mma.batch) for loop in op.roles["batch"][-1:]))
        and (not mma.name.startswith("VD") or (has_sparse and op.extent("m") <= 2 * mma.m))
    ]


def _all_subgroup_sides(op: Op, role: str, unit: int) -> list[_Side]:
    """List each length of a side, in instructions that are `unit` long, with each number of subgroups along it."""
    inner, sides = op.roles[role][-1], []
    for length in range(1, _LONGEST_TILE // unit + 1):
        for lengths in _splits(op, role, length, unit):
            workgroup = {loop: count for loop, count in lengths.items() if count > 1}
            workgroup[inner] = lengths[inner] * unit
            whole = all(divides(op, loop, tile) for loop, tile in workgroup.items())
            for workers in range(-(-length // _MOST_INSTRUCTIONS), _MOST_SUBGROUPS + 1):
                if length % workers == 0:
                    counts = _factored(workers, {loop: lengths[loop] for loop in op.roles[role]})
                    each = {loop: lengths[loop] // count for loop, count in counts.items()}
                    sides.append(_Side(workgroup, each, counts, length * unit, workers, whole))
    return sides


def _splits(op: Op, role: str, length: int, unit: int) -> list[dict[int, int]]:
    """List the ways to split a side's length, in instructions, among its loops.

    There can be dozens of ways, and a search gains more from tiles that differ in size. So only the way with the
    least padding is offered, and before it that with the longest rows if an operand is contiguous along them.
    """
    *outer, inner = op.roles[role]
    # A dynamic loop takes the powers of two up to its size.
    room = {loop: op.sizes[loop] for loop in reversed(outer)}
    room |= {loop: max(powers_of_two(1, op.sizes[loop]), default=0) for loop in outer if op.dynamic[loop]}
    rows = (row for row in range(length, 0, -1) if length % row == 0 and covers(op, inner, row * unit, unit))
    ways = [{inner: row, **_factored(length // row, room)} for row in rows]
    if not (ways := [way for way in ways if math.prod(way.values()) == length]):
        return []
    least_padded = min(ways, key=lambda way: -op.sizes[inner] % (way[inner] * unit))
    contiguous = any(inner in operand.loops[-1] for operand in op.factors[:2] if operand.loops)
    return [ways[0], least_padded] if contiguous and least_padded is not ways[0] else [least_padded]


def _factored(number: int, room: dict[int, int]) -> dict[int, int]:
    """Factor a number over loops. Each in turn gets the largest remaining factor that divides its size in `room`."""
    shares = {}
    for loop, size in room.items():
        shares[loop] = math.gcd(number, size)
        number //= shares[loop]
    return shares


def _sides_from(
    op: Op, role: str, unit: int, per_worker: Sequence[int], workers: Sequence[int]
) -> list[_Side]:
    """List the sides with these counts, along the innermost loop and, where that is short, the next one out too."""
    *outer, inner = op.roles[role]
    splits = [(each, count, each * count * unit) for each, count in itertools.product(per_worker, workers)]
    ones = dict.fromkeys(outer, 1)
    sides = [
        _Side({inner: tile}, {**ones, inner: each}, {inner: count}, tile, count, divides(op, inner, tile))
        for each, count, tile in splits
        if tile <= _LONGEST_TILE and fits(op, inner, tile, unit)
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
    """Whether a tiling has few factors other than two. Leaving out the others keeps a space in the thousands."""
    if is_power_of_two(k) and is_power_of_two(m.workers * n.workers):
        return True
    return sum(map(is_power_of_two, (m.tile, n.tile, k))) >= 2


def _copies_whole_words(op: Op, shape: TileShape) -> bool:
    """Whether no two threads share a word of a packed type as they copy it to shared memory."""
    sizes = zip((elements.bits(operand.element) for operand in op.factors), (shape.m, shape.n), strict=False)
    return all(bits >= 8 or tile * shape.k * bits % (32 * shape.threads) == 0 for bits, tile in sizes)


def _cannot_store(op: Op, chip: Chip, n: _Side) -> bool:
    """Whether IREE fails on AMD, as it does if a subgroup has more than 16 results of a single, padded row."""
    return chip.backend == "hip" and op.extent("m") == 1 and not n.whole and n.tile > 16 * n.workers


def _fuses(mma: Mma) -> bool:
    """Whether TileAndFuse takes an instruction. It fails on virtual ones that are 32x32 or for 8-bit floats."""
    return not (mma.name.startswith("VMFMA") and (mma.m == 32 or mma.types[0].startswith("f8")))


def _distributes(op: Op, mma: Mma) -> bool:
    """Whether VectorDistribute takes an instruction for an op."""
    if mma.batch > 1 or mma.name.startswith("VD"):
        return False
    # It cannot copy a tile that another op computes, as a dequantized weight is.
    return not any(operand.computed for operand in op.operands)


def _copy_check(op: Op) -> Callable[[int, int, int, int], bool]:
    """Return a function of a tile's M, N, K and threads, which says whether VectorDistribute can copy its operands."""

    @functools.cache
    def can_copy(operand: int, side: int, k: int, threads: int) -> bool:
        width, innermost = widths(op)[operand], op.operands[operand].loops[-1]
        if side * k * width % (threads * COPY_BYTES // 2):  # Each thread must copy at least half a vector.
            return False
        return can_share_copy(
            (side, k) if set(innermost) & set(op.reductions) else (k, side), 8 * width, threads
        )

    return lambda m, n, k, threads: can_copy(0, m, k, threads) and can_copy(1, n, k, threads)
