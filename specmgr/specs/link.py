"""Link specs into one in which the first match wins and a config that is already there stays.

IREE's linker changes its order with its inputs' form, and drops or breaks some specs without a word.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from specmgr.core.errors import CompileError, InputError, SpecmgrError, printable
from specmgr.core.files import Source
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import config_families
from specmgr.iree.ir.mlir import ANY_OP, ir, op_text, parse_sequence, reference, top_level_ops
from specmgr.iree.release import ENTRY, PREPROCESSING_ENTRY, RETURN_OPS
from specmgr.results import short_name
from specmgr.specs import guard
from specmgr.specs.read import read_spec
from specmgr.specs.spec import HEADER_FIELDS, ORIGIN, Finding, Origin, Rule, Spec, Stage, Symbol, Walk
from specmgr.specs.unchecked import unchecked_findings
from specmgr.specs.write import foreach_match, include, laid_out, print_spec, sequence

RuleName = tuple[str, str]
"""A spec's file, and a rule in it."""

_SELF = "<self>"


@dataclass(frozen=True)
class LeftOutRule:
    """A rule of the inputs that was dropped, or that is for another chip."""

    file: str
    line: int
    name: str
    reason: str


@dataclass(frozen=True)
class LinkResult:
    """A linked spec, and what went into it."""

    text: str
    """The linked spec."""
    rules: int
    merged: int
    """How many more rules the inputs had, each equal to an earlier one."""
    findings: tuple[Finding, ...]
    """Warnings about rules that link but will not do what they say."""
    left_out: tuple[LeftOutRule, ...] = ()
    chips: tuple[str, ...] = ()
    """The chips that its rules are for, if there are several."""


@dataclass
class _Definition:
    """A symbol of the output."""

    text: str
    comment: list[str] = field(default_factory=list)


@dataclass
class LinkedRule:
    """A rule of the output, by the names of its sequences."""

    matcher: str
    action: str
    handle: str
    sources: list[tuple[Spec, Rule]]
    """The equal rules that this one stands for."""


@dataclass
class _LinkedWalk:
    """A `foreach_match` of the output."""

    rules: list[LinkedRule]
    restrict_root: bool
    plain: bool
    """Each rule configures the op that it matches, so the next spec's rules can follow in the same walk."""


def link_sources(
    compiler: Compiler, sources: Sequence[Source], leave_out: Collection[RuleName] = ()
) -> LinkResult:
    """Link specs in order of precedence, without the rules in `leave_out`. This adds no target guards."""
    specs = [read_spec(compiler, source) for source in sources]
    return link_result(compiler, Linker(specs, leave_out=leave_out), link_findings(specs, leave_out))


def link_result(compiler: Compiler, linker: "Linker", findings: Iterable[Finding]) -> LinkResult:
    text = linker.text()
    try:
        compiler.parse(text)
    except CompileError as error:
        raise SpecmgrError(f"the linked spec is not valid, which is a bug in specmgr: {error}") from error
    merged = sum(len(rule.sources) - 1 for rule in linker.rules)
    return LinkResult(text, len(linker.rules), merged, tuple(findings))


def link_findings(specs: Iterable[Spec], leave_out: Collection[RuleName] = ()) -> list[Finding]:
    findings: list[Finding] = []
    for spec in specs:
        findings += (found for found in spec.stale_findings() if (found.file, found.rule) not in leave_out)
        findings += unchecked_findings(spec, (r for r in spec.rules if (spec.file, r.name) not in leave_out))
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
        self,
        specs: Sequence[Spec],
        *,
        leave_out: Collection[RuleName] = (),
        guarded: bool = True,
        on_match: Callable[[int, str], Sequence[str]] | None = None,
        target_guards: Callable[[Rule], Sequence[guard.TargetGuard]] = lambda rule: (),
    ) -> None:
        """Link the specs. `on_match` takes a rule's index and handle type, and returns ops to run on `%arg0`."""
        self._on_match, self._target_guards = on_match, target_guards
        self._guard_names: dict[tuple[str, str], str] = {}
        self._definitions: dict[str, _Definition] = {}
        self.rules: list[LinkedRule] = []
        self._guarded = guarded
        self._steps: list[_LinkedWalk | str] = []
        self._suffixes: Counter[str] = Counter()
        self._name_by_content: dict[object, str] = {}
        self._name_by_symbol: dict[Symbol, str] = {}
        self._rule_by_content: dict[tuple[str, str], LinkedRule] = {}
        self._named_outside: set[Symbol] = set()
        files = {spec.stage: printable(spec.file) for spec in specs}
        if len(files) > 1:
            kinds = " and ".join(f"{files[stage]} is a {stage.noun}" for stage in Stage if stage in files)
            raise InputError(f"{kinds}; IREE takes them with different flags, so link each kind by itself")
        self._stage = next(iter(files), Stage.TUNING)
        for spec in specs:
            self._add(spec, leave_out)

    def define_sequence(self, name: str, body: Sequence[str], handle: str = ANY_OP) -> str:
        """Add a sequence that reads one op, `%arg0`. Return its name."""
        return self._define(name, sequence(_SELF, body, {"%arg0": handle}))

    def define_probe(self, matcher: Symbol) -> str:
        """Add a copy of a matcher that yields only the op that it is given. Return its name.

        Including the matcher would be far slower, since MLIR then searches the whole spec for it at every op.
        """
        probe = self._clone(matcher)
        block = probe.regions[0].blocks[0]
        with probe.context, probe.location:
            top_level_ops(probe)[-1].erase()
            ir.Operation.create("transform.yield", operands=[block.arguments[0]], ip=ir.InsertionPoint(block))
            types = [block.arguments[0].type]
            probe.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, types))
        if "res_attrs" in probe.attributes:
            del probe.attributes["res_attrs"]
        return self._define("probe", _printed(probe))

    def text(self, *, body: Sequence[str] | None = None, epilogue: Sequence[str] = ()) -> str:
        """Print the spec. `body` replaces the entry point's ops, and `epilogue` follows them, on `%func`."""
        lines, root = list(body or ()), "%func"
        steps = self._steps if body is None else []
        for index, step in enumerate(steps):
            if isinstance(step, str):
                lines.append(step.replace("%func", root, 1))
            else:
                pairs = ((rule.matcher, rule.action) for rule in step.rules)
                lines.append(foreach_match(f"%func{index}", root, pairs, step.restrict_root))
                root = f"%func{index}"
        lines += [*(line.replace("%func", root) for line in epilogue), f"transform.yield {root} : {ANY_OP}"]
        default_form = not epilogue and len(steps) == 1 and bool(self._open_walk())
        # The header states what all the rules agree on. Each rule's origin has the rest.
        headers = [spec.tuned_for(rule) for linked in self.rules for spec, rule in linked.sources]
        values = {name: {header.get(name) for header in headers} for name in HEADER_FIELDS}
        header = {name: value for name, found in values.items() if len(found) == 1 and (value := found.pop())}
        definitions = ("\n".join([*d.comment, laid_out(d.text)]) for d in self._definitions.values())
        return print_spec("linked", header, definitions, lines, self._stage, default_form)

    def _add(self, spec: Spec, leave_out: Collection[RuleName]) -> None:
        spare = spec.spare_symbols
        # A model may name these in a config of its own, so they are never merged under another name.
        self._named_outside.update(spare)
        for symbol in spec.symbols:
            if "dense_resource<" in op_text(symbol.op):  # The bindings cannot look inside every attribute.
                place = f"{printable(spec.file)}:{symbol.line}"
                raise InputError(f"{place}: cannot link a dense_resource; inline it")
            if any(op.name.endswith(".import_symbol") for op in symbol.ops):
                self._named_outside.update(used for used in symbol.uses.values() if used is not symbol)
        whole_dispatch = not guard.shares_dispatches(spec)
        for step in spec.steps:
            if isinstance(step, str):
                self._steps.append(step)
                continue
            wanted = [rule for rule in step.rules if (spec.file, rule.name) not in leave_out]
            linked = [self._link_rule(spec, rule, whole_dispatch) for rule in wanted]
            self._add_walk(step, [rule for rule in linked if rule])
        for symbol in spare:
            self._copy(symbol)

    def _open_walk(self) -> _LinkedWalk | None:
        last = self._steps[-1] if self._steps else None
        return last if isinstance(last, _LinkedWalk) and last.plain else None

    def _add_walk(self, own: Walk, rules: list[LinkedRule]) -> None:
        plain = not own.restrict_root and all(rule.sources[0][1].configures_its_op for rule in rules)
        if plain and (last := self._open_walk()):
            last.rules += rules
        elif rules:
            self._steps.append(_LinkedWalk(rules, own.restrict_root, plain))

    def _link_rule(self, spec: Spec, rule: Rule, whole_dispatch: bool) -> LinkedRule | None:
        """Add a rule to the output and return it, or return None if an equal one is there already."""
        handle = str(rule.matcher.body.arguments[0].type)
        if rule.action is None:
            # `foreach_match` does not visit the function itself, so a whole entry point runs from its `return`.
            parent = f"%0 = transform.get_parent_op %arg0 <isolated_from_above> : ({ANY_OP}) -> {handle}"
            call = _call_of(self._copy(rule.matcher), rule.matcher, "%0", "suppress")
            name, handle = f"{_own_name(rule.matcher)}_rule", ANY_OP
            action = self.define_sequence(f"run_{_own_name(rule.matcher)}", [parent, call])
            check = f"transform.match.operation_name %arg0 {json.dumps(RETURN_OPS)} : {ANY_OP}"
            text = sequence(_SELF, [check], {"%arg0": ANY_OP}, [("%arg0", ANY_OP)])
            matcher = parse_sequence(text, spec.module.context)
        else:
            name, action, matcher = rule.name, self._copy(rule.action), self._clone(rule.matcher)
        if self._guarded and not guard.replaces_microkernel(rule):
            guard.add_op_guard(matcher)
            needs_guard = rule.action is None or (whole_dispatch and not guard.guards_dispatch(rule))
            if spec.stage is Stage.TUNING and needs_guard:
                for_gpu = config_families(rule.ops) == {"gpu"}
                # It is printed as a copy from another spec would be, so that the two are merged.
                text = _printed(
                    parse_sequence(guard.dispatch_guard(for_gpu, handle, _SELF), spec.module.context)
                )
                guard.add_include(matcher, self._define(guard.dispatch_guard_name(for_gpu), text))
        if spec.stage is Stage.TUNING:
            for own in self._target_guards(rule):
                if (key := (own.name, handle)) not in self._guard_names:
                    self._guard_names[key] = self._define(own.name, own.text(handle, _SELF))
                guard.add_include(matcher, self._guard_names[key])
        text = _printed(matcher)
        linked = self._rule_by_content.get(content := (text, action))
        is_new = linked is None
        if linked is None:
            if self._on_match:
                mark = self.define_sequence("mark", self._on_match(len(self.rules), handle), handle)
                guard.add_include(matcher, mark)
                text = _printed(matcher)
            linked = LinkedRule(self._define(name, text, key=(action,)), action, handle, sources=[])
            self._rule_by_content[content] = linked
            self.rules.append(linked)
        linked.sources.append((spec, rule))
        comment = self._definitions[linked.matcher].comment
        notes = (line for line in rule.matcher.comment if not Origin.read(line))
        lines = dict.fromkeys([*comment, *map(str, spec.origins(rule)), *notes])
        comment[:] = sorted(lines, key=lambda line: not line.startswith(ORIGIN))
        return linked if is_new else None

    def _clone(self, symbol: Symbol) -> Any:
        """Return a copy of a symbol's op that calls itself `_SELF`, and that uses the linked symbols."""
        names = {path: _SELF if used is symbol else self._copy(used) for path, used in symbol.uses.items()}
        return symbol.clone(_SELF, names)

    def _copy(self, symbol: Symbol) -> str:
        """Copy a symbol after all that it uses, and return its name in the output."""
        if symbol not in self._name_by_symbol:
            key = symbol.name if symbol in self._named_outside else None
            text = _printed(self._clone(symbol))
            name = self._name_by_symbol[symbol] = self._define(_own_name(symbol), text, key=key)
            definition = self._definitions[name]
            definition.comment = definition.comment or list(symbol.comment)
        return self._name_by_symbol[symbol]

    def _define(self, wanted: str, template: str, *, key: object = None) -> str:
        """Add a symbol that calls itself `@"<self>"`, unless there is an equal one, and return its name."""
        if (content := (template, key)) not in self._name_by_content:
            name = wanted
            while name in self._definitions or name in (ENTRY, PREPROCESSING_ENTRY, _SELF):
                self._suffixes[wanted] += 1
                name = f"{wanted}_{self._suffixes[wanted]}"
            self._name_by_content[content] = name
            self._definitions[name] = _Definition(template.replace(reference(_SELF), reference(name)))
        return self._name_by_content[content]


def _call_of(name: str, callee: Symbol, operand: str, failures: str) -> str:
    """Return an op that calls a one-argument sequence by its linked name, spelt as MLIR would print it."""
    signature = callee.op.attributes["function_type"].value
    results = {0: "", 1: "%1 = "}.get(len(signature.results), f"%1:{len(signature.results)} = ")
    return results + include(name, operand, signature, failures)


def _printed(op: Any) -> str:
    return op_text(op).replace("transform.yield \n", "transform.yield\n").rstrip()


def _own_name(symbol: Symbol) -> str:
    return "entry" if symbol.name in (ENTRY, PREPROCESSING_ENTRY) else symbol.name


def rule_words(name: RuleName) -> str:
    """Name a rule in a message. One that is named after its dispatch goes by that dispatch's short name."""
    file, symbol = name
    if symbol.startswith("match_") and short_name(symbol) != symbol:
        return f"the rule for {short_name(symbol)} in {file}"
    return f"the rule @{symbol} of {file}"
