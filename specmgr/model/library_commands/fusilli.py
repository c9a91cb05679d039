"""Read the commands `conv` and `matmul` of fusilli's benchmark driver, and print the ops that it gives IREE."""

from collections.abc import Mapping, Sequence

from specmgr.core.errors import InputError
from specmgr.model.library_commands.problems import (
    PLAIN_LAYOUTS,
    CommandParser,
    ConvProblem,
    Gradient,
    MatmulProblem,
    check_shapes,
    checked_convolution,
    matrix_orders,
)
from specmgr.model.library_commands.torch_text import TORCH_DTYPES, TorchFunction, TorchTensor

_ELEMENTS = ("f32", "f16", "bf16")
_REQUIRED_OF_CONV = {
    **{"mode": "F", "batchsize": "n", "in_channels": "c", "out_channels": "k", "in_h": "H", "in_w": "W"},
    **{"fil_h": "y", "fil_w": "x", "conv_stride_h": "u", "conv_stride_w": "v", "pad_h": "p", "pad_w": "q"},
    **{"dilation_h": "l", "dilation_w": "j"},
    **dict.fromkeys(["in_layout", "fil_layout", "out_layout", "spatial_dim"], ""),
}
_CONV_OPTIONS = {
    **_REQUIRED_OF_CONV,
    **{"group_count": "g", "bias": "b"},
    **dict.fromkeys(["in_d", "fil_d", "conv_stride_d", "pad_d", "dilation_d", "fp16", "bf16"], ""),
}
_MATMUL_OPTIONS = {
    **{"m": "M", "n": "N", "k": "K", "b": "B"},
    **dict.fromkeys(["a_type", "b_type", "out_type", "bias_type", "transA", "transB", "bias"], ""),
}
_CONV_PARSER = CommandParser(_CONV_OPTIONS, switches=("fp16", "bf16", "bias"))
_MATMUL_PARSER = CommandParser(_MATMUL_OPTIONS, switches=("transA", "transB", "bias"))
_GRADIENTS: Mapping[str, tuple[Gradient, ...]] = {"1": (), "2": ("input",), "4": ("weight",)}


def is_fusilli_conv(words: Sequence[str]) -> bool:
    """Tell fusilli's `conv` from MIOpenDriver's, where a line names neither driver."""
    if "--fp16" in words or "--bf16" in words:
        return True
    try:
        given = _CONV_PARSER.parse(words).given
    except InputError:
        return False
    return given.keys() >= _REQUIRED_OF_CONV.keys()


def read_fusilli_conv(words: Sequence[str]) -> list[ConvProblem]:
    options = _CONV_PARSER.parse(words)
    if {"fp16", "bf16"} <= options.given.keys():
        raise InputError("--fp16 and --bf16 cannot go together")
    plain = PLAIN_LAYOUTS[int(options.choice("spatial_dim", ("2", "3")))]
    layouts = (plain, f"N{plain[2:]}C")
    image, weights, out = (options.choice(f"{name}_layout", layouts) for name in ("in", "fil", "out"))
    mode, bias = options.choice("mode", _GRADIENTS), "bias" in options.given
    # The driver gives its result the layout of its first operand, whatever the option for that result says.
    if mode == "1":
        out = image
    elif mode == "2":
        image = out
    else:
        weights = out
    conv = ConvProblem(
        library="fusilli",
        element="f16" if "fp16" in options.given else "bf16" if "bf16" in options.given else "f32",
        batch=options.number("batchsize"),
        in_channels=options.number("in_channels"),
        out_channels=options.number("out_channels"),
        groups=options.number("group_count", 1),
        image=options.along("in", plain, None),
        window=options.along("fil", plain, None),
        strides=options.along("conv_stride", plain, None),
        pads=options.along("pad", plain, None, least=0),
        dilations=options.along("dilation", plain, None),
        in_layout=image,
        filter_layout=weights,
        out_layout=out,
        gradients=(*_GRADIENTS[mode], "bias") if bias and mode != "1" else _GRADIENTS[mode],
        adds_bias=bias and mode == "1",
    )
    return [checked_convolution(conv)]


def read_fusilli_matmul(words: Sequence[str]) -> list[MatmulProblem]:
    options = _MATMUL_PARSER.parse(words)
    m, n, k, batch = options.number("m"), options.number("n"), options.number("k"), options.number("b", 1)
    a, b, out = (options.choice(f"{name}_type", _ELEMENTS) for name in ("a", "b", "out"))
    if a != b and batch == 1:
        raise InputError("fusilli takes different types for A and B only in a batch, with -B 2 or more")
    check_shapes((batch, m, k), (batch, k, n), (batch, m, n))
    bias = options.choice("bias_type", _ELEMENTS) if "bias" in options.given else None
    orders = matrix_orders(batch, ("transA" in options.given, "transB" in options.given))
    return [MatmulProblem("fusilli", m, n, k, batch, (a, b, out), orders, bias)]


def fusilli_convolution(function: TorchFunction, conv: ConvProblem) -> list[TorchTensor]:
    """Add the arguments and the ops of a convolution or of its gradients, and return the results."""
    element, bias_shape = conv.element, (1, conv.out_channels, *[1] * len(conv.image))
    settings = (conv.strides, conv.pads, conv.dilations, False, (), conv.groups)

    def argument(name: str, shape: Sequence[int], layout: str) -> TorchTensor:
        return function.stored_argument(name, shape, _memory_order(shape, layout, conv.plain_layout), element)

    def result(tensor: TorchTensor, layout: str) -> TorchTensor:
        return function.permute(tensor, _memory_order(tensor.shape, layout, conv.plain_layout))

    def empty(shape: Sequence[int]) -> TorchTensor:
        dtype, unset = TORCH_DTYPES[element], (None, None, None, None)
        return function.aten("empty.memory_format", shape, dtype, *unset, shape=shape, element=element)

    if not conv.gradients:
        x = argument("x", conv.in_shape, conv.in_layout)
        w = argument("w", conv.filter_shape, conv.filter_layout)
        y = function.aten("convolution", x, w, None, *settings, shape=conv.out_shape)
        if conv.adds_bias:
            bias = function.argument("bias", bias_shape, element)
            y = function.aten("add.Tensor", y, bias, 1, shape=y.shape)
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
        total = function.aten("sum.dim_IntList", dy, summed, True, None, shape=bias_shape) if summed else dy
        results.append(total)
    return results


def _memory_order(shape: Sequence[int], layout: str, plain: str) -> list[int]:
    """Return a tensor's dimensions in the order of memory. fusilli leaves those of size 1 in their places."""
    moved = iter(plain.index(letter) for letter in layout if shape[plain.index(letter)] > 1)
    return [dim if size == 1 else next(moved) for dim, size in enumerate(shape)]
