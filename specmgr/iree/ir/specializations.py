"""Read the kernels that IREE makes of one dispatch for ranges of its dynamic sizes, and spell such ranges."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from specmgr.core.calls import SizeRange
from specmgr.core.ops import Op
from specmgr.iree.ir.interpreter import ORDINAL, Interpreter, assumptions
from specmgr.iree.ir.mlir import (
    Shape,
    attribute,
    find_ops,
    find_outside_functions,
    shape_and_element,
    symbol_name,
)
from specmgr.iree.ir.ops import describe
from specmgr.iree.release import ASSUMPTION

# IREE spells "no upper bound" as one of several numbers, all of which are larger than this.
_UNBOUNDED = 2**40
_SMALLEST_UNBOUNDED = 2**53
_LOAD = "iree_tensor_ext.dispatch.tensor.load"


def kernel_names(module: Any, export: str) -> list[str]:
    """Return a configured dispatch's kernels, in the order in which their ranges are tested. The last has none."""
    exports = {symbol_name(op): op for op in find_outside_functions(module, "hal.executable.export")}
    names = [export]
    while fallback := attribute(exports[names[-1]], "condition_fallback"):
        names.append(fallback.value)
    return names


def keep_only_kernel(module: Any, export: str, kernel: str) -> None:
    """Erase a configured dispatch's other kernels, which would only cost time to compile."""
    others = set(kernel_names(module, export)) - {kernel}
    for op in (
        find_ops(module, "hal.executable.export", "func.func", "iree_codegen.dispatch_config")
        if others
        else ()
    ):
        named = attribute(op, "function_ref") or op.attributes["sym_name"]
        if named.value in others:
            op.erase()
        elif named.value == kernel and op.name == "hal.executable.export":
            _without_condition(op)


def _without_condition(export: Any) -> None:
    with export.context, export.location, ir.InsertionPoint(export):
        attributes = {
            name: export.attributes[name] for name in export.attributes if name != "condition_fallback"
        }
        attributes["ordinal"] = ir.IntegerAttr.get(ir.IndexType.get(), 0)
        plain = ir.Operation.create(export.name, attributes=attributes, regions=len(export.regions))
        export.regions[0].blocks[0].append_to(plain.regions[0])
    export.erase()


def assumed_ranges(function: Any) -> dict[int, SizeRange]:
    """Return what a function assumes of each size of its workload."""
    return {op.attributes["ordinal"].value: _assumed(op.operands[0]) for op in find_ops(function, ORDINAL)}


def _is_assumed(value: Any) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == ASSUMPTION


def _assumed(value: Any) -> SizeRange:
    if not _is_assumed(value):
        return SizeRange()
    rows = assumptions(value.owner.operation)[value.result_number]
    each = [SizeRange(row.get("umin", 0), row.get("umax"), row.get("udiv") or 1) for row in rows]
    return SizeRange.around(each)


class _Corner(Interpreter):
    """Works out a function's shapes at one workload, whatever it assumes of it."""

    def __init__(self, function: Any, workload: dict[int, int]) -> None:
        super().__init__()
        self._workload = workload
        self.run(function.regions[0].blocks[0])

    def visit(self, op: Any, operands: list[Any]) -> Sequence[Any]:
        return (
            [self._workload[op.attributes["ordinal"].value]]
            if op.name == ORDINAL
            else super().visit(op, operands)
        )


def operand_ranges(function: Any, op: Any) -> list[tuple[object, int, int, SizeRange]]:
    """Return each dynamic dimension of an op's operands that has a range: its loops, operand, dimension and range."""
    assumed = assumed_ranges(function)
    low = _Corner(function, {ordinal: own.low for ordinal, own in assumed.items()})
    high = _Corner(function, {ordinal: own.high or _SMALLEST_UNBOUNDED for ordinal, own in assumed.items()})
    step = _Corner(function, {ordinal: own.multiple for ordinal, own in assumed.items()})
    found: list[tuple[object, int, int, SizeRange]] = []
    for index, operand in enumerate(describe(op).operands):
        value = op.operands[index]
        for dimension in (d for d, size in enumerate(shape_and_element(value.type)[0]) if size is None):
            least, most, multiple = (corner.shape(value)[dimension] for corner in (low, high, step))
            # A GPU's pipeline moves a known factor into a dimension of its own, and what is left has none.
            whole = multiple in {own.multiple for own in assumed.values()}
            own = SizeRange(
                least or 0, most if most and most < _UNBOUNDED else None, multiple or 1 if whole else 1
            )
            if own != SizeRange():
                found.append(
                    (operand.loops[dimension] if operand.loops else dimension, index, dimension, own)
                )
    return found


def assumption_attributes(function: Any) -> tuple[str, ...]:
    """Spell what the ops that state the ranges of a function's workload assume."""
    owners = (op.operands[0].owner for op in find_ops(function, ORDINAL) if _is_assumed(op.operands[0]))
    return tuple(dict.fromkeys(str(owner.attributes["assumptions"]) for owner in owners))


def with_k_multiple(function: Any, op: Any, described: Op) -> Op:
    """Add what a contraction's last reduction is assumed to be a multiple of."""
    if described.kind != "contraction" or not described.dynamic[loop := described.roles["k"][-1]]:
        return described
    multiples = {ordinal: own.multiple for ordinal, own in assumed_ranges(function).items()}
    multiple = describe(op, _Corner(function, multiples)).sizes[loop]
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
    value = op.operands[next(holders, 0)]
    return isinstance(value, ir.OpResult) and value.owner.operation.name == _LOAD


def ranges_attribute(ranges: Sequence[Sequence[SizeRange]]) -> str:
    """Spell the ranges of some kernels, each with an entry for every loop."""

    def entry(own: SizeRange) -> str:
        parts = {"umin": own.low, "umax": own.high, "udiv": own.multiple if own.multiple > 1 else None}
        return f"<{', '.join(f'{name} = {value}' for name, value in parts.items() if value is not None)}>"

    rows = (f"[{', '.join(map(entry, loops))}]" for loops in ranges)
    return f"#util<int.assumption.multi_array[{', '.join(rows)}]>"
