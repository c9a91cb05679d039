"""Summaries of timing samples, and verdicts that may answer "cannot tell"."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from specmgr.core.deadline import Deadline

Verdict = Literal["faster", "same", "slower"]

CONFIDENCE = 0.99
"""How often an interval holds the true speedup."""
KERNEL_MARGIN = 0.01
"""The share by which a kernel must differ from another to be called faster or slower."""
MODEL_MARGIN = 0.02
"""The same for a whole model, which the host's clock times."""
SIZE_MARGIN = 0.05
"""The share by which what is tuned for several sizes may be slower than the default at one of them."""
QUICK_SIZE_MARGIN = 0.08
"""The same in a search, which has no race to go by, and so compares a candidate's best sample with the default."""
UNTUNED_SIZE_MARGIN = 0.1
"""The same at a size that was not tuned for, in most of a few quick tries."""
FEWEST_ROUNDS = 9
"""The sign test needs 8 rounds to reach `CONFIDENCE`, and an odd count has a middle one."""
MOST_RACES = 4
"""An unsettled race is run up to this many times in all. With 36 rounds, nine outliers at each end are set aside."""
LARGE_DIFFERENCE = 1.1
USUAL_NOISE = 1.25
"""The factor by which a search's quick timing and a race may disagree on a machine whose speed is steady."""

Rounds = Sequence[Sequence[float]]
"""One contestant's samples from each round of a race."""


@dataclass(frozen=True)
class Comparison:
    """A speedup, with its confidence interval and the verdict."""

    speedup: float
    low: float
    high: float
    verdict: Verdict

    @property
    def conclusive(self) -> bool:
        """Whether `same` means that any difference is small, and not that the noise is too large to tell."""
        return self.verdict != "same" or 1 / LARGE_DIFFERENCE < self.low <= self.high < LARGE_DIFFERENCE

    @property
    def interval(self) -> tuple[float, float] | None:
        """The confidence interval, or None if there were too few rounds for one."""
        return (self.low, self.high) if self.low else None

    @property
    def unsettled(self) -> bool:
        """Whether there seems to be a large difference, which the noise keeps from being a verdict."""
        return self.verdict == "same" and not 1 / LARGE_DIFFERENCE < self.speedup < LARGE_DIFFERENCE

    @property
    def may_hide_a_loss(self) -> bool:
        """Whether there is no verdict, and the contestant may be slower by more than `SIZE_MARGIN`."""
        return self.verdict == "same" and self.low < 1 / (1 + SIZE_MARGIN)

    @property
    def loses(self) -> bool:
        """Whether a whole model is more likely than not to be slower by over `MODEL_MARGIN`.

        This needs no verdict: to keep what the user has is safe, and to deliver a slower model is not.
        """
        return self.speedup < 1 / (1 + MODEL_MARGIN)

    @property
    def clearly_loses(self) -> bool:
        """Whether it is slower, or seems much slower in a race that could not tell."""
        return self.verdict == "slower" or (self.unsettled and self.speedup < 1)


def percentiles(samples_us: Sequence[float]) -> list[float]:
    """Return the median, and the 20th and 80th percentiles."""
    return list(map(float, np.quantile(samples_us, [0.5, 0.2, 0.8])))


def round_count(budget_us: float, round_us: float, fewest: int, most: int) -> int:
    return min(max(int(budget_us / round_us), fewest), most)


def medians(rounds: Rounds) -> list[float]:
    return [statistics.median(samples) for samples in rounds]


def drift(before: Sequence[float], after: Sequence[float]) -> float | None:
    return statistics.median(after) / statistics.median(before) if before and after else None


def compare(baseline_us: Sequence[float], contestant_us: Sequence[float], margin: float) -> Comparison:
    """Judge paired times, such as the `medians` of two contestants in a race.

    The interval is the sign test's for the median ratio. It assumes nothing about the noise, and a
    stall in one round cannot move it. A verdict needs the whole interval to clear `margin`, because
    identical code differs by a little, and steadily, with where it lies in memory.
    """
    ratios = sorted(before / after for before, after in zip(baseline_us, contestant_us, strict=True))
    rank = _outermost_rank(len(ratios))
    low, high = (ratios[rank], ratios[-1 - rank]) if rank >= 0 else (0.0, math.inf)
    verdict: Verdict = "faster" if low > 1 + margin else "slower" if high < 1 / (1 + margin) else "same"
    return Comparison(statistics.median(ratios), low, high, verdict)


def compare_at_a_size(baseline: Rounds, contestant: Rounds) -> Comparison:
    return compare(medians(baseline), medians(contestant), SIZE_MARGIN)


def is_slower_at_a_size(baseline: Rounds, contestant: Rounds) -> bool:
    """Judge a race at one of several sizes. What loses at one is out, whatever it gains at the others.

    As with `Comparison.loses`, the median decides where the noise allows no verdict.
    """
    return compare_at_a_size(baseline, contestant).speedup < 1 / (1 + SIZE_MARGIN)


def any_unsettled(times_us: Iterable[Sequence[float]], margin: float) -> bool:
    """Whether noise hides a large difference between any two contestants. One with no times has not run."""
    return any(compare(*pair, margin).unsettled for pair in itertools.combinations(filter(None, times_us), 2))


def any_may_lose(times_us: Sequence[Sequence[float]], margin: float) -> bool:
    """Whether noise may hide that a contestant is slower than the first. One with no times has not run."""
    baseline_us, *others = times_us
    return any(compare(baseline_us, own, margin).may_hide_a_loss for own in others if baseline_us and own)


def is_model_race_open(times_us: Sequence[Sequence[float]]) -> bool:
    """Whether a race of whole models needs more rounds. The first is the baseline."""
    return any_unsettled(times_us, MODEL_MARGIN) or any_may_lose(times_us, MODEL_MARGIN)


def race_until_settled(race_again: Callable[[], bool], deadline: Deadline | None = None) -> None:
    """Run a race up to `MOST_RACES` times. `race_again` adds its rounds, and says whether the result is still open."""
    for _ in range(MOST_RACES):
        if not race_again() or (deadline and deadline.passed):
            return


def paired_time_us(baseline_us: Sequence[float], contestant_us: Sequence[float]) -> float:
    """Return a contestant's time beside the baseline's median, such that their ratio is the speedup.

    On a device whose speed wanders, the contestant's own median may come from a faster or a slower spell
    than the baseline's, and the two would then contradict the verdict.
    """
    return statistics.median(baseline_us) / compare(baseline_us, contestant_us, 0).speedup


def _outermost_rank(count: int) -> int:
    """Return how many ratios may be set aside at each end, or -1 if there are too few for any interval."""
    tail = 0
    for rank in range(count):
        tail += math.comb(count, rank)
        if 2 * tail / 2**count > 1 - CONFIDENCE:
            return rank - 1
    return -1
