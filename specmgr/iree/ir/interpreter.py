"""Work out the integers and tensor shapes in IR, given the sizes of a model's inputs.

Launch geometry, buffer offsets and dynamic sizes are all index arithmetic on those sizes. Whatever
depends on anything else, such as a tensor's contents, stays unknown.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import chain, repeat
from typing import Any

from iree.compiler import ir

from specmgr.core.calls import SizeRange
from specmgr.iree.ir.mlir import Shape, operand_group, producer_name, shape_and_element
from specmgr.iree.release import ASSUMPTION

Known = Sequence[int | None]
"""Integers, with None for those that are not known."""

ORDINAL = "iree_tensor_ext.dispatch.workload.ordinal"
_BINARY: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "util.align": lambda value, alignment: -(-value // alignment) * alignment,
    **dict.fromkeys(["arith.shrui", "arith.shrsi"], operator.rshift),
    "arith.divsi": lambda a, b: math.trunc(Fraction(a, b)),
    "arith.remsi": lambda a, b: a - b * math.trunc(Fraction(a, b)),
    "arith.remui": operator.mod,
    **dict.fromkeys(["arith.divui", "arith.floordivsi"], operator.floordiv),
    **dict.fromkeys(["arith.ceildivui", "arith.ceildivsi"], lambda a, b: -(-a // b)),
    **dict.fromkeys(["arith.maxui", "arith.maxsi"], max),
    **dict.fromkeys(["arith.minui", "arith.minsi"], min),
}
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
_SIGNED_PREDICATES = (operator.eq, operator.ne, *_ORDERINGS)
_PREDICATES = (*_SIGNED_PREDICATES, *_ORDERINGS)
_AFFINE: dict[Any, Callable[[int, int], int]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: _BINARY["arith.ceildivsi"],
}
_AFFINE_OPS: dict[str, Any] = {"affine.apply": sum, "affine.min": min, "affine.max": max}
_CASTS = {"arith.extui", "arith.extsi", "arith.index_castui", "arith.index_cast", "arith.trunci"}
_IDENTITIES = {ASSUMPTION, "util.optimization_barrier", ORDINAL}
# Which group of operands holds the sizes of the result's dynamic dimensions.
_SIZE_OPERANDS = {
    "hal.interface.binding.subspan": 1,
    "iree_tensor_ext.dispatch.tensor.load": 3,
    "memref.subview": 2,
    "tensor.extract_slice": 2,
}


def assumptions(op: Any) -> list[list[dict[str, int]]]:
    """Return the alternatives that a `util.assume.int` states for each operand. They have no bindings."""
    return [
        [{key: int(number) for key, number in re.findall(r"(\w+) = (\d+)", str(row))} for row in rows]
        for rows in op.attributes["assumptions"]
    ]


def assumed_range(value: Any) -> SizeRange:
    """Return the range that the IR assumes of a value, which is unbounded if it assumes nothing."""
    if producer_name(value) != ASSUMPTION:
        return SizeRange()
    rows = assumptions(value.owner.operation)[value.result_number]
    return SizeRange.around([SizeRange(r.get("umin", 0), r.get("umax"), r.get("udiv") or 1) for r in rows])


class Interpreter:
    """Evaluates the index arithmetic and the shapes in a block."""

    def __init__(self, constants: Known = ()) -> None:
        self.known: dict[Any, Any] = {}
        """Integers for integer values, and shapes for tensors and buffer views."""
        self.consistent = True
        """False once a value has broken something that the IR assumes of it."""
        self._constants = constants

    def run(self, block: Any, arguments: Sequence[Any] = ()) -> list[Any]:
        """Visit each op once, and return the operands of the block's terminator."""
        self.known.update(zip(block.arguments, chain(arguments, repeat(None)), strict=False))
        operands: list[Any] = []
        for view in block.operations:
            op = view.operation
            operands = [self.known.get(operand) for operand in op.operands]
            self.known.update(zip(op.results, chain(self.visit(op, operands), repeat(None)), strict=False))
        return operands

    def shape(self, value: Any) -> Shape:
        known = self.known.get(value)
        return known if isinstance(known, tuple) else shape_and_element(value.type)[0]

    def visit(self, op: Any, operands: list[Any]) -> Sequence[Any]:
        """Return what is known of the op's results."""
        name = op.name
        if name in _IDENTITIES:
            if name == ASSUMPTION:
                self.consistent &= all(map(_satisfies, operands, assumptions(op)))
            return operands
        if name == "arith.constant":
            value = op.attributes["value"]
            return [int(value.value) if isinstance(value, ir.IntegerAttr | ir.BoolAttr) else None]
        if name == "hal.interface.constant.load":
            ordinal = op.attributes["ordinal"].value
            return [self._constants[ordinal]] if ordinal < len(self._constants) else []
        if name in ("tensor.dim", "memref.dim") and operands[1] is not None:
            return [self.shape(op.operands[0])[operands[1]]]
        if name.startswith(("arith.", "affine.", "util.align")):
            return [self._arithmetic(op, operands)]
        if name.startswith("scf."):
            for region in op.regions:
                for block in region.blocks:
                    self.run(block)
        return [self._result_shape(op, index, operands) for index in range(len(op.results))]

    def _arithmetic(self, op: Any, operands: list[Any]) -> int | None:
        name = op.name
        if not all(isinstance(operand, int) for operand in operands):
            return None
        if name == "arith.select":
            return int(operands[1] if operands[0] else operands[2])
        predicate = op.attributes["predicate"].value if name == "arith.cmpi" else 0
        signed = not name.endswith("ui") and predicate < len(_SIGNED_PREDICATES)
        values = [_wrapped(n, _width(value), signed) for n, value in zip(operands, op.operands, strict=True)]
        try:
            if name == "arith.cmpi":
                return int(_PREDICATES[predicate](*values))
            if name in _AFFINE_OPS:
                mapping = op.attributes["map"].value
                return int(_AFFINE_OPS[name](_affine(e, values, mapping.n_dims) for e in mapping.results))
            if name in ("arith.shli", "arith.shrui", "arith.shrsi") and values[1] >= _width(op.result):
                return None  # MLIR leaves the result undefined.
            if name not in _BINARY and name not in _CASTS:
                return None
            result = _BINARY[name](values[0], values[1]) if name in _BINARY else values[0]
        except (ZeroDivisionError, ValueError):
            return None
        # A narrow integer is kept as its bits, as a push constant holds it.
        return _wrapped(result, width := _width(op.result), signed=width == 64)

    def _result_shape(self, op: Any, index: int, operands: list[Any]) -> Shape | None:
        shape = shape_and_element(op.results[index].type)[0]
        if None not in shape:
            return shape or None
        name = op.name
        if name.endswith(".collapse_shape"):
            source = self.shape(op.operands[0])
            groups = [[source[dim.value] for dim in group] for group in op.attributes["reassociation"]]
            return tuple(None if None in group else math.prod(group) for group in groups)
        if name in _SIZE_OPERANDS:
            sizes = [self.known.get(value) for value in operand_group(op, _SIZE_OPERANDS[name])]
        elif name == "tensor.empty" or name.endswith(".expand_shape"):
            sizes = operands[-shape.count(None) :]
        elif name.startswith(("linalg.", "iree_linalg_ext.")):
            return self.shape(op.operands[index - len(op.results)])
        elif name.endswith(("cast", ".load_from_buffer")):
            return self.shape(op.operands[0])
        else:
            return shape
        remaining = iter(sizes)
        return tuple(next(remaining, None) if size is None else size for size in shape)


def _width(value: Any) -> int:
    return int(getattr(value.type, "width", 64))


def _wrapped(value: int, width: int, signed: bool) -> int:
    """Return what the lowest bits of a value stand for. MLIR's integers have no sign, so each op chooses one."""
    value %= 1 << width
    return value - (1 << width) if signed and value >> width - 1 else value


def _satisfies(value: int | None, alternatives: list[dict[str, int]]) -> bool:
    return value is None or any(
        row.get("umin", 0) <= value <= row.get("umax", value) and value % (row.get("udiv") or 1) == 0
        for row in alternatives
    )


def _affine(expression: Any, operands: list[int], dimensions: int) -> int:
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, ir.AffineDimExpr):
        return int(operands[expression.position])
    if isinstance(expression, ir.AffineSymbolExpr):
        return int(operands[dimensions + expression.position])
    lhs, rhs = (_affine(side, operands, dimensions) for side in (expression.lhs, expression.rhs))
    return _AFFINE[type(expression)](lhs, rhs)
