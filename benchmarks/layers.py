"""The layers whose spaces `record_spaces.py` records, each as a function of its own.

The sizes are those of BERT, GPT-2, T5, Phi, Qwen, Whisper, Swin, Stable Diffusion, VGG, YOLO and MobileNet. None is
from a model or a kernel that another benchmark here judges specmgr on.
"""

from collections.abc import Sequence

Shape = Sequence[int]

_CONSTANTS = """
  %none = torch.constant.none
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %exact = torch.constant.str "none"
  %zero = torch.constant.float 0.0
  %small = torch.constant.float 1.0e-5
  %last = torch.constant.int -1"""
_INT, _BOOL, _LIST, _NONE = "!torch.int", "!torch.bool", "!torch.list<int>", "!torch.none"


class Layer:
    """A function in the torch dialect, as PyTorch's exporter writes it. Values are pairs of a name and a type."""

    def __init__(self, name: str, element: str) -> None:
        self.name, self._element = f"{name}_{element}", element
        self._arguments: list[str] = []
        self._lines: list[str] = []

    def tensor(self, *shape: int) -> tuple[str, str]:
        value = f"%arg{len(self._arguments)}", self._type(shape)
        self._arguments.append(": ".join(value))
        return value

    def number(self, number: int) -> tuple[str, str]:
        return self._add(f"torch.constant.int {number}", _INT)

    def numbers(self, *numbers: int) -> tuple[str, str]:
        names = ", ".join(self.number(number)[0] for number in numbers)
        return self._add(
            f"torch.prim.ListConstruct {names} : ({', '.join([_INT] * len(numbers))}) -> {_LIST}", _LIST
        )

    def op(self, name: str, shape: Shape, *operands: tuple[str, str]) -> tuple[str, str]:
        names, types = (", ".join(part) for part in zip(*operands, strict=True))
        return self._add(f"torch.aten.{name} {names} : {types} -> {self._type(shape)}", self._type(shape))

    def returning(self, value: tuple[str, str]) -> tuple[str, str]:
        """Return the layer's name and its text."""
        head = f"func.func @{self.name}({', '.join(self._arguments)}) -> {value[1]}"
        body = "\n".join([_CONSTANTS, *self._lines, f"  return {value[0]} : {value[1]}"])
        return self.name, f"{head} attributes {{torch.assume_strict_symbolic_shapes}} {{{body}\n}}"

    def _type(self, shape: Shape) -> str:
        return f"!torch.vtensor<[{','.join(map(str, shape))}],{self._element}>"

    def _add(self, text: str, kind: str) -> tuple[str, str]:
        self._lines.append(f"  %{len(self._lines)} = {text}")
        return f"%{len(self._lines) - 1}", kind


NONE, FALSE, TRUE, LAST = ("%none", _NONE), ("%false", _BOOL), ("%true", _BOOL), ("%last", _INT)


def _sizes(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def linear(m: int, n: int, k: int, element: str = "f16", gelu: bool = False) -> tuple[str, str]:
    layer = Layer(f"linear_{_sizes(m, n, k)}", element)
    result = layer.op("linear", (m, n), layer.tensor(m, k), layer.tensor(n, k), layer.tensor(n))
    return layer.returning(layer.op("gelu", (m, n), result, ("%exact", "!torch.str")) if gelu else result)


def matmul(*sizes: int, element: str = "f16") -> tuple[str, str]:
    *batch, m, n, k = sizes
    layer, name = Layer(f"mm_{_sizes(*sizes)}", element), "bmm" if batch else "mm"
    return layer.returning(
        layer.op(name, (*batch, m, n), layer.tensor(*batch, m, k), layer.tensor(*batch, k, n))
    )


def convolution(
    batch: int,
    side: int,
    inputs: int,
    outputs: int,
    size: int,
    stride: int = 1,
    groups: int = 1,
    element: str = "f16",
) -> tuple[str, str]:
    layer = Layer(f"conv_{_sizes(batch, side, inputs, outputs, size)}_stride{stride}", element)
    image, weight = (
        layer.tensor(batch, inputs, side, side),
        layer.tensor(outputs, inputs // groups, size, size),
    )
    steps = [layer.numbers(number, number) for number in (stride, size // 2, 1)]
    rest = (FALSE, layer.numbers(0, 0), layer.number(groups))
    shape = (batch, outputs, side // stride, side // stride)
    result = layer.op("convolution", shape, image, weight, layer.tensor(outputs), *steps, *rest)
    return layer.returning(layer.op("relu", shape, result))


def attention(heads: int, queries: int, keys: int, depth: int) -> tuple[str, str]:
    layer = Layer(f"attention_{_sizes(heads, queries, keys, depth)}", "f16")
    tensors = [layer.tensor(1, heads, length, depth) for length in (queries, keys, keys)]
    rest = (NONE, ("%zero", "!torch.float"), FALSE, NONE, FALSE)
    return layer.returning(
        layer.op("scaled_dot_product_attention", (1, heads, queries, depth), *tensors, *rest)
    )


def layer_norm(rows: int, width: int, element: str = "f16") -> tuple[str, str]:
    layer = Layer(f"layer_norm_{_sizes(rows, width)}", element)
    operands = (layer.tensor(rows, width), layer.numbers(width), layer.tensor(width), layer.tensor(width))
    return layer.returning(
        layer.op("layer_norm", (rows, width), *operands, ("%small", "!torch.float"), FALSE)
    )


def softmax(rows: int, width: int, element: str = "f16") -> tuple[str, str]:
    layer = Layer(f"softmax_{_sizes(rows, width)}", element)
    return layer.returning(layer.op("softmax.int", (rows, width), layer.tensor(rows, width), LAST, NONE))


def total(rows: int, width: int, axis: int, element: str) -> tuple[str, str]:
    layer = Layer(f"sum_{_sizes(rows, width)}_axis{axis}", element)
    operands = (layer.tensor(rows, width), layer.numbers(axis), FALSE, NONE)
    return layer.returning(layer.op("sum.dim_IntList", [(width, rows)[axis]], *operands))


def gated(*shape: int, element: str = "f16", broadcast: bool = False) -> tuple[str, str]:
    layer = Layer(f"gated_{_sizes(*shape)}", element)
    gate = layer.op("silu", shape, layer.tensor(*shape))
    return layer.returning(
        layer.op("mul.Tensor", shape, gate, layer.tensor(*shape[-1 if broadcast else 0 :]))
    )


def permute(shape: Shape, order: Shape, element: str = "f16") -> tuple[str, str]:
    layer = Layer(f"permute_{_sizes(*shape)}", element)
    permuted = [shape[axis] for axis in order]
    return layer.returning(layer.op("permute", permuted, layer.tensor(*shape), layer.numbers(*order)))


def _into_f32(name: str, op: str, lhs: Shape, rhs: Shape, result: Shape, element: str) -> tuple[str, str]:
    """Write a linalg op with no epilogue, as front ends other than PyTorch's make them."""
    a, b, c = (
        f"tensor<{_sizes(*lhs)}x{element}>",
        f"tensor<{_sizes(*rhs)}x{element}>",
        f"tensor<{_sizes(*result)}xf32>",
    )
    text = f"""func.func @{name}_{element}(%a: {a}, %b: {b}) -> {c} {{
  %zeros = arith.constant dense<0.0> : {c}
  %c = linalg.{op} ins(%a, %b : {a}, {b}) outs(%zeros : {c}) -> {c}
  return %c : {c}
}}"""
    return f"{name}_{element}", text


def plain_matmul(*sizes: int, transposed: bool = False, element: str = "f16") -> tuple[str, str]:
    *batch, m, n, k = sizes
    op, b = ("batch_matmul", "b, ") if batch else ("matmul", "")
    used = ("m, k", "n, k" if transposed else "k, n", "m, n")
    maps = ", ".join(f"affine_map<({b}m, n, k) -> ({b}{loops})>" for loops in used)
    shapes = ((*batch, m, k), (*batch, *((n, k) if transposed else (k, n))), (*batch, m, n))
    name = f"plain_{'mmt' if transposed else 'mm'}_{_sizes(*sizes)}"
    return _into_f32(name, f"{op} indexing_maps = [{maps}]", *shapes, element)


def channels_last(batch: int, side: int, inputs: int, outputs: int, stride: int = 1) -> tuple[str, str]:
    op = f"conv_2d_nhwc_hwcf {{dilations = dense<1> : vector<2xi64>, strides = dense<{stride}> : vector<2xi64>}}"
    padded = (side - 1) * stride + 3
    shapes = ((batch, padded, padded, inputs), (3, 3, inputs, outputs), (batch, side, side, outputs))
    return _into_f32(f"nhwc_{_sizes(batch, side, inputs, outputs)}_stride{stride}", op, *shapes, "f16")


LAYERS = dict(
    [
        *(linear(*s) for s in [(384, 1024, 1024), (1024, 4800, 1600), (154, 320, 768), (128, 2560, 10240)]),
        *(
            linear(*s)
            for s in [(25088, 288, 96), (16, 3584, 3584), (1, 8960, 1536), (4, 2048, 5632), (1, 896, 4864)]
        ),
        *(linear(*s, gelu=True) for s in [(3072, 4096, 1024), (1500, 5120, 1280), (392, 1536, 384)]),
        *(matmul(*s) for s in [(512, 512, 2048), (1, 3072, 1024), (25, 1024, 64, 1024), (192, 49, 49, 32)]),
        *(
            plain_matmul(*s)
            for s in [(8192, 640, 2560), (2048, 5120, 1280), (32, 6144, 2048), (777, 1600, 1600)]
        ),
        *(plain_matmul(*s) for s in [(32, 512, 512, 64), (8, 2048, 256, 512), (256, 256, 4096)]),
        *(
            plain_matmul(*s, transposed=True)
            for s in [(4096, 3072, 3072), (1024, 1024, 4096), (96, 11008, 2048)]
        ),
        *(
            plain_matmul(*s, transposed=True)
            for s in [(900, 900, 520), (20, 1024, 1024, 80), (8192, 1280, 320)]
        ),
        *(linear(*s, "f32") for s in [(512, 768, 3072), (200, 512, 512), (1, 4096, 1024)]),
        *(matmul(*s, element="f32") for s in [(48, 256, 256, 64), (4096, 256, 256)]),
        *(plain_matmul(*s, element="f32") for s in [(2048, 2048, 512), (640, 640, 1280)]),
        plain_matmul(1536, 768, 768, transposed=True, element="f32"),
        *(convolution(*s) for s in [(2, 64, 320, 320, 3), (4, 80, 128, 256, 3, 2), (16, 20, 512, 256, 1)]),
        *(convolution(*s) for s in [(1, 20, 512, 512, 3), (16, 56, 144, 144, 3, 1, 144)]),
        convolution(1, 80, 64, 64, 3, element="f32"),
        *(channels_last(*s) for s in [(1, 128, 256, 256), (2, 16, 1280, 1280), (4, 40, 128, 256, 2)]),
        *(channels_last(*s) for s in [(32, 14, 512, 512), (4, 64, 64, 96)]),
        *(
            attention(*s)
            for s in [(16, 384, 384, 64), (10, 4096, 4096, 64), (28, 1024, 1024, 128), (96, 577, 577, 64)]
        ),
        *(
            attention(*s)
            for s in [(32, 2048, 2048, 80), (20, 1024, 77, 64), (192, 256, 256, 32), (28, 1, 2048, 128)]
        ),
        *(layer_norm(*s) for s in [(3072, 1024), (25088, 96), (16, 2560)]),
        layer_norm(4096, 1600, "f32"),
        *(softmax(*s) for s in [(16384, 1024), (64, 32128)]),
        softmax(12288, 256, "f32"),
        *(total(*s) for s in [(8192, 4096, 1, "f32"), (64, 40960, 1, "f32"), (2048, 16384, 1, "f16")]),
        *(total(*s) for s in [(4096, 1024, 0, "f32"), (20480, 49, 1, "f16")]),
        *(gated(*s) for s in [(1024, 8960), (4096, 11008), (16, 5632)]),
        gated(8192, 1280, element="f32", broadcast=True),
        gated(3072, 4096, broadcast=True),
        permute((8, 384, 16, 64), (0, 2, 1, 3)),
        permute((2, 320, 4096), (0, 2, 1)),
        permute((4096, 1600), (1, 0), "f32"),
    ]
)
