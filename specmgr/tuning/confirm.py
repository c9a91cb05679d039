"""Confirm each task's winner: race its fastest configs against the baseline and the existing rule."""

import concurrent.futures
import functools
import logging
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from specmgr.core import stats
from specmgr.core.deadline import Deadline
from specmgr.core.records import DEFAULT, Artifact, Backend, Config, Dispatch, Knobs, Trial
from specmgr.core.worker import in_background
from specmgr.generators.rules import Candidate, ExistingRules
from specmgr.measure.evaluator import Evaluator, regression
from specmgr.measure.other_sizes import (
    Objection,
    Slowdown,
    Untimed,
    objection_at_other_sizes,
    untuned_sizes_s,
)
from specmgr.measure.protocols import Built
from specmgr.measure.race import joined_races, race_dispatch
from specmgr.measure.records import Failure, Race, RaceEntry
from specmgr.tuning.policy import POLICY, Pace, Policy
from specmgr.tuning.task import Task, TaskState, identity

_log = logging.getLogger(__name__)

_BUILDS_PER_BUILDER = 3


@dataclass(frozen=True)
class ContestantTimes:
    """How one contestant did across a task."""

    config: Config
    """The representative's."""
    times_us: Mapping[str, float] = field(default_factory=dict)
    """For one call of each member, by its id."""
    totals_us: Sequence[float] = ()
    """For each round, the task's time in one run of the model."""
    failure: Trial | None = None
    rounds_us: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For one call of each member, its time in each round."""
    not_finite: frozenset[str] = frozenset()
    """The ids of the members whose outputs were mostly NaN or infinite when it was checked."""

    def against(self, other: "ContestantTimes") -> stats.Comparison:
        return stats.compare(other.totals_us, self.totals_us, stats.KERNEL_MARGIN)

    def paired_with(self, default: "ContestantTimes") -> "ContestantTimes":
        """Return these times such that each member's ratio to the default's is its speedup in the race."""
        if self.failure or default.failure:
            return self
        times_us = {
            key: stats.paired_time_us(default.rounds_us[key], own) for key, own in self.rounds_us.items()
        }
        return replace(self, times_us=times_us)

    def interval(self, default: "ContestantTimes", key: str) -> tuple[float, float] | None:
        """Return the confidence interval of one member's speedup."""
        if key not in self.rounds_us or key not in default.rounds_us:
            return None
        return stats.compare(default.rounds_us[key], self.rounds_us[key], stats.KERNEL_MARGIN).interval


@dataclass(frozen=True, eq=False)
class Confirmation:
    """The result of a task's race.

    A winner is clearly faster than both the default and the existing rule. In a dynamic model it has also been timed
    at the sizes that were not tuned, and is not clearly slower than the default at any.
    """

    task: Task
    default: ContestantTimes
    existing: ContestantTimes | None = None
    winner: ContestantTimes | None = None
    failures: tuple[Trial, ...] = ()
    """The finalists that passed their first check, but not this fuller one."""
    unsettled: float | None = None
    """With no winner, the speedup of a finalist that seemed much faster, in a race too noisy to tell."""
    slowdown: Slowdown | None = None
    """With no winner, where the fastest finalist is slower than the default, at a size that was not tuned."""
    untimed: Untimed | None = None
    """With no winner, a size at which there was no time to try a finalist that had won its race."""
    losing_sizes: frozenset[str] = frozenset()
    """All the sizes, of those that were not tuned, at which a finalist was slower than the default."""

    @property
    def is_final(self) -> bool:
        """Whether another race of the task's best configs would change nothing."""
        return bool(self.winner or self.slowdown) or not (self.failures or self.unsettled or self.untimed)

    @property
    def default_beats_existing(self) -> bool:
        if self.existing is None or self.default.failure:
            return False
        return bool(self.existing.failure) or self.existing.against(self.default).verdict == "slower"


def finalists(state: TaskState, everyone: Sequence[TaskState], backend: Backend, most: int) -> list[Config]:
    """Return up to `most` configs that beat the default, and that may be the fastest."""
    policy = state.policy
    if (state.stats.best_us or 0) < policy.minor_share * sum(other.stats.best_us or 0 for other in everyone):
        most = 1
    leaders, default_us = state.leaders(), state.time_us(DEFAULT) or 0
    close = (pair for pair in leaders if pair[0] <= leaders[0][0] * (1 + policy.noise[backend]))
    return [config for time_us, config in close if time_us * (1 + stats.KERNEL_MARGIN) < default_us][:most]


def fallbacks(state: TaskState) -> list[Config]:
    """Return a few of the configs that beat the default, from the fastest to the slowest.

    Those near the best are much alike, and tend to lose at the same sizes, so the steps through the ranking grow.
    """
    most_us = (state.time_us(DEFAULT) or 0) / (1 + stats.KERNEL_MARGIN)
    times_us = {config: us for config in state.own_trials if (us := state.time_us(config)) and us < most_us}
    ranked, most = sorted(times_us, key=times_us.__getitem__), state.policy.fallbacks
    if len(ranked) <= most:
        return ranked
    skipped = np.geomspace(1, len(ranked) - most + 1, most).round().astype(int) - 1
    return [ranked[index + count] for index, count in enumerate(skipped)]


def _varied_for_other_sizes(task: Task, configs: Sequence[Config]) -> list[Config]:
    """Follow each config with its forms that differ only at other sizes. Each such change is tried on one config."""
    found, tried = list[Config](), list[Knobs]()
    for config in configs:
        found.append(config)
        space = task.spaces[config.generator]
        for change in space.for_other_sizes(config.knobs):
            if change not in tried and space.allows(knobs := {**config.knobs, **change}):
                tried.append(change)
                found.append(space.config(knobs))
    return list(dict.fromkeys(found))


def other_sizes_s(state: TaskState) -> float:
    """Return about how long it takes to time one config of a task at the sizes that are not tuned."""
    defaults = ((m, state.trials[m.id].get(DEFAULT)) for m in _distinct_members(state.task))
    return sum(untuned_sizes_s(member, (trial and trial.median_us) or 0) for member, trial in defaults)


class Confirmer:
    """Races the tasks of one lowering. A GPU mostly waits during the search, so there some are raced early."""

    def __init__(
        self, evaluator: Evaluator, existing: ExistingRules, backend: Backend, policy: Policy = POLICY
    ) -> None:
        self._evaluator, self._existing, self._backend, self._policy = evaluator, existing, backend, policy
        self._early: dict[TaskState, tuple[list[Config], Future[Confirmation]]] = {}

    def race_early(
        self, ready: Sequence[TaskState], everyone: Sequence[TaskState], deadline: Deadline
    ) -> None:
        """Start one task's race in a thread, unless another is under way or timing would pause the compilers.

        The smallest goes first, since it gets the fewest trials, and so its finalists are the least likely to change.
        """
        if self._evaluator.pauses_builders or not all(race.done() for _, race in self._early.values()):
            return
        pace = self._policy.paces[0]

        def race(task: Task, rows: list[list[Candidate]]) -> Confirmation:
            return self._confirm_task(task, rows, list(map(self._evaluator.build, rows)), pace, deadline)

        for state in sorted(
            filter(self._needs_early_race, ready), key=lambda state: state.stats.best_us or 0
        ):
            if configs := finalists(state, everyone, self._backend, pace.finalists):
                rows = self._contestants(state.task, configs)
                self._early[state] = configs, in_background(functools.partial(race, state.task, rows))
                return

    def has_raced(self, state: TaskState) -> bool:
        """Whether a task has had an early race, or is having it, and no faster config has turned up since."""
        return (
            state in self._early and finalists(state, [state], self._backend, 1) == self._early[state][0][:1]
        )

    def early_results(self, wait_s: float | None = None) -> dict[Task, Confirmation]:
        """Return the early races that still hold, or in which a finalist failed. Those are ruled out for good."""
        done = concurrent.futures.wait([race for _, race in self._early.values()], wait_s).done
        known = {}
        for state, found in ((s, race.result()) for s, (_, race) in self._early.items() if race in done):
            holds = self.has_raced(state) and not found.default.failure
            for trial in found.failures:
                state.reject(trial)
            if holds or found.failures:
                known[state.task] = found if holds else replace(found, winner=None)
        return known

    def confirm(
        self,
        states: Sequence[TaskState],
        pace: Pace,
        deadline: Deadline,
        known: Mapping[Task, Confirmation] | None = None,
    ) -> dict[Task, Confirmation]:
        """Race the tasks that have a finalist or an existing rule, those that gain most first, while there is time.

        The races in `known` have been run already, and stand unless a failure, noise or a lack of time left them with
        no winner. Last come the tasks whose finalists are slower at other sizes, which try their other configs.
        """
        confirmations, attempts = dict(known or {}), Counter[TaskState]()
        standing = {task for task, found in confirmations.items() if found.is_final}
        unraced = (state for state in states if not state.failure and state.task not in standing)
        waiting = deque(sorted(unraced, key=_gain_us, reverse=True))
        while waiting and not (attempts and deadline.passed):
            # The builds of several tasks go together, to keep all builders busy.
            batch: dict[TaskState, list[list[Candidate]]] = {}
            candidates: list[Candidate] = []
            while waiting and len(candidates) < _BUILDS_PER_BUILDER * len(self._evaluator.builders):
                state = waiting.popleft()
                configs = finalists(state, states, self._backend, pace.finalists)
                if len(rows := self._contestants(state.task, configs)) > 1:
                    batch[state] = rows
                    candidates += (candidate for row in rows for candidate in row)
            built = iter(self._evaluator.build(candidates))
            for state, rows in batch.items():
                if attempts and deadline.passed:
                    _log.info(
                        "there is no time to race %s and those after it", state.task.representative.name
                    )
                    break
                task, code = state.task, [[next(built) for _ in row] for row in rows]
                earlier = confirmations[task].failures if task in confirmations else ()
                found = self._confirm_task(task, rows, code, pace, deadline)
                found = confirmations[task] = replace(found, failures=(*earlier, *found.failures))
                for trial in found.failures:
                    state.reject(trial)
                attempts[state] += 1
                if found.winner or found.slowdown or attempts[state] == self._policy.most_attempts:
                    continue
                if len(found.failures) > len(earlier):
                    waiting.appendleft(state)
                elif found.unsettled:
                    waiting.append(state)  # The noise may have passed by the time that the others have raced.
        for state in sorted(states, key=_gain_us, reverse=True):
            if state.task in confirmations and confirmations[state.task].slowdown:
                confirmations[state.task] = self._fall_back(state, confirmations[state.task], pace, deadline)
        return {state.task: confirmations[state.task] for state in states if state.task in confirmations}

    def _fall_back(
        self, state: TaskState, found: Confirmation, pace: Pace, deadline: Deadline
    ) -> Confirmation:
        """Look for a slower config that still wins, and loses at no other size.

        Each is first tried where the finalists lost, which costs far less than a race.
        """
        task, attempts = state.task, 0
        configs = _varied_for_other_sizes(task, fallbacks(state))
        for config, default, built in self._built_in_turn(task, configs, deadline):
            screened = {task.representative.id: (default, built)}
            if objected := self._objection(task, found.default, screened, deadline, found.losing_sizes):
                found = _with_objection(found, config, *objected)
                continue
            rows = self._contestants(task, [config])
            raced = self._confirm_task(task, rows, list(map(self._evaluator.build, rows)), pace, deadline)
            failures, attempts = (*found.failures, *raced.failures), attempts + 1
            if raced.winner:
                found = replace(raced, failures=failures)
            else:
                found = replace(
                    found, failures=failures, losing_sizes=found.losing_sizes | raced.losing_sizes
                )
            if found.winner or attempts == self._policy.most_attempts:
                break
        for trial in found.failures:
            state.reject(trial)
        return found

    def _built_in_turn(
        self, task: Task, configs: Sequence[Config], deadline: Deadline
    ) -> Iterator[tuple[Config, Built, Built]]:
        """Yield each config with the representative's default and its own code, while there is time."""
        count = len(self._evaluator.builders)
        for start in range(0, len(configs), count):
            if deadline.passed:
                return
            some = configs[start : start + count]
            candidates = [task.candidate(task.representative, config) for config in (DEFAULT, *some)]
            default, *built = self._evaluator.build(candidates)
            yield from (
                (c, default, code) for c, code in zip(some, built, strict=True) if not deadline.passed
            )

    def _needs_early_race(self, state: TaskState) -> bool:
        """Race a task again once it has a faster config, unless that would overwrite a race that found a failure."""
        if state.failure or self.has_raced(state):
            return False
        last = self._early[state][1].result() if state in self._early else None
        return not (last and (last.failures or last.default.failure))

    def _contestants(self, task: Task, configs: Sequence[Config]) -> list[list[Candidate]]:
        """Return a row with a candidate for each member: for the default, any existing rules, and each config."""
        existing = self._existing
        default, *others = (
            [task.candidate(m, config) for m in task.runnable] for config in (DEFAULT, *configs)
        )
        old = [existing[c.dispatch.id].candidate if c.dispatch.id in existing else c for c in default]
        return [default, *([old] if any(member.id in existing for member in task.runnable) else []), *others]

    def _confirm_task(
        self,
        task: Task,
        rows: list[list[Candidate]],
        built: list[list[Built]],
        pace: Pace,
        deadline: Deadline,
    ) -> Confirmation:
        """Of the finalists that clearly win, take the fastest that holds up at other sizes.

        An existing rule has to hold up too. It stays if there is no time to try it, or a short run would spoil a spec.
        """
        timings, ids = self._race(task, rows, built, pace, deadline), [member.id for member in task.runnable]
        late = replace(deadline, limit_s=deadline.limit_s + self._policy.other_sizes_grace_s)

        def objection(contestant: ContestantTimes) -> tuple[Dispatch, Objection] | None:
            own = next(code for one, code in zip(timings, built, strict=True) if one is contestant)
            code = dict(zip(ids, zip(built[0], own, strict=True), strict=True))
            return self._objection(task, timings[0], code, late)

        found, clear = _judge(task, timings, self._existing)
        if (old := found.existing) and not old.failure and (objected := objection(old)):
            member, why = objected
            if failure := _as_failure(why):
                timings[1] = ContestantTimes(old.config, failure=failure.trial(member.id, old.config))
                found, clear = _judge(task, timings, self._existing)
        for finalist in clear:
            if not (objected := objection(finalist)):
                return replace(found, winner=finalist, slowdown=None, untimed=None)
            found = _with_objection(found, finalist.config, *objected)
        return found

    def _objection(
        self,
        task: Task,
        default: ContestantTimes,
        code: Mapping[str, tuple[Built, Built]],
        deadline: Deadline,
        only: Collection[str] | None = None,
    ) -> tuple[Dispatch, Objection] | None:
        """Time a config at other sizes, on the members for which `code` has the default's code and its own."""
        for member in (member for member in _distinct_members(task) if member.id in code):
            before, after = code[member.id]
            assert isinstance(before, Artifact)
            if isinstance(after, Failure):
                return member, after
            default_us = default.times_us[member.id]
            if why := objection_at_other_sizes(
                self._evaluator, member, default_us, before, after, deadline, only
            ):
                return member, why
        return None

    def _race(
        self,
        task: Task,
        rows: list[list[Candidate]],
        built: list[list[Built]],
        pace: Pace,
        deadline: Deadline,
    ) -> list[ContestantTimes]:
        code = {member.id: [row[index] for row in built] for index, member in enumerate(task.runnable)}
        share, races = min(pace.share, self._policy.first_race[self._backend]), list[Race]()

        def timings() -> list[ContestantTimes]:
            return [_timings(task, row, [race.entries[i] for race in races]) for i, row in enumerate(rows)]

        def race_again() -> bool:
            more = [
                race_dispatch(self._evaluator, m, i, code[m.id], share=share) for m, i, _ in task.launches
            ]
            races[:] = joined_races(races, more)
            totals_us = [one.totals_us for one in timings()]
            rivals = totals_us[:2]  # The second is the existing rule, if there is one.
            pairs = ((rival, own) for rival in rivals for own in totals_us[1:] if rival and own)
            found = (stats.compare(rival, own, stats.KERNEL_MARGIN) for rival, own in pairs)
            may_yet_win = any(
                one.verdict == "same" and one.speedup > 1 + stats.KERNEL_MARGIN for one in found
            )
            by_size = (list(map(_medians, race.entries)) for race in races)
            return (
                stats.any_unsettled(totals_us, stats.KERNEL_MARGIN)
                or (may_yet_win and share < pace.share)
                or (len(task.sizes) > 1 and any(stats.any_may_lose(us, stats.SIZE_MARGIN) for us in by_size))
            )

        stats.race_until_settled(race_again, deadline)
        ids = frozenset(m.id for (m, *_), race in zip(task.launches, races, strict=True) if not race.finite)
        found = [replace(one, not_finite=ids) for one in timings()]
        return [_unless_regressing(task, one.paired_with(found[0]), i, races) for i, one in enumerate(found)]


def _distinct_members(task: Task) -> list[Dispatch]:
    """Return the members that have other sizes, without those that repeat another's kernel at the same ones."""
    distinct: dict[Hashable, Dispatch] = {}
    for member in (member for member in task.runnable if member.uses):
        distinct.setdefault(identity(member), member)
    return list(distinct.values())


def _as_failure(why: Objection) -> Failure | None:
    return why if isinstance(why, Failure) else why.failure if isinstance(why, Slowdown) else None


def _with_objection(found: Confirmation, config: Config, member: Dispatch, why: Objection) -> Confirmation:
    """Note why a config that is faster at the tuned sizes is not the winner."""
    if failure := _as_failure(why):
        found = replace(found, failures=(*found.failures, failure.trial(member.id, config)))
    if isinstance(why, Slowdown):
        return replace(found, slowdown=found.slowdown or why, losing_sizes=found.losing_sizes | {why.at})
    return replace(found, untimed=found.untimed or why) if isinstance(why, Untimed) else found


def _medians(entry: RaceEntry) -> list[float]:
    return stats.medians(entry.rounds) if all(entry.rounds) and not entry.failure else []


def _gain_us(state: TaskState) -> float:
    return (state.default_us or 0) - (state.stats.best_us or 0)


def _timings(task: Task, row: Sequence[Candidate], entries: Sequence[RaceEntry]) -> ContestantTimes:
    """Sum up one contestant's entries in the races of the task's launches."""
    by_member: dict[str, list[list[float]]] = defaultdict(list)
    weighted = []
    for (member, launch, count), entry in zip(task.launches, entries, strict=True):
        if failure := entry.failure or (None if all(entry.rounds) else Failure("compiled", "not measured")):
            config = next(candidate.config for candidate in row if candidate.dispatch.id == member.id)
            return ContestantTimes(row[0].config, failure=failure.trial(member.id, config))
        medians = stats.medians(entry.rounds)
        by_member[member.id].append([member.weights[launch] * time_us for time_us in medians])
        weighted.append([count * time_us for time_us in medians])
    rounds_us = {key: _sums(launches) for key, launches in by_member.items()}
    times_us = {key: statistics.median(own) for key, own in rounds_us.items()}
    return ContestantTimes(row[0].config, times_us, _sums(weighted), rounds_us=rounds_us)


def _sums(launches: Sequence[Sequence[float]]) -> list[float]:
    """Add up the launches' times, round by round."""
    return list(map(sum, zip(*launches, strict=False)))


def _unless_regressing(
    task: Task, own: ContestantTimes, index: int, races: Sequence[Race]
) -> ContestantTimes:
    """Fail a contestant that is clearly slower than the default at one of several sizes."""
    for (member, launch, _), race in zip(task.launches, races, strict=True) if len(task.sizes) > 1 else ():
        before, after = race.entries[0], race.entries[index]
        if own.failure or before.failure or not all(before.rounds):
            break
        if stats.is_slower_at_a_size(before.rounds, after.rounds):
            return ContestantTimes(
                own.config, failure=regression(member, launch).trial(member.id, own.config)
            )
    return own


def _judge(
    task: Task, timings: list[ContestantTimes], rules: ExistingRules
) -> tuple[Confirmation, list[ContestantTimes]]:
    """Return the race's result with no winner yet, and the finalists that could be it, the fastest first."""
    default, *challengers = timings
    existing = challengers.pop(0) if any(member.id in rules for member in task.runnable) else None
    if default.failure:
        return Confirmation(task, default), []
    rivals = [default, *([existing] if existing and not existing.failure else [])]
    ran = [challenger for challenger in challengers if not challenger.failure]
    clear = [one for one in ran if all(one.against(rival).verdict == "faster" for rival in rivals)]
    clear.sort(key=lambda challenger: -challenger.against(default).speedup)
    failures = (challenger.failure for challenger in challengers if challenger.failure)
    closest = [min((one.against(rival) for rival in rivals), key=lambda c: c.speedup) for one in ran]
    unsettled = max((c.speedup for c in closest if c.unsettled and c.speedup > 1 and not clear), default=None)
    return Confirmation(task, default, existing, None, tuple(failures), unsettled), clear
