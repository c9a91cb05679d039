"""The `diff` command: pair the rules of two specs by what they match, and compare their configs."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.compiler.session import Compiler
from specmgr.errors import InputError
from specmgr.files import Source, StrPath
from specmgr.specs.flags_file import unpack_flags_files
from specmgr.specs.show import ReadRule, ShownRule, read_rules
from specmgr.worker import Worker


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


def diff(old: StrPath, new: StrPath) -> DiffResult:
    """Compare two specs, whatever their rules' names, order and layout. Either may be a flags file."""
    if str(old) == str(new) == "-":
        raise InputError("only one of the specs can be standard input")
    before, after = (unpack_flags_files([path], ())[0] for path in (old, new))
    with Worker(Compiler) as worker:
        return worker.call(diff_sources, before, after)


def diff_sources(compiler: Compiler, before: Sequence[Source], after: Sequence[Source]) -> DiffResult:
    old, new = (
        _distinct([rule for source in sources for rule in read_rules(compiler, source)])
        for sources in (before, after)
    )
    partners: dict[ReadRule, ReadRule] = {}
    # A library may have a rule for one op on each of several chips, so the closest pairs are made first.
    keys: list[Callable[[ReadRule], Hashable]] = [
        lambda rule: (_matched(rule), rule.shown.target, rule.shown.device),
        lambda rule: (_matched(rule), rule.shown.target),
        lambda rule: (_matched(rule), _settings(rule)),
        _matched,
    ]
    for key in keys:
        waiting: dict[Hashable, deque[ReadRule]] = defaultdict(deque)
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


def _distinct(rules: Sequence[ReadRule]) -> list[ReadRule]:
    """Drop each rule that repeats an earlier one, as `link` does."""
    first: dict[Hashable, ReadRule] = {}
    for rule in rules:
        first.setdefault((_matched(rule), rule.shown.target, _settings(rule)), rule)
    return list(first.values())


def _matched(rule: ReadRule) -> Hashable:
    """Return a key that is equal for rules that match the same ops."""
    if (matcher := rule.matcher) is None:
        return None
    # A matcher's own hash leaves out its ranges, in which alone many rules may differ.
    return matcher, frozenset(matcher.ranges.items())


def _settings(rule: ReadRule) -> str:
    return json.dumps(rule.shown.knobs, sort_keys=True)


def _change(old: ShownRule, new: ShownRule) -> ChangedRule:
    before, after = dict(old.knobs), dict(new.knobs)
    if old.target and new.target:
        before["target"], after["target"] = old.target, new.target
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return ChangedRule(new.name, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}, old, new)
