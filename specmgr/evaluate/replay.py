"""An evaluator that answers from a recorded space, for trying out a search with no device."""

import gzip
import json
from pathlib import Path

from specmgr.records import DEFAULT, Candidate, Config, Resources, Trial


class Replay:
    """The file has a line about the kernel, and then one for each config, all in JSON and gzipped.

    A config's time and registers are given out only once it has been submitted.
    """

    def __init__(self, path: Path, batch_size: int = 8) -> None:
        with gzip.open(path, "rt") as file:
            header, *rows = map(json.loads, file)
        self.target: str = header["target"]
        self.batch_size = batch_size
        self._rows = {Config(row["compilation_info"]): row for row in rows}
        self.configs = list(self._rows)
        self._rows[DEFAULT] = {"status": "ok", "us": header["default_us"]}
        self._submitted: list[Candidate] = []

    def has_room(self) -> bool:
        return not self._submitted

    def submit(self, candidate: Candidate) -> None:
        self._submitted.append(candidate)

    def completed(self, timeout_s: float) -> list[Trial]:
        ended, self._submitted = self._submitted, []
        return [self._trial(candidate) for candidate in ended]

    def _trial(self, candidate: Candidate) -> Trial:
        row = self._rows[candidate.config]
        resources = Resources(row.get("registers"), row.get("spill_bytes"), row.get("shared_bytes"))
        median_us = row["us"] if row["status"] == "ok" else None
        return Trial(candidate.dispatch.name, candidate.config, row["status"], median_us, resources=resources)
