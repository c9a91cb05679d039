"""Everything that can be found wrong with specs without a model."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specmgr.core.errors import counted
from specmgr.core.records import Flags
from specmgr.iree import release
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import read_config
from specmgr.iree.flags import options_among, with_flags, with_paths_changed
from specmgr.iree.ir.mlir import file_position, find_ops, ir
from specmgr.iree.ir.ops import describe
from specmgr.iree.pipeline_options import option_differences
from specmgr.iree.quirks.ignored import nearest
from specmgr.iree.release import COMPILER_VERSION, CONFIG_ANNOTATIONS, KNOWN_ANNOTATIONS, SPLIT_SIZES
from specmgr.iree.target import Chip, target_attribute
from specmgr.iree.target.attributes import chip_name
from specmgr.specs import guard
from specmgr.specs.analysis import RuleAnalysis
from specmgr.specs.build import NO_OPTIONS, Build, flags_in
from specmgr.specs.lint.config_faults import Fault, config_faults, unknown_keys
from specmgr.specs.rule_targets import for_chip
from specmgr.specs.spec import Finding, Rule, Spec, Stage, Walk, reachable
from specmgr.specs.unchecked import unchecked_findings

Analyses = dict[Rule, RuleAnalysis | None]


@dataclass(frozen=True)
class OwnRules:
    """Keeps one chip's rules. A rule for a target that the run does not have stays, and gets a warning."""

    chip: Chip
    other_targets: Collection[str] = ()

    def of(self, spec: Spec) -> Spec:
        # A library with no rule for the only target stays whole, since it should not pass with nothing checked.
        if (guarded := for_chip(spec, self.chip)).rules or self.other_targets:
            spec = guarded
        own, others = self.chip.name, set(map(chip_name, self.other_targets))

        def is_for_another(rule: Rule) -> bool:
            chips = {chip_name(name) if name else own for name in spec.stated_targets(rule)}
            return own not in chips and not chips.isdisjoint(others)

        return spec.without(set(filter(is_for_another, spec.rules))) if others else spec


def finding(spec: Spec, rule: Rule, code: str, fault: Fault, op: Any = None) -> Finding:
    """Make a finding of a fault, with the position of one of the rule's ops, or else of its matcher."""
    _, line, column = file_position((rule.matcher.op if op is None else op).location)
    return Finding(code, fault[0], spec.file, line, rule.name, fault[1], column)


def lint(spec: Spec, analyses: Analyses, chip: Chip | None, names: Sequence[str]) -> Iterator[Finding]:
    """Check one spec, for the chip if there is one. `names` are what a header may call that chip."""
    yield from _entry_findings(spec)
    yield from spec.stale_findings()
    yield from unchecked_findings(spec, spec.rules)
    yield from _header_findings(spec, names)
    seen = set()
    for rule in spec.rules:
        for found in _rule_findings(spec, rule, analyses[rule], chip):
            # Rules share helpers and actions, whose faults are reported once.
            if (place := (found.line, found.column, found.message)) not in seen:
                seen.add(place)
                yield found


def shadowed(specs: Sequence[Spec], analyses: Analyses) -> Iterator[Finding]:
    """Find the rules that never apply, because an earlier rule matches all that they do."""
    matchers = {rule: analysis.matcher for rule, analysis in analyses.items() if analysis}
    counts = Counter(condition for matcher in matchers.values() for condition in matcher.conditions)
    # An earlier rule is filed under its rarest condition, which any rule that it shadows must have too.
    earlier: dict[object, list[tuple[int, Spec, Walk, Rule]]] = defaultdict(list)
    rules = [(s, step, r) for s in specs for step in s.steps if isinstance(step, Walk) for r in step.rules]
    for order, (spec, walk, rule) in enumerate(rules):
        if rule not in matchers:
            continue
        own = matchers[rule].conditions
        winners = [
            (first, other_spec, other)
            for key in (None, *own)
            for first, other_spec, other_walk, other in earlier.get(key, ())
            if matchers[other].covers(matchers[rule]) and (other_walk is walk or other.configures_its_op)
        ]
        if winners:
            _, first_spec, first = min(winners, key=lambda winner: winner[0])
            yield shadowed_by(spec, rule, first_spec, first, "all that it matches")
        else:
            earlier[min(own, key=counts.__getitem__, default=None)].append((order, spec, walk, rule))


def shadowed_by(spec: Spec, rule: Rule, other_spec: Spec, other: Rule, what: str) -> Finding:
    place = f"{other_spec.file}:{other.matcher.line}"
    message = f"@{rule.name} never applies: @{other.name} ({place}) comes first and takes {what}"
    return finding(spec, rule, "shadowed", ("warning", message))


def guarded_off(compiler: Compiler, specs: Sequence[Spec], chip: Chip) -> Iterator[Finding]:
    """Find the libraries whose guards do not know their own chip, as this compiler and its flags describe it."""
    for spec in specs:
        if guarded := [rule for rule in spec.rules if chip.name in guard.only_on(rule)]:
            target = ir.Attribute.parse(target_attribute(compiler), compiler.context)
            if off := [rule for rule in guarded if target not in guard.known_targets(rule)]:
                message = (
                    f"its guards do not know {chip.name} under these flags and this IREE, so they turn off "
                    f"{counted(len(off), 'rule')}; `specmgr link --target {chip.name}` writes those with no guards"
                )
                yield Finding("ignored-spec", "error", spec.file, 0, None, message)


def options_field(flags: Flags) -> str:
    """Return the header's `options` for a run with these flags. It has no path of the machine that made it."""
    build = Build.of(options_among(flags))
    names = {stage: Path(source.name).name for stage, source in build.specs.items()}
    return shlex.join(with_paths_changed(build.naming(names), lambda path: Path(path).name)) or NO_OPTIONS


def other_options(specs: Sequence[Spec], flags: Flags) -> Iterator[Finding]:
    """Warn once for each spec and each set of options that its rules were tuned under, unless those are in force."""
    stages: dict[Stage, str] = {spec.stage: "given" for spec in specs if spec.stage is not Stage.TUNING}
    used = flags_in(options_field(with_flags(flags, Build().naming(stages))))
    for spec in specs:
        first_rules = {spec.tuned_for(rule).get("options"): rule for rule in reversed(spec.rules)}
        for field, rule in first_rules.items():
            if field and (differences := option_differences(flags_in(options_field(flags_in(field))), used)):
                message = (
                    f"tuned under other options: it is now used {', '.join(differences)}, "
                    "so its rules may not match, or not be the fastest"
                )
                yield _header_warning(spec, rule, "options-mismatch", message)


def _header_warning(spec: Spec, rule: Rule, code: str, message: str) -> Finding:
    """Make a warning about a rule's header, at the top of the spec unless the rule was linked from another."""
    line, name = (1, None) if spec.tuned_for(rule) is spec.header else (rule.matcher.line, rule.name)
    return Finding(code, "warning", spec.file, line, name, message)


def _entry_findings(spec: Spec) -> Iterator[Finding]:
    for entry in spec.entries:
        if release.ENTRY_MARK not in entry.op.attributes and spec.stage is Stage.TUNING:
            message = (
                f"@{entry.name} lacks {release.ENTRY_MARK}, so iree-compile drops this spec; "
                "`specmgr link` and `specmgr upgrade` add it"
            )
            yield Finding("entry-point", "error", spec.file, entry.line, None, message)
    used = set(reachable(spec.entries))
    for symbol in spec.symbols:
        if symbol not in used and symbol.holds_config:
            message = f"@{symbol.name} holds a config, but no entry point lists it"
            yield Finding("unused-rule", "warning", spec.file, symbol.line, symbol.name, message)


def _header_findings(spec: Spec, names: Sequence[str]) -> Iterator[Finding]:
    told: set[str | None] = set()
    for rule in spec.rules:
        header = spec.tuned_for(rule)
        version, target = header.get("compiler", COMPILER_VERSION), header.get("target")
        if version not in (COMPILER_VERSION, COMPILER_VERSION.partition("rc")[0], *told):
            message = f"tuned with IREE {version}, but this is {COMPILER_VERSION}; measure it again"
            yield _header_warning(spec, rule, "compiler-mismatch", message)
        if names and target and target not in told and not _is_tuned_for(spec, rule, names):
            message = f"tuned for {target}, but the target is {names[0]}"
            yield _header_warning(spec, rule, "target-mismatch", message)
        told.update((version, target))


def _is_tuned_for(spec: Spec, rule: Rule, names: Sequence[str]) -> bool:
    """Whether the rule, or an equal one that was merged into it, is for the chip or for one of its products."""
    return any(name in ("", *names) or chip_name(name) in names for name in spec.stated_targets(rule))


def _rule_findings(
    spec: Spec, rule: Rule, analysis: RuleAnalysis | None, chip: Chip | None
) -> Iterator[Finding]:
    guarded = guard.guards_op(rule) or guard.replaces_microkernel(rule)
    if rule.annotations & CONFIG_ANNOTATIONS and not guarded:
        message = (
            f"@{rule.name} overwrites a config that the user wrote; start it with {release.OP_GUARD}, "
            "or pass it through `specmgr link`"
        )
        yield finding(spec, rule, "unguarded", ("warning", message))
    if analysis and (fault := _split_fault(analysis)):
        yield finding(spec, rule, "invalid-config", fault)
    for symbol in rule.symbols:
        for op in find_ops(symbol.op, "transform.annotate", "transform.param.constant"):
            if op.name == "transform.annotate":
                faults = [("unknown-annotation", fault) for fault in _annotation_faults(op, rule)]
            else:
                faults = list(_constant_faults(op.attributes["value"], analysis, chip))
            yield from (finding(spec, rule, code, fault, op) for code, fault in faults)


def _split_fault(analysis: RuleAnalysis) -> Fault | None:
    if (sizes := analysis.annotations.get(SPLIT_SIZES)) is None:
        return None
    if not (isinstance(sizes, ir.ArrayAttr) and all(isinstance(size, ir.IntegerAttr) for size in sizes)):
        return "error", "IREE ignores split sizes that are not a list of integers, such as [1024 : index]"
    loops = len(describe(analysis.example).reductions) if analysis.example is not None else len(sizes)
    if len(sizes) != loops:
        wanted, given = counted(loops, "reduction loop"), counted(len(sizes), "size")
        return "error", f"the op has {wanted}, but the split has {given}"
    return None


def _annotation_faults(op: Any, rule: Rule) -> Iterator[Fault]:
    name = op.attributes["name"].value
    if name in KNOWN_ANNOTATIONS:
        if name in (*CONFIG_ANNOTATIONS, SPLIT_SIZES) and len(op.operands) == 1:
            yield "error", f"'{name}' is annotated with no value"
    elif meant := nearest(name.removeprefix(release.CODEGEN_PREFIX), KNOWN_ANNOTATIONS):
        yield "error", f"IREE ignores the annotation '{name}'; did you mean '{meant}'?"
    # An attribute with no value is a marker for tests, and so is any other beside a real config.
    elif len(op.operands) == 2 and not rule.annotations & CONFIG_ANNOTATIONS:
        yield "error", f"IREE ignores the annotation '{name}'; a config goes in 'compilation_info'"


def _constant_faults(
    value: Any, analysis: RuleAnalysis | None, chip: Chip | None
) -> Iterator[tuple[str, Fault]]:
    misspelt = [("unknown-key", fault) for fault in unknown_keys(value)]
    yield from misspelt
    if (info := read_config(value)) is None or any(f[0] == "error" for _, f in misspelt):
        return
    if chip and info.family != "other" and (info.family == "cpu") != (chip.backend == "cpu"):
        family = info.family.upper()
        message = f"this config is for a {family}, and fails on any op that it matches on this target"
        yield "target-mismatch", ("warning", message)
        chip = None
    for_matched_op = analysis is not None and any(value == given for given in analysis.annotations.values())
    gpu = chip if chip and chip.backend != "cpu" else None
    for fault in config_faults(info, analysis if for_matched_op else None, gpu):
        yield "invalid-config", fault
