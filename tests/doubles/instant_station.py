"""A station that answers at once, with a dispatch's real default code and a time drawn from the config."""

import dataclasses
import random
from collections.abc import Mapping

from specmgr.records import Artifact, Candidate, DeviceInfo, Dispatch
from specmgr.store import digest


class InstantStation:
    """Both a builder and a runner."""

    host = ""

    def __init__(self, code: Mapping[str, Artifact], name: str = "") -> None:
        self.name = name
        self._code = code

    def start(self) -> DeviceInfo:
        return DeviceInfo("instant", "", 0, 0)

    def build(self, candidate: Candidate, final: bool) -> tuple[Artifact, float]:
        return dataclasses.replace(self._code[candidate.dispatch.name], digest=digest(candidate.spec)), 0.0

    def trial(self, dispatch: Dispatch, default: Artifact, artifact: Artifact, best_us: float) -> list[float]:
        return [100 * random.Random(artifact.digest).lognormvariate(0, 0.3)] * 100

    def close(self) -> None:
        """It holds nothing."""
