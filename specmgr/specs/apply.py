"""Run IREE's own configuration pipeline with specs, and learn what they matched and who chose each config.

IREE's remark prints whether or not a rule matched, so the rules leave marks in the IR instead.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from specmgr.core.errors import Diagnostic, printable
from specmgr.core.files import Source
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import has_config
from specmgr.iree.ir.executables import dispatch_functions
from specmgr.iree.ir.mlir import ANY_OP, file_position, reference, symbol_name, walk
from specmgr.iree.release import BUILT_IN_SPEC_FLAG, EMBEDDED_SPEC
from specmgr.iree.spec_passes import built_in_spec, embedded_spec, run_with_only
from specmgr.specs import guard
from specmgr.specs.link import LinkedRule, Linker
from specmgr.specs.read import read_spec
from specmgr.specs.spec import Rule, Spec
from specmgr.specs.write import include

_BUILT_IN = "<built-in>"
_MARK = "specmgr."
_UNCONFIGURED = f"{_MARK}unconfigured"


@dataclass(frozen=True)
class Choice:
    """Who chose a dispatch's config."""

    dispatch: str
    chosen_by: Literal["user", "rule", "built-in", "heuristics"]
    rule: str | None
    """The rule that chose the config. With `heuristics`, it is a rule that matched but set no config, if any did."""
    spec: str | None
    spec_line: int
    file: str
    """With `line` and `column`, where the dispatch is in the model."""
    line: int
    column: int

    @property
    def remark(self) -> Diagnostic:
        rule = f"rule @{self.rule} ({self.spec}:{self.spec_line})"
        idle = f"; {rule} matched but set no config" if self.rule else ""
        who = {
            "user": "the user",
            "rule": rule,
            "built-in": f"IREE's built-in spec, rule @{self.rule}",
            "heuristics": f"the compiler's heuristics{idle}",
        }[self.chosen_by]
        message = printable(f"{self.dispatch}: config chosen by {who}")
        return Diagnostic("remark", message, printable(self.file), self.line, self.column)


def apply_spec(compiler: Compiler, code: bytes, spec: str | None, verify: bool = True) -> Any:
    """Parse a module at the phase `executable-sources`, and configure it with the spec if there is one."""
    module = compiler.parse(code)
    built_in = any(BUILT_IN_SPEC_FLAG in flag for flag in compiler.flags)
    if spec is not None and (built_in or EMBEDDED_SPEC in module.attributes):
        configure(compiler, module, [Source("<tuned>", spec.encode())])  # This links ours ahead of theirs.
        return module
    if spec is not None:
        compiler.embed_spec(module, compiler.parse(spec))
    compiler.run(module, "executable-sources", "executable-configurations", verify)
    return module


def configure(compiler: Compiler, module: Any, sources: Sequence[Source]) -> tuple[Choice, ...]:
    """Say who chooses the config of each dispatch function, when the specs are linked in this order.

    This takes the module, in place, from phase `executable-sources` to `executable-configurations`.
    """
    specs = [read_spec(compiler, source) for source in sources]
    return tuple(choice for choice, _ in configure_with(compiler, module, specs))


def configure_with(
    compiler: Compiler, module: Any, specs: Sequence[Spec]
) -> list[tuple[Choice, Rule | None]]:
    """Configure a module as `configure` does, but with parsed specs, and return each choice with its rule."""
    others = [*embedded_specs(compiler, module), *_read(compiler, _BUILT_IN, built_in_spec(compiler, module))]
    linker = Linker([*specs, *others], on_match=functools.partial(_marking_parent, "%arg0"))
    # The guard fails, and so skips the mark, in a dispatch that has a config.
    mark = f'transform.annotate %arg0 "{_UNCONFIGURED}" : {ANY_OP}'
    unconfigured = linker.define_sequence("mark_unconfigured", [*guard.guard_each_op("%arg0", "%0"), mark])
    # Suppressing a failure also carries on past it, so that has to happen one level up.
    attempt = linker.define_sequence("attempt", [include(unconfigured, "%arg0")])
    last = include(attempt, "%func", failures="suppress")
    by_user = {symbol_name(function) for function in dispatch_functions(module) if has_config(function)}
    run_with_only(compiler, module, linker.text(epilogue=[last]))
    choices = []
    for function in dispatch_functions(module):
        marks = _take_marks(function) | _take_marks(function.parent)
        fired = [linker.rules[index] for index in _indices(marks)]
        choices.append(_choice(function, symbol_name(function) in by_user, fired, _UNCONFIGURED in marks))
    return choices


def match_each_rule(
    compiler: Compiler, module: Any, specs: Sequence[Spec]
) -> dict[Rule, list[tuple[Any, Any]]]:
    """Return the (function, op) pairs that each rule would match if it were alone.

    This takes the module, in place, to `executable-configurations`, with no rule applied.
    """
    linker = Linker(specs, guarded=False)
    finds, marks = [], []
    for index, rule in enumerate(linker.rules):
        source = rule.sources[0][1]
        if source.action is not None:
            probe = reference(linker.define_probe(source.matcher))
            find = f"transform.collect_matching {probe} in %func : ({ANY_OP}) -> {rule.handle}"
            finds.append(f"%ops{index} = {find}")
            marks.append(f'transform.annotate %ops{index} "{_MARK}{index}" : {rule.handle}')
            marks += _marking_parent(f"%ops{index}", index, rule.handle)
    # A DAG matcher compares attributes, so no op is marked until every matcher has run.
    run_with_only(compiler, module, linker.text(body=[*finds, *marks]))
    matches: dict[Rule, list[tuple[Any, Any]]] = {rule: [] for spec in specs for rule in spec.rules}
    for function in dispatch_functions(module):
        (_, own_marks), *marked = [(op, _take_marks(op)) for op in walk(function)]
        for index in _indices(own_marks):
            # The CPU's later passes may rebuild an op without its mark. The function keeps its own.
            ops = [op for op, names in marked if f"{_MARK}{index}" in names] or [function]
            for _, source in linker.rules[index].sources:
                matches[source] += [(function, op) for op in ops]
    return matches


def embedded_specs(compiler: Compiler, module: Any) -> list[Spec]:
    return _read(compiler, "<embedded in the model>", embedded_spec(module))


def _read(compiler: Compiler, name: str, content: bytes | None) -> list[Spec]:
    return [read_spec(compiler, Source(name, content))] if content else []


def _marking_parent(value: str, index: int, handle: str) -> list[str]:
    return [
        f"%parent{index} = transform.get_parent_op {value} <isolated_from_above> : ({handle}) -> {ANY_OP}",
        f'transform.annotate %parent{index} "{_MARK}{index}" : {ANY_OP}',
    ]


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
    """Work out who chose a function's config, from the rules that matched in it."""
    file, line, column = file_position(function.location)
    choice = Choice(symbol_name(function), "heuristics", None, None, 0, file, line, column)
    if by_user:
        return replace(choice, chosen_by="user"), None
    sources = [linked.sources[0] for linked in fired]
    needed = {"translation_info"} if unconfigured else {"translation_info", "compilation_info"}
    if deciding := [(spec, rule) for spec, rule in sources if rule.annotations & needed]:
        # A whole entry point runs on every dispatch that has no config yet, so the last one decided.
        spec, rule = deciding[-1]
        choice = replace(choice, chosen_by="built-in" if spec.file == _BUILT_IN else "rule")
        return replace(choice, rule=rule.name, spec=spec.file, spec_line=rule.matcher.line), rule
    for spec, rule in sources:
        if rule.action is not None and rule.annotations.isdisjoint({"translation_info", "compilation_info"}):
            return replace(choice, rule=rule.name, spec=spec.file, spec_line=rule.matcher.line), rule
    return choice, None
