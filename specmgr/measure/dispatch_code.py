"""What the evaluator remembers of a dispatch's compiled code."""

import threading
from dataclasses import dataclass, field

from specmgr.measure.protocols import Built
from specmgr.records import Artifact, Candidate

# A task has up to three finalists, and the next in line if those fail.
_MOST_KEPT = 6


@dataclass
class DispatchCode:
    """A dispatch's default, the digests of all its code so far, and the code of its fastest candidates."""

    default: Built | None = None
    digests: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the default is built, so that it is built once."""
    _fastest: dict[str | None, tuple[float, Artifact]] = field(default_factory=dict)

    def keep(self, candidate: Candidate, artifact: Artifact, time_us: float) -> None:
        timed = {**self._fastest, candidate.spec: (time_us, artifact)}
        self._fastest = dict(sorted(timed.items(), key=lambda pair: pair[1][0])[:_MOST_KEPT])

    def kept(self, candidate: Candidate) -> Built | None:
        if candidate.spec is None:
            return self.default
        found = self._fastest.get(candidate.spec)
        return found[1] if found else None
