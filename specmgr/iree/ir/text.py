"""MLIR as text, for specs that no longer parse: search the code, and leave comments and strings alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

STRING = r'"(?:[^"\\\n]|\\.)*"'
SYMBOL = rf"@(?:[\w$.]+|{STRING})"

_COMMENT_OR_STRING = re.compile(rf"//[^\n]*|{STRING}")
_BRACKET_OR_COMMA = re.compile(r"->|>=|[][(){}<>,]")
_DEPTH_CHANGE = dict.fromkeys("([{<", 1) | dict.fromkeys(")]}>", -1)


@dataclass(frozen=True, order=True)
class Edit:
    """A replacement for the text between two offsets."""

    start: int
    end: int
    replacement: str


@dataclass(frozen=True)
class Item:
    """One `key = value` or bare `key` of a comma-separated list, as offsets into the text."""

    key: str
    value: str
    start: int
    value_start: int
    end: int


class Text:
    """Searches MLIR text. `code` is `text` with comments and strings blanked, so offsets hold in both."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.code = _COMMENT_OR_STRING.sub(_blank, text)

    def find(self, pattern: str, start: int = 0, end: int | None = None) -> Iterator[re.Match[str]]:
        return re.compile(pattern).finditer(self.code, start, len(self.code) if end is None else end)

    def original(self, match: re.Match[str], group: int = 0) -> str:
        """Return a matched part with its strings intact."""
        return self.text[match.start(group) : match.end(group)]

    def closing(self, opening: int) -> int:
        """Return the offset of the bracket that closes the one at `opening`."""
        return self._separators(opening)[-1]

    def enclosing(self, offset: int) -> int:
        """Return the offset of the innermost `{` that is open at `offset`, or -1."""
        depth = 0
        for index in range(offset - 1, -1, -1):
            depth += {"}": 1, "{": -1}.get(self.code[index], 0)
            if depth < 0:
                return index
        return -1

    def items(self, opening: int) -> list[Item]:
        """Split the list whose bracket is at `opening`."""
        items, start = [], opening + 1
        for end in self._separators(opening):
            part = re.compile(rf"\s*([\w$.-]+|{STRING}|(?=\S))(\s*=\s*)?").match(self.code, start, end)
            if part:
                last = start + len(self.code[start:end].rstrip())
                key = self.original(part, 1).strip('"')
                items.append(Item(key, self.text[part.end() : last], part.start(1), part.end(), last))
            start = end + 1
        return items

    def remove(self, items: list[Item], unwanted: Iterable[Item]) -> list[Edit]:
        """Take items out of a list, with their commas. Comments between the items stay."""
        gone = set(unwanted)
        last_kept = max((index for index, item in enumerate(items) if item not in gone), default=-1)
        edits = [Edit(item.start, item.end, "") for item in gone]
        for index, (item, following) in enumerate(pairwise(items)):
            if item in gone or index >= last_kept:
                comma = self.code.index(",", item.end)
                gap = self.text[comma + 1 : following.start]
                before = self.text[self.text.rfind("\n", 0, item.start) + 1 : item.start]
                # A line that only loses its last item keeps its line break.
                if item in gone and following not in gone and "\n" in gap and before.rstrip().endswith(","):
                    edits.append(Edit(item.start - len(before) + len(before.rstrip()), comma + 1, ""))
                else:
                    edits.append(Edit(comma, comma + 1 if gap.strip() else following.start, ""))
        return edits

    def line(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def edited(self, edits: Iterable[Edit]) -> str:
        """Apply edits. One that repeats another, or lies inside it, is skipped."""
        parts, done = [], 0
        # At one offset, insertions go first, and then the longest replacement.
        for edit in sorted(dict.fromkeys(edits), key=lambda e: (e.start, e.end > e.start, -e.end)):
            if edit.start >= done:
                parts += [self.text[done : edit.start], edit.replacement]
                done = edit.end
        return "".join([*parts, self.text[done:]])

    def depth(self) -> int:
        """Return how deeply the brackets nest."""
        depth = deepest = 0
        for token in _BRACKET_OR_COMMA.findall(self.code):
            depth = max(depth + _DEPTH_CHANGE.get(token, 0), 0)
            deepest = max(deepest, depth)
        return deepest

    def _separators(self, opening: int) -> list[int]:
        """Return the offsets of a list's own commas and, last, of its closing bracket."""
        depth = 0
        found: list[int] = []
        for token in _BRACKET_OR_COMMA.finditer(self.code, opening):
            depth += _DEPTH_CHANGE.get(token[0], 0)
            if depth == 0:
                return [*found, token.start()]
            if depth == 1 and token[0] == ",":
                found.append(token.start())
        return [*found, len(self.code)]


def unquoted(spelling: str) -> str:
    """Read a symbol reference or a string literal."""

    def unescape(match: re.Match[bytes]) -> bytes:
        escape = match[1]
        named = {b"n": b"\n", b"t": b"\t"}.get(escape, escape)
        return bytes.fromhex(escape.decode()) if len(escape) == 2 else named

    spelling = spelling.removeprefix("@")
    if not spelling.startswith('"'):
        return spelling
    return re.sub(rb"\\([0-9A-Fa-f]{2}|.)", unescape, spelling[1:-1].encode()).decode(errors="replace")


def _blank(match: re.Match[str]) -> str:
    size = len(match[0])
    return " " * size if match[0].startswith("//") else f'"{"_" * (size - 2)}"'
