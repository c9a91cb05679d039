"""Select the rules of the spec: the winners, the repairs, and the existing rules that are still of use."""

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specmgr.core.errors import counted
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, Config, Dispatch
from specmgr.generators.rules import REPAIR_NOTE, ExistingRule, ExistingRules, TunedRule, emit_spec
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Chip
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import Expected
from specmgr.specs.link import RuleName
from specmgr.specs.lint.static import options_field
from specmgr.tuning.confirm import Confirmation
from specmgr.tuning.plan import match_dispatches
from specmgr.tuning.task import Task, first_and_count

REPLACED = "is replaced by a faster one"
_KEEPING_NOTE = "this keeps a later rule, which is for other sizes, off this kernel"


@dataclass(frozen=True)
class RuleSelection:
    """Writes the spec for any subset of the winners, so that validation can leave some out."""

    context: TuneContext
    confirmations: Sequence[Confirmation]
    specs: Sequence[Source]
    existing: ExistingRules
    repaired: Sequence[Task] = ()
    """The tasks whose default is wrong, which therefore always get a rule."""

    @property
    def winners(self) -> list[Confirmation]:
        return [confirmation for confirmation in self.confirmations if confirmation.winner]

    def spec(self, winners: Sequence[Confirmation]) -> str | None:
        context = self.context
        header = {
            "compiler": COMPILER_VERSION,
            "target": context.target.name,
            "device": context.product or "none",
            "options": options_field(context.all_flags),
            "date": datetime.date.today().isoformat(),
        }
        rules = [rule for _, rule in self._new_rules(winners)]
        kept = {key: old.candidate.config for key, old in self._kept(winners).items()}
        kept |= dict.fromkeys(self.existing.keys() - kept.keys() if kept else (), DEFAULT)
        new = emit_rules([*rules, *keeping_rules(rules, context.dispatches, context.chip, kept)], header)
        return context.compiler.link(new, self.specs, set(self.left_out(winners))) if self.specs else new

    def expected(self, winners: Sequence[Confirmation]) -> Expected:
        """Return the config that the spec should give each dispatch."""
        configs = {key: old.candidate.config for key, old in self._kept(winners).items()}
        configs |= {m.id: rule.config for task, rule in self._new_rules(winners) for m in task.members}
        # A later rule of the old specs may take the place of one that is left out.
        unknown = self.existing.keys() - configs.keys()
        unknown |= {
            d.id for d in self.context.dispatches if takes_wider_rule(d, self.context.chip)
        } - configs.keys()
        known = (d for d in self.context.dispatches if d.ops and d.id not in unknown)
        return [(dispatch, configs.get(dispatch.id, DEFAULT)) for dispatch in known]

    def left_out(self, winners: Sequence[Confirmation]) -> dict[RuleName, str]:
        """Return the existing rules that fail anywhere, or that no dispatch of this model gains from, with why."""
        by_id = {member.id: found for found in self.confirmations for member in found.task.members}
        renewed = {found.task.rule(DEFAULT).name for found in winners}
        repaired = {member.id for task in self.repaired for member in task.members}
        reasons = {}
        for name in dict.fromkeys(old.name for old in self.existing.values()):
            uses = {key: old for key, old in self.existing.items() if old.name == name}
            raced = [by_id.get(key) for key in uses]
            beaten = [found.existing for found in raced if found and found.default_beats_existing]
            useless = all(found and (found.default_beats_existing or found in winners) for found in raced)
            failure = next((old.failure for old in beaten if old and old.failure), None)
            # An old repair is expected to disagree with a default that this run has not repaired.
            may_be_right = any(old.is_repair and key not in repaired for key, old in uses.items())
            if failure:
                if not (failure.status == "wrong_result" and may_be_right):
                    reasons[name] = f"is left out: it ends in {failure.status}"
            elif useless and beaten:
                reasons[name] = "is left out: the default now beats it"
            elif useless and not renewed.isdisjoint([name[1], re.sub(r"_\d+$", "", name[1])]):
                reasons[name] = REPLACED
        return {name: f"the rule @{name[1]} of {name[0]} {reason}" for name, reason in reasons.items()}

    def _kept(self, winners: Sequence[Confirmation]) -> dict[str, ExistingRule]:
        left_out = self.left_out(winners)
        return {key: old for key, old in self.existing.items() if old.name not in left_out}

    def _new_rules(self, winners: Sequence[Confirmation]) -> list[tuple[Task, TunedRule]]:
        """Return a rule for each winner, and for each repaired task that has neither that nor an existing rule."""
        rules, kept = {found.task: _winning_rule(found) for found in winners}, self._kept(winners)
        bare = [t for t in self.repaired if t not in rules and not all(m.id in kept for m in t.members)]
        return [*rules.items(), *((task, _repair_rule(task)) for task in bare)]


def repair_spec(tasks: Sequence[Task]) -> str | None:
    """Return the smallest spec with which the model compiles correctly."""
    return emit_rules([_repair_rule(task) for task in tasks], {})


def emit_rules(rules: Sequence[TunedRule], header: Mapping[str, str]) -> str | None:
    """Print the rules, if there are any. The narrower go first: those for a whole dispatch, or for fewer sizes."""

    def order(rule: TunedRule) -> tuple[bool, int]:
        wider = sum(other.matcher.covers(rule.matcher) for other in rules) if rule.dispatch.export else 0
        return not rule.matcher.dispatch, -wider

    return emit_spec(sorted(rules, key=order), header) if rules else None


def keeping_rules(
    rules: Sequence[TunedRule], dispatches: Sequence[Dispatch], chip: Chip, kept: Mapping[str, Config]
) -> list[TunedRule]:
    """Return rules that keep the config of each specialized kernel on which a rule for more sizes would land.

    A matcher can ask that a kernel's sizes are within a range, but not that they go beyond one. `kept` has the configs
    of old rules, and `DEFAULT` where one is left out, since a wider one of those could then take its place.
    """
    if not any(dispatch.export for dispatch in dispatches):
        return []
    ruled = {rule.matcher for rule in rules}
    return [
        TunedRule(own, matcher, kept.get(own.id, DEFAULT), f"{own.name}: {_KEEPING_NOTE}")
        for matcher, (own, *_) in match_dispatches(dispatches, chip)[0].items()
        if matcher not in ruled
        if any(other.covers(matcher) for other in ruled) or (kept.get(own.id) == DEFAULT and _has_range(own))
        if kept.get(own.id, DEFAULT) != DEFAULT or not takes_wider_rule(own, chip)
    ]


def _has_range(dispatch: Dispatch) -> bool:
    return bool(dispatch.ranges or dispatch.assumptions)


def takes_wider_rule(dispatch: Dispatch, chip: Chip) -> bool:
    """Whether it is a specialized kernel whose default is known to be wrong, and so is not to be kept."""
    return _has_range(dispatch) and is_miscompiled(dispatch, chip, dispatch.default)


def _repair_rule(task: Task) -> TunedRule:
    assert task.repair is not None
    return task.rule(task.repair, f"{task.representative.name}: {REPAIR_NOTE}")


def _winning_rule(found: Confirmation) -> TunedRule:
    assert found.winner is not None
    members = found.task.members
    times = " -> ".join(f"{run.times_us[members[0].id]:.1f} us" for run in (found.default, found.winner))
    comment = f"{first_and_count(members)}: {times}, {counted(sum(m.calls for m in members), 'call')}"
    comment += f", at {' and '.join(sizes)}" if (sizes := found.task.sizes) else ""
    return found.task.rule(found.winner.config, f"{comment}; {REPAIR_NOTE}" if found.task.repair else comment)
