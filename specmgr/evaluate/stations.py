"""The two kinds of station in a pipeline, on this machine or another. Either may raise `LostError`."""

from collections.abc import Sequence
from typing import Protocol

from specmgr.evaluate import whole_model
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.runner import Race
from specmgr.records import Artifact, Candidate, DeviceInfo, Dispatch


class Builder(Protocol):
    """See `LocalBuilder`. One thread builds, while others may pause, abort or close."""

    host: str

    def start(self) -> None: ...

    def build(self, candidate: Candidate, final: bool) -> tuple[Artifact | Failure, float]: ...

    def pause(self, paused: bool) -> None: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...


class Runner(Protocol):
    """See `LocalRunner`. One thread at a time runs, while others may abort or close."""

    host: str
    name: str

    def start(self) -> DeviceInfo: ...

    def trial(
        self, dispatch: Dispatch, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure: ...

    def race(
        self, dispatch: Dispatch, default: Artifact, artifacts: Sequence[Artifact], drift: bool = False
    ) -> Race: ...

    def prepare_models(self) -> None: ...

    def race_models(self, job: whole_model.Job) -> whole_model.Outcome: ...

    def close(self) -> None: ...
