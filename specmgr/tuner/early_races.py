"""Confirm tasks while the search goes on, since a GPU then mostly waits."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from specmgr.dispatch.existing_rules import ExistingRules
from specmgr.measure.evaluator import Evaluator
from specmgr.records import Backend, Config
from specmgr.tuner.confirm import Confirmation, Pace, finalists, race_finalists
from specmgr.tuner.task import Task, TaskState
from specmgr.worker import in_background


class EarlyRaces:
    """Races one task at a time, in a thread. Where timing pauses the compilers, it races none."""

    def __init__(
        self,
        evaluator: Evaluator,
        existing: ExistingRules,
        backend: Backend,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        self._evaluator, self._existing, self._backend = evaluator, existing, backend
        self._pace = Pace(goes_on=lambda: not interrupted())
        self._races: dict[TaskState, tuple[list[Config], Future[Confirmation]]] = {}

    def start(self, ready: Sequence[TaskState], everyone: Sequence[TaskState]) -> None:
        """Start the race of one of the ready tasks, unless another is under way.

        The smallest goes first, since it gets the fewest trials, and so its finalists are the least likely to change.
        """
        if self._evaluator.pauses_builders or not all(race.done() for _, race in self._races.values()):
            return
        for state in sorted(filter(self._needs_race, ready), key=lambda state: state.stats.best_us or 0):
            if configs := finalists(state, everyone, self._backend, self._pace.finalists):
                arguments = (self._evaluator, state.task, configs, self._existing, self._backend, self._pace)
                self._races[state] = configs, in_background(functools.partial(race_finalists, *arguments))
                return

    def _needs_race(self, state: TaskState) -> bool:
        """A race that has lapsed is run again, unless it ruled out a finalist, which `results` has yet to say."""
        if state.failure or self.holds(state):
            return False
        if state not in self._races:
            return True
        found = self._races[state][1].result()
        return not (found.failures or found.default.failure)

    def holds(self, state: TaskState) -> bool:
        """Whether a task has had its race, or is having it, and no faster config has turned up since."""
        return (
            state in self._races and finalists(state, [state], self._backend, 1) == self._races[state][0][:1]
        )

    def results(self, wait_s: float | None = None) -> dict[Task, Confirmation]:
        """Return the races that hold, or in which a finalist failed. Those finalists are ruled out for good."""
        done = concurrent.futures.wait([race for _, race in self._races.values()], wait_s).done
        known = {}
        for state, found in ((s, race.result()) for s, (_, race) in self._races.items() if race in done):
            holds = self.holds(state) and not found.default.failure
            for trial in found.failures:
                state.reject(trial)
            if holds or found.failures:
                known[state.task] = found if holds else replace(found, winner=None)
        return known
