"""The reference for a PyTorch model: its exported graphs, run by PyTorch on the CPU."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind, SymIntArgument, TensorArgument
from torch.utils import _pytree as pytree

from specmgr.core.agreement import Sample, is_matrix, jittered, stride
from specmgr.core.calls import Call, Request, Slot
from specmgr.devices.base import Bytes
from specmgr.iree.importers import ParameterNames, element_name, tensor_bytes
from specmgr.measure.reference.job import result_slots
from specmgr.model.importers import ImportedModel
from specmgr.model.importers.pt2 import load_programs
from specmgr.model.importers.torch import save_program
from specmgr.model.importers.torch_sharing import held_tensors, share

_HALVES = (torch.float16, torch.bfloat16)
# On most CPUs these take a hundred times as long in 16 bits. A GPU sums them in f32 too.
_PRODUCTS = re.compile(
    r"(add|badd)?b?mm|conv(olution|(_transpose)?\dd)|einsum|linear|matmul|scaled_dot_product_attention"
)


class Model:
    """A `FrameworkModel`."""

    def __init__(self, imported: ImportedModel, weights: Mapping[str, Bytes]) -> None:
        self._programs = load_programs(imported.original, imported.trusted)
        held = {function: held_tensors(program) for function, program in self._programs.items()}
        shared, keys = share(held, imported.state), ParameterNames()
        self._tensors, self._names = shared.tensors, shared.names
        self._state = [name for name in imported.state if name in self._tensors]
        for name, tensor in self._tensors.items():
            if keys[name] in weights:
                self._tensors[name] = _tensor(weights[keys[name]], tensor.dtype, tensor.shape)
            elif name in self._state and tensor.is_meta:
                self._tensors[name] = torch.zeros_like(tensor, device="cpu")

    def run(self, request: Request) -> dict[Slot, Sample]:
        outputs: dict[Slot, Sample] = {}
        tensors = self._initial_tensors()
        for place, call in enumerate(request):
            inputs = self._inputs(call)
            outputs |= result_slots(request, place, self._results(call.function, inputs, tensors))
            for number in (number for number, given in enumerate(call.inputs) if given.updated):
                outputs[Slot("argument", call.function, place, number)] = _sample(inputs[number])
        return outputs | {Slot("global", name): _sample(tensors[name]) for name in self._state}

    def jitter(self, roundoff: float) -> None:
        for name, tensor in self._tensors.items():
            if not tensor.is_meta and tensor.is_floating_point() and is_matrix(tensor.shape):
                changed = jittered(tensor_bytes(tensor), element_name(tensor.dtype), roundoff)
                self._tensors[name] = _tensor(changed, tensor.dtype, tensor.shape)

    def layers(self, function: str) -> dict[str, str]:
        nodes = (node for node in self._programs[function].graph.nodes if node.op == "call_function")
        return {node.name: _described(node) for node in nodes if _is_of_floats(node)}

    def save_returning(self, layers: Sequence[str], call: Call, folder: Path) -> Path:
        graph = self._programs[call.function].graph_module

        def arguments(inputs: Sequence[Any]) -> Iterator[Any]:
            return self._arguments(call.function, inputs, self._initial_tensors())

        class Layers(torch.nn.Module):  # type: ignore[misc, unused-ignore]
            def forward(self, *inputs: Any) -> list[Any]:
                interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
                interpreter.run(*arguments(inputs))
                values = {node.name: value for node, value in interpreter.env.items()}
                return [values[name].clone() for name in layers]

        with torch.no_grad():
            program = torch.export.export(Layers(), tuple(self._inputs(call)))
        save_program({call.function: program}, None, None, path := folder / "layers.pt2")
        return path

    def _initial_tensors(self) -> dict[str, Any]:
        """Return the weights, and a copy of the state for calls to update."""
        return self._tensors | {name: self._tensors[name].detach().clone() for name in self._state}

    def _results(self, function: str, inputs: Sequence[Any], tensors: Mapping[str, Any]) -> list[Sample]:
        """Run a program, which updates its inputs and `tensors` in place."""
        signature = (program := self._programs[function]).graph_signature
        arguments = list(self._arguments(function, inputs, tensors))
        results = _Interpreter(program.graph_module).run(*arguments)
        samples, updates = [], {}
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT and not isinstance(result, str | None):
                samples.append(_sample(torch.as_tensor(result)))
            elif spec.target is not None:  # A program that was saved as functional returns its updates.
                updates[spec.target] = result.clone()
        for spec, argument in zip(signature.input_specs, arguments, strict=True):
            if (name := spec.target or spec.arg.name) in updates:
                argument.copy_(updates[name])
        return samples

    def _inputs(self, call: Call) -> list[Any]:
        """Return the tensors and sizes that the imported function takes. Other arguments are constants by now."""
        program = self._programs[call.function]
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        specs = (spec for spec in program.graph_signature.input_specs if _is_argument(spec))
        return [
            np.asarray(given.data).item()
            if given.shape is None
            else _tensor(np.asarray(given.data).view(np.uint8), values[spec.arg.name].dtype, given.shape)
            for spec, given in zip(specs, call.inputs, strict=True)
        ]

    def _arguments(self, function: str, inputs: Sequence[Any], tensors: Mapping[str, Any]) -> Iterator[Any]:
        program, names, rest = self._programs[function], self._names[function], iter(inputs)
        for spec in program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                yield next(rest) if _is_argument(spec) else spec.arg.value
            else:
                yield tensors[names[spec.target]] if spec.target in names else program.constants[spec.target]


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc, unused-ignore]
    """Runs a graph for inference, with its products of 16-bit floats in f32."""

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            return super().run(*arguments, **keywords)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        tensors = (leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor))
        narrow = next((tensor.dtype for tensor in tensors), None)
        if narrow not in _HALVES or not _PRODUCTS.fullmatch(target.__name__.partition(".")[0]):
            return target(*args, **kwargs)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in _HALVES else tensor, (args, kwargs)
        )
        return target(*args, **kwargs).to(narrow)


def _is_argument(spec: Any) -> bool:
    return spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument | SymIntArgument)


def _is_of_floats(node: Any) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and bool(value.is_floating_point())


def _described(node: Any) -> str:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    op = str(node.target).removesuffix(".default")
    return f"{op} in {modules[-1]}" if modules else f"{op}, which is the graph's node {node.name}"


def _tensor(data: Bytes, dtype: Any, shape: Sequence[int]) -> Any:
    return torch.tensor(data).view(dtype).reshape(tuple(shape))


def _sample(tensor: Any) -> Sample:
    picked = tensor.reshape(-1)[:: stride(tensor.numel())].clone()  # A later call may update the tensor.
    is_narrow = picked.is_floating_point() and picked.element_size() < 4
    return Sample.from_picked(tensor.numel(), (picked.float() if is_narrow else picked).numpy(force=True))
