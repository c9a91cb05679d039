"""What a front end makes of a model's file. A front end is a module with `convert(compiler, path)`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specmgr.errors import InputError, printable

_LONGEST_REASON = 300


@dataclass(frozen=True)
class ExampleInput:
    """An argument that was saved with the model."""

    spelling: str
    """As `--input` has it, with no values, such as `2x8xf32`."""
    data: Any = None
    """Its bytes, if they are worth more than random ones."""


@dataclass(frozen=True)
class Conversion:
    """A model as MLIR, and the weights that it loads by name."""

    mlir: str
    weights: Mapping[str, Any]
    """The bytes of each, by its key."""
    examples: Sequence[ExampleInput] = ()
    data_files: Sequence[Path] = ()
    """The files that were read beside the model's own."""


class UnusableModelError(InputError):
    """A front end cannot convert a model. The caller puts the model's name before the message."""


def unsupported(op: str, reason: str = "") -> UnusableModelError:
    what = f"the op {op}" if op else "this model"
    return UnusableModelError(printable(f"IREE cannot import {what}") + f": {brief(reason)}" * bool(reason))


def brief(error: BaseException | str) -> str:
    """Shorten what a framework says, which can run to pages, to its first paragraph."""
    line = printable(" ".join(str(error).strip().partition("\n\n")[0].split()) or repr(error))
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."
