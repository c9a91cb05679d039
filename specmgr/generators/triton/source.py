"""The text of a Triton kernel as it is being written: its values, its tiles and its loops.

A line goes into the outermost loop that has all that it depends on, and a line that is already there is not repeated.
So a kernel can ask for any value anywhere.
"""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from specmgr.core.graph import Buffer, InexpressibleError
from specmgr.core.index import ZERO, Index

Side = Literal[0, 1]
"""Every tile has two dimensions, and a range of indices lies along one of them."""

_TYPES = {
    **{"f32": "float32", "f16": "float16", "bf16": "bfloat16"},
    **{
        "f8E4M3FN": "float8e4nv",
        "f8E5M2": "float8e5",
        "f8E4M3FNUZ": "float8e4b8",
        "f8E5M2FNUZ": "float8e5b16",
    },
    **{f"i{bits}": f"int{bits}" for bits in (1, 8, 16, 32, 64)},
}


def type_of(element: str) -> str:
    if element not in _TYPES:
        raise InexpressibleError(f"it computes with {element}")
    return f"tl.{_TYPES[element]}"


@functools.cache
def piece_lengths(length: int) -> tuple[int, ...]:
    """Return the powers of two that add up to a length, the longest first. Triton's tiles can have no other length."""
    return tuple(1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1)


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


@dataclass(frozen=True)
class Load:
    """Where a value is read from."""

    buffer: Buffer
    offset: Index
    mask: str
    """The rest of the arguments of `tl.load`."""


@dataclass(frozen=True)
class Value:
    """An expression in the kernel, and what is known of it."""

    text: str
    element: str
    varies: frozenset[str] = frozenset()
    """The variables that it depends on. They decide its shape, and the loop that it belongs in."""
    constant: float | None = None
    index: Index | None = None
    """The value itself, where it is a sum of indices."""
    limit: Index | None = None
    """For a mask, an index that is negative only where the mask hides a score. A causal mask's is `row - key`."""
    zero_unless: frozenset[str] = frozenset()
    """It is zero wherever one of these conditions is false."""
    narrow: "Value | None" = None
    """The same number in a narrower type."""
    load: Load | None = None


@dataclass(eq=False)
class Scope:
    """The kernel's body, or a loop in it."""

    header: str
    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Variable:
    """The number of a program, the counter of a loop, or the indices of a tile."""

    scope: Scope
    shape: tuple[int, ...] = ()
    in_range: Value | None = None
    """For a range that can run over the end of its dimension, where it does not."""


class Source:
    """Collects the lines of one kernel."""

    def __init__(self, is_wide: bool) -> None:
        """A kernel that `is_wide` computes its indices in 64 bits."""
        self._is_wide = is_wide
        self._scopes = [Scope("")]
        self._variables: dict[str, _Variable] = {}
        self._names: dict[str, str] = {}
        self._varies: dict[str, frozenset[str]] = {}
        self._counts: Counter[str] = Counter()
        self.helpers: dict[str, str] = {}
        """The definitions of the other functions that it calls."""

    @property
    def lines(self) -> Sequence[str]:
        """The body, without the values that nothing came to use."""
        kept, used, names = [], set[str](), set(self._names.values())
        for line in reversed(self._scopes[0].lines):
            first, *others = re.findall(r"\w+", line)
            if first not in names or first in used:
                kept.append(line)
                used.update(others)
        return kept[::-1]

    def emit(self, line: str) -> None:
        """Add a line to the innermost loop."""
        self._scopes[-1].lines.append(line)

    def fresh(self, hint: str) -> str:
        self._counts[hint] += 1
        return hint if self._counts[hint] == 1 and hint != "t" else f"{hint}{self._counts[hint]}"

    def let(self, text: str, element: str, *inputs: Value | Index, hint: str = "t") -> Value:
        """Give an expression of these inputs a name."""
        varies = self.varies(*inputs)
        if text not in self._names:
            name = self._names[text] = self.fresh(hint)
            self._varies[name] = varies
            self._scopes[self._depth(varies)].lines.append(f"{name} = {text}")
        return Value(self._names[text], element, varies)

    def named(self, index: Index, hint: str) -> Index:
        """Give an index a name, unless it is a name or a number."""
        if index.name or index.constant is not None:
            return index
        return Index.of(self.let(str(index), "i64", index, hint=hint).text)

    def constant(self, number: float, element: str) -> Value:
        if element == "bf16" or element.startswith("f8"):
            text = f"tl.full([], {literal(float(number))}, tl.float32).to({type_of(element)})"
        else:
            number = float(number) if element.startswith("f") else int(number)
            text = f"tl.full([], {literal(number)}, {type_of(element)})"
        return Value(self.let(text, element, hint="c").text, element, constant=number)

    def of_index(self, index: Index) -> Value:
        return Value(f"tl.cast({index}, tl.int64)", "i64", self.varies(index), index.constant, index)

    def as_index(self, value: Value) -> Index:
        if value.index:
            return value.index
        if value.constant is not None:
            return Index.of(int(value.constant))
        is_named = value.text in self._varies
        return Index.of(value.text if is_named else self.let(value.text, value.element, value).text)

    def varies(self, *inputs: Value | Index) -> frozenset[str]:
        found: set[str] = set()
        for one in inputs:
            if isinstance(one, Value):
                found |= one.varies
            else:
                found.update(*(self._varies.get(name, ()) for name in one.names))
        return frozenset(found)

    def shape(self, varies: Iterable[str]) -> list[int]:
        shapes = (self._variables[name].shape for name in varies)
        return [max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)]

    def in_range(self, varies: Iterable[str]) -> list[Value]:
        """Return the conditions under which these variables are within their dimensions."""
        return [test for name in sorted(varies) if (test := self._variables[name].in_range)]

    def program_id(self) -> Index:
        name = self.fresh("program")
        self.emit(f"{name} = {self._widened('tl.program_id(0)')}")
        return self._declare(name, _Variable(self._scopes[-1]))

    def tile(self, hint: str, number: Index, length: int, size: Index, side: Side) -> Index:
        """Declare the indices of one of the tiles that cover a dimension of this size."""
        [whole] = self.pieces(hint, number, length, size, side)
        return whole

    def pieces(self, hint: str, number: Index, length: int, size: Index, side: Side) -> list[Index]:
        """Declare a tile of any length, as one range for each of its `piece_lengths`."""
        scope, start, found = self._scopes[self._depth(self.varies(number))], number * length, []
        for count in piece_lengths(length):
            name = self.fresh(hint)
            lanes = self._widened(f"tl.arange(0, {count})") + ("[:, None]" if side == 0 else "[None, :]")
            scope.lines.append(f"{name} = {lanes}" if start == ZERO else f"{name} = {start} + {lanes}")
            start += count
            spare = (size - start).constant
            is_within = size % length == ZERO or (spare is not None and spare >= 0)
            in_range = None if is_within else Value(f"({name} < {size})", "i1", frozenset([name]))
            shape = (count, 1) if side == 0 else (1, count)
            found.append(self._declare(name, _Variable(scope, shape, in_range)))
        return found

    @contextlib.contextmanager
    def loop(self, hint: str, steps: str) -> Iterator[tuple[Index, Scope]]:
        """Open a loop over a range. Its header may still be changed until it ends."""
        name = self.fresh(hint)
        counter = f"{name}_" if self._is_wide else name
        scope = Scope(steps, [f"{name} = tl.cast({counter}, tl.int64)"] if self._is_wide else [])
        self._scopes.append(scope)
        yield self._declare(name, _Variable(scope)), scope
        self._scopes.pop()
        self._scopes[-1].lines += [
            f"for {counter} in {scope.header}:",
            *(f"    {own}" for own in scope.lines),
        ]

    @contextlib.contextmanager
    def hoisted(self, varies: frozenset[str]) -> Iterator[None]:
        """Write before the open loops whose variables are not among these."""
        scopes, self._scopes = self._scopes, self._scopes[: self._depth(varies) + 1]
        yield
        self._scopes = scopes

    def move_before_loop(self, values: Iterable[Value]) -> None:
        """Compute these values before the loop that has just ended, unless they need something from after its start."""
        lines, names = self._scopes[-1].lines, {value.text for value in values}
        start = max(place for place, line in enumerate(lines) if line.startswith("for "))
        words = [re.findall(r"\w+", line) for line in lines[start:]]
        later = {first for first, *_ in words} - {"tl"}
        moved = [
            line
            for line, (first, *others) in zip(lines[start:], words, strict=True)
            if first in names and line.startswith(first) and later.isdisjoint(others)
        ]
        lines[start:] = [*moved, *(line for line in lines[start:] if line not in moved)]

    def _declare(self, name: str, variable: _Variable) -> Index:
        self._variables[name], self._varies[name] = variable, frozenset([name])
        return Index.of(name)

    def _depth(self, varies: Iterable[str]) -> int:
        return max((self._scopes.index(self._variables[name].scope) for name in varies), default=0)

    def _widened(self, text: str) -> str:
        return f"{text}.to(tl.int64)" if self._is_wide else text
