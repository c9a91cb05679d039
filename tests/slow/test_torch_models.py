"""PyTorch's modules and programs. `make test-all` installs PyTorch, and `make test` does without."""

import gc
import re
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from specmgr.api import InputError, Options, SpecmgrError, Timing, materialize, tune
from specmgr.model.inputs import read_inputs
from specmgr.model.open import open_model

from support.onnx_models import run_imported, run_module
from support.paths import ROOT, TOOLS
from support.spec_kit import CASES


def brief(tmp_path, **more):
    timing = Timing(warmup_ms=1, rep_ms=5)
    return Options(target="cpu", jobs=1, trials=2, timing=timing, db=tmp_path / "trials.db", **more)


def test_a_module_is_tuned_for_inference_and_left_as_it_was(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU())
    module[1].running_mean.normal_()
    module[3].eval()
    options, shapes = brief(tmp_path, vmfb="net.vmfb"), [{0: torch.export.Dim("batch", max=16)}]
    result = tune(module, options, example_inputs=torch.randn(2, 4, 8, 8), dynamic_shapes=shapes)

    assert [part.training for part in module] == [True, True, True, False]
    assert result.imported.mlir == "Sequential.imported.mlir"
    assert result.basis.weights_by_file == {result.imported.parameters: 1} and result.basis.given_inputs == 1
    gc.collect()
    assert not list(tmp_path.glob("cache/specmgr/imports/*"))
    subprocess.run(result.imported.run_command, shell=True, env=TOOLS, check=True)
    x = torch.randn(5, 4, 8, 8)
    [actual] = run_module(tmp_path / "net.vmfb", result.imported.parameters, x.numpy())
    np.testing.assert_allclose(actual, module.eval()(x).detach(), atol=1e-4)


def test_a_pt2_computes_what_pytorch_does_and_brings_its_examples(torch, tmp_path):
    @dataclass
    class Scores:
        """The worker that reads the file does not have this class."""

        logits: torch.Tensor
        spread: torch.Tensor

    torch.export.register_dataclass(Scores, serialized_type_name="elsewhere.Scores")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(32, 16), torch.nn.Linear(16, 32, bias=False)
            self.head.weight = self.embed.weight
            self.register_buffer("allowed", torch.rand(4, 32) > 0.3, persistent=False)
            self.mixer = torch.randn(16, 16).to(torch.bfloat16).t()

        def forward(self, ids, scale, *, bias):
            hidden = self.embed(ids) @ self.mixer.float() * scale + bias
            logits = self.head(torch.nn.functional.layer_norm(hidden, [16]))
            # IREE has no `nansum`, but PyTorch can decompose it.
            return Scores(logits * self.allowed, logits.nansum(-1))

    net, ids, batch = Net(), torch.randint(32, (3, 4)), torch.export.Dim("batch", max=8)
    shapes = {"ids": {0: batch}, "scale": None, "bias": None}
    program = torch.export.export(net, (ids, 0.5), {"bias": torch.zeros(16)}, dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "net.pt2")

    imported = open_model(path)
    first, second = (given.value for given in read_inputs(imported.examples["main"]))
    assert first.data.tolist() == ids.tolist() and (second.shape, second.data) == ((16,), None)
    assert imported.read().count(b"parameter.named") == 3  # The tied weight is there once.
    ids, bias = torch.randint(32, (7, 4)), torch.randn(16)
    expected = net(ids, 0.5, bias=bias)
    logits, spread = run_imported(imported, tmp_path, ids.numpy(), bias.numpy(), results=2)
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-3)
    np.testing.assert_allclose(spread, expected.spread.detach(), atol=1e-3)

    assert tune(path, brief(tmp_path, dry_run=True)).warnings == ()
    with pytest.raises(InputError, match="assumes a range"):
        tune(path, brief(tmp_path, dry_run=True, inputs=["9x4xi64"]))


@pytest.mark.parametrize("how", [{"scale_factor": 2.0}, {"size": (10, 9)}])
def test_an_op_that_iree_knows_but_cannot_lower_is_decomposed(torch, tmp_path, how):
    module, x = torch.nn.Upsample(mode="bilinear", **how), torch.randn(1, 2, 6, 6)
    [actual] = run_imported(open_model(module, x), tmp_path, x.numpy())
    np.testing.assert_allclose(actual, module(x), atol=1e-5)


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_long_sums_of_16_bit_floats_are_as_exact_as_in_pytorch(torch, tmp_path, element):
    functional = torch.nn.functional

    class Sums(torch.nn.Module):
        def forward(self, x):
            x = x.to(getattr(torch, element))
            rows, ones = x.flatten(2), torch.ones(4, dtype=x.dtype)
            results = (
                *(
                    x.sum((2, 3)),
                    x.mean(),
                    rows.cumsum(-1),
                    rows.log_softmax(-1),
                    functional.normalize(rows, dim=-1),
                ),
                *(functional.layer_norm(rows, rows.shape[2:]), functional.rms_norm(rows, rows.shape[2:])),
                *(
                    functional.group_norm(x, 2),
                    functional.instance_norm(x.transpose(1, 3).contiguous().transpose(1, 3)).view(4, -1),
                ),
                functional.instance_norm(x, ones, 2 * ones, use_input_stats=False),
                *(functional.adaptive_avg_pool2d(x, size) for size in (1, 3)),
                *(functional.avg_pool2d(x, 48), functional.avg_pool2d(x, 5000, ceil_mode=True)),
                functional.avg_pool2d(x, 96, divisor_override=96),
            )
            return [result.float() for result in results]

    module, x = Sums(), torch.randn(1, 4, 96, 96) + 1
    actual = run_imported(open_model(module, x), tmp_path, x.numpy(), results=len(expected := module(x)))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02 * theirs.abs().max().item())


def test_a_query_that_sees_no_key_gets_what_pytorch_gives_it(torch, tmp_path):
    """The example has no padding, so no check of the model would show the difference."""

    class Padded(torch.nn.Module):
        def forward(self, x, kept):
            seen = torch.ones(8, 8, dtype=torch.bool).tril() & (kept[:, None, None] > 0)
            biases = (torch.where(seen, 0.0, low) for low in (-torch.inf, torch.finfo(x.dtype).min))
            return [
                torch.nn.functional.scaled_dot_product_attention(x, x, x, mask) for mask in (seen, *biases)
            ]

    module, x, kept = Padded(), torch.randn(2, 2, 8, 16), torch.ones(2, 8)
    model = open_model(module, (x, kept), [{0: torch.export.Dim("batch", max=16)}] * 2)
    kept[0, :3] = 0
    actual = run_imported(model, tmp_path, x.numpy(), kept.numpy(), results=3)
    for ours, theirs in zip(actual, module(x, kept), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_mask_that_follows_only_from_sizes_needs_no_guard(torch):
    class Causal(torch.nn.Module):
        def forward(self, x):
            places = torch.arange(x.shape[2])
            return torch.nn.functional.scaled_dot_product_attention(
                x, x, x, (places[:, None] >= places)[None, None]
            )

    text = open_model(Causal(), torch.randn(1, 2, 8, 16), [{2: torch.export.Dim("length", max=64)}]).read()
    assert b"aten.scaled_dot_product_attention" in text and b"aten.any" not in text


def test_a_small_bf16_weight_compiles_for_the_cpu(torch, tmp_path):
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", torch.rand(16).to(torch.bfloat16))

        def forward(self, x):
            return (x * self.frequencies.float()).cos()

    module, x = Rotary(), torch.randn(8, 16)
    [actual] = run_imported(open_model(module, x), tmp_path, x.numpy())
    np.testing.assert_allclose(actual, module(x), atol=1e-5)


def test_an_object_among_the_results_gives_its_tensors(torch, tmp_path):
    class Cache:
        """Like the cache of a language model in Transformers, it is a class that PyTorch does not know."""

        def __init__(self, keys):
            self.layers, self.length = [SimpleNamespace(keys=keys, values=-keys, owner=self)], 3

    class Decoder(torch.nn.Module):
        def forward(self, x):
            return {"logits": x + 1, "past_key_values": Cache(torch.cat([torch.tensor([]), 2 * x], dim=-2))}

    module, x = Decoder(), torch.randn(3, 4)
    actual = run_imported(open_model(module, x), tmp_path, x.numpy(), results=3)
    np.testing.assert_allclose(actual, [x + 1, 2 * x, -2 * x])
    assert isinstance(module(x)["past_key_values"], Cache)


def test_a_dispatch_and_a_compile_error_name_the_module_and_the_user_s_line(torch, tmp_path):
    """IREE cannot compile the grouped convolution of wav2vec 2.0 for this chip."""

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = torch.nn.Sequential(torch.nn.Conv1d(768, 768, 128, padding=64, groups=16))

        def forward(self, x):
            return self.positions(x)

    torch.export.save(torch.export.export(Net(), (torch.randn(1, 768, 49),)), path := tmp_path / "net.pt2")
    layer, line = "positions.0 (Conv1d)", f"{__file__}:{Net.forward.__code__.co_firstlineno + 1}"
    dispatches = tune(path, brief(tmp_path, dry_run=True)).dispatches
    assert {(dispatch.node, dispatch.source) for dispatch in dispatches} == {(layer, line)}
    with pytest.raises(SpecmgrError, match=re.escape(f"{line}:0: error: in the layer {layer}: ")):
        materialize(path, [CASES / "helper_a.mlir"], target="mi300x", emit="vmfb")


def test_weights_on_the_meta_device_are_synthetic(torch, tmp_path):
    with torch.device("meta"):
        program = torch.export.export(torch.nn.Linear(16, 16), (torch.empty(4, 16),))
    basis = tune(program, brief(tmp_path, dry_run=True)).basis
    assert (basis.synthetic_weights, basis.weights_by_file, basis.synthetic_inputs) == (2, {}, 1)


def test_what_cannot_be_imported_gets_one_short_line(torch, tmp_path):
    class Eigenvalues(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x.relu()) + 1

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    class Mapping(torch.nn.Module):
        def forward(self, x):
            return torch._higher_order_ops.map(torch.sin, x)

    x = torch.randn(4, 4)
    training = torch.export.export(torch.nn.BatchNorm1d(4), (x,))
    (cut := tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    torch.save({"weight": x}, checkpoint := tmp_path / "checkpoint.pt2")
    for model, example, message in [
        (
            torch.nn.Sequential(Eigenvalues()),
            x,
            r"import the op aten\._linalg_eigh in the layer 0 \(Eigenvalues\) at .*test_torch_models.py:\d+$",
        ),
        (torch.nn.Sequential(Mapping()), x, r"the op map_impl in the layer 0 \(Mapping\)"),
        (Branching(), x, "PyTorch cannot export Branching: .*data-dependent"),
        (Branching(), None, "needs `example_inputs`"),
        (training, x, "has its own shapes"),
        (cut, None, "is cut short"),
        (checkpoint, None, "holds no program"),
    ]:
        with pytest.raises(InputError, match=message) as caught:
            tune(model, brief(tmp_path, dry_run=True), example_inputs=example)
        assert len(str(caught.value)) < 400 and "\n" not in str(caught.value)
    assert not list(tmp_path.glob("cache/specmgr/imports/*"))


def test_the_example_in_the_docs_runs_and_the_command_line_takes_its_file(torch, cli, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
    assert "--input=32x64xf32" in done.stdout, done.stderr
    assert "contraction" in cli("tune", "mlp.pt2", "--target", "gfx942", "--dry-run").stdout
