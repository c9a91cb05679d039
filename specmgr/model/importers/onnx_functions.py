"""Replace an ONNX op by the function of simpler ops that the standard defines it as."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from specmgr.iree.importers import FEWEST_ELEMENTS
from specmgr.model.importers.onnx_graph import graphs, nodes, remove

_DOMAIN = "specmgr"
_STANDARD = ("", "ai.onnx")


def expand_op(model: Any, op_type: str) -> Any:
    """Return a copy of a model with each node of this op expanded, or None if ONNX defines none of them.

    The model's shapes are inferred, and so are the copy's. The new nodes have the name of the one they replace.
    """
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD), 0)
    if not onnx.defs.has(op_type, opset):
        return None
    copy, schema = onnx.ModelProto(), onnx.defs.get_schema(op_type, opset)
    copy.CopyFrom(model)
    types, expanded = _types(copy.graph), set()
    for node in nodes(copy.graph):
        node.doc_string = node.name  # The inliner changes names, and keeps this.
        if (
            node.op_type == op_type
            and node.domain in _STANDARD
            and (function := _function(schema, opset, node, types))
        ):
            for inner in nodes(function):
                inner.doc_string = node.name
            node.domain = function.domain = _DOMAIN
            node.op_type = function.name = f"{op_type}{len(copy.functions)}"
            del function.opset_import[:]
            function.opset_import.extend(model.opset_import)
            copy.functions.append(function)
            expanded.add(node.name)
    if not expanded:
        return None
    copy.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    copy = onnx.inliner.inline_local_functions(copy)
    remove(copy.opset_import, [entry for entry in copy.opset_import if entry.domain == _DOMAIN])
    for node in nodes(copy.graph):
        node.name = node.doc_string
    while True:
        copy = onnx.shape_inference.infer_shapes(copy, data_prop=True)
        if not _fold_constants(copy, expanded, opset):
            return copy


def _function(schema: Any, opset: int, node: Any, types: Mapping[str, Any]) -> Any:
    """Return the function that stands for a node, or None. It may depend on the node's attributes and types."""
    versions = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    if (version := max((version for version in versions if version <= opset), default=None)) is None:
        return None
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        inputs = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), inputs
        )
    function = onnx.FunctionProto.FromString(data)
    stated = {attribute.name for attribute in node.attribute}
    defaults = (
        attribute.default_value for name, attribute in schema.attributes.items() if name not in stated
    )
    node.attribute.extend(default for default in defaults if default.name)
    return function if function.node else None


def _types(main: Any) -> dict[str, Any]:
    types: dict[str, Any] = {}
    for graph in graphs(main):
        types |= {
            one.name: helper.make_tensor_type_proto(one.data_type, one.dims) for one in graph.initializer
        }
        types |= {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
    return types


def _fold_constants(model: Any, names: set[str], opset: int) -> bool:
    """Make a `Constant` of each node with one of these names whose result is small and known. Say if there was any.

    A function computes its axes and its shapes from its inputs' shapes, but IREE needs them as constants.
    """
    types, folded = _types(model.graph), False
    for graph in graphs(model.graph):
        known: dict[str, Any] = {}
        for node in graph.node:
            if node.name not in names or (value := _value(node, known, types, opset)) is None:
                continue
            known[node.output[0]] = value
            if node.op_type != "Constant" or node.attribute[0].name != "value":
                tensor = numpy_helper.from_array(value)
                node.CopyFrom(helper.make_node("Constant", [], list(node.output), node.name, value=tensor))
                folded = True
    return folded


def _value(node: Any, known: Mapping[str, Any], types: Mapping[str, Any], opset: int) -> Any:
    """Compute a node's only result, or return None if it is large or is not known before the model runs."""
    if len(node.output) != 1 or node.op_type.startswith(("Random", "Bernoulli")):
        return None
    if node.op_type in ("Shape", "Size"):
        if (shape := _shape(types.get(node.input[0]))) is None:
            return None
        ends = {attribute.name: attribute.i for attribute in node.attribute}
        if -1 in (sizes := shape[ends.get("start") : ends.get("end")]):
            return None
        return np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)
    shape = _shape(types.get(node.output[0]))
    if shape is None or -1 in shape or math.prod(shape) >= FEWEST_ELEMENTS:
        return None
    if all(name in known for name in node.input if name):
        with contextlib.suppress(NotImplementedError):
            feeds = {name: known[name] for name in node.input if name}
            return np.asarray(ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)[0])
    return None


def _shape(kind: Any) -> list[int] | None:
    """Return a type's sizes, with -1 for a dynamic one, or None if its rank is not known."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return [size.dim_value if size.HasField("dim_value") else -1 for size in kind.tensor_type.shape.dim]
