"""Make a model's requests from the functions of `--call`, their inputs, and the sizes of `--at`."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from specmgr.core.calls import Argument, Call, Request, Size
from specmgr.core.errors import InputError, counted
from specmgr.core.signature import DynamicSize
from specmgr.model.inputs import GivenInput, bind_inputs, read_inputs

_BARE_SHAPE = re.compile(r"\d+(x\d+)*")
_WEIGHT = re.compile(r"(.*):\s*([^:/\\]*)", re.DOTALL)
# Weights are rounded to fractions that have no larger denominator.
_FINEST_WEIGHT = 1000


@dataclass(frozen=True)
class CallText:
    """One value of `--call`, in its parts."""

    text: str
    function: str
    inputs: tuple[str, ...]
    repeats: int


@dataclass(frozen=True)
class OpenCall:
    """A call that a request makes, whose dynamic arguments may not have their sizes yet."""

    function: str
    arguments: Sequence[Argument]
    given: Sequence[GivenInput | None] = ()
    repeats: int = 1
    fixed: frozenset[int] = frozenset()
    """The arguments that `--call` gives, which `--at` leaves alone."""

    @property
    def open_arguments(self) -> list[int]:
        return [index for index, one in enumerate(self.arguments) if one.dynamic and index not in self.fixed]


def read_calls(texts: Sequence[str]) -> list[CallText]:
    """Read each `FUNCTION[,INPUT...][:WEIGHT]`. Weights are scaled to whole numbers, so 0.25 and 1 become 1 and 4."""
    found = []
    for text in texts:
        with naming("--call", text):
            rest, weight = _split_weight(text)
        function, *inputs = map(str.strip, split_parts(rest))
        share = Fraction(weight).limit_denominator(_FINEST_WEIGHT) or Fraction(1, _FINEST_WEIGHT)
        found.append((text, function, tuple(inputs), share))
    scale = math.lcm(*(share.denominator for *_, share in found))
    return [CallText(text, function, inputs, int(share * scale)) for text, function, inputs, share in found]


def split_parts(text: str) -> list[str]:
    """Split a value of `--call` or `--at` at its commas, but for those among a tensor's values in brackets."""
    depths = itertools.accumulate((character == "[") - (character == "]") for character in text)
    commas = [place for place, depth in enumerate(depths) if text[place] == "," and depth <= 0]
    return [text[start + 1 : end] for start, end in itertools.pairwise([-1, *commas, len(text)])]


def open_call(call: CallText, function: str, arguments: Sequence[Argument]) -> OpenCall:
    """Read the inputs of a `--call`. One that is left empty is not given, and a shape may go without its type."""
    given: list[GivenInput | None] = []
    with naming("--call", call.text):
        for text in call.inputs:
            argument = arguments[len(given)] if len(given) < len(arguments) else None
            given += read_inputs([_typed(text, argument)]) if text else [None]
        bind_inputs(function, arguments, given, assumed_size=1)
    fixed = frozenset(index for index, value in enumerate(given) if value)
    return OpenCall(function, arguments, given, call.repeats, fixed)


def with_examples(call: OpenCall, texts: Sequence[str]) -> OpenCall:
    """Give an imported function its examples, if it has no input. Beside those of `--call`, it gets the static ones."""
    if not any(call.given):
        return replace(call, given=read_inputs(texts))
    if not call.fixed:
        return call
    rows = itertools.zip_longest(call.given, read_inputs(texts), call.arguments)
    return replace(
        call, given=[own or (None if argument.dynamic else example) for own, example, argument in rows]
    )


def bind_request(calls: Sequence[OpenCall], assumed_size: int | None = None) -> Request:
    return tuple(
        replace(bind_inputs(one.function, one.arguments, one.given, assumed_size), repeats=one.repeats)
        for one in calls
    )


def assume_sizes(call: OpenCall, length: int, stated: Sequence[DynamicSize]) -> Call:
    """Give each dynamic size that is missing this length, or the nearest that the model's bounds and ties allow."""
    [bound] = bind_request([call], length)
    inputs, symbols = list(bound.inputs), dict[str, int]()
    given = {index for index, value in enumerate(call.given) if value}
    for size in sorted(stated, key=lambda size: (size.argument not in given, -size.scale)):
        if size.axis < len(shape := list(inputs[size.argument].shape or ())):
            symbol = symbols.setdefault(size.symbol, size.symbol_near(shape[size.axis]))
            if size.argument not in given:
                shape[size.axis] = size.length(symbol)
                inputs[size.argument] = replace(inputs[size.argument], shape=tuple(shape))
    return replace(bound, inputs=tuple(inputs))


def bind_sizes(calls: Sequence[OpenCall], texts: Sequence[str]) -> list[Size]:
    """Return a request for each `--at`, with weights that add up to 1."""
    if not any(call.open_arguments for call in calls):
        left = " that --call leaves open" if any(call.fixed for call in calls) else ""
        raise InputError(f"--at gives dynamic sizes, but no argument of {_functions(calls)} has one{left}")
    sizes: dict[str, Size] = {}
    for text in texts:
        with naming("--at", text):
            shapes, weight = _split_weight(text)
            request = _bind_shapes(calls, shapes)
        at = label(request, calls)
        sizes[at] = Size(at, weight + (sizes[at].weight if at in sizes else 0), request)
    total = sum(size.weight for size in sizes.values())
    return [replace(size, weight=size.weight / total) for size in sizes.values()]


def uncovered_input(calls: Sequence[OpenCall], sizes: Sequence[Size]) -> str | None:
    """Return the size that `--input` gives, as `--at` takes it, unless it is among `sizes`."""
    try:
        at = label(bind_request(calls), calls)
    except InputError:  # Beside `--at`, the inputs need not make a whole call.
        return None
    return None if any(size.at == at for size in sizes) else at


def label(request: Request, calls: Sequence[OpenCall], *, only_open: bool = True) -> str:
    """Spell the shapes of a request's dynamic arguments as `--at` takes them."""
    shapes = [
        str(Argument(value.element, value.shape))
        for bound, call in zip(request, calls, strict=True)
        for index, (value, argument) in enumerate(zip(bound.inputs, call.arguments, strict=True))
        if argument.dynamic and not (only_open and index in call.fixed)
    ]
    return ",".join(shapes[:1] if len(set(shapes)) == 1 else shapes)


@contextlib.contextmanager
def naming(option: str, text: str) -> Iterator[None]:
    """Say which option's value an error about an input comes from."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("--input gives", "it gives").replace("--input ", "")
        raise InputError(f"{option} {text}: {message}") from error


def _split_weight(text: str) -> tuple[str, float]:
    if not (found := _WEIGHT.fullmatch(text)):
        return text, 1.0
    try:
        weight = float(found[2])
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise InputError(f"the weight '{found[2]}' is not a number above 0")
    return found[1], weight


def _typed(text: str, argument: Argument | None) -> str:
    return (
        f"{text}x{argument.element}" if argument and argument.shape and _BARE_SHAPE.fullmatch(text) else text
    )


def _functions(calls: Sequence[OpenCall]) -> str:
    return " or ".join(dict.fromkeys(f"@{call.function}" for call in calls))


def _bind_shapes(calls: Sequence[OpenCall], text: str) -> Request:
    """Make the request for one `--at`. A lone shape is for every dynamic argument."""
    shapes = [shape.strip() for shape in split_parts(text)]
    dynamic = [call.arguments[index] for call in calls for index in call.open_arguments]
    if len(shapes) not in (1, len(dynamic)):
        who = f"{_functions(calls)} has" if len(calls) == 1 else "the calls have"
        wanted = counted(len(dynamic), "dynamic argument")
        raise InputError(f"it has {len(shapes)} shapes, but {who} {wanted} ({', '.join(map(str, dynamic))})")
    rest = itertools.cycle(shapes)
    return bind_request(
        [_with_shapes(call, dict(zip(call.open_arguments, rest, strict=False))) for call in calls]
    )


def _with_shapes(call: OpenCall, shapes: Mapping[int, str]) -> OpenCall:
    given = [*call.given, *[None] * (len(call.arguments) - len(call.given))]
    for index, shape in shapes.items():
        typed = _typed(shape, call.arguments[index])
        value = next(iter(read_inputs([typed])), GivenInput(typed, None))
        # The values that `--input` gives an argument hold at the size that has their shape.
        if not ((own := given[index]) and own.value == value.value and "=" not in shape):
            given[index] = value
    return replace(call, given=given)
