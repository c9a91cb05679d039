"""The second half of a pipeline: check and time compiled jobs, on one device or several."""

import contextlib
import math
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from specmgr.errors import LostError
from specmgr.evaluate.backlog import Backlog
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.ledger import Job, Ledger
from specmgr.evaluate.stations import Builder, Runner
from specmgr.records import Artifact

_Result = TypeVar("_Result")

_STRIKES_TO_RETIRE = 3


@dataclass(eq=False)
class _Post:
    runner: Runner
    neighbours: Sequence[Builder]
    """The compilers that would disturb its timings."""
    baselines: dict[str, list[float]] = field(default_factory=dict)
    strikes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[Runner]:
        with self.lock:
            try:
                for builder in self.neighbours:
                    builder.pause(True)
                yield self.runner
            finally:
                for builder in self.neighbours:
                    builder.pause(False)


class Devices:
    """Each device times the default for itself, and its figures are scaled by that, so a slow one skews nothing."""

    def __init__(
        self, runners: Sequence[Runner], builders: Sequence[Builder], ledger: Ledger, on_cpu: bool
    ) -> None:
        self.backlog: Backlog[Job] = Backlog(len(builders))
        self._posts = [_Post(r, [b for b in builders if on_cpu and b.host == r.host]) for r in runners]
        self._ledger = ledger
        self._baseline_us: dict[str, float] = {}
        self._best_us: dict[str, float] = {}
        self._retiring = threading.Lock()
        for post in list(self._posts):
            ledger.spawn(self._serve, post)

    def __len__(self) -> int:
        return len(self._posts)

    def on_one(self, work: Callable[[Runner], _Result]) -> _Result:
        """Do something with a device to itself. If that device is lost, start again on another."""
        while self._posts:
            post = self._posts[0]
            try:
                with post.exclusive() as runner:
                    return work(runner)
            except LostError as error:
                self._retire(post, str(error))
        raise LostError("no device is left")

    def close(self) -> None:
        self.backlog.close()
        for post in list(self._posts):
            post.runner.close()

    def _serve(self, post: _Post) -> None:
        def suits(job: Job) -> bool:
            return job.failed_on != post.runner.name or len(self._posts) == 1

        job = None
        try:
            with post.lock:
                self._ledger.warnings += post.runner.start().warnings
            while job := self.backlog.take(suits):
                if post not in self._posts:
                    raise LostError("it was retired")
                if job in self._ledger.open:
                    self._run(post, job)
        except LostError as error:
            self._retire(post, str(error))
            if job:
                self.backlog.put(job, wait=False)

    def _run(self, post: _Post, job: Job) -> None:
        device, name = post.runner.name, job.candidate.dispatch.key
        result = self._samples(post, job)
        if isinstance(result, Failure):
            if job.failed_on is None and len(self._posts) > 1:
                job.failed_on = device
                self.backlog.put(job, wait=False)
            else:
                self._ledger.end_in_failure(job, result, device)
            return
        if not result or not post.baselines[name]:
            self._ledger.end(job, message="not measured: the profiler saw no kernel", device=device)
            return
        median_us = statistics.median(result) * self._scale(post, name)
        self._best_us[name] = min(median_us, self._best_us.get(name, math.inf))
        self._ledger.end(job, "ok", median_us=median_us, samples=len(result), device=device)
        for other in [other for other in self._posts if other.runner.name == job.failed_on]:
            other.strikes += 1
            if other.strikes == _STRIKES_TO_RETIRE:
                self._retire(other, f"the device {job.failed_on} keeps failing candidates that others run")

    def _samples(self, post: _Post, job: Job) -> list[float] | Failure:
        dispatch, default, artifact = job.candidate.dispatch, job.default, job.built
        assert default is not None and isinstance(artifact, Artifact)
        with post.exclusive() as runner:
            if dispatch.key not in post.baselines:
                baseline = runner.trial(dispatch, default, default, math.inf)
                if isinstance(baseline, Failure):  # Then a candidate has not run, and is not to blame.
                    return (
                        baseline
                        if artifact is default
                        else Failure("compiled", f"the default failed: {baseline.message}")
                    )
                post.baselines[dispatch.key] = baseline
            if artifact is default or not post.baselines[dispatch.key]:
                return post.baselines[dispatch.key]
            scale = self._scale(post, dispatch.key)
            best_us = self._best_us.get(dispatch.key, self._baseline_us[dispatch.key])
            return runner.trial(dispatch, default, artifact, best_us / scale)

    def _scale(self, post: _Post, name: str) -> float:
        own_us = statistics.median(post.baselines[name])
        return self._baseline_us.setdefault(name, own_us) / own_us

    def _retire(self, post: _Post, cause: str) -> None:
        with self._retiring:
            if post not in self._posts:
                return
            self._posts.remove(post)
        post.runner.close()
        self.backlog.wake()
        if not self._posts:
            self._ledger.fail(LostError(cause))
            raise LostError(cause)
        self._ledger.warnings.append(f"{cause}; it is retired, and its work has moved to the others")
