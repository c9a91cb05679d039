"""Variants are lowered early on a guess at the model, and a failure there changes no result."""

import contextlib

import pytest

from specmgr.core.errors import LoweringError
from specmgr.core.files import Source
from specmgr.measure.context import open_context
from specmgr.measure.model_compiler import Lowerings
from specmgr.model.extract import Selection
from specmgr.options import Options

from support.models import convolution, matmul

CONVOLUTION = convolution("conv_2d_nhwc_fhwc", "1x10x10x8xf16", "8x3x3x8xf16", "1x8x8x8xf32")


@contextlib.contextmanager
def opened(text):
    source = Source("model.mlir", text.encode())
    with open_context(source, Options(target="sm_80"), Selection(), compiles=False, runs=False) as context:
        yield context


@pytest.mark.parametrize("text", [CONVOLUTION, matmul(64, 64, 64)], ids=["convolution", "matmul"])
def test_the_preview_agrees_with_the_lowering(text):
    with opened(text) as context:
        preview, [dispatch] = context.preview(), context.lower(context.own).lowering.dispatches
    assert ("convolution" in preview.kinds) == (dispatch.kind == "convolution")
    assert preview.target_attribute == dispatch.graph.target.attribute


def test_a_large_file_gets_no_preview():
    with opened(matmul() + " " * (16 << 20)) as context:
        assert context.preview() is None


@pytest.mark.slow
def test_a_variant_that_failed_ahead_is_lowered_again(monkeypatch):
    attempts, real = [], Lowerings._lower

    def lower(lowerings, build):
        attempts.append(lowered := real(lowerings, build))
        if len(attempts) == 1:
            raise LoweringError("it hung")
        return lowered

    monkeypatch.setattr(Lowerings, "_lower", lower)
    with opened(matmul(64, 64, 64)) as context:
        context.lower_ahead(build := context.own.with_flags(("--iree-opt-generalize-matmul",)))
        assert context.lower(build) is attempts[1]
