"""The front end for ONNX files. It runs in a worker."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import external_data_helper, numpy_helper

from specmgr.core.signature import Container, Leaf, Signature, Tree
from specmgr.iree.compiler import Compiler
from specmgr.iree.importers import (
    FEWEST_ELEMENTS,
    ParameterNames,
    Place,
    Rejection,
    add_signatures,
    import_onnx,
    module_text,
    onnx_op_name,
    rejected_op,
)
from specmgr.iree.ir.mlir import symbol_name, top_level_ops
from specmgr.model.importers import Conversion, UnusableModelError, brief, unsupported
from specmgr.model.importers.onnx_functions import expand_op
from specmgr.model.importers.onnx_graph import graphs, name_nodes, remove, unused_name, value_names

# A longer list of 64-bit integers is a table of the model's, and not the sizes of anything.
_MOST_SIZES = 2**16
# IREE lowers many ops only in the form that they have from this opset on.
_OLDEST_OPSET = 17


def convert(compiler: Compiler, path: Path, trusted: bool) -> Conversion:
    """Import an ONNX file. Its large tensors become weights that the MLIR loads by name."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise UnusableModelError(f"it is not an ONNX model, or is cut short: {brief(error)}") from error
    if not model.graph.output:
        raise UnusableModelError("it is not an ONNX model, or its graph has no output")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    model.graph.name = model.graph.name or "main"
    gather_weights(model.graph)
    places = name_nodes(model.graph)

    external = [tensor for tensor in _tensors(model.graph) if external_data_helper.uses_external_data(tensor)]
    data_files = {path.parent / external_data_helper.ExternalDataInfo(tensor).location for tensor in external}
    if absent := sorted(file for file in data_files if not file.exists()):
        raise UnusableModelError(f"its weights are in {absent[0]}, which is missing")
    large = [tensor for tensor in model.graph.initializer if _is_weight(tensor)]
    try:
        weights = {tensor.name: _take_data(tensor, path.parent) for tensor in large}
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        has_link = any(map(Path.is_symlink, data_files))
        advice = " Put a copy of that file in the link's place." if has_link else ""
        raise UnusableModelError(f"cannot read its weights: {brief(error)}{advice}") from error

    signature = _signature(model.graph)
    module, keys = _imported(compiler, _prepared(model, large), large, places)
    add_signatures(module, {symbol_name(top_level_ops(module)[-1]): signature})
    by_key = {key: weights[name] for name, key in keys.items()}
    return Conversion(module_text(module), by_key, data_files=sorted(data_files))


def _signature(graph: Any) -> Signature:
    """The arguments keep their names, and the results their order."""

    def leaf(value: Any) -> Leaf:
        kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
        return Leaf(kind.replace("UINT", "ui") if kind.startswith("UINT") else "")

    own, (first, *rest) = {tensor.name for tensor in graph.initializer}, map(leaf, graph.output)
    arguments: dict[str, Tree] = {value.name: Leaf() for value in graph.input if value.name not in own}
    return Signature(arguments, Container("builtins.tuple", [first, *rest]) if rest else first)


def _imported(
    compiler: Compiler, model: Any, emptied: list[Any], places: Mapping[str, Place]
) -> tuple[Any, ParameterNames]:
    """Import a prepared model. An op that IREE lacks is replaced by ONNX's definition of it, if there is one."""
    while True:
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        whole.graph.initializer.extend(emptied)
        module, keys = import_onnx(whole, {tensor.name for tensor in emptied}, places)
        if not (rejected := rejected_op(compiler, module)):
            return module, keys
        if expanded := expand_op(model, rejected.op.removeprefix("onnx.")):
            model = expanded
            continue
        # IREE would blame the op that takes a result of unknown type, and not the one that gives it.
        if untyped := _first_untyped_node(model.graph):
            layer = places.get(untyped.name, Place()).layer
            rejected = Rejection(onnx_op_name(untyped), layer, reason="ONNX cannot infer its result's type")
        raise unsupported(rejected.described, rejected.reason)


def _is_weight(tensor: Any) -> bool:
    """Whether a tensor goes to the archive. A list of sizes, as `Split` takes, has to be a constant for IREE."""
    count = math.prod(tensor.dims)
    may_be_sizes = tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) == 1
    return count > _MOST_SIZES if may_be_sizes else count >= FEWEST_ELEMENTS


def gather_weights(main: Any) -> None:
    """Make every weight an initializer of the main graph, since IREE makes parameters only of those.

    Others are the values of `Constant` nodes, and the initializers of branches and loops.
    """
    taken = value_names(main)
    for graph in list(graphs(main)):
        constants = [node for node in graph.node if node.op_type == "Constant" and node.attribute]
        constants = [node for node in constants if _is_weight(node.attribute[0].t)]
        for node in constants:
            node.attribute[0].t.name = node.output[0]
            graph.initializer.append(node.attribute[0].t)
        remove(graph.node, constants)
        if graph is main:
            continue
        inputs = {value.name for value in graph.input}
        weights = [tensor for tensor in graph.initializer if _is_weight(tensor) and tensor.name not in inputs]
        for tensor in weights:  # Two branches may each have a weight of the same name.
            inner, tensor.name = tensor.name, unused_name(f"{graph.name}/{tensor.name}", taken)
            main.initializer.append(tensor)
            graph.node.insert(0, onnx.helper.make_node("Identity", [tensor.name], [inner]))
        remove(graph.initializer, weights)


def _first_untyped_node(graph: Any) -> Any:
    typed = {value.name for value in (*graph.value_info, *graph.output) if value.type.WhichOneof("value")}
    untyped = {name for node in graph.node for name in node.input if name} - typed
    return next((node for node in graph.node if untyped.intersection(node.output)), None)


def _tensors(main: Any) -> Iterator[Any]:
    for graph in graphs(main):
        yield from graph.initializer
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors)


def _take_data(tensor: Any, folder: Path) -> bytes:
    """Return a tensor's bytes, and leave it with only its name and its type."""
    loaded = onnx.TensorProto()  # Protobuf frees memory only with the whole message, so this one is apart.
    loaded.CopyFrom(tensor)
    if external_data_helper.uses_external_data(loaded):
        external_data_helper.load_external_data_for_tensor(loaded, str(folder))
        loaded.data_location = onnx.TensorProto.DEFAULT
    values = numpy_helper.to_array(loaded)  # This also checks that there is as much data as the shape needs.
    tensor.CopyFrom(onnx.TensorProto(name=loaded.name, dims=loaded.dims, data_type=loaded.data_type))
    return bytes(loaded.raw_data or numpy_helper.from_array(values).raw_data)


def _prepared(model: Any, emptied: list[Any]) -> Any:
    """Raise an old opset, and infer shapes.

    Both steps serialize the model, which protobuf limits to 2 GB. So the weights become inputs.
    """
    graph = model.graph
    remove(graph.initializer, emptied)
    declared = {value.name for value in graph.input}
    graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in emptied
        if tensor.name not in declared
    )
    if any(opset.domain in ("", "ai.onnx") and opset.version < _OLDEST_OPSET for opset in model.opset_import):
        # ONNX cannot convert every op. IREE may take the model as it is, and otherwise names the op.
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)
