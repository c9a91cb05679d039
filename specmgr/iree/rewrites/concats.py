"""Rewrite a concatenation along an inner dimension as a gather, which IREE fuses with what reads it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from specmgr.iree.ir.mlir import producer_name, top_level_ops
from specmgr.iree.rewrites.dimensions import unary_step
from specmgr.iree.rewrites.replacement import Replacement, Rewrite, producer, require, static_shape, users

_CONCAT, _SLICE, _CAST = "tensor.concat", "tensor.extract_slice", "tensor.cast"
# Each element of the result loads one from each tensor, and then selects among those.
_MOST_LOADS = 4
_MOST_PIECES = 32


def gather(concat: Any, new: Replacement) -> Rewrite:
    """Replace a concatenation, with the slices and the concatenations that it is made from, such as those of a roll."""
    result = concat.results[0]
    shape = static_shape(result)
    # IREE has the pieces of an outer concatenation written in place.
    require(math.prod(shape[: concat.attributes["dim"].value]) > 1)
    require(not _is_rotation(concat) and not _is_only_gathered(result))
    body = _Body(new, shape)
    element = body.element(result, [body.index(dimension) for dimension in range(len(shape))])
    require(body.loads <= _MOST_LOADS)
    # IREE fuses an op that has no operands even into a broadcast, which would then be written out whole.
    require(body.operands or not any(map(_is_broadcast, users(result))))
    return new.instead_of(result, new.add(body.generic(result.type, element), *body.sources))


class _Body:
    """The ops that compute one element of a concatenation."""

    def __init__(self, new: Replacement, shape: Sequence[int]) -> None:
        self._new, self._shape, self._names, self._pieces = new, shape, dict[str, str](), 0
        self.sources: list[Any] = []
        self.operands: dict[tuple[int, tuple[str, ...]], str] = {}
        """The name of each element that is read at the loops' own indices, by its source and those indices."""
        self.loads = 0
        self._loops: dict[str, str] = {}

    def generic(self, kind: Any, element: str) -> str:
        """Print the op that computes a tensor from this body."""
        loops = list(self._loops.values())
        used = [*(own for _, own in self.operands), loops]
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(own)})>" for own in used)
        iterators = ", ".join(['"parallel"'] * len(loops))
        names = ", ".join(f"%in{number}" for number, _ in self.operands)
        types = ", ".join(str(self.sources[number].type) for number, _ in self.operands)
        arguments = ", ".join(f"{name}: {kind.element_type}" for name in (*self.operands.values(), "%out"))
        lines = [
            f"%empty = tensor.empty() : {kind}",
            f"%all = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}",
            f"ins({names} : {types})" if self.operands else "",
            f"outs(%empty : {kind}) {{ ^bb0({arguments}):",
            *(f"{name} = {text}" for text, name in self._names.items()),
            f"linalg.yield {element} : {kind.element_type} }} -> {kind}",
        ]
        return "\n".join(lines)

    def index(self, loop: int) -> str:
        self._loops[name := self.let(f"linalg.index {loop} : index")] = f"d{loop}"
        return name

    def let(self, text: str) -> str:
        return self._names.setdefault(text, f"%v{len(self._names)}")

    def element(self, value: Any, indices: Sequence[str]) -> str:
        """Return the name of one element of a tensor."""
        if operand := self._operand(value, indices):
            return operand
        source, indices = self._place(value, indices)
        kind = str(source.type.element_type)
        if _is_negated_slice(source):
            return self.let(f"arith.negf {self.element(producer(source).operands[0], indices)} : {kind}")
        if not _is_concat(source):
            return self.let(f"tensor.extract %in{self._source(source)}[{', '.join(indices)}] : {source.type}")
        tests, places = self._pieces_of(producer(source), indices)
        return self._choice(tests, [self.element(*place) for place in places], kind)

    def _operand(self, value: Any, indices: Sequence[str]) -> str | None:
        """Read a piece that is one element thick, such as a new token, as an operand that is broadcast."""
        shape = static_shape(value)
        own = tuple(
            "0" if size == 1 else self._loops.get(index, "")
            for index, size in zip(indices, shape, strict=True)
        )
        if (
            not all(own)
            or shape == self._shape
            or any(size not in (1, whole) for size, whole in zip(shape, self._shape, strict=True))
        ):
            return None
        return self.operands.setdefault((self._source(value), own), f"%element{len(self.operands)}")

    def _source(self, value: Any) -> int:
        """Count a load from one of the model's tensors, and return that tensor's place among the sources."""
        if (argument := self._new.argument(value)) not in self.sources:
            self.sources.append(argument)
        self.loads += 1
        return self.sources.index(argument)

    def _place(self, value: Any, indices: Sequence[str]) -> tuple[Any, Sequence[str]]:
        """Follow an element back through slices, and through concatenations whose pieces are all from one tensor."""
        value = _uncast(value)
        if _is_plain_slice(value):
            op = producer(value)
            steps = zip(
                indices, op.attributes["static_offsets"], op.attributes["static_strides"], strict=True
            )
            moved = [self._moved(*step) for step in steps]
            return self._place(op.operands[0], moved)
        if _is_concat(value):
            tests, pieces = self._pieces_of(producer(value), indices)
            places = [self._place(*piece) for piece in pieces]
            if len({source for source, _ in places}) == 1:
                by_dimension = zip(*(own for _, own in places), strict=True)
                return places[0][0], [self._choice(tests, own, "index") for own in by_dimension]
        return value, indices

    def _pieces_of(
        self, concat: Any, indices: Sequence[str]
    ) -> tuple[list[str], list[tuple[Any, Sequence[str]]]]:
        """Return whether an element comes before the end of each piece, and a place in each that is always in range.

        A remainder keeps the place in range, since Triton still loads vectors through that, unlike through a minimum.
        """
        dimension, pieces = concat.attributes["dim"].value, list(map(_uncast, concat.operands))
        self._pieces += len(pieces)
        require(self._pieces <= _MOST_PIECES)
        sizes = [static_shape(piece)[dimension] for piece in pieces]
        tests, index = [], indices[dimension]
        places: list[tuple[Any, Sequence[str]]] = []
        for piece, size, end in zip(pieces, sizes, itertools.accumulate(sizes), strict=True):
            tests.append(self._with_number("cmpi slt,", index, end))
            own = self._with_number("remsi", self._moved(index, -end % size), size)
            places.append((piece, [*indices[:dimension], own, *indices[dimension + 1 :]]))
        return tests, places

    def _moved(self, index: str, offset: int, stride: int = 1) -> str:
        scaled = index if stride == 1 else self._with_number("muli", index, stride)
        return self._with_number("addi", scaled, offset) if offset else scaled

    def _with_number(self, op: str, index: str, number: int) -> str:
        constant = self.let(f"arith.constant {number} : index")
        return self.let(f"arith.{op} {index}, {constant} : index")

    def _choice(self, tests: Sequence[str], values: Sequence[str], kind: str) -> str:
        """Return the first of the values whose test holds."""
        chosen = values[-1]
        for test, value in reversed(list(zip(tests, values, strict=True))):
            if value != chosen:
                chosen = self.let(f"arith.select {test}, {value}, {chosen} : {kind}")
        return chosen


def _uncast(value: Any) -> Any:
    """See through a cast that forgets a size, as PyTorch's roll has."""
    while producer_name(value) == _CAST and not value.type.has_static_shape:
        value = producer(value).operands[0]
    return value


def _is_plain_slice(value: Any) -> bool:
    if producer_name(value) != _SLICE:
        return False
    source, *dynamic = producer(value).operands
    return bool(not dynamic and source.type.has_static_shape and source.type.rank == value.type.rank)


def _is_concat(value: Any) -> bool:
    return producer_name(value) == _CONCAT and not _is_rotation(producer(value))


def _is_only_gathered(value: Any) -> bool:
    """Whether a value is only sliced for further concatenations, whose gathers then read its pieces."""
    return all(
        op.name == _CONCAT or (op.name in (_SLICE, _CAST) and _is_only_gathered(op.results[0]))
        for op in users(value)
    )


def _is_rotation(concat: Any) -> bool:
    """Whether it swaps the halves of a whole tensor and negates one, which IREE does well by itself."""
    first, *others = concat.operands
    if not _is_negated_slice(first) or list(map(producer_name, others)) != [_SLICE]:
        return False
    whole = producer(others[0]).operands[0]
    return bool(whole.type == concat.results[0].type and producer_name(whole) != _SLICE)


def _is_negated_slice(value: Any) -> bool:
    is_negation = (
        producer_name(value) == "linalg.generic" and unary_step(value.owner.operation) == "arith.negf"
    )
    return is_negation and producer_name(producer(value).operands[0]) == _SLICE


def _is_broadcast(op: Any) -> bool:
    is_copy = op.name == "linalg.generic" and len(top_level_ops(op)) == 1
    return bool(op.name == "linalg.broadcast" or is_copy)
