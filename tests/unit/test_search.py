from dataclasses import replace

import numpy as np
import pytest

from specmgr.core.records import DEFAULT, HEURISTIC, Trial
from specmgr.search import STRATEGIES, create_strategy
from specmgr.search.cost_model import AnalyticModel, Prediction
from specmgr.search.guided import Guided

from support.toys import GRID, toy_space, toy_time


def search(name, space, trials=10**6, seed=0, fails=lambda knobs: False):
    strategy = create_strategy(name, space, seed)
    while batch := strategy.ask(min(8, trials - len(strategy.trials))):
        for config in batch:
            ending = ("compile_error",) if fails(config.knobs) else ("ok", toy_time(config.knobs))
            strategy.tell(Trial("toy", config, *ending))
    return strategy


def best(strategy):
    return min(trial.median_us for trial in strategy.trials if trial.median_us)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_search_repeats_nothing_and_follows_its_seed(name):
    space = toy_space(fine={"lucky": (1, 2)})
    first, second = ([t.config for t in search(name, space, 60, seed=3).trials] for _ in range(2))
    assert first == second and len(set(first)) == len(first) >= 24


@pytest.mark.parametrize("name", STRATEGIES)
def test_stored_trials_are_not_asked_for_again(name):
    earlier = search(name, toy_space(), 16).trials
    strategy = create_strategy(name, toy_space(), 0)
    for trial in earlier:
        strategy.tell(trial)
    asked = strategy.ask(8)
    assert len(asked) == 8 and not {*asked} & {trial.config for trial in earlier}


@pytest.mark.parametrize("name", ["exhaustive", "random"])
def test_the_whole_space_is_covered(name):
    space = toy_space(GRID[:20], {"lucky": (1, 2), "other": ("a",)})
    assert len(search(name, space).trials) == space.size - 1 == 120


def test_guided_search_beats_random_and_finds_a_fine_knob():
    space = toy_space(fine={"lucky": (1, 2), "other": ("a", "b")})
    guided, blind = (
        np.mean([best(search(name, space, 72, seed)) for seed in range(4)]) for name in ("guided", "random")
    )
    assert guided <= 8.4 < blind


def test_guided_search_learns_from_failures():
    trials = search("guided", toy_space(), 96, fails=lambda knobs: knobs["workgroup"][1] >= 16).trials
    assert sum(trial.status != "ok" for trial in trials[32:]) < 64 / 4


def test_guided_search_starts_from_hints_and_from_the_tiling_nearest_to_the_default():
    default, winner = (
        {"workgroup": (4, 4), "reduction": (5,)},
        {"workgroup": (30, 4), "reduction": (64,), "lucky": 2},
    )
    strategy = create_strategy("guided", replace(toy_space(fine={"lucky": (2,)}), default=default), 0)
    strategy.hint(winner)
    strategy.tell(Trial("toy", DEFAULT, "ok", 20.0))
    asked = [config.knobs for config in strategy.ask(2)]
    assert asked == [winner | {"workgroup": (32, 4)}, default | {"reduction": (4,)}]


def test_a_tiling_that_spells_out_the_default_or_an_offered_config_is_never_asked_for():
    space = replace(toy_space(GRID[:20]), default_point=GRID[3], ignored=("prefetch",))
    strategy = create_strategy("guided", space, 0)
    strategy.exclude({**GRID[5], "prefetch": 2, HEURISTIC: "a flag"})
    asked = [config.knobs for config in strategy.ask(100)]
    assert len(asked) == 18 and GRID[3] not in asked and GRID[5] not in asked


def test_the_winner_at_the_same_sizes_goes_first_however_many_hints_follow():
    strategy = create_strategy("guided", toy_space(), 0)
    strategy.hint(GRID[0], same_sizes=True)
    for tiling in GRID[1:20]:
        strategy.hint(tiling)
    assert [config.knobs for config in strategy.ask(2)] == [GRID[0], GRID[19]]


def test_greedy_search_runs_its_three_rounds_in_turn():
    strategy = create_strategy("greedy", toy_space(fine={"lucky": (1, 2)}), 0)
    rounds = []
    while batch := strategy.ask(1000):
        assert strategy.ask(1000) == []  # The next round waits for these results.
        rounds.append(len(batch))
        for config in batch:
            strategy.tell(Trial("toy", config, "ok", toy_time(config.knobs)))
    assert (strategy.name, rounds, best(strategy)) == ("greedy", [64, 7, 2], 8.0)


def test_greedy_search_falls_back_where_there_is_one_tile():
    strategy = search("greedy", toy_space(GRID[:8]))
    assert (strategy.name, len(strategy.trials)) == ("exhaustive", 8)


def test_guided_search_follows_whichever_cost_model_it_is_given():
    class Oracle:
        def __init__(self, features, seed):
            self._times = {row.tobytes(): toy_time(t) for row, t in zip(features.tilings, GRID, strict=True)}

        def update(self, rows, times_us):
            assert len(rows) == len(times_us) >= 8

        def predict(self, rows):
            return Prediction(np.array([self._times[row.tobytes()] for row in rows]), np.zeros(len(rows)))

    found = {}
    for model in (Oracle, AnalyticModel):
        strategy = Guided(toy_space(), 0, model)
        for count in (8, 1):
            for config in strategy.ask(count):
                strategy.tell(Trial("toy", config, "ok", toy_time(config.knobs)))
        found[model] = strategy.trials[-1].median_us
    assert found[Oracle] == 10 < found[AnalyticModel]
