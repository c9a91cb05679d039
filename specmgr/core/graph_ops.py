"""Express gathers, scatters, argmaxes and tests as plain loop nests, so that a generator needs no case for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specmgr.core import elements
from specmgr.core.graph import (
    Affine,
    Apply,
    Argument,
    Constant,
    Extract,
    Indices,
    InexpressibleError,
    LoopIndex,
    Nest,
    Parameter,
    Result,
    Scalar,
    Splat,
    Tensor,
    coordinates,
    scalars_in,
)
from specmgr.core.index import Index

Operands = Sequence[tuple[Tensor, Indices]]
"""Tensors, each with its index map."""

# MLIR's predicates that put numbers in order. Each has whether the largest wins, and whether the first of equals does.
_ORDERS = {
    **{("cmpf", 2): (True, True), ("cmpf", 3): (True, False)},
    **{("cmpf", 4): (False, True), ("cmpf", 5): (False, False)},
    **{("cmpi", 4): (True, True), ("cmpi", 5): (True, False)},
    **{("cmpi", 2): (False, True), ("cmpi", 3): (False, False)},
}
_FLOATS_EQUAL, _FLOATS_UNORDERED, _INTEGERS_EQUAL, INTEGERS_LESS = 1, 14, 0, 2


@dataclass(frozen=True)
class Lookup:
    """How a gather or a scatter finds, for each element of a batch of slices, its place in a table."""

    sizes: Indices
    """The batch's dimensions, and then those of a slice."""
    table: Tensor
    indices: Tensor
    mask: Tensor | None
    dimension_map: Sequence[int]

    @property
    def batch_rank(self) -> int:
        return len(self.sizes) - len(self.table.shape) + len(self.dimension_map)

    def operands(self, slices: Tensor) -> Operands:
        """Return the operands of a nest over the slices: those, each coordinate of the indices, and the mask."""
        loops = coordinates(len(self.sizes))
        batch, rank = loops[: self.batch_rank], len(self.indices.shape)
        columns = [(self.indices, (*batch, Index.of(n))[:rank]) for n in range(len(self.dimension_map))]
        return [(slices, loops), *columns, *([(self.mask, batch)] if self.mask else [])]

    def enabled(self) -> Scalar | None:
        """Return whether the mask lets the current slice through, if there is a mask."""
        if not self.mask:
            return None
        return Apply("i1", "trunci", (Argument(self.mask.element, 1 + len(self.dimension_map)),))

    def place(self) -> tuple[Scalar, ...]:
        """Return the index into the table. That of a masked slice need not be valid, so 0 stands in for it."""
        starts: dict[int, Scalar] = {}
        for number, dimension in enumerate(self.dimension_map, 1):
            starts[dimension] = Apply("i64", "index_cast", (Argument(self.indices.element, number),))
            if enabled := self.enabled():
                starts[dimension] = select(enabled, starts[dimension], Constant("i64", 0))
        within = (LoopIndex("i64", loop) for loop in range(self.batch_rank, len(self.sizes)))
        return (*(starts[dimension] for dimension in sorted(starts)), *within)


def elementwise(sizes: Indices, operands: Operands, yields: Sequence[Scalar]) -> list[Result]:
    """Return the results of a nest that has no reductions."""
    loops = coordinates(len(sizes))
    unset = [(Splat(one.element, sizes, Constant(one.element, 0)), loops) for one in yields]
    return _results(sizes, [*operands, *unset], yields)


def gather(lookup: Lookup, initial: Tensor) -> Result:
    value: Scalar = Extract(initial.element, lookup.table, lookup.place())
    if enabled := lookup.enabled():
        value = select(enabled, value, Argument(initial.element, 0))
    return elementwise(lookup.sizes, lookup.operands(initial), [value])[0]


def with_uniform_result(nest: Nest) -> list[Tensor]:
    """Split off a last result that has one value throughout, as the size of an adaptive pool's windows may."""
    *kept, last = nest.yields
    read = (node.operand for one in kept for node in scalars_in(one) if isinstance(node, Argument))
    if len(kept) != 1 or not isinstance(last, Constant | Parameter) or len(nest.operands) - 1 in read:
        raise InexpressibleError("one of its ops has results with different loops")
    rest = replace(nest, operands=nest.operands[:-1], maps=nest.maps[:-1], outputs=1, yields=nest.yields[:-1])
    return [*rest.results(), Splat(last.element, nest.operands[-1].shape, last)]


def with_wide_booleans(nest: Nest) -> Nest:
    """Restate an `any` or an `all` on the bytes in which IREE keeps its result, so that it is a plain reduction."""

    def widened(value: Scalar, output: int) -> Scalar:
        start, total = nest.operands[output], Argument(value.element, output)
        if not (isinstance(start, Splat) and isinstance(start.fill, Constant) and start.fill.value in (0, 1)):
            return value
        match value:
            case Apply(name="extui", inputs=(Apply(element="i1", name="ori" | "andi") as step,)):
                for old, term in (step.inputs, step.inputs[::-1]):
                    match old:
                        case Apply(name="trunci", inputs=(Argument() as own,)) if own.operand == output:
                            return Apply(value.element, step.name, (total, replace(value, inputs=(term,))))
        return value

    return replace(nest, yields=tuple(widened(one, n) for n, one in enumerate(nest.yields, nest.inputs)))


def is_argmax(nest: Nest) -> bool:
    """Whether a nest reduces one loop to a value and to something that a comparison selects."""
    if (nest.outputs, len(nest.reductions)) != (2, 1):
        return False
    return isinstance(last := nest.yields[1], Apply) and last.name == "select"


def argmax(nest: Nest) -> list[Result]:
    """Return the results of an argmax or an argmin, from one reduction for the best value and one for its position.

    They are those of a loop that goes through the terms in order, with its ties and its NaNs.
    """
    test, term, label, stops_at_nan = _parts_of_argmax(nest)
    (largest, first), [loop] = _ORDERS[test.name, test.predicate], nest.reductions
    element, is_float, kept = term.element, elements.is_float(term.element), nest.maps[-1]
    inputs, shape = list(zip(nest.operands, nest.maps, strict=True))[: nest.inputs], nest.operands[-1].shape
    length = nest.sizes[loop].constant
    counter = "i32" if length is not None and length < 1 << 30 else "i64"
    position = Apply(counter, "index_cast", (LoopIndex("i64", loop),))

    def reduced(name: str, value: Scalar) -> Result:
        """Reduce a value. Later reductions get the result as their next operand."""
        start = Splat(value.element, shape, _identity(name, value.element))
        total = Apply(value.element, name, (value, Argument(value.element, len(inputs))))
        [result] = _results(nest.sizes, [*inputs, (start, kept)], [total])
        inputs.append((result, kept))
        return result

    def latest() -> Scalar:
        return Argument(inputs[-1][0].element, len(inputs) - 1)

    def where(name: str, condition: Scalar, value: Scalar) -> Scalar:
        return select(condition, value, _identity(name, value.element))

    best_of = ("max" if largest else "min") + ("numf" if is_float else "si")
    ends = []
    if stops_at_nan:  # No term wins after a NaN, so only those before the first one count.
        ends = [
            reduced("minsi", where("minsi", Apply("i1", "cmpf", (term, term), _FLOATS_UNORDERED), position))
        ]
        term = where(best_of, Apply("i1", "cmpi", (position, latest()), INTEGERS_LESS), term)
    best = reduced(best_of, term)
    is_best = Apply("i1", test.name, (term, latest()), _FLOATS_EQUAL if is_float else _INTEGERS_EQUAL)
    position_of = "minsi" if first else "maxsi"
    found = reduced(position_of, where(position_of, is_best, position))

    tensors = [best, found, *nest.operands[-2:], *ends]
    new, place, old, old_label, *end = (Argument(one.element, n) for n, one in enumerate(tensors))
    wins = replace(test, inputs=(new, old))
    value = select(wins, new, old)
    if end:
        is_clean = Apply("i1", "cmpi", (end[0], _identity("minsi", counter)), _INTEGERS_EQUAL)
        value = select(is_clean, value, Constant(element, math.nan))
    point: dict[int, Scalar] = {int(str(own)[1:]): LoopIndex("i64", n) for n, own in enumerate(kept)}
    # Where no term wins, the position is no valid index.
    point[loop] = Apply("i64", "index_cast", (select(wins, place, Constant(counter, 0)),))
    rows = coordinates(len(shape))
    chosen = select(wins, _at(label, nest, point), old_label)
    return elementwise(shape, [(one, rows) for one in tensors], [value, chosen])


def _parts_of_argmax(nest: Nest) -> tuple[Apply, Scalar, Scalar, bool]:
    """Return the comparison, the term, what is kept of the winner, and whether a NaN becomes the best value."""

    def is_result(node: Scalar, number: int) -> bool:
        return isinstance(node, Argument) and node.operand == nest.inputs + number

    value, selection = nest.yields
    assert isinstance(selection, Apply)
    test, label, old_label = selection.inputs
    if isinstance(test, Apply) and isinstance(value, Apply) and (test.name, test.predicate) in _ORDERS:
        (term, old), (largest, _) = test.inputs, _ORDERS[test.name, test.predicate]
        prefix = "max" if largest else "min"
        is_extreme = value.name in (f"{prefix}imumf", f"{prefix}si") and set(value.inputs) == {term, old}
        follows = is_extreme or (value.name == "select" and value.inputs == (test, term, old))
        used = [*scalars_in(term), *scalars_in(label)]
        is_free = not any(is_result(node, number) for node in used for number in (0, 1))
        is_aligned = nest.maps[-1] == nest.maps[-2] and term.element != "i1"
        if follows and is_free and is_aligned and is_result(old, 0) and is_result(old_label, 1):
            return test, term, label, value.name.endswith("imumf")
    raise InexpressibleError("its reduction selects, but is no plain argmax or argmin")


def _at(node: Scalar, nest: Nest, point: dict[int, Scalar]) -> Scalar:
    """Return a value of a nest's body at one point of its loops, in a form that can stand in another nest."""
    if isinstance(node, LoopIndex):
        return point[node.loop]
    if isinstance(node, Argument):
        loops = tuple(point[loop] for loop in range(len(nest.sizes)))
        index = tuple(Affine("i64", result, loops) for result in nest.maps[node.operand])
        return Extract(node.element, nest.operands[node.operand], index)
    if isinstance(node, Apply | Affine | Extract):
        return replace(node, inputs=tuple(_at(one, nest, point) for one in node.inputs))
    return node


def _identity(name: str, element: str) -> Constant:
    """Return the value that never wins a minimum or a maximum."""
    if elements.is_float(element):
        return Constant(element, math.nan)
    most = (1 << elements.bits(element) - 1) - 1
    return Constant(element, most if name == "minsi" else -most - 1)


def _results(sizes: Indices, operands: Operands, yields: Sequence[Scalar]) -> list[Result]:
    tensors, maps = zip(*operands, strict=True)
    return Nest("generic", sizes, tensors, maps, len(yields), tuple(yields)).results()


def select(test: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    return Apply(chosen.element, "select", (test, chosen, other))
