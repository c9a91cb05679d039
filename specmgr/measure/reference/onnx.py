"""The reference for an ONNX model: the user's own file, run by ONNX Runtime on the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from specmgr.core.agreement import Sample, is_matrix, jittered
from specmgr.core.calls import Call, Request, Slot
from specmgr.devices.base import Bytes
from specmgr.iree.importers import FEWEST_ELEMENTS, ParameterNames
from specmgr.measure.reference.job import result_slots
from specmgr.model.importers import ImportedModel
from specmgr.model.importers.onnx import gather_weights
from specmgr.model.importers.onnx_graph import graphs

_FLOATS = {
    onnx.TensorProto.FLOAT16: "f16",
    onnx.TensorProto.FLOAT: "f32",
    onnx.TensorProto.DOUBLE: "f64",
}
_ONLY_ERRORS = 3


class Model:
    """A `FrameworkModel`. Its weights are kept apart from its graph, since protobuf holds at most 2 GB."""

    def __init__(self, imported: ImportedModel, weights: Mapping[str, Bytes]) -> None:
        self._model = onnx.load(imported.original, format="protobuf")
        graph, keys = self._model.graph, ParameterNames()
        gather_weights(graph)
        for tensor in (tensor for tensor in graph.initializer if keys[tensor.name] in weights):
            values = weights[keys[tensor.name]].view(helper.tensor_dtype_to_np_dtype(tensor.data_type))
            tensor.CopyFrom(numpy_helper.from_array(values.reshape(tuple(tensor.dims)), tensor.name))
        own = {tensor.name for tensor in graph.initializer}
        self._arguments = {value.name: _dtype(value) for value in graph.input if value.name not in own}
        _widen_bf16(graph)
        self._elements = {tensor.name: _FLOATS.get(tensor.data_type, "") for tensor in graph.initializer}
        self._weights: dict[str, NDArray[Any]] = {}
        used = {name for inner in graphs(graph) for node in inner.node for name in node.input}
        for tensor in (
            tensor for tensor in graph.initializer if tensor.name in used and is_matrix(tensor.dims)
        ):
            if (
                values := numpy_helper.to_array(tensor)
            ).size >= FEWEST_ELEMENTS and values.dtype.kind in "fiu":
                self._weights[tensor.name] = values
                tensor.CopyFrom(_placeholder(tensor))
        self._session = self._open(seed=1)

    def run(self, request: Request) -> dict[Slot, Sample]:
        outputs: dict[Slot, Sample] = {}
        for place, call in enumerate(request):
            outputs |= result_slots(request, place, self._results(call))
        return outputs

    def _results(self, call: Call) -> list[Sample]:
        types = {value.name: _dtype(value) for value in self._model.graph.input}
        feeds = {
            name: np.asarray(given.data).view(kind).reshape(given.shape or ()).astype(types[name])
            for (name, kind), given in zip(self._arguments.items(), call.inputs, strict=True)
        }
        return [Sample.of(np.asarray(result)) for result in self._session.run(None, feeds)]

    def jitter(self, roundoff: float) -> None:
        """A quantized matrix has no bit to spare, so the scales of a quantized model are changed in its place."""
        del self._session
        self._weights = {
            name: jittered(own, self._elements[name], roundoff) for name, own in self._weights.items()
        }
        graph = self._model.graph
        if any("Quantize" in node.op_type for node in graph.node):
            for tensor in (tensor for tensor in graph.initializer if not tensor.dims):
                values = jittered(numpy_helper.to_array(tensor), self._elements[tensor.name], roundoff)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        self._session = self._open(seed=2)

    def layers(self, function: str) -> dict[str, str]:
        floats, nodes = self._floats(), self._model.graph.node
        own = ((name, node) for node in nodes if node.op_type != "Constant" for name in node.output)
        return {
            name: f"onnx.{node.op_type} in the node {node.name or name}"
            for name, node in own
            if name in floats
        }

    def save_returning(self, layers: Sequence[str], call: Call, folder: Path) -> Path:
        floats, model = self._floats(), onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.output[:]
        model.graph.output.extend(floats[name] for name in layers)
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in self._weights):
            tensor.CopyFrom(numpy_helper.from_array(self._weights[tensor.name], tensor.name))
        onnx.save(model, path := folder / "layers.onnx", save_as_external_data=True)
        return path

    def _floats(self) -> dict[str, Any]:
        graph = onnx.shape_inference.infer_shapes(self._model, data_prop=True).graph
        typed = (
            value for value in (*graph.value_info, *graph.output) if value.type.tensor_type.HasField("shape")
        )
        return {value.name: value for value in typed if value.type.tensor_type.elem_type in _FLOATS}

    def _open(self, seed: int) -> Any:
        onnxruntime.set_seed(seed)  # The two runs of a model that draws random values have to differ.
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_ERRORS
        # Its fused kernels approximate, and on many CPUs those for integers saturate.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._values = [onnxruntime.OrtValue.ortvalue_from_numpy(own) for own in self._weights.values()]
        if self._values:
            options.add_external_initializers(list(self._weights), self._values)
        return onnxruntime.InferenceSession(
            self._model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


def _widen_bf16(main: Any) -> None:
    """Make a graph compute in f32 wherever it has bf16, for which ONNX Runtime has few kernels on the CPU."""
    narrow, wide = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    for graph in graphs(main):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == narrow:
                tensor.CopyFrom(
                    numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f4"), tensor.name)
                )
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == narrow:
                attribute.i = wide
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == narrow:
                value.type.tensor_type.elem_type = wide


def _dtype(value: Any) -> Any:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _placeholder(tensor: Any) -> Any:
    """Return a tensor whose data is given to the session. ONNX Runtime wants it to name a file all the same."""
    empty = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    empty.data_location = onnx.TensorProto.EXTERNAL
    empty.external_data.add(key="location", value="weights")
    return empty
