"""Share a run's trials among its dispatches, and decide when more would be wasted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_CLEAR_GAIN = 0.99
_LONGEST_PATIENCE = 256
_SHORTEST_PATIENCE = 24


@dataclass
class Standing:
    """How the search of one dispatch, or one group of them, is going."""

    asked: int = 0
    ended: int = 0
    best_us: float | None = None
    """The time that it takes in one run of the model, with the best config so far."""
    _last_gain: int = 0
    _last_gain_us: float = math.inf

    def update(self, best_us: float | None) -> None:
        """Count one more trial."""
        self.ended += 1
        self.best_us = best_us
        if best_us is not None and best_us < _CLEAR_GAIN * self._last_gain_us:
            self._last_gain, self._last_gain_us = self.ended, best_us

    @property
    def promise(self) -> float:
        """The time that it may yet give up. Gains come ever more slowly, and more so after a dry spell."""
        if self.best_us is None:
            return 1e12 / (1 + self.asked)
        return self.best_us / (8 + self.asked - self._last_gain + self.asked / 4)

    def is_spent(self, everyone: Sequence["Standing"]) -> bool:
        """A dispatch that takes more of the model's time is given longer to improve."""
        total_us = sum(standing.best_us or 0 for standing in everyone)
        if not self.best_us:
            return False
        patience = max(_LONGEST_PATIENCE * math.sqrt(self.best_us / total_us), _SHORTEST_PATIENCE)
        return self.asked - self._last_gain >= patience
