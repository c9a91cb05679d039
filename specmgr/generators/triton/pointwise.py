"""The template for elementwise ops, transposes, gathers, pools and depthwise convolutions.

Each lane computes whole elements of the results, so it runs through a reduction by itself.
"""

import itertools
import math
from collections.abc import Iterator

from specmgr.core import elements, graph
from specmgr.core.graph import Graph, InexpressibleError
from specmgr.core.index import Index, unflattened, volume
from specmgr.core.records import Knobs, tiles
from specmgr.generators.gpu_model import BASE_REGISTERS, GLOBAL_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE
from specmgr.generators.triton.axes import Axes
from specmgr.generators.triton.reductions import Reducer
from specmgr.generators.triton.template import Setting, Usage, ceil_div, lengths, number
from specmgr.generators.triton.traffic import slowdown, term_bytes
from specmgr.generators.triton.windows import find_window
from specmgr.generators.triton.writer import Kernel
from specmgr.search.space import Choices

_MOST_ELEMENTS, _MOST_PER_THREAD = 8192, 64
_MOST_SERIAL_TERMS = 256


class Pointwise:
    """A `block` of one size is a flat run of the first result. One of two sizes is a tile of its rows and columns."""

    name = "pointwise"
    simplest: Knobs = {"block": (2,), "warps": 1}  # noqa: RUF012 (it is read-only)

    def __init__(self, whole: Graph) -> None:
        self._graph, self._axes = whole, Axes(whole)
        self._sizes = self._axes.of_store(whole.stores[0])
        if any(self._axes.of_store(store).keys() != self._sizes.keys() for store in whole.stores):
            raise InexpressibleError("its results have different shapes")
        self._nests = whole.reducing
        for nest in self._nests:
            if self._axes.of_loops(nest, nest.parallel).keys() != self._sizes.keys():
                raise InexpressibleError("it broadcasts the result of a reduction")
            if (nest.size_of(nest.reductions).constant or _MOST_SERIAL_TERMS + 1) > _MOST_SERIAL_TERMS:
                raise InexpressibleError("its reduction is too long for one lane")
        # The rows end with the axis along which another tensor is contiguous, so that a tile suits both.
        order = list(self._sizes)
        crossing = [order.index(axis) for axis in self._contiguous_axes() if axis in order[:-1]]
        self._transposes = bool(crossing)
        self._row_axes = crossing[0] + 1 if crossing else len(order) - 1
        self._window = find_window(self._nests[0], self._axes, order[:-1]) if len(self._nests) == 1 else None
        self._unrolls = self._window.unrolls if self._window else [1]

    def write(self, knobs: Knobs) -> Kernel:
        reducer, block, unroll = Reducer(self._graph, None), tiles(knobs, "block"), self._unroll(knobs)
        writer, parts = reducer.writer, self._parts(len(block), unroll)
        counts = [volume(part).ceil_div(length) for part, length in zip(parts, block, strict=True)]
        places = unflattened(writer.program_id(), counts)
        index = unflattened(writer.tile("x", places[-1], block[-1], volume(parts[-1]), side=1), parts[-1])
        if len(block) == 2:
            y = writer.tile("y", places[0], block[0], volume(parts[0]), side=0)
            index = (*unflattened(y, parts[0]), *index)
        points = [dict(zip(self._sizes, index, strict=True))]
        if unroll > 1 and (window := self._window):
            first = writer.named(points[0][window.axis] * unroll, "first")
            points = [points[0] | {window.axis: first + place} for place in range(unroll)]
            loops = [self._axes.loops_at(window.nest, point) for point in points]
            reducer.reduce_together(window.nest, loops, window.loop)
        stores = self._graph.stores
        writer.store(*({store: self._axes.index(store, point) for store in stores} for point in points))
        return writer.kernel(volume(counts))

    def tilings(self, setting: Setting) -> Iterator[Knobs]:
        for unroll in self._unrolls:
            unrolled: Knobs = {"unroll": unroll} if unroll > 1 else {}
            lanes = setting.count(self._sizes.values()) // unroll
            blocks: list[tuple[int, ...]] = [(n,) for n in lengths(lanes, 32, _MOST_ELEMENTS)]
            if self._row_axes > 0:
                rows, columns = map(setting.count, self._parts(2, unroll))
                blocks += itertools.product(lengths(rows, 2, 256), lengths(columns, 8, 512))
            for block, warps in itertools.product(blocks, (1, 2, 4, 8, 16)):
                knobs: Knobs = {"block": block, "warps": warps, **unrolled}
                count = math.prod(block)
                each = count / setting.threads(knobs)
                if (
                    count <= _MOST_ELEMENTS
                    and each * unroll <= _MOST_PER_THREAD
                    and (each >= 1 or warps == 1)
                ):
                    yield knobs

    def fine(self, setting: Setting, tiling: Knobs) -> Choices:
        return {}

    def usage(self, setting: Setting, knobs: Knobs) -> Usage:
        block, threads, unroll = tiles(knobs, "block"), setting.threads(knobs), self._unroll(knobs)
        rows, columns = (1, *block)[-2:]
        counts = map(ceil_div, map(setting.count, self._parts(len(block), unroll)), block)
        programs, each = math.prod(counts), rows * columns / threads
        size = elements.bits(self._graph.stores[0].value.element) / 8
        runs = [columns, rows] if self._transposes else [columns]
        waste = sum(slowdown(run, each, size) for run in runs) / len(runs)
        moved = setting.moved_bytes / setting.count(self._sizes.values()) * rows * columns * unroll
        terms = {nest: setting.count_loops(nest, nest.reductions) for nest in self._nests}
        cached = rows * columns * sum(count * term_bytes(nest) for nest, count in terms.items())
        busy_cycles = waste * (moved / GLOBAL_BYTES_PER_CYCLE + cached / SHARED_BYTES_PER_CYCLE)
        width = 1
        if window := self._window:
            width, lanes = window.width if unroll > 1 else 1, self._graph.target.subgroup_size
            cycles = window.cycles_per_term(unroll, each, lanes, run=rows if self._transposes else columns)
            busy_cycles = (
                waste * moved / GLOBAL_BYTES_PER_CYCLE + threads / lanes * terms[window.nest] * cycles
            )
        return Usage(
            workgroups=programs,
            threads=threads,
            registers=BASE_REGISTERS + 2 * each * (unroll + width - 1),
            shared_bytes=rows * columns * size if self._transposes else 0,
            steps=1 + sum(terms.values()) / width / 16,
            busy_cycles=busy_cycles,
        )

    def _unroll(self, knobs: Knobs) -> int:
        """A config from another dispatch may have a number that does not divide this one's axis."""
        return unroll if (unroll := number(knobs, "unroll", 1)) in self._unrolls else 1

    def _parts(self, count: int, unroll: int) -> list[list[Index]]:
        """Return the sizes of the axes that each side of a block runs through."""
        sliding = self._window.axis if self._window else None
        sizes = [size // unroll if axis == sliding else size for axis, size in self._sizes.items()]
        return [sizes] if count == 1 else [sizes[: self._row_axes], sizes[self._row_axes :]]

    def _contiguous_axes(self) -> Iterator[object]:
        for nest in self._graph.nests:
            for operand, index_map in zip(nest.operands, nest.maps, strict=True):
                if len(index_map) > 1 and not isinstance(operand, graph.Result | graph.Splat):
                    yield from (
                        self._axes.of_loop(nest, loop) for loop in graph.dimensions_in(index_map[-1:])
                    )
        for store in self._graph.stores:
            yield from list(self._axes.of_store(store))[-1:]
