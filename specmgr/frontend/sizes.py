"""Make the calls of a dynamic model at the sizes of `--at`, and at sizes around one that is given."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from specmgr.calls import Argument, Call, Input, Size
from specmgr.errors import InputError, counted
from specmgr.frontend.input_syntax import GivenInput, read_inputs
from specmgr.frontend.inputs import bind_inputs

_BARE_SHAPE = re.compile(r"\d+(x\d+)*")
_WEIGHT = re.compile(r"(.*):\s*([^:/\\]*)", re.DOTALL)
# The larger sizes have about this many times the elements, and at least this many in their dynamic dimensions.
_GROWTH, _LARGE = 8, 2048


def bind_sizes(
    function: str, arguments: Sequence[Argument], given: Sequence[GivenInput], texts: Sequence[str]
) -> list[Size]:
    """Return a call for each `--at`, with weights that add up to 1. `given` has the values of other arguments."""
    if not any(argument.dynamic for argument in arguments):
        raise InputError(f"--at gives dynamic sizes, but no argument of @{function} has one")
    sizes: dict[str, Size] = {}
    for text in texts:
        try:
            shapes, weight = _split_weight(text)
            call = _bind_shapes(function, arguments, given, shapes)
        except InputError as error:
            raise InputError(f"--at {text}: {str(error).replace('--input ', '')}") from error
        at = label(call, arguments)
        sizes[at] = Size(at, weight + (sizes[at].weight if at in sizes else 0), call)
    total = sum(size.weight for size in sizes.values())
    return [replace(size, weight=size.weight / total) for size in sizes.values()]


def label(call: Call, arguments: Sequence[Argument]) -> str:
    """Spell the shapes of a call's dynamic arguments as `--at` takes them."""
    pairs = zip(call.inputs, arguments, strict=True)
    shapes = [str(Argument(value.element, value.shape)) for value, argument in pairs if argument.dynamic]
    return ",".join(shapes[:1] if len(set(shapes)) == 1 else shapes)


def at_other_sizes(call: Call, arguments: Sequence[Argument]) -> list[Call]:
    """Return the same call at other dynamic sizes, unaligned ones first. Sizes that were equal stay equal."""
    changes = (lambda n: n * 2 // 7 | 1, lambda n: n + 5, lambda n: 1, lambda n: max(n // 2, 1))
    others = dict.fromkeys(_resized(call, arguments, change) for change in changes)
    return [other for other in others if other != call]


def at_larger_sizes(call: Call, arguments: Sequence[Argument], allowed: Callable[[Call], bool]) -> list[Call]:
    """Return the same call at up to two larger sizes. Each is halved until the model allows it."""
    dynamic = (
        [size for stated, size in _sizes(argument, value) if stated < 0]
        for value, argument in zip(call.inputs, arguments, strict=True)
        if argument.dynamic
    )
    if not (largest := max(dynamic, key=math.prod, default=None)):
        return []
    found: list[Call] = []
    for growth in (_GROWTH, max(_GROWTH, _LARGE / math.prod(largest))):
        doublings = max(round(math.log2(growth) / len(largest)), 1)
        scaled = (_resized(call, arguments, (2**count).__mul__) for count in range(doublings, 0, -1))
        found += filter(None, [next(filter(allowed, scaled), None)])
    return list(dict.fromkeys(found))


def _resized(call: Call, arguments: Sequence[Argument], size_of: Callable[[int], int]) -> Call:
    inputs = list(call.inputs)
    for index, argument in ((i, a) for i, a in enumerate(arguments) if a.dynamic and inputs[i].shape):
        shape = tuple(
            size_of(size) if stated < 0 else size for stated, size in _sizes(argument, inputs[index])
        )
        inputs[index] = replace(inputs[index], shape=shape, data=None, given=False)
    return replace(call, inputs=tuple(inputs))


def _sizes(argument: Argument, value: Input) -> list[tuple[int, int]]:
    """Pair each stated size with the given one. An argument that is only measured may have more than it states."""
    return list(itertools.zip_longest(argument.shape or (), value.shape or (), fillvalue=1))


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


def _bind_shapes(
    function: str, arguments: Sequence[Argument], given: Sequence[GivenInput], text: str
) -> Call:
    """One shape stands for all the dynamic arguments, and a shape with no type has its argument's."""
    dynamic = [index for index, argument in enumerate(arguments) if argument.dynamic]
    shapes = [shape.strip() for shape in text.split(",")]
    if len(shapes) not in (1, len(dynamic)):
        listed = ", ".join(str(arguments[index]) for index in dynamic)
        wanted = counted(len(dynamic), "dynamic argument")
        raise InputError(f"it has {len(shapes)} shapes, but @{function} has {wanted} ({listed})")
    values = dict(enumerate(given))
    for index, shape in zip(dynamic, shapes * len(dynamic), strict=False):
        typed = f"{shape}x{arguments[index].element}" if _BARE_SHAPE.fullmatch(shape) else shape
        value = next(iter(read_inputs([typed])), GivenInput(typed, None))
        # The values that `--input` gives an argument hold at the size that has their shape.
        if not (index in values and values[index].value == value.value and "=" not in shape):
            values[index] = value
    return bind_inputs(function, arguments, [values.get(index) for index in range(max(values) + 1)])
