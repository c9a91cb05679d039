import numpy as np
import pytest

from specmgr.core import stats


def verdicts(gain, noise, rounds=15, runs=400):
    generator = np.random.default_rng(0)

    def times():
        return np.exp(generator.normal(0, noise, rounds)) * generator.choice([1, 1, 1, 1, 3], rounds)

    return [stats.compare(times() * gain, times(), stats.KERNEL_MARGIN).verdict for _ in range(runs)]


@pytest.mark.parametrize("noise", [0.001, 0.05, 0.5])
def test_identical_contestants_are_almost_never_told_apart(noise):
    assert verdicts(1, noise).count("same") >= 392


def test_a_clear_difference_is_found_in_either_direction():
    before = [100, 101, 99, 100, 102, 100, 98, 100, 101, 100, 100, 99]
    after = [time / 1.05 for time in before[:-1]] + [400]  # One round stalls.
    faster, slower = stats.compare(before, after, 0.01), stats.compare(after, before, 0.01)
    assert (faster.verdict, slower.verdict) == ("faster", "slower")
    assert faster.low <= faster.speedup == pytest.approx(1.05)


def test_a_steady_difference_inside_the_margin_is_no_win():
    assert stats.compare([100.5] * 15, [100] * 15, 0.01).verdict == "same"


def test_too_few_rounds_cannot_tell():
    assert stats.compare([200] * 7, [100] * 7, 0.01).verdict == "same"
    assert stats.compare([200] * 8, [100] * 8, 0.01).verdict == "faster"


def test_a_summary_has_the_median_and_the_20th_and_80th_percentiles():
    assert stats.percentiles(range(101)) == [50, 20, 80]


def test_cannot_tell_is_not_the_same():
    hidden, equal = (stats.compare([47.0] * 9, us, 0.01) for us in ([1.0] * 8 + [50.0], [47.0] * 9))
    assert [(c.verdict, c.conclusive, c.unsettled) for c in (hidden, equal)] == [
        ("same", False, True),
        ("same", True, False),
    ]


def test_the_paired_time_fits_the_speedup_when_the_device_changes_speed():
    """The device slows down in the middle of the eighth round, so the two medians come from different spells."""
    baseline, contestant = [100] * 8 + [200] * 7, [80] * 7 + [160] * 8
    assert np.median(baseline) < np.median(contestant)
    assert stats.paired_time_us(baseline, contestant) == pytest.approx(80)


def share_dropped(speedup, noise, is_dropped, runs=300):
    """Race a model as a worker does, in nine rounds at a time. One timing in ten stalls."""
    generator, dropped = np.random.default_rng(0), 0
    for _ in range(runs):
        times = [[], []]

        def race_again(times=times):
            for own, mean in zip(times, (speedup, 1), strict=True):
                stalls = generator.choice([1, 2], stats.FEWEST_ROUNDS, p=[0.9, 0.1])
                own += list(mean * np.exp(generator.normal(0, noise, stats.FEWEST_ROUNDS)) * stalls)
            return stats.is_model_race_open(times)

        stats.race_until_settled(race_again)
        dropped += is_dropped(*times)
    return dropped / runs


def loses(baseline, model):
    return stats.compare(baseline, model, stats.MODEL_MARGIN).loses


def loses_at_a_size(baseline, model):
    return stats.is_slower_at_a_size([[us] for us in baseline], [[us] for us in model])


@pytest.mark.parametrize(
    ("is_dropped", "speedup", "noise", "least", "most"),
    [
        (loses, 1 / 1.08, 0.05, 0.99, 1),
        (loses, 1 / 1.08, 0.1, 0.93, 1),
        (loses, 1.05, 0.05, 0, 0.01),
        (loses, 1.05, 0.1, 0, 0.05),
        (loses, 1.2, 0.2, 0, 0.01),
        (loses_at_a_size, 1 / 1.15, 0.1, 0.97, 1),
        (loses_at_a_size, 1, 0.05, 0, 0.02),
    ],
)
def test_a_noisy_race_seldom_delivers_a_slower_model_and_seldom_drops_a_faster_one(
    is_dropped, speedup, noise, least, most
):
    assert least <= share_dropped(speedup, noise, is_dropped) <= most
