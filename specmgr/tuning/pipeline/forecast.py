"""Choose a variant without timing any, where the budget is better spent on searching for Triton's kernels.

Those kernels come near their floors, so the sum of a variant's floors tells how fast it could get.
"""

import math
from collections.abc import Callable, Iterable

from specmgr.core.ops import Op
from specmgr.core.records import Dispatch
from specmgr.generators.triton import why_inexpressible
from specmgr.search.cost_model.roofline import SUBMISSION_US, USUAL_PEAKS
from specmgr.tuning.pipeline.variants import Variant

# A product or a repacking takes so many times as long with IREE's own kernel, and a product that loads no vectors.
_WITHOUT_TRITON, _WITHOUT_VECTORS = 3, 2
_VECTOR_LENGTH = 8
# A reduction to one element runs on one workgroup, which reads so many times more slowly than the whole chip.
_ON_ONE_WORKGROUP = 30


def best_by_forecast(variants: Iterable[Variant]) -> Variant | None:
    """Return the variant that could reach the shortest time, and of equal ones that with the fewest options.

    Finding whether Triton can write a kernel is slow, so that is done only for the variants that could still win.
    """
    hopes_us = {variant: _total_us(variant, _hope_us) for variant in variants}
    forecasts_us: dict[Variant, float] = {}
    for variant in sorted(hopes_us, key=hopes_us.__getitem__):
        if hopes_us[variant] <= min(forecasts_us.values(), default=math.inf):
            forecasts_us[variant] = _total_us(variant, _forecast_us)
    return min(forecasts_us, key=lambda variant: (forecasts_us[variant], len(variant.options)), default=None)


def _total_us(variant: Variant, time_us: Callable[[Dispatch], float]) -> float:
    kernels_us = sum(dispatch.mean_calls * time_us(dispatch) for dispatch in variant.called)
    return SUBMISSION_US * variant.extra_submissions + kernels_us


def _forecast_us(dispatch: Dispatch) -> float:
    if (_multiplies(dispatch) or dispatch.kind == "other") and why_inexpressible(dispatch):
        return max(_WITHOUT_TRITON * USUAL_PEAKS.floor_us(dispatch.work), _hope_us(dispatch))
    return _hope_us(dispatch)


def _hope_us(dispatch: Dispatch) -> float:
    """Return a dispatch's time if Triton can write a kernel for it."""
    time_us = USUAL_PEAKS.floor_us(dispatch.work)
    if dispatch.kind == "reduction" and all(dispatch.op.sizes[loop] == 1 for loop in dispatch.op.parallel):
        return time_us + (time_us - USUAL_PEAKS.latency_us) * _ON_ONE_WORKGROUP
    return (
        _WITHOUT_VECTORS * time_us if _multiplies(dispatch) and not _loads_vectors(dispatch.op) else time_us
    )


def _multiplies(dispatch: Dispatch) -> bool:
    return bool(dispatch.work.matmul_flops) or dispatch.kind == "convolution"


def _loads_vectors(op: Op) -> bool:
    """Whether the rows of both factors are whole vectors, as those of an image with its channels first are not."""
    innermost = (operand.loops[-1] for operand in op.operands[:2] if operand.loops)
    return all(len(loops) == 1 and op.sizes[loops[0]] % _VECTOR_LENGTH == 0 for loops in innermost)
