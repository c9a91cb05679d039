"""Summaries of timing samples, and verdicts that may answer "cannot tell"."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Verdict = Literal["faster", "same", "slower"]

CONFIDENCE = 0.99
KERNEL_MARGIN = 0.01
MODEL_MARGIN = 0.02


@dataclass(frozen=True)
class Summary:
    median_us: float
    p20_us: float
    p80_us: float
    samples: int


@dataclass(frozen=True)
class Comparison:
    speedup: float
    low: float
    high: float
    verdict: Verdict


def summarize(samples_us: Sequence[float]) -> Summary:
    median, p20, p80 = np.quantile(samples_us, [0.5, 0.2, 0.8]).tolist()
    return Summary(median, p20, p80, len(samples_us))


def compare(baseline_us: Sequence[float], contestant_us: Sequence[float], margin: float) -> Comparison:
    """Judge paired times, one pair for each round of a race.

    The interval is the sign test's for the median ratio. It assumes nothing about the noise, and a
    stall in one round cannot move it. A verdict needs the whole interval to clear `margin`, because
    identical code differs by a little, and steadily, with where it lies in memory.
    """
    ratios = sorted(before / after for before, after in zip(baseline_us, contestant_us, strict=True))
    rank = _outermost_rank(len(ratios))
    low, high = (ratios[rank], ratios[-1 - rank]) if rank >= 0 else (0.0, math.inf)
    verdict: Verdict = "faster" if low > 1 + margin else "slower" if high < 1 / (1 + margin) else "same"
    return Comparison(statistics.median(ratios), low, high, verdict)


def _outermost_rank(count: int) -> int:
    """How many ratios may be set aside at each end; -1 when there are too few for any interval."""
    tail = 0
    for rank in range(count):
        tail += math.comb(count, rank)
        if 2 * tail / 2**count > 1 - CONFIDENCE:
            return rank - 1
    return -1
