"""Rewrite a concatenation along an inner dimension as a gather, which IREE fuses with what reads it."""

import math
from typing import Any

from specmgr.iree.ir.mlir import producer_name, top_level_ops
from specmgr.iree.ir.ops import describe
from specmgr.iree.rewrites.dimensions import unary_step
from specmgr.iree.rewrites.gathers import CAST, CONCAT, SLICE, Gather, follows_movement
from specmgr.iree.rewrites.replacement import Replacement, Rewrite, producer, require, static_shape, users

# Each element of the result loads one from each piece, and then selects among those.
_MOST_LOADS = 6
_MOST_STEPS_TO_NORM = 5


def gather_last(concat: Any, new: Replacement) -> Rewrite:
    """Replace a concatenation unless it only goes into another, since one gather may do for both."""
    require(not _is_only_gathered(concat.results[0]))
    return gather(concat, new)


def gather(concat: Any, new: Replacement) -> Rewrite:
    """Replace a concatenation, with the slices and the concatenations that it is made from, such as those of a roll."""
    result = concat.results[0]
    shape = static_shape(result)
    require(_is_inner(concat) and not _is_rotation(concat))
    found = Gather(new, result)
    require(len(found.loads) <= _MOST_LOADS)
    # Triton loses sight of vectors in a remainder of a remainder, so pieces of the last dimension get their own loop.
    # The reshape after such a loop would break a norm into several dispatches.
    if 1 < (block := math.gcd(shape[-1], *found.last_sizes)) < shape[-1] and not _is_reduced(result):
        found = Gather(new, result, block)
    # IREE fuses an op that has no operands even into a broadcast, which would then be written out whole.
    require(found.has_operands or not any(map(_is_broadcast, users(result))))
    return new.instead_of(result, found.add())


def _is_inner(concat: Any) -> bool:
    """Whether the pieces interleave in memory. Otherwise IREE has them written in place."""
    return math.prod(static_shape(concat.results[0])[: concat.attributes["dim"].value]) > 1


def _is_only_gathered(value: Any) -> bool:
    """Whether a value only goes into further concatenations, whose gathers then read its pieces."""

    def passes_on(op: Any) -> bool:
        is_followed = op.name in (SLICE, CAST) or (len(op.results) == 1 and follows_movement(op.result))
        return is_followed and _is_only_gathered(op.result)

    return all(op.name == CONCAT or passes_on(op) for op in users(value))


def _is_rotation(concat: Any) -> bool:
    """Whether it swaps the halves of a whole tensor and negates one, which IREE does well by itself."""
    first, *others = concat.operands
    if producer_name(first) != "linalg.generic" or list(map(producer_name, others)) != [SLICE]:
        return False
    whole = producer(others[0]).operands[0]
    is_whole = whole.type == concat.results[0].type and producer_name(whole) != SLICE
    return is_whole and unary_step(producer(first)) == "arith.negf"


def _is_broadcast(op: Any) -> bool:
    is_copy = op.name == "linalg.generic" and len(top_level_ops(op)) == 1
    return bool(op.name == "linalg.broadcast" or is_copy)


def _is_reduced(value: Any, steps: int = _MOST_STEPS_TO_NORM) -> bool:
    """Whether a value goes into a reduction, through no more than a few reshapes and elementwise ops."""
    return steps > 0 and any(
        (op.name == "linalg.generic" and describe(op).reductions) or _is_reduced(op.results[0], steps - 1)
        for op in users(value)
        if op.name in ("linalg.generic", "tensor.collapse_shape", "tensor.expand_shape")
    )
