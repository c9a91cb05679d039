"""The backend for `torch.compile(model, backend="specmgr")`. It tunes a graph on its first call, and keeps the build.

A graph's weights stay its arguments, as Dynamo passes them, so the build is right whatever becomes of them.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from specmgr import __version__
from specmgr.commands.load import LoadedFunction, built_module, load
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import cache_path, make_folder, unused_in_cache, write_atomically
from specmgr.devices import visible_devices
from specmgr.results import TuneResult, UnprovedError

_USUAL_OPTIONS: Mapping[str, Any] = {"pipeline": True, "budget_s": 60.0}
_MODULE, _WEIGHTS, _REFUSAL = "graph.vmfb", "graph.irpa", "refusal.txt"
_UPDATES_STRIDED = "it may update an input that is not contiguous"
_UNUSED_DAYS = 90


class LeftToPyTorchWarning(UserWarning):
    """A graph runs in PyTorch as it is, and not in IREE."""


class _UnsuitedError(SpecmgrError):
    """IREE would not do with a graph what PyTorch does."""


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Return what runs one of Dynamo's graphs. `options` are keywords of `specmgr.api.Options`."""
    try:
        return _TunedGraph(graph, {**_USUAL_OPTIONS, **(options or {})})
    except _UnsuitedError as error:
        return _in_pytorch(graph, error)


def _in_pytorch(graph: Any, error: Exception) -> Callable[..., Any]:
    warnings.warn(f"specmgr leaves a graph to PyTorch: {_reason(error)}", LeftToPyTorchWarning, stacklevel=2)
    forward: Callable[..., Any] = graph.forward
    return forward


def _reason(error: Exception) -> str:
    """An error's later lines give advice for the command line."""
    return str(error).partition("\n")[0]


def _save(result: TuneResult, folder: Path) -> None:
    built = built_module(result)
    write_atomically(folder / _MODULE, built.vmfb)
    for _, path in built.parameters[:1]:
        shutil.copyfile(path, folder / _WEIGHTS)


class _TunedGraph:
    """A graph cannot be exported while Dynamo is compiling, so that waits for its first call."""

    def __init__(self, graph: Any, options: Mapping[str, Any]) -> None:
        self._graph, self._options, self._lock = graph, options, threading.Lock()
        self._inputs = [_example(node) for node in graph.graph.find_nodes(op="placeholder")]
        self._tensors = [index for index, value in enumerate(self._inputs) if isinstance(value, torch.Tensor)]
        self._device = _require_suited(graph, [self._inputs[index] for index in self._tensors])
        self._sizes = _size_sources(graph, self._inputs, self._tensors)
        self._guards = _guards(self._inputs)
        self._run: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._run is None:
            with self._lock:
                self._run = self._run or self._prepare(arguments)
        return self._run(*arguments)

    def _prepare(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        folder = cache_path() / "graphs" / self._key()
        try:
            if not folder.exists():
                self._tune([arguments[index] for index in self._tensors], folder)
            with contextlib.suppress(OSError):  # The cache may be read-only.
                os.utime(folder)
            if (folder / _REFUSAL).exists():
                raise _UnsuitedError((folder / _REFUSAL).read_text())
            weights = [path for path in [folder / _WEIGHTS] if path.exists()]
            function = load(folder / _MODULE, parameters=weights, device=self._device).main
            # The graph was exported on contiguous tensors, of which `reshape` and `contiguous` make no copy.
            updated = function.signature.updated if function.signature else ()
            if not all(self._inputs[self._tensors[position]].is_contiguous() for position in updated):
                raise _UnsuitedError(_UPDATES_STRIDED)
        except _BadOptionsError:
            raise
        except SpecmgrError as error:
            return _in_pytorch(self._graph, error)
        return functools.partial(self._call, function)

    def _call(self, function: LoadedFunction, *arguments: Any) -> Any:
        try:
            return function(*[arguments[index] for index in self._tensors])
        except InputError as error:  # Nothing has run yet.
            return _in_pytorch(self._graph, error)(*arguments)

    def _tune(self, tensors: Sequence[Any], folder: Path) -> None:
        """Tune in a folder that gets its name last, since another process may be at the same graph."""
        from specmgr.commands.tune import tune

        make_folder(folder.parent)
        for old in unused_in_cache(folder.parent, _UNUSED_DAYS):
            shutil.rmtree(old, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
            (draft := Path(parent, "build")).mkdir()
            options = _options(self._options, self._device, draft)
            shapes = [
                dict.fromkeys(_dynamic_axes(self._inputs[index]), torch.export.Dim.DYNAMIC)
                for index in self._tensors
            ]
            # The export may update its examples, and a weight among them must be an argument like any other.
            examples = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
            module = Graph(self._graph, self._sizes, self._tensors)
            try:
                _save(
                    tune(module, options, example_inputs=tuple(examples), dynamic_shapes=(tuple(shapes),)),
                    draft,
                )
            except UnprovedError as error:  # It would take each later process as long to find that out.
                write_atomically(draft / _REFUSAL, _reason(error))
            with contextlib.suppress(OSError):
                draft.rename(folder)

    def _key(self) -> str:
        """Name all that the build depends on."""
        code = [part.code for part in self._graph.modules() if isinstance(part, torch.fx.GraphModule)]
        inputs = [
            (one.dtype, one.shape, one.stride()) if isinstance(one, torch.Tensor) else one
            for one in self._inputs
        ]
        is_gpu = self._device.type == "cuda"
        product = torch.cuda.get_device_name(self._device) if is_gpu else visible_devices("cpu")[0].product
        versions = (__version__, torch.__version__, importlib.metadata.version("iree-base-runtime"))
        settings = (
            code,
            inputs,
            self._guards,
            sorted(self._options.items()),
            product,
            versions,
            torch.get_default_dtype(),
        )
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]


class Graph(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Takes only a graph's tensors, and reads the sizes that Dynamo passes beside them from those."""

    def __init__(
        self, graph: Any, sizes: Mapping[int, tuple[int, int] | None], tensors: Sequence[int]
    ) -> None:
        super().__init__()
        self.graph, self._sizes, self._tensors = graph, sizes, tensors

    def forward(self, *tensors: Any) -> Any:
        values = dict(zip(self._tensors, tensors, strict=True))
        values |= {
            index: values[source[0]].shape[source[1]] if source else None
            for index, source in self._sizes.items()
        }
        return tuple(self.graph(*(values[index] for index in range(len(values)))))


class _BadOptionsError(InputError):
    """The user's mistake, which leaving the graph to PyTorch would hide."""


def _options(given: Mapping[str, Any], device: Any, folder: Path) -> Any:
    from specmgr.options import Options

    if unknown := given.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise _BadOptionsError(f"'{min(unknown)}' is not a keyword of specmgr.api.Options")
    place = {"devices": (device.index,)} if device.type == "cuda" else {"target": "cpu"}
    try:
        return Options(**{"output": folder / "graph.spec.mlir", "root": folder, **place, **given})
    except InputError as error:
        raise _BadOptionsError(str(error)) from error


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _guards(inputs: Sequence[Any]) -> list[str]:
    """Return what Dynamo has assumed of the sizes. The same code means other things under other assumptions."""
    sizes = [value.node for value in inputs if isinstance(value, torch.SymInt)]
    bounds = [f"{size.expr} in {size.shape_env.bound_sympy(size.expr)}" for size in sizes]
    return [*bounds, *(str(guard.expr) for size in sizes[:1] for guard in size.shape_env.guards)]


def _dynamic_axes(tensor: Any) -> list[int]:
    return [
        axis
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    ]


def _size_sources(
    graph: Any, inputs: Sequence[Any], tensors: Sequence[int]
) -> dict[int, tuple[int, int] | None]:
    """For each input that is no tensor, return the tensor and the axis whose size it is, or None if it is unused."""
    axes = {
        inputs[index].shape[axis].node.expr: (index, axis)
        for index in tensors
        for axis in _dynamic_axes(inputs[index])
    }
    sources = {}
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        if not isinstance(value := inputs[index], torch.Tensor):
            sources[index] = axes.get(value.node.expr) if isinstance(value, torch.SymInt) else None
            if node.users and sources[index] is None:
                raise _UnsuitedError(f"its input {node.name} is neither a tensor nor the size of one")
    return sources


def _require_suited(graph: Any, tensors: Sequence[Any]) -> Any:
    """Refuse a graph whose meaning a compiled module cannot keep. Return the device that it is on."""
    values = map(_example, graph.graph.output_node().all_input_nodes)
    results = [value for value in values if isinstance(value, torch.Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *results)):
        raise _UnsuitedError("specmgr is for inference only, so call the model under `torch.no_grad()`")
    devices = {tensor.device for tensor in (*tensors, *results)}
    if not tensors or len(devices) > 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise _UnsuitedError("its tensors are not all on the CPU or on one GPU")
    if torch.is_autocast_enabled(device.type):
        raise _UnsuitedError("it is under autocast; convert the model to the narrower type instead")
    if any(
        type(tensor).__name__ not in ("FakeTensor", "Parameter") or tensor.layout != torch.strided
        for tensor in tensors
    ):
        raise _UnsuitedError("it takes a sparse tensor, or one of a subclass")
    if any(tensor._version and not tensor.is_contiguous() for tensor in tensors):
        raise _UnsuitedError(_UPDATES_STRIDED)
    if graph.state_dict():
        raise _UnsuitedError("it holds weights of its own, which could change after it was built")
    storages = {tensor.untyped_storage()._cdata for tensor in tensors}
    if any(result.untyped_storage()._cdata in storages for result in results):
        raise _UnsuitedError("it returns a view of one of its inputs")
    return device
