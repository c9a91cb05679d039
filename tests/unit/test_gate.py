"""What `bench --fail-if-slower` makes of noisy races."""

from collections import Counter

import numpy as np
import pytest

from specmgr.commands.bench_gate import LossLimit
from specmgr.core import stats
from specmgr.core.errors import InputError
from specmgr.measure.records import Failure, ModelRace

LIMIT = LossLimit(5)


def gates(factor, noise, runs=100):
    """Count the gates of a model that takes `factor` times as long. One timing in ten also takes twice as long."""
    generator = np.random.default_rng(0)

    def race_once():
        times = [[], []]

        def race_again():
            for own, mean in zip(times, (1, factor), strict=True):
                stalls = generator.choice([1, 2], stats.FEWEST_ROUNDS, p=[0.9, 0.1])
                own.extend(mean * np.exp(generator.normal(0, noise, stats.FEWEST_ROUNDS)) * stalls)
            return stats.is_model_race_open(times)

        stats.race_until_settled(race_again)
        return ModelRace((None, None), [[[us] for us in own] for own in times])

    found = (LIMIT.race(race_once).compare(1) for _ in range(runs))
    return Counter(LIMIT.judge(one.low, one.high) for one in found)


@pytest.mark.parametrize(
    ("factor", "noise", "least", "most"),
    [(1, 0.02, 0, 0), (1, 0.1, 0, 1), (1.2, 0.05, 99, 100), (1, 1, 80, 100)],
)
def test_only_a_loss_or_overwhelming_noise_fails(factor, noise, least, most):
    found = gates(factor, noise)
    assert least <= found["slower"] + found["too_noisy"] <= most


def steady(*times_us):
    return [[[us]] * stats.FEWEST_ROUNDS for us in times_us]


def test_a_loss_in_one_race_alone_is_not_believed():
    races = iter([130, 100, 100, 100])
    found = LIMIT.race(lambda: ModelRace((None, None), steady(100, next(races)))).compare(1)
    assert LIMIT.judge(found.low, found.high) == "passed"


def test_a_contestant_that_fails_in_a_later_race_keeps_no_rounds():
    crash = Failure("crash", "it failed to run")
    races = iter([ModelRace((None, None), steady(100, 130)), ModelRace((None, crash), [*steady(100), ()])])
    race = LIMIT.race(lambda: next(races))
    assert race.faults == (None, crash) and list(map(len, race.rounds)) == [18, 0]


@pytest.mark.parametrize("percent", [-1, float("nan"), float("inf")])
def test_a_limit_has_to_be_a_percentage(percent):
    with pytest.raises(InputError, match="takes a percentage"):
        LossLimit(percent)
