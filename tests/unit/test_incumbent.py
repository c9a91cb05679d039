"""The file at the output path is never worse after a run."""

import contextlib
import pickle
import random
import sqlite3
import threading
from dataclasses import replace

import pytest

from specmgr.cli.summary import print_summary
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT
from specmgr.measure.records import CompiledModel
from specmgr.measure.replay import Recorded, ReplayRunner
from specmgr.options import Options

from support.replayed_specs import SpecReplayCompiler, toy_rules, toy_spec
from support.toys import WRONG, replay_run, toy_config, toy_dispatch, toy_recording, toy_task

BEST, POOR = toy_config(32), toy_config(1, 128, 1)


@pytest.fixture
def spec(tmp_path):
    return tmp_path / "spec.mlir"


def run(folder, names="ab", recording=toy_recording, compiler=SpecReplayCompiler, skipped="", **more):
    tasks = [toy_task(toy_dispatch(name)) for name in names]
    return replay_run(folder, tasks, recording, list(map(toy_dispatch, skipped)), compiler, **more)


def in_the_model(effect):
    """Return a compiler whose whole models come to what `effect` makes of their rules, if it makes anything."""

    class Compiler(SpecReplayCompiler):
        def build(self, spec, *more):
            found = effect(toy_rules(spec or ""))
            return CompiledModel(pickle.dumps(found), None, 0.0) if found else super().build(spec, *more)

    return Compiler


def test_rules_stay_unless_beaten_and_so_do_those_that_the_run_does_not_reach(tmp_path, spec):
    spec.write_text(toy_spec({"a": BEST, "b": POOR, "c": POOR, "elsewhere": POOR}))
    result = run(tmp_path, skipped="c")
    rules = toy_rules(spec.read_text())
    assert rules.pop("b").text == result.dispatches[1].config != POOR.text
    assert rules == {"a": BEST, "c": POOR, "elsewhere": POOR}
    assert result.model.tuned_us < result.model.incumbent_us < result.model.baseline_us
    assert not result.warnings and toy_rules((tmp_path / "spec.old/1/spec.mlir").read_text())["b"] == POOR
    assert [d.kept_from for d in result.dispatches[:2]] == [str(spec), None] and not result.spec_unchanged


def test_a_run_that_finds_nothing_better_leaves_the_file_as_it_is(tmp_path, spec, capsys):
    spec.write_text(text := toy_spec({"a": BEST}) + "// A note.\n")
    result = run(tmp_path, "a")
    assert (result.spec, result.model.verdict, spec.read_text()) == (str(spec), "faster", text)
    print_summary(result, Options())
    printed = capsys.readouterr().out
    assert "\na kept an earlier rule: nothing clearly beat" in printed and f"{spec} is unchanged" in printed


def test_a_rule_whose_replacement_slows_the_model_is_said_to_be_kept(tmp_path, spec, capsys):
    spec.write_text(toy_spec({"a": POOR}))
    compiler = in_the_model(lambda rules: rules not in ({}, {"a": POOR}) and Recorded([90.0]))
    result = run(tmp_path, "a", compiler=compiler)
    assert result.spec_unchanged and result.dispatches[0].outcome == "improved"
    print_summary(result, Options())
    assert "a kept an earlier rule: a config was faster on the dispatch alone" in capsys.readouterr().out


def test_noise_cannot_count_against_a_spec_that_leaves_the_module_as_it_is(tmp_path, spec, monkeypatch):
    def race_models(self, job, true_race=ReplayRunner.race_models):
        """Each contestant is timed as slower than the one before it."""
        race = true_race(self, job)
        slowed = [[[us * (1 + i) for us in turn] for turn in own] for i, own in enumerate(race.rounds)]
        return replace(race, rounds=slowed)

    monkeypatch.setattr(ReplayRunner, "race_models", race_models)
    (start := tmp_path / "start.mlir").write_text(toy_spec({"elsewhere": POOR}))
    result = run(tmp_path, "a", trials=1, run={"specs": [Source(str(start))]})
    assert (result.model.speedup, result.warnings) == (1, ())
    assert toy_rules(spec.read_text()) == {"elsewhere": POOR}


@pytest.mark.parametrize("in_place", [False, True])
def test_new_rules_that_make_the_model_slower_than_the_old_ones_did_are_dropped(tmp_path, spec, in_place):
    spec.write_text(text := toy_spec({"a": BEST}))
    compiler = in_the_model(lambda rules: "b" in rules and Recorded([150.0]))
    given = {"specs": [Source(str(spec))] * in_place}
    result = run(tmp_path, compiler=compiler, run=given)
    assert spec.read_text() == text and (result.model.baseline_us, result.model.tuned_us) == (200, 110)
    assert "slower than with" in result.dispatches[1].reason and "were dropped" in result.warnings[0]


@pytest.mark.parametrize("text", ["// By hand\nmodule {}", toy_spec({"a": BEST}, "gfx950"), "\0"])
def test_any_other_file_is_kept_under_a_new_name(tmp_path, spec, text):
    (tmp_path / "spec.old/1").mkdir(parents=True)
    (tmp_path / "spec.old/1/spec.mlir").write_text("older")
    spec.write_text(text)
    result = run(tmp_path)
    assert [(tmp_path / f"spec.old/{n}/spec.mlir").read_text() for n in (1, 2)] == ["older", text]
    assert toy_rules(spec.read_text()).keys() == {"a", "b"} and "spec.old/2" in result.warnings[0]


def test_a_file_that_appears_during_the_run_is_kept_too(tmp_path, spec):
    spec.write_text(toy_spec({"a": POOR}))
    run(tmp_path, run={"on_progress": lambda progress: spec.write_text("from another run")})
    assert (tmp_path / "spec.old/1/spec.mlir").read_text() == "from another run"


def test_a_rule_that_fails_now_is_left_out_but_not_lost(tmp_path, spec):
    spec.write_text(text := toy_spec({"a": BEST}))
    run(tmp_path, recording=lambda d, config: WRONG if config == BEST else toy_recording(d, config))
    assert (
        BEST not in toy_rules(spec.read_text()).values()
        and (tmp_path / "spec.old/1/spec.mlir").read_text() == text
    )


def test_a_spec_whose_only_rule_is_wrong_does_not_stay_at_the_output(tmp_path, spec):
    spec.write_text(text := toy_spec({"a": POOR}))
    result = run(
        tmp_path, "a", lambda d, config: WRONG if config == POOR else toy_recording(d, config), trials=1
    )
    assert (
        result.spec is None and not spec.exists() and (tmp_path / "spec.old/1/spec.mlir").read_text() == text
    )


def test_an_incumbent_that_lacks_a_repair_does_not_stay_for_being_faster(tmp_path, spec):
    spec.write_text(toy_spec({"a": BEST}))
    tasks = [toy_task(toy_dispatch("a")), toy_task(toy_dispatch("b")).with_baseline(POOR, "it is wrong")]
    compiler = in_the_model(lambda rules: Recorded([500.0 if "b" in rules else 5.0]))
    replay_run(tmp_path, tasks, compiler=compiler, trials=1)
    assert toy_rules(spec.read_text()) == {"a": BEST, "b": POOR}


def test_an_incumbent_that_breaks_the_model_does_not_fail_the_run(tmp_path, spec):
    spec.write_text(text := toy_spec({"c": BEST}))
    result = run(tmp_path, skipped="c", compiler=in_the_model(lambda rules: "c" in rules and WRONG))
    assert toy_rules(spec.read_text()).keys() == {"a", "b"} and "break this model" in result.warnings[0]
    assert (tmp_path / "spec.old/1/spec.mlir").read_text() == text


def test_a_config_of_a_given_spec_races_even_where_the_incumbent_has_a_rule(tmp_path, spec):
    spec.write_text(toy_spec({"a": POOR}))
    run(tmp_path, "a", run={"specs": [Source("given.mlir", toy_spec({"a": BEST}).encode())]})
    assert toy_rules(spec.read_text()) == {"a": BEST}


def stored_trials(folder):
    rows = set()
    for path in folder.glob("*.db"):
        with contextlib.closing(sqlite3.connect(path)) as db:
            rows |= {(path, *row) for row in db.execute("SELECT * FROM trials")}
    return rows


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_runs_loses_a_rule_or_a_trial_without_a_better_one(tmp_path, spec, seed):
    chance, names = random.Random(seed), "abcd"
    times_us, trials = dict.fromkeys(names, 100.0), set()
    for _ in range(7):
        events = {"stop": threading.Event(), "hurry": threading.Event()}
        signal, after = chance.choice([None, None, "stop", "hurry"]), chance.randrange(12)
        slowness, only = chance.choice([1, 1, 0.5, 3]), chance.sample(names, chance.randint(1, 4))

        def on_progress(progress, event=events.get(signal), after=after):  # noqa: B008
            if event and progress.trials >= after:
                event.set()

        def recording(dispatch, config, slowness=slowness):
            found = toy_recording(dispatch, config)
            return replace(found, times_us=[slowness * found.times_us[0]])

        run(
            tmp_path,
            only,
            recording,
            skipped=sorted(set(names) - set(only)),
            run=events | {"on_progress": on_progress},
            db=tmp_path / f"{chance.randrange(3)}.db",
            trials=chance.randint(1, 12),
            budget_s=chance.choice([None, 0.01, 60]),
            seed=chance.randrange(100),
            fresh=chance.random() < 0.2,
        )
        rules = toy_rules(spec.read_text()) if spec.exists() else {}
        now_us = {n: toy_recording(toy_dispatch(n), rules.get(n, DEFAULT)).times_us[0] for n in names}
        assert all(now_us[name] <= times_us[name] for name in names) and stored_trials(tmp_path) >= trials
        times_us, trials = now_us, stored_trials(tmp_path)
    assert min(times_us.values()) < 100 and [path.name for path in tmp_path.glob("*.mlir")] == ["spec.mlir"]
