"""The forecast ranks variants without timing them."""

from dataclasses import replace

from specmgr.specs.build import Build
from specmgr.tuning.pipeline.forecast import best_by_forecast
from specmgr.tuning.pipeline.variants import Variant

from support.models import convolution, read

FIRST = convolution("conv_2d_nchw_fchw", "8x64x30x30xf16", "64x64x3x3xf16", "8x64x28x28xf32")
LAST = convolution("conv_2d_nhwc_fhwc", "8x30x30x64xf16", "64x3x3x64xf16", "8x28x28x64xf32")


def variant(text, **found):
    return Variant((), Build(), read(text).dispatches, **found)


def test_the_same_work_takes_longer_with_channels_first_or_with_no_kernel():
    first, last, plain = variant(FIRST), variant(LAST), variant(LAST)
    plain.dispatches = tuple(replace(dispatch, graph="it has a rare op") for dispatch in plain.dispatches)
    assert first.called[0].work == last.called[0].work
    assert best_by_forecast([plain, first, last]) is last and best_by_forecast([plain, first]) is first


def test_submissions_count():
    one, two = variant(LAST), variant(LAST, extra_submissions=1)
    assert best_by_forecast([two, one]) is one and best_by_forecast([]) is None
