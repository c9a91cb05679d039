"""The two kinds of station in a pipeline, on this machine or another. Either may raise `LostError`."""

from collections.abc import Sequence
from typing import Literal, Protocol

from specmgr.evaluate import whole_model
from specmgr.evaluate.builder import BuildSettings, Failure
from specmgr.evaluate.runner import Race, RunSettings
from specmgr.evaluate.workload import Reference
from specmgr.records import Artifact, Candidate, DeviceInfo, Dispatch
from specmgr.target import Target

DeviceChoice = Sequence[int] | Literal["all"] | None
"""None means the first GPU of a machine, and every GPU of a cluster."""


class Builder(Protocol):
    """See `LocalBuilder`. One thread builds, while others may pause, abort or close."""

    host: str

    def start(self) -> None: ...

    def build(self, candidate: Candidate, final: bool) -> tuple[Artifact | Failure, float]: ...

    def pause(self, paused: bool) -> None: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...


class Runner(Protocol):
    """See `LocalRunner`. One thread at a time runs, while others may close."""

    host: str
    name: str

    def start(self) -> DeviceInfo: ...

    def trial(
        self, dispatch: Dispatch, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure: ...

    def race(
        self, dispatch: Dispatch, default: Artifact, artifacts: Sequence[Artifact], drift: bool = False
    ) -> Race: ...

    def check_against(
        self, dispatch: Dispatch, reference: Reference, artifacts: Sequence[Artifact]
    ) -> list[Failure | None]: ...

    def prepare_models(self) -> None: ...

    def race_models(self, job: whole_model.Job) -> whole_model.Outcome: ...

    def close(self) -> None: ...


class Site(Protocol):
    """Where stations come from: this machine, or a cluster."""

    def choose_devices(self, target: str, devices: DeviceChoice) -> tuple[Target, DeviceInfo]:
        """Resolve a target's name, and pick devices for `runners` that are all one product."""

    def builders(self, settings: BuildSettings, jobs: int | None) -> list[Builder]: ...

    def runners(self, settings: RunSettings) -> list[Runner]: ...

    def close(self) -> None: ...
