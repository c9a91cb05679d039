"""A tuning spec as specmgr sees it: symbols, and rules in the order in which they are tried."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from specmgr.errors import Diagnostic, InputError
from specmgr.specs.text import STRING, SYMBOL, printable, quoted, reference, unquoted

ENTRY = "__kernel_config"
ENTRY_MARK = "iree_codegen.tuning_spec_entrypoint"
DEFAULT_FORM_MARK = "iree_codegen.tuning_spec_with_default_entrypoint"
CONFIG_ANNOTATIONS = frozenset({"compilation_info", "lowering_config", "translation_info"})
HEADER_FIELDS = ("compiler", "target", "device", "date")

# `lowering_strategy` names a sequence with a string. Other strings are matched only to be skipped.
_USE = re.compile(rf"(?<=\blowering_strategy = )({STRING})|({SYMBOL}(?:::{SYMBOL})*)|{STRING}")
_ANNOTATION = re.compile(rf"^ *transform\.annotate %\S+ ({STRING})", re.MULTILINE)

SymbolPath = tuple[str, ...]
"""A symbol's name, after those of the modules that it is nested in."""


@dataclass(frozen=True)
class Finding:
    """Something wrong with a spec. A line of 0 means the file as a whole."""

    code: str
    severity: Literal["error", "warning"]
    file: str
    line: int
    rule: str | None
    message: str
    column: int = 1

    def __str__(self) -> str:
        message = printable(f"{self.message} [{self.code}]")
        return str(Diagnostic(self.severity, message, printable(self.file), self.line, self.column))


class SpecError(InputError):
    """A spec does not parse, or has no entry point that IREE could run."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


@dataclass(eq=False)
class Symbol:
    path: SymbolPath
    op: Any
    text: str
    """The op as MLIR prints it, in which a sequence's arguments are `%arg0`, `%arg1` and so on."""
    line: int
    comment: tuple[str, ...]
    uses: dict[str, "Symbol"] = field(default_factory=dict, repr=False)
    """What each reference in `text` names. The symbol's own name is one of them."""

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def body(self) -> Any:
        """A named sequence's block, or None for a declaration or any other op."""
        return next(iter(self.op.regions[0]), None) if self.op.name == "transform.named_sequence" else None

    def references(self) -> list[tuple[str, SymbolPath]]:
        """Return each spelling in the text that may name a symbol, with the path that it spells."""
        spellings = dict.fromkeys(m[0] for m in _USE.finditer(self.text) if m.lastindex)
        return [(s, tuple(map(unquoted, re.findall(f"{SYMBOL}|{STRING}", s)))) for s in spellings]

    def renamed(self, name_of: Callable[["Symbol"], str]) -> str:
        """Return the text with a new name for each symbol that it uses."""

        def rename(match: re.Match[str]) -> str:
            if not match.lastindex or match[0] not in self.uses:
                return match[0]
            return (quoted if match[1] else reference)(name_of(self.uses[match[0]]))

        return _USE.sub(rename, self.text)


@dataclass(frozen=True, eq=False)
class Rule:
    """A matcher and its action or, with no action, an entry point that is not a list of such pairs."""

    matcher: Symbol
    action: Symbol | None

    @property
    def name(self) -> str:
        return self.matcher.name

    @property
    def symbols(self) -> list[Symbol]:
        return reachable([self.matcher, self.action] if self.action else [self.matcher])

    @property
    def annotations(self) -> frozenset[str]:
        """The names of all the attributes that the rule may set."""
        return frozenset(unquoted(name) for s in self.symbols for name in _ANNOTATION.findall(s.text))

    @property
    def configures_its_op(self) -> bool:
        """Whether an op that matches is sure to get a config, so that no later rule needs a turn."""
        pattern = r'^  transform\.annotate %arg\d+ "compilation_info" ='
        return bool(self.action and re.search(pattern, self.action.text, re.MULTILINE))


@dataclass(frozen=True)
class Stage:
    """One `foreach_match`, in which each op gets the first rule that matches it."""

    rules: tuple[Rule, ...]
    restrict_root: bool = False


@dataclass(frozen=True, eq=False)
class Spec:
    """A parsed spec. It holds MLIR objects, so it stays in the process that read it."""

    file: str
    module: Any
    header: Mapping[str, str]
    symbols: tuple[Symbol, ...]
    entries: tuple[Symbol, ...]
    steps: tuple[Stage | str, ...]
    """What the entry points do, in order. A string is a `transform.print` of `%func`."""
    plumbing: frozenset[Symbol]
    """The sequences that `steps` stands for."""

    @property
    def rules(self) -> list[Rule]:
        return [rule for step in self.steps if isinstance(step, Stage) for rule in step.rules]

    def tuned_for(self, rule: Rule) -> Mapping[str, str]:
        """Return the header of the spec that the rule was first written to."""
        for line in rule.matcher.comment:
            if origin := re.fullmatch(r"// from: .*:\d+(?: \[(.*)\])?", line):
                fields = (part.partition(": ") for part in (origin[1] or "").split("; "))
                return {name: value for name, _, value in fields if name in HEADER_FIELDS}
        return self.header

    def origins(self, rule: Rule) -> list[str]:
        """Return the comment lines that say where a rule is from, in the form that `tuned_for` reads."""
        if known := [line for line in rule.matcher.comment if line.startswith("// from: ")]:
            return known
        header = "; ".join(f"{name}: {value}" for name, value in self.header.items())
        return [printable(f"// from: {self.file}:{rule.matcher.line}" + (f" [{header}]" if header else ""))]


def reachable(roots: Iterable[Symbol]) -> list[Symbol]:
    """Return these symbols and all that they use, directly or not."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for symbol in found:
        fresh = [used for used in dict.fromkeys(symbol.uses.values()) if used not in seen]
        seen.update(fresh)
        found += fresh
    return found
