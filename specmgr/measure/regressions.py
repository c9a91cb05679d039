"""Rule out a config that is tuned for several sizes, and that is slower than the default at one of them."""

import math
import statistics

from specmgr.measure.protocols import Failure, Runner
from specmgr.records import Artifact, Dispatch

# In the search, a candidate is out if even its best sample is this many times the default's time.
_CLEARLY_SLOWER = 1.08


def regression(dispatch: Dispatch, launch: int) -> Failure:
    at = next(use.at for use in dispatch.sizes if use.launch == launch)
    return Failure("regresses", f"it is clearly slower than the default at {at}")


def unless_regressing(
    runner: Runner,
    dispatch: Dispatch,
    launch: int,
    default: Artifact,
    default_samples: list[float],
    samples: list[float] | Failure,
) -> list[float] | Failure:
    """Return a candidate's samples, or why it is out. The device may have slowed, so the default is timed again."""

    def loses_to(others: list[float] | Failure) -> bool:
        if isinstance(samples, Failure) or isinstance(others, Failure) or not (samples and others):
            return False
        return min(samples) > _CLEARLY_SLOWER * statistics.median(others)

    if not (dispatch.sizes and len(dispatch.weights) > 1 and loses_to(default_samples)):
        return samples
    again = runner.trial(dispatch, launch, default, default, math.inf)
    return regression(dispatch, launch) if loses_to(again) else samples
