"""Bring old specs back to life: mend their syntax, mend their meaning, and prove each rule."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from specmgr.check import compile_findings, inspect
from specmgr.compiler import Compiler
from specmgr.devices import resolve_target
from specmgr.errors import SpecmgrError
from specmgr.files import Source, StrPath
from specmgr.materialize import checked_flags
from specmgr.model import open_model, start_compiler
from specmgr.specs.linker import link_sources
from specmgr.specs.read import open_specs, read_header, spec_text
from specmgr.specs.text import printable
from specmgr.target import Target
from specmgr.upgrade.draft import Draft, DraftRule, as_text, write_draft
from specmgr.upgrade.outline import Outline
from specmgr.upgrade.prove import Verdict, home_target, prove_all
from specmgr.worker import Worker

__all__ = ["RuleReport", "UpgradeResult", "UpgradedSpec", "upgrade"]

Status = Literal["unchanged", "proved", "unproved", "retune"]


@dataclass(frozen=True)
class RuleReport:
    name: str
    line: int
    """Where the rule was in the input."""
    kind: str
    """`contraction`, `convolution`, `attention` or `other`, which includes a rule that no longer parses."""
    status: Status
    """`proved` and `unproved` are for rules that changed. `retune` means that the rule cannot be saved."""
    proved: bool
    reason: str


@dataclass(frozen=True)
class UpgradedSpec:
    file: str
    original: str
    text: str | None
    """None if a rule cannot be saved and `drop_dead` is off, or if no rule is left."""
    changes: tuple[str, ...]
    rules: tuple[RuleReport, ...]

    @property
    def diff(self) -> str:
        name = printable(self.file)
        old, new = (
            [f"{line}\n" for line in t.removesuffix("\n").split("\n")]
            for t in (self.original, self.text or self.original)
        )
        return "".join(difflib.unified_diff(old, new, name, name))


@dataclass(frozen=True)
class UpgradeResult:
    specs: tuple[UpgradedSpec, ...]
    text: str | None
    """The one upgraded spec, or all of them linked. None if any of them has no text."""


@dataclass
class _Work:
    source: Source
    original: str
    draft: Draft
    verdicts: dict[str, Verdict]

    def surviving(self) -> str | None:
        """Return the draft without its dead rules, and without the twins that were not proved."""
        gone = {rule.name for rule in self.draft.rules if not self.keeps(rule)}
        if len(gone) == len({rule.name for rule in self.draft.rules}) and (gone or self.draft.dead):
            return None
        return Outline(self.draft.text).without({f"@{name}" for name in gone})

    def keeps(self, rule: DraftRule) -> bool:
        if rule.twin_of:
            return (
                self.verdicts[rule.name].outcome == "proved" and self.verdicts[rule.twin_of].outcome != "dead"
            )
        return self.verdicts[rule.name].outcome != "dead"


def upgrade(
    specs: Sequence[StrPath],
    *,
    model: StrPath | None = None,
    target: str | None = None,
    drop_dead: bool = False,
    jobs: int | None = None,
    compiler_flags: Sequence[str] = (),
) -> UpgradeResult:
    """Upgrade specs for this compiler, and write nothing.

    Each rule is proved for `target`, or else for the one in its spec's header, or else for the chip that its
    instructions imply. A model proves the rules that match it too. `jobs` caps the compilers run at once.
    """
    sources, flags = open_specs(specs), checked_flags(compiler_flags)
    model_source = None if model is None else open_model(model)
    chosen = resolve_target(target) if target else None
    if chosen:
        start_compiler(chosen, flags)[0].close()  # A wrong name should fail even if no rule needs it.
    with Worker(Compiler) as worker:
        works = [_drafted(worker, source) for source in sources]
        trials = {
            (index, rule.name): (rule.trial, _target(work.source, rule.trial.home, chosen))
            for index, work in enumerate(works)
            for rule in work.draft.rules
            if rule.trial
        }
        verdicts = prove_all(trials.values(), flags, jobs)
        for (index, name), job in trials.items():
            works[index].verdicts[name] = verdicts[job]
        if model_source:
            for work in works:
                home = home_target(work.draft.text)
                _prove_on_model(work, model_source, chosen or _target(work.source, home, None), flags)
        upgraded = tuple(_report(work, drop_dead) for work in works)
        texts = [
            Source(spec.file, spec.text.encode(errors="surrogateescape")) for spec in upgraded if spec.text
        ]
        if len(texts) < len(upgraded):
            return UpgradeResult(upgraded, None)
        linked = worker.call(link_sources, texts).text if len(texts) > 1 else upgraded[0].text
    return UpgradeResult(upgraded, linked)


def _drafted(worker: Worker[Compiler], source: Source) -> _Work:
    original = spec_text(source)
    if not original or '"transform.named_sequence"(' in original:
        original = worker.call(as_text, source)
    draft = worker.call(write_draft, source.name, original.replace("\r\n", "\n"))
    no_sample = Verdict("unproved", "its matcher does not fix an op to configure; --model can prove it")
    return _Work(source, original, draft, {rule.name: no_sample for rule in draft.rules})


def _target(source: Source, home: str | None, chosen: Target | None) -> Target:
    """A CPU rule is proved on the CPU and a GPU rule on a GPU, whatever the other rules are for."""
    stated = read_header(source).get("target")
    for target in (chosen, Target.parse(stated) if stated else None):
        if target and (home is None or (home == "cpu") == (target.backend == "cpu")):
            return target
    return resolve_target(home or "auto")


def _prove_on_model(work: _Work, model: Source, target: Target, flags: tuple[str, ...]) -> None:
    worker, chip = start_compiler(target, flags)
    with worker:
        # Dropping a rule can hand its dispatches to a later one, which then needs its own proof.
        while text := work.surviving():
            sources = [Source(work.source.name, text.encode(errors="surrogateescape"))]
            result, choices = worker.call(inspect, sources, model, chip, target.name)
            failures = [found for found in result.findings if found.code == "compile-error"]
            failures += compile_findings(worker, model, sources, choices) if choices is not None else []
            for found in failures:
                if found.rule is None:
                    raise SpecmgrError(str(found))
                work.verdicts[found.rule] = Verdict("dead", f"in {model.name}, {found.message}")
            if text == work.surviving():
                for rule in result.rules:
                    work.verdicts[rule.name] = _with_model(
                        work.verdicts[rule.name], rule.matches or (), model
                    )
                return


def _with_model(verdict: Verdict, matches: Sequence[str], model: Source) -> Verdict:
    if not matches:
        return Verdict(
            verdict.outcome, f"{verdict.reason.partition('; --model')[0]}; applies to nothing in {model.name}"
        )
    reason = f"matches and compiles in {model.name}: {', '.join(matches)}"
    return Verdict("proved", f"{verdict.reason}; {reason}" if verdict.outcome == "proved" else reason)


def _report(work: _Work, drop_dead: bool) -> UpgradedSpec:
    before, after = Outline(work.original.replace("\r\n", "\n")), Outline(work.draft.text)

    def line(name: str) -> int:
        block = before.by_name.get(f"@{name}") or before.by_name.get(name)
        return block.line if block else 0

    reports = [
        RuleReport(name, line(name), "other", "retune", False, why) for name, why in work.draft.dead.items()
    ]
    twins = {rule.twin_of: rule for rule in work.draft.rules if rule.twin_of}
    for rule in (rule for rule in work.draft.rules if not rule.twin_of):
        verdict = work.verdicts[rule.name]
        old, new = ([o.source(block) for block in o.blocks_of_rule(f"@{rule.name}")] for o in (before, after))
        status: Status = (
            "retune" if verdict.outcome == "dead" else "unchanged" if old == new else verdict.outcome
        )
        reason = verdict.reason
        if (twin := twins.get(rule.name)) and status != "retune":
            added = f"added @{twin.name}" if work.keeps(twin) else "could not add a rule"
            reason += f"; {added} for collapsed batch dimensions: {work.verdicts[twin.name].reason}"
        reports.append(
            RuleReport(rule.name, line(rule.name), rule.kind, status, verdict.outcome == "proved", reason)
        )
    text = work.surviving() if drop_dead or all(report.status != "retune" for report in reports) else None
    if text is not None and "\r\n" in work.original:
        text = work.original if text == before.text.text else text.replace("\n", "\r\n")
    reports.sort(key=lambda report: report.line)
    return UpgradedSpec(work.source.name, work.original, text, tuple(work.draft.changes), tuple(reports))
