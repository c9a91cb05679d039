"""The template for attention. It goes through the keys in blocks, and rescales its sums as the largest score grows."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from specmgr.core import elements
from specmgr.core.graph import Graph, InexpressibleError
from specmgr.core.index import ZERO, Index, unflattened, volume
from specmgr.core.records import Knobs, tiles
from specmgr.generators.gpu_model import BASE_REGISTERS
from specmgr.generators.triton import dots, functions
from specmgr.generators.triton.axes import Axes, in_memory_order, loop_indices
from specmgr.generators.triton.scalars import cast
from specmgr.generators.triton.source import Value, literal
from specmgr.generators.triton.template import Setting, Usage, ceil_div, lengths, number
from specmgr.generators.triton.writer import Kernel, Writer, all_of
from specmgr.search.space import Choices

_QUERY, _KEY, _VALUE, _SCALE, _MASK = range(5)
_LOG2_E = math.log2(math.e)
_WIDEST_HEAD = 512
# Programs may share out the columns of a wider result, whose sums would not fit in their registers.
_SHARED_COLUMNS = 128
# What the exponential and the rescaling cost for each score.
_SOFTMAX_CYCLES = 0.1


class Attention:
    """`block` is a program's queries, and the keys of one step. Heads that share their keys may share a program.

    With `columns`, a program computes only so many of the result's, and others repeat its scores for the rest.
    """

    name = "attention"
    simplest: Knobs = {"block": (16, 16), "warps": 1}  # noqa: RUF012 (it is read-only)

    def __init__(self, whole: Graph) -> None:
        if [nest.kind for nest in whole.reducing] != ["attention"]:
            raise InexpressibleError("it is not one attention")
        self._graph, self._axes, [nest] = whole, Axes(whole), whole.reducing
        self._nest, self._element = nest, nest.operands[_QUERY].element
        query, key, value, result = map(nest.loops_of, (_QUERY, _KEY, _VALUE, nest.inputs))
        self._queries = in_memory_order(nest, _QUERY, (query & result) - key - value)
        self._keys = in_memory_order(nest, _KEY, (key & value) - result)
        self._head = in_memory_order(nest, _QUERY, (query & key) - result)
        self._width = in_memory_order(nest, _VALUE, result - nest.loops_of(nest.inputs + 1))
        self._batch = sorted(result - {*self._queries, *self._width})
        sizes = [nest.size_of(loops).constant for loops in (self._head, self._width)]
        if not all(size and size <= _WIDEST_HEAD for size in sizes):
            raise InexpressibleError(f"the size of its heads is dynamic, or over {_WIDEST_HEAD}")
        self._depth, self._columns = (dots.covering_side(size or 1) for size in sizes)
        types = {operand.element for operand in nest.operands[:_SCALE]}
        sums = {operand.element for operand in nest.operands[nest.inputs :]}
        if types - {self._element} or self._element not in ("f16", "bf16", "f32") or sums != {"f32"}:
            raise InexpressibleError(f"its attention is in {' and '.join(sorted(types | sums))}")
        if {*self._keys, *self._head} != set(nest.reductions) or set(self._width) & (query | key):
            raise InexpressibleError("its attention has loops with no usual role")

    def write(self, knobs: Knobs) -> Kernel:
        writer, nest, (rows, length) = Writer(self._graph), self._nest, tiles(knobs, "block")
        batched, queries = self._groups(rows)
        columns, width = self._columns_of(knobs), nest.size_of(self._width)
        counts = nest.size_of(batched), nest.size_of(queries).ceil_div(rows), width.ceil_div(columns)
        batch, down, across = unflattened(program := writer.program_id(), counts)
        batch, m = writer.named(batch, "batch"), writer.tile("m", down, rows, nest.size_of(queries), side=0)
        loops = loop_indices(batch, nest, batched) | loop_indices(m, nest, queries)
        query = [
            dots.factor(writer, writer.operand(nest, _QUERY, loops | loop_indices(h, nest, self._head)), m, h)
            for h in writer.pieces("h", ZERO, self._depth, nest.size_of(self._head), side=1)
        ]
        outs = {writer.fresh("out"): n for n in writer.pieces("n", across, columns, width, side=1)}
        first, *others = (
            writer.operand(nest, output, loops).constant for output in range(nest.inputs, len(nest.operands))
        )
        starts = [(name, writer.shape(writer.varies(m, n)), first) for name, n in outs.items()]
        starts += ((name, [rows], start) for name, start in zip(("top", "total"), others, strict=True))
        for name, shape, start in starts:
            if start is None:
                raise InexpressibleError("its attention goes on from an earlier one")
            writer.emit(f"{name} = tl.full({shape}, {literal(start)}, tl.float32)")
        with writer.loop("step", "") as (step, scope):
            end = self._weigh(writer, loops, query, m, step, length)
            self._gather(writer, loops, outs, step, length)
            scope.header = f"range({end.ceil_div(length)})"
        varies, points = writer.varies(program, m), []
        of_rows = [Value(f"{name}[:, None]", "f32", varies) for name in ("top", "total")]
        for name, n in outs.items():
            points.append(point := loops | loop_indices(n, nest, self._width))
            writer.provide(nest, point, [Value(name, "f32", varies | writer.varies(n)), *of_rows])
        writer.store(*(one for point in points for one in self._axes.stores_at(nest, point)))
        return writer.kernel(volume(counts))

    def tilings(self, setting: Setting) -> Iterator[Knobs]:
        queries, keys = (setting.count_loops(self._nest, loops) for loops in (self._queries, self._keys))
        blocks = itertools.product(
            lengths(queries, dots.LEAST_SIDE, 256), lengths(keys, dots.LEAST_SIDE, 256)
        )
        widths: list[Knobs] = [{}]
        if self._columns >= 2 * _SHARED_COLUMNS:
            widths.append({"columns": _SHARED_COLUMNS})
        for block, warps, width in itertools.product(blocks, (1, 2, 4, 8), widths):
            for stages in dots.stage_counts(self._graph.target, ceil_div(keys, block[1])):
                yield {"block": block, "warps": warps, "stages": stages, **width}

    def fine(self, setting: Setting, tiling: Knobs) -> Choices:
        return dots.vendor_knobs(setting, self.usage(setting, tiling).shared_bytes)

    def usage(self, setting: Setting, knobs: Knobs) -> Usage:
        (rows, length), columns = tiles(knobs, "block"), self._columns_of(knobs)
        batch, queries, keys = (
            setting.count_loops(self._nest, own) for own in (*self._groups(rows), self._keys)
        )
        target, element, threads = self._graph.target, self._element, setting.threads(knobs)
        warps, stages, steps = number(knobs, "warps"), number(knobs, "stages"), ceil_div(keys, length)
        step_bytes = elements.size_bytes(element, length * (self._depth + columns))
        step_bytes += rows * length * self._mask_bits // 8
        # Triton gives each warp its own queries, so warps beyond one for every 16 repeat the others' work.
        busy_rows = max(rows, dots.LEAST_SIDE * warps)
        multiplying = dots.cycles(target, element, warps, busy_rows, [length], self._depth + columns)
        step_cycles = max(
            multiplying + busy_rows * length * _SOFTMAX_CYCLES, step_bytes / dots.CACHED_BYTES_PER_CYCLE
        )
        query_bytes = elements.size_bytes(element, rows * self._depth)
        return Usage(
            workgroups=batch * ceil_div(queries, rows) * ceil_div(self._columns, columns),
            threads=threads,
            registers=BASE_REGISTERS + busy_rows * (columns + 1.5 * length + self._depth / 2) / threads,
            shared_bytes=dots.buffer_count(target, warps, rows, stages) * step_bytes + query_bytes,
            steps=dots.waits(steps, stages),
            busy_cycles=steps * step_cycles,
        )

    @functools.cached_property
    def _mask_bits(self) -> int:
        """How much is read for each score. It goes through shared memory, as the keys do."""
        writer, nest, loops = Writer(self._graph), self._nest, dict[int, Index]()
        if nest.inputs <= _MASK:
            return 0
        loops |= loop_indices(writer.tile("m", ZERO, 2, nest.size_of(self._queries), 0), nest, self._queries)
        loops |= loop_indices(writer.tile("key", ZERO, 2, nest.size_of(self._keys), 1), nest, self._keys)
        writer.operand(nest, _MASK, loops)
        return sum(elements.bits(one.element) for one in writer.loads if writer.shape(one.varies) == [2, 2])

    def _columns_of(self, knobs: Knobs) -> int:
        return min(number(knobs, "columns", self._columns), self._columns)

    def _groups(self, rows: int) -> tuple[list[int], list[int]]:
        """Return the loops of the batch and of the queries. A tile spans heads only if one head cannot fill it."""
        if self._queries and (self._nest.sizes[self._queries[-1]].constant or rows) >= rows:
            return [*self._batch, *self._queries[:-1]], self._queries[-1:]
        return self._batch, self._queries

    def _weigh(
        self,
        writer: Writer,
        loops: dict[int, Index],
        query: Sequence[Value],
        m: Index,
        step: Index,
        length: int,
    ) -> Index:
        """Write the weights of one block of keys, and return how many keys the program has to go through."""
        nest, end = self._nest, self._nest.size_of(self._keys)
        key = writer.tile("key", step, length, end, side=1)
        at, products = loops | loop_indices(key, nest, self._keys), ""
        heads = writer.pieces("h", ZERO, self._depth, nest.size_of(self._head), side=0)
        for piece, h in zip(query, heads, strict=True):
            keys = writer.operand(nest, _KEY, at | loop_indices(h, nest, self._head))
            products = dots.dot(piece, dots.factor(writer, keys, key, h), products)
        scale = cast(writer.operand(nest, _SCALE, loops), "f32")
        scale = writer.let(f"{scale.text} * {_LOG2_E}", "f32", scale, hint="scale")
        writer.emit(f"scores = {products} * {scale.text}")
        seen = writer.in_range(writer.varies(key))
        if nest.inputs > _MASK:
            mask = writer.operand(nest, _MASK, at)
            if elements.is_float(mask.element):
                writer.emit(f"scores += {cast(mask, 'f32').text} * {_LOG2_E}")
            else:
                seen.append(cast(mask, "i1"))
            end = _last_seen(writer, mask, key, m, end)
        if seen:
            writer.emit(f'scores = tl.where({all_of(seen)}, scores, float("-inf"))')
        exp2 = functions.define(writer, "quick_exp2", self._graph.target)
        writer.emit("new_top = tl.maximum(top, tl.max(scores, 1))")
        writer.emit(f"weights = {exp2}(scores - new_top[:, None])")
        writer.emit(f"rescale = {exp2}(top - new_top)")
        writer.emit("top = new_top")
        writer.emit("total = total * rescale + tl.sum(weights, 1)")
        return end

    def _gather(
        self, writer: Writer, loops: dict[int, Index], outs: Mapping[str, Index], step: Index, length: int
    ) -> None:
        """Add one block of weighted values to each piece of the result."""
        nest, weights = self._nest, cast(Value("weights", "f32"), self._element)
        key = writer.tile("key", step, length, nest.size_of(self._keys), side=0)
        for name, n in outs.items():
            at = loops | loop_indices(key, nest, self._keys) | loop_indices(n, nest, self._width)
            values = dots.factor(writer, writer.operand(nest, _VALUE, at), n, key)
            writer.emit(f"{name} = {dots.dot(weights, values, f'{name} * rescale[:, None]')}")


def _last_seen(writer: Writer, mask: Value, key: Index, query: Index, keys: Index) -> Index:
    """Return after how many keys a causal mask hides all the rest from a program's queries."""
    if not mask.limit or writer.varies(key) & writer.varies(last := mask.limit + key):
        return keys
    most = f"tl.max({last})" if writer.varies(query) <= writer.varies(last) else str(last)
    return writer.as_index(writer.let(f"tl.minimum({most} + 1, {keys})", "i64", last, hint="end"))
