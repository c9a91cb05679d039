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
from specmgr.core.calls import Call
from specmgr.devices.base import Bytes
from specmgr.iree.importers import FEWEST_ELEMENTS, ParameterNames
from specmgr.model.importers import ImportedModel

_FLOATS = {
    onnx.TensorProto.FLOAT16: "f16",
    onnx.TensorProto.FLOAT: "f32",
    onnx.TensorProto.DOUBLE: "f64",
    onnx.TensorProto.BFLOAT16: "bf16",
}
_ONLY_ERRORS = 3


class Model:
    """A `FrameworkModel`. Its weights are kept apart from its graph, since protobuf holds at most 2 GB."""

    def __init__(self, imported: ImportedModel, weights: Mapping[str, Bytes]) -> None:
        self._path = imported.original
        self._model = onnx.load(self._path, format="protobuf")
        graph, keys = self._model.graph, ParameterNames()
        self._weights: dict[str, NDArray[Any]] = {}
        self._elements = {tensor.name: _FLOATS.get(tensor.data_type, "") for tensor in graph.initializer}
        self._arguments = [value for value in graph.input if value.name not in self._elements]
        for tensor in graph.initializer:
            values = numpy_helper.to_array(tensor)
            if keys[tensor.name] in weights:
                values = weights[keys[tensor.name]].view(values.dtype).reshape(values.shape)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            if values.size >= FEWEST_ELEMENTS and values.dtype.kind in "fiu" and is_matrix(values.shape):
                self._weights[tensor.name] = values
                tensor.CopyFrom(_placeholder(tensor))
        self._session = self._open()

    def run(self, call: Call) -> list[Sample]:
        feeds = {
            value.name: np.asarray(given.data).view(_dtype(value)).reshape(given.shape or ())
            for value, given in zip(self._arguments, call.inputs, strict=True)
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
        self._session = self._open()

    def layers(self) -> dict[str, str]:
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

    def _open(self) -> Any:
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


def _dtype(value: Any) -> Any:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _placeholder(tensor: Any) -> Any:
    """Return a tensor whose data is given to the session. ONNX Runtime wants it to name a file all the same."""
    empty = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    empty.data_location = onnx.TensorProto.EXTERNAL
    empty.external_data.add(key="location", value="weights")
    return empty
