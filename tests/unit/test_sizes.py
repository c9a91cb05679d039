"""Several sizes of a dynamic model: reading `--at`, judging configs at each size, and grouping sizes into kernels."""

import math
import random
from dataclasses import replace

import pytest

from specmgr.core.calls import Argument, SizeRange, SizeUse
from specmgr.core.deadline import Deadline
from specmgr.core.errors import InputError
from specmgr.core.records import DEFAULT, Dispatch, Launch
from specmgr.measure.records import Race, RaceEntry
from specmgr.measure.replay import Recorded, ReplayRunner
from specmgr.model.dynamic_ops import DynamicOp, Place
from specmgr.model.inputs import read_inputs
from specmgr.model.requests import OpenCall, bind_sizes
from specmgr.specs.matcher import DispatchSignature
from specmgr.tuning.confirm import Confirmer
from specmgr.tuning.pipeline.specialize import (
    SizeGroup,
    bounds_around,
    first_groups,
    merged_groups,
    range_rule,
)
from specmgr.tuning.policy import Pace

from support.toys import replay_context, replay_run, searched_state, toy_config, toy_dispatch, toy_task

ARGUMENTS = [Argument("i64", (-1, -1)), Argument("f32", (2,)), Argument("f16", (-1, -1))]
BEST, SECOND = toy_config(32), toy_config(16)


def sizes(*texts, inputs=()):
    return bind_sizes([OpenCall("f", ARGUMENTS, read_inputs(inputs))], texts)


def test_one_shape_stands_for_all_dynamic_arguments_and_equal_sizes_add_their_weights():
    small, large = sizes("1x16", "8x128xi64,8x64xf16:2.5", "1x16xi64,1x16:0.5")
    assert (small.at, small.weight) == ("1x16xi64,1x16xf16", 0.375)
    assert [given.shape for given in large.request[0].inputs] == [(8, 128), (2,), (8, 64)]


def test_values_of_input_hold_at_the_size_that_has_their_shape():
    own, other = sizes("1x2", "1x3", inputs=["1x2xi64=5 6", "2xf32=1 2"])
    assert own.request[0].inputs[0].data.tolist() == [[5, 6]] and other.request[0].inputs[0].data is None
    assert other.request[0].inputs[1].data.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1x16:0", "the weight '0' is not a number above 0"),
        ("1x16:often", "the weight 'often'"),
        ("1x16:nan", "the weight 'nan'"),
        ("1x16,1x16,1x16", r"it has 3 shapes, but @f has 2 dynamic arguments \(\?x\?xi64, \?x\?xf16\)"),
        ("16", r"16xi64 is 16xi64, but argument 0 of @f is \?x\?xi64"),
        ("0x16", "argument 0"),
        ("1x16xi64", r"argument 2 of @f is \?x\?xf16"),
        ("", "write a shape and a type"),
    ],
)
def test_what_is_no_size(text, message):
    with pytest.raises(InputError, match=f"^--at {text}: .*{message}"):
        sizes(text)


def test_a_static_model_has_no_sizes():
    with pytest.raises(InputError, match="no argument of @f has one"):
        bind_sizes([OpenCall("f", ARGUMENTS[1:2])], ["2"])


def at_two_sizes():
    uses = (SizeUse("large", 0, 1), SizeUse("small", 1, 1))
    own = toy_dispatch(weights=(0.5, 0.5), uses=uses)
    return Dispatch(**vars(own) | {"launches": tuple(Launch((size,), (), (), 0) for size in (64, 1))})


def confirmed(dispatch, times):
    state = searched_state(toy_task(dispatch), BEST, SECOND)
    with replay_context([dispatch], lambda _, config: Recorded(times[config])) as context:
        return Confirmer(context.evaluator, {}, "cpu").confirm([state], Pace(), Deadline())[state.task]


def test_a_finalist_that_loses_at_one_of_the_sizes_is_out_however_much_it_gains_at_the_other():
    found = confirmed(at_two_sizes(), {DEFAULT: [100, 10], BEST: [10, 11], SECOND: [50, 10.3]})
    assert found.winner.config == SECOND
    assert [(t.status, t.message) for t in found.failures] == [
        ("regresses", "it is clearly slower than the default at small")
    ]


def test_the_search_goes_by_the_weighted_time_and_drops_what_loses_at_one_size(tmp_path):
    def recording(dispatch, config):
        rows = config.knobs["workgroup"][0] if config != DEFAULT else 4
        return Recorded([400 / rows, 10 if rows <= 8 else 20])

    tilings = [toy_config(rows).knobs for rows in (2, 8, 64)]
    result = replay_run(tmp_path, [toy_task(at_two_sizes(), tilings=tilings)], recording)
    [dispatch] = result.dispatches
    assert (dispatch.config, dispatch.best_us) == (toy_config(8).text, 30)
    assert dispatch.trials == {"ok": 2, "regresses": 2}
    assert "// a: 55.0 us -> 30.0 us, 1 call, at large and small\n" in (tmp_path / "spec.mlir").read_text()


def test_a_race_too_noisy_for_a_verdict_lets_no_finalist_through_that_is_slower_at_one_of_the_sizes(
    monkeypatch,
):
    def race(runner, dispatch, launch, *more, real=ReplayRunner.race):
        default, *others = real(runner, dispatch, launch, *more).entries
        stalled = RaceEntry([[5 * default.rounds[0][0]]] * 3 + default.rounds[3:])
        return Race((stalled if launch else default, *others))

    monkeypatch.setattr(ReplayRunner, "race", race)
    found = confirmed(at_two_sizes(), {DEFAULT: [100, 10], BEST: [10, 20], SECOND: [50, 10]})
    assert found.winner.config == SECOND


def dynamic_op(points, assumed=None, reductions=()):
    assumed = assumed or [SizeRange()] * len(points[0])
    places = {point: Place("a", str(point), point) for point in points}
    return DynamicOp("a", DispatchSignature((), 0), tuple(assumed), reductions, places)


def holds(ranges, point):
    return all(size in own for own, size in zip(ranges, point, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_each_point_selects_the_kernel_of_its_own_group(seed):
    draw = random.Random(seed)
    lengths = [1, 2, 3, 16, 17, 48, 128, 1000]
    op = dynamic_op([tuple(draw.choices(lengths, k=3)) for _ in range(draw.randint(2, 4))], reductions=(2,))
    groups = first_groups(op, may_align=True)
    ranges = rule.ranges if (rule := range_rule(op, groups)) else []
    for index, group in enumerate(groups):
        for point in group.points:
            assert next((i for i, own in enumerate(ranges) if holds(own, point)), len(ranges)) == index


def test_many_sizes_share_a_few_kernels_and_the_closest_go_together():
    groups = first_groups(dynamic_op([(1,), (30,), (32,), (500,), (512,), (9000,)]), may_align=True)
    assert [[size for (size,) in group.points] for group in groups] == [[1], [30, 32], [500, 512], [9000]]


def test_a_range_repeats_what_the_model_assumes_and_aligns_the_loops_that_share_the_reduction_s_size():
    assumed = [SizeRange(0, 9600, 12), SizeRange(), None, SizeRange()]
    op = dynamic_op([(12, 16, 32, 16), (96, 128, 32, 128)], assumed, reductions=(3,))
    first, second = range_rule(op, first_groups(op, may_align=True)).ranges
    assert first == [SizeRange(1, 33, 12), SizeRange(1, 45, 16), SizeRange(), SizeRange(1, 45, 16)]
    assert second == [SizeRange(1, 9600, 12), SizeRange(1, None, 64), SizeRange(), SizeRange(1, None, 64)]
    assert len(range_rule(op, first_groups(op, may_align=False)).ranges) == 1


def test_neighbors_share_a_kernel_only_if_one_config_is_nearly_the_fastest_at_both():
    groups = [SizeGroup(((size,),)) for size in (1, 8, 64)]
    times = {(1,): [10, 10.3, 30], (8,): [14, 12, 20], (64,): [math.inf, 90, 60]}
    assert [group.points for group in merged_groups(groups, times, 1.04)] == [((1,), (8,)), ((64,),)]
    assert merged_groups(groups, times, 1.01) == groups
    [everything] = merged_groups(groups, times, 1.6)
    assert range_rule(dynamic_op(list(times)), [everything]) is None


@pytest.mark.parametrize(
    ("passed", "lost", "expected"),
    [
        ([37, 64, 133, 1024], [1], SizeRange(37)),
        ([1, 37, 133], [1024], SizeRange(1, 133)),
        ([64, 1024], [1, 37, 133], SizeRange(64, None, 64)),
        ([1, 133, 1024], [37], SizeRange(128)),
        ([], [1, 133, 1024], SizeRange(128, 128, 64)),
    ],
)
def test_bounds_hold_the_sizes_around_the_tuned_one_that_passed(passed, lost, expected):
    points = ([(size,) for size in sizes] for sizes in ([128], passed, lost))
    assert bounds_around(*points) == (expected,)


def test_a_size_that_loses_between_two_tuned_ones_cannot_be_bounded_away():
    assert bounds_around([(3,), (128,)], [(1,)], [(37,)]) == ()


def test_with_bounds_every_tuned_kernel_has_a_range_and_the_default_takes_the_other_sizes():
    op = replace(dynamic_op([(16,), (128,)], [SizeRange(0, 4096)]), bounds=(SizeRange(8),))
    assert range_rule(op, first_groups(op, may_align=False)).ranges == [
        [SizeRange(8, 45)],
        [SizeRange(8, 4096)],
    ]
