"""Split the M loops or the N loops of a matmul among the workers of a workgroup, which are subgroups or threads."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from specmgr.op_records import Op
from specmgr.spaces.tile_arithmetic import covers, divides, fits

_LONGEST_TILE = 512
_MOST_SUBGROUPS = 16
_MOST_INSTRUCTIONS = 20
_COMMON_INSTRUCTIONS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_COMMON_SUBGROUPS = (1, 2, 3, 4, 5, 6, 8, 16)
_THREAD_TILES = (1, 2, 3, 4, 6, 8, 12, 16)
_THREADS_ALONG = (1, 2, 4, 8, 16, 32, 64, 128)


class Side(NamedTuple):
    """One side of a workgroup's tile. The dictionaries are by loop."""

    workgroup: dict[int, int]
    each: dict[int, int]
    counts: dict[int, int]
    tile: int
    workers: int
    whole: bool


def thread_sides(op: Op, role: str) -> list[Side]:
    return _sides_from(op, role, 1, _THREAD_TILES, _THREADS_ALONG)


def common_subgroup_sides(op: Op, role: str, unit: int) -> list[Side]:
    """List the sides that have a common number of subgroups, and of instructions that are `unit` long in each."""
    return _sides_from(op, role, unit, _COMMON_INSTRUCTIONS, _COMMON_SUBGROUPS)


def all_subgroup_sides(op: Op, role: str, unit: int) -> list[Side]:
    """List each length of a side, in instructions that are `unit` long, with each number of subgroups along it."""
    inner, sides = op.roles[role][-1], []
    for length in range(1, _LONGEST_TILE // unit + 1):
        for lengths in _spreads(op, role, length, unit):
            workgroup = {loop: count for loop, count in lengths.items() if count > 1}
            workgroup[inner] = lengths[inner] * unit
            whole = all(divides(op, loop, tile) for loop, tile in workgroup.items())
            for workers in range(-(-length // _MOST_INSTRUCTIONS), _MOST_SUBGROUPS + 1):
                if length % workers == 0:
                    counts = _dealt(workers, {loop: lengths[loop] for loop in op.roles[role]})
                    each = {loop: lengths[loop] // count for loop, count in counts.items()}
                    sides.append(Side(workgroup, each, counts, length * unit, workers, whole))
    return sides


def _spreads(op: Op, role: str, length: int, unit: int) -> list[dict[int, int]]:
    """Share a length among a side's loops.

    There can be dozens of ways, and a search gains more from tiles that differ in size. So only the way with the
    least padding is offered, and before it that with the longest rows if an operand is contiguous along them.
    """
    *outer, inner = op.roles[role]
    # A dynamic loop takes the powers of two up to its size.
    room = {
        loop: 1 << op.sizes[loop].bit_length() >> 1 if op.dynamic[loop] else op.sizes[loop]
        for loop in reversed(outer)
    }
    rows = (row for row in range(length, 0, -1) if length % row == 0 and covers(op, inner, row * unit, unit))
    ways = [{inner: row, **_dealt(length // row, room)} for row in rows]
    if not (ways := [way for way in ways if math.prod(way.values()) == length]):
        return []
    least_padded = min(ways, key=lambda way: -op.sizes[inner] % (way[inner] * unit))
    contiguous = any(inner in operand.loops[-1] for operand in op.factors[:2] if operand.loops)
    return [ways[0], least_padded] if contiguous and least_padded is not ways[0] else [least_padded]


def _dealt(number: int, room: dict[int, int]) -> dict[int, int]:
    """Give each loop in turn the largest of the number's remaining factors that divides its room."""
    shares = {}
    for loop, size in room.items():
        shares[loop] = math.gcd(number, size)
        number //= shares[loop]
    return shares


def _sides_from(
    op: Op, role: str, unit: int, per_worker: Sequence[int], workers: Sequence[int]
) -> list[Side]:
    """Split the innermost loop, and where that one is short, the next one out too."""
    *outer, inner = op.roles[role]
    splits = [(each, count, each * count * unit) for each, count in itertools.product(per_worker, workers)]
    ones = dict.fromkeys(outer, 1)
    sides = [
        Side({inner: tile}, {**ones, inner: each}, {inner: count}, tile, count, divides(op, inner, tile))
        for each, count, tile in splits
        if tile <= _LONGEST_TILE and fits(op, inner, tile, unit)
    ]
    second = next((loop for loop in reversed(outer) if op.sizes[loop] > 1), None)
    if second is None or op.sizes[inner] >= 128:
        return sides
    widest = max((side.tile for side in sides), default=0)
    return sides + [
        Side(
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
