"""PyTorch's ops that stock IREE gets wrong, or cannot import or compile."""

import numpy as np
import pytest

from specmgr.model.open import open_model

from support.onnx_models import run_imported


def pads(torch, functional):
    return [
        lambda x: functional.pad(x, (2, 1, 3, 0), "reflect"),
        lambda x: functional.pad(x.flatten(2), (3, 2), "reflect"),
        lambda x: functional.pad(x, (-2, 1, 3, -1), value=7.0),
        lambda x: functional.pad(x, (2, 1, 3, 0), "circular"),
    ]


def resizes(torch, functional):
    return [
        lambda x: functional.interpolate(x, (5, 17), mode="bilinear", antialias=True),
        lambda x: functional.interpolate(x, scale_factor=(0.6, 1.35), mode="bicubic", antialias=True),
        lambda x: functional.interpolate(x, (13, 17), mode="nearest-exact"),
        lambda x: functional.interpolate(x[:, None], scale_factor=(3, 5, 7)),
        lambda x: functional.interpolate(x, scale_factor=0.7),
    ]


def samples(torch, functional):
    def sample(**how):
        return lambda x: functional.grid_sample(x, x[:, :4, :5, :2] * 0.7, **how)

    return [
        sample(align_corners=False),
        sample(align_corners=True, padding_mode="border"),
        sample(align_corners=True, mode="nearest"),
    ]


def grouped_convolutions(torch, functional):
    def on_volumes(layer):
        return torch.nn.Sequential(torch.nn.Unflatten(2, (3, 3)), layer)

    transposed = {"output_padding": (1, 0, 2), "groups": 2, "dilation": (1, 2, 1)}
    return [
        torch.nn.ConvTranspose2d(6, 6, 4, 2, 1, groups=6),
        on_volumes(torch.nn.ConvTranspose3d(6, 4, (2, 3, 3), (2, 1, 3), (0, 3, 1), **transposed)),
        on_volumes(torch.nn.Conv3d(6, 4, 3, (2, 1, 2), (2, 0, 1), (2, 1, 1), groups=2)),
    ]


def others(torch, functional):
    return [
        lambda x: functional.fold(x.flatten(1, 2)[:, :8], (3, 6), 2),
        lambda x: torch.cdist(x, x.flip(1), p=1),
        lambda x: torch.stack(torch.meshgrid(x[0, 0, 0], torch.arange(3.0), indexing="xy")),
    ]


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("kind", [pads, resizes, samples, grouped_convolutions, others])
def test_the_imported_ops_compute_what_pytorch_does(torch, tmp_path, kind, is_dynamic):
    ops = kind(torch, torch.nn.functional)

    class Ops(torch.nn.ModuleList):
        def forward(self, x):
            return [op(x) for op in ops]

    module = Ops(op for op in ops if isinstance(op, torch.nn.Module)).requires_grad_(False)
    shapes = [{0: torch.export.Dim.DYNAMIC}] if is_dynamic else None
    model = open_model(module, torch.randn(2, 6, 9, 10), shapes)
    x = torch.randn(2 + is_dynamic, 6, 9, 10)
    actual = run_imported(model, tmp_path, x.numpy(), results=len(ops))
    for own, expected in zip(actual, module(x), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-4)


def test_an_image_of_any_size_can_be_shrunk_by_strides_and_brought_back(torch, tmp_path):
    nn = torch.nn

    class Hourglass(nn.Sequential):
        def forward(self, x):
            return nn.functional.interpolate(super().forward(x), x.shape[2:], mode="bilinear")

    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.PReLU(4), nn.Conv2d(4, 4, 4, padding="same"), nn.MaxPool2d(3, 2, 1)
    module, size = Hourglass(*layers).requires_grad_(False), torch.export.Dim.DYNAMIC
    model = open_model(module, torch.randn(1, 3, 32, 40), [{2: size, 3: size}])
    x = torch.randn(1, 3, 37, 22)
    np.testing.assert_allclose(*run_imported(model, tmp_path, x.numpy()), module(x), atol=1e-4)


def test_heads_can_be_merged_along_with_a_dynamic_batch_and_length(torch, tmp_path):
    module = torch.nn.TransformerEncoderLayer(48, 3, 64, batch_first=True).requires_grad_(False).eval()
    size = torch.export.Dim.DYNAMIC
    model = open_model(module, torch.randn(2, 7, 48), [{0: size, 1: size}])
    x = torch.randn(3, 5, 48)
    np.testing.assert_allclose(*run_imported(model, tmp_path, x.numpy()), module(x), atol=1e-4)
