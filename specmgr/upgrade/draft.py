"""Rewrite one spec for today's compiler, and prepare the trials that will prove its rules."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from specmgr.compiler import Compiler
from specmgr.files import Source
from specmgr.specs.linker import ANY_OP, Linker
from specmgr.specs.migrations import migrate, removed_feature
from specmgr.specs.pattern import Pattern, pattern_of
from specmgr.specs.read import read_spec
from specmgr.specs.spec import ENTRY, ENTRY_MARK, Rule, Spec, SpecError, Stage, reachable
from specmgr.specs.stale import stale_reasons
from specmgr.specs.text import Edit
from specmgr.upgrade import collapse
from specmgr.upgrade.keys import mend_keys
from specmgr.upgrade.matchers import ONLINE_ATTENTION, Mend, mend_matcher
from specmgr.upgrade.outline import VALUE, Outline
from specmgr.upgrade.prove import Trial, home_target
from specmgr.upgrade.samples import sample_of


@dataclass(frozen=True)
class DraftRule:
    name: str
    kind: str
    trial: Trial | None
    twin_of: str | None = None


@dataclass
class Draft:
    text: str
    changes: list[str]
    dead: dict[str, str]
    """Why each rule that is already known to be beyond saving is. None of them is in `text`."""
    rules: list[DraftRule]


def as_text(compiler: Compiler, source: Source) -> str:
    """Print a spec that is in bytecode or in MLIR's generic form."""
    return str(read_spec(compiler, source).module.get_asm())


def write_draft(compiler: Compiler, file: str, text: str) -> Draft:
    text, applied = migrate(text)
    draft = Draft(text, [migration.name for migration, _ in applied], {}, [])
    with compiler.context:
        if (spec := _load(compiler, file, draft)) is None:
            return draft
        old_attention = _mend(compiler, spec, draft)
        if (spec := _load(compiler, file, draft)) is None:
            return draft
        for rule in spec.rules:
            if reasons := list(stale_reasons(rule)):
                draft.dead[rule.name] = f"it cannot be mended: {'; '.join(reasons)}"
        twin_of = _add_twins(
            [rule for rule in spec.rules if rule.name in old_attention - {*draft.dead}], draft
        )
        draft.text = _cut(Outline(draft.text), {f"@{name}" for name in draft.dead})
        if spec := _load(compiler, file, draft):
            draft.rules = [_draft_rule(spec, rule, twin_of.get(rule.name)) for rule in spec.rules]
    return draft


def _mend(compiler: Compiler, spec: Spec, draft: Draft) -> set[str]:
    """Mend what parses but has stopped working, and return the rules that matched the old attention op."""
    outline = Outline(draft.text)
    by_rule = {rule.name: list(_mends(compiler, outline, rule)) for rule in _with_unlisted(spec)}
    mends = [*_mark_entry(outline, spec), *(mend for found in by_rule.values() for mend in found)]
    draft.changes += dict.fromkeys(change for change, _ in mends)
    draft.text = outline.text.edited(edit for _, edit in mends)
    return {name for name, found in by_rule.items() if "online-attention" in dict(found)}


def _add_twins(rules: list[Rule], draft: Draft) -> dict[str, str]:
    """Return each new twin's name, with that of its rule."""
    outline = Outline(draft.text)
    twins = {
        rule.name: collapse.add_twin(outline, rule, found) for rule in rules if (found := pattern_of(rule))
    }
    draft.text = outline.text.edited(edit for edits in twins.values() for edit in edits)
    return {name + collapse.SUFFIX: name for name, edits in twins.items() if edits}


def _load(compiler: Compiler, file: str, draft: Draft) -> Spec | None:
    """Parse the draft, after cutting out each rule that will not parse. Return None if nothing is left."""
    outline = Outline(draft.text)
    faults = {b.name: why for b in outline.blocks if (why := removed_feature(outline.text, b.start, b.end))}
    while True:
        if faults:
            _bury(outline, draft, faults)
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


def _bury(outline: Outline, draft: Draft, faults: dict[str, str]) -> None:
    """Cut out the faulty blocks and all that need them, and note each rule or unused sequence that goes."""
    doomed = {}
    for block in outline.blocks:
        if causes := [faults[used.name] for used in outline.closure([block.name]) if used.name in faults]:
            doomed[block.name] = causes[0]
    for pair in outline.pairs:
        lister = next((block.name for block in outline.blocks if block.start <= pair.start < block.end), "")
        if cause := doomed.get(pair.key) or doomed.get(pair.value) or doomed.get(lister):
            draft.dead[pair.key[1:]] = cause
    used = {name for block in outline.blocks for name in block.uses - {block.name}}
    used.update(name for pair in outline.pairs for name in (pair.key, pair.value))
    draft.dead |= {name.removeprefix("@"): cause for name, cause in doomed.items() if name not in used}
    draft.text = _cut(outline, doomed)


def _cut(outline: Outline, names: Collection[str]) -> str:
    """An entry point that loses its last rule is no longer in the default form, which a migration mends."""
    return migrate(outline.without(names))[0]


def _with_unlisted(spec: Spec) -> list[Rule]:
    """Return the rules and, so that they work if someone lists them again, the matchers that none uses."""
    used = set(reachable(spec.entries))
    spare = [
        s for s in spec.symbols if s not in used and s.body is not None and "compilation_info<" in s.text
    ]
    return [*spec.rules, *(Rule(symbol, symbol) for symbol in spare if len(symbol.body.arguments) == 1)]


def _mends(compiler: Compiler, outline: Outline, rule: Rule) -> Iterator[Mend]:
    pattern = pattern_of(rule) or Pattern()
    for term in pattern.yields:
        if str(term.constant).startswith("#iree_codegen.compilation_info"):
            pattern.annotations.setdefault("compilation_info", term.constant)
    yield from mend_matcher(compiler, outline, rule, pattern)
    yield from mend_keys(outline, outline.closure(f"@{symbol.name}" for symbol in rule.symbols), pattern)


def _mark_entry(outline: Outline, spec: Spec) -> Iterator[Mend]:
    """IREE drops a spec whose entry point is not marked, and a marked one must return its function."""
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
    added = f" -> {ANY_OP}" * (not head["results"]) + f" attributes {{{ENTRY_MARK}}}" * (not head["more"])
    yield "entry-point", Edit(place, place, added)
    if head["results"]:
        return
    root = head["root"]
    for foreach in list(
        text.find(rf"(?:({VALUE})\s*=\s*)?\btransform\.foreach_match\b", head.end(), block.end)
    )[-1:]:
        root = foreach[1] or "%configured_func"
        if not foreach[1]:
            yield "entry-point", Edit(foreach.start(), foreach.start(), f"{root} = ")
    ending = next(text.find(r"(\btransform\.yield)?(?=\s*\}\Z)", head.end(), block.end))
    yield "entry-point", Edit(*ending.span(), f"{'' if ending[1] else ' '}transform.yield {root} : {ANY_OP}")


def _draft_rule(spec: Spec, rule: Rule, twin_of: str | None) -> DraftRule:
    pattern = pattern_of(rule)
    if pattern is None:
        return DraftRule(rule.name, "other", None)
    kind = (
        "attention"
        if pattern.traits.get("op") == ONLINE_ATTENTION
        else str(pattern.traits.get("kind", "other"))
    )
    trial = None
    if "compilation_info" in pattern.annotations and (sample := sample_of(pattern)):
        alone = dataclasses.replace(spec, symbols=tuple(rule.symbols), steps=(Stage((rule,)),))
        text = re.sub(r"(?m)^ *//.*\n", "", Linker([alone]).text())
        trial = Trial(
            text,
            sample,
            home_target(text),
            understood="indexing maps" in pattern.traits and not pattern.others,
        )
    return DraftRule(rule.name, kind.removeprefix("online_"), trial, twin_of)
