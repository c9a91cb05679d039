"""Select the rules of the spec: the winners, the repairs, and the existing rules that are still of use."""

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import counted
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, Config, Dispatch, failure_phrase
from specmgr.generators import replaces_code
from specmgr.generators.base import TunedRule
from specmgr.generators.rules import ExistingRule, ExistingRules, emit_spec
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Chip
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import Expected
from specmgr.specs.build import Build
from specmgr.specs.link import RuleName, rule_words
from specmgr.specs.lint.static import options_field
from specmgr.specs.spec import RuleNote
from specmgr.tuning.confirm import Confirmation
from specmgr.tuning.plan import Matched, match_dispatches
from specmgr.tuning.task import Task, first_and_count

_KEEPING_NOTE = "this keeps a later rule, which is for other sizes, off this kernel"


@dataclass(frozen=True)
class RuleSelection:
    """Writes the spec for any subset of the winners, so that validation can leave some out."""

    context: TuneContext
    build: Build
    """The options that the rules are for."""
    confirmations: Sequence[Confirmation]
    specs: Sequence[Source]
    existing: ExistingRules
    repaired: Sequence[Task] = ()
    """The tasks whose default is wrong, which therefore always get a rule."""

    @property
    def winners(self) -> list[Confirmation]:
        return [confirmation for confirmation in self.confirmations if confirmation.winner]

    @property
    def dispatches(self) -> Sequence[Dispatch]:
        return self.context.lower(self.build).lowering.dispatches

    def spec(self, winners: Sequence[Confirmation]) -> str | None:
        context = self.context
        rules = [rule for _, rule in self._new_rules(winners)]
        kept = {key: old.candidate.config for key, old in self._kept(winners).items()}
        kept |= dict.fromkeys(self.existing.keys() - kept.keys() if kept else (), DEFAULT)
        header = spec_header(context, self.build, context.product or "none")
        new = emit_rules(rules, self.dispatches, context.chip, header, kept)
        return (
            context.lower(self.build).link(new, self.specs, set(self.left_out(winners)))
            if self.specs
            else new
        )

    def expected(self, winners: Sequence[Confirmation]) -> Expected:
        """Return the config that the spec should give each dispatch."""
        configs = {key: old.candidate.config for key, old in self._kept(winners).items()}
        configs |= {m.id: rule.config for task, rule in self._new_rules(winners) for m in task.members}
        # A later rule of the old specs may take the place of one that is left out.
        known = [d for d in self.dispatches if d.id in configs or d.id not in self.existing]
        return expected_configs(known, self.context.chip, configs)

    def left_out(self, winners: Sequence[Confirmation]) -> dict[RuleName, str | None]:
        """Return the existing rules that fail anywhere, or that no dispatch of this model gains from.

        Each comes with a warning, or with None if a faster rule of the same name takes its place.
        """
        by_id = {member.id: found for found in self.confirmations for member in found.task.members}
        renewed = {
            replace(found.task.rule(DEFAULT), dispatch=member).name
            for found in winners
            for member in found.task.members
        }
        repaired = {member.id for task in self.repaired for member in task.members}
        reasons: dict[RuleName, str | None] = {}
        for name in dict.fromkeys(old.name for old in self.existing.values()):
            uses = {key: old for key, old in self.existing.items() if old.name == name}
            raced = [by_id.get(key) for key in uses]
            fate = "is replaced" if all(found in winners for found in raced) else "is left out"
            subject = f"{rule_words(name)} {fate}"
            beaten = [found.existing for found in raced if found and found.default_beats_existing]
            useless = all(found and (found.default_beats_existing or found in winners) for found in raced)
            failure = next((old.failure for old in beaten if old and old.failure), None)
            # An old repair is expected to disagree with a default that this run has not repaired, and may be slower.
            may_be_right = any(old.is_repair and key not in repaired for key, old in uses.items())
            if failure:
                if not (failure.status in ("wrong_result", "regresses") and may_be_right):
                    is_slow = failure.status == "regresses"
                    reasons[name] = (
                        f"{subject}: {failure.message if is_slow else f'it {failure_phrase(failure.status)}'}"
                    )
            elif useless and beaten:
                reasons[name] = f"{subject}: the default now beats it"
            elif useless and not renewed.isdisjoint([name[1], re.sub(r"_\d+$", "", name[1])]):
                reasons[name] = None
        return reasons

    def lacks_a_repair(self, earlier: Build) -> bool:
        """Whether an earlier build with these options leaves a wrong default, which the whole model need not show."""
        members = (member for task in self.repaired for member in task.members)
        kept = self._kept([])
        return earlier.untuned == self.build and any(member.id not in kept for member in members)

    def loses_at_a_size(self, earlier: Build) -> bool:
        """Whether an earlier build has a rule that is left out for being slower than the default at some size."""
        left_out = self.left_out(self.winners)
        slow = (
            self.existing.get(found.existing.failure.dispatch)
            for found in self.confirmations
            if found.existing and found.existing.failure and found.existing.failure.status == "regresses"
        )
        return earlier.untuned == self.build.untuned and any(old and old.name in left_out for old in slow)

    def _kept(self, winners: Sequence[Confirmation]) -> dict[str, ExistingRule]:
        left_out = self.left_out(winners)
        return {key: old for key, old in self.existing.items() if old.name not in left_out}

    def _new_rules(self, winners: Sequence[Confirmation]) -> list[tuple[Task, TunedRule]]:
        """Return a rule for each winner, and for each repaired task that has neither that nor an existing rule."""
        rules, kept = {found.task: _winning_rule(found) for found in winners}, self._kept(winners)
        bare = [t for t in self.repaired if t not in rules and not all(m.id in kept for m in t.members)]
        return [
            *rules.items(),
            *((task, task.rule(task.baseline.config, task.representative.name)) for task in bare),
        ]


def spec_header(context: TuneContext, build: Build, device: str) -> dict[str, str]:
    cpu = {"cpu": context.chip.arch} if context.target.backend == "cpu" else {}
    options = options_field(build.naming({stage: stage.suffix.lstrip(".") for stage in build.specs}))
    where = {"compiler": COMPILER_VERSION, "target": context.target.name, **cpu, "device": device}
    return where | {"options": options, "date": datetime.date.today().isoformat()}


def with_configs(
    context: TuneContext, build: Build, matched: Matched, config_of: Callable[[Dispatch], Config]
) -> tuple[Build, Expected]:
    """Give a build a spec that is only for comparing it with others, and return the configs that this sets."""
    rules, expected = list[TunedRule](), list[tuple[Dispatch, Config]]()
    for matcher, members in matched.items():
        configs = {member.id: config_of(member) for member in members}
        kernels = [member for member in members if replaces_code(configs[member.id])]
        rules += (TunedRule(member, matcher, configs[member.id]) for member in kernels)
        expected += ((member, configs[member.id]) for member in kernels)
        others = [member for member in members if member not in kernels]
        if config := next((configs[own.id] for own in others if configs[own.id] != DEFAULT), None):
            rules.append(TunedRule(others[0], matcher, config))
            expected += ((member, config) for member in others)
    dispatches = (
        context.lower(build).lowering.dispatches if any(rule.dispatch.export for rule in rules) else ()
    )
    return build.with_spec(emit_rules(rules, dispatches, context.chip)), expected


def expected_configs(dispatches: Sequence[Dispatch], chip: Chip, configs: Mapping[str, Config]) -> Expected:
    """Return what each dispatch should get from a spec with these configs, by their ids, where that is certain."""
    known = (d for d in dispatches if d.ops and (d.id in configs or not _takes_wider_rule(d, chip)))
    return [(dispatch, configs.get(dispatch.id, DEFAULT)) for dispatch in known]


def emit_rules(
    rules: Sequence[TunedRule],
    dispatches: Sequence[Dispatch],
    chip: Chip,
    header: Mapping[str, str] | None = None,
    kept: Mapping[str, Config] | None = None,
) -> str | None:
    """Print the rules, if there are any. The narrower go first: those for a whole dispatch, or for fewer sizes."""
    rules = [*rules, *_keeping_rules(rules, dispatches, chip, kept or {})]

    def order(rule: TunedRule) -> tuple[bool, int]:
        wider = sum(other.matcher.covers(rule.matcher) for other in rules) if rule.dispatch.export else 0
        return not rule.matcher.dispatch, -wider

    return emit_spec(sorted(rules, key=order), header) if rules else None


def _keeping_rules(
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
        TunedRule(own, matcher, kept.get(own.id, DEFAULT), RuleNote(f"{own.name}: {_KEEPING_NOTE}"))
        for matcher, (own, *_) in match_dispatches(dispatches, chip)[0].items()
        if matcher not in ruled
        if any(other.covers(matcher) for other in ruled) or (kept.get(own.id) == DEFAULT and _has_range(own))
        if kept.get(own.id, DEFAULT) != DEFAULT or not _takes_wider_rule(own, chip)
    ]


def _has_range(dispatch: Dispatch) -> bool:
    return bool(dispatch.ranges or dispatch.assumptions)


def _takes_wider_rule(dispatch: Dispatch, chip: Chip) -> bool:
    """Whether it is a specialized kernel whose default is known to be wrong, and so is not to be kept."""
    return _has_range(dispatch) and is_miscompiled(dispatch, chip, dispatch.default)


def gain_comment(members: Sequence[Dispatch], default_us: float, tuned_us: float) -> str:
    """Say which dispatches a rule is for, and what it gains on the first."""
    calls = counted(sum(member.calls for member in members), "call")
    sizes = dict.fromkeys(use.at for member in members if member.workload for use in member.sizes)
    at = f", at {' and '.join(sizes)}" if sizes else ""
    return f"{first_and_count(members)}: {default_us:.1f} us -> {tuned_us:.1f} us, {calls}{at}"


def _winning_rule(found: Confirmation) -> TunedRule:
    assert found.winner is not None
    task, key = found.task, found.task.representative.id
    comment = gain_comment(task.members, found.default.times_us[key], found.winner.times_us[key])
    return task.rule(found.winner.config, comment)
