"""Search all tasks at once: give each batch of trials to the task with most to gain, and decide when to stop."""

import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from specmgr.core.records import DEFAULT, IREE, Config, Dispatch, Trial
from specmgr.generators import replaces_code
from specmgr.generators.iree import build_space
from specmgr.generators.iree.gpu.descriptors import PRETRAINED_BACKEND
from specmgr.generators.iree.heuristics import Heuristics
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Chip
from specmgr.measure.evaluator import Evaluator
from specmgr.options import Options
from specmgr.search import create_strategy
from specmgr.search.cost_model.pretrained import Experience, learn_from
from specmgr.search.cost_model.roofline import FAR_OFF, LARGE_SHARE
from specmgr.store.cache import TrialCache
from specmgr.store.neighbours import family
from specmgr.store.run_log import RunLog
from specmgr.tuning.baseline import DefaultChecks
from specmgr.tuning.policy import POLICY, Policy
from specmgr.tuning.task import Task, TaskState, TaskStats, identity, usual_floor_us
from specmgr.tuning.untuned import UntunedTimes

_log = logging.getLogger(__name__)

_TICK_S = 0.1
# The cost model learns from so many stored dispatches. Each takes some hundredths of a second.
_MOST_STORED, _FEWEST_STORED_TRIALS = 8, 8


def priority(stats: TaskStats, policy: Policy = POLICY) -> float:
    """Return the microseconds that one more trial is expected to save. A task with no time yet goes first."""
    if stats.best_us is None:
        return 1e12 / (1 + stats.asked)
    # After a long run of trials with no gain, a task that is far off its floor no longer outweighs all others.
    time_us = stats.best_us if stats.since_gain < policy.shortest_patience else _capped_us(stats)
    gap_us = max(time_us - (stats.floor_us or 0), policy.least_gap * time_us)
    return gap_us / (policy.trials_to_gain + stats.since_gain + policy.slowing * stats.asked)


def should_stop(stats: TaskStats, everyone: Sequence[TaskStats], policy: Policy = POLICY) -> bool:
    """Whether a task has gone too long with no gain. One that is far off and holds much of the time never has."""
    total_us = sum(other.best_us or 0 for other in everyone)
    if not stats.best_us or stats.best_us > max(_capped_us(stats), LARGE_SHARE * total_us):
        return False
    share = _capped_us(stats) / sum(map(_capped_us, everyone))
    return stats.since_gain >= max(policy.longest_patience * math.sqrt(share), policy.shortest_patience)


def _capped_us(stats: TaskStats) -> float:
    """Limit the time of a task that is far off its floor, so that it does not shorten the others' turns."""
    return min(stats.best_us or 0, FAR_OFF * (stats.floor_us or math.inf))


class Scheduler:
    """Feeds an evaluator from the searches of the tasks in focus, and stores each trial as it ends.

    A run has one, for the tasks of all its lowerings. Call `step` for as long as there is time, and then `finish`.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        cache: TrialCache,
        log: RunLog,
        options: Options,
        checks: DefaultChecks | None = None,
        policy: Policy = POLICY,
    ) -> None:
        self._evaluator, self._cache, self._log, self._options = evaluator, cache, log, options
        self.checks, self._policy = checks, policy
        self.untuned = UntunedTimes()
        self.states: list[TaskState] = []
        """Those in focus."""
        self.ended = 0
        """How many trials this run has made."""
        self.experience = Experience()
        self._by_id: dict[str, TaskState] = {}
        self._by_identity: dict[Hashable, list[tuple[TaskState, Dispatch]]] = defaultdict(list)
        self._heuristics: Heuristics = []
        self._offers: dict[Hashable, list[Config]] = defaultdict(list)
        self._idle: set[TaskState] = set()
        self._stopped: set[TaskState] = set()
        """The idle tasks that have run out of patience."""
        self._last_trial_s = time.monotonic()
        self._batches = itertools.count(1)

    def learn_from_store(self, dispatches: Sequence[Dispatch], chip: Chip) -> None:
        """Teach the pretrained cost model what the store knows of dispatches like these."""
        if chip.backend != PRETRAINED_BACKEND or self._by_id:
            return
        for dispatch, trials in self._cache.trials_like(dispatches, _MOST_STORED, _FEWEST_STORED_TRIALS):
            own = (t for t in trials if t.config != DEFAULT and t.config.generator == IREE)
            known = [trial for trial in own if trial.status not in ("duplicate", "compiled")]
            if any(trial.median_us for trial in known):
                times_us = np.array([trial.median_us or np.inf for trial in known])
                points = [trial.config.knobs for trial in known]
                learn_from(self.experience, build_space(dispatch, chip), points, times_us)

    def add(self, task: Task) -> TaskState:
        """Make a task's state, with the trials of its kernels from any run, and any repair that this one has found."""
        twins = (found[0] for member in task.members if (found := self.latest_like(member)))
        check = next((twin.check for twin in twins if twin.check and twin.check.repair), None)
        if check and check.repair and check.repair.generator in task.spaces and not task.baseline.is_repair:
            task = task.with_baseline(check.repair, check.finding)
        options, most = self._options, self._options.trials if task.searched else 1
        if most is None and options.compile_only and options.budget_s is None and options.search == "guided":
            most = self._policy.compile_only_trials
        strategies = {
            generator: create_strategy(options.search, space, options.seed, self.experience)
            for generator, space in task.spaces.items()
        }
        state = TaskState(task, strategies, most, self._policy)
        state.check = check and replace(check, repair_is_untested=True)
        state.likely_shares = self._cache.shares_near(task.representative, strategies)
        # The latest hint is tried first, so the nearest dispatch comes last.
        for generator, leaders, is_close in reversed(
            [*self._cache.leaders_near(task.representative, strategies)]
        ):
            strategies[generator].hint(leaders[0])
            if is_close:
                strategies[generator].start_from(leaders)
        for member in reversed(task.runnable):
            state.resume(member, self._earlier_trials(member, task))
        for member in task.members:
            self._by_id[member.id], self._log.keys[member.id] = state, self._cache.keys(member)
            self._by_identity[identity(member)].append((state, member))
        # Under `--pipeline`, a task may be of a variant whose dispatches the run never records.
        self._cache.describe(self._log, task.members)
        if replaces_code(repair := task.baseline.config):
            # `db export` has to know which release of its generator wrote the kernel that was checked.
            self._log.record([Trial(member.id, repair, "compiled") for member in task.runnable])
        self._set_floor(state)
        return state

    def focus(self, states: Iterable[TaskState]) -> None:
        """Search only these tasks from now on. The others keep their trials, and may come back."""
        self.states = list(dict.fromkeys(states))
        for state in self.states:
            self._set_floor(state)

    def latest_like(self, dispatch: Dispatch) -> tuple[TaskState, Dispatch] | None:
        """Return the latest task that has this dispatch's kernel, from whichever lowering, and that member."""
        found = self._by_identity.get(identity(dispatch))
        return found[-1] if found else None

    def expect(self, heuristics: Heuristics) -> None:
        """Try the configs of IREE's other heuristics as they arrive."""
        self._heuristics = list(heuristics)

    def offer(self, dispatch: Dispatch, config: Config) -> None:
        """Have a kernel try a config that is not from its space, once its task is in focus."""
        self._offers[identity(dispatch)].append(config)

    def in_doubt(self, state: TaskState) -> bool:
        return self.checks is not None and self.checks.in_doubt(state)

    def trusted(self) -> list[TaskState]:
        """Return the tasks whose defaults are not in doubt."""
        return [state for state in self.states if not self.in_doubt(state)]

    def has_sound_defaults(self) -> bool:
        """Whether no default is in doubt, so that no repair is on its way."""
        return not any(map(self.in_doubt, self.states))

    def finished(self) -> list[TaskState]:
        """Return the tasks that had nothing more to try when they were last asked, and have no trial under way."""
        return [state for state in self.trusted() if state in self._idle and not state.pending]

    def step(self) -> bool:
        """Submit what there is room for, and wait briefly for trials. Return False once nothing is left to try."""
        self._check_defaults([state for state in self.states if not state.pending])
        self._feed()
        # The queue may be full of the candidates of tasks that are no longer in focus.
        pending = any(state.pending and not self._only_lags(state) for state in self._by_id.values())
        if not (pending or self._heuristics or not self.has_sound_defaults()) and self.untuned.is_done:
            return False
        self._take(self._evaluator.completed(_TICK_S))
        return True

    def finish(self, hurried: bool = False) -> None:
        """Cancel the candidates that are under way, but leave no default in doubt, nor a peak unless `hurried`."""
        self._evaluator.cancel()
        self._take(self._evaluator.completed(0))
        self._heuristics = []
        for state in self._by_id.values():
            state.forget_pending()
        self._check_defaults(self.states, wait=True)
        if not hurried:
            for candidate in self.untuned.probes_again():
                self._evaluator.submit(candidate)
            while not self.untuned.is_done:
                self._take(self._evaluator.completed(_TICK_S))

    def check_defaults(self, states: Sequence[TaskState]) -> None:
        """Compare these tasks' defaults with the CPU now, unless they have been, once their trials have ended."""
        assert self.checks is not None
        self.checks.demanded.update(states)
        while any(state.pending for state in states):
            self._take(self._evaluator.completed(_TICK_S))
        self._check_defaults(list(dict.fromkeys(states)), wait=True)

    def _only_lags(self, state: TaskState) -> bool:
        """Whether a task has stopped, and only waits for candidates that are very slow to compile, which seldom win.

        With a fixed number of trials, which ones are made must not depend on time.
        """
        if state not in self._stopped or state.most_trials or state.missing_trials():
            return False
        return time.monotonic() - self._last_trial_s > self._policy.straggler_s

    def _earlier_trials(self, member: Dispatch, task: Task) -> list[Trial]:
        """Take those of the same kernel in another of this run's tasks, or else the store's."""
        repaired = member.baseline.is_repair
        for state, twin in reversed(self._by_identity.get(identity(member), ())):
            if twin.baseline.is_repair == repaired and not state.failure:
                trials = state.trials[twin.id].values()
                return [
                    replace(t, dispatch=member.id) for t in trials if not (repaired and t.config == DEFAULT)
                ]
        return self._cache.recall(member, task.spaces)

    def _feed(self) -> None:
        evaluator, untuned, trusted = self._evaluator, self.untuned, self.trusted()
        # A task's search starts once its default has been timed, so those with the most work go first.
        due = [candidate for state in trusted for candidate in state.due()]
        due.sort(key=lambda candidate: usual_floor_us(candidate.dispatch), reverse=True)
        for candidate in [*untuned.due(), *due]:
            evaluator.submit(candidate)
        self._hand_out_offers()
        # With a fixed number of trials, which ones are made must not depend on when the heuristics answer.
        waits = self._heuristics and any(state.most_trials and state.task.searched for state in self.states)
        active = [] if waits else [s for s in trusted if self._options.compile_only or not s.failure]
        while evaluator.has_room():
            first_turn = not active or next(self._batches) % self._policy.first_turn_every == 0
            batch = untuned.ask(evaluator.batch_size) if first_turn else []
            if not batch and not active:
                return
            for candidate in batch or self._next_batch(active, first_turn):
                evaluator.submit(candidate)

    def _hand_out_offers(self) -> None:
        # The answers are taken in order, so that timing does not change which go first.
        while self._heuristics and self._heuristics[0].done():
            answer, *self._heuristics = self._heuristics
            for dispatch, config in answer.result():
                self.offer(dispatch, config)
        for key in list(self._offers):
            if states := [state for state, _ in self._by_identity.get(key, ()) if state in self.states]:
                for state, config in itertools.product(states, self._offers.pop(key)):
                    state.offer(config)

    def _next_batch(self, active: list[TaskState], first_turn: bool) -> list[Candidate]:
        """Ask the task with the highest priority. If it has no candidate, it leaves `active`."""
        policy = self._policy
        # Until a default has been built, its candidates would hold builders that only wait for it.
        ready = [state for state in active if state.stats.ended] or active
        # A task with a very slow default would take every builder until its first candidates had shown their gain.
        ready = [state for state in ready if state.stats.ended > 1 or state.stats.asked <= 1] or ready
        # A generator's first kernel brings most of what it can give, so each task tries one before any is refined.
        untried = [s for s in ready if s.lacks_a_kernel or (first_turn and s.stats.asked <= 1)]
        state = max(untried or ready, key=lambda state: priority(state.stats, policy))
        stops_early = all(strategy.stops_early for strategy in state.strategies.values())
        stopped = stops_early and should_stop(state.stats, [other.stats for other in self.states], policy)
        # A task's turns grow with its trials, so that all large tasks have a good kernel before one is refined.
        count = min(self._evaluator.batch_size, max(state.stats.asked, policy.first_turn_trials))
        count = 1 if state.task.gets_kernels and state.stats.asked <= 1 else count
        name, gain_us = state.task.representative.name, priority(state.stats, policy)
        if batch := state.ask(count, searching=not stopped):
            _log.debug("%s gets %d trials, each expected to save %.3g us", name, len(batch), gain_us)
            self._idle.discard(state)
            self._stopped.discard(state)
            return batch
        if state not in self._idle:
            why = (
                f"{state.stats.since_gain} trials brought no gain"
                if stopped
                else "it has nothing more to try"
            )
            _log.info("%s rests after %d trials: %s", name, state.stats.asked, why)
        active.remove(state)
        self._idle.add(state)
        if stopped:
            self._stopped.add(state)
        return []

    def _take(self, trials: Sequence[Trial]) -> None:
        self._log.record([trial for trial in trials if not self.untuned.is_probe(trial.dispatch)])
        for trial in trials:
            self._last_trial_s = time.monotonic()
            if state := self._by_id.get(trial.dispatch):
                if not self.ended:
                    _log.info("the first trial has ended")
                self.ended += 1
                if state.tell(trial):
                    self._share(state, trial.config)
            else:
                self.untuned.tell(trial)
                self.focus(self.states)

    def _share(self, winner: TaskState, config: Config) -> None:
        """Hint a task's new best to the tasks that differ from it only in size, or only in their epilogues."""
        own = winner.task.representative
        for other in self.states:
            if other is not winner and family(dispatch := other.task.representative) == family(own):
                other.hint(config, same_sizes=dispatch.op.sizes == own.op.sizes)

    def _set_floor(self, state: TaskState) -> None:
        if peaks := self.untuned.peaks:
            state.stats.floor_us = sum(m.mean_calls * peaks.floor_us(m.work) for m in state.task.runnable)

    def _check_defaults(self, states: Sequence[TaskState], wait: bool = False) -> None:
        """Where a default proves wrong, the task's search starts again with its repair as the baseline."""
        for state, check in self.checks.poll(states, wait).items() if self.checks else ():
            _log.info("%s: %s", state.task.representative.name, check.finding)
            successor = state
            if check.repair:
                successor = self.add(state.task.with_baseline(check.repair, check.finding))
                self.states[:] = [successor if own is state else own for own in self.states]
                for config in state.offered:
                    successor.offer(config)
            successor.check = check
