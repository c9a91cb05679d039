"""Cut an executable out of a model, and read how its exports are launched."""

import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from specmgr import elements
from specmgr.compiler import bytecode, find_ops, symbol_name
from specmgr.dispatch.interpreter import Interpreter, assumptions, operand_group, shape_and_element
from specmgr.records import Kernel, Launch, Tensor

STORES = ("iree_codegen.store_to_buffer", "iree_tensor_ext.dispatch.tensor.store")


def cut_out(module: Any, executable: Any) -> bytes:
    """Return a module that has only this executable, and the devices that it is compiled for."""
    with module.context, ir.Location.unknown():
        alone = ir.Module.create()
        for key in module.attributes:
            if key != "sym_name":
                alone.operation.attributes[key] = module.attributes[key]
        with ir.InsertionPoint(alone.body):
            for op in module.regions[0].blocks[0].operations:
                if op.operation.name == "util.global" and str(op.attributes["type"]) == "!hal.device":
                    op.operation.clone()
            copy = executable.clone()
        copy.attributes["sym_visibility"] = ir.StringAttr.get("public")  # Or it is dropped as unused.
    return bytecode(alone.operation)


def launched_export(module: Any, name: str, workload: Sequence[int | None]) -> Any:
    """IREE may specialize an export for some dynamic sizes. Return the one that this workload selects."""
    exports = {symbol_name(op): op for op in find_ops(module, "hal.executable.export")}
    export = exports[name]
    while len(export.regions[1].blocks) and Interpreter().run(
        export.regions[1].blocks[0], [None, *workload]
    ) == [0]:
        export = exports[export.attributes["condition_fallback"].value]
    return export


def launched_function(module: Any, name: str, workload: Sequence[int | None]) -> Any | None:
    """The function behind `launched_export`. An executable that was built elsewhere has none."""
    selected = symbol_name(launched_export(module, name, workload))
    return next((op for op in find_ops(module, "func.func") if symbol_name(op) == selected), None)


def interpret(function: Any, constants: Sequence[int | None]) -> Interpreter:
    values = Interpreter(constants)
    values.run(function.regions[0].blocks[0])
    return values


def read_launch(
    function: Any, workload: Sequence[int | None], constants: Sequence[int | None]
) -> Launch | None:
    """Return None where a size or an offset is unknown, or is one that the function cannot take."""
    values = interpret(function, constants)
    subspans = find_ops(function, "hal.interface.binding.subspan")
    tensors = []
    for op in subspans:
        numbers = [*(values.known.get(value) for value in operand_group(op, 0)), *values.shape(op.result)]
        if None in numbers:
            return None
        offset = values.known[op.operands[0]] if operand_group(op, 0) else 0
        element = shape_and_element(op.result.type)[1]
        size = elements.size_bytes(element, math.prod(size or 0 for size in values.shape(op.result)))
        flags = str(op.attributes["descriptor_flags"]) if "descriptor_flags" in op.attributes else "0"
        read_only = bool(int(flags.split()[0]) & 1) if flags[0].isdigit() else "ReadOnly" in flags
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
        binding_count=str(subspans[0].attributes["layout"]).count("#hal.pipeline.binding<"),
    )


def may_be_empty(function: Any) -> bool:
    """Whether some dynamic size of the function lacks an assumption that it is at least 1."""

    def least(size: Any) -> int:
        assumed = isinstance(size, ir.OpResult) and size.owner.operation.name == "util.assume.int"
        rows = assumptions(size.owner.operation)[size.result_number] if assumed else [{}]
        return int(min(row.get("umin", 0) for row in rows))

    sizes = [
        size
        for subspan in find_ops(function, "hal.interface.binding.subspan")
        for size in operand_group(subspan, 1)
    ]
    return any(not least(_before_ordinal(size)) for size in sizes)


def read_kernel(module: Any, name: str, launch: Launch) -> Kernel:
    """Read the geometry of a module at the phase `executable-targets`. The binary does not hold it."""
    export = launched_export(module, name, launch.workload)
    attributes = export.attributes
    return Kernel(
        entry=symbol_name(export),
        grid=tuple(Interpreter().run(export.regions[0].blocks[0], [None, *launch.workload])),
        block=tuple(size.value for size in attributes["workgroup_size"]),
        dynamic_shared_bytes=attributes["workgroup_local_memory"].value
        if "workgroup_local_memory" in attributes
        else 0,
    )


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
