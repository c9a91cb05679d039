"""Run IREE's own configuration pipeline with specs, and learn what they matched and who chose each config.

IREE's remark prints whether or not a rule matched, so the rules leave marks in the IR instead.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from iree.compiler import ir

from specmgr.compiler import Compiler, file_position, find_ops, symbol_name
from specmgr.errors import Diagnostic
from specmgr.files import Source
from specmgr.specs import guard
from specmgr.specs.linker import ANY_OP, LinkedRule, Linker, include, sequence
from specmgr.specs.read import read_spec
from specmgr.specs.spec import CONFIG_ANNOTATIONS, Rule, Spec
from specmgr.specs.text import printable, reference

EMBEDDED_SPEC = "iree_codegen.tuning_spec_mlirbc"
BUILT_IN = "<built-in>"

_MARK = "specmgr."
_UNCONFIGURED = f"{_MARK}unconfigured"
_BUILT_IN_ENTRY = re.compile(r"iree_codegen\.default_tuning_spec = #[\w.]+<[^>]*>,? ?")


@dataclass(frozen=True)
class Choice:
    """Who chose a dispatch's config."""

    dispatch: str
    chosen_by: Literal["user", "rule", "built-in", "heuristics"]
    rule: str | None
    """The rule that chose or, beside `heuristics`, one that matched but set no config."""
    spec: str | None
    spec_line: int
    file: str
    """With `line` and `column`, where the dispatch is in the model."""
    line: int
    column: int

    @property
    def remark(self) -> Diagnostic:
        rule = f"rule @{self.rule} ({self.spec}:{self.spec_line})"
        who = {
            "user": "the user",
            "rule": rule,
            "built-in": f"IREE's built-in spec, rule @{self.rule}",
            "heuristics": "the compiler's heuristics"
            + (f"; {rule} matched but set no config" if self.rule else ""),
        }[self.chosen_by]
        message = printable(f"{self.dispatch}: config chosen by {who}")
        return Diagnostic("remark", message, printable(self.file), self.line, self.column)


def dispatch_functions(module: Any) -> list[Any]:
    variants = find_ops(module, "hal.executable.variant")
    return [f for variant in variants for f in find_ops(variant, "func.func") if len(f.regions[0].blocks)]


def configure(compiler: Compiler, module: Any, sources: Sequence[Source]) -> tuple[Choice, ...]:
    """Say who chooses the config of each dispatch function, when the specs are linked in this order.

    This takes the module, in place, from phase `executable-sources` to `executable-configurations`.
    """
    specs = [read_spec(compiler, source) for source in sources]
    return tuple(choice for choice, _ in configure_with(compiler, module, specs))


def configure_with(
    compiler: Compiler, module: Any, specs: Sequence[Spec]
) -> list[tuple[Choice, Rule | None]]:
    """Do as `configure` does, and give the rule of each choice too."""
    linker = Linker([*specs, *embedded_specs(compiler, module), *_built_in_specs(compiler, module)])
    for index, rule in enumerate(linker.rules):
        mark = linker.define(
            "mark", sequence(*_marking_parent("%arg0", index, rule.handle), handle=rule.handle)
        )
        matcher = linker.definitions[rule.matcher]
        matcher.text = guard.ending_with_include(matcher.text, rule.handle, mark)
    # The guard fails, and so skips the mark, in a dispatch that has a config.
    unconfigured = linker.define(
        "mark_unconfigured",
        sequence(
            f"%0 = transform.structured.match in %arg0 : ({ANY_OP}) -> {ANY_OP}",
            f"transform.foreach %0 : {ANY_OP} {{ ^bb0(%op: {ANY_OP}): {guard.OP_GUARD} %op : {ANY_OP} }}",
            f'transform.annotate %arg0 "{_UNCONFIGURED}" : {ANY_OP}',
        ),
    )
    # Suppressing a failure also carries on past it, so that has to happen one level up.
    attempt = f"transform.include {reference(unconfigured)} failures(propagate) (%arg0) : ({ANY_OP}) -> ()"
    attempting = reference(linker.define("attempt", sequence(attempt)))
    last = f"transform.include {attempting} failures(suppress) (%func) : ({ANY_OP}) -> ()"
    by_user = {symbol_name(function) for function in dispatch_functions(module) if has_config(function)}
    run_with_only(compiler, module, linker.text(epilogue=[last]))
    choices = []
    for function in dispatch_functions(module):
        marks = _take_marks(function) | _take_marks(function.parent)
        fired = [linker.rules[index] for index in _indices(marks)]
        choices.append(_choice(function, symbol_name(function) in by_user, fired, _UNCONFIGURED in marks))
    return choices


def survey(compiler: Compiler, module: Any, specs: Sequence[Spec]) -> dict[Rule, list[tuple[Any, Any]]]:
    """Return the (function, op) pairs that each rule would match if it were alone.

    This takes the module, in place, to `executable-configurations`, with no rule applied.
    """
    linker = Linker(specs, guarded=False)
    finds, marks = [], []
    for index, rule in enumerate(linker.rules):
        source = rule.sources[0][1]
        if source.action is not None:
            call = include(rule.matcher, source.matcher, "%arg0", "propagate")
            probe = reference(linker.define("probe", sequence(call, handle=rule.handle, yields=True)))
            finds.append(
                f"%ops{index} = transform.collect_matching {probe} in %func : ({ANY_OP}) -> {rule.handle}"
            )
            marks.append(f'transform.annotate %ops{index} "{_MARK}{index}" : {rule.handle}')
            marks += _marking_parent(f"%ops{index}", index, rule.handle)
    # A DAG matcher compares attributes, so no op is marked until every matcher has run.
    run_with_only(compiler, module, linker.text(body=[*finds, *marks]))
    matches: dict[Rule, list[tuple[Any, Any]]] = {rule: [] for spec in specs for rule in spec.rules}
    for function in dispatch_functions(module):
        marked = [(op, _take_marks(op)) for op in _walk(function)]
        for index in _indices(marked[0][1]):
            # The CPU's later passes may rebuild an op without its mark. The function keeps its own.
            ops = [op for op, names in marked[1:] if f"{_MARK}{index}" in names] or [function]
            for _, source in linker.rules[index].sources:
                matches[source] += [(function, op) for op in ops]
    return matches


def has_config(function: Any) -> bool:
    return any(name in op.attributes for op in _walk(function) for name in CONFIG_ANNOTATIONS)


def embedded_specs(compiler: Compiler, module: Any, name: str = "<embedded in the model>") -> list[Spec]:
    if EMBEDDED_SPEC not in module.attributes:
        return []
    return [read_spec(compiler, Source(name, bytes(memoryview(module.attributes[EMBEDDED_SPEC]))))]


def _built_in_specs(compiler: Compiler, module: Any) -> list[Spec]:
    """Return the spec that ships with IREE for this target, if the compiler's flags enable it."""
    for variant in find_ops(module, "hal.executable.variant")[:1]:
        if _BUILT_IN_ENTRY.search(target := str(variant.attributes["target"])):
            probe = compiler.parse(f"module attributes {{hal.executable.target = {target}}} {{}}")
            compiler.run_passes(probe, "iree-codegen-materialize-tuning-specs")
            return embedded_specs(compiler, probe, BUILT_IN)
    return []


def run_with_only(compiler: Compiler, module: Any, spec: str) -> None:
    """Configure a module with this spec's text and no other."""
    # Once enabled, the built-in spec hides one that is embedded, so the targets must not name it meanwhile.
    targets = {str(v.attributes["target"]) for v in find_ops(module, "hal.executable.variant")}
    without = {target: _BUILT_IN_ENTRY.sub("", target) for target in targets}
    _retarget(module, without)
    compiler.embed_spec(module, compiler.parse(spec))
    compiler.run(module, "executable-sources", "executable-configurations")
    del module.attributes[EMBEDDED_SPEC]
    _retarget(module, {new: old for old, new in without.items()})


def _retarget(module: Any, targets: dict[str, str]) -> None:
    for variant in find_ops(module, "hal.executable.variant"):
        variant.attributes["target"] = ir.Attribute.parse(
            targets[str(variant.attributes["target"])], module.context
        )


def _marking_parent(value: str, index: int, handle: str) -> list[str]:
    return [
        f"%parent{index} = transform.get_parent_op {value} <isolated_from_above> : ({handle}) -> {ANY_OP}",
        f'transform.annotate %parent{index} "{_MARK}{index}" : {ANY_OP}',
    ]


def _walk(op: Any) -> Iterator[Any]:
    yield op.operation
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from _walk(inner)


def _take_marks(op: Any) -> set[str]:
    marks = {name for name in op.attributes if name.startswith(_MARK)}
    for name in marks:
        del op.attributes[name]
    return marks


def _indices(marks: set[str]) -> list[int]:
    return sorted(int(mark.removeprefix(_MARK)) for mark in marks - {_UNCONFIGURED})


def _choice(
    function: Any, by_user: bool, fired: list[LinkedRule], unconfigured: bool
) -> tuple[Choice, Rule | None]:
    name, place = symbol_name(function), file_position(function.location)
    if by_user:
        return Choice(name, "user", None, None, 0, *place), None
    sources = [linked.sources[0] for linked in fired]
    needed = {"translation_info"} if unconfigured else {"translation_info", "compilation_info"}
    if deciding := [(spec, rule) for spec, rule in sources if rule.annotations & needed]:
        # A whole entry point runs on every dispatch that has no config yet, so the last one decided.
        spec, rule = deciding[-1]
        who: Literal["built-in", "rule"] = "built-in" if spec.file == BUILT_IN else "rule"
        return Choice(name, who, rule.name, spec.file, rule.matcher.line, *place), rule
    for spec, rule in sources:
        if rule.action is not None and not rule.annotations & CONFIG_ANNOTATIONS - {"lowering_config"}:
            return Choice(name, "heuristics", rule.name, spec.file, rule.matcher.line, *place), rule
    return Choice(name, "heuristics", None, None, 0, *place), None
