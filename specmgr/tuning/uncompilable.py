"""Find the dispatch that keeps a whole model from compiling, and whether a rule would mend it."""

import itertools
from collections.abc import Iterator, Sequence

from specmgr.core.records import Dispatch
from specmgr.generators.rules import Candidate
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.records import Failure
from specmgr.tuning.baseline import varied_configs
from specmgr.tuning.scheduler import Scheduler


def failing_defaults(
    evaluator: Evaluator, scheduler: Scheduler, dispatches: Sequence[Dispatch], fault: str
) -> Iterator[tuple[Dispatch, Failure]]:
    """Compile the defaults a few at a time, starting with those at the place that the whole model's `fault` names."""

    def is_named(dispatch: Dispatch) -> bool:
        return any(place and place in fault for place in (dispatch.origin.node, dispatch.origin.source))

    waiting = iter(sorted(dispatches, key=is_named, reverse=True))
    while batch := list(itertools.islice(waiting, 2 * len(evaluator.builders))):
        members = (found[1] if (found := scheduler.latest_like(own)) else own for own in batch)
        built = evaluator.build([Candidate(member) for member in members])
        yield from ((own, one) for own, one in zip(batch, built, strict=True) if isinstance(one, Failure))


def compiles_with_a_rule(evaluator: Evaluator, scheduler: Scheduler, dispatch: Dispatch) -> bool:
    if (found := scheduler.latest_like(dispatch)) is None:
        return False
    state, member = found
    built = evaluator.build([state.task.candidate(member, config) for config in varied_configs(state)])
    return not all(isinstance(one, Failure) for one in built)
