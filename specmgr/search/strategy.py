"""What a search strategy is, and the strategies that need no cost model."""

import abc
import functools
import itertools
import random
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from specmgr.core.records import Config, Knobs, Trial
from specmgr.search.space import Space, key

# `quick` tries this many configs, and only a few for each workgroup tile, since those tend to run alike.
_QUICK_CONFIGS = 24
_QUICK_CONFIGS_PER_TILE = 3
# `full` tries this share of the tilings, and at least four times as many as `quick`.
_FULL_SHARE = 0.25


class Strategy(abc.ABC):
    """Chooses the configs to try in one space. It is told of every trial, stored ones included."""

    name: str
    """The name of the search, which may differ from the one that was asked for, as `greedy` shows."""
    stops_early = False
    """Whether to stop asking it once it has found nothing better for a while."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.random = random.Random(seed)
        self.trials: list[Trial] = []
        self._tried: set[Hashable] = set()
        self._awaited: set[Hashable] = set()

    def ask(self, count: int) -> list[Config]:
        """Return up to `count` new configs. An empty list means that it is done, unless it is `awaiting` results."""
        configs: list[Config] = []
        for knobs in itertools.islice(filter(self.is_new, self.propose()), count):
            self._tried.add(key(knobs))
            self._awaited.add(key(knobs))
            configs.append(self.space.config(knobs))
        return configs

    def tell(self, trial: Trial) -> None:
        self._tried.add(key(trial.config.knobs))
        self._awaited.discard(key(trial.config.knobs))
        self.trials.append(trial)

    def exclude(self, knobs: Knobs) -> None:
        """Mark the knobs of a config from elsewhere as tried, so that no point with the same code is proposed."""
        self._tried.add(key(self.space.as_point(knobs)))

    def hint(self, knobs: Knobs, same_sizes: bool = False) -> None:  # noqa: B027 (most take no hints)
        """Suggest knobs that won on a similar dispatch, which may even have the same sizes."""

    def start_from(self, leaders: Sequence[Knobs]) -> None:  # noqa: B027 (most take no hints)
        """Suggest the fastest configs, in order, of a dispatch with nearly the same sizes. They replace any others."""

    @abc.abstractmethod
    def propose(self) -> Iterator[Knobs]:
        """Yield points to try next, the best first. Those that are not new are passed over."""

    def is_new(self, knobs: Knobs) -> bool:
        return key(knobs) not in self._tried

    @property
    def awaiting(self) -> bool:
        return bool(self._awaited)

    def by_estimate(self) -> list[Knobs]:
        tilings = self.space.tilings
        return [tilings[index] for index in np.argsort(self.space.estimate(tilings).cost, kind="stable")]


class _Fixed(Strategy):
    """A strategy that goes through one list."""

    @abc.abstractmethod
    def order(self) -> Iterator[Knobs]: ...

    @functools.cached_property
    def _remaining(self) -> Iterator[Knobs]:
        return self.order()

    def propose(self) -> Iterator[Knobs]:
        return self._remaining


class Quick(_Fixed):
    """A short list: the tilings with the best estimates, a few for each workgroup tile."""

    name = "quick"

    def order(self) -> Iterator[Knobs]:
        taken: list[Knobs] = []
        for tiling in self.by_estimate():
            alike = sum(self.space.main_tile(other) == self.space.main_tile(tiling) for other in taken)
            if alike < _QUICK_CONFIGS_PER_TILE:
                taken.append(tiling)
                yield tiling
            if len(taken) == _QUICK_CONFIGS:
                return


class Full(_Fixed):
    """The quarter of the tilings with the best estimates."""

    name = "full"

    def order(self) -> Iterator[Knobs]:
        tilings = self.by_estimate()
        return iter(tilings[: max(int(_FULL_SHARE * len(tilings)), 4 * _QUICK_CONFIGS)])


class Exhaustive(_Fixed):
    """Every tiling, and then every setting of the fine knobs on each."""

    name = "exhaustive"

    def order(self) -> Iterator[Knobs]:
        tilings = self.by_estimate()
        return itertools.chain(tilings, itertools.chain.from_iterable(map(self.space.variants, tilings)))


class Random(_Fixed):
    """The tilings in a random order, again and again, each time with other fine knobs."""

    name = "random"

    def order(self) -> Iterator[Knobs]:
        tilings = [(tiling, self.random.random()) for tiling in self.space.tilings]
        self.random.shuffle(tilings)
        for turn in range(max((self.space.variant_count(tiling) for tiling, _ in tilings), default=0)):
            for tiling, start in tilings:
                if turn < (count := self.space.variant_count(tiling)):
                    index = (int(start * count) + turn) % count
                    yield next(itertools.islice(self.space.variants(tiling), index, None))


def greedy(space: Space, seed: int) -> Strategy:
    """Return the greedy search, or the exhaustive one where there is one tile or one config for each."""
    tiles = {space.main_tile(tiling) for tiling in space.tilings}
    return (Greedy if 1 < len(tiles) < space.size - 1 else Exhaustive)(space, seed)


class Greedy(Strategy):
    """Narrows the search down in three rounds, each of which waits for the results of the last."""

    name = "greedy"

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._rounds = self._plan()
        self._round: Iterator[Knobs] = iter(())

    def propose(self) -> Iterator[Knobs]:
        while True:
            for knobs in self._round:  # noqa: UP028 (`yield from` would close it when this is dropped)
                yield knobs
            if self.awaiting or (following := next(self._rounds, None)) is None:
                return
            self._round = iter(following)

    def _plan(self) -> Iterator[list[Knobs]]:
        tilings = self.by_estimate()
        # Round 1 has the best estimate of each main tile, round 2 the winner's tile, and round 3 its fine knobs.
        best_of_tile = {self.space.main_tile(tiling): tiling for tiling in reversed(tilings)}
        samples = list(reversed(best_of_tile.values()))
        yield samples
        if winner := self._winner(samples):
            tile = self.space.main_tile(winner)
            siblings = [tiling for tiling in tilings if self.space.main_tile(tiling) == tile]
            yield siblings
            yield list(self.space.variants(self._winner(siblings) or winner))

    def _winner(self, contestants: list[Knobs]) -> Knobs | None:
        timed = [trial for trial in self.trials if trial.median_us and trial.config.knobs in contestants]
        return min(timed, key=lambda trial: trial.median_us or 0).config.knobs if timed else None
