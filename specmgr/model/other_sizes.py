"""Choose the few requests that stand for all the sizes which a dynamic model allows, besides those that are tuned.

Dynamic dimensions that have the same length in a request are taken to be one, and keep a common length.
Those that the model ties to each other, as tokens are to the blocks that hold them, change together.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from specmgr.core.calls import Argument, Input, Request
from specmgr.core.signature import DynamicSize

# The larger sizes have about this many times the elements, and at least this many in their dynamic dimensions.
_GROWTH, _LARGE = 8, 2048
_UNALIGNED_STEP = 5
# Each dimension is made large on its own only in a model that has at most so many.
_MOST_LOPSIDED = 3

_Choices = Mapping[int, Sequence[int]]
"""For each length of a request, the lengths to put in its place, in order of preference."""


@dataclass(frozen=True)
class OtherSizes:
    """Varies the requests that call one list of functions."""

    arguments: Sequence[Sequence[Argument]]
    """Those of each call."""
    allowed: Callable[[Request], bool]
    """Whether the model accepts a request."""
    stated: Mapping[str, Sequence[DynamicSize]] = field(default_factory=dict)
    """The bounds and ties of each function's sizes."""

    def near(self, request: Request) -> list[Request]:
        """Return requests at which outputs are checked: unaligned ones first, and none that is much larger."""
        lengths = self._lengths(request)
        changed = [(n * 2 // 7 | 1, n + _UNALIGNED_STEP, 1, max(n // 2, 1)) for n in lengths]
        resized = self._in_step(request, dict(zip(lengths, changed, strict=True)))
        return [other for other in dict.fromkeys(resized) if other != request and self.allowed(other)]

    def extremes(self, tuned: Sequence[Request]) -> list[Request]:
        """Return the smallest request, a barely aligned one, two large ones, and one with each dimension large."""
        smallest, largest = (choose(tuned, key=self._elements) for choose in (min, max))
        if not self._lengths(largest):
            return []
        found = [self._nearest(smallest, {n: _divisors(n) for n in self._lengths(smallest)})]
        found.append(self._nearest(largest, {n: _neighbors(n) for n in self._lengths(largest)}))
        found += self._larger(largest)
        found += self._lopsided(
            max(tuned, key=lambda request: (len(self._lengths(request)), self._elements(request)))
        )
        return [request for request in dict.fromkeys(found) if request not in tuned]

    def _larger(self, request: Request) -> Iterator[Request]:
        rank = max(map(len, self._dynamic_shapes(request)))
        for growth in dict.fromkeys([_GROWTH, max(_GROWTH, _LARGE / self._elements(request))]):
            yield self._nearest(
                request, {n: _multiples(n, growth ** (1 / rank)) for n in self._lengths(request)}
            )

    def _lopsided(self, request: Request) -> Iterator[Request]:
        """Make one dimension large and the others small, as in a large batch of short sequences."""
        lengths = self._lengths(request)
        for own in lengths if 1 < len(lengths) <= _MOST_LOPSIDED else ():
            large = _multiples(own, max(_GROWTH, math.sqrt(_LARGE) / own))
            yield self._nearest(request, {n: large if n == own else _divisors(n) for n in lengths})

    def _nearest(self, request: Request, choices: _Choices) -> Request:
        """Give each dimension the first of its choices that the model allows. It keeps its length if there is none."""
        if self.allowed(first := self._resized(request, {n: own[0] for n, own in choices.items()})):
            return first
        lengths = {n: n for n in choices}
        for n, own in choices.items():
            lengths[n] = next(
                (one for one in own if self.allowed(self._resized(request, lengths | {n: one}))), n
            )
        if (found := self._resized(request, lengths)) != self._resized(request, {}):
            return found
        # The dimensions may depend on each other, as a mask's does on those of a cache and of the new tokens.
        return next(filter(self.allowed, self._in_step(request, choices)), request)

    def _in_step(self, request: Request, choices: _Choices) -> Iterator[Request]:
        """Yield the request with the first choice of every dimension, then with the second, and so on.

        Then yield those again with their lengths moved within the bounds, which are seldom unaligned.
        """
        for clamp in (False, True):
            for lengths in zip(*choices.values(), strict=False):
                yield self._resized(request, dict(zip(choices, lengths, strict=True)), clamp)

    def _dynamic_shapes(self, request: Request) -> Iterator[list[int]]:
        for arguments, call in zip(self.arguments, request, strict=True):
            for argument, value in zip(arguments, call.inputs, strict=True):
                if argument.dynamic:
                    yield [size for stated, size in _sizes(argument, value) if stated < 0]

    def _lengths(self, request: Request) -> list[int]:
        return sorted({size for shape in self._dynamic_shapes(request) for size in shape})

    def _elements(self, request: Request) -> int:
        return max(map(math.prod, self._dynamic_shapes(request)), default=1)

    def _ties(self, request: Request) -> list[dict[int, DynamicSize]]:
        """Return the lengths that depend on each symbol. The symbols that decide the most lengths come first."""
        ties: dict[tuple[int, str], dict[int, DynamicSize]] = defaultdict(dict)
        for place, call in enumerate(request):
            for size in self.stated.get(call.function, ()):
                if size.axis < len(shape := call.inputs[size.argument].shape or ()):
                    ties[place, size.symbol][shape[size.axis]] = size
        return sorted(ties.values(), key=len, reverse=True)

    def _as_stated(self, request: Request, lengths: Mapping[int, int], clamp: bool) -> dict[int, int]:
        """Move new lengths to the steps that the model states. The shortest of a tie decides the others."""
        settled: dict[int, int] = {}
        symbol_of = DynamicSize.symbol_near if clamp else DynamicSize.symbol_for
        for tie in self._ties(request):
            shared = tie.keys() & settled.keys()
            lead = min(shared) if shared else min(tie)
            wanted = symbol_of(tie[lead], settled.get(lead, lengths.get(lead, lead)))
            symbol = max(wanted, *(symbol_of(size, 1) for size in tie.values()))  # No tensor may be empty.
            settled = {n: size.length(symbol) for n, size in tie.items()} | settled
        return {**lengths, **settled}

    def _resized(self, request: Request, wanted: Mapping[int, int], clamp: bool = False) -> Request:
        lengths = self._as_stated(request, wanted, clamp)

        def resized(argument: Argument, value: Input) -> Input:
            if not (argument.dynamic and value.shape):
                return value
            shape = tuple(lengths.get(n, n) if stated < 0 else n for stated, n in _sizes(argument, value))
            return replace(value, shape=shape, data=None, given=False)

        pairs = zip(self.arguments, request, strict=True)
        return tuple(replace(call, inputs=tuple(map(resized, own, call.inputs))) for own, call in pairs)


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
