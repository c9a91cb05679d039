"""The convolutions and matmuls that a kernel library is asked for, whichever command spelt them."""

from dataclasses import dataclass
from typing import Literal

Library = Literal["BOO", "fusilli"]
"""iree-turbine's BOO runs MIOpenDriver's commands. Each library gives IREE other ops for the same problem."""
Gradient = Literal["input", "weight", "bias"]

REPEATS = "specmgr.repeats"
"""The key, among a function's reflection attributes, of how many times a run of the model calls it."""

PLAIN_LAYOUTS = {1: "NCH", 2: "NCHW", 3: "NCDHW"}
"""PyTorch's order of a tensor's dimensions, by the number of spatial ones. A filter's N is its output channel."""


@dataclass(frozen=True)
class ConvProblem:
    """A convolution, or some of its gradients. Sizes are those of the forward pass, and shapes are in plain order."""

    library: Library
    element: str
    batch: int
    in_channels: int
    out_channels: int
    groups: int
    image: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    dilations: tuple[int, ...]
    in_layout: str
    filter_layout: str
    out_layout: str
    gradients: tuple[Gradient, ...] = ()
    """With none, it is the forward pass."""
    adds_bias: bool = False

    @property
    def plain_layout(self) -> str:
        return PLAIN_LAYOUTS[len(self.image)]

    @property
    def reaches(self) -> tuple[int, ...]:
        """How far the window's last element is from its first, along each dimension."""
        return tuple(step * (size - 1) for step, size in zip(self.dilations, self.window, strict=True))

    @property
    def in_shape(self) -> tuple[int, ...]:
        return self.batch, self.in_channels, *self.image

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.window

    @property
    def out_shape(self) -> tuple[int, ...]:
        along = zip(self.image, self.pads, self.reaches, self.strides, strict=True)
        sizes = ((size + 2 * pad - reach - 1) // stride + 1 for size, pad, reach, stride in along)
        return self.batch, self.out_channels, *sizes

    @property
    def label(self) -> str:
        """What it computes, in MIOpen's abbreviations."""
        words = {"input": "bwd", "weight": "wrw", "bias": "bias"}
        return "_".join(words[gradient] for gradient in self.gradients) or "fwd"


@dataclass(frozen=True)
class MatmulProblem:
    """The product of an m by k and a k by n matrix, either of which may be stored transposed."""

    library: Library
    m: int
    n: int
    k: int
    batch: int
    elements: tuple[str, str, str]
    """Those of the two operands and of the result."""
    transposed: tuple[bool, bool]
    bias_element: str | None = None

    label = "gemm"


Problem = ConvProblem | MatmulProblem
