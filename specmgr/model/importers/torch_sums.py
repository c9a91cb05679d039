"""Decompose PyTorch's ops that add up many terms, so that IREE adds them in f32 as PyTorch does.

IREE keeps a sum in the type of its terms. In f16 that stops growing at 2,048 times a term, and in bf16 at 256.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from specmgr.model.importers.torch_nodes import aten

_Decomposition = Callable[..., Any]
_NARROW = (torch.float16, torch.bfloat16)


def _in_f32(op: Any) -> _Decomposition:
    """Return the decomposition that widens an op's 16-bit tensors, and rounds its results."""

    def decompose(terms: Any, *arguments: Any, **keywords: Any) -> Any:
        given = pytree.tree_leaves((arguments, keywords))
        if terms.dtype not in _NARROW or any(isinstance(one, torch.dtype) for one in given):
            return NotImplemented
        if any(isinstance(one, torch.Tensor) and one.dtype != terms.dtype for one in given[:1]):
            return NotImplemented  # Such a mix may promote the result to another type.
        wide = pytree.tree_map_only(torch.Tensor, torch.Tensor.float, ((terms, *arguments), keywords))
        return pytree.tree_map(lambda result: result.to(terms.dtype), op(*wide[0], **wide[1]))

    return decompose


def _mean_of_planes(image: Any, rank: int) -> Any:
    return image.mean(list(range(-rank, 0)), keepdim=True)


def _adaptive_pool(op: Any) -> _Decomposition:
    """IREE lowers an adaptive pool to a gather, which fuses with nothing and fixes its input's layout."""

    def decompose(image: Any, sizes: Sequence[int]) -> Any:
        is_global = all(isinstance(size, int) and size == 1 for size in sizes)
        return _mean_of_planes(image, len(sizes)) if is_global else _in_f32(op)(image, sizes)

    return decompose


def _pool(op: Any, rank: int) -> _Decomposition:
    """IREE pads an image to the size of the window, which may be far larger where a model means a global pool."""

    def decompose(image: Any, window: Sequence[int], *others: Any) -> Any:
        padding, divisor = others[1:2], others[4:]
        covers = all(isinstance(size, int) and size <= min(window) for size in image.shape[-rank:])
        if covers and image.is_floating_point() and not any(pytree.tree_leaves((padding, divisor))):
            return _mean_of_planes(image, rank)
        return _in_f32(op)(image, window, *others)

    return decompose


def _instance_norm(image: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    """IREE crashes on this op if it has no weights."""
    by_input, momentum, eps, _ = settings
    image = image.contiguous()  # Its result is so too, and later views may rely on that.
    if not by_input:
        return torch.batch_norm(image, weight, bias, mean, variance, False, momentum, eps, False)
    return torch.group_norm(image, image.shape[1], weight, bias, eps) if mean is None else NotImplemented


_SUMMING = (
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.cumsum.default),
    *(aten.var_mean.default, aten.var_mean.dim, aten.var_mean.correction),
    *(aten.layer_norm.default, aten.native_layer_norm.default, aten.rms_norm.default),
    *(aten.group_norm.default, aten.native_group_norm.default),
    *(aten.log_softmax.int, aten._log_softmax.default),
    *(aten.linalg_vector_norm.default, aten.linalg_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim),
    *(aten.cosine_similarity.default, aten.mse_loss.default, aten.l1_loss.default),
)
_ADAPTIVE_POOLS = (
    *(aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default),
    *(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default),
)
_POOLS = (aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)

SUMS = {
    **{op: _in_f32(op) for op in _SUMMING},
    **{op: _adaptive_pool(op) for op in _ADAPTIVE_POOLS},
    **{op: _pool(op, rank) for rank, op in enumerate(_POOLS, 1)},
    aten.instance_norm.default: _instance_norm,
}
