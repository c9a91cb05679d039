"""Cut an executable out of a model, and read how its exports are launched."""

import math
from collections.abc import Iterable
from typing import Any

from iree.compiler import ir

from specmgr import elements
from specmgr.compiler import mlir
from specmgr.compiler.interpreter import Interpreter, Known, assumptions
from specmgr.compiler.mlir import attribute, bytecode, find_ops, operand_group, symbol_name, top_level_ops
from specmgr.compiler.session import Compiler
from specmgr.records import Dispatch, Kernel, Launch, Tensor

STORES = ("iree_codegen.store_to_buffer", "iree_tensor_ext.dispatch.tensor.store")


_ANY_MODEL = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.negf %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def cut_out_each(module: Any) -> dict[str, bytes]:
    """Return, by its name, a module for each executable that has only that and the devices that it is for."""
    devices, found = list(filter(_is_device, top_level_ops(module))), {}
    for executable in find_ops(module, "hal.executable"):
        with module.context, ir.Location.unknown():
            alone = ir.Module.create()
            for key in set(module.attributes) - {"sym_name"}:
                alone.operation.attributes[key] = module.attributes[key]
            *_, copy = (op.clone(ir.InsertionPoint(alone.body)) for op in (*devices, executable))
            copy.attributes["sym_visibility"] = ir.StringAttr.get("public")  # Or it is dropped as unused.
        found[symbol_name(executable)] = bytecode(alone.operation)
    return found


def launched_export(module: Any, name: str, workload: Known) -> Any:
    """Return the export that a workload selects. IREE may specialize one for some dynamic sizes."""
    exports = {symbol_name(op): op for op in mlir.find_outside_functions(module, "hal.executable.export")}
    export = exports[name]
    while any(Interpreter().run(test, [None, *workload]) == [0] for test in export.regions[1].blocks):
        export = exports[export.attributes["condition_fallback"].value]
    return export


def launched_function(module: Any, name: str, workload: Known) -> Any | None:
    """Return the function of `launched_export`, or None for an executable that was built elsewhere."""
    selected = symbol_name(launched_export(module, name, workload))
    return next((op for op in find_ops(module, "func.func") if symbol_name(op) == selected), None)


def interpret(function: Any, constants: Known) -> Interpreter:
    values = Interpreter(constants)
    values.run(function.regions[0].blocks[0])
    return values


def read_launch(function: Any, workload: Known, constants: Known) -> Launch | None:
    """Return None where a size or an offset is unknown, or is one that the function cannot take."""
    values = interpret(function, constants)
    subspans = find_ops(function, "hal.interface.binding.subspan")
    tensors = []
    for op in subspans:
        numbers = [*(values.known.get(value) for value in operand_group(op, 0)), *values.shape(op.result)]
        if None in numbers:
            return None
        offset = values.known[op.operands[0]] if operand_group(op, 0) else 0
        element = mlir.shape_and_element(op.result.type)[1]
        size = elements.size_bytes(element, math.prod(size or 0 for size in values.shape(op.result)))
        flags = attribute(op, "descriptor_flags")
        read_only = bool(flags.value & 1) if isinstance(flags, ir.IntegerAttr) else "ReadOnly" in str(flags)
        tensors.append(
            Tensor(op.attributes["binding"].value, offset, size, element, _is_read(op.result), not read_only)
        )
    if None in workload or not values.consistent or not any(t.written and t.size_bytes for t in tensors):
        return None
    return Launch(
        workload=tuple(size or 0 for size in workload),
        # What is still unknown is no size or offset, but a scalar that the kernel computes with.
        constants=tuple(1 if value is None else value % 2**32 for value in constants),
        tensors=tuple(dict.fromkeys(tensors)),
        # The bindings have no accessors for a pipeline layout.
        binding_count=str(subspans[0].attributes["layout"]).count("#hal.pipeline.binding<"),
    )


def may_be_empty(function: Any) -> bool:
    """Whether some dynamic size of the function lacks an assumption that it is at least 1."""

    def least(size: Any) -> int:
        assumed = isinstance(size, ir.OpResult) and size.owner.operation.name == "util.assume.int"
        rows = assumptions(size.owner.operation)[size.result_number] if assumed else [{}]
        return int(min(row.get("umin", 0) for row in rows))

    subspans = find_ops(function, "hal.interface.binding.subspan")
    sizes = (size for subspan in subspans for size in operand_group(subspan, 1))
    return any(not least(_before_ordinal(size)) for size in sizes)


def read_kernel(module: Any, name: str, launch: Launch) -> Kernel:
    """Read the geometry of a module at the phase `executable-targets`. The binary does not hold it."""
    export = launched_export(module, name, launch.workload)
    attributes = export.attributes
    grid = tuple(Interpreter().run(export.regions[0].blocks[0], [None, *launch.workload]))
    block, shared = attributes["workgroup_size"], attribute(export, "workgroup_local_memory")
    return Kernel(
        symbol_name(export), grid, tuple(size.value for size in block), shared.value if shared else 0
    )


def dispatch_functions(module: Any) -> list[Any]:
    variants = find_ops(module, "hal.executable.variant")
    return [f for variant in variants for f in find_ops(variant, "func.func") if len(f.regions[0].blocks)]


def launched_functions(module: Any, dispatches: Iterable[Dispatch]) -> list[Any]:
    """Do as `launched_function` does for many dispatches, with one walk of the model."""
    variants = {symbol_name(op): op.parent for op in find_ops(module, "hal.executable.export")}
    return [launched_function(variants[d.name], d.name, d.workload) for d in dispatches]


def keep_only(module: Any, dispatch: str) -> None:
    """Erase all of a module but its devices and the executable that holds one dispatch."""
    for op in reversed(top_level_ops(module)):
        if any(symbol_name(function) == dispatch for function in dispatch_functions(op)):
            op.attributes["sym_visibility"] = ir.StringAttr.get("public", op.context)
        elif not _is_device(op):
            op.erase()


def retarget(compiler: Compiler, code: bytes) -> bytes:
    """Give a dispatch's module the device and the target that this compiler gives a model of its own."""
    donor, module = compiler.parse(_ANY_MODEL), compiler.parse(code)
    compiler.run(donor, stop="executable-sources")
    for name, key in (("util.global", "initial_value"), ("hal.executable.variant", "target")):
        for op in find_ops(module, name):
            op.attributes[key] = find_ops(donor, name)[0].attributes[key]
    return bytecode(module)


def _is_device(op: Any) -> bool:
    return bool(op.name == "util.global" and str(op.attributes["type"]) == "!hal.device")


def _before_ordinal(size: Any) -> Any:
    numbered = isinstance(size, ir.OpResult) and size.owner.operation.name.endswith(".workload.ordinal")
    return size.owner.operands[0] if numbered else size


def _is_read(buffer: Any) -> bool:
    for use in buffer.uses:
        user = use.owner.operation
        if len(user.results) == 1 and isinstance(user.result.type, ir.MemRefType):
            if _is_read(user.result):
                return True
        elif user.name not in STORES and not user.name.endswith(".dim"):
            return True
    return False
