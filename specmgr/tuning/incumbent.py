"""Find the specs that a run starts from: those of `--spec`, and the incumbent, which is ours at the output path."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.errors import SpecmgrError
from specmgr.core.files import Source, is_same_file
from specmgr.core.records import HEURISTIC
from specmgr.generators.rules import ExistingRules
from specmgr.measure.context import TuneContext
from specmgr.specs.read import open_specs
from specmgr.specs.write import SIGNATURE
from specmgr.tuning.task import TaskState

# A spec's header states its target, and so does the line that says where each linked rule is from.
_STATED_TARGET = re.compile(r"^// target: (.+?)\s*$|^\s*// from: .*\[.*\btarget: ([^;\]]+)", re.MULTILINE)


@dataclass(frozen=True)
class OldSpecs:
    """The specs that a run starts from, in their order of precedence, and the rule that they give each dispatch."""

    sources: Sequence[Source] = ()
    rules: ExistingRules = field(default_factory=dict)
    incumbent: Source | None = None
    """The one at the output path."""
    without_incumbent: "OldSpecs | None" = None
    """Those of `--spec` alone, where the user did not give the incumbent, which therefore must not fail the run."""

    @property
    def rivals(self) -> Sequence[Source]:
        """Those that the whole model must not be slower than."""
        return [self.incumbent] if self.incumbent else self.sources

    def suggest_to(self, state: TaskState) -> None:
        """Have a search start near the old rule, and try the config of `--spec` that the incumbent's rule hides."""
        key = state.task.representative.id
        if rule := self.rules.get(key):
            state.strategy.hint(rule.candidate.config.knobs)
            hidden = self.without_incumbent and self.without_incumbent.rules.get(key)
            if hidden and (config := hidden.candidate.config) != rule.candidate.config:
                state.offer(replace(config, knobs={**config.knobs, HEURISTIC: "--spec"}))


def find_old_specs(context: TuneContext, given: Sequence[Source], output: Path | None) -> OldSpecs:
    """Read the specs. The incumbent goes first, since it has what earlier runs made of the others."""
    stated = OldSpecs(given, context.compiler.existing_rules(given) if given else {})
    if output is None or not output.is_file():
        return stated
    if in_place := next((spec for spec in given if is_same_file(spec.name, output)), None):
        return OldSpecs(given, stated.rules, in_place)
    try:
        [found] = open_specs([output])
        if not _is_ours_for(found, {context.target.name, context.chip.arch}):
            return stated
        return OldSpecs([found, *given], context.compiler.existing_rules([found, *given]), found, stated)
    except SpecmgrError:  # It was edited, or is for an older compiler. It will be kept under another name.
        return stated


def _is_ours_for(spec: Source, names: set[str]) -> bool:
    text = spec.read().decode(errors="replace")
    targets = {(header or origin).lower() for header, origin in _STATED_TARGET.findall(text)}
    return text.startswith(f"// {SIGNATURE}") and bool(targets) and targets <= names
