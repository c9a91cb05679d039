"""Reduce a dispatch's trials to the figures that the page draws, which stay few however many trials there are."""

import dataclasses
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from specmgr.core.records import DEFAULT, FAILURE_WORDS, IREE, Config, Knobs, Trial
from specmgr.results import origin_label
from specmgr.store import StoredRun, StoredTrial

FEWEST_TRIALS = 8
"""With fewer timed trials, no knob's effect is estimated."""

_MOST_BINS = 40
_MOST_KNOBS = 8
_MOST_CAUSES = 12
_NUMBER = re.compile(r"-?\b(0x[\da-f]+|\d+(\.\d+)?(e[-+]?\d+)?)\b")
# The result of a run that an older release stored lacks some of these.
_FROM_RESULT = (
    *("reason", "kept_from", "space_size", "interval"),
    *("floor_us", "flops", "moved_bytes", "source", "node", "no_kernel"),
)


_MEASURES: tuple[Callable[[StoredTrial], float | None], ...] = (
    lambda stored: stored.trial.median_us,
    lambda stored: stored.elapsed_s,
    lambda stored: stored.trial.resources.registers,
    lambda stored: stored.trial.resources.spill_bytes,
)


@dataclass(frozen=True)
class DispatchTrials:
    """A dispatch of a stored run, with its trials."""

    name: str
    kind: str
    calls: int
    default_config: str
    result: Mapping[str, Any]
    """Its `DispatchResult`, which is empty if the run did not end."""
    stored: Sequence[StoredTrial]
    kernel: str | None = None
    """The source of its winner, if that is a generated kernel."""

    @property
    def winner(self) -> Config | None:
        """The config that the spec gives it, without its knobs."""
        text = self.result.get("config")
        return Config(text, generator=self.result.get("generator") or IREE) if text else None


@dataclass(frozen=True)
class Effect:
    """How much one knob matters."""

    knob: str
    share: float
    """Its share of the variance of log time, less what chance alone would give a knob with as many values."""
    best_value: str
    """The value whose trials have the lowest mean."""


def summarize(dispatch: DispatchTrials, run: StoredRun, most_dots: int) -> dict[str, Any]:
    """Return the data that the page has for one dispatch, with at most `most_dots` trials to draw."""
    result, trials = dispatch.result, [stored.trial for stored in dispatch.stored]
    timed = [(trial, trial.median_us) for trial in trials if trial.median_us]
    candidates = [(trial, time_us) for trial, time_us in timed if trial.config != DEFAULT]
    default_us = next((time_us for trial, time_us in timed if trial.config == DEFAULT), None)
    before_us = result.get("baseline_us") or default_us
    # With no result there was no final race, so the search's own figures are all that there is.
    after_us = result.get("best_us") if result else min((time_us for _, time_us in timed), default=None)
    # Generators have different knobs, so only those of the fastest candidate's are ranked.
    leader = min(candidates, key=lambda pair: pair[1])[0].config.generator if candidates else None
    effects = knob_effects(
        [(trial.config.knobs, us) for trial, us in candidates if trial.config.generator == leader]
    )
    raced = _winner_from_the_race(dispatch, run, default_us)
    charted = _default_first([*dispatch.stored, *filter(None, [raced])], run.id)
    winner, weights, all_dots = result.get("config"), result.get("weights", ()), drawable(charted)
    dots = sample(all_dots, winner, most_dots)
    return {key: result.get(key) for key in _FROM_RESULT} | {
        "name": dispatch.name,
        "kind": dispatch.kind,
        "calls": dispatch.calls,
        "mean_calls": dispatch.calls * result.get("frequency", 1),
        "at": result.get("at", ()),
        "weights": weights,
        "origin": origin_label(result.get("source"), result.get("node"), weights),
        "outcome": result.get("outcome", "unfinished"),
        "before_us": before_us,
        "after_us": before_us and (after_us or before_us),
        "default_us": default_us,
        "statuses": dict(Counter(trial.status for trial in trials).most_common()),
        "reused": sum(stored.run != run.id for stored in dispatch.stored),
        "progress": _progress(charted, run.id),
        "dots": [
            as_dot(one, run.id, dispatch.default_config, winner) | {"raced": one is raced} for one in dots
        ],
        "sampled": len(dots) < len(all_dots),
        "spread": _spread([time_us for _, time_us in candidates]),
        "knobs": [dataclasses.asdict(effect) for effect in effects[:_MOST_KNOBS]],
        "default": dispatch.default_config,
        "knobs_of": leader,
        "winner": winner,
        "generator": dispatch.winner and dispatch.winner.generator,
        "kernel": dispatch.kernel,
        "failures": _failures(trials),
    }


def config_texts(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield every config that the page can show for a dispatch."""
    others = (one["config"] for one in (*summary["dots"], *summary["failures"]))
    return filter(None, (summary["default"], summary["winner"], *others))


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


def as_dot(stored: StoredTrial, run: int, default: str, winner: str | None) -> dict[str, Any]:
    trial = stored.trial
    is_default = trial.config == DEFAULT
    return {
        "role": "default" if is_default else "winner" if trial.config.text == winner else "candidate",
        "status": trial.status,
        "elapsed_s": _elapsed_s(stored, run),
        "us": trial.median_us and round(trial.median_us, 3),
        "registers": trial.resources.registers,
        "spill_bytes": trial.resources.spill_bytes,
        "config": default if is_default else trial.config.text,
    }


def knob_effects(timed: Sequence[tuple[Knobs, float]]) -> list[Effect]:
    """Return the knobs' effects, the largest first. Each entry of a list of tile sizes is a knob of its own."""
    if len(timed) < FEWEST_TRIALS or len({time_us for _, time_us in timed}) == 1:
        return []
    logs = [math.log(time_us) for _, time_us in timed]
    mean = statistics.fmean(logs)
    total = sum((log - mean) ** 2 for log in logs)
    groups: dict[tuple[str, int | None], dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (knobs, _), log in zip(timed, logs, strict=True):
        for name, value in knobs.items():
            for loop, entry in enumerate(value) if isinstance(value, tuple) else [(None, value)]:
                groups[name, loop][entry].append(log - mean)

    effects = []
    for (name, loop), by_value in groups.items():
        sums = {str(value): (sum(offsets), len(offsets)) for value, offsets in by_value.items()}
        if unset := len(logs) - sum(count for _, count in sums.values()):
            sums["unset"] = (-sum(offset for offset, _ in sums.values()), unset)  # All offsets add up to 0.
        if 1 < len(sums) < len(logs):
            unexplained = 1 - sum(offset**2 / count for offset, count in sums.values()) / total
            share = max(1 - unexplained * (len(logs) - 1) / (len(logs) - len(sums)), 0)
            best = min((offset / count, value) for value, (offset, count) in sums.items())[1]
            effects.append(Effect(name if loop is None else f"{name}[{loop}]", share, best))
    return sorted(effects, key=lambda effect: -effect.share)


def _elapsed_s(stored: StoredTrial, run: int) -> float:
    """Return when a trial ended in this run. One that was reused counts from the start."""
    return round(stored.elapsed_s, 2) if stored.run == run else 0.0


def _winner_from_the_race(
    dispatch: DispatchTrials, run: StoredRun, default_us: float | None
) -> StoredTrial | None:
    """Return a trial for a winner that this dispatch ran only in the final race, on the scale of the search's times.

    Such a winner comes from an earlier spec, or from a dispatch that shares its rule.
    """
    winner, result = dispatch.winner, dispatch.result
    before_us, after_us = result.get("baseline_us"), result.get("best_us")
    if not (run.result and winner and default_us and before_us and after_us) or after_us == before_us:
        return None
    if any(stored.trial.config == winner and stored.trial.median_us for stored in dispatch.stored):
        return None
    trial = Trial(dispatch.name, winner, "ok", default_us * after_us / before_us)
    return StoredTrial(trial, run.id, run.result["elapsed_s"])


def _default_first(trials: Sequence[StoredTrial], run: int) -> list[StoredTrial]:
    """Move the default to the start. It is timed before any candidate, but only its latest timing is kept."""
    start_s = min((_elapsed_s(stored, run) for stored in trials if stored.trial.median_us), default=0)
    return [dataclasses.replace(s, elapsed_s=start_s) if s.trial.config == DEFAULT else s for s in trials]


def _progress(trials: Sequence[StoredTrial], run: int) -> list[tuple[float, float]]:
    """Return the default's time, and then the best so far, at each moment that it fell and at the last trial."""
    in_order = sorted(
        trials, key=lambda s: (_elapsed_s(s, run), s.trial.config != DEFAULT, s.trial.median_us or 0)
    )
    timed = [(_elapsed_s(s, run), s.trial.median_us) for s in in_order if s.trial.median_us]
    steps = timed[:1]
    for at_s, time_us in timed:
        if time_us < steps[-1][1]:
            steps.append((at_s, time_us))
    return [*steps, (timed[-1][0], steps[-1][1])] if steps else []


def _spread(times_us: Sequence[float]) -> dict[str, list[float]] | None:
    """Return a histogram whose bins are even on a logarithmic axis."""
    if not times_us:
        return None
    low, high = min(times_us) / 1.01, max(times_us) * 1.01
    edges = np.geomspace(low, high, min(2 * math.isqrt(len(times_us)) + 4, _MOST_BINS) + 1)
    return {"edges_us": edges.round(4).tolist(), "counts": np.histogram(times_us, edges)[0].tolist()}


def _failures(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Return each cause with its first trial as the example. Messages that differ only in numbers have one cause."""
    causes: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.status in FAILURE_WORDS:
            causes[trial.status, _NUMBER.sub("N", trial.message.partition("\n")[0])].append(trial)
    groups = sorted(causes.values(), key=lambda own: -len(own))
    rows = [_cause(g[0].status, len(g), g[0].message, g[0].config.text) for g in groups[:_MOST_CAUSES]]
    if rest := groups[_MOST_CAUSES:]:
        rows.append(_cause("others", sum(map(len, rest)), f"{len(rest)} rarer causes", ""))
    return rows


def _cause(status: str, count: int, message: str, config: str) -> dict[str, Any]:
    return {"status": status, "count": count, "message": message, "config": config}
