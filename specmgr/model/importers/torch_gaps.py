"""Decompose the ops that IREE gets wrong or cannot import, where PyTorch has no decomposition that IREE takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from specmgr.model.importers.torch_nodes import aten


def _pad_or_crop(tensor: Any, pads: Sequence[Any], value: float = 0) -> Any:
    """IREE takes no negative padding, which crops."""
    crops = [isinstance(pad, int) and pad < 0 for pad in pads]
    if not any(crops):
        return NotImplemented
    result = functional.pad(
        tensor, [0 if crop else pad for pad, crop in zip(pads, crops, strict=True)], value=value
    )
    for place, pad in enumerate(pads):
        if crops[place]:
            axis, is_end = -1 - place // 2, place % 2
            result = result.narrow(axis, 0 if is_end else -pad, result.shape[axis] + pad)
    return result.clone(memory_format=torch.contiguous_format)


def _pad(tensor: Any, pads: Sequence[Any], mode: str = "constant", value: float | None = None) -> Any:
    """IREE imports its own reflection, but often fails to compile it."""
    return (
        getattr(aten, f"reflection_pad{len(pads) // 2}d")(tensor, pads)
        if mode == "reflect"
        else NotImplemented
    )


def _convolution(image: Any, filters: Any, bias: Any, *settings: Any) -> Any:
    """IREE has groups only in one and two dimensions, and fails on most transposed convolutions that have them."""
    stride, padding, dilation, is_transposed, extra, groups = settings
    rank = filters.dim() - 2
    if groups == 1 or not (is_transposed or rank == 3):
        return NotImplemented
    stride, padding, dilation, extra = (
        list(own) * (rank // len(own)) for own in (stride, padding, dilation, extra)
    )
    if not is_transposed:
        return _by_planes(image, filters, bias, stride, padding, dilation, groups)
    margins: list[int] = []
    for axis, step, pad, spacing, more in zip(
        range(2, 2 + rank), stride, padding, dilation, extra, strict=True
    ):
        # Zeros follow each element, and those after the last count towards the margin.
        image = functional.pad(image.unsqueeze(axis + 1), [0, 0] * (rank + 1 - axis) + [0, step - 1])
        image, margin = image.flatten(axis, axis + 1), spacing * (filters.shape[axis] - 1) - pad
        margins[:0] = margin, margin + more - (step - 1)
    turned = filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + rank)))
    ones, zeros = [1] * rank, [0] * rank
    return aten.convolution(
        functional.pad(image, margins), turned, bias, ones, zeros, dilation, False, zeros, groups
    )


def _by_planes(
    image: Any,
    filters: Any,
    bias: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Any:
    """Convolve a volume as a batch of planes, each of which has the depth of the filters among its channels."""
    image, depth = functional.pad(image, [0, 0, 0, 0, padding[0], padding[0]]), filters.shape[2]
    length = image.shape[2] - dilation[0] * (depth - 1)
    taps = [
        image[:, :, start : start + length : stride[0]]
        for start in range(0, dilation[0] * depth, dilation[0])
    ]
    planes = torch.stack(taps, 2).flatten(1, 2).transpose(1, 2)
    result = torch.conv2d(
        planes.flatten(0, 1), filters.flatten(1, 2), bias, stride[1:], padding[1:], dilation[1:], groups
    )
    return result.unflatten(0, planes.shape[:2]).transpose(1, 2).contiguous()


def _triangle(distance: Any) -> Any:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Any) -> Any:
    """This is Keys's kernel with a = -0.5, which PyTorch uses only with antialiasing."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    return torch.where(distance < 1, near, -0.5 * (distance - 1) * (distance.clamp(max=2) - 2) ** 2)


def _antialiased(kernel: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return the decomposition that resizes each axis of an image by a product with a matrix of weights."""

    def decompose(image: Any, sizes: Sequence[int], aligns_corners: bool, *scales: float | None) -> Any:
        if aligns_corners or not image.is_floating_point():
            return NotImplemented
        result = image.to(wide := torch.promote_types(image.dtype, torch.float32))
        for size, scale in zip(sizes, [*scales, None, None], strict=False):
            length = result.shape[-2]
            step = 1 / scale if scale else length / size
            old, new = (
                torch.arange(count, dtype=wide, device=image.device) + 0.5 for count in (length, size)
            )
            weights = kernel((old[:, None] - new * step).abs() / torch.full_like(new, step).clamp(min=1))
            result = result.mT @ (weights / weights.sum(0))
        return result.to(image.dtype)

    return decompose


def _distances(left: Any, right: Any, power: float, _mode: int | None) -> Any:
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), power, -1)


def _by_one_index(tensor: Any, indices: Sequence[Any]) -> Any:
    """IREE cannot broadcast several indices with dynamic sizes, so those of adjacent axes are made into one."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if not 1 < len(axes) == axes[-1] - axes[0] + 1 or any(indices[axis].dtype is torch.bool for axis in axes):
        return NotImplemented
    place = 0
    for axis in axes:
        index, length = indices[axis].long(), tensor.shape[axis]
        place = place * length + torch.where(index < 0, index + length, index)
    return aten.index(tensor.flatten(axes[0], axes[-1]), [*indices[: axes[0]], place])


GAPS = {
    aten.pad.default: _pad,
    aten.constant_pad_nd.default: _pad_or_crop,
    aten.convolution.default: _convolution,
    aten._upsample_bilinear2d_aa.default: _antialiased(_triangle),
    aten._upsample_bicubic2d_aa.default: _antialiased(_cubic),
    aten._cdist_forward.default: _distances,
    aten._unsafe_index_put.default: aten.index_put.default,
}
LAST_RESORTS = {aten.index.Tensor: _by_one_index}
"""These are used only once IREE has refused their op, since its own lowering is better where it has one."""
