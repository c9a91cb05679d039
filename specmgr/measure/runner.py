"""Check and time compiled code in child processes, so that a kernel that faults or hangs costs one trial."""

import contextlib
import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from specmgr.core import stats
from specmgr.core.errors import DeviceError, LostError, WorkerError, WorkerTimeoutError
from specmgr.core.records import Artifact, DeviceInfo, Dispatch
from specmgr.core.worker import Worker
from specmgr.devices import worker_environment
from specmgr.measure.kernel_worker import KernelWorker
from specmgr.measure.model_worker import ModelWorker, race_in_worker
from specmgr.measure.records import (
    DispatchOutputs,
    Failure,
    ModelJob,
    ModelRace,
    Race,
    RaceEntry,
    RunSettings,
)
from specmgr.options import usual_run_limit_s

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")

_PREPARATION_TIMEOUT_S = 300.0
# What the default is taken to need, for the time limit of its own first launch.
_UNKNOWN_DEFAULT_S = 10.0
# With 15 rounds, the verdict can set aside two outliers at each end.
_ROUNDS = 15
_MOST_CPU_ROUNDS = 100
_SLOW_KERNEL_US = 20_000
_MOST_LAUNCHES_OF_A_SLOW_KERNEL = 130


class LocalRunner:
    """A `Runner` for one device of this machine. It sets the time limits, and replaces a worker that has died."""

    def __init__(self, settings: RunSettings, ordinal: int) -> None:
        self.host = socket.gethostname()
        self.name = f"{settings.backend}:{ordinal}"
        self._settings = settings
        self._ordinal = ordinal
        backend, variables = settings.backend, worker_environment(settings.backend)
        self._kernels = Worker(KernelWorker, backend, ordinal, settings.timing, environment=variables)
        self._models = Worker(ModelWorker, backend, ordinal, environment=variables)
        self._default_s: dict[str, float] = {}
        self._limit_s = self._launch_limit_s = 0.0

    def start(self) -> DeviceInfo:
        try:
            return self._call(KernelWorker.info)
        except (DeviceError, WorkerError) as error:
            raise LostError(f"the device {self.name} does not answer: {error}") from error

    def trial(
        self, dispatch: Dispatch, launch: int, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure:
        try:
            first_us = self._check(dispatch, launch, default, artifact)
            if isinstance(first_us, Failure):
                return first_us
            limit_s = self._timing_limit_s(first_us, 1)
            return self._kernels.call(KernelWorker.time, first_us, best_us, timeout_s=limit_s)
        except (DeviceError, WorkerError) as error:
            return self._recover(error)

    def race(
        self, dispatch: Dispatch, launch: int, artifacts: Sequence[Artifact], drift: bool, share: float = 1.0
    ) -> Race:
        default, *others = artifacts
        failures = [None, *(self._check_everywhere(dispatch, default, artifact) for artifact in others)]
        retried = False
        while True:
            starters = [index for index, failure in enumerate(failures) if not failure]
            race = self._time_in_turns(dispatch, launch, [artifacts[i] for i in starters], drift, share)
            if isinstance(race, Race):
                ran = iter(race.entries)
                entries = (RaceEntry(failure=failure) if failure else next(ran) for failure in failures)
                return replace(race, entries=tuple(entries))
            if len(starters) == 1:
                return Race((RaceEntry(failure=race),) * len(artifacts))
            # A fault spoils the whole race, so race each challenger against the default alone to find its cause.
            pairs = {
                i: self._time_in_turns(dispatch, launch, [default, artifacts[i]], False, share)
                for i in starters[1:]
            }
            culprits = {index: found for index, found in pairs.items() if isinstance(found, Failure)}
            if not culprits and retried:
                culprits = {starters[-1]: race}
            failures, retried = [culprits.get(i, failure) for i, failure in enumerate(failures)], True

    def check_against(
        self, dispatch: Dispatch, reference: DispatchOutputs, artifact: Artifact
    ) -> Failure | None:
        try:
            self._call(KernelWorker.allocate_for, dispatch, reference)
            self._launch(dispatch, 0, [artifact])
            difference = self._call(KernelWorker.mismatch)
            self._call(KernelWorker.discard, (dispatch.key, 0))
        except (DeviceError, WorkerError) as error:
            return self._recover(error)
        return Failure("wrong_result", difference) if difference else None

    def prepare_models(self) -> None:
        self._models.start()

    def race_models(self, job: ModelJob) -> ModelRace:
        self._free_buffers(keep_worker=not job.timed and self._settings.backend != "cpu")
        return race_in_worker(self._models, job, self._settings.timing)

    def close(self) -> None:
        self._kernels.close()
        self._models.close()

    def _free_buffers(self, keep_worker: bool) -> None:
        """Give a model the memory that the dispatches hold. A search that goes on then need not wait for a worker."""
        if keep_worker and self._kernels.memory_bytes():
            with contextlib.suppress(DeviceError, WorkerError):
                return self._call(KernelWorker.discard_all)
        self._kernels.kill()

    def _call(self, method: Callable[[KernelWorker, *_Args], _Result], *args: *_Args) -> _Result:
        return self._kernels.call(method, *args, timeout_s=_PREPARATION_TIMEOUT_S)

    def _time_in_turns(
        self, dispatch: Dispatch, launch: int, artifacts: Sequence[Artifact], drift: bool, share: float
    ) -> Race | Failure:
        try:
            self._prepare(dispatch, launch, artifacts[0])
            first_us = self._launch(dispatch, launch, artifacts)
            rounds = self._rounds(first_us, share)
            limit_s = self._timing_limit_s(first_us, len(artifacts) * rounds)
            before = self._kernels.call(KernelWorker.measure, timeout_s=limit_s) if drift else []
            samples = self._kernels.call(KernelWorker.race, rounds, share, timeout_s=limit_s)
            after = self._kernels.call(KernelWorker.measure, timeout_s=limit_s) if drift else []
            conflicts = self._kernels.call(KernelWorker.bank_conflicts, timeout_s=limit_s)
            finite = self._call(KernelWorker.expects_finite)
        except (DeviceError, WorkerError) as error:
            return self._recover(error)
        entries = (RaceEntry(found, None, count) for found, count in zip(samples, conflicts, strict=True))
        return Race(tuple(entries), stats.drift(before, after), finite)

    def _check_everywhere(self, dispatch: Dispatch, default: Artifact, artifact: Artifact) -> Failure | None:
        """Check a kernel at each of the dispatch's launches, except those at the extreme sizes."""
        for index, launch in enumerate(dispatch.launches[: len(dispatch.launches) - dispatch.extremes]):
            try:
                if index:
                    self._prepare(dispatch, index, default)
            except (DeviceError, WorkerError) as error:
                self._recover(error)
                continue  # The default cannot take these sizes either.
            try:
                result = self._check(dispatch, index, default, artifact)
            except (DeviceError, WorkerError) as error:
                result = self._recover(error)
            if isinstance(result, Failure):
                where = f"at the dynamic sizes {list(launch.workload)}: " if index else ""
                return replace(result, message=where + result.message)
        return None

    def _check(
        self, dispatch: Dispatch, index: int, default: Artifact, artifact: Artifact
    ) -> float | Failure:
        """Compare a kernel's outputs with the default's, and return the time of its launch if they match."""
        while True:
            fresh = self._prepare(dispatch, index, default)
            first_us = self._launch(dispatch, index, [artifact])
            difference = self._call(KernelWorker.mismatch)
            if difference is None:
                return first_us
            # A stray write, by this kernel or an earlier one, may have spoiled the inputs or the reference.
            self._call(KernelWorker.discard, (dispatch.key, index))
            if fresh:
                return Failure("wrong_result", difference)

    def _prepare(self, dispatch: Dispatch, index: int, default: Artifact) -> bool:
        """Make the buffers and the default's outputs, unless they are there. Return whether they are new."""
        self._limit_s = _PREPARATION_TIMEOUT_S
        if self._call(KernelWorker.holds, (dispatch.key, index)):
            return False
        self._call(KernelWorker.allocate, dispatch, index)
        elapsed_s = self._launch(dispatch, index, [default]) / 1e6
        self._default_s[dispatch.key] = max(elapsed_s, self._default_s.get(dispatch.key, 0))
        self._call(KernelWorker.expect)
        return True

    def _launch(self, dispatch: Dispatch, index: int, artifacts: Sequence[Artifact]) -> float:
        self._call(KernelWorker.load, (dispatch.key, index), artifacts)
        default_s = self._default_s.get(dispatch.key, _UNKNOWN_DEFAULT_S)
        self._limit_s = self._launch_limit_s = self._settings.timeout_s or usual_run_limit_s(default_s)
        return self._kernels.call(KernelWorker.launch, timeout_s=self._limit_s * len(artifacts))

    def _rounds(self, first_us: float, share: float) -> int:
        """Choose the rounds of a race. A CPU gets more, to outlast the noise of other programs."""
        timing = self._settings.timing
        if first_us > _SLOW_KERNEL_US or timing.timer == "rocprof":
            return stats.FEWEST_ROUNDS
        most = _MOST_CPU_ROUNDS if self._settings.backend == "cpu" else _ROUNDS
        return stats.round_count(3 * share * timing.rep_ms * 1000, first_us, _ROUNDS, most)

    def _timing_limit_s(self, first_us: float, turns: int) -> float:
        timing = self._settings.timing
        if timing.timer == "rocprof":
            return _PREPARATION_TIMEOUT_S * turns
        asked_s = (timing.warmup_ms + timing.rep_ms) / 1000 + _MOST_LAUNCHES_OF_A_SLOW_KERNEL * first_us / 1e6
        return self._limit_s + 2 * math.sqrt(turns) * asked_s + timing.pause_us / 1e6

    def _recover(self, error: DeviceError | WorkerError) -> Failure:
        """Restart the worker, whose GPU context a fault has spoiled. Blame the kernel if the device comes back."""
        self._kernels.kill()
        self.start()
        if isinstance(error, WorkerTimeoutError):
            return Failure("run_timeout", f"the kernel gave {error}", self._launch_limit_s, transient=True)
        return Failure("crash", str(error), transient=True)
