"""The jobs that are under way, and the trials that have ended. Every thread of a pipeline reports here."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.evaluate.builder import Failure
from specmgr.records import Artifact, Candidate, Resources, Status, Trial


@dataclass(eq=False)
class Job:
    candidate: Candidate
    build_only: bool = False
    built: Artifact | Failure | None = None
    default: Artifact | None = None
    compile_s: float = 0.0
    failed_on: str | None = None
    """The device that it has failed on, where another can give a second opinion."""


class Ledger:
    def __init__(self) -> None:
        self.open: set[Job] = set()
        self.warnings: list[str] = []
        self._ended: list[Trial] = []
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def spawn(self, loop: Callable[..., None], *arguments: object) -> None:
        """Start a thread. If it fails, so does whoever waits for results."""

        def guarded() -> None:
            try:
                loop(*arguments)
            except BaseException as error:
                self.fail(error)

        threading.Thread(target=guarded, daemon=True).start()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def end(self, job: Job, status: Status = "compiled", **details: Any) -> None:
        """Make the job's trial, unless it has been cancelled."""
        candidate = job.candidate
        resources = job.built.resources if isinstance(job.built, Artifact) else Resources()
        with self._changed:
            if job in self.open and not job.build_only:
                name, config = candidate.dispatch.name, candidate.config
                self._ended.append(
                    Trial(name, config, status, resources=resources, compile_s=job.compile_s, **details)
                )
            self.open.discard(job)
            self._changed.notify_all()

    def end_in_failure(self, job: Job, failure: Failure, device: str = "") -> None:
        self.end(job, failure.status, message=failure.message, limit_s=failure.limit_s, device=device)

    def cancel(self) -> None:
        with self._changed:
            self.open.clear()

    def collect(self, timeout_s: float) -> list[Trial]:
        """Trials that ended before an error are handed over first, so that none is lost."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._error, timeout_s)
            if self._error and not self._ended:
                raise self._error
            ended, self._ended = self._ended, []
            return ended

    def wait_for(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or self.open.isdisjoint(jobs))
            if self._error:
                raise self._error
