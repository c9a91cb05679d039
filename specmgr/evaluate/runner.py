"""A device worker as its driver sees it: a kernel that faults or hangs costs one trial."""

import math
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from specmgr.bench import Timing
from specmgr.errors import DeviceError, LostError, WorkerError, WorkerTimeoutError
from specmgr.evaluate import whole_model
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.rig import Rig
from specmgr.evaluate.workload import Reference
from specmgr.records import Artifact, DeviceInfo, Dispatch
from specmgr.target import Backend
from specmgr.worker import Worker

_PREPARATION_TIMEOUT_S = 300.0
SPARE_S = 3.0
_UNKNOWN_DEFAULT_S = 10.0
_ROUNDS = 15
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 100
_SLOW_KERNEL_US = 20_000
_MOST_LAUNCHES_OF_A_SLOW_KERNEL = 130


@dataclass(frozen=True)
class RunSettings:
    backend: Backend
    timing: Timing
    timeout_s: float | None = None
    """For one launch. By default it is 3 s plus ten times the default config's time."""


@dataclass(frozen=True)
class Entry:
    """How one contestant did in a race: its samples from each round, or why it did not start."""

    rounds: Sequence[Sequence[float]] = ()
    failure: Failure | None = None
    bank_conflicts: float | None = None


@dataclass(frozen=True)
class Race:
    entries: tuple[Entry, ...]
    """The default first."""
    drift: float | None = None
    """The default's time after the race over its time before."""


class LocalRunner:
    """It raises `LostError` when the device itself has failed."""

    def __init__(self, settings: RunSettings, ordinal: int) -> None:
        self.host = socket.gethostname()
        self.name = f"{settings.backend}:{ordinal}"
        self._settings = settings
        self._ordinal = ordinal
        self._rig = Worker(Rig, settings.backend, ordinal, settings.timing)
        self._model = Worker(whole_model.ModelRig, settings.backend, ordinal)
        self._default_s: dict[str, float] = {}
        self._limit_s = 0.0

    def start(self) -> DeviceInfo:
        try:
            return self._rig.call(Rig.info, timeout_s=_PREPARATION_TIMEOUT_S)
        except (DeviceError, WorkerError) as error:
            raise LostError(f"the device {self.name} does not answer: {error}") from error

    def trial(
        self, dispatch: Dispatch, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure:
        """Check a candidate against the default, and time it just well enough to rank it against `best_us`."""
        try:
            first_us = self._check(dispatch, 0, default, artifact)
            if isinstance(first_us, Failure):
                return first_us
            return self._rig.call(Rig.time, first_us, best_us, timeout_s=self._timing_limit_s(first_us, 1))
        except (DeviceError, WorkerError) as error:
            return self._recover(error)

    def race(
        self, dispatch: Dispatch, default: Artifact, artifacts: Sequence[Artifact], drift: bool = False
    ) -> Race:
        """Check each contestant at every size, and then time all of them and the default in turns."""
        failures = [self._check_everywhere(dispatch, default, artifact) for artifact in artifacts]
        starters = [
            default,
            *(artifact for artifact, failure in zip(artifacts, failures, strict=True) if not failure),
        ]
        try:
            self._prepare(dispatch, 0, default)
            first_us = self._launch(dispatch, 0, starters)
            rounds = self._rounds(first_us)
            limit_s = self._timing_limit_s(first_us, len(starters) * rounds)
            before = self._rig.call(Rig.measure, timeout_s=limit_s) if drift else []
            samples = self._rig.call(Rig.race, rounds, timeout_s=limit_s)
            after = self._rig.call(Rig.measure, timeout_s=limit_s) if drift else []
            conflicts = self._rig.call(Rig.bank_conflicts, timeout_s=limit_s)
        except (DeviceError, WorkerError) as error:
            return Race((Entry(failure=self._recover(error)),) * (len(artifacts) + 1))
        ran = (Entry(found, None, count) for found, count in zip(samples, conflicts, strict=True))
        entries = tuple(Entry(failure=failure) if failure else next(ran) for failure in [None, *failures])
        return Race(entries, whole_model.drift(before, after))

    def check_against(
        self, dispatch: Dispatch, reference: Reference, artifacts: Sequence[Artifact]
    ) -> list[Failure | None]:
        """Compare each artifact's outputs with the reference. Each gets new buffers, which none has spoiled."""
        failures: list[Failure | None] = []
        for artifact in artifacts:
            try:
                self._rig.call(Rig.allocate_for, dispatch, reference, timeout_s=_PREPARATION_TIMEOUT_S)
                self._launch(dispatch, 0, [artifact])
                difference = self._rig.call(Rig.mismatch, timeout_s=_PREPARATION_TIMEOUT_S)
                self._rig.call(Rig.discard, (dispatch.key, 0), timeout_s=_PREPARATION_TIMEOUT_S)
                failures.append(Failure("wrong_result", difference) if difference else None)
            except (DeviceError, WorkerError) as error:
                failures.append(self._recover(error))
        return failures

    def prepare_models(self) -> None:
        self._model.start()

    def race_models(self, job: whole_model.Job) -> whole_model.Outcome:
        self._rig.kill()  # The model needs the memory that the dispatches' buffers hold.
        return whole_model.run(self._model, job, self._settings.timing)

    def close(self) -> None:
        self._rig.close()
        self._model.close()

    def _check_everywhere(self, dispatch: Dispatch, default: Artifact, artifact: Artifact) -> Failure | None:
        for index, launch in enumerate(dispatch.launches):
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
                return Failure(result.status, where + result.message)
        return None

    def _check(
        self, dispatch: Dispatch, index: int, default: Artifact, artifact: Artifact
    ) -> float | Failure:
        while True:
            fresh = self._prepare(dispatch, index, default)
            first_us = self._launch(dispatch, index, [artifact])
            difference = self._rig.call(Rig.mismatch, timeout_s=_PREPARATION_TIMEOUT_S)
            if difference is None:
                return first_us
            # A stray write, by this kernel or an earlier one, may have spoiled the inputs or the reference.
            self._rig.call(Rig.discard, (dispatch.key, index), timeout_s=_PREPARATION_TIMEOUT_S)
            if fresh:
                return Failure("wrong_result", difference)

    def _prepare(self, dispatch: Dispatch, index: int, default: Artifact) -> bool:
        """Make the buffers and the default's outputs, unless they are there. Return whether they are new."""
        self._limit_s = _PREPARATION_TIMEOUT_S
        if self._rig.call(Rig.holds, (dispatch.key, index), timeout_s=_PREPARATION_TIMEOUT_S):
            return False
        self._rig.call(Rig.allocate, dispatch, index, timeout_s=_PREPARATION_TIMEOUT_S)
        elapsed_s = self._launch(dispatch, index, [default]) / 1e6
        self._default_s[dispatch.key] = max(elapsed_s, self._default_s.get(dispatch.key, 0))
        self._rig.call(Rig.expect, timeout_s=_PREPARATION_TIMEOUT_S)
        return True

    def _launch(self, dispatch: Dispatch, index: int, artifacts: Sequence[Artifact]) -> float:
        self._rig.call(Rig.load, (dispatch.key, index), artifacts, timeout_s=_PREPARATION_TIMEOUT_S)
        usual_s = SPARE_S + 10 * self._default_s.get(dispatch.key, _UNKNOWN_DEFAULT_S)
        self._limit_s = self._settings.timeout_s or usual_s
        return self._rig.call(Rig.launch, timeout_s=self._limit_s * len(artifacts))

    def _rounds(self, first_us: float) -> int:
        """A CPU is shared with other programs, so it takes more rounds to see through its noise."""
        timing = self._settings.timing
        if first_us > _SLOW_KERNEL_US or timing.timer == "rocprof":
            return _FEWEST_ROUNDS
        affordable = int(3 * timing.rep_ms * 1000 / first_us)
        return min(max(affordable, _ROUNDS), _MOST_ROUNDS) if self._settings.backend == "cpu" else _ROUNDS

    def _timing_limit_s(self, first_us: float, turns: int) -> float:
        timing = self._settings.timing
        if timing.timer == "rocprof":
            return _PREPARATION_TIMEOUT_S * turns
        asked_s = (timing.warmup_ms + timing.rep_ms) / 1000 + _MOST_LAUNCHES_OF_A_SLOW_KERNEL * first_us / 1e6
        return self._limit_s + 2 * math.sqrt(turns) * asked_s + timing.pause_us / 1e6

    def _recover(self, error: DeviceError | WorkerError) -> Failure:
        """A fault leaves a GPU's context unusable.

        Only if the device then comes back is the kernel to blame.
        """
        self._rig.kill()
        self.start()
        if isinstance(error, WorkerTimeoutError):
            return Failure("run_timeout", f"the kernel gave {error}", self._settings.timeout_s or SPARE_S)
        return Failure("crash", str(error))
