"""Predict how fast configs are before they run: the interface of a cost model, its inputs, and the analytic model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specmgr.core.records import Knob, Knobs, tiles
from specmgr.search.space import Column, Estimate, Space

Rows = NDArray[np.float32]
Setting = tuple[str, Knob]
"""A fine knob with one of its values."""

WORST_ESTIMATE_LOG2 = 3
"""An estimate that is more than 2**3 times the best one's says no more than that the config is bad."""
# The estimate overstates the differences between configs, so only this share of each is believed.
_TRUST = 0.75
# A failed or very slow config counts as this many times the best, so that the fast ones decide a fit.
_WORST_SLOWDOWN = 2.5


def slowdowns(times_us: Column) -> Column:
    """Return what cost models learn: the log2 of each time over the best one, up to a limit."""
    return np.asarray(np.log2(np.minimum(times_us / times_us.min(), _WORST_SLOWDOWN)))


class Features:
    """Encodes knobs as rows: first the log2 of the estimated cost, then the traits and knobs that vary in the space."""

    def __init__(self, space: Space) -> None:
        self._space = space
        values: dict[str, set[object]] = {}
        for tiling in space.tilings:
            for name, value in tiling.items():
                values.setdefault(name, set()).add(value)
        lists = {name: [v for v in found if isinstance(v, tuple)] for name, found in values.items()}
        self._widths = {name: max(map(len, found)) for name, found in lists.items() if found}
        self._words = sorted((name, v) for name, found in values.items() for v in found if isinstance(v, str))
        self._numbers = [name for name, found in values.items() if isinstance(next(iter(found)), int)]
        rows = self._all_columns(space.tilings)
        self._varying = (np.ptp(rows, axis=0) > 1e-4) | (np.arange(rows.shape[1]) == 0)
        self.tilings: Rows = rows[:, self._varying]

        offered: dict[Setting, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(len(space.tilings), bool))
        for index, tiling in enumerate(space.tilings):
            for name, choices in space.fine(tiling).items():
                for choice in choices:
                    offered[name, choice][index] = True
        self.offered = dict(offered)
        """For each setting, which tilings can have it."""

    def rows(self, points: Sequence[Knobs]) -> Rows:
        return self._all_columns(points)[:, self._varying]

    def with_settings(self, indices: NDArray[np.intp], settings: frozenset[Setting]) -> Rows:
        """Return the cost model's rows for some tilings, each with those of the settings that it can have."""
        flags = [offered[indices] & (setting in settings) for setting, offered in self.offered.items()]
        return np.column_stack([self.tilings[indices], *flags])

    def of_outsiders(self, points: Sequence[Knobs]) -> Rows:
        """Return the cost model's rows for points that need not be in the space."""
        return np.hstack([self.rows(points), np.zeros((len(points), len(self.offered)), np.float32)])

    def nearest(self, knobs: Knobs) -> NDArray[np.intp]:
        """Return the tilings' indices, those most like these knobs first."""
        gaps = np.abs(self.tilings - self.rows([knobs]))[:, 1:] / self.tilings[:, 1:].std(axis=0, dtype=float)
        return np.argsort(gaps.sum(axis=1), kind="stable")

    def _costs(self, points: Sequence[Knobs], estimate: Estimate) -> Column:
        return estimate.cost

    def _all_columns(self, points: Sequence[Knobs]) -> Rows:
        estimate = self._space.estimate(points)
        columns = [np.log2(np.column_stack([self._costs(points, estimate), *estimate.traits.values()]))]
        for name, width in self._widths.items():
            blank = (0,) * width
            given = (tiles(point, name) for point in points)
            sizes = [value if len(value) == width else blank for value in given]
            columns.append(np.log2(np.array(sizes, float) + 1))
        for name in self._numbers:
            columns.append(np.log2(np.array([[p.get(name, 0)] for p in points], float) + 1))
        columns += [np.array([[p.get(name) == word] for p in points], float) for name, word in self._words]
        return np.hstack(columns).astype(np.float32)


class Prediction(NamedTuple):
    """For each config, the log2 of its time over the best config's, and the standard deviation of that."""

    slowdown: Column
    uncertainty: Column


class CostModel(Protocol):
    """A model of one space. It is made from the space's `Features` and a seed, and takes rows of those features."""

    def update(self, rows: Rows, times_us: Column) -> None:
        """Learn from all the trials so far. The time of one that failed is infinite. There may be none."""

    def predict(self, rows: Rows) -> Prediction: ...


class AnalyticModel:
    """A `CostModel` that returns the space's estimate."""

    def __init__(self, features: Features, seed: int) -> None:
        self._least = features.tilings[:, 0].min(initial=np.inf)

    def update(self, rows: Rows, times_us: Column) -> None:
        """Learn nothing."""

    def predict(self, rows: Rows) -> Prediction:
        slowdown = _TRUST * (rows[:, 0] - self._least).clip(max=WORST_ESTIMATE_LOG2)
        return Prediction(np.asarray(slowdown, np.float64), np.zeros(len(rows)))
