"""Read the bounds and ties that a model in the torch dialect states for the sizes of its arguments.

IREE takes them on trust, and its lowering keeps no tie and only some of the bounds. So they are read before that.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from specmgr.core.signature import DynamicSize
from specmgr.iree.ir.mlir import find_ops, ir, producer_name, symbol_name, top_level_ops

# These give the same tensor another type, as for an argument that is updated in place.
_CASTS = ("torch.copy.to_vtensor", "torch.tensor_static_info_cast", "torch_c.from_builtin_tensor")
# PyTorch writes a number near the largest of 64 bits for a size that has no upper bound.
_UNBOUNDED = 2**62


def bound_sizes(module: Any) -> dict[str, list[DynamicSize]]:
    """Return what `torch.bind_symbolic_shape` says of each function's arguments, by the function's name."""
    functions = (op for op in top_level_ops(module) if op.name in ("func.func", "util.func"))
    return {symbol_name(op): list(_sizes(op)) for op in functions if len(op.regions[0].blocks)}


def _sizes(function: Any) -> Iterator[DynamicSize]:
    """`top_level_ops` would be slow, since the bindings search for the torch dialect's module at each of its ops."""
    for op in find_ops(function, "torch.bind_symbolic_shape"):
        tensor, *symbols = op.operands
        while producer_name(tensor) in _CASTS:
            tensor = tensor.owner.operands[0]
        if isinstance(tensor, ir.BlockArgument) and tensor.owner == function.regions[0].blocks[0]:
            for axis, length in enumerate(op.attributes["shape_expressions"].value.results):
                if size := _size(tensor.arg_number, axis, length, symbols):
                    yield size


def _size(argument: int, axis: int, length: Any, symbols: Sequence[Any]) -> DynamicSize | None:
    """Read `symbol * scale + offset`. MLIR has put the constants on the right. Other forms give None."""
    length, offset = _split_constant(length, ir.AffineAddExpr, 0)
    length, scale = _split_constant(length, ir.AffineMulExpr, 1)
    if scale < 1 or not isinstance(length, ir.AffineSymbolExpr):
        return None
    if producer_name(symbol := symbols[length.position]) != "torch.symbolic_int":
        return None
    name, low, high = (symbol.owner.attributes[key].value for key in ("symbol_name", "min_val", "max_val"))
    most = scale * high + offset if high < _UNBOUNDED else None
    return DynamicSize(argument, axis, name, scale, offset, scale * max(low, 0) + offset, most)


def _split_constant(expression: Any, kind: type[Any], neutral: int) -> tuple[Any, int]:
    if isinstance(expression, kind) and isinstance(expression.rhs, ir.AffineConstantExpr):
        return expression.lhs, expression.rhs.value
    return expression, neutral
