"""Race the compiled configs of a dispatch, and race them longer while noise hides a large difference."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from specmgr.core import stats
from specmgr.core.records import Artifact, Dispatch
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Built, Failure, Race, RaceEntry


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


def any_unsettled(totals_us: Sequence[Sequence[float]]) -> bool:
    """Whether noise hides a large difference between any two contestants."""
    pairs = itertools.combinations(filter(None, totals_us), 2)
    return any(stats.compare(*pair, stats.KERNEL_MARGIN).unsettled for pair in pairs)


def until_settled(
    run: Callable[[], Sequence[Race]],
    totals_us: Callable[[Sequence[Race]], Sequence[Sequence[float]]],
    goes_on: Callable[[], bool] = lambda: True,
    is_open: Callable[[Sequence[Sequence[float]]], bool] = any_unsettled,
) -> Sequence[Race]:
    """Run some races again, and add up their rounds, while the contestants' `totals_us` leave the result open."""
    races = run()
    for _ in range(stats.MOST_RACES - 1):
        if not (is_open(totals_us(races)) and goes_on()):
            break
        races = list(map(_joined, races, run()))
    return races


def _joined(first: Race, second: Race) -> Race:
    entries = (
        replace(one, rounds=[*one.rounds, *other.rounds], failure=one.failure or other.failure)
        for one, other in zip(first.entries, second.entries, strict=True)
    )
    return replace(first, entries=tuple(entries))
