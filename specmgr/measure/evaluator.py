"""Turn candidates into trials: builders feed runners through a bounded queue, each from a thread of its own."""

import contextlib
import functools
import math
import queue
import socket
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from specmgr.core.errors import LostError
from specmgr.core.records import DEFAULT, Artifact, Config, Dispatch, Resources, Status, Trial
from specmgr.core.stats import QUICK_SIZE_MARGIN
from specmgr.core.worker import in_background
from specmgr.generators.rules import Candidate
from specmgr.measure.protocols import Builder, Built, Runner
from specmgr.measure.records import Failure

_Result = TypeVar("_Result")

# A larger batch would be chosen on results that are too old by the time that its last candidate is built.
_LARGEST_BATCH = 32
# A device is retired once it has failed this many candidates that another device then ran.
_STRIKES_TO_RETIRE = 3
# On the CPU, a timing waits at most this long for the search to be idle.
_LONGEST_WAIT_S = 1.0
# On the CPU, a default is timed this many times if one timing takes less than so long.
_DEFAULT_TIMINGS, _SHORT_TIMING_US = 3, 50_000


@dataclass(eq=False)
class _Job:
    """A candidate on its way to becoming a trial."""

    candidate: Candidate
    build_only: bool = False
    is_awaited: bool = False
    """Whether `build` is waiting for it."""
    built: Built | None = None
    default: Artifact | None = None
    compile_s: float = 0.0
    failed_on: str | None = None
    """The device that it has failed on, if another device is to try it again."""
    ended: bool = False
    duplicates: list["_Job"] = field(default_factory=list)
    """The jobs with the same code. They end when it does, so none is called a duplicate of what was never timed."""


@dataclass(eq=False)
class _DeviceSlot:
    """A runner, with what the evaluator knows of its device."""

    runner: Runner
    neighbors: Sequence[Builder]
    """The builders that would disturb its timings, and so are paused meanwhile."""
    baselines: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    """The default's samples on this device, by a dispatch's key and a launch."""
    strikes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[Runner]:
        with self.lock, contextlib.ExitStack() as paused:
            for builder in self.neighbors:
                paused.callback(builder.pause, False)
                builder.pause(True)
            yield self.runner


class Evaluator:
    """Compiles, checks and times candidates. With no runners it only compiles. It closes its builders and runners."""

    def __init__(
        self,
        builders: Sequence[Builder],
        runners: Sequence[Runner],
        on_cpu: bool = False,
        max_spill_bytes: int = 0,
    ) -> None:
        self.builders = list(builders)
        self.warnings: list[str] = []
        self.pauses_builders = on_cpu
        self._slots = [_DeviceSlot(r, [b for b in builders if on_cpu and b.host == r.host]) for r in runners]
        self._runs, self._max_spill_bytes = bool(runners), max_spill_bytes
        self._to_build: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._to_run = AdaptiveQueue[_Job](len(builders))
        self._changed = self._to_run.changed
        self._open: set[_Job] = set()
        self._ended: list[Trial] = []
        self._search_waits = False
        self._error: BaseException | None = None
        self._busy: dict[Builder, _Job] = {}
        self._code: dict[str, _DispatchCode] = {}
        self._baseline_us: dict[tuple[str, int], float] = {}
        self._best_us: dict[tuple[str, int], float] = {}
        loops = [functools.partial(self._run_jobs, slot) for slot in self._slots]
        for loop in (*loops, *(functools.partial(self._build_jobs, builder) for builder in builders)):
            in_background(loop).add_done_callback(lambda ended: self._fail(ended.exception()))

    def close(self) -> None:
        with self._changed:
            self._open.clear()
            self._to_run.closed = True
            self._changed.notify_all()
        for slot in list(self._slots):
            slot.runner.close()
        for builder in list(self.builders):
            self._to_build.put(None)
            builder.close()

    @property
    def batch_size(self) -> int:
        """How many candidates to choose at a time."""
        return min(max(len(self.builders) // 2, 2), _LARGEST_BATCH)

    def has_room(self) -> bool:
        """Whether it needs another batch now. Trials that have ended are to be collected first."""
        with self._changed:
            return len(self._open) + len(self._ended) <= len(self.builders) + len(self._slots)

    def submit(self, candidate: Candidate) -> None:
        self._submit(_Job(candidate))

    def completed(self, timeout_s: float) -> list[Trial]:
        """Return the trials that have ended, waiting for one. An error comes only after them, so none is lost."""
        with self._changed:
            self._search_waits = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended or self._error, timeout_s)
            self._search_waits = False
            if self._error and not self._ended:
                raise self._error
            ended, self._ended = self._ended, []
            return ended

    def cancel(self) -> None:
        """Give up on every submitted candidate that has not ended. What `build` is waiting for goes on."""
        with self._changed:
            self._open = {job for job in self._open if job.is_awaited}
            # No builder can start another job while the lock is held, so none is aborted in a job that goes on.
            for builder in [builder for builder, job in self._busy.items() if not job.is_awaited]:
                builder.abort()

    def has_code(self, candidate: Candidate) -> bool:
        """Whether `build` would not have to compile it."""
        return self._kept(candidate) is not None

    def build(self, candidates: Sequence[Candidate]) -> list[Built]:
        """Return the candidates' code. What the search has not kept is compiled in parallel, with the verifier on."""
        jobs = [_Job(one, build_only=True, is_awaited=True, built=self._kept(one)) for one in candidates]
        for job in (job for job in jobs if job.built is None):
            self._submit(job)
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._open.isdisjoint(jobs))
        if self._error:
            raise self._error
        return [job.built or Failure("compile_error", "it was cancelled") for job in jobs]

    def build_defaults(self, dispatches: Iterable[Dispatch]) -> None:
        """Start compiling some defaults, so that their trials need not wait for that."""
        for dispatch in dispatches:
            self._submit(_Job(Candidate(dispatch), build_only=True))

    def on_device(self, work: Callable[[Runner], _Result]) -> _Result:
        """Do something with a device to itself. If that device is lost, start again on another."""
        for slot in list(self._slots):
            try:
                with slot.exclusive() as runner:
                    return work(runner)
            except LostError as error:
                self._retire(slot, str(error))
        raise LostError("no device is left")

    def _kept(self, candidate: Candidate) -> Built | None:
        known = self._code.get(candidate.dispatch.key)
        return known.kept(candidate) if known else None

    def _submit(self, job: _Job) -> None:
        with self._changed:
            self._open.add(job)
        self._to_build.put(job)

    def _end(self, job: _Job, status: Status | Failure = "compiled", **details: Any) -> None:
        """Make the job's trial, unless it has been cancelled."""
        details["resources"] = job.built.resources if isinstance(job.built, Artifact) else Resources()
        ending = status if isinstance(status, Failure) else Failure(status, "")
        trial = ending.trial(
            job.candidate.dispatch.id, job.candidate.config, compile_s=job.compile_s, **details
        )
        with self._changed:
            if job in self._open and not job.build_only:
                self._ended.append(trial)
                job.ended, job.built = True, None
            self._open.discard(job)
            for duplicate in job.duplicates:
                self._end(duplicate, "duplicate")
            self._changed.notify_all()

    def _fail(self, error: BaseException | None) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _build_jobs(self, builder: Builder) -> None:
        job = None
        try:
            builder.start()
            while job := self._to_build.get():
                if job in self._open:
                    self._compile(builder, job)
        except LostError as error:
            self.builders.remove(builder)
            builder.close()
            if not self.builders:
                raise LostError(f"no compiler is left: {error}") from error
            if (warning := f"{error}; its work has moved to the others") not in self.warnings:
                self.warnings.append(warning)
            if job:
                self._to_build.put(job)

    def _compile(self, builder: Builder, job: _Job) -> None:
        """Compile a job, and queue it for a runner if it is worth running."""
        candidate, known = job.candidate, self._code.setdefault(job.candidate.dispatch.key, _DispatchCode())
        if candidate.config != DEFAULT:
            job.built = self._build(builder, job, candidate, final=job.build_only)
            if job.is_awaited and isinstance(job.built, Artifact) and not isinstance(candidate.rule, str):
                known.asked_for[candidate.config] = job.built, job.compile_s
        # The first job of a dispatch also builds the default, which the others are compared with.
        with known.lock:
            default = known.default
            if default is None and job in self._open:
                default = self._build_default(builder, job)
            if default is None or job not in self._open:
                return  # It was cancelled, so a failure would be that of a compiler that we killed.
            known.default = default
            if job.built is None:
                job.built = default
                job.compile_s = known.default_s = known.default_s or job.compile_s
            built = job.built
            if job.build_only or isinstance(built, Failure):
                return self._end(job, built if isinstance(built, Failure) else "compiled")
            if isinstance(default, Failure):
                return self._end(
                    job, message="the default config does not compile, so there is nothing to compare with"
                )
            if built is not default and built.digest == default.digest:
                return self._end(job, "duplicate")
            if built is not default and self._is_duplicate(job, known.jobs, built.digest):
                return
        job.default = default
        if built.resources.spills_beyond(default.resources, self._max_spill_bytes):
            return self._end(job, "spills")
        return self._to_run.put(job) if self._runs else self._end(job)

    def _build_default(self, builder: Builder, job: _Job) -> Built:
        """A repair was compiled when it was checked, and its task's search should not wait for that again."""
        dispatch = job.candidate.dispatch
        unrepaired = self._code.get(dispatch.id)
        if unrepaired and (found := unrepaired.asked_for.get(dispatch.baseline.config)):
            built, elapsed_s = found
            job.compile_s = job.compile_s or elapsed_s
            return built
        return self._build(builder, job, Candidate(dispatch), final=True)

    def _is_duplicate(self, job: _Job, by_digest: dict[str, _Job], digest: str) -> bool:
        """Have a job end as the duplicate of an earlier one with its code, unless that one was cancelled."""
        with self._changed:
            first = by_digest.get(digest)
            if first and first in self._open:
                first.duplicates.append(job)
            elif first and first.ended and first.candidate.config != job.candidate.config:
                self._end(job, "duplicate")
            else:
                by_digest[digest] = job
                return False
            return True

    def _build(self, builder: Builder, job: _Job, candidate: Candidate, final: bool) -> Built:
        with self._changed:
            self._busy[builder] = job
        built, elapsed_s = builder.build(candidate, final)
        with self._changed:
            del self._busy[builder]
        job.compile_s = job.compile_s or elapsed_s
        return built

    def _run_jobs(self, slot: _DeviceSlot) -> None:
        job, name = None, slot.runner.name
        try:
            with slot.lock:
                self.warnings += slot.runner.start().warnings
            while job := self._to_run.take(lambda job: job.failed_on != name or len(self._slots) == 1):
                if slot not in self._slots:
                    raise LostError("it was retired")
                if self.pauses_builders and slot.runner.host == socket.gethostname():
                    self._wait_for_idle_search()
                if job in self._open:
                    self._run(slot, job)
        except LostError as error:
            self._retire(slot, str(error))
            if job:
                self._to_run.put(job, wait=False)

    def _wait_for_idle_search(self) -> None:
        """Learning from a trial and choosing the next takes a core, which can double a kernel's time."""
        with self._changed:
            self._changed.wait_for(lambda: self._search_waits and not self._ended, _LONGEST_WAIT_S)

    def _run(self, slot: _DeviceSlot, job: _Job) -> None:
        device, median_us, default_us, samples = slot.runner.name, 0.0, 0.0, 0
        dispatch = job.candidate.dispatch
        for launch, weight in enumerate(dispatch.weights):
            result = self._time(slot, job, launch)
            fault = isinstance(result, Failure) and result.status != "regresses"
            if fault and job.failed_on is None and len(self._slots) > 1:
                job.failed_on = device
                return self._to_run.put(job, wait=False)
            if isinstance(result, Failure):
                return self._end(job, result, device=device)
            if not result:
                return self._end(job, message="not measured: the profiler saw no kernel", device=device)
            median_us, samples = median_us + weight * statistics.median(result), samples + len(result)
            default_us += weight * self._baseline_us[dispatch.key, launch]
        assert isinstance(job.built, Artifact)
        self._code[dispatch.key].keep(job.candidate.config, job.built, median_us)
        self._end(job, "ok", median_us=median_us, default_us=default_us, samples=samples, device=device)
        for other in [other for other in self._slots if other.runner.name == job.failed_on]:
            other.strikes += 1
            if other.strikes == _STRIKES_TO_RETIRE:
                self._retire(other, f"the device {job.failed_on} keeps failing candidates that others run")

    def _time(self, slot: _DeviceSlot, job: _Job, launch: int) -> list[float] | Failure:
        """Time one launch. Each device times the default too, and its samples are scaled by that to one standard."""
        dispatch, default, artifact = job.candidate.dispatch, job.default, job.built
        assert default is not None and isinstance(artifact, Artifact)
        key = (dispatch.key, launch)
        with slot.exclusive() as runner:
            result = slot.baselines.get(key)
            if result is None:
                once = functools.partial(runner.trial, dispatch, launch, default, default, math.inf)
                timed = _fastest_timing(once) if self.pauses_builders else once()
                if isinstance(timed, Failure):  # Then a candidate has not run, and is not to blame.
                    unblamed = Failure("compiled", f"the default failed: {timed.message}")
                    return timed if artifact is default else unblamed
                result = slot.baselines[key] = timed
            if not result:
                return []
            scale = self._baseline_us.setdefault(key, own_us := statistics.median(result)) / own_us
            best_us = self._best_us.setdefault(key, self._baseline_us[key])
            timed = result
            if artifact is not default:
                timed = runner.trial(dispatch, launch, default, artifact, best_us / scale)
                # At one of several sizes, a slow candidate is out. The device may have slowed, so that is checked.
                suspect = dispatch.sizes and len(dispatch.weights) > 1 and _is_far_slower(timed, result)
                if suspect and _is_far_slower(
                    timed, runner.trial(dispatch, launch, default, default, math.inf)
                ):
                    return regression(dispatch, launch)
        if isinstance(timed, Failure) or not timed:
            return timed
        self._best_us[key] = min(statistics.median(timed) * scale, self._best_us[key])
        return [sample * scale for sample in timed]

    def _retire(self, slot: _DeviceSlot, cause: str) -> None:
        with self._changed:
            if slot not in self._slots:
                return
            self._slots.remove(slot)
            self._changed.notify_all()  # If one device is left, it now takes the jobs that failed on it too.
        slot.runner.close()
        if not self._slots:
            self._fail(LostError(cause))
            raise LostError(cause)
        self.warnings.append(f"{cause}; it is retired, and its work has moved to the others")


def _fastest_timing(once: Callable[[], list[float] | Failure]) -> list[float] | Failure:
    """Repeat a short timing, since one busy moment would put all of a dispatch's stored trials on a wrong scale."""
    timings = []
    for _ in range(_DEFAULT_TIMINGS):
        if isinstance(samples := once(), Failure) or not samples:
            return samples
        timings.append(samples)
        if sum(timings[0]) > _SHORT_TIMING_US:
            break
    return min(timings, key=statistics.median)


_Item = TypeVar("_Item")

# The queue halves once runners have taken this many jobs in a row without waiting.
_TAKES_BEFORE_SHRINKING = 4


class AdaptiveQueue(Generic[_Item]):
    """A bounded queue that grows when a runner finds it empty, and shrinks while none does.

    Any more capacity would only hold memory, and make the search decide on older results.
    """

    def __init__(self, most: int) -> None:
        self.capacity, self._most = 1, most
        self.changed = threading.Condition()
        self.closed = False
        self._jobs: list[_Item] = []
        self._takes_without_waiting = 0

    def put(self, job: _Item, wait: bool = True) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not wait or self.closed or len(self._jobs) < self.capacity)
            self._jobs.append(job)
            self.changed.notify_all()

    def take(self, suits: Callable[[_Item], bool] = lambda job: True) -> _Item | None:
        """Wait for the oldest job that suits. Return None once the queue is closed."""
        with self.changed:
            self._takes_without_waiting += 1
            if not any(map(suits, self._jobs)):
                self.capacity, self._takes_without_waiting = min(self.capacity + 1, self._most), 0
            elif self._takes_without_waiting == _TAKES_BEFORE_SHRINKING:
                self.capacity, self._takes_without_waiting = max(self.capacity // 2, 1), 0
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.closed or any(map(suits, self._jobs)))
            if self.closed:
                return None
            self._jobs.remove(job := next(filter(suits, self._jobs)))
            self.changed.notify_all()
            return job


# A task has up to three finalists, and the next in line if those fail.
_MOST_KEPT = 6


@dataclass
class _DispatchCode:
    """A dispatch's default, the first job with each of its codes so far, and the code of its fastest candidates."""

    default: Built | None = None
    default_s: float = 0.0
    """How long the default took to compile."""
    jobs: dict[str, _Job] = field(default_factory=dict)
    asked_for: dict[Config, tuple[Artifact, float]] = field(default_factory=dict)
    """What `build` has compiled, and how long that took."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the default is built, so that it is built once."""
    _fastest: dict[Config, tuple[float, Artifact]] = field(default_factory=dict)

    def keep(self, config: Config, artifact: Artifact, time_us: float) -> None:
        timed = {**self._fastest, config: (time_us, artifact)}
        self._fastest = dict(sorted(timed.items(), key=lambda pair: pair[1][0])[:_MOST_KEPT])

    def kept(self, candidate: Candidate) -> Built | None:
        if candidate.config == DEFAULT:
            return self.default
        # A rule of the user's may do more than its config says.
        found = None if isinstance(candidate.rule, str) else self._fastest.get(candidate.config)
        return found[1] if found else None


def regression(dispatch: Dispatch, launch: int) -> Failure:
    at = next(use.at for use in dispatch.sizes if use.launch == launch)
    return Failure("regresses", f"it is clearly slower than the default at {at}")


def _is_far_slower(samples: list[float] | Failure, default: list[float] | Failure) -> bool:
    if isinstance(samples, Failure) or isinstance(default, Failure) or not (samples and default):
        return False
    return min(samples) > (1 + QUICK_SIZE_MARGIN) * statistics.median(default)
