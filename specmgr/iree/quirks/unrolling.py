"""The GPU configs that IREE would take minutes or hours to compile, since it unrolls a long row for each thread.

TileAndFuse tiles the loop of a dispatch's last reduction, but not that of one before it, such as a norm's mean or a
softmax's maximum. IREE chooses it for rows whose length it cannot share among threads, as with some vocabularies.
"""

import math
from typing import Any

from specmgr.core.errors import CompileError, Diagnostic
from specmgr.core.records import Dispatch, Knobs, tiles
from specmgr.iree.configs import applied_config

# Half as many take 20 s to compile, and the time grows faster than their square.
_ENDLESS_ELEMENTS = 32768
# Under options that a run has added, a default is only where the search starts. More would take much of a minute's run.
_MOST_UNDER_OPTIONS = 4096


def unrolled_elements(dispatch: Dispatch, knobs: Knobs) -> int:
    """Return how many elements of such a reduction each thread reads with no loop, or 0 if there is none."""
    if dispatch.root is None or dispatch.kind != "reduction" or knobs.get("pipeline") != "TileAndFuse":
        return 0
    lengths = (
        math.prod(op.sizes[loop] for loop in op.reductions)
        for op in dispatch.ops[: dispatch.root]
        if op.reductions and not any(op.dynamic[loop] for loop in op.reductions)
    )
    return math.prod(filter(None, tiles(knobs, "thread"))) * max(lengths, default=0)


def has_endless_default(dispatch: Dispatch) -> bool:
    most = _MOST_UNDER_OPTIONS if dispatch.flags else _ENDLESS_ELEMENTS
    return unrolled_elements(dispatch, dispatch.default.knobs) > most


def refuse_endless_unrolling(dispatch: Dispatch, function: Any) -> None:
    """Fail at once if a dispatch's configured function still has a default that would never compile."""
    if has_endless_default(dispatch) and applied_config(function) == dispatch.default:
        count = unrolled_elements(dispatch, dispatch.default.knobs)
        problem = f"IREE would unroll {count} elements for each thread, which can take it minutes or hours"
        raise CompileError([Diagnostic("error", problem)])
