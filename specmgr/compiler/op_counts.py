"""Count the arithmetic that a dispatch does and the bytes that it moves, for its roofline."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from specmgr import elements
from specmgr.compiler.executables import STORES
from specmgr.compiler.interpreter import Interpreter
from specmgr.compiler.mlir import find_ops, shape_and_element
from specmgr.op_records import Op
from specmgr.records import Work

_PARTIAL_READS = ("tensor.extract", "tensor.extract_slice", "iree_linalg_ext.gather")
_LOADS = ("iree_codegen.load_from_buffer", "iree_tensor_ext.dispatch.tensor.load")


def count_work(function: Any, ops: Sequence[Op], values: Interpreter, parts: int = 1) -> Work:
    """Count the work of a dispatch whose ops each run once for each of the `parts` of a split reduction."""
    products: collections.Counter[str] = collections.Counter()
    for op in ops:
        products[op.operands[0].element if op.operands else ""] += _multiply_adds(op)
    plain = (op for op in ops if op.sizes and not _multiply_adds(op))
    others = sum(
        math.prod(op.sizes) * sum(n.startswith(("arith.", "math.")) for n in op.body) for op in plain
    )
    flops = {element: 2 * parts * count for element, count in products.items() if count}
    return Work(_bytes(function, values, parts), flops, parts * others)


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
        """Count the bytes read. Of a tensor that is only sliced or indexed, like an embedding, that is a part."""
        users = [use.owner.operation for use in value.uses]
        pieces = [size(user.result) for user in users if user.name in _PARTIAL_READS]
        return min(parts * sum(pieces), size(value)) if len(pieces) == len(users) else size(value)

    scatters = find_ops(function, "iree_linalg_ext.scatter")
    if scatters:  # The tensor that is updated in place is neither read nor written as a whole.
        return sum(2 * size(op.operands[0]) for op in scatters)
    copies = [op for op in find_ops(function, "linalg.generic") if not len(op.results)]
    return (
        sum(read(op.result) for op in find_ops(function, *_LOADS))
        + sum(size(op.operands[0]) for op in find_ops(function, *STORES))
        + sum(size(operand) for op in copies for operand in op.operands)
    )
