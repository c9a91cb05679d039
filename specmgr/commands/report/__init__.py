"""The `report` command: write one stored run as a page to look at, or as a table of its trials."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any, Literal

from specmgr.commands.report import standing
from specmgr.commands.report.configs import describe_configs
from specmgr.commands.report.figures import FEWEST_TRIALS, DispatchTrials, config_texts, summarize
from specmgr.core.errors import InputError, require_choice
from specmgr.core.files import StrPath
from specmgr.core.privacy import without_homes
from specmgr.core.records import DEFAULT, FAILURE_WORDS, REJECTIONS, TRITON
from specmgr.generators.triton.rule import kernel_source
from specmgr.results import short_names
from specmgr.store import Store, StoredRun, StoredTrial, StoredWinner, default_path, latest_trials
from specmgr.store.cache import calibrated

# The columns of the CSV file and the keys of the JSON, each with its value for a dispatch and one of its trials.
_COLUMNS: Mapping[str, Callable[[DispatchTrials, StoredTrial], object]] = {
    "dispatch": lambda d, s: d.name,
    "kind": lambda d, s: d.kind,
    "calls": lambda d, s: d.calls,
    "run": lambda d, s: s.run,
    "elapsed_s": lambda d, s: s.elapsed_s,
    "default": lambda d, s: s.trial.config == DEFAULT,
    "status": lambda d, s: s.trial.status,
    "median_us": lambda d, s: s.trial.median_us,
    "samples": lambda d, s: s.trial.samples,
    "registers": lambda d, s: s.trial.resources.registers,
    "spill_bytes": lambda d, s: s.trial.resources.spill_bytes,
    "shared_bytes": lambda d, s: s.trial.resources.shared_bytes,
    "compile_s": lambda d, s: s.trial.compile_s,
    "device": lambda d, s: s.trial.device,
    "message": lambda d, s: s.trial.message,
    "knobs": lambda d, s: s.trial.config.knobs,
    "config": lambda d, s: d.default_config if s.trial.config == DEFAULT else s.trial.config.text,
    "generator": lambda d, s: s.trial.config.generator,
}
_RUNS_LISTED = 5
# The dispatches share the dots of a page evenly, within these bounds for each.
_MOST_DOTS_ON_A_PAGE = 8_000
_FEWEST_DOTS, _MOST_DOTS = 30, 300
# A spreadsheet takes text that starts like this for a formula, a number or a date.
_NOT_PLAIN_TEXT = re.compile(r"[=+\-@\s\d.']")
# Each script uses those before it.
_SCRIPTS = (
    "text.js",
    "charts.js",
    "roofline.js",
    "overview.js",
    "tables.js",
    "config.js",
    "detail.js",
    "page.js",
)


def report(
    db: StrPath | None = None, *, run: int | None = None, format: Literal["html", "csv", "json"] = "html"
) -> str:
    """Return a run as one self-contained HTML page, or its trials as CSV or JSON.

    `db` is by default the store that `tune` uses. `run` is a `TuneResult.run`, and by default the latest.
    """
    writers = {"html": _to_html, "csv": _to_csv, "json": _to_json}
    require_choice("format", format, list(writers))
    with Store(Path(db or default_path()), read_only=True) as store:
        found, dispatches = _read_run(store, run)
    return writers[format](found, dispatches)


def _read_run(store: Store, number: int | None) -> tuple[StoredRun, list[DispatchTrials]]:
    """Return a run, and each of its dispatches with the trials that the run made or reused."""
    run = _choose_run(store, number)
    results = {result["name"]: result for result in run.result["dispatches"]} if run.result else {}
    winners, dispatches = defaultdict[str, list[StoredWinner]](list), []
    for won in store.confirmed([d.get(key, "") for d in run.dispatches for key in ("key", "repaired_key")]):
        if won.run < run.id:
            winners[won.dispatch_key].append(won)
    for listed in run.dispatches:
        name, result = listed["name"], results.get(listed["name"], {})
        reuses = result.get("reused", True)  # A run that did not end does not say, and most runs do.
        repaired, plain = (
            _seen_trials(store, run, listed, which, reuses) for which in ("repaired_key", "key")
        )
        key = listed.get("repaired_key" if repaired else "key", "")
        # Show what the run saw: earlier runs' times as their races corrected them, and its own uncorrected.
        stored = latest_trials(calibrated(repaired or plain, winners[key]))
        dispatch = DispatchTrials(name, listed["kind"], listed["calls"], listed["default"], result, stored)
        if (winner := dispatch.winner) and winner.generator == TRITON:
            dispatch = replace(dispatch, kernel=kernel_source(store.winning_spec(key, winner, run.id) or ""))
        dispatches.append(dispatch)
    return run, dispatches


def _seen_trials(
    store: Store, run: StoredRun, listed: Mapping[str, Any], which: str, reuses: bool
) -> list[StoredTrial]:
    """Return a run's own trials under one of a dispatch's keys, and the earlier ones of its generators' versions."""
    keys = (listed.get(f"format_1_{which}", ""), listed.get(which, ""))
    stored = [found for key in keys for found in store.trials(key, listed["name"]) if found.run <= run.id]
    # Where a run did not record the versions, they are taken to be those of the latest trials.
    versions = listed.get("versions") or {s.trial.config.generator: s.generator_version for s in stored}
    return [
        found
        for found in stored
        if found.run == run.id
        or (reuses and found.generator_version == versions.get(found.trial.config.generator))
    ]


def _choose_run(store: Store, number: int | None) -> StoredRun:
    runs = store.runs()
    if not runs:
        raise InputError(f"the results store {store.path} has no runs; run `specmgr tune` first")
    if number is None:
        return runs[-1]
    for run in runs:
        if run.id == number:
            return run
    latest = ", ".join(f"{run.id} ({run.model})" for run in runs[-_RUNS_LISTED:])
    raise InputError(f"the results store {store.path} has no run {number}; its latest are {latest}")


def _to_json(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> str:
    about = {"run": run.id, "started": run.started, "model": run.model, "setup": run.setup}
    return json.dumps(without_homes(about | {"trials": list(_rows(dispatches))})) + "\n"


def _to_csv(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows(map(_cell, row.values()) for row in without_homes(list(_rows(dispatches))))
    return text.getvalue()


def _rows(dispatches: Sequence[DispatchTrials]) -> Iterator[dict[str, object]]:
    for dispatch in dispatches:
        for stored in dispatch.stored:
            yield {column: value(dispatch, stored) for column, value in _COLUMNS.items()}


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and _NOT_PLAIN_TEXT.match(value) else value


def _to_html(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> str:
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    charts = sum(len(dispatch.stored) > 1 for dispatch in dispatches)
    most_dots = min(max(_MOST_DOTS_ON_A_PAGE // max(charts, 1), _FEWEST_DOTS), _MOST_DOTS)
    labels = short_names([dispatch.name for dispatch in dispatches])
    summaries = [summarize(d, run, most_dots) | {"label": labels[d.name]} for d in dispatches]
    data = {
        "id": run.id,
        "started": run.started,
        "title": standing.title(run),
        "model": run.model,
        "setup": run.setup,
        "peaks": run.peaks,
        "result": run.result and {key: value for key, value in run.result.items() if key != "dispatches"},
        "standing": asdict(standing.standing(run)),
        "check": run.result and standing.check(run.result),
        "notes": list(standing.notes(run, dispatches)),
        "failure_words": FAILURE_WORDS,
        "rejections": REJECTIONS,
        "fewest_for_knobs": FEWEST_TRIALS,
        "dispatches": summaries,
        "configs": describe_configs(dispatches, {text for one in summaries for text in config_texts(one)}),
    }
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        script="\n".join(map(_asset, _SCRIPTS)),
        # With no `<`, no name can end the script.
        data=json.dumps(without_homes(data), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
