"""The knobs that `specmgr tune --dry-run` lists."""

import re
from collections import defaultdict
from collections.abc import Sequence

from specmgr.cli.tables import console
from specmgr.results import DispatchResult


def print_knobs(dispatches: Sequence[DispatchResult]) -> None:
    """List the knobs of each kind of dispatch, with as many of their values as fit on a line."""
    kinds: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for dispatch in dispatches:
        for name, values in (dispatch.knobs or {}).items():
            kinds[dispatch.kind][name].update(values)
    widest = max((len(name) for knobs in kinds.values() for name in knobs), default=0)
    for kind, knobs in kinds.items():
        print(f"\nKnobs of {kind} dispatches, for --knob NAME=VALUES:")
        for name, own in sorted(knobs.items()):
            start = f"  {name:<{widest}}  "
            print(start + _fitted(sorted(own, key=_natural_order), min(console().width, 120) - len(start)))


def _fitted(values: Sequence[str], width: int) -> str:
    text = ", ".join(values)
    for count in range(min(len(values) - 1, width), 0, -1):
        if len(text) > width:
            text = f"{', '.join(values[:count])} and {len(values) - count} more"
    return text


def _natural_order(value: str) -> tuple[bool, list[int | str]]:
    return value != "none", [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", value)]
