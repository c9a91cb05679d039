"""Dispatches that IREE specializes for ranges of their sizes, and rules that tell their kernels apart."""

import re

import pytest

from specmgr.api import check, materialize
from specmgr.core.calls import SizeRange
from specmgr.core.errors import InputError
from specmgr.core.records import DEFAULT, Artifact
from specmgr.generators.rules import emit_spec
from specmgr.options import Options
from specmgr.tuning.plan import make_plan
from specmgr.tuning.rules import emit_rules

from support.models import compiled, compiler, matmul, read, tasks, write

RANGES = "[[<umax = 16>, <umin = 1>, <umin = 1>], [<umin = 128, udiv = 64>, <umin = 1>, <umin = 1>]]"
ATTRIBUTE = f"{{iree_codegen.specialization_ranges = #util<int.assumption.multi_array{RANGES}>}}"
MODEL = matmul("?", 64, 32).replace("linalg.matmul", f"linalg.matmul {ATTRIBUTE}")
SIZES = ("8x32", "64x32", "256x32:2", "512x32:4")


def test_a_dispatch_is_timed_at_each_size_by_its_weight():
    [dispatch] = read(matmul("?", 64, 32), "sm_80", sizes=("8x32:3", "512x32")).dispatches
    timed = [launch.workload for launch in dispatch.launches[:2]]
    assert (timed, dispatch.weights, dispatch.calls) == ([(512,), (8,)], (0.25, 0.75), 1)
    assert dispatch.work.matmul_flops == {"f16": 2 * 134 * 64 * 32}


def test_a_size_that_the_model_rules_out_is_named():
    assumption = "%rows = util.assume.int %any<umax = 64> : index\n  %init_zero"
    model = matmul("?", 64, 32).replace("%rows =", "%any =").replace("%init_zero", assumption, 1)
    with pytest.raises(InputError, match="that --at 100x32xf16 does not meet"):
        read(model, "sm_80", sizes=("8x32", "100x32"))


def test_each_kernel_is_a_dispatch_with_the_sizes_that_select_it():
    small, aligned, rest = read(MODEL, "cpu", sizes=SIZES).dispatches
    assert [[use.at for use in kernel.sizes] for kernel in (small, aligned, rest)] == [
        ["8x32xf16"],
        ["256x32xf16", "512x32xf16"],
        ["64x32xf16"],
    ]
    assert (small.frequency, aligned.frequency, aligned.weights) == (
        0.125,
        0.75,
        pytest.approx((2 / 3, 1 / 3)),
    )
    assert [[sizes for *_, sizes in kernel.ranges] for kernel in (small, aligned, rest)] == [
        [SizeRange(high=16)],
        [SizeRange(128, None, 64)],
        [],
    ]
    assert all(launch.workload[0] <= 16 for launch in small.launches)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "cpu"])
def test_each_kernel_s_rule_takes_effect_on_it(target):
    for task in tasks(MODEL, target, sizes=SIZES):
        artifact = compiled(
            task.candidate(task.representative, task.space.config(task.space.tilings[0])), target
        )
        assert isinstance(artifact, Artifact)
        assert target == "cpu" or {kernel.entry for kernel in artifact.kernels} == {task.representative.name}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "cpu"])
def test_a_rule_for_the_kernel_that_takes_any_size_leaves_the_others_as_they_were(target, tmp_path):
    dispatches = read(MODEL, target, inputs=("64x32xf16",)).dispatches
    [task] = tasks(MODEL, target, inputs=("64x32xf16",))
    rules = [task.rule(task.space.config(task.space.tilings[0]))]
    model = write(tmp_path, MODEL)

    def chosen_by(text):
        spec = write(tmp_path, text, "spec.mlir")
        return [choice.chosen_by for choice in materialize(model, [spec], target=target).choices]

    assert chosen_by(emit_spec(rules))[0] == "rule"
    assert chosen_by(emit_rules(rules, dispatches, compiler(target)[1])) == [
        "heuristics",
        "heuristics",
        "rule",
    ]
    assert check([tmp_path / "spec.mlir"], model=model, target=target).findings == ()


def test_a_dispatch_that_one_run_launches_at_two_sizes_is_timed_at_both():
    own = matmul("?", 64, 32, name="one").replace("func.func", "func.func private")
    kinds = "(tensor<?x32xf16>, tensor<32x64xf16>) -> tensor<?x64xf32>"
    model = f"""{own}
func.func @main(%a: tensor<?x32xf16>, %c: tensor<?x32xf16>, %b: tensor<32x64xf16>)
    -> (tensor<?x64xf32>, tensor<?x64xf32>) {{
  %x = func.call @one(%a, %b) : {kinds}
  %y = func.call @one(%c, %b) : {kinds}
  return %x, %y : tensor<?x64xf32>, tensor<?x64xf32>
}}"""
    [dispatch] = read(model, "cpu", sizes=("1x32,512x32", "2x32,512x32")).dispatches
    timed = {
        launch.workload[0]: weight
        for launch, weight in zip(dispatch.launches, dispatch.weights, strict=False)
    }
    assert (dispatch.calls, timed) == (2, {512: 0.5, 2: 0.25, 1: 0.25})


def test_only_takes_all_the_kernels_of_a_dispatch_by_its_name():
    dispatches = read(MODEL, "cpu", sizes=SIZES).dispatches
    assert len(make_plan(dispatches, compiler("cpu")[1], Options(only=[dispatches[0].name])).tasks) == 3


def test_a_kernel_whose_old_rule_is_left_out_is_kept_from_a_wider_old_rule():
    small, _, rest = dispatches = read(MODEL, "cpu", sizes=SIZES).dispatches
    spec = emit_rules([], dispatches, compiler("cpu")[1], kept={small.id: DEFAULT, rest.id: rest.default})
    assert re.findall(r"@match_(\w+) -> @(\w+)", spec) == [(small.name, "leave_to_the_compiler")]


def positions(sizes):
    """A matmul, and an op whose number of rows is that of `%like`, but which reads no tensor that has them."""
    return f"""func.func @main(%a: tensor<?x32xf32>, %b: tensor<32x64xf32>, %like: tensor<{sizes}xi64>)
    -> (tensor<?x64xf32>, tensor<?xi32>) {{
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %first : tensor<?x32xf32>
  %empty = tensor.empty(%rows) : tensor<?x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x64xf32>) -> tensor<?x64xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x32xf32>, tensor<32x64xf32>)
      outs(%zeros : tensor<?x64xf32>) -> tensor<?x64xf32>
  %count = tensor.dim %like, %first : tensor<{sizes}xi64>
  %init = tensor.empty(%count) : tensor<?xi32>
  %numbers = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}}
      outs(%init : tensor<?xi32>) {{
  ^bb0(%out: i32):
    %index = linalg.index 0 : index
    %number = arith.index_cast %index : index to i32
    linalg.yield %number : i32
  }} -> tensor<?xi32>
  return %c, %numbers : tensor<?x64xf32>, tensor<?xi32>
}}"""


def range_variants(run_tune, monkeypatch, model, target, sizes):
    monkeypatch.setattr("specmgr.tuning.pipeline.available_options", lambda *_: [])
    result = run_tune(model, target, pipeline=True, dry_run=True, sizes=sizes)
    return [one.status for one in result.pipeline.tried if "kernel-for-each-size" in one.options]


@pytest.mark.slow
def test_an_op_that_iree_would_crash_on_does_not_cost_the_others_their_ranges(run_tune, monkeypatch):
    sizes = ["8x32,8", "512x32,512"]
    assert range_variants(run_tune, monkeypatch, positions("?"), "sm_80", sizes) == ["distinct"]


@pytest.mark.slow
@pytest.mark.parametrize(("element", "expected"), [("f16", ["distinct"]), ("f32", [])])
def test_a_multiple_is_promised_only_where_the_chip_has_matrix_instructions(
    element, expected, run_tune, monkeypatch
):
    model = matmul(64, 64, "?", element)
    assert range_variants(run_tune, monkeypatch, model, "sm_80", ["64x128,128x64"]) == expected


def test_an_argument_of_which_only_a_size_is_read_is_dynamic():
    lowering = read(positions("?x4"), "sm_80", sizes=("8x32,40x4xi64",))
    assert sorted(dispatch.launches[0].workload for dispatch in lowering.dispatches) == [(8,), (40,)]
    assert [call.inputs[2].shape for [call] in lowering.other_requests] == [(11, 4)]
    with pytest.raises(InputError, match="dynamic sizes in argument 2"):
        read(positions("?x4"), "sm_80", inputs=("8x32xf32",))
