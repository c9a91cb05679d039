"""Drive IREE's importers for ONNX and for PyTorch's FX graphs, so that weights become named parameters.

Each importer needs its framework's package, so it is imported only when it is used.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from specmgr.core.errors import CompileError
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import file_position, find_ops, ir, layer_name, quoted, walk

SCOPE = "model"
FEWEST_ELEMENTS = 100
"""A smaller tensor stays in the MLIR, where the compiler can read it as a shape, an axis or a scale."""

_OPAQUE_OP = "torch.operator"
_FRAME = re.compile(r'File "([^"]+)", line (\d+),')
_NAMES_OPERAND = re.compile(r"'(torch\.constant|torch\.prim|torch\.vtensor|torch_c)\.")


@dataclass(frozen=True)
class Place:
    """Where an op is in a framework's model."""

    layer: str = ""
    stack_trace: str = ""
    """The calls that led to the op, as Python prints them."""

    def location(self, context: Any) -> Any:
        calls = reversed(_FRAME.findall(self.stack_trace))
        frames = [ir.Location.file(file, int(line), 0, context=context) for file, line in calls]
        location = frames[0] if frames else ir.Location.unknown(context)
        if len(frames) > 1:
            location = ir.Location.callsite(location, frames[1:], context=context)
        return ir.Location.name(self.layer, location, context=context) if self.layer else location


@dataclass(frozen=True)
class Rejection:
    """An op that IREE cannot import."""

    op: str
    """Its name, like `onnx.Conv` or `aten.conv2d`. It is empty where IREE does not say."""
    layer: str = ""
    source: str = ""
    """Its line of Python, as `file:line`."""
    reason: str = ""

    @classmethod
    def at(cls, op: str, location: Any, reason: str = "") -> Self:
        file, line, _ = file_position(location)
        return cls(op, layer_name(location), f"{file}:{line}" if file else "", reason)

    @property
    def described(self) -> str:
        """The op's name and its place in the model, or a blank if the op is not known."""
        layer = f" in the layer {self.layer}" if self.layer else ""
        return self.op and self.op + layer + (f" at {self.source}" if self.source else "")


class ParameterNames(dict[str, str]):
    """Gives each weight a key of its own. IREE prints keys with no escapes, so they have only plain characters."""

    def __missing__(self, name: str) -> str:
        key, taken = re.sub(r"[^\w./-]", "_", name, flags=re.ASCII), set(self.values())
        while key in taken:
            key += "_"
        return self.setdefault(name, key)


def import_onnx(
    model: Any, weights: Collection[str], places: Mapping[str, Place]
) -> tuple[Any, ParameterNames]:
    """Import a model whose shapes are inferred.

    `weights` names the initializers that become parameters, whose data is not read. `places` is by node name.
    """
    from iree.compiler.extras.onnx_importer import ModelInfo, NodeImporter
    from iree.compiler.tools.import_onnx import importer_externalization_overrides as overrides

    info, keys = ModelInfo(model), ParameterNames()
    module = info.create_module(ir.Context()).operation
    settings = overrides.ParamData(None, 0, SCOPE, "", "", None)
    importer = overrides.IREENodeImporter.define_function(info.main_graph, module, settings)
    as_parameter, as_op = importer.import_initializer, importer.import_node

    def import_initializer(tensor: Any, name: str | None = None) -> Any:
        if (name or tensor.name) in weights:
            return as_parameter(tensor, name)
        return NodeImporter.import_initializer(importer, tensor, name)

    def import_node(node: Any) -> None:
        try:
            as_op(node)
        except Exception as error:
            raise _failed_at(onnx_op_name(node), places.get(node.name, Place()), module, error) from error

    importer.import_initializer, importer.import_node = import_initializer, import_node
    importer.sanitize_name = keys.__getitem__  # IREE's own gives `a:0` and `a_0` the same key.
    importer.import_all()
    # IREE also puts the names of graphs and of constants in locations, where they would pass for layers.
    for op in walk(module):
        op.location = places.get(layer_name(op.location), Place()).location(module.context)
    return module, keys


def onnx_op_name(node: Any) -> str:
    return f"{node.domain or 'onnx'}.{node.op_type}"


def _failed_at(op: str, place: Place, module: Any, error: Exception) -> RuntimeError:
    """Put the op and its place before what an importer raised, which has neither."""
    return RuntimeError(f"the op {Rejection.at(op, place.location(module.context)).described}: {error}")


def import_fx(program: Any, tensors: Mapping[str, Any]) -> tuple[Any, ParameterNames]:
    """Import a functional `ExportedProgram`. `tensors` are its parameters, buffers and constants, by name."""
    from iree.compiler.extras.fx_importer import ContextCache, FxImporter, FxImporterHooks

    # Tied weights are one tensor under several names, and become one parameter.
    names, keys = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}, ParameterNames()

    class Hooks(FxImporterHooks):  # type: ignore[misc]
        def resolve_literal(self, graph: Any, literal: Any, info: Any = None) -> Any:
            # A buffer of booleans comes here as a copy in bytes.
            name = names.get(id(literal)) or (info and info.input_spec.target)
            if not name or (literal.numel() < FEWEST_ELEMENTS and not literal.is_meta):
                return _narrow_constant(graph, literal)
            element = ir.Type.parse(element_name(literal.dtype))
            stored = ir.RankedTensorType.get(list(literal.shape), element)
            loaded = _load_parameter(importer.module, stored, declared=name in keys, key=keys[name])
            kind = graph._cc.tensor_to_vtensor_type(literal)
            return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [loaded]).result

    class Locations(ContextCache):  # type: ignore[misc]
        latest: Any = None

        def get_node_location(self, node: Any) -> Any:
            self.latest = node
            return _fx_place(node).location(importer.module.context)

    importer = FxImporter(context=ir.Context(), hooks=Hooks())
    importer._cc = Locations(importer.module.context, py_attr_tracker=importer._py_attr_tracker)
    try:
        importer.import_program(program, import_symbolic_shape_expressions=True)
    except Exception as error:
        if (node := importer._cc.latest) is None or node.op != "call_function":
            raise
        raise _failed_at(
            str(node.target).removesuffix(".default"), _fx_place(node), importer.module, error
        ) from error
    return importer.module.operation, keys


def _narrow_constant(graph: Any, tensor: Any) -> Any:
    """Make a constant of a bf16 or an 8-bit float tensor. Return None for any other, which IREE's importer takes.

    That importer would make a resource, and IREE fails on one where it emulates the type with f32.
    """
    element = element_name(tensor.dtype) if hasattr(tensor, "dtype") else ""
    if not element.startswith(("bf16", "f8")) or tensor.numel() < 2:
        return None
    kind = ir.RankedTensorType.get(list(tensor.shape), ir.Type.parse(element))
    value = ir.Attribute.parse(f'dense<"0x{tensor_bytes(tensor).tobytes().hex()}"> : {kind}')
    result = graph._cc.tensor_to_vtensor_type(tensor)
    return ir.Operation.create("torch.vtensor.literal", [result], attributes={"value": value}).result


def tensor_bytes(tensor: Any) -> Any:
    """Return the data of a PyTorch tensor as an array of bytes, in row-major order."""
    import torch

    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _fx_place(node: Any) -> Place:
    """Name a node's layer by the path and the class of its innermost module. The root module has no path."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path, kind = modules[-1] if modules else ("", "")
    return Place(f"{path} ({str(kind).rpartition('.')[2]})" if path else "", node.stack_trace or "")


def element_name(dtype: Any) -> str:
    """Return the MLIR element type that a PyTorch type has in a compiled function, where integers have no sign."""
    from iree.compiler.extras.fx_importer import TORCH_DTYPE_TO_MLIR_TYPE_ASM

    return re.sub(r"^[su]i", "i", TORCH_DTYPE_TO_MLIR_TYPE_ASM[dtype])


def _load_parameter(module: Any, kind: Any, *, declared: bool, key: str) -> Any:
    from iree.compiler.dialects import util

    symbol = f"{SCOPE}.{key}"
    if not declared:
        value = ir.Attribute.parse(f"#flow.parameter.named<{quoted(SCOPE)}::{quoted(key)}> : {kind}")
        with ir.InsertionPoint.at_block_begin(module.body):
            util.GlobalOp(symbol, ir.TypeAttr.get(kind), sym_visibility="private", initial_value=value)
    return util.GlobalLoadOp(kind, symbol).result


def module_text(module: Any) -> str:
    """Print a module with its locations, which name the ONNX node or the line of Python that each op came from."""
    return str(module.get_asm(enable_debug_info=True))


def opaque_ops(module: Any) -> set[str]:
    """Name the framework's ops for which IREE has no op of its own."""
    return {_framework_name(op) for op in find_ops(module, _OPAQUE_OP)}


def rejected_op(compiler: Compiler, module: Any) -> Rejection | None:
    """Take a copy of a module through IREE's input conversion. If that fails, return the op at fault and why."""
    # A diagnostic has only a location, so each op's line is its number for the time being.
    ops = [(op, op.location) for op in walk(module)]
    for number, (op, _) in enumerate(ops):
        op.location = ir.Location.file("op", number, 0, context=module.context)
    text = module_text(module)
    for op, location in ops:
        op.location = location
    copy = None
    try:
        compiler.run(copy := compiler.parse(text), stop="abi")
    except CompileError as error:
        reason = error.first.message.partition("\n")[0]
        number = error.first.line if error.first.file == "op" else 0
        if copy is not None and _NAMES_OPERAND.search(reason):
            # If an op has no lowering at all, IREE stops at the first of its operands that is left over.
            left = (
                op for op in walk(copy) if op.name.startswith(("torch.aten.", "torch.prims.", _OPAQUE_OP))
            )
            number = next((file_position(op.location)[1] for op in left if _gives_tensor(op)), number)
        op, location = ops[number]
        name = "" if op.name.startswith(("builtin.", "func.")) else _framework_name(op)
        # MLIR's diagnostics have no codes. This one says no more than the op's name does.
        reason = "" if name and reason.startswith("failed to legalize") else reason
        return Rejection.at(name, location, reason)
    return None


def _gives_tensor(op: Any) -> bool:
    return any(str(result.type).startswith(("!torch.vtensor", "!torch.tensor")) for result in op.results)


def _framework_name(op: Any) -> str:
    return str(op.attributes["name"].value if op.name == _OPAQUE_OP else op.name).removeprefix("torch.")


def write_archive(path: Path, weights: Mapping[str, Any]) -> None:
    """Write a parameter archive of buffers, by key."""
    from iree.runtime import save_archive_file

    save_archive_file(dict(weights), path)
