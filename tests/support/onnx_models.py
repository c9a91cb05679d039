"""Tiny ONNX models, and a way to run what specmgr made of a model on IREE's own runtime."""

import subprocess

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.paths import TOOLS

CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def graph_model(nodes, weights, rows="batch", opset=17, name="net", **settings):
    """Make a model from `x` to `y`, each of 16 columns."""
    x, y = (helper.make_tensor_value_info(one, TensorProto.FLOAT, [rows, 16]) for one in "xy")
    tensors = [numpy_helper.from_array(data, key) for key, data in weights.items()]
    graph = helper.make_graph(nodes, name, [x], [y], tensors)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("acme", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, **settings)


def linear(seed=0, **settings):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Add", ["h", "b"], ["y"])]
    return graph_model(nodes, {"w": values(16, 16, seed=seed), "b": values(16, seed=9)}, **settings)


def save(model, path, external=False):
    path.parent.mkdir(exist_ok=True)
    data = path.with_suffix(".data")
    data.unlink(missing_ok=True)  # ONNX would append to it.
    settings = {"location": data.name, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=external, **settings)
    return path


def run_module(vmfb, archive, *inputs, function="main", results=1):
    """Run a module with `iree-run-module`, and return its results."""
    arrays = [vmfb.with_name(f"input{index}.npy") for index in range(len(inputs))]
    outputs = [vmfb.with_name(f"output{index}.npy") for index in range(results)]
    for path, data in zip(arrays, inputs, strict=True):
        np.save(path, data)
    command = ["iree-run-module", f"--module={vmfb}", "--device=local-sync", f"--function={function}"]
    command += [f"--parameters=model={archive}"] * bool(archive)
    command += [*(f"--input=@{path}" for path in arrays), *(f"--output=@{path}" for path in outputs)]
    subprocess.run(command, env=TOOLS, check=True)
    return [np.load(path) for path in outputs]


def run_imported(model, folder, *inputs, **settings):
    """Compile an imported model with the stock compiler, and run it."""
    command = ["iree-compile", "-", *CPU, "-o", vmfb := folder / "stock.vmfb"]
    subprocess.run(command, input=model.read(), env=TOOLS, check=True)
    return run_module(vmfb, model.archive, *inputs, **settings)
