"""The problems that a kernel library is asked to solve, and the options of the commands that spell them."""

import argparse
import contextlib
import difflib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from specmgr.core.errors import InputError

Library = Literal["BOO", "fusilli"]
"""iree-turbine's BOO runs MIOpenDriver's commands. Each library gives IREE other ops for the same problem."""
Gradient = Literal["input", "weight", "bias"]


PLAIN_LAYOUTS = {1: "NCH", 2: "NCHW", 3: "NCDHW"}
"""PyTorch's order of a tensor's dimensions, by the number of spatial ones. A filter's N is its output channel."""
# The drivers keep sizes in C's `int`, and IREE counts a tensor's bytes in 64 bits.
_LARGEST_NUMBER = 2**31 - 1
_MOST_ELEMENTS = 2**48
_MOST_WORDS = 500
_NEGATIVE_VALUE = re.compile(r"(?<!\S)(-[^\d\s]|--\w+) (?=-[\d.]|-inf\b|-nan\b)")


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
    doubts: tuple[str, ...] = field(default=(), compare=False)
    """What its command leaves open, for a warning."""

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
class Stored:
    """A dense tensor."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    """Its dimensions in the order of memory."""
    element: str

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), self.element])


@dataclass(frozen=True)
class Addend(Stored):
    """A tensor that is scaled, broadcast and added to a product."""

    scale: float = 1.0


@dataclass(frozen=True)
class MatmulProblem:
    """The product of an m by k and a k by n matrix, times `alpha`, plus any addends, through any activation."""

    library: Library
    m: int
    n: int
    k: int
    batch: int
    elements: tuple[str, str, str]
    """The element types of the two operands and of the result."""
    orders: tuple[tuple[int, ...], ...]
    """Each operand's dimensions in the order of memory. With three, the first is the batch."""
    bias_element: str | None = None
    """The type of fusilli's bias, in which it also keeps the product."""
    alpha: float = 1.0
    addends: tuple[Addend, ...] = ()
    activation: str | None = None

    label = "gemm"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the two operands and of the result."""
        batch = (self.batch,) if len(self.orders[0]) == 3 else ()
        return [(*batch, self.m, self.k), (*batch, self.k, self.n), (*batch, self.m, self.n)]

    @property
    def has_epilogue(self) -> bool:
        return bool(self.alpha != 1 or self.addends or self.activation)


@dataclass(frozen=True)
class AttentionProblem:
    """PyTorch's scaled dot-product attention. The dimensions are batch, head, position and feature."""

    query: Stored
    key: Stored
    value: Stored
    mask: Stored | None
    is_causal: bool
    scale: float | None
    library: Library = "BOO"

    label = "attention"


Problem = ConvProblem | MatmulProblem | AttentionProblem


class UnsupportedCommandError(InputError):
    """A command is valid for its driver, but specmgr has no ops for it."""


@dataclass
class CommandOptions:
    """The values that a command gives, by the long name of each option."""

    given: dict[str, str]
    spellings: dict[str, str]
    """How an error names each option."""

    def number(self, name: str, default: int | None = None, least: int = 1) -> int:
        """Return a whole number. With no default, the option must be given."""
        text = self._text(name, None if default is None else str(default))
        if not (re.fullmatch(r"[0-9]{1,10}", text) and least <= int(text) <= _LARGEST_NUMBER):
            wanted = f"a whole number from {least} to {_LARGEST_NUMBER}"
            raise InputError(f"{self.spellings[name]} is '{text}', but must be {wanted}")
        return int(text)

    def real(self, name: str, default: float) -> float:
        return real_number(self.spellings[name], self._text(name, str(default)))

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if (text := self._text(name, default)) not in choices:
            raise InputError(f"{self.spellings[name]} is '{text}', but must be one of {', '.join(choices)}")
        return text

    def layout(self, name: str, plain: str) -> str:
        if sorted(text := self._text(name, plain)) != sorted(plain):
            wanted = f"an order of the letters {plain}"
            raise InputError(f"{self.spellings[name]} is '{text}', but must be {wanted}")
        return text

    def along(self, prefix: str, plain: str, default: int | None, least: int = 1) -> tuple[int, ...]:
        """Return the options of the spatial dimensions, such as `pad_h` and `pad_w` for the layout NCHW."""
        return tuple(self.number(f"{prefix}_{dim.lower()}", default, least) for dim in plain[2:])

    def _text(self, name: str, default: str | None) -> str:
        if (text := self.given.get(name, default)) is None:
            raise InputError(f"{self.spellings[name]} is missing")
        return text


class CommandParser:
    """Parses the options of one command. Make it once, since a log can have thousands of distinct lines."""

    def __init__(
        self, letters: Mapping[str, str], switches: Collection[str] = (), bare: Collection[str] = ()
    ) -> None:
        """`letters` has every option's long name with its letter, if it has one.

        `switches` take no value, and the `bare` options may come without one.
        """
        self._parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        self._spellings = {name: f"-{letter}" if letter else f"--{name}" for name, letter in letters.items()}
        self._options = {*self._spellings.values(), *(f"--{name}" for name in letters)}
        for name, spelling in self._spellings.items():
            nargs = 0 if name in switches else "?"  # `parse` reports a missing value, in its own words.
            self._parser.add_argument(
                *{spelling, f"--{name}"},
                dest=name,
                nargs=nargs,
                const="1" if name in bare else None,
                action=_Record,
            )

    def parse(self, words: Sequence[str]) -> CommandOptions:
        if len(words) > _MOST_WORDS:  # argparse's time grows with the square of their number.
            raise InputError(f"the command has {len(words)} words, far more than it has options")
        # argparse would take a value such as -1e-5 for an option, unless it is joined to its own.
        words = _NEGATIVE_VALUE.sub(r"\1=", " ".join(words)).split()
        parsed = argparse.Namespace(found=[])
        try:
            _, unknown = self._parser.parse_known_args(words, parsed)
        except argparse.ArgumentError as error:  # A switch has a value joined to it.
            switch = str(error.argument_name).split("/")
            unknown = [word for word in words if word not in switch and _option_in(word) in switch]
        if unknown:
            option = _option_in(unknown[0])
            nearest = difflib.get_close_matches(option, self._options, n=1) if option[:2] == "--" else ()
            advice = f"; did you mean {nearest[0]}?" if nearest else ""
            raise InputError(f"'{unknown[0]}' is not an option of this command{advice}")
        options = CommandOptions({}, dict(self._spellings))
        for name, spelling, value in parsed.found:
            if not value:
                raise InputError(f"{spelling} needs a value")
            options.given[name], options.spellings[name] = value, spelling
        return options


class _Record(argparse.Action):
    """Notes each option in order: its name, how the command spelt it, and its value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.found.append((self.dest, option_string, values if self.nargs else "1"))


def _option_in(word: str) -> str:
    """Return the option that a word starts with, without a value that is joined to it."""
    return word.partition("=")[0] if word.startswith("--") else word[:2]


def real_number(name: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise InputError(f"{name} is '{text[:40]}', but must be a finite number")


def matrix_orders(batch: int, transposed: Sequence[bool]) -> tuple[tuple[int, ...], ...]:
    """Return the order in memory of each of a matmul's operands."""
    plain, swapped = ((0, 1, 2), (0, 2, 1)) if batch > 1 else ((0, 1), (1, 0))
    return tuple(swapped if one else plain for one in transposed)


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
        if 0 in shape:
            raise UnsupportedCommandError("an empty tensor leaves nothing to tune")
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InputError(f"a tensor of {'x'.join(map(str, shape))} elements is too large for any device")
