"""Decompose PyTorch's updates of a tensor, such as those of a cache, into forms that IREE makes in place.

An indexed update becomes one scatter of a matrix's rows. IREE scatters slices only along leading dimensions,
and along any other it builds an index for every element.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch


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
    torch.ops.aten.index_copy.default: _index_copy,
    torch.ops.aten.index_put.default: _index_put,
    torch.ops.aten.copy.default: _copy,
}
