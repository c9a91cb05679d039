"""The template for reductions and norms. A program takes some rows, and its lanes share the length of each."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from specmgr.core import graph
from specmgr.core.graph import Graph, InexpressibleError, Store
from specmgr.core.index import Index, unflattened, volume
from specmgr.core.records import Knobs, tiles
from specmgr.generators.gpu_model import BASE_REGISTERS, GLOBAL_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE
from specmgr.generators.triton.axes import Axes, Axis, in_memory_order
from specmgr.generators.triton.reductions import Reducer
from specmgr.generators.triton.template import Setting, Usage, ceil_div, lengths, number
from specmgr.generators.triton.traffic import term_bytes, waste, widest_operand
from specmgr.generators.triton.writer import Kernel
from specmgr.search.space import Choices

_MOST_ELEMENTS, _MOST_PER_THREAD = 16384, 64
# What it costs a warp to combine its lanes' results.
_SHUFFLE_CYCLES = 12
# Lanes that share a sliding window each read from a cache line of their own.
_WINDOW_SLOWDOWN = 16


class Rows:
    """`block` is the rows of a program, and how much of each it takes in one step."""

    name = "rows"
    simplest: Knobs = {"block": (2, 2), "warps": 1}  # noqa: RUF012 (it is read-only)

    def __init__(self, whole: Graph) -> None:
        self._graph, self._axes = whole, Axes(whole)
        self._nests = whole.reducing
        kept = [self._axes.of_loops(nest, nest.parallel) for nest in self._nests]
        by_store = {store: self._axes.of_store(store) for store in whole.stores}
        # Every program may write a single element that is the same for all.
        self._uniform = [
            one for one, own in by_store.items() if not own and isinstance(one.value, graph.Splat)
        ]
        by_store = {store: own for store, own in by_store.items() if store not in self._uniform}
        if not (kept and by_store) or any(own.keys() != kept[0].keys() for own in kept):
            raise InexpressibleError("its reductions are not all of the same rows")
        if not all(kept[0].keys() <= own.keys() for own in by_store.values()):
            raise InexpressibleError("its results do not all have the rows of its reductions")
        first, widest = self._nests[0], max(by_store.values(), key=len)
        # The rows are in the order of the largest tensor, which is the terms unless a result has columns.
        if len(widest) == len(kept[0]) and first.loops_of(terms := widest_operand(first)) >= {
            *first.parallel
        }:
            widest = self._axes.of_loops(first, in_memory_order(first, terms, first.parallel))
        self._rows = {axis: size for axis, size in widest.items() if axis in kept[0]}
        last = list(self._rows)[-1:]
        self._row_loops = [loop for loop in first.parallel if self._axes.of_loop(first, loop) in last]
        """The loop of the first nest that a program's rows run along, if it has one."""
        self._has_window = any(len(graph.dimensions_in([result])) > 1 for result in first.maps[0])
        self._stores: dict[tuple[tuple[Axis, Index], ...], list[Store]] = defaultdict(list)
        for store, own in by_store.items():
            self._stores[tuple(pair for pair in own.items() if pair[0] not in self._rows)].append(store)
        if whole.in_place and len(self._stores) > 1:
            raise InexpressibleError("it updates a tensor in place, and has results of other shapes")
        self._counted: tuple[Setting | None, list[int]] = None, []

    def write(self, knobs: Knobs) -> Kernel:
        (rows, length), size = tiles(knobs, "block"), volume(self._rows.values())
        reducer = Reducer(self._graph, length, number(knobs, "stages"))
        writer = reducer.writer
        row = writer.tile("row", writer.program_id(), rows, size, side=0)
        point = dict(zip(self._rows, unflattened(row, list(self._rows.values())), strict=True))
        for store in self._uniform:
            writer.store({store: self._axes.index(store, point)})
        for columns, stores in self._stores.items():
            if not columns:
                writer.store({store: self._axes.index(store, point) for store in stores})
                continue
            axes, sizes = zip(*columns, strict=True)
            with reducer.steps(volume(sizes)) as column:
                within = point | dict(zip(axes, unflattened(column, sizes), strict=True))
                writer.store({store: self._axes.index(store, within) for store in stores})
        return writer.kernel(size.ceil_div(rows))

    def tilings(self, setting: Setting) -> Iterator[Knobs]:
        sides = (
            lengths(setting.count(self._rows.values()), 1, 256),
            lengths(max(self._passes(setting)), 2, 8192),
        )
        for rows, length, warps in itertools.product(*sides, (1, 2, 4, 8, 16)):
            knobs: Knobs = {"block": (rows, length), "warps": warps}
            each = rows * length / setting.threads(knobs)
            if rows * length <= _MOST_ELEMENTS and each <= _MOST_PER_THREAD and (each >= 1 or warps == 1):
                yield knobs

    def fine(self, setting: Setting, tiling: Knobs) -> Choices:
        return {"stages": (2,)} if max(self._passes(setting)) > 2 * tiles(tiling, "block")[1] else {}

    def usage(self, setting: Setting, knobs: Knobs) -> Usage:
        (rows, length), threads, passes = tiles(knobs, "block"), setting.threads(knobs), self._passes(setting)
        programs = ceil_div(setting.count(self._rows.values()), rows)
        steps = [ceil_div(size, length) for size in passes]
        fits_one_step = max(steps) == 1
        padding = sum(steps) * length / sum(passes)
        first = self._nests[0]
        runs = dict.fromkeys(self._row_loops, rows) | dict.fromkeys(first.reductions, length)
        moved = setting.moved_bytes / programs * waste(first, runs, rows * length / threads)
        rereading = 1 if fits_one_step else math.sqrt(len(passes))
        combining = len(self._nests) * _SHUFFLE_CYCLES * number(knobs, "warps")
        # Even what comes from the cache is read again for each row, as a matrix is by each of several vectors.
        cached = sum(map(term_bytes, self._nests)) * rows * max(steps) * length / SHARED_BYTES_PER_CYCLE
        if self._has_window:
            cached *= _WINDOW_SLOWDOWN
        return Usage(
            workgroups=programs,
            threads=threads,
            registers=BASE_REGISTERS + 2 * rows * length / threads,
            shared_bytes=0,
            steps=1 if fits_one_step else sum(steps),
            busy_cycles=moved * rereading * math.sqrt(padding) / GLOBAL_BYTES_PER_CYCLE + cached + combining,
        )

    def _passes(self, setting: Setting) -> list[int]:
        """Return the length of each reduction, and of each store that has columns. Every tiling asks for them."""
        asked, passes = self._counted
        if asked is not setting:
            stored = (setting.count(size for _, size in columns) for columns in self._stores if columns)
            passes = [*(setting.count_loops(nest, nest.reductions) for nest in self._nests), *stored]
            self._counted = setting, passes
        return passes
