"""The `report` command: write one stored run as a page to look at, or as a table of its trials."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path, PurePath
from string import Template
from typing import Any, Literal

from specmgr.commands.report.figures import FEWEST_TRIALS, config_texts, dots_for_each, summarize
from specmgr.commands.report.load import DispatchTrials, read_run
from specmgr.core.errors import require_choice
from specmgr.core.files import StrPath
from specmgr.core.records import DEFAULT
from specmgr.iree.configs import knob_tables
from specmgr.results import CheckBasis, check_words, short_names
from specmgr.store import Store, StoredRun, default_path


def report(
    db: StrPath | None = None, *, run: int | None = None, format: Literal["html", "csv", "json"] = "html"
) -> str:
    """Return a run as one self-contained HTML page, or its trials as CSV or JSON.

    `db` is by default the store that `tune` uses. `run` is a `TuneResult.run`, and by default the latest.
    """
    writers = {"html": to_html, "csv": to_csv, "json": to_json}
    require_choice("format", format, list(writers))
    with Store(Path(db or default_path()), read_only=True) as store:
        found, dispatches = read_run(store, run)
    return writers[format](found, dispatches)


_COLUMNS = (
    *("dispatch", "kind", "calls", "run", "elapsed_s", "default", "status", "median_us", "samples"),
    *(
        "registers",
        "spill_bytes",
        "shared_bytes",
        "compile_s",
        "device",
        "message",
        "knobs",
        "config",
        "generator",
    ),
)

# A spreadsheet takes text that starts like this for a formula, a number or a date.
_NOT_PLAIN_TEXT = re.compile(r"[=+\-@\s\d.']")


def to_json(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> str:
    trials = [dict(zip(_COLUMNS, row, strict=True)) for row in _rows(dispatches)]
    about = {"run": run.id, "started": run.started, "model": run.model, "setup": run.setup}
    return json.dumps(about | {"trials": trials}) + "\n"


def to_csv(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows(map(_cell, row) for row in _rows(dispatches))
    return text.getvalue()


def _rows(dispatches: Sequence[DispatchTrials]) -> Iterator[tuple[object, ...]]:
    for dispatch in dispatches:
        for stored in dispatch.stored:
            trial, used = stored.trial, stored.trial.resources
            is_default = trial.config == DEFAULT
            yield (
                *(dispatch.name, dispatch.kind, dispatch.calls, stored.run, stored.elapsed_s),
                *(is_default, trial.status, trial.median_us, trial.samples),
                *(used.registers, used.spill_bytes, used.shared_bytes),
                *(trial.compile_s, trial.device, trial.message, trial.config.knobs),
                dispatch.default_config if is_default else trial.config.text,
                trial.config.generator,
            )


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and _NOT_PLAIN_TEXT.match(value) else value


# Each script uses those before it.
_SCRIPTS = ("text.js", "charts.js", "roofline.js", "overview.js", "config.js", "detail.js", "page.js")


def to_html(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> str:
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    most_dots = dots_for_each(sum(len(dispatch.stored) > 1 for dispatch in dispatches))
    labels = short_names([dispatch.name for dispatch in dispatches])
    summaries = [summarize(d, run.id, most_dots) | {"label": labels[d.name]} for d in dispatches]
    data = {
        "id": run.id,
        "started": run.started,
        "title": PurePath(run.model).name,
        "model": run.model,
        "setup": run.setup,
        "peaks": run.peaks,
        "result": run.result and {key: value for key, value in run.result.items() if key != "dispatches"},
        "check": run.result and _check(run.result),
        "notes": _notes(run, dispatches),
        "fewest_for_knobs": FEWEST_TRIALS,
        "dispatches": summaries,
        "knob_tables": knob_tables(text for summary in summaries for text in config_texts(summary)),
    }
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        script="\n".join(map(_asset, _SCRIPTS)),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # No name can end the script.
    )


def _check(result: Mapping[str, Any]) -> str:
    basis = CheckBasis(**result["basis"]) if "basis" in result else None
    return check_words(result["model"].get("outputs_match"), basis)


def _notes(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> list[str]:
    if run.result is None:
        return ["This run did not end. Its times are the search's own, which no final race has confirmed."]
    notes = [f"Warning: {warning}" for warning in run.result["warnings"]]
    if run.result["interrupted"]:
        notes.append("This run was interrupted, so its search ended early.")
    if run.setup["device"] is None:
        notes.append("This run only compiled, so there are no times.")
    if gone := sum(max(sum(d.result["trials"].values()) - len(d.stored), 0) for d in dispatches):
        notes.append(f"Later runs have replaced {gone:,} of this run's trials, which are not shown.")
    return notes


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
