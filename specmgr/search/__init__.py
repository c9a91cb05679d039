"""Search strategies, which choose the configs to try for one task."""

from collections.abc import Callable, Mapping

from specmgr.options import Search
from specmgr.search.cost_model.pretrained import Experience, PretrainedCosts
from specmgr.search.guided import Guided, PretrainedGuided
from specmgr.search.space import Space
from specmgr.search.strategy import Exhaustive, Full, Quick, Random, Strategy, greedy

STRATEGIES: Mapping[Search, Callable[[Space, int], Strategy]] = {
    "guided": Guided,
    "quick": Quick,
    "full": Full,
    "exhaustive": Exhaustive,
    "random": Random,
    "greedy": greedy,
}


def create_strategy(
    search: Search, space: Space, seed: int, experience: Experience | None = None
) -> Strategy:
    """Create the strategy for a space. Those with a pretrained model share what they learn through `experience`."""
    if search == "guided" and space.fully_described:
        return PretrainedGuided(space, seed, experience)
    if search == "guided" and space.describe:
        return Guided(space, seed, features=PretrainedCosts)
    return STRATEGIES[search](space, seed)
