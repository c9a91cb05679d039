"""The last option that `--pipeline` tries: kernels of their own for the sizes that want different configs.

Among those are the sizes that are not tuned, and at which a tuned config is slower than IREE's default.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from specmgr.core import stats
from specmgr.core.calls import SizeRange
from specmgr.core.deadline import Deadline
from specmgr.core.errors import counted
from specmgr.core.records import DEFAULT, HEURISTIC, Artifact, Config, Dispatch
from specmgr.generators import why_untunable
from specmgr.iree.flags import named_values
from specmgr.iree.pipeline_options import PipelineOption
from specmgr.iree.release import COMPILER_VERSION, RANGE_SPEC_FLAG
from specmgr.iree.target import Chip
from specmgr.measure.context import TuneContext
from specmgr.measure.other_sizes import Slowdown, objection_at_other_sizes, untuned_sizes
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


def bounds_around(
    tuned: Collection[Point], passed: Collection[Point], lost: Collection[Point]
) -> tuple[SizeRange, ...]:
    """Return ranges that hold the tuned points, the nearest of those that passed, and none that lost.

    A range that reaches the largest of the points is left open. There are no ranges if no such ones exist.
    """

    def around(points: Collection[Point]) -> tuple[SizeRange, ...]:
        loops = zip(*points, strict=True)
        return tuple(SizeRange(min(own), max(own), math.gcd(_MOST_MULTIPLE, *own)) for own in loops)

    def is_safe(ranges: Sequence[SizeRange]) -> bool:
        return not any(all(map(SizeRange.__contains__, ranges, point)) for point in lost)

    def distance(point: Point) -> float:
        return min(abs(math.log(max(math.prod(point), 1) / math.prod(own))) for own in tuned)

    held = list(tuned)
    if not is_safe(around(held)):
        return ()
    for point in sorted(passed, key=distance):
        if is_safe(around([*held, point])):
            held.append(point)
    pairs = zip(around(held), around([*tuned, *passed, *lost]), strict=True)
    opened = tuple(replace(own, high=None) if own.high == widest.high else own for own, widest in pairs)
    return opened if is_safe(opened) else around(held)


def range_rule(op: DynamicOp, groups: Sequence[SizeGroup]) -> RangeRule | None:
    """Return None if one kernel takes all sizes. Otherwise the last takes all that no range holds."""
    ranges = [_ranges(op, group, groups[index + 1 :]) for index, group in enumerate(groups)]
    if not (ranges := ranges if groups[-1].aligned or op.bounds else ranges[:-1]):
        return None
    sizes = (" and ".join(dict.fromkeys(op.points[point].at for point in group.points)) for group in groups)
    notes = [f"a kernel for {own}" for own in sizes]
    if op.bounds:
        notes.append("IREE's default for the sizes at which a tuned kernel would be slower")
    return RangeRule(op.name, op.signature, ranges, "; ".join(notes))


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
        bound = op.bounds[loop] if op.bounds else SizeRange()
        found.append(assumed & own & aligned & bound if assumed else SizeRange())
    return found


Grouping = Mapping[DynamicOp, Sequence[SizeGroup]]


def first_grouping(context: TuneContext, variant: Variant) -> Grouping:
    """Give each size of each op a kernel."""
    products = {d.name for d in variant.called if _has_matrix_instructions(d, context.chip)}
    groups = {op: first_groups(op, op.name in products) for op in _dynamic_ops(context, variant)}
    return {op: own for op, own in groups.items() if range_rule(op, own)}


def _dynamic_ops(context: TuneContext, variant: Variant) -> list[DynamicOp]:
    """Return the ops that can be given ranges. IREE's flag may already be the user's, and then there is none."""
    tunable = [d for d in variant.called if d.workload and not why_untunable(d, context.chip)]
    if not tunable or RANGE_SPEC_FLAG in dict(named_values(context.flags)):
        return []
    return context.lower(variant.build).dynamic_ops(tunable)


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
        chosen, grouping, reason = self._by_tuned_size(plain)
        if bounded := self._bounded(plain, chosen, grouping):
            return bounded[0], "; ".join(filter(None, (reason, bounded[1])))
        return chosen, reason

    def _by_tuned_size(self, plain: Variant) -> tuple[Variant, Grouping, str]:
        policy, deadline = self.run.policy, self.run.deadline
        grouping = (
            {} if deadline.share(policy.size_search_end).passed else first_grouping(self.run.context, plain)
        )
        if not (each := self._lowered(plain, "kernel-for-each-size", grouping)):
            return plain, {}, ""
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
        self._offer(chosen or plain, shared)
        if each.failure or deadline.interrupted:
            return plain, {}, ""
        self.pool.tune([chosen or plain], policy.last_size_trials, self._until(policy.specializing_end))
        if not (chosen and self._is_sound(plain, chosen)):
            return plain, {}, ""
        count = counted(sum(bool(range_rule(*pair)) for pair in decided.items()), "op")
        if not losses:
            return chosen, decided, f"{count} had no time to try the configs of other sizes"
        loss, name = max(losses)
        return (
            chosen,
            decided,
            f"with one kernel for all sizes, {count} would lose at some size, and {name} by {loss:.2f} times",
        )

    def _bounded(self, plain: Variant, chosen: Variant, grouping: Grouping) -> tuple[Variant, str] | None:
        """Keep the kernels of `chosen` off the sizes at which their best configs lose, if there are such sizes.

        With one kernel for all sizes, those configs could get no rule.
        """
        policy, deadline = self.run.policy, self.run.deadline.share(self.run.policy.bounding_end)
        bounded, slowdowns, offers = dict(grouping), list[Slowdown](), list[tuple[Place, Config]]()
        ops = [] if deadline.passed else _dynamic_ops(self.run.context, plain)
        for op in sorted(ops, key=lambda op: -self._best_us(chosen, next(iter(op.points.values())))):
            kernels = {place: kernel for place in op.points.values() if (kernel := _kernel(chosen, place))}
            states = {place: self.pool.state_of(kernel) for place, kernel in kernels.items()}
            offers += ((place, state.best_config) for place, state in states.items() if state)
            tried: dict[Point, Slowdown | None] = {}
            for kernel in {kernel.id: kernel for kernel in kernels.values()}.values():
                tried |= self._at_other_sizes(op, kernel, deadline)
            lost = {point: slowdown for point, slowdown in tried.items() if slowdown}
            if lost and (bounds := bounds_around(op.points, sorted(tried.keys() - lost.keys()), lost)):
                bounded[replace(op, bounds=bounds)] = bounded.pop(op, [SizeGroup(tuple(op.points))])
                slowdowns += lost.values()
        if not (slowdowns and (variant := self._lowered(plain, "kernels-for-bounded-sizes", bounded))):
            return None
        self._offer(variant, offers)
        self.pool.tune([variant], policy.last_size_trials, self._until(policy.specializing_end))
        # It does not race `chosen`, which is as fast as it is only with configs that could get no rule.
        if self.run.deadline.interrupted or not self.models.check([variant]):
            return None
        count, worst = sum(bool(op.bounds) for op in bounded), max(slowdowns, key=lambda one: one.factor)
        return variant, f"some sizes of {counted(count, 'op')} keep the default, since a tuned config {worst}"

    def _at_other_sizes(
        self, op: DynamicOp, kernel: Dispatch, deadline: Deadline
    ) -> dict[Point, Slowdown | None]:
        """Time a kernel's best config at the points that are not tuned, unless it gains too little to be bounded."""
        context, state, measured = self.run.context, self.pool.state_of(kernel), self.pool.measured_us(kernel)
        slack = self.run.policy.size_slack[context.target.backend]
        if deadline.passed or not (state and measured) or measured[0] < slack * measured[1]:
            return {}
        member = self.pool.member_for(kernel)
        default, best = context.evaluator.build(
            [state.task.candidate(member, c) for c in (DEFAULT, state.best_config)]
        )
        if not (isinstance(default, Artifact) and isinstance(best, Artifact)):
            return {}
        found: dict[Point, Slowdown | None] = {}
        for use in untuned_sizes(member):
            place = Place(kernel.export or kernel.name, use.at, member.launches[use.launch].workload)
            if place in op.others and op.others[place] not in op.points:
                why = objection_at_other_sizes(
                    context.evaluator, member, measured[0], default, best, deadline, [use.at]
                )
                if why is None or isinstance(why, Slowdown):
                    found[op.others[place]] = why
        return found

    def _offer(self, variant: Variant, configs: Sequence[tuple[Place, Config]]) -> None:
        """Have the kernel that each launch selects try a config that another kernel has found."""
        for place, config in configs:
            if config != DEFAULT and (kernel := _kernel(variant, place)):
                self.run.scheduler.offer(kernel, replace(config, knobs={**config.knobs, HEURISTIC: "--at"}))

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
