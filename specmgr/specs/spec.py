"""A tuning spec as specmgr sees it: symbols, and rules in the order in which they are tried."""

import contextlib
import enum
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from specmgr.core.errors import Diagnostic, InputError, printable
from specmgr.core.records import IREE, Knobs, knobs_from_json
from specmgr.iree import release
from specmgr.iree.configs import constants, read_config
from specmgr.iree.ir.mlir import SymbolPath, ir, op_text, rename_uses, symbol_uses, top_level_ops, walk
from specmgr.iree.quirks.ignored import stale_reasons
from specmgr.iree.release import ENTRY_MARK, PREPROCESSING_ENTRY, SPECIALIZATION_RANGES, SPLIT_SIZES

UNCHECKED = "unchecked"
HEADER_FIELDS = ("compiler", "target", "cpu", "device", "options", "date", UNCHECKED)
ORIGIN = "// from: "

_KEEP = "keep this rule, since IREE's own config is wrong or does not compile"
# In the specs of releases up to 0.2, only these words mark a repair.
_REPAIR_UP_TO_0_2 = "since IREE's own config is wrong or does not compile"

FLAGS_SUFFIX = ".flags"


class Stage(enum.Enum):
    """A place in IREE's pipeline at which a spec runs. They are listed in the order in which IREE reaches them."""

    REWRITES = (
        "rewrite spec",
        release.PASSES_FLAG,
        PREPROCESSING_ENTRY,
        "specmgr_rewrites",
        ".rewrites.mlir",
    )
    SPLIT = ("split spec", release.SPLIT_SPEC_FLAG, PREPROCESSING_ENTRY, SPLIT_SIZES, ".split.mlir")
    RANGES = (
        "range spec",
        release.RANGE_SPEC_FLAG,
        PREPROCESSING_ENTRY,
        SPECIALIZATION_RANGES,
        ".ranges.mlir",
    )
    TUNING = ("tuning spec", release.SPEC_PATH_FLAG, release.ENTRY, "compilation_info", ".mlir")

    def __init__(self, noun: str, flag: str, entry: str, annotation: str, suffix: str) -> None:
        """`annotation` is what its rules set, or else its module's name. `suffix` ends its file's name in a build."""
        self.noun, self.flag, self.entry, self.annotation, self.suffix = noun, flag, entry, annotation, suffix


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


@dataclass(frozen=True)
class Origin:
    """The comment in which a linked rule records its first file, its line there, and that file's header."""

    file: str
    line: int
    header: Mapping[str, str]

    def __str__(self) -> str:
        place = f"{ORIGIN}{self.file}:{self.line}"
        header = "; ".join(f"{name}: {value}" for name, value in self.header.items())
        return printable(f"{place} [{header}]" if header else place)

    @classmethod
    def read(cls, comment: str) -> "Origin | None":
        """Read a line of a comment, or return None if it is no origin."""
        if not (found := re.fullmatch(rf"{ORIGIN}(.*):(\d{{1,9}})(?: \[(.*)\])?", comment)):
            return None
        fields = (part.partition(": ") for part in (found[3] or "").split("; "))
        return cls(
            found[1], int(found[2]), {name: value for name, _, value in fields if name in HEADER_FIELDS}
        )


@dataclass(frozen=True)
class RuleNote:
    """The comment above a rule that `tune` wrote. People read its text, and specmgr the JSON that follows a bar."""

    text: str = ""
    repair: bool = False
    """Whether IREE's own config is wrong without the rule, or does not compile."""
    generator: str = IREE
    knobs: Knobs = field(default_factory=dict)
    """The config's knobs. They are written only for a generator other than IREE's, whose rule may not show them."""

    def __str__(self) -> str:
        fields: dict[str, object] = {"repair": True} if self.repair else {}
        if self.generator != IREE:
            fields |= {"generator": self.generator, "knobs": self.knobs}
        text = f"{self.text}; {_KEEP}" if self.repair else self.text
        return f"{text} | {json.dumps(fields)}" if fields else text

    @classmethod
    def read(cls, comment: Iterable[str]) -> "RuleNote":
        lines = [line for line in comment if not line.startswith(ORIGIN)]
        for text, _, tail in (line.rpartition(" | ") for line in lines):
            with contextlib.suppress(ValueError, AttributeError):  # Then it is someone's own comment.
                fields = json.loads(tail)
                knobs = knobs_from_json(fields.get("knobs", {}))
                return cls(text, bool(fields.get("repair")), str(fields.get("generator", IREE)), knobs)
        return cls("\n".join(lines), any(line.endswith(_REPAIR_UP_TO_0_2) for line in lines))


@dataclass(eq=False)
class Symbol:
    """A named op at the top of a spec, which is usually a named sequence."""

    path: SymbolPath
    op: Any
    line: int
    comment: tuple[str, ...]
    uses: dict[SymbolPath, "Symbol"] = field(default_factory=dict, repr=False)
    """The symbol that each of its references names."""

    @functools.cached_property
    def ops(self) -> list[Any]:
        return walk(self.op)

    @functools.cached_property
    def content_hash(self) -> str:
        """A hash of the symbol and of all that it uses, whatever their names and their layout."""
        hashes = {path: "self" if used is self else used.content_hash for path, used in self.uses.items()}
        return hashlib.sha256(op_text(self.clone("self", hashes)).encode()).hexdigest()[:12]

    def clone(self, name: str, uses: Mapping[SymbolPath, str]) -> Any:
        """Return a copy of its op that is no entry point, with new names for it and for the symbols that it uses."""
        op = self.op.clone(ip=False).operation
        if uses:
            rename_uses(walk(op), uses.get)
        op.attributes["sym_name"] = ir.StringAttr.get(name, op.context)
        if ENTRY_MARK in op.attributes:
            del op.attributes[ENTRY_MARK]
        return op

    def erase(self, op: Any) -> None:
        """Remove one of its ops, which has no results."""
        op.erase()
        self.ops = walk(self.op)
        self.uses = {path: self.uses[path] for path in symbol_uses(self.ops) if path in self.uses}

    @property
    def holds_config(self) -> bool:
        return self.body is not None and any(map(read_config, constants(self.ops)))

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def body(self) -> Any:
        """A named sequence's block, or None for a declaration or any other op."""
        return next(iter(self.op.regions[0]), None) if self.op.name == "transform.named_sequence" else None


@dataclass(frozen=True, eq=False)
class Rule:
    """A matcher and its action. With no action, `matcher` is an entry point that is not a list of such pairs."""

    matcher: Symbol
    action: Symbol | None

    @property
    def name(self) -> str:
        return self.matcher.name

    @property
    def note(self) -> RuleNote:
        return RuleNote.read(self.matcher.comment)

    @property
    def origins(self) -> list[Origin]:
        """Where it is from, and each equal rule that was merged into it. There are none until it is linked."""
        return list(filter(None, map(Origin.read, self.matcher.comment)))

    @property
    def symbols(self) -> list[Symbol]:
        return reachable([self.matcher, self.action] if self.action else [self.matcher])

    @property
    def ops(self) -> list[Any]:
        return [op for symbol in self.symbols for op in symbol.ops]

    @functools.cached_property
    def annotations(self) -> frozenset[str]:
        """The names of all the attributes that the rule may set."""
        return frozenset(op.attributes["name"].value for op in self.ops if op.name == "transform.annotate")

    @property
    def configures_its_op(self) -> bool:
        """Whether an op that matches is sure to get a config, so that no later rule needs a turn."""
        ops = top_level_ops(self.action.op) if self.action else []
        sets = (op for op in ops if op.name == "transform.annotate" and len(op.operands) == 2)
        on_arguments = (op for op in sets if isinstance(op.operands[0], ir.BlockArgument))
        return any(op.attributes["name"].value == stage.annotation for op in on_arguments for stage in Stage)


@dataclass(frozen=True)
class Walk:
    """One `foreach_match`, in which each op gets the first rule that matches it."""

    rules: tuple[Rule, ...]
    restrict_root: bool = False

    def without(self, gone: Set[Rule]) -> "Walk":
        return replace(self, rules=tuple(rule for rule in self.rules if rule not in gone))


@dataclass(frozen=True, eq=False)
class Spec:
    """A parsed spec. It holds MLIR objects, so it stays in the process that read it."""

    file: str
    module: Any
    header: Mapping[str, str]
    symbols: tuple[Symbol, ...]
    entries: tuple[Symbol, ...]
    steps: tuple[Walk | str, ...]
    """What the entry points do, in order. A string is a `transform.print` of `%func`."""
    inlined: frozenset[Symbol]
    """The entry points and their helpers that were taken apart into `steps`."""
    stage: Stage

    @property
    def rules(self) -> list[Rule]:
        return [rule for step in self.steps if isinstance(step, Walk) for rule in step.rules]

    @property
    def spare_symbols(self) -> list[Symbol]:
        """The symbols that no rule uses, and that were not taken apart into `steps`."""
        used = {symbol for rule in self.rules for symbol in rule.symbols} | self.inlined
        return [symbol for symbol in self.symbols if symbol not in used]

    def without(self, gone: Set[Rule]) -> "Spec":
        """Return the spec without some rules, and without the symbols that only they use."""
        if not gone:
            return self
        kept = (symbol for rule in self.rules if rule not in gone for symbol in rule.symbols)
        unused = {symbol for rule in self.rules for symbol in rule.symbols}
        unused -= set(reachable([*self.spare_symbols, *kept]))
        steps = tuple(step if isinstance(step, str) else step.without(gone) for step in self.steps)
        return replace(self, symbols=tuple(s for s in self.symbols if s not in unused), steps=steps)

    def stale_findings(self) -> Iterator[Finding]:
        for rule in self.rules:
            if reasons := list(stale_reasons(rule.ops)):
                message = f"@{rule.name} is out of date: {'; '.join(reasons)}; run `specmgr upgrade`"
                yield Finding("stale-syntax", "warning", self.file, rule.matcher.line, rule.name, message)

    def tuned_for(self, rule: Rule) -> Mapping[str, str]:
        """Return the header of the spec that the rule was first written to."""
        return self.all_tuned_for(rule)[0]

    def all_tuned_for(self, rule: Rule) -> list[Mapping[str, str]]:
        """Return that header for each of the equal rules that were merged into this one."""
        return [origin.header for origin in rule.origins] or [self.header]

    def stated_targets(self, rule: Rule) -> list[str]:
        """Return the target in each of those headers, in lower case. It is empty where a header has none."""
        return [header.get("target", "").lower() for header in self.all_tuned_for(rule)]

    def origins(self, rule: Rule) -> list[Origin]:
        """Return the origins that a rule gets when it is linked."""
        origins = rule.origins or [Origin(self.file, rule.matcher.line, self.header)]
        return [replace(origin, file=_portable_name(origin.file)) for origin in origins]


def _portable_name(file: str) -> str:
    """Name a file from the current folder, or by its last part if that way could lead through a home folder."""
    here, path = Path.cwd(), Path(os.path.normpath(Path.cwd() / file))
    above_home = here in Path(os.path.realpath(os.path.expanduser("~"))).parents  # noqa: PTH111 (there may be none)
    return str(path.relative_to(here)) if path.is_relative_to(here) and not above_home else path.name


def reachable(roots: Iterable[Symbol]) -> list[Symbol]:
    """Return these symbols and all that they use, directly or not."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for symbol in found:
        fresh = [used for used in dict.fromkeys(symbol.uses.values()) if used not in seen]
        seen.update(fresh)
        found += fresh
    return found
