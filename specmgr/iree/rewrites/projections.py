"""Join the projections of an attention's queries, keys and values, where IREE does not fuse them side by side.

Their weights are concatenated, which IREE does once, as it loads the model.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from specmgr.iree.ir.mlir import ir, producer_name, top_level_ops
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.rewrites.dimensions import (
    MATMULS,
    SIZE_ATTRIBUTES,
    follows_from_weights,
    is_weight,
    operand_dimensions,
    resized_copy,
    unchanged,
)
from specmgr.iree.rewrites.generics import add_generic
from specmgr.iree.rewrites.replacement import (
    NotRewritableError,
    Path,
    Replacement,
    Rewrite,
    producer,
    require,
    static_shape,
    users,
    with_shape,
)
from specmgr.iree.rewrites.slices import FEWEST_FUSED_ROWS, require_no_other_readers, row_count

_Values = tuple[Any, ...]
# A projection is looked for this many ops before the attention.
_LONGEST_PATH = 24
_MAPS = "indexing_maps"


def join(attention: Any, new: Replacement) -> Rewrite:
    """Replace the three matmuls by one, and likewise the ops after them for as long as those are alike."""
    paths = [_ancestors(attention, operand) for operand in range(3)]
    matmuls = _projections(paths)
    widths = {static_shape(matmul.results[0])[-1] for matmul in matmuls}
    require(len(widths) > 1 or row_count(matmuls[0]) < FEWEST_FUSED_ROWS)
    chains = [_following(matmul, own) for matmul, own in zip(matmuls, paths, strict=True)]
    three, dimension = _last_alike(chains)
    joiner = _Joiner(new)
    whole, sizes = joiner.joined(three, dimension), [static_shape(one)[dimension] for one in three]
    results = dict(zip(three, _parts(new, whole, dimension, sizes), strict=True))
    two, own = _last_alike(chains[:2])
    # IREE reshapes the queries for their groups, and would copy them if they were not contiguous.
    if two != three[:2] and math.prod(static_shape(two[0])[:own]) == 1:
        joiner.known[three[:2], dimension] = new.slice(whole, dimension, 0, sum(sizes[:2]))
        parts = _parts(new, joiner.joined(two, own), own, [static_shape(one)[own] for one in two])
        values = _carried(new, three[2], results[three[2]], _latest(list(map(producer, two))), paths[2])
        results = dict([*zip(two, parts, strict=True), values])
    ops = [producer(value) for value in results]
    last = _latest(ops)
    for value, matmul in zip(results, matmuls, strict=True):
        require_no_other_readers(value, matmul, new)
        require(all(_comes_before(last, reader) for reader in users(value)))
    replaced = [
        (own[producer(old)], old, part) for own, (old, part) in zip(paths, results.items(), strict=True)
    ]
    return new.instead_of_all(replaced, ops.index(last))


def _carried(
    new: Replacement, old: Any, part: Any, last: Any, ancestors: Mapping[Any, Path]
) -> tuple[Any, Any]:
    """Take in the ops that read a value before the replacement can be called, and return the value after those."""
    while len(readers := users(old)) == 1 and (op := readers[0]) in ancestors and _comes_before(op, last):
        part = new.copy(op, [part if one == old else unchanged(new, one) for one in op.operands])
        old = op.results[0]
    return old, part


class _Joiner:
    """Computes the concatenation of some values with one copy of their ops, which must differ only in that size."""

    def __init__(self, new: Replacement) -> None:
        self._new = new
        self.known: dict[tuple[_Values, int], Any] = {}

    def joined(self, values: _Values, dimension: int) -> Any:
        if (values, dimension) not in self.known:
            self.known[values, dimension] = self._join(values, dimension)
        return self.known[values, dimension]

    def _join(self, values: _Values, dimension: int) -> Any:
        new, shapes = self._new, list(map(static_shape, values))
        size = sum(shape.pop(dimension) for shape in shapes)
        require(all(shape == shapes[0] for shape in shapes))
        require(len({value.type.element_type for value in values}) == 1)
        require(len(set(values)) > 1 or producer_name(values[0]) in ("tensor.empty", "linalg.fill"))
        if all(map(is_weight, values)):
            return _concatenated(new, list(map(new.argument, values)), dimension)
        ops, operands, stacked = list(map(producer, values)), [], []
        require(all(_is_alike(op, ops[0], dimension) for op in ops[1:]))
        for number, own in enumerate(operand_dimensions(ops[0], dimension)):
            siblings = tuple(op.operands[number] for op in ops)
            if own is not None:
                operands.append(self.joined(siblings, own))
            elif len(set(siblings)) == 1:
                operands.append(unchanged(new, siblings[0]))
            else:
                require(ops[0].name == "linalg.generic" and all(map(follows_from_weights, siblings)))
                operands.append(self._stacked(siblings, [static_shape(one)[dimension] for one in values]))
                stacked.append(number)
        result = resized_copy(new, ops[0], operands, dimension, size)
        if stacked:
            _index_first_by(result.owner, stacked, dimension)
        return result

    def _stacked(self, weights: _Values, counts: Sequence[int]) -> Any:
        """Repeat each weight for each of its heads, as where the queries and the keys have a norm of their own."""
        require(len({weight.type for weight in weights}) == 1)
        shape, new = static_shape(weights[0]), self._new
        copies = [
            add_generic(new, [count, *shape], "", [(new.argument(weight), range(1, 1 + len(shape)))])
            for weight, count in zip(weights, counts, strict=True)
        ]
        return _concatenated(new, copies, 0)


def _concatenated(new: Replacement, values: Sequence[Any], dimension: int) -> Any:
    shape = static_shape(values[0])
    shape[dimension] = sum(static_shape(value)[dimension] for value in values)
    names = ", ".join(f"%in{number}" for number in range(len(values)))
    types = ", ".join(str(value.type) for value in values)
    text = f"%0 = tensor.concat dim({dimension}) {names} : ({types}) -> {with_shape(values[0], shape)}"
    return new.add(text, *values)


def _index_first_by(op: Any, operands: Sequence[int], dimension: int) -> None:
    """Give some operands of a generic op a first index, which is that of one dimension of its result."""
    maps = [own.value for own in indexing_maps(op)]
    for number in operands:
        maps[number] = ir.AffineMap.get(
            maps[-1].n_dims, 0, [maps[-1].results[dimension], *maps[number].results]
        )
    op.attributes[_MAPS] = ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))


def _is_alike(op: Any, first: Any, dimension: int) -> bool:
    """Whether an op computes as another does. With a single head, it may have the index 0 where that has a loop."""
    if _form(op) != _form(first):
        return False
    if op.name != "linalg.generic":
        return operand_dimensions(op, dimension) == operand_dimensions(first, dimension)
    is_single = static_shape(op.results[0])[dimension] == 1
    same = {str(list(indexing_maps(op))[-1].value.results[dimension]): "0"} if is_single else {}
    own, others = (
        [[same.get(str(index), str(index)) for index in one.value.results] for one in indexing_maps(each)]
        for each in (op, first)
    )
    return own == others


def _form(op: Any) -> tuple[Any, ...]:
    """Return all that says what an op computes, but for its operands, its sizes and a generic op's maps."""
    ignored = (
        _MAPS if op.name == "linalg.generic" else SIZE_ATTRIBUTES.get(op.name),
        "linalg.memoized_indexing_maps",
    )
    attributes = tuple((name, op.attributes[name]) for name in op.attributes if name not in ignored)
    if not len(op.regions):
        return op.name, attributes
    body = top_level_ops(op)
    values = [*op.regions[0].blocks[0].arguments, *(result for one in body for result in one.results)]
    numbers = {value: number for number, value in enumerate(values)}
    steps = (
        (_form(one), *(own.type for own in one.results), *(numbers.get(own, own) for own in one.operands))
        for one in body
    )
    return op.name, attributes, *steps


def _ancestors(attention: Any, operand: int) -> dict[Any, Path]:
    """Return the path to each op that an operand is computed by, back to the nearest matmuls. Near ones come first."""
    found: dict[Any, Path] = {}
    due: list[tuple[Any, Path]] = [(attention.operands[operand], (operand,))]
    for value, path in due:
        if producer_name(value) and (op := value.owner.operation) not in found:
            found[op] = path
            if op.name not in MATMULS and len(path) < _LONGEST_PATH:
                due += ((one, (*path, number)) for number, one in enumerate(op.operands))
    return found


def _projections(paths: Sequence[Mapping[Any, Path]]) -> list[Any]:
    """Return a different matmul for each operand of the attention, all of which multiply the same tensor."""
    by_input = [{op.operands[0]: op for op in reversed(list(own)) if op.name in MATMULS} for own in paths]
    for shared in (value for value in by_input[2] if all(value in own for own in by_input)):
        if len(set(matmuls := [own[shared] for own in by_input])) == len(paths):
            return matmuls
    raise NotRewritableError


def _following(matmul: Any, ancestors: Mapping[Any, Path]) -> list[Any]:
    """Return the results of a matmul and of the ancestors that follow from it, in the model's order."""
    found = [matmul]
    for op in found:
        found += [one for one in users(op.results[0]) if one in ancestors and one not in found]
    return [
        op.results[0] for op in sorted(found, key=lambda op: sum(_comes_before(one, op) for one in found))
    ]


def _last_alike(chains: Sequence[Sequence[Any]]) -> tuple[_Values, int]:
    """Return the last values of some chains that can be joined, and along which dimension."""
    for values in reversed(list(zip(*chains, strict=False))):
        for dimension in range(
            len(static_shape(values[0])) if len(set(map(producer_name, values))) == 1 else 0
        ):
            with contextlib.closing(Replacement()) as trial, contextlib.suppress(NotRewritableError):
                require(len({value.type.rank for value in values}) == 1)
                _Joiner(trial).joined(values, dimension)
                return values, dimension
    raise NotRewritableError


def _parts(new: Replacement, whole: Any, dimension: int, sizes: Sequence[int]) -> list[Any]:
    return [new.slice(whole, dimension, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def _latest(ops: Sequence[Any]) -> Any:
    return max(ops, key=lambda op: sum(_comes_before(other, op) for other in ops))


def _comes_before(first: Any, second: Any) -> bool:
    return bool(first.block == second.block and first.is_before_in_block(second))
