"""The convolutions and matmuls that a kernel library is asked for, and the options of the commands that spell them."""

import difflib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from specmgr.core.errors import InputError

Library = Literal["BOO", "fusilli"]
"""iree-turbine's BOO runs MIOpenDriver's commands. Each library gives IREE other ops for the same problem."""
Gradient = Literal["input", "weight", "bias"]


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


# The drivers keep sizes in C's `int`, and IREE counts a tensor's bytes in 64 bits.
_LARGEST_NUMBER = 2**31 - 1
_MOST_ELEMENTS = 2**48


class UnsupportedCommandError(InputError):
    """A command is right for its driver, but specmgr has no ops for it."""


class CommandOptions:
    """The values that a command gives, by the long name of each option."""

    def __init__(
        self, words: Sequence[str], letters: Mapping[str, str], switches: Collection[str] = ()
    ) -> None:
        """`letters` has every option's long name with its letter, if it has one. `switches` take no value."""
        names = {f"--{name}": name for name in letters} | {f"-{x}": name for name, x in letters.items() if x}
        self.given: dict[str, str] = {}
        self._spelling = {name: f"-{letter}" if letter else f"--{name}" for name, letter in letters.items()}
        rest = iter(words)
        for word in rest:
            option, value = word.partition("=")[::2] if word[:2] == "--" else (word[:2], word[2:].lstrip("="))
            if option not in names or (value and names[option] in switches):
                nearest = difflib.get_close_matches(option, names, n=1) if option[:2] == "--" else ()
                advice = f"; did you mean {nearest[0]}?" if nearest else ""
                raise InputError(f"'{word}' is not an option of this command{advice}")
            name = names[option]
            value = "1" if name in switches else value or next(rest, "")
            if not value or value in names:
                raise InputError(f"{option} needs a value")
            self.given[name], self._spelling[name] = value, option

    def number(self, name: str, default: int | None = None, least: int = 1) -> int:
        """Return a whole number. With no default, the option must be given."""
        text = self._text(name, None if default is None else str(default))
        if not (re.fullmatch(r"[0-9]{1,10}", text) and least <= int(text) <= _LARGEST_NUMBER):
            wanted = f"a whole number from {least} to {_LARGEST_NUMBER}"
            raise InputError(f"{self._spelling[name]} is '{text}', but must be {wanted}")
        return int(text)

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if (text := self._text(name, default)) not in choices:
            raise InputError(f"{self._spelling[name]} is '{text}', but must be one of {', '.join(choices)}")
        return text

    def layout(self, name: str, plain: str) -> str:
        if sorted(text := self._text(name, plain)) != sorted(plain):
            raise InputError(
                f"{self._spelling[name]} is '{text}', but must be an order of the letters {plain}"
            )
        return text

    def along(self, prefix: str, plain: str, default: int | None, least: int = 1) -> tuple[int, ...]:
        """Return the options of the spatial dimensions, such as `pad_h` and `pad_w` for the layout NCHW."""
        return tuple(self.number(f"{prefix}_{dim.lower()}", default, least) for dim in plain[2:])

    def _text(self, name: str, default: str | None) -> str:
        if (text := self.given.get(name, default)) is None:
            raise InputError(f"{self._spelling[name]} is missing")
        return text


def checked_convolution(conv: ConvProblem) -> ConvProblem:
    if conv.in_channels % conv.groups or conv.out_channels % conv.groups:
        channels = f"{conv.in_channels} input and {conv.out_channels} output channels"
        raise InputError(f"{conv.groups} groups do not divide {channels}")
    if min(*conv.out_shape, *conv.image) < 1:
        raise InputError("the filter is larger than the padded image, so there is no output")
    check_shapes(conv.in_shape, conv.filter_shape, conv.out_shape)
    return conv


def check_shapes(*shapes: Sequence[int]) -> None:
    for shape in shapes:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InputError(f"a tensor of {'x'.join(map(str, shape))} elements is too large for any device")
