"""Link specs into one in which the first match wins and a config that is already there stays.

IREE's linker changes its order with its inputs' form, and drops or breaks some specs without a word.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from specmgr import __version__
from specmgr.compiler import Compiler
from specmgr.errors import CompileError, InputError, SpecmgrError
from specmgr.files import Source
from specmgr.specs import guard
from specmgr.specs.read import read_spec
from specmgr.specs.spec import (
    DEFAULT_FORM_MARK,
    ENTRY,
    ENTRY_MARK,
    HEADER_FIELDS,
    Finding,
    Rule,
    Spec,
    Stage,
    Symbol,
    reachable,
)
from specmgr.specs.stale import stale_findings
from specmgr.specs.text import STRING, printable, reference

ANY_OP = "!transform.any_op"

_SELF = "<self>"
_MEMBER_OR_STRING = re.compile(
    rf"{STRING}|(?:, |(?<=<)|(?<={{))(lowering_config|translation_info|[qp][kv]_attrs) = "
)


@dataclass(frozen=True)
class LinkResult:
    text: str
    """The linked spec."""
    rules: int
    merged: int
    """How many more rules the inputs had, each equal to an earlier one."""
    findings: tuple[Finding, ...]
    """Warnings about rules that link but will not do what they say."""


@dataclass
class Definition:
    text: str
    comment: list[str] = field(default_factory=list)


@dataclass
class LinkedRule:
    matcher: str
    action: str
    handle: str
    sources: list[tuple[Spec, Rule]]
    """The equal rules that this one stands for."""


@dataclass
class _LinkedStage:
    rules: list[LinkedRule]
    restrict_root: bool
    plain: bool
    """Each rule configures the op that it matches, so the next spec's rules can follow in the same walk."""


def link_sources(
    compiler: Compiler, sources: Sequence[Source], leave_out: Collection[tuple[str, str]] = ()
) -> LinkResult:
    """Link specs in order of precedence, without the rules named in `leave_out` as (file, rule)."""
    specs = [read_spec(compiler, source) for source in sources]
    linker = Linker(specs, leave_out=leave_out)
    text = linker.text()
    try:
        compiler.parse(text)
    except CompileError as error:
        raise SpecmgrError(f"the linked spec is not valid, which is a bug in specmgr: {error}") from error
    merged = sum(len(rule.sources) - 1 for rule in linker.rules)
    return LinkResult(text, len(linker.rules), merged, tuple(link_findings(specs, leave_out)))


def link_findings(specs: Iterable[Spec], leave_out: Collection[tuple[str, str]] = ()) -> list[Finding]:
    findings: list[Finding] = []
    for spec in specs:
        findings += (found for found in stale_findings(spec) if (found.file, found.rule) not in leave_out)
        if guard.shares_dispatches(spec):
            message = (
                "rules here configure several ops of one dispatch, so each gives way only to a config on its "
                "own op; have one rule yield all the ops instead"
            )
            findings.append(Finding("unguarded", "warning", spec.file, 0, None, message))
    return findings


class Linker:
    """Copies symbols into one namespace. Two are equal if their texts are, once their uses are linked."""

    def __init__(
        self, specs: Iterable[Spec], *, leave_out: Collection[tuple[str, str]] = (), guarded: bool = True
    ) -> None:
        self.definitions: dict[str, Definition] = {}
        self.rules: list[LinkedRule] = []
        self._guarded = guarded
        self._steps: list[_LinkedStage | str] = []
        self._taken = {ENTRY, _SELF}
        self._suffixes: Counter[str] = Counter()
        self._name_by_content: dict[object, str] = {}
        self._name_by_symbol: dict[Symbol, str] = {}
        self._rule_by_content: dict[tuple[str, str], LinkedRule] = {}
        self._named_outside: set[Symbol] = set()
        for spec in specs:
            self._add(spec, leave_out)

    def define(self, name: str, template: str, *, key: object = None) -> str:
        """Add a symbol that calls itself `@"<self>"`, unless there is an equal one, and return its name."""
        content = (template, key)
        if content not in self._name_by_content:
            name = self._name_by_content[content] = self._free_name(name)
            self.definitions[name] = Definition(template.replace(reference(_SELF), reference(name)))
        return self._name_by_content[content]

    def dispatch_guard(self, handle: str = ANY_OP) -> str:
        return self.define(guard.DISPATCH_GUARD_NAME, guard.dispatch_guard(handle, _SELF))

    def text(self, *, body: Sequence[str] | None = None, epilogue: Sequence[str] = ()) -> str:
        """Print the spec. `body` replaces the entry point's ops, and `epilogue` follows them, on `%func`."""
        lines, root = [], "%func"
        for index, step in enumerate(self._steps if body is None else body):
            if isinstance(step, str):
                lines.append(step.replace("%func", root, 1) if body is None else step)
                continue
            pairs = ",\n".join(f"    {reference(r.matcher)} -> {reference(r.action)}" for r in step.rules)
            option = "restrict_root " if step.restrict_root else ""
            lines.append(f"%func{index} = transform.foreach_match {option}in {root}\n{pairs}")
            lines.append(f"    : ({ANY_OP}) -> {ANY_OP}")
            root = f"%func{index}"
        lines += [line.replace("%func", root) for line in epilogue]
        ops = textwrap.indent("\n".join([*lines, f"transform.yield {root} : {ANY_OP}"]), "  ")
        entry = (
            f"transform.named_sequence @{ENTRY}(%func: {ANY_OP} {{transform.consumed}}) -> {ANY_OP}\n"
            f"    attributes {{{ENTRY_MARK}}} {{\n{ops}\n}}"
        )
        default_form = body is None and not epilogue and len(self._steps) == 1 and self._open_stage()
        attributes = f"{DEFAULT_FORM_MARK}, " * bool(default_form) + "transform.with_named_sequence"
        parts = ["\n".join([*d.comment, laid_out(d.text)]) for d in self.definitions.values()]
        symbols = textwrap.indent("\n\n".join([*parts, entry]), "  ")
        return f"{self._header()}\nmodule @linked attributes {{{attributes}}} {{\n{symbols}\n}}\n"

    def _header(self) -> str:
        """State what all the rules agree on. Each rule's origin has the rest."""
        headers = [spec.tuned_for(rule) for linked in self.rules for spec, rule in linked.sources]
        lines = [f"// Tuning spec by specmgr {__version__}\n"]
        for name in HEADER_FIELDS:
            values = {header.get(name) for header in headers}
            if len(values) == 1 and None not in values:
                lines.append(f"// {name}: {values.pop()}\n")
        return "".join(lines)

    def _add(self, spec: Spec, leave_out: Collection[tuple[str, str]]) -> None:
        in_rules = set(reachable(s for rule in spec.rules for s in (rule.matcher, rule.action) if s))
        spare = [s for s in spec.symbols if s not in in_rules and s not in spec.plumbing]
        # A model may name these in a config of its own, so they are never merged under another name.
        self._named_outside.update(spare)
        for symbol in spec.symbols:
            if "dense_resource<" in symbol.text:
                raise InputError(
                    f"{printable(spec.file)}:{symbol.line}: cannot link a dense_resource; inline it"
                )
            if "import_symbol" in symbol.text:
                self._named_outside.update(used for used in symbol.uses.values() if used is not symbol)
        whole_dispatch = not guard.shares_dispatches(spec)
        for step in spec.steps:
            if isinstance(step, str):
                self._steps.append(step)
                continue
            wanted = [rule for rule in step.rules if (spec.file, rule.name) not in leave_out]
            linked = [self._link_rule(spec, rule, whole_dispatch) for rule in wanted]
            self._add_stage(step, [rule for rule in linked if rule])
        for symbol in spare:
            self._copy(symbol)

    def _open_stage(self) -> _LinkedStage | None:
        last = self._steps[-1] if self._steps else None
        return last if isinstance(last, _LinkedStage) and last.plain else None

    def _add_stage(self, stage: Stage, rules: list[LinkedRule]) -> None:
        plain = not stage.restrict_root and all(rule.sources[0][1].configures_its_op for rule in rules)
        if plain and (last := self._open_stage()):
            last.rules += rules
        elif rules:
            self._steps.append(_LinkedStage(rules, stage.restrict_root, plain))

    def _link_rule(self, spec: Spec, rule: Rule, whole_dispatch: bool) -> LinkedRule | None:
        """Return the rule as it is in the output, or None if an equal one is there already."""
        if rule.action is None:
            name, handle = f"{_own_name(rule.matcher)}_rule", ANY_OP
            matcher = _RETURN_MATCHER
            action = self.define(f"run_{_own_name(rule.matcher)}", self._runner(rule.matcher))
        else:
            name, handle = rule.name, guard.handle_type(rule.matcher)
            action = self._copy(rule.action)
            matcher = self._template(rule.matcher)
        guarded = self._guarded and not guard.replaces_microkernel(rule)
        if guarded and f"\n  {guard.OP_GUARD} %arg0 " not in matcher:
            matcher = guard.starting_with_op_guard(matcher, handle)
        if guarded and (rule.action is None or (whole_dispatch and not guard.guards_dispatch(rule))):
            matcher = guard.ending_with_include(matcher, handle, self.dispatch_guard(handle))
        linked = self._rule_by_content.get((matcher, action))
        is_new = linked is None
        if linked is None:
            linked = LinkedRule(self.define(name, matcher, key=(action,)), action, handle, [])
            self._rule_by_content[matcher, action] = linked
            self.rules.append(linked)
        linked.sources.append((spec, rule))
        comment = self.definitions[linked.matcher].comment
        lines = dict.fromkeys([*comment, *spec.origins(rule), *rule.matcher.comment])
        comment[:] = sorted(lines, key=lambda line: not line.startswith("// from: "))
        return linked if is_new else None

    def _runner(self, entry: Symbol) -> str:
        handle = guard.handle_type(entry)
        return sequence(
            f"%0 = transform.get_parent_op %arg0 <isolated_from_above> : ({ANY_OP}) -> {handle}",
            include(self._copy(entry), entry, "%0", "suppress"),
        )

    def _template(self, symbol: Symbol) -> str:
        text = symbol.renamed(lambda used: _SELF if used is symbol else self._copy(used))
        signature, _, body = text.replace("transform.yield \n", "transform.yield\n").partition("\n")
        signature = re.sub(rf" attributes \{{{ENTRY_MARK}\}}|{ENTRY_MARK}, |, {ENTRY_MARK}", "", signature)
        return f"{signature}\n{body}".rstrip()

    def _copy(self, symbol: Symbol) -> str:
        """Copy a symbol after all that it uses, and return its name in the output."""
        if symbol not in self._name_by_symbol:
            key = symbol.name if symbol in self._named_outside else None
            name = self._name_by_symbol[symbol] = self.define(
                _own_name(symbol), self._template(symbol), key=key
            )
            definition = self.definitions[name]
            definition.comment = definition.comment or list(symbol.comment)
        return self._name_by_symbol[symbol]

    def _free_name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


def sequence(*ops: str, handle: str = ANY_OP, yields: bool = False) -> str:
    """Return a template for `Linker.define`: a sequence that reads one op, `%arg0`."""
    head = f"transform.named_sequence {reference(_SELF)}(%arg0: {handle} {{transform.readonly}})"
    last = f"transform.yield %arg0 : {handle}" if yields else "transform.yield"
    return "\n  ".join([f"{head} -> {handle} {{" if yields else f"{head} {{", *ops, last]) + "\n}"


def include(name: str, callee: Symbol, operand: str, failures: str) -> str:
    """Return an op that calls a one-argument sequence by its linked name, spelt as MLIR would print it."""
    signature = callee.op.attributes["function_type"].value
    results = {0: "", 1: "%1 = "}.get(len(signature.results), f"%1:{len(signature.results)} = ")
    return f"{results}transform.include {reference(name)} failures({failures}) ({operand}) : {signature}"


# `foreach_match` does not visit the function itself, so a whole entry point runs from its `return`.
_RETURN_MATCHER = sequence(
    f'transform.match.operation_name %arg0 ["func.return", "util.return"] : {ANY_OP}', yields=True
)


def _own_name(symbol: Symbol) -> str:
    return "entry" if symbol.name == ENTRY else symbol.name


def laid_out(text: str) -> str:
    """Give each part of a config a line of its own, since MLIR prints it all on one."""

    def split(match: re.Match[str]) -> str:
        if not match[1] or match.string.endswith("_attrs = {", 0, match.start()):
            return match[0]
        return f"{',' * match[0].startswith(',')}\n      {match[1]} = "

    return _MEMBER_OR_STRING.sub(split, text) if "transform.param.constant" in text else text
