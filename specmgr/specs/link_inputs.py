"""Read the inputs of `link`, and leave out the rules that `--drop` names or that are not for `--target`."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from specmgr.compiler.session import Compiler
from specmgr.compiler.target_attributes import named_chip
from specmgr.errors import InputError, printable
from specmgr.files import Source
from specmgr.specs.read import read_spec
from specmgr.specs.rule_targets import (
    RuleTargets,
    keep_origins_for,
    take_targets,
    why_not_for,
    with_empty_guards,
)
from specmgr.specs.spec import Finding, Rule, Spec
from specmgr.specs.tuned_rules import REPAIR_NOTE


@dataclass(frozen=True)
class LeftOutRule:
    """A rule of the inputs that was dropped, or that is for another chip."""

    file: str
    line: int
    name: str
    reason: str


@dataclass
class LinkInputs:
    """The specs to link, without their target guards and without the rules that are left out."""

    specs: list[Spec] = field(default_factory=list)
    targets: dict[Rule, RuleTargets] = field(default_factory=dict)
    left_out: list[LeftOutRule] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def read_link_inputs(
    compiler: Compiler, sources: Sequence[Source], target: str | None, drop: Sequence[str]
) -> LinkInputs:
    chip, inputs, unused = None if target is None else named_chip(target), LinkInputs(), dict.fromkeys(drop)
    for source in sources:
        spec, targets = take_targets(read_spec(compiler, with_empty_guards(source)))
        inputs.targets |= targets
        gone = set()
        for rule in spec.rules:
            globs = [glob for glob in drop if _is_named(spec, rule, glob)]
            unused = {glob: None for glob in unused if glob not in globs}
            reason = why_not_for(rule, targets[rule], chip) if chip else None
            if globs and not reason:
                reason = f"named by --drop '{globs[0]}'"
                inputs.findings += _dropped_repair(spec, rule)
            if reason:
                gone.add(rule)
                inputs.left_out.append(LeftOutRule(spec.file, rule.matcher.line, rule.name, reason))
        inputs.specs.append(spec := spec.without(gone))
        if chip:
            for rule in spec.rules:
                keep_origins_for(rule, chip)
    for glob in unused:
        raise InputError(f"--drop '{printable(glob)}' matches no rule's name; `specmgr show` lists them")
    if inputs.left_out and not any(spec.rules for spec in inputs.specs):
        message = "every rule was left out, so the linked spec changes nothing"
        inputs.findings.append(Finding("no-rules", "warning", sources[0].name, 0, None, message))
    return inputs


def _is_named(spec: Spec, rule: Rule, glob: str) -> bool:
    """Whether a pattern is for the rule's name, with or without its `@`, or for `FILE:NAME`."""
    files = (spec.file, PurePath(spec.file).name) if ":" in glob else ()
    names = (f"{place}{at}{rule.name}" for place in ("", *(f"{f}:" for f in files)) for at in ("", "@"))
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names)


def _dropped_repair(spec: Spec, rule: Rule) -> list[Finding]:
    if not any(line.endswith(REPAIR_NOTE) for line in rule.matcher.comment):
        return []
    message = f"@{rule.name} is dropped, but without it IREE's own config is wrong or does not compile"
    return [Finding("dropped-repair", "warning", spec.file, rule.matcher.line, rule.name, message)]
