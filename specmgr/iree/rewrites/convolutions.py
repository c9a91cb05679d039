"""Put the channels last in depthwise and grouped convolutions, as IREE's option for that does only in plain ones.

The layout changes by a pack and an unpack, since those are what that option moves through the ops around them.
"""

from typing import Any

from specmgr.iree.ir.mlir import ir
from specmgr.iree.rewrites.generics import add_empty, add_generic, reshaped
from specmgr.iree.rewrites.replacement import (
    Replacement,
    Rewrite,
    producer,
    require,
    static_shape,
    with_shape,
)

DEPTHWISE, GROUPED = "linalg.depthwise_conv_2d_nchw_chw", "linalg.conv_2d_ngchw_gfchw"


def depthwise(op: Any, new: Replacement) -> Rewrite:
    image, weights, start = map(new.argument, op.operands)
    operands = _channels_last(new, image), _transposed(new, weights, [1, 2, 0]), _channels_last(new, start)
    result = _convolve(new, op, "linalg.depthwise_conv_2d_nhwc_hwc", *operands)
    return new.instead_of(op.results[0], _channels_first(new, result))


def grouped(collapse: Any, new: Replacement) -> Rewrite:
    """Replace a grouped convolution, given the reshape that joins the groups of its result."""
    op, result = producer(collapse.operands[0], GROUPED), collapse.results[0]
    split, weights, start = op.operands
    image = new.argument(producer(split, "tensor.expand_shape").operands[0])
    batch, groups, channels, *plane = static_shape(split)
    require(image.type.shape == [batch, groups * channels, *plane])
    require(static_shape(result) == [batch, groups * static_shape(start)[2], *static_shape(start)[3:]])
    operands = (
        reshaped(new, _channels_last(new, image), [batch, *plane, groups, channels]),
        _transposed(new, new.argument(weights), [0, 1, 3, 4, 2]),
        _transposed(new, new.argument(start), [0, 3, 4, 1, 2]),
    )
    total = _convolve(new, op, "linalg.conv_2d_nhwgc_gfhwc", *operands)
    *pixels, _, _ = total.type.shape
    return new.instead_of(result, _channels_first(new, reshaped(new, total, [*pixels, result.type.shape[1]])))


def _convolve(new: Replacement, like: Any, name: str, image: Any, weights: Any, start: Any) -> Any:
    steps = ", ".join(
        f"{key} = {like.attributes[key]}" for key in ("dilations", "strides") if key in like.attributes
    )
    operands = f"ins(%in0, %in1 : {image.type}, {weights.type}) outs(%in2 : {start.type})"
    return new.add(f"%0 = {name} {{{steps}}} {operands} -> {start.type}", image, weights, start)


def _transposed(new: Replacement, value: Any, order: list[int]) -> Any:
    return add_generic(new, value.type.shape, "", [(value, range(len(order)))], kept=order)


def _channels_last(new: Replacement, image: Any) -> Any:
    batch, channels, *plane = image.type.shape
    packed = _repack(new, "pack", image, with_shape(image, [batch, 1, *plane, channels]), channels)
    return reshaped(new, packed, [batch, *plane, channels])


def _channels_first(new: Replacement, image: Any) -> Any:
    batch, *plane, channels = image.type.shape
    packed = reshaped(new, image, [batch, 1, *plane, channels])
    return _repack(new, "unpack", packed, with_shape(image, [batch, channels, *plane]), channels)


def _repack(new: Replacement, name: str, value: Any, kind: ir.Type, channels: int) -> Any:
    tiles = f"inner_dims_pos = [1] inner_tiles = [{channels}]"
    return new.add(
        f"%0 = linalg.{name} %in0 {tiles} into %in1 : {value.type} -> {kind}", value, add_empty(new, kind)
    )
