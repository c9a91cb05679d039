"""Learn, from the trials of other dispatches, where the pretrained network is wrong on this device."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from specmgr.cost_model.features import Rows
from specmgr.spaces.space import Column

# The ridge penalty. It is high, since most of the network's errors are particular to one shape.
_PENALTY = 150.0
# A dispatch counts for at most this many trials, so that the one with the longest search does not decide for all.
_MOST_TRIALS = 32

_Sums = tuple[NDArray[np.float64], NDArray[np.float64]]


class Experience:
    """A ridge regression of the network's errors on the descriptors, for each group of similar ops."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, dict[Hashable, _Sums]] = defaultdict(dict)

    def record(self, group: Hashable, source: Hashable, rows: Rows, errors: Column) -> None:
        """Replace what one dispatch has shown. Only differences within it count, since its scale is its own."""
        centered, weight = (rows - rows.mean(axis=0)).astype(np.float64), min(_MOST_TRIALS / len(rows), 1)
        self._sums[group][source] = weight * centered.T @ centered, weight * centered.T @ errors

    def slopes(self, group: Hashable, without: Hashable, width: int) -> Column:
        """Return how the error grows with each descriptor, going by all dispatches but one."""
        others = [sums for source, sums in self._sums[group].items() if source is not without]
        matrix = sum((sums[0] for sums in others), _PENALTY * np.eye(width))
        return np.linalg.solve(matrix, sum((sums[1] for sums in others), np.zeros(width))).astype(np.float64)
