"""A rule for a dynamic op is never clearly slower than the default at a size that it was not tuned for."""

import math
from dataclasses import replace

import pytest

from specmgr.core.calls import Argument, Input
from specmgr.core.deadline import Deadline
from specmgr.core.records import DEFAULT, IREE
from specmgr.core.signature import DynamicSize, size_problem
from specmgr.measure.replay import Recorded, ReplayRunner
from specmgr.model.other_sizes import OtherSizes
from specmgr.model.requests import OpenCall, bind_sizes
from specmgr.tuning.confirm import Confirmer, other_sizes_s
from specmgr.tuning.policy import POLICY, Pace

from support.replayed_specs import SpecReplayCompiler, toy_rules, toy_spec
from support.toys import (
    GRID,
    dynamic_dispatch,
    replay_context,
    replay_run,
    searched_state,
    toy_config,
    toy_space,
    toy_task,
    toy_time,
)

BEST, SECOND = toy_config(32), toy_config(16)
ARGUMENTS = [Argument("i64", (-1, -1)), Argument("f32", (2,))]


def other_shapes(*tuned, allowed=lambda batch, length: True):
    sizes = OtherSizes([ARGUMENTS], lambda request: allowed(*request[0].inputs[0].shape))
    calls = [size.request for size in bind_sizes([OpenCall("f", ARGUMENTS)], tuned)]
    others = [*(other for call in calls for other in sizes.near(call)), *sizes.extremes(calls)]
    assert {call.inputs[1].shape for [call] in others} == {(2,)}
    return list(dict.fromkeys(call.inputs[0].shape for [call] in others))


def test_small_unaligned_large_and_lopsided_sizes_stand_for_all():
    assert other_shapes("1x128") == [(1, 37), (6, 133), (1, 1), (1, 64), (4, 512), (64, 1), (1, 1024)]


def test_with_several_sizes_the_extremes_lie_beyond_all_of_them():
    assert {(1, 1), (32, 512), (64, 1), (1, 1024)} <= set(other_shapes("1x16", "8x128"))


@pytest.mark.parametrize(
    ("tuned", "allowed", "expected"),
    [
        ("4x128", lambda batch, length: batch >= 2 and length % 16 == 0, {(2, 16), (9, 144), (16, 512)}),
        ("1x512", lambda batch, length: length <= 512, {(1, 1), (6, 507), (4, 512)}),
        ("1x128", lambda batch, length: batch == 1, {(1, 1), (1, 133), (1, 1024)}),
        ("2x6", lambda batch, length: length == 3 * batch, {(1, 3), (8, 24)}),
    ],
)
def test_the_sizes_keep_to_the_model_s_bounds_and_still_reach_them(tuned, allowed, expected):
    found = other_shapes(tuned, allowed=allowed)
    assert expected <= set(found) and all(allowed(*shape) for shape in found)


@pytest.mark.parametrize(
    ("tuned", "stated", "expected"),
    [
        ("2x64", [(1, 0, 2, 3), (32, 0, 64, 96)], {(3, 96)}),
        ("4x128", [(1, 0, 0, None), (32, 0, 0, None)], {(1, 32), (9, 288), (2, 64), (16, 512), (64, 2048)}),
        ("8x7", [(1, 0, 0, 9), (1, -1, -1, 8)], {(2, 1), (3, 2), (4, 3), (9, 8)}),
    ],
)
def test_sizes_that_the_model_ties_change_together(tuned, stated, expected):
    ties = [DynamicSize(0, axis, "n", *numbers) for axis, numbers in enumerate(stated)]
    sizes = OtherSizes(
        [ARGUMENTS], lambda request: not size_problem(ties, request[0].inputs, strict=True), {"f": ties}
    )
    [size] = bind_sizes([OpenCall("f", ARGUMENTS)], [tuned])
    near, extremes = sizes.near(size.request), sizes.extremes([size.request])
    assert near and {call.inputs[0].shape for [call] in (*near, *extremes)} == expected


@pytest.mark.parametrize(
    ("least", "most", "first", "barely_aligned"), [(2, 128, 37, 123), (64, 512, 133, 133)]
)
def test_a_bound_does_not_take_the_place_of_the_unaligned_sizes(least, most, first, barely_aligned):
    bounds = [DynamicSize(0, 1, "n", 1, 0, least, most)]
    sizes = OtherSizes(
        [ARGUMENTS], lambda request: not size_problem(bounds, request[0].inputs, strict=True), {"f": bounds}
    )
    [size] = bind_sizes([OpenCall("f", ARGUMENTS)], ["1x128"])
    near, extremes = (
        [call.inputs[0].shape[1] for [call] in found]
        for found in (sizes.near(size.request), sizes.extremes([size.request]))
    )
    assert near[0] == first and barely_aligned in extremes


@pytest.mark.parametrize(
    ("least", "batch", "is_taken"), [(2, 1, True), (2, 0, False), (3, 1, False), (3, 2, False)]
)
def test_a_user_may_give_1_for_a_lower_bound_of_2_as_in_pytorch(least, batch, is_taken):
    bounds, inputs = [DynamicSize(0, 0, "n", 1, 0, least, None)], [Input("f32", (batch, 8))]
    assert (size_problem(bounds, inputs) is None) == is_taken
    assert f"exported for {least} or more" in size_problem(bounds, inputs, strict=True)


def confirmed(task, times, policy=POLICY, limit_s=math.inf):
    def recording(dispatch, config):
        return Recorded(times.get((dispatch.name, config)) or times[config])

    state = searched_state(task, *(config for config in (BEST, SECOND) if config in times))
    with replay_context(task.members, recording) as context:
        return Confirmer(context.evaluator, {}, "cpu", policy).confirm([state], Pace(), Deadline(limit_s))[
            task
        ]


def loses_when_small(dispatch, config):
    return Recorded([100, 10] if config == DEFAULT else [10, 30])


def test_a_finalist_that_holds_up_at_other_sizes_is_preferred():
    found = confirmed(toy_task(dynamic_dispatch()), {DEFAULT: [100, 40], BEST: [10, 46], SECOND: [11, 42]})
    assert (found.winner.config, found.slowdown) == (SECOND, None)


@pytest.mark.parametrize(("small_us", "holds"), [(6.5, True), (7.5, False)])
def test_a_loss_that_the_next_launch_hides_does_not_count(small_us, holds):
    found = confirmed(toy_task(dynamic_dispatch()), {DEFAULT: [100, 5], BEST: [10, small_us]})
    assert bool(found.winner) == holds


def test_where_none_holds_up_the_default_stays_and_the_reason_says_what_to_do(tmp_path):
    result = replay_run(tmp_path, [toy_task(dynamic_dispatch())], loses_when_small)
    [dispatch] = result.dispatches
    assert (dispatch.outcome, result.spec) == ("kept_default", None)
    assert all(
        part in dispatch.reason for part in ("3.00 times as long as the default at 1x8", "--at", "--pipeline")
    )
    assert "slower at an input size that you did not give" in result.remaining.next_step


def test_a_config_far_behind_the_finalists_wins_if_it_holds_up_and_few_are_tried(tmp_path):
    def recording(dispatch, config):
        time_us = 100 if config == DEFAULT else toy_time(config.knobs)
        return Recorded([time_us, 30 if time_us < 14 else 10])

    result = replay_run(
        tmp_path, [toy_task(dynamic_dispatch())], recording, search="exhaustive", trials=len(GRID)
    )
    [dispatch] = result.dispatches
    assert dispatch.outcome == "improved" and 14 <= dispatch.best_us < 18
    assert dispatch.trials["regresses"] <= Pace().finalists + POLICY.fallbacks


def test_a_knob_for_other_sizes_is_varied_where_every_config_loses_at_one(tmp_path):
    def recording(dispatch, config):
        if config == DEFAULT:
            return Recorded([100, 10])
        return Recorded([toy_time(config.knobs), 10 if config.knobs.get("small") == 2 else 30])

    space = replace(toy_space(), for_other_sizes=lambda knobs: [{"small": 1}, {"small": 2}])
    task = replace(toy_task(dynamic_dispatch()), spaces={IREE: space})
    result = replay_run(tmp_path, [task], recording, search="exhaustive", trials=len(GRID))
    [dispatch] = result.dispatches
    assert dispatch.outcome == "improved" and dispatch.best_us < 12
    assert "('small', 2)" in dispatch.config and result.spec


@pytest.mark.parametrize(
    ("dispatch", "default_us"),
    [
        pytest.param(
            dynamic_dispatch(rows=(64, 32, 1), tuned=2), [100, 50, 10], id="several sizes are tuned"
        ),
        pytest.param(dynamic_dispatch(frequency=0.5), [100, 10], id="only some sizes launch it"),
        pytest.param(dynamic_dispatch(), [1e6, 1e5], id="it is slow"),
        pytest.param(dynamic_dispatch(rows=(64, 512)), [1e5, 8e5], id="it is slow and loses when larger"),
        pytest.param(
            dynamic_dispatch(rows=(64, 32), row_bytes=1 << 26), [100, 50], id="its tensors are large"
        ),
    ],
)
def test_other_sizes_are_timed_whatever_the_tuned_ones_are(dispatch, default_us):
    best_us = [*(us / 2 for us in default_us[:-1]), 3 * default_us[-1]]
    found = confirmed(toy_task(dispatch), {DEFAULT: default_us, BEST: best_us})
    assert found.winner is None and found.slowdown.at == dispatch.uses[-1].at


def test_a_size_that_the_device_has_no_room_for_is_left_out(monkeypatch):
    monkeypatch.setattr(ReplayRunner, "info", replace(ReplayRunner.info, memory_bytes=4096))
    assert confirmed(
        toy_task(dynamic_dispatch(rows=(64, 512))), {DEFAULT: [100, 800], BEST: [10, 9000]}
    ).winner


def test_a_winner_has_to_hold_up_on_every_member():
    times = {DEFAULT: [100, 10], BEST: [10, 10], SECOND: [11, 10], ("seldom", BEST): [10, 30]}
    assert (
        confirmed(
            toy_task(dynamic_dispatch("often", calls=3), dynamic_dispatch("seldom")), times
        ).winner.config
        == SECOND
    )


@pytest.mark.parametrize(("times_us", "stalled"), [([10, 30], DEFAULT), ([10, 10], BEST)])
def test_one_stalled_timing_decides_nothing(monkeypatch, times_us, stalled):
    stalls = iter([[500.0]])

    def trial(runner, dispatch, launch, default, artifact, best_us, real=ReplayRunner.trial):
        stall = launch and artifact.digest == stalled.text and next(stalls, None)
        return stall or real(runner, dispatch, launch, default, artifact, best_us)

    monkeypatch.setattr(ReplayRunner, "trial", trial)
    found = confirmed(toy_task(dynamic_dispatch()), {DEFAULT: [100, 10], BEST: times_us})
    assert bool(found.winner) == (stalled == BEST)


def test_a_size_that_there_was_no_time_for_has_not_passed():
    found = confirmed(toy_task(dynamic_dispatch()), {DEFAULT: [100, 10], BEST: [10, 10]}, limit_s=-60)
    assert (found.winner, found.untimed.at, found.failures) == (None, "1x8", ())


def test_the_winner_of_the_last_race_is_still_timed_just_after_the_deadline():
    patient = replace(POLICY, other_sizes_grace_s=60)
    assert confirmed(
        toy_task(dynamic_dispatch()), {DEFAULT: [100, 10], BEST: [10, 10]}, patient, limit_s=0
    ).winner


def test_the_summary_says_which_size_there_was_no_time_for(tmp_path, monkeypatch):
    monkeypatch.setattr(Confirmer, "race_early", lambda *_: None)
    hasty = {"policy": replace(POLICY, other_sizes_grace_s=-1e6)}
    result = replay_run(tmp_path, [toy_task(dynamic_dispatch())], loses_when_small, run=hasty, budget_s=600)
    assert result.spec is None and "before it was timed at 1x8" in result.dispatches[0].reason


def test_the_time_planned_for_other_sizes_grows_with_the_kernel_s():
    def planned_s(default_us):
        task = toy_task(dynamic_dispatch(rows=(64, 512)))
        return other_sizes_s(searched_state(task, recording=lambda *_: Recorded([default_us])))

    assert other_sizes_s(searched_state(toy_task())) == 0
    assert 0 < planned_s(10) < 0.2 and planned_s(1e5) > 2 * 0.8


def test_an_existing_rule_that_loses_at_another_size_gives_way_to_a_slower_one_that_does_not(tmp_path):
    def recording(dispatch, config):
        return Recorded({DEFAULT: [100, 10], BEST: [10, 30]}.get(config, [50, 10]))

    (spec := tmp_path / "spec.mlir").write_text(toy_spec({"a": BEST}))
    result = replay_run(tmp_path, [toy_task(dynamic_dispatch())], recording, compiler=SpecReplayCompiler)
    assert toy_rules(spec.read_text())["a"] != BEST and result.model.tuned_us == 50
    assert any("is replaced: it takes 3.00 times as long as the default at 1x8" in w for w in result.warnings)


@pytest.mark.parametrize("is_repair", [True, False])
def test_an_existing_rule_stays_if_it_is_a_repair_or_there_was_no_time_to_try_it(tmp_path, is_repair):
    class Compiler(SpecReplayCompiler):
        def existing_rules(self, specs):
            return {
                key: replace(old, is_repair=is_repair) for key, old in super().existing_rules(specs).items()
            }

    def recording(dispatch, config):
        return Recorded([10, 30] if config == BEST else [100, 10])

    (spec := tmp_path / "spec.mlir").write_text(toy_spec({"a": BEST}))
    run = {"policy": replace(POLICY, other_sizes_grace_s=2 if is_repair else -1e6)}
    result = replay_run(
        tmp_path, [toy_task(dynamic_dispatch())], recording, compiler=Compiler, run=run, budget_s=600
    )
    assert toy_rules(spec.read_text()) == {"a": BEST} and not any("left out" in w for w in result.warnings)


def test_a_repair_stays_where_no_faster_config_holds_up(tmp_path):
    task = toy_task(dynamic_dispatch()).with_baseline(repair := toy_config(4), "it is wrong")
    result = replay_run(tmp_path, [task], loses_when_small)
    assert result.spec and result.dispatches[0].config == repair.text
