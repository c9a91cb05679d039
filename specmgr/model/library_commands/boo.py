"""The ops that iree-turbine's BOO gives IREE for a convolution.

BOO does not use PyTorch's convolution. It pads, flips and spreads the operands so that each pass is one
`linalg.generic`, whose loops are the result's dimensions and then the others of the second operand.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from specmgr.model.library_commands.problems import ConvProblem
from specmgr.model.library_commands.torch_text import TORCH_DTYPES, TorchFunction, TorchTensor

_SPATIAL = "DHW"


@dataclass(frozen=True)
class _Labelled:
    """A tensor with a letter for each dimension: Group, Batch, Input and Output channel, and D, H and W."""

    tensor: TorchTensor
    dims: str

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.tensor.shape, strict=True))


def boo_convolution(function: TorchFunction, conv: ConvProblem) -> list[TorchTensor]:
    """Add the arguments and the ops of a convolution or of its gradients, and return the results."""
    passes = _Passes(function, conv)
    if not conv.gradients:
        return [passes.forward()]
    dy = passes.argument("dy", passes.out)
    compute = {"input": passes.input_gradient, "weight": passes.weight_gradient, "bias": passes.bias_gradient}
    return [compute[gradient](dy) for gradient in conv.gradients]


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
        shape = [self.out["O"], *[1] * list(reversed(self.out)).index("O")]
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
            bounds = (dy.dims.index(dim), excess[dim], excess[dim] + needed[dim], 1)
            shape = list((dy.sizes | {dim: needed[dim]}).values())
            dy = _Labelled(self._function.aten("slice.Tensor", dy.tensor, *bounds, shape=shape), dy.dims)
        return self._convolve(dy, w, self.image, "I", dict.fromkeys(self._spatial, 1), self._dilations)

    def weight_gradient(self, dy: _Labelled) -> TorchTensor:
        """Convolve the input with the output's gradient, so that strides and dilations change places."""
        x, dy = self._grouped(self.argument("x", self.image), "I"), self._grouped(dy, "O")
        return self._convolve(
            self._padded(x, self._pads), dy, self.filter, "O", self._dilations, self._strides
        )

    def bias_gradient(self, dy: _Labelled) -> TorchTensor:
        summed = [index for index, dim in enumerate(dy.dims) if dim != "O"]
        return self._function.aten("sum.dim_IntList", dy.tensor, summed, False, None, shape=[self.out["O"]])

    def _along(self, values: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(self._spatial, values, strict=True))

    def _stored(self, shape: tuple[int, ...], layout: str, letters: str) -> dict[str, int]:
        """Return a tensor's sizes in the order of memory. `letters` are the names that its N and C get.

        BOO reads layouts from strides, and takes any that cannot be told from channels-last for that.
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
        return _Labelled(
            self._function.aten("constant_pad_nd", value.tensor, widths, 0, shape=shape), value.dims
        )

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
        if y.element == "f32" != (element := self._conv.element):
            y = function.aten(
                "to.dtype", y, TORCH_DTYPES[element], False, False, None, shape=y.shape, element=element
            )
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
    inputs = (
        f"{function.to_builtin(lhs)}, {function.to_builtin(rhs)} : {lhs.builtin_type}, {rhs.builtin_type}"
    )
    constant, empty = (
        function.add(f"arith.constant {zero} : {wide}"),
        function.add(f"tensor.empty() : {kind}"),
    )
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
