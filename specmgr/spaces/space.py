"""A search space: tilings, each of which can be varied by fine knobs."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specmgr.compiler.target import Chip
from specmgr.records import HEURISTIC, Config, Knob, Knobs

Column = NDArray[np.float64]
Descriptors = Mapping[str, Column]
Choices = Mapping[str, Sequence[Knob]]
"""For each fine knob, its values other than the one that the tiling has."""


@dataclass(frozen=True)
class Estimate:
    """What can be said of configs without compiling them, one entry for each."""

    cost: Column
    """In arbitrary units. It only has to rank."""
    traits: Mapping[str, Column]
    """The quantities behind the cost. Unlike knobs, they mean the same for every shape."""


@dataclass(frozen=True)
class Space:
    """The tilings of one dispatch, and the functions that turn knobs into a config and an estimate."""

    tilings: Sequence[Knobs]
    config: Callable[[Knobs], Config]
    estimate: Callable[[Sequence[Knobs]], Estimate]
    fine: Callable[[Knobs], Choices] = lambda tiling: {}
    default: Knobs | None = None
    """The knobs of the compiler's own choice, which is always a candidate too."""
    default_point: Knobs | None = None
    """The knobs that would give the default's very code, if any do."""
    ignored: tuple[str, ...] = ()
    """The knobs that the compiler puts in its own configs, although they do nothing on this back end."""
    describe: Callable[[Sequence[Knobs]], Descriptors] | None = None
    """Gives the inputs of the pretrained cost model, where that ranks better than the estimate."""
    fully_described: bool = False
    """Whether those inputs cover all of the knobs, so that a search can also learn from them alone."""
    allows: Callable[[Knobs], bool] = lambda knobs: True
    """Whether `--knob` lets a config from elsewhere be tried, such as a stored one."""

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(map(self.variant_count, self.tilings))

    def variant_count(self, tiling: Knobs) -> int:
        return math.prod(len(values) + 1 for values in self.fine(tiling).values())

    def variants(self, tiling: Knobs) -> Iterator[Knobs]:
        """Yield every setting of the fine knobs, the tiling's own first."""
        settings = [[{}, *({name: value} for value in values)] for name, values in self.fine(tiling).items()]
        for changes in itertools.product(*settings):
            yield {**tiling, **{name: value for change in changes for name, value in change.items()}}

    def as_point(self, knobs: Knobs) -> Knobs:
        """Spell the knobs of a config from elsewhere as this space does."""
        return {
            n: value for n, value in knobs.items() if n != HEURISTIC and not (n in self.ignored and value)
        }

    def tiling_of(self, knobs: Knobs) -> Knobs | None:
        """Return the tiling that these knobs are a variant of, or None if they are not in this space."""
        for tiling in self._by_tiles.get(_tiles_key(knobs), ()):
            fine = self.fine(tiling)
            names = knobs.keys() | tiling.keys()
            if all(knobs.get(n) == tiling.get(n) or knobs.get(n) in fine.get(n, ()) for n in names):
                return tiling
        return None

    @functools.cached_property
    def _by_tiles(self) -> Mapping[Hashable, list[Knobs]]:
        found: dict[Hashable, list[Knobs]] = {}
        for tiling in self.tilings:
            found.setdefault(_tiles_key(tiling), []).append(tiling)
        return found


def key(knobs: Knobs) -> Hashable:
    return frozenset(knobs.items())


def gpu_knobs(pipeline: str, threads: Knob, subgroup_size: Knob) -> Knobs:
    return {"pipeline": pipeline, "threads": threads, "subgroup_size": subgroup_size}


def workgroup_tile(knobs: Knobs) -> Hashable:
    return knobs.get("workgroup") or knobs.get("distribution")


def function_knobs(chip: Chip, flush_denormals: bool) -> Choices:
    """Return the fine knobs that any GPU kernel has. Only AMD's back end reads them."""
    if chip.backend != "hip":
        return {}
    return {"waves_per_eu": (1, 2, 4, 8), **({"flush_denormals": (1,)} if flush_denormals else {})}


def _tiles_key(knobs: Knobs) -> Hashable:
    return workgroup_tile(knobs), *map(knobs.get, ("reduction", "vector_common_parallel", "threads"))
