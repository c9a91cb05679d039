"""Share a run's trials among its dispatches, and decide when more would be wasted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

FAR_OFF = 10
"""A dispatch is far off if it takes more than this many times its floor."""
LARGE_SHARE = 0.05
"""A dispatch holds much of the model's time if it takes more than this share."""

_CLEAR_GAIN = 0.99
_LONGEST_PATIENCE = 256
_SHORTEST_PATIENCE = 24
# A floor is an estimate, so even a dispatch that has reached it is taken to have this share left to gain.
_LEAST_GAP = 0.1


@dataclass
class Standing:
    """How the search of one dispatch, or one group of them, is going."""

    asked: int = 0
    ended: int = 0
    best_us: float | None = None
    """The time that it takes in one run of the model, with the best config so far."""
    floor_us: float | None = None
    """The least that `best_us` could be on this device."""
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
        """The gain to expect of one more trial: the distance from the floor, over the trials that it may take.

        After a long run of trials with no gain, a dispatch that is far off no longer outweighs all others.
        """
        if self.best_us is None:
            return 1e12 / (1 + self.asked)
        dry = self.asked - self._last_gain
        time_us = self.best_us if dry < _SHORTEST_PATIENCE else self._capped_us
        return max(time_us - (self.floor_us or 0), _LEAST_GAP * time_us) / (8 + dry + self.asked / 4)

    def is_spent(self, everyone: Sequence["Standing"]) -> bool:
        """A dispatch that takes more of the model's time is given longer to improve.

        One that is far off and holds much of the time is never given up. Nor does it shorten the others' turns.
        """
        if not self.best_us:
            return False
        total_us = sum(standing.best_us or 0 for standing in everyone)
        if self.best_us > self._capped_us and self.best_us > LARGE_SHARE * total_us:
            return False
        share = self._capped_us / sum(standing._capped_us for standing in everyone)
        return self.asked - self._last_gain >= max(_LONGEST_PATIENCE * math.sqrt(share), _SHORTEST_PATIENCE)

    @property
    def _capped_us(self) -> float:
        return min(self.best_us or 0, FAR_OFF * (self.floor_us or math.inf))
