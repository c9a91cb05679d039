"""The commands `show` and `diff`: what each rule of a spec matches, sets and gained, and how two specs differ."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import InputError
from specmgr.core.files import Source, StrPath
from specmgr.core.ops import Kind
from specmgr.core.records import IREE
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import named_values
from specmgr.iree.ir.mlir import top_level_ops
from specmgr.search.space import spelt_values
from specmgr.specs.analysis import analyze
from specmgr.specs.build import Build, unpack_flags_files
from specmgr.specs.describe import describe_matcher, rule_settings, short_config
from specmgr.specs.matcher import Matcher
from specmgr.specs.read import read_spec
from specmgr.specs.rule_targets import take_targets, with_empty_guards
from specmgr.specs.spec import Rule, Spec, Stage
from specmgr.specs.unchecked import why_unchecked

_TIME = r"(\d+(?:\.\d+)?) ?(us|ms|s)\b"
_GAIN = re.compile(rf"(?<![\w.]){_TIME} ?-> ?{_TIME}(?:.*?\bat ([^;\n]+))?")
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
    """The target that it was tuned for, if its spec says. Several are separated by commas."""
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
    generator: str = IREE
    unchecked: str | None = None
    """Why it was never checked on the whole model, if its spec is marked so."""


@dataclass(frozen=True)
class ShowResult:
    """The rules of some specs, in the order in which they are tried."""

    rules: tuple[ShownRule, ...]


@dataclass(frozen=True)
class ChangedRule:
    """Two rules that match the same ops, and differ in what they set or in their targets."""

    name: str
    """Its name in the new spec."""
    knobs: Mapping[str, tuple[Any, Any]]
    """The old and the new value of each setting that differs. None means that it is not set."""
    old: ShownRule
    new: ShownRule


@dataclass(frozen=True)
class DiffResult:
    """How the rules of one spec differ from those of another."""

    added: tuple[ShownRule, ...]
    removed: tuple[ShownRule, ...]
    changed: tuple[ChangedRule, ...]
    unchanged: int
    options: Mapping[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """The old and the new value of each flag in which two flags files differ. None means that it is not given."""


@dataclass(frozen=True, eq=False)
class _ReadRule:
    """A rule as it is shown, and what it is compared by. It stays in the worker that read it."""

    shown: ShownRule
    rule: Rule
    matcher: Matcher | None
    """None for an entry point that runs whole."""
    stage: Stage


def show(specs: Sequence[StrPath]) -> ShowResult:
    """List the rules of text or bytecode specs. A flags file may stand in place of a spec."""
    require_working_release()
    sources, _ = unpack_flags_files(specs, ())
    with Worker(Compiler) as worker:
        return worker.call(show_sources, sources)


def diff(old: StrPath, new: StrPath) -> DiffResult:
    """Compare two specs, whatever their rules' names, order and layout. Either may be a flags file."""
    if str(old) == str(new) == "-":
        raise InputError("only one of the specs can be standard input")
    require_working_release()
    (before, old_flags), (after, new_flags) = (unpack_flags_files([path], ()) for path in (old, new))
    with Worker(Compiler) as worker:
        result = worker.call(diff_sources, before, after)
    was, now = _options(old_flags), _options(new_flags)
    differing = {name: (was.get(name), now.get(name)) for name in was | now if was.get(name) != now.get(name)}
    return replace(result, options=differing if was and now else {})


def _options(flags: Sequence[str]) -> dict[str, str]:
    """Return each flag's value. A rewrite spec goes by a hash of its text, since its path says nothing."""
    build = Build.of(flags)
    names = {stage: spec.name for stage, spec in build.specs.items()}
    if spec := build.specs.get(Stage.REWRITES):
        names[Stage.REWRITES] = hashlib.sha256(spec.read()).hexdigest()[:12] + Stage.REWRITES.suffix
    return {name: value or "true" for name, value in named_values(build.naming(names))}


def show_sources(compiler: Compiler, sources: Sequence[Source]) -> ShowResult:
    """List the rules of specs, in a worker."""
    return ShowResult(tuple(found.shown for source in sources for found in _read_rules(compiler, source)))


def diff_sources(compiler: Compiler, before: Sequence[Source], after: Sequence[Source]) -> DiffResult:
    """Pair the rules of two sets of specs by what they match, and compare each pair, in a worker."""
    old, new = _distinct_rules(compiler, before), _distinct_rules(compiler, after)
    partners: dict[_ReadRule, _ReadRule] = {}
    # A library may have a rule for one op on each of several chips, so the closest pairs are made first.
    keys: list[Callable[[_ReadRule], Hashable]] = [
        lambda rule: (_matched(rule), rule.shown.target, rule.shown.device),
        lambda rule: (_matched(rule), rule.shown.target),
        lambda rule: (_matched(rule), _settings(rule)),
        _matched,
    ]
    for key in keys:
        waiting: dict[Hashable, deque[_ReadRule]] = defaultdict(deque)
        paired = set(partners.values())
        for rule in (rule for rule in old if rule not in paired):
            waiting[key(rule)].append(rule)
        for rule in [rule for rule in new if rule not in partners]:
            if candidates := waiting.get(key(rule)):
                partners[rule] = candidates.popleft()
    paired = set(partners.values())
    changes = (_change(partners[rule].shown, rule.shown) for rule in new if rule in partners)
    changed = tuple(change for change in changes if change.knobs)
    added = tuple(rule.shown for rule in new if rule not in partners)
    removed = tuple(rule.shown for rule in old if rule not in paired)
    return DiffResult(added, removed, changed, len(partners) - len(changed))


def _read_rules(compiler: Compiler, source: Source) -> list[_ReadRule]:
    spec, targets = take_targets(read_spec(compiler, with_empty_guards(source)))
    with compiler.context:
        return [_read_rule(spec, rule, ", ".join(targets[rule].stated) or None) for rule in spec.rules]


def _read_rule(spec: Spec, listed: Rule, target: str | None) -> _ReadRule:
    rule, note = _unwrapped(listed), listed.note
    analysis = analyze(rule)
    kind, op = describe_matcher(analysis.matcher) if analysis else ("other", "whole dispatches")
    if note.generator == IREE:
        settings = rule_settings(rule, analysis)
        config = short_config(settings)
    else:
        settings = {"generator": note.generator, **note.knobs}
        knobs = (f"{name}={spelt_values([value])[0]}" for name, value in note.knobs.items())
        config = " ".join([note.generator, *knobs])
    baseline_us, tuned_us, at = _recorded_gain(note.text)
    shown = ShownRule(
        file=spec.file,
        line=listed.matcher.line,
        name=listed.name,
        kind=kind,
        target=target,
        op=op,
        config=config,
        baseline_us=baseline_us,
        tuned_us=tuned_us,
        knobs=settings,
        device=spec.tuned_for(listed).get("device"),
        at=at,
        repair=note.repair,
        generator=note.generator,
        unchecked=why_unchecked(spec, listed),
    )
    return _ReadRule(shown, rule, analysis.matcher if analysis else None, spec.stage)


def _recorded_gain(comment: str) -> tuple[float | None, float | None, str | None]:
    """Read from a rule's comment the times before and after, and the sizes that they were measured at."""
    if not (gain := _GAIN.search(comment)):
        return None, None, None
    before, unit, after, other_unit, at = gain.groups("")
    return float(before) * _UNITS_US[unit], float(after) * _UNITS_US[other_unit], at.strip() or None


def _unwrapped(rule: Rule) -> Rule:
    """Remove the wrapper that `link` gives an entry point that runs whole, so that it equals the original."""
    action = rule.action
    if not action or not action.name.startswith("run_"):
        return rule
    if [op.name for op in top_level_ops(action.op)] != _WRAPPER_OPS:
        return rule
    called = next(iter(action.uses.values()))
    return Rule(called, None) if called.body else rule


def _distinct_rules(compiler: Compiler, sources: Sequence[Source]) -> list[_ReadRule]:
    """Read rules, and drop each that repeats an earlier one, as `link` does."""
    first: dict[Hashable, _ReadRule] = {}
    for source in sources:
        for rule in _read_rules(compiler, source):
            first.setdefault((_matched(rule), rule.shown.target, _settings(rule)), rule)
    return list(first.values())


def _matched(rule: _ReadRule) -> Hashable:
    """Return a key that is equal for rules that match the same ops."""
    if (matcher := rule.matcher) is None:
        return None
    # A matcher's own hash leaves out its ranges, in which alone many rules may differ.
    return rule.stage, matcher, frozenset(matcher.ranges.items())


def _settings(rule: _ReadRule) -> str:
    return json.dumps(rule.shown.knobs, sort_keys=True)


def _change(old: ShownRule, new: ShownRule) -> ChangedRule:
    before, after = dict(old.knobs), dict(new.knobs)
    if old.target and new.target:
        before["target"], after["target"] = old.target, new.target
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return ChangedRule(new.name, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}, old, new)
