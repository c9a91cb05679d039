"""Time a finalist at sizes that it was not tuned for, since its rule applies at those too."""

from collections.abc import Callable
from dataclasses import dataclass

from specmgr.calls import SizeUse
from specmgr.measure.buffers import memory_needed
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Failure
from specmgr.records import Artifact, Dispatch

# A config holds up at a size unless it takes this many times as long as the default, in each of so many tries.
_NOTABLE, _TRIES = 1.2, 3
# A size is left out if the default would take longer than this there, or need more memory.
_LONGEST_US, _MOST_BYTES = 50_000, 1 << 30


@dataclass(frozen=True)
class Slowdown:
    """How many times as long as the default a config takes, at the size where that is worst."""

    factor: float
    at: str


def untuned_sizes(dispatch: Dispatch, default_us: float) -> list[SizeUse]:
    """Return the sizes to try, each with a launch of its own. There are none if several sizes were tuned."""
    if len(dispatch.sizes) != 1 or dispatch.frequency < 1:
        return []
    own = dispatch.launches[0]

    def affordable(use: SizeUse) -> bool:
        launch = dispatch.launches[use.launch]
        pairs = zip(launch.tensors, own.tensors, strict=False)
        growth = max((tensor.size_bytes / max(tuned.size_bytes, 1) for tensor, tuned in pairs), default=1)
        return growth * default_us <= _LONGEST_US and memory_needed(launch) <= _MOST_BYTES

    return list({use.launch: use for use in dispatch.uses if use.launch and affordable(use)}.values())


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

    worst = Slowdown(_NOTABLE, "")
    for use in untuned_sizes(dispatch, default_us):
        factors: list[float] = []
        while goes_on() and len(factors) < _TRIES and all(factor > worst.factor for factor in factors):
            if isinstance(before := least_us(use, default), Failure) or not before:
                break  # The default cannot take this size either.
            if isinstance(after := least_us(use, artifact), Failure):
                return Failure(after.status, f"at {use.at}: {after.message}", after.limit_s, after.transient)
            factors.append(after / before)
        if min(factors, default=0) > worst.factor:
            worst = Slowdown(min(factors), use.at)
    return worst if worst.at else None
