"""Bound the values that a dispatch computes, given bounds on the integer tensors that it loads."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from specmgr.core import elements
from specmgr.iree.ir.executables import LOADS
from specmgr.iree.ir.interpreter import Interpreter
from specmgr.iree.ir.mlir import ir, shape_and_element, top_level_ops
from specmgr.iree.ir.ops import describe

Interval = tuple[float, float]
"""The least and the greatest value. That of a tensor holds for all of its elements."""

_ANY: Interval = (-math.inf, math.inf)
# The elements of each of these are among those of its first operand.
_REARRANGEMENTS = {
    *(
        "tensor.extract",
        "tensor.extract_slice",
        "tensor.collapse_shape",
        "tensor.expand_shape",
        "tensor.cast",
    ),
    *("linalg.fill", "linalg.broadcast", "linalg.transpose", "linalg.copy", "iree_linalg_ext.gather"),
    *("util.assume.int", "iree_tensor_ext.compute_barrier"),
}
# Each of these only rises or only falls with each operand, so its extremes are at the corners.
_MONOTONIC: dict[str, Callable[..., float]] = {
    **dict.fromkeys(["arith.addi", "arith.addf"], operator.add),
    **dict.fromkeys(["arith.subi", "arith.subf"], operator.sub),
    **dict.fromkeys(["arith.muli", "arith.mulf"], operator.mul),
    **dict.fromkeys(["arith.maxsi", "arith.maxui", "arith.maximumf", "arith.maxnumf"], max),
    **dict.fromkeys(["arith.minsi", "arith.minui", "arith.minimumf", "arith.minnumf"], min),
    **dict.fromkeys(["arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui"], operator.pos),
    **dict.fromkeys(["arith.trunci", "arith.sitofp", "arith.uitofp", "arith.extf"], operator.pos),
    **dict.fromkeys(["arith.fptosi", "arith.fptoui"], math.trunc),
    "math.floor": math.floor,
    "math.ceil": math.ceil,
}
# So do these, if the second operand is above 0.
_DIVISIONS: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(["arith.divui", "arith.floordivsi"], operator.floordiv),
    **dict.fromkeys(["arith.shrui", "arith.shrsi"], lambda a, b: a // 2 ** min(b, 64)),
    "arith.divsi": lambda a, b: math.trunc(a / b),
    "arith.divf": operator.truediv,
}
_SIGNED_ORDERINGS: dict[int, Callable[..., float]] = {
    2: operator.lt,
    3: operator.le,
    4: operator.gt,
    5: operator.ge,
}
# A float holds every integer up to this exactly.
_EXACT = {"f64": 2**53, "f32": 2**24, "f16": 2**11}


def inputs_of(value: Any) -> Sequence[Any]:
    """Return the scalars and tensors that a value's elements are computed from. A load has none."""
    if isinstance(value, ir.BlockArgument):
        op = value.owner.owner.operation
        is_input = op.name == "linalg.generic" and value.arg_number < len(op.operands) - len(op.results)
        return [op.operands[value.arg_number]] if is_input else []
    op = value.owner.operation
    if op.name == "linalg.generic":
        return [top_level_ops(op)[-1].operands[value.result_number]]
    if op.name in _REARRANGEMENTS:
        return [op.operands[value.result_number]]
    return [] if op.name in LOADS else list(op.operands)


class Intervals:
    """Evaluates a dispatch's arithmetic on intervals. What it cannot follow may have any value of its type."""

    def __init__(self, values: Interpreter) -> None:
        self._values = values
        self._loop_sizes: dict[Any, Sequence[int]] = {}

    def of(self, wanted: Sequence[Any], loaded: Mapping[Any, Interval]) -> list[Interval]:
        """Return the interval of each wanted value, given those of the loaded tensors."""
        found: dict[Any, Interval] = dict(loaded)

        def interval(value: Any) -> Interval:
            if value not in found:
                own = self._compute(value, [interval(one) for one in inputs_of(value)])
                found[value] = _within_type(own, shape_and_element(value.type)[1])
            return found[value]

        return list(map(interval, wanted))

    def _compute(self, value: Any, inputs: Sequence[Interval]) -> Interval:
        if isinstance(known := self._values.known.get(value), int):
            width = getattr(value.type, "width", 64)  # The interpreter keeps a narrow integer as its bits.
            signed = known - (1 << width) if width > 1 and known >= 1 << width - 1 else known
            return signed, signed
        op = None if isinstance(value, ir.BlockArgument) else value.owner.operation
        if op is None or op.name == "linalg.generic" or op.name in _REARRANGEMENTS:
            return inputs[0] if inputs else _ANY
        if op.name == "arith.constant":
            return _constant(op.attributes["value"])
        if op.name == "linalg.index":
            if op.parent not in self._loop_sizes:
                self._loop_sizes[op.parent] = describe(op.parent, self._values).sizes
            sizes = self._loop_sizes[op.parent]
            return (0, sizes[op.attributes["dim"].value] - 1) if sizes else _ANY
        if op.name.endswith("ui") and op.name != "arith.fptoui":
            inputs = [_unsigned(own, operand) for own, operand in zip(inputs, op.operands, strict=True)]
        return _arithmetic(op, inputs)


def _arithmetic(op: Any, inputs: Sequence[Interval]) -> Interval:
    name = op.name
    if name == "arith.select":
        ways = [way for way, taken in ((inputs[1], inputs[0][1]), (inputs[2], not inputs[0][0])) if taken]
        return min(low for low, _ in ways), max(high for _, high in ways)
    if not inputs or not all(math.isfinite(end) for own in inputs for end in own):
        return _ANY
    first, last = inputs[0], inputs[-1]
    if name in ("arith.remsi", "arith.remui") and last[0] > 0:
        return 0 if first[0] >= 0 else 1 - last[1], min(max(first[1], 0), last[1] - 1)
    if name == "arith.andi" and (masks := [high for low, high in inputs if low >= 0]):
        return 0, min(masks)
    if name == "arith.extsi" and str(op.operands[0].type) == "i1":
        return -first[1], -first[0]
    if name == "arith.cmpi":
        function = _SIGNED_ORDERINGS.get(op.attributes["predicate"].value)
    else:
        function = _MONOTONIC.get(name) or (_DIVISIONS.get(name) if last[0] > 0 else None)
    if function is None:
        return _ANY
    corners = [function(a, b) for a in first for b in last] if len(inputs) > 1 else list(map(function, first))
    return min(corners), max(corners)


def _constant(value: Any) -> Interval:
    if isinstance(value, ir.FloatAttr):
        return value.value, value.value
    if isinstance(value, ir.DenseIntElementsAttr) and str(value.type.element_type) in (
        "i8",
        "i16",
        "i32",
        "i64",
    ):
        data = np.array(value)
        return (int(data.min()), int(data.max())) if data.size else _ANY
    return _ANY


def _unsigned(interval: Interval, value: Any) -> Interval:
    return interval if interval[0] >= 0 else (0, 2 ** getattr(value.type, "width", 64) - 1)


def _within_type(interval: Interval, element: str) -> Interval:
    """Return the interval if no value in it wraps around or is rounded, and otherwise that of the whole type."""
    if elements.is_float(element):
        return interval if all(abs(end) <= _EXACT.get(element, 0) for end in interval) else _ANY
    half = 2 ** (elements.bits(element) - 1)
    whole = (0, 1) if element == "i1" else (-half, half - 1)
    return interval if whole[0] <= interval[0] and interval[1] <= whole[1] else whole
