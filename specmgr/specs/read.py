"""Parse a spec, whatever the form of its entry point, or say what is wrong with the file."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from specmgr.core.errors import CompileError, InputError, printable
from specmgr.core.files import Source, StrPath
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir import mlir
from specmgr.iree.ir.mlir import BYTECODE_MAGIC, SymbolPath, find_ops, path_of, symbol_name, top_level_ops
from specmgr.iree.ir.text import Text
from specmgr.iree.quirks.migrations import migrate, removed_feature
from specmgr.iree.release import CODE_OPS, COMPILER_VERSION, ENTRY, ENTRY_MARK, PREPROCESSING_ENTRY
from specmgr.specs.spec import (
    FLAGS_SUFFIX,
    HEADER_FIELDS,
    Finding,
    Rule,
    Spec,
    SpecError,
    Stage,
    Symbol,
    Walk,
    reachable,
)

MAX_SPEC_BYTES = 64 << 20
MAX_NESTING = 100
"""The limit on nested brackets, and on sequences that include one another."""

_UPGRADE = "`specmgr upgrade`"


def open_specs(paths: Iterable[StrPath]) -> tuple[Source, ...]:
    """Read spec files, or standard input for `-`, and refuse at once those that cannot be specs."""
    sources = []
    for path in paths:
        source = Source.open(path)
        if source.name.endswith(FLAGS_SUFFIX):
            raise InputError(f"{printable(source.name)} is a flags file; give the spec that it names")
        content, name = source.read(MAX_SPEC_BYTES + 4), printable(source.name)
        if len(content) > MAX_SPEC_BYTES:
            limit = f"{MAX_SPEC_BYTES >> 20} MiB"
            raise InputError(f"{name} is over the limit of {limit} for a spec; is it a model?")
        if not content.strip():
            raise InputError(f"{name} is empty; give a tuning spec in MLIR text or bytecode")
        if not content.startswith(BYTECODE_MAGIC):
            if b"\0" in content:
                raise InputError(f"{name} is neither UTF-8 text nor MLIR bytecode, so it is not a spec")
            content = re.sub(rb"\r(?!\n)", b"\n", content)  # A lone CR ends a comment, as it does for MLIR.
        sources.append(Source(source.name, content))
    if not sources:
        raise InputError("give at least one tuning spec")
    return tuple(sources)


def stage_of(source: Source) -> Stage:
    """Tell a spec for an earlier stage, in text or bytecode, from a tuning spec."""
    content = source.read(MAX_SPEC_BYTES)
    if ENTRY.encode() in content or ENTRY_MARK.encode() in content:
        return Stage.TUNING
    found = (stage for stage in Stage if all(n.encode() in content for n in (stage.entry, stage.annotation)))
    return next(found, Stage.TUNING)


def refuse_rewrite_specs(sources: Iterable[Source], verb: str) -> None:
    for source in (one for one in sources if stage_of(one) is Stage.REWRITES):
        raise InputError(
            f"{printable(source.name)} is a rewrite spec, which cannot be {verb}; "
            "leave it out, and run `tune --pipeline` for a new one"
        )


def spec_text(source: Source) -> str:
    """Return a spec's text, which is empty for bytecode. Bytes that are not UTF-8 survive a round trip."""
    content = source.read()
    text = "" if content.startswith(BYTECODE_MAGIC) else content.decode(errors="surrogateescape")
    if Text(text).depth() > MAX_NESTING:
        raise InputError(f"{printable(source.name)} nests brackets deeper than the limit of {MAX_NESTING}")
    return text


def read_header(source: Source) -> dict[str, str]:
    """Return the `// name: value` lines that a spec starts with, such as its target."""
    header: dict[str, str] = {}
    for line in map(str.strip, source.read(1 << 16).decode(errors="replace").split("\n")):
        if line and not line.startswith("//"):
            break
        if (found := re.fullmatch(r"// (\w+): (.+)", line)) and found[1] in HEADER_FIELDS:
            header.setdefault(found[1], printable(found[2]))
    return header


def read_spec(compiler: Compiler, source: Source) -> Spec:
    """Parse a spec. A `SpecError` says why IREE cannot load it, and names `specmgr upgrade` if it is old."""
    text = spec_text(source)
    try:
        module = compiler.parse(source)
    except CompileError as error:
        raise _parse_error(source, text, error) from error
    if not find_ops(module, "transform.named_sequence") and find_ops(module, *CODE_OPS):
        raise _is_a_model(source)
    lines = text.split("\n")
    symbols = {symbol.path: symbol for symbol in _symbols(source.name, module, (), lines)}
    for symbol in symbols.values():
        scope, uses = symbol.path[:-1], mlir.symbol_uses(symbol.ops)
        symbol.uses = {use: symbols[scope + use] for use in uses if scope + use in symbols}
    listed, stage = tuple(symbols.values()), stage_of(source)
    _check_depth(source.name, listed)
    entries = _entries(source.name, listed, stage)
    inlined: set[Symbol] = set()
    steps = tuple(step for entry in entries for step in _steps(entry, inlined))
    spec = Spec(source.name, module, read_header(source), listed, entries, steps, frozenset(inlined), stage)
    for rule in spec.rules:
        for part in (rule.matcher, rule.action):
            if part and part.body is None:
                raise _entry_error(source.name, part.line, f"@{part.name} is declared but has no body")
    return spec


def _parse_error(source: Source, text: str, error: CompileError) -> InputError:
    if "named_sequence" not in text and re.search(r"\b(func|util)\.func\b", text):
        return _is_a_model(source)
    migrated, applied = migrate(text)
    if changes := ", ".join(migration.name for migration, _ in applied) or removed_feature(Text(migrated)):
        code, message = "stale-syntax", error.first.message.partition(" to be one of: ")[0]
        message += f": this spec is for an IREE older than {COMPILER_VERSION} ({changes}); run {_UPGRADE}"
    else:
        code, message = "parse-error", error.first.message
        if not text:
            message += f"; if another release wrote this bytecode, print it as text there and run {_UPGRADE}"
    line, column = (error.first.line, error.first.column) if text else (0, 0)
    return SpecError(Finding(code, "error", source.name, line, None, message, column))


def _is_a_model(source: Source) -> InputError:
    return InputError(f"{printable(source.name)} is a model, not a tuning spec: it has no named sequence")


def _entry_error(file: str, line: int, message: str) -> SpecError:
    return SpecError(Finding("entry-point", "error", file, line, None, message))


def _symbols(file: str, module: Any, scope: SymbolPath, lines: list[str]) -> Iterator[Symbol]:
    """Yield a module's symbols, and those of the spec modules in it, which IREE's linker makes."""
    for index, op in enumerate(top_level_ops(module)):
        place, line, _ = mlir.file_position(op.location)
        named = "sym_name" in op.attributes
        if op.name == "builtin.module" and "transform.with_named_sequence" in op.attributes:
            yield from _symbols(file, op, (*scope, symbol_name(op) if named else f"#{index}"), lines)
        elif not named:
            raise _entry_error(file, line, f"IREE never runs this {op.name}; put it in a named sequence")
        else:
            comment = comment_above(lines, line) if place == file else ()
            yield Symbol((*scope, symbol_name(op)), op, line, comment)


def comment_above(lines: list[str], line: int) -> tuple[str, ...]:
    first = last = min(line, len(lines)) - 1
    while first > 0 and lines[first - 1].lstrip().startswith("//"):
        first -= 1
    return tuple(printable(comment.strip().expandtabs()) for comment in lines[first:last])


def _check_depth(file: str, symbols: Iterable[Symbol]) -> None:
    level = set(symbols)
    for _ in range(MAX_NESTING):
        level = {used for symbol in level for used in symbol.uses.values() if used is not symbol}
    if level:
        name = printable(file)
        raise InputError(f"{name} has symbols that use one another in a loop, or over {MAX_NESTING} deep")


def _entries(file: str, symbols: tuple[Symbol, ...], stage: Stage) -> tuple[Symbol, ...]:
    candidates = [s for s in symbols if s.name == stage.entry or ENTRY_MARK in s.op.attributes]
    called = set(reachable(used for s in candidates for used in s.uses.values() if used is not s))
    entries = tuple(symbol for symbol in candidates if symbol not in called)
    if not entries:
        message = f"no entry point: name a sequence @{ENTRY}, or mark it {ENTRY_MARK}"
        if any(symbol.name == PREPROCESSING_ENTRY for symbol in symbols):
            hint = f"With @{PREPROCESSING_ENTRY}, it looks like a spec for preprocessing, not for tuning"
            message += f". {hint}"
        raise _entry_error(file, 0, message)
    for entry in entries:
        if entry.body is None or len(entry.body.arguments) != 1:
            message = f"the entry point @{entry.name} must be a sequence with a body and one argument"
            raise _entry_error(file, entry.line, message)
    return entries


def _steps(entry: Symbol, inlined: set[Symbol]) -> list[Walk | str]:
    """Split an entry point into walks and prints. One that does more than match, include and print stays whole."""
    whole: list[Walk | str] = [Walk((Rule(entry, None),))]
    steps: list[Walk | str] = []
    roots, opened = {entry.body.arguments[0]}, {entry}
    for op in top_level_ops(entry.op):
        if len(op.operands) > 1 or len(op.results) > 1 or not roots.issuperset(op.operands):
            return whole
        if op.name == "transform.foreach_match":
            pairs = zip(op.attributes["matchers"], op.attributes["actions"], strict=True)
            rules = tuple(Rule(entry.uses[path_of(m)], entry.uses[path_of(a)]) for m, a in pairs)
            steps.append(Walk(rules, "restrict_root" in op.attributes))
        elif op.name == "transform.include" and op.operands:
            callee = entry.uses[path_of(op.attributes["target"])]
            if callee.body is None or (op.results and not _returns_its_root(callee)):
                return whole
            steps += _steps(callee, opened)
            # A helper that stays whole may be a condition on the ops after it.
            if callee not in opened and ENTRY_MARK not in callee.op.attributes:
                return whole
        elif op.name == "transform.print":
            printed = mlir.op_text(op).strip()
            steps.append(re.sub(r"^transform\.print %\S+", "transform.print %func", printed))
        elif op.name != "transform.yield":
            return whole
        roots.update(op.results)
    inlined |= opened
    return steps


def _returns_its_root(sequence: Symbol) -> bool:
    if ENTRY_MARK in sequence.op.attributes:
        return True
    value = sequence.body.operations[-1].operands[0]
    while value != sequence.body.arguments[0]:
        if value.owner.name != "transform.foreach_match":
            return False
        value = value.owner.operands[0]
    return True
