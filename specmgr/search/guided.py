"""The default search: a forest learns where the analytic estimate is wrong, and picks each batch."""

import collections
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specmgr.records import DEFAULT, Knobs, Trial
from specmgr.search.features import Features, Rows, Setting
from specmgr.search.strategy import Strategy
from specmgr.spaces.space import Space, key

_TRIALS_BEFORE_LEARNING = 8
_TREES = 32
_FIRST_SPREAD = 0.3
_TRUST_IN_ESTIMATE = 0.75
_OPTIMISM = 1.5
_WORST_SLOWDOWN = 2.5
_WORST_ESTIMATE_LOG2 = 3
_FINE_EVERY = 4
_LEADERS = 4
_MOST_HINTS = 4

_Point = tuple[int, frozenset[Setting]]
"""A tiling's index, and its fine settings."""


def preload() -> None:
    """scikit-learn takes a second or two to import, so that starts early and is not waited for."""
    threading.Thread(target=importlib.import_module, args=("sklearn.tree",), daemon=True).start()


class Guided(Strategy):
    name = "guided"
    stops_early = True

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._features = Features(space)
        self._settings = list(self._features.offered)
        self._index = {key(tiling): index for index, tiling in enumerate(space.tilings)}
        self._generator = np.random.default_rng(seed)
        self._state = np.random.RandomState(seed)
        self._hints: collections.deque[Knobs] = collections.deque(maxlen=_MOST_HINTS)
        self._rows: list[Rows] = []
        self._times_us: list[float] = []
        self._timed: list[tuple[float, _Point]] = []
        self._uses: collections.Counter[Setting] = collections.Counter()
        self._proposed = 0
        if space.default:
            self.hint(space.default)

    def hint(self, knobs: Knobs) -> None:
        if self.space.tilings:
            index = int(self._features.nearest(knobs)[0])
            self._hints.append(self._knobs(self._with_settings(index, frozenset(knobs.items()))))

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        knobs = self.space.default if trial.config == DEFAULT else trial.config.knobs
        if not knobs or not self.space.tilings or trial.status in ("duplicate", "compiled"):
            return
        tiling = None if trial.config == DEFAULT else self.space.tiling_of(knobs)
        if tiling is None:
            row = np.append(self._features.rows([knobs])[0], np.zeros(len(self._settings), np.float32))
        else:
            point = (self._index[key(tiling)], frozenset(knobs.items() - tiling.items()))
            row = self._row(point)
            if trial.median_us is not None:
                self._timed.append((trial.median_us, point))
        self._rows.append(row)
        self._times_us.append(trial.median_us or np.inf)  # A failure counts as very slow.

    def propose(self) -> Iterator[Knobs]:
        while self._hints:
            yield self._hints.pop()
        tilings = self._features.tilings
        if len(self._rows) < _TRIALS_BEFORE_LEARNING or not self._timed:
            noise = self._generator.gumbel(0, _FIRST_SPREAD, len(tilings))
            yield from (self.space.tilings[index] for index in np.argsort(tilings[:, 0] - noise))
            return
        forest = self._fit()
        leaders = [point for _, point in sorted(self._timed, key=lambda pair: pair[0])[:_LEADERS]]
        # Fine knobs mostly do the same for every tiling, so all are tried with the leader's.
        settings = leaders[0][1]
        offered = self._features.offered
        flags = [offered[s] if s in settings else np.zeros(len(tilings), bool) for s in self._settings]
        order = np.argsort(self._scores(forest, np.column_stack([tilings, *flags])))
        coarse = filter(self.is_new, (self._knobs(self._with_settings(int(i), settings)) for i in order))
        fine = filter(self.is_new, self._variations(forest, leaders))
        while True:
            self._proposed += 1
            first, second = (fine, coarse) if self._proposed % _FINE_EVERY == 0 else (coarse, fine)
            if (knobs := next(first, None) or next(second, None)) is None:
                return
            yield knobs

    def _fit(self) -> list[Any]:
        from sklearn.tree import ExtraTreeRegressor

        rows, times_us = np.array(self._rows), np.array(self._times_us)
        slowdowns = np.log2(np.minimum(times_us / times_us.min(), _WORST_SLOWDOWN))
        errors = slowdowns - self._expected(rows)
        return [
            ExtraTreeRegressor(max_features=0.5, random_state=self._state).fit(
                rows, errors, check_input=False
            )
            for _ in range(_TREES)
        ]

    def _expected(self, rows: Rows) -> NDArray[np.float64]:
        slowdowns = rows[:, 0] - self._features.tilings[:, 0].min()
        return np.asarray(_TRUST_IN_ESTIMATE * slowdowns.clip(max=_WORST_ESTIMATE_LOG2), np.float64)

    def _scores(self, forest: list[Any], rows: Rows) -> NDArray[np.float64]:
        """Lower is better. Where the trees disagree there may be more to find."""
        rows = np.ascontiguousarray(rows, np.float32)
        guesses = np.array([tree.predict(rows, check_input=False) for tree in forest])
        scores: NDArray[np.float64] = (
            self._expected(rows) + guesses.mean(axis=0) - _OPTIMISM * guesses.std(axis=0)
        )
        return scores

    def _variations(self, forest: list[Any], leaders: list[_Point]) -> Iterator[Knobs]:
        """The leaders with one fine knob changed. The forest knows nothing of a setting until it is tried."""
        changes = [
            (setting, (index, frozenset(s for s in settings if s[0] != setting[0]) | ({setting} - settings)))
            for index, settings in leaders
            for setting in self._settings
            if self._features.offered[setting][index]
        ]
        if not changes:
            return
        scores = self._scores(forest, np.array([self._row(point) for _, point in changes]))
        ranked = [changes[index] for index in np.argsort(scores)]
        while ranked:
            setting, point = chosen = min(ranked, key=lambda change: self._uses[change[0]] > 0)
            ranked.remove(chosen)
            self._uses[setting] += 1
            yield self._knobs(point)

    def _with_settings(self, index: int, settings: frozenset[Setting]) -> _Point:
        offered = self._features.offered
        return index, frozenset(s for s in settings if s in offered and offered[s][index])

    def _knobs(self, point: _Point) -> Knobs:
        return {**self.space.tilings[point[0]], **dict(sorted(point[1]))}

    def _row(self, point: _Point) -> Rows:
        flags = np.array([setting in point[1] for setting in self._settings], np.float32)
        return np.append(self._features.tilings[point[0]], flags)
