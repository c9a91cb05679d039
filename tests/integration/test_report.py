"""`specmgr report`: what it reads from the store, its exports, and its page in a browser."""

import csv
import io
import json
import random

import pytest

from specmgr.commands.report import report
from specmgr.commands.report.figures import as_dot, drawable, knob_effects, sample
from specmgr.core.errors import InputError
from specmgr.core.records import Config, Resources, Trial
from specmgr.store import Store, StoredTrial

from support.stored_runs import add_run, figures, from_fixture, rows_config, searched
from support.toys import replay_run, toy_task


def test_a_dispatch_is_summed_up(db):
    add_run(db, {"a": searched("a")})
    found = figures(db)
    (dispatch,) = found["dispatches"]
    assert (dispatch["before_us"], dispatch["after_us"], dispatch["default_us"]) == (102, 51, 100)
    assert dispatch["progress"] == [[1, 100], [4, 80], [5, 40], [9, 40]]
    assert sum(dispatch["spread"]["counts"]) == 12
    assert [(k["knob"], k["best_value"]) for k in dispatch["knobs"]] == [("workgroup[0]", "128")]
    tables = [found["configs"][dispatch[role]]["knobs"] for role in ("default", "winner")]
    assert [table["workgroup"] for table in tables] == ["[8, 64, 0]", "[128, 64, 0]"]
    causes = [(cause["status"], cause["count"]) for cause in dispatch["failures"]]
    assert causes == [("compile_error", 2), ("wrong_result", 1)]


def test_the_best_time_so_far_starts_from_a_default_that_was_timed_again_later(db):
    default = searched("a")[0]
    add_run(
        db,
        {"a": [Trial("a", rows_config(16), "ok", 900.0), Trial("a", rows_config(32), "ok", 60.0), default]},
    )
    assert figures(db)["dispatches"][0]["progress"][:2] == [[1, 100], [2, 60]]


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
    second = add_run(db, {"a": [Trial("a", rows_config(256), "ok", 30.0)]}, reused=16)
    fresh = add_run(db, {"a": searched("a")[:2]})

    def runs_of(**options):
        return [trial["run"] for trial in json.loads(report(db, format="json", **options))["trials"]]

    assert runs_of() == [fresh] * 2
    assert runs_of(run=first) == [first] * 16
    assert runs_of(run=second) == [first] * 16 + [second]
    resumed = figures(db, run=second)
    assert resumed["dispatches"][0]["progress"][:3] == [[0, 100], [0, 40], [1, 30]]
    assert not resumed["notes"]


def test_earlier_trials_of_another_version_of_a_generator_are_left_out(db):
    add_run(db, {"a": [Trial("a", rows_config(512), "ok", 1.0)]}, version="older")
    first = add_run(db, {"a": searched("a")})
    second = add_run(db, {"a": [Trial("a", rows_config(256), "ok", 30.0)]}, reused=16)
    assert [trial["run"] for trial in json.loads(report(db, format="json"))["trials"]] == [first] * 16 + [
        second
    ]


def test_a_run_leaves_out_the_stored_trials_of_a_generator_that_it_did_not_use(tmp_path, db):
    first = replay_run(tmp_path, [toy_task()], db=db)
    with Store(db) as store:
        key, kernel = store.runs()[0].dispatches[0]["key"], Config("{}", generator="triton")
        store.add(first.run, 1, [(key, key, Trial("", kernel, "ok", 1.0))], {"triton": "3"})
    again = replay_run(tmp_path, [toy_task()], db=db)
    listed = (json.loads(report(db, run=one.run, format="json"))["trials"] for one in (first, again))
    assert again.dispatches[0].reused
    assert [{trial["generator"] for trial in own} for own in listed] == [{"iree", "triton"}, {"iree"}]


def test_a_winner_that_ran_only_in_the_final_race_gets_a_dot_from_that(db):
    add_run(db, {"a": searched("a", timed=2)})
    (dispatch,) = figures(db)["dispatches"]
    [winner] = (dot for dot in dispatch["dots"] if dot["role"] == "winner")
    assert (winner["us"], winner["elapsed_s"], winner["raced"]) == (50, 12, True)
    assert dispatch["progress"][-1] == [12, 50]


@pytest.mark.parametrize("check", [{"unchecked": "it crashes"}, {"reason": "it crashes"}])
def test_a_spec_that_was_written_unchecked_is_not_called_ready(db, check):
    """Older releases gave only a reason."""
    add_run(db, {"a": searched("a")}, changes=check)
    standing = figures(db)["standing"]
    assert (standing["tone"], standing["headline"][:15]) == ("bad", "Do not use this")
    assert standing["text"].endswith("since it crashes")


def test_a_run_of_format_1_says_how_many_of_its_trials_later_runs_replaced(tmp_path):
    assert "replaced 2 of this run's trials" in figures(from_fixture(tmp_path, "1_timed"), run=2)["notes"][-1]


def test_a_killed_run_shows_what_its_search_found(db):
    add_run(db, {"a": searched("a"), "unreached": []}, ends=False)
    found = figures(db)
    assert "did not end" in found["standing"]["headline"]
    assert [(d["before_us"], d["after_us"]) for d in found["dispatches"]] == [(100, 40), (None, None)]
    assert not found["dispatches"][0]["winner"]


def test_the_page_does_not_grow_with_the_trials_but_the_export_has_them_all(db):
    add_run(db, {"a": searched("a", timed=5000)})
    (dispatch,) = figures(db)["dispatches"]
    assert dispatch["sampled"] and 150 <= len(dispatch["dots"]) <= 300
    assert sum(dispatch["spread"]["counts"]) == 5000
    assert len(json.loads(report(db, format="json"))["trials"]) == 5004


def test_a_sample_keeps_the_winner_and_both_ends_of_every_axis():
    chance = random.Random(0)

    def made_up(number):
        resources = Resources(chance.randrange(10_000), chance.randrange(10_000))
        status, time_us = ("ok", chance.uniform(1, 100)) if number % 5 else ("spills", None)
        return StoredTrial(Trial("a", rows_config(number), status, time_us, 1, resources), 1, chance.random())

    trials = drawable([made_up(number) for number in range(1, 2001)])
    winner = trials[777].trial.config.text
    kept = [as_dot(one, 1, "", winner) for one in sample(trials, winner, 30)]
    every = [as_dot(one, 1, "", winner) for one in trials]
    assert len(kept) <= 30 and [dot["config"] for dot in kept if dot["role"] == "winner"] == [winner]
    for axis in ("us", "elapsed_s", "registers", "spill_bytes"):
        for statuses in (["ok"], ["ok", "spills"]):
            drawn, whole = (
                [dot[axis] for dot in some if dot["status"] in statuses and dot[axis] is not None]
                for some in (kept, every)
            )
            assert (min(drawn), max(drawn)) == (min(whole), max(whole))


def test_names_stay_text_in_a_spreadsheet(db):
    risky, safe = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "1e5"], ['a,"b"\nc', "größe"]
    add_run(db, {name: searched(name, timed=1) for name in risky + safe})
    rows = list(csv.DictReader(io.StringIO(report(db, format="csv"), newline="")))
    assert [row["dispatch"] for row in rows[::5]] == [f"'{name}" for name in risky] + safe
    assert rows[4]["message"] == "'@=1+1 differs"
    assert (rows[0]["default"], rows[0]["config"]) == ("True", rows_config(8).text)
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
