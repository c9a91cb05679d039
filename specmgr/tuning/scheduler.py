"""Search all tasks at once: give each batch of trials to the task with most to gain, and decide when to stop."""

import concurrent.futures
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from specmgr.core.records import Candidate, Knobs, Trial
from specmgr.core.worker import in_background
from specmgr.generators.iree.heuristics import Heuristics
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import ReferenceOf
from specmgr.options import Options
from specmgr.search import create_strategy
from specmgr.search.cost_model.pretrained import Experience
from specmgr.search.cost_model.roofline import FAR_OFF, LARGE_SHARE
from specmgr.store.cache import TrialCache, family
from specmgr.store.run_log import RunLog
from specmgr.tuning.baseline import check_default, is_suspect, possible_repairs
from specmgr.tuning.task import DefaultCheck, Task, TaskState, TaskStats
from specmgr.tuning.untuned import UntunedTimes

_TICK_S = 0.1
# With nothing timed, a guided search has nothing to stop it, so it gets this many trials.
_USUAL_COMPILE_ONLY_TRIALS = 16
# Every other batch is a small one for a task that has had no turn, however little that task seems to matter.
_FIRST_TURN_EVERY = 2
_FIRST_TURN_TRIALS = 3
# A task stops after so many trials with no gain: the most if it takes all of the model's time, and never fewer
# than the least. In between, it goes by the square root of the task's share.
_LONGEST_PATIENCE = 256
_SHORTEST_PATIENCE = 24
# A floor is an estimate, so even a task that has reached it is taken to have this share of its time left to gain.
_LEAST_GAP = 0.1
# The next gain is expected to take this many trials, plus those since the last gain, plus this share of all so far.
_TRIALS_TO_GAIN = 8
_SLOWING = 0.25


def priority(stats: TaskStats) -> float:
    """Return the microseconds that one more trial is expected to save. A task with no time yet goes first."""
    if stats.best_us is None:
        return 1e12 / (1 + stats.asked)
    # After a long run of trials with no gain, a task that is far off its floor no longer outweighs all others.
    time_us = stats.best_us if stats.since_gain < _SHORTEST_PATIENCE else _capped_us(stats)
    gap_us = max(time_us - (stats.floor_us or 0), _LEAST_GAP * time_us)
    return gap_us / (_TRIALS_TO_GAIN + stats.since_gain + _SLOWING * stats.asked)


def should_stop(stats: TaskStats, everyone: Sequence[TaskStats]) -> bool:
    """Whether a task has gone too long with no gain. One that is far off and holds much of the time never has."""
    total_us = sum(other.best_us or 0 for other in everyone)
    if not stats.best_us or stats.best_us > max(_capped_us(stats), LARGE_SHARE * total_us):
        return False
    share = _capped_us(stats) / sum(map(_capped_us, everyone))
    return stats.since_gain >= max(_LONGEST_PATIENCE * math.sqrt(share), _SHORTEST_PATIENCE)


def _capped_us(stats: TaskStats) -> float:
    """Limit the time of a task that is far off its floor, so that it does not shorten the others' turns."""
    return min(stats.best_us or 0, FAR_OFF * (stats.floor_us or math.inf))


class TaskScheduler:
    """Feeds an evaluator from the tasks' searches, and stores each trial as it ends.

    It also times the `untuned` dispatches, tries the `heuristic` configs as they arrive, and has a default that
    seems wrong checked against `reference_of`, in a thread, while the other tasks go on.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        evaluator: Evaluator,
        cache: TrialCache,
        log: RunLog,
        options: Options,
        untuned: UntunedTimes | None = None,
        heuristic: Heuristics = (),
        reference_of: ReferenceOf | None = None,
        experience: Experience | None = None,
    ) -> None:
        self._experience = experience or Experience()
        self._evaluator, self._cache, self._log, self._options = evaluator, cache, log, options
        self._untuned, self._heuristic, self._reference_of = untuned, list(heuristic), reference_of
        self._by_id: dict[str, TaskState] = {}
        self._checking: dict[TaskState, Future[DefaultCheck]] = {}
        self._idle: set[TaskState] = set()
        self._batches = itertools.count(1)
        self.states = [self._new_state(task) for task in tasks]
        self.ended = 0
        """How many trials this run has made."""

    def add(self, task: Task) -> TaskState:
        self.states.append(state := self._new_state(task))
        return state

    def state_of(self, key: str) -> TaskState | None:
        """Return the state of the task that has the dispatch with this id."""
        return self._by_id.get(key)

    def focus(self, states: Iterable[TaskState]) -> None:
        """Search only these tasks from now on. The others keep their trials, and may come back."""
        self.states = list(dict.fromkeys(states))
        for state in self.states:
            self._set_floor(state)

    def finished(self) -> list[TaskState]:
        """Return the tasks that had nothing more to try when they were last asked, and have no trial under way."""
        return [state for state in self.trusted() if state in self._idle and not state.pending]

    def trusted(self) -> list[TaskState]:
        """Return the tasks whose defaults are not in doubt."""
        return [state for state in self.states if not self.in_doubt(state)]

    def run(
        self, goes_on: Callable[[], bool] = lambda: True, hurried: Callable[[], bool] = lambda: False
    ) -> None:
        """Search until nothing is left to try or `goes_on` says to stop, and then cancel what is under way."""
        while goes_on():
            self._check_defaults([state for state in self.states if not state.pending])
            self._feed()
            # The queue may be full of the candidates of tasks that are no longer in focus.
            pending = any(state.pending for state in self._by_id.values())
            busy = pending or any(map(self.in_doubt, self.states))
            if not (busy or self._heuristic or (self._untuned and not self._untuned.is_done)):
                break
            self._take(self._evaluator.completed(_TICK_S))
        self._finish(hurried())

    def _finish(self, hurried: bool) -> None:
        """Cancel the candidates that are under way, but leave no default in doubt, nor a peak unless `hurried`."""
        self._evaluator.cancel()
        self._take(self._evaluator.completed(0))
        for state in self._by_id.values():
            state.forget_pending()
        self._check_defaults(self.states)
        concurrent.futures.wait(self._checking.values())
        self._check_defaults(self.states)
        if self._untuned and not hurried:
            for candidate in self._untuned.probes_again():
                self._evaluator.submit(candidate)
            while not self._untuned.is_done:
                self._take(self._evaluator.completed(_TICK_S))

    def _new_state(self, task: Task) -> TaskState:
        options, most = self._options, self._options.trials if task.searched else 1
        if most is None and options.compile_only and options.budget_s is None and options.search == "guided":
            most = _USUAL_COMPILE_ONLY_TRIALS
        state = TaskState(
            task, create_strategy(options.search, task.space, options.seed, self._experience), most
        )
        self._by_id |= {member.id: state for member in task.members}
        self._log.keys |= {member.id: self._cache.keys(member) for member in task.members}
        self._set_floor(state)
        for knobs in self._cache.winners_like(task.representative):
            state.strategy.hint(knobs)
        for member in reversed(task.runnable):
            state.resume(member, self._cache.recall(member, task.space))
        return state

    def _feed(self) -> None:
        evaluator, untuned, trusted = self._evaluator, self._untuned, self.trusted()
        due = [*(untuned.due() if untuned else ()), *(one for state in trusted for one in state.due())]
        for candidate in due:
            evaluator.submit(candidate)
        # They are taken in order, so that timing does not change which go first.
        while self._heuristic and self._heuristic[0].done():
            for key, config in self._heuristic.pop(0).result():
                self._by_id[key].offer(config)
        # With a fixed number of trials, which ones are made must not depend on when those configs arrive.
        waits = self._heuristic and any(state.most_trials and state.task.searched for state in self.states)
        active = [
            state for state in trusted if not waits and (self._options.compile_only or not state.failure)
        ]
        while evaluator.has_room():
            first_turn = not active or next(self._batches) % _FIRST_TURN_EVERY == 0
            batch = untuned.ask(evaluator.batch_size) if untuned and first_turn else []
            if not batch and not active:
                return
            for candidate in batch or self._next_batch(active, first_turn):
                evaluator.submit(candidate)

    def _next_batch(self, active: list[TaskState], first_turn: bool) -> list[Candidate]:
        """Ask the task with the highest priority. If it has no candidate, it leaves `active`."""
        # Until a default has been built, its candidates would hold builders that only wait for it.
        ready = [state for state in active if state.stats.ended] or active
        untried = [state for state in ready if first_turn and state.stats.asked <= 1]
        state = max(untried or ready, key=lambda state: priority(state.stats))
        stopped = state.strategy.stops_early and should_stop(state.stats, [s.stats for s in self.states])
        count = min(self._evaluator.batch_size, _FIRST_TURN_TRIALS if untried else sys.maxsize)
        if not (batch := state.ask(count, searching=not stopped)):
            active.remove(state)
        self._idle = self._idle - {state} if batch else self._idle | {state}
        return batch

    def _take(self, trials: Sequence[Trial]) -> None:
        untuned = self._untuned
        self._log.record([trial for trial in trials if not (untuned and untuned.is_probe(trial.dispatch))])
        for trial in trials:
            if state := self._by_id.get(trial.dispatch):
                self.ended += 1
                if state.tell(trial):
                    self._share(state, trial.config.knobs)
            elif untuned:
                untuned.tell(trial)
                for state in self.states:
                    self._set_floor(state)

    def _share(self, winner: TaskState, knobs: Knobs) -> None:
        """Hint a task's new best to the tasks that differ from it only in size, or only in their epilogues."""
        own = winner.task.representative
        for other in self.states:
            if other is not winner and family(dispatch := other.task.representative) == family(own):
                other.strategy.hint(knobs, same_sizes=dispatch.op.sizes == own.op.sizes)

    def _set_floor(self, state: TaskState) -> None:
        if self._untuned and (peaks := self._untuned.peaks):
            state.stats.floor_us = sum(m.mean_calls * peaks.floor_us(m.work) for m in state.task.runnable)

    def in_doubt(self, state: TaskState) -> bool:
        """Whether a task's default seems wrong, and has yet to be checked."""
        return self._reference_of is not None and not state.check and is_suspect(state)

    def _check_defaults(self, states: Sequence[TaskState]) -> None:
        """Start or collect the checks. Where a default proves wrong, the search starts again with its repair."""
        for state in list(filter(self.in_doubt, states)):
            assert self._reference_of is not None
            if state not in self._checking:
                arguments = (self._evaluator, self._reference_of, state.task, possible_repairs(state))
                self._checking[state] = in_background(functools.partial(check_default, *arguments))
            elif self._checking[state].done():
                check, successor = self._checking.pop(state).result(), state
                if check.repair:
                    successor = self._new_state(state.task.repaired(check.repair))
                    self.states[self.states.index(state)] = successor
                    for config in state.offered:
                        successor.offer(config)
                successor.check = check
