"""Make one attention op of a matmul, a softmax and a matmul, which is how ONNX and many older models spell it.

The scores then stay on the chip. Whatever is added to them becomes the attention's mask.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.iree.ir.mlir import ir, loops_of, producer_name, top_level_ops
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.release import ATTENTION
from specmgr.iree.rewrites.dimensions import RESHAPES, is_whole, only_step, unary_step
from specmgr.iree.rewrites.generics import add_empty, add_generic, is_plain_sum, reshaped
from specmgr.iree.rewrites.replacement import (
    NotRewritableError,
    Replacement,
    Rewrite,
    producer,
    require,
    static_shape,
    with_shape,
)
from specmgr.iree.rewrites.slices import require_no_other_readers

_MATMUL = "linalg.batch_matmul"
_CASTS = ("arith.extf", "arith.truncf")
# Outside these bounds, and in f32, the fused kernel may be the slower.
_ELEMENTS, _FEWEST_QUERIES, _WIDEST_HEAD = ("f16", "bf16"), 16, 256
# In each type, a bias below this swallows a score, so a row that has only such biases gets equal weights.
_SWALLOWS = {"f16": -3e4, "bf16": -3e4, "f32": -5e8}
# The mask then has this, which does the same in f32, and which stays finite when it is multiplied by log2(e).
_MASKED = -1e30
# The loops are the batch, the queries, the result's columns, the head and the keys.
_MAPS = {
    "query": "b, m, h",
    "key": "b, k, h",
    "value": "b, k, n",
    "scale": "",
    "mask": "b, m, k",
    "result": "b, m, n",
}


@dataclass(frozen=True)
class _Step:
    """An op between the product of the queries and the keys, and the softmax."""

    op: Any
    place: int = 0
    """Which of its operands has the scores."""
    factor: float = 1.0
    adds_bias: bool = False


def fuse(rounding: Any, new: Replacement) -> Rewrite:
    """Replace an attention, given the op that rounds the sums of its weighted values."""
    require(unary_step(rounding) == "arith.truncf")
    weights, value = _factors(producer(rounding.operands[0], _MATMUL))
    product, steps = _steps_to(_softmax_input(weights))
    query, key = _factors(product)
    (batch, queries, head), (_, keys, width) = static_shape(query), static_shape(value)
    result, element = rounding.results[0], query.type.element_type
    require(static_shape(product.results[0]) == [batch, queries, keys])
    require(
        str(element) in _ELEMENTS and all(one.type.element_type == element for one in (key, value, result))
    )
    require(queries >= _FEWEST_QUERIES and max(head, width) <= _WIDEST_HEAD)
    scale = math.prod(step.factor for step in steps)
    operands = {
        "query": new.argument(query),
        "key": _transposed(new, new.argument(key)),
        "value": new.argument(value),
        "scale": new.add(f"%0 = arith.constant {scale:.9e} : f32"),
    }
    if biasing := list(itertools.dropwhile(lambda step: not step.adds_bias, steps)):
        operands["mask"] = reshaped(new, _mask(new, biasing), [batch, queries, keys])
    require_no_other_readers(result, product, new)
    return new.instead_of(result, _attention(new, operands, result.type))


def _factors(matmul: Any) -> tuple[Any, Any]:
    left, right, start = matmul.operands
    maps = [loops_of(own.value) for own in indexing_maps(matmul)]
    require(
        maps == [[0, 1, 3], [0, 3, 2], [0, 1, 2]] and _number(producer(start, "linalg.fill").operands[0]) == 0
    )
    return left, right


def _softmax_input(weights: Any) -> Any:
    """Return what a softmax is taken of. Whatever it subtracts from each row first makes no difference."""
    while _only_recasts(division := producer(weights)):
        weights = division.operands[0]
    powers, total = _by_row(division, "arith.divf")
    summing, power = producer(total), producer(powers)
    require(is_plain_sum(summing) and summing.operands[0] == powers and _has_rows(summing, 1))
    require(unary_step(power) == "math.exp")
    return _by_row(producer(power.operands[0]), "arith.subf")[0]


def _by_row(op: Any, name: str) -> tuple[Any, Any]:
    """Return the operands of an op that combines each element of a tensor with one number for each row."""
    require(op.name == "linalg.generic" and only_step(op) == (name, [0, 1]))
    require(is_whole(op, 0) and _has_rows(op, 1) and is_whole(op, -1))
    return op.operands[0], op.operands[1]


def _has_rows(op: Any, operand: int) -> bool:
    own = indexing_maps(op)[operand].value
    return loops_of(own) == [*range(own.n_dims - 1), None]


def _only_recasts(op: Any) -> bool:
    """Whether an op only changes the type of some matrices, or how their batch is shaped."""
    if op.name in RESHAPES:
        return static_shape(op.operands[0])[-2:] == static_shape(op.results[0])[-2:]
    return unary_step(op) in _CASTS


def _steps_to(scores: Any) -> tuple[Any, list[_Step]]:
    """Return the matmul that some scores come from, and the steps after it in their order."""
    op = producer(scores)
    if op.name == _MATMUL:
        return op, []
    for step in _readings(op):
        with contextlib.suppress(NotRewritableError):
            product, earlier = _steps_to(op.operands[step.place])
            return product, [*earlier, step]
    raise NotRewritableError


def _readings(op: Any) -> Iterator[_Step]:
    """Yield each way in which an op scales one of its operands, adds to it or hides some of it."""
    if _only_recasts(op):
        yield _Step(op)
        return
    require(op.name == "linalg.generic" and is_whole(op, -1))
    step, inputs = producer(top_level_ops(op)[-1].operands[0]), list(op.regions[0].blocks[0].arguments)[:-1]
    places = [inputs.index(one) if one in inputs else None for one in step.operands]
    numbers = [
        _number(one if at is None else op.operands[at]) for at, one in zip(places, step.operands, strict=True)
    ]
    require(len(places) > 1 and (None, None) not in zip(places, numbers, strict=True))
    # The values that a select chooses from are its last two operands.
    for side, other in ((-2, numbers[-1]), (-1, numbers[-2])):
        if (place := places[side]) is None or places.count(place) > 1 or not is_whole(op, place):
            continue
        if step.name == "arith.addf" or (step.name == "arith.select" and other and other < _swallowing(op)):
            yield _Step(op, place, adds_bias=True)
        elif other and other > 0 and step.name == "arith.mulf":
            yield _Step(op, place, other)
        elif other and other > 0 and (step.name, side) == ("arith.divf", -2):
            yield _Step(op, place, 1 / other)


def _number(value: Any) -> float | None:
    """Return the value of a constant float, or of a tensor that has only that."""
    if producer_name(value) in _CASTS:
        return _number(value.owner.operands[0])
    if producer_name(value) != "arith.constant":
        return None
    constant = value.owner.attributes["value"]
    if isinstance(constant, ir.DenseElementsAttr) and constant.is_splat:
        constant = constant.get_splat_value()
    return constant.value if isinstance(constant, ir.FloatAttr) else None


def _swallowing(op: Any) -> float:
    return _SWALLOWS[str(op.results[0].type.element_type)]


def _mask(new: Replacement, steps: Sequence[_Step]) -> Any:
    """Compute what some steps make of scores that are all zero."""
    kind = steps[0].op.operands[steps[0].place].type
    bias = new.add(f"%0 = arith.constant dense<0.0> : {kind}")
    for step in steps:
        operands = enumerate(step.op.operands)
        bias = new.copy(
            step.op, [bias if place == step.place else _given(new, one) for place, one in operands]
        )
    element, limit = bias.type.element_type, _swallowing([step.op for step in steps if step.adds_bias][-1])
    wide, widening = (
        ("%x0", "") if str(element) == "f32" else ("%wide", f"%wide = arith.extf %x0 : {element} to f32")
    )
    body = f"""{widening}
        %limit = arith.constant {limit:.1e} : f32
        %masked = arith.constant {_MASKED:.1e} : f32
        %minus_infinity = arith.constant 0xFF800000 : f32
        %is_low = arith.cmpf olt, {wide}, %limit : f32
        %is_finite = arith.cmpf ogt, {wide}, %minus_infinity : f32
        %is_masked = arith.andi %is_low, %is_finite : i1
        %y = arith.select %is_masked, %masked, {wide} : f32"""
    return add_generic(new, bias.type.shape, body, [(bias, range(bias.type.rank))], element=ir.F32Type.get())


def _given(new: Replacement, value: Any) -> Any:
    """A number that the rewrite relies on is copied, and so is matched."""
    is_copied = _number(value) is not None or producer_name(value) == "tensor.empty"
    return new.copy(producer(value), ()) if is_copied else new.argument(value)


def _transposed(new: Replacement, matrices: Any) -> Any:
    batch, rows, columns = matrices.type.shape
    empty = add_empty(new, with_shape(matrices, [batch, columns, rows]))
    operands = f"ins(%in0 : {matrices.type}) outs(%in1 : {empty.type})"
    return new.add(f"%0 = linalg.transpose {operands} permutation = [0, 2, 1]", matrices, empty)


def _attention(new: Replacement, operands: Mapping[str, Any], kind: Any) -> Any:
    maps = ", ".join(f"affine_map<(b, m, n, h, k) -> ({_MAPS[name]})>" for name in (*operands, "result"))
    names = ", ".join(f"%in{number}" for number in range(len(operands)))
    types = ", ".join(str(one.type) for one in operands.values())
    text = f"""%empty = tensor.empty() : {kind}
        %0 = {ATTENTION} <indexing_maps = [{maps}]> ins({names} : {types}) outs(%empty : {kind}) {{
        ^bb0(%score: f32):
          iree_linalg_ext.yield %score : f32
        }} -> {kind}"""
    return new.add(text, *operands.values())
