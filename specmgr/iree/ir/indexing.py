"""Find the integer tensors that a dispatch indexes by, and which values are valid in them."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.core import elements, numerics
from specmgr.core.ops import GATHER, SCATTER
from specmgr.core.records import Indices, Launch
from specmgr.iree.ir.executables import LOADS, SLICES, dynamic_offsets, interpret, slice_room
from specmgr.iree.ir.interpreter import Interpreter, Known
from specmgr.iree.ir.intervals import Intervals, inputs_of
from specmgr.iree.ir.mlir import (
    find_ops,
    operand_group,
    producer_name,
    shape_and_element,
    tag_of,
)
from specmgr.iree.ir.ops import has_unique_indices

_RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast")
INDEX_TYPES = ("i8", "i16", "i32", "i64", "index")
_LARGEST_BOUND = 2**31

_Place = tuple[int, int]
"""A binding, and an offset in it."""


@dataclass(frozen=True)
class _Use:
    """A scalar or a tensor that is used as an index."""

    op: Any
    index: Any
    table: Any
    dimensions: tuple[int, ...]
    """Which of the table's dimensions it selects in. There are several if each row of a tensor is a position."""
    loads: tuple[Any, ...]
    """The loaded integer tensors that it is computed from."""


def index_loads(function: Any) -> list[Any]:
    """Return each loaded tensor of integers that decides where the function reads or writes."""
    return _loads_of(_uses(function))


def buffer_of(load: Any) -> Any:
    """Return the binding that a tensor is loaded from. At the phase `flow`, that is an argument of the function."""
    while producer_name(load) not in (None, "hal.interface.binding.subspan") and len(load.owner.operands):
        load = load.owner.operands[0]
    return load


class IndexReader:
    """Says what to put in the index tensors of a function's launches."""

    def __init__(self, function: Any) -> None:
        self._function, self._uses = function, _uses(function)

    def with_indices(self, launch: Launch, real: Callable[[], Mapping[int, bytes]]) -> Launch:
        """Give each index tensor its bounds, and the values of a real run, which `real` returns by the tags of loads.

        Real values are used only if all the tensors have them, since a valid index may be the sum of two.
        """
        if not self._uses:
            return launch
        (places, found), by_tag = self._find(launch.constants), real()
        traced = {place: by_tag.get(tag_of(load.owner) or 0, b"") for load, place in places.items()}
        tensors = {
            (t.binding, t.offset): t
            for t in launch.tensors
            if (t.binding, t.offset) in found and t.element in INDEX_TYPES and t.read
        }
        with_real = {place: replace(own, values=traced[place]) for place, own in found.items()}
        if all(
            len(traced[p]) == t.size_bytes and numerics.can_check(with_real[p], t) for p, t in tensors.items()
        ):
            found = with_real
        indexed = {tensor: replace(tensor, indices=found[place]) for place, tensor in tensors.items()}
        return replace(launch, tensors=tuple(indexed.get(tensor, tensor) for tensor in launch.tensors))

    def by_tag(self, constants: Known) -> dict[int | None, Indices]:
        """Return the bounds of each index tensor at a launch with these constants, by the tag of its load."""
        places, found = self._find(constants)
        return {tag_of(load.owner): found[place] for load, place in places.items()}

    def _find(self, constants: Known) -> tuple[dict[Any, _Place], dict[_Place, Indices]]:
        values = interpret(self._function, constants)
        places = {load: _place(buffer_of(load), values) for load in _loads_of(self._uses)}
        return places, _Bounds(self._uses, values, places).find()


class _Bounds:
    """Finds how far each index tensor's values may rise from 0 with every access still inside its table."""

    def __init__(self, uses: Sequence[_Use], values: Interpreter, places: Mapping[Any, _Place]) -> None:
        self._uses, self._values, self._places = uses, values, places
        self._intervals = Intervals(values)
        self._bounds = dict.fromkeys(places.values(), 1)

    def find(self) -> dict[_Place, Indices]:
        found = {}
        for place in self._bounds:
            uses = [use for use in self._uses if place in map(self._places.get, use.loads)]
            scatters = [use.op for use in uses if use.op.name == SCATTER]
            unique = all(map(has_unique_indices, scatters)) if scatters else None
            found[place] = Indices(self._of_rows(uses) or self._of_elements(place, uses), unique)
        if all(own.bounds for own in found.values()):
            return found
        # The bounds of one tensor may rest on those of another.
        return {place: replace(own, bounds=()) for place, own in found.items()}

    def _of_rows(self, uses: Sequence[_Use]) -> tuple[int, ...]:
        """Return a bound for each column of a tensor whose rows are positions, as they are."""
        if len({len(use.dimensions) for use in uses}) > 1 or len(uses[0].dimensions) == 1:
            return ()
        if not all(_is_as_loaded(use.index) for use in uses):
            return ()
        return tuple(map(min, zip(*map(self._limits, uses), strict=True)))

    def _of_elements(self, place: _Place, uses: Sequence[_Use]) -> tuple[int, ...]:
        """Return one bound for all elements, or none if the indices cannot be shown to be valid."""
        limits = [min(self._limits(use)) for use in uses]

        def reach(bound: int) -> list[tuple[float, float]]:
            bounds = self._bounds | {place: bound}
            loaded = {load: (0, bounds[own] - 1) for load, own in self._places.items()}
            return self._intervals.of([use.index for use in uses], loaded)

        def is_invalid(bound: int) -> bool:
            return any(low < 0 or high >= end for (low, high), end in zip(reach(bound), limits, strict=True))

        element = next(shape_and_element(load.type)[1] for load, own in self._places.items() if own == place)
        tried = range(1, min(2 ** (elements.bits(element) - 1), _LARGEST_BOUND) + 1)
        if not (bound := bisect.bisect_left(tried, True, key=is_invalid)):
            return ()
        if bound == len(
            tried
        ):  # The index is clamped or wraps around, so larger values would reach no further.
            widest = reach(bound)
            bound = max(tried[bisect.bisect_left(tried, True, key=lambda own: reach(own) == widest)], 2)
        self._bounds[place] = bound
        return (bound,)

    def _limits(self, use: _Use) -> list[int]:
        """Return how many values the index may take in each of its dimensions."""
        shape = self._values.shape(use.table)
        if use.op.name not in SLICES:
            return [shape[dimension] or 0 for dimension in use.dimensions]
        return [slice_room(use.op, self._values, dimension) or 0 for dimension in use.dimensions]


def _uses(function: Any) -> list[_Use]:
    found = []
    for op in find_ops(function, "tensor.extract", GATHER, SCATTER, *SLICES):
        operands = list(op.operands)
        if op.name == "tensor.extract":
            table, indices = operands[0], [(index, (number,)) for number, index in enumerate(operands[1:])]
        elif op.name in SLICES:
            table = operands[SLICES[op.name][0]]
            indices = [(offset, (number,)) for number, offset in dynamic_offsets(op).items()]
        else:
            table = operands[0 if op.name == GATHER else -1]
            indices = [(operands[1], tuple(op.attributes["dimension_map"]))]
        found += [_Use(op, index, table, dimensions, _loads_behind(index)) for index, dimensions in indices]
    return [use for use in found if use.loads]


def _loads_behind(value: Any) -> tuple[Any, ...]:
    seen, due = {value: None}, [value]
    while due:
        new = [one for one in inputs_of(due.pop()) if one not in seen]
        seen |= dict.fromkeys(new)
        due += new
    loads = (one for one in seen if producer_name(one) in LOADS)
    return tuple(load for load in loads if shape_and_element(load.type)[1] in INDEX_TYPES)


def _loads_of(uses: Sequence[_Use]) -> list[Any]:
    return list(dict.fromkeys(load for use in uses for load in use.loads))


def _is_as_loaded(index: Any) -> bool:
    while producer_name(index) in _RESHAPES:
        index = index.owner.operands[0]
    return producer_name(index) in LOADS


def _place(subspan: Any, values: Interpreter) -> _Place:
    op = subspan.owner
    return op.attributes["binding"].value, values.known[op.operands[0]] if operand_group(op, 0) else 0
