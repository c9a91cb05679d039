"""Reduce a dispatch's trials to the figures that the page draws, which stay few however many trials there are."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from specmgr.database.store import StoredTrial
from specmgr.records import DEFAULT, Trial
from specmgr.report import dots
from specmgr.report.knobs import knob_effects
from specmgr.report.load import DispatchTrials
from specmgr.results import origin_label

_MOST_BINS = 40
_MOST_KNOBS = 8
_MOST_CAUSES = 12
_NO_FAILURE = ("ok", "compiled", "duplicate")
_NUMBER = re.compile(r"-?\b(0x[\da-f]+|\d+(\.\d+)?(e[-+]?\d+)?)\b")
# The result of a run that an older release stored lacks some of these.
_FROM_RESULT = (
    *("reason", "kept_from", "space_size", "interval"),
    *("floor_us", "flops", "moved_bytes", "source", "node"),
)


def summarize(dispatch: DispatchTrials, run: int, most_dots: int) -> dict[str, Any]:
    result, trials = dispatch.result, [stored.trial for stored in dispatch.stored]
    timed = [(trial, trial.median_us) for trial in trials if trial.median_us]
    candidates = [(trial, time_us) for trial, time_us in timed if trial.config != DEFAULT]
    default_us = next((time_us for trial, time_us in timed if trial.config == DEFAULT), None)
    before_us = result.get("baseline_us") or default_us
    # With no result there was no final race, so the search's own figures are all that there is.
    after_us = result.get("best_us") if result else min((time_us for _, time_us in timed), default=None)
    effects = knob_effects([(trial.config.knobs, time_us) for trial, time_us in candidates])
    winner, weights, drawable = (
        result.get("config"),
        result.get("weights", ()),
        dots.drawable(dispatch.stored),
    )
    sample = dots.sample(drawable, winner, most_dots)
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
        "reused": sum(stored.run != run for stored in dispatch.stored),
        "progress": _progress(dispatch.stored, run),
        "dots": [dots.as_dot(stored, run, dispatch.default_config, winner) for stored in sample],
        "sampled": len(sample) < len(drawable),
        "spread": _spread([time_us for _, time_us in candidates]),
        "knobs": [dataclasses.asdict(effect) for effect in effects[:_MOST_KNOBS]],
        "default": dispatch.default_config,
        "winner": winner,
        "failures": _failures(trials),
    }


def config_texts(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield every config that the page can show for a dispatch."""
    others = (one["config"] for one in (*summary["dots"], *summary["failures"]))
    return filter(None, (summary["default"], summary["winner"], *others))


def _progress(trials: Sequence[StoredTrial], run: int) -> list[tuple[float, float]]:
    """Return the best time so far, at each moment that it fell, and at the last trial."""
    timed = sorted((dots.elapsed_s(s, run), s.trial.median_us) for s in trials if s.trial.median_us)
    # The default is timed before any candidate, but only its latest timing is kept, and --pipeline times it twice.
    defaults = [(timed[0][0], us) for s in trials if s.trial.config == DEFAULT and (us := s.trial.median_us)]
    steps = sorted([*defaults, *timed])[:1]
    for elapsed_s, time_us in timed:
        if time_us < steps[-1][1]:
            steps.append((elapsed_s, time_us))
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
        if trial.status not in _NO_FAILURE:
            causes[trial.status, _NUMBER.sub("N", trial.message.partition("\n")[0])].append(trial)
    groups = sorted(causes.values(), key=lambda own: -len(own))
    rows = [
        _cause(own[0].status, len(own), own[0].message, own[0].config.text) for own in groups[:_MOST_CAUSES]
    ]
    if rest := groups[_MOST_CAUSES:]:
        rows.append(_cause("others", sum(map(len, rest)), f"{len(rest)} rarer causes", ""))
    return rows


def _cause(status: str, count: int, message: str, config: str) -> dict[str, Any]:
    return {"status": status, "count": count, "message": message, "config": config}
