"""Read MIOpenDriver's commands. Where iree-turbine's BOO reads one in another way, BOO is followed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from specmgr.core.errors import InputError
from specmgr.model.library_commands.problems import (
    PLAIN_LAYOUTS,
    CommandOptions,
    ConvProblem,
    Gradient,
    MatmulProblem,
    UnsupportedCommandError,
    check_shapes,
    checked_convolution,
)

CONV_ELEMENTS = {"conv": "f32", "convfp16": "f16", "convbfp16": "bf16", "convint8": "i8"}
GEMM_ELEMENTS = {"gemm": "f32", "gemmfp16": "f16", "gemmbfp16": "bf16"}

_RUN_OPTIONS = {"iter": "i", "verify": "V", "time": "t"}
_CONV_OPTIONS = {
    **{"batchsize": "n", "in_channels": "c", "out_channels": "k", "group_count": "g", "spatial_dim": "_"},
    **{"in_d": "!", "in_h": "H", "in_w": "W", "fil_d": "@", "fil_h": "y", "fil_w": "x"},
    **{"conv_stride_d": "#", "conv_stride_h": "u", "conv_stride_w": "v"},
    **{"pad_d": "$", "pad_h": "p", "pad_w": "q", "pad_mode": "z", "pad_val": "r"},
    **{"dilation_d": "^", "dilation_h": "l", "dilation_w": "j"},
    **{"trans_output_pad_d": "%", "trans_output_pad_h": "Y", "trans_output_pad_w": "X"},
    **{"in_layout": "I", "fil_layout": "f", "out_layout": "O", "forw": "F", "mode": "m", "bias": "b"},
    **{
        "in_cast_type": "U",
        "wei_cast_type": "R",
        "out_cast_type": "T",
        "tensor_vect": "Z",
        "vector_length": "L",
    },
    # These say only how the driver runs and checks it.
    **{"wall": "w", "search": "s", "solution": "S", "printconv": "P", "dump_output": "o", "gpualloc": "G"},
    **{"verification_cache": "C", "in_data": "d", "weights": "e", "in_bias": "a", "dout_data": "D"},
    **_RUN_OPTIONS,
}
_GEMM_OPTIONS = {
    **{"a_h": "m", "a_w": "k", "b_w": "n", "batch_count": "b", "transA": "u", "transB": "v"},
    **{"isColMajor": "C", "alpha": "A", "beta": "B", "forw": "F", **_RUN_OPTIONS},
}
# specmgr has ops only for these values of these options.
_USUAL_CONV = {"pad_val": 0, "tensor_vect": 0, "in_cast_type": -1, "wei_cast_type": -1, "out_cast_type": -1}
_USUAL_GEMM = {"alpha": 1, "beta": 0}

# For each value of -F, the gradients of each function that it stands for. The forward pass has none.
# BOO has 1, 2, 4 and those from 6 on. The others are MIOpenDriver's sums of passes.
_PASSES: Mapping[str, Sequence[tuple[Gradient, ...]]] = {
    "0": [(), ("input",), ("weight",)],
    "1": [()],
    "2": [("input",)],
    "3": [(), ("input",)],
    "4": [("weight",)],
    "5": [(), ("weight",)],
    "6": [("input", "weight")],
    "7": [("bias",)],
    "8": [("input", "bias")],
    "9": [("weight", "bias")],
    "10": [("input", "weight", "bias")],
}


def read_miopen_conv(command: str, words: Sequence[str]) -> list[ConvProblem]:
    options = CommandOptions(words, _CONV_OPTIONS)
    _require_usual(options, _USUAL_CONV)
    names = ("in_layout", "fil_layout", "out_layout")
    ranks = (len(options.given[name]) - 2 for name in names if name in options.given)
    stated = int(options.choice("spatial_dim", ("1", "2", "3"), "2"))
    # BOO lets a layout say how many dimensions there are.
    plain = PLAIN_LAYOUTS[next((rank for rank in ranks if rank != stated and rank in PLAIN_LAYOUTS), stated)]
    in_layout, filter_layout, out_layout = (options.layout(name, plain) for name in names)
    conv = ConvProblem(
        library="BOO",
        element=CONV_ELEMENTS[command],
        batch=options.number("batchsize", 100),
        in_channels=options.number("in_channels", 3),
        out_channels=options.number("out_channels", 32),
        groups=options.number("group_count", 1, least=0) or 1,
        image=options.along("in", plain, 32),
        window=options.along("fil", plain, 3),
        strides=options.along("conv_stride", plain, 1),
        pads=options.along("pad", plain, 0, least=0),
        dilations=options.along("dilation", plain, 1),
        in_layout=in_layout,
        filter_layout=filter_layout,
        out_layout=out_layout,
    )
    passes, bias = _PASSES[options.choice("forw", _PASSES, "1")], bool(options.number("bias", 0, least=0))
    if conv.element == "i8" and (bias or any(passes)):
        raise UnsupportedCommandError("convint8 is tuned only for the forward pass, with no bias")
    if options.choice("mode", ("conv", "trans"), "conv") == "trans":
        return _transposed(conv, options, passes, bias)
    conv = checked_convolution(_with_pad_mode(conv, options))
    return [replace(conv, gradients=gradients, adds_bias=bias and not gradients) for gradients in passes]


def _with_pad_mode(conv: ConvProblem, options: CommandOptions) -> ConvProblem:
    mode = options.choice("pad_mode", ("default", "same", "valid"), "default")
    if mode == "default" or (max(conv.dilations) > 1 and max(conv.window) > 1):  # The driver then ignores it.
        return conv
    along = zip(conv.image, conv.window, conv.strides, strict=True)
    same = tuple(max(window - (size % stride or stride), 0) // 2 for size, window, stride in along)
    return replace(conv, pads=same if mode == "same" else (0,) * len(same))


def _transposed(
    conv: ConvProblem, options: CommandOptions, passes: Sequence[tuple[Gradient, ...]], bias: bool
) -> list[ConvProblem]:
    """A transposed convolution is the input's gradient of the plain one that goes the other way, and the reverse."""
    wanted = [gradient for gradients in passes for gradient in gradients or ("forward",)]
    if bias or "bias" in wanted:
        raise UnsupportedCommandError("a transposed convolution is tuned only with no bias")
    extras = options.along("trans_output_pad", conv.plain_layout, 0, least=0)
    if any(extra >= stride for extra, stride in zip(extras, conv.strides, strict=True)):
        raise UnsupportedCommandError("the output's padding is tuned only where it is less than the stride")
    along = zip(conv.image, conv.strides, conv.pads, conv.reaches, extras, strict=True)
    plain = replace(
        conv,
        image=tuple(
            stride * (size - 1) - 2 * pad + reach + 1 + extra for size, stride, pad, reach, extra in along
        ),
        in_channels=conv.out_channels,
        out_channels=conv.in_channels,
        in_layout=conv.out_layout,
        out_layout=conv.in_layout,
    )
    mirrored: Mapping[str, tuple[Gradient, ...]] = {"forward": ("input",), "input": (), "weight": ("weight",)}
    return [replace(checked_convolution(plain), gradients=mirrored[one]) for one in wanted]


def read_miopen_gemm(command: str, words: Sequence[str]) -> list[MatmulProblem]:
    options = CommandOptions(words, _GEMM_OPTIONS)
    _require_usual(options, _USUAL_GEMM)
    # BOO takes the width of A for its rows, where MIOpenDriver takes its height.
    m, k, n = (options.number(name, 256) for name in ("a_w", "a_h", "b_w"))
    flip_a, flip_b, by_columns = (
        bool(options.number(x, 0, least=0)) for x in ("transA", "transB", "isColMajor")
    )
    if by_columns:  # The same memory then holds the transposed matrices, by rows.
        m, n, flip_a, flip_b = n, m, flip_b, flip_a
    sizes, transposed = {
        "1": ((m, n, k), (flip_a, flip_b)),
        "2": ((m, k, n), (False, not flip_b)),  # The gradient of A is that of C times B's transpose.
        "3": ((k, n, m), (not flip_a, False)),  # The gradient of B is A's transpose times that of C.
    }[options.choice("forw", ("1", "2", "3"), "1")]
    batch, element = options.number("batch_count", 1), GEMM_ELEMENTS[command]
    check_shapes((batch, m, k), (batch, k, n), (batch, m, n))
    return [MatmulProblem("BOO", *sizes, batch, (element, element, element), transposed)]


def _require_usual(options: CommandOptions, usual: Mapping[str, int]) -> None:
    for name in sorted(usual.keys() & options.given.keys()):
        text = options.given[name]
        try:
            differs = text != str(usual[name]) if name.endswith("_type") else float(text) != usual[name]
        except ValueError:
            raise InputError(f"--{name} is '{text}', but must be a number") from None
        if differs:
            raise UnsupportedCommandError(f"--{name} {text} is not supported")
