"""PyTorch's programs with state, and several programs as one module. Stock `iree-compile` builds each."""

import copy
import math
import re
import subprocess

import numpy as np
import pytest

from specmgr.api import InputError, Options, Timing, load, tune
from specmgr.core.calls import Call, Input, Slot
from specmgr.iree.compiler import Compiler
from specmgr.model.importers import UnusableModelError
from specmgr.model.open import open_model

from support.onnx_models import CPU
from support.paths import TOOLS

LENGTH = 512


@pytest.fixture
def convert(torch, tmp_path):
    """Import programs in this process, which spares each test the start of a worker."""
    from specmgr.model.importers import torch as front_end

    def run(programs):
        front_end.save_program(programs, None, None, path := tmp_path / "programs.pt2")
        return front_end.convert(Compiler(), path, trusted=False)

    return run


@pytest.fixture
def decoder(torch):
    class Cache:
        """Holds the module's buffers again, so that PyTorch exports each of them twice."""

        def __init__(self, keys, values):
            self.keys, self.values = keys, values

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(16, 8 * 16)
            self.register_buffer("keys", torch.zeros(1, 2, LENGTH, 16), persistent=False)
            self.register_buffer("values", torch.zeros(1, 2, LENGTH, 16), persistent=False)
            self.register_buffer("filled", torch.tensor(0))
            self.cache = Cache(self.keys, self.values)

        def forward(self, x):
            heads = self.project(x).unflatten(-1, (8, 16)).transpose(1, 2)
            query, key, value = heads.split([4, 2, 2], 1)
            positions = torch.arange(x.shape[1]) + self.filled
            self.filled.add_(x.shape[1])
            self.cache.keys.index_copy_(2, positions, key)
            self.cache.values[:, :, positions] = value
            keys = self.cache.keys[:, :, None].expand(1, 2, 2, LENGTH, 16).reshape(1, 4, LENGTH, 16)
            values = self.cache.values.repeat_interleave(2, 1)
            mask = torch.arange(LENGTH) <= positions[:, None]
            return torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask[None, None])

    return Decoder().requires_grad_(False)


def steps(torch, decoder):
    tokens = [{1: torch.export.Dim("tokens", max=64)}]
    return {
        "prefill": torch.export.export(decoder, (torch.randn(1, 5, 16),), dynamic_shapes=tokens),
        "decode": torch.export.export(decoder, (torch.randn(1, 1, 16),)),
    }


def compiled(mlir, *flags):
    command = ["iree-compile", "-", *CPU, *flags]
    return subprocess.run(command, input=mlir.encode(), env=TOOLS, check=True, stdout=subprocess.PIPE).stdout


class Loaded:
    """A compiled import, whose state lasts from one call to the next."""

    def __init__(self, conversion):
        import iree.runtime as rt

        self._rt, self._config, index = rt, rt.Config("local-sync"), rt.ParameterIndex()
        for key, data in conversion.weights.items():
            index.add_buffer(key, data)
        instance = self._config.vm_instance
        weights = rt.create_io_parameters_module(instance, index.create_provider(scope="model"))
        module = rt.VmModule.copy_buffer(instance, compiled(conversion.mlir))
        hal = rt.create_hal_module(instance, self._config.device)
        self._module = rt.load_vm_modules(weights, hal, module, config=self._config)[-1]

    def upload(self, tensor):
        return self._rt.asdevicearray(self._config.device, tensor.numpy())

    def agrees(self, function, module, *inputs):
        actual = self._module[function](*map(self.upload, inputs)).to_host()
        np.testing.assert_allclose(actual, module(*inputs), atol=1e-4)

    def __getitem__(self, function):
        return self._module[function]


def most_bytes_allocated(mlir, function):
    """A copy of a cache needs memory of the cache's size."""
    text = compiled(mlir, "--compile-to=stream").decode()
    body = text.partition(f"util.func public @{function}$async")[2].partition("util.return")[0]
    return max(map(int, re.findall(r"stream\.resource\.alloca .*\{%c(\d+)\w*\}", body)))


def test_two_programs_share_their_weights_and_a_cache_that_is_updated_in_place(torch, decoder, convert):
    conversion = convert(steps(torch, decoder))

    assert list(conversion.state) == ["filled", "keys", "values"]
    assert sorted(re.findall(r"util.global private mutable @(\w+)", conversion.mlir)) == conversion.state
    assert sorted(conversion.weights) == ["project.bias", "project.weight"]
    loaded = Loaded(conversion)
    for function, tokens in [("prefill", 7), ("decode", 1), ("decode", 1), ("prefill", 3), ("decode", 1)]:
        loaded.agrees(function, decoder, torch.randn(1, tokens, 16))
    assert most_bytes_allocated(conversion.mlir, "decode") < decoder.keys.nbytes


def test_a_dictionary_is_tuned_as_one_run_and_checked_against_pytorch(torch, decoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs, timing = steps(torch, decoder), Timing(warmup_ms=1, rep_ms=5)
    options = Options(target="cpu", jobs=1, trials=2, timing=timing, calls=["prefill", "decode:8"], db="db")
    result = tune(programs, options)

    assert (result.model.reference, result.model.reference_matches) == ("pytorch", True)
    assert (result.basis.given_inputs, result.basis.synthetic_inputs) == (2, 0)
    assert not decoder.keys.any() and "keys" in programs["decode"].constants


@pytest.mark.parametrize("functional", [False, True])
def test_the_reference_runs_an_archive_s_programs_in_order_from_the_initial_state(
    torch, tmp_path, functional
):
    from torch.export.pt2_archive._package import package_pt2

    from specmgr.measure.reference.torch import Model

    class Scale(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor
            self.register_buffer("total", torch.ones(2))

        def forward(self, x):
            x.neg_()
            return self.total.mul_(self.factor).add_(x)

    programs = {
        name: torch.export.export(Scale(n), (torch.ones(2),)) for name, n in [("two", 2), ("ten", 10)]
    }
    programs = {name: one.run_decompositions({}) if functional else one for name, one in programs.items()}
    package_pt2(str(path := tmp_path / "scales.pt2"), exported_programs=programs)
    imported = open_model(path)
    assert list(imported.examples) == ["two", "ten"] and imported.state == ("total",)

    given = (Input("f32", (2,), np.array([-1, -2], np.float32), updated=True),)
    model, request = Model(imported, {}), (Call("two", given), Call("ten", given))
    for _ in range(2):
        assert {slot: sample.values.tolist() for slot, sample in model.run(request).items()} == {
            Slot("result", "two", 0): [3, 4],
            Slot("argument", "two", 0): [1, 2],
            Slot("result", "ten", 1): [31, 42],
            Slot("argument", "ten", 1): [1, 2],
            Slot("global", "total"): [31, 42],
        }


def test_state_starts_from_its_values_and_is_read_by_a_program_that_does_not_update_it(torch, convert):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(64, 8))
            self.register_buffer("seen", torch.rand(8) > 0.5)
            self.halves = torch.full((2, 8), 1.5)
            self.register_buffer("last", self.halves[0])
            self.register_buffer("again", self.halves[1])
            self.register_buffer("level", torch.zeros(8))
            self.updates = True

        def forward(self, x, where):
            before = self.last + self.again + self.rows.sum(0) + self.seen + self.level
            if self.updates:
                self.last.copy_(doubled := x * 2)
                self.again.copy_(doubled)
                self.level.copy_(where[0])
                self.rows[where] = x
                self.seen.logical_xor_(x > 0)
            return before

    writer, inputs = Running(), (torch.randn(8), torch.tensor([3, -2]))
    reader = copy.copy(writer)
    reader.updates = False
    programs = {"peek": torch.export.export(reader, inputs), "push": torch.export.export(writer, inputs)}
    conversion = convert(programs)
    first = {key: data.copy() for key, data in conversion.weights.items()}

    loaded = Loaded(conversion)
    for function, module in [("peek", reader), ("push", writer), ("peek", reader), ("push", writer)] * 2:
        loaded.agrees(function, module, torch.randn(8), inputs[1])
    assert sorted(first) == ["rows", "seen"]
    assert all((conversion.weights[key] == data).all() for key, data in first.items())


def test_a_cache_in_an_argument_is_updated_in_place(torch, convert):
    class Append(torch.nn.Module):
        def forward(self, cache, position, new):
            return cache.index_copy_(2, position, new).sum((0, 1, 2))

    cache, new = torch.randn(1, 4, LENGTH, 16), torch.randn(1, 4, 1, 16)
    conversion = convert(torch.export.export(Append(), (cache.clone(), torch.tensor([3]), new)))

    assert most_bytes_allocated(conversion.mlir, "main") < cache.nbytes
    loaded = Loaded(conversion)
    on_device = loaded.upload(cache)
    for position in torch.tensor([[3], [LENGTH - 1], [0]]):
        total = loaded["main"](on_device, position.numpy(), new.numpy()).to_host()
        np.testing.assert_allclose(total, Append()(cache, position, new), atol=1e-3)
    np.testing.assert_array_equal(on_device.to_host(), cache)


def test_a_layer_of_a_stacked_cache_is_updated_in_place(torch, convert):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("stack", torch.zeros(2, 2, 4, LENGTH, 16))

        def forward(self, position, x):
            for layer, half in [(0, 1), (1, 0), (-1, -1)]:
                self.stack[layer, half, :, position] = x
                x = x + self.stack[layer, half].sum(1, keepdim=True)
            return x

    layers, x = Layers(), torch.randn(4, 1, 16)
    conversion = convert(torch.export.export(layers, (torch.tensor([3]), x)))

    loaded = Loaded(conversion)
    for position in torch.tensor([[3], [LENGTH - 1], [3]]):
        loaded.agrees("main", layers, position, x)
    assert most_bytes_allocated(conversion.mlir, "main") < layers.stack[0, 0].nbytes


@pytest.mark.parametrize("mask_shape", [None, (1, 32), (2, 6, 1, 32)])
def test_one_token_s_grouped_attention_does_not_repeat_its_keys(torch, convert, mask_shape):
    class Attend(torch.nn.Module):
        def forward(self, query, keys, values, mask=None):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(query, keys, values, mask, scale=0.2, enable_gqa=True)

    shapes = [(2, 6, 1, 16), (2, 2, 32, 16), (2, 2, 32, 16), *filter(None, [mask_shape])]
    inputs = tuple(map(torch.randn, shapes))
    conversion = convert(torch.export.export(Attend(), inputs))

    Loaded(conversion).agrees("main", Attend(), *inputs)
    assert most_bytes_allocated(conversion.mlir, "main") < math.prod(shapes[1]) * 4


def test_weights_are_shared_by_their_values_and_not_by_their_names_alone(torch, convert):
    one, other, x = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16), torch.randn(2, 16)
    modules = {"one": one, "other": other, "wrapped": torch.nn.Sequential(other)}
    conversion = convert({name: torch.export.export(module, (x,)) for name, module in modules.items()})

    assert sorted(conversion.weights) == ["other.weight", "weight"]
    loaded = Loaded(conversion)
    for name, module in modules.items():
        loaded.agrees(name, module.requires_grad_(False), x)


def test_what_cannot_be_shared_is_refused(torch, convert):
    class Total(torch.nn.Module):
        def __init__(self, start, registered=True, **more):
            super().__init__()
            self.hidden = lambda: start
            for name, tensor in ({"total": start} if registered else {}).items() | more.items():
                self.register_buffer(name, tensor, persistent=False)

        def forward(self, x):
            return self.hidden().add_(x).sum()

    def total(*arguments, **keywords):
        return torch.export.export(Total(*arguments, **keywords), (torch.ones(1),))

    plain, whole = total(torch.zeros(4)), torch.zeros(4)
    for programs, message in [
        ({"a": plain, "b": total(torch.zeros(5))}, "'total' is 4xf32 in a and 5xf32 in b"),
        ({"a": plain, "b": total(torch.zeros(4).double())}, "'total' is 4xf32 in a and 4xf64 in b"),
        ({"a": plain, "b": total(torch.ones(4))}, "'total' starts with other values in b than in a"),
        ({"a": plain, "b": total(torch.zeros(4), registered=False)}, "no name to be shared by"),
        ({"a": total(whole, tail=whole[2:])}, "updates 'total', which shares memory with 'tail'"),
        ({"total": plain}, "'total' names both a function and a buffer"),
    ]:
        with pytest.raises(UnusableModelError, match=message):
            convert(programs)
    for programs, message in [
        ({}, "is empty"),
        ({"a/b": plain}, "'a/b' cannot be the name of a function"),
        ({"a": Total(whole)}, "but 'a' is a Total"),
    ]:
        with pytest.raises(InputError, match=message):
            open_model(programs)


OVERWRITES = {
    "flip": "cache.copy_(cache.flip(1))",
    "transpose": "cache.add_(cache.transpose(1, 2).clone())",
    "shift": "cache[:, 1:] = cache[:, :-1].clone()",
    "shift of whole rows": "cache[1:] = cache[:-1].clone()",
    "fill": "cache[:, 1:] = cache[1, 2, 3].clone() + 1",
    "reorder": "cache.index_copy_(0, order, cache.clone())",
    "read before": "before = cache.flip(1); cache.add_(1); result = before * 2 + cache",
    "old value returned": "result = cache.clone(); cache[:, order] = 1.0",
    "old rows returned": "result = cache[2].clone(); cache[:, order] += 1.0",
    "temporary": "result = cache.sin(); result[:, 1:] = result[:, :-1].clone(); cache.neg_()",
}


def updating(torch, statements, state=None):
    """Return a module that runs some statements on `cache`, which is its state, or else its last argument."""

    class Update(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", state)

        def forward(self, order, cache=None):
            names = {"order": order, "cache": self.cache if cache is None else cache}
            exec(statements, names)
            return names.get("result", names["cache"] * 2)

    return Update()


@pytest.mark.parametrize("is_state", [False, True])
@pytest.mark.parametrize("name", OVERWRITES)
def test_an_update_does_not_overwrite_what_it_has_yet_to_read(torch, convert, name, is_state):
    cache, order = torch.randn(4, 64, 64), torch.tensor([2, 0, 3, 1])
    module, given = (
        updating(torch, OVERWRITES[name], cache if is_state else None),
        [] if is_state else [cache],
    )
    loaded = Loaded(convert(torch.export.export(module, (order, *given))))

    on_device = [loaded.upload(one) for one in given]
    for _ in range(2):
        result = loaded["main"](order.numpy(), *on_device).to_host()
        np.testing.assert_allclose(result, module(order, *given), atol=1e-4)
    for actual, expected in zip(on_device, given, strict=True):
        np.testing.assert_allclose(actual.to_host(), expected, atol=1e-4)


def test_the_copies_take_dynamic_sizes_and_integers(torch, convert):
    statements = (
        "order.copy_(order.flip(0)); cache[1:] = cache[:-1].clone(); result = cache + order.sum().int()"
    )
    module, sizes = updating(torch, statements, torch.arange(512)), [{0: torch.export.Dim("count", max=512)}]
    loaded = Loaded(convert(torch.export.export(module, (torch.randn(64),), dynamic_shapes=sizes)))

    for order in torch.arange(100.0), torch.arange(300.0):
        on_device = loaded.upload(order)
        np.testing.assert_array_equal(loaded["main"](on_device).to_host(), module(order))
        np.testing.assert_array_equal(on_device.to_host(), order)


@pytest.mark.parametrize("name", ["flip", "shift"])
def test_iree_still_overwrites_it_without_the_copies(torch, convert, monkeypatch, name):
    """Once this fails, `torch_overwrites` can go."""
    monkeypatch.setattr("specmgr.model.importers.torch.copy_overwritten", lambda program: None)
    with pytest.raises(AssertionError, match="Not equal"):
        test_an_update_does_not_overwrite_what_it_has_yet_to_read(torch, convert, name, is_state=False)


@pytest.mark.parametrize(
    "statements",
    [
        "cache[:, order] = 1.0",
        "cache[order, order] = 1.0",
        "cache[1, :, 4:8] = order",
        "cache[:, 4:8] += 1",
        "cache[0, 1:] = 5.0",
        "scores = cache[0] @ cache[0]; cache[1, order] = scores[:4] @ scores",
    ],
)
def test_a_usual_update_gets_no_copy(torch, convert, statements):
    inputs = torch.tensor([2, 0, 3, 1]), torch.randn(4, 64, 64)
    assert (
        "optimization_barrier" not in convert(torch.export.export(updating(torch, statements), inputs)).mlir
    )


def test_state_that_starts_from_a_file_is_updated_on_the_cpu(torch, tmp_path):
    module, order = updating(torch, "cache[:, order] = 1.0", torch.randn(4, 64, 64)), torch.tensor([2, 0])
    files = {"output": tmp_path / "spec.mlir", "db": tmp_path / "trials.db"}
    options = Options(target="cpu", jobs=1, trials=1, timing=Timing(warmup_ms=1, rep_ms=5), **files)
    result = tune(torch.export.export(module, (order,)), options)

    torch.testing.assert_close(load(result)(order), module(order))
