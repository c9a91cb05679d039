"""Spaces go by what an op computes. Each is sampled, and what is drawn must take effect and compile."""

import random
import re

import pytest

from specmgr.api import check, link, materialize, show
from specmgr.core.errors import CompileError
from specmgr.core.records import DEFAULT
from specmgr.generators.rules import emit_spec
from specmgr.iree.knobs import config_parts, gpu_config
from specmgr.options import Options
from specmgr.specs.apply import apply_spec
from specmgr.tuning.baseline import known_repair
from specmgr.tuning.plan import make_plan

from support import indexed_models, models
from support import special_models as special
from support.models import attention, compiled, matmul, tasks, write
from support.spec_kit import compiler


def heaviest(text, target, flags=()):
    found = tasks(text, target, flags=flags, assume_sizes=True)
    return max(found, key=lambda task: task.representative.kind != "elementwise")


def assert_some_compile(task, target, flags=(), where=lambda tiling: True):
    generator = random.Random(0)
    tilings = [tiling for tiling in task.space.tilings if where(tiling)]
    for tiling in generator.sample(tilings, 2):
        config = task.space.config(generator.choice(list(task.space.variants(tiling))))
        assert compiled(task.candidate(task.representative, config), target, flags).code


def uses_mma(tiling):
    return "mma_kind" in tiling or "qk_mma" in tiling


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "target", "flags", "form"),
    [
        pytest.param(special.pointwise_convolution(2), "gfx942", (), "plain", id="strided-amd"),
        pytest.param(special.pointwise_convolution(2), "sm_80", (), "plain", id="strided-nvidia"),
        pytest.param(
            special.shared_left_operand(), "gfx942", special.HORIZONTAL, "horizontal", id="horizontal"
        ),
        pytest.param(special.mxfp4(), "gfx950", (), "scaled", id="mxfp4"),
        pytest.param(special.int4_weights(), "gfx942", (), "plain", id="int4"),
        pytest.param(special.large_bf16_matmul(), "gfx942", special.MICROKERNELS, "plain", id="microkernel"),
    ],
)
def test_matmuls_in_other_forms_get_matrix_instructions(text, target, flags, form):
    task = heaviest(text, target, flags)
    assert (task.representative.kind, task.representative.op.form) == ("contraction", form)
    assert (
        ("reduction" in task.representative.name)
        == (task.representative.rewrite is not None)
        == ("conv" in text)
    )
    assert task.representative.microkernel == (flags == special.MICROKERNELS)
    assert_some_compile(task, target, flags, uses_mma)


def test_a_dequantized_operand_is_always_promoted_and_only_under_tile_and_fuse():
    space = heaviest(special.int4_weights(), "gfx942").space
    assert {tiling["pipeline"] for tiling in space.tilings} == {"TileAndFuse"}
    assert all(
        1 in only for tiling in space.tilings for only in space.fine(tiling).get("promote_operands", ())
    )


@pytest.mark.parametrize(
    ("target", "flags"), [("cpu", special.CPU_DATA_TILING), ("gfx942", special.GPU_DATA_TILING)]
)
@pytest.mark.slow
def test_data_tiled_matmuls_are_tuned(target, flags):
    task = heaviest(matmul(256, 256, 256, "f32"), target, flags)
    assert task.representative.op.form == "data_tiled"
    assert_some_compile(task, target, flags)


@pytest.mark.slow
def test_a_cpu_convolution_whose_result_is_reshaped_after_the_spec_is_tuned():
    image, result = "tensor<1x16x16x32xf32>", "tensor<1x14x14x32xf32>"
    model = f"""func.func @main(%x: {image}, %w: tensor<3x3x32x32xf32>) -> tensor<1x16x16x32xf32> {{
      %zero = arith.constant 0.0 : f32
      %zeros = arith.constant dense<0.0> : {result}
      %y = linalg.conv_2d_nhwc_hwcf ins(%x, %w : {image}, tensor<3x3x32x32xf32>) outs(%zeros : {result}) -> {result}
      %z = arith.maximumf %y, %zeros : {result}
      %padded = tensor.pad %z low[0, 1, 1, 0] high[0, 1, 1, 0] {{
      ^bb0(%i: index, %j: index, %k: index, %l: index):
        tensor.yield %zero : f32
      }} : {result} to {image}
      return %padded : {image}
    }}"""
    task = heaviest(model, "cpu")
    dispatch = task.representative
    assert dispatch.kind == "convolution"
    assert any(annotation.op == len(dispatch.ops) for annotation in dispatch.followers)
    blocks = (zip(dispatch.op.sizes, tiling["distribution"], strict=True) for tiling in task.space.tilings)
    assert all(size % (tile or 1) == 0 for block in blocks for size, tile in block)
    assert_some_compile(task, "cpu")


@pytest.mark.slow
def test_a_gather_whose_result_is_packed_only_after_the_spec_is_skipped():
    flags = (*special.CPU_DATA_TILING, "--iree-global-opt-use-im2col-for-convs")
    model = models.convolution("conv_2d_nchw_fchw", "1x16x18x18xf32", "16x16x3x3xf32", "1x16x16x16xf32")
    dispatches = models.read(model, "cpu", flags).dispatches
    plan = make_plan(dispatches, compiler("cpu")[1])
    assert "packs its result after a spec has run" in plan.skipped[dispatches[0].id]
    for task in plan.tasks:
        assert_some_compile(task, "cpu", flags)


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize(
    ("rows", "keys", "masked"), [(197, 197, False), (100, 77, True), ("?", "?", False)], ids=str
)
@pytest.mark.slow
def test_attention_of_any_length_gets_matrix_instructions(rows, keys, masked, target):
    assert_some_compile(heaviest(attention(rows, masked, keys), target), target, where=uses_mma)


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_one_query_shares_an_odd_number_of_keys_among_its_lanes(target):
    task = heaviest(attention(1, keys=777), target)
    assert_some_compile(task, target, where=lambda tiling: tiling["lanes"][-1] >= 32)


def test_a_matvec_on_rdna_reduces_at_the_preferred_subgroup_size_only():
    task = heaviest(special.one_row(), "gfx1100")
    split = [tiling for tiling in task.space.tilings if "partial_reduction" in tiling]
    assert {tiling["subgroup_size"] for tiling in split} == {32}
    assert_some_compile(task, "gfx1100", where=split.__contains__)


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize(
    ("text", "kind"), [(special.argmax(), "reduction"), (special.sort(256, 64), "other")]
)
def test_argmaxes_and_sorts_have_spaces(text, kind, target):
    task = heaviest(text, target)
    assert task.representative.kind == kind
    assert_some_compile(task, target)


LOOKUPS = {
    "slices": indexed_models.scatter("300x4x128xf16", "64x4x128xf16", "64xi32"),
    "repeated": indexed_models.scatter("90x256xf16", "21x256xf16", "21xi32", unique=False),
    "gather": indexed_models.gather("900x256xf16", "64xi64", "64x256xf16"),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [("slices", "gfx942"), ("slices", "cpu"), ("repeated", "sm_80"), ("gather", "sm_80"), ("gather", "cpu")],
)
def test_the_configs_of_scatters_and_gathers_change_the_code(name, target):
    task = heaviest(LOOKUPS[name], target)
    configs = (task.space.config(task.space.tilings[place]) for place in (0, -1))
    first, last = (compiled(task.candidate(task.representative, own), target) for own in configs)
    assert first.digest != last.digest


def test_a_rule_for_a_scatter_passes_over_one_with_a_mask(tmp_path):
    masked = indexed_models.scatter("300x4x128xf16", "64x4x128xf16", "64xi32", mask="64xi1")
    task = heaviest(LOOKUPS["slices"], "gfx942")
    spec = write(tmp_path, emit_spec([task.rule(task.space.config(task.space.likeliest))]), "spec.mlir")
    model = write(tmp_path, LOOKUPS["slices"] + masked.replace("@main", "@masked"))
    choices = materialize(model, [spec], target="gfx942").choices
    assert [choice.chosen_by == "rule" for choice in choices] == [True, False]
    assert "iree_linalg_ext.scatter 64x4x128xf16" in str(show([spec]))


def test_no_config_shares_out_the_updates_of_a_scatter_whose_indices_may_repeat():
    tilings = heaviest(LOOKUPS["repeated"], "sm_80").space.tilings
    assert {(tiling["workgroup"][0], tiling["thread"][0]) for tiling in tilings} == {(0, 0)}
    assert not tasks(indexed_models.scatter("90xf16", "21xf16", "21xi32", unique=False), "sm_80")


def test_no_column_tiling_has_more_subgroups_than_lanes_to_sum_them():
    tilings = heaviest(matmul(1, 1024, 1024), "sm_80").space.tilings
    columns = [tiling for tiling in tilings if tiling.get("lane_basis", (1, 1))[-2] > 1]
    assert any(tiling["subgroup_basis"][-1] > 1 for tiling in columns)
    assert all(tiling["subgroup_basis"][-1] <= tiling["lane_basis"][-1] for tiling in columns)


@pytest.mark.parametrize(
    ("text", "target", "flags"),
    [
        pytest.param(special.pointwise_convolution(2), "sm_80", (), id="rewrite"),
        pytest.param(special.pointwise_convolution(), "sm_80", (), id="interchange"),
        pytest.param(special.large_bf16_matmul(), "gfx942", special.MICROKERNELS, id="microkernel"),
    ],
)
@pytest.mark.slow
def test_unusual_rules_are_linked_checked_and_materialized(text, target, flags, tmp_path):
    task = heaviest(text, target, flags)
    tiling = max(task.space.tilings, key=lambda tiling: max(tiling["workgroup"]))
    tuned = write(tmp_path, emit_spec([task.rule(task.space.config(tiling))]), "tuned.mlir")
    model, linked = write(tmp_path, text), write(tmp_path, link([tuned]).text, "linked.mlir")
    checked = check([linked], model=model, target=target, compiler_flags=flags)
    assert not checked.findings and [rule.matches for rule in checked.rules] == [(task.representative.name,)]
    applied = materialize(model, [linked], target=target, compiler_flags=flags)
    assert [c.dispatch for c in applied.choices if c.chosen_by == "rule"] == [task.representative.name]
    assert f"workgroup = {list(tiling['workgroup'])}" in applied.output.decode()


# Each of these fails once IREE mends what a space works around.


def _result_permutation(iree, candidate):
    module = apply_spec(iree, candidate.dispatch.module, candidate.spec())
    passes = "iree-codegen-gpu-pack-to-intrinsics"
    iree.run_passes(module, f"hal.executable(hal.executable.variant(builtin.module(func.func({passes}))))")
    return re.findall(r"permutations = \[.*array<i64: ([\d, ]+)>\]", str(module))


def test_iree_transposes_the_result_s_tile_of_a_1x1_convolution_and_the_repair_does_not():
    task = heaviest(special.pointwise_convolution(), "sm_80")
    worker = compiler("sm_80")[0]
    found = [
        worker.call(_result_permutation, task.candidate(task.representative, c))
        for c in (DEFAULT, known_repair(task, compiler("sm_80")[1]))
    ]
    assert found == [["1, 0"], ["0, 1"]]


def _result_order(iree, loops):
    """Lower a 2x2 product, and return the column that each result is taken from. `loops` should not matter."""
    maps = ", ".join(f"affine_map<({loops}) -> ({own})>" for own in ("m, k", "k, n", "n, m"))
    module = iree.parse(f"""func.func @main(%a: vector<2x1xf32>, %b: vector<1x2xf32>) -> vector<2x2xf32> {{
  %zeros = arith.constant dense<0.0> : vector<2x2xf32>
  %c = vector.contract {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel", "reduction"]}}
      %a, %b, %zeros : vector<2x1xf32>, vector<1x2xf32> into vector<2x2xf32>
  return %c : vector<2x2xf32>
}}""")
    iree.run_passes(module, "func.func(iree-llvmgpu-vector-lowering,canonicalize)")
    return "".join(re.findall(r"#(\d)", str(module).rpartition("vector.from_elements")[2]))


def test_iree_transposes_a_thread_s_tile_once_the_loops_are_interchanged():
    worker = compiler("sm_80")[0]
    orders = [worker.call(_result_order, loops) for loops in ("n, m, k", "m, n, k")]
    assert orders == ["0101", "0011"]


@pytest.mark.parametrize(("element", "interchanges"), [("f16", True), ("f32", False)])
def test_only_an_op_with_matrix_instructions_is_interchanged(element, interchanges):
    task = heaviest(special.pointwise_convolution().replace("f16", element), "sm_80")
    blocks = [t for t in task.space.tilings if sum(size > 1 for size in t.get("thread", ())) > 1]
    annotations = config_parts(task.space.config((blocks or task.space.tilings)[0]).text)[1]
    assert ("indexing_maps" in {one.name for one in annotations}, bool(blocks)) == (
        interchanges,
        not interchanges,
    )
    assert_some_compile(task, "sm_80")


def test_a_small_interchanged_op_keeps_no_tiling_that_iree_would_transpose():
    model = special.pointwise_convolution(channels=16).replace("32,", "16,").replace("16,16]", "4,4]")
    tilings = heaviest(model, "sm_80").space.tilings
    blocks = [tiling["thread"] for tiling in tilings if "thread" in tiling]
    assert any("mma_kind" in tiling for tiling in tilings)
    assert max(sum(size > 1 for size in thread) for thread in blocks) == 1


@pytest.mark.parametrize(
    ("text", "target", "distrusted"),
    [
        (special.pointwise_convolution(2, channels=512), "sm_80", True),
        (special.pointwise_convolution(2, channels=256), "sm_80", False),
        (special.pointwise_convolution(), "gfx942", False),
        (matmul(), "sm_80", False),
    ],
    ids=["two steps", "one step", "amd", "plain"],
)
def test_only_defaults_that_are_known_to_go_wrong_are_distrusted(text, target, distrusted):
    assert (known_repair(heaviest(text, target), compiler(target)[1]) is not None) == distrusted


def test_only_does_not_keep_a_wrong_default_from_being_repaired():
    dispatches = models.read(special.pointwise_convolution(), "sm_80").dispatches
    plan = make_plan(dispatches, compiler("sm_80")[1], Options(only=["elementwise"]))
    assert {(task.representative.kind, task.searched) for task in plan.tasks} == {
        ("elementwise", True),
        ("contraction", False),
    }


def test_iree_cannot_compile_a_scaled_matmul_for_nvidia():
    [dispatch] = models.read(special.mxfp4(), "sm_80").dispatches
    assert not tasks(special.mxfp4(), "sm_80")
    with pytest.raises(CompileError, match="unrealized_conversion_cast"):
        models.default_artifact(dispatch, "sm_80")


def test_iree_cannot_finish_an_argmax_across_subgroups():
    task = heaviest(special.argmax(), "sm_80")
    tiling = next(t for t in task.space.tilings if t["threads"] == 32 and t["lane_basis"][-1] == 32)
    wider = {**tiling, "threads": 64, "subgroup_basis": (1, 2), "partial_reduction": (0, 128)}
    with pytest.raises(CompileError, match="failed to distribute"):
        compiled(task.candidate(task.representative, gpu_config(wider)), "sm_80")


def test_iree_cannot_reduce_across_a_wave64_on_rdna():
    task = heaviest(models.sums(), "gfx1100")
    tiling = next(t for t in task.space.tilings if t["threads"] == 32 and t["partial_reduction"][1] >= 128)
    wide = {**tiling, "threads": 64, "subgroup_size": 64, "lane_basis": (1, 64), "thread": (0, 1)}
    with pytest.raises(CompileError, match="cluster size 64"):
        compiled(task.candidate(task.representative, gpu_config(wide)), "gfx1100")


def test_a_reduction_has_configs_where_iree_gives_a_fused_op_an_empty_one():
    whole, flags, one = (
        "!torch.vtensor<[8,256,512],f16>",
        "!torch.vtensor<[8,256,512],i1>",
        "!torch.vtensor<[],i1>",
    )
    text = f"""func.func @main(%x: {whole}) -> {one} {{
  %infinite = torch.aten.isinf %x : {whole} -> {flags}
  %any = torch.aten.any %infinite : {flags} -> {one}
  return %any : {one}
}}"""
    task = heaviest(text, "sm_80", ("--iree-dispatch-creation-enable-aggressive-fusion",))
    assert {} in [follower.knobs for follower in task.representative.followers]
    assert len({task.space.config(tiling) for tiling in task.space.tilings}) > 1
