"""The last option that `--pipeline` tries: kernels of their own for the sizes that want different configs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from specmgr.core import stats
from specmgr.core.calls import SizeRange
from specmgr.core.deadline import Deadline
from specmgr.core.errors import counted
from specmgr.core.records import DEFAULT, HEURISTIC, Config, Dispatch
from specmgr.generators import why_untunable
from specmgr.iree.flags import named_values
from specmgr.iree.pipeline_options import PipelineOption
from specmgr.iree.release import COMPILER_VERSION, RANGE_SPEC_FLAG
from specmgr.iree.target import Chip
from specmgr.measure.context import TuneContext
from specmgr.measure.race import race_dispatch
from specmgr.model.dynamic_ops import DynamicOp, Place, Point
from specmgr.specs.preprocessing import RangeRule, emit_range_spec
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.variants import Variant, Variants
from specmgr.tuning.pipeline.whole_models import WholeModels
from specmgr.tuning.run import Run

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


Grouping = Mapping[DynamicOp, Sequence[SizeGroup]]


def first_grouping(context: TuneContext, variant: Variant) -> Grouping:
    """Give each size of each op a kernel. IREE's flag may already be the user's, and then there is none."""
    tunable = [d for d in variant.called if d.workload and not why_untunable(d, context.chip)]
    if not tunable or RANGE_SPEC_FLAG in dict(named_values(context.flags)):
        return {}
    products = {d.name for d in tunable if _has_matrix_instructions(d, context.chip)}
    groups = {
        op: first_groups(op, op.name in products) for op in context.lower(variant.build).dynamic_ops(tunable)
    }
    return {op: own for op, own in groups.items() if range_rule(op, own)}


def _has_matrix_instructions(dispatch: Dispatch, chip: Chip) -> bool:
    """Only those are worth a kernel for aligned sizes, which leaves all other sizes to IREE's default config."""
    if dispatch.kind not in ("contraction", "convolution", "attention"):
        return False
    types = tuple(operand.element for operand in dispatch.op.operands[:2])
    return any(mma.types[:2] == types for mma in (*chip.mmas, *chip.scaled_mmas))


def range_option(context: TuneContext, name: str, grouping: Grouping) -> PipelineOption | None:
    rules = [rule for op, groups in grouping.items() if (rule := range_rule(op, groups))]
    header = {"compiler": COMPILER_VERSION, "target": context.target.name}
    return PipelineOption(name, range_spec=emit_range_spec(rules, header)) if rules else None


@dataclass
class Specializer:
    """Tunes a kernel for each size, and keeps those for which no other size's config will do."""

    run: Run
    variants: Variants
    pool: TaskPool
    models: WholeModels

    def choose(self, plain: Variant) -> tuple[Variant, str]:
        """Return the variant to go on with, which may be `plain`, and the measurement that speaks for its ranges."""
        policy, deadline = self.run.policy, self.run.deadline
        grouping = (
            {} if deadline.share(policy.size_search_end).passed else first_grouping(self.run.context, plain)
        )
        if not (each := self._lowered(plain, "kernel-for-each-size", grouping)):
            return plain, ""
        self.pool.tune([each], policy.size_trials, self._until(policy.size_search_end))
        racing, decided = self._until(policy.size_races_end), dict(grouping)
        shared: list[tuple[Place, Config]] = []
        losses = []
        for op in sorted(grouping, key=lambda op: -self._best_us(plain, next(iter(op.points.values())))):
            if each.failure or racing.passed:
                break  # The ops that there is no time to race keep a kernel for each size.
            configs, times = self._race(op, grouping[op], plain, each)
            if all(min(own) < math.inf for own in times.values()):
                decided[op], loss = self._decide(op, grouping[op], times, each)
                if range_rule(op, decided[op]):
                    losses.append((loss, op.name))
                for group in (group for group in decided[op] if not group.aligned):
                    shared.append((op.points[group.points[-1]], configs[best_shared(group.points, times)[0]]))
        chosen = each if decided == grouping else self._lowered(plain, "kernels-for-some-sizes", decided)
        for place, config in shared:
            if config != DEFAULT and (kernel := _kernel(chosen or plain, place)):
                self.run.scheduler.offer(kernel, replace(config, knobs={**config.knobs, HEURISTIC: "--at"}))
        if each.failure or deadline.interrupted:
            return plain, ""
        self.pool.tune([chosen or plain], policy.last_size_trials, self._until(policy.specializing_end))
        if not (chosen and self._is_sound(plain, chosen)):
            return plain, ""
        count = counted(sum(bool(range_rule(*pair)) for pair in decided.items()), "op")
        if not losses:
            return chosen, f"{count} had no time to try the configs of other sizes"
        loss, name = max(losses)
        return (
            chosen,
            f"with one kernel for all sizes, {count} would lose at some size, and {name} by {loss:.2f} times",
        )

    def _until(self, end: float) -> Deadline:
        return self.run.deadline.share(end, at_least=self.run.policy.shortest_step)

    def _lowered(self, plain: Variant, name: str, grouping: Grouping) -> Variant | None:
        if not (option := range_option(self.run.context, name, grouping)):
            return None
        variant = self.variants.get([*plain.options, option])
        self.variants.lower([variant], self.run.deadline.unlimited())
        return variant if variant.dispatches is not None and not variant.failure else None

    def _race(
        self, op: DynamicOp, groups: Sequence[SizeGroup], plain: Variant, each: Variant
    ) -> tuple[list[Config], PointTimes]:
        """Race the best config of each size's kernel in the one kernel for all sizes, at each point."""
        kernels = [_kernel(each, op.points[group.points[-1]]) for group in groups if not group.aligned]
        kernels.append(_kernel(plain, op.points[groups[-1].points[-1]]))
        states = map(self.pool.state_of, filter(None, kernels))
        configs = list(dict.fromkeys([DEFAULT, *(state.best_config for state in states if state)]))
        evaluator, built = self.run.context.evaluator, {}
        times: dict[Point, Sequence[float]] = dict.fromkeys(op.points, (math.inf,) * len(configs))
        for point, place in op.points.items():
            own, name = _kernel(plain, place), place.dispatch
            if own is None or (state := self.pool.state_of(own)) is None:
                continue
            member = self.pool.member_for(own)
            if name not in built:
                built[name] = evaluator.build([state.task.candidate(member, config) for config in configs])
            launch = _launch(member, place) or 0
            entries = race_dispatch(
                evaluator, member, launch, built[name], share=self.run.policy.size_race
            ).entries
            times[point] = [
                median(stats.medians(e.rounds)) if e.rounds and all(e.rounds) else math.inf for e in entries
            ]
        return configs, times

    def _decide(
        self, op: DynamicOp, groups: Sequence[SizeGroup], times: PointTimes, each: Variant
    ) -> tuple[list[SizeGroup], float]:
        """Return the groups to keep, and the most that one kernel for all sizes would lose at one of them."""
        slack, gains = self.run.policy.size_slack[self.run.context.target.backend], {}
        for group in (group for group in groups if group.aligned):
            last = group.points[-1]
            gains[group] = min(times[last]) / self._best_us(each, op.points[last])
        kept = [group if gains.get(group, 0) > slack else SizeGroup(group.points) for group in groups]
        return merged_groups(kept, times, slack), max(best_shared(list(times), times)[1], 1, *gains.values())

    def _best_us(self, variant: Variant, place: Place) -> float:
        """Return the best time of one call so far."""
        kernel = _kernel(variant, place)
        measured = self.pool.measured_us(kernel) if kernel else None
        return measured[1] if measured else math.inf

    def _is_sound(self, plain: Variant, chosen: Variant) -> bool:
        """Whether the model is right with the ranges, and no slower for having to choose among kernels."""
        if self.models.check([plain, chosen]) != [plain, chosen]:
            return False
        return not self.models.is_slower(
            chosen, plain, self.run.policy.specialized_race * self.run.deadline.limit_s
        )


def _kernel(variant: Variant, place: Place) -> Dispatch | None:
    """Return the kernel that a launch selects."""
    own = (d for d in variant.called if place.dispatch == (d.export or d.name))
    return next((d for d in own if _launch(d, place) is not None), None)


def _launch(dispatch: Dispatch, place: Place) -> int | None:
    timed = (use.launch for use in dispatch.sizes)
    return next((index for index in timed if dispatch.launches[index].workload == place.workload), None)
