"""Rewrite one spec for today's compiler, and prepare a test of each of its rules."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from specmgr.commands.upgrade.old_rules import SUFFIX, NamedEdit, add_variant, rewrite_keys, rewrite_matcher
from specmgr.commands.upgrade.outline import VALUE, Outline
from specmgr.commands.upgrade.verify import RuleTest, sample_of
from specmgr.core.files import Source
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import read_config
from specmgr.iree.ir.mlir import ANY_OP, walk
from specmgr.iree.ir.text import Edit
from specmgr.iree.quirks.ignored import stale_reasons
from specmgr.iree.quirks.migrations import migrate, removed_feature
from specmgr.iree.release import ENTRY, ENTRY_MARK
from specmgr.iree.target.attributes import implied_target, instructions
from specmgr.specs.analysis import RuleAnalysis, analyze
from specmgr.specs.link import Linker
from specmgr.specs.read import read_spec
from specmgr.specs.rule_targets import with_current_guards
from specmgr.specs.spec import Rule, Spec, SpecError, Walk, reachable


@dataclass(frozen=True)
class DraftRule:
    """A rule of a draft, with its test if it can have one."""

    name: str
    kind: str
    test: RuleTest | None
    variant_of: str | None = None


@dataclass
class Draft:
    """A rewritten spec whose rules have not been tested yet."""

    text: str
    changes: list[str]
    dead: dict[str, str]
    """The rules that cannot be upgraded, each with the reason. None of them is in `text`."""
    rules: list[DraftRule]
    implied: str | None = None
    """The target that its configs imply."""


def as_text(compiler: Compiler, source: Source) -> str:
    """Print a spec that is in bytecode or in MLIR's generic form."""
    return str(read_spec(compiler, source).module.get_asm())


def write_draft(compiler: Compiler, file: str, text: str) -> Draft:
    """Migrate and rewrite a spec's text, cut out the rules that cannot be saved, and make tests for the rest."""
    text, applied = migrate(text)
    draft = Draft(with_current_guards(text), [migration.name for migration, _ in applied], {}, [])
    if draft.text != text:
        draft.changes.append("target-guards")
    with compiler.context:
        if (spec := _load(compiler, file, draft)) is None:
            return draft
        old_attention = _rewrite(compiler, spec, draft)
        if (spec := _load(compiler, file, draft)) is None:
            return draft
        for rule in spec.rules:
            if reasons := list(stale_reasons(rule.ops)):
                draft.dead[rule.name] = f"it cannot be mended: {'; '.join(reasons)}"
        attentions = [rule for rule in spec.rules if rule.name in old_attention - {*draft.dead}]
        variant_of = _add_variants(attentions, draft)
        draft.text = _cut(Outline(draft.text), {f"@{name}" for name in draft.dead})
        if spec := _load(compiler, file, draft):
            draft.implied = implied_target(walk(spec.module))
            draft.rules = [_draft_rule(spec, rule, variant_of.get(rule.name)) for rule in spec.rules]
    return draft


def _rewrite(compiler: Compiler, spec: Spec, draft: Draft) -> set[str]:
    """Rewrite what parses but has stopped working, and return the rules that matched the old attention op."""
    outline = Outline(draft.text)
    by_rule = {rule.name: list(_edits(compiler, outline, rule)) for rule in _with_unlisted(spec)}
    edits = [*_mark_entry(outline, spec), *(edit for found in by_rule.values() for edit in found)]
    draft.changes += dict.fromkeys(change for change, _ in edits)
    draft.text = outline.text.edited(edit for _, edit in edits)
    return {name for name, found in by_rule.items() if "online-attention" in dict(found)}


def _add_variants(rules: list[Rule], draft: Draft) -> dict[str, str]:
    """Add the collapsed variants, and return each one's name with that of its rule."""
    outline = Outline(draft.text)
    variants = {rule.name: add_variant(outline, rule, found) for rule in rules if (found := analyze(rule))}
    draft.text = outline.text.edited(edit for edits in variants.values() for edit in edits)
    return {name + SUFFIX: name for name, edits in variants.items() if edits}


def _load(compiler: Compiler, file: str, draft: Draft) -> Spec | None:
    """Parse the draft, after cutting out each rule that will not parse. Return None if nothing is left."""
    outline = Outline(draft.text)
    faults = {b.name: why for b in outline.blocks if (why := removed_feature(outline.text, b.start, b.end))}
    while True:
        if faults:
            _remove_rules(outline, draft, faults)
            outline = Outline(draft.text)
        try:
            return read_spec(compiler, Source(file, draft.text.encode(errors="surrogateescape")))
        except SpecError as error:
            block = outline.at_line(error.finding.line)
            if error.finding.code == "entry-point" and draft.dead:
                return None
            if block is None or error.finding.code == "entry-point" or _lists_rules(outline, block.name):
                raise
            cause = getattr(error.__cause__, "first", error.finding).message
            cause = re.sub(r" (?:to be one of|containing one of).*", "", cause.partition("\n")[0])
            faults = {block.name: f"{block.name} no longer parses: {cause}"}


def _lists_rules(outline: Outline, name: str) -> bool:
    block = outline.by_name[name]
    return any(block.start <= pair.start < block.end for pair in outline.pairs)


def _remove_rules(outline: Outline, draft: Draft, faults: dict[str, str]) -> None:
    """Cut out the faulty blocks and all that need them, and note each rule or unused sequence that goes."""
    removed = {}
    for block in outline.blocks:
        if causes := [faults[used.name] for used in outline.closure([block.name]) if used.name in faults]:
            removed[block.name] = causes[0]
    for pair in outline.pairs:
        lister = next((block.name for block in outline.blocks if block.start <= pair.start < block.end), "")
        if cause := removed.get(pair.key) or removed.get(pair.value) or removed.get(lister):
            draft.dead[pair.key[1:]] = cause
    used = {name for block in outline.blocks for name in block.uses - {block.name}}
    used.update(name for pair in outline.pairs for name in (pair.key, pair.value))
    draft.dead |= {name.removeprefix("@"): cause for name, cause in removed.items() if name not in used}
    draft.text = _cut(outline, removed)


def _cut(outline: Outline, names: Collection[str]) -> str:
    """Remove blocks, and migrate again, since an entry point with no rule is no longer in the default form."""
    return migrate(outline.without(names))[0]


def _with_unlisted(spec: Spec) -> list[Rule]:
    """Return the rules and, so that they work if someone lists them again, the matchers that none uses."""
    used = set(reachable(spec.entries))
    spare = [s for s in spec.symbols if s not in used and s.holds_config]
    return [*spec.rules, *(Rule(symbol, symbol) for symbol in spare if len(symbol.body.arguments) == 1)]


def _edits(compiler: Compiler, outline: Outline, rule: Rule) -> Iterator[NamedEdit]:
    analysis = analyze(rule) or RuleAnalysis()
    for term in analysis.yields:
        if read_config(term.constant):
            analysis.annotations.setdefault("compilation_info", term.constant)
    yield from rewrite_matcher(compiler, outline, rule, analysis)
    yield from rewrite_keys(outline, outline.closure(f"@{symbol.name}" for symbol in rule.symbols), analysis)


def _mark_entry(outline: Outline, spec: Spec) -> Iterator[NamedEdit]:
    """Mark the entry point, without which IREE drops the spec, and make it return its function."""
    block, text = outline.by_name.get(f"@{ENTRY}"), outline.text
    entry = next((entry for entry in spec.entries if entry.name == ENTRY), None)
    if block is None or entry is None or ENTRY_MARK in entry.op.attributes:
        return
    signature = (
        rf"\(\s*(?P<root>{VALUE})[^)]*\)"
        r"(?P<results>\s*->\s*(?:\([^)]*\)|[!\w.]+))?(?P<more>\s*attributes\s*\{)?"
    )
    head = next(text.find(signature, block.start, block.end))
    if head["more"]:
        yield "entry-point", Edit(head.end(), head.end(), f"{ENTRY_MARK}, ")
    place = head.start("more") if head["more"] else head.end()
    results = "" if head["results"] else f" -> {ANY_OP}"
    attributes = "" if head["more"] else f" attributes {{{ENTRY_MARK}}}"
    yield "entry-point", Edit(place, place, results + attributes)
    if head["results"]:
        return
    root = head["root"]
    walks = list(text.find(rf"(?:({VALUE})\s*=\s*)?\btransform\.foreach_match\b", head.end(), block.end))
    if walks:
        foreach = walks[-1]
        root = foreach[1] or "%configured_func"
        if not foreach[1]:
            yield "entry-point", Edit(foreach.start(), foreach.start(), f"{root} = ")
    ending = next(text.find(r"(\btransform\.yield)?(?=\s*\}\Z)", head.end(), block.end))
    yield "entry-point", Edit(*ending.span(), f"{'' if ending[1] else ' '}transform.yield {root} : {ANY_OP}")


def _draft_rule(spec: Spec, rule: Rule, variant_of: str | None) -> DraftRule:
    analysis = analyze(rule)
    if analysis is None:
        return DraftRule(rule.name, "other", None)
    test = None
    if "compilation_info" in analysis.annotations and (sample := sample_of(analysis)):
        alone = replace(spec, symbols=tuple(rule.symbols), steps=(Walk((rule,)),))
        text = re.sub(r"(?m)^ *//.*\n", "", Linker([alone]).text())
        matcher = analysis.matcher
        understood = "indexing maps" in matcher.traits and not (matcher.others or matcher.dispatch)
        test = RuleTest(text, sample, implied_target(rule.ops), instructions(rule.ops), understood)
    return DraftRule(rule.name, analysis.matcher.kind or "other", test, variant_of)
