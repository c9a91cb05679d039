"""Drive IREE's importers for ONNX and for PyTorch's FX graphs, so that weights become named parameters.

Each importer needs its framework's package, so it is imported only when it is used.
"""

import contextlib
import ctypes
import functools
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from specmgr.core.calls import SCOPE
from specmgr.core.errors import CompileError
from specmgr.core.signature import SIGNATURE, Signature
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import file_position, find_ops, ir, layer_name, quoted, symbol_name, walk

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


def import_fx(
    programs: Mapping[str, Any],
    tensors: Mapping[str, Any],
    names: Mapping[str, Mapping[str, str]],
    state: Collection[str],
) -> tuple[Any, ParameterNames]:
    """Import functional `ExportedProgram`s as the functions of one module.

    `names` says, for each function, which of `tensors` its program's buffers are. Those in `state` become
    mutable globals of the same names, and the others become parameters or constants.
    """
    from iree.compiler.extras.fx_importer import ContextCache, FxImporter, FxImporterHooks

    _allow_any_sizes()

    class Hooks(FxImporterHooks):  # type: ignore[misc]
        function = ""
        graph: Any = None

        def resolve_input(self, graph: Any, value: Any, info: Any) -> Any:
            name = names[self.function].get(info.input_spec.target)
            if name is None or not (name in state or value.numel() >= FEWEST_ELEMENTS or value.is_meta):
                return None
            return _from_builtin(variables.load(name), graph._cc.tensor_to_vtensor_type(value))

        def resolve_literal(self, graph: Any, literal: Any, info: Any = None) -> Any:
            return _narrow_constant(graph, literal)

        def store_produced_value(self, graph: Any, *_: Any) -> None:
            # A store here could come before a load of the old value, and is made for only one buffer of a value.
            self.graph = graph

    class Locations(ContextCache):  # type: ignore[misc]
        latest: Any = None

        def get_node_location(self, node: Any) -> Any:
            self.latest = node
            return _fx_place(node).location(importer.module.context)

    importer = FxImporter(context=ir.Context(), hooks=(hooks := Hooks()))
    variables = _Globals(importer.module, tensors, state)
    for hooks.function, program in programs.items():
        importer._cc = Locations(importer.module.context, py_attr_tracker=importer._py_attr_tracker)
        try:
            function = importer.import_program(
                program, func_name=hooks.function, import_symbolic_shape_expressions=True
            )
        except Exception as error:
            if (node := importer._cc.latest) is None or node.op != "call_function":
                raise
            op = str(node.target).removesuffix(".default")
            raise _failed_at(op, _fx_place(node), importer.module, error) from error
        nodes, operations = {node.name: node for node in program.graph.nodes}, function.entry_block.operations
        with ir.InsertionPoint(operations[len(operations) - 1]), function.location:
            for output in program.graph_signature.output_specs:
                if output.kind.name == "BUFFER_MUTATION":
                    variables.store(output.target, hooks.graph.resolve_node_value(nodes[output.arg.name]))
    own_lowerings = {
        "aten.index_copy": _scatter_rows,
        "aten.alias_copy": _keep_copy,
        "constant.float": _round_scalar,
    }
    for op in walk(module := importer.module.operation):
        if op.name.startswith("torch.") and (lower := own_lowerings.get(_framework_name(op))):
            lower(op)
    return module, variables.keys


@functools.cache
def _allow_any_sizes() -> None:
    """Have IREE's importer state no bounds for a size that is not affine, such as a stride's quotient, and not fail."""
    from iree.compiler.extras.fx_importer import GraphNodeImporter

    bind = GraphNodeImporter._create_bind_symbolic_shape_ops

    def bind_if_affine(*arguments: Any) -> None:
        with contextlib.suppress(NotImplementedError):
            bind(*arguments)

    GraphNodeImporter._create_bind_symbolic_shape_ops = bind_if_affine


class _Globals:
    """Declares the global of a weight or of state when a function first uses it."""

    def __init__(self, module: Any, tensors: Mapping[str, Any], state: Collection[str]) -> None:
        self.keys = ParameterNames()
        self._module, self._tensors, self._state = module, tensors, state
        self._symbols: dict[str, str] = {}

    def load(self, name: str) -> Any:
        from iree.compiler.dialects import util

        return util.GlobalLoadOp(self._type(name), self._symbol(name)).result

    def store(self, name: str, value: Any) -> None:
        from iree.compiler.dialects import util

        util.GlobalStoreOp(_to_builtin(value), self._symbol(name))

    def _type(self, name: str) -> Any:
        tensor = self._tensors[name]
        return ir.RankedTensorType.get(list(tensor.shape), ir.Type.parse(element_name(tensor.dtype)))

    def _symbol(self, name: str) -> str:
        from iree.compiler.dialects import util

        if name in self._symbols:
            return self._symbols[name]
        tensor, kind, is_state = self._tensors[name], self._type(name), name in self._state
        if is_state and (tensor.is_meta or is_uniform(tensor)):
            value = f"dense<{_first_element(tensor)}>"
        else:
            value = f"#flow.parameter.named<{quoted(SCOPE)}::{quoted(self.keys[name])}>"
        symbol = name if is_state else f"{SCOPE}.{self.keys[name]}"
        while not is_state and symbol in self._state:
            symbol += "$"
        initial = ir.Attribute.parse(f"{value} : {kind}")
        is_copied = is_state and not isinstance(initial, ir.DenseElementsAttr)
        with ir.InsertionPoint.at_block_begin(self._module.body):
            util.GlobalOp(
                symbol,
                ir.TypeAttr.get(kind),
                sym_visibility="private",
                is_mutable=is_state,
                initial_value=None if is_copied else initial,
            )
            if is_copied:
                _start_with_copy(symbol, initial, kind)
        return self._symbols.setdefault(name, symbol)


def _start_with_copy(symbol: str, parameter: Any, kind: Any) -> None:
    """Initialize a global. On the CPU, IREE would update the parameter itself, whose file is mapped read-only."""
    from iree.compiler.dialects import util

    initializer = util.InitializerOp(ir.TypeAttr.get(ir.FunctionType.get([], [])))
    with ir.InsertionPoint(initializer.body.blocks.append()):
        copy = _value("flow.tensor.clone", kind, _value("flow.tensor.constant", kind, value=parameter))
        util.GlobalStoreOp(copy, symbol)
        util.ReturnOp([])


def is_uniform(tensor: Any) -> bool:
    """Whether all elements of a PyTorch tensor have the same bits."""
    data, width = tensor_bytes(tensor), tensor.element_size()
    return all((part[width:] == part[:-width]).all() for part in (data[:256], data))


def _first_element(tensor: Any) -> str:
    """Spell a tensor's first element for a dense attribute. A tensor with no data gives a zero."""
    width = tensor.element_size()
    data = bytes(width) if tensor.is_meta or not tensor.numel() else tensor_bytes(tensor)[:width].tobytes()
    if element_name(tensor.dtype) == "i1":
        return "true" if any(data) else "false"
    return f'"0x{data.hex()}"'


def _from_builtin(value: Any, kind: Any) -> Any:
    return _value("torch_c.from_builtin_tensor", kind, value)


def _to_builtin(value: Any) -> Any:
    found = re.fullmatch(r"!torch\.vtensor<\[(.*)\],(?:[su](?=i))?(.*)>", str(value.type))
    assert found, value.type
    kind = ir.Type.parse(f"tensor<{'x'.join([*filter(None, found[1].split(',')), found[2]])}>")
    return _value("torch_c.to_builtin_tensor", kind, value)


def _scatter_rows(op: Any) -> None:
    """Replace an `index_copy` of a matrix's rows, which IREE cannot import, by IREE's own scatter.

    PyTorch leaves the result open where an index repeats, so the rows may be written in parallel.
    """
    with ir.InsertionPoint(op), op.location:
        target, index, rows = (_to_builtin(op.operands[number]) for number in (0, 2, 3))
        attributes = {"dimension_map": ir.DenseI64ArrayAttr.get([0]), "unique_indices": ir.BoolAttr.get(True)}
        scatter = ir.Operation.create(
            "iree_linalg_ext.scatter", [target.type], [rows, index, target], attributes, regions=1
        )
        block = scatter.regions[0].blocks.append(*[target.type.element_type] * 2)
        with ir.InsertionPoint(block):
            ir.Operation.create("iree_linalg_ext.yield", [], [block.arguments[0]])
        op.result.replace_all_uses_with(_from_builtin(scatter.result, op.result.type))
    op.erase()


def _round_scalar(op: Any) -> None:
    """Round an operand of arithmetic in f32 to the nearest. IREE rounds towards zero, so `floor(3 * (1 / 3))` is 0.

    Other ops may compute a size from their scalar, as a resize does, and that has to be done in f64.
    """
    readers = [use.owner.operation for use in op.result.uses]
    is_arithmetic = all(reader.name.endswith((".Scalar", ".Tensor")) for reader in readers)
    is_f64 = any("f64" in str(own.type) for reader in readers for own in (*reader.operands, *reader.results))
    rounded = ctypes.c_float(op.attributes["value"].value).value
    if is_arithmetic and not is_f64 and math.isfinite(rounded):
        with op.context, op.location:
            op.attributes["value"] = ir.FloatAttr.get_f64(rounded)


def _keep_copy(op: Any) -> None:
    """Replace an `alias_copy` by a copy that is made before all later work, and that IREE cannot drop or fuse.

    It drops even its own `flow.tensor.clone`, so this selects the source by a condition which it cannot see to be true.
    """
    source, kind = op.operands[0], op.result.type
    with ir.InsertionPoint(op), op.location:
        true = ir.Attribute.parse("dense<true> : tensor<i1>")
        condition = _hidden(
            _value("torch.vtensor.literal", ir.Type.parse("!torch.vtensor<[],i1>"), value=true)
        )
        options = [_value("torch.constant.none", ir.Type.parse("!torch.none"))] * 5
        zeros = _value("torch.aten.zeros_like", kind, source, *options)
        op.result.replace_all_uses_with(
            _hidden(_value("torch.aten.where.self", kind, condition, source, zeros))
        )
    op.erase()


def _hidden(value: Any) -> Any:
    """Return a PyTorch tensor through an op that IREE's optimizations do not look past, except for its sizes."""
    from iree.compiler.dialects import arith, tensor

    kind = (builtin := _to_builtin(value)).type
    axes = filter(kind.is_dynamic_dim, range(kind.rank))
    sizes = [tensor.dim(builtin, arith.constant(ir.IndexType.get(), axis)) for axis in axes]
    hidden = _value("util.optimization_barrier", kind, builtin)
    return _from_builtin(_value("flow.tensor.tie_shape", kind, hidden, *sizes), value.type)


def _value(name: str, kind: Any, *operands: Any, **attributes: Any) -> Any:
    """Add an op, and return its one result."""
    return ir.Operation.create(name, [kind], list(operands), attributes).result


def with_arguments_in_place(compiler: Compiler, module: Any) -> Any:
    """Take a module through IREE's conversion of PyTorch's ops, and let it consume the arguments that it updates.

    That conversion imports such an argument as if it were only read, and IREE then copies all of it on each call.
    """
    converted = compiler.parse(module_text(module))
    compiler.run_passes(converted, "torch-to-iree")
    for alias in find_ops(converted, "hal.tensor.alias"):
        for storage in (value for value in alias.operands if str(value.type) == "!hal.buffer_view"):
            for user in (use.owner.operation for use in storage.uses):
                if user.name == "hal.tensor.import":
                    user.attributes["consume"] = ir.UnitAttr.get(converted.context)
    return converted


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
    return _value("torch.vtensor.literal", result, value=value)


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


def add_signatures(module: Any, signatures: Mapping[str, Signature]) -> None:
    """Store each function's signature where IREE keeps it in the compiled module."""
    for function in find_ops(module, "func.func"):
        if signature := signatures.get(symbol_name(function)):
            text = ir.StringAttr.get(signature.text(), module.context)
            function.attributes["iree.reflection"] = ir.DictAttr.get({SIGNATURE: text}, module.context)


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
