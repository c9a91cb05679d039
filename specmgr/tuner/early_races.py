"""Confirm the tasks whose searches have ended while others are still searched, since a GPU then mostly waits."""

import concurrent.futures
import functools
from collections.abc import Sequence
from concurrent.futures import Future

from specmgr.dispatch.existing_rules import ExistingRules
from specmgr.measure.evaluator import Evaluator
from specmgr.records import Backend, Config
from specmgr.tuner.confirm import Confirmation, Pace, finalists, race_finalists
from specmgr.tuner.task import Task, TaskState
from specmgr.worker import in_background


class EarlyRaces:
    """Races one task at a time, in a thread. Where timing pauses the compilers, it races none."""

    def __init__(self, evaluator: Evaluator, existing: ExistingRules, backend: Backend) -> None:
        self._evaluator, self._existing, self._backend = evaluator, existing, backend
        self._races: dict[TaskState, tuple[list[Config], Future[Confirmation]]] = {}

    def start(self, finished: Sequence[TaskState], everyone: Sequence[TaskState]) -> None:
        """Start the race of one of the finished tasks, unless another is under way."""
        if self._evaluator.pauses_builders or not all(race.done() for _, race in self._races.values()):
            return
        for state in (state for state in finished if state not in self._races and not state.failure):
            if configs := finalists(state, everyone, self._backend, Pace().finalists):
                arguments = (self._evaluator, state.task, configs, self._existing, self._backend)
                self._races[state] = configs, in_background(functools.partial(race_finalists, *arguments))
                return

    def __contains__(self, state: object) -> bool:
        return state in self._races

    def results(self, everyone: Sequence[TaskState]) -> dict[Task, Confirmation]:
        """Return the races that still hold: nothing failed in them, and no faster config has turned up since."""
        concurrent.futures.wait([race for _, race in self._races.values()])
        holding = {}
        for state, (configs, race) in self._races.items():
            found = race.result()
            failed = found.failures or found.default.failure or (found.existing and found.existing.failure)
            if not failed and finalists(state, everyone, self._backend, 1) == configs[:1]:
                holding[state.task] = found
        return holding
