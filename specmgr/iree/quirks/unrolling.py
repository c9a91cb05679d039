"""The GPU configs that IREE would take minutes or hours to compile, since it unrolls a long row for each thread.

TileAndFuse tiles a reduction's own loop, but not that loop in a fused op that follows, such as the scaling of a norm.
IREE chooses it for rows whose length it cannot share among threads, as with the 15,999 samples of some audio.
"""

import math
from typing import Any

from specmgr.core.errors import CompileError, Diagnostic
from specmgr.core.records import Dispatch, Knobs, tiles
from specmgr.iree.configs import applied_config

# Half as many take 16 s to compile, and the time grows faster than their square.
_ENDLESS_ELEMENTS = 8192


def unrolled_elements(dispatch: Dispatch, knobs: Knobs) -> int:
    """Return how many elements of such an op each thread computes with no loop, or 0 if there is no such op."""
    if dispatch.root is None or dispatch.kind != "reduction" or knobs.get("pipeline") != "TileAndFuse":
        return 0
    op, later = dispatch.op, dispatch.ops[dispatch.root + 1 :]
    has_rows = any(not other.reductions and math.prod(other.sizes) == math.prod(op.sizes) for other in later)
    if not has_rows or any(op.dynamic[loop] for loop in op.reductions):
        return 0
    return math.prod(filter(None, tiles(knobs, "thread"))) * math.prod(
        op.sizes[loop] for loop in op.reductions
    )


def has_endless_default(dispatch: Dispatch) -> bool:
    return unrolled_elements(dispatch, dispatch.default.knobs) > _ENDLESS_ELEMENTS


def refuse_endless_unrolling(dispatch: Dispatch, function: Any) -> None:
    """Fail at once if a dispatch's configured function still has a default that would never compile."""
    if has_endless_default(dispatch) and applied_config(function) == dispatch.default:
        count = unrolled_elements(dispatch, dispatch.default.knobs)
        problem = f"IREE would unroll {count} elements for each thread, which takes it minutes or hours"
        raise CompileError([Diagnostic("error", problem)])
