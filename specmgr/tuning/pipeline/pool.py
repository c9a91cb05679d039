"""Tune several variants side by side, and forecast what each would reach after a full search."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

import numpy as np

from specmgr.core.ops import Kind
from specmgr.core.records import DEFAULT, HEURISTIC, Config, Dispatch
from specmgr.generators.iree import why_no_space
from specmgr.generators.rules import TunedRule
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import Expected, Reference, ReferenceOf
from specmgr.options import Options
from specmgr.search.cost_model.roofline import SUBMISSION_US
from specmgr.store.cache import TrialCache, family
from specmgr.store.run_log import RunLog
from specmgr.tuning.pipeline.variants import Variant, identity
from specmgr.tuning.plan import Matched, match_dispatches, plan_tasks
from specmgr.tuning.rules import emit_rules, keeping_rules
from specmgr.tuning.scheduler import TaskScheduler
from specmgr.tuning.stored_experience import stored_experience
from specmgr.tuning.task import TaskState
from specmgr.tuning.untuned import UntunedTimes

# A round is over once the tasks have had this share of their trials, weighted by their times.
_ENOUGH = 0.9
_LOOK_EVERY_S = 0.25


@dataclass(frozen=True)
class KernelTimes:
    """The time of a variant's kernels in one run of the model."""

    untuned_us: float
    tuned_us: float
    """With the best configs so far."""
    reach_us: float
    """What is expected after a full search, with the host's time for any extra submissions."""
    floor_us: float


class TaskPool:
    """The tasks of all the variants so far, and one scheduler for them."""

    def __init__(
        self,
        context: TuneContext,
        cache: TrialCache,
        log: RunLog,
        options: Options,
        untuned: UntunedTimes,
        reference_of: ReferenceOf,
    ) -> None:
        self._context, self._cache, self._log, self._options = context, cache, log, options
        self._untuned, self._reference_of = untuned, reference_of
        self._broken_ops: set[str] = set()
        """The names of the ops whose defaults are in doubt under the user's own flags."""
        self.scheduler = TaskScheduler(
            [],
            context.evaluator,
            cache,
            log,
            options,
            untuned,
            (),
            self._reference,
            stored_experience(cache, context.dispatches, context.chip),
        )
        self._pooled: dict[Hashable, Dispatch] = {}
        """The first dispatch of each identity, which stands for the others."""
        self._matched: dict[Variant, Matched] = {}
        self._costs: dict[str, float] = {}
        """The least cost in each task's space, by its representative's id."""
        self._offers: dict[Hashable, list[Config]] = defaultdict(list)

    def tune(
        self,
        variants: Sequence[Variant],
        trials: int,
        goes_on: Callable[[], bool],
        hurried: Callable[[], bool],
    ) -> None:
        """Time the variants' defaults in order, and search until the tasks that matter have had so many trials."""
        waiting, active = deque(variants), list[Variant]()
        fresh = {
            identity(d): d for v in reversed(variants) for d in v.called if identity(d) not in self._pooled
        }
        tunable = {
            d.id: d for d in fresh.values() if not (d.skip_reason or why_no_space(d, self._context.chip))
        }
        looked_s = 0.0

        def round_goes_on() -> bool:
            nonlocal looked_s
            doubted = (s.task.representative for s in self.scheduler.states if self.scheduler.in_doubt(s))
            self._broken_ops.update(dispatch.op.name for dispatch in doubted if not dispatch.flags)
            while waiting and self._backlog() < len(self._context.evaluator.builders) and goes_on():
                self._admit(variant := waiting.popleft())
                active.append(variant)
                self._focus(active)
            while answers and answers[0].done():
                for key, config in answers.popleft().result():
                    self._offers[identity(tunable[key])].append(config)
                self._focus(active)
            if time.monotonic() - looked_s > _LOOK_EVERY_S:
                looked_s, active[:] = time.monotonic(), self._still_in(active)
                self._focus(active)
                if not (waiting or self._backlog()) and self._has_had(trials):
                    return False
            return goes_on()

        with self._context.compiler.heuristic_configs(list(tunable.values())) as heuristic:
            answers = deque(heuristic)
            self.scheduler.focus([])
            self.scheduler.run(round_goes_on, hurried)
        self._still_in(variants)

    def times(self, variants: Iterable[Variant]) -> dict[Variant, KernelTimes]:
        """Return the times of those variants that have not failed, and whose defaults have all been timed."""
        shares, peaks, found = remaining_shares(self._outlooks()), self._untuned.peaks, {}
        for variant in (
            variant for variant in variants if variant.dispatches is not None and not variant.failure
        ):
            totals = np.array([0, 0, SUBMISSION_US * variant.extra_submissions, 0], float)
            for dispatch in (dispatch for dispatch in variant.called if self._context.can_run(dispatch)):
                if (measured := self.measured_us(dispatch)) is None:
                    break
                state = self.state_of(dispatch)
                reach_us = measured[1] * (shares.get(state.task.representative.id, 1) if state else 1)
                floor_us = min(peaks.floor_us(dispatch.work), reach_us) if peaks else 0
                totals += dispatch.mean_calls * np.array([*measured, reach_us, floor_us])
            else:
                found[variant] = KernelTimes(*map(float, totals))
        return found

    def spec(self, variant: Variant, tuned: bool) -> tuple[str | None, Expected]:
        """Return a spec with a variant's repairs and, if `tuned`, its best configs so far, which are unconfirmed."""
        rules, expected = [], list[tuple[Dispatch, Config]]()
        for matcher, members in self._match(variant).items():
            if state := self.state_of(members[0]):
                best = [config for _, config in state.leaders()[:1] if tuned]
                if config := next(iter(best), state.task.repair):
                    rules.append(TunedRule(members[0], matcher, config))
                    expected += ((member, config) for member in members)
        rules += keeping_rules(rules, variant.dispatches or (), self._context.chip, {})
        return emit_rules(rules, {}), expected

    def offer(self, dispatch: Dispatch, config: Config) -> None:
        """Have a dispatch try a config that another has found, when it is next tuned."""
        if config != DEFAULT:
            self._offers[identity(dispatch)].append(
                replace(config, knobs={**config.knobs, HEURISTIC: "--at"})
            )

    def member_for(self, dispatch: Dispatch) -> Dispatch:
        """Return the member of a task that stands for a dispatch."""
        state, key = self.state_of(dispatch), self._pooled[identity(dispatch)].id
        assert state is not None
        return next(member for member in state.task.members if member.id == key)

    def _reference(self, dispatch: Dispatch) -> Reference | str:
        """A default that the options have broken fails its variant on the CPU, where a repair can take minutes."""
        on_cpu = self._context.target.backend == "cpu"
        if on_cpu and dispatch.flags and dispatch.op.name not in self._broken_ops:
            return "only defaults that also fail under your own flags are repaired"
        return self._reference_of(dispatch)

    def _match(self, variant: Variant) -> Matched:
        if variant not in self._matched:
            self._matched[variant] = match_dispatches(variant.dispatches or (), self._context.chip)[0]
        return self._matched[variant]

    def _admit(self, variant: Variant) -> None:
        """Make tasks of a variant's dispatches that are new, and have those timed that can have no task."""
        new = {identity(d): d for d in reversed(variant.called) if identity(d) not in self._pooled}
        new = {key: dispatch for key, dispatch in new.items() if self._context.can_run(dispatch)}
        self._pooled |= new
        self._log.keys |= {dispatch.id: self._cache.keys(dispatch) for dispatch in new.values()}
        groups = {
            m: [d for d in members if new.get(identity(d)) is d]
            for m, members in self._match(variant).items()
        }
        earlier = {state.task.matcher: state for state in self._states()}
        matched = {matcher: members for matcher, members in groups.items() if members}
        options = self._options
        for task in plan_tasks(matched, self._context.chip, (), options.flush_denormals, options.knobs).tasks:
            # A default of a kind that is known to be wrong is replaced at once. The chosen variant's are checked later.
            state = self.scheduler.add(
                task.repaired(task.suggested_repair) if task.suggested_repair else task
            )
            self._costs[task.representative.id] = float(task.space.estimate(task.space.tilings).cost.min())
            if (sibling := earlier.get(task.matcher)) and sibling.best_config != DEFAULT:
                state.strategy.hint(sibling.best_config.knobs)
        pooled = (self._pooled.get(identity(dispatch)) for dispatch in variant.called)
        self._untuned.add(dispatch for dispatch in pooled if dispatch and not self.state_of(dispatch))

    def _focus(self, variants: Sequence[Variant]) -> None:
        states = (self.state_of(dispatch) for variant in variants for dispatch in variant.called)
        self.scheduler.focus(filter(None, states))
        for state in self.scheduler.states:
            for config in self._offers.pop(identity(state.task.representative), ()):
                state.offer(config)

    def _still_in(self, variants: Sequence[Variant]) -> list[Variant]:
        """Note which variants have failed. Return the others, but for those whose floor is above another's time."""
        for variant in variants:
            variant.failure = variant.failure or next(filter(None, map(self._failure, variant.called)), None)
        times = self.times(variants)
        least_us = min((own.tuned_us for own in times.values()), default=0)
        return [v for v in variants if not v.failure and not (v in times and times[v].floor_us > least_us)]

    def _failure(self, dispatch: Dispatch) -> str | None:
        pooled, state = self._pooled.get(identity(dispatch)), self.state_of(dispatch)
        if pooled is None or (state and self.scheduler.in_doubt(state)):
            return None
        trial = state.trials[pooled.id].get(DEFAULT) if state else self._untuned.failures.get(pooled.id)
        failed = trial and trial.status not in ("ok", "compiled")
        return f"{dispatch.name} ends in {trial.status}: {trial.message}" if trial and failed else None

    def _backlog(self) -> int:
        """Count the defaults that have yet to be timed."""
        trials = (own for state in self.scheduler.states for own in state.trials.values())
        return self._untuned.backlog + sum(DEFAULT not in own for own in trials)

    def _has_had(self, trials: int) -> bool:
        stats = [state.stats for state in self.scheduler.states]
        had = sum((own.best_us or 0) * min(own.ended / trials, 1) for own in stats)
        settled = not any(map(self.scheduler.in_doubt, self.scheduler.states))
        return settled and had >= _ENOUGH * sum(own.best_us or 0 for own in stats)

    def state_of(self, dispatch: Dispatch) -> TaskState | None:
        pooled = self._pooled.get(identity(dispatch))
        return self.scheduler.state_of(pooled.id) if pooled else None

    def _states(self) -> list[TaskState]:
        return list(filter(None, map(self.scheduler.state_of, self._costs)))

    def measured_us(self, dispatch: Dispatch) -> tuple[float, float] | None:
        """Return the time of one call with the default config and with the best so far, if it has been timed."""
        if (pooled := self._pooled.get(identity(dispatch))) is None:
            return None
        if (state := self.state_of(dispatch)) is None:
            time_us = self._untuned.times_us.get(pooled.id)
            return (time_us, time_us) if time_us else None
        trials = state.trials[pooled.id]
        default_us = trials[DEFAULT].median_us if DEFAULT in trials else None
        return (default_us, min(t.median_us for t in trials.values() if t.median_us)) if default_us else None

    def _outlooks(self) -> dict[str, "TaskOutlook"]:
        peaks, found = self._untuned.peaks, {}
        for state in self._states():
            own = state.task.representative
            if measured := self.measured_us(own):
                floor_us, trials = peaks.floor_us(own.work) if peaks else None, state.stats.ended - 1
                found[own.id] = TaskOutlook(
                    repr(family(own)), own.kind, measured[1], trials, floor_us, self._costs[own.id]
                )
        return found


# A task with this many trials is taken to show what others like it can reach.
_TUNED_TRIALS = 8
# With no such task to go by, a tuned kernel is expected to take this many times its floor.
_USUAL_TIME_OVER_FLOOR = 2.0
# After this many trials, a task's own best time counts as much as what is expected of it.
_TRIALS_TO_DOUBT = 4


@dataclass(frozen=True)
class TaskOutlook:
    """What is known of one task's representative."""

    family: str
    kind: Kind
    best_us: float
    trials: int
    floor_us: float | None
    """It includes the overhead of a launch."""
    cost: float
    """The cost model's estimate for the best config of its space, in units that hold within a family."""


def remaining_shares(tasks: Mapping[str, TaskOutlook]) -> dict[str, float]:
    """Return the share of each task's best time so far that is expected to remain after a full search."""
    peers: dict[str, dict[str, TaskOutlook]] = defaultdict(dict)
    for key, task in tasks.items():
        if task.trials >= _TUNED_TRIALS:
            peers[task.family][key] = peers[task.kind][key] = task
    shares = {}
    for key, task in tasks.items():
        family, kind = (
            [one for k, one in peers[group].items() if k != key] for group in (task.family, task.kind)
        )
        weight = _TRIALS_TO_DOUBT / (_TRIALS_TO_DOUBT + task.trials)
        shares[key] = math.pow(min(_expected_us(task, family, kind) / task.best_us, 1), weight)
    return shares


def _expected_us(task: TaskOutlook, family: Sequence[TaskOutlook], kind: Sequence[TaskOutlook]) -> float:
    """Scale the floor and the cost model's estimate by what tuned tasks like this one have reached."""
    guesses = []
    if task.floor_us:
        ratios = [peer.best_us / peer.floor_us for peer in family or kind if peer.floor_us]
        guesses.append(task.floor_us * median(ratios or [_USUAL_TIME_OVER_FLOOR]))
    if task.cost > 0 and (ratios := [peer.best_us / peer.cost for peer in family if peer.cost > 0]):
        guesses.append(task.cost * median(ratios))
    return max(geometric_mean(guesses), task.floor_us or 0) if guesses else task.best_us
