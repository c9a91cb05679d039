"""The evaluator: compilers feed devices through a bounded queue, each from a thread of its own."""

from collections.abc import Sequence
from typing import Self

from specmgr.evaluate import whole_model
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.compiling import Compilers
from specmgr.evaluate.ledger import Job, Ledger
from specmgr.evaluate.runner import Entry, Race
from specmgr.evaluate.running import Devices
from specmgr.evaluate.stations import Builder, Runner
from specmgr.evaluate.workload import Reference
from specmgr.records import Artifact, Candidate, Dispatch, Trial

_LARGEST_BATCH = 32


class Pipeline:
    """With no runners it only compiles. It owns its stations, and closes them."""

    def __init__(
        self, builders: Sequence[Builder], runners: Sequence[Runner], *, on_cpu: bool, max_spill_bytes: int
    ) -> None:
        self._ledger = Ledger()
        self.warnings = self._ledger.warnings
        self._devices = Devices(runners, builders, self._ledger, on_cpu)
        deliver = self._devices.backlog.put if runners else self._ledger.end
        self._compilers = Compilers(builders, self._ledger, max_spill_bytes, deliver)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ledger.cancel()
        self._devices.close()
        self._compilers.close()

    @property
    def builder_count(self) -> int:
        return len(self._compilers.builders)

    @property
    def batch_size(self) -> int:
        return min(max(self.builder_count // 2, 2), _LARGEST_BATCH)

    def has_room(self) -> bool:
        return len(self._ledger.open) <= self.builder_count + len(self._devices)

    def submit(self, candidate: Candidate) -> None:
        self._submit(Job(candidate))

    def completed(self, timeout_s: float) -> list[Trial]:
        return self._ledger.collect(timeout_s)

    def cancel(self) -> None:
        """Give up on every candidate that has not ended."""
        self._ledger.cancel()
        self._compilers.abort()

    def build(self, candidates: Sequence[Candidate]) -> list[Artifact | Failure]:
        """Compile in parallel, with every check that `iree-compile` makes."""
        jobs = [self._submit(Job(candidate, build_only=True)) for candidate in candidates]
        self._ledger.wait_for(jobs)
        return [job.built or Failure("compile_error", "it was cancelled") for job in jobs]

    def race(self, dispatch: Dispatch, built: Sequence[Artifact | Failure], drift: bool = False) -> Race:
        """Race what `build` has made of a dispatch, the default first, on one device."""
        default = built[0]
        if isinstance(default, Failure):
            return Race((Entry(failure=default),) * len(built))
        artifacts = [artifact for artifact in built[1:] if isinstance(artifact, Artifact)]
        race = self._devices.on_one(lambda runner: runner.race(dispatch, default, artifacts, drift))
        ran = iter(race.entries)
        return Race(
            tuple(Entry(failure=b) if isinstance(b, Failure) else next(ran) for b in built), race.drift
        )

    def check_against(
        self, dispatch: Dispatch, reference: Reference, built: Sequence[Artifact | Failure]
    ) -> list[Failure | None]:
        """Compare the outputs of what `build` has made of a dispatch with the reference."""
        artifacts = [artifact for artifact in built if isinstance(artifact, Artifact)]
        ran = iter(self._devices.on_one(lambda runner: runner.check_against(dispatch, reference, artifacts)))
        return [found if isinstance(found, Failure) else next(ran) for found in built]

    def prepare_models(self) -> None:
        """Start what `race_models` will need, without waiting for it."""
        self._devices.on_one(lambda runner: runner.prepare_models())

    def race_models(self, job: whole_model.Job) -> whole_model.Outcome:
        return self._devices.on_one(lambda runner: runner.race_models(job))

    def _submit(self, job: Job) -> Job:
        self._ledger.open.add(job)
        self._compilers.submit(job)
        return job
