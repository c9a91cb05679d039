"""The time that a run has, which its steps share out, and durations as users spell them."""

import math
import re
import threading
import time
from dataclasses import dataclass, field, replace

from specmgr.core.errors import InputError

_UNITS_S = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"\d+\.?\d*|\.\d+"


@dataclass
class Deadline:
    """When some work should end. A run's deadline and those of its steps have one clock, and the same signals."""

    limit_s: float = math.inf
    """Like all times here, it counts from `started`."""
    started: float = field(default_factory=time.monotonic)
    stop: threading.Event = field(default_factory=threading.Event)
    """Ends the search. What it has found is still checked and written."""
    hurry: threading.Event = field(default_factory=threading.Event)
    """Does the same in as little time as possible, for a process that is about to be killed."""
    hurried_limit_s: float | None = None
    """A step that has one goes on after `stop`, and until this time after `hurry`."""

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def interrupted(self) -> bool:
        return self.stop.is_set() or self.hurry.is_set()

    @property
    def left_s(self) -> float:
        if self.hurried_limit_s is None:
            return 0.0 if self.interrupted else self.limit_s - self.elapsed_s
        limit_s = min(self.limit_s, self.hurried_limit_s) if self.hurry.is_set() else self.limit_s
        return limit_s - self.elapsed_s

    @property
    def passed(self) -> bool:
        return self.left_s <= 0

    def share(self, end: float, at_least: float = 0.0) -> "Deadline":
        """Return the deadline of a step that ends at this share of the limit, but gets `at_least` a share from now."""
        late_s = self.elapsed_s + at_least * self.limit_s if at_least else 0.0
        return replace(self, limit_s=max(end * self.limit_s, late_s))

    def unlimited(self) -> "Deadline":
        """Return a deadline that only a signal ends."""
        return replace(self, limit_s=math.inf)

    def finishing(self, more_s: float, hurried_s: float) -> "Deadline":
        """Return the deadline of a step that starts now and that the run cannot end without."""
        return replace(self, limit_s=self.elapsed_s + more_s, hurried_limit_s=self.elapsed_s + hurried_s)


def seconds(option: str, text: str) -> float:
    """Read a duration such as 90, 90s, 5m or 1h30m."""
    compact = "".join(text.lower().split())
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    part = rf"({_NUMBER})(h|ms|m|s)"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise InputError(f"{option} '{text}' is not a duration; write it like 90, 90s, 5m or 1h30m")
    return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(part, compact))
