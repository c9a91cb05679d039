"""Decompose PyTorch's updates of a tensor, such as those of a cache, into forms that IREE makes in place.

An indexed update becomes one scatter of a matrix's rows. IREE scatters slices only along leading dimensions,
and along any other it builds an index for every element.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from specmgr.model.importers.torch_nodes import RESHAPES, add_call, aten, replace_node, static_shape


def update_stacks(program: Any) -> None:
    """In a functional program, make an update of rows of `stack[layer]` an update of the stack's own rows.

    IREE would copy that layer out of the stack, update it, and copy it back.
    """
    for node in program.graph.find_nodes(op="call_function", target=aten.select_scatter.default):
        stack, part, dim, layer = node.args
        update, shape = _before_reshapes(part), static_shape(stack)
        if not isinstance(layer, int) or not (layers := shape[dim]):
            continue
        node.update_arg(3, layer % layers)  # IREE drops an update at the index -1.
        if dim != 0 or None in shape or update.target != aten.index_copy.default:
            continue
        matrix, _, rows, source = update.args
        if _selections(_before_reshapes(matrix)) != [*_selections(stack), (0, layer)]:
            continue
        height, width = matrix.meta["val"].shape
        with program.graph.inserting_before(node):
            whole = add_call(node, aten.reshape.default, stack, [layers * height, width])
            rows = add_call(node, aten.add.Scalar, rows, layer % layers * height)
            updated = add_call(node, aten.index_copy.default, whole, 0, rows, source)
            replace_node(node, add_call(node, aten.reshape.default, updated, list(shape)))


def _selections(node: Any) -> list[Any]:
    """Return a tensor, and each dimension and index that lead from it to this part. PyTorch repeats those nodes."""
    return [*_selections(node.args[0]), node.args[1:]] if node.target == aten.select.int else [node]


def _before_reshapes(node: Any) -> Any:
    while node.target in RESHAPES:
        node = node.args[0]
    return node


def _index_copy(target: Any, dim: int, index: Any, source: Any) -> Any:
    """View the target as a matrix, whose rows are all that comes after `dim`."""
    if target.dim() == 2 and dim == 0 and index.dim() == 1:
        return NotImplemented  # This is the form that `import_fx` takes.
    if not target.dim():
        return source.reshape(()).clone()
    dim %= target.dim()
    blocks, length, width = (
        math.prod(target.shape[:dim]),
        target.shape[dim],
        math.prod(target.shape[dim + 1 :]),
    )
    return _with_rows(target, _rows(index.reshape(-1), blocks, length), source, blocks * length, width)


def _index_put(target: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """Take `target[:, :, index] = values` as the `index_copy` that it is."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if accumulate or len(given) != 1 or not target.is_contiguous():
        return NotImplemented
    [(dim, index)] = given
    shape = [*target.shape[:dim], *index.shape, *target.shape[dim + 1 :]]
    if index.dtype not in (torch.int32, torch.int64) or values.dim() > len(shape):
        return NotImplemented
    index = index.reshape(-1).long()
    index = torch.where(index < 0, index + target.shape[dim], index)
    return target.index_copy(
        dim, index, values.expand(shape).reshape(*shape[:dim], -1, *target.shape[dim + 1 :])
    )


def _rows(index: Any, blocks: Any, length: Any) -> Any:
    """Number the rows that an index picks in each block. IREE checks no bounds, so they stay inside the block."""
    starts = torch.arange(blocks, device=index.device) * length
    return (starts[:, None] + index.clamp(0, length - 1)[None]).reshape(-1)


def _with_rows(target: Any, rows: Any, source: Any, height: Any, width: Any) -> Any:
    matrix = target.reshape(height, width).index_copy(0, rows, source.reshape(rows.shape[0], width))
    return matrix.reshape(target.shape)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """PyTorch drops the `copy` that updates a buffer, even if it casts, and fails if two buffers then get one value."""
    if not target.is_contiguous():
        return NotImplemented  # Later views may rely on its strides.
    return source.to(target.dtype).expand(target.shape).clone(memory_format=torch.contiguous_format)


UPDATES = {
    aten.index_copy.default: _index_copy,
    aten.index_put.default: _index_put,
    aten.copy.default: _copy,
}
