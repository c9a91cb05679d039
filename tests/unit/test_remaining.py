"""What a run says of the whole model: its speedup so far, the time that is left, and the next step."""

import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from specmgr.core.records import DEFAULT, TRITON
from specmgr.measure.records import Failure, Race, RaceEntry
from specmgr.measure.replay import Recorded, ReplayRunner
from specmgr.model.extract import Lowering
from specmgr.options import Options
from specmgr.results import DispatchResult, ModelResult, PipelineResult, VariantResult
from specmgr.specs.build import Build
from specmgr.tuning.advice import add_pipeline, comparing_budget_s, far_off_warnings, remaining
from specmgr.tuning.confirm import Confirmation
from specmgr.tuning.plan import Plan
from specmgr.tuning.policy import POLICY
from specmgr.tuning.run import ChosenOptions, Run, Tuning, how_to_mend
from specmgr.tuning.validate import Validation

from support.toys import (
    CHIP,
    DEFAULT_US,
    GRID,
    replay_run,
    searched_state,
    toy_config,
    toy_dispatch,
    toy_recording,
    toy_task,
)


def left_by(results, final, pipeline=None, budget_s=None, comparing_s=0):
    compiler = SimpleNamespace(lowering=Lowering((), Path(), (), (), (), (), False, ()))
    tuning = Tuning(
        ChosenOptions(Build(), Build(), pipeline), compiler, Plan((), {}), None, (), None, validation=final
    )
    return remaining(results, tuning, Options(budget_s=budget_s), comparing_s)


def next_step(*arguments, **keywords):
    return left_by(*arguments, **keywords).next_step


def test_the_live_speedup_is_the_whole_model_s_and_ends_near_the_result(tmp_path):
    """The tuned dispatch gains about eightfold, but is only a tenth of the model."""
    seen = []
    skipped = [toy_dispatch("rest", calls=9)]
    result = replay_run(tmp_path, [toy_task()], skipped=skipped, run={"on_progress": seen.append})
    speedups = [progress.speedup for progress in seen if progress.speedup]
    assert result.dispatches[0].best_us < DEFAULT_US / 5 and max(speedups) < 10 / 9
    assert speedups[-1] == pytest.approx(result.model.speedup, rel=0.01)


def test_the_shares_are_those_of_the_tuned_model(tmp_path):
    def recording(dispatch, config):
        return toy_recording(dispatch, config if dispatch.name == "gains" else DEFAULT)

    tasks = [toy_task(toy_dispatch("gains", calls=2)), toy_task(toy_dispatch("stays"))]
    result = replay_run(tmp_path, tasks, recording, skipped=[toy_dispatch("rest", calls=3)])
    left, times_us = result.remaining, [2 * result.dispatches[0].best_us, DEFAULT_US, 3 * DEFAULT_US, 0]
    shares = [left.tuned, left.untuned, left.skipped, left.outside_kernels]
    assert shares == pytest.approx([time_us / sum(times_us) for time_us in times_us])


@pytest.mark.parametrize("outcome", ["kept_default", "not_run"])
def test_a_dispatch_that_keeps_an_earlier_rule_is_tuned_however_its_race_ended(outcome):
    results = {
        "a": DispatchResult("a", "contraction", 3, outcome, baseline_us=100, kept_from="old.mlir"),
        "b": DispatchResult("b", "contraction", 1, outcome, baseline_us=100),
    }
    left = left_by(results, Validation())
    assert (left.tuned, left.untuned) == (0.75, 0.25)


def test_a_search_that_its_trials_cut_short_is_told_to_take_more(tmp_path):
    assert "more --trials" in replay_run(tmp_path, [toy_task()], trials=4).remaining.next_step


def test_a_search_that_was_stopped_is_told_to_go_on(tmp_path):
    stop = threading.Event()
    run = {"stop": stop, "on_progress": lambda progress: progress.trials > 2 and stop.set()}
    assert "larger --budget" in replay_run(tmp_path, [toy_task()], run=run, trials=None).remaining.next_step


def test_a_space_that_was_searched_whole_leaves_the_compiler_s_options(tmp_path):
    result = replay_run(tmp_path, [toy_task(tilings=GRID[:4])], trials=None)
    assert "--pipeline" in result.remaining.next_step


def test_a_limit_that_stopped_most_candidates_is_named(tmp_path):
    def recording(dispatch, config):
        slow = Recorded(failure=Failure("compile_timeout", "it took too long"))
        return toy_recording(dispatch, config) if config == DEFAULT else slow

    assert "--compile-timeout" in replay_run(tmp_path, [toy_task()], recording).remaining.next_step


@pytest.mark.parametrize(
    ("floor_us", "model_us", "words"),
    [(90, 150, "time outside them"), (90, 105, "change the model"), (20, 300, "change the model")],
)
def test_where_no_step_is_left_the_larger_cause_is_named(floor_us, model_us, words):
    results = {"a": DispatchResult("a", "contraction", 1, "improved", best_us=100, floor_us=floor_us)}
    final = Validation(model=ModelResult(tuned_us=model_us))
    assert words in next_step(results, final, PipelineResult(None, (), ()))


@pytest.mark.parametrize(
    ("default_us", "pipeline"),
    [(1, PipelineResult(None, (), ())), (None, PipelineResult(None, (), ())), (None, None)],
)
def test_a_dispatch_that_was_never_searched_is_the_next_step(default_us, pipeline):
    results = {
        "a": DispatchResult("a", "contraction", 1, "improved", best_us=100, floor_us=90),
        "b": DispatchResult("b", "contraction", 1, "not_run", baseline_us=default_us),
    }
    step = next_step(results, Validation(model=ModelResult(tuned_us=105)), pipeline)
    assert step.startswith("The search did not get through 1 of 2 dispatches. Run again")


@pytest.mark.parametrize(("status", "words"), [("failed", "No option"), ("not_reached", "no time to try")])
def test_no_option_is_said_to_mend_a_model_only_once_all_were_tried(status, words):
    assert words in how_to_mend(PipelineResult(None, (), (VariantResult(("--some-flag",), status),)))


def test_the_failures_of_other_candidates_are_not_laid_on_the_winner(tmp_path):
    def recording(dispatch, config):
        return (
            toy_recording(dispatch, config)
            if config in (DEFAULT, toy_config(32))
            else Recorded(failure=Failure("crash", "no"))
        )

    [dispatch] = replay_run(tmp_path, [toy_task()], recording, trials=None, search="exhaustive").dispatches
    lost = dispatch.trials["crash"]
    assert (dispatch.outcome, dispatch.reason) == (
        "improved",
        f"{lost} of the {lost} candidates that lost crashed: no",
    )


@pytest.mark.parametrize("conclusive", [False, True, None])
def test_a_run_that_cannot_tell_is_told_to_run_again(conclusive):
    results = {"a": DispatchResult("a", "contraction", 1, "improved", best_us=100, floor_us=20)}
    final = Validation(model=ModelResult(tuned_us=100, conclusive=conclusive))
    assert ("cannot tell" in next_step(results, final)) == (conclusive is False)


@pytest.mark.parametrize(("slowdown", "warns"), [(1.1, False), (1.6, True), (0.6, True)])
def test_a_machine_whose_speed_changes_after_the_search_gets_a_warning(
    tmp_path, monkeypatch, slowdown, warns
):
    steady = ReplayRunner.race

    def race(*arguments):
        entries = steady(*arguments).entries
        return Race(tuple(RaceEntry([[slowdown * us for us in own] for own in e.rounds]) for e in entries))

    monkeypatch.setattr(ReplayRunner, "race", race)
    result = replay_run(tmp_path, [toy_task()])
    assert result.spec and any("speed varied" in warning for warning in result.warnings) == warns


@pytest.mark.parametrize(("comparing_s", "budget"), [(0, "3m"), (700, "12m")])
def test_the_budget_for_more_variants_is_spelt_out_and_is_enough_to_compare_them(comparing_s, budget):
    results = {"a": DispatchResult("a", "contraction", 1, "improved", best_us=100, floor_us=20)}
    pipeline = PipelineResult(None, (), (VariantResult(("--some-flag",), "not_reached"),))
    step = next_step(results, Validation(), pipeline, budget_s=45, comparing_s=comparing_s)
    assert step.endswith(f"Run again with `--budget {budget}`")


@pytest.mark.parametrize(("backend", "budget_s"), [("cpu", 24), ("cuda", 0)])
def test_the_budget_for_comparing_variants_follows_the_dispatches_and_the_builders(backend, budget_s):
    own = SimpleNamespace(dispatches=[toy_dispatch(calls=calls) for calls in (0, 1, 2, 3)])
    context = SimpleNamespace(
        device=True,
        target=SimpleNamespace(backend=backend),
        evaluator=SimpleNamespace(builders="ab"),
        lower={"own flags": SimpleNamespace(lowering=own)}.get,
    )
    run = Run(context, Options(triton=False), POLICY, *[None] * 9)
    tuning = SimpleNamespace(chosen=ChosenOptions("fewer dispatches", baseline="own flags"))
    assert comparing_budget_s(run, tuning) == budget_s


def test_the_advice_to_add_pipeline_has_a_budget_if_the_run_had_one():
    assert add_pipeline(Options(budget_s=180)).endswith("`--pipeline --budget 6m`")
    assert add_pipeline(Options(trials=8)).endswith("`--pipeline`")


def test_candidates_that_are_slower_at_a_size_are_told_why_that_counts(tmp_path):
    def recording(dispatch, config):
        slower = Failure("regresses", "it is clearly slower than the default at 1x1")
        return toy_recording(dispatch, config) if config == DEFAULT else Recorded(failure=slower)

    assert replay_run(tmp_path, [toy_task()], recording).dispatches[0].reason == (
        "11 of 11 candidates were rejected, since no input size may get slower; "
        "for example, one is clearly slower than the default at 1x1"
    )


def why_far_off(pipeline=None, is_dropped=False, **fields):
    task = toy_task(dispatch := toy_dispatch(indexed=True))
    state = searched_state(task, *map(task.space.config, GRID[:30]))
    rejected = {mock.Mock(Confirmation, task=task): "it broke the model"} if is_dropped else {}
    compiler = SimpleNamespace(lowering=SimpleNamespace(dispatches=[dispatch]))
    chosen, final = ChosenOptions(Build(), Build(), pipeline), Validation(rejected=rejected)
    tuning = Tuning(chosen, compiler, None, None, (), None, [state], validation=final)
    result = DispatchResult("a", "contraction", 1, "kept_default", baseline_us=100, floor_us=1, **fields)
    [warning] = far_off_warnings({dispatch.id: result}, tuning, CHIP)
    return warning.partition("probably since ")[2]


def test_a_slow_dispatch_is_not_blamed_on_what_the_run_has_ruled_out():
    assert why_far_off(reason="it broke the model", is_dropped=True) == "it broke the model"
    assert why_far_off(generator=TRITON) != why_far_off()
    assert why_far_off(generator=TRITON).endswith("try --pipeline")
    assert why_far_off(PipelineResult(None, (), ()), generator=TRITON).endswith("suits it")
