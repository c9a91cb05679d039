"""Read MIOpenDriver's commands, and print the ops that iree-turbine's BOO gives IREE for a convolution.

Where BOO reads a command differently from MIOpenDriver, BOO is followed.

BOO does not use PyTorch's convolution. It pads, flips and spreads the operands so that each pass is one
`linalg.generic`, whose loops are the result's dimensions and then the others of the second operand.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.model.library_commands.problems import (
    PLAIN_LAYOUTS,
    CommandOptions,
    CommandParser,
    ConvProblem,
    Gradient,
    MatmulProblem,
    UnsupportedCommandError,
    check_shapes,
    checked_convolution,
    matrix_orders,
    real_number,
)
from specmgr.model.library_commands.torch_text import TORCH_DTYPES, TorchFunction, TorchTensor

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
    **{"in_cast_type": "U", "wei_cast_type": "R", "out_cast_type": "T"},
    **{"tensor_vect": "Z", "vector_length": "L"},
    # These say only how the driver runs and checks it.
    **{"wall": "w", "search": "s", "solution": "S", "printconv": "P", "dump_output": "o", "gpualloc": "G"},
    **{"verification_cache": "C", "in_data": "d", "weights": "e", "in_bias": "a", "dout_data": "D"},
    **{"math_type": "M", "tuning_policy": "&", "init_output_nan": "N"},
    **_RUN_OPTIONS,
}
_GEMM_OPTIONS = {
    **{"a_h": "m", "a_w": "k", "b_w": "n", "batch_count": "b", "transA": "u", "transB": "v"},
    **{"isColMajor": "C", "alpha": "A", "beta": "B", "forw": "F", **_RUN_OPTIONS},
}
_CONV_PARSER, _GEMM_PARSER = CommandParser(_CONV_OPTIONS), CommandParser(_GEMM_OPTIONS)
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
_SPATIAL = "DHW"


def read_miopen_conv(command: str, words: Sequence[str], is_logged: bool) -> list[ConvProblem]:
    options = _CONV_PARSER.parse(words)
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
        return _transposed(_as_logged(conv, options, is_logged), options, passes, bias)
    conv = checked_convolution(_with_pad_mode(conv, options))
    return [replace(conv, gradients=gradients, adds_bias=bias and not gradients) for gradients in passes]


def read_miopen_gemm(command: str, words: Sequence[str]) -> list[MatmulProblem]:
    options = _GEMM_PARSER.parse(words)
    _require_usual(options, _USUAL_GEMM)
    # BOO takes the width of A for its rows, where MIOpenDriver takes its height.
    m, k, n = (options.number(name, 256) for name in ("a_w", "a_h", "b_w"))
    flip_a, flip_b = (bool(options.number(name, 0, least=0)) for name in ("transA", "transB"))
    if options.number("isColMajor", 0, least=0):
        # The same memory then holds the transposed matrices, by rows.
        m, n, flip_a, flip_b = n, m, flip_b, flip_a
    (rows, columns, depth), transposed = {
        "1": ((m, n, k), (flip_a, flip_b)),
        "2": ((m, k, n), (False, not flip_b)),  # The gradient of A is that of C times B's transpose.
        "3": ((k, n, m), (not flip_a, False)),  # The gradient of B is A's transpose times that of C.
    }[options.choice("forw", ("1", "2", "3"), "1")]
    batch, element = options.number("batch_count", 1), GEMM_ELEMENTS[command]
    check_shapes((batch, m, k), (batch, k, n), (batch, m, n))
    orders = matrix_orders(batch, transposed)
    return [MatmulProblem("BOO", rows, columns, depth, batch, (element, element, element), orders)]


def _require_usual(options: CommandOptions, usual: Mapping[str, int]) -> None:
    for name in sorted(usual.keys() & options.given.keys()):
        text = options.given[name]
        is_usual = text == str(usual[name]) or (
            not name.endswith("_type") and real_number(f"--{name}", text) == usual[name]
        )
        if not is_usual:
            raise UnsupportedCommandError(f"--{name} {text} is not supported")


def _with_pad_mode(conv: ConvProblem, options: CommandOptions) -> ConvProblem:
    mode = options.choice("pad_mode", ("default", "same", "valid"), "default")
    if mode == "default" or (max(conv.dilations) > 1 and max(conv.window) > 1):  # The driver then ignores it.
        return conv
    along = zip(conv.image, conv.window, conv.strides, strict=True)
    same = tuple(max(window - (size % stride or stride), 0) // 2 for size, window, stride in along)
    return replace(conv, pads=same if mode == "same" else (0,) * len(same))


def _as_logged(conv: ConvProblem, options: CommandOptions, is_logged: bool) -> ConvProblem:
    """Allow for how MIOpen logs a transposed convolution: with the channels of one group, and no output padding."""
    doubts = []
    has_padding = any(name.startswith("trans_output_pad") for name in options.given)
    if is_logged:
        conv = replace(conv, out_channels=conv.out_channels * conv.groups)
        if max(conv.strides) > 1 and not has_padding:
            doubts.append(
                "MIOpen logs no output padding for a transposed convolution, so it is tuned with none; "
                "if the model has some, add -Y and -X to the line"
            )
    elif conv.groups > 1 and "time" in options.given:  # It may be from a log that has lost its prefixes.
        doubts.append(
            "-k of a transposed convolution is read as all its output channels; "
            "if the line is from MIOpen's log, which has those of one group, multiply -k by -g"
        )
    return replace(conv, doubts=tuple(doubts))


def _transposed(
    conv: ConvProblem, options: CommandOptions, passes: Sequence[tuple[Gradient, ...]], bias: bool
) -> list[ConvProblem]:
    """Express a transposed convolution's passes as those of the plain convolution in the other direction.

    The forward pass of each is the input's gradient of the other.
    """
    wanted = [gradient for gradients in passes for gradient in gradients or ("forward",)]
    if bias or "bias" in wanted:
        raise UnsupportedCommandError("a transposed convolution is tuned only with no bias")
    extras = options.along("trans_output_pad", conv.plain_layout, 0, least=0)
    if any(extra >= stride for extra, stride in zip(extras, conv.strides, strict=True)):
        raise UnsupportedCommandError("the output's padding is tuned only where it is less than the stride")
    along = zip(conv.image, conv.strides, conv.pads, conv.reaches, extras, strict=True)
    image = tuple(
        stride * (size - 1) - 2 * pad + reach + 1 + extra for size, stride, pad, reach, extra in along
    )
    plain = replace(
        conv,
        image=image,
        in_channels=conv.out_channels,
        out_channels=conv.in_channels,
        in_layout=conv.out_layout,
        out_layout=conv.in_layout,
    )
    mirrored: Mapping[str, tuple[Gradient, ...]] = {"forward": ("input",), "input": (), "weight": ("weight",)}
    return [replace(checked_convolution(plain), gradients=mirrored[one]) for one in wanted]


def boo_convolution(function: TorchFunction, conv: ConvProblem) -> list[TorchTensor]:
    """Add the arguments and the ops of a convolution or of its gradients, and return the results."""
    passes = _Passes(function, conv)
    if not conv.gradients:
        return [passes.forward()]
    dy = passes.argument("dy", passes.out)
    compute = {"input": passes.input_gradient, "weight": passes.weight_gradient, "bias": passes.bias_gradient}
    return [compute[gradient](dy) for gradient in conv.gradients]


@dataclass(frozen=True)
class _Labelled:
    """A tensor with a letter for each dimension: Group, Batch, Input and Output channel, and D, H and W."""

    tensor: TorchTensor
    dims: str

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.tensor.shape, strict=True))


class _Passes:
    """Adds the passes of one convolution to a function."""

    def __init__(self, function: TorchFunction, conv: ConvProblem) -> None:
        self._function, self._conv, self._spatial = function, conv, conv.plain_layout[2:]
        self.image = self._stored(conv.in_shape, conv.in_layout, "BI")
        self.filter = self._stored(conv.filter_shape, conv.filter_layout, "OI")
        self.out = self._stored(conv.out_shape, conv.out_layout, "BO")
        self._pads, self._reaches = self._along(conv.pads), self._along(conv.reaches)
        self._strides, self._dilations = self._along(conv.strides), self._along(conv.dilations)

    def argument(self, name: str, sizes: Mapping[str, int]) -> _Labelled:
        tensor = self._function.argument(name, list(sizes.values()), self._conv.element)
        return _Labelled(tensor, "".join(sizes))

    def forward(self) -> TorchTensor:
        x, w = self.argument("x", self.image), self.argument("w", self.filter)
        x, w = self._grouped(x, "I"), self._grouped(w, "O")
        y = self._convolve(self._padded(x, self._pads), w, self.out, "O", self._strides, self._dilations)
        if not self._conv.adds_bias:
            return y
        bias = self._function.argument("bias", [self.out["O"]], y.element)
        inner_dims = list(reversed(self.out)).index("O")
        shape = [self.out["O"]] + [1] * inner_dims
        bias = self._function.aten("view", bias, shape, shape=shape)
        return self._function.aten("add.Tensor", y, bias, 1, shape=y.shape)

    def input_gradient(self, dy: _Labelled) -> TorchTensor:
        """Convolve the output's gradient, with zeros between and around its elements, with the flipped filter."""
        dy, w = self._grouped(dy, "O"), self._grouped(self.argument("w", self.filter), "O")
        if flipped := [index for index, dim in enumerate(w.dims) if dim in _SPATIAL and w.sizes[dim] > 1]:
            w = _Labelled(self._function.aten("flip", w.tensor, flipped, shape=w.tensor.shape), w.dims)
        # Where the padding is wider than the window, which BOO refuses, the outermost elements reach no input.
        excess = {dim: max(self._pads[dim] - self._reaches[dim], 0) for dim in self._spatial}
        margins = {dim: self._reaches[dim] - self._pads[dim] + excess[dim] for dim in self._spatial}
        needed = {dim: self.image[dim] + self._reaches[dim] for dim in self._spatial}
        if max(self._conv.strides) == 1:
            dy = self._padded(dy, margins)
        else:
            dy = self._spread(dy, margins, {dim: needed[dim] + 2 * excess[dim] for dim in self._spatial})
        for dim in filter(excess.get, self._spatial):
            axis, start, end = dy.dims.index(dim), excess[dim], excess[dim] + needed[dim]
            shape = list((dy.sizes | {dim: needed[dim]}).values())
            sliced = self._function.aten("slice.Tensor", dy.tensor, axis, start, end, 1, shape=shape)
            dy = _Labelled(sliced, dy.dims)
        return self._convolve(dy, w, self.image, "I", dict.fromkeys(self._spatial, 1), self._dilations)

    def weight_gradient(self, dy: _Labelled) -> TorchTensor:
        """Convolve the input with the output's gradient, so that strides and dilations change places."""
        x, dy = self._grouped(self.argument("x", self.image), "I"), self._grouped(dy, "O")
        x = self._padded(x, self._pads)
        return self._convolve(x, dy, self.filter, "O", self._dilations, self._strides)

    def bias_gradient(self, dy: _Labelled) -> TorchTensor:
        summed = [index for index, dim in enumerate(dy.dims) if dim != "O"]
        return self._function.aten("sum.dim_IntList", dy.tensor, summed, False, None, shape=[self.out["O"]])

    def _along(self, values: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(self._spatial, values, strict=True))

    def _stored(self, shape: tuple[int, ...], layout: str, letters: str) -> dict[str, int]:
        """Return a tensor's sizes in the order of memory. `letters` are the names that its N and C get.

        BOO reads layouts from strides, and assumes channels-last wherever the strides allow it.
        """
        sizes, last = dict(zip(self._conv.plain_layout, shape, strict=True)), f"N{self._spatial}C"
        same = [dim for dim in layout if sizes[dim] > 1] == [dim for dim in last if sizes[dim] > 1]
        names = dict(zip("NC", letters, strict=True))
        return {names.get(dim, dim): sizes[dim] for dim in (last if same and len(last) > 3 else layout)}

    def _with_groups(self, sizes: Mapping[str, int], channel: str) -> dict[str, int]:
        groups, split = self._conv.groups, dict[str, int]()
        for dim, size in sizes.items():
            split |= {"G": groups, dim: size // groups} if dim == channel and groups > 1 else {dim: size}
        return split

    def _grouped(self, value: _Labelled, channel: str) -> _Labelled:
        if (sizes := self._with_groups(value.sizes, channel)) == value.sizes:
            return value
        place, parts = value.dims.index(channel), [sizes["G"], sizes[channel]]
        tensor = self._function.aten("unflatten.int", value.tensor, place, parts, shape=list(sizes.values()))
        return _Labelled(tensor, "".join(sizes))

    def _padded(self, value: _Labelled, pads: Mapping[str, int]) -> _Labelled:
        widths = [pads.get(dim, 0) for dim in reversed(value.dims) for _ in ("before", "after")]
        shape = [size + 2 * pads.get(dim, 0) for dim, size in value.sizes.items()]
        padded = self._function.aten("constant_pad_nd", value.tensor, widths, 0, shape=shape)
        return _Labelled(padded, value.dims)

    def _spread(self, value: _Labelled, offsets: Mapping[str, int], sizes: Mapping[str, int]) -> _Labelled:
        """Put a tensor's elements a stride apart, in zeros that have these spatial sizes."""
        function, source = self._function, value.tensor
        shape, dtype = list({**value.sizes, **sizes}.values()), TORCH_DTYPES[source.element]
        zeros = function.aten("zeros", shape, dtype, None, None, None, shape=shape, element=source.element)
        starts = [offsets.get(dim, 0) for dim in value.dims]
        steps = [self._strides.get(dim, 1) for dim in value.dims]
        inserted = function.add(
            f"tensor.insert_slice {function.to_builtin(source)} into {function.to_builtin(zeros)}"
            f"{starts} {list(source.shape)} {steps} : {source.builtin_type} into {zeros.builtin_type}"
        )
        return _Labelled(function.from_builtin(inserted, shape, source.element), value.dims)

    def _convolve(
        self,
        image: _Labelled,
        window: _Labelled,
        result: Mapping[str, int],
        channel: str,
        strides: Mapping[str, int],
        dilations: Mapping[str, int],
    ) -> TorchTensor:
        """Slide one tensor over another. `channel` is the dimension of the result that groups divide."""
        function, sizes = self._function, self._with_groups(result, channel)
        # The window's own spatial loops are in lower case.
        own = [dim.lower() if dim in _SPATIAL else dim for dim in window.dims]
        loops = {dim: f"d{index}" for index, dim in enumerate(dict.fromkeys([*sizes, *own]))}

        def position(dim: str) -> str:
            return f"{loops[dim]} * {strides[dim]} + {loops[dim.lower()]} * {dilations[dim]}"

        indices = (
            [position(dim) if dim in _SPATIAL else loops[dim] for dim in image.dims],
            [loops[dim] for dim in own],
            [loops[dim] for dim in sizes],
        )
        maps = (f"affine_map<({', '.join(loops.values())}) -> ({', '.join(one)})>" for one in indices)
        iterators = ('"parallel"' if dim in sizes else '"reduction"' for dim in loops)
        traits = f"indexing_maps = [{', '.join(maps)}], iterator_types = [{', '.join(iterators)}]"
        y = _multiply_add(function, image.tensor, window.tensor, tuple(sizes.values()), traits)
        if y.element == "f32":
            y = function.convert(y, self._conv.element)
        if "G" not in sizes:
            return y
        group = list(sizes).index("G")
        return function.aten("flatten.using_ints", y, group, group + 1, shape=list(result.values()))


def _multiply_add(
    function: TorchFunction, lhs: TorchTensor, rhs: TorchTensor, shape: tuple[int, ...], traits: str
) -> TorchTensor:
    """Add a `linalg.generic` that sums products in 32 bits."""
    narrow = lhs.element
    wide, zero, extend = ("i32", "0", "extsi") if narrow == "i8" else ("f32", "0.0", "extf")
    kind, suffix = TorchTensor("", shape, wide).builtin_type, wide[0]
    names = f"{function.to_builtin(lhs)}, {function.to_builtin(rhs)}"
    inputs = f"{names} : {lhs.builtin_type}, {rhs.builtin_type}"
    constant = function.add(f"arith.constant {zero} : {wide}")
    empty = function.add(f"tensor.empty() : {kind}")
    zeros = function.add(f"linalg.fill ins({constant} : {wide}) outs({empty} : {kind}) -> {kind}")
    widened = [f"%{x}_wide = arith.{extend} %{x} : {narrow} to {wide}" for x in "ab" if narrow != wide]
    body = [
        *widened,
        f"%product = arith.mul{suffix} {'%a_wide, %b_wide' if widened else '%a, %b'} : {wide}",
        f"%total = arith.add{suffix} %sum, %product : {wide}",
        f"linalg.yield %total : {wide}",
    ]
    head = f"linalg.generic {{{traits}}}\n      ins({inputs}) outs({zeros} : {kind}) {{"
    block = "\n    ".join([f"^bb0(%a: {narrow}, %b: {narrow}, %sum: {wide}):", *body])
    return function.from_builtin(function.add(f"{head}\n  {block}\n  }} -> {kind}"), shape, wide)
