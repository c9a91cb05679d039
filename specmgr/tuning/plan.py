"""Decide what to tune: dispatches that one rule would match form a task, and the rest get a reason."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import InputError, printable
from specmgr.core.records import Dispatch
from specmgr.generators.iree import build_space, replacement_for, why_no_space
from specmgr.generators.rules import ExistingRules
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.target import Chip
from specmgr.options import Options
from specmgr.results import short_name
from specmgr.search.space import KnobFilter
from specmgr.specs.matcher import DispatchSignature, Matcher
from specmgr.tuning.task import Task

NOT_IN_A_RUN = "it runs only when the model loads, or in another function"
LEFT_OUT_BY_ONLY = "--only leaves it out"
LEFT_OUT_BY_KNOB = "--knob leaves it no config but the default"

Matched = Mapping[Matcher, Sequence[Dispatch]]
"""The dispatches that each matcher takes, with the representative first."""


@dataclass(frozen=True)
class Plan:
    """The tasks of a run, and the dispatches that it skips."""

    tasks: tuple[Task, ...]
    skipped: Mapping[str, str]
    """The reason for each dispatch that is in no task, by its id."""

    def with_old_repairs(self, existing: ExistingRules) -> "Plan":
        """Distrust each default that an earlier run repaired, or that run's rule would seem to be the wrong one."""
        repairs = {key: rule.candidate.config for key, rule in existing.items() if rule.is_repair}
        tasks = (
            replace(t, suggested_repair=t.suggested_repair or repairs.get(t.representative.id))
            for t in self.tasks
        )
        return replace(self, tasks=tuple(tasks))


def make_plan(
    dispatches: Sequence[Dispatch],
    chip: Chip,
    only: Sequence[str],
    flush_denormals: bool,
    knobs: Sequence[str] = (),
) -> Plan:
    for pattern in only:
        if not any(_is_selected(dispatch, [pattern]) for dispatch in dispatches):
            raise InputError(f"--only '{pattern}' matches no dispatch's name or kind; --dry-run lists them")
    matched, unmatched = match_dispatches(dispatches, chip)
    plan = plan_tasks(matched, chip, only, flush_denormals, knobs)
    return Plan(plan.tasks, {**unmatched, **plan.skipped})


def check_knobs(dispatches: Sequence[Dispatch], chip: Chip, options: Options) -> None:
    """Refuse a `--knob` that would narrow nothing, or leave nothing."""
    if knobs := KnobFilter(options.knobs):
        tasks = make_plan(dispatches, chip, options.only, options.flush_denormals).tasks
        knobs.check([task.space for task in tasks if task.searched])


def match_dispatches(dispatches: Sequence[Dispatch], chip: Chip) -> tuple[Matched, dict[str, str]]:
    """Give each dispatch of one lowering a matcher. Also return why, by its id, for each that can have no rule."""
    # An op's own matcher will not do if it would also land on an op that is not a root, or not yet rewritten.
    ambiguous = {Matcher.for_op(op) for d in dispatches for index, op in enumerate(d.ops) if index != d.root}
    ambiguous |= {Matcher.for_op(op) for d in dispatches if d.rewrite for op in d.rewrite.before}
    # Nor will it if only some of its dispatches transpose the result, since those need other tiles.
    transposing = {Matcher.for_op(d.op) for d in dispatches if _transposes_result(d)}
    ambiguous |= transposing & {Matcher.for_op(d.op) for d in dispatches if not _transposes_result(d)}
    skipped: dict[str, str] = {}
    matched: dict[Matcher, list[Dispatch]] = defaultdict(list)
    for dispatch in dispatches:
        if reason := dispatch.skip_reason or why_no_space(dispatch, chip):
            skipped[dispatch.id] = reason
        else:
            matcher = None if dispatch.rewrite or dispatch.microkernel else Matcher.for_op(dispatch.op)
            if matcher is None or matcher in ambiguous:
                matcher = Matcher(dispatch=DispatchSignature.of(dispatch))
            ranges = {(operand, dimension): sizes for operand, dimension, sizes in dispatch.ranges}
            matched[replace(matcher, ranges=ranges, assumptions=dispatch.assumptions)].append(dispatch)
    for members in matched.values():
        members.sort(key=lambda member: (not member.launches, -member.mean_calls))
    return matched, skipped


def plan_tasks(
    matched: Matched, chip: Chip, only: Sequence[str], flush_denormals: bool, knobs: Sequence[str] = ()
) -> Plan:
    tasks, skipped = [], dict[str, str]()
    for matcher, members in matched.items():
        representative = members[0]
        selected = any(_is_selected(member, only) for member in members)
        distrusted = any(is_miscompiled(member, chip, member.default) for member in members)
        if representative.export and not representative.calls:
            reason = "none of the sizes selects this kernel"
        elif not representative.launches:
            reason = "its sizes depend on the model's data"
        elif not representative.calls:
            reason = NOT_IN_A_RUN
        elif not (selected or distrusted):
            reason = LEFT_OUT_BY_ONLY
        elif not (space := build_space(representative, chip, flush_denormals)).tilings:
            reason = "no config but the default fits it"
        elif not ((narrowed := KnobFilter(knobs).narrow(space)).tilings or distrusted):
            reason = LEFT_OUT_BY_KNOB
        else:
            replacement = replacement_for(representative, space) if distrusted else None
            # A wrong default needs a repair, even where --knob leaves nothing to search.
            selected &= bool(narrowed.tilings)
            space = narrowed if narrowed.tilings else replace(space, allows=narrowed.allows)
            tasks.append(Task(tuple(members), matcher, space, replacement, searched=selected))
            continue
        skipped |= {member.id: reason for member in members}
    return Plan(tuple(tasks), skipped)


def _transposes_result(dispatch: Dispatch) -> bool:
    return any(
        sorted(operand.loops) == sorted(op.operands[-1].loops)
        and operand.loops[-1:] != op.operands[-1].loops[-1:]
        for op in dispatch.ops[(dispatch.root or 0) + 1 :]
        for operand in op.operands
    )


def _is_selected(dispatch: Dispatch, only: Sequence[str]) -> bool:
    """Whether `--only` gives its kind, or a pattern for its name in full or as a table prints it."""
    own = filter(None, (dispatch.name, dispatch.export))
    names = {spelling for name in own for spelling in (name, printable(name), printable(short_name(name)))}
    matches = (glob in {dispatch.kind, *names} or fnmatch.filter(names, glob) for glob in only)
    return not only or any(matches)
