"""Compare every dispatch's default with the CPU, and not only those that seem wrong, without holding up the search."""

import functools
import logging
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

from specmgr.core.records import Dispatch
from specmgr.core.worker import in_background
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.measure.context import TuneContext
from specmgr.tuning.baseline import check_default
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import DefaultCheck, TaskState, identity

_log = logging.getLogger(__name__)


class DispatchChecks:
    """Checks each kernel once, in the background. A task whose default fails goes to the scheduler for a repair."""

    def __init__(self, context: TuneContext, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self._checks: dict[Hashable, Future[DefaultCheck]] = {}

    @property
    def is_idle(self) -> bool:
        return all(check.done() for check in list(self._checks.values()))

    def start(self, dispatches: Sequence[Dispatch]) -> None:
        context = self._context
        for state, member in map(self._in_task, dispatches):
            if state:
                is_taken_care_of = _settled(state) is not None or self._scheduler.in_doubt(state)
            else:  # One that is known to be wrong gets its repair with no task, or ends the run.
                is_taken_care_of = is_miscompiled(member, context.chip, member.default)
            if context.can_run(member) and _key(member) not in self._checks and not is_taken_care_of:
                check = functools.partial(check_default, context.evaluator, context.reference_of, [member])
                self._checks[_key(member)] = in_background(check)
                self._checks[_key(member)].add_done_callback(self._log_if_last)

    def _log_if_last(self, _: Future[DefaultCheck]) -> None:
        if self.is_idle:
            _log.info("%d defaults have been compared with the CPU", len(self._checks))

    def doubts(self, dispatches: Sequence[Dispatch]) -> list[tuple[Dispatch, DefaultCheck]]:
        """Wait for these dispatches' checks, and repair what can be. Return those that are still in doubt."""
        self.start(dispatches)
        states = ((self._in_task(dispatch)[0], self._check_of(dispatch)) for dispatch in dispatches)
        self._scheduler.check_defaults(
            [state for state, check in states if state and (check.fault or self._scheduler.in_doubt(state))]
        )
        self.start(dispatches)  # A repair may have yet to be tested.
        checks = ((dispatch, self._check_of(dispatch)) for dispatch in dispatches)
        return [
            (d, check)
            for d, check in checks
            if not (check.cleared or check.repair) and (d.calls or check.fault)
        ]

    def _in_task(self, dispatch: Dispatch) -> tuple[TaskState | None, Dispatch]:
        """Return its task, if it has one, and the member that stands for it there, which has the task's baseline."""
        return self._scheduler.latest_like(dispatch) or (None, dispatch)

    def _check_of(self, dispatch: Dispatch) -> DefaultCheck:
        state, member = self._in_task(dispatch)
        if state and member.launches and (check := _settled(state)):
            return check
        started = self._checks.get(_key(member))
        return started.result() if started else DefaultCheck("it cannot be launched alone")


def _key(dispatch: Dispatch) -> Hashable:
    return identity(dispatch), dispatch.baseline.config


def _settled(state: TaskState) -> DefaultCheck | None:
    return state.check if state.check and not state.check.repair_is_untested else None
