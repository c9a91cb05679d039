"""Candidates in, trials out."""

from typing import Protocol

from specmgr.records import Candidate, Trial


class Evaluator(Protocol):
    @property
    def batch_size(self) -> int:
        """How many candidates to choose at a time."""

    def has_room(self) -> bool:
        """Whether another batch is needed now to keep it busy."""

    def submit(self, candidate: Candidate) -> None: ...

    def completed(self, timeout_s: float) -> list[Trial]:
        """Return the trials that have ended since the last call, waiting for one if there is none."""
