"""Stations on other machines: each passes its calls to a local station inside a Ray actor."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specmgr.errors import LostError
from specmgr.evaluate import whole_model
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.cluster_link import Actor
from specmgr.evaluate.runner import Race
from specmgr.evaluate.stations import Builder
from specmgr.evaluate.workload import Reference
from specmgr.records import Artifact, Candidate, DeviceInfo, Dispatch

_KILLED = re.compile(r"killed by SIG(KILL|TERM|HUP)")


def remote_builders(actor: Actor, count: int) -> list[Builder]:
    """Stand in for the builders that an actor holds."""
    brake = _Brake(actor)
    return [_RemoteBuilder(actor, index, brake) for index in range(count)]


class _Brake:
    """One call stops all of an actor's builders, and they go on once every pause has been lifted."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._pauses = 0
        self._lock = threading.Lock()

    def pause(self, paused: bool) -> None:
        with self._lock, contextlib.suppress(LostError):
            was_paused = self._pauses > 0
            self._pauses += 1 if paused else -1
            if was_paused != (self._pauses > 0):
                self._actor.call(_pause_all, paused)


class _RemoteBuilder:
    def __init__(self, actor: Actor, index: int, brake: _Brake) -> None:
        self.host = actor.node.host
        self._actor = actor
        self._index = index
        self._brake = brake
        self._aborted = False

    def start(self) -> None:
        self._call("start")

    def build(self, candidate: Candidate, final: bool) -> tuple[Artifact | Failure, float]:
        self._aborted = False
        built, elapsed_s = self._call("build", candidate, final)
        if isinstance(built, Failure) and _KILLED.search(built.message) and not self._aborted:
            # A node that is going down may end a compiler before its actor. That is not the config's fault.
            built, elapsed_s = self._call("build", candidate, final)
        return built, elapsed_s

    def pause(self, paused: bool) -> None:
        self._brake.pause(paused)

    def abort(self) -> None:
        self._aborted = True
        with contextlib.suppress(LostError):
            self._call("abort")

    def close(self) -> None:
        with contextlib.suppress(LostError):
            self._call("close")

    def _call(self, method: str, *args: object) -> Any:
        return self._actor.call(_call_station, self._index, method, args)


class RemoteRunner:
    """Stands in for the one runner that an actor holds. Those that share a device share their `turn`."""

    def __init__(self, actor: Actor, name: str, turn: threading.Lock, warnings: Sequence[str] = ()) -> None:
        self.host = actor.node.host
        self.name = name
        self._actor = actor
        self._turn = turn
        self._warnings = warnings

    def start(self) -> DeviceInfo:
        info: DeviceInfo = self._call("start")
        return dataclasses.replace(info, warnings=(*info.warnings, *self._warnings))

    def trial(
        self, dispatch: Dispatch, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure:
        result: list[float] | Failure = self._call("trial", dispatch, default, artifact, best_us)
        return result

    def race(
        self, dispatch: Dispatch, default: Artifact, artifacts: Sequence[Artifact], drift: bool = False
    ) -> Race:
        race: Race = self._call("race", dispatch, default, artifacts, drift)
        return race

    def check_against(
        self, dispatch: Dispatch, reference: Reference, artifacts: Sequence[Artifact]
    ) -> list[Failure | None]:
        failures: list[Failure | None] = self._call("check_against", dispatch, reference, artifacts)
        return failures

    def prepare_models(self) -> None:
        self._call("prepare_models")

    def race_models(self, job: whole_model.Job) -> whole_model.Outcome:
        if absent := self._actor.call(_absent_files, [path for _, path in job.parameter_files]):
            raise LostError(  # Another node may have it.
                f"the node {self._actor.node.name} has no file {absent[0]}, "
                "and --parameters must be at the same path where the whole model is timed"
            )
        outcome: whole_model.Outcome = self._call("race_models", job)
        return outcome

    def close(self) -> None:
        """Its workers end with the actor, and the cluster has its GPU back."""
        self._actor.kill()

    def _call(self, method: str, *args: object) -> Any:
        with self._turn:
            return self._actor.call(_call_station, 0, method, args)


def _call_station(stations: list[Any], index: int, method: str, args: Sequence[object]) -> Any:
    return getattr(stations[index], method)(*args)


def _pause_all(builders: list[Builder], paused: bool) -> None:
    for builder in builders:
        builder.pause(paused)


def _absent_files(_: object, paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not Path(path).is_file()]
