"""Make the calls of a model from its signature and the values of `--input`."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from specmgr.core import elements
from specmgr.core.calls import Argument, Call, Input
from specmgr.core.errors import InputError

_NULLS = ("(null)", "(ignored)")
_SPELLINGS = "write a shape and a type such as 8x128xi64, with =VALUES if you like, or @file.npy"

_TENSOR = re.compile(r'&?"?((?:\d+x)*)([su]?i\d+|[bc]?f\d+\w*|index|complex<f\d+>)(?:=(.*?))?"?', re.DOTALL)
_SCALAR = re.compile(r"[-+]?(\.?\d[\w.+-]*|inf\w*|nan)", re.IGNORECASE)
_COMPLEX = {"cf32": "complex<f16>", "cf64": "complex<f32>", "cf128": "complex<f64>"}

_Open = Callable[[str], BinaryIO]
"""Opens a marked path. After `@` it reads from the file's start, and after `+` or `*` from where it left off."""


@dataclass(frozen=True)
class GivenInput:
    """One value of `--input`."""

    text: str
    value: Input | None
    """None for a bare number or a null, whose type is its argument's."""


def read_inputs(texts: Sequence[str]) -> list[GivenInput]:
    """Read the values in order. `*file.npy` gives one for each array that is left in the file."""
    given: list[GivenInput] = []
    files: dict[str, BinaryIO] = {}
    with contextlib.ExitStack() as owned:

        def opened(marked_path: str) -> BinaryIO:
            mark, path = marked_path[0], marked_path[1:]
            if mark == "@" or path not in files:
                files[path] = owned.enter_context(Path(path).open("rb"))
            return files[path]

        for text in map(str.strip, texts):
            with _reading(text):
                given += (GivenInput(text, value) for value in _values(text, opened))
    return given


def input_files(texts: Sequence[str]) -> list[str]:
    """Return the files that the values are read from."""
    return [found[1] for text in texts if (found := re.match(r"(?:[^=@+*]*=)?[@+*](.+)", text.strip()))]


def read_parameter_files(texts: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Split `scope=file` or `file` into a scope and an absolute path."""
    files = []
    for text in texts:
        scope, _, name = text.partition("=") if "=" in text and not Path(text).exists() else ("", "", text)
        if not Path(name).is_file():
            raise InputError(f"--parameters {text}: there is no file {name}")
        files.append((scope, str(Path(name).resolve())))
    return tuple(files)


def bind_inputs(
    function: str,
    arguments: Sequence[Argument],
    given: Sequence[GivenInput | None],
    assumed_size: int | None = None,
) -> Call:
    """Match `--input` values to arguments in order. Static arguments after the last one need none."""
    if len(given) > len(arguments):
        takes = f"{len(arguments)} arguments ({', '.join(map(str, arguments))})"
        raise InputError(f"@{function} takes {takes}, but --input gives {len(given)}")
    if assumed_size is None and (missing := missing_inputs(function, arguments, given)):
        raise InputError(missing)
    inputs = [_assumed(argument, assumed_size or 1) for argument in arguments]
    for index, own in enumerate(given):
        if own:
            bound = _bind(own, arguments[index], f"argument {index} of @{function}")
            inputs[index] = replace(bound, given=not own.value or own.value.data is not None)
    pairs = zip(inputs, arguments, strict=True)
    return Call(function, tuple(replace(value, updated=argument.updated) for value, argument in pairs))


def missing_inputs(
    function: str, arguments: Sequence[Argument], given: Sequence[GivenInput | None], as_call: bool = False
) -> str | None:
    """Name the arguments that still need their sizes, if any do, and spell them for `--input` or for `--call`."""
    needy = [i for i, argument in enumerate(arguments) if argument.dynamic and not any(given[i : i + 1])]
    if not needy:
        return None
    named = ", ".join(f"{i} ({arguments[i]})" for i in needy)
    shapes = [str(argument).replace("?", "N") for argument in arguments[: needy[-1] + 1]]
    example = (
        f"--call {','.join([function, *shapes])}" if as_call else " ".join(f"--input {s}" for s in shapes)
    )
    advice = f"give sizes in place of each N: `{example}`, or several sizes with --at"
    return f"@{function} has dynamic sizes in argument {named}; {advice}"


@contextlib.contextmanager
def _reading(text: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read --input {text}: {error}") from error


def _values(text: str, opened: _Open) -> Iterator[Input | None]:
    if found := _TENSOR.fullmatch(text):
        shape = tuple(map(_integer, found[1].split("x")[:-1]))
        yield _tensor(_COMPLEX.get(found[2], found[2]), shape, found[3] or "", opened)
    elif text in _NULLS or _SCALAR.fullmatch(text):
        yield None
    elif text.startswith(("@", "+")):
        yield _array(opened(text))
    elif text.startswith("*"):
        file = opened(text)
        while file.read(1):
            file.seek(-1, 1)
            yield _array(file)
    else:
        raise ValueError(_SPELLINGS)


def _array(file: BinaryIO) -> Input:
    data = np.lib.format.read_array(file, allow_pickle=False)
    bits = 8 * data.itemsize
    names = {"b": "i1", "i": f"i{bits}", "u": f"ui{bits}", "f": f"f{bits}", "c": f"complex<f{bits // 2}>"}
    if data.dtype.kind not in names:
        raise ValueError(f"its elements are {data.dtype}, which are not numbers")
    if not data.dtype.isnative:
        little_endian = data.dtype.newbyteorder("<").str
        raise ValueError(f"IREE does not read big-endian arrays; save it as {little_endian}")
    return Input(names[data.dtype.kind], data.shape, data)


def _tensor(element: str, shape: tuple[int, ...], values: str, opened: _Open) -> Input:
    if not values:
        return Input(element, shape)
    count, kind = math.prod(shape), elements.dtype(element)
    size, packed = elements.size_bytes(element, count), elements.bits(element) < 8
    if values.startswith(("@", "+")):
        raw = opened(values).read(size)
        if len(raw) < size:
            raise ValueError(f"the file has {len(raw)} bytes left, and the tensor needs {size}")
        flat = np.frombuffer(raw, kind)
    else:
        flat = _numbers(re.findall(r"[^\s,\[\]]+", values), element)
        if flat.size not in (1, size if packed else count):
            wanted = f"{size} bytes of packed elements" if packed else f"{count} elements"
            raise ValueError(f"it has {flat.size} values for {wanted}")
    return Input(element, shape, np.resize(flat, size if packed else shape))


def _numbers(words: Sequence[str], element: str) -> NDArray[Any]:
    kind = elements.dtype(element)
    if element.startswith("complex") or elements.bits(element) < 8:
        if any(len(word) != 2 * kind.itemsize for word in words):
            raise ValueError(f"IREE reads each value of {element} as {2 * kind.itemsize} hexadecimal digits")
        return np.frombuffer(bytes.fromhex("".join(words)), kind)
    if elements.is_float(element):
        with np.errstate(over="ignore"):
            return np.array([float.fromhex(w) if "x" in w.lower() else float(w) for w in words]).astype(kind)
    # A type with no sign takes the values of both the signed and the unsigned one.
    numbers, bits = list(map(_integer, words)), 8 * kind.itemsize
    low = 0 if element.startswith("u") else -(2 ** (bits - 1))
    high = 2 ** (bits - 1) if element.startswith("s") else 2**bits
    if outside := [number for number in numbers if not low <= number < high]:
        raise ValueError(f"{outside[0]} does not fit in {element}")
    return np.array([number % (1 << bits) for number in numbers], f"u{kind.itemsize}").view(kind)


def _integer(word: str) -> int:
    """Read an integer as C does: a leading 0x means hexadecimal, and a leading 0 octal."""
    return int(word, 8 if re.fullmatch(r"[-+]?0\d+", word) else 0)


def _assumed(argument: Argument, dynamic_size: int = 1) -> Input:
    shape = argument.shape and tuple(dynamic_size if size < 0 else size for size in argument.shape)
    scalar = np.ones((), elements.dtype(argument.element)) if shape is None else None
    return Input(argument.element, shape, scalar, argument.storage)


def _bind(given: GivenInput, argument: Argument, place: str) -> Input:
    value = given.value
    if value is None:
        null = given.text in _NULLS
        if argument.shape is None:
            text = "0" if null else given.text
            with _reading(text):
                return Input(argument.element, None, _numbers([text], argument.element).reshape(()))
        if not null or argument.used or argument.dynamic:
            raise InputError(f"--input {given.text} is no tensor, but {place} is {argument}; {_SPELLINGS}")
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
        found = Argument(value.element, shape)
        raise InputError(f"--input {given.text} is {found}, but {place} is {argument}")
    if argument.shape is None:
        return _assumed(argument) if value.data is None else Input(argument.element, None, value.data)
    return Input(argument.element, shape, value.data, argument.storage)


def _signless(element: str) -> str:
    return element.lstrip("su")
