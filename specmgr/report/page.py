"""Put the page together: its markup, style and scripts, the plotting library, and one run's figures."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import PurePath
from string import Template
from typing import Any

from specmgr.compiler.knob_table import knob_tables
from specmgr.database.store import StoredRun
from specmgr.report.dots import dots_for_each
from specmgr.report.figures import config_texts, summarize
from specmgr.report.knobs import FEWEST_TRIALS
from specmgr.report.load import DispatchTrials
from specmgr.results import CheckBasis, check_words, short_names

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
