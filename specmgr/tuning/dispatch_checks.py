"""Compare every dispatch's default with the CPU, and not only those that seem wrong, without holding up the search.

The CPU can take a minute over a large convolution. Such a default is cleared by a generated kernel that agrees with it,
since the two share no code generator.
"""

import functools
import logging
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

from specmgr.core.records import Dispatch, Status
from specmgr.core.worker import in_background
from specmgr.generators import replaces_code
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.measure.context import TuneContext
from specmgr.tuning.baseline import check_default
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import DefaultCheck, TaskState, identity

_log = logging.getLogger(__name__)

# From about this much work on, the CPU may take longer to run a dispatch than to compile it.
_LARGE_FLOPS = 5e8


class DispatchChecks:
    """Checks each kernel once, in the background. A task whose default fails goes to the scheduler for a repair."""

    def __init__(self, context: TuneContext, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self._checks: dict[Hashable, Future[DefaultCheck]] = {}
        self._awaiting_kernels: set[Hashable] = set()

    @property
    def is_idle(self) -> bool:
        return all(check.done() for check in list(self._checks.values()))

    @property
    def awaits_kernels(self) -> bool:
        return bool(self._awaiting_kernels)

    def start(self, dispatches: Sequence[Dispatch], is_searching: bool = False) -> None:
        """Start the checks that are missing. During the search, a large dispatch waits for its first kernel."""
        context, scheduler = self._context, self._scheduler
        for state, member in map(self._in_task, dispatches):
            self._awaiting_kernels.discard(identity(member))
            if state:
                is_taken_care_of = self._settled(state, member) is not None or scheduler.in_doubt(state)
            else:  # One that is known to be wrong gets its repair with no task, or ends the run.
                is_taken_care_of = is_miscompiled(member, context.chip, member.default)
            if is_taken_care_of or not context.can_run(member):
                continue
            if started := self._checks.get(_key(member)):
                if state and started.done() and started.result().fault and scheduler.checks:
                    scheduler.checks.demanded.add(state)
            elif is_searching and state and _awaits_kernel(state, member):
                self._awaiting_kernels.add(identity(member))
            else:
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
        if state and member.launches and (check := self._settled(state, member)):
            return check
        context = self._context
        if not state and context.can_run(member) and is_miscompiled(member, context.chip, member.default):
            # Having no task, it is only in the model that the tuned one is compared with, which will test its repair.
            return DefaultCheck("it has a known repair", cleared=True)
        started = self._checks.get(_key(member))
        return started.result() if started else DefaultCheck("it cannot be launched alone")

    def _settled(self, state: TaskState, member: Dispatch) -> DefaultCheck | None:
        """Once the CPU has been asked, its answer counts, and not that of a kernel."""
        if state.check:
            return None if state.check.repair_is_untested else state.check
        if _is_large(member) and _key(member) not in self._checks and "ok" in _kernel_statuses(state, member):
            return DefaultCheck("the default agrees with a generated kernel", cleared=True)
        return None


def _key(dispatch: Dispatch) -> Hashable:
    return identity(dispatch), dispatch.baseline.config


def _kernel_statuses(state: TaskState, member: Dispatch) -> list[Status]:
    return [trial.status for trial in state.trials[member.id].values() if replaces_code(trial.config)]


def _awaits_kernel(state: TaskState, member: Dispatch) -> bool:
    is_early = len(_kernel_statuses(state, member)) < state.policy.first_turn_trials
    return _is_large(member) and state.task.gets_kernels and is_early and not state.task.baseline.is_repair


def _is_large(dispatch: Dispatch) -> bool:
    return sum(dispatch.work.matmul_flops.values()) >= _LARGE_FLOPS
