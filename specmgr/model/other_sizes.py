"""Choose the few calls that stand for all the sizes which a dynamic model allows, besides those that are tuned.

Dynamic dimensions that have the same length in a call are taken to be one, and keep a common length.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.calls import Argument, Call, Input

# The larger sizes have about this many times the elements, and at least this many in their dynamic dimensions.
_GROWTH, _LARGE = 8, 2048
_UNALIGNED_STEP = 5
# Each dimension is made large on its own only in a model that has at most so many.
_MOST_LOPSIDED = 3

_Choices = Mapping[int, Sequence[int]]
"""For each length of a call, the lengths to put in its place, in order of preference."""


@dataclass(frozen=True)
class OtherSizes:
    """Varies the calls of one function."""

    arguments: Sequence[Argument]
    allowed: Callable[[Call], bool]
    """Whether the model accepts a call."""

    def near(self, call: Call) -> list[Call]:
        """Return calls at which outputs are checked: unaligned ones first, and none that is much larger."""
        lengths = self._lengths(call)
        changed = [(n * 2 // 7 | 1, n + _UNALIGNED_STEP, 1, max(n // 2, 1)) for n in lengths]
        resized = self._in_step(call, dict(zip(lengths, changed, strict=True)))
        return [other for other in dict.fromkeys(resized) if other != call and self.allowed(other)]

    def extremes(self, tuned: Sequence[Call]) -> list[Call]:
        """Return the smallest call, a barely aligned one, two large ones, and one for each dimension's being large."""
        smallest, largest = (choose(tuned, key=self._elements) for choose in (min, max))
        if not self._lengths(largest):
            return []
        found = [self._nearest(smallest, {n: _divisors(n) for n in self._lengths(smallest)})]
        found.append(self._nearest(largest, {n: _neighbors(n) for n in self._lengths(largest)}))
        found += self._larger(largest)
        found += self._lopsided(max(tuned, key=lambda call: (len(self._lengths(call)), self._elements(call))))
        return [call for call in dict.fromkeys(found) if call not in tuned]

    def _larger(self, call: Call) -> Iterator[Call]:
        rank = max(map(len, self._dynamic_shapes(call)))
        for growth in dict.fromkeys([_GROWTH, max(_GROWTH, _LARGE / self._elements(call))]):
            yield self._nearest(call, {n: _multiples(n, growth ** (1 / rank)) for n in self._lengths(call)})

    def _lopsided(self, call: Call) -> Iterator[Call]:
        """Make one dimension large and the others small, as in a large batch of short sequences."""
        lengths = self._lengths(call)
        for own in lengths if 1 < len(lengths) <= _MOST_LOPSIDED else ():
            large = _multiples(own, max(_GROWTH, math.sqrt(_LARGE) / own))
            yield self._nearest(call, {n: large if n == own else _divisors(n) for n in lengths})

    def _nearest(self, call: Call, choices: _Choices) -> Call:
        """Give each dimension the first of its choices that the model allows. It keeps its length if there is none."""
        if self.allowed(first := self._resized(call, {n: own[0] for n, own in choices.items()})):
            return first
        lengths = {n: n for n in choices}
        for n, own in choices.items():
            lengths[n] = next(
                (one for one in own if self.allowed(self._resized(call, lengths | {n: one}))), n
            )
        if (found := self._resized(call, lengths)) != self._resized(call, {}):
            return found
        # The dimensions may depend on each other, as a mask's does on those of a cache and of the new tokens.
        return next(filter(self.allowed, self._in_step(call, choices)), call)

    def _in_step(self, call: Call, choices: _Choices) -> Iterator[Call]:
        """Yield the call with the first choice of every dimension, then with the second, and so on."""
        for lengths in zip(*choices.values(), strict=False):
            yield self._resized(call, dict(zip(choices, lengths, strict=True)))

    def _dynamic_shapes(self, call: Call) -> Iterator[list[int]]:
        for argument, value in zip(self.arguments, call.inputs, strict=True):
            if argument.dynamic:
                yield [size for stated, size in _sizes(argument, value) if stated < 0]

    def _lengths(self, call: Call) -> list[int]:
        return sorted({size for shape in self._dynamic_shapes(call) for size in shape})

    def _elements(self, call: Call) -> int:
        return max(map(math.prod, self._dynamic_shapes(call)), default=1)

    def _resized(self, call: Call, lengths: Mapping[int, int]) -> Call:
        inputs = list(call.inputs)
        for index, (argument, value) in enumerate(zip(self.arguments, call.inputs, strict=True)):
            if argument.dynamic and value.shape:
                shape = tuple(lengths.get(n, n) if stated < 0 else n for stated, n in _sizes(argument, value))
                inputs[index] = replace(value, shape=shape, data=None, given=False)
        return replace(call, inputs=tuple(inputs))


def _sizes(argument: Argument, value: Input) -> list[tuple[int, int]]:
    """Pair each stated size with the given one. An argument that is only measured may have more than it states."""
    return list(itertools.zip_longest(argument.shape or (), value.shape or (), fillvalue=1))


def _divisors(length: int) -> list[int]:
    """Return smaller lengths, the smallest first. If the model takes only multiples of one, that is among them."""
    low = [one for one in range(1, math.isqrt(length) + 1) if length % one == 0]
    return sorted({*low, *(length // one for one in low), min(2, length)})


def _neighbors(length: int) -> list[int]:
    """Return lengths near this one, the least aligned first. A step down serves at the model's upper bound."""
    steps = [_UNALIGNED_STEP, *_divisors(length)[1:]]
    return [one for step in steps for one in (length + step, length - step) if one > 0]


def _multiples(length: int, factor: float) -> list[int]:
    """Return larger lengths, from about `factor` times this one down to half as much again."""
    doublings = max(round(math.log2(factor) + 1e-9), 1)
    return [*(length * 2**count for count in range(doublings, 0, -1)), length + math.ceil(length / 2)]
