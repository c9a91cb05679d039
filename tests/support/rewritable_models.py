"""Small models in PyTorch's dialect, each with ops that a rewrite is for."""

import math
from dataclasses import dataclass

import numpy as np

_TYPES = {"f16": np.float16, "f32": np.float32}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    element: str

    @property
    def type(self):
        return f"!torch.vtensor<{list(self.shape)},{self.element}>"


class Model:
    """Prints ops as PyTorch's importer does. Its weights are random constants."""

    def __init__(self, element="f32"):
        self._element, self._lines, self._arguments = element, [], []
        self._random = np.random.default_rng(0)

    def text(self, *results):
        arguments = ", ".join(f"{one.name}: {one.type}" for one in self._arguments)
        names, types = ", ".join(one.name for one in results), ", ".join(one.type for one in results)
        return "\n".join(
            [f"func.func @main({arguments}) -> ({types}) {{", *self._lines, f"return {names} : {types}", "}"]
        )

    def input(self, *shape):
        self._arguments.append(Tensor(f"%in{len(self._arguments)}", shape, self._element))
        return self._arguments[-1]

    def weight(self, *shape):
        values = (self._random.standard_normal(shape) / math.sqrt(shape[-1])).astype(_TYPES[self._element])
        kind = f"tensor<{'x'.join(map(str, shape))}x{self._element}>"
        return self._tensor(f'torch.vtensor.literal(dense<"0x{values.tobytes().hex()}"> : {kind}) :', shape)

    def op(self, name, shape, *operands, element=None):
        names, types = zip(*map(self._operand, operands), strict=True)
        return self._tensor(f"torch.aten.{name} {', '.join(names)} : {', '.join(types)} ->", shape, element)

    def linear(self, x, width, bias=True):
        weights = self.weight(width, x.shape[-1]), self.weight(width) if bias else None
        return self.op("linear", (*x.shape[:-1], width), x, *weights)

    def slice(self, x, dimension, start, end, step=1):
        shape = _with(x.shape, dimension, len(range(start, end, step)))
        return self.op("slice.Tensor", shape, x, dimension, start, end, step)

    def cat(self, pieces, dimension):
        size = sum(piece.shape[dimension] for piece in pieces)
        return self.op("cat", _with(pieces[0].shape, dimension, size), list(pieces), dimension)

    def view(self, x, *shape):
        return self.op("view", shape, x, list(shape))

    def heads(self, x, width):
        batch, length, count = *x.shape[:2], x.shape[2] // width
        split = self.view(x, batch, length, count, width)
        return self.op("transpose.int", (batch, count, length, width), split, 1, 2)

    def attention(self, query, *others):
        """Repeat the heads of the keys and the values as needed, and attend to them."""
        repeated = []
        for one in others:
            batch, count, *rest = one.shape
            wide = (batch, count, query.shape[1] // count, *rest)
            expanded = self.op("expand", wide, self.view(one, batch, count, 1, *rest), list(wide), False)
            repeated.append(self.view(expanded, *query.shape[:2], *rest))
        return self.op(
            "scaled_dot_product_attention", query.shape, query, *repeated, None, 0.0, False, None, False
        )

    def rotated(self, x, cos, sin):
        width = x.shape[3]
        low, high = self.slice(x, 3, 0, width // 2), self.slice(x, 3, width // 2, width)
        turned = self.cat([self.op("neg", high.shape, high), low], 3)
        terms = self.op("mul.Tensor", x.shape, x, cos), self.op("mul.Tensor", x.shape, turned, sin)
        return self.op("add.Tensor", x.shape, *terms, 1)

    def _tensor(self, text, shape, element=None):
        result = Tensor(f"%v{len(self._lines)}", tuple(shape), element or self._element)
        self._lines.append(f"{result.name} = {text} {result.type}")
        return result

    def _operand(self, value):
        if isinstance(value, Tensor):
            return value.name, value.type
        if isinstance(value, list):
            names, types = zip(*map(self._operand, value), strict=True)
            kind = f"!torch.list<{'vtensor' if isinstance(value[0], Tensor) else 'int'}>"
            text = f"torch.prim.ListConstruct {', '.join(names)} : ({', '.join(types)}) -> {kind}"
        else:
            name = "none" if value is None else type(value).__name__
            kind, text = (
                f"!torch.{name}",
                f"torch.constant.{name} {'' if value is None else str(value).lower()}",
            )
        self._lines.append(f"%v{len(self._lines)} = {text}")
        return f"%v{len(self._lines) - 1}", kind


def _with(shape, dimension, size):
    return (*shape[:dimension], size, *shape[dimension + 1 :])


def fused_attention(element="f32"):
    model = Model(element)
    whole = model.linear(model.input(2, 32, 64), 192)
    parts = (model.slice(whole, 2, start, start + 64) for start in (0, 64, 128))
    return model.text(model.attention(*(model.heads(part, 32) for part in parts)))


def gated(element="f32", returns_whole=False):
    model = Model(element)
    whole = model.linear(model.input(2, 32, 64), 256)
    hidden, gate = model.slice(whole, 2, 0, 128), model.slice(whole, 2, 128, 256)
    product = model.op("mul.Tensor", gate.shape, hidden, model.op("sigmoid", gate.shape, gate))
    return model.text(product, *[whole] * returns_whole)


def grouped_attention(
    element="f32", batch=1, length=32, key_heads=2, cached=0, own_angles=False, returns_heads=True
):
    """A decoder's attention, which returns its new keys and values too."""
    model = Model(element)
    x, angles = model.input(batch, length, 128), [model.input(length, 32) for _ in range(2)]
    query, key, value = (model.heads(model.linear(x, 32 * n), 32) for n in (4, key_heads, key_heads))
    query, key = model.rotated(query, *angles), model.rotated(key, *angles[:: -1 if own_angles else 1])
    seen = [key, value]
    if cached:
        seen = [model.cat([model.input(batch, key_heads, cached, 32), one], 2) for one in seen]
    return model.text(model.attention(query, *seen), *[key, value] * returns_heads)


def normed_attention(element="f32", key_heads=2):
    """The queries and the keys each have a norm of their own before they are rotated."""
    model = Model(element)
    x, angles = model.input(1, 32, 128), [model.input(32, 32) for _ in range(2)]

    def heads(count, has_norm=True):
        split = model.view(model.linear(x, 32 * count), *(shape := (1, 32, count, 32)))
        if has_norm:
            rows, squares = (1, 32, count, 1), model.op("pow.Tensor_Scalar", shape, split, 2)
            mean = model.op(
                "add.Scalar", rows, model.op("mean.dim", rows, squares, [3], True, None), 0.001, 1
            )
            split = model.op("mul.Tensor", shape, split, model.op("rsqrt", rows, mean))
            split = model.op(
                "mul.Tensor", shape, split, model.op("add.Scalar", (32,), model.weight(32), 1.0, 1)
            )
        return model.op("transpose.int", (1, count, 32, 32), split, 1, 2)

    query, key, value = heads(4), heads(key_heads), heads(key_heads, has_norm=False)
    return model.text(model.attention(model.rotated(query, *angles), model.rotated(key, *angles), value))


def spelt_attention(*steps, element="f16", scale=0.3, axis=3, returns_weights=False, length=20):
    """An attention of matmuls and a softmax, with some `steps` between."""
    model, shape = Model(element), (2, 3, length, length)
    query, key, value = (model.input(2, 3, length, 32) for _ in "qkv")
    scores = model.op("matmul", shape, query, model.op("transpose.int", (2, 3, 32, length), key, 2, 3))
    for step in steps:
        if step in ("mul", "div"):
            scores = model.op(f"{step}.Scalar", shape, scores, scale if step == "mul" else 1 / scale)
        elif step in ("bias", "whole bias"):
            bias = model.input(1, 3, 1 if step == "bias" else length, length)
            scores = model.op("add.Tensor", shape, bias, scores, 1)
        elif step == "pad":  # Where this meets a hidden row, their sum is minus infinity.
            padded = model.op("gt.Scalar", (2, 1, 1, length), model.input(2, 1, 1, length), 0.5, element="i1")
            low = model.op("masked_fill.Scalar", padded.shape, model.input(*padded.shape), padded, -60000.0)
            scores = model.op("add.Tensor", shape, scores, low, 1)
        elif step in ("hide rows", "hide keys"):
            thin = (2, 1, length, 1) if step == "hide rows" else (2, 1, 1, length)
            hidden = model.op("gt.Scalar", thin, model.input(*thin), 1.0, element="i1")
            scores = model.op("masked_fill.Scalar", shape, scores, hidden, -60000.0)
        else:
            scores = model.op(step, shape, scores)
    weights = model.op("_softmax", shape, scores, axis, False)
    return model.text(model.op("matmul", query.shape, weights, value), *[weights] * returns_weights)


def partly_rotated(element="f32"):
    model = Model(element)
    x, angles = model.input(2, 3, 10, 64), [model.input(10, 16) for _ in range(2)]
    return model.text(
        model.cat([model.rotated(model.slice(x, 3, 0, 16), *angles), model.slice(x, 3, 16, 64)], 3)
    )


def rolled(element="f32"):
    model = Model(element)
    x = model.input(2, 14, 10, 16)
    return model.text(model.op("relu", x.shape, model.op("roll", x.shape, x, [-3, 2], [1, 2])))


def merged_patches(element="f32"):
    model = Model(element)
    x = model.input(2, 8, 6, 24)
    corners = [
        model.slice(model.slice(x, 1, row, 8, 2), 2, column, 6, 2) for row in (0, 1) for column in (0, 1)
    ]
    return model.text(model.cat(corners, 3))


def concatenated(element="f32", sizes=(5, 1, 18), dimension=1):
    model = Model(element)
    return model.text(
        model.cat([model.input(*_with((3, 4, 16), dimension, size)) for size in sizes], dimension)
    )


def pooled(element="f32", size=1):
    model = Model(element)
    return model.text(
        model.op("_adaptive_avg_pool2d", (2, 16, size, size), model.input(2, 16, 7, 7), [size, size])
    )


def group_norm(element="f16", shape=(2, 16, 4, 4), groups=4):
    """The image is far from zero, so that a sum of squares about the wrong centre would show."""
    model = Model(element)
    x = model.op("add.Scalar", shape, model.input(*shape), 3.0, 1)
    weights = model.weight(shape[1]), model.weight(shape[1])
    return model.text(model.op("group_norm", shape, x, groups, *weights, 0.001, False))


def normed_convolutions(element="f16", batch=1):
    model = Model(element)
    x = model.input(batch, 32, 20, 18)
    for _ in range(2):
        x = model.op("conv2d", x.shape, x, model.weight(32, 32, 3, 3), None, [1, 1], [1, 1], [1, 1], 1)
        x = model.op("group_norm", x.shape, x, 8, model.weight(32), model.weight(32), 0.001, False)
    return model.text(x)


def grouped_convolution(element="f32", groups=4, stride=1):
    """It lies between two plain ones. With as many groups as channels, it is depthwise."""
    model, same = Model(element), ([1, 1], [0, 0], [1, 1], 1)
    x = model.input(2, 32, 10, 12)
    x = model.op("conv2d", x.shape, x, model.weight(32, 32, 1, 1), None, *same)
    shape, weights = (
        (2, 32, 10 // stride, 12 // stride),
        (model.weight(32, 32 // groups, 3, 3), model.weight(32)),
    )
    x = model.op("conv2d", shape, x, *weights, [stride] * 2, [1, 1], [1, 1], groups)
    return model.text(model.op("conv2d", shape, x, model.weight(32, 32, 1, 1), None, *same))


def plane_sums():
    model = Model()
    return model.text(
        model.op("sum.dim_IntList", (2, 24, 1, 1), model.input(2, 24, 56, 60), [2, 3], True, None)
    )


def total(element="f32", name="max", rows=256):
    model = Model(element)
    return model.text(model.op(name, (), model.input(2, rows, 512), *[None] * (name == "sum")))


REWRITABLE = {
    "fused attention": fused_attention,
    "gated": gated,
    "grouped attention": grouped_attention,
    "one key head": lambda element: grouped_attention(element, batch=2, key_heads=1, returns_heads=False),
    "decode": lambda element: grouped_attention(element, length=1, key_heads=4, cached=63),
    "grouped decode": lambda element: grouped_attention(element, length=1, cached=63),
    "batched decode": lambda element: grouped_attention(
        element, batch=2, length=1, cached=63, returns_heads=False
    ),
    "queries and keys with gains": normed_attention,
    "one key head with a gain": lambda element: normed_attention(element, key_heads=1),
    "spelt attention": lambda _: spelt_attention("mul"),
    "spelt attention with a bias": lambda _: spelt_attention("bias", "div", "bias"),
    "spelt attention with a mask": lambda _: spelt_attention("mul", "hide keys", "bias", "hide rows"),
    "spelt attention with two masks": lambda _: spelt_attention("mul", "hide rows", "pad"),
    "partly rotated": partly_rotated,
    "rolled": rolled,
    "merged patches": merged_patches,
    "concatenated": concatenated,
    "concatenated last": lambda element: concatenated(element, (24, 8), 2),
    "pooled": pooled,
    "pooled unevenly": lambda element: pooled(element, 3),
    "group norm": lambda _: group_norm(),
    "group norm of lines": lambda element: group_norm(element, (1, 12, 20, 18)),
    "group norm of a signal": lambda element: group_norm(element, (2, 12, 300)),
    "instance norm": lambda element: group_norm(element, (2, 6, 3, 10, 11), groups=6),
    "depthwise convolution": lambda element: grouped_convolution(element, groups=32, stride=2),
    "grouped convolution": grouped_convolution,
    "sum of planes": lambda _: plane_sums(),
    "maximum": total,
    "sum": lambda _: total("f32", "sum"),
}
"""Each takes the type of its elements."""
