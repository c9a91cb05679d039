"""`specmgr report`: what it reads from the store, its exports, and its page in a browser."""

import csv
import dataclasses
import io
import json
import os
import random
import re
import shutil

import pytest
from models import matmul

from specmgr.bench import Timing
from specmgr.errors import InputError
from specmgr.records import DEFAULT, Resources, Trial
from specmgr.report import report
from specmgr.report.knobs import knob_effects
from specmgr.spaces.configs import gpu_config
from specmgr.store import Store
from specmgr.tune import tune
from specmgr.tuning.options import Options
from specmgr.tuning.result import DispatchResult, ModelResult, SearchResult, TuneResult

HOSTILE = "</script><img src=x onerror=alert(1)><b>&amp;%{x}$data"
SETUP = {
    "compiler": "3.14.0",
    "target": "gfx942",
    "arch": "gfx942",
    "flags": [],
    "device": "Test GPU",
    "timing": dataclasses.asdict(Timing()),
}


def config(rows, depth=1):
    tiles = {"workgroup": (rows, 64, 0), "reduction": (0, 0, depth)}
    return gpu_config({"pipeline": "TileAndFuse", "threads": 256, "subgroup_size": 64, **tiles})


def searched(name, timed=12):
    """The default takes 100 us, and the best candidate, which comes fourth, takes 40 us."""
    trials = [Trial(name, DEFAULT, "ok", 100.0, resources=Resources(64, 0))]
    for number in range(timed):
        rows, time_us = [(16, 200.0), (32, 120.0), (64, 80.0), (128, 40.0)][number % 4]
        resources = Resources(rows, 16 * (rows == 128))
        trials.append(Trial(name, config(rows, number + 1), "ok", time_us + number // 4 / 100, 9, resources))
    return [
        *trials,
        Trial(name, config(1), "compile_error", message="it uses 70000 bytes of shared memory"),
        Trial(name, config(2), "compile_error", message="it uses 90000 bytes of shared memory"),
        Trial(name, config(3), "wrong_result", message=f"@{name} differs"),
    ]


def add_run(db, trials, ends=True, reused=0, model="model.mlir"):
    """`trials` has a list for each dispatch's name. Each trial ends a second after the one before."""
    with Store(db) as store:
        listed = [
            {"name": n, "kind": "contraction", "calls": 3, "key": n, "default": config(8).text}
            for n in trials
        ]
        run = store.begin_run(model, SETUP, listed)
        rows = [(name, name, trial) for name, own in trials.items() for trial in own]
        for second, row in enumerate(rows[:8], 1):
            store.add(run, second, [row])
        store.add(run, 9, rows[8:])
        won = {"baseline_us": 102.0, "best_us": 51.0, "config": config(128, 4).text, "reused": reused}
        dispatches = tuple(
            DispatchResult(name, "contraction", 3, "improved", trials={"ok": len(own) + reused}, **won)
            for name, own in trials.items()
        )
        search, whole = SearchResult("guided", "guided"), ModelResult(400.0, 250.0, 1.59, "faster")
        result = TuneResult("spec.mlir", None, "gfx942", "Test GPU", 12.0, search, whole, dispatches)
        if ends:
            store.end_run(run, dataclasses.asdict(result))
    return run


def figures(db, **options):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', report(db, **options))[1])


@pytest.fixture
def db(tmp_path):
    return tmp_path / "trials.db"


def test_a_dispatch_is_summed_up(db):
    add_run(db, {"a": searched("a")})
    (dispatch,) = figures(db)["dispatches"]
    assert (dispatch["before_us"], dispatch["after_us"], dispatch["default_us"]) == (102, 51, 100)
    assert dispatch["progress"] == [[1, 100], [4, 80], [5, 40], [9, 40]]
    assert sum(dispatch["spread"]["counts"]) == 12
    assert [(k["knob"], k["best_value"]) for k in dispatch["knobs"]] == [("workgroup[0]", "128")]
    assert ["workgroup", [8, 64, 0], [128, 64, 0]] in dispatch["configs"]["knobs"]
    assert [failure[:2] for failure in dispatch["failures"]] == [["compile_error", 2], ["wrong_result", 1]]


def test_knobs_are_ranked_by_their_effect_and_not_by_how_many_values_they_have():
    chance = random.Random(0)
    points = [
        {"tile": (chance.choice([1, 2]), chance.randrange(50))} | ({"peel": 1} if n % 2 else {})
        for n in range(200)
    ]
    effects = knob_effects(
        [(knobs, 10 * knobs["tile"][0] * (1.5 if "peel" in knobs else 1)) for knobs in points]
    )
    assert [(e.knob, e.best_value) for e in effects[:2]] == [("tile[0]", "1"), ("peel", "unset")]
    assert effects[0].share > 0.6 and effects[1].share > 0.15 and effects[2].share < 0.1
    assert knob_effects([(knobs, 5.0) for knobs in points]) == []


def test_each_run_shows_the_trials_that_it_made_or_reused(db):
    first = add_run(db, {"a": searched("a")})
    second = add_run(db, {"a": [Trial("a", config(256), "ok", 30.0)]}, reused=16)
    fresh = add_run(db, {"a": searched("a")[:2]})

    def runs_of(**options):
        return [trial["run"] for trial in json.loads(report(db, format="json", **options))["trials"]]

    assert runs_of() == [fresh] * 2
    assert runs_of(run=first) == [first] * 14
    assert runs_of(run=second) == [first] * 14 + [second]
    resumed = figures(db, run=second)
    assert resumed["dispatches"][0]["progress"][:2] == [[0, 40], [1, 30]]
    assert "replaced 2 of this run's trials" in resumed["notes"][0]


def test_a_killed_run_shows_what_its_search_found(db):
    add_run(db, {"a": searched("a"), "unreached": []}, ends=False)
    found = figures(db)
    assert "did not end" in found["notes"][0]
    assert [(d["before_us"], d["after_us"]) for d in found["dispatches"]] == [(100, 40), (None, None)]
    assert not found["dispatches"][0]["configs"]["in_spec"]


def test_the_page_does_not_grow_with_the_trials_but_the_export_has_them_all(db):
    add_run(db, {"a": searched("a", timed=5000)})
    (dispatch,) = figures(db)["dispatches"]
    assert len(json.dumps(dispatch)) < 20_000
    assert {100, 40} <= {point[1] for point in dispatch["points"]} and max(
        p[1] for p in dispatch["points"]
    ) > 200
    assert sum(dispatch["spread"]["counts"]) == 5000
    assert len(json.loads(report(db, format="json"))["trials"]) == 5004


def test_names_stay_text_in_a_spreadsheet(db):
    risky, safe = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "1e5"], ['a,"b"\nc', "größe"]
    add_run(db, {name: searched(name, timed=1) for name in risky + safe})
    rows = list(csv.DictReader(io.StringIO(report(db, format="csv"), newline="")))
    assert [row["dispatch"] for row in rows[::5]] == [f"'{name}" for name in risky] + safe
    assert rows[4]["message"] == "'@=1+1 differs"
    assert (rows[0]["default"], rows[0]["config"]) == ("True", config(8).text)
    assert (rows[1]["median_us"], json.loads(rows[1]["knobs"])["workgroup"]) == ("200.0", [16, 64, 0])
    assert [
        trial["dispatch"] for trial in json.loads(report(db, format="json"))["trials"][::5]
    ] == risky + safe


def test_bad_input_is_named(db):
    with pytest.raises(InputError, match="there is no results store"):
        report(db)
    assert not db.exists()
    with Store(db), pytest.raises(InputError, match="has no runs"):
        report(db)
    add_run(db, {"a": []})
    with pytest.raises(InputError, match=r"has no run 7; its latest are 1 \(model.mlir\)"):
        report(db, run=7)
    with pytest.raises(InputError, match="no format 'pdf'"):
        report(db, format="pdf")


def test_the_command(db, tmp_path, monkeypatch):
    import typer
    from typer.testing import CliRunner

    from specmgr.cli.report import report as command

    app = typer.Typer()
    app.command()(command)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return CliRunner().invoke(app, ["--db", str(db), *arguments], catch_exceptions=False).stdout

    add_run(db, {"a": searched("a")}, model="first.mlir")
    add_run(db, {"b": searched("b")})
    assert run() == "" and (tmp_path / "report.html").read_text() == report(db)
    assert json.loads(run("--format", "json", "--run", "1"))["model"] == "first.mlir"
    assert run("-o", "trials.csv") == "" and (tmp_path / "trials.csv").read_text().startswith(
        "dispatch,kind,"
    )
    before = db.read_bytes()
    with pytest.raises(InputError, match="is also an input"):
        run("-o", str(db))
    assert db.read_bytes() == before


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    sync_api = pytest.importorskip("playwright.sync_api")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_api.sync_playwright() as playwright:
        as_root = os.geteuid() == 0  # Chromium's sandbox does not start then.
        yield playwright.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=not as_root)


@pytest.fixture
def open_page(browser, db, tmp_path):
    """Open the latest run with no network. The page must ask for nothing, and report no error."""
    complaints, file = [], tmp_path / "report.html"
    context = browser.new_context(offline=True)

    def opened(width=1300):
        file.write_text(report(db), encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("request", lambda request: request.url != file.as_uri() and complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield opened
    context.close()
    assert not complaints


def test_the_page_draws_everything_and_names_stay_text(db, open_page):
    add_run(db, {HOSTILE: searched(HOSTILE)}, model=HOSTILE.replace("/", ""))
    page = open_page()
    marks = {"model": 2, "progress": 11, "knobs": 1, "resources": 13}
    assert {chart: page.locator(f"#{chart} .overplot .point").count() for chart in marks} == marks
    assert page.locator("#spread .shapelayer path").count() == 1
    assert page.inner_text("#name") == HOSTILE and page.inner_text("h1") == HOSTILE.replace("/", "")
    assert page.text_content("#model .ytick text").startswith(HOSTILE[:41])
    assert page.locator("img").count() == 0
    assert re.search(r"1\.59.*306\.0\sµs → 153\.0\sµs", page.inner_text("#tiles"), re.DOTALL)
    assert all(fact in page.inner_text("#setup") for fact in ("Test GPU", "IREE 3.14.0", "do-bench"))
    assert page.locator("#configs .differs td:first-child").all_inner_texts() == ["reduction", "workgroup"]
    assert page.locator("#failures td:last-child").all_inner_texts()[1] == f"@{HOSTILE} differs"


def test_200_dispatches_on_a_narrow_screen(db, open_page):
    names = [f"main_dispatch_{number}_matmul_{'4096x' * 12}f16" for number in range(200)]
    add_run(db, {name: searched(name) for name in names})
    page = open_page(width=360)
    assert page.locator("#list a").count() == 200 and "190 smaller" in page.inner_text("#left-out")
    page.fill("#filter", "_137_")
    page.locator("#list a:visible").click()
    page.wait_for_selector(f"#name:text-is('{names[137]}')")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_a_real_run_that_only_compiled(db, tmp_path, open_page):
    (tmp_path / "mm.mlir").write_text(matmul())
    options = Options(
        target="gfx942", compile_only=True, trials=3, jobs=1, db=db, output=tmp_path / "spec.mlir"
    )
    (dispatch,) = tune(tmp_path / "mm.mlir", options).dispatches
    page = open_page()
    assert "only compiled" in page.inner_text("#notes") and page.inner_text("#name") == dispatch.name
    assert [chart for chart in ("model", "progress", "resources") if page.is_visible(f"#{chart}")] == [
        "resources"
    ]
    assert page.locator("#resources .overplot .point").count() == 3
