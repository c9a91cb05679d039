"""Choose a variant without timing any, where the budget is better spent on searching for Triton's kernels.

Those kernels come near their floors, so the sum of a variant's floors tells how fast it could get.
"""

from collections.abc import Iterable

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


def forecasts_us(variants: Iterable[Variant]) -> dict[Variant, float]:
    """Return the time that each variant could reach, if IREE has lowered it."""
    return {
        variant: SUBMISSION_US * variant.extra_submissions
        + sum(dispatch.mean_calls * _forecast_us(dispatch) for dispatch in variant.called)
        for variant in variants
        if variant.dispatches is not None and not variant.failure
    }


def _forecast_us(dispatch: Dispatch) -> float:
    time_us = USUAL_PEAKS.floor_us(dispatch.work)
    if dispatch.kind == "reduction" and all(dispatch.op.sizes[loop] == 1 for loop in dispatch.op.parallel):
        return time_us + (time_us - USUAL_PEAKS.latency_us) * _ON_ONE_WORKGROUP
    multiplies = dispatch.work.matmul_flops or dispatch.kind == "convolution"
    if (multiplies or dispatch.kind == "other") and why_inexpressible(dispatch):
        return _WITHOUT_TRITON * time_us
    return _WITHOUT_VECTORS * time_us if multiplies and not _loads_vectors(dispatch.op) else time_us


def _loads_vectors(op: Op) -> bool:
    """Whether the rows of both factors are whole vectors, as those of an image with its channels first are not."""
    innermost = (operand.loops[-1] for operand in op.operands[:2] if operand.loops)
    return all(len(loops) == 1 and op.sizes[loops[0]] % _VECTOR_LENGTH == 0 for loops in innermost)
