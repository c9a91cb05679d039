"""Rewrite a module, so that the CPU's result can serve as a reference.

The CPU adds one term after another, and a sum in f16 stops growing once it is 2,048 times a term. A GPU adds in a tree.
So here the sums accumulate in f32. The rest works around faults of IREE's back end for the CPU.
"""

from typing import Any

from iree.compiler.dialects import arith, linalg

from specmgr.core.records import Knobs
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import find_ops, ir, producer_name, shape_and_element, top_level_ops
from specmgr.iree.ir.ops import describe
from specmgr.iree.knobs import cpu_config
from specmgr.iree.quirks.miscompiles import is_head_split_on_cpu
from specmgr.iree.release import ATTENTION, CPU_STACK_FLAG, ONLINE_ATTENTION

REFERENCE_STACK = f"{CPU_STACK_FLAG}=131072"
"""Ops that were fused for a GPU may need more than the CPU's usual 32 KiB of stack."""

# Matmuls and convolutions are left alone, since a GPU also adds their terms one after another.
_NAMED_SUMS = [
    f"linalg.{name}"
    for name in ("softmax", "reduce", "dot", "matvec", "vecmat", "batch_matvec", "batch_vecmat")
]
_ATTENTION_COLUMNS = 64
_NARROW = ("f16", "bf16")
_EXTREMES = {"arith.maxnumf": arith.CmpFPredicate.OGT, "arith.minnumf": arith.CmpFPredicate.OLT}
_TO_GENERIC_OPS = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%module: !transform.any_op {transform.readonly}) {
    %softmaxes = transform.structured.match ops{["linalg.softmax"]} attributes{narrow} in %module
        : (!transform.any_op) -> !transform.any_op
    %parts = transform.structured.decompose_interface %softmaxes : (!transform.any_op) -> !transform.any_op
    %others = transform.structured.match interface{LinalgOp} attributes{narrow} in %module
        : (!transform.any_op) -> !transform.any_op
    %generic = transform.structured.generalize %others : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}"""


def make_reference(compiler: Compiler, module: Any) -> None:
    _generalize_sums(compiler, module)
    for op in filter(_is_narrow_sum, find_ops(module, "linalg.generic")):
        with op.context, op.location:
            _widen(op, ir.F32Type.get())
    for op in find_ops(module, *_EXTREMES):
        if shape_and_element(op.result.type)[1] == "f16":
            _replace_with_select(op)


def keep_heads_whole(module: Any) -> None:
    """Give a right config to each attention whose own would be wrong. IREE must have formed the dispatches."""
    for attention in find_ops(module, ATTENTION, ONLINE_ATTENTION):
        if is_head_split_on_cpu(op := describe(attention)):
            loops, columns = range(len(op.sizes)), dict.fromkeys(op.roles["n"][-1:], _ATTENTION_COLUMNS)
            tile = tuple(columns.get(loop, int(loop in op.parallel)) for loop in loops)
            knobs: Knobs = {
                "pipeline": "LinalgExtTileAndVectorize",
                "distribution": tile,
                "vector_common_parallel": tile,
                "vector_reduction": tuple(int(loop in op.roles["k2"]) for loop in loops),
            }
            _configure(attention, knobs)


def use_scalar_windows(module: Any) -> bool:
    """Keep IREE from vectorizing a pool or a convolution whose padding is fused. Return whether there is one.

    It fails on those if a vector does not divide its loop. Without vectors they take three times as long.
    """
    pads = find_ops(module, "tensor.pad")
    readers = ((pad, use.owner.operation) for pad in pads for use in pad.result.uses)
    windows = [(pad, reader) for pad, reader in readers if describe(reader).kind == "convolution"]
    for pad, reader in windows:
        op, is_widened = describe(reader), producer_name(pad.operands[0]) == "linalg.generic"
        # What is computed before the padding goes on the stack, so its tile must have a fixed size.
        whole = (*op.reductions, *(op.roles["image"] if is_widened else ()))
        tile = tuple(int(loop not in whole) for loop in range(len(op.sizes)))
        _configure(reader, {"pipeline": "Default", "distribution": tile})
    return bool(windows)


def _configure(op: Any, knobs: Knobs) -> None:
    op.attributes["compilation_info"] = ir.Attribute.parse(cpu_config(knobs).text, op.context)


def _generalize_sums(compiler: Compiler, module: Any) -> None:
    named = [
        op for op in find_ops(module, *_NAMED_SUMS) if shape_and_element(op.operands[-1].type)[1] in _NARROW
    ]
    for op in named:
        op.attributes["narrow"] = ir.UnitAttr.get(op.context)
    if named:
        compiler.run_transform(module, _TO_GENERIC_OPS)


def _is_narrow_sum(op: Any) -> bool:
    """Whether it has one result, which starts from a constant and to which each step adds a term."""
    if len(op.results) != 1 or "reduction" not in str(op.attributes["iterator_types"]):
        return False
    start, total, [result] = (
        op.operands[-1],
        op.regions[0].blocks[0].arguments[-1],
        top_level_ops(op)[-1].operands,
    )
    return (
        shape_and_element(start.type)[1] in _NARROW
        and (producer_name(start) == "arith.constant" or _is_filled(start))
        and producer_name(result) == "arith.addf"
        and [use.owner.operation for use in total.uses] == [result.owner.operation]
        and len(list(result.uses)) == 1
    )


def _is_filled(value: Any) -> bool:
    return producer_name(value) == "linalg.fill" and producer_name(value.owner.operands[1]) == "tensor.empty"


def _widen(op: Any, wide: Any) -> None:
    start, [result] = op.operands[-1], op.results
    kind = ir.RankedTensorType.get(result.type.shape, wide)
    places = [(use.owner, use.operand_number) for use in result.uses]
    first, narrow = start.owner.operands if _is_filled(start) else (None, start)
    with ir.InsertionPoint(op):
        empty = ir.Operation.create("tensor.empty", [kind], list(narrow.owner.operands)).result
        wider = (
            linalg.fill(arith.extf(wide, first), outs=[empty]) if first else linalg.copy(start, outs=[empty])
        )
        op.operands[len(op.operands) - 1] = wider
    total, addition = op.regions[0].blocks[0].arguments[-1], top_level_ops(op)[-1].operands[0].owner
    with ir.InsertionPoint(addition):
        for index, term in enumerate(list(addition.operands)):
            if term != total:
                addition.operands[index] = arith.extf(wide, term)
    for value, own in ((total, wide), (addition.results[0], wide), (result, kind)):
        value.set_type(own)
    with ir.InsertionPoint.after(op):
        rounded = linalg.copy(result, outs=[narrow])
    for reader, index in places:
        reader.operands[index] = rounded


def _replace_with_select(op: Any) -> None:
    """For a maximum or a minimum in f16, IREE calls `fmaxf` or `fminf` on most CPUs, which its linker does not have."""
    first, second = op.operands
    with op.context, op.location, ir.InsertionPoint(op):
        is_nan = arith.cmpf(arith.CmpFPredicate.UNO, first, first)
        takes_second = arith.ori(is_nan, arith.cmpf(_EXTREMES[op.name], second, first))
        op.result.replace_all_uses_with(arith.select(takes_second, second, first))
    op.erase()
