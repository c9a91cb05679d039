"""Recognise plain reductions, and add generic ops and reshapes to a replacement."""

import math
from collections.abc import Sequence
from typing import Any

from specmgr.iree.ir.mlir import ir, producer_name
from specmgr.iree.rewrites.dimensions import is_whole, only_step
from specmgr.iree.rewrites.replacement import Replacement, producer, with_shape

Operand = tuple[Any, Sequence[int | None]]
"""A tensor, and the loop that runs along each of its dimensions. One of size 1 may have None."""


def combiner_of(op: Any) -> str:
    """Return the name of the one op in the body, if a generic op only combines terms into a filled result."""
    if op.name != "linalg.generic" or len(op.operands) != 2 or producer_name(op.operands[1]) != "linalg.fill":
        return ""
    name, arguments = only_step(op)
    return name if set(arguments) == {0, 1} and is_whole(op, 0) else ""


def starts_at_zero(op: Any) -> bool:
    start = producer(op.operands[1]).operands[0]
    return producer_name(start) == "arith.constant" and not producer(start).attributes["value"].value


def is_plain_sum(op: Any) -> bool:
    return combiner_of(op) == "arith.addf" and starts_at_zero(op)


def add_empty(new: Replacement, kind: Any) -> Any:
    return new.add(f"%0 = tensor.empty() : {kind}")


def add_generic(
    new: Replacement,
    sizes: Sequence[int],
    body: str,
    operands: Sequence[Operand],
    kept: Sequence[int | None] | None = None,
    element: Any = None,
    initial: Any = None,
    tables: Sequence[Any] = (),
) -> Any:
    """Add an op with loops of some sizes, whose body computes `%y` from `%x0`, `%x1` and so on. An empty one copies.

    If only some loops are `kept`, it reduces the others into `%total`, from zero unless that has an `initial` tensor.
    The body may extract from `tables`, whose names `%inN` go on from the number of the operands.
    """
    element = element or operands[0][0].type.element_type
    kept = range(len(sizes)) if kept is None else kept
    if initial is None:
        kind = ir.RankedTensorType.get([1 if loop is None else sizes[loop] for loop in kept], element)
        initial = add_empty(new, kind)
        if len(kept) < len(sizes):
            fill = f"%0 = linalg.fill ins(%zero : {element}) outs(%in0 : {kind}) -> {kind}"
            initial = new.add(f"%zero = arith.constant 0.0 : {element}\n{fill}", initial)
    values, loops = [value for value, _ in operands], range(len(sizes))
    maps = (
        f"affine_map<({_indices(loops)}) -> ({_indices(own)})>" for _, own in (*operands, (initial, kept))
    )
    iterators = ", ".join('"parallel"' if loop in kept else '"reduction"' for loop in loops)
    names = ", ".join(f"%in{number}" for number in range(len(values)))
    arguments = ", ".join(f"%x{number}: {value.type.element_type}" for number, value in enumerate(values))
    result = initial.type.element_type
    types = ", ".join(str(value.type) for value in values)
    text = f"""%0 = linalg.generic {{indexing_maps = [{", ".join(maps)}], iterator_types = [{iterators}]}}
        ins({names} : {types}) outs(%in{len(values) + len(tables)} : {initial.type}) {{
        ^bb0({arguments}, %total: {result}):
        {body}
        linalg.yield {"%y" if body else "%x0"} : {result} }} -> {initial.type}"""
    return new.add(text, *values, *tables, initial)


def add_cast(new: Replacement, name: str, value: Any, element: Any) -> Any:
    """Add an op that gives each element another type, with the op of that name."""
    step = f"%y = {name} %x0 : {value.type.element_type} to {element}"
    return add_generic(new, value.type.shape, step, [(value, range(value.type.rank))], element=element)


def reshaped(new: Replacement, value: Any, shape: Sequence[int]) -> Any:
    """Add a reshape that only splits dimensions, or only joins them."""
    own, kind = list(value.type.shape), with_shape(value, shape)
    if own == list(shape):
        return value
    if len(own) > len(shape):
        text = f"tensor.collapse_shape %in0 {_groups(own, shape)}"
    else:
        text = f"tensor.expand_shape %in0 {_groups(shape, own)} output_shape {list(shape)}"
    return new.add(f"%0 = {text} : {value.type} into {kind}", value)


def _groups(fine: Sequence[int], coarse: Sequence[int]) -> list[list[int]]:
    """Return the dimensions of one shape that make up each of another's. The last gets all that are left."""
    groups, start = [], 0
    for size in coarse[:-1]:
        end = next(end for end in range(start + 1, len(fine)) if math.prod(fine[start:end]) == size)
        groups.append(list(range(start, end)))
        start = end
    return [*groups, list(range(start, len(fine)))]


def _indices(loops: Sequence[int | None]) -> str:
    return ", ".join("0" if loop is None else f"d{loop}" for loop in loops)
