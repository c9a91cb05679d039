"""Decide what to tune: dispatches that one rule would match form a group, and the rest get a reason."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.errors import InputError
from specmgr.records import DEFAULT, Candidate, Config, Dispatch, Matcher, Rule
from specmgr.spaces import build_space, op_matcher, why_no_space
from specmgr.spaces.matching import whole_dispatch
from specmgr.spaces.miscompiles import is_miscompiled, stand_in
from specmgr.spaces.space import Space
from specmgr.specs.emit import emit_spec
from specmgr.target import Chip


@dataclass(frozen=True, eq=False)
class Group:
    members: tuple[Dispatch, ...]
    """The one that is launched most comes first. It leads the search."""
    matcher: Matcher
    space: Space
    stand_in: Config | None = None
    """What should take the default's place, where that is of a kind that is known to give wrong results."""
    repair: Config | None = None
    """The config that takes the default's place. See `Dispatch.repair`."""
    searched: bool = True
    """A group that `--only` leaves out is not searched, but a wrong default is repaired all the same."""

    @property
    def lead(self) -> Dispatch:
        return self.members[0]

    @property
    def runnable(self) -> list[Dispatch]:
        return [member for member in self.members if member.launches]

    def rule(self, config: Config, comment: str = "") -> Rule:
        return Rule(self.lead.name, self.matcher, config, self.lead.root or 0, comment)

    def repaired(self, config: Config) -> "Group":
        spec = emit_spec([self.rule(config)])
        return replace(
            self,
            members=tuple(replace(m, repair=spec) for m in self.members),
            stand_in=None,
            repair=config,
        )

    def candidate(self, member: Dispatch, config: Config) -> Candidate:
        return Candidate(member, config, None if config == DEFAULT else emit_spec([self.rule(config)]))


@dataclass(frozen=True)
class Plan:
    groups: tuple[Group, ...]
    skipped: Mapping[str, str]
    """The reason for each dispatch that is in no group."""


def make_plan(dispatches: Sequence[Dispatch], chip: Chip, only: Sequence[str], flush_denormals: bool) -> Plan:
    for pattern in only:
        if not any(is_selected(dispatch, [pattern]) for dispatch in dispatches):
            raise InputError(f"--only '{pattern}' matches no dispatch's name or kind; --dry-run lists them")
    # An op's own matcher will not do if it would also land on an op that is not a root, or not yet rewritten.
    bystanders = {op_matcher(op) for d in dispatches for index, op in enumerate(d.ops) if index != d.root}
    bystanders |= {op_matcher(op) for d in dispatches if d.rewrite for op in d.rewrite.before}
    # Nor will it if only some of its dispatches transpose the result, since those need other tiles.
    transposing = {op_matcher(d.op) for d in dispatches if _transposes_result(d)}
    bystanders |= transposing & {op_matcher(d.op) for d in dispatches if not _transposes_result(d)}
    skipped: dict[str, str] = {}
    matched: dict[Matcher, list[Dispatch]] = defaultdict(list)
    for dispatch in dispatches:
        if reason := dispatch.obstacle or why_no_space(dispatch, chip):
            skipped[dispatch.name] = reason
        else:
            matcher = None if dispatch.rewrite or dispatch.microkernel else op_matcher(dispatch.op)
            matched[whole_dispatch(dispatch) if matcher is None or matcher in bystanders else matcher].append(
                dispatch
            )

    groups = []
    for matcher, members in matched.items():
        members.sort(key=lambda member: (not member.launches, -member.calls))
        lead = members[0]
        selected = any(is_selected(member, only) for member in members)
        distrusted = any(is_miscompiled(member, chip, member.default) for member in members)
        if not lead.launches:
            reason = "its sizes depend on the model's data"
        elif not lead.calls:
            reason = "it runs only when the model loads, or in another function"
        elif not (selected or distrusted):
            reason = "--only leaves it out"
        elif not (space := build_space(lead, chip, flush_denormals)).tilings:
            reason = "no config but the default fits it"
        else:
            replacement = stand_in(lead, space) if distrusted else None
            groups.append(Group(tuple(members), matcher, space, replacement, searched=selected))
            continue
        skipped |= {member.name: reason for member in members}
    return Plan(tuple(groups), skipped)


def _transposes_result(dispatch: Dispatch) -> bool:
    return any(
        sorted(operand.loops) == sorted(op.operands[-1].loops)
        and operand.loops[-1:] != op.operands[-1].loops[-1:]
        for op in dispatch.ops[(dispatch.root or 0) + 1 :]
        for operand in op.operands
    )


def is_selected(dispatch: Dispatch, only: Sequence[str]) -> bool:
    return not only or any(glob == dispatch.kind or fnmatch.fnmatchcase(dispatch.name, glob) for glob in only)
