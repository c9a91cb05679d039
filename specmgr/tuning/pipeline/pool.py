"""Tune several variants side by side, and forecast what each would reach after a full search."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

import numpy as np

from specmgr.core.deadline import Deadline
from specmgr.core.ops import Kind
from specmgr.core.records import DEFAULT, Config, Dispatch, failure_phrase
from specmgr.generators import replaces_code, why_untunable
from specmgr.measure.protocols import Expected
from specmgr.results import short_name
from specmgr.search.cost_model.roofline import SUBMISSION_US, USUAL_TIME_OVER_FLOOR
from specmgr.specs.build import Build
from specmgr.store.neighbours import family
from specmgr.tuning.baseline import with_known_repair
from specmgr.tuning.pipeline.variants import Variant
from specmgr.tuning.plan import Matched, match_dispatches, plan_tasks
from specmgr.tuning.rules import with_configs
from specmgr.tuning.run import Run
from specmgr.tuning.task import TaskState, identity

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
    """Gives the run's scheduler the tasks of several variants. A kernel that they have in common is tuned once."""

    def __init__(self, run: Run, first: Variant) -> None:
        self._run = run
        self._context = run.context
        self.scheduler = run.scheduler
        self.most_trials = run.options.trials
        self._untuned = run.scheduler.untuned
        self._compiler = run.context.lower(first.build)
        self._pooled: dict[Hashable, Dispatch] = {}
        """The first dispatch of each identity, which stands for the others."""
        self._matched: dict[Variant, Matched] = {}
        self._costs: dict[str, tuple[Dispatch, float]] = {}
        """Each task's representative and the least cost in its space, by the representative's id."""
        self.scheduler.learn_from_store(self._compiler.lowering.dispatches, run.context.chip)

    def tune(self, variants: Sequence[Variant], trials: int, deadline: Deadline) -> None:
        """Time the variants' defaults in order, and search until the tasks that matter have had so many trials."""
        scheduler, waiting, active, looked_s = self.scheduler, deque(variants), list[Variant](), 0.0
        fresh = {
            identity(d): d for v in reversed(variants) for d in v.called if identity(d) not in self._pooled
        }
        tunable = [dispatch for dispatch in fresh.values() if not why_untunable(dispatch, self._context.chip)]
        with self._compiler.heuristic_configs(tunable) as heuristics:
            scheduler.expect(heuristics)
            scheduler.focus([])
            while not deadline.passed:
                self._run.report("choosing")
                while (
                    waiting
                    and self._backlog() < len(self._context.evaluator.builders)
                    and not deadline.passed
                ):
                    self._admit(variant := waiting.popleft())
                    active.append(variant)
                    self._focus(active)
                if time.monotonic() - looked_s > _LOOK_EVERY_S:
                    looked_s, active = time.monotonic(), self._still_in(active)
                    self._focus(active)
                    if not (waiting or self._backlog()) and self._has_had(trials):
                        break
                if not scheduler.step() and not (
                    waiting and self._backlog() < len(self._context.evaluator.builders)
                ):
                    break
            scheduler.finish(hurried=deadline.hurry.is_set())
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

    def build(self, variant: Variant, tuned: bool) -> tuple[Build, Expected]:
        """Return a variant with its repairs and, if `tuned`, its best configs so far, which are unconfirmed."""

        def config_of(dispatch: Dispatch) -> Config:
            if tuned and (state := self.state_of(dispatch)):
                tried = state.trials[self.member_for(dispatch).id]
                for _, config in state.leaders():
                    if config in tried or not replaces_code(config):
                        return config
            return self._run.baseline_config(dispatch)

        return with_configs(self._context, variant.build, self._match(variant), config_of)

    def member_for(self, dispatch: Dispatch) -> Dispatch:
        """Return the member of a task that stands for a dispatch."""
        found = self.scheduler.latest_like(dispatch)
        assert found is not None
        return found[1]

    def _match(self, variant: Variant) -> Matched:
        if variant not in self._matched:
            self._matched[variant] = match_dispatches(variant.dispatches or (), self._context.chip)[0]
        return self._matched[variant]

    def _admit(self, variant: Variant) -> None:
        """Make tasks of a variant's dispatches that are new, and have those timed that can have no task."""
        new = {identity(d): d for d in reversed(variant.called) if identity(d) not in self._pooled}
        new = {key: dispatch for key, dispatch in new.items() if self._context.can_run(dispatch)}
        self._pooled |= new
        self._run.log.keys |= {dispatch.id: self._run.cache.keys(dispatch) for dispatch in new.values()}
        groups = {
            m: [d for d in members if new.get(identity(d)) is d]
            for m, members in self._match(variant).items()
        }
        earlier = {state.task.matcher: state for state in self._states()}
        matched = {matcher: members for matcher, members in groups.items() if members}
        for task in plan_tasks(matched, self._context.chip, self._run.options).tasks:
            # A default of a kind that is known to be wrong is replaced at once. The chosen variant's are checked later.
            state = self.scheduler.add(with_known_repair(task, self._context.chip))
            least_cost = float(task.space.estimate(task.space.tilings).cost.min())
            self._costs[task.representative.id] = task.representative, least_cost
            if (sibling := earlier.get(task.matcher)) and sibling.best_config != DEFAULT:
                state.hint(sibling.best_config)
        pooled = (self._pooled.get(identity(dispatch)) for dispatch in variant.called)
        self._untuned.add(dispatch for dispatch in pooled if dispatch and not self.state_of(dispatch))

    def _focus(self, variants: Sequence[Variant]) -> None:
        states = (self.state_of(dispatch) for variant in variants for dispatch in variant.called)
        self.scheduler.focus(filter(None, states))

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
        return (
            f"{short_name(dispatch.name)} {failure_phrase(trial.status)}: {trial.message}"
            if trial and failed
            else None
        )

    def _backlog(self) -> int:
        """Count the defaults that have yet to be timed."""
        trials = (own for state in self.scheduler.states for own in state.trials.values())
        return self._untuned.backlog + sum(DEFAULT not in own for own in trials)

    def _has_had(self, trials: int) -> bool:
        stats = [state.stats for state in self.scheduler.states]
        had = sum((own.best_us or 0) * min(own.ended / trials, 1) for own in stats)
        settled = not any(map(self.scheduler.in_doubt, self.scheduler.states))
        return settled and had >= self._run.policy.round_done * sum(own.best_us or 0 for own in stats)

    def state_of(self, dispatch: Dispatch) -> TaskState | None:
        found = self.scheduler.latest_like(dispatch)
        return found[0] if found else None

    def _states(self) -> list[TaskState]:
        return [state for own, _ in self._costs.values() if (state := self.state_of(own))]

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
                    repr(family(own)), own.kind, measured[1], trials, floor_us, self._costs[own.id][1]
                )
        return found


# A task with this many trials is taken to show what others like it can reach.
_TUNED_TRIALS = 8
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
        guesses.append(task.floor_us * median(ratios or [USUAL_TIME_OVER_FLOOR]))
    if task.cost > 0 and (ratios := [peer.best_us / peer.cost for peer in family if peer.cost > 0]):
        guesses.append(task.cost * median(ratios))
    return max(geometric_mean(guesses), task.floor_us or 0) if guesses else task.best_us
