"""Narrow a space to the values that `--knob` lists, and say which knobs a space has."""

import difflib
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from specmgr.errors import InputError
from specmgr.records import Knob, Knobs
from specmgr.spaces.space import Choices, Space, key

_MOST_LISTED = 12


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
    for tiling in space.tilings:
        for name, value in tiling.items():
            found[name].add(value or None)
        for name, values in space.fine(tiling).items():
            found[name].update(value or None for value in values)
    for name, own in found.items():
        if any(name not in tiling for tiling in space.tilings):
            own.add(None)
    return {name: found[name] for name in sorted(found) if found[name] != {None}}


def spelt_values(values: Iterable[Knob | None]) -> tuple[str, ...]:
    """Spell a knob's values as `--knob` reads them, in their natural order."""
    distinct = set(values)
    given = sorted((value for value in distinct if value), key=lambda value: (type(value).__name__, value))
    return (*[_unset(given)] * (len(given) < len(distinct)), *map(_spelt, given))


def _spelt(value: Knob) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _unset(values: Iterable[Knob | None]) -> str:
    """Spell the value of a config that does not set a knob which has these values."""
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
    more = len(values) - _MOST_LISTED
    listed = ", ".join(values[:_MOST_LISTED]) + f" and {more} more, which --dry-run --json lists" * (more > 0)
    return InputError(f"--knob {name}={pattern}: no config has that value; there are {listed}")
