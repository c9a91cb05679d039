"""The `upgrade` command: migrate old specs' syntax, rewrite what has stopped working, and test each rule."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from specmgr.commands.check import compile_findings, inspect
from specmgr.commands.release_check import require_working_release
from specmgr.commands.upgrade.draft import Draft, DraftRule, as_text, write_draft
from specmgr.commands.upgrade.outline import Outline
from specmgr.commands.upgrade.verify import RuleTestResult, run_rule_tests
from specmgr.core.errors import SpecmgrError, printable
from specmgr.core.files import Source, StrPath
from specmgr.core.records import Flags
from specmgr.core.worker import Worker, compiling
from specmgr.devices import resolve_target
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import checked_flags, named_target
from specmgr.iree.target import Target, start_compiler
from specmgr.model.open import open_model
from specmgr.specs.link import link_sources
from specmgr.specs.read import comment_above, open_specs, read_header, refuse_rewrite_specs, spec_text
from specmgr.specs.spec import RuleNote

__all__ = ["RuleReport", "UpgradeResult", "UpgradedSpec", "upgrade"]

RuleStatus = Literal["unchanged", "proved", "unproved", "retune"]


@dataclass(frozen=True)
class RuleReport:
    """What became of one rule."""

    name: str
    line: int
    """Where the rule was in the input."""
    kind: str
    """`contraction`, `convolution`, `attention` or `other`, which includes a rule that no longer parses."""
    status: RuleStatus
    """`proved` and `unproved` are for rules that changed. `retune` means that the rule cannot be saved."""
    proved: bool
    reason: str
    unmatched: bool = False
    """Whether it applies to nothing in the model, if there is one."""
    repair: bool = False
    """Whether IREE's own config is wrong without it, so that `drop_dead` cannot leave it out."""


@dataclass(frozen=True)
class UpgradedSpec:
    """One input, before and after."""

    file: str
    original: str
    text: str | None
    """None if a rule cannot be saved and `drop_dead` is off, if that rule is a repair, or if no rule is left."""
    changes: tuple[str, ...]
    rules: tuple[RuleReport, ...]

    @property
    def diff(self) -> str:
        name = printable(self.file)
        texts = (self.original, self.text or self.original)
        old, new = ([f"{line}\n" for line in text.removesuffix("\n").split("\n")] for text in texts)
        return "".join(difflib.unified_diff(old, new, name, name))


@dataclass(frozen=True)
class UpgradeResult:
    """The upgraded specs."""

    specs: tuple[UpgradedSpec, ...]
    text: str | None
    """The one upgraded spec, or all of them linked. None if any of them has no text."""


@dataclass
class _Upgrading:
    """A spec that is being upgraded: its draft, and the result of each rule's test."""

    source: Source
    original: str
    draft: Draft
    results: dict[str, RuleTestResult]
    unmatched: set[str] = field(default_factory=set)
    """The rules that apply to nothing in the model."""

    def surviving(self) -> str | None:
        """Return the draft without its dead rules, and without the variants that did not pass."""
        gone = {rule.name for rule in self.draft.rules if not self.keeps(rule)}
        if len(gone) == len({rule.name for rule in self.draft.rules}) and (gone or self.draft.dead):
            return None
        return Outline(self.draft.text).without({f"@{name}" for name in gone})

    def keeps(self, rule: DraftRule) -> bool:
        """Whether a rule stays. A variant must be proved, and its original must not be dead."""
        if rule.variant_of:
            own, original = self.results[rule.name], self.results[rule.variant_of]
            return own.outcome == "proved" and original.outcome != "dead"
        return self.results[rule.name].outcome != "dead"


def upgrade(
    specs: Sequence[StrPath],
    *,
    model: StrPath | None = None,
    target: str | None = None,
    drop_dead: bool = False,
    jobs: int | None = None,
    compiler_flags: Sequence[str] = (),
    trust: bool = False,
) -> UpgradeResult:
    """Upgrade specs for this compiler, and write nothing.

    Each rule is proved for `target`, or else for the one in its spec's header, or else for the chip that its
    instructions imply. A model proves the rules that match it too. `jobs` caps the compilers run at once.
    """
    require_working_release()
    sources, flags = open_specs(specs), checked_flags(compiler_flags)
    refuse_rewrite_specs(sources, "upgraded")
    model_source = None if model is None else open_model(model, trust=trust)
    target = target or named_target(flags)
    chosen = resolve_target(target, flags) if target else None
    if chosen:
        start_compiler(chosen, flags)[0].close()  # A wrong name should fail even if no rule needs it.
    with Worker(Compiler) as worker, compiling(one.name for one in (*sources, model_source) if one):
        works = [_drafted(worker, source) for source in sources]
        tests = {
            (index, rule.name): (rule.test, _target(work.source, rule.test.implied, chosen))
            for index, work in enumerate(works)
            for rule in work.draft.rules
            if rule.test
        }
        results = run_rule_tests(tests.values(), flags, jobs)
        for (index, name), job in tests.items():
            works[index].results[name] = results[job]
        if model_source:
            for work in works:
                target_of_model = chosen or _target(work.source, work.draft.implied, None)
                _test_on_model(work, model_source, target_of_model, flags)
        upgraded = tuple(_report(work, drop_dead) for work in works)
        texts = [Source(one.file, one.text.encode(errors="surrogateescape")) for one in upgraded if one.text]
        if len(texts) < len(upgraded):
            return UpgradeResult(upgraded, None)
        linked = worker.call(link_sources, texts).text if len(texts) > 1 else upgraded[0].text
    return UpgradeResult(upgraded, linked)


def _drafted(worker: Worker[Compiler], source: Source) -> _Upgrading:
    original = spec_text(source)
    if not original or '"transform.named_sequence"(' in original:
        original = worker.call(as_text, source)
    draft = worker.call(write_draft, source.name, original.replace("\r\n", "\n"))
    no_sample = RuleTestResult("unproved", "its matcher does not fix an op to configure", needs_model=True)
    return _Upgrading(source, original, draft, {rule.name: no_sample for rule in draft.rules})


def _target(source: Source, implied: str | None, chosen: Target | None) -> Target:
    """Choose a rule's target. A CPU rule is tested on the CPU and a GPU rule on a GPU, whatever the others are for."""
    stated = read_header(source).get("target")
    for target in (chosen, Target.parse(stated) if stated else None):
        if target and (implied is None or (implied == "cpu") == (target.backend == "cpu")):
            return target
    return resolve_target(implied or "auto")


def _test_on_model(work: _Upgrading, model: Source, target: Target, flags: Flags) -> None:
    worker, chip = start_compiler(target, flags)
    with worker:
        # Dropping a rule can hand its dispatches to a later one, which then needs its own proof.
        while text := work.surviving():
            sources = [Source(work.source.name, text.encode(errors="surrogateescape"))]
            result, choices = worker.call(inspect, sources, model, chip, target.name)
            failures = [found for found in result.findings if found.code == "compile-error"]
            if choices is not None:
                failures += compile_findings(worker, model, sources, choices)
            for found in failures:
                if found.rule is None:
                    raise SpecmgrError(str(found))
                work.results[found.rule] = RuleTestResult("dead", f"in {model.name}, {found.message}")
            if text == work.surviving():
                for rule in result.rules:
                    work.results[rule.name] = _with_model(work.results[rule.name], rule.matches or (), model)
                work.unmatched = {rule.name for rule in result.rules if not rule.matches}
                return


def _with_model(tested: RuleTestResult, matches: Sequence[str], model: Source) -> RuleTestResult:
    if not matches:
        return RuleTestResult(tested.outcome, f"{tested.reason}; applies to nothing in {model.name}")
    reason = f"matches and compiles in {model.name}: {', '.join(matches)}"
    return RuleTestResult("proved", f"{tested.reason}; {reason}" if tested.outcome == "proved" else reason)


def _explanation(tested: RuleTestResult) -> str:
    return f"{tested.reason}; --model can prove it" if tested.needs_model else tested.reason


def _report(work: _Upgrading, drop_dead: bool) -> UpgradedSpec:
    before, after = Outline(work.original.replace("\r\n", "\n")), Outline(work.draft.text)

    def line(name: str) -> int:
        block = before.by_name.get(f"@{name}") or before.by_name.get(name)
        return block.line if block else 0

    def is_repair(name: str) -> bool:
        return RuleNote.read(comment_above(lines, line(name))).repair

    dead, lines = work.draft.dead.items(), before.text.text.split("\n")
    reports = [
        RuleReport(name, line(name), "other", "retune", False, why, repair=is_repair(name))
        for name, why in dead
    ]
    variants = {rule.variant_of: rule for rule in work.draft.rules if rule.variant_of}
    for rule in (rule for rule in work.draft.rules if not rule.variant_of):
        tested = work.results[rule.name]
        old, new = ([o.source(block) for block in o.blocks_of_rule(f"@{rule.name}")] for o in (before, after))
        outcome, proved = tested.outcome, tested.outcome == "proved"
        status: RuleStatus = "retune" if outcome == "dead" else "unchanged" if old == new else outcome
        reason = _explanation(tested)
        if (variant := variants.get(rule.name)) and status != "retune":
            added = f"added @{variant.name}" if work.keeps(variant) else "could not add a rule"
            reason += f"; {added} for collapsed batch dimensions: {_explanation(work.results[variant.name])}"
        unmatched = work.unmatched >= {
            rule.name,
            *([variant.name] if variant and work.keeps(variant) else []),
        }
        report = RuleReport(
            rule.name, line(rule.name), rule.kind, status, proved, reason, unmatched, is_repair(rule.name)
        )
        reports.append(report)
    lost = [report for report in reports if report.status == "retune"]
    text = None if any(report.repair or not drop_dead for report in lost) else work.surviving()
    if text is not None and "\r\n" in work.original:
        text = work.original if text == before.text.text else text.replace("\n", "\r\n")
    reports.sort(key=lambda report: report.line)
    return UpgradedSpec(work.source.name, work.original, text, tuple(work.draft.changes), tuple(reports))
