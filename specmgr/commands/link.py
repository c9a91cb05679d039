"""The `link` command: read specs, leave out what `--drop` and `--target` rule out, and link the rest."""

import fnmatch
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import InputError, printable
from specmgr.core.files import Source, StrPath
from specmgr.core.worker import Worker, compiling
from specmgr.devices import resolve_target
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import named_values, spelled
from specmgr.iree.release import BUILT_IN_SPEC_FLAG, PASSES_FLAG
from specmgr.iree.target import Target
from specmgr.iree.target.attributes import chip_name, named_chip
from specmgr.specs.analysis import analyze
from specmgr.specs.build import Build, flags_in
from specmgr.specs.link import LeftOutRule, Linker, LinkResult, link_findings, link_result
from specmgr.specs.read import open_specs, read_header, read_spec, refuse_rewrite_specs, stage_of
from specmgr.specs.rule_targets import (
    ChipSeparation,
    RuleTargets,
    keep_origins_for,
    take_targets,
    why_not_for,
    with_empty_guards,
)
from specmgr.specs.spec import Finding, Rule, Spec

_DECIDING_FLAGS = (PASSES_FLAG, f"--{BUILT_IN_SPEC_FLAG}")


def link(specs: Sequence[StrPath], *, target: str | None = None, drop: Sequence[str] = ()) -> LinkResult:
    """Link text or bytecode specs. The first match wins, and a config that the user wrote beats them all.

    With a `target`, only the rules for its chip are kept. With none, each rule is kept off the other rules' chips.
    `drop` has patterns for the names of rules to leave out. A repair stays, unless another repair takes its place.
    """
    require_working_release()
    sources, name = open_specs(specs), None if target is None else resolve_target(target).name
    refuse_rewrite_specs(sources, "linked")
    with Worker(Compiler) as worker, compiling(source.name for source in sources):
        return worker.call(link_library, sources, name, [drop] if isinstance(drop, str) else drop)


def link_library(
    compiler: Compiler, sources: Sequence[Source], target: str | None = None, drop: Sequence[str] = ()
) -> LinkResult:
    """Link the rules that `target` and `drop` leave, in a worker whose compiler has no flags."""
    chip = None if target is None else named_chip(target)
    specs: list[Spec] = []
    targets: dict[Rule, RuleTargets] = {}
    reasons: dict[Rule, str] = {}
    named_repairs: list[tuple[Spec, Rule]] = []
    used_globs: set[str] = set()
    for source in sources:
        spec, own_targets = take_targets(read_spec(compiler, with_empty_guards(source)))
        specs.append(spec)
        targets |= own_targets
        for rule in spec.rules:
            globs = [glob for glob in drop if _is_named(spec, rule, glob)]
            used_globs.update(globs)
            if chip and (reason := why_not_for(rule, targets[rule], chip)):
                reasons[rule] = reason
            elif globs:
                reasons[rule] = f"named by --drop '{globs[0]}'"
                named_repairs += [(spec, rule)] if rule.note.repair else []
    warnings: list[Finding] = []
    for spec, rule in named_repairs:
        staying = (other for other in targets if other not in reasons and other.note.repair)
        if not any(_replaces(other, rule, targets) for other in staying):
            del reasons[rule]
            warnings.append(_kept_repair(spec, rule))
    left_out = [
        LeftOutRule(spec.file, rule.matcher.line, rule.name, reasons[rule])
        for spec in specs
        for rule in spec.rules
        if rule in reasons
    ]
    specs = [spec.without(reasons.keys() & spec.rules) for spec in specs]
    if chip:
        for rule in targets:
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


def _replaces(other: Rule, rule: Rule, targets: Mapping[Rule, RuleTargets]) -> bool:
    """Whether another rule is sure to match all that a rule does, on each of its chips."""
    own, theirs = ({chip_name(name) for name in targets[one].stated} for one in (rule, other))
    with rule.matcher.op.context:
        analysis, wider = analyze(rule), analyze(other)
    on_its_chips = own <= theirs if own else targets[rule] == targets[other]
    return bool(on_its_chips and analysis and wider and wider.matcher.covers(analysis.matcher))


def _kept_repair(spec: Spec, rule: Rule) -> Finding:
    message = (
        f"@{rule.name} stays despite --drop, since without it IREE's own config is wrong or does not compile"
    )
    return Finding("kept-repair", "warning", spec.file, rule.matcher.line, rule.name, message)


def compile_command(linked: str, path: StrPath) -> str:
    """Spell the `iree-compile` command that applies a linked spec at a path, with capitals for what is not known.

    Of the options that it was tuned under, this has only those that decide how a spec is named.
    """
    source = Source(os.fspath(path), linked.encode())
    header = read_header(source)
    deciding = (
        pair for pair in named_values(flags_in(header.get("options", ""))) if pair[0] in _DECIDING_FLAGS
    )
    target = Target.parse(header["target"]).flags if "target" in header else ()
    flags = Build((*target, *spelled(deciding))).naming({stage_of(source): path})
    return shlex.join(
        ["iree-compile", "MODEL", *([] if target else ["TARGET_FLAGS"]), *flags, "-o", "MODULE"]
    )
