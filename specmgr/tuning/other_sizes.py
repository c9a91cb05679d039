"""Time a finalist at sizes that it was not tuned for, since its rule applies at those too."""

from collections.abc import Callable
from dataclasses import dataclass

from specmgr.core.calls import SizeUse
from specmgr.core.records import Artifact, Dispatch, Launch
from specmgr.measure.buffers import memory_needed
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Failure

# A config holds up at a size unless it takes this many times as long as the default, in each of so many tries.
_NOTABLE, _TRIES = 1.2, 3
# A size is left out if the default would take longer than this there, or need more memory.
_LONGEST_US, _MOST_BYTES = 100_000, 1 << 30


@dataclass(frozen=True)
class Slowdown:
    """How many times as long as the default a config takes, at the size where that is worst."""

    factor: float
    at: str


def untuned_sizes(dispatch: Dispatch) -> list[SizeUse]:
    """Return the sizes to try, the smallest first. There are none if several sizes were tuned."""
    if len(dispatch.sizes) != 1 or dispatch.frequency < 1:
        return []
    needed = {use: memory_needed(dispatch.launches[use.launch]) for use in dispatch.uses if use.launch}
    by_launch = {
        use.launch: use for use in sorted(needed, key=needed.__getitem__) if needed[use] <= _MOST_BYTES
    }
    return list(by_launch.values())


def _growth(launch: Launch, since: Launch) -> float:
    pairs = zip(launch.tensors, since.tensors, strict=False)
    return max((tensor.size_bytes / max(other.size_bytes, 1) for tensor, other in pairs), default=1)


def worst_slowdown(
    evaluator: Evaluator,
    dispatch: Dispatch,
    default_us: float,
    default: Artifact,
    artifact: Artifact,
    goes_on: Callable[[], bool],
) -> Slowdown | Failure | None:
    """Return None if the config holds up at every size that there is time for."""

    def least_us(use: SizeUse, timed: Artifact) -> float | Failure:
        # With a best time of 0, a runner takes only its first few samples.
        samples = evaluator.on_device(lambda runner: runner.trial(dispatch, use.launch, default, timed, 0))
        return samples if isinstance(samples, Failure) else min(samples, default=0)

    worst, known_us = Slowdown(_NOTABLE, ""), {dispatch.launches[0]: default_us}
    for use in untuned_sizes(dispatch):
        launch, factors = dispatch.launches[use.launch], list[float]()
        if min(time_us * max(_growth(launch, other), 1) for other, time_us in known_us.items()) > _LONGEST_US:
            continue
        while goes_on() and len(factors) < _TRIES and all(factor > worst.factor for factor in factors):
            if isinstance(before := least_us(use, default), Failure) or not before:
                break  # The default cannot take this size either.
            if isinstance(after := least_us(use, artifact), Failure):
                return Failure(after.status, f"at {use.at}: {after.message}", after.limit_s, after.transient)
            known_us[launch] = before
            factors.append(after / before)
        if min(factors, default=0) > worst.factor:
            worst = Slowdown(min(factors), use.at)
    return worst if worst.at else None
