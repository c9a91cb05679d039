"""The rules of the specs that a run starts from. These functions run in a compiler's worker."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.compiler import Compiler, symbol_name
from specmgr.dispatch.executables import launched_function
from specmgr.dispatch.ops import applied_config
from specmgr.files import Source
from specmgr.records import DEFAULT, Candidate, Dispatch
from specmgr.spaces.configs import read_knobs
from specmgr.specs import trace
from specmgr.specs.linker import link_sources
from specmgr.specs.read import read_spec
from specmgr.tuning.plan import Group, Plan

REPAIR_NOTE = "keep this rule, since IREE's own config is wrong or does not compile"
"""It ends the comment above the rule of a repaired dispatch."""

_REPAIR_RULE = re.compile(rf"{REPAIR_NOTE}\n[^@]*@(\w+)")

RuleName = tuple[str, str]
"""A spec's file, and a rule in it."""


@dataclass(frozen=True)
class Incumbent:
    rule: RuleName
    candidate: Candidate
    is_repair: bool = False
    """Whether its rule was written because the default is wrong."""


def find_incumbents(
    compiler: Compiler, dispatches: Sequence[Dispatch], specs: Sequence[Source]
) -> Mapping[str, Incumbent]:
    """For each dispatch that one of the specs configures, say which rule does so, and how."""
    linked = link_sources(compiler, specs).text
    parsed = [read_spec(compiler, source) for source in specs]
    repairs = {
        name for source in specs for name in _REPAIR_RULE.findall(source.read().decode(errors="replace"))
    }
    found = {}
    for dispatch in dispatches:
        if not dispatch.ops:
            continue
        module = compiler.parse(Source("<lowered>", dispatch.module))
        choices = {choice.dispatch: choice for choice, _ in trace.configure_with(compiler, module, parsed)}
        function = launched_function(module, dispatch.name, dispatch.workload)
        choice, config = choices[symbol_name(function)], applied_config(function)
        if choice.chosen_by == "rule" and config != DEFAULT:
            config = replace(config, knobs=read_knobs(config.compilation_info))
            found[dispatch.name] = Incumbent(
                (choice.spec or "", choice.rule or ""),
                Candidate(dispatch, config, linked),
                choice.rule in repairs,
            )
    return found


def with_old_repairs(plan: Plan, incumbents: Mapping[str, Incumbent]) -> Plan:
    """Distrust each default that an earlier run has repaired, or that run's rule would seem to be the wrong one."""

    def distrusting(group: Group) -> Group:
        old = incumbents.get(group.lead.name)
        return (
            replace(group, stand_in=group.stand_in or old.candidate.config)
            if old and old.is_repair
            else group
        )

    return replace(plan, groups=tuple(map(distrusting, plan.groups)))


def link_after(
    compiler: Compiler, new: str | None, specs: Sequence[Source], leave_out: Collection[RuleName]
) -> str | None:
    """Link the new rules ahead of the old ones. None means that no rule is left."""
    sources = [*([Source("<tuned>", new.encode())] if new else []), *specs]
    linked = link_sources(compiler, sources, leave_out)
    return linked.text if linked.rules else None
