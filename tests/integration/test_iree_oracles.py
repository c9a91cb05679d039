"""What specmgr works out for itself agrees with what IREE's bindings say."""

import re

import pytest
from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from specmgr.iree.ir.executables import launched_function
from specmgr.iree.ir.ops import compute_ops
from specmgr.specs.apply import apply_spec

from support.kernels import KERNELS, task_of
from support.models import read
from support.spec_kit import compiler

TUNER_ATTRIBUTES = ("--iree-codegen-add-tuner-attributes",)


def _roots(iree, dispatch):
    module = apply_spec(iree, dispatch.module, None)
    parsed = ir.Module.parse(module.get_asm(), iree.context)
    own = compute_ops(launched_function(parsed.operation, dispatch.name, dispatch.workload))
    return [own.index(op.operation) for op in iree_codegen.get_tuner_root_ops(parsed)]


@pytest.mark.parametrize("name", ["epilogue", "matvec", "nhwc", "attention", "softmax", "elementwise"])
def test_the_root_op_is_one_that_iree_marks_for_tuners(name):
    [dispatch] = read(KERNELS[name][1], flags=TUNER_ATTRIBUTES).dispatches
    assert dispatch.root in compiler("gfx942", TUNER_ATTRIBUTES)[0].call(_roots, dispatch)


def test_the_swizzles_that_a_space_offers_are_valid():
    task = task_of("f16")
    space, checked = task.space, 0
    for tiling in (
        tiling for tiling in space.tilings if "swizzle" in space.fine(tiling).get("promotion", ())
    ):
        text = space.config({**tiling, "promotion": "swizzle"}).text
        [depth] = [
            mma.k * tiling["reduction"][2] for mma in compiler()[1].mmas if mma.name == tiling["mma_kind"]
        ]
        copies = re.findall(r"xor_shuffle<(\d+), (\d+)>|(?<=[\[,] |.\[)#iree_gpu.derived", text)
        for side, (row, vector) in zip(tiling["workgroup"], copies, strict=False):
            checked += bool(row)
            assert not row or iree_gpu.is_xor_shuffle_valid(int(row), int(vector), side * depth)
    assert checked > 100
