"""The op that is made of each kind of command computes what NumPy does from the definition.

Inputs are -1, 0 and 1, and sums are short, so every element type holds the results exactly, except those
of an exponential.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from iree import runtime

from specmgr.core import elements

from support.command_kit import aten, cpu_module, hipblaslt

HAL_TYPES = {"f32": "FLOAT_32", "f16": "FLOAT_16", "bf16": "BFLOAT_16", "i8": "INT_8", "i1": "BOOL_8"}
RANDOM = np.random.default_rng(0)


def values(*shape):
    return RANDOM.integers(-1, 2, shape)


def squeezed(shape):
    return [size for size in shape if size > 1]


def assert_computes(command, element, inputs, expected, result=None, tolerance=0):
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
        got = raw.view(elements.dtype(result or element)).astype(float)
        np.testing.assert_allclose(got, wanted.ravel(), rtol=0, atol=tolerance)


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


# BLAS stores by columns, so each of its matrices is given here as its transpose. It computes A @ B, which is 5 by 3.
COLUMN = np.array([[1], [-1], [0], [1], [1]])
ROCBLAS = "./rocblas-bench -m 5 -n 3 -k 7"
F32 = "f32 f32 f32 f32"


def by_columns(*matrices):
    return [one.swapaxes(-1, -2) for one in matrices]


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("command", "element", "inputs", "expected", "result"),
    [
        (hipblaslt(5, 3, 7, "TN"), "bf16", [B, A.T], A @ B, "bf16"),
        slow(
            hipblaslt(
                5, 3, 7, "NT", "f16 f16 f16 f32", 2, -0.5, more="--bias_vector --bias_source d", then="relu"
            ),
            ["f16", "f32", "f16", "f16"],
            [C, COLUMN, B.T, A],
            np.maximum(2 * A @ B - C / 2 + COLUMN, 0),
            "f32",
        ),
        slow(hipblaslt(5, 3, 7, "NN", F32, batch=2, then="gelu"), "f32", [BS, AS], gelu(AS @ BS), "f32"),
        slow(hipblaslt(5, 3, 7, "NN", F32, then="swish"), "f32", [B, A], A @ B / (1 + np.exp(-A @ B)), "f32"),
        (f"{ROCBLAS} -f gemm -r h --transposeB T --beta 1", "f16", [C, B.T, A], A @ B + C, "f16"),
        slow(
            f"{ROCBLAS} -f gemm_strided_batched_ex --a_type i8_r --b_type i8_r --d_type i32_r --batch_count 2",
            "i8",
            [BS, AS],
            AS @ BS,
            "i32",
        ),
        slow(f"{ROCBLAS} -f gemm_ex --a_type h --b_type h --d_type s", "f16", [B, A], A @ B, "f32"),
        ("GemmAndBiasTunableOp_Half_TN,tn_5_3_7_ld_7_7_5", "f16", [COLUMN, B, A.T], A @ B + COLUMN, "f16"),
        slow("GemmTunableOp_BFloat16_NT,nt_5_3_7,Default,0.01", "bf16", [B.T, A], A @ B, "bf16"),
        slow("GemmStridedBatchedTunableOp_float_NN,nn_5_3_7_B_2_ld_5_7_5", "f32", [BS, AS], AS @ BS, "f32"),
    ],
)
def test_gemms_of_blas(command, element, inputs, expected, result):
    assert_computes(command, element, by_columns(*inputs), by_columns(expected), result, tolerance=1e-5)


def stored(array, *order):
    """Return a copy of an array that has its dimensions in this order in memory."""
    return array.transpose(order).copy().transpose(np.argsort(order))


@pytest.mark.parametrize(
    ("command", "inputs", "expected"),
    [
        (aten("addmm", BIAS[0], A, stored(B, 1, 0), 2, -1), [BIAS, A, B.T], 2 * BIAS - A @ B),
        slow(aten("mm", stored(A, 1, 0), np.tile(B, 2)[:, :3]), [A.T, B], A @ B),
        slow(aten("bmm", stored(AS, 1, 2, 0), BS), [AS.transpose(1, 2, 0), BS], AS @ BS),
    ],
)
def test_boo_s_matmuls_of_pytorch(command, inputs, expected):
    assert_computes(command, "bf16", inputs, [expected])


@pytest.mark.parametrize("kind", ["causal", slow("added mask"), slow("boolean mask")])
def test_boo_s_attention(kind):
    heads, scale = (2, 0.5) if kind == "added mask" else (4, None)
    query, key, value = values(2, 4, 8, 16), values(2, heads, 8, 16), values(2, heads, 8, 32)
    seen = np.tri(8, dtype=bool)
    mask = {"added mask": values(2, 1, 1, 8), "boolean mask": seen.T.copy()}.get(kind)
    added = {
        "causal": np.where(seen, 0, -np.inf),
        "boolean mask": np.where(seen.T, 0, -np.inf),
        "added mask": mask,
    }
    keys, weighed = (np.repeat(one, 4 // heads, axis=1) for one in (key, value))
    weights = np.exp(query @ keys.swapaxes(2, 3) * (scale or 16**-0.5) + added.get(kind, 0))
    expected = weights / weights.sum(3, keepdims=True) @ weighed
    arguments = (stored(query, 0, 2, 1, 3), key, value, mask, 0.0, kind == "causal", scale, heads < 4)
    command = aten("scaled_dot_product_attention", *arguments, element="float")
    inputs = [query.swapaxes(1, 2), key, value, *([] if mask is None else [mask])]
    types = ["i1" if one.dtype == bool else "f32" for one in inputs]
    assert_computes(command, types, inputs, [expected.swapaxes(1, 2)], "f32", tolerance=1e-4)
