"""Write the elements of a graph's tensors into a kernel, with all that they are computed from.

Each tensor is taken as a function from an index to a value. So producers, consumers and layouts need no case of their
own: a template says which indices a program has, and asks for the values there.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core import elements, graph
from specmgr.core.graph import Graph, Indices, InexpressibleError, Nest, Scalar, Tensor, mapped
from specmgr.core.index import ONE, ZERO, Index, flattened, unflattened, volume
from specmgr.generators.triton import scalars
from specmgr.generators.triton.source import Load, Source, Value, type_of

Guards = tuple[Value, ...]
"""The conditions under which an index is within the tensor that is being padded."""
Reduce = Callable[[Nest, Mapping[int, Index], Guards], Sequence[Value]]
"""Writes the results of a nest that has reductions, where its parallel loops have these indices."""

ENTRY = "kernel"
JIT = "@triton.jit\n"
VECTOR_BYTES = 16
"""The most that a lane reads in one load."""
# Below this many elements, an index and the tile around it fit in 32 bits.
_MOST_NARROW_ELEMENTS = 1 << 30
_ATOMICS = {
    "addf": "add",
    "addi": "add",
    "maxsi": "max",
    "minsi": "min",
    "andi": "and",
    "ori": "or",
    "xori": "xor",
}
# A sum of narrower floats would depend too much on the order in which its terms arrive.
_ATOMIC_ELEMENTS = ("f32", "i32", "i64")


@dataclass(frozen=True)
class Shortcut:
    """How many programs run a kernel where a size is at most `limit`."""

    size: Index
    limit: int
    programs: Index


@dataclass(frozen=True)
class Kernel:
    """A kernel's Python source, and how many programs run it."""

    text: str
    programs: Index
    shortcut: Shortcut | None = None


class Writer(Source):
    """Writes one kernel for a graph."""

    def __init__(self, whole: Graph, reduce: Reduce | None = None) -> None:
        tensors = (*whole.buffers, *(operand for nest in whole.nests for operand in nest.operands))
        counts = [volume(tensor.shape).constant for tensor in tensors]
        super().__init__(is_wide=any(count is None or count > _MOST_NARROW_ELEMENTS for count in counts))
        self.graph, self._reduce = whole, reduce
        self._values: dict[tuple[Tensor, Indices, Guards], Value] = {}
        self._reduced: dict[tuple[Nest, Indices, Guards], Sequence[Value]] = {}

    def kernel(self, programs: Index) -> Kernel:
        entry = "\n    ".join([f"def {ENTRY}({arguments_of(self.graph)}):", *self.lines])
        return Kernel(
            "\n\n".join(JIT + own for own in [*self.helpers.values(), entry]) + "\n",
            programs * self.graph.parts.total,
        )

    def program_id(self) -> Index:
        """Return the number of the program among those of one part of a split reduction."""
        parts = self.graph.parts
        counts = [ONE, *map(Index.of, parts.counts.values())]
        program, *numbers = unflattened(super().program_id(), counts)
        for name, number in zip(parts.counts, numbers, strict=True):
            self.emit(f"{name} = {number if number.names else self.of_index(number).text}")
        for name, bounds in parts.lengths.items():
            self.emit(f"{name} = {functools.reduce('tl.minimum({}, {})'.format, map(str, bounds))}")
        return self.named(program, "program")

    def provide(self, nest: Nest, loops: Mapping[int, Index], results: Sequence[Value]) -> None:
        """State the results of a nest that the template has computed itself."""
        self._reduced[nest, tuple(loops[loop] for loop in nest.parallel), ()] = results

    def at(self, tensor: Tensor, index: Indices, guards: Guards = ()) -> Value:
        if (key := (tensor, index, guards)) not in self._values:
            self._values[key] = self._element(tensor, index, guards)
        return self._values[key]

    def operand(self, nest: Nest, number: int, loops: Mapping[int, Index], guards: Guards = ()) -> Value:
        point = [loops.get(loop, ZERO) for loop in range(len(nest.sizes))]
        return self.at(nest.operands[number], mapped(nest.maps[number], point), guards)

    def scalar(
        self, node: Scalar, nest: Nest | None = None, loops: Mapping[int, Index] = {}, guards: Guards = ()
    ) -> Value:
        """Write a value of a nest's body, at one point of its loops."""
        known: dict[Scalar, Value] = {}

        def visit(node: Scalar) -> Value:
            if node not in known:
                known[node] = compute(node, [visit(one) for one in graph.inputs_of(node)])
            return known[node]

        def compute(node: Scalar, inputs: Sequence[Value]) -> Value:
            match node:
                case graph.Constant():
                    return self.constant(node.value, node.element)
                case graph.Parameter() if node.name in (*self.graph.parts.counts, *self.graph.parts.lengths):
                    return self.of_index(Index.of(node.name))
                case graph.Parameter():
                    return Value(node.name, node.element)
                case graph.Argument() if nest:
                    return self.operand(nest, node.operand, loops, guards)
                case graph.LoopIndex():
                    return self.of_index(loops[node.loop])
                case graph.Affine():
                    wide = [self.as_index(replace(value, index=None)) for value in inputs]
                    return self.of_index(mapped([node.expression], wide)[0])
                case graph.Extract():
                    return self.at(node.tensor, tuple(map(self.as_index, inputs)), guards)
            assert isinstance(node, graph.Apply)
            return scalars.apply(self, node, inputs, self.graph)

        return visit(node)

    def masked(self, value: Value, tests: Sequence[Value], fill: float | Value) -> Value:
        """Return a value that is `fill` wherever one of the tests fails."""
        number = fill.constant if isinstance(fill, Value) else fill
        is_zero = number == 0 and math.copysign(1, number) > 0
        if not tests or (is_zero and value.zero_unless >= {test.text for test in tests}):
            return value
        other = fill if isinstance(fill, Value) else self.constant(fill, value.element)
        text = f"tl.where({all_of(tests)}, {value.text}, {other.text})"
        return self.let(text, value.element, value, other, *tests)

    def either(self, test: Value, chosen: Value, other: Value) -> Value | None:
        """Choose between two values with one load, if they are read at the same place in two aligned tensors."""
        first, second = other.load, chosen.load
        if not (first and second and (first.mask, other.element) == (second.mask, chosen.element)):
            return None
        if (distance := (second.offset - first.offset).constant) is None:
            return None
        distance_bytes = distance * elements.bits(other.element) // 8
        if (
            math.gcd(distance_bytes, first.buffer.alignment_bytes, second.buffer.alignment_bytes)
            % VECTOR_BYTES
        ):
            return None
        choice = f"tl.where({test.text}, {second.buffer.name} + {distance}, {first.buffer.name})"
        # Triton forgets the alignment of a pointer that is chosen, and would then load single elements.
        start = self.let(f"tl.multiple_of({choice}, {[VECTOR_BYTES] * 2})", "i64", test, hint="start")
        text = f"tl.load({start.text} + {first.offset.operand}{first.mask})"
        return replace(self.let(text, other.element, other, test, hint="x"), zero_unless=other.zero_unless)

    def broadcast(self, value: Value, *tiles: Index) -> Value:
        """Broadcast a value to the shape of these tiles."""
        varies = self.varies(value, *tiles)
        if self.shape(value.varies) == (shape := self.shape(varies)):
            return value
        return Value(f"tl.broadcast_to({value.text}, {shape})", value.element, varies)

    def store(self, *points: Mapping[graph.Store, Indices]) -> None:
        """Write the stores at these indices. All loads come first, since a buffer may be updated in place."""
        places = [place for point in points for place in point.items()]
        values = [self.at(store.value, index) for store, index in places]
        lines = [self._storing(*place, value) for place, value in zip(places, values, strict=True)]
        for line in lines:
            self.emit(line)

    def load_vectors_early(self) -> None:
        """Load each row or column, such as a bias, before the last loop, so that its latency passes during that."""
        self.move_before_loop(one for one in self.loads if 1 in self.shape(one.varies))

    @property
    def loads(self) -> set[Value]:
        return {value for value in self._values.values() if value.load}

    def tiles_of(self, value: Value) -> frozenset[str]:
        return frozenset(name for name in value.varies if self.shape([name]))

    def _storing(self, store: graph.Store, index: Indices, value: Value) -> str:
        buffer, scatter, tests = store.destination, store.scatter, []
        if scatter:
            tests = [self.at(scatter.mask, index)] if scatter.mask else []
            # Each update counts, even where neither it nor its place varies along a tile.
            value = replace(value, varies=self.varies(value, *index, *tests))
            index = tuple(self.as_index(self.at(one, index)) for one in scatter.place)
        while isinstance(buffer, graph.View):
            index, buffer = self._in_source(buffer, index), buffer.source
        assert isinstance(buffer, graph.Buffer)
        type_of(buffer.element)
        offset = flattened(index, buffer.shape)
        # A dimension of size 1 is left out of the offset, but the pointers still need the shape of its tile.
        unindexed = "".join(f" + 0 * {name}" for name in sorted(self.tiles_of(value) - self.varies(offset)))
        tests = [*self.in_range(self.varies(offset, value)), *tests]
        mask = f", {all_of(tests)}" if tests else ""
        arguments = f"{buffer.name} + {offset.operand}{unindexed}, {value.text}{mask}"
        if not (scatter and scatter.combiner):
            return f"tl.store({arguments})"
        if scatter.combiner not in _ATOMICS or value.element not in _ATOMIC_ELEMENTS:
            raise InexpressibleError(
                f"its indices may repeat, and no atomic op does {scatter.combiner} in {value.element}"
            )
        return f'tl.atomic_{_ATOMICS[scatter.combiner]}({arguments}, sem="relaxed")'

    def _in_source(self, view: graph.View, index: Indices) -> Indices:
        return mapped(view.index_map, [*index, *(self.as_index(self.scalar(one)) for one in view.offsets)])

    def _element(self, tensor: Tensor, index: Indices, guards: Guards) -> Value:
        match tensor:
            case graph.Buffer():
                return self._load(tensor, flattened(index, tensor.shape), guards)
            case graph.View():
                return self.at(tensor.source, self._in_source(tensor, index), guards)
            case graph.Splat():
                return self.scalar(tensor.fill)
            case graph.Pad():
                return self._padded(tensor, index, guards)
        assert isinstance(tensor, graph.Result)
        nest = tensor.nest
        own_map = nest.maps[nest.inputs + tensor.number]
        loops = {min(graph.dimensions_in([result])): one for result, one in zip(own_map, index, strict=True)}
        if nest.kind == "generic" and not nest.reductions:
            return self.scalar(nest.yields[tensor.number], nest, loops, guards)
        # The maximum and the sum of an attention lack some of its loops.
        for (known, point, under), results in self._reduced.items():
            at = dict(zip(known.parallel, point, strict=True))
            if known is nest and under == guards and loops.items() <= at.items():
                return results[tensor.number]
        if not self._reduce:
            raise InexpressibleError("it combines different elements of its result")
        results = self._reduce(nest, loops, guards)
        self._reduced[nest, tuple(loops[loop] for loop in nest.parallel), guards] = results
        return results[tensor.number]

    def _padded(self, pad: graph.Pad, index: Indices, guards: Guards) -> Value:
        inner, tests = tuple(own - low for own, low in zip(index, pad.low, strict=True)), []
        for own, low, size, whole in zip(inner, pad.low, pad.source.shape, pad.shape, strict=True):
            place = self.of_index(own).text if not self.shape(self.varies(own)) else str(own)
            sides = [f"({place} >= 0)"] * (low != ZERO) + [f"({place} < {size})"] * (low + size != whole)
            tests += [self.let(" & ".join(sides), "i1", own, hint="inside")] if sides else []
        return self.masked(self.at(pad.source, inner, (*guards, *tests)), tests, self.scalar(pad.fill))

    def _load(self, buffer: graph.Buffer, offset: Index, guards: Guards) -> Value:
        varies = self.varies(offset)
        # Where a padded dimension is only broadcast, the address does not depend on it, and so needs no such guard.
        tests = [*self.in_range(varies), *(guard for guard in guards if guard.varies <= varies)]
        zero = "0.0" if elements.is_float(buffer.element) else "0"
        mask = f", {all_of(tests)}, {zero}" if tests else ""
        if buffer.element == "i4":
            pair = self.let(f"tl.load({buffer.name} + {(offset // 2).operand}{mask})", "i8", offset, hint="x")
            half = f"({pair.text} << tl.cast({(offset % 2) * -4 + 4}, tl.int8)) >> 4"
            loaded = self.let(half, "i4", offset)
        else:
            type_of(buffer.element)
            loaded = self.let(
                f"tl.load({buffer.name} + {offset.operand}{mask})", buffer.element, offset, hint="x"
            )
            loaded = replace(loaded, load=Load(buffer, offset, mask))
        return replace(loaded, zero_unless=frozenset(test.text for test in tests))


def arguments_of(whole: Graph) -> str:
    return ", ".join([*(buffer.name for buffer in whole.buffers), *whole.sizes, *whole.constants])


def all_of(tests: Sequence[Value]) -> str:
    return " & ".join(test.text for test in tests)
