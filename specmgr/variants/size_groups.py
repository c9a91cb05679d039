"""Decide which of an op's sizes share a kernel, and which ranges tell the kernels apart."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specmgr.calls import SizeRange
from specmgr.dispatch.dynamic_ops import DynamicOp, Point
from specmgr.specs.range_rules import RangeRule

# Matrix instructions need a reduction whose length is known to be a multiple of a tile's. These are worth promising.
_LEAST_MULTIPLE, _MOST_MULTIPLE = 16, 64
_MOST_KERNELS = 4

PointTimes = Mapping[Point, Sequence[float]]
"""At each point, the time of each of some configs, in the same order. It is infinite for one that fails."""


@dataclass(frozen=True)
class SizeGroup:
    """The points that one kernel is for."""

    points: tuple[Point, ...]
    multiple: int = 1
    """What the length of each dynamic reduction has to be a multiple of."""

    @property
    def aligned(self) -> bool:
        return self.multiple > 1


def first_groups(op: DynamicOp, may_align: bool) -> list[SizeGroup]:
    """Give each point a kernel, the smallest first. Where that makes too many, the closest share one."""
    ordered = sorted(op.points, key=lambda point: (math.prod(point), point))
    groups: list[tuple[Point, ...]] = [(point,) for point in ordered]
    while len(groups) > _MOST_KERNELS:
        spans = [math.prod(after[-1]) / math.prod(before[0]) for before, after in itertools.pairwise(groups)]
        index = spans.index(min(spans))
        groups[index : index + 2] = [groups[index] + groups[index + 1]]
    lengths = [loop for loop in op.reductions if (own := op.assumed[loop]) and own.multiple % _LEAST_MULTIPLE]

    def multiple(points: Sequence[Point]) -> int:
        common = math.gcd(_MOST_MULTIPLE, *(point[loop] for point in points for loop in lengths))
        return common if may_align and lengths and common >= _LEAST_MULTIPLE else 1

    return [SizeGroup(points, multiple(points)) for points in groups]


def merged_groups(groups: Sequence[SizeGroup], times: PointTimes, slack: float) -> list[SizeGroup]:
    """Join neighbors for as long as one config is within `slack` of the fastest at all of their points."""
    merged: list[SizeGroup] = []
    for group in groups:
        joins = merged and not (group.aligned or merged[-1].aligned)
        if joins and best_shared(points := merged[-1].points + group.points, times)[1] <= slack:
            merged[-1] = SizeGroup(points)
        else:
            merged.append(group)
    return merged


def best_shared(points: Sequence[Point], times: PointTimes) -> tuple[int, float]:
    """Return the config that is least behind the fastest at any of the points, and by what factor it is."""
    ratios = ([time_us / min(times[point]) for time_us in times[point]] for point in points)
    worst = [max(own) for own in zip(*ratios, strict=True)]
    return worst.index(min(worst)), min(worst)


def range_rule(op: DynamicOp, groups: Sequence[SizeGroup]) -> RangeRule | None:
    """Return None if one kernel takes all sizes. Otherwise the last takes all that no range holds."""
    ranges = [_ranges(op, group, groups[index + 1 :]) for index, group in enumerate(groups)]
    if not (ranges := ranges if groups[-1].aligned else ranges[:-1]):
        return None
    sizes = (" and ".join(dict.fromkeys(op.points[point].at for point in group.points)) for group in groups)
    return RangeRule(op.name, op.signature, ranges, "; ".join(f"a kernel for {own}" for own in sizes))


def _ranges(op: DynamicOp, group: SizeGroup, later: Sequence[SizeGroup]) -> list[SizeRange]:
    """End each loop's range halfway, by ratio, to the next larger size of a later group.

    IREE puts a range in place of what the model assumes, so that is repeated in it.
    """
    found = []
    for loop, assumed in enumerate(op.assumed):
        most = max(point[loop] for point in group.points)
        larger = [point[loop] for other in later for point in other.points if point[loop] > most]
        # Two loops over one size of the workload have to be given the same range.
        is_length = any(
            all(p[loop] == p[other] for p in op.points) for other in op.reductions if op.assumed[other]
        )
        own = SizeRange(1, math.isqrt(most * min(larger)) if larger else None)
        aligned = SizeRange(multiple=group.multiple if is_length else 1)
        found.append(assumed & own & aligned if assumed else SizeRange())
    return found
