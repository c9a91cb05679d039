"""Arithmetic on tile sizes that several kinds of space share."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from specmgr.core.ops import Op
from specmgr.core.records import Knob, Knobs, tiles
from specmgr.search.space import Column

# A padded tile with more than this share of extra work is unlikely to win, so it is left out.
_MOST_WASTE = 0.35


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def divides(op: Op, loop: int, tile: int) -> bool:
    """Whether the tile divides the loop at every size that it can have."""
    return tile == 1 or (not op.dynamic[loop] and op.sizes[loop] % tile == 0)


def fits(op: Op, loop: int, tile: int, smallest: int = 1) -> bool:
    """Whether to offer a tile for a loop: it divides the loop, or few tiles do and this one wastes little."""
    size = op.sizes[loop]
    if divides(op, loop, tile):
        return True
    if not is_power_of_two(tile // smallest) or divides(op, loop, 64):
        return False
    return tile == smallest or -size % tile <= _MOST_WASTE * size or size < tile < 2 * size


def covers(op: Op, loop: int, tile: int, unit: int) -> bool:
    """Whether a tile fits the loop, or needs no more padding than a single instruction would."""
    return fits(op, loop, tile, unit) or (not op.dynamic[loop] and -op.sizes[loop] % tile < unit)


def spread(op: Op, sizes: Mapping[int, int], parallel: int = 0, reduction: int = 0) -> tuple[int, ...]:
    """Return one entry for each loop: from `sizes`, or else `parallel` or `reduction`, by the kind of loop."""
    return tuple([sizes.get(i, reduction if i in op.reductions else parallel) for i in range(len(op.sizes))])


def key_step(op: Op, keys: int) -> tuple[int, ...]:
    """Return the reduction tile with which an attention takes so many keys in each step."""
    *outer, inner = op.roles["k2"]
    return spread(op, {**dict.fromkeys(outer, 1), inner: keys})


def gpu_knobs(pipeline: str, threads: Knob, subgroup_size: Knob) -> Knobs:
    return {"pipeline": pipeline, "threads": threads, "subgroup_size": subgroup_size}


class Table:
    """Points as columns, so that a whole space is estimated in a few array operations."""

    def __init__(self, op: Op, points: Sequence[Knobs]) -> None:
        self._sizes = np.array(op.sizes, float)
        self._points = points
        self._tiles: dict[str, Column] = {}

    def number(self, name: str, absent: int = 0) -> Column:
        return np.array([point.get(name, absent) for point in self._points], float)

    def has(self, name: str) -> NDArray[np.bool_]:
        return np.array([bool(point.get(name)) for point in self._points], bool)

    def tiles(self, name: str) -> Column:
        """Return a row of sizes for each point. It is all 0 if the knob is absent, or has another number of loops."""
        if name not in self._tiles:
            blank = (0,) * len(self._sizes)
            rows = [row if len(row := tiles(point, name)) == len(blank) else blank for point in self._points]
            self._tiles[name] = np.array(rows, float).reshape(len(rows), len(blank))
        return self._tiles[name]

    def product(self, name: str, loops: Iterable[int]) -> Column:
        product: Column = np.maximum(self.tiles(name)[:, list(loops)], 1).prod(axis=1)
        return product

    def count(self, name: str, loops: Iterable[int]) -> Column:
        """Count the tiles that cover the loops. A size of 0 leaves a loop whole."""
        chosen = list(loops)
        sizes = self.tiles(name)[:, chosen]
        counts = np.where(sizes > 0, np.ceil(self._sizes[chosen] / np.maximum(sizes, 1)), 1)
        count: Column = counts.prod(axis=1)
        return count
