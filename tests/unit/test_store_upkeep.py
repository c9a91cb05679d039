"""`db list`, `db merge` and `db prune`."""

import contextlib
import datetime
import json
import shutil
import sqlite3

import pytest

from specmgr.api import InputError, SpecmgrError, db_list, db_merge, db_prune, report
from specmgr.core.records import Trial
from specmgr.iree.release import COMPILER_VERSION
from specmgr.store import Store

from support.stored_runs import add_run, from_fixture, rows_config, searched

TABLES = ("runs", "trials", "dispatches", "winners", "variants", "sizes")


def execute(path, sql, *values):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql, values).fetchall()


def contents(path):
    return {table: execute(path, f"SELECT * FROM {table}") for table in TABLES}


def whole_run(path, name, key=None, **options):
    """Add a run that has a row in every table. All start in the same second."""
    run = add_run(path, {key or name: searched(name)}, model=f"{name}.mlir", **options)
    execute(path, "UPDATE runs SET started = '2026-01-10T08:00:00+00:00' WHERE id = ?", run)
    execute(path, "INSERT OR IGNORE INTO dispatches VALUES (?, '', ?, 'contraction', '{}')", key or name, run)
    execute(path, "INSERT INTO winners VALUES (NULL, ?, ?, 'config', 'spec', 2, 1, 1)", run, name)
    [(variant,)] = execute(
        path, "INSERT INTO variants VALUES (NULL, ?, '[]', '{}', 'faster') RETURNING id", run
    )
    execute(path, "INSERT INTO sizes VALUES (NULL, ?, ?, 1, 2, 1)", variant, name)
    return run


@pytest.fixture
def theirs(tmp_path):
    for name in "bc":
        whole_run(tmp_path / "theirs.db", name)
    return tmp_path / "theirs.db"


def test_a_merge_adds_every_row_once_and_leaves_its_input_alone(db, theirs):
    whole_run(db, "a")
    before = theirs.read_bytes()
    [first] = db_merge([theirs], db).inputs
    assert (first.runs, first.trials, first.winners, first.known_runs) == (2, 32, 2, 0)
    merged = contents(db)
    owners = (
        "SELECT model, shapes FROM sizes JOIN variants ON variants.id = variant JOIN runs ON runs.id = run"
    )
    assert execute(db, owners) == [(f"{name}.mlir", name) for name in "abc"]
    assert execute(db, "SELECT key, run FROM dispatches") == [("a", 1), ("b", 2), ("c", 3)]
    assert [json.loads(row[0])["run"] for row in execute(db, "SELECT result FROM runs")[1:]] == [2, 3]
    times = [
        [trial["median_us"] for trial in json.loads(report(path, run=run, format="json"))["trials"]]
        for path, run in ((db, 3), (theirs, 2))
    ]
    assert times[0] == times[1] and len(times[0]) == 16
    assert [(one.runs, one.trials, one.known_runs) for one in db_merge([theirs] * 2, db).inputs] == [
        (0, 0, 2)
    ] * 2
    assert contents(db) == merged and theirs.read_bytes() == before


def test_stores_that_are_merged_into_each_other_stop_growing(db, theirs):
    whole_run(db, "a")
    for _ in range(2):
        db_merge([theirs], db)
        db_merge([db], theirs)
    for path in (db, theirs):
        assert [len(rows) for rows in contents(path).values()] == [3, 48, 3, 3, 3, 3]


def test_a_run_that_was_merged_while_under_way_is_completed_later(db, tmp_path):
    whole_run(theirs := tmp_path / "theirs.db", "a")
    for kept in (0, 5):
        shutil.copy(theirs, early := tmp_path / "early.db")
        execute(early, "DELETE FROM trials WHERE id > ?", kept)
        for statement in ("UPDATE runs SET result = NULL", "DELETE FROM winners", "DELETE FROM sizes"):
            execute(early, statement)
        db_merge([early], db)
        assert [(run.trials, run.ended) for run in db_list(db).runs] == [(kept, False)]
    db_merge([theirs, early], db)
    assert db_list(db).runs == db_list(theirs).runs and len(contents(db)["sizes"]) == 1


@pytest.mark.parametrize("ends", [False, True])
def test_different_runs_of_the_same_second_stay_apart(db, tmp_path, ends):
    whole_run(db, "a", ends=ends)
    whole_run(theirs := tmp_path / "theirs.db", "a", key="other", ends=ends)
    for _ in range(2):
        db_merge([theirs], db)
        assert [run.trials for run in db_list(db).runs] == [16, 16]


def test_a_store_of_the_first_format_merges_and_stays_as_it_is(tmp_path):
    old = from_fixture(tmp_path, "1_timed")
    before, merged = old.read_bytes(), tmp_path / "new/merged.db"
    assert [one.runs for one in db_merge([old, old], merged).inputs] == [3, 0]
    assert report(merged, format="json") == report(old, format="json") and old.read_bytes() == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no results store at"),
        (lambda path: path.write_text("some notes\n" * 100), "damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 99"), "newer specmgr"),
        (lambda path: execute(path, "UPDATE runs SET result = '{'"), "damaged"),
        (lambda path: execute(path, "UPDATE runs SET setup = '[1'"), "damaged"),
        (lambda path: execute(path, "DROP TABLE sizes"), "no such table"),
    ],
)
def test_one_bad_input_keeps_all_out(db, theirs, tmp_path, spoil, message):
    whole_run(db, "a")
    whole_run(bad := tmp_path / "bad.db", "d")
    spoil(bad)
    before = contents(db)
    with pytest.raises(SpecmgrError, match=message) as raised:
        db_merge([theirs, bad], db)
    assert "bad.db" in str(raised.value) and contents(db) == before


def test_a_store_is_not_merged_into_itself(theirs):
    with pytest.raises(InputError, match="also an input"):
        db_merge([theirs], theirs)


def test_a_merged_trial_does_not_pass_for_later_than_ours(db, tmp_path):
    for path, status in ((db, "ok"), (tmp_path / "theirs.db", "crash")):
        add_run(path, {"a": [Trial("a", rows_config(64), status)]})
    execute(path, "UPDATE runs SET started = '2020-01-01T00:00:00+00:00'")
    db_merge([path], db)
    with Store(db) as store:
        assert [found.trial.status for found in store.trials("a", "a")] == ["crash", "ok"]


def test_list_describes_each_run(db):
    whole_run(db, "a")
    add_run(db, {"b": searched("b", timed=2)}, ends=False)
    found = [
        (run.run, run.device, run.trials, run.winners, run.speedup, run.ended) for run in db_list(db).runs
    ]
    assert found == [(1, "Test GPU", 16, 1, 1.59, True), (2, "Test GPU", 6, 0, None, False)]


@pytest.mark.parametrize("command", [db_list, lambda db: db_prune(db, runs=[1])])
def test_a_missing_store_is_not_created(db, command):
    with pytest.raises(InputError, match="no results store"):
        command(db)
    assert not db.exists()


def test_prune_removes_only_the_runs_of_older_compilers(db):
    for number, version in enumerate(["3.9.0", "3.12.0rc20260101", COMPILER_VERSION, "3.100.0", "source"]):
        run = whole_run(db, f"m{number}", key="shared" if number in (0, 2) else None)
        execute(db, "UPDATE runs SET setup = json_set(setup, '$.compiler', ?) WHERE id = ?", version, run)
    before = db.read_bytes()
    with pytest.raises(InputError, match="nothing was removed; choose"):
        db_prune(db)
    assert [run.run for run in db_prune(db, older_compilers=True, dry_run=True).removed] == [1, 2]
    assert db.read_bytes() == before
    result = db_prune(db, older_compilers=True)
    assert [run.run for run in db_list(db).runs] == [3, 4, 5]
    assert result.freed_bytes == len(before) - db.stat().st_size > 0
    assert [len(rows) for rows in contents(db).values()] == [3, 48, 3, 3, 3, 3]
    assert execute(db, "SELECT run FROM dispatches WHERE key = 'shared'") == [(3,)]
    assert execute(db, "PRAGMA foreign_key_check") == [] and db_prune(db, older_compilers=True).removed == ()


def test_prune_takes_runs_by_number_and_by_day(db):
    for name in "abc":
        whole_run(db, name)
    execute(db, "UPDATE runs SET started = '2026-01-09T23:59:59+00:00' WHERE id = 1")
    with pytest.raises(InputError, match="no run 7"):
        db_prune(db, runs=[2, 7])
    db_prune(db, runs=[3], before=datetime.date(2026, 1, 10))
    assert [run.run for run in db_list(db).runs] == [2]
