"""What `bench` returns, and how the rounds of a race become one of its rows."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from specmgr.core import stats
from specmgr.core.stats import Rounds

BASELINE = "baseline"

Gate = Literal["passed", "slower", "undecided", "too_noisy"]

_NOTABLE_DRIFT = 0.05


@dataclass(frozen=True)
class Measurement:
    """One contestant's times, for the whole model or for one dispatch."""

    name: str
    """`baseline` or the contestant's file. With `dispatches`, the dispatch's name comes first."""
    median_us: float | None = None
    p20_us: float | None = None
    p80_us: float | None = None
    samples: int = 0
    speedup: float | None = None
    verdict: stats.Verdict | None = None
    interval: tuple[float, float] | None = None
    """The 99% confidence interval of the speedup."""
    spec: str | None = None
    """The contestant's file: a spec, a flags file or a vmfb."""
    dispatch: str | None = None
    calls: int | None = None
    share: float | None = None
    """Of this contestant's time in all dispatches, weighted by calls."""
    tflops: float | None = None
    gb_per_s: float | None = None
    bank_conflicts: float | None = None
    """The percentage of the time, from 0 to 100, that they stall LDS. Only rocprof measures it."""
    problem: str | None = None
    """Why it was not measured."""
    conclusive: bool | None = None
    """False where the verdict is `same` only because the noise is too large to tell."""
    at: str | None = None
    """The size of `--at` that it is for. With several sizes, a whole model's rows with none are the weighted means."""
    function: str | None = None
    """The `--call` that it is for. With several calls, a whole model's rows with none are for all of them."""
    floor_us: float | None = None
    """The least time that one call of the dispatch could take on this device."""
    source: str | None = None
    """The place of the dispatch's op in the model, as `file:line`."""
    node: str | None = None
    weights: tuple[str, ...] = ()
    gate: Gate | None = None
    """What `fail_if_slower` makes of it."""


@dataclass(frozen=True)
class ProfileTotal:
    """Where one run of the model spends its time, with one contestant and at one size."""

    spec: str | None
    at: str | None
    kernel_us: float
    """The sum of the dispatches' times, each timed alone."""
    floor_us: float | None
    """The sum of their floors."""
    model_us: float | None
    outside_kernels: float | None
    """The share of `model_us` that is not in `kernel_us`. It is known only if every dispatch was timed."""


@dataclass(frozen=True)
class BenchResult:
    """What `bench` measured, with the baseline first."""

    results: tuple[Measurement, ...]
    target: str
    device: str
    warnings: tuple[str, ...]
    failed: bool
    """Whether a contestant did not compile or run, gave other outputs, or failed `fail_if_slower`."""
    errors: tuple[str, ...] = ()
    """Why `fail_if_slower` failed."""
    totals: tuple[ProfileTotal, ...] = ()
    """With `dispatches`, the sums for each contestant and size."""


def measurement(
    spec: str | None, rounds: Rounds, baseline: Rounds, margin: float, problem: str | None
) -> Measurement:
    """Sum up a contestant's rounds, and compare them with the baseline's."""
    if problem or not (rounds and all(rounds)):
        return Measurement(spec or BASELINE, spec=spec, problem=problem or "not measured")
    samples = [sample for one in rounds for sample in one]
    median_us, p20_us, p80_us = stats.percentiles(samples)
    found = Measurement(spec or BASELINE, median_us, p20_us, p80_us, len(samples), spec=spec)
    if spec is None or not all(baseline):
        return found
    gain = stats.compare(stats.medians(baseline), stats.medians(rounds), margin)
    # As in `stats.paired_time_us`, the times are scaled so that their ratio to the baseline's is the speedup.
    scale = stats.percentiles([sample for one in baseline for sample in one])[0] / gain.speedup / median_us
    found = replace(found, median_us=scale * median_us, p20_us=scale * p20_us, p80_us=scale * p80_us)
    found = replace(found, speedup=gain.speedup, verdict=gain.verdict, interval=(gain.low, gain.high))
    return replace(found, conclusive=gain.conclusive)


def drift_warning(subject: str, drift: float | None) -> list[str]:
    if drift is None or abs(math.log(drift)) < math.log1p(_NOTABLE_DRIFT):
        return []
    change = f"the baseline of {subject} drifted by {drift - 1:+.0%} during the run"
    return [f"{change}; the device is busy or its clock is changing, so run again when it is idle"]
