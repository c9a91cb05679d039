"""Read the kernels that IREE makes of one dispatch for ranges of its dynamic sizes, and print such ranges."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from specmgr.core.calls import SizeRange
from specmgr.core.ops import Op
from specmgr.iree.ir.executables import LOAD, exports_of
from specmgr.iree.ir.interpreter import ORDINAL, Interpreter, assumed_range
from specmgr.iree.ir.mlir import Shape, attribute, find_ops, producer_name, shape_and_element
from specmgr.iree.ir.ops import describe
from specmgr.iree.release import ASSUMPTION

# IREE spells "no upper bound" as one of several numbers, all of which are larger than this.
_UNBOUNDED = 2**40
_SMALLEST_UNBOUNDED = 2**53


def kernel_names(module: Any, export: str) -> list[str]:
    """Return a configured dispatch's kernels, in the order in which their ranges are tested. The last has none."""
    exports, names = exports_of(module), [export]
    while fallback := attribute(exports[names[-1]], "condition_fallback"):
        names.append(fallback.value)
    return names


def keep_only_kernel(module: Any, export: str, kernel: str) -> None:
    """Erase a configured dispatch's other kernels, which would only cost time to compile."""
    others = set(kernel_names(module, export)) - {kernel}
    if not others:
        return
    for op in find_ops(module, "hal.executable.export", "func.func", "iree_codegen.dispatch_config"):
        named = attribute(op, "function_ref") or op.attributes["sym_name"]
        if named.value in others:
            op.erase()
        elif named.value == kernel and op.name == "hal.executable.export":
            _remove_condition(op)


def _remove_condition(export: Any) -> None:
    with export.context, export.location, ir.InsertionPoint(export):
        attributes = {n: export.attributes[n] for n in export.attributes if n != "condition_fallback"}
        attributes["ordinal"] = ir.IntegerAttr.get(ir.IndexType.get(), 0)
        plain = ir.Operation.create(export.name, attributes=attributes, regions=len(export.regions))
        export.regions[0].blocks[0].append_to(plain.regions[0])
    export.erase()


def assumed_ranges(function: Any) -> dict[int, SizeRange]:
    """Return what a function assumes of each size of its workload."""
    ordinals = find_ops(function, ORDINAL)
    return {op.attributes["ordinal"].value: assumed_range(op.operands[0]) for op in ordinals}


class _ShapesAt(Interpreter):
    """Works out a function's shapes at one workload, whatever it assumes of it."""

    def __init__(self, function: Any, workload: dict[int, int]) -> None:
        super().__init__()
        self._workload = workload
        self.run(function.regions[0].blocks[0])

    def visit(self, op: Any, operands: list[Any]) -> Sequence[Any]:
        if op.name == ORDINAL:
            return [self._workload[op.attributes["ordinal"].value]]
        return super().visit(op, operands)


def operand_ranges(function: Any, op: Any) -> list[tuple[object, int, int, SizeRange]]:
    """Return each dynamic dimension of an op's operands that has a range: its loops, operand, dimension and range."""
    assumed = assumed_ranges(function)
    low = _ShapesAt(function, {ordinal: own.low for ordinal, own in assumed.items()})
    high = _ShapesAt(function, {ordinal: own.high or _SMALLEST_UNBOUNDED for ordinal, own in assumed.items()})
    step = _ShapesAt(function, {ordinal: own.multiple for ordinal, own in assumed.items()})
    found: list[tuple[object, int, int, SizeRange]] = []
    for index, operand in enumerate(describe(op).operands):
        value = op.operands[index]
        for dimension in (d for d, size in enumerate(shape_and_element(value.type)[0]) if size is None):
            least, most, multiple = (shapes.shape(value)[dimension] for shapes in (low, high, step))
            # A GPU's pipeline moves a known factor into a dimension of its own, and what is left has none.
            if multiple not in {own.multiple for own in assumed.values()}:
                multiple = 1
            own = SizeRange(least or 0, most if most and most < _UNBOUNDED else None, multiple or 1)
            if own != SizeRange():
                loops = operand.loops[dimension] if operand.loops else dimension
                found.append((loops, index, dimension, own))
    return found


def assumption_attributes(function: Any) -> tuple[str, ...]:
    """Print the `assumptions` attribute of each op that states the range of a size of a function's workload."""
    sizes = (op.operands[0] for op in find_ops(function, ORDINAL))
    owners = (size.owner for size in sizes if producer_name(size) == ASSUMPTION)
    return tuple(dict.fromkeys(str(owner.attributes["assumptions"]) for owner in owners))


def with_k_multiple(function: Any, op: Any, described: Op) -> Op:
    """Fill in `k_multiple`, if the function assumes that a contraction's dynamic K is a multiple of something."""
    if described.kind != "contraction" or not described.dynamic[loop := described.roles["k"][-1]]:
        return described
    multiples = {ordinal: own.multiple for ordinal, own in assumed_ranges(function).items()}
    multiple = describe(op, _ShapesAt(function, multiples)).sizes[loop]
    return replace(described, k_multiple=multiple) if multiple in multiples.values() else described


def loop_sizes(op: Any, values: Interpreter | None) -> Shape:
    """Return the trip count of each of an op's loops. Without `values`, that of a dynamic one is None."""
    if op.name == "linalg.softmax":
        return (values or Interpreter()).shape(op.operands[0])
    found = describe(op, values)
    pairs = zip(found.sizes, found.dynamic, strict=True)
    return tuple(None if dynamic and values is None else size for size, dynamic in pairs)


def is_sized_by_a_load(op: Any, described: Op, loop: int) -> bool:
    """Whether the first operand that has a loop is loaded, and not computed by the dispatch.

    IREE looks for the loop's length there as it specializes the op, and crashes if it finds none.
    """
    holders = (index for index, operand in enumerate(described.operands) if (loop,) in operand.loops)
    return producer_name(op.operands[next(holders, 0)]) == LOAD


def ranges_attribute(ranges: Sequence[Sequence[SizeRange]]) -> str:
    """Print the ranges of some kernels, each with an entry for every loop."""

    def entry(own: SizeRange) -> str:
        parts = {"umin": own.low, "umax": own.high, "udiv": own.multiple if own.multiple > 1 else None}
        return f"<{', '.join(f'{name} = {value}' for name, value in parts.items() if value is not None)}>"

    rows = (f"[{', '.join(map(entry, loops))}]" for loops in ranges)
    return f"#util<int.assumption.multi_array[{', '.join(rows)}]>"
