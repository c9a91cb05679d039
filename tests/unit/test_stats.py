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
