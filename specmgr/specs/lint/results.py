"""What `check` returns, and its findings as text, as annotations of GitHub Actions, and as a SARIF 2.1.0 log."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import quote

from specmgr import __version__
from specmgr.core.errors import printable, require_choice
from specmgr.specs.lint.on_model import UnmatchedFinding
from specmgr.specs.spec import Finding

IDLE_CODES = ("no-match", "shadowed")
"""The findings that say that a rule does nothing."""

FindingFormat = Literal["text", "github", "sarif"]

_MOST_ANNOTATIONS = 10

DESCRIPTIONS = {
    "parse-error": "IREE cannot parse the spec",
    "entry-point": "IREE cannot run the spec's entry point, or drops the spec",
    "stale-syntax": "The spec is for an older IREE",
    "unknown-key": "IREE ignores a key of a config",
    "unknown-annotation": "IREE ignores an annotation",
    "invalid-config": "A config does not fit its op or the chip",
    "unguarded": "A rule overwrites a config that the user wrote",
    "shadowed": "An earlier rule, or the model's own config, takes all that a rule matches",
    "unused-rule": "No entry point lists a matcher",
    "compiler-mismatch": "The spec was tuned with another compiler",
    "target-mismatch": "The spec was tuned for another target",
    "options-mismatch": "The spec was tuned under other compiler options",
    "unchecked": "The spec was never checked on the whole model",
    "moved-build": "A flags file names a spec by a path that does not lead to it",
    "ignored-spec": "IREE would ignore a spec, or some of its rules, under these flags",
    "miscompile": "A dispatch gets a config that is known to give wrong results",
    "no-match": "A rule matches nothing in any model",
    "double-match": "Rules match two ops of one dispatch",
    "compile-error": "A model does not compile with the specs",
    "missing-spec": "A model of the project has no spec for one of its targets",
}

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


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
    """Merge the results of one model and one target each. A rule is idle only if it is so in all of them."""
    models, targets = tuple(_models(results)), tuple(_targets(results))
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
    """Yield the most useful findings for each rule that does nothing wherever it was checked."""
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
    """Rank the findings of an idle rule. `shadowed` in one model goes before `no-match` in another, errors first."""
    return (found.severity != "error", *found.distance) if isinstance(found, UnmatchedFinding) else ()


def _explained(found: Finding, models: int, nearest: Sequence[str]) -> Finding:
    """Return a plain `Finding`, which names the model that it is from if there are several."""
    plain = Finding(**{field.name: getattr(found, field.name) for field in fields(Finding)})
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


def format_findings(findings: Sequence[Finding], format: FindingFormat = "text") -> str:
    """Return the findings as text. For `github` and `sarif`, paths start at the root of the git repository."""
    require_choice("format", format, get_args(FindingFormat))
    if format == "sarif":
        return json.dumps(_sarif_log(findings), indent=2) + "\n"
    lines = [*map(_annotation, findings), *_overflow(findings)] if format == "github" else findings
    return "".join(f"{line}\n" for line in lines)


def _overflow(findings: Sequence[Finding]) -> list[str]:
    """Return a notice of the findings that GitHub will not show, if there are any."""
    counts = Counter(found.severity for found in findings)
    if not (hidden := sum(max(count - _MOST_ANNOTATIONS, 0) for count in counts.values())):
        return []
    shown = f"GitHub shows {_MOST_ANNOTATIONS} errors and {_MOST_ANNOTATIONS} warnings for a step"
    return [f"::notice title=specmgr::{shown}; see the step's log for {hidden} more"]


def _in_repository(file: str) -> Path:
    """Return a path from the root of the repository, or from here if there is none. One outside it is absolute."""
    here, path = Path.cwd(), Path(file).resolve()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return path.relative_to(root) if path.is_relative_to(root) else path


def _annotation(found: Finding) -> str:
    """Print a workflow command of GitHub Actions. The job's log shows only its message, so that has the place too."""
    path = printable(_in_repository(found.file).as_posix())
    file = path.replace("%", "%25").replace(":", "%3A").replace(",", "%2C")
    position = f",line={found.line},col={max(found.column, 1)}" if found.line else ""
    place = f"{path}:{found.line}" if found.line else path
    message = f"{place}: {printable(found.message)}".replace("%", "%25")
    return f"::{found.severity} file={file}{position},title=specmgr {found.code}::{message}"


def _sarif_log(findings: Sequence[Finding]) -> dict[str, Any]:
    rules = [
        {"id": code, **{key: {"text": f"{text}."} for key in ("shortDescription", "fullDescription", "help")}}
        for code, text in DESCRIPTIONS.items()
    ]
    driver = {"name": "specmgr", "version": __version__, "rules": rules}
    run = {"tool": {"driver": driver}, "results": list(map(_sarif_result, findings))}
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _sarif_result(found: Finding) -> dict[str, Any]:
    path = _in_repository(found.file)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
    # Code scanning needs a line even for a finding about a whole file.
    region = {"startLine": max(found.line, 1), "startColumn": max(found.column, 1)}
    # SARIF reads braces as a placeholder, and brackets that a parenthesis follows as a link.
    text = printable(found.message).replace("{", "{{").replace("}", "}}").replace("](", "] (")
    return {
        "ruleId": found.code,
        "level": found.severity,
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }
