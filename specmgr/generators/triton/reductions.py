"""Write a reduction, as a loop over tiles or over single elements."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from specmgr.core import elements, graph
from specmgr.core.graph import InexpressibleError, Nest, Scalar
from specmgr.core.index import ZERO, Index
from specmgr.generators.triton.axes import in_memory_order, loop_indices
from specmgr.generators.triton.scalars import cast
from specmgr.generators.triton.source import Value, literal, type_of
from specmgr.generators.triton.writer import Guards, Writer


@dataclass(frozen=True)
class _Combiner:
    """How a reduction takes in one more term."""

    form: str
    identity: float
    """For integers, an infinity stands for the end of the type's range."""
    along_rows: str = ""
    """Triton's own function that reduces a tile in this way, if it has one."""


_SUM = _Combiner("{} + {}", 0, "tl.sum")
_COMBINERS = {
    **dict.fromkeys(["addf", "addi"], _SUM),
    **dict.fromkeys(["mulf", "muli"], _Combiner("{} * {}", 1)),
    "maxsi": _Combiner("tl.maximum({}, {})", -math.inf, "tl.max"),
    "minsi": _Combiner("tl.minimum({}, {})", math.inf, "tl.min"),
    "maxnumf": _Combiner("tl.maximum({}, {})", math.nan, "tl.max"),
    "minnumf": _Combiner("tl.minimum({}, {})", math.nan, "tl.min"),
    "maximumf": _Combiner("tl.maximum({}, {}, tl.PropagateNan.ALL)", -math.inf),
    "minimumf": _Combiner("tl.minimum({}, {}, tl.PropagateNan.ALL)", math.inf),
    "ori": _Combiner("{} | {}", 0),
    "andi": _Combiner("{} & {}", -1),
}


@dataclass(frozen=True)
class _Sum:
    """One result of a reduction, as it gathers its terms with the op of that name."""

    total: Value
    op: str
    term: Scalar

    @property
    def identity(self) -> float:
        identity, element = _COMBINERS[self.op].identity, self.total.element
        if elements.is_float(element):
            return float(identity)
        most = (1 << elements.bits(element) - 1) - 1
        return int(min(max(identity, -most - 1), most))


def term_of(nest: Nest, output: int) -> tuple[str, Scalar]:
    """Return the op that combines one result of a reduction with each new term, and that term."""
    last = nest.yields[output]
    if isinstance(last, graph.Apply) and last.name in _COMBINERS:
        for total, term in (last.inputs, last.inputs[::-1]):
            used = (node.operand for node in graph.scalars_in(term) if isinstance(node, graph.Argument))
            is_total = isinstance(total, graph.Argument) and total.operand == nest.inputs + output
            if is_total and all(operand < nest.inputs for operand in used):
                return last.name, term
    raise InexpressibleError("its reduction is no plain sum, product, minimum or maximum")


class Reducer:
    """Runs through the terms of reductions and the columns of stores, some at a time."""

    def __init__(self, whole: graph.Graph, length: int | None, stages: int = 0) -> None:
        """With a `length`, a step takes a row of so many. With None, it takes one."""
        self.writer = Writer(whole, self._reduce)
        self._length, self._stages = length, stages
        self._whole_rows: dict[Index, Index] = {}

    @contextlib.contextmanager
    def steps(self, size: Index) -> Iterator[Index]:
        """Yield once, inside the loop over a dimension of this size. One that fits in a tile needs no loop."""
        writer, length = self.writer, self._length
        if length and size.constant and size.constant <= length:
            # All that go through such a dimension get the same indices, and so share their loads.
            if size not in self._whole_rows:
                self._whole_rows[size] = writer.tile("r", ZERO, length, size, side=1)
            yield self._whole_rows[size]
            return
        count = size.ceil_div(length or 1)
        header = f"tl.range({count}, num_stages={self._stages})" if self._stages else f"range({count})"
        with writer.loop("step", header) as (step, _):
            yield writer.tile("r", step, length, size, side=1) if length else step

    def reduce_together(self, nest: Nest, points: Sequence[Mapping[int, Index]], unrolled: int) -> None:
        """Write a reduction at several points. A step covers the loop `unrolled`, so that they share its loads."""
        for point, results in zip(points, self._at_points(nest, points, (), unrolled), strict=True):
            self.writer.provide(nest, point, results)

    def _reduce(self, nest: Nest, loops: Mapping[int, Index], guards: Guards) -> Sequence[Value]:
        return self._at_points(nest, [loops], guards)[0]

    def _at_points(
        self, nest: Nest, points: Sequence[Mapping[int, Index]], guards: Guards, unrolled: int | None = None
    ) -> list[list[Value]]:
        if nest.kind != "generic":
            raise InexpressibleError("it has more than an attention and elementwise ops")
        writer = self.writer
        varies = writer.varies(*(index for point in points for index in point.values()), *guards)
        shape = writer.shape(varies)
        if self._length:
            if shape and shape[1] > 1:
                raise InexpressibleError("it has a reduction within another")
            shape = [shape[0] if shape else 1, self._length]
        terms = [term_of(nest, output) for output in range(nest.outputs)]
        sums = [
            [
                _Sum(Value(writer.fresh("total"), _accumulator(term.element), varies), name, term)
                for name, term in terms
            ]
            for _ in points
        ]
        stepped = in_memory_order(nest, 0, (loop for loop in nest.reductions if loop != unrolled))
        within: list[dict[int, Index]] = [{}]
        if unrolled is not None:
            within = [{unrolled: Index.of(place)} for place in range(nest.sizes[unrolled].constant or 0)]
        with writer.hoisted(varies):
            for one in itertools.chain(*sums):
                writer.emit(
                    f"{one.total.text} = tl.full({shape}, {literal(one.identity)}, {type_of(one.total.element)})"
                )
            with self.steps(nest.size_of(stepped)) as flat:
                for inner, (point, own) in itertools.product(within, zip(points, sums, strict=True)):
                    at = {**point, **loop_indices(flat, nest, stepped), **inner}
                    for one in own:
                        value = cast(writer.scalar(one.term, nest, at, guards), one.total.element)
                        value = writer.masked(value, writer.in_range(writer.varies(flat)), one.identity)
                        writer.emit(
                            f"{one.total.text} = {_COMBINERS[one.op].form.format(one.total.text, value.text)}"
                        )
        return [
            [
                self._finish(one.op, one.total, writer.operand(nest, output, point, guards))
                for output, one in enumerate(own, nest.inputs)
            ]
            for point, own in zip(points, sums, strict=True)
        ]

    def _finish(self, name: str, total: Value, start: Value) -> Value:
        """Reduce what the lanes of a row have gathered, and combine that with the result's initial value."""
        writer, combiner, text = self.writer, _COMBINERS[name], total.text
        keeps_rows = bool(writer.tiles_of(total))
        axis = "1" if keeps_rows else "None"
        if self._length and combiner.along_rows:
            text = f"{combiner.along_rows}({text}, {axis}, keep_dims={keeps_rows})"
        elif self._length:
            writer.helpers[name] = f"def {name}(a, b):\n    return {combiner.form.format('a', 'b')}"
            text = f"tl.reduce({text}, {axis}, {name}, keep_dims={keeps_rows})"
        if start.constant != combiner.identity:
            text = combiner.form.format(text, cast(start, total.element).text)
        return cast(writer.let(text, total.element, total, start), start.element)


def _accumulator(element: str) -> str:
    """Sums in a narrow type lose much, and their order is not defined, so they are kept in 32 bits."""
    if elements.bits(element) >= 32:
        return element
    return "f32" if elements.is_float(element) else "i32"
