"""The evaluator: compilers feed devices through a bounded queue, each from a thread of its own."""

from collections.abc import Sequence
from typing import Self

from specmgr.evaluate.builder import Failure
from specmgr.evaluate.compiling import Compilers
from specmgr.evaluate.ledger import Job, Ledger
from specmgr.evaluate.running import Devices
from specmgr.evaluate.stations import Builder, Runner
from specmgr.records import Artifact, Candidate, Trial

_LARGEST_BATCH = 32


class Pipeline:
    """With no runners it only compiles. It owns its stations, and closes them."""

    def __init__(
        self, builders: Sequence[Builder], runners: Sequence[Runner], *, on_cpu: bool, max_spill_bytes: int
    ) -> None:
        self._ledger = Ledger()
        self.warnings = self._ledger.warnings
        self.devices = Devices(runners, builders, self._ledger, on_cpu)
        deliver = self.devices.backlog.put if runners else self._ledger.end
        self._compilers = Compilers(builders, self._ledger, max_spill_bytes, deliver)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ledger.cancel()
        self.devices.close()
        self._compilers.close()

    @property
    def batch_size(self) -> int:
        return min(max(len(self._compilers.builders) // 2, 2), _LARGEST_BATCH)

    def has_room(self) -> bool:
        return len(self._ledger.open) <= len(self._compilers.builders) + len(self.devices)

    def submit(self, candidate: Candidate) -> None:
        self._submit(Job(candidate))

    def completed(self, timeout_s: float) -> list[Trial]:
        return self._ledger.collect(timeout_s)

    def cancel(self) -> None:
        """Give up on every candidate that has not ended."""
        self._ledger.cancel()
        self._compilers.abort()

    def build(self, candidates: Sequence[Candidate]) -> list[Artifact | Failure]:
        """Compile in parallel, with every check that `iree-compile` makes. Nothing else may be under way."""
        jobs = [self._submit(Job(candidate, build_only=True)) for candidate in candidates]
        self._ledger.wait_until_idle()
        return [job.built or Failure("compile_error", "it was cancelled") for job in jobs]

    def _submit(self, job: Job) -> Job:
        self._ledger.open.add(job)
        self._compilers.submit(job)
        return job
