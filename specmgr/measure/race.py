"""Race the compiled configs of a dispatch at one of its launches."""

from collections.abc import Sequence
from dataclasses import replace

from specmgr.core.records import Artifact, Dispatch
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
        f"most outputs of {dispatch.name} are not finite on made-up inputs, so a wrong config could pass that "
        "dispatch's own check; rely on the check of the whole model"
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
