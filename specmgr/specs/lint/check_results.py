"""What `check` returns, and how the checks on several models and targets add up to one result."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

from specmgr.specs.lint.on_model import UnmatchedFinding
from specmgr.specs.spec import Finding

IDLE_CODES = ("no-match", "shadowed")
"""The findings that say that a rule does nothing."""


@dataclass(frozen=True)
class RuleUse:
    """The dispatches of one model that a rule applies to, on one target."""

    model: str
    target: str
    dispatches: tuple[str, ...]


@dataclass(frozen=True)
class RuleMatches:
    """A rule, and the dispatches that it applies to."""

    file: str
    name: str
    matches: tuple[str, ...] | None
    """The dispatches that the rule applies to once the specs are linked, or None with no model."""
    origin: str | None = None
    """The file that a rule of a linked spec was first written to."""
    uses: tuple[RuleUse, ...] = ()
    """The same dispatches, by model and target."""


@dataclass(frozen=True)
class CheckResult:
    """What `check` found."""

    findings: tuple[Finding, ...]
    rules: tuple[RuleMatches, ...]
    target: str | None
    """The first target. None if neither the caller nor the specs named one, so that no chip's limits were checked."""
    targets: tuple[str, ...] = ()
    models: tuple[str, ...] = ()

    def passed(self, *, strict: bool = False) -> bool:
        return not any(strict or found.severity == "error" for found in self.findings)


def merged(results: Sequence[CheckResult]) -> CheckResult:
    """Add up results that are each of one model and one target. A rule is idle only if it is so in all of them."""
    models = tuple(dict.fromkeys(model for result in results for model in result.models))
    targets = tuple(dict.fromkeys(target for result in results for target in result.targets))
    faults: dict[Finding, list[CheckResult]] = defaultdict(list)
    for result in results:
        for found in dict.fromkeys(result.findings):
            if found.code not in IDLE_CODES:
                faults[found].append(result)
    findings = [_placed(found, seen, results) for found, seen in faults.items()] + list(_idle(results))
    rules = _merged_rules(results)
    files = dict.fromkeys(found.file for result in results for found in result.findings)
    order = {file: index for index, file in enumerate(files)}
    findings.sort(key=lambda found: (order[found.file], found.line))
    return CheckResult(tuple(findings), rules, next(iter(targets), None), targets, models)


def _merged_rules(results: Sequence[CheckResult]) -> tuple[RuleMatches, ...]:
    same: dict[tuple[str, str, int], list[RuleMatches]] = defaultdict(list)
    for result in results:
        seen: Counter[tuple[str, str]] = Counter()  # Nested modules may each have a rule of one name.
        for rule in result.rules:
            seen[rule.file, rule.name] += 1
            same[rule.file, rule.name, seen[rule.file, rule.name]].append(rule)
    rules = []
    for group in same.values():
        uses = tuple(dict.fromkeys(use for rule in group for use in rule.uses))
        dispatches = dict.fromkeys((use.model, name) for use in uses for name in use.dispatches)
        known = any(rule.matches is not None for rule in group)
        matches = tuple(name for _, name in dispatches) if known else None
        rules.append(replace(group[0], matches=matches, uses=uses))
    return tuple(rules)


def _placed(found: Finding, seen: Sequence[CheckResult], results: Sequence[CheckResult]) -> Finding:
    """Name the models and the targets of a finding, unless it holds for all that its file was checked on."""
    checked = [result for result in results if any(rule.file == found.file for rule in result.rules)]
    checked = checked or [result for result in results if found.file in result.models]
    models, targets = _models(seen), _targets(seen)
    places = [f"in {', '.join(models)}"] if len(models) < len(_models(checked)) else []
    places += [f"on {', '.join(targets)}"] if len(targets) < len(_targets(checked)) else []
    return replace(found, message=f"{found.message} ({' '.join(places)})") if places else found


def _idle(results: Sequence[CheckResult]) -> Iterator[Finding]:
    """Yield what best explains each rule that does nothing wherever it was checked."""
    checked: Counter[tuple[str, str | None]] = Counter()
    idle: dict[tuple[str, str | None], dict[int, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for index, result in enumerate(results):
        checked.update({(rule.file, rule.name) for rule in result.rules})
        for found in result.findings:
            if found.code in IDLE_CODES:
                idle[found.file, found.rule][index].append(found)
    for key, by_result in idle.items():
        if len(by_result) == checked[key]:
            best = min(by_result, key=lambda index: _distance(by_result[index][0]))
            models = _models(results[index] for index in by_result)
            for found in dict.fromkeys(by_result[best]):
                yield _explained(found, len(models), results[best].models)


def _distance(found: Finding) -> tuple[int, ...]:
    """A rule that matches in one model and loses there is not told that it matches nothing in another."""
    return found.distance if isinstance(found, UnmatchedFinding) else ()


def _explained(found: Finding, models: int, nearest: Sequence[str]) -> Finding:
    plain = Finding(*(getattr(found, field.name) for field in fields(Finding)))
    if models < 2:
        return plain
    if isinstance(found, UnmatchedFinding):
        where = f"any of the {models} models, not even {nearest[0]}"
        return replace(plain, message=f"@{found.rule} matches nothing in {where}{found.nearest}")
    return replace(plain, message=f"{found.message} (in {nearest[0]})")


def _models(results: Iterable[CheckResult]) -> list[str]:
    return list(dict.fromkeys(model for result in results for model in result.models))


def _targets(results: Iterable[CheckResult]) -> list[str]:
    return list(dict.fromkeys(target for result in results for target in result.targets))
