"""Decide what to tune: dispatches that one rule would match form a task, and the rest get a reason."""

import enum
import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import InputError, printable
from specmgr.core.records import TRITON, Dispatch
from specmgr.generators import GENERATORS, why_untunable
from specmgr.generators.base import Generator
from specmgr.generators.triton import template_names
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.target import Chip
from specmgr.options import Options
from specmgr.results import short_name
from specmgr.search.space import KnobFilter, Space
from specmgr.specs.matcher import DispatchSignature, Matcher
from specmgr.tuning.baseline import with_known_repair
from specmgr.tuning.task import Task

Matched = Mapping[Matcher, Sequence[Dispatch]]
"""The dispatches that each matcher takes, with the representative first."""


class Skip(enum.StrEnum):
    """Why a dispatch that could have a rule is in no task."""

    NOT_SELECTED = "none of the sizes selects this kernel"
    SIZED_BY_DATA = "its sizes depend on the model's data"
    NOT_IN_A_RUN = "it runs only when the model loads, or in another function or branch"
    BY_ONLY = "--only leaves it out"
    NO_CONFIG = "no config but the default fits it"
    BY_KNOB = "--knob leaves it no config but the default"


@dataclass(frozen=True)
class Plan:
    """The tasks of a run, and the dispatches that it skips."""

    tasks: tuple[Task, ...]
    skipped: Mapping[str, str]
    """The reason for each dispatch that is in no task, by its id."""
    repairs: tuple[Task, ...] = ()
    """Skipped dispatches whose default is known to be wrong. They get a rule, although they cannot be timed."""

    @property
    def matched(self) -> Matched:
        return {task.matcher: task.members for task in (*self.tasks, *self.repairs)}


def make_plan(dispatches: Sequence[Dispatch], chip: Chip, options: Options | None = None) -> Plan:
    options = options or Options()
    for pattern in options.only:
        if not any(_is_selected(dispatch, [pattern]) for dispatch in dispatches):
            raise InputError(f"--only '{pattern}' matches no dispatch's name or kind; --dry-run lists them")
    matched, unmatched = match_dispatches(dispatches, chip)
    plan = plan_tasks(matched, chip, options)
    return replace(plan, skipped={**unmatched, **plan.skipped})


def check_knobs(dispatches: Sequence[Dispatch], chip: Chip, options: Options) -> None:
    """Refuse a `--knob` that would narrow nothing, or leave nothing."""
    if knobs := KnobFilter(options.knobs):
        tasks = make_plan(dispatches, chip, replace(options, knobs=())).tasks
        knobs.check([space for task in tasks if task.searched for space in task.spaces.values()])


def match_dispatches(dispatches: Sequence[Dispatch], chip: Chip) -> tuple[Matched, dict[str, str]]:
    """Give each dispatch of one lowering a matcher. Also return why, by its id, for each that can have no rule."""
    # An op's own matcher will not do if it would also land on an op that is not a root, or not yet rewritten.
    ambiguous = {Matcher.for_op(op) for d in dispatches for index, op in enumerate(d.ops) if index != d.root}
    ambiguous |= {Matcher.for_op(op) for d in dispatches if d.rewrite for op in d.rewrite.before}
    # Nor will it if only some of its dispatches transpose the result, since those need other tiles.
    transposing = {Matcher.for_op(d.op) for d in dispatches if _transposes_result(d)}
    ambiguous |= transposing & {Matcher.for_op(d.op) for d in dispatches if not _transposes_result(d)}
    # Nor if different templates fit them, since a kernel that wins has to be written for all members of a task.
    ambiguous |= _with_unlike_templates(dispatches)
    skipped: dict[str, str] = {}
    matched: dict[Matcher, list[Dispatch]] = defaultdict(list)
    for dispatch in dispatches:
        if reason := why_untunable(dispatch, chip):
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


def plan_tasks(matched: Matched, chip: Chip, options: Options) -> Plan:
    tasks, repairs, skipped = [], [], dict[str, str]()
    for matcher, members in matched.items():
        representative = members[0]
        selected = any(_is_selected(member, options.only) for member in members)
        distrusted = any(is_miscompiled(member, chip, member.default) for member in members)
        if representative.export and not representative.calls:
            reason = Skip.NOT_SELECTED
        elif not representative.launches:
            reason = Skip.SIZED_BY_DATA
        elif not representative.calls:
            reason = Skip.NOT_IN_A_RUN
        elif not (selected or distrusted):
            reason = Skip.BY_ONLY
        elif not (whole := _spaces(members, chip, options)):
            reason = Skip.NO_CONFIG
        else:
            narrowed = {name: KnobFilter(options.knobs).narrow(space) for name, space in whole.items()}
            if spaces := {name: space for name, space in narrowed.items() if space.tilings}:
                tasks.append(Task(tuple(members), matcher, spaces, searched=selected))
                continue
            if distrusted:  # A wrong default needs a repair, even where --knob leaves nothing to search.
                spaces = {name: replace(whole[name], allows=own.allows) for name, own in narrowed.items()}
                tasks.append(Task(tuple(members), matcher, spaces, searched=False))
                continue
            reason = Skip.BY_KNOB
        skipped |= {member.id: reason for member in members}
        if distrusted and (spaces := _spaces(members, chip, options)):
            repairs.append(with_known_repair(Task(tuple(members), matcher, spaces, searched=False), chip))
    return Plan(tuple(tasks), skipped, tuple(repairs))


def gets_kernel(dispatch: Dispatch, chip: Chip, options: Options) -> bool:
    """Whether a plan with these options would search for a generated kernel for a dispatch."""
    matched, _ = match_dispatches([dispatch], chip)
    return any(task.gets_kernels for task in plan_tasks(matched, chip, options).tasks)


def _spaces(members: Sequence[Dispatch], chip: Chip, options: Options) -> dict[str, Space]:
    def is_willing(generator: Generator) -> bool:
        if not generator.replaces_code:
            return not generator.refusal(members[0], chip)
        # Each member gets code of its own, so each has to be run.
        return all(member.is_launched and not generator.refusal(member, chip) for member in members)

    allowed = (generator for name, generator in GENERATORS.items() if options.triton or name != TRITON)
    spaces = {
        one.name: one.space(members[0], chip, options.flush_denormals) for one in filter(is_willing, allowed)
    }
    return {name: space for name, space in spaces.items() if space.tilings}


def _with_unlike_templates(dispatches: Sequence[Dispatch]) -> set[Matcher | None]:
    """Finding the templates is slow, so a dispatch that has its matcher to itself is passed over."""
    sharing: dict[Matcher | None, list[Dispatch]] = defaultdict(list)
    for dispatch in dispatches:
        sharing[Matcher.for_op(dispatch.op)].append(dispatch)
    shared = {matcher: members for matcher, members in sharing.items() if matcher and len(members) > 1}
    return {matcher for matcher, members in shared.items() if len(set(map(template_names, members))) > 1}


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
