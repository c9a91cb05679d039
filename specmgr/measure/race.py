"""Race the compiled configs of a dispatch, at the sizes that are tuned and at others to which a rule applies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from specmgr.core.calls import SizeUse
from specmgr.core.deadline import Deadline
from specmgr.core.records import Artifact, Dispatch, Launch
from specmgr.core.stats import UNTUNED_SIZE_MARGIN
from specmgr.measure.buffers import memory_needed
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Built
from specmgr.measure.records import Failure, Race, RaceEntry


def race_dispatch(
    evaluator: Evaluator,
    dispatch: Dispatch,
    launch: int,
    built: Sequence[Built],
    drift: bool = False,
    share: float = 1.0,
) -> Race:
    """Race what `Evaluator.build` has made of a dispatch, the default first, on one device."""
    if isinstance(built[0], Failure):
        return Race((RaceEntry(failure=built[0]),) * len(built))
    artifacts = [artifact for artifact in built if isinstance(artifact, Artifact)]
    race = evaluator.on_device(lambda runner: runner.race(dispatch, launch, artifacts, drift, share))
    ran = iter(race.entries)
    entries = (RaceEntry(failure=one) if isinstance(one, Failure) else next(ran) for one in built)
    return replace(race, entries=tuple(entries))


def not_finite_warning(dispatch: Dispatch) -> str:
    """Return the warning for a race whose check is weak, since the default's outputs were mostly NaN or infinite."""
    return (
        f"most outputs of {dispatch.name} are not finite on made-up inputs, so the check of that dispatch alone "
        "shows little"
    )


def joined_races(earlier: Sequence[Race], later: Sequence[Race]) -> list[Race]:
    """Add the rounds of some races to those of the same races before, if there were any."""
    return list(map(_joined, earlier, later) if earlier else later)


def _joined(first: Race, second: Race) -> Race:
    entries = (
        replace(one, rounds=[*one.rounds, *other.rounds], failure=one.failure or other.failure)
        for one, other in zip(first.entries, second.entries, strict=True)
    )
    return replace(first, entries=tuple(entries))


# A config is slower at a size that it was not tuned for only if it is so in each of this many tries.
_TRIES = 3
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
    deadline: Deadline,
) -> Slowdown | Failure | None:
    """Time a config at sizes that it was not tuned for. Return None if it holds up at all that there is time for."""

    def least_us(use: SizeUse, timed: Artifact) -> float | Failure:
        # With a best time of 0, a runner takes only its first few samples.
        samples = evaluator.on_device(lambda runner: runner.trial(dispatch, use.launch, default, timed, 0))
        return samples if isinstance(samples, Failure) else min(samples, default=0)

    worst, known_us = Slowdown(1 + UNTUNED_SIZE_MARGIN, ""), {dispatch.launches[0]: default_us}
    for use in untuned_sizes(dispatch):
        launch, factors = dispatch.launches[use.launch], list[float]()
        if min(time_us * max(_growth(launch, other), 1) for other, time_us in known_us.items()) > _LONGEST_US:
            continue
        while (
            not deadline.passed and len(factors) < _TRIES and all(factor > worst.factor for factor in factors)
        ):
            if isinstance(before := least_us(use, default), Failure) or not before:
                break  # The default cannot take this size either.
            if isinstance(after := least_us(use, artifact), Failure):
                return Failure(after.status, f"at {use.at}: {after.message}", after.limit_s, after.transient)
            known_us[launch] = before
            factors.append(after / before)
        if min(factors, default=0) > worst.factor:
            worst = Slowdown(min(factors), use.at)
    return worst if worst.at else None
