"""ONNX files: what they become, where that is kept, and what goes wrong with them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from specmgr.api import InputError, ModelOptions, Options, SpecmgrError, Timing, bench, tune
from specmgr.iree.importers import write_archive
from specmgr.model.importers.keep import keep_import
from specmgr.model.open import open_model

from support.onnx_models import graph_model, linear, run_imported, run_module, save, values
from support.paths import TOOLS
from support.spec_kit import CASES

node = helper.make_node


def reference(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def old_opset():
    """In opset 9, Clip and Unsqueeze have attributes where later ones have inputs, and weights are listed as inputs."""
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Clip", ["h"], ["c"], min=-1.0, max=1.0),
        node("Unsqueeze", ["c"], ["u"], axes=[0]),
        node("ReduceSum", ["u"], ["y"], axes=[0], keepdims=0),
    ]
    model = graph_model(nodes, {"w": values(16, 16)}, opset=9)
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [16, 16]))
    return model


def awkward_weights():
    """IREE's importer would give each pair of these weights one key, and could not print the last one's."""
    names = ["a:0", "a_0", "first", "second", 'größe"\\']
    constants = [
        node("Constant", [], [name], value=numpy_helper.from_array(values(16, 16, seed=seed), "value"))
        for seed, name in enumerate(names[2:4], 5)
    ]
    steps = ["x", "h1", "h2", "h3", "h4", "y"]
    products = [node("MatMul", [steps[i], name], [steps[i + 1]]) for i, name in enumerate(names)]
    weights = {names[i]: values(16, 16, seed=i) / 16 for i in (0, 1, 4)}
    return graph_model([*constants, *products], weights)


def other_types():
    """A weight of booleans, one of bytes, and one in a list of floats and not in raw bytes."""
    nodes = [
        node("Cast", ["bytes"], ["floats"], to=TensorProto.FLOAT),
        node("Where", ["mask", "floats", "listed"], ["w"]),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    weights = {"mask": values(16, 16) > 0, "bytes": np.arange(256, dtype=np.uint8).reshape(16, 16)}
    model = graph_model(nodes, weights)
    model.graph.initializer.append(helper.make_tensor("listed", TensorProto.FLOAT, [16, 16], values(256)))
    return model


def local_function():
    body = [node("Relu", ["a"], ["r"]), node("Add", ["r", "a"], ["b"])]
    function = helper.make_function("acme", "Bend", ["a"], ["b"], body, [helper.make_opsetid("", 13)])
    return graph_model([node("Bend", ["x"], ["y"], domain="acme")], {}, opset=13, functions=[function])


def long_split():
    """IREE needs the sizes of the parts as a constant, though there are as many as a weight has elements."""
    parts = [f"part{index}" for index in range(100)]
    nodes = [
        node("MatMul", ["x", "w"], ["wide"]),
        node("Split", ["wide", "sizes"], parts, axis=1),
        node("Concat", parts[:-17:-1], ["y"], axis=1),
    ]
    return graph_model(nodes, {"w": values(16, 100), "sizes": np.ones(100, np.int64)}, rows=5)


def weights_in_branches():
    """Each branch has a weight called `w`: one as an initializer, and the other as a `Constant` node."""

    def branch(name, nodes, tensors):
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, [5, 16])
        return helper.make_graph(
            [*nodes, node("MatMul", ["x", "w"], [name])], "branch", [], [result], tensors
        )

    first, second = (numpy_helper.from_array(values(16, 16, seed=seed), "w") for seed in (1, 2))
    branches = {
        "then_branch": branch("a", [], [first]),
        "else_branch": branch("b", [node("Constant", [], ["w"], value=second)], []),
    }
    nodes = [
        node("ReduceMax", ["x"], ["most"], keepdims=0),
        node("Less", ["most", "zero"], ["is_negative"]),
        node("If", ["is_negative"], ["y"], **branches),
    ]
    return graph_model(nodes, {"zero": np.zeros((), np.float32)}, rows=5)


def function_ops(rows="batch"):
    """IREE lacks these ops of opset 23, which ONNX defines as functions of others."""
    nodes = [
        node("RMSNormalization", ["x", "gain"], ["normed"], name="norm"),
        node("Reshape", ["normed", "by_head"], ["heads"]),
        node("Attention", ["heads", "heads", "heads"], ["mixed"], name="attention", is_causal=1),
        node("Reshape", ["mixed", "flat"], ["joined"]),
        node("RMSNormalization", ["joined", "gain"], ["y"], name="last", epsilon=0.5),
    ]
    shapes = {"by_head": np.array([1, 2, -1, 8]), "flat": np.array([-1, 16])}
    return graph_model(nodes, {"gain": values(16), **shapes}, rows=rows, opset=23)


@pytest.mark.parametrize(
    ("make", "external"),
    [
        (old_opset, True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (awkward_weights, False),
                (awkward_weights, True),
                (other_types, False),
                (local_function, False),
                (linear, True),
                (long_split, False),
                (weights_in_branches, True),
                (function_ops, False),
            ]
        ),
    ],
)
def test_an_imported_model_computes_what_onnx_runtime_does(tmp_path, make, external):
    path, x = save(make(), tmp_path / "m.onnx", external), values(5, 16, seed=3)
    [actual] = run_imported(open_model(path), tmp_path, x, function="net")
    np.testing.assert_allclose(actual, reference(path, x), rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_the_weights_of_branches_are_in_the_archive(tmp_path):
    imported = open_model(save(weights_in_branches(), tmp_path / "m.onnx"))
    assert imported.read().count(b"parameter.named") == 2 and imported.archive


@pytest.mark.slow
def test_an_expanded_op_keeps_its_name_and_its_static_shapes(tmp_path):
    path = save(function_ops(rows=6), tmp_path / "m.onnx")
    dispatches = tune(path, Options(target="gfx942", dry_run=True)).dispatches
    assert {"norm", "attention"} <= {dispatch.node for dispatch in dispatches}
    assert b"?" not in open_model(path).read()


@pytest.mark.slow
def test_weights_over_two_gigabytes_get_past_an_old_opset(tmp_path):
    rows, model = 2**24 + 1, graph_model([], {}, rows=1, opset=11)
    with (tmp_path / "big.data").open("wb") as file:  # It is sparse, but for the last row of each table.
        for index, name in enumerate(["first", "second"]):
            table = model.graph.initializer.add(name=name, dims=[rows, 16], data_type=TensorProto.FLOAT)
            table.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": "big.data",
                "offset": index * rows * 64,
                "length": rows * 64,
            }.items():
                table.external_data.add(key=key, value=str(value))
            file.seek((index + 1) * rows * 64 - 64)
            file.write(values(16, seed=index).tobytes())
            model.graph.node.append(node("Gather", [name, "last"], [f"{name}_row"]))
    model.graph.initializer.append(numpy_helper.from_array(np.array([rows - 1]), "last"))
    model.graph.node.append(node("Sum", ["x", "first_row", "second_row"], ["y"]))
    onnx.save(model, tmp_path / "big.onnx")
    imported = open_model(tmp_path / "big.onnx")
    try:
        assert imported.archive.stat().st_size > 2**31
        [actual] = run_imported(imported, tmp_path, x := values(1, 16, seed=4), function="net")
    finally:
        imported.archive.unlink()
    np.testing.assert_allclose(actual, x + values(16, seed=0) + values(16, seed=1), atol=1e-5)


@pytest.mark.slow
def test_each_command_takes_an_onnx_file_and_the_printed_commands_work(cli, tmp_path):
    path = save(linear(), tmp_path / "in put/net.onnx", external=True)
    (tmp_path / "net.mlir").write_text("mine")
    brief = ["--target", "cpu", "-j1", "--input", "8x16xf32", "--warmup", "1", "--rep", "5"]
    assert "--input Nx16xf32" in cli("tune", path, *brief[:3], status=2).stderr
    assert (
        "is also an input" in cli("tune", path, *brief, "--vmfb", path.with_suffix(".data"), status=2).stderr
    )
    cli("tune", path, *brief, "--dry-run")
    assert "baseline" in cli("bench", path, *brief).stdout
    assert (
        "matches no dispatch"
        in cli("check", CASES / "helper_a.mlir", "--model", path, "--target", "gfx942").stdout
    )
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cache", "in put", "net.mlir"]

    done = cli("tune", path, *brief, "--trials", "2", "--pipeline", "--budget", "20s", "--json")
    result, x = json.loads(done.stdout), values(3, 16)
    assert result["basis"]["weights_by_file"] == {"net.imported.irpa": 1}
    assert len({file.stat().st_mode for file in tmp_path.glob("net.imported.*")}) == 1
    assert result["command"].startswith("iree-compile net.imported.mlir @net.spec.flags")
    for command in (result["command"], result["imported"]["run_command"]):
        subprocess.run(command, shell=True, cwd=tmp_path, env=TOOLS, check=True)
    [actual] = run_module(
        tmp_path / "net.vmfb", tmp_path / result["imported"]["parameters"], x, function="net"
    )
    np.testing.assert_allclose(actual, reference(path, x), atol=1e-4)
    assert (tmp_path / "net.mlir").read_text() == "mine"

    told = cli("materialize", path, "--spec", "net.spec.flags", "--emit", "vmfb", "-o", "made.vmfb").stderr
    assert "--parameters=model=made.imported.irpa" in told
    [actual] = run_module(tmp_path / "made.vmfb", tmp_path / "made.imported.irpa", x, function="net")
    np.testing.assert_allclose(actual, reference(path, x), atol=1e-4)


@pytest.mark.slow
def test_the_user_s_weights_come_before_the_model_s(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "v"], ["y"])]
    weights = {"w": values(16, 16) * np.nan, "v": values(16, 16)}
    path = save(graph_model(nodes, weights, rows=4), tmp_path / "nan.onnx")
    write_archive(some := tmp_path / "some.irpa", {"w": values(16, 16)})
    write_archive(every := tmp_path / "every.irpa", weights)

    def warnings(*files):
        options = ModelOptions(target="cpu", jobs=1, timing=Timing(warmup_ms=1, rep_ms=5), parameters=files)
        return " ".join(bench(path, options=options).warnings)

    assert "not finite" in warnings() and "not finite" not in warnings(f"model={some}")
    for file, counts in [(some, {str(some): 1, str(path): 1}), (every, {str(every): 2})]:
        result = tune(path, Options(target="cpu", dry_run=True, parameters=[f"model={file}"]))
        assert result.basis.weights_by_file == counts and not result.warnings


@pytest.mark.slow
def test_a_file_is_imported_again_only_when_it_or_its_data_or_the_archive_changes(tmp_path):
    path = save(linear(), tmp_path / "m.onnx", external=True)
    first = open_model(path)
    made = first.archive.stat().st_mtime_ns
    assert open_model(path).archive.stat().st_mtime_ns == made

    data, before = path.with_suffix(".data"), path.with_suffix(".data").stat()
    data.write_bytes(data.read_bytes()[::-1])
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = open_model(path)
    assert second.archive_digest != first.archive_digest

    (stale := second.folder.with_name("stale")).mkdir()
    os.utime(stale, (0, 0))
    second.archive.write_bytes(b"written over")
    assert open_model(path).archive.stat().st_size > 1024
    assert list(second.folder.parent.iterdir()) == [second.folder]


def test_each_output_gets_weights_of_its_own(tmp_path):
    model = open_model(save(linear(), tmp_path / "m.onnx"))
    weights = model.archive.read_bytes()
    (tmp_path / "b.imported.irpa").hardlink_to(model.archive)  # As releases up to 0.2 left it.
    first, second, third = (keep_import(model, tmp_path / f"{name}.vmfb")[1] for name in "abc")
    first.write_bytes(b"edited")
    second.write_bytes(b"edited")
    assert (second.name, third.read_bytes(), model.archive.read_bytes()) == (
        "b.imported.irpa",
        weights,
        weights,
    )


@pytest.mark.slow
def test_only_an_unedited_import_of_the_same_model_is_replaced(tmp_path):
    def keep(model):
        return [path.name for path in keep_import(model, tmp_path / "out.spec.mlir")]

    def named(number):
        return [f"out.imported{number}.mlir", f"out.imported{number}.irpa"]

    first = open_model(path := save(linear(), tmp_path / "a/model.onnx"))
    assert keep(first) == keep(first) == named("")
    changed = open_model(save(linear(seed=1), path))
    mlir, archive = (tmp_path / name for name in named(""))
    assert keep(changed) == named("") and archive.read_bytes() == changed.archive.read_bytes()
    assert keep(open_model(save(linear(seed=2), tmp_path / "b/model.onnx"))) == named(2)

    assert keep_import(open_model(save(linear(seed=3), path)), tmp_path / "out.vmfb", [archive])[1] != archive
    for name in named(3):
        (tmp_path / name).unlink()
    changed = open_model(path)
    mlir.write_text(edited := mlir.read_text() + "// An edit.\n")
    (tmp_path / "out.imported3.irpa").write_text("mine")
    (tmp_path / "out.imported4.mlir").symlink_to("elsewhere")
    assert keep(changed) == keep(changed) == named(5)
    assert mlir.read_text() == edited and (tmp_path / "out.imported3.irpa").read_text() == "mine"


def _with_data(change):
    def write(path):
        change(save(linear(), path, external=True).with_suffix(".data"))

    return write


def _link(data):
    data.symlink_to(data.rename(data.with_name("blob")))


def _with_op(op, **attributes):
    nodes = [node("Relu", ["x"], ["r"]), node(op, ["r"], ["h"], **attributes), node("Neg", ["h"], ["y"])]
    return lambda path: save(graph_model(nodes, {}), path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            _with_op("Frobnicate", domain="acme", name="/mlp/act"),
            "m.onnx: IREE cannot import the op acme.Frobnicate in the layer /mlp/act",
        ),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (lambda path: path.write_bytes(linear().SerializeToString()[:500]), "is cut short"),
                (_with_op("Hardmax2"), "IREE cannot import the op onnx.Hardmax2 in the layer Hardmax2 -> h"),
                (
                    _with_op("Abs", name="/odd", kind=helper.make_tensor_type_proto(TensorProto.FLOAT, [])),
                    "the op onnx.Abs in the layer /odd: ",
                ),
                (_with_data(_link), "Put a copy of that file"),
                (_with_data(Path.unlink), "m.data, which is missing"),
                (_with_data(lambda data: os.truncate(data, 100)), "cannot read its weights"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_imported_gets_one_short_line_and_leaves_nothing(tmp_path, write, message):
    write(tmp_path / "m.onnx")
    with pytest.raises(InputError) as caught:
        open_model(tmp_path / "m.onnx")
    assert message in str(caught.value) and len(str(caught.value)) < 500 and "\n" not in str(caught.value)
    assert not list(tmp_path.glob("cache/specmgr/imports/*"))


@pytest.mark.parametrize(
    ("name", "code", "kind", "message"),
    [
        ("m.onnx", "raise ModuleNotFoundError('absent')", InputError, r"needs the extra specmgr\[onnx\]"),
        ("m.pt2", "raise ModuleNotFoundError('absent')", InputError, r"needs the extra specmgr\[torch\]"),
        ("m.onnx", "import os; os.abort()", SpecmgrError, "the importer crashed: killed by SIGABRT"),
    ],
)
def test_a_framework_that_is_missing_or_crashes_is_named(tmp_path, monkeypatch, name, code, kind, message):
    for package in ("onnx", "torch"):
        (tmp_path / f"{package}.py").write_text(code)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])  # Workers take their parent's path.
    (tmp_path / name).write_text("a model")
    with pytest.raises(kind, match=message):
        open_model(tmp_path / name)


def test_what_is_not_a_model_is_refused_before_any_import(tmp_path):
    (checkpoint := tmp_path / "weights.pth").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=r"is a checkpoint.*torch\.export\.save"):
        open_model(checkpoint)
    with pytest.raises(InputError, match="or a dictionary of those programs, not a list"):
        tune([], Options(dry_run=True))
    with pytest.raises(InputError, match="a file takes `inputs`"):
        tune(checkpoint, Options(dry_run=True), example_inputs=())
