"""Whole runs, from the plan to the written spec, on recorded times."""

import contextlib
import dataclasses
import itertools
import json
import sqlite3
import threading
from pathlib import Path

import pytest

from specmgr.commands.report import report
from specmgr.core.records import DEFAULT
from specmgr.measure.records import Failure
from specmgr.measure.replay import Recorded, ReplayBuilder, ReplayCompiler, ReplayRunner
from specmgr.store import Store
from specmgr.tuning.confirm import Confirmer

from support.toys import CHIP, DEFAULT_US, GRID, WRONG, replay_run, toy_dispatch, toy_recording, toy_task


def test_a_run_writes_the_best_config_that_it_tried_and_sums_up_every_dispatch(tmp_path):
    tasks = [toy_task(toy_dispatch("a", calls=2)), toy_task(toy_dispatch("b"), tilings=GRID[:4])]
    result = replay_run(tmp_path, tasks, skipped=[toy_dispatch("c")])
    a, b, c = result.dispatches
    with Store(tmp_path / "trials.db") as store:
        [run] = store.runs()
        stored = [found.trial for found in store.trials(run.dispatches[0]["key"], "a")]
    best = min(stored, key=lambda trial: trial.median_us)
    assert (a.outcome, a.best_us, a.config, a.trials) == (
        "improved",
        best.median_us,
        best.config.text,
        {"ok": 12},
    )
    assert (b.outcome, b.trials, b.space_size) == ("improved", {"ok": 5}, 5)
    assert (c.outcome, c.reason, c.baseline_us) == ("skipped", "it is a toy", DEFAULT_US)
    assert (result.model.baseline_us, result.model.tuned_us) == (400, 2 * a.best_us + b.best_us + DEFAULT_US)
    assert a.config in Path(result.spec).read_text() and run.result["spec"] == result.spec


def test_when_nothing_beats_the_default_the_old_file_stays(tmp_path):
    (tmp_path / "spec.mlir").write_text("earlier")
    result = replay_run(tmp_path, [toy_task()], lambda *_: Recorded([50.0]))
    assert (result.spec, result.dispatches[0].reason) == (None, "nothing clearly beat the default")
    assert (tmp_path / "spec.mlir").read_text() == "earlier"


def test_a_stopped_run_writes_its_best_so_far_and_keeps_the_file_that_was_there(tmp_path):
    (tmp_path / "spec.mlir").write_text("earlier")
    stop, builds = threading.Event(), itertools.count()

    def recording(dispatch, config):
        if next(builds) == 20:
            stop.set()
        return toy_recording(dispatch, config)

    result = replay_run(tmp_path, [toy_task()], recording, run={"stop": stop}, trials=None)
    assert result.interrupted and sum(result.dispatches[0].trials.values()) < 30
    assert (
        "@match_a" in Path(result.spec).read_text()
        and (tmp_path / "spec.old/1/spec.mlir").read_text() == "earlier"
    )


def test_a_wrong_default_is_repaired_and_the_search_starts_again(tmp_path):
    def recording(dispatch, config):
        return (
            WRONG
            if config == DEFAULT and not dispatch.baseline.is_repair
            else toy_recording(dispatch, config)
        )

    result = replay_run(tmp_path, [toy_task()], recording)
    [dispatch] = result.dispatches
    assert (dispatch.outcome, dispatch.trials) == ("improved", {"ok": 12})
    assert "MISCOMPILES" in dispatch.reason
    assert '| {"repair": true}' in Path(result.spec).read_text() and "DO NOT COMPILE" in result.warnings[0]


def test_a_hurried_run_has_its_rules_on_disk_before_the_whole_model_is_checked(tmp_path):
    hurry, on_disk = threading.Event(), []

    def on_progress(progress):
        if progress.trials > 5:
            hurry.set()
        if progress.phase == "proving":
            on_disk.append((tmp_path / "spec.mlir.partial").read_text())

    result = replay_run(tmp_path, [toy_task()], run={"hurry": hurry, "on_progress": on_progress}, trials=None)
    assert result.interrupted and on_disk == [Path(result.spec).read_text()]
    assert not (tmp_path / "spec.mlir.partial").exists()


def test_a_run_that_may_go_unchecked_fails_only_if_every_default_does(tmp_path):
    def run(broken):
        def recording(dispatch, config):
            crashes = dispatch.name in broken
            return Recorded(failure=Failure("crash", "no")) if crashes else toy_recording(dispatch, config)

        tasks = [toy_task(toy_dispatch(name)) for name in "ab"]
        return replay_run(tmp_path, tasks, recording, fresh=True, allow=["unchecked"])

    assert [run(broken).failed for broken in ("ab", "a")] == [True, False]


def test_a_default_that_crashes_the_model_is_repaired(tmp_path):
    def recording(dispatch, config):
        crashes = config == DEFAULT and not dispatch.baseline.is_repair
        return Recorded(failure=Failure("crash", "no")) if crashes else toy_recording(dispatch, config)

    result = replay_run(tmp_path, [toy_task()], recording)
    assert result.spec and not result.model.unchecked and "crashed" in result.dispatches[0].reason


@pytest.mark.parametrize(
    ("status", "slow_s"), [("compile_error", 60), ("compile_timeout", 0.01), ("compile_timeout", 0)]
)
def test_a_default_that_never_compiles_is_repaired_and_its_model_is_not_waited_for(
    tmp_path, monkeypatch, status, slow_s
):
    aborted = threading.Event()

    class Hanging(ReplayCompiler):
        def build(self, spec, *arguments):
            if spec is None:
                assert aborted.wait(20)
            return super().build(spec, *arguments)

        def abort(self, stop):
            aborted.set()

    def recording(dispatch, config):
        failure = Failure(status, "no answer")
        is_broken = config == DEFAULT and not dispatch.baseline.is_repair
        return Recorded(failure=failure) if is_broken else toy_recording(dispatch, config)

    monkeypatch.setattr("specmgr.tuning.proof._SLOW_COMPILE_S", slow_s)
    result = replay_run(tmp_path, [toy_task()], recording, compiler=Hanging)
    assert aborted.is_set() and result.spec and "no answer" in result.dispatches[0].reason
    if not slow_s:  # The repair came in time for a search to start from it.
        assert result.dispatches[0].trials.get("ok", 0) > 1


def test_a_run_stores_its_ops_chip_winners_and_model_times(tmp_path):
    result = replay_run(tmp_path, [toy_task(toy_dispatch(calls=2))])
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as db:
        [(description, chip, spec, tuned_us, validated, median_us)] = db.execute(
            "SELECT description, chip, spec, tuned_us, validated, median_us FROM winners JOIN trials "
            "USING (dispatch_key, config_key) JOIN dispatches ON key = dispatch_key JOIN runs ON runs.id = winners.run"
        )
        [model] = db.execute("SELECT flags, status, untuned_us, tuned_us FROM variants JOIN sizes")
    assert (json.loads(description)["ops"][0]["sizes"], json.loads(chip)["arch"]) == ([64], "gfx942")
    assert result.dispatches[0].config in spec and (tuned_us, validated) == (median_us, 1)
    assert model == ("[]", "faster", 200, 2 * tuned_us)


def test_no_config_is_compiled_twice_since_the_finalists_code_is_kept(tmp_path, monkeypatch):
    built, build = [], ReplayBuilder.build

    def noting(builder, candidate, final):
        built.append(candidate.config)
        return build(builder, candidate, final)

    monkeypatch.setattr(ReplayBuilder, "build", noting)
    [dispatch] = replay_run(tmp_path, [toy_task()]).dispatches
    assert dispatch.outcome == "improved" and len(built) == len(set(built)) == 12


@pytest.mark.parametrize(("backend", "order"), [("cpu", ["race", "start"]), ("hip", ["start", "race"])])
def test_the_model_s_process_does_not_start_up_during_a_race_on_the_cpu(
    backend, order, tmp_path, monkeypatch
):
    steps, true_race = [], ReplayRunner.race
    monkeypatch.setattr(
        ReplayRunner, "race", lambda *arguments: steps.append("race") or true_race(*arguments)
    )
    monkeypatch.setattr(ReplayRunner, "prepare_models", lambda self: steps.append("start"))
    monkeypatch.setattr(Confirmer, "race_early", lambda *arguments: None)
    replay_run(tmp_path, [toy_task()], chip=dataclasses.replace(CHIP, backend=backend))
    assert list(dict.fromkeys(steps)) == order


def test_beside_a_gpu_the_model_s_compiler_starts_before_the_finalists_race(tmp_path, monkeypatch):
    steps, true_race = [], ReplayRunner.race
    monkeypatch.setattr(
        ReplayRunner, "race", lambda *arguments: steps.append("race") or true_race(*arguments)
    )
    monkeypatch.setattr("specmgr.measure.replay.ReplayCompiler.start", lambda self: steps.append("start"))
    monkeypatch.setattr(Confirmer, "race_early", lambda *arguments: None)
    replay_run(tmp_path, [toy_task()])
    assert steps == ["start", "race"]


def test_beside_a_gpu_the_model_s_process_starts_before_the_untuned_model_is_checked(tmp_path, monkeypatch):
    steps, true_race = [], ReplayRunner.race_models
    monkeypatch.setattr(
        ReplayRunner, "race_models", lambda *arguments: steps.append("check") or true_race(*arguments)
    )
    monkeypatch.setattr(ReplayRunner, "prepare_models", lambda self: steps.append("start"))
    replay_run(tmp_path, [toy_task()])
    assert steps[:2] == ["start", "check"]


def test_one_slow_timing_of_the_default_does_not_flatter_the_stored_trials_in_later_runs(
    tmp_path, monkeypatch
):
    steady, first = ReplayRunner.trial, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(
            ReplayRunner, "trial", lambda *given: steady(*given) if next(first) else [2 * DEFAULT_US]
        )
        replay_run(tmp_path, [toy_task()], trials=3)
    (tmp_path / "spec.mlir").unlink()
    result = replay_run(tmp_path, [toy_task()], trials=40)
    trials = json.loads(report(tmp_path / "trials.db", format="json"))["trials"]
    earlier_us, later_us = (min(t["median_us"] for t in trials if t["run"] == run) for run in (1, 2))
    assert result.dispatches[0].best_us == pytest.approx(later_us) and earlier_us / 2 < later_us < earlier_us
