"""A rule that carries a kernel applies to its own dispatch and target, and to nothing else."""

import os
from dataclasses import replace

import pytest

from specmgr.core.errors import CompileError
from specmgr.core.records import IREE, TRITON
from specmgr.generators.rules import emit_spec
from specmgr.generators.triton import template_names, why_inexpressible, write_kernel
from specmgr.generators.triton.bitcode import with_old_floats
from specmgr.iree.target import Target
from specmgr.options import Options
from specmgr.tuning.plan import make_plan

from support import indexed_models, special_models
from support.models import CHAIN, compiled, matmul, matmul_then, read, tasks, write
from support.runs import stock
from support.spec_kit import compiler, link
from support.triton_models import (
    MODELS,
    generic,
    kernels_given,
    likeliest,
    main,
    scalar_model,
    shared_values,
    triton_task,
)

pytestmark = pytest.mark.triton

DIFFERENCE = """%c = arith.constant 0.125 : f32
    %t = arith.subf %x0, %x1 : f32
    %y = arith.mulf %t, %c : f32"""


def repeated_scatter(body, element="f16"):
    return indexed_models.scatter(f"9x64x{element}", f"21x64x{element}", "21xi32", unique=False, body=body)


def applies(spec, text, target="gfx942"):
    """Say for each of a model's dispatches whether the spec gives it a kernel."""
    modules = (dispatch.module for dispatch in read(text, target).dispatches)
    return [any(compiler(target)[0].call(kernels_given, module, spec)) for module in modules]


def test_a_kernel_is_kept_off_other_constants_other_operand_orders_and_other_chips():
    text = scalar_model(DIFFERENCE)
    for spec in (own := likeliest(text).spec(), link(own).text):
        assert applies(spec, text) == applies(spec, text.replace("@main", "@renamed")) == [True]
        assert applies(spec, text.replace("0.125", "0.25")) == [False]
        assert applies(spec, text.replace("subf %x0, %x1", "subf %x1, %x0")) == [False]
        assert applies(spec, text, "gfx90a") == applies(spec, text, "sm_80") == [False]


def test_a_kernel_for_a_copy_that_reads_its_offset_still_applies_once_linked():
    text = indexed_models.cache_update("%read")
    assert applies(link(likeliest(text).spec()).text, text) == [True]


def test_the_first_rule_wins_whichever_generator_it_is_from():
    task, _ = triton_task(matmul())
    kernel, config = (
        likeliest(matmul()).spec(),
        emit_spec([task.rule(task.space.config(task.space.likeliest))]),
    )
    assert applies(link(kernel, config).text, matmul()) == [True]
    assert applies(link(config, kernel).text, matmul()) == [False]


def test_dispatches_that_share_a_config_each_get_a_kernel_with_their_own_epilogue():
    text = matmul_then("mulf", name="first") + matmul_then("addf", name="second")
    [task] = tasks(text)
    space = task.spaces[TRITON]
    spec = emit_spec([task.rule(space.config({"template": "matmul", "block": (32, 32, 32), "warps": 2}))])
    assert len(task.members) == spec.count("// def kernel(") == 2 and applies(spec, text) == [True, True]
    assert "total * c" in spec and "total + c" in spec
    assert "total * c" in link(spec).text


def test_dispatches_share_a_task_only_if_the_same_templates_fit_them():
    assert len(tasks(shared_values(3) + shared_values(2, "other"))) == 1
    apart = tasks(shared_values(3) + shared_values(200, "other"))
    assert ["matmul" in template_names(task.representative) for task in apart] == [True, False]


def test_a_kernel_that_repairs_a_default_has_a_config_behind_it():
    task, space = triton_task(matmul_then("mulf"))
    repaired = task.with_baseline(repair := task.space.config(task.space.likeliest), "it is wrong")
    spec = emit_spec([repaired.rule(space.config(space.likeliest))])
    assert applies(spec, matmul_then("mulf")) == [True]
    [changed] = read(matmul_then("addf")).dispatches
    assert compiled(replace(task.candidate(changed, repair), rule=spec)).kernels


def test_a_small_weight_that_iree_inlines_stays_out_of_specs():
    weights = f"%w = arith.constant dense<{[0.5 + n for n in range(8)]}> : tensor<8xf32>"
    operands = [("a", "64x8xf32", "ij"), ("w", "8xf32", "j")]
    op = generic("result", "ij", operands, ("64x8xf32", "ij"), "%y = arith.addf %x0, %x1 : f32")
    text = main({"a": "64x8xf32"}, "64x8xf32", weights, op)
    [task] = tasks(text)
    assert list(task.spaces) == [IREE] and "small weight" in why_inexpressible(task.representative)
    assert TRITON in tasks(text, flags=("--iree-flow-inline-constants-max-byte-length=0",))[0].spaces


@pytest.mark.parametrize(
    ("text", "target", "reason"),
    [
        (special_models.sort(8, 64), "gfx942", "iree_linalg_ext.sort"),
        (scalar_model("%y = math.atan2 %x0, %x1 : f32"), "gfx942", "atan2"),
        (matmul(), "cpu", "not for a GPU"),
        (repeated_scatter(indexed_models.REPLACE), "gfx942", "the order of its updates matters"),
        (repeated_scatter(indexed_models.combining("addf")), "gfx942", "no atomic op does addf in f16"),
        (repeated_scatter(indexed_models.combining("subf"), "f32"), "gfx942", "no atomic op does subf"),
    ],
    ids=["sort", "atan2", "cpu", "last update wins", "narrow sum", "difference"],
)
def test_what_has_no_kernel_keeps_iree_s_candidates_and_a_reason(text, target, reason):
    task = tasks(text, target)[-1]
    assert list(task.spaces) == [IREE] and reason in why_inexpressible(task.representative)


def test_an_op_whose_results_have_different_loops_gets_no_kernel():
    text = """func.func @main(%x: tensor<8x64xf32>, %all: tensor<8x64xf32>, %sums: tensor<8xf32>)
      -> (tensor<8x64xf32>, tensor<8xf32>) {
    %y:2 = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
        affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>]}
        ins(%x : tensor<8x64xf32>) outs(%all, %sums : tensor<8x64xf32>, tensor<8xf32>) {
    ^bb0(%in: f32, %unused: f32, %sum: f32):
      %power = math.exp %in : f32
      %total = arith.addf %sum, %power : f32
      linalg.yield %power, %total : f32, f32
    } -> (tensor<8x64xf32>, tensor<8xf32>)
    return %y#0, %y#1 : tensor<8x64xf32>, tensor<8xf32>
    }"""
    assert "different loops" in why_inexpressible(read(text).dispatches[0])


def test_triton_can_be_left_out():
    [task] = make_plan(read(matmul()).dispatches, compiler()[1], Options(triton=False)).tasks
    assert list(task.spaces) == [IREE]


def test_indices_are_wide_only_where_they_have_to_be():
    def source(name):
        candidate = likeliest(MODELS[name][0], template="matmul", block=(32, 32, 32))
        return write_kernel(candidate.dispatch, candidate.config.knobs).text

    assert "tl.program_id(0).to(tl.int64)" in source("over 2 GB") and "int64" not in source("f16")
    assert 'input_precision="ieee"' in source("f32")


def test_a_kernel_that_does_not_fit_is_an_error_of_that_candidate():
    with pytest.raises(CompileError, match="bytes of shared memory"):
        compiled(likeliest(matmul(256, 256, 1024), block=(64, 64, 512), warps=8))
    with pytest.raises(CompileError, match="does not fit"):
        compiled(likeliest(matmul(), template="attention"))


def test_the_estimate_takes_a_hint_from_another_kind_of_dispatch():
    _, space = triton_task(matmul())
    assert space.estimate([{"template": "attention", "block": (64, 64), "warps": 4}]).cost[0] > 0


def test_floats_are_respelt_by_their_own_type():
    call = 'call <2 x half> asm "1.5", "=r"(half {}, bfloat {}, float {}, float {}, i32 15)'
    one, tenth, lowest = "0x3FF0000000000000", "0x3FB99999A0000000", "0xFFF0000000000000"
    new = call.format("f0x3C00", "f0x3F80", "1.000000e-01", "-inf")
    assert with_old_floats(new) == call.format(one, one, tenth, lowest)


def test_a_dump_gets_a_kernel_only_if_that_would_apply_to_its_model(tmp_path):
    kinds, flags = ("sources", "benchmarks"), Target.parse("gfx942").flags
    dumping = (f"--iree-hal-dump-executable-{kind}-to={tmp_path / kind}" for kind in kinds)
    stock("iree-compile", write(tmp_path, CHAIN), *flags, *dumping, "-o", os.devnull)
    source, benchmark = (next((tmp_path / kind).iterdir()).read_text() for kind in kinds)
    assert applies(likeliest(source).spec(), CHAIN) == [True]
    assert list(tasks(benchmark)[0].spaces) == [IREE]
