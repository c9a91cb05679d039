import contextlib
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from specmgr.commands.report import report
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import write_atomically
from specmgr.core.records import DEFAULT, Config, Resources, Trial
from specmgr.store import Store, default_path
from specmgr.store.schema import MIGRATIONS, VERSION

from support.paths import ROOT
from support.stored_runs import from_fixture

CONFIG = Config("info'); DROP TABLE trials; --\né", {"workgroup": (64, 0), "pipeline": "P"}, "toy")
TRIAL = Trial("name", CONFIG, "ok", 12.5, 23, Resources(96, 8, 1024), "", 0.4, "hip:0")


def test_a_trial_comes_back_whole(tmp_path):
    with Store(tmp_path / "new/folder/db") as store:
        store.add(store.begin_run("model", {}), 1.5, [("key", "family", TRIAL)], {"toy": "7"})
    with Store(tmp_path / "new/folder/db") as store:
        [found] = store.trials("key", "name")
        assert (found.trial, found.trial.config.knobs, found.elapsed_s) == (TRIAL, CONFIG.knobs, 1.5)
        assert found.generator_version == "7" and not store.leaders("key", "iree", 3)
        assert store.leaders("key", "toy", 3) == [CONFIG.knobs] and store.trials("other", "name") == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_of_every_released_format_opens_whole(tmp_path, version):
    with Store(from_fixture(tmp_path, version)) as store:
        [run] = store.runs()
        trials = [found.trial for found in store.trials(run.dispatches[0]["key"], "name")]
    assert (run.setup["target"], run.result["dispatches"][0]["trials"]) == (
        "gfx942",
        {"compiled": 2, "duplicate": 1},
    )
    assert trials[0].config == DEFAULT and len(trials) == 3
    assert all(trial.config.knobs["workgroup"] and trial.resources.registers for trial in trials[1:])


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return list(db.iterdump())


def columns(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        names = [name for (name,) in db.execute("SELECT name FROM sqlite_master ORDER BY name")]
        return {name: db.execute(f"PRAGMA table_info({name})").fetchall() for name in names}


@pytest.mark.parametrize("version", [1, 2])
def test_a_migrated_store_gives_every_report_that_its_release_gave_and_a_copy_is_kept(tmp_path, version):
    """The release made the store in a few runs, each of which reused the last, and exported each run."""
    path = from_fixture(tmp_path, f"{version}_timed")
    released, before = (ROOT / f"tests/stores/format{version}_timed.jsonl").read_text(), path.read_bytes()
    rows = dump(path)

    def exports():
        runs = range(1, len(released.splitlines()) + 1)
        return "".join(report(path, run=run, format="json") for run in runs).replace(
            ', "generator": "iree"', ""
        )

    assert exports() == released and path.read_bytes() == before
    Store(path).close()
    Store(tmp_path / "new.db").close()
    assert exports() == released and columns(path) == columns(tmp_path / "new.db")
    assert dump(tmp_path / f"trials.db.format{version}") == rows != dump(path)


def test_a_migration_that_fails_leaves_the_store_as_it_was(tmp_path, monkeypatch):
    path = from_fixture(tmp_path, "1_timed")
    before = path.read_bytes()
    monkeypatch.setitem(MIGRATIONS, 1, (*MIGRATIONS[1][:-1], "SELECT * FROM absent"))
    with pytest.raises(SpecmgrError, match="no such table"):
        Store(path)
    assert path.read_bytes() == before


def test_several_runs_may_migrate_one_store_at_once(tmp_path):
    path = from_fixture(tmp_path, "1_timed")

    def count_runs(_):
        with Store(path) as store:
            return len(store.runs())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_runs, range(4))) == [3] * 4


def newer(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {VERSION + 1}")


def foreign(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA application_id = 0")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (newer, "newer specmgr"),
        (foreign, "not a specmgr results store"),
        (lambda path: path.write_text("some notes\n" * 100), "damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:8192] + b"\xff" * (path.stat().st_size - 8192)),
            "damaged",
        ),
    ],
)
def test_a_store_that_cannot_be_read_is_not_touched(tmp_path, spoil, message):
    spoil(path := from_fixture(tmp_path))
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"{message}.*--db"):
        Store(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_several_runs_may_create_and_share_one_store(tmp_path):
    def run(number):
        with Store(tmp_path / "db") as store:
            run = store.begin_run("model", {})
            for index in range(20):
                store.add(
                    run,
                    0,
                    [("key", "family", Trial("name", Config(f"{number // 2} {index}"), "compiled"))],
                    {},
                )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
    with Store(tmp_path / "db") as store:
        assert (len(store.runs()), len(store.trials("key", "name"))) == (4, 80)


def test_the_store_is_in_the_user_s_cache(tmp_path):
    assert default_path() == tmp_path / "cache/specmgr/trials.db"


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(28, os.strerror(28))

    (path := tmp_path / "spec.mlir").write_text("earlier")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(SpecmgrError, match="No space left"):
        write_atomically(path, "later")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
