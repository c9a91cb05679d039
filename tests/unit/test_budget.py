"""Whole runs on a clock that moves only as their replayed compilers and devices would take time."""

import pickle
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from specmgr.core.deadline import Deadline
from specmgr.core.records import DEFAULT
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.replay import Recorded, ReplayBuilder, ReplayCompiler, ReplayRunner
from specmgr.tuning.budget import Budget

from support.toys import (
    dynamic_dispatch,
    replay_run,
    searched_state,
    toy_config,
    toy_dispatch,
    toy_recording,
    toy_task,
)


@pytest.fixture
def timed_run(tmp_path, monkeypatch):
    """Give a run's result, its seconds, and when each warning came. A dispatch takes `compile_s` to compile."""
    clock = [started := time.monotonic()]
    monkeypatch.setattr("specmgr.core.deadline.time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    build, race_kernels, race_models = ReplayBuilder.build, ReplayRunner.race, ReplayRunner.race_models
    completed, build_all = Evaluator.completed, Evaluator.build

    def slow_kernel_race(runner, *arguments):
        clock[0] += (0.05 + 0.125 * arguments[-1]) * len(arguments[2])
        return race_kernels(runner, *arguments)

    def slow_trial(runner, dispatch, launch, *more, real=ReplayRunner.trial):
        clock[0] += 0.025 if launch else 0
        return real(runner, dispatch, launch, *more)

    monkeypatch.setattr(ReplayRunner, "race", slow_kernel_race)
    monkeypatch.setattr(ReplayRunner, "trial", slow_trial)

    def run(budget_s, dispatches=1, compile_s=1.0, model_s=0.0, dispatch=toy_dispatch):
        def slow_build(builder, candidate, final):
            return build(builder, candidate, final)[0], compile_s

        def one_trial_at_a_time(evaluator, timeout_s):
            """Move the clock in the driver's thread, so that a builder's cannot run ahead of it."""
            ended = completed(evaluator, timeout_s)
            evaluator._ended[:0] = ended[1:]
            clock[0] += compile_s * len(ended[:1])
            return ended[:1]

        def slow_finalists(evaluator, candidates):
            clock[0] += compile_s * sum(candidate.config != DEFAULT for candidate in candidates)
            return build_all(evaluator, candidates)

        class SlowCompiler(ReplayCompiler):
            def build(self, spec, *more):
                clock[0] += compile_s * dispatches * 0.8 if spec else 0  # The baseline is built meanwhile.
                return super().build(spec, *more)

        def slow_race(runner, job):
            race = race_models(runner, job)
            if not job.timed:
                return race
            round_s = sum(pickle.loads(module).times_us[0] for module in job.modules) / 1e6
            rounds = max(int(min(job.time_s / round_s - 1, 9)), 1)
            clock[0] += (1 + rounds) * round_s
            return replace(race, rounds=[own[:rounds] for own in race.rounds])

        def recording(dispatch, config):
            return Recorded([1e3]) if dispatch.name == "slow" else toy_recording(dispatch, config)

        monkeypatch.setattr(ReplayBuilder, "build", slow_build)
        monkeypatch.setattr(Evaluator, "completed", one_trial_at_a_time)
        monkeypatch.setattr(Evaluator, "build", slow_finalists)
        monkeypatch.setattr(ReplayRunner, "race_models", slow_race)
        tasks, warned = [toy_task(dispatch(f"d{i}")) for i in range(dispatches)], {}
        skipped = [toy_dispatch("slow", calls=int(1000 * model_s))]

        def on_progress(progress):
            for warning in progress.warnings:
                warned.setdefault(warning, clock[0] - started)

        more = {"on_progress": on_progress, "started": started}
        result = replay_run(
            tmp_path, tasks, recording, skipped, SlowCompiler, more, trials=None, budget_s=budget_s
        )
        return result, clock[0] - started, warned

    return run


@pytest.mark.parametrize(
    ("budget_s", "more"),
    [
        (60, {}),
        (200, {}),
        (60, {"model_s": 4}),
        pytest.param(90, {"dispatches": 200, "compile_s": 0.05}, marks=pytest.mark.slow),
    ],
)
def test_a_run_ends_within_a_tenth_of_its_budget(timed_run, budget_s, more):
    result, elapsed_s, warned = timed_run(budget_s, **more)
    assert result.spec and not warned and 0.7 * budget_s < elapsed_s <= 1.1 * budget_s


def test_the_search_leaves_time_to_try_every_winner_at_other_sizes(timed_run, monkeypatch):
    monkeypatch.setattr("specmgr.tuning.confirm.Confirmer.race_early", lambda *_: None)
    rows = range(64, 34, -1)
    result, elapsed_s, warned = timed_run(
        60, dispatches=8, compile_s=0.2, dispatch=lambda name: dynamic_dispatch(name, rows)
    )
    assert {one.outcome for one in result.dispatches[:8]} == {"improved"} and not warned and elapsed_s <= 66


def test_a_model_too_slow_for_a_full_race_gets_a_short_one_that_cannot_tell(timed_run):
    result = timed_run(60, model_s=4)[0]
    assert (result.model.verdict, result.model.conclusive, result.model.outputs_match) == (
        "same",
        False,
        True,
    )
    assert any("of the 9 rounds that a verdict needs" in warning for warning in result.warnings)


@pytest.mark.parametrize("more", [{"model_s": 20}, {"dispatches": 60}])
def test_a_budget_that_is_too_short_gets_an_early_warning_whose_time_holds(timed_run, more):
    result, elapsed_s, warned = timed_run(20, **more)
    [(warning, at_s)] = warned.items()
    named_s = int(re.fullmatch(r"--budget 20s is too short .* will take about (\d+) s", warning)[1])
    assert result.spec and at_s < 10 and 20 < elapsed_s <= 1.1 * named_s and warning in result.warnings


def step_times(confirming_s, compiled_count=1):
    steps = dict.fromkeys(["checking_s", "defaults_s", "round_s", "model_race_s"], lambda states: 0.0)
    bench = SimpleNamespace(compiled_count=compiled_count)
    return SimpleNamespace(
        **steps, bench=bench, can_estimate=lambda states: True, confirming_s=lambda *_: confirming_s
    )


@pytest.mark.parametrize(("compiled_count", "end_s"), [(0, 42), (1, 30)])
def test_a_large_estimate_ends_the_search_only_once_the_untuned_model_has_compiled(
    monkeypatch, compiled_count, end_s
):
    clock = [0]
    monkeypatch.setattr("specmgr.core.deadline.time", SimpleNamespace(monotonic=lambda: clock[0]))
    budget = Budget(Deadline(60, 0.0), step_times(30.0, compiled_count))
    states = [searched_state(toy_task(), toy_config(32))]
    while budget.allows_search(states):
        clock[0] += 1
    assert clock[0] == end_s


def test_tasks_with_short_races_are_confirmed_in_the_search_s_last_seconds(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("specmgr.core.deadline.time", SimpleNamespace(monotonic=lambda: clock[0]))
    quick, slow = (searched_state(toy_task(), toy_config(32)) for _ in range(2))
    slow.own_trials[DEFAULT] = replace(slow.own_trials[DEFAULT], median_us=1e6)
    times = step_times(confirming_s=5.0)
    budget = Budget(Deadline(30, 0.0), times)

    def at(now_s):
        clock[0] = now_s
        return budget.allows_search([quick, slow]), *map(budget.is_time_to_race, (quick, slow))

    assert [at(1), at(20), at(24)] == [(True, False, False), (True, False, False), (True, True, False)]
    times.confirming_s = lambda *_: 1.0  # The races that have been run leave more time to search.
    assert [at(26), at(29)] == [(True, True, False), (False, True, False)]
