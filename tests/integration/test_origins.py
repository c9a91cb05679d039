"""Which line, node and weights of a model each dispatch is tied to."""

import pytest
from onnx import TensorProto, helper

from specmgr.api import Options, tune
from specmgr.core.errors import CompileError, Diagnostic
from specmgr.measure.model_compiler import LocalModelCompiler
from specmgr.measure.protocols import BuildSettings
from specmgr.model.extract import Selection, lower_model
from specmgr.model.open import open_model
from specmgr.results import origin_label

from support.models import SQUARE, function, language_model, pointwise, read, square, write
from support.onnx_models import graph_model, save, values
from support.spec_kit import compiler


def weight(name):
    return f'util.global private @{name} = #flow.parameter.named<"model"::"{name}.weight"> : {SQUARE}\n'


def scaled_at_load_time():
    body = f"""%raw = util.global.load @head : {SQUARE}
    {pointwise("w", "raw", "64x64xf32", "mulf")}
    {square("h", "x")}
    {square("y", "h", "h")}"""
    return weight("head") + function(body, f"%x: {SQUARE}")


def test_a_shared_dispatch_has_the_weights_of_all_its_calls_and_the_line_of_the_first():
    lines = [number for number, line in enumerate(language_model().splitlines(), 1) if "matmul" in line]
    assert [(one.origin.source, one.origin.weights) for one in read(language_model()).dispatches] == [
        (f"model.mlir:{lines[0]}", ("layers.0.weight", "layers.1.weight")),
        (f"model.mlir:{lines[2]}", ("lm_head.weight",)),
    ]


def test_a_weight_keeps_its_name_through_work_at_load_time_and_does_not_pass_to_later_layers():
    assert [(one.calls, one.origin.weights) for one in read(scaled_at_load_time()).dispatches] == [
        (1, ("head.weight",)),
        (1, ()),
        (0, ("head.weight",)),
    ]


@pytest.mark.slow
def test_the_summary_names_weights_and_only_counts_the_dispatches_of_load_time(cli, tmp_path):
    summary = cli("tune", write(tmp_path, scaled_at_load_time()), "--target", "gfx942", "--dry-run").stdout
    assert "head.weight" in summary and "_initializer" not in summary
    assert "\n1 dispatch was skipped: it runs only when the model loads" in summary


def test_a_dispatch_of_an_onnx_model_has_its_node_s_name(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "encoder.dense"], ["y"], name="/encoder/MatMul")]
    save(graph_model(nodes, {"encoder.dense": values(16, 16)}, rows=8), tmp_path / "net.onnx")
    [dispatch] = tune(tmp_path / "net.onnx", Options(target="gfx942", dry_run=True)).dispatches
    assert (dispatch.node, dispatch.weights) == ("/encoder/MatMul", ("encoder.dense",))


@pytest.mark.slow
def test_an_onnx_node_is_named_with_its_module_and_line_or_else_by_its_result(tmp_path):
    exported = helper.make_node("MatMul", ["x", "w"], ["h"], name="node_MatMul_7")
    trace = 'File "/src/net.py", line 9, in forward\n  File "/lib/torch/nn/modules/linear.py", line 134, in forward'
    for key, value in {"name_scopes": "['', 'head', 'head.fc', 'linear']", "stack_trace": trace}.items():
        exported.metadata_props.add(key=f"pkg.torch.onnx.{key}", value=value)
    nodes = [exported, helper.make_node("MatMul", ["h", "v"], ["y"])]
    save(graph_model(nodes, {"w": values(16, 32), "v": values(32, 16)}, rows=8), tmp_path / "net.onnx")
    dispatches = tune(tmp_path / "net.onnx", Options(target="gfx942", dry_run=True)).dispatches
    assert [(one.node, one.source) for one in dispatches] == [
        ("head.fc/node_MatMul_7", "/src/net.py:9"),
        ("MatMul -> y", None),
    ]


@pytest.mark.slow
def test_a_model_that_fails_in_code_generation_has_its_layer_in_the_fault(tmp_path):
    """IREE cannot compile the grouped convolution of wav2vec 2.0 for this chip."""
    conv = helper.make_node("Conv", ["x", "w", "b"], ["y"], name="/positions/Conv", group=16, pads=[64, 64])
    net = graph_model([conv], {"w": values(768, 48, 128), "b": values(768)})
    for value, length in [(net.graph.input[0], 49), (net.graph.output[0], 50)]:
        value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [1, 768, length]))
    model = open_model(save(net, tmp_path / "net.onnx"))
    worker, chip = compiler("mi300x")
    lowering = worker.call(lower_model, model, chip, Selection(), tmp_path / "lowered")
    settings = BuildSettings(chip.backend, (), chip.arch, timeout_s=10)
    fault = LocalModelCompiler(lowering, worker, chip, settings).build(None).fault
    assert "error: in the layer /positions/Conv: " in fault


def test_an_error_with_no_location_takes_the_layer_of_a_later_one():
    dispatch = Diagnostic("error", "failed to translate", "net.py", 9, 0, "head (Linear)")
    error = CompileError([Diagnostic("error", "bad constant"), dispatch])
    assert str(error.first) == "net.py:9:0: error: in the layer head (Linear): bad constant"


@pytest.mark.parametrize(
    ("source", "node", "weights", "label"),
    [
        ("/home/a/net.py:7", None, [], "net.py:7"),
        ("net.mlir:7", "/fc/Gemm", ["fc.weight", "fc.bias"], "/fc/Gemm, fc.weight and 1 more"),
        (None, None, ["h.0.fc1.weight", "h.11.fc1.weight"], "h.*.fc1.weight"),
        (None, None, ["onnx::MatMul_7", "onnx::MatMul_9", "up.bias"], "up.bias and 1 more"),
        (None, None, [], ""),
    ],
)
def test_a_label_is_short(source, node, weights, label):
    assert origin_label(source, node, weights) == label
