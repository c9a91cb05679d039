"""Strategies, which choose the configs of one dispatch, and the scheduler, which chooses among dispatches."""

from collections.abc import Callable, Mapping
from typing import Literal

from specmgr.search.fixed import Exhaustive, Full, Quick, Random
from specmgr.search.greedy import greedy
from specmgr.search.guided import Guided
from specmgr.search.strategy import Strategy
from specmgr.spaces.space import Space

Search = Literal["guided", "quick", "full", "exhaustive", "random", "greedy"]

STRATEGIES: Mapping[Search, Callable[[Space, int], Strategy]] = {
    "guided": Guided,
    "quick": Quick,
    "full": Full,
    "exhaustive": Exhaustive,
    "random": Random,
    "greedy": greedy,
}


def create_strategy(search: Search, space: Space, seed: int) -> Strategy:
    return STRATEGIES[search](space, seed)
