"""The template for contractions and convolutions in any layout. Their loops are flattened into batch, M, N and K."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from specmgr.core import elements, graph
from specmgr.core.graph import Graph, InexpressibleError, Nest, Scalar
from specmgr.core.index import ONE, ZERO, Index, unflattened, volume
from specmgr.core.records import Knobs, tiles
from specmgr.generators.gpu_model import BASE_REGISTERS, LATENCY_CYCLES, compute_units
from specmgr.generators.triton import dots
from specmgr.generators.triton.axes import Axes, in_memory_order, loop_indices
from specmgr.generators.triton.reductions import term_of
from specmgr.generators.triton.scalars import apply, cast
from specmgr.generators.triton.source import Side, Value, piece_lengths, type_of
from specmgr.generators.triton.template import Setting, Usage, ceil_div, covering, lengths, number
from specmgr.generators.triton.writer import Kernel, Writer
from specmgr.search.space import Choices

# Programs go down this many rows of tiles before they move to the next column, so that they share what is in the cache.
_USUAL_GROUP = 8
_ELEMENTS_PER_THREAD = range(2, 129)
# What the epilogue costs for each element of a tile.
_EPILOGUE_CYCLES = 0.15
# What each step costs beside its products, and each product beside its instructions.
_STEP_CYCLES, _PRODUCT_CYCLES = 25, 25
_FEW_ROWS, _FEW_ROWS_IN_A_BATCH = 32, 4
_LONGEST_SIDE = 256
# A tile of these widths has two pieces. It wins where it gives every compute unit the same work.
_PIECED_WIDTHS, _LEAST_PIECED_SIDE = (96, 160, 192), 32


class _Product(NamedTuple):
    """One `tl.dot` of each step: the variable that it adds to, its columns, and the results that they belong to."""

    total: str
    n: Index
    outputs: tuple[int, ...]


class Matmul:
    """Each program computes a tile of the results with `tl.dot`. `block` is its M, N and K."""

    name = "matmul"
    simplest: Knobs = {"block": (16, 16, 32), "warps": 1}  # noqa: RUF012 (it is read-only)

    def __init__(self, whole: Graph) -> None:
        if [nest.kind for nest in whole.reducing] != ["generic"]:
            raise InexpressibleError("it is not one contraction")
        self._graph, self._axes, [nest] = whole, Axes(whole), whole.reducing
        self._nest, self._factors = nest, [_factors(nest, output) for output in range(nest.outputs)]
        parallel = set(nest.parallel)
        left, right = (_loops_in(nest, factor) & parallel for factor in self._factors[0])
        for output, pair in enumerate(self._factors):
            own = [_loops_in(nest, factor) & parallel for factor in pair]
            if own not in ([left, right], [right, left]):
                raise InexpressibleError("its products have different layouts")
            self._factors[output] = pair if own == [left, right] else (pair[1], pair[0])
        groups = (parallel - (left ^ right), left - right, right - left)
        self._batch, self._m, self._n = (in_memory_order(nest, nest.inputs, group) for group in groups)
        self._k = in_memory_order(nest, 0, (loop for loop in nest.reductions if nest.sizes[loop] != ONE))
        if ONE in map(nest.size_of, (self._m, self._n, self._k)):
            raise InexpressibleError("it is no product of matrices")
        self._counted: tuple[Setting | None, list[int]] = None, []
        self._can_join = whole.target.has_wgmma and nest.outputs > 1
        try:
            if self._can_join:
                self.write(self.simplest)
        except InexpressibleError:
            self._can_join = False

    @property
    def rows(self) -> Index:
        """M, or N if only that is dynamic."""
        m, n = (self._nest.size_of(loops) for loops in (self._m, self._n))
        return n if m.constant and not n.constant else m

    @property
    def few_rows(self) -> int:
        """Up to how many rows a reduction for each result is faster. A batch gives the chip more tiles."""
        return _FEW_ROWS if self._nest.size_of(self._batch) == ONE else _FEW_ROWS_IN_A_BATCH

    def write(self, knobs: Knobs) -> Kernel:
        writer, nest, (rows, columns, _) = Writer(self._graph), self._nest, tiles(knobs, "block")
        counts = nest.size_of(self._m).ceil_div(rows), nest.size_of(self._n).ceil_div(columns)
        total, program = nest.size_of(self._batch) * volume(counts), writer.program_id()
        if not (programs := number(knobs, "persistent")):
            self._tile(writer, knobs, program, *counts)
            return writer.kernel(total)
        with writer.loop("tile", f"tl.range({program}, {total}, {programs}, flatten=True)") as (tile, _):
            self._tile(writer, knobs, tile, *counts)
        return writer.kernel(Index.of(programs))

    def tilings(self, setting: Setting) -> Iterator[Knobs]:
        _, m, n, k = self._counts(setting)
        widths = [*lengths(n, dots.LEAST_SIDE, _LONGEST_SIDE), *(own for own in _PIECED_WIDTHS if own <= n)]
        heights = lengths(m, dots.LEAST_SIDE, _LONGEST_SIDE)
        depths = lengths(k, dots.least_depth(self._element), _LONGEST_SIDE)
        for block, warps in itertools.product(itertools.product(heights, widths, depths), (2, 4, 8)):
            rows, columns, depth = block
            if columns in _PIECED_WIDTHS and min(rows, depth) < _LEAST_PIECED_SIDE:
                continue
            each = self._nest.outputs * rows * columns // setting.threads({"warps": warps})
            if each in _ELEMENTS_PER_THREAD:
                for stages in dots.stage_counts(self._graph.target, ceil_div(k, depth)):
                    yield {"block": block, "warps": warps, "stages": stages}

    def fine(self, setting: Setting, tiling: Knobs) -> Choices:
        (batch, m, n, _), (rows, columns, _) = self._counts(setting), tiles(tiling, "block")
        found = dict(dots.vendor_knobs(setting, self._step_bytes(tiling)))
        units = compute_units(setting.chip)
        if min(ceil_div(m, rows), ceil_div(n, columns)) > 1:
            found["group"] = (1, 32) if ceil_div(m, rows) > _USUAL_GROUP else (1,)
        total = batch * ceil_div(m, rows) * ceil_div(n, columns)
        if programs := [count for count in (units, 2 * units) if count < total]:
            found["persistent"] = programs
        return found

    def usage(self, setting: Setting, knobs: Knobs) -> Usage:
        (batch, m, n, k), (rows, columns, depth) = self._counts(setting), tiles(knobs, "block")
        target, outputs, threads = self._graph.target, self._nest.outputs, setting.threads(knobs)
        warps, stages, steps = number(knobs, "warps"), number(knobs, "stages"), ceil_div(k, depth)
        step_bytes = self._step_bytes(knobs)
        pairs = self._pairs(columns)
        widths = (2 * columns,) * pairs + piece_lengths(columns) * (outputs - 2 * pairs)
        multiplying = dots.cycles(target, self._element, warps, rows, widths, depth)
        step_cycles = max(multiplying, step_bytes / dots.CACHED_BYTES_PER_CYCLE)
        step_cycles += _STEP_CYCLES + len(widths) * _PRODUCT_CYCLES
        epilogue_cycles = outputs * rows * columns * _EPILOGUE_CYCLES
        # AMD's chips hold the next step's tiles in registers.
        staged = step_bytes / 4 if target.is_amd else step_bytes / 16
        held = dots.operand_registers(target, self._element, rows * columns / threads, depth)
        return Usage(
            workgroups=batch * ceil_div(m, rows) * ceil_div(n, columns),
            threads=threads,
            registers=2 * BASE_REGISTERS + held + (outputs * rows * columns + staged) / threads,
            shared_bytes=dots.buffer_count(target, warps, rows, stages) * step_bytes,
            # The multipliers are idle during an epilogue, unless another program has work for them.
            steps=dots.waits(steps, stages) + epilogue_cycles / LATENCY_CYCLES,
            busy_cycles=steps * step_cycles + epilogue_cycles,
        )

    @functools.cached_property
    def _element(self) -> str:
        """The type in which the factors are multiplied."""
        writer, loops = Writer(self._graph), dict.fromkeys(range(len(self._nest.sizes)), ZERO)
        pairs = ([writer.scalar(one, self._nest, loops) for one in pair] for pair in self._factors)
        first, *others = {dots.narrowest(*pair)[0].element for pair in pairs}
        if others:
            raise InexpressibleError("its products have different types")
        return first

    @property
    def _wide(self) -> str:
        """The type in which the products are summed."""
        return "i32" if self._element == "i8" else "f32"

    def _step_bytes(self, knobs: Knobs) -> int:
        rows, columns, depth = tiles(knobs, "block")
        return elements.size_bytes(self._element, (rows + self._nest.outputs * columns) * depth)

    def _counts(self, setting: Setting) -> list[int]:
        """Return the batch, M, N and K. Each of a thousand tilings asks for them several times."""
        asked, counts = self._counted
        if asked is not setting:
            counts = [
                setting.count_loops(self._nest, loops) for loops in (self._batch, self._m, self._n, self._k)
            ]
            self._counted = setting, counts
        return counts

    def _tile(self, writer: Writer, knobs: Knobs, tile: Index, down: Index, across: Index) -> None:
        nest, (rows, columns, depth) = self._nest, tiles(knobs, "block")
        batch = ZERO
        if nest.size_of(self._batch) != ONE:
            batch, tile = (
                writer.named(tile // (down * across), "batch"),
                writer.named(tile % (down * across), "place"),
            )
        row, column = _grouped(writer, tile, down, across, number(knobs, "group", _USUAL_GROUP))
        m = writer.tile("m", row, rows, nest.size_of(self._m), side=0)
        shared = loop_indices(batch, nest, self._batch) | loop_indices(m, nest, self._m)
        pieces = writer.pieces("n", column, columns, nest.size_of(self._n), side=1)
        points = {n: shared | loop_indices(n, nest, self._n) for n in pieces}
        outputs, pairs = range(nest.outputs), self._pairs(columns)
        single = itertools.product(pieces, outputs[2 * pairs :])
        products = [_Product(writer.fresh("total"), n, (output,)) for n, output in single]
        if pairs:
            lanes = writer.tile("lane", ZERO, 2 * columns, Index.of(2 * columns), side=1)
            points[lanes] = shared | loop_indices(column * columns + lanes % columns, nest, self._n)
            products += (_Product(writer.fresh("total"), lanes, (2 * i, 2 * i + 1)) for i in range(pairs))
        self._multiply(writer, products, m, points, depth)
        totals = {}
        for product in products:
            if len(product.outputs) == 1:
                totals[product.n, *product.outputs] = product.total
                continue
            halves = [writer.fresh("total") for _ in product.outputs]
            paired = f"{product.total}.reshape({rows}, 2, {columns}).permute(0, 2, 1)"
            writer.emit(f"{', '.join(halves)} = {paired}.split()")
            totals |= {(pieces[0], own): half for own, half in zip(product.outputs, halves, strict=True)}
        for n in pieces:
            varies = writer.varies(batch, m, n, tile)
            self._provide(writer, points[n], [Value(totals[n, own], self._wide, varies) for own in outputs])
        writer.store(*(one for n in pieces for one in self._axes.stores_at(nest, points[n])))
        writer.load_vectors_early()

    def _multiply(
        self,
        writer: Writer,
        products: Sequence[_Product],
        m: Index,
        points: Mapping[Index, dict[int, Index]],
        depth: int,
    ) -> None:
        """Write the loop over K. `points` has the indices of the parallel loops, by a product's columns."""
        for product in products:
            shape = writer.shape(writer.varies(m, product.n))
            writer.emit(f"{product.total} = tl.zeros({shape}, {type_of(self._wide)})")
        with writer.loop("step", f"range({self._nest.size_of(self._k).ceil_div(depth)})") as (step, _):
            (k_left, left_loops), (k_right, right_loops) = (
                self._tile_of_k(writer, step, depth, side) for side in (1, 0)
            )
            for product in products:
                total, n = product.total, product.n
                left, right = self._factors_of(
                    writer, product, points[n] | left_loops, points[n] | right_loops
                )
                left, right = dots.factor(writer, left, m, k_left), dots.factor(writer, right, n, k_right)
                writer.emit(f"{total} = {dots.dot(left, right, total)}")

    def _factors_of(
        self,
        writer: Writer,
        product: _Product,
        left_loops: Mapping[int, Index],
        right_loops: Mapping[int, Index],
    ) -> tuple[Value, Value]:
        """Write one step's factors. Those of two results lie side by side."""
        (left, right), *others = (
            dots.narrowest(
                writer.scalar(a, self._nest, left_loops), writer.scalar(b, self._nest, right_loops)
            )
            for a, b in (self._factors[output] for output in product.outputs)
        )
        for same, second in others:
            half = writer.shape(writer.varies(product.n))[1] // 2
            both = writer.either(
                writer.let(f"{product.n} >= {half}", "i1", product.n, hint="is_second"), second, right
            )
            if same != left or not both:
                raise InexpressibleError("its products cannot be joined")
            right = both
        return left, right

    def _pairs(self, columns: int) -> int:
        """Count the pairs of results that share a product of twice the width, which reads the left tile only once."""
        if not self._can_join or 2 * columns > _LONGEST_SIDE or columns != covering(columns):
            return 0
        return self._nest.outputs // 2 if self._nest.size_of(self._n) % columns == ZERO else 0

    def _provide(self, writer: Writer, loops: Mapping[int, Index], totals: Sequence[Value]) -> None:
        """Add the results' initial values to the sums."""
        results = []
        for output, total in enumerate(totals, self._nest.inputs):
            start, wide = writer.operand(self._nest, output, loops), total.element
            # If a sum is rounded at once, ptxas moves that before the wait for it, and then waits for every product.
            if start.constant != 0 or self._graph.target.has_wgmma:
                add = graph.Apply(wide, "addi" if wide == "i32" else "addf", ())
                total = apply(writer, add, [total, cast(start, wide)], self._graph)
            results.append(cast(total, start.element))
        writer.provide(self._nest, loops, results)

    def _tile_of_k(
        self, writer: Writer, step: Index, depth: int, side: Side
    ) -> tuple[Index, dict[int, Index]]:
        """Declare one step's tile of K, and return it with the indices of the loops that are summed over."""
        nest, (*outer, inner) = self._nest, self._k
        units = dict.fromkeys(nest.reductions, ZERO)
        if not outer or nest.sizes[inner] % depth != ZERO:
            k = writer.tile("k", step, depth, nest.size_of(self._k), side)
            return k, units | loop_indices(k, nest, self._k)
        # The tile lies within the innermost loop, such as a filter's channels, so the others need no vectors.
        *digits, part = unflattened(step, [*(nest.sizes[loop] for loop in outer), nest.sizes[inner] // depth])
        lanes = writer.tile("k", ZERO, depth, Index.of(depth), side)
        return lanes, units | dict(zip(self._k, [*digits, part * depth + lanes], strict=True))


def _grouped(writer: Writer, tile: Index, down: Index, across: Index, group: int) -> tuple[Index, Index]:
    """Return the row and the column of a tile, where tiles are counted down each group of rows in turn."""
    if group == 1 or across == ONE:
        return tile // across, tile % across
    if down.constant and down.constant <= group:
        return tile % down, tile // down
    first, place = writer.named(tile // (across * group) * group, "first"), tile % (across * group)
    height = Index.of(group)
    if down % group != ZERO:
        height = Index.of(
            writer.let(f"tl.minimum({down - first}, {group})", "i64", first, hint="height").text
        )
    return first + place % height, place // height


def _factors(nest: Nest, output: int) -> tuple[Scalar, Scalar]:
    name, term = term_of(nest, output)
    if not (isinstance(term, graph.Apply) and (name, term.name) in (("addf", "mulf"), ("addi", "muli"))):
        raise InexpressibleError("it is no sum of products")
    if name == "addi" and term.element != "i32":
        raise InexpressibleError(f"no matrix instruction sums in {term.element}")
    left, right = term.inputs
    return left, right


def _loops_in(nest: Nest, root: Scalar) -> set[int]:
    found: set[int] = set()
    for node in graph.scalars_in(root):
        if isinstance(node, graph.Argument):
            found |= nest.loops_of(node.operand)
        elif isinstance(node, graph.LoopIndex):
            found.add(node.loop)
    return found
