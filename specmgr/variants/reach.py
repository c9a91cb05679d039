"""Estimate what a task will take once it is tuned, so that a variant is not judged by its untuned time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from specmgr.op_records import Kind

# A task with this many trials is taken to show what others like it can reach.
_TUNED_TRIALS = 8
# With no such task to go by, a tuned kernel is expected to take this many times its floor.
_USUAL_TIME_OVER_FLOOR = 2.0
# After this many trials, a task's own best time counts as much as what is expected of it.
_TRIALS_TO_DOUBT = 4


@dataclass(frozen=True)
class TaskOutlook:
    """What is known of one task's representative."""

    family: str
    kind: Kind
    best_us: float
    trials: int
    floor_us: float | None
    """It includes the overhead of a launch."""
    cost: float
    """The cost model's estimate for the best config of its space, in units that hold within a family."""


def remaining_shares(tasks: Mapping[str, TaskOutlook]) -> dict[str, float]:
    """Return the share of each task's best time so far that is expected to remain after a full search."""
    peers: dict[str, dict[str, TaskOutlook]] = defaultdict(dict)
    for key, task in tasks.items():
        if task.trials >= _TUNED_TRIALS:
            peers[task.family][key] = peers[task.kind][key] = task
    shares = {}
    for key, task in tasks.items():
        family, kind = (
            [one for k, one in peers[group].items() if k != key] for group in (task.family, task.kind)
        )
        weight = _TRIALS_TO_DOUBT / (_TRIALS_TO_DOUBT + task.trials)
        shares[key] = math.pow(min(_expected_us(task, family, kind) / task.best_us, 1), weight)
    return shares


def _expected_us(task: TaskOutlook, family: Sequence[TaskOutlook], kind: Sequence[TaskOutlook]) -> float:
    """Scale the floor and the cost model's estimate by what tuned tasks like this one have reached."""
    guesses = []
    if task.floor_us:
        ratios = [peer.best_us / peer.floor_us for peer in family or kind if peer.floor_us]
        guesses.append(task.floor_us * median(ratios or [_USUAL_TIME_OVER_FLOOR]))
    if task.cost > 0 and (ratios := [peer.best_us / peer.cost for peer in family if peer.cost > 0]):
        guesses.append(task.cost * median(ratios))
    return max(geometric_mean(guesses), task.floor_us or 0) if guesses else task.best_us
