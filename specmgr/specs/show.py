"""The `show` command: what each rule of some specs matches, sets and gained."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.compiler.mlir import top_level_ops
from specmgr.compiler.session import Compiler
from specmgr.files import Source, StrPath
from specmgr.op_records import Kind
from specmgr.specs.analysis import analyze
from specmgr.specs.flags_file import unpack_flags_files
from specmgr.specs.matcher import Matcher
from specmgr.specs.matcher_text import describe_matcher
from specmgr.specs.read import read_spec
from specmgr.specs.rule_settings import rule_settings, short_config
from specmgr.specs.rule_targets import take_targets, with_empty_guards
from specmgr.specs.spec import Rule, Spec
from specmgr.specs.tuned_rules import REPAIR_NOTE
from specmgr.worker import Worker

_TIME = r"(\d+(?:\.\d+)?) ?(us|ms|s)\b"
_GAIN = re.compile(rf"(?<![\w.]){_TIME} ?-> ?{_TIME}(?:.*?\bat ([^;]+))?")
_UNITS_US = {"us": 1.0, "ms": 1e3, "s": 1e6}
_WRAPPER_OPS = ["transform.get_parent_op", "transform.include", "transform.yield"]


@dataclass(frozen=True)
class ShownRule:
    """One rule of a spec."""

    file: str
    line: int
    name: str
    kind: Kind
    target: str | None
    """The one that it was tuned for, if its spec says. A rule that serves several has them all, with commas."""
    op: str
    """The op that it matches, with its shape, its types and the bounds of its sizes. `?` is any size."""
    config: str
    """The main settings, in one line."""
    baseline_us: float | None
    tuned_us: float | None
    """One call's time with the rule, as its comment records it."""
    knobs: Mapping[str, Any]
    """All that it sets."""
    device: str | None = None
    at: str | None = None
    """The sizes that it was tuned at."""
    repair: bool = False
    """Whether IREE's own config is wrong without it, or does not compile."""


@dataclass(frozen=True)
class ShowResult:
    """The rules of some specs, in the order in which they are tried."""

    rules: tuple[ShownRule, ...]


@dataclass(frozen=True, eq=False)
class ReadRule:
    """A rule as it is shown, and what it is compared by. It stays in the worker that read it."""

    shown: ShownRule
    rule: Rule
    matcher: Matcher | None
    """None for an entry point that runs whole."""


def show(specs: Sequence[StrPath]) -> ShowResult:
    """List the rules of text or bytecode specs. A flags file may stand in place of a spec."""
    sources, _ = unpack_flags_files(specs, ())
    with Worker(Compiler) as worker:
        return worker.call(show_sources, sources)


def show_sources(compiler: Compiler, sources: Sequence[Source]) -> ShowResult:
    return ShowResult(tuple(found.shown for source in sources for found in read_rules(compiler, source)))


def read_rules(compiler: Compiler, source: Source) -> list[ReadRule]:
    spec, targets = take_targets(read_spec(compiler, with_empty_guards(source)))
    with compiler.context:
        return [_read_rule(spec, rule, ", ".join(targets[rule].stated) or None) for rule in spec.rules]


def _read_rule(spec: Spec, listed: Rule, target: str | None) -> ReadRule:
    rule, comment = _unwrapped(listed), listed.matcher.comment
    analysis = analyze(rule)
    kind, op = describe_matcher(analysis.matcher) if analysis else ("other", "whole dispatches")
    settings = rule_settings(rule, analysis)
    place = (spec.file, listed.matcher.line, listed.name)
    shown = ShownRule(*place, kind, target, op, short_config(settings), None, None, settings)
    for before, unit, after, other_unit, at in list(_gains(comment))[:1]:
        times_us = float(before) * _UNITS_US[unit], float(after) * _UNITS_US[other_unit]
        shown = replace(shown, baseline_us=times_us[0], tuned_us=times_us[1], at=at.strip() or None)
    repair = any(line.endswith(REPAIR_NOTE) for line in comment)
    shown = replace(shown, device=spec.tuned_for(listed).get("device"), repair=repair)
    return ReadRule(shown, rule, analysis.matcher if analysis else None)


def _gains(comment: Sequence[str]) -> Iterator[tuple[str, ...]]:
    found = (_GAIN.search(line) for line in comment if not line.startswith("// from: "))
    return (match.groups("") for match in found if match)


def _unwrapped(rule: Rule) -> Rule:
    """Undo what `link` does to an entry point that has to run whole, so that it equals the one that was linked."""
    action = rule.action
    if (
        action
        and action.name.startswith("run_")
        and [op.name for op in top_level_ops(action.op)] == _WRAPPER_OPS
    ):
        called = next(iter(action.uses.values()))
        return Rule(called, None) if called.body else rule
    return rule
