"""The first half of a pipeline: compile each job, and pass on those that are worth running."""

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specmgr.errors import LostError
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.ledger import Job, Ledger
from specmgr.evaluate.stations import Builder
from specmgr.records import DEFAULT, Artifact, Candidate


@dataclass
class _Built:
    """What is kept of one dispatch's code."""

    default: Artifact | Failure | None = None
    digests: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Compilers:
    def __init__(
        self,
        builders: Sequence[Builder],
        ledger: Ledger,
        max_spill_bytes: int,
        deliver: Callable[[Job], None],
    ) -> None:
        self.builders = list(builders)
        self._ledger = ledger
        self._max_spill_bytes = max_spill_bytes
        self._deliver = deliver
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._busy: set[Builder] = set()
        self._built: dict[str, _Built] = {}
        for builder in builders:
            ledger.spawn(self._serve, builder)

    def submit(self, job: Job) -> None:
        self._built.setdefault(job.candidate.dispatch.key, _Built())
        self._waiting.put(job)

    def abort(self) -> None:
        for builder in list(self._busy):
            builder.abort()

    def close(self) -> None:
        for builder in list(self.builders):
            self._waiting.put(None)
            builder.close()

    def _serve(self, builder: Builder) -> None:
        job = None
        try:
            builder.start()
            while job := self._waiting.get():
                if job in self._ledger.open:
                    self._compile(builder, job)
        except LostError as error:
            self.builders.remove(builder)
            builder.close()
            if not self.builders:
                raise LostError(f"no compiler is left: {error}") from error
            if (warning := f"{error}; its work has moved to the others") not in self._ledger.warnings:
                self._ledger.warnings.append(warning)
            if job:
                self._waiting.put(job)

    def _compile(self, builder: Builder, job: Job) -> None:
        candidate, ledger = job.candidate, self._ledger
        known = self._built[candidate.dispatch.key]
        if candidate.spec is not None:
            job.built = self._build(builder, job, candidate, final=job.build_only)
        with known.lock:  # Whoever comes first builds the default, which the others are compared with.
            default = known.default
            if default is None and job in ledger.open:
                default = self._build(builder, job, Candidate(candidate.dispatch, DEFAULT), final=True)
            if default is None or job not in ledger.open:
                return  # It was cancelled, so a failure would be that of a compiler that we killed.
            known.default = default
            built = job.built = job.built or default
            if isinstance(default, Artifact):
                known.digests.add(default.digest)
            repeated = False
            if isinstance(built, Artifact) and built is not default and not job.build_only:
                repeated = built.digest in known.digests
                known.digests.add(built.digest)
        if job.build_only:
            ledger.end(job)
        elif isinstance(built, Failure):
            ledger.end_in_failure(job, built)
        elif isinstance(default, Failure):
            ledger.end(
                job, message="the default config does not compile, so there is nothing to compare with"
            )
        elif repeated:
            ledger.end(job, "duplicate")
        elif built.resources.spills_beyond(default.resources, self._max_spill_bytes):
            ledger.end(job, "spills")
        else:
            job.default = default
            self._deliver(job)

    def _build(self, builder: Builder, job: Job, candidate: Candidate, final: bool) -> Artifact | Failure:
        self._busy.add(builder)
        try:
            built, elapsed_s = builder.build(candidate, final)
        finally:
            self._busy.discard(builder)
        job.compile_s = job.compile_s or elapsed_s
        return built
