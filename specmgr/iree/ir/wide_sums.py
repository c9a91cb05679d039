"""Make a module's sums of 16-bit floats accumulate in f32, so that the CPU's result can serve as a reference.

The CPU adds one term after another, and a sum in f16 stops growing once it is 2,048 times a term. A GPU adds in a tree.
"""

from typing import Any

from iree.compiler.dialects import arith, linalg

from specmgr.iree.ir.mlir import find_ops, ir, producer_name, shape_and_element, top_level_ops


def widen_sums(module: Any) -> None:
    for op in filter(_is_narrow_sum, find_ops(module, "linalg.generic")):
        with op.context, op.location:
            _widen(op, ir.F32Type.get())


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
        shape_and_element(start.type)[1] in ("f16", "bf16")
        and producer_name(start) == "linalg.fill"
        and producer_name(start.owner.operands[1]) == "tensor.empty"
        and producer_name(result) == "arith.addf"
        and [use.owner.operation for use in total.uses] == [result.owner.operation]
        and len(list(result.uses)) == 1
    )


def _widen(op: Any, wide: Any) -> None:
    (first, narrow), [result] = op.operands[-1].owner.operands, op.results
    kind = ir.RankedTensorType.get(result.type.shape, wide)
    places = [(use.owner, use.operand_number) for use in result.uses]
    with ir.InsertionPoint(op):
        empty = ir.Operation.create("tensor.empty", [kind], list(narrow.owner.operands)).result
        op.operands[len(op.operands) - 1] = linalg.fill(arith.extf(wide, first), outs=[empty])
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
