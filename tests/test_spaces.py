import dataclasses
import random

import models
import numpy as np
import pytest
from models import (
    MMT,
    attention,
    compiled,
    contract,
    convolution,
    elementwise,
    groups,
    matmul,
    matmul_then,
    read,
)
from spec_kit import MODEL, compiler

from specmgr.dispatch import configure
from specmgr.errors import CompileError
from specmgr.spaces import build_space, matmul_knobs, op_matcher, streaming
from specmgr.spaces.configs import read_knobs
from specmgr.spaces.space import key
from specmgr.tuning.plan import Group, make_plan

SEVERAL = ("(m, p, n, j, k) -> (m, p, j, k)", "(m, p, n, j, k) -> (n, j, k)", "(m, p, n, j, k) -> (p, m, n)")
BROADCAST = ("(b, m, n, k) -> (b, m, k)", "(b, m, n, k) -> (n, k)", "(b, m, n, k) -> (b, m, n)")
BATCHED = ("(b, m, n, k) -> (b, k, m)", "(b, m, n, k) -> (b, n, k)", "(b, m, n, k) -> (b, m, n)")

KERNELS = {
    "f16": ("contraction", matmul()),
    "bf16": ("contraction", matmul(element="bf16")),
    "f32": ("contraction", matmul(element="f32")),
    "i8": ("contraction", matmul(element="i8", result="i32")),
    "unaligned": ("contraction", matmul(100, 70, 50)),
    "epilogue": ("contraction", matmul_then("mulf", "addf")),
    "dynamic": ("contraction", matmul("?")),
    "skinny": ("contraction", contract(MMT, "2x512xf16", "256x512xf16", "2x256xf32")),
    "matvec": ("contraction", models.binary("linalg.matvec", "256x512xf16", "512xf16", "256xf32")),
    "batched": ("contraction", contract(BATCHED, "4x64x32xf16", "4x48x64xf16", "4x32x48xf32")),
    "broadcast": ("contraction", contract(BROADCAST, "4x32x64xf16", "64x64xf16", "4x32x64xf32")),
    "several": ("contraction", contract(SEVERAL, "4x32x2x32xf16", "64x2x32xf16", "32x4x64xf32")),
    "nhwc": (
        "convolution",
        convolution("conv_2d_nhwc_hwcf", "2x18x18x32xf16", "3x3x32x64xf16", "2x16x16x64xf32"),
    ),
    "nchw": (
        "convolution",
        convolution("conv_2d_nchw_fchw", "2x32x33x33xf16", "64x32x3x3xf16", "2x64x16x16xf32", 2),
    ),
    "dilated": (
        "convolution",
        convolution("conv_2d_nhwc_fhwc", "1x18x18x8xf32", "32x3x3x8xf32", "1x14x14x32xf32", 1, 2),
    ),
    "grouped": (
        "convolution",
        convolution("conv_2d_nhwgc_gfhwc", "1x18x18x2x16xf16", "2x32x3x3x16xf16", "1x16x16x2x32xf32"),
    ),
    "depthwise": (
        "convolution",
        convolution("depthwise_conv_2d_nhwc_hwc", "2x18x18x32xf32", "3x3x32xf32", "2x16x16x32xf32"),
    ),
    "attention": ("attention", attention()),
    "masked": ("attention", attention(masked=True)),
    "decoding": ("attention", attention(rows=1)),
    "softmax": ("reduction", models.softmax()),
    "rows": ("reduction", models.sums()),
    "tiny rows": ("reduction", models.sums(columns=8)),
    "columns": ("reduction", models.sums(axis=0)),
    "elementwise": ("elementwise", elementwise()),
    "transposition": ("elementwise", models.transposition()),
}
ON_THE_CPU = [
    "f32",
    "unaligned",
    "dynamic",
    "matvec",
    "batched",
    "nhwc",
    "nchw",
    "depthwise",
    "softmax",
    "rows",
    "dilated",
    "attention",
    "masked",
    "decoding",
    "elementwise",
    "transposition",
]


def group_of(name, target="gfx942", **options):
    [group] = groups(KERNELS[name][1], target, assume_sizes=True, **options)
    return group


def build(group, knobs, target="gfx942"):
    return compiled(group.candidate(group.lead, group.space.config(knobs)), target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [(name, target) for name in KERNELS for target in ("gfx942", "sm_80")]
    + [(name, "cpu") for name in ON_THE_CPU]
    + [
        (name, target) for name in ("f16", "attention", "rows") for target in ("gfx950", "gfx1100", "gfx1201")
    ],
)
def test_the_likeliest_config_takes_effect_and_compiles(name, target):
    group = group_of(name, target)
    tilings = group.space.tilings
    assert group.lead.kind == KERNELS[name][0]
    assert len({key(tiling) for tiling in tilings}) == len(tilings)
    estimate = group.space.estimate(tilings)
    assert np.isfinite(np.log([estimate.cost, *estimate.traits.values()])).all()
    artifact = build(group, tilings[estimate.cost.argmin()], target)
    assert artifact.code and (target == "cpu" or artifact.resources.registers > 0)


@pytest.mark.parametrize("element", ["f16", "f8E4M3FNUZ"])
def test_every_instruction_for_the_types_is_offered_and_compiles(element):
    [group] = groups(contract(BATCHED, f"16x128x16x{element}", f"16x64x128x{element}", "16x16x64xf32"))
    listed = {mma.name for mma in compiler()[1].mmas if mma.types == (element, element, "f32")}
    [larger] = groups(matmul(element=element))
    smallest = {t["mma_kind"]: (g, t) for g in (larger, group) for t in reversed(g.space.tilings)}
    assert smallest.keys() == listed and any(name.startswith("V") for name in listed)
    assert all(build(*found).code for found in smallest.values())


def test_spaces_hold_the_shapes_of_config_that_they_promise():
    def tilings(name, target="gfx942"):
        return group_of(name, target).space.tilings

    assert {t["pipeline"] for t in tilings("f16")} == {"TileAndFuse", "VectorDistribute"}
    assert all("padding" in t for t in tilings("unaligned"))
    assert all("thread" in t and t["promote_operands"] == (0, 1) for t in tilings("f32", "sm_80"))
    assert any(t["workgroup"][2] == 48 for t in tilings("batched"))
    assert {t.get("igemm") for t in tilings("nhwc")} == {1, None}
    steps = {(t["partial_reduction"][1] == 512, t["workgroup"][0] > 1) for t in tilings("rows")}
    assert len(steps) == 4  # Looped and persistent, each with one row and with several.
    assert any(t.get("lane_basis", [64])[-1] < 64 for t in tilings("tiny rows"))
    assert max(np.prod(t["workgroup"]) for t in tilings("elementwise")) == streaming.LARGEST_BLOCK
    assert {len(t["workgroup"]) for t in tilings("elementwise")} == {
        len(group_of("elementwise").lead.op.sizes)
    }
    assert {t["subgroup_size"] for t in tilings("elementwise", "gfx1100")} == {32, 64}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx950", "sm_80"])
def test_every_fine_knob_changes_the_code(target):
    [group] = groups(
        contract(MMT, "256x512xf16", "4096x512xf16", "256x4096xf32"), target, flush_denormals=True
    )
    tiling = next(
        t
        for t in group.space.tilings
        if t["workgroup"] == (128, 128, 0)
        and t["threads"] == 256
        and t["reduction"][2] == 2
        and "subgroup" in t
    )
    changes = [{name: value} for name, values in group.space.fine(tiling).items() for value in values[-2:]]
    usual = build(group, tiling, target).digest
    changed = {name for c in changes if build(group, {**tiling, **c}, target).digest != usual for name in c}
    assert changed == group.space.fine(tiling).keys()
    assert ("waves_per_eu" in changed) == ("prefetch" in changed) == (target != "sm_80")


def test_flushing_denormals_is_opt_in():
    for wanted in (False, True):
        space = group_of("rows", flush_denormals=wanted).space
        assert ("flush_denormals" in space.fine(space.tilings[0])) == wanted


def test_variants_are_counted_and_belong_to_their_tiling():
    space = group_of("f16", "sm_80").space
    variants = [(tiling, variant) for tiling in space.tilings for variant in space.variants(tiling)]
    assert space.size == len(variants) + 1
    for tiling, variant in random.Random(0).sample(variants, 200):
        assert space.tiling_of(variant) == tiling
        assert read_knobs(space.config(variant).compilation_info)["workgroup"] == variant["workgroup"]
    assert space.tiling_of({**space.tilings[0], "waves_per_eu": 2}) is None


@pytest.mark.parametrize(
    ("text", "near_miss"),
    [
        (matmul(), matmul(k=256)),
        (matmul(), contract(MMT, "128x128xf16", "128x128xf16", "128x128xf32")),
        (matmul("?"), matmul()),
        (matmul(), matmul("?")),
        (elementwise(), elementwise(ops=("addf",))),
        (elementwise(ops=("mulf", "addf")), elementwise(ops=("addf", "mulf"))),
        (elementwise(), elementwise("256x128xf32")),
        (elementwise("128x128xf32"), matmul_then("mulf")),
        (models.sums(256, 256), models.sums(256, 256, axis=0)),
        (models.sums(64, 256), models.softmax()),
        (attention(), attention(masked=True)),
        (attention(masked=True), attention()),
    ],
)
def test_a_rule_does_not_land_on_a_near_miss(text, near_miss):
    [group] = groups(text, "sm_80", assume_sizes=True)
    [other] = read(near_miss, "sm_80", assume_sizes=True).dispatches
    with pytest.raises(CompileError, match="did not take effect"):
        compiled(group.candidate(other, group.space.config(group.space.tilings[0])), "sm_80")


def test_dispatches_that_one_rule_matches_form_a_group():
    text = matmul(name="a") + matmul_then("mulf", name="b") + matmul(k=64, name="c")
    assert sorted(len(group.members) for group in groups(text)) == [1, 2]


def test_a_dispatch_that_transposes_its_result_gets_a_rule_of_its_own():
    kind = "tensor<128x128xf32>"
    transposing = matmul(name="b").replace(
        f"return %c : {kind}",
        f"""%empty = tensor.empty() : {kind}
  %t = linalg.transpose ins(%c : {kind}) outs(%empty : {kind}) permutation = [1, 0]
  %y = math.exp %t : {kind}
  return %y : {kind}""",
    )
    assert [len(group.members) for group in groups(matmul(name="a") + transposing)] == [1, 1]


def test_whatever_is_skipped_has_a_reason():
    dispatches = read(MODEL.read_text()).dispatches
    plan = make_plan(dispatches, compiler()[1], ["rows_512*"], False)
    reasons = {name.partition("_dispatch")[0]: reason for name, reason in plan.skipped.items()}
    assert reasons == {
        "rows_1024": "--only leaves it out",
        "rows_2048_user_config": "the model gives its config",
    }
    [reason] = make_plan(read(elementwise("1x1xf32")).dispatches, compiler()[1], (), False).skipped.values()
    assert reason == "it computes a single element"


# Each of these fails once IREE mends what a space works around.


def test_iree_cannot_fuse_a_virtual_32x32_instruction():
    group = group_of("f16")
    tiling = next(
        t for t in group.space.tilings if t["mma_kind"] == "MFMA_F32_32x32x8_F16" and "subgroup" in t
    )
    with pytest.raises(CompileError, match="failed to populate offsets"):
        build(group, {**tiling, "mma_kind": "VMFMA_F32_32x32x16_F16"})


def test_iree_transposes_only_a_grid_of_two_loops():
    group = group_of("batched")
    tiling = next(t for t in group.space.tilings if "subgroup" in t and t["workgroup"] == (1, 16, 16, 0))
    with pytest.raises(CompileError, match="only supports rank 2"):
        build(group, {**tiling, "reorder": 1})


def test_iree_drops_the_config_of_a_batchless_convolution_on_the_cpu():
    [dispatch] = read(KERNELS["dilated"][1], "cpu").dispatches
    as_it_comes = dataclasses.replace(dispatch, ops=dispatch.rewrite.before, rewrite=None)
    group = Group((as_it_comes,), op_matcher(as_it_comes.op), build_space(as_it_comes, compiler("cpu")[1]))
    with pytest.raises(CompileError, match="did not take effect"):
        build(group, group.space.tilings[0], "cpu")


def test_iree_pads_a_dynamic_k_to_its_upper_bound():
    [group] = groups(matmul(128, 128, "?", "f32"), "sm_80", assume_sizes=True)
    assert not any("padding" in tiling for tiling in group.space.tilings)
    tiling = group.space.tilings[0]
    padded = group.space.config(
        {**tiling, "padding": tuple(map(max, tiling["workgroup"], tiling["reduction"]))}
    )
    assert str(2**53) in compiler("sm_80")[0].call(_llvm_text, group.candidate(group.lead, padded))


def test_iree_ignores_a_swizzle_under_nvidia_s_instructions():
    group = group_of("f16", "sm_80")
    tiling = next(
        t
        for t in group.space.tilings
        if t.get("subgroup") and t["reduction"] == (0, 0, 4) and t["workgroup"] == (64, 64, 0)
    )
    chip = compiler("sm_80")[1]
    config = matmul_knobs.config(group.lead.op, chip, {**tiling, "promotion": "swizzle"})
    assert "xor_shuffle" in config.text
    ptx = compiler("sm_80")[0].call(_llvm_text, group.candidate(group.lead, config))
    assert "nvvm.mma.sync" in ptx and "llvm.xor" not in ptx


def _llvm_text(iree, candidate):
    module = configure(iree, candidate.dispatch.module, candidate.spec)
    iree.run(module, "executable-configurations", "executable-targets")
    return str(module)
