"""Make the inputs that kernels are checked with, and compare their outputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specmgr.core import elements
from specmgr.core.ops import ARGMAX, Op
from specmgr.core.records import Dispatch, Indices, Tensor

POISON = 0x7B
"""Fills every byte of an output before a launch. As any float it is huge but finite, so it never passes for a NaN."""

PATTERN_LENGTH = 131_071
"""Inputs repeat after this many elements. It is prime, so no stride or tile lands on the same values."""

NEARLY_ALL = 0.9
"""Unless more than this share of an output is finite, NaNs may hide faults."""

# Relative to an element's size plus the tensor's typical size. This allows for sums in another order.
_TOLERANCES = {"f64": 1e-11, "f32": 2e-4, "f16": 1e-2, "bf16": 4e-2}
_TOLERANCES |= {f"complex<{part}>": _TOLERANCES[part] for part in ("f32", "f64")}
_NARROW_FLOAT_TOLERANCE = 0.15
_NARROW_SUM_FACTOR = 4
# This many of the elements that exceed the tolerance are judged again, by the typical size in their block of 32.
_MOST_OUTLIERS, _BLOCK = 256, 32
# A size counts up to this many times the tensor's typical one, so that a mask's huge values hide no fault.
_LARGEST_FACTOR = 64
_UNTIED_SPANS = ((2**-10, 1), (1.25, 200))
_LONGEST_UNTIED = 1_048_573
# Made-up indices repeat after this many, which select more than any cache holds.
_MOST_SPREAD = 4_194_301


def random_values(
    element: str, count: int, seed: int, *, indices: bool, positive: bool = False
) -> NDArray[Any]:
    """Make inputs. Integers that may be indices are 0 or 1, which every table accepts, and others are never 0."""
    generator = np.random.default_rng(seed)
    values: NDArray[Any]
    if elements.is_float(element):
        values = generator.uniform(0.25 if positive or element == "f8E8M0FNU" else -1.0, 1.0, count)
    elif element == "i1" or (indices and elements.bits(element) > 8):
        values = generator.integers(0, 2, count)
    elif elements.bits(element) < 8:
        values = generator.integers(0, 256, count)
    else:
        values = generator.integers(1, 8, count) * (1 if positive else generator.choice([-1, 1], count))
    return values.astype(elements.dtype(element))


def index_values(indices: Indices, tensor: Tensor, seed: int) -> NDArray[Any]:
    """Return a real run's indices, or else valid ones that are spread over the whole table.

    No position comes twice while there are others left, except in a scatter that has to be right where one does.
    """
    kind = elements.dtype(tensor.element)
    if indices.values:
        return np.frombuffer(indices.values, kind)
    generator, count = np.random.default_rng(seed), tensor.size_bytes // kind.itemsize
    if not indices.bounds:
        return random_values(tensor.element, min(count, PATTERN_LENGTH), seed, indices=True)
    rows, positions = count // len(indices.bounds), math.prod(indices.bounds)
    rows = rows if indices.unique else min(rows, _MOST_SPREAD)
    picked = generator.choice(positions, min(rows, positions), replace=False)
    if picked.size < rows:
        picked = np.append(picked, generator.integers(0, positions, rows - picked.size))
    if indices.unique is False:
        picked[1::4] = picked[:-1:4]
    return np.stack(np.unravel_index(picked, indices.bounds), axis=-1).astype(kind).ravel()


def distinct_positions(indices: Indices, tensor: Tensor) -> int:
    """Return about how many different positions a tensor of indices selects."""
    kind, columns = elements.dtype(tensor.element), max(len(indices.bounds), 1)
    if indices.values:
        return len(np.unique(np.frombuffer(indices.values, f"V{columns * kind.itemsize}")))
    return min(tensor.size_bytes // kind.itemsize // columns, math.prod(indices.bounds))


def can_check(indices: Indices, tensor: Tensor) -> bool:
    """Whether a kernel has one right result on these. It has none if they break a scatter's promise of uniqueness."""
    columns = max(len(indices.bounds), 1)
    rows = tensor.size_bytes // elements.dtype(tensor.element).itemsize // columns
    return not indices.unique or distinct_positions(indices, tensor) == rows


def picks_positions(dispatch: Dispatch) -> bool:
    """Whether it reduces to a position, as an argmax does. Of equal values, each config picks another."""
    reductions = (op for op in dispatch.ops if op.kind == "reduction")
    return any(op.name == ARGMAX or _selects_index(op) for op in reductions)


def _selects_index(op: Op) -> bool:
    has_integers = not all(elements.is_float(result.element) for result in op.operands[-op.outputs :])
    return has_integers and {"linalg.index", "arith.select"} <= set(op.body)


def untied_values(element: str, count: int, seed: int) -> NDArray[Any]:
    """Make floats with no tie for the largest or the smallest in any stretch, even if the type has few values.

    Small values repeat with a long period, and each period holds large ones that never come again.
    """
    generator, kind = np.random.default_rng(seed), elements.dtype(element)
    small, large = (np.unique(np.geomspace(*span, 8191).astype(kind).astype(float)) for span in _UNTIED_SPANS)
    values = np.resize(generator.permutation(np.append(small, -small)), min(count, _LONGEST_UNTIED))
    for sign, start in ((1, 0), (-1, small.size // 2)):
        places = values[start :: small.size]
        places[:] = sign * np.resize(generator.permutation(large), places.size)
    return values.astype(kind)


def tolerance(dispatches: Iterable[Dispatch]) -> float:
    """Return the tolerance of the narrowest float that is computed, or 0 where there are only integers."""
    found = [0.0]
    for op in (op for dispatch in dispatches for op in dispatch.ops if op.operands):
        # Attention rounds its probabilities to the type of its values.
        element = op.operands[2 if op.kind == "attention" else -1].element
        if elements.is_float(element):
            narrow_sum = op.reductions and op.kind != "attention" and elements.bits(element) < 32
            factor = _NARROW_SUM_FACTOR if narrow_sum else 1
            found.append(factor * _TOLERANCES.get(element, _NARROW_FLOAT_TOLERANCE))
            found += (_TOLERANCES.get(narrow, _NARROW_FLOAT_TOLERANCE) for narrow in op.rounds_to)
    return max(found)


def is_finite(data: NDArray[np.uint8], element: str, share: float) -> bool:
    """Whether more than this share of a sample of the values is finite."""
    values = data.view(elements.dtype(element))[::17]
    return not elements.is_float(element) or bool(np.isfinite(_widen(values)).mean() > share)


def mismatch(
    actual: NDArray[np.uint8], expected: NDArray[np.uint8], element: str, allowed: float, start: int = 0
) -> str | None:
    """Describe how two stretches of a tensor, which begin at element `start`, differ by more than is allowed."""
    kind = elements.dtype(element)
    words = np.dtype(f"u{min(kind.itemsize, 8)}")
    unequal = actual.view(words) != expected.view(words)
    if not unequal.any():
        return None
    places = np.flatnonzero(unequal) // (kind.itemsize // words.itemsize)
    got, wanted = _widen(actual.view(kind)[places]), _widen(expected.view(kind)[places])
    with np.errstate(all="ignore"):
        if elements.is_float(element):
            typical = _typical_size(expected.view(kind)[:: max(expected.size // 4099, 1) | 1])
            errors, sizes = np.abs(got - wanted), np.abs(wanted) + typical
            # Rounding errors go by the size of an element's own row, and a causal attention's first rows are large.
            for index in np.flatnonzero(errors > allowed * sizes)[:_MOST_OUTLIERS]:
                first = places[index] // _BLOCK * _BLOCK
                in_block = _typical_size(expected.view(kind)[first : first + _BLOCK])
                sizes[index] = abs(wanted[index]) + min(in_block, _LARGEST_FACTOR * typical)
            close = errors <= allowed * sizes
            wrong = ~((close & np.isfinite(wanted)) | (np.isnan(got) & np.isnan(wanted)))
        else:
            # A float that is rounded to a narrow integer can fall on either side.
            wrong = np.abs(got - wanted) > (1 if allowed and element in ("i8", "ui8") else 0)
            wrong |= not allowed
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    share = wrong.sum() * kind.itemsize / expected.size
    values = f"is {got[first]:.6g}, not {wanted[first]:.6g}"
    return f"element {start + places[first]} {values} ({share:.2%} of those near it differ)"


def _typical_size(values: NDArray[Any]) -> float:
    """Go by the median, since a mask's huge values would swamp a mean. Zeros, as a ReLU leaves, say nothing.

    After a leaky ReLU, the median is among the values that were scaled down. So the others count if they are not huge.
    """
    sizes = np.abs(_widen(values[values != np.full(values.itemsize, POISON, np.uint8).view(values.dtype)]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return 0.0
    usual = 1.5 * float(np.median(sizes))
    ratios = sizes[sizes / _LARGEST_FACTOR <= usual] / usual
    return usual * max(math.sqrt(np.square(ratios).mean()), 1)


def _widen(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "c":
        return values
    return values.astype(np.float64 if values.itemsize == 8 or values.dtype.kind in "iu" else np.float32)
