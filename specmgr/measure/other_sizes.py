"""Time a config at the sizes of a dynamic model that it was not tuned for, since its rule applies at those too."""

import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from specmgr.core.calls import SizeUse
from specmgr.core.deadline import Deadline
from specmgr.core.records import Artifact, Dispatch, Launch
from specmgr.core.stats import UNTUNED_SIZE_MARGIN
from specmgr.measure.buffers import memory_needed
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.records import Failure

# A size is settled once the tries for it outnumber those against it by so many, or the other way round.
_LEAD, _MOST_TRIES = 2, 5
# The host takes longer than this to launch the next kernel, so a model does not feel so small a loss.
_HIDDEN_US = 2
# Noise hardly changes a launch this long, so one try settles its size.
_STEADY_US = 50_000
# A size is too large to time if it is beyond these limits, and also beyond so many times the largest tuned size.
_LONGEST_US, _MOST_BYTES, _MOST_GROWTH = 100_000, 1 << 30, 16
# No size that is larger than the tuned ones may take more than this share of the device's memory.
_MEMORY_SHARE = 0.25
# A timing takes this long besides its launches: one that is checked, and four samples unless that one is long.
_TIMING_S, _LAUNCHES = 0.025, 5


@dataclass(frozen=True)
class Slowdown:
    """A size at which a config is clearly slower than the default."""

    factor: float
    """How many times as long it takes."""
    at: str

    def __str__(self) -> str:
        return f"takes {self.factor:.2f} times as long as the default at {self.at}"

    @property
    def failure(self) -> Failure:
        """It rests on a few quick timings, so a later run believes it only once it has been seen again."""
        return Failure("regresses", f"it {self}", transient=True)


@dataclass(frozen=True)
class Untimed:
    """A size at which a config could not be timed. It has therefore not passed."""

    at: str


Objection = Slowdown | Untimed | Failure


def untuned_sizes(dispatch: Dispatch) -> list[SizeUse]:
    """Return a use for each launch that is not tuned, the smallest first, unless it would need too much memory."""
    tuned = len(dispatch.weights)
    uses = {use.launch: use for use in reversed(dispatch.uses) if use.launch >= tuned}
    needed = {use: memory_needed(dispatch.launches[index]) for index, use in uses.items()}
    most_bytes = max(_MOST_BYTES, _MOST_GROWTH * _tuned_bytes(dispatch))
    return [use for use in sorted(needed, key=needed.__getitem__) if needed[use] <= most_bytes]


def untuned_sizes_s(dispatch: Dispatch, default_us: float) -> float:
    """Return about how long `objection_at_other_sizes` takes for a config that passes."""
    known_us, total_s = {dispatch.launches[0]: default_us / dispatch.weights[0]}, 0.0
    for use in untuned_sizes(dispatch):
        time_us = min(_expected_us(dispatch.launches[use.launch], known_us), _longest_us(known_us))
        launches = 3 if time_us > _STEADY_US else 1 + 2 * _LEAD * _LAUNCHES
        total_s += 2 * _LEAD * _TIMING_S + launches * time_us / 1e6
    return total_s


def objection_at_other_sizes(
    evaluator: Evaluator,
    dispatch: Dispatch,
    default_us: float,
    default: Artifact,
    artifact: Artifact,
    deadline: Deadline,
    only: Collection[str] | None = None,
) -> Objection | None:
    """Return the first reason why a config must not apply at all sizes, or None if it has passed at each.

    `default_us` is the default's mean time at the tuned sizes. `only` names the sizes to try, if not all.
    """
    known_us = {dispatch.launches[0]: default_us / dispatch.weights[0]}
    longest_us = _longest_us(known_us)
    for use in (use for use in untuned_sizes(dispatch) if only is None or use.at in only):
        launch = dispatch.launches[use.launch]
        if _expected_us(launch, known_us) > longest_us or not _fits(evaluator, dispatch, launch):
            continue
        factors, lead = list[float](), 0
        while abs(lead) < _LEAD and len(factors) < _MOST_TRIES:
            if deadline.passed:
                return Untimed(use.at)
            if isinstance(before := _least_us(evaluator, dispatch, use, default, default), Failure):
                break  # The default cannot take this size, so neither can the model.
            if isinstance(after := _least_us(evaluator, dispatch, use, default, artifact), Failure):
                return Failure(after.status, f"at {use.at}: {after.message}", after.limit_s, after.transient)
            if not (before and after):
                return Untimed(use.at)
            known_us[launch] = before
            factors.append(after / before)
            votes = _LEAD if before > _STEADY_US else 1
            lead += votes if after - before > max(UNTUNED_SIZE_MARGIN * before, _HIDDEN_US) else -votes
        if lead > 0:
            return Slowdown(statistics.median_high(factors), use.at)
    return None


def _least_us(
    evaluator: Evaluator, dispatch: Dispatch, use: SizeUse, default: Artifact, timed: Artifact
) -> float | Failure:
    # With a best time of 0, a runner takes only its first few samples.
    samples = evaluator.on_device(lambda runner: runner.trial(dispatch, use.launch, default, timed, 0))
    return samples if isinstance(samples, Failure) else min(samples, default=0)


def _tuned_bytes(dispatch: Dispatch) -> int:
    return max(map(memory_needed, dispatch.launches[: len(dispatch.weights)]), default=0)


def _fits(evaluator: Evaluator, dispatch: Dispatch, launch: Launch) -> bool:
    if (needed := memory_needed(launch)) <= _tuned_bytes(dispatch):
        return True
    return needed <= _MEMORY_SHARE * evaluator.on_device(lambda runner: runner.start()).memory_bytes


def _longest_us(tuned_us: Mapping[Launch, float]) -> float:
    return max(_LONGEST_US, _MOST_GROWTH * max(tuned_us.values()))


def _expected_us(launch: Launch, known_us: Mapping[Launch, float]) -> float:
    """Scale the default's known times by the growth of the tensor that grows most, and return the least."""

    def growth(since: Launch) -> float:
        pairs = zip(launch.tensors, since.tensors, strict=False)
        return max((tensor.size_bytes / max(other.size_bytes, 1) for tensor, other in pairs), default=1)

    return min(time_us * max(growth(other), 1) for other, time_us in known_us.items())
