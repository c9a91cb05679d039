"""The `link` command: read specs, leave out what `--drop` and `--target` rule out, and link the rest."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import InputError, printable
from specmgr.core.files import Source, StrPath
from specmgr.core.worker import Worker
from specmgr.devices import resolve_target
from specmgr.iree.compiler import Compiler
from specmgr.iree.target.attributes import named_chip
from specmgr.specs.link import LeftOutRule, Linker, LinkResult, link_findings, link_result
from specmgr.specs.read import open_specs, read_spec
from specmgr.specs.rule_targets import (
    ChipSeparation,
    RuleTargets,
    keep_origins_for,
    take_targets,
    why_not_for,
    with_empty_guards,
)
from specmgr.specs.spec import Finding, Rule, Spec


def link(specs: Sequence[StrPath], *, target: str | None = None, drop: Sequence[str] = ()) -> LinkResult:
    """Link text or bytecode specs. The first match wins, and a config that the user wrote beats them all.

    With a `target`, only the rules for its chip are kept. With none, each rule is kept off the other rules' chips.
    `drop` has patterns for the names of rules to leave out.
    """
    require_working_release()
    sources, name = open_specs(specs), None if target is None else resolve_target(target).name
    with Worker(Compiler) as worker:
        return worker.call(link_library, sources, name, [drop] if isinstance(drop, str) else drop)


def link_library(
    compiler: Compiler, sources: Sequence[Source], target: str | None = None, drop: Sequence[str] = ()
) -> LinkResult:
    """Link the rules that `target` and `drop` leave, in a worker whose compiler has no flags."""
    chip = None if target is None else named_chip(target)
    specs: list[Spec] = []
    targets: dict[Rule, RuleTargets] = {}
    left_out: list[LeftOutRule] = []
    warnings: list[Finding] = []
    used_globs: set[str] = set()
    for source in sources:
        spec, own_targets = take_targets(read_spec(compiler, with_empty_guards(source)))
        targets |= own_targets
        gone = set()
        for rule in spec.rules:
            globs = [glob for glob in drop if _is_named(spec, rule, glob)]
            used_globs.update(globs)
            reason = why_not_for(rule, targets[rule], chip) if chip else None
            if globs and not reason:
                reason = f"named by --drop '{globs[0]}'"
                if rule.note.repair:
                    warnings.append(_dropped_repair(spec, rule))
            if reason:
                gone.add(rule)
                left_out.append(LeftOutRule(spec.file, rule.matcher.line, rule.name, reason))
        specs.append(spec := spec.without(gone))
        if chip:
            for rule in spec.rules:
                keep_origins_for(rule, chip)
    if unused := [glob for glob in drop if glob not in used_globs]:
        raise InputError(f"--drop '{printable(unused[0])}' matches no rule's name; `specmgr show` lists them")
    if left_out and not any(spec.rules for spec in specs):
        message = "every rule was left out, so the linked spec changes nothing"
        warnings.append(Finding("no-rules", "warning", sources[0].name, 0, None, message))

    findings = [*link_findings(specs), *warnings]
    if target is None:
        separation = ChipSeparation(specs, targets)
        linker, chips = Linker(specs, target_guards=separation.guards), separation.chips
        findings += separation.findings()
    else:
        linker, chips = Linker(specs), []
    return replace(link_result(compiler, linker, findings), left_out=tuple(left_out), chips=tuple(chips))


def _is_named(spec: Spec, rule: Rule, glob: str) -> bool:
    """Whether a pattern matches the rule's name, with or without its `@`, or `FILE:NAME`."""
    files = (spec.file, PurePath(spec.file).name) if ":" in glob else ()
    names = (f"{place}{at}{rule.name}" for place in ("", *(f"{f}:" for f in files)) for at in ("", "@"))
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names)


def _dropped_repair(spec: Spec, rule: Rule) -> Finding:
    message = f"@{rule.name} is dropped, but without it IREE's own config is wrong or does not compile"
    return Finding("dropped-repair", "warning", spec.file, rule.matcher.line, rule.name, message)
