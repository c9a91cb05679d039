"""Judge whether a whole model's outputs agree with a reference's, by the reference's own rounding error.

The reference runs twice, the second time with the last bit of its weights and inputs changed. How far its outputs
then move is how far rounding moves them in this model, however deep it is and whatever its types.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specmgr.core import elements
from specmgr.core.records import Dispatch

# The bits of each type's fraction, after the leading one.
_FRACTION_BITS = {"f64": 52, "f32": 23, "f16": 10, "bf16": 7}
_FRACTION_BITS_OF_A_BYTE = 3
# A float that is rounded to an integer falls on the other side now and then, and that is a step of the integer.
_FRACTION_BITS_IF_QUANTIZED = 8
_ROUNDING_OPS = frozenset({"math.roundeven", "math.round"})

_MOST_SAMPLED = 1 << 19
# An output may be off by this many times the reference's own error. A few values measure that error badly.
_NOISE_FACTOR, _FEW_VALUES = 4, 8
# It may also be off by this many roundings, and by what IREE's approximations of exp, erf and tanh cost.
_ROUNDINGS, _LEAST_TOLERANCE = 4, 5e-5
# One element may be off by this many times what their mean may.
_OUTLIER_FACTOR = 8
# It may always be off by this much. In f32, a sum of huge activations that cancel can lose more than the jitter shows.
_LEAST_OUTLIER = 4e-3
# Beyond this tolerance, a wrong layer could pass.
_MOST_TOLERANCE = 0.5
_MOST_NANS = 0.75

FLIPPED_INTEGERS = 0.02
"""An argmax or a comparison can flip on a rounding error in the floats before it, for this share of its results."""


def roundoff(dispatches: Iterable[Dispatch]) -> float:
    """Return the largest relative error of one rounding in these dispatches, or 0 if they have only integers."""
    ops = [op for dispatch in dispatches for op in dispatch.ops]
    types = {operand.element for op in ops for operand in op.operands}
    bits = [_fraction_bits(element) for element in types if elements.is_float(element)]
    if any(_ROUNDING_OPS.intersection(op.body) for op in ops):
        bits.append(_FRACTION_BITS_IF_QUANTIZED)
    return 0.5 ** (min(bits) + 1) if bits else 0.0


def jittered(data: NDArray[Any], element: str, error: float) -> NDArray[Any]:
    """Change about half of some floats by one rounding of this relative `error`, or of their own type if that is more.

    One bit of the fraction is flipped wherever the next is set. That leaves 0, 1 and the infinities, which masks hold.
    """
    if element not in _FRACTION_BITS or not error:
        return data
    place = max(_FRACTION_BITS[element] + 1 + round(math.log2(error)), 0)
    words = np.ascontiguousarray(data).view(f"u{elements.bits(element) // 8}")
    changed: NDArray[Any] = words ^ ((words >> 1) & (1 << place))
    return changed.view(data.dtype).reshape(data.shape)


def is_matrix(shape: Sequence[int]) -> bool:
    """Whether a weight is a matrix or a filter. A vector may hold frequencies, whose last bit matters far more."""
    return sum(size > 1 for size in shape) > 1


def stride(count: int) -> int:
    """Return how far apart the compared elements of an output are. It is 1 or a prime, so it meets every column."""
    odd = itertools.count(-(-count // _MOST_SAMPLED) | 1, 2)
    return next(
        number for number in odd if all(number % factor for factor in range(3, math.isqrt(number) + 1))
    )


@dataclass(frozen=True)
class Sample:
    """Evenly spaced elements of one output."""

    count: int
    """How many elements the whole output has."""
    values: NDArray[Any] = field(repr=False)

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Sample":
        return cls.from_picked(array.size, array.reshape(-1)[:: stride(array.size)])

    @classmethod
    def from_picked(cls, count: int, values: NDArray[Any]) -> "Sample":
        is_plain = values.dtype.kind in "iubc" or values.dtype == np.float64
        return cls(count, values.copy() if is_plain else values.astype(np.float32))

    @property
    def is_finite(self) -> bool:
        """Whether enough is finite to show a fault. Infinities do not count against that, since masks hold them."""
        if not self.count:
            return True
        return bool(np.isfinite(self.values).any() and np.isnan(self.values).mean() < _MOST_NANS)


@dataclass(frozen=True)
class ExpectedOutput:
    """One output of the reference, from both of its runs."""

    sample: Sample
    jittered: Sample
    roundoff: float
    """The error by which the second run's data was changed."""

    @property
    def is_sound(self) -> bool:
        """Whether it is finite, and steady enough that a wrong value would stand out."""
        if not self._has_settled_size:
            return True
        return self.sample.is_finite and self._tolerances(self.roundoff)[0] < _MOST_TOLERANCE

    @property
    def is_evidence(self) -> bool:
        """Whether a match would say anything. A list of zeros is what an argmax makes of NaNs."""
        return self._has_settled_size and (self.sample.count == 1 or bool(self.sample.values.any()))

    @property
    def largest_noise(self) -> float:
        """The largest relative error that rounding has caused in one element."""
        return float(self._noise.max()) if self._has_settled_size and not self._are_labels else 0.0

    def mismatch(self, actual: Sample, error: float) -> str | None:
        """Describe how an output differs by more than rounding can explain, in a build whose `roundoff` is `error`."""
        wanted = self.sample
        # Rounding can change a size that depends on the data, and then the values do not line up.
        if abs(actual.count - wanted.count) > _NOISE_FACTOR * abs(self.jittered.count - wanted.count):
            return f"there are {actual.count} elements, not {wanted.count}"
        if not self._has_settled_size:
            return None
        errors = self._errors(actual)
        worst, (mean, most) = int(errors.argmax()), self._tolerances(error)
        if _mean_size(errors) <= mean and errors[worst] <= most:
            return None
        found = f"element {worst * stride(wanted.count)} is {actual.values[worst]:.6g}, not {wanted.values[worst]:.6g}"
        if self._are_labels:
            return f"{found} ({errors.mean():.1%} of the elements differ)"
        if not np.isfinite(errors[worst]):
            return found
        return f"{found} (the typical error is {_mean_size(errors):.2g}, and rounding explains {mean:.2g})"

    @property
    def _has_settled_size(self) -> bool:
        return self.jittered.count == self.sample.count > 0

    @property
    def _are_labels(self) -> bool:
        """Whether its values are equal or not, like indices, and not near or far, like quantized activations."""
        values = self.sample.values
        return values.dtype.kind == "b" or (values.dtype.kind in "iu" and values.itemsize > 1)

    @property
    def _noise(self) -> NDArray[np.float64]:
        errors = self._errors(self.jittered)
        return np.where(np.isfinite(errors), errors, 0)

    def _errors(self, actual: Sample) -> NDArray[np.float64]:
        """Return each element's error, relative to its own size plus the output's typical size."""
        wanted = self.sample.values
        got = actual.values.astype(wanted.dtype) if wanted.dtype.kind in "iub" else actual.values
        if self._are_labels:
            return np.asarray(got != wanted, np.float64)
        got, wanted = (values.astype(np.result_type(values, np.float64)) for values in (got, wanted))
        sizes = np.abs(wanted)
        # The median, since a mask's huge values would swamp a mean. Zeros, as a ReLU leaves, say nothing.
        usual = sizes[np.isfinite(sizes) & (sizes > 0)]
        with np.errstate(all="ignore"):
            errors = np.abs(got - wanted) / (sizes + (np.median(usual) if usual.size else 1.0))
            flipped = np.abs(got - wanted) == 1
        # The result of a floor can fall on the next whole number.
        if flipped.mean() < FLIPPED_INTEGERS and self.roundoff and np.array_equal(wanted, wanted.round()):
            errors[flipped] = 0
        # Where the reference has a NaN, as for a row that is wholly masked, the model defines no result.
        return np.where(
            (got == wanted) | np.isnan(wanted), 0.0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        )

    def _tolerances(self, error: float) -> tuple[float, float]:
        """Return the most that the errors' root mean square may be, and the most that one error may be."""
        noise = self._noise
        factor = _NOISE_FACTOR * (1 + _FEW_VALUES / noise.size)
        if self._are_labels:
            # Where nearly all are 0, as in a sparse mask, few are near enough to another value to flip.
            may_flip = FLIPPED_INTEGERS * min(_NOISE_FACTOR * np.mean(self.sample.values != 0), 1)
            return math.sqrt(factor * noise.mean() + may_flip if error else 0), 1.0
        # An option may have made the build compute in a narrower type than the model has.
        factor *= max(error / self.roundoff, 1) if self.roundoff else 1
        least = max(_ROUNDINGS * error, _LEAST_TOLERANCE if error else 0)
        mean = factor * _mean_size(noise) + least
        return mean, max(
            factor * float(noise.max()) + least, _OUTLIER_FACTOR * mean, _LEAST_OUTLIER if error else 0
        )


def _mean_size(errors: NDArray[np.float64]) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(errors).mean())


def _fraction_bits(element: str) -> int:
    return _FRACTION_BITS.get(element.removeprefix("complex<").removesuffix(">"), _FRACTION_BITS_OF_A_BYTE)
