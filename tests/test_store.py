import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from models import matmul
from test_tune import KERNEL

from specmgr.api import Timing
from specmgr.compiler import COMPILER_VERSION
from specmgr.errors import InputError
from specmgr.evaluate.builder import LocalBuilder
from specmgr.records import DEFAULT, Annotation, Config, Resources, Trial
from specmgr.store import VERSION, Store, default_path

FIXTURES = Path(__file__).parent / "stores"
CONFIG = Config(
    "info'); DROP TABLE trials; --",
    (Annotation(1, "lowering_config", "é"),),
    {"workgroup": (64, 0), "pipeline": "P"},
)
TRIAL = Trial("name", CONFIG, "ok", 12.5, 23, Resources(96, 8, 1024), "", 0.4, "hip:0")


def from_fixture(tmp_path, version=1):
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as connection:
        connection.executescript((FIXTURES / f"format{version}.sql").read_text())
    return tmp_path / "trials.db"


def test_a_trial_comes_back_whole(tmp_path):
    with Store(tmp_path / "new/folder/db") as store:
        store.add(store.begin_run("model", {}, []), 1.5, [("key", "family", TRIAL)])
    with Store(tmp_path / "new/folder/db") as store:
        [found] = store.trials("key", "name")
        assert (found.trial, found.trial.config.knobs, found.elapsed_s) == (TRIAL, CONFIG.knobs, 1.5)
        assert store.winners("family", 3) == [CONFIG.knobs] and store.trials("other", "name") == []


@pytest.mark.parametrize("version", range(1, VERSION + 1))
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


@pytest.mark.skipif(COMPILER_VERSION not in (FIXTURES / "format1.sql").read_text(), reason="another compiler")
def test_the_keys_of_the_first_format_still_find_their_trials(run_tune, tmp_path):
    from_fixture(tmp_path)
    assert run_tune(matmul(), compile_only=True, trials=3).dispatches[0].reused == 3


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
            run = store.begin_run("model", {}, [])
            for index in range(20):
                store.add(
                    run, 0, [("key", "family", Trial("name", Config(f"{number // 2} {index}"), "compiled"))]
                )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
    with Store(tmp_path / "db") as store:
        assert (len(store.runs()), len(store.trials("key", "name"))) == (4, 40)


def test_the_store_is_in_the_user_s_cache(tmp_path):
    assert default_path() == tmp_path / "cache/specmgr/trials.db"


def test_a_second_run_compiles_no_loser_again_and_races_afresh(hip, run_tune, monkeypatch):
    first = run_tune(KERNEL, trials=8)
    hip.set(devices="gfx942,Double,2")
    built, build = [], LocalBuilder.build
    monkeypatch.setattr(LocalBuilder, "build", lambda self, *job: built.append(job) or build(self, *job))
    [again] = run_tune(KERNEL.replace("@main", "@renamed"), name="other.mlir", trials=8).dispatches
    assert again.reused == 8 and again.best_us == pytest.approx(2 * first.dispatches[0].best_us)
    finals = [final for candidate, final in built if "probe" not in candidate.dispatch.name]
    assert 2 <= len(finals) <= 4 and all(finals)


def test_a_search_that_stopped_by_itself_stays_finished(hip, run_tune, monkeypatch):
    monkeypatch.setattr("specmgr.search.schedule._LONGEST_PATIENCE", 4)
    monkeypatch.setattr("specmgr.search.schedule._SHORTEST_PATIENCE", 4)
    first, second = (run_tune(KERNEL, search="guided", trials=None).dispatches[0] for _ in range(2))
    assert second.reused == sum(second.trials.values()) == sum(first.trials.values()) < 30


def test_nothing_is_reused_that_could_have_turned_out_otherwise(hip, run_tune):
    def reused(text=KERNEL, **options):
        return run_tune(text, trials=1, **options).dispatches[0].reused

    assert [reused(), reused(), reused(fresh=True)] == [0, 1, 0]
    assert reused(timing=Timing(flush="l2")) == reused(compiler_flags=["--iree-rocm-waves-per-eu=2"]) == 0
    hip.set(devices="gfx942,Another Product,1")
    assert reused() == 0


def test_a_trial_that_ran_into_a_limit_is_tried_again_under_a_wider_one(hip, run_tune):
    hip.set(kernels="-256,hang")
    first = run_tune(KERNEL, trials=3, run_timeout_s=0.5).dispatches[0]
    hip.set(kernels="")
    again = run_tune(KERNEL, trials=3).dispatches[0]
    assert first.trials["run_timeout"] == 3 - again.reused > 0 and "run_timeout" not in again.trials
