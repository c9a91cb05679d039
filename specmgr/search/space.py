"""Search spaces, which are lists of tilings that fine knobs vary, and the `--knob` filter that narrows them."""

import difflib
import fnmatch
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from specmgr.core.errors import InputError
from specmgr.core.records import HEURISTIC, Config, Knob, Knobs

Column = NDArray[np.float64]
Descriptors = Mapping[str, Column]
Choices = Mapping[str, Sequence[Knob]]
"""For each fine knob, its values other than the one that the tiling has."""

_MOST_LISTED = 12


@dataclass(frozen=True)
class Estimate:
    """The analytic estimate of some configs, which needs no compiler. Each column has an entry for each config."""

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
    """The point of this space that would compile to the same code as the default, if there is one."""
    ignored: tuple[str, ...] = ()
    """The knobs that the compiler puts in its own configs, although they do nothing on this back end."""
    describe: Callable[[Sequence[Knobs]], Descriptors] | None = None
    """Gives the inputs of the pretrained cost model, where that ranks better than the estimate."""
    fully_described: bool = False
    """Whether those inputs cover all of the knobs, so that a search can also learn from them alone."""
    allows: Callable[[Knobs], bool] = lambda knobs: True
    """Whether `--knob` lets a config from elsewhere be tried, such as a stored one."""
    group_of: Callable[[Knobs], Hashable] | None = None
    """Only for a space whose estimate is good enough to pick the first trials. Tilings of one group run much alike."""
    tile_knobs: tuple[str, ...] = ()
    """Knobs that tell tilings apart and are never fine knobs. The first that a tiling has is its main tile."""
    for_other_sizes: Callable[[Knobs], Sequence[Knobs]] = lambda knobs: ()
    """Gives changes to a config that act only at sizes that are not tuned, so that a search cannot judge them."""

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(count * _combinations(choices) for choices, count in self.distinct_choices)

    @functools.cached_property
    def distinct_choices(self) -> Sequence[tuple[Choices, int]]:
        """Each set of fine knobs, and how many tilings have it. Thousands of tilings share a few dozen."""
        counts = Counter(
            (tuple(own), tuple(map(tuple, own.values()))) for own in map(self.fine, self.tilings)
        )
        return [(dict(zip(names, values, strict=True)), count) for (names, values), count in counts.items()]

    @property
    def likeliest(self) -> Knobs:
        """The tiling with the best estimate."""
        return self.tilings[int(self.estimate(self.tilings).cost.argmin())]

    def variant_count(self, tiling: Knobs) -> int:
        return _combinations(self.fine(tiling))

    def variants(self, tiling: Knobs) -> Iterator[Knobs]:
        """Yield every setting of the fine knobs, the tiling's own first."""
        fine = self.fine(tiling)
        for chosen in itertools.product(*([None, *values] for values in fine.values())):
            changes = zip(fine, chosen, strict=True)
            yield {**tiling, **{name: value for name, value in changes if value is not None}}

    def as_point(self, knobs: Knobs) -> Knobs:
        """Convert the knobs of a config from elsewhere to this space's form, without those that change no code."""
        return {n: v for n, v in knobs.items() if n != HEURISTIC and not (n in self.ignored and v)}

    def tiling_of(self, knobs: Knobs) -> Knobs | None:
        """Return the tiling that these knobs are a variant of, or None if they are not in this space."""
        for tiling in self._by_tiles.get(self._tiles(knobs), ()):
            fine = self.fine(tiling)
            names = knobs.keys() | tiling.keys()
            if all(knobs.get(n) == tiling.get(n) or knobs.get(n) in fine.get(n, ()) for n in names):
                return tiling
        return None

    def main_tile(self, knobs: Knobs) -> Hashable:
        return next(filter(None, self._tiles(knobs)), None)

    def _tiles(self, knobs: Knobs) -> tuple[Knob | None, ...]:
        return tuple(map(knobs.get, self.tile_knobs))

    @functools.cached_property
    def _by_tiles(self) -> Mapping[Hashable, list[Knobs]]:
        found: dict[Hashable, list[Knobs]] = {}
        for tiling in self.tilings:
            found.setdefault(self._tiles(tiling), []).append(tiling)
        return found


def _combinations(choices: Choices) -> int:
    return math.prod([len(values) + 1 for values in choices.values()])


def key(knobs: Knobs) -> Hashable:
    return frozenset(knobs.items())


class KnobFilter:
    """The values that some knobs may have. With no knobs, it leaves every space as it is."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        """Read texts of the form `NAME=VALUE[,VALUE...]`. Those with the same name add up."""
        self._patterns: dict[str, list[str]] = {}
        for text in [texts] if isinstance(texts, str) else texts:
            name, _, listed = (part.strip() for part in text.partition("="))
            values = [value.strip() for value in listed.split(",")]
            if not (name and all(values)):
                raise InputError(f"--knob '{text}' must be a name and its values, such as waves_per_eu=2,4")
            if set(listed) & set("[]()"):
                raise InputError(f"--knob '{text}': join the sizes of one tile with x, as in 64x128x0")
            self._patterns.setdefault(name.lower().replace("-", "_"), []).extend(values)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def narrow(self, space: Space) -> Space:
        """Keep the configs that have the listed values. A knob that no config of this space has is ignored."""
        known = knob_values(space) if self else {}
        if not (names := sorted(self._patterns.keys() & known.keys())):
            return space

        @functools.cache
        def takes(name: str, value: Knob | None) -> bool:
            return any(_matches(pattern, value, known[name]) for pattern in self._patterns[name])

        tilings: dict[Hashable, Knobs] = {}
        fine: dict[Hashable, Choices] = {}
        for whole in space.tilings:
            tiling, choices = dict(whole), dict(space.fine(whole))
            for name in names:
                kept = [value for value in (whole.get(name), *choices.get(name, ())) if takes(name, value)]
                if not kept:
                    break
                # Where the tiling's own value is ruled out, the first that is left takes its place.
                if kept[0] is not None:
                    tiling[name] = kept[0]
                choices[name] = [value for value in kept[1:] if value is not None]
            else:
                tilings.setdefault(key(tiling), tiling)
                fine.setdefault(key(tiling), {name: values for name, values in choices.items() if values})
        return replace(
            space,
            tilings=list(tilings.values()),
            fine=lambda tiling: fine[key(tiling)],
            allows=lambda knobs: all(takes(name, knobs.get(name)) for name in names),
        )

    def check(self, spaces: Sequence[Space]) -> None:
        """Refuse a name or a value that none of these whole spaces has, or values that no config has together."""
        known = [knob_values(space) for space in spaces]
        for name, patterns in self._patterns.items():
            values = {value for own in known for value in own.get(name, ())}
            if not values:
                raise _unknown_name(name, sorted({name for own in known for name in own}))
            for pattern in patterns:
                if not any(_matches(pattern, value, values) for value in values):
                    raise _unknown_value(name, pattern, spelt_values(values))
        affected = [space for space, own in zip(spaces, known, strict=True) if own.keys() & self._patterns]
        if affected and not any(self.narrow(space).tilings for space in affected):
            raise InputError(f"--knob: no config has those values of {' and '.join(self._patterns)} together")


def knob_values(space: Space) -> Mapping[str, set[Knob | None]]:
    """Return the values of each knob that some config sets. None stands for the configs that do not."""
    found: dict[str, set[Knob | None]] = defaultdict(set)
    for choices, _ in space.distinct_choices:
        for name, values in choices.items():
            found[name].update(values)
    in_tilings = set[str]().union(*space.tilings)
    for name in in_tilings.union(found):
        own = {tiling.get(name) for tiling in space.tilings} if name in in_tilings else {None}
        found[name] = {value or None for value in found[name] | own}
    return {name: found[name] for name in sorted(found) if found[name] != {None}}


def spelt_values(values: Iterable[Knob | None]) -> tuple[str, ...]:
    """Print a knob's values as `--knob` reads them, in their natural order."""
    distinct = set(values)
    given = sorted((value for value in distinct if value), key=lambda value: (type(value).__name__, value))
    unset = [_unset(given)] if len(given) < len(distinct) else []
    return (*unset, *map(_spelt, given))


def _spelt(value: Knob) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _unset(values: Iterable[Knob | None]) -> str:
    """Return the word for "not set" among a knob's values: `0` for numbers, and otherwise `none`."""
    return "0" if all(isinstance(value, int) for value in values if value) else "none"


def _matches(pattern: str, value: Knob | None, values: Iterable[Knob | None]) -> bool:
    if not value:
        return pattern.lower() in ("none", _unset(values))
    return fnmatch.fnmatchcase(_spelt(value).lower(), pattern.lower())


def _unknown_name(name: str, names: Sequence[str]) -> InputError:
    nearest = difflib.get_close_matches(name, names, n=1) or [own for own in names if own in name]
    advice = f"did you mean '{nearest[0]}'?" if nearest else f"they have {', '.join(names) or 'no knobs'}"
    return InputError(f"--knob: no dispatch that is tuned has a knob '{name}' on this target; {advice}")


def _unknown_value(name: str, pattern: str, values: Sequence[str]) -> InputError:
    listed = ", ".join(values[:_MOST_LISTED])
    if len(values) > _MOST_LISTED:
        listed += f" and {len(values) - _MOST_LISTED} more, which --dry-run --json lists"
    return InputError(f"--knob {name}={pattern}: no config has that value; there are {listed}")


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << exponent for exponent in range(high.bit_length()) if 1 << exponent >= low]
