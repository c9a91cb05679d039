"""The op that is made of each kind of command computes what NumPy does from the definition.

Inputs are -1, 0 and 1, and sums are short, so every element type holds the results exactly.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from iree import runtime

from specmgr.core import elements

from support.command_kit import cpu_module

HAL_TYPES = {"f32": "FLOAT_32", "f16": "FLOAT_16", "bf16": "BFLOAT_16", "i8": "INT_8"}
RANDOM = np.random.default_rng(0)


def values(*shape):
    return RANDOM.integers(-1, 2, shape)


def squeezed(shape):
    return [size for size in shape if size > 1]


def assert_computes(command, element, inputs, expected, result=None):
    """Run a command's function on the CPU. Dimensions of size 1 may be anywhere."""
    vmfb, call = cpu_module(command)
    config = runtime.Config("local-sync")
    module = runtime.VmModule.copy_buffer(config.vm_instance, vmfb)
    context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
    arguments, results = runtime.VmVariantList(len(inputs)), runtime.VmVariantList(len(expected))
    types = [element] * len(inputs) if isinstance(element, str) else element
    for array, kind, taken in zip(inputs, types, call.inputs, strict=True):
        assert squeezed(taken.shape) == squeezed(array.shape)
        data = np.ascontiguousarray(array, elements.dtype(kind)).ravel().view(np.uint8)
        place = (runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT, config.device)
        buffer = config.device.allocator.allocate_buffer_copy(*place, data)
        hal_type = getattr(runtime.HalElementType, HAL_TYPES[kind])
        arguments.push_ref(runtime.HalBufferView(buffer, list(taken.shape), hal_type))
    context.invoke(module.lookup_function(call.function), arguments, results)
    assert len(results) == len(expected)
    for index, wanted in enumerate(expected):
        view = results.get_as_object(index, runtime.HalBufferView)
        raw = view.map().asarray([view.byte_length], np.dtype(np.uint8))
        assert squeezed(view.shape) == squeezed(wanted.shape)
        assert wanted.any()
        np.testing.assert_array_equal(
            raw.view(elements.dtype(result or element)).astype(float), wanted.ravel()
        )


@dataclass
class Conv:
    """A convolution with random tensors in PyTorch's order, and its results by their definitions."""

    image: tuple = (6, 5)
    window: tuple = (3, 2)
    strides: tuple = (1, 1)
    pads: tuple = (0, 0)
    dilations: tuple = (1, 1)
    groups: int = 1
    channels: tuple = (4, 6)

    def __post_init__(self):
        (ins, outs), spatial = self.channels, range(len(self.image))
        self.x, self.w, self.bias = (
            values(2, ins, *self.image),
            values(outs, ins // self.groups, *self.window),
            values(outs),
        )
        self.bias[0] = 1
        starts = [
            range(
                -self.pads[d],
                self.image[d] + self.pads[d] - self.dilations[d] * (self.window[d] - 1),
                self.strides[d],
            )
            for d in spatial
        ]
        self.dy = values(2, outs, *map(len, starts))
        self.y, self.dx, self.dw = (np.zeros_like(like) for like in (self.dy, self.x, self.w))
        self.db = self.dy.sum((0, *(d + 2 for d in spatial)))
        for out, *rest in np.ndindex(*self.dy.shape[1:], *self.window):
            place, tap = rest[: len(spatial)], rest[len(spatial) :]
            source = [starts[d][place[d]] + tap[d] * self.dilations[d] for d in spatial]
            if all(0 <= source[d] < self.image[d] for d in spatial):
                first = out // (outs // self.groups) * (ins // self.groups)
                of_x = (slice(None), slice(first, first + ins // self.groups), *source)
                of_w, of_y = (out, slice(None), *tap), (slice(None), out, *place)
                self.y[of_y] += self.x[of_x] @ self.w[of_w]
                self.dx[of_x] += np.outer(self.dy[of_y], self.w[of_w])
                self.dw[of_w] += self.dy[of_y] @ self.x[of_x]
        self.biased = self.y + self.bias.reshape(-1, *[1] * len(spatial))
        self.plain = "NC" + "DHW"[-len(spatial) :]

    def options(self, *layouts, image=None, channels=None):
        sizes = {"in": image or self.image, "fil": self.window, "conv_stride": self.strides}
        sizes |= {"pad": self.pads, "dilation": self.dilations}
        words = [
            f"--{name}_{dim} {size}"
            for name in sizes
            for dim, size in zip(self.plain[2:].lower(), sizes[name], strict=True)
        ]
        words += [
            f"--{name}_layout {layout}" for name, layout in zip(("in", "fil", "out"), layouts, strict=True)
        ]
        ins, outs = channels or self.channels
        return f"-n 2 -c {ins} -k {outs} -g {self.groups} --spatial_dim {len(self.image)} {' '.join(words)}"

    def stored(self, name, layout):
        return getattr(self, name).transpose([self.plain.index(letter) for letter in layout])


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


STRIDED = {"strides": (2, 3), "pads": (1, 1), "groups": 2}
DILATED = {"dilations": (2, 3), "pads": (2, 1)}
ONE_STRIDE = {"strides": (1, 2), "pads": (1, 0)}
WIDELY_PADDED = {"pads": (3, 2)}
DEPTHWISE = {"groups": 4, "channels": (4, 4), "pads": (1, 1)}
VOLUME = {
    "image": (4, 5, 3),
    "window": (2, 3, 2),
    "strides": (2, 1, 1),
    "pads": (1, 0, 1),
    "dilations": (1, 2, 1),
}
CONV_NAMES = {"f32": "conv", "f16": "convfp16", "bf16": "convbfp16"}


@pytest.mark.parametrize("passes", [1, 10])
@pytest.mark.parametrize(
    ("element", "layouts", "shape"),
    [
        ("bf16", "NHWC NHWC NHWC", STRIDED),
        slow("f32", "NCHW NCHW NCHW", DILATED),
        slow("f16", "NCHW NCHW NCHW", STRIDED),
        slow("f16", "NHWC CHWN NCHW", ONE_STRIDE),
        slow("f32", "NHWC NHWC NHWC", WIDELY_PADDED),
        slow("f32", "NCHW NCHW NCHW", WIDELY_PADDED | {"strides": (2, 2)}),
        slow("f16", "NHWC NHWC NHWC", DEPTHWISE),
        slow("bf16", "NDHWC NDHWC NDHWC", VOLUME),
        slow("f32", "NCDHW NCDHW NCDHW", VOLUME | {"groups": 2}),
    ],
)
def test_miopen_s_convolutions_and_their_gradients(element, layouts, shape, passes):
    conv, (image, weights, out) = Conv(**shape), layouts.split()
    command = f"{CONV_NAMES[element]} {conv.options(image, weights, out)} -F {passes} -b 1"
    x, w = conv.stored("x", image), conv.stored("w", weights)
    if passes == 1:
        assert_computes(command, element, [x, w, conv.bias], [conv.stored("biased", out)])
    else:
        gradients = [conv.stored("dx", image), conv.stored("dw", weights), conv.db]
        assert_computes(command, element, [conv.stored("dy", out), w, x], gradients)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("passes", "inputs", "result"), [(1, ("x", "w"), "y"), (2, ("dy", "w"), "dx"), (4, ("dy", "x"), "dw")]
)
def test_each_of_miopen_s_passes_alone_and_its_mirror_in_a_transposed_convolution(passes, inputs, result):
    conv, layouts = Conv(**STRIDED), ["NHWC"] * 3
    tensors = [conv.stored(name, "NHWC") for name in inputs], [conv.stored(result, "NHWC")]
    assert_computes(f"convfp16 {conv.options(*layouts)} -F {passes}", "f16", *tensors)
    backwards = conv.options(*layouts, image=conv.y.shape[2:], channels=conv.channels[::-1])
    mirrored = {1: 2, 2: 1, 4: 4}[passes]
    assert_computes(f"convfp16 {backwards} -m trans -Y 1 -X 2 -F {mirrored}", "f16", *tensors)


@pytest.mark.slow
def test_miopen_s_convolution_of_integers():
    conv = Conv(**STRIDED)
    assert_computes(f"convint8 {conv.options(*['NCHW'] * 3)}", "i8", [conv.x, conv.w], [conv.y], "i32")


@pytest.mark.parametrize("passes", [1, slow(2), slow(4)])
@pytest.mark.parametrize(
    ("element", "layout", "shape"),
    [("f16", "NHWC", STRIDED), slow("f32", "NCHW", DILATED), slow("bf16", "NDHWC", VOLUME)],
)
def test_fusilli_s_convolutions_and_their_gradients(element, layout, shape, passes):
    conv = Conv(**shape)
    switch = {"f32": "", "f16": "--fp16", "bf16": "--bf16"}[element]
    command = f"--iter 1 conv {switch} {conv.options(layout, layout, layout)} -F {passes} --bias"
    x, w, dy, y, dx, dw = (conv.stored(name, layout) for name in ("x", "w", "dy", "biased", "dx", "dw"))
    tensors = {1: ([x, w, conv.bias], [y]), 2: ([dy, w], [dx, conv.db]), 4: ([dy, x], [dw, conv.db])}
    assert_computes(command, element, *tensors[passes])


A, B, C = values(5, 7), values(7, 3), values(5, 3)
AS, BS, BIAS = values(2, 5, 7), values(2, 7, 3), np.array([[1, -1, 1]])
GEMM, MATMUL = "--a_w 5 --a_h 7 --b_w 3", "matmul -M 5 -K 7 -N 3"


@pytest.mark.parametrize(
    ("command", "element", "inputs", "expected"),
    [
        (f"gemmfp16 {GEMM} --transA 1", "f16", [A.T, B], A @ B),
        slow(f"gemm {GEMM} -v 1", "f32", [A, B.T], A @ B),
        slow(f"gemmbfp16 {GEMM} -b 2 -u 1", "bf16", [AS.swapaxes(1, 2), BS], AS @ BS),
        slow(f"gemm {GEMM} -C 1 -u 1", "f32", [B.T, A], (A @ B).T),
        slow(f"gemm {GEMM} -F 2", "f32", [C, B], C @ B.T),
        slow(f"gemm {GEMM} -F 3", "f32", [A, C], A.T @ C),
        (f"{MATMUL} --a_type bf16 --b_type bf16 --out_type bf16 --transB", "bf16", [A, B.T], A @ B),
        slow(
            f"{MATMUL} --a_type f16 --b_type f16 --out_type f32 --bias --bias_type f32 --transA",
            ["f16", "f16", "f32"],
            [A.T, B, BIAS],
            A @ B + BIAS,
        ),
        slow(f"{MATMUL} -B 2 --a_type f32 --b_type bf16 --out_type f32", ["f32", "bf16"], [AS, BS], AS @ BS),
    ],
)
def test_matmuls(command, element, inputs, expected):
    assert_computes(command, element, inputs, [expected], "f32" if isinstance(element, list) else element)
