"""Rewrite reductions that repeat the work of another, or that would leave all but one compute unit idle."""

import math
from typing import Any

from specmgr.iree.ir.mlir import ir, loops_of, producer_name, top_level_ops
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.rewrites.dimensions import unary_step, unchanged
from specmgr.iree.rewrites.replacement import (
    NotRewritableError,
    Replacement,
    Rewrite,
    producer,
    require,
    static_shape,
    users,
)

# The order of the terms does not matter to these, and nor does it matter how often the initial value is among them.
_IDEMPOTENT = {
    f"arith.{name}"
    for name in (
        "ori",
        "andi",
        "maximumf",
        "minimumf",
        "maxnumf",
        "minnumf",
        "maxsi",
        "minsi",
        "maxui",
        "minui",
    )
}
_SUMS = ("arith.addf", "arith.addi")
# One workgroup reads fewer terms than this in the time that a second launch takes.
_FEWEST_TERMS = 1 << 17
_FEWEST_PARTS, _MOST_PARTS = 16, 1 << 13


def share_wider_sum(narrow: Any, new: Replacement) -> Rewrite:
    """Replace a sum by a rounded copy of the wider one, which IREE then merges with the model's own.

    PyTorch's group norm has both, one for its mean and one within its variance.
    """
    require(_combiner(narrow) == "arith.addf" and _starts_at_zero(narrow))
    terms, result = narrow.operands[0], narrow.results[0]
    for extension in (op for op in users(terms) if unary_step(op) == "arith.extf"):
        for wide in users(extension.results[0]):
            if wide.name == narrow.name and _combiner(wide) == "arith.addf" and _starts_at_zero(wide):
                require(all(wide.attributes[name] == narrow.attributes[name] for name in _LOOPS))
                extended = new.copy(extension, [new.argument(terms), _empty(new, extension.results[0].type)])
                total = new.copy(wide, [extended, _filled(new, wide, wide.results[0].type)])
                return new.instead_of(result, _truncated(new, total, result.type))
    raise NotRewritableError


def in_two_steps(op: Any, new: Replacement) -> Rewrite:
    """Replace the reduction of a large tensor to one element, as in a test for infinities or a loss."""
    combiner = _combiner(op)
    require(combiner in _IDEMPOTENT or (combiner in _SUMS and _starts_at_zero(op)))
    terms, result = op.operands[0], op.results[0]
    shape, kind = static_shape(terms), result.type.element_type
    require(math.prod(static_shape(result)) == 1 and math.prod(shape) >= _FEWEST_TERMS)
    # The parts are whole dimensions, since a reshape would keep IREE from fusing the other readers of the terms.
    outer = shape[: max(rank for rank in range(len(shape)) if math.prod(shape[:rank]) <= _MOST_PARTS)]
    require(math.prod(outer) >= _FEWEST_PARTS)
    parts = _filled(new, op, ir.RankedTensorType.get(outer, kind))
    parts = _reduced(new, combiner, new.argument(terms), parts, [f"d{loop}" for loop in range(len(outer))])
    total = _reduced(new, combiner, parts, _filled(new, op, result.type), ["0"] * result.type.rank)
    return new.instead_of(result, total)


_LOOPS = ("indexing_maps", "iterator_types")


def _combiner(op: Any) -> str:
    """Return the name of the one op in the body, if a generic op only combines terms into a filled result."""
    if len(op.operands) != 2 or len(op.results) != 1 or producer_name(op.operands[1]) != "linalg.fill":
        return ""
    first, *rest = top_level_ops(op)
    arguments, terms = set(op.regions[0].blocks[0].arguments), indexing_maps(op)[0].value
    is_plain = (
        len(rest) == 1 and set(first.operands) == arguments and list(rest[0].operands) == list(first.results)
    )
    return first.name if is_plain and loops_of(terms) == list(range(terms.n_dims)) else ""


def _starts_at_zero(op: Any) -> bool:
    start = producer(op.operands[1]).operands[0]
    return producer_name(start) == "arith.constant" and not producer(start).attributes["value"].value


def _empty(new: Replacement, kind: Any) -> Any:
    return new.add(f"%0 = tensor.empty() : {kind}")


def _filled(new: Replacement, reduction: Any, kind: Any) -> Any:
    """Add a tensor of some type that holds a reduction's initial value."""
    fill = producer(reduction.operands[1])
    return new.copy(fill, [unchanged(new, fill.operands[0]), _empty(new, kind)], kind)


def _truncated(new: Replacement, value: Any, kind: Any) -> Any:
    step = f"arith.truncf %a : {value.type.element_type} to {kind.element_type}"
    return _generic(new, step, value, _empty(new, kind), [f"d{loop}" for loop in range(kind.rank)])


def _reduced(new: Replacement, combiner: str, terms: Any, initial: Any, kept: list[str]) -> Any:
    return _generic(new, f"{combiner} %a, %b : {terms.type.element_type}", terms, initial, kept)


def _generic(new: Replacement, step: str, terms: Any, initial: Any, kept: list[str]) -> Any:
    """Add an op over the dimensions of `terms`. Its result has the indices `kept`, and it reduces the other loops."""
    loops = [f"d{loop}" for loop in range(terms.type.rank)]
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(own)})>" for own in (loops, kept))
    iterators = ", ".join('"parallel"' if loop in kept else '"reduction"' for loop in loops)
    term, result = terms.type.element_type, initial.type.element_type
    text = f"""%0 = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
        ins(%in0 : {terms.type}) outs(%in1 : {initial.type}) {{
        ^bb0(%a: {term}, %b: {result}): %1 = {step} linalg.yield %1 : {result} }} -> {initial.type}"""
    return new.add(text, terms, initial)
