"""Cut an executable out of a model, and read how its exports are launched and how much work they do."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from iree.compiler import ir

from specmgr.core import elements
from specmgr.core.ops import Op
from specmgr.core.records import Dispatch, Kernel, Launch, Tensor, Work
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir import mlir
from specmgr.iree.ir.interpreter import ORDINAL, Interpreter, Known, assumed_range
from specmgr.iree.ir.mlir import DYNAMIC, attribute, find_ops, operand_group, shape_and_element, symbol_name

LOAD = "iree_tensor_ext.dispatch.tensor.load"
STORE = "iree_tensor_ext.dispatch.tensor.store"
LOADS = ("iree_codegen.load_from_buffer", LOAD)
_STORES = ("iree_codegen.store_to_buffer", STORE)
SLICES = {"tensor.extract_slice": (0, 1), "tensor.insert_slice": (1, 2), LOAD: (0, 2), STORE: (1, 3)}
"""For each op that takes a slice: which operand is the whole tensor, and which group of operands has the offsets."""
_PARTIAL_READS = ("tensor.extract", "tensor.extract_slice", "iree_linalg_ext.gather")
_ANY_MODEL = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.negf %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def cut_out_each(module: Any) -> dict[str, bytes]:
    """Copy each executable, with the model's devices, into a module of its own. Return those by name."""
    devices, found = list(filter(_is_device, mlir.top_level_ops(module))), {}
    for executable in find_ops(module, "hal.executable"):
        with module.context, ir.Location.unknown():
            alone = ir.Module.create()
            for key in set(module.attributes) - {"sym_name"}:
                alone.operation.attributes[key] = module.attributes[key]
            *_, copy = (op.clone(ir.InsertionPoint(alone.body)) for op in (*devices, executable))
            copy.attributes["sym_visibility"] = ir.StringAttr.get("public")  # Or it is dropped as unused.
        found[symbol_name(executable)] = mlir.bytecode(alone.operation)
    return found


def exports_of(module: Any) -> dict[str, Any]:
    """Return a module's exports by name. This skips functions, which hold thousands of ops once they are lowered."""
    found = {}

    def visit(op: Any) -> Any:
        if op.name == "hal.executable.export":
            found[symbol_name(op)] = op
        return ir.WalkResult.SKIP if op.name.endswith(".func") else ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def launched_export(module: Any, name: str, workload: Known) -> Any:
    """Return the export that a workload selects. IREE may specialize one for some dynamic sizes."""
    exports = exports_of(module)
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
    """Read what a call passes to a dispatch. Return None if a size or an offset is unknown, or is not valid."""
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
        flags = attribute(op, "descriptor_flags")
        read_only = bool(flags.value & 1) if isinstance(flags, ir.IntegerAttr) else "ReadOnly" in str(flags)
        binding = op.attributes["binding"].value
        tensors.append(Tensor(binding, offset, size, element, _is_read(op.result), written=not read_only))
    if None in workload or not values.consistent or not any(t.written and t.size_bytes for t in tensors):
        return None
    if any(_is_outside(op, values) for op in mlir.top_level_ops(function) if op.name in SLICES):
        return None
    return Launch(
        workload=tuple(size or 0 for size in workload),
        # What is still unknown is no size or offset, but a scalar that the kernel computes with.
        constants=tuple(1 if value is None else value % 2**32 for value in constants),
        tensors=tuple(dict.fromkeys(tensors)),
        # The bindings have no accessors for a pipeline layout.
        binding_count=str(subspans[0].attributes["layout"]).count("#hal.pipeline.binding<"),
    )


def dynamic_offsets(op: Any) -> dict[int, Any]:
    """Return the offsets of one of the `SLICES` that are values, by dimension."""
    dimensions = [
        number for number, stated in enumerate(op.attributes["static_offsets"]) if stated == DYNAMIC
    ]
    return dict(zip(dimensions, operand_group(op, SLICES[op.name][1]), strict=True))


def slice_room(op: Any, values: Interpreter, dimension: int) -> int | None:
    """Return at how many offsets in one dimension a slice fits in its tensor, or None if that is unknown."""
    whole, group = SLICES[op.name]
    dynamic = iter(operand_group(op, group + 1))
    sizes = [
        values.known.get(next(dynamic)) if one == DYNAMIC else one for one in op.attributes["static_sizes"]
    ]
    length, size = values.shape(op.operands[whole])[dimension], sizes[dimension]
    stride: int = op.attributes["static_strides"][dimension]
    return None if length is None or size is None or stride < 1 else length - (int(size) - 1) * stride


def _is_outside(op: Any, values: Interpreter) -> bool:
    for dimension, value in dynamic_offsets(op).items():
        offset, room = values.known.get(value), slice_room(op, values, dimension)
        if offset is not None and room is not None and not 0 <= offset < room:
            return True
    return False


def may_be_empty(function: Any) -> bool:
    """Whether some dynamic size of the function lacks an assumption that it is at least 1."""
    for subspan in find_ops(function, "hal.interface.binding.subspan"):
        for size in operand_group(subspan, 1):
            source = size.owner.operands[0] if mlir.producer_name(size) == ORDINAL else size
            if assumed_range(source).low == 0:
                return True
    return False


def read_kernel(module: Any, name: str, launch: Launch) -> Kernel:
    """Read the geometry of a module at the phase `executable-targets`. The binary does not hold it."""
    export = launched_export(module, name, launch.workload)
    grid = tuple(Interpreter().run(export.regions[0].blocks[0], [None, *launch.workload]))
    block = tuple(size.value for size in export.attributes["workgroup_size"])
    shared = attribute(export, "workgroup_local_memory")
    return Kernel(symbol_name(export), grid, block, shared.value if shared else 0)


def dispatch_functions(module: Any) -> list[Any]:
    variants = find_ops(module, "hal.executable.variant")
    return [f for variant in variants for f in find_ops(variant, "func.func") if len(f.regions[0].blocks)]


def launched_functions(module: Any, dispatches: Iterable[Dispatch]) -> list[Any]:
    """Return the `launched_function` of each of many dispatches, with one walk of the model."""
    exports = exports_of(module)
    return [launched_function(exports[d.name].parent, d.name, d.workload) for d in dispatches]


def keep_only(module: Any, dispatch: str) -> None:
    """Erase all of a module but its devices and the executable that holds one dispatch."""
    for op in reversed(mlir.top_level_ops(module)):
        if any(symbol_name(function) == dispatch for function in dispatch_functions(op)):
            op.attributes["sym_visibility"] = ir.StringAttr.get("public", op.context)
        elif not _is_device(op):
            op.erase()


def retarget(compiler: Compiler, module: Any) -> bytes:
    """Give a dispatch's module the device and the target that this compiler gives a model of its own."""
    donor = retarget_devices(compiler, module)
    for op in find_ops(module, "hal.executable.variant"):
        op.attributes["target"] = find_ops(donor, op.name)[0].attributes["target"]
    return mlir.bytecode(module)


def retarget_devices(compiler: Compiler, module: Any) -> Any:
    """Make each of a module's devices the one that this compiler gives a model of its own, and return such a model."""
    donor = compiler.parse(_ANY_MODEL)
    compiler.run(donor, stop="executable-sources")
    for op in filter(_is_device, mlir.top_level_ops(module)):
        op.attributes["initial_value"] = find_ops(donor, op.name)[0].attributes["initial_value"]
    return donor


def count_work(function: Any, ops: Sequence[Op], values: Interpreter, parts: int = 1) -> Work:
    """Count the work of a dispatch whose ops each run once for each of the `parts` of a split reduction."""
    products: collections.Counter[str] = collections.Counter()
    for op in ops:
        products[op.operands[0].element if op.operands else ""] += _multiply_adds(op)
    plain = (op for op in ops if op.sizes and not _multiply_adds(op))
    others = sum(math.prod(op.sizes) for op in plain for n in op.body if n.startswith(("arith.", "math.")))
    flops = {element: 2 * parts * count for element, count in products.items() if count}
    return Work(_bytes(function, values, parts), flops, parts * others)


def _is_device(op: Any) -> bool:
    return bool(op.name == "util.global" and str(op.attributes["type"]) == "!hal.device")


def _is_read(buffer: Any) -> bool:
    for use in buffer.uses:
        user = use.owner.operation
        if len(user.results) == 1 and isinstance(user.result.type, ir.MemRefType):
            if _is_read(user.result):
                return True
        elif user.name not in _STORES and not user.name.endswith(".dim"):
            return True
    return False


def _multiply_adds(op: Op) -> int:
    if op.kind == "attention":
        return op.extent("batch") * op.extent("m") * op.extent("k2") * (op.extent("k1") + op.extent("n"))
    if op.kind == "contraction" or op.as_matmul:
        return math.prod(op.sizes) * op.outputs * op.inner_volume
    return 0


def _bytes(function: Any, values: Interpreter, parts: int) -> int:
    def size(value: Any) -> int:
        count = math.prod(size or 1 for size in values.shape(value))
        return elements.size_bytes(shape_and_element(value.type)[1], count)

    def read(value: Any) -> int:
        """Count the bytes read. A tensor that is only sliced or indexed, like an embedding, is read in part."""
        users = [use.owner.operation for use in value.uses]
        pieces = [size(user.result) for user in users if user.name in _PARTIAL_READS]
        return min(parts * sum(pieces), size(value)) if len(pieces) == len(users) else size(value)

    scatters = find_ops(function, "iree_linalg_ext.scatter")
    if scatters:  # The tensor that is updated in place is neither read nor written as a whole.
        return sum(2 * size(op.operands[0]) for op in scatters)
    copies = [op for op in find_ops(function, "linalg.generic") if not len(op.results)]
    return (
        sum(read(op.result) for op in find_ops(function, *LOADS))
        + sum(size(op.operands[0]) for op in find_ops(function, *_STORES))
        + sum(size(operand) for op in copies for operand in op.operands)
    )
