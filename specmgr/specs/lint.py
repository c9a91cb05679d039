"""Everything that can be found wrong with specs without a model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from iree.compiler.dialects import iree_codegen

from specmgr.compiler import COMPILER_VERSION, file_position, find_ops
from specmgr.specs import guard
from specmgr.specs.configs import Fault, config_faults, nearest, unknown_keys
from specmgr.specs.pattern import Pattern
from specmgr.specs.spec import CONFIG_ANNOTATIONS, ENTRY_MARK, Finding, Rule, Spec, Stage, reachable
from specmgr.specs.stale import stale_findings
from specmgr.target import Chip

_ANNOTATIONS = (
    *sorted(CONFIG_ANNOTATIONS),
    "indexing_maps",
    *("decomposition_config", "iree_codegen.ukernel", "iree_codegen_external_symbols"),
    *("transform.with_named_sequence", "iree_codegen.denormal_fp_math_f32", "llvm_func_attrs"),
)

Patterns = dict[Rule, Pattern | None]


def finding(spec: Spec, rule: Rule, code: str, fault: Fault, op: Any = None) -> Finding:
    """Place a fault at one of the rule's ops, or else at its matcher."""
    _, line, column = file_position((rule.matcher.op if op is None else op).location)
    return Finding(code, fault[0], spec.file, line, rule.name, fault[1], column)


def lint(spec: Spec, patterns: Patterns, chip: Chip | None, names: Sequence[str]) -> Iterator[Finding]:
    """Check one spec, for the chip if there is one. `names` are what a header may call that chip."""
    yield from _entry_findings(spec)
    yield from stale_findings(spec)
    yield from _header_findings(spec, names)
    seen = set()
    for rule in spec.rules:
        for found in _rule_findings(spec, rule, patterns[rule], chip):
            # Rules share helpers and actions, whose faults are told once.
            if (place := (found.line, found.column, found.message)) not in seen:
                seen.add(place)
                yield found


def shadowed(specs: Sequence[Spec], patterns: Patterns) -> Iterator[Finding]:
    """Find the rules that an earlier one leaves nothing to match."""
    conditions = {rule: pattern.conditions() for rule, pattern in patterns.items() if pattern}
    counts = Counter(condition for found in conditions.values() for condition in found)
    # An earlier rule is filed under its rarest condition, which any rule that it shadows must have too.
    earlier: dict[object, list[tuple[int, Spec, Stage, Rule]]] = defaultdict(list)
    rules = [(s, step, r) for s in specs for step in s.steps if isinstance(step, Stage) for r in step.rules]
    for order, (spec, stage, rule) in enumerate(rules):
        if rule not in conditions:
            continue
        own = conditions[rule]
        winners = [
            (first, other_spec, other)
            for key in (None, *own)
            for first, other_spec, other_stage, other in earlier.get(key, ())
            if conditions[other] <= own and (other_stage is stage or other.configures_its_op)
        ]
        if winners:
            yield shadowed_by(
                spec, rule, *min(winners, key=lambda winner: winner[0])[1:], "all that it matches"
            )
        else:
            earlier[min(own, key=counts.__getitem__, default=None)].append((order, spec, stage, rule))


def shadowed_by(spec: Spec, rule: Rule, other_spec: Spec, other: Rule, what: str) -> Finding:
    place = f"{other_spec.file}:{other.matcher.line}"
    message = f"@{rule.name} never applies: @{other.name} ({place}) comes first and takes {what}"
    return finding(spec, rule, "shadowed", ("warning", message))


def _entry_findings(spec: Spec) -> Iterator[Finding]:
    for entry in spec.entries:
        if ENTRY_MARK not in entry.op.attributes:
            message = (
                f"@{entry.name} lacks {ENTRY_MARK}, so --iree-codegen-tuning-spec-path drops this spec; "
                "`specmgr link` and `specmgr upgrade` add it"
            )
            yield Finding("entry-point", "warning", spec.file, entry.line, None, message)
    used = set(reachable(spec.entries))
    for symbol in spec.symbols:
        if (
            symbol not in used
            and "#iree_codegen.compilation_info<" in symbol.text
            and symbol.body is not None
        ):
            message = f"@{symbol.name} holds a config, but no entry point lists it"
            yield Finding("unused-rule", "warning", spec.file, symbol.line, symbol.name, message)


def _header_findings(spec: Spec, names: Sequence[str]) -> Iterator[Finding]:
    told: set[str | None] = set()
    for rule in spec.rules:
        header = spec.tuned_for(rule)
        line, name = (1, None) if header is spec.header else (rule.matcher.line, rule.name)
        version, target = header.get("compiler", COMPILER_VERSION), header.get("target")
        if version not in (COMPILER_VERSION, COMPILER_VERSION.partition("rc")[0], *told):
            message = f"tuned with IREE {version}, but this is {COMPILER_VERSION}; measure it again"
            yield Finding("compiler-mismatch", "warning", spec.file, line, name, message)
        if names and target and target.lower() not in names and target not in told:
            message = f"tuned for {target}, but the target is {names[0]}"
            yield Finding("target-mismatch", "warning", spec.file, line, name, message)
        told.update((version, target))


def _rule_findings(spec: Spec, rule: Rule, pattern: Pattern | None, chip: Chip | None) -> Iterator[Finding]:
    if rule.annotations & CONFIG_ANNOTATIONS and not (
        guard.guards_op(rule) or guard.replaces_microkernel(rule)
    ):
        message = (
            f"@{rule.name} overwrites a config that the user wrote; start it with {guard.OP_GUARD}, "
            "or pass it through `specmgr link`"
        )
        yield finding(spec, rule, "unguarded", ("warning", message))
    for symbol in rule.symbols:
        for op in find_ops(symbol.op, "transform.annotate", "transform.param.constant"):
            if op.name == "transform.annotate":
                faults = [("unknown-annotation", fault) for fault in _annotation_faults(op, rule)]
            else:
                faults = list(_constant_faults(op.attributes["value"], pattern, chip))
            yield from (finding(spec, rule, code, fault, op) for code, fault in faults)


def _annotation_faults(op: Any, rule: Rule) -> Iterator[Fault]:
    name = op.attributes["name"].value
    if name in _ANNOTATIONS:
        if name in CONFIG_ANNOTATIONS and len(op.operands) == 1:
            yield "error", f"'{name}' is annotated with no value"
    elif meant := nearest(name.removeprefix("iree_codegen."), _ANNOTATIONS):
        yield "error", f"IREE ignores the annotation '{name}'; did you mean '{meant}'?"
    # An attribute with no value is a marker for tests, and so is any other beside a real config.
    elif len(op.operands) == 2 and not rule.annotations & CONFIG_ANNOTATIONS:
        yield "error", f"IREE ignores the annotation '{name}'; a config goes in 'compilation_info'"


def _constant_faults(value: Any, pattern: Pattern | None, chip: Chip | None) -> Iterator[tuple[str, Fault]]:
    misspelt = [("unknown-key", fault) for _, fault in unknown_keys(value)]
    yield from misspelt
    if not iree_codegen.CompilationInfoAttr.isinstance(value) or any(f[0] == "error" for _, f in misspelt):
        return
    family = re.search(r"pipeline = #iree_(cpu|gpu)\.pipeline", str(value))
    if chip and family and (family[1] == "cpu") != (chip.backend == "cpu"):
        message = (
            f"this config is for a {family[1].upper()}, and fails on any op that it matches on this target"
        )
        yield "target-mismatch", ("warning", message)
        chip = None
    for_matched_op = pattern is not None and any(value == given for given in pattern.annotations.values())
    gpu = chip if chip and chip.backend != "cpu" else None
    for fault in config_faults(value, pattern if for_matched_op else None, gpu):
        yield "invalid-config", fault
