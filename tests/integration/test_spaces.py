import dataclasses
import random

import numpy as np
import pytest

from specmgr.core.errors import CompileError
from specmgr.core.records import IREE
from specmgr.generators.iree import build_space
from specmgr.generators.iree.gpu import matmul_config
from specmgr.generators.iree.gpu.elementwise import LARGEST_BLOCK
from specmgr.iree.configs import knobs_of_texts
from specmgr.options import Options
from specmgr.specs.apply import apply_spec
from specmgr.specs.matcher import Matcher
from specmgr.tuning.plan import make_plan
from specmgr.tuning.task import Task

from support import models
from support.kernels import BATCHED, KERNELS, build_knobs, task_of
from support.models import (
    MMT,
    attention,
    compiled,
    contract,
    elementwise,
    matmul,
    matmul_then,
    read,
    tasks,
)
from support.spec_kit import MODEL, compiler


@pytest.mark.slow
@pytest.mark.parametrize("element", ["f16", "f8E4M3FNUZ"])
def test_every_instruction_for_the_types_is_offered_and_compiles(element):
    [task] = tasks(contract(BATCHED, f"16x128x16x{element}", f"16x64x128x{element}", "16x16x64xf32"))
    listed = {mma.name for mma in compiler()[1].mmas if mma.types == (element, element, "f32")}
    [larger] = tasks(matmul(element=element))
    smallest = {t["mma_kind"]: (g, t) for g in (larger, task) for t in reversed(g.space.tilings)}
    assert smallest.keys() == listed and any(name.startswith("V") for name in listed)
    assert all(build_knobs(*found).code for found in smallest.values())


@pytest.mark.slow
def test_spaces_hold_the_shapes_of_config_that_they_promise():
    def tilings(name, target="gfx942"):
        return task_of(name, target).space.tilings

    assert {t["pipeline"] for t in tilings("f16")} == {"TileAndFuse", "VectorDistribute"}
    assert all("padding" in t for t in tilings("unaligned"))
    assert all("thread" in t and t["promote_operands"] == (0, 1) for t in tilings("f32", "sm_80"))
    assert any(t["workgroup"][2] == 48 for t in tilings("batched"))
    assert {t.get("igemm") for t in tilings("nhwc")} == {1, None}
    steps = {(t["partial_reduction"][1] == 512, t["workgroup"][0] > 1) for t in tilings("rows")}
    assert len(steps) == 4  # Looped and persistent, each with one row and with several.
    assert any(t.get("lane_basis", [64])[-1] < 64 for t in tilings("tiny rows"))
    assert max(np.prod(t["workgroup"]) for t in tilings("elementwise")) == LARGEST_BLOCK
    assert {len(t["workgroup"]) for t in tilings("elementwise")} == {
        len(task_of("elementwise").representative.op.sizes)
    }
    assert {t["subgroup_size"] for t in tilings("elementwise", "gfx1100")} == {32, 64}


def test_flushing_denormals_is_opt_in():
    for wanted in (False, True):
        space = task_of("rows", flush_denormals=wanted).space
        assert ("flush_denormals" in space.fine(space.tilings[0])) == wanted


def test_variants_are_counted_and_belong_to_their_tiling():
    space = task_of("f16", "sm_80").space
    variants = [(tiling, variant) for tiling in space.tilings for variant in space.variants(tiling)]
    assert space.size == len(variants) + 1
    sample = random.Random(0).sample(variants, 200)
    read_back = knobs_of_texts(space.config(variant).text for _, variant in sample)
    for tiling, variant in sample:
        assert space.tiling_of(variant) == tiling
        assert read_back[space.config(variant).text]["workgroup"] == variant["workgroup"]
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
    [task] = tasks(text, "sm_80", assume_sizes=True)
    [other] = read(near_miss, "sm_80", assume_sizes=True).dispatches
    with pytest.raises(CompileError, match="did not take effect"):
        compiled(task.candidate(other, task.space.config(task.space.tilings[0])), "sm_80")


def test_dispatches_that_one_rule_matches_form_a_group():
    text = matmul(name="a") + matmul_then("mulf", name="b") + matmul(k=64, name="c")
    assert sorted(len(task.members) for task in tasks(text)) == [1, 2]


def test_a_dispatch_that_transposes_its_result_gets_a_rule_of_its_own():
    kind = "tensor<128x128xf32>"
    transposing = matmul(name="b").replace(
        f"return %c : {kind}",
        f"""%empty = tensor.empty() : {kind}
  %t = linalg.transpose ins(%c : {kind}) outs(%empty : {kind}) permutation = [1, 0]
  %y = math.exp %t : {kind}
  return %y : {kind}""",
    )
    assert [len(task.members) for task in tasks(matmul(name="a") + transposing)] == [1, 1]


def test_whatever_is_skipped_has_a_reason():
    dispatches = read(MODEL.read_text()).dispatches
    plan = make_plan(dispatches, compiler()[1], Options(only=["rows_512*"]))
    reasons = {name.partition("_dispatch")[0]: reason for name, reason in plan.skipped.items()}
    assert reasons == {
        "rows_1024": "--only leaves it out",
        "rows_2048_user_config": "the model gives its config",
    }
    [reason] = make_plan(read(elementwise("1x1xf32")).dispatches, compiler()[1]).skipped.values()
    assert reason == "it computes a single element"


# Each of these fails once IREE mends what a space works around.


def test_iree_cannot_fuse_a_virtual_32x32_instruction():
    task = task_of("f16")
    tiling = next(
        t for t in task.space.tilings if t["mma_kind"] == "MFMA_F32_32x32x8_F16" and "subgroup" in t
    )
    with pytest.raises(CompileError, match="failed to populate offsets"):
        build_knobs(task, {**tiling, "mma_kind": "VMFMA_F32_32x32x16_F16"})


def test_iree_transposes_only_a_grid_of_two_loops():
    task = task_of("batched")
    tiling = next(t for t in task.space.tilings if "subgroup" in t and t["workgroup"] == (1, 16, 16, 0))
    with pytest.raises(CompileError, match="only supports rank 2"):
        build_knobs(task, {**tiling, "reorder": 1})


def test_iree_drops_the_config_of_a_batchless_convolution_on_the_cpu():
    [dispatch] = read(KERNELS["dilated"][1], "cpu").dispatches
    as_it_comes = dataclasses.replace(dispatch, ops=dispatch.rewrite.before, rewrite=None)
    task = Task(
        (as_it_comes,), Matcher.for_op(as_it_comes.op), {IREE: build_space(as_it_comes, compiler("cpu")[1])}
    )
    with pytest.raises(CompileError, match="did not take effect"):
        build_knobs(task, task.space.tilings[0], "cpu")


def test_iree_pads_a_dynamic_k_to_its_upper_bound():
    [task] = tasks(matmul(128, 128, "?", "f32"), "sm_80", assume_sizes=True)
    assert not any("padding" in tiling for tiling in task.space.tilings)
    tiling = task.space.tilings[0]
    padded = task.space.config(
        {**tiling, "padding": tuple(map(max, tiling["workgroup"], tiling["reduction"]))}
    )
    assert str(2**53) in compiler("sm_80")[0].call(_llvm_text, task.candidate(task.representative, padded))


def test_iree_ignores_a_swizzle_under_nvidia_s_instructions():
    task = task_of("f16", "sm_80")
    tiling = next(
        t
        for t in task.space.tilings
        if t.get("subgroup") and t["reduction"] == (0, 0, 4) and t["workgroup"] == (64, 64, 0)
    )
    chip = compiler("sm_80")[1]
    config = matmul_config.config(task.representative.op, chip, {**tiling, "promotion": "swizzle"})
    assert "xor_shuffle" in config.text
    ptx = compiler("sm_80")[0].call(_llvm_text, task.candidate(task.representative, config))
    assert "nvvm.mma.sync" in ptx and "llvm.xor" not in ptx


def _llvm_text(iree, candidate):
    module = apply_spec(iree, candidate.dispatch.module, candidate.spec())
    iree.run(module, "executable-configurations", "executable-targets")
    return str(module)


def test_a_softmax_on_the_cpu_holds_no_more_vectors_than_there_are_registers():
    [task] = tasks(models.softmax("1536x128xf32"), "cpu")
    lanes = compiler("cpu")[1].vector_bytes // 4
    tiles = {(t["vector_common_parallel"][0], t["vector_reduction"][1]) for t in task.space.tilings}
    assert max(rows * -(-length // lanes) for rows, length in tiles) == 32 and (1, 4 * lanes) in tiles
