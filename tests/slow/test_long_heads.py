"""An attention with heads of over 128 elements, which IREE's own config for the CPU gets wrong."""

import contextlib
import dataclasses

import numpy as np
import pytest

from specmgr.api import load, materialize
from specmgr.core.calls import Call, Input
from specmgr.core.files import Source
from specmgr.measure.reference import References

from support.models import attention, read, write
from support.onnx_models import CPU
from support.runs import stock


def inputs_and_result(head):
    shapes = [(4, 40, head), (4, 50, head), (4, 50, head), (4, 40, 50)]
    inputs = list(map(np.float16, map(np.random.default_rng(0).standard_normal, shapes)))
    query, key, value, mask = map(np.float64, inputs)
    weights = np.exp(query @ key.transpose(0, 2, 1) / 8 + mask)
    return inputs, weights / weights.sum(-1, keepdims=True) @ value


def is_right(model, head=256):
    inputs, expected = inputs_and_result(head)
    return np.allclose(load(model)(*inputs), expected, atol=0.02)


def masked(head=256):
    return attention(40, masked=True, keys=50, head=head)


@pytest.mark.parametrize("head", [128, 136])
def test_stock_iree_is_right_only_up_to_128(head, tmp_path):
    """Once it is right beyond that, `is_head_split_on_cpu` can go."""
    stock("iree-compile", write(tmp_path, masked(head)), *CPU, "-o", vmfb := tmp_path / "model.vmfb")
    assert is_right(vmfb, head) == (head == 128)


@pytest.mark.parametrize("head", [136, 256])
def test_the_reference_for_a_gpu_s_model_is_right(head):
    inputs, expected = inputs_and_result(head)
    request = (Call("main", tuple(Input("f16", one.shape, one) for one in inputs)),)
    lowering = dataclasses.replace(read(text := masked(head)), requests=(request,))
    with contextlib.closing(References(Source("model.mlir", text.encode()), "hip", (), {})) as references:
        [output] = references.start("cpu", lowering).result().by_request[request].values()
    np.testing.assert_allclose(output.sample.values, expected.ravel(), atol=0.02)


def test_tune_repairs_it_for_the_cpu_and_the_repair_agrees_with_the_dispatch_s_reference(run_tune):
    result = run_tune(masked(), "cpu", trials=1)
    assert is_right(result)
    assert "MISCOMPILES" in result.dispatches[0].reason


def test_materialize_repairs_it(tmp_path):
    model = write(tmp_path, masked())
    module = materialize(model, [], target="cpu", emit="vmfb")
    (vmfb := tmp_path / "model.vmfb").write_bytes(module.output)
    assert is_right(vmfb)
