"""Find the ops whose reduction IREE can split among workgroups, and the dispatches in which it has done so."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from specmgr.core.ops import Op
from specmgr.iree.ir.mlir import find_ops
from specmgr.iree.ir.ops import compute_ops, describe
from specmgr.iree.release import CONFIG_ANNOTATIONS, SPLIT_SIZES


@dataclass(frozen=True)
class SplittableOp:
    """An op with a static reduction, as a preprocessing spec sees it. The model has `count` such ops."""

    name: str
    lengths: tuple[int, ...]
    """The trip counts of its reduction loops."""
    rows: int
    """Its result has `rows` times `columns` elements."""
    columns: int
    count: int
    example: str
    """The body of a DAG matcher for it."""


@dataclass(frozen=True)
class Split:
    """An op whose first reduction loop is cut into parts. A second dispatch adds up their results."""

    op: SplittableOp
    parts: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.op.lengths[0] // self.parts, *self.op.lengths[1:])


def splittable_ops(module: Any) -> list[SplittableOp]:
    """List the ops that can be split in a module at the phase `abi`, unless they have a split or a config."""
    found: dict[str, Op] = {}
    counts = Counter[str]()
    for op in compute_ops(module):
        settled = any(name in op.attributes for name in (SPLIT_SIZES, *CONFIG_ANNOTATIONS))
        if settled or not op.name.startswith("linalg.") or len(op.results) != 1:
            continue
        described = describe(op)
        is_sum = described.kind in ("contraction", "convolution", "reduction")
        if is_sum and described.reductions and not any(described.dynamic) and (example := _example(op)):
            found.setdefault(example, described)
            counts[example] += 1
    names, splittable = Counter[str](), []
    for example, op in found.items():
        name = f"{op.kind}_{'x'.join(map(str, op.sizes))}_{op.operands[0].element}"
        names[name] += 1
        if names[name] > 1:  # Ops of the same sizes can still differ, as in their strides.
            name += f"_{names[name]}"
        lengths = tuple(op.sizes[loop] for loop in op.reductions)
        columns = op.extent("n") if "n" in op.roles else 1
        rows = math.prod(op.sizes[loop] for loop in op.parallel) // columns
        splittable.append(SplittableOp(name, lengths, rows, columns, counts[example], example))
    return splittable


def _example(op: Any) -> str | None:
    """Print the op alone in a block, unless its body uses an outer value, which no DAG matcher can match."""
    types = [value.type for value in op.operands]
    with op.context, ir.Location.unknown():
        signature = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        attributes = {"sym_name": ir.StringAttr.get("example"), "function_type": signature}
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        block = function.regions[0].blocks.append(*types)
        with ir.InsertionPoint(block):
            copy = op.clone()
            ir.Operation.create("func.return")
        for index, argument in enumerate(block.arguments):
            copy.operands[index] = argument
        try:
            function.verify()
            arguments = ", ".join(f"%arg{index}: {kind}" for index, kind in enumerate(types))
            return f"^bb0({arguments}):\n  {copy.get_asm(use_local_scope=True).strip()}"
        except ir.MLIRError:
            return None
        finally:
            function.erase()


def split_loops(root: Any) -> list[Any]:
    """Return the loops over the parts of split reductions. No other `forall` is there before configuration."""
    return [loop for loop in find_ops(root, "scf.forall") if "mapping" in loop.attributes]


def part_count(function: Any) -> int:
    """Return into how many parts a dispatch's reduction is split. Its ops have the sizes of one part."""
    count = 1
    for loop in split_loops(function):
        for end, step in zip(loop.attributes["staticUpperBound"], loop.attributes["staticStep"], strict=True):
            if end > 0 and step > 0:
                count *= -(-end // step)
    return count
