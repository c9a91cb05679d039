"""Integer arithmetic on named values, for the sizes of tensors and the indices into them."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Division:
    """A quotient or a remainder that does not simplify."""

    operator: Literal["//", "%"]
    dividend: "Index"
    divisor: "Index"

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        """Every sum sorts its terms by their text, and divisions nest deeply."""
        return f"({self.dividend.operand} {self.operator} {self.divisor.operand})"


Factors: TypeAlias = tuple[str | Division, ...]


@dataclass(frozen=True)
class Index:
    """A sum of products, in one canonical form. It prints as Python."""

    terms: tuple[tuple[Factors, int], ...]

    @classmethod
    def of(cls, value: "Index | Division | str | int") -> "Index":
        if isinstance(value, Index):
            return value
        if isinstance(value, int):
            return cls((((), int(value)),) if value else ())
        return cls((((value,), 1),))

    def __add__(self, other: "Index | int") -> "Index":
        return _sum([*self.terms, *Index.of(other).terms])

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, other: "Index | int") -> "Index":
        return _sum((a + b, x * y) for a, x in self.terms for b, y in Index.of(other).terms)

    def __floordiv__(self, other: "Index | int") -> "Index":
        return self._divided(Index.of(other))[0]

    def __mod__(self, other: "Index | int") -> "Index":
        return self._divided(Index.of(other))[1]

    def __str__(self) -> str:
        def product(factors: Factors, scale: int) -> str:
            return " * ".join(map(str, factors if factors and scale == 1 else (*factors, scale)))

        signed = (f"{'-' if scale < 0 else '+'} {product(own, abs(scale))}" for own, scale in self.terms)
        return " ".join(signed).removeprefix("+ ") or "0"

    @property
    def operand(self) -> str:
        """Its text, in brackets unless it is one name, number or division."""
        is_single = all(len(own) + (scale != 1) <= 1 and scale > 0 for own, scale in self.terms)
        return str(self) if len(self.terms) <= 1 and is_single else f"({self})"

    @property
    def constant(self) -> int | None:
        return None if any(factors for factors, _ in self.terms) else sum(scale for _, scale in self.terms)

    @property
    def name(self) -> str | None:
        """The name that it consists of, if it is no more than that."""
        return next((name for name in self.names if self == Index.of(name)), None)

    @property
    def names(self) -> frozenset[str]:
        factors = (factor for own, _ in self.terms for factor in own)
        return frozenset().union(
            *({f} if isinstance(f, str) else f.dividend.names | f.divisor.names for f in factors)
        )

    @property
    def subtracts(self) -> bool:
        return any(scale < 0 for _, scale in self.terms)

    def ceil_div(self, divisor: "Index | int") -> "Index":
        return (self + divisor - 1) // divisor

    def where(self, values: Mapping[str, "Index | int"]) -> "Index":
        """Put these values in the place of their names."""

        def replaced(factor: str | Division) -> Index:
            if isinstance(factor, str):
                return Index.of(values.get(factor, factor))
            dividend, divisor = factor.dividend.where(values), factor.divisor.where(values)
            return dividend // divisor if factor.operator == "//" else dividend % divisor

        return sum((volume(map(replaced, factors)) * scale for factors, scale in self.terms), ZERO)

    def joined(self) -> "Index":
        """Write `x` for `x // n * n + x % n`, which is what a flat index comes to in contiguous dimensions."""
        for factors, scale in self.terms:
            for place, factor in enumerate(factors):
                if isinstance(factor, Division) and factor.operator == "%":
                    rest = _sum([(factors[:place] + factors[place + 1 :], scale)])
                    whole = rest * factor.divisor * (factor.dividend // factor.divisor)
                    if set(whole.terms) <= set(self.terms):
                        return (self - whole - rest * Index.of(factor) + rest * factor.dividend).joined()
        return self

    def _divided(self, divisor: "Index") -> tuple["Index", "Index"]:
        quotient, rest = ZERO, self
        if number := divisor.constant:
            if (own := self.constant) is not None:
                return Index.of(own // number), Index.of(own % number)
            # A kernel's division rounds towards zero, so what stays in the dividend must not be negative.
            if not (left := _sum(term for term in self.terms if term[1] % number)).subtracts:
                quotient = _sum((factors, scale // number) for factors, scale in (self - left).terms)
                rest = left
            if (own := rest.constant) is not None:
                return quotient + own // number, Index.of(own % number)
        if rest == ZERO:
            return quotient, ZERO
        return quotient + Index.of(Division("//", rest, divisor)), Index.of(Division("%", rest, divisor))


def _sum(terms: Iterable[tuple[Factors, int]]) -> Index:
    scales: dict[Factors, int] = {}
    for factors, scale in terms:
        ordered = tuple(sorted(factors, key=str)) if len(factors) > 1 else factors
        scales[ordered] = scales.get(ordered, 0) + scale
    kept = [term for term in scales.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (not term[0], -abs(term[1]), list(map(str, term[0]))))
    return Index(tuple(kept))


ZERO, ONE = Index.of(0), Index.of(1)


def volume(sizes: Iterable[Index]) -> Index:
    return math.prod(sizes, start=ONE)


def flattened(index: Sequence[Index], sizes: Sequence[Index]) -> Index:
    """Return the place of an element in row-major order."""
    return sum((own * volume(sizes[place + 1 :]) for place, own in enumerate(index)), ZERO).joined()


def unflattened(flat: Index, sizes: Sequence[Index]) -> tuple[Index, ...]:
    """Undo `flattened`."""
    digits = []
    for size in reversed(sizes[1:]):
        digits.append(flat % size)
        flat //= size
    return (flat, *reversed(digits)) if sizes else ()
