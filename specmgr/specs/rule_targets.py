"""Decide which chips each rule of a library is for, and keep it off the others."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.core.errors import InputError, printable
from specmgr.core.files import Source
from specmgr.iree.configs import config_families, constants, lowering_configs, read_config
from specmgr.iree.ir.mlir import BYTECODE_MAGIC, path_of, top_level_ops
from specmgr.iree.target import Chip, Target, attributes
from specmgr.iree.target.attributes import VARIANT_NAMES, chip_name, instructions, known_chip
from specmgr.specs import guard
from specmgr.specs.analysis import analyze
from specmgr.specs.build import flags_in
from specmgr.specs.guard import TargetGuard
from specmgr.specs.lint.config_faults import config_faults
from specmgr.specs.spec import Finding, Origin, Rule, Spec, Stage

# A target guard as `link` prints it. Another release of IREE may not parse it, so it is edited as text.
_GUARD_TEXT = re.compile(
    rf"^  transform\.named_sequence @(\w+)\(%arg0: (.*) {{transform\.readonly}}\) "
    rf'attributes {{({"|".join(guard.TARGET_MARKS)}) = "(\w[\w ]*)"}}.*\n(?:    .*\n)*  }}',
    re.MULTILINE,
)


@dataclass(frozen=True)
class RuleTargets:
    """What a spec says of the targets of one rule."""

    stated: tuple[str, ...]
    """The targets that it was tuned for, as they were named. It is empty if some copy of the rule names none."""
    not_on: frozenset[str]
    """The chips and back ends that an earlier link kept it off."""
    only_on: frozenset[str]
    """Those that an earlier link kept it to, if it did."""

    @classmethod
    def of(cls, spec: Spec, rule: Rule) -> "RuleTargets":
        names = spec.stated_targets(rule)
        return cls(tuple(dict.fromkeys(names)) if all(names) else (), guard.not_on(rule), guard.only_on(rule))

    def guarded_from(self, chip: Chip) -> bool:
        """Whether its guards keep it off a chip."""
        names = {chip.name, chip.backend}
        return bool(self.not_on & names or (self.only_on and not self.only_on & names))


def with_empty_guards(source: Source) -> Source:
    """Empty a library's target guards, for a reader that only needs to know which rules have which."""
    content = source.read()
    if content.startswith(BYTECODE_MAGIC) or not any(mark.encode() in content for mark in guard.TARGET_MARKS):
        return source

    def emptied(found: re.Match[str]) -> str:
        # The line breaks stay, so that the lines after the guard keep their numbers.
        return found[0].partition("\n")[0] + "\n" * found[0].count("\n") + "transform.yield }"

    text = _GUARD_TEXT.sub(emptied, content.decode(errors="surrogateescape"))
    return Source(source.name, text.encode(errors="surrogateescape"))


def with_current_guards(text: str) -> str:
    """Rewrite each target guard of a library that lacks its chip's attributes as this release prints them."""

    def current(found: re.Match[str]) -> str:
        name, handle, mark, listed = found.groups()
        targets = tuple(listed.split())
        conditions = tuple(one for target in targets for one in attributes.target_conditions(target, (), ()))
        if all(condition in found[0] for condition in conditions):
            return found[0]
        return textwrap.indent(TargetGuard(mark, targets, conditions).text(handle, name), "  ")

    return _GUARD_TEXT.sub(current, text)


def take_targets(spec: Spec) -> tuple[Spec, dict[Rule, RuleTargets]]:
    """Remove a spec's target guards, in place. Return what is left of it, and the targets of each rule."""
    targets = {rule: RuleTargets.of(spec, rule) for rule in spec.rules}
    guards = set(filter(guard.is_target_guard, spec.symbols))
    for symbol in (symbol for symbol in spec.symbols if not guards.isdisjoint(symbol.uses.values())):
        includes = [op for op in top_level_ops(symbol.op) if op.name == "transform.include"]
        for op in (op for op in includes if symbol.uses[path_of(op.attributes["target"])] in guards):
            symbol.erase(op)
    used = {used for symbol in spec.symbols for used in symbol.uses.values()}
    return replace(spec, symbols=tuple(s for s in spec.symbols if s not in guards or s in used)), targets


def for_chip(spec: Spec, chip: Chip) -> Spec:
    """Return a linked library without the rules that its guards keep off this chip."""
    return spec.without({rule for rule in spec.rules if RuleTargets.of(spec, rule).guarded_from(chip)})


def why_not_for(rule: Rule, targets: RuleTargets, chip: Chip) -> str | None:
    """Say why a rule is not for a chip. One that states no target is for each chip that can run its config."""
    if targets.stated:
        suits = chip.name in map(chip_name, targets.stated)
        return None if suits else f"tuned for {' and '.join(targets.stated)}"
    if targets.guarded_from(chip):
        return "linked for other chips"
    ops, on_cpu = rule.ops, chip.backend == "cpu"
    if ("gpu" if on_cpu else "cpu") in config_families(ops):
        return f"the config is for a {'GPU' if on_cpu else 'CPU'}"
    if missing := instructions(ops) - {mma.name for mma in chip.mmas}:
        return f"{chip.arch} has no instruction {min(missing)}"
    kinds = (str(config.entries.get("mma_kind")) for config in lowering_configs(ops))
    if not chip.scaled_mmas and any("scaled_mma" in kind for kind in kinds):
        return f"{chip.arch} has no scaled instructions"
    if on_cpu:
        return None
    for info in filter(None, map(read_config, constants(ops))):
        with rule.matcher.op.context:
            analysis = analyze(rule)
            anywhere = set(config_faults(info, analysis, None))
            faults = [fault for fault in config_faults(info, analysis, chip) if fault not in anywhere]
        if faults:
            return faults[0][1]
    return None


def require_backend(spec: Spec, chip: Chip, target: str) -> None:
    """Refuse a tuning spec with an unguarded rule for another back end, whose config could not compile on this one."""
    for rule in for_chip(spec, chip).rules if spec.stage is Stage.TUNING else ():
        stated, other = RuleTargets.of(spec, rule).stated, "gpu" if chip.backend == "cpu" else "cpu"
        if stated and all(Target.parse(name).backend != chip.backend for name in stated):
            own = " and ".join(stated)
        elif other in config_families(rule.ops):
            own = "cpu" if other == "cpu" else "a GPU"
        else:
            continue
        advice = f"change --target, or take the rules for {target} out of it with `specmgr link --target`"
        raise InputError(
            printable(f"{spec.file}: this spec is for {own}, but the target is {target}; {advice}")
        )


def keep_origins_for(rule: Rule, chip: Chip) -> None:
    """Where one rule was tuned for several chips, remove the other chips' lines from its comment."""

    def is_for_another(line: str) -> bool:
        target = origin.header.get("target") if (origin := Origin.read(line)) else None
        return target is not None and chip_name(target) != chip.name

    rule.matcher.comment = tuple(line for line in rule.matcher.comment if not is_for_another(line))


class ChipSeparation:
    """The chips that some specs are for, and the guards that keep each rule off those that it is not for."""

    def __init__(self, specs: Sequence[Spec], targets: Mapping[Rule, RuleTargets]) -> None:
        self._targets = targets
        self._names: dict[str, set[str]] = defaultdict(set)
        self._options: dict[str, set[str]] = defaultdict(set)
        self._guards: dict[tuple[str, ...], TargetGuard] = {}
        self._specs = specs
        rules = [(spec, rule) for spec in specs for rule in spec.rules]
        # Looking a chip up takes time, and most libraries are for one.
        stated = [targets[rule].stated for _, rule in rules]
        if not all(stated) or len(set().union(*stated)) > 1:
            for header in (header for spec, rule in rules for header in spec.all_tuned_for(rule)):
                if name := header.get("target", "").lower():
                    self._names[chip_name(name)].add(name)
                    self._options[chip_name(name)].add(header.get("options", ""))
            self._add_implied([(spec, rule) for spec, rule in rules if not targets[rule].stated])
        self.chips = sorted(self._names) if len(self._names) > 1 else []
        """Empty unless there are several."""
        self._known = list(filter(None, map(known_chip, self.chips)))

    def _add_implied(self, unstated: Sequence[tuple[Spec, Rule]]) -> None:
        """Add a chip for each file whose rules name none, and cannot run on those that other rules name."""
        known = list(filter(None, map(known_chip, self._names))) if unstated else []
        ops_by_file: dict[str, list[Any]] = defaultdict(list)
        for spec, rule in unstated:
            if all(why_not_for(rule, self._targets[rule], chip) for chip in known):
                ops_by_file[rule.origins[0].file if rule.origins else spec.file] += rule.ops
        implied = {(attributes.implied_target(ops), bool(instructions(ops))) for ops in ops_by_file.values()}
        for name, has_instructions in sorted(implied, key=lambda pair: not pair[1]):
            # A GPU's config with no instruction says nothing of its chip.
            if name and (name == "cpu" or has_instructions or self._names.keys() <= {"cpu"}):
                self._names[name].add(name)

    def guards(self, rule: Rule) -> list[TargetGuard]:
        """Return the guards of a rule of a tuning spec. One for a back end is used where it can be.

        Other flags or another IREE can make a chip unknown to the guards. A rule is then off, since it may be
        another chip's. Only a repair is on, since the default that it replaces is wrong.
        """
        targets = self._targets[rule]
        others = [chip for chip in self._known if why_not_for(rule, targets, chip)]
        own = [chip for chip in self._known if chip not in others]
        own_backends = {chip.backend for chip in own}
        shared = own_backends & {chip.backend for chip in others}
        if shared and not rule.note.repair:
            return [self._guard(guard.ONLY_ON, {c.name if c.backend in shared else c.backend for c in own})]
        if targets.only_on and not targets.stated:
            return [self._guard(guard.ONLY_ON, targets.only_on)]
        names = {chip.name if chip.backend in shared else chip.backend for chip in others}
        if not targets.stated:
            names |= targets.not_on
        elif own_backends:
            names |= VARIANT_NAMES.keys() - own_backends
        return [self._guard(guard.NOT_ON, [name]) for name in sorted(names)]

    def findings(self) -> list[Finding]:
        """Warn where the guards may fail to keep a rule off the other chips."""
        backends = [chip.backend for chip in self._known]
        unknown = [name for name in self.chips if not known_chip(name)]
        if self.chips and self._specs[0].stage is not Stage.TUNING:
            limit = f"A {self._specs[0].stage.noun} cannot test the target, so every rule applies on each"
        elif unknown:
            limit = f"IREE does not know {unknown[0]}, so its rules are off wherever the others apply"
        elif len(set(backends)) < len(backends):
            limit = (
                "Chips of one vendor are told apart only under this release of IREE and the options that "
                "their rules were tuned under. Under others, all their rules but repairs are off"
            )
        else:
            return []
        message = f"there are rules for {', '.join(self.chips)}. {limit}; --target keeps one chip's rules"
        return [Finding("mixed-targets", "warning", self._specs[0].file, 0, None, message)]

    def _guard(self, mark: str, names: Iterable[str]) -> TargetGuard:
        targets = sorted(names)
        if (key := (mark, *targets)) not in self._guards:
            conditions = tuple(condition for name in targets for condition in self._conditions(name))
            self._guards[key] = TargetGuard(mark, tuple(map(printable, targets)), conditions)
        return self._guards[key]

    def _conditions(self, name: str) -> list[str]:
        options = map(flags_in, self._options.get(name, ()))
        return attributes.target_conditions(name, self._names.get(name, ()), options)
