"""Drive IREE's importers for ONNX and for PyTorch's FX graphs, so that weights become named parameters.

Each importer needs its framework's package, so it is imported only when it is used.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specmgr.core.errors import CompileError
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import find_ops, ir, quoted, walk

SCOPE = "model"
FEWEST_ELEMENTS = 100
"""A smaller tensor stays in the MLIR, where the compiler can read it as a shape, an axis or a scale."""

_OPAQUE_OP = "torch.operator"


class ParameterNames(dict[str, str]):
    """Gives each weight a key of its own. IREE prints keys with no escapes, so they have only plain characters."""

    def __missing__(self, name: str) -> str:
        key, taken = re.sub(r"[^\w./-]", "_", name, flags=re.ASCII), set(self.values())
        while key in taken:
            key += "_"
        return self.setdefault(name, key)


def import_onnx(model: Any) -> tuple[Any, ParameterNames]:
    """Import a model whose shapes are inferred. The data of its large initializers is not read."""
    from iree.compiler.extras.onnx_importer import ModelInfo
    from iree.compiler.tools.import_onnx import importer_externalization_overrides as overrides

    info, keys = ModelInfo(model), ParameterNames()
    module = info.create_module(ir.Context()).operation
    settings = overrides.ParamData(None, FEWEST_ELEMENTS, SCOPE, "", "", None)
    importer = overrides.IREENodeImporter.define_function(info.main_graph, module, settings)
    importer.sanitize_name = keys.__getitem__  # IREE's own gives `a:0` and `a_0` the same key.
    importer.import_all()
    return module, keys


def import_fx(program: Any, tensors: Mapping[str, Any]) -> tuple[Any, ParameterNames]:
    """Import a functional `ExportedProgram`. `tensors` are its parameters, buffers and constants, by name."""
    from iree.compiler.extras.fx_importer import FxImporter, FxImporterHooks

    # Tied weights are one tensor under several names, and become one parameter.
    names, keys = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}, ParameterNames()

    class Hooks(FxImporterHooks):  # type: ignore[misc]
        def resolve_literal(self, graph: Any, literal: Any, info: Any = None) -> Any:
            # A buffer of booleans comes here as a copy in bytes.
            name = names.get(id(literal)) or (info and info.input_spec.target)
            if not name or (literal.numel() < FEWEST_ELEMENTS and not literal.is_meta):
                return None
            element = ir.Type.parse(element_name(literal.dtype))
            stored = ir.RankedTensorType.get(list(literal.shape), element)
            loaded = _load_parameter(importer.module, stored, declared=name in keys, key=keys[name])
            kind = graph._cc.tensor_to_vtensor_type(literal)
            return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [loaded]).result

    importer = FxImporter(context=ir.Context(), hooks=Hooks())
    importer.import_program(program, import_symbolic_shape_expressions=True)
    return importer.module.operation, keys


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


def rejected_op(compiler: Compiler, module: Any) -> tuple[str, str] | None:
    """Take a copy of a module through IREE's input conversion. If that fails, return the op at fault and why.

    The op's name is like `onnx.Conv` or `aten.conv2d`, and is empty where IREE does not say.
    """
    # A diagnostic has only a location, so each op's location is its name for the time being.
    locations = [(op, op.location) for op in walk(module)]
    for op, _ in locations:
        op.location = ir.Location.file(_framework_name(op), 1, 1, context=module.context)
    text = module_text(module)
    for op, location in locations:
        op.location = location
    try:
        compiler.run(compiler.parse(text), stop="abi")
    except CompileError as error:
        reason = error.first.message.partition("\n")[0]
        name = "" if error.first.file.startswith(("builtin.", "func.", "<")) else error.first.file
        # MLIR's diagnostics have no codes. This one says no more than the op's name does.
        return name, "" if reason.startswith("failed to legalize") else reason
    return None


def _framework_name(op: Any) -> str:
    return str(op.attributes["name"].value if op.name == _OPAQUE_OP else op.name).removeprefix("torch.")


def write_archive(path: Path, weights: Mapping[str, Any]) -> None:
    """Write a parameter archive of buffers, by key."""
    from iree.runtime import save_archive_file

    save_archive_file(dict(weights), path)
