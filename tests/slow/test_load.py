"""`load` and the backend for `torch.compile`, on the CPU."""

import collections
import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from specmgr.api import InputError, Options, Timing, load, tune
from specmgr.iree.target import Target
from specmgr.model.open import open_model

from support import served
from support.models import write
from support.onnx_models import linear, save
from support.runs import stock

BRIEF = {"trials": 1, "jobs": 1, "timing": Timing(warmup_ms=1, rep_ms=1)}
Signs = collections.namedtuple("Signs", "positive level")


@pytest.fixture
def tuned(tmp_path):
    def run(model, calls=(), **keywords):
        files = {"output": tmp_path / "model.spec.mlir", "db": tmp_path / "trials.db"}
        return tune(model, Options(target="cpu", calls=calls, **BRIEF, **files), **keywords)

    return run


def test_a_module_is_called_as_in_pytorch(tuned, tmp_path):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(32, 16)

        def forward(self, x, count, scale=1):
            count.add_(1)
            y = self.linear(x) * scale
            return {
                "y": y,
                "cache": None,
                "signs": Signs(y > 0, torch.where(y > 0, 200, 0).to(torch.uint8)),
                "half": y.bfloat16(),
            }

    net, x, count = Net(), torch.randn(5, 32), torch.zeros(3)
    shapes = ({0: torch.export.Dim("batch", max=16)}, None, None)
    result = tuned(net, example_inputs=(torch.randn(4, 32), torch.zeros(3), 2), dynamic_shapes=shapes)
    assert "built" not in json.loads(json.dumps(dataclasses.asdict(result)))
    model, expected = load(result), net(x, torch.zeros(3), 2)
    outputs = model(x, count=count)
    torch.testing.assert_close(outputs, expected)
    assert type(outputs["signs"]) is Signs and count.tolist() == [1, 1, 1]

    # These two have to be copied, and the update still has to reach the second.
    torch.testing.assert_close(model.main(x.T.contiguous().T, unaligned := torch.zeros(4)[1:]), expected)
    arrays = model(x.numpy(), counts := np.zeros(3, np.float32))
    assert unaligned.tolist() == counts.tolist() == [1, 1, 1]
    assert [part.dtype.name for part in (*arrays["signs"], arrays["half"])] == ["bool", "uint8", "bfloat16"]
    assert np.array_equal(arrays["y"], outputs["y"])
    with pytest.raises(
        InputError, match=r"cannot call @main: dimension 0 .* is 17, but it was exported for 0 to 16"
    ):
        model(torch.randn(17, 32), count)
    with pytest.raises(InputError, match=r"cannot call @main: tensor element type mismatch; expected f32"):
        model(x.double(), count)

    with pytest.raises(InputError, match="it updates its tensor 1, which shares memory with another"):
        model(x, x.view(-1)[16:19])

    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    stock(
        "iree-compile",
        result.imported.mlir,
        *flags,
        "--iree-llvmcpu-target-cpu=host",
        "-o",
        vmfb := tmp_path / "stock.vmfb",
    )
    torch.testing.assert_close(load(vmfb, parameters=result.imported.parameters)(x, count), expected)
    with pytest.raises(InputError, match="lacks its weights"):
        load(vmfb)
    with pytest.raises(InputError, match="compiled for cpu, so it cannot run on the device 'cuda:0'"):
        load(vmfb, device=torch.device("cuda:0"))
    with pytest.raises(InputError, match="is not a module that this release of IREE can load"):
        load(result.imported.mlir)
    os.utime(result.imported.parameters)
    with pytest.raises(InputError, match="has changed since this result's run"):
        load(result)


def test_a_result_has_its_own_memory_and_no_size_outside_the_export_s_bounds_is_checked(tuned):
    import torch

    class Net(torch.nn.Module):
        def forward(self, x, weights):
            y = x[:16] @ weights
            return x.clone(), y, y.clone()

    inputs, shapes = (torch.randn(40, 8), torch.randn(8, 7)), ({0: torch.export.Dim("rows", min=17)}, None)
    outputs = load(tuned(Net(), example_inputs=inputs, dynamic_shapes=shapes))(*inputs)
    torch.testing.assert_close(outputs, Net()(*inputs))
    assert len({tensor.data_ptr() for tensor in (*inputs, *outputs)}) == 5


def test_an_onnx_model_takes_its_inputs_by_name(tuned, tmp_path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path := save(linear(rows=4), tmp_path / "net.onnx"))
    inputs = {one.name: np.ones(one.shape, np.float32) for one in session.get_inputs()}
    model = load(tuned(path))
    np.testing.assert_allclose(model(**inputs), session.run(None, inputs)[0], atol=1e-4)
    with pytest.raises(InputError, match=r"it takes \(x\), but was given \(y\)"):
        model(y=inputs["x"])


def test_each_function_is_an_attribute_and_state_lasts(tuned, tmp_path):
    model = load(
        tuned(write(tmp_path, served.decoder(returns_cache=True)), [f"prefill,2x{served.WIDTH}", "decode"])
    )
    rows, weights = np.ones((3, served.WIDTH), np.float32), np.eye(served.WIDTH, dtype=np.float32)
    assert model.prefill(rows, weights) is None
    model.decode(2 * rows[:1], weights)
    assert model.decode(3 * rows[:1], weights)[:, 0].tolist() == [1, 1, 1, 2, 3, 0, 0, 0]
    with pytest.raises(InputError, match=r"call one by name: prefill, decode$"):
        model(rows, weights)


COMPILED = """
import sys, torch
torch.manual_seed(0)
net, x = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU()), torch.randn(4, 32)
fast = torch.compile(net, backend="specmgr", dynamic=True, options={"trials": 1, "jobs": 1, "pipeline": False})
with torch.no_grad():
    torch.testing.assert_close(fast(x), net(x))
    net[0].weight.data.mul_(2)
    torch.testing.assert_close(fast(longer := torch.randn(9, 32)), net(longer))
    net[0].weight.data = torch.randn(16, 32)
    net[0].bias = torch.nn.Parameter(torch.randn(16))
    torch.testing.assert_close(fast(x), net(x))
print("iree.runtime" in sys.modules, "iree.compiler" in sys.modules)
"""


def test_the_backend_tunes_once_and_a_later_process_needs_no_compiler(tmp_path):
    command = [sys.executable, "-W", "error:specmgr leaves", "-c", COMPILED]
    assert [subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2)] == [
        "True True\n",
        "True False\n",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_a_graph_that_iree_cannot_stand_in_for_is_left_to_pytorch_with_one_warning():
    import torch

    from specmgr.torch_backend import LeftToPyTorchWarning

    cases = {
        "inference only": (lambda x: x.sin(), torch.ones(4, requires_grad=True)),
        "a view of one of its inputs": (lambda x: x[1:], torch.ones(4)),
        "not contiguous": (lambda x: x.T.contiguous().mul_(1).sum(), torch.ones(4, 4).T),
        "IREE cannot import": (lambda x: torch.linalg.eigvals(x), torch.eye(4)),
    }
    for reason, (function, x) in cases.items():
        compiled = torch.compile(function, backend="specmgr")
        with pytest.warns(LeftToPyTorchWarning, match=reason) as caught:
            for _ in range(2):
                torch.testing.assert_close(compiled(x), function(x))
        assert sum(one.category is LeftToPyTorchWarning for one in caught) == 1
    with pytest.raises(InputError, match="'budget' is not a keyword"):
        torch.compile(lambda x: x.cos(), backend="specmgr", options={"budget": 5})(torch.ones(4))


ON_CUDA = """
import numpy as np
from specmgr.api import load
model = load("model.vmfb", parameters="weights.irpa")
print([model(x=np.ones((4, 16), np.float32)).shape for _ in range(2)])
"""


def test_a_module_for_cuda_is_called_through_its_asynchronous_function(cuda, tmp_path):
    model = open_model(save(linear(rows=4), tmp_path / "net.onnx"))
    shutil.copy(model.archive, tmp_path / "weights.irpa")
    stock(
        "iree-compile",
        model.folder / "model.mlir",
        *Target.parse("sm_80").flags,
        "-o",
        tmp_path / "model.vmfb",
    )
    assert (
        subprocess.check_output([sys.executable, "-c", ON_CUDA], cwd=tmp_path, text=True)
        == "[(4, 16), (4, 16)]\n"
    )
