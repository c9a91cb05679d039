"""The ops that fusilli gives IREE for a convolution: PyTorch's own, between permutations from and to each layout."""

from collections.abc import Sequence

from specmgr.compiler.problems import ConvProblem
from specmgr.compiler.torch_text import TORCH_DTYPES, TorchFunction, TorchTensor


def fusilli_convolution(function: TorchFunction, conv: ConvProblem) -> list[TorchTensor]:
    """Add the arguments and the ops of a convolution or of its gradients, and return the results."""
    element, bias_shape = conv.element, (1, conv.out_channels, *[1] * len(conv.image))
    settings = (conv.strides, conv.pads, conv.dilations, False, (), conv.groups)

    def argument(name: str, shape: Sequence[int], layout: str) -> TorchTensor:
        order = _memory_order(shape, layout, conv.plain_layout)
        stored = function.argument(name, [shape[dim] for dim in order], element)
        return function.permute(stored, [order.index(dim) for dim in range(len(order))])

    def result(tensor: TorchTensor, layout: str) -> TorchTensor:
        return function.permute(tensor, _memory_order(tensor.shape, layout, conv.plain_layout))

    def empty(shape: Sequence[int]) -> TorchTensor:
        dtype = TORCH_DTYPES[element]
        return function.aten("empty.memory_format", shape, dtype, *[None] * 4, shape=shape, element=element)

    if not conv.gradients:
        x, w = (
            argument("x", conv.in_shape, conv.in_layout),
            argument("w", conv.filter_shape, conv.filter_layout),
        )
        y = function.aten("convolution", x, w, None, *settings, shape=conv.out_shape)
        if conv.adds_bias:
            y = function.aten(
                "add.Tensor", y, function.argument("bias", bias_shape, element), 1, shape=y.shape
            )
        return [result(y, conv.out_layout)]

    dy, of_input = argument("dy", conv.out_shape, conv.out_layout), "input" in conv.gradients
    x = empty(conv.in_shape) if of_input else argument("x", conv.in_shape, conv.in_layout)
    w = argument("w", conv.filter_shape, conv.filter_layout) if of_input else empty(conv.filter_shape)
    mask, like = (of_input, not of_input, False), x if of_input else w
    types = [like.type if wanted else "!torch.none" for wanted in mask]
    name = function.aten_results("convolution_backward", (dy, x, w, None, *settings, mask), types)
    gradient = TorchTensor(f"{name}#{mask.index(True)}", like.shape, element)
    results = [result(gradient, conv.in_layout if of_input else conv.filter_layout)]
    if "bias" in conv.gradients:
        summed = [dim for dim, size in enumerate(dy.shape) if size != bias_shape[dim]]
        results += [
            function.aten("sum.dim_IntList", dy, summed, True, None, shape=bias_shape) if summed else dy
        ]
    return results


def _memory_order(shape: Sequence[int], layout: str, plain: str) -> list[int]:
    """Return a tensor's dimensions in the order of memory. fusilli leaves those of size 1 in their places."""
    moved = iter(plain.index(letter) for letter in layout if shape[plain.index(letter)] > 1)
    return [dim if size == 1 else next(moved) for dim, size in enumerate(shape)]
