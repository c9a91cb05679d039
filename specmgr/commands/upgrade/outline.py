"""Find a spec's symbols and rules in its text without parsing it, so that they can be cut out."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from specmgr.iree.ir.text import SYMBOL, Edit, Item, Text, unquoted

VALUE = r"%[\w$.-]+"

_KEYWORD = r"\b(?:transform\.named_sequence|util\.func|func\.func|util\.global)\s"
_DEFINITION = re.compile(
    rf"{_KEYWORD}\s*(?:(?:private|public|nested|mutable)\s+)*(?P<symbol>{SYMBOL})"
    r"|^[ \t]*(?P<alias>[#!][\w$]+)\s*=\s*",
    re.MULTILINE,
)
_SIGNATURE_PART = re.compile(rf"\(|\battributes\s*\{{|[{{}}]|(?={_KEYWORD})")
_USE = rf"{SYMBOL}|[#!][\w$]+(?![\w$.<])|\blowering_strategy\s*=\s*(\"_*\")"
_FOREACH = (
    rf"(?:(?P<result>{VALUE})\s*=\s*)?transform\.foreach_match\b[^%]*(?P<root>{VALUE})"
    r"(?P<pairs>[^:]*):\s*\([^)]*\)\s*->\s*(?:\([^)]*\)|[!\w.]+)"
)


@dataclass(frozen=True)
class Block:
    """A symbol, named `@name` with no quotes, or an alias such as `#map`."""

    name: str
    start: int
    end: int
    line: int
    uses: frozenset[str]
    """The symbols and aliases that it names outside of a `foreach_match`'s list."""


class Outline:
    """The blocks and the listed rules of a spec's text."""

    def __init__(self, spec: str) -> None:
        self.text = Text(spec)
        self._lists = [(match, list(self._pairs(match))) for match in self.text.find(_FOREACH)]
        self.pairs = [pair for _, pairs in self._lists for pair in pairs]
        """The listed rules. Each one's key is its matcher, and its value is its action."""
        self.blocks = list(self._blocks())
        self.by_name = {block.name: block for block in self.blocks}

    def at_line(self, line: int) -> Block | None:
        block = next((block for block in reversed(self.blocks) if block.line <= line), None)
        return block if block and line <= self.text.line(block.end) else None

    def closure(self, names: Iterable[str]) -> list[Block]:
        """Return these blocks and all that they use."""
        found = list(dict.fromkeys(name for name in names if name in self.by_name))
        for name in found:
            found += sorted(self.by_name[name].uses.intersection(self.by_name).difference(found))
        return [self.by_name[name] for name in found]

    def blocks_of_rule(self, name: str) -> list[Block]:
        return self.closure([name, *(pair.value for pair in self.pairs if pair.key == name)])

    def source(self, block: Block) -> str:
        return self.text.text[block.start : block.end]

    def indent(self, offset: int) -> str:
        line = self.text.text[self.text.text.rfind("\n", 0, offset) + 1 : offset]
        return line[: len(line) - len(line.lstrip())]

    def without(self, names: Collection[str]) -> str:
        """Return the text without these blocks, the rules that they are part of, and what only those used."""
        pairs = {pair for pair in self.pairs if pair.key in names or pair.value in names}
        listed_names = (name for pair in pairs for name in (pair.key, pair.value))
        theirs = {block.name for block in self.closure([*names, *listed_names])}
        wanted = [name for pair in self.pairs if pair not in pairs for name in (pair.key, pair.value)]
        wanted += (block.name for block in self.blocks if block.name not in theirs)
        gone = theirs.difference(block.name for block in self.closure(wanted))
        edits = [self._cut(block) for block in self.blocks if block.name in gone]
        for match, listed in self._lists:
            if listed and pairs.issuperset(listed):
                edits += self._bypass(match)
            else:
                edits += self.text.remove(listed, pairs)
        return self.text.edited(edits)

    def _pairs(self, foreach: re.Match[str]) -> Iterator[Item]:
        for pair in self.text.find(rf"({SYMBOL})\s*->\s*({SYMBOL})", *foreach.span("pairs")):
            matcher, action = (f"@{unquoted(self.text.original(pair, group))}" for group in (1, 2))
            yield Item(matcher, action, pair.start(), pair.start(2), pair.end())

    def _blocks(self) -> Iterator[Block]:
        listed = {offset for pair in self.pairs for offset in (pair.start, pair.value_start)}
        start, end, line = 0, 0, 1
        while found := _DEFINITION.search(self.text.code, end):
            line += self.text.text.count("\n", start, found.start())
            start, end = found.start(), (self._alias_end if found["alias"] else self._symbol_end)(found.end())
            uses = (use for use in self.text.find(_USE, found.end(), end) if use.start() not in listed)
            name = found["alias"] or f"@{unquoted(self.text.text[found.start('symbol') : found.end()])}"
            yield Block(name, start, end, line, frozenset(map(self._name, uses)))

    def _name(self, use: re.Match[str]) -> str:
        return use[0] if use[0][0] in "#!" else f"@{unquoted(self.text.original(use, use.lastindex or 0))}"

    def _symbol_end(self, offset: int) -> int:
        while (part := _SIGNATURE_PART.search(self.text.code, offset)) and part[0] not in ("", "}"):
            offset = self.text.closing(part.end() - 1) + 1
            if part[0] == "{":
                return offset
        return len(self.text.code[: part.start() if part else None].rstrip())

    def _alias_end(self, offset: int) -> int:
        while (part := re.compile(r"[(\[{<\n]").search(self.text.code, offset)) and part[0] != "\n":
            offset = self.text.closing(part.start()) + 1
        return part.start() if part else len(self.text.code)

    def _cut(self, block: Block) -> Edit:
        """Return the edit that removes a block's lines, the comment above it and the blank lines below it."""
        text, start = self.text.text, block.start
        if not text[(line_start := text.rfind("\n", 0, start) + 1) : start].strip():
            start = line_start
            while start and text[(above := text.rfind("\n", 0, start - 1) + 1) : start].lstrip()[:2] == "//":
                start = above
        blank = re.compile(r"(?:[ \t]*\n)*").match(text, block.end)
        return Edit(start, blank.end() if blank else block.end, "")

    def _bypass(self, foreach: re.Match[str]) -> Iterator[Edit]:
        """Remove a `foreach_match` that has no rule left, and use its root in place of its result."""
        yield Edit(*foreach.span(), "")
        if foreach["result"]:
            end = self.text.closing(self.text.enclosing(foreach.start()))
            for use in self.text.find(rf"{re.escape(foreach['result'])}(?![\w$.-])", foreach.end(), end):
                yield Edit(*use.span(), foreach["root"])
