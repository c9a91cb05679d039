"""The untuned model is compared with its framework or with the CPU, and a run that cannot prove it writes nothing."""

import json
import re
from concurrent.futures import Future
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from specmgr.api import Options, Timing, UnprovedError, check, tune
from specmgr.core.worker import Worker
from specmgr.measure import reference
from specmgr.measure.records import Failure, ModelRace
from specmgr.tuning.pipeline.halving import Halving

from support import models
from support.onnx_models import graph_model, linear, save, values
from support.paths import ROOT
from support.runs import KERNEL
from support.special_models import mxfp4, pointwise_convolution

SIZE = 128
MATMUL = models.matmul(SIZE, SIZE, SIZE, "f32")
LOGARITHM = """func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %first = math.log %x : tensor<64x64xf32>
  %y = math.OP %first : tensor<64x64xf32>
  %rows = tensor.empty() : tensor<64x64xf32>
  %z = linalg.softmax dimension(1) ins(%y : tensor<64x64xf32>) outs(%rows : tensor<64x64xf32>) -> tensor<64x64xf32>
  return %z : tensor<64x64xf32>
}"""


@pytest.fixture
def run(tmp_path):
    def run(model, target="cpu", **options):
        files = {"output": tmp_path / "spec.mlir", "db": tmp_path / "trials.db"}
        usual = {"trials": 1, "jobs": 1, "timing": Timing(warmup_ms=1, rep_ms=5)}
        return tune(model, Options(target=target, **usual | files | options))

    return run


def exported(folder, module, *inputs):
    import torch

    torch.export.save(torch.export.export(module, inputs), path := folder / "model.pt2")
    return path


def matmul_in(name, folder):
    if name == "cpu":
        return models.write(folder, MATMUL)
    if name == "onnxruntime":
        x, w, y = (helper.make_tensor_value_info(one, TensorProto.FLOAT, [SIZE, SIZE]) for one in "xwy")
        graph = helper.make_graph(
            [helper.make_node("MatMul", ["x", "w"], ["y"], name="project")], "net", [x, w], [y]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return save(model, folder / "model.onnx")
    torch = pytest.importorskip("torch", reason="`make test-all` installs PyTorch")

    class Product(torch.nn.Module):
        def forward(self, x, w):
            return x @ w

    return exported(folder, Product(), torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE))


def break_default(hip):
    """No candidate is tried with one trial, so only the reference can show this fault."""
    [dispatch] = models.read(MATMUL).dispatches
    hip.compute()
    hip.set(kernels=f"{dispatch.default.knobs['threads']},wrong")


@pytest.mark.parametrize("name", ["pytorch", "onnxruntime", "cpu"])
def test_a_fault_in_one_default_is_found_and_repaired(hip, run, tmp_path, name):
    model = matmul_in(name, tmp_path)
    break_default(hip)
    result = run(model, "gfx942")
    assert (result.model.reference, result.model.reference_matches, result.model.by_dispatch) == (
        name,
        True,
        False,
    )
    assert "MISCOMPILES" in result.dispatches[0].reason and "keep this rule" in Path(result.spec).read_text()


def test_onnx_runtime_keeps_no_telemetry_of_a_model(run, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    assert run(matmul_in("onnxruntime", tmp_path)).model.reference == "onnxruntime"
    assert [folder.name for folder in (tmp_path / "cache").iterdir()] == ["specmgr"]


def test_each_dispatch_is_compared_where_the_whole_model_is_too_slow_on_the_cpu(
    hip, run, tmp_path, monkeypatch, policy
):
    policy(whole_on_cpu=0)
    monkeypatch.setattr(reference.References, "start", lambda *_: Future())
    break_default(hip)
    result = run(matmul_in("cpu", tmp_path), "gfx942")
    assert (result.model.reference, result.model.reference_matches, result.model.by_dispatch) == (
        "cpu",
        True,
        True,
    )
    assert "MISCOMPILES" in result.dispatches[0].reason and "keep this rule" in Path(result.spec).read_text()


def test_a_fault_that_synthetic_weights_hide_from_the_outputs_is_still_repaired(hip, run, tmp_path):
    kind = f"tensor<{SIZE}x{SIZE}xf32>"
    weight = f'util.global private @w = #flow.parameter.named<"model"::"w"> : {kind}\n'
    hidden = MATMUL.replace(f", %b: {kind})", ")", 1).replace(
        "{\n", f"{{\n%b = util.global.load @w : {kind}\n", 1
    )
    hidden = hidden.replace("  return %c", f"%kept = util.optimization_barrier %c : {kind}\n  return %a")
    break_default(hip)
    result = run(models.write(tmp_path, weight + hidden), "gfx942")
    assert result.model.reference_matches and "MISCOMPILES" in result.dispatches[0].reason
    hip.set(kernels="-1,wrong")
    with pytest.raises(UnprovedError, match="MISCOMPILES"):
        run(tmp_path / "model.mlir", "gfx942", allow=["unchecked"], fresh=True)


def test_a_repair_that_is_found_while_options_are_chosen_is_kept(
    hip, run, tmp_path, monkeypatch, only_options
):
    def race(halving, leader, true_race=Halving._race):
        """The user's own flags are checked like this wherever they have a close rival."""
        halving.models.check([halving.variants.own])
        return true_race(halving, leader)

    only_options()
    monkeypatch.setattr(Halving, "_race", race)
    break_default(hip)
    result = run(matmul_in("cpu", tmp_path), "gfx942", pipeline=True)
    assert result.model.reference_matches and "keep this rule" in Path(result.spec).read_text()


def test_a_fault_that_no_config_repairs_is_named_and_leaves_the_output_alone(hip, run, tmp_path):
    hip.compute()
    hip.set(kernels="-1,wrong")
    (tmp_path / "m.vmfb").write_text("mine")
    with pytest.raises(
        UnprovedError, match=r"ONNX Runtime.*\nThe fault is in the layer at project"
    ) as raised:
        run(matmul_in("onnxruntime", tmp_path), "gfx942", vmfb=tmp_path / "m.vmfb", allow=["unchecked"])
    assert raised.value.result.model.reference_matches is False and raised.value.result.failed
    assert (tmp_path / "m.vmfb").read_text() == "mine" and not (tmp_path / "spec.mlir").exists()


@pytest.mark.parametrize("name", ["pytorch", "onnxruntime"])
def test_a_fault_of_the_front_end_is_traced_to_its_layer(cli, tmp_path, monkeypatch, name):
    if name == "pytorch":
        torch = pytest.importorskip("torch", reason="`make test-all` installs PyTorch")
        layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16))
        model, layer = exported(tmp_path, layers, 3 * torch.randn(4, 16)), "at aten.tanh in 1,"
    else:
        steps = [("MatMul", ["x", "w"], "a"), ("Tanh", ["a"], "b"), ("MatMul", ["b", "w"], "y")]
        nodes = [helper.make_node(op, inputs, [out], name=f"makes_{out}") for op, inputs, out in steps]
        model = save(graph_model(nodes, {"w": values(16, 16)}, rows=4), tmp_path / "model.onnx")
        layer = "at onnx.Tanh in the node makes_b,"
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/doubles/wrong_importer"), prepend=":")
    done = cli("tune", model, "--target", "cpu", "--trials", "1", "--vmfb", "m.vmfb", "--json", status=1)
    found = json.loads(done.stdout)["model"]
    assert layer in done.stderr and (found["reference"], found["reference_matches"]) == (name, False)
    assert not (tmp_path / "m.vmfb").exists()


def test_the_framework_gets_the_user_s_weights_and_a_later_run_finds_its_outputs(run, tmp_path, monkeypatch):
    model, index = save(linear(), tmp_path / "model.onnx"), rt.ParameterIndex()
    index.add_buffer("w", values(16, 16, seed=5))
    index.create_archive_file(str(tmp_path / "other.irpa"))
    computed, call = [], Worker.call

    def noting(worker, function, *arguments, **limits):
        computed.append(function is reference._compute)
        return call(worker, function, *arguments, **limits)

    monkeypatch.setattr(Worker, "call", noting)
    for parameters, count in (([], 1), ([f"model={tmp_path / 'other.irpa'}"], 2), ([], 2)):
        assert run(model, inputs=["4x16xf32"], parameters=parameters).model.reference_matches
        assert sum(computed) == count


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_outputs_that_are_never_finite_prove_nothing(hip, run, tmp_path, target):
    hip.compute()
    with pytest.raises(UnprovedError, match=r"(?s)not finite, even on tamer inputs.*--allow unchecked"):
        run(models.write(tmp_path, LOGARITHM.replace("OP", "sqrt")), target, vmfb=tmp_path / "m.vmfb")
    assert not (tmp_path / "m.vmfb").exists()


def test_outputs_that_are_finite_only_on_tamer_inputs_are_compared_on_those(run, tmp_path):
    result = run(models.write(tmp_path, LOGARITHM.replace("OP", "absf")))
    assert result.basis.tamed and not result.model.unchecked
    nodes = [helper.make_node("Log", ["x"], ["h"]), helper.make_node("MatMul", ["h", "w"], ["y"])]
    result = run(save(graph_model(nodes, {"w": values(16, 16)}, rows=4), tmp_path / "model.onnx"))
    assert result.basis.tamed and result.model.reference_matches


def test_a_crash_at_a_size_that_the_framework_refuses_is_given_the_framework_s_reason(
    run, tmp_path, monkeypatch
):
    nodes = [
        helper.make_node("Shape", ["x"], ["rows"], end=1),
        helper.make_node("Slice", ["table", "zero", "rows", "zero"], ["positions"]),
        helper.make_node("Add", ["x", "positions"], ["y"], name="embed"),
    ]
    model = graph_model(nodes, {"table": values(8, 16), "zero": np.array([0])})
    crashed = ModelRace((Failure("crash", "it failed to run"),))
    monkeypatch.setattr("specmgr.measure.runner.race_in_worker", lambda *_: crashed)
    with pytest.raises(
        UnprovedError, match=r"it failed to run, and ONNX Runtime cannot run the model.*embed"
    ):
        run(save(model, tmp_path / "model.onnx"), inputs=["12x16xf32"])


def test_a_spec_that_was_allowed_unchecked_is_marked_until_a_run_has_checked_it(hip, run_tune, monkeypatch):
    with monkeypatch.context() as patches:
        crashed = ModelRace((Failure("crash", "it failed to run"),))
        patches.setattr("specmgr.measure.runner.race_in_worker", lambda *_: crashed)
        with pytest.raises(UnprovedError, match="cannot be checked"):
            run_tune(KERNEL)
        result = run_tune(KERNEL, allow=["unchecked"])
    assert "it failed to run" in result.model.unchecked
    assert [found.code for found in check([result.spec]).findings] == ["unchecked"]
    assert not check([run_tune(KERNEL).spec]).findings


def test_onnx_runtime_takes_bf16_unused_weights_and_weights_in_nodes(run, tmp_path):
    nodes = [
        helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(values(16, 16))),
        *(helper.make_node("Cast", [name], [f"{name}16"], to=TensorProto.BFLOAT16) for name in "xw"),
        helper.make_node("MatMul", ["x16", "w16"], ["h"]),
        helper.make_node("Cast", ["h"], ["y"], to=TensorProto.FLOAT),
    ]
    model, index = (
        save(graph_model(nodes, {"unused": values(16, 16)}, rows=4), tmp_path / "m.onnx"),
        rt.ParameterIndex(),
    )
    index.add_buffer("w", values(16, 16, seed=5))
    index.create_archive_file(str(tmp_path / "other.irpa"))
    assert run(model, parameters=[f"model={tmp_path / 'other.irpa'}"]).model.reference_matches


def test_a_model_that_returns_nothing_is_not_proved(run, tmp_path):
    kind = "tensor<256x256xf32>"
    stores = models.elementwise().replace(f" -> {kind} {{\n", " {\n", 1)
    stores = stores.replace(f"return %y : {kind}", f"util.global.store %y, @g : {kind}\nreturn")
    with pytest.raises(UnprovedError, match="returns nothing"):
        run(models.write(tmp_path, f"util.global public mutable @g : {kind}\n{stores}"))


def test_a_known_miscompile_in_another_function_gets_its_repair(cuda, run, tmp_path):
    model = models.write(tmp_path, MATMUL + pointwise_convolution().replace("@main", "@other"))
    result = run(model, "sm_80", function="main")
    assert result.model.reference_matches and "keep this rule" in Path(result.spec).read_text()
    assert sum(d.outcome == "improved" for d in result.dispatches if d.name.startswith("other")) == 1
    assert any(warning.startswith("DO NOT COMPILE") for warning in result.warnings)


@pytest.mark.parametrize("options", [["--compile-only"], ["--vmfb", "m.vmfb"]])
def test_a_model_that_cannot_compile_fails_and_names_its_layer(cuda, cli, tmp_path, options):
    model = models.write(tmp_path, mxfp4())
    done = cli("tune", model, "--target", "sm_80", "--budget", "1h", *options, status=1)
    assert re.search(r"IREE cannot compile the layer at model.mlir:\d+", done.stderr)
    assert not (tmp_path / "m.vmfb").exists()
