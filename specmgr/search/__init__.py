"""Strategies, which choose the configs of one dispatch, and the scheduler, which chooses among dispatches."""

import importlib
from typing import Literal

from specmgr.search.strategy import Strategy
from specmgr.spaces.space import Space

Search = Literal["guided", "quick", "full", "exhaustive", "random", "greedy"]

# By module, because scikit-learn takes a second to import.
_FACTORIES: dict[Search, tuple[str, str]] = {
    "guided": ("guided", "Guided"),
    "quick": ("fixed", "Quick"),
    "full": ("fixed", "Full"),
    "exhaustive": ("fixed", "Exhaustive"),
    "random": ("fixed", "Random"),
    "greedy": ("greedy", "greedy"),
}


def preload(search: Search) -> object:
    return importlib.import_module(f"{__name__}.{_FACTORIES[search][0]}")


def create_strategy(search: Search, space: Space, seed: int) -> Strategy:
    strategy: Strategy = getattr(preload(search), _FACTORIES[search][1])(space, seed)
    return strategy
