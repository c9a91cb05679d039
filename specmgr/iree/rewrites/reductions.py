"""Rewrite reductions that repeat the work of another, or that would leave most compute units idle."""

import math
from collections.abc import Sequence
from typing import Any

from specmgr.iree.ir.mlir import loops_of
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.rewrites.dimensions import unary_step, unchanged
from specmgr.iree.rewrites.generics import (
    add_cast,
    add_empty,
    add_generic,
    combiner_of,
    is_plain_sum,
    starts_at_zero,
)
from specmgr.iree.rewrites.replacement import (
    NotRewritableError,
    Replacement,
    Rewrite,
    producer,
    require,
    static_shape,
    users,
    with_shape,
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
# More results keep the GPU busy as they are, and so do shorter rows.
_MOST_RESULTS, _SHORTEST_ROW = 1024, 2048
_FEWEST_PARTS, _MOST_PARTS = 16, 1 << 13
_LOOPS = ("indexing_maps", "iterator_types")


def share_wider_sum(narrow: Any, new: Replacement) -> Rewrite:
    """Replace a sum by a rounded copy of the wider one, which IREE then merges with the model's own.

    PyTorch's group norm has both, one for its mean and one within its variance.
    """
    require(is_plain_sum(narrow))
    terms, result = narrow.operands[0], narrow.results[0]
    for extension in (op for op in users(terms) if unary_step(op) == "arith.extf"):
        for wide in filter(is_plain_sum, users(extension.results[0])):
            require(all(wide.attributes[name] == narrow.attributes[name] for name in _LOOPS))
            extended = new.copy(extension, [new.argument(terms), add_empty(new, extension.results[0].type)])
            total = new.copy(wide, [extended, _filled(new, wide, wide.results[0].type)])
            return new.instead_of(result, add_cast(new, "arith.truncf", total, result.type.element_type))
    raise NotRewritableError


def in_two_steps(op: Any, new: Replacement) -> Rewrite:
    """Replace the reduction of a large tensor to a few elements, as in a test for infinities or a global pool."""
    combiner = combiner_of(op)
    require(combiner in _IDEMPOTENT or (combiner in _SUMS and starts_at_zero(op)))
    terms, result, kept = op.operands[0], op.results[0], loops_of(indexing_maps(op)[1].value)
    shape, results, kind = static_shape(terms), math.prod(static_shape(result)), result.type.element_type
    require(results <= _MOST_RESULTS and math.prod(shape) >= max(_FEWEST_TERMS, results * _SHORTEST_ROW))
    # The parts are whole dimensions, since a reshape would keep IREE from fusing the other readers of the terms.
    reduced = [loop for loop in range(len(shape)) if loop not in kept]
    counts = [math.prod(shape[loop] for loop in reduced[:rank]) for rank in range(len(reduced))]
    ranks = [rank for rank, count in enumerate(counts) if _FEWEST_PARTS <= count <= _MOST_PARTS]
    require(ranks)
    outer = [loop for loop in range(len(shape)) if loop not in reduced[ranks[-1] :]]

    def step(value: Any, loops: Sequence[int | None], into: Any) -> Any:
        body, whole = f"%y = {combiner} %x0, %total : {kind}", (value, range(value.type.rank))
        return add_generic(new, value.type.shape, body, [whole], loops, initial=_filled(new, op, into))

    parts = step(new.argument(terms), outer, with_shape(result, [shape[loop] for loop in outer]))
    return new.instead_of(
        result, step(parts, [None if one is None else outer.index(one) for one in kept], result.type)
    )


def _filled(new: Replacement, reduction: Any, kind: Any) -> Any:
    """Add a tensor of some type that holds a reduction's initial value."""
    fill = producer(reduction.operands[1])
    return new.copy(fill, [unchanged(new, fill.operands[0]), add_empty(new, kind)], kind)
