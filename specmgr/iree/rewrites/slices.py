"""Rewrite the slices of a fused projection, which IREE either copies or reads in a dispatch of their own."""

import math
from typing import Any

from specmgr.iree.rewrites.dimensions import (
    MATMULS,
    groups_of,
    is_weight,
    operand_dimensions,
    resized_copy,
    unchanged,
)
from specmgr.iree.rewrites.gathers import SLICE
from specmgr.iree.rewrites.replacement import (
    Replacement,
    Rewrite,
    ops_between,
    producer,
    require,
    static_shape,
    users,
)

FEWEST_FUSED_ROWS = 16
"""IREE fuses matmuls side by side only if they have this many rows."""

_MOST_GATE_OPS = 16


def reshape_first(expand: Any, new: Replacement) -> Rewrite:
    """Replace the reshape of a slice by the slice of a reshape.

    IREE moves a slice into the dispatch that reads it, but not past a reshape that divides the sliced dimension.
    """
    part = producer(expand.operands[0], SLICE)
    dimension, offset, size = _range_of(part)
    whole, sizes = static_shape(part.operands[0]), static_shape(expand.results[0])
    divided = [own for own in groups_of(expand)[dimension] if sizes[own] > 1]
    require(len(divided) > 1 and not is_weight(part.operands[0]))
    outer, step = divided[0], size // sizes[divided[0]]
    require(offset % step == 0 and whole[dimension] % step == 0)
    source = new.argument(part.operands[0])
    expanded = resized_copy(new, expand, [source], outer, whole[dimension] // step)
    return new.instead_of(expand.results[0], new.slice(expanded, outer, offset // step, size // step))


def slice_weights(part: Any, new: Replacement) -> Rewrite:
    """Compute one half of a gated projection from half of its weights.

    IREE then fuses the two matmuls side by side, with the gate as their epilogue.
    """
    halves = users(part.operands[0])
    require(len(halves) == 2 and all(half.name == SLICE for half in halves))
    (dimension, first, size), (other, second, other_size) = sorted(map(_range_of, halves))
    require((other, first, second, other_size) == (dimension, 0, size, size))
    require(_elementwise_users(halves[0]) & _elementwise_users(halves[1]))

    def sliced(value: Any, dimension: int, offset: int, size: int) -> Any:
        if is_weight(value):
            return new.slice(new.argument(value), dimension, offset, size)
        op, length, operands = producer(value), static_shape(value)[dimension], []
        for operand, own in zip(op.operands, operand_dimensions(op, dimension), strict=True):
            if own is None:
                operands.append(unchanged(new, operand))
            else:
                step = static_shape(operand)[own] // length
                operands.append(sliced(operand, own, offset * step, size * step))
        return resized_copy(new, op, operands, dimension, size)

    result = sliced(part.operands[0], *_range_of(part))
    matmuls = [op for op in ops_between(part.operands[0], new.inputs) if op.name in MATMULS]
    require(len(matmuls) == 1 and row_count(matmuls[0]) >= FEWEST_FUSED_ROWS)
    require_no_other_readers(part.operands[0], matmuls[0], new)
    return new.instead_of(part.results[0], result)


def row_count(matmul: Any) -> int:
    return math.prod(static_shape(matmul.results[0])[:-1])


def require_no_other_readers(result: Any, matmul: Any, new: Replacement) -> None:
    """Refuse a rewrite after which a matmul would still run, since something else reads what follows from it."""
    ops, following = ops_between(result, new.inputs), {matmul}
    for op in ops[:-1]:
        if op in following:
            following.update(users(op.results[0]))
    require(following <= set(ops))


def _range_of(part: Any) -> tuple[int, int, int]:
    """Return the dimension, the offset and the size of a slice, which must be contiguous and cut no other dimension."""
    whole, sizes = static_shape(part.operands[0]), static_shape(part.results[0])
    require(len(part.operands) == 1 and len(whole) == len(sizes))
    cut = [dimension for dimension, size in enumerate(sizes) if size != whole[dimension]]
    require(len(cut) == 1 and set(part.attributes["static_strides"]) == {1})
    return cut[0], list(part.attributes["static_offsets"])[cut[0]], sizes[cut[0]]


def _elementwise_users(op: Any) -> set[Any]:
    """Return the nearest ops that follow from one through ops which keep its shape."""
    shape, found = op.results[0].type.shape, [op]
    for known in found:
        if len(found) < _MOST_GATE_OPS:
            generics = (one for one in users(known.results[0]) if one.name == "linalg.generic")
            found += (one for one in generics if [own.type.shape for own in one.results] == [shape])
    return set(found)
