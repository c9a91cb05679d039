"""Decide which rules `check` looks at on one target, when the specs are for several."""

from collections.abc import Collection
from dataclasses import dataclass

from specmgr.compiler.target import Chip
from specmgr.compiler.target_attributes import known_chip
from specmgr.specs.rule_targets import for_chip
from specmgr.specs.spec import Rule, Spec


def chip_name(target: str) -> str:
    """Return the same name for a chip and for each of its products, such as gfx942 and mi300x."""
    name = target.lower()
    return chip.arch if name != "cpu" and (chip := known_chip(name)) else name


@dataclass(frozen=True)
class OwnRules:
    """Keeps one chip's rules. A rule for a target that the run does not have stays, and gets a warning."""

    chip: Chip
    other_targets: Collection[str] = ()

    def of(self, spec: Spec) -> Spec:
        # A library with no rule for the only target stays whole, since it should not pass with nothing checked.
        if (guarded := for_chip(spec, self.chip)).rules or self.other_targets:
            spec = guarded
        own = "cpu" if self.chip.backend == "cpu" else self.chip.arch
        others = set(map(chip_name, self.other_targets))

        def is_for_another(rule: Rule) -> bool:
            stated = [header.get("target") for header in spec.all_tuned_for(rule)]
            chips = {chip_name(name) if name else own for name in stated}
            return own not in chips and not chips.isdisjoint(others)

        return spec.without(set(filter(is_for_another, spec.rules))) if others else spec
