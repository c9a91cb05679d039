"""Find the ways in which specs would fail silently, alone and on models, for one target or several."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import CompileError, InputError, WorkerError, WorkerTimeoutError, printable
from specmgr.core.files import Source, StrPath
from specmgr.core.records import Flags
from specmgr.core.worker import Worker, compiling
from specmgr.devices import resolve_target
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import named_target
from specmgr.iree.ir.executables import keep_only
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.model.open import open_model, parse_model
from specmgr.specs.analysis import analyze
from specmgr.specs.apply import Choice, configure_with, match_each_rule
from specmgr.specs.build import flags_file_findings, is_flags_file, unpack_flags_files
from specmgr.specs.lint.on_model import ModelMatches, preprocessing_findings
from specmgr.specs.lint.results import CheckResult, RuleMatches, RuleUse, merged
from specmgr.specs.lint.static import OwnRules, guarded_off, lint, other_options, shadowed
from specmgr.specs.preprocessing import lower_with
from specmgr.specs.read import read_header, read_spec
from specmgr.specs.spec import Finding, Origin, Rule, Spec, SpecError, Stage
from specmgr.tuning.repairs import KnownMiscompiles, miscompile_finding

# Where a model does not compile, each of its dispatches gets this share of the time limit to show if it is the cause.
_DISPATCH_SHARE = 0.1


@dataclass(frozen=True)
class CheckCase:
    """Specs as they would be linked for one model and one target."""

    sources: Sequence[Source]
    model: Source | None
    target: str
    flags: Flags
    all_targets: Sequence[str] = ()
    """The targets that share these specs. A rule that was tuned for another of them is left out here."""


def check(
    specs: Sequence[StrPath],
    *,
    model: StrPath | None = None,
    models: Sequence[StrPath] = (),
    target: str | None = None,
    targets: Sequence[str] = (),
    compiler_flags: Sequence[str] = (),
    trust: bool = False,
) -> CheckResult:
    """Check specs as they would be linked, in this order, for each target. Match them on each model, and compile it.

    With no target, it is the one that the flags name, or else those that the specs were tuned for, or else `auto`
    if there is a model. A flags file may stand in place of a spec.
    """
    require_working_release()
    sources, flags = unpack_flags_files(specs, compiler_flags)
    paths = dict.fromkeys(os.fspath(path) for path in (model, *models) if path is not None)
    opened: list[Source | None] = [open_model(path, trust=trust) for path in paths]
    given = [name for name in (target, *targets) if name]
    names = target_names(given or implied_targets(sources, flags) or (["auto"] if opened else []), flags)
    if not names:
        with Worker(Compiler) as worker, compiling(source.name for source in sources):
            results = [worker.call(inspect, sources, None, None, None, flags or None)[0]]
    else:
        cases = [CheckCase(sources, one, name, flags, names) for name in names for one in opened or [None]]
        results = check_cases(cases)
    files = [*filter(is_flags_file, specs), *(flag[1:] for flag in compiler_flags if flag.startswith("@"))]
    of_files, result = [found for file in files for found in flags_file_findings(file)], merged(results)
    return replace(result, findings=(*of_files, *result.findings))


def target_names(targets: Sequence[str], flags: Flags = ()) -> list[str]:
    """Return the distinct names of these targets, with `auto` resolved for this machine."""
    return list(dict.fromkeys(resolve_target(name.strip().lower(), flags).name for name in targets))


def implied_targets(sources: Sequence[Source], flags: Flags) -> list[str]:
    """Return the target that the flags name, or else those that the specs were tuned for."""
    if named := named_target(flags):
        return [named]
    targets: list[str] = []
    for source in sources:
        if stated := read_header(source).get("target"):
            targets.append(stated)
        else:
            lines = map(str.strip, source.read().decode(errors="replace").split("\n"))
            origins = filter(None, map(Origin.read, lines))
            targets += (origin.header["target"] for origin in origins if "target" in origin.header)
    return list(dict.fromkeys(map(printable, targets)))


def check_cases(cases: Sequence[CheckCase]) -> list[CheckResult]:
    """Check each case by itself. Those with the same target and flags share a compiler."""
    for target in list(dict.fromkeys(case.target for case in cases))[1:]:
        chip_of(target)  # A misspelt name should not wait until the first target's models are compiled.
    results: dict[int, CheckResult] = {}
    for target, flags in dict.fromkeys((case.target, case.flags) for case in cases):
        worker, chip = start_compiler(Target.parse(target), flags)
        with worker:
            for index, case in enumerate(cases):
                if (case.target, case.flags) == (target, flags):
                    results[index] = _check_case(worker, chip, case)
    return [results[index] for index in range(len(cases))]


def chip_of(target: str) -> Chip:
    """Ask the compiler to describe a target's chip. It raises `InputError` for one that it does not know."""
    worker, chip = start_compiler(Target.parse(target))
    worker.close()
    return chip


def inspect(
    compiler: Compiler,
    sources: Sequence[Source],
    model: Source | None,
    chip: Chip | None,
    target: str | None,
    flags: Flags | None = None,
    other_targets: Collection[str] = (),
) -> tuple[CheckResult, list[Choice] | None]:
    """Run the checks that need no code generation, in a worker.

    Also return who chose each dispatch's config, or None if no model could be configured.
    `flags` are those that the specs are used under, if that is known. Rules for `other_targets` are left out.
    """
    specs, findings = [], []
    for source in sources:
        try:
            specs.append(_read(compiler, source, OwnRules(chip, other_targets) if chip else None))
        except SpecError as error:
            findings.append(error.finding)
    with compiler.context:
        analyses = {rule: analyze(rule) for spec in specs for rule in spec.rules}
        names = (target, chip.arch) if target and chip else ()
        findings += (found for spec in specs for found in lint(spec, analyses, chip, names))
        by_stage = {stage: [spec for spec in specs if spec.stage is stage] for stage in Stage}
        findings += (found for own in by_stage.values() for found in shadowed(own, analyses))
    if chip:
        findings += guarded_off(compiler, specs, chip)
    if flags is not None:
        findings += other_options(specs, flags)
    applied: dict[Rule | None, list[str]] = defaultdict(list)
    choices = None
    if model is not None and chip:
        module, tuning = parse_model(compiler, model), by_stage[Stage.TUNING]
        effects = lower_with(compiler, module, specs)
        applied |= {rule: list(effect.dispatches) for rule, effect in effects.items()}
        hidden = {(found.file, found.rule) for found in findings if found.code == "shadowed"}
        findings += (f for f in preprocessing_findings(specs, effects) if (f.file, f.rule) not in hidden)
        try:
            outcome = configure_with(compiler, copy := module.clone(), tuning)
            wrong = KnownMiscompiles(compiler, module, chip).among(copy, [choice for choice, _ in outcome])
            copy.erase()
            matches = match_each_rule(compiler, module, tuning)
        except CompileError as error:
            findings.append(_failure(model, None, str(error)))
        else:
            choices = [choice for choice, _ in outcome]
            for choice, rule in outcome:
                applied[rule].append(choice.dispatch)
            findings += (miscompile_finding(model, choice) for choice in wrong)
            findings += ModelMatches(module, tuning, analyses, outcome, matches).findings(findings)
    order = {source.name: index for index, source in reversed(list(enumerate(sources)))}
    findings.sort(key=lambda found: (order.get(found.file, len(sources)), found.line))

    def matches_of(spec: Spec, rule: Rule) -> RuleMatches:
        dispatches = None if choices is None else tuple(applied[rule])
        uses = (RuleUse(model.name, target, dispatches),) if model and target and dispatches else ()
        origins = (origin.file for origin in rule.origins)
        return RuleMatches(spec.file, rule.name, dispatches, next(origins, None), uses)

    rules = tuple(matches_of(spec, rule) for spec in specs for rule in spec.rules)
    targets, models = (target,) if target else (), (model.name,) if model else ()
    return CheckResult(tuple(findings), rules, target, targets, models), choices


def compile_findings(
    worker: Worker[Compiler],
    model: Source,
    sources: Sequence[Source],
    choices: Sequence[Choice],
    own: OwnRules | None = None,
) -> list[Finding]:
    """Compile the model with the specs and, if that fails, find the rules at fault."""

    def failure_with(specs: Sequence[Source], dispatch: str | None = None) -> str | None:
        try:
            limit_s = _DISPATCH_SHARE * worker.timeout_s if dispatch else None
            worker.call(_compile, model, specs, dispatch, own, timeout_s=limit_s)
        except CompileError as error:
            return error.first.message
        except WorkerTimeoutError as error:
            return f"the compiler hung: {error}"
        except WorkerError as error:
            return f"the compiler crashed: {error}"
        return None

    if (failure := failure_with(sources)) is None:
        return []
    suspects = [choice for choice in choices if choice.chosen_by == "rule"]
    failures = [(choice, failure_with(sources, choice.dispatch)) for choice in suspects]
    if findings := [_failure(model, choice, reason) for choice, reason in failures if reason]:
        return findings
    if baseline := failure_with(()):
        where = f" for {own.chip.arch}" if own and own.chip.backend != "cpu" else ""
        raise InputError(f"{model.name} does not compile{where} even with no spec: {baseline}")
    return [_failure(model, None, failure)]


def _check_case(worker: Worker[Compiler], chip: Chip, case: CheckCase) -> CheckResult:
    other_targets = [name for name in case.all_targets if name != case.target]
    in_use = case.flags if case.model or case.flags else None
    with compiling(source.name for source in ([case.model] if case.model else case.sources)):
        result, choices = worker.call(
            inspect, case.sources, case.model, chip, case.target, in_use, other_targets
        )
    loaded = [spec for spec in case.sources if any(rule.file == spec.name for rule in result.rules)]
    if case.model is None or choices is None:
        return result
    failures = compile_findings(worker, case.model, loaded, choices, OwnRules(chip, other_targets))
    return replace(result, findings=(*result.findings, *failures))


def _read(compiler: Compiler, source: Source, own: OwnRules | None) -> Spec:
    spec = read_spec(compiler, source)
    return own.of(spec) if own else spec


def _failure(model: Source, choice: Choice | None, reason: str) -> Finding:
    reason = reason.strip().partition("\n")[0]
    if choice is None or choice.spec is None:
        message = f"does not compile with these specs: {reason}"
        return Finding("compile-error", "error", model.name, 0, None, message)
    message = f"{choice.dispatch} does not compile with the config of @{choice.rule}: {reason}"
    return Finding("compile-error", "error", choice.spec, choice.spec_line, choice.rule, message)


def _compile(
    compiler: Compiler, model: Source, sources: Sequence[Source], dispatch: str | None, own: OwnRules | None
) -> None:
    """Compile the whole model, or only the executable that holds one dispatch."""
    specs = [_read(compiler, source, own) for source in sources]
    lower_with(compiler, module := parse_model(compiler, model), specs)
    if dispatch:
        keep_only(module, dispatch)
    configure_with(compiler, module, [spec for spec in specs if spec.stage is Stage.TUNING])
    compiler.run(module, "executable-configurations", "hal" if dispatch else "end")
