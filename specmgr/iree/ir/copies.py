"""Tell which of the copies in a model's host code are of its state, such as a cache that is not updated in place."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from specmgr.core import elements
from specmgr.core.calls import Call, StateCopy
from specmgr.iree.ir.mlir import ir, operand_group

_SOURCE, _TARGET = 0, 3
"""Among the operands of `stream.cmd.copy`."""


def state_copies(call: Call, copies: Iterable[tuple[Any, int]]) -> Iterator[StateCopy]:
    """Take a call's `stream.cmd.copy` ops with their lengths, and yield those that copy state.

    A copy into a global is left out, since that is how a slice is updated in place. So is one that writes less than
    the whole of an argument.
    """
    sizes = {
        position: elements.size_bytes(one.element, math.prod(one.shape or ()))
        for position, one in enumerate(call.inputs)
        if one.updated
    }
    for op, size_bytes in copies:
        source, target = (_allocation(op.operands[index]) for index in (_SOURCE, _TARGET))
        if (read := _argument(source)) in sizes:
            yield StateCopy(call.function, call.repeats, read, size_bytes)
        elif (written := _argument(target)) in sizes and size_bytes >= sizes[written]:
            yield StateCopy(call.function, call.repeats, written, size_bytes)
        elif source is not None and source.name == "util.global.load" and _is_variable(source.result):
            yield StateCopy(call.function, call.repeats, None, size_bytes)


def _allocation(resource: Any) -> Any:
    """Follow a resource back to the op that made, loaded or imported it. Return None where paths meet."""
    if isinstance(resource, ir.BlockArgument):
        parent = resource.owner.owner.operation
        return (
            _allocation(operand_group(parent, 0)[resource.arg_number])
            if parent.name == "stream.cmd.execute"
            else None
        )
    op = resource.owner.operation
    if op.name in ("stream.resource.subview", "stream.timepoint.await"):
        return _allocation(op.operands[resource.result_number])
    return op


def _argument(allocation: Any) -> int | None:
    if allocation is None or allocation.name != "stream.tensor.import":
        return None
    view = allocation.operands[0]
    return view.arg_number if isinstance(view, ir.BlockArgument) else None


def _is_variable(resource: Any) -> bool:
    return str(resource.type) == "!stream.resource<variable>"
