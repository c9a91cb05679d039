"""The template for contractions and convolutions in any layout. Their loops are flattened into batch, M, N and K."""

import functools
import itertools
from collections.abc import Iterator

from specmgr.core import elements, graph
from specmgr.core.graph import Graph, InexpressibleError, Nest, Scalar
from specmgr.core.index import ONE, ZERO, Index, unflattened, volume
from specmgr.core.records import Knobs, tiles
from specmgr.generators.gpu_model import BASE_REGISTERS, LATENCY_CYCLES, compute_units
from specmgr.generators.triton import dots
from specmgr.generators.triton.axes import Axes, in_memory_order, loop_indices
from specmgr.generators.triton.reductions import term_of
from specmgr.generators.triton.scalars import apply, cast
from specmgr.generators.triton.source import Side, Value, type_of
from specmgr.generators.triton.template import Setting, Usage, ceil_div, lengths, number
from specmgr.generators.triton.writer import Kernel, Writer
from specmgr.search.space import Choices

# Programs go down this many rows of tiles before they move to the next column, so that they share what is in the cache.
_USUAL_GROUP = 8
_ELEMENTS_PER_THREAD = range(2, 129)
# What the epilogue costs for each element of a tile.
_EPILOGUE_CYCLES = 0.15
_BARRIER_CYCLES = 30
_FEW_ROWS, _FEW_ROWS_IN_A_BATCH = 32, 4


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
        self._axes.require_stores_along(self._axes.of_loops(nest, parallel))
        self._counted: tuple[Setting | None, list[int]] = None, []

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
        least = dots.least_depth(self._element)
        blocks = itertools.product(
            lengths(m, dots.LEAST_SIDE, 256), lengths(n, dots.LEAST_SIDE, 256), lengths(k, least, 256)
        )
        for block, warps, stages in itertools.product(
            blocks, (2, 4, 8), dots.stage_counts(self._graph.target)
        ):
            knobs: Knobs = {"block": block, "warps": warps, "stages": stages}
            if self._nest.outputs * block[0] * block[1] // setting.threads(knobs) in _ELEMENTS_PER_THREAD:
                yield knobs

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
        multiplying = outputs * dots.cycles(target, self._element, warps, rows, columns, depth)
        step_cycles = _BARRIER_CYCLES + max(multiplying, step_bytes / dots.CACHED_BYTES_PER_CYCLE)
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
        n = writer.tile("n", column, columns, nest.size_of(self._n), side=1)
        loops = (
            loop_indices(batch, nest, self._batch)
            | loop_indices(m, nest, self._m)
            | loop_indices(n, nest, self._n)
        )
        wide = "i32" if self._element == "i8" else "f32"
        totals = [writer.fresh("total") for _ in self._factors]
        for total in totals:
            writer.emit(f"{total} = tl.zeros([{rows}, {columns}], {type_of(wide)})")
        with writer.loop("step", f"range({nest.size_of(self._k).ceil_div(depth)})") as (step, _):
            (k_left, left_loops), (k_right, right_loops) = (
                self._tile_of_k(writer, step, depth, side) for side in (1, 0)
            )
            for total, (a, b) in zip(totals, self._factors, strict=True):
                left, right = dots.narrowest(
                    writer.scalar(a, nest, loops | left_loops), writer.scalar(b, nest, loops | right_loops)
                )
                left, right = dots.factor(writer, left, m, k_left), dots.factor(writer, right, n, k_right)
                writer.emit(f"{total} = {dots.dot(left, right, total)}")
        results = []
        for output, total in enumerate(totals, nest.inputs):
            value, start = (
                Value(total, wide, writer.varies(batch, m, n, tile)),
                writer.operand(nest, output, loops),
            )
            if start.constant != 0:
                add = graph.Apply(wide, "addi" if wide == "i32" else "addf", ())
                value = apply(writer, add, [value, cast(start, wide)])
            results.append(cast(value, start.element))
        writer.provide(nest, loops, results)
        writer.store(self._axes.stores_at(nest, loops))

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
