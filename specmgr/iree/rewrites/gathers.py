"""Print one op that computes each element of a tensor from the tensors that it is sliced and concatenated from."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from specmgr.iree.ir.mlir import ir, loops_of, producer_name, top_level_ops
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.rewrites.dimensions import is_whole
from specmgr.iree.rewrites.replacement import (
    Replacement,
    outer_uses,
    producer,
    require,
    static_shape,
    users,
    with_shape,
)

CONCAT, SLICE, CAST = "tensor.concat", "tensor.extract_slice", "tensor.cast"

_Place = tuple[Any, Sequence[str]]
"""A tensor, and the names of the indices of one of its elements."""
_MOST_PIECES = 64


class Gather:
    """The op that takes the place of one of the model's values."""

    def __init__(self, new: Replacement, result: Any, block: int = 1) -> None:
        """If `block` is above 1, the last dimension has a loop over blocks of that size, and a loop within those."""
        self._new, self._result, self._block = new, result, block
        self._names: dict[str, str] = {}
        self._sources: list[Any] = []
        self._operands: dict[tuple[int, tuple[str, ...]], str] = {}
        self._block_numbers: dict[str, str] = {}
        self._pieces = 0
        self.loads: set[str] = set()
        self.last_sizes: list[int] = []
        """The sizes of all the pieces that are concatenated along their last dimension."""
        shape = static_shape(result)
        self._sizes = [*shape[:-1], shape[-1] // block, block] if block > 1 else shape
        self._loops = {self._let(f"linalg.index {n} : index"): f"d{n}" for n in range(len(self._sizes))}
        indices = list(self._loops)
        if block > 1:
            indices[-2:] = [self._in_block(indices[-2])]
        self._yielded = self._element(result, indices)

    @property
    def has_operands(self) -> bool:
        return bool(self._operands)

    def add(self) -> Any:
        """Add the op to the replacement, and return its result."""
        loops, kind = list(self._loops.values()), with_shape(self._result, self._sizes)
        used = [*(own for _, own in self._operands), loops]
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(own)})>" for own in used)
        iterators = ", ".join(['"parallel"'] * len(loops))
        names = ", ".join(f"%in{number}" for number, _ in self._operands)
        types = [self._sources[number].type for number, _ in self._operands]
        pairs = zip([*self._operands.values(), "%out"], [*types, kind], strict=True)
        lines = [
            f"%empty = tensor.empty() : {kind}",
            f"%all = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}",
            f"ins({names} : {', '.join(map(str, types))})" if types else "",
            f"outs(%empty : {kind}) {{",
            f"^bb0({', '.join(f'{name}: {own.element_type}' for name, own in pairs)}):",
            *(f"{name} = {text}" for text, name in self._names.items()),
            f"linalg.yield {self._yielded} : {kind.element_type} }} -> {kind}",
        ]
        if self._block > 1:
            *outer, last = range(self._result.type.rank)
            groups = [*([dimension] for dimension in outer), [last, last + 1]]
            lines.append(f"%flat = tensor.collapse_shape %all {groups} : {kind} into {self._result.type}")
        return self._new.add("\n".join(lines), *self._sources)

    def _element(self, value: Any, indices: Sequence[str]) -> str:
        """Return the name of one element of a tensor."""
        if loops := self._loops_of_thin_piece(value, indices):
            name = self._operands.setdefault((self._source(value), loops), f"%thin{len(self._operands)}")
        else:
            source, indices = self._place(value, indices)
            if follows_movement(source):
                return self._computed(producer(source), indices)
            if producer_name(source) == CONCAT:
                tests, pieces = self._pieces_of(producer(source), indices)
                elements = [self._element(*piece) for piece in pieces]
                return self._choice(tests, elements, source.type.element_type)
            name = self._let(
                f"tensor.extract %in{self._source(source)}[{', '.join(indices)}] : {source.type}"
            )
        self.loads.add(name)
        return name

    def _loops_of_thin_piece(self, value: Any, indices: Sequence[str]) -> tuple[str, ...]:
        """Return the index map of a piece that is one element thick, such as a new token, and can be broadcast."""
        shape, whole = static_shape(value), static_shape(self._result)
        if len(shape) != len(whole) or shape == whole:
            return ()
        for loop, (index, size) in enumerate(zip(indices, shape, strict=True)):
            if size > 1 and (self._loops.get(index), size) != (f"d{loop}", self._sizes[loop]):
                return ()
        return tuple("0" if size == 1 else f"d{loop}" for loop, size in enumerate(shape))

    def _computed(self, op: Any, indices: Sequence[str]) -> str:
        """Return one element of an elementwise op's result."""
        *maps, _ = (own.value for own in indexing_maps(op))
        names = {}
        for operand, argument, own in zip(op.operands, op.regions[0].blocks[0].arguments, maps, strict=False):
            place = [self._number(0) if loop is None else indices[loop] for loop in loops_of(own)]
            names[argument] = self._element(operand, place)
        *steps, last = top_level_ops(op)
        for step in steps:
            operands = ", ".join(names[operand] for operand in step.operands)
            attributes = ", ".join(f"{name} = {step.attributes[name]}" for name in step.attributes)
            types = f"({', '.join(str(operand.type) for operand in step.operands)}) -> {step.result.type}"
            names[step.result] = self._let(f'"{step.name}"({operands}) {{{attributes}}} : {types}')
        return names[last.operands[0]]

    def _place(self, value: Any, indices: Sequence[str]) -> _Place:
        """Follow an element back through slices, and through concatenations whose pieces are all from one tensor."""
        value = _uncast(value)
        if _is_plain_slice(value):
            op = producer(value)
            offsets, strides = op.attributes["static_offsets"], op.attributes["static_strides"]
            steps = zip(indices, offsets, strides, strict=True)
            return self._place(op.operands[0], [self._moved(*step) for step in steps])
        if producer_name(value) == CONCAT:
            tests, pieces = self._pieces_of(producer(value), indices)
            places = [self._place(*piece) for piece in pieces]
            if len({source for source, _ in places}) == 1:
                by_dimension = zip(*(own for _, own in places), strict=True)
                return places[0][0], [self._choice(tests, own, "index") for own in by_dimension]
        return value, indices

    def _pieces_of(self, concat: Any, indices: Sequence[str]) -> tuple[list[str], list[_Place]]:
        """Return whether an element comes before the end of each piece, and a place in each that is always in range.

        A remainder keeps the place in range, since Triton still loads vectors through that, unlike through a minimum.
        """
        dimension, pieces = concat.attributes["dim"].value, list(map(_uncast, concat.operands))
        self._pieces += len(pieces)
        require(self._pieces <= _MOST_PIECES)
        index, sizes = indices[dimension], [static_shape(piece)[dimension] for piece in pieces]
        self.last_sizes += sizes if dimension == len(indices) - 1 else ()
        if by_block := index in self._block_numbers and math.gcd(*sizes) % self._block == 0:
            index, sizes = self._block_numbers[index], [size // self._block for size in sizes]
        tests, places = [], list[_Place]()
        for piece, size, end in zip(pieces, sizes, itertools.accumulate(sizes), strict=True):
            tests.append(self._with_number("cmpi slt,", index, end))
            own = self._with_number("remsi", self._moved(index, -end % size), size)
            own = self._in_block(own) if by_block else own
            places.append((piece, [*indices[:dimension], own, *indices[dimension + 1 :]]))
        return tests, places

    def _source(self, value: Any) -> int:
        """Return the place of one of the model's tensors among those that the op reads."""
        if (argument := self._new.argument(value)) not in self._sources:
            self._sources.append(argument)
        return self._sources.index(argument)

    def _in_block(self, number: str) -> str:
        """Return the index of the innermost loop's element within the block that has some number."""
        index = self._let(
            f"arith.addi {self._moved(number, 0, self._block)}, {list(self._loops)[-1]} : index"
        )
        self._block_numbers[index] = number
        return index

    def _moved(self, index: str, offset: int, stride: int = 1) -> str:
        scaled = index if stride == 1 else self._with_number("muli", index, stride)
        return self._with_number("addi", scaled, offset) if offset else scaled

    def _choice(self, tests: Sequence[str], values: Sequence[str], kind: object) -> str:
        """Return the first of the values whose test holds."""
        chosen = values[-1]
        for test, value in reversed(list(zip(tests, values, strict=True))):
            if value != chosen:
                chosen = self._let(f"arith.select {test}, {value}, {chosen} : {kind}")
        return chosen

    def _with_number(self, op: str, index: str, number: int) -> str:
        return self._let(f"arith.{op} {index}, {self._number(number)} : index")

    def _number(self, number: int) -> str:
        return self._let(f"arith.constant {number} : index")

    def _let(self, text: str) -> str:
        return self._names.setdefault(text, f"%v{len(self._names)}")


def follows_movement(value: Any) -> bool:
    """Whether a value has one reader, and is computed elementwise from a slice or a concatenation.

    A gather computes such a value itself, since IREE cannot make it the epilogue of an earlier dispatch.
    """
    if producer_name(value) != "linalg.generic" or len(users(value)) != 1:
        return False
    op = value.owner.operation
    inputs = list(op.operands)[:-1]
    moved = (producer_name(one) in (SLICE, CONCAT) or follows_movement(one) for one in inputs)
    return _is_plain_elementwise(op) and any(moved)


def _is_plain_elementwise(op: Any) -> bool:
    """Whether a generic op only does arithmetic on the elements of tensors, which it may broadcast."""
    maps, total = [own.value for own in indexing_maps(op)], list(op.regions[0].blocks[0].arguments)[-1]
    steps = top_level_ops(op)[:-1]
    return (
        len(op.results) == 1
        and is_whole(op, -1)
        and all(
            isinstance(index, ir.AffineDimExpr) or str(index) == "0" for own in maps for index in own.results
        )
        and all(isinstance(operand.type, ir.RankedTensorType) for operand in op.operands)
        and all(step.name.startswith(("arith.", "math.")) and len(step.results) == 1 for step in steps)
        and not (users(total) or outer_uses(op))
    )


def _uncast(value: Any) -> Any:
    """See through a cast that forgets a size, as PyTorch's roll has."""
    while producer_name(value) == CAST and not value.type.has_static_shape:
        value = producer(value).operands[0]
    return value


def _is_plain_slice(value: Any) -> bool:
    if producer_name(value) != SLICE:
        return False
    source, *dynamic = producer(value).operands
    return bool(not dynamic and source.type.has_static_shape and source.type.rank == value.type.rank)
