"""The reference for a PyTorch model: its exported graph, run by PyTorch on the CPU."""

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
from specmgr.model.importers.pt2 import load_program

_HALVES = (torch.float16, torch.bfloat16)
# On most CPUs these take a hundred times as long in 16 bits. A GPU sums them in f32 too.
_PRODUCTS = re.compile(
    r"(add|badd)?b?mm|conv(olution|(_transpose)?\dd)|einsum|linear|matmul|scaled_dot_product_attention"
)


class Model:
    """A `FrameworkModel`."""

    def __init__(self, imported: ImportedModel, weights: Mapping[str, Bytes]) -> None:
        self._program = program = load_program(imported.original, imported.trusted)
        self._tensors = {**program.state_dict, **program.constants}
        keys = ParameterNames()
        # Tied weights are one tensor, whose key is that of its first name.
        given = {
            id(tensor): weights[keys[name]] for name, tensor in self._tensors.items() if keys[name] in weights
        }
        for name, tensor in self._tensors.items():
            if id(tensor) in given:
                self._tensors[name] = _tensor(given[id(tensor)], tensor.dtype, tensor.shape)

    def run(self, request: Request) -> dict[Slot, Sample]:
        outputs: dict[Slot, Sample] = {}
        for place, call in enumerate(request):
            outputs |= result_slots(request, place, self._results(call))
        return outputs

    def _results(self, call: Call) -> list[Sample]:
        specs = self._program.graph_signature.output_specs
        results = _Interpreter(self._program.graph_module).run(*self._arguments(self._inputs(call)))
        own = (
            result for spec, result in zip(specs, results, strict=True) if spec.kind == OutputKind.USER_OUTPUT
        )
        return [_sample(torch.as_tensor(result)) for result in own if result is not None]

    def jitter(self, roundoff: float) -> None:
        for name, tensor in self._tensors.items():
            has_data = isinstance(tensor, torch.Tensor) and not tensor.is_meta
            if has_data and tensor.is_floating_point() and is_matrix(tensor.shape):
                changed = jittered(tensor_bytes(tensor), element_name(tensor.dtype), roundoff)
                self._tensors[name] = _tensor(changed, tensor.dtype, tensor.shape)

    def layers(self) -> dict[str, str]:
        nodes = (node for node in self._program.graph.nodes if node.op == "call_function")
        return {node.name: _described(node) for node in nodes if _is_of_floats(node)}

    def save_returning(self, layers: Sequence[str], call: Call, folder: Path) -> Path:
        graph, arguments = self._program.graph_module, self._arguments

        class Layers(torch.nn.Module):  # type: ignore[misc, unused-ignore]
            def forward(self, *inputs: Any) -> list[Any]:
                interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
                interpreter.run(*arguments(inputs))
                values = {node.name: value for node, value in interpreter.env.items()}
                return [values[name].clone() for name in layers]

        with torch.no_grad():
            program = torch.export.export(Layers(), tuple(self._inputs(call)))
        torch.export.save(program, path := folder / "layers.pt2")
        return path

    def _inputs(self, call: Call) -> list[Any]:
        """Return the tensors and sizes that the imported function takes. Other arguments are constants by now."""
        values = {node.name: node.meta.get("val") for node in self._program.graph.nodes}
        specs = (spec for spec in self._program.graph_signature.input_specs if _is_argument(spec))
        return [
            np.asarray(given.data).item()
            if given.shape is None
            else _tensor(np.asarray(given.data).view(np.uint8), values[spec.arg.name].dtype, given.shape)
            for spec, given in zip(specs, call.inputs, strict=True)
        ]

    def _arguments(self, inputs: Sequence[Any]) -> Iterator[Any]:
        rest = iter(inputs)
        for spec in self._program.graph_signature.input_specs:
            if spec.kind != InputKind.USER_INPUT:
                yield self._tensors[spec.target]
            else:
                yield next(rest) if _is_argument(spec) else spec.arg.value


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
    picked = tensor.reshape(-1)[:: stride(tensor.numel())]
    is_narrow = picked.is_floating_point() and picked.element_size() < 4
    return Sample.from_picked(tensor.numel(), (picked.float() if is_narrow else picked).numpy(force=True))
