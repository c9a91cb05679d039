"""Which rules go into the spec: the winners, and those of the old specs that still earn their place."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specmgr import __version__
from specmgr.compiler import COMPILER_VERSION
from specmgr.files import Source
from specmgr.records import DEFAULT, Config, Dispatch, Rule
from specmgr.specs.emit import emit_spec, symbol
from specmgr.tuning.finals import Final
from specmgr.tuning.incumbents import REPAIR_NOTE, Incumbent, RuleName, link_after
from specmgr.tuning.plan import Group
from specmgr.tuning.workshop import Workshop


@dataclass(frozen=True)
class Lineup:
    shop: Workshop
    finals: Sequence[Final]
    specs: Sequence[Source]
    incumbents: Mapping[str, Incumbent]
    repaired: Sequence[Group] = ()
    """The groups whose default is wrong, which therefore always get a rule."""

    @property
    def winners(self) -> list[Final]:
        return [final for final in self.finals if final.winner]

    def spec(self, winners: Sequence[Final]) -> str | None:
        shop = self.shop
        header = [
            f"Tuning spec by specmgr {__version__}",
            f"compiler: {COMPILER_VERSION}",
            f"target: {shop.target.name}",
            f"device: {shop.device.product if shop.device else 'none'}",
            f"date: {datetime.date.today().isoformat()}",
        ]
        new = _emit([*map(_rule, winners), *map(_repair_rule, self._unruled(winners))], header)
        return (
            shop.compiler.call(link_after, new, self.specs, set(self.left_out(winners)))
            if self.specs
            else new
        )

    def expected(self, winners: Sequence[Final]) -> list[tuple[Dispatch, Config]]:
        """The config that the spec should give each dispatch."""
        left_out = self.left_out(winners)
        configs = {
            name: old.candidate.config for name, old in self.incumbents.items() if old.rule not in left_out
        }
        configs |= {m.name: _config(final) for final in winners for m in final.group.members}
        configs |= {
            m.name: group.repair for group in self._unruled(winners) if group.repair for m in group.members
        }
        # A later rule of the old specs may take the place of one that is left out.
        unknown = self.incumbents.keys() - configs.keys()
        dispatches = self.shop.program.dispatches
        return [(d, configs.get(d.name, DEFAULT)) for d in dispatches if d.ops and d.name not in unknown]

    def left_out(self, winners: Sequence[Final]) -> dict[RuleName, str]:
        """An old rule goes if it fails anywhere, or if it is of no more use to any dispatch of this model."""
        finals = {member.name: final for final in self.finals for member in final.group.members}
        renewed = {f"match_{symbol(final.group.lead.name)}" for final in winners}
        fates = {}
        for rule in dict.fromkeys(old.rule for old in self.incumbents.values()):
            raced = [finals.get(name) for name, old in self.incumbents.items() if old.rule == rule]
            beaten = [final.incumbent for final in raced if final and final.incumbent_is_beaten]
            useless = all(final and (final.incumbent_is_beaten or final in winners) for final in raced)
            failure = next((old.failure for old in beaten if old and old.failure), None)
            if failure and failure.status == "wrong_result" and self._may_be_right(rule):
                continue
            if failure:
                fates[rule] = f"is left out: it ends in {failure.status}"
            elif useless and beaten:
                fates[rule] = "is left out: the default now beats it"
            elif useless and rule[1] in renewed:
                fates[rule] = "is replaced by a faster one"
        return {rule: f"the rule @{rule[1]} of {rule[0]} {fate}" for rule, fate in fates.items()}

    def _may_be_right(self, rule: RuleName) -> bool:
        """An old repair that disagrees with a default which this run has not repaired is not the one to blame."""
        repaired = {member.name for group in self.repaired for member in group.members}
        return any(
            old.rule == rule and old.is_repair and name not in repaired
            for name, old in self.incumbents.items()
        )

    def _unruled(self, winners: Sequence[Final]) -> list[Group]:
        """The repaired groups that have neither a winner nor a rule of the old specs."""
        left_out, won = self.left_out(winners), [final.group for final in winners]
        kept = {name for name, old in self.incumbents.items() if old.rule not in left_out}
        return [g for g in self.repaired if g not in won and not all(m.name in kept for m in g.members)]


def repair_spec(groups: Sequence[Group]) -> str | None:
    """The least that it takes to compile the model correctly."""
    return _emit([_repair_rule(group) for group in groups])


def _emit(rules: Sequence[Rule], header: Sequence[str] = ()) -> str | None:
    """A rule for a whole dispatch is the narrower one, so it goes first."""
    return (
        emit_spec(sorted(rules, key=lambda rule: not rule.matcher.whole_dispatch), header) if rules else None
    )


def _repair_rule(group: Group) -> Rule:
    assert group.repair is not None
    return group.rule(group.repair, f"{group.lead.name}: {REPAIR_NOTE}")


def _config(final: Final) -> Config:
    assert final.winner is not None
    return final.winner.configs[final.group.lead.name]


def _rule(final: Final) -> Rule:
    assert final.winner is not None
    lead, members = final.group.lead, final.group.members
    before_us, after_us = final.default.times_us[lead.name], final.winner.times_us[lead.name]
    others = f" and {len(members) - 1} more" if len(members) > 1 else ""
    calls = sum(member.calls for member in members)
    comment = (
        f"{lead.name}{others}: {before_us:.1f} us -> {after_us:.1f} us, {calls} call{'s' * (calls != 1)}"
    )
    return final.group.rule(_config(final), f"{comment}; {REPAIR_NOTE}" if final.group.repair else comment)
