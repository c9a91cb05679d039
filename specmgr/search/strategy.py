"""What a search strategy is, and the bookkeeping that all of them share."""

import abc
import itertools
import random
from collections.abc import Hashable, Iterator

import numpy as np

from specmgr.records import Config, Knobs, Trial
from specmgr.spaces.space import Space, key


class Strategy(abc.ABC):
    """Chooses the configs to try in one space. It is told of every trial, stored ones included."""

    name: str
    """The search that is really carried out."""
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
        """Never ask for the point that would give the same code as a config from elsewhere, with these knobs."""
        self._tried.add(key(self.space.as_point(knobs)))

    def hint(self, knobs: Knobs, same_sizes: bool = False) -> None:  # noqa: B027 (most take no hints)
        """Suggest knobs that won on a similar dispatch, which may even have the same sizes."""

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
