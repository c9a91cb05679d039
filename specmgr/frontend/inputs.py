"""Make a call of a model from its signature and the user's `--input` values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from specmgr import elements
from specmgr.calls import Argument, Call, Input
from specmgr.errors import InputError
from specmgr.frontend.input_syntax import NULLS, SPELLINGS, GivenInput, read_scalar


def bind_inputs(
    function: str,
    arguments: Sequence[Argument],
    given: Sequence[GivenInput | None],
    assumed_size: int | None = None,
) -> Call:
    """Match `--input` values to arguments in order. Static arguments after the last one need none."""
    if len(given) > len(arguments):
        listed = ", ".join(map(str, arguments))
        raise InputError(
            f"@{function} takes {len(arguments)} arguments ({listed}), but --input gives {len(given)}"
        )
    if assumed_size is None and (missing := missing_inputs(function, arguments, len(given))):
        raise InputError(missing)
    inputs = [_assumed(argument, assumed_size or 1) for argument in arguments]
    for index, own in ((index, own) for index, own in enumerate(given) if own):
        bound = _bind(own, arguments[index], f"argument {index} of @{function}")
        inputs[index] = replace(bound, given=not own.value or own.value.data is not None)
    return Call(function, tuple(inputs))


def missing_inputs(function: str, arguments: Sequence[Argument], given: int) -> str | None:
    """Name the arguments that still need an `--input`, if any do."""
    needy = [i for i, argument in enumerate(arguments) if i >= given and argument.dynamic]
    if not needy:
        return None
    named = ", ".join(f"{i} ({arguments[i]})" for i in needy)
    example = " ".join(f"--input {a}".replace("?", "N") for a in arguments[: needy[-1] + 1])
    advice = f"give sizes in place of each N: `{example}`, or several sizes with --at"
    return f"@{function} has dynamic sizes in argument {named}; {advice}"


def read_parameter_files(texts: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Split `scope=file` or `file` into a scope and an absolute path."""
    files = []
    for text in texts:
        scope, _, name = text.partition("=") if "=" in text and not Path(text).exists() else ("", "", text)
        if not Path(name).is_file():
            raise InputError(f"--parameters {text}: there is no file {name}")
        files.append((scope, str(Path(name).resolve())))
    return tuple(files)


def _assumed(argument: Argument, dynamic_size: int = 1) -> Input:
    shape = argument.shape and tuple(dynamic_size if size < 0 else size for size in argument.shape)
    scalar = np.ones((), elements.dtype(argument.element)) if shape is None else None
    return Input(argument.element, shape, scalar, argument.storage)


def _bind(given: GivenInput, argument: Argument, place: str) -> Input:
    value = given.value
    if value is None:
        null = given.text in NULLS
        if argument.shape is None:
            return Input(argument.element, None, read_scalar("0" if null else given.text, argument.element))
        if not null or argument.used or argument.dynamic:
            raise InputError(f"--input {given.text} is no tensor, but {place} is {argument}; {SPELLINGS}")
        return _assumed(argument)
    shape, wanted = value.shape or (), argument.shape or ()
    if not argument.used and (not argument.dynamic or len(shape) >= len(wanted)):
        return replace(value, storage=argument.storage)
    pairs = zip(shape, wanted, strict=False)
    fits = len(shape) == len(wanted) and all(w in (-1, size) and size > 0 for size, w in pairs)
    if argument.storage and not (fits or argument.dynamic):  # To IREE, storage has a size and nothing more.
        needed = elements.size_bytes(argument.element, math.prod(wanted))
        if elements.size_bytes(value.element, math.prod(shape)) >= needed:
            return replace(value, storage=True)
    if not fits or _signless(value.element) != _signless(argument.element):
        raise InputError(
            f"--input {given.text} is {Argument(value.element, shape)}, but {place} is {argument}"
        )
    if argument.shape is None:
        return _assumed(argument) if value.data is None else Input(argument.element, None, value.data)
    return Input(argument.element, shape, value.data, argument.storage)


def _signless(element: str) -> str:
    return element.lstrip("su")
