"""Choose the trials that the page draws as dots. Each dot carries its config, so their number is capped."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from specmgr.database.store import StoredTrial
from specmgr.records import DEFAULT

_MOST_ON_A_PAGE = 8_000
_MOST_FOR_A_DISPATCH = 300
_FEWEST_FOR_A_DISPATCH = 30

_MEASURES: tuple[Callable[[StoredTrial], float | None], ...] = (
    lambda stored: stored.trial.median_us,
    lambda stored: stored.elapsed_s,
    lambda stored: stored.trial.resources.registers,
    lambda stored: stored.trial.resources.spill_bytes,
)


def dots_for_each(dispatches: int) -> int:
    """Return how many dots each of so many dispatches may have."""
    return min(max(_MOST_ON_A_PAGE // max(dispatches, 1), _FEWEST_FOR_A_DISPATCH), _MOST_FOR_A_DISPATCH)


def drawable(trials: Sequence[StoredTrial]) -> list[StoredTrial]:
    """Return the trials that were timed, or that were compiled and not run, the fastest first."""
    found = [s for s in trials if s.trial.median_us or s.trial.status in ("compiled", "spills")]
    return sorted(found, key=lambda s: (s.trial.median_us or math.inf, s.trial.resources.registers or 0))


def sample(trials: Sequence[StoredTrial], winner: str | None, most: int) -> list[StoredTrial]:
    """Keep the default, the winner, the fastest, both ends of every axis, and others at even steps."""
    kept = {i for i, s in enumerate(trials) if s.trial.config == DEFAULT or s.trial.config.text == winner}
    kept.update(range(min(most // 6, len(trials))))
    # A chart against time draws only the timed trials, so it has extremes of its own.
    for group in (range(len(trials)), [i for i, s in enumerate(trials) if s.trial.median_us]):
        for measure in _MEASURES:
            if values := [(value, i) for i in group if (value := measure(trials[i])) is not None]:
                kept |= {min(values)[1], max(values)[1]}
    others = [i for i in range(len(trials)) if i not in kept]
    kept.update(others[:: math.ceil(len(others) / (most - len(kept))) or 1])
    return [trials[i] for i in sorted(kept)]


def elapsed_s(stored: StoredTrial, run: int) -> float:
    """Return when a trial ended in this run. One that was reused counts from the start."""
    return round(stored.elapsed_s, 2) if stored.run == run else 0.0


def as_dot(stored: StoredTrial, run: int, default: str, winner: str | None) -> dict[str, Any]:
    trial = stored.trial
    is_default = trial.config == DEFAULT
    return {
        "role": "default" if is_default else "winner" if trial.config.text == winner else "candidate",
        "status": trial.status,
        "elapsed_s": elapsed_s(stored, run),
        "us": trial.median_us and round(trial.median_us, 3),
        "registers": trial.resources.registers,
        "spill_bytes": trial.resources.spill_bytes,
        "config": default if is_default else trial.config.text,
    }
