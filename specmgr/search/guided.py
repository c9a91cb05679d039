"""The default search: a cost model learns from the trials so far, and picks each batch."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from specmgr.core.records import DEFAULT, Knobs, Trial
from specmgr.search.cost_model import CostModel, Features, Rows, Setting
from specmgr.search.cost_model.forest import ForestModel
from specmgr.search.cost_model.pretrained import DescribedFeatures, Experience, Network, PretrainedModel
from specmgr.search.space import Column, Space, key
from specmgr.search.strategy import Strategy

# With fewer trials than this the cost model has too little to learn from, so the estimate alone picks.
_TRIALS_BEFORE_LEARNING = 8
# The scale of the noise on the log2 estimate for those first picks, so that they are not all alike.
_FIRST_SPREAD = 0.3
# A good estimate gets no noise. A tiling is charged this much for each better one of its group instead.
_GROUP_PENALTY = 0.2
# With a good estimate, a winner at other sizes is tried only if the log2 of its estimate is this close to the best.
_FARTHEST_HINT = 0.3
# The pretrained model ranks better than the estimate, so it gets less noise.
_PRETRAINED_SPREAD = 0.03
# The estimate picks one proposal in so many, in case the pretrained model is confidently wrong.
_ESTIMATE_EVERY = 8
# A config is scored this many standard deviations below its prediction, which favors the unexplored.
_OPTIMISM = 1.5
# One proposal in so many changes a fine knob of a leader. The others are new tilings.
_FINE_EVERY = 4
# The fastest configs so far, whose fine knobs are varied.
_LEADERS = 4
# Only the latest hints wait for a turn, so that many similar dispatches cannot crowd out the search.
_MOST_HINTS = 4
# The best tile often changes with the sizes, so a search starts from the leaders of this many main tiles.
_MOST_STARTS = 4

_Point = tuple[int, frozenset[Setting]]
"""A tiling's index, and its fine settings."""


class Guided(Strategy):
    """Proposes the configs that its cost model scores best."""

    name = "guided"
    stops_early = True

    def __init__(
        self,
        space: Space,
        seed: int,
        cost_model: Callable[[Any, int], CostModel] = ForestModel,
        features: Callable[[Space], Features] = Features,
    ) -> None:
        """The cost model is made from the features and the seed."""
        super().__init__(space, seed)
        self._make_features, self._make_model, self._seed = features, cost_model, seed
        self._generator = np.random.default_rng(seed)
        self._hints: collections.deque[Knobs] = collections.deque(maxlen=_MOST_HINTS)
        self._closest_hint: Knobs | None = None
        """The latest winner of a dispatch with the same sizes, which no other hint displaces."""
        self._starts: list[Knobs] = []
        self._unread: list[Trial] = []
        """Describing a space is slow, and it may never be asked if another generator is far ahead."""
        self._rows: list[Rows] = []
        self._times_us: list[float] = []
        self._timed: list[tuple[float, _Point]] = []
        self._uses: collections.Counter[Setting] = collections.Counter()
        self._fine_turns = _every(_FINE_EVERY)
        if space.default_point:
            self.exclude(space.default_point)
        if space.default:
            self.hint(space.default)

    # These three are made on first use, so that a run's defaults need not wait for them.
    @functools.cached_property
    def _features(self) -> Features:
        return self._make_features(self.space)

    @functools.cached_property
    def _model(self) -> CostModel:
        return self._make_model(self._features, self._seed)

    @functools.cached_property
    def _index(self) -> dict[Hashable, int]:
        return {key(tiling): index for index, tiling in enumerate(self.space.tilings)}

    def hint(self, knobs: Knobs, same_sizes: bool = False) -> None:
        if same_sizes:
            self._closest_hint = knobs
        elif knobs not in self._hints:
            self._hints.append(knobs)

    def start_from(self, leaders: Sequence[Knobs]) -> None:
        by_tile: dict[Hashable, Knobs] = {}
        for knobs in leaders:
            by_tile.setdefault(self.space.main_tile(knobs), knobs)
        self._starts = list(by_tile.values())[:_MOST_STARTS]

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        self._unread.append(trial)

    def _read(self, trial: Trial) -> None:
        knobs = self.space.default if trial.config == DEFAULT else trial.config.knobs
        if not knobs or not self.space.tilings or trial.status in ("duplicate", "compiled"):
            return
        in_space = self.space.default_point if trial.config == DEFAULT else knobs
        knobs = in_space or knobs
        if not in_space or self.space.tiling_of(knobs) is None:
            row = self._features.of_outsiders([knobs])[0]
        else:
            point = self._nearest(knobs)
            row = self._row(point)
            if trial.median_us is not None:
                self._timed.append((trial.median_us, point))
        self._rows.append(row)
        self._times_us.append(trial.median_us or np.inf)

    def propose(self) -> Iterator[Knobs]:
        if not self.space.tilings:
            return
        while self._unread:
            self._read(self._unread.pop(0))
        yield from map(self._knobs, self._hinted())
        if len(self._rows) < _TRIALS_BEFORE_LEARNING or not self._timed:
            yield from (self.space.tilings[index] for index in np.argsort(self._first_scores()))
            return
        self._learn()
        leaders = [point for _, point in sorted(self._timed, key=lambda pair: pair[0])[:_LEADERS]]
        # Fine knobs mostly do the same for every tiling, so all are tried with the leader's.
        settings = leaders[0][1]
        order = np.argsort(self._scores(self._all_with(settings)))
        coarse = (self._knobs(self._with_settings(int(index), settings)) for index in order)
        yield from self._interleave(coarse, self._variations(leaders), self._fine_turns)

    def _hinted(self) -> Iterator[_Point]:
        """Use up the hints and the starts, those from the nearest sizes first."""
        if hint := self._closest_hint:
            self._closest_hint = None
            yield self._nearest(hint)
        while self._starts:
            yield self._nearest(self._starts.pop(0))
        while self._hints:
            point, estimates = self._nearest(self._hints.pop()), self._features.tilings[:, 0]
            if not self.space.group_of or estimates[point[0]] < estimates.min() + _FARTHEST_HINT:
                yield point

    def _nearest(self, knobs: Knobs) -> _Point:
        """Return the point that is most like a config from another space, which is that config if it is in this one."""
        if (tiling := self.space.tiling_of(knobs)) is not None:
            return self._index[key(tiling)], frozenset(knobs.items() - tiling.items())
        return self._with_settings(int(self._features.nearest(knobs)[0]), frozenset(knobs.items()))

    def _interleave(
        self, usual: Iterator[Knobs], rare: Iterator[Knobs], turns: Iterator[bool]
    ) -> Iterator[Knobs]:
        """Yield new points from `usual`, and from `rare` on the turns that are True or once `usual` runs out."""
        usual, rare = filter(self.is_new, usual), filter(self.is_new, rare)
        for is_rare in turns:
            first, second = (rare, usual) if is_rare else (usual, rare)
            if (knobs := next(first, None) or next(second, None)) is None:
                return
            yield knobs

    def _first_scores(self) -> Column:
        """Score the tilings while there are few trials."""
        estimates = self._features.tilings[:, 0]
        if not self.space.group_of:
            return estimates - self._generator.gumbel(0, _FIRST_SPREAD, len(estimates))
        scores, better = estimates.astype(float), collections.Counter[Hashable]()
        for index in np.argsort(estimates, kind="stable"):
            group = self.space.group_of(self.space.tilings[index])
            scores[index] += _GROUP_PENALTY * better[group]
            better[group] += 1
        return scores

    def _learn(self) -> None:
        self._model.update(np.array(self._rows), np.array(self._times_us))

    def _all_with(self, settings: frozenset[Setting]) -> Rows:
        return self._features.with_settings(np.arange(len(self.space.tilings)), settings)

    def _scores(self, rows: Rows) -> Column:
        """Score configs by a lower confidence bound on their time. Lower is better."""
        prediction = self._model.predict(rows)
        return prediction.slowdown - _OPTIMISM * prediction.uncertainty

    def _variations(self, leaders: list[_Point]) -> Iterator[Knobs]:
        """Yield the leaders with one fine knob changed. Settings that the model has not seen yet go first."""
        changes = [
            (setting, (index, _toggled(settings, setting)))
            for index, settings in leaders
            for setting, offered in self._features.offered.items()
            if offered[index]
        ]
        if not changes:
            return
        scores = self._scores(np.array([self._row(point) for _, point in changes]))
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
        row: Rows = self._features.with_settings(np.array([point[0]]), point[1])[0]
        return row


class PretrainedGuided(Guided):
    """A guided search whose cost model picks the first trials too."""

    def __init__(
        self, space: Space, seed: int, experience: Experience | None = None, network: Network | None = None
    ) -> None:
        features = functools.partial(DescribedFeatures, network=network)
        super().__init__(space, seed, lambda own, seed: PretrainedModel(own, experience), features)
        self._estimate_turns = _every(_ESTIMATE_EVERY)

    def propose(self) -> Iterator[Knobs]:
        if not self.space.tilings:
            return
        estimated = (self.space.tilings[index] for index in np.argsort(self._features.tilings[:, 0]))
        yield from self._interleave(super().propose(), estimated, self._estimate_turns)

    def _first_scores(self) -> Column:
        self._learn()
        slowdowns = self._model.predict(self._all_with(frozenset())).slowdown
        return slowdowns - self._generator.gumbel(0, _PRETRAINED_SPREAD, len(slowdowns))


def _every(period: int) -> Iterator[bool]:
    return (turn % period == 0 for turn in itertools.count(1))


def _toggled(settings: frozenset[Setting], setting: Setting) -> frozenset[Setting]:
    """Remove a setting that is there, or else put it in place of its knob's other value."""
    others = frozenset(other for other in settings if other[0] != setting[0])
    return others if setting in settings else others | {setting}
