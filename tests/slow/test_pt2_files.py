"""A `.pt2` runs none of its own code unless it is trusted, and loads on the CPU wherever it was exported."""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import pytest

from specmgr.api import InputError

GRAPH, EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS, CONSTANTS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
TOUCH = "open('ran', 'w').close()"


@pytest.fixture
def torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("torch", reason="`make test-all` installs PyTorch")


@pytest.fixture
def net(torch):
    """A module with a weight, a constant, a dynamic size and a device among its ops. It is saved as net.pt2."""

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.shift = torch.nn.Linear(4, 4), torch.randn(4)

        def forward(self, x, mode):
            with torch.autocast("cpu", torch.bfloat16):
                y = self.layer(x)
            return {"y": y + self.shift + torch.arange(4, device=x.device), "half": x[: x.shape[0] // 2]}

    shapes = [{0: torch.export.Dim.DYNAMIC}, None]
    program = torch.export.export(module := Net(), (torch.randn(6, 4), "fast"), dynamic_shapes=shapes)
    torch.export.save(program, "net.pt2")
    return module


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def saved(value):
    sys.modules["torch"].save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def edit(record, change, path="net.pt2"):
    """Replace a record of an archive with what `change` makes of it."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name = f"{Path(path).stem}/{record}"
    changed = change(records.get(name))
    assert changed != records.get(name)
    with zipfile.ZipFile(path, "w") as archive:
        for key, data in (records | {name: changed}).items():
            archive.writestr(key, data)


def replace_in(record, old, new):
    edit(record, lambda data: data.replace(json.dumps(old).encode(), json.dumps(new).encode()))


def edit_json(record, change):
    def changed(data):
        change(tree := json.loads(data))
        return json.dumps(tree).encode()

    edit(record, changed)


def load(trusted=False, path="net.pt2"):
    from specmgr.model.importers.pt2 import load_programs

    return load_programs(Path(path), trusted)["main"]


def pickle_examples():
    edit(EXAMPLES, lambda _: saved(((sys.modules["torch"].randn(6, 4), Touch()), {})))


def pickle_weight():
    edit_json(
        WEIGHTS, lambda tree: tree["config"]["layer.bias"].update(use_pickle=True, path_name="weight_9")
    )
    edit("data/weights/weight_9", lambda _: saved(Touch()))


def pickle_object():
    edit_json(
        CONSTANTS, lambda tree: tree["config"]["shift"].update(use_pickle=True, path_name="opaque_obj_0")
    )
    edit("data/constants/opaque_obj_0", lambda _: pickle.dumps(Touch()))


CODE = {
    "examples": pickle_examples,
    "weight": pickle_weight,
    "all weights": lambda: edit("data/weights/model.pt", lambda _: saved({"layer.bias": Touch()})),
    "object": pickle_object,
    "size": lambda: edit(GRAPH, lambda data: data.replace(b'_str": "', f'_str": "{TOUCH} or '.encode())),
    "argument": lambda: replace_in(GRAPH, "x", f"x={TOUCH}"),
    "constant": lambda: replace_in(GRAPH, "fast", f"' + str({TOUCH}) + '"),
    "weight's name": lambda: replace_in(GRAPH, "layer.bias", f'layer.b" + str({TOUCH}) + "'),
    "function": lambda: replace_in(GRAPH, "torch.ops.aten.linear.default", "torch.os.system"),
    "op on a file": lambda: replace_in(
        GRAPH, "torch.ops.aten.arange.default", "torch.ops.aten.from_file.default"
    ),
}


@pytest.mark.parametrize("where", CODE)
def test_code_in_a_file_is_refused_before_it_runs(net, where):
    CODE[where]()
    with pytest.raises(InputError, match=r"can run code; .* add --trust"):
        load()
    assert not Path("ran").exists()


def test_guards_containers_and_compiled_libraries_are_left_out(net, torch, monkeypatch):
    Path("planted.py").write_text(TOUCH)
    monkeypatch.syspath_prepend(".")
    context = {
        "default_factory_module": "planted",
        "default_factory_name": "__name__",
        "dict_context": ["a", "b"],
    }

    def plant(graph):
        graph["guards_code"] = [f"not {TOUCH}"]
        signature = graph["graph_module"]["module_call_graph"][0]["signature"]
        tree = json.loads(signature["out_spec"])[1] | {"type": "collections.defaultdict", "context": context}
        signature["out_spec"] = json.dumps([1, tree])

    edit_json(GRAPH, plant)
    edit("data/aotinductor/model/model.wrapper.so", lambda _: b"This library cannot be loaded.")
    y, _ = load().module()(x := torch.randn(8, 4), "fast")
    assert torch.equal(y, net(x, "fast")["y"]) and not Path("ran").exists()


def test_a_program_from_a_gpu_runs_on_the_cpu(net, torch):
    for record in (GRAPH, WEIGHTS, CONSTANTS):
        replace_in(record, {"type": "cpu", "index": None}, {"type": "cuda", "index": 1})
    replace_in(GRAPH, {"as_string": "cpu"}, {"as_string": "cuda"})
    with zipfile.ZipFile("net.pt2") as archive:
        Path("model.pt").write_bytes(archive.read(f"net/{EXAMPLES}"))
    with zipfile.ZipFile("model.pt") as archive:
        inner = Path("model.pt").rename(archive.namelist()[0].partition("/")[0] + ".pt")
    edit("data.pkl", lambda data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"), inner)
    edit(EXAMPLES, lambda _: inner.read_bytes())

    program = load()
    arguments, _ = program.example_inputs
    torch.testing.assert_close(program.run_decompositions().module()(*arguments), net(*arguments))


def test_fake_tensors_need_no_trust(torch):
    with torch._subclasses.FakeTensorMode():
        module, x = torch.nn.Linear(4, 4), torch.empty(2, 4)
    torch.export.save(torch.export.export(module, (x,)), "net.pt2")
    program = load()
    assert program.module()(*program.example_inputs[0]).shape == (2, 4)


def test_only_the_command_line_gives_trust_and_the_cache_does_not_keep_it(torch, cli):
    torch.export.save(torch.export.export(torch.nn.Linear(4, 4), (x := torch.randn(2, 4),)), "net.pt2")
    x.note = Touch()
    edit(EXAMPLES, lambda _: saved(((x,), {})))
    tune = ("tune", "net.pt2", "--target", "cpu", "--dry-run")
    cli(*tune, "--trust")
    Path("ran").unlink()
    assert "net.pt2: its example inputs would have to be unpickled" in cli(*tune, status=2).stderr
    assert not Path("ran").exists()

    Path("specmgr.toml").write_text('[models.net]\nfile = "net.pt2"\ntargets = ["cpu"]\nspecs = []\n')
    cli("check", "--trust")
    assert "store" in cli("db", "export", "net", "--target", "cpu", "--trust", status=2).stderr
    with Path("specmgr.toml").open("a") as file:
        file.write("trust = true\n")
    assert "trust" in cli("check", status=2).stderr
