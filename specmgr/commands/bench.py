"""The `bench` command: time a model, or each of its dispatches, with no spec and with each contestant."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specmgr.commands.bench_gate import LossLimit
from specmgr.commands.bench_profile import profile, totals
from specmgr.commands.bench_results import BenchResult, Measurement, drift_warning, measurement
from specmgr.commands.release_check import require_working_release
from specmgr.core.calls import WAIT
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import Source, StrPath, is_same_file
from specmgr.core.stats import MODEL_MARGIN, Rounds
from specmgr.devices import runs_on
from specmgr.iree.flags import named_target
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.target import Chip
from specmgr.iree.vmfb import ModuleInfo, read_module
from specmgr.measure.context import (
    TuneContext,
    open_context,
    selection_of,
    unused_file_warnings,
    with_imported_data,
)
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.records import CompiledModel
from specmgr.model.extract import Lowering
from specmgr.model.open import open_model
from specmgr.options import ModelOptions, Options
from specmgr.specs.build import Build, is_flags_file, read_flags
from specmgr.specs.read import open_specs, stage_of
from specmgr.tuning.advice import state_copy_warnings
from specmgr.tuning.baseline import with_known_repair
from specmgr.tuning.plan import make_plan
from specmgr.tuning.rules import with_configs
from specmgr.tuning.task import Task


@dataclass(frozen=True)
class _Module:
    """A contestant that is already compiled."""

    name: str
    vmfb: bytes = field(repr=False)
    info: ModuleInfo


def bench(
    model: StrPath,
    specs: Sequence[StrPath] = (),
    options: ModelOptions | None = None,
    *,
    dispatches: bool = False,
    vmfbs: Sequence[StrPath] = (),
    fail_if_slower: float | None = None,
) -> BenchResult:
    """Race the untuned model against each spec and each vmfb, once their outputs have been compared.

    A flags file may stand in place of a spec. It is built under its own options, and the baseline under the user's.
    With `fail_if_slower`, the result has `failed` if a contestant clearly takes over so many percent longer.
    """
    require_working_release(runs=True)
    options = options or ModelOptions()
    if options.timing.timer != "do-bench" and not dispatches:
        raise InputError(f"--timer {options.timing.timer} times single kernels; add --dispatches")
    if dispatches and (vmfbs or fail_if_slower is not None):
        raise InputError(
            f"{'--vmfb' if vmfbs else '--fail-if-slower'} is for whole models; leave out --dispatches"
        )
    limit = None if fail_if_slower is None else LossLimit(fail_if_slower)
    modules = list(map(_open_module, vmfbs))
    source, (given, named) = open_model(model, trust=options.trust), read_flags(options.compiler_flags)
    options = with_imported_data(replace(options, compiler_flags=given.naming()), source)
    paths = [*specs, *(name for name in named if not any(is_same_file(name, spec) for spec in specs))]
    contestants = [_open_contestant(path, given.flags) for path in paths]
    if limit and not (contestants or modules):
        raise InputError("--fail-if-slower has nothing to judge; give a --spec or a --vmfb")
    for name in (name for name, build in contestants if dispatches and build.untuned != Build()):
        raise InputError(
            f"{name} changes the dispatches, so --dispatches cannot pair them; give it after -- with @"
        )
    if options.target == "auto" and not named_target(given.flags):
        targets = (named_target(build.flags) for _, build in contestants)
        options = replace(options, target=next(filter(None, targets), "auto"))
    selection = selection_of(options, needs_one_function=not dispatches)
    with open_context(source, options, selection, compiles=dispatches, runs=True) as context:
        compiler = context.lower(context.own)
        lowering = compiler.lowering
        for module in modules:
            _check_module(module, context, lowering)
        warnings = [*unused_file_warnings(lowering, context.parameter_keys), *state_copy_warnings(lowering)]
        warnings += lowering.warnings if dispatches else ()
        repaired = _repaired_tasks(context, lowering, warnings)
        builds = [(name, _with_own_flags(context, name, build)) for name, build in contestants]
        plain = [build.spec for _, build in contestants if build.spec and build.untuned == Build()]
        rules = [compiler.existing_rules([spec]) for spec in plain]
        timed = {d.id for d in lowering.dispatches if not dispatches or d.is_launched}
        idle = (spec.name for spec, found in zip(plain, rules, strict=True) if timed.isdisjoint(found))
        advice = "`specmgr check --model` says why"
        warnings += (f"{name} configures no dispatch of this model; {advice}" for name in idle)
        for _, build in builds:
            found = compiler.other_options([build.spec], build.untuned.naming()) if build.spec else ()
            warnings += (f"{finding.file} was {finding.message}" for finding in found)
        whole: list[Measurement] = []
        if dispatches:
            results = profile(context, plain, rules, repaired, warnings)
            try:
                whole = _bench_model(context, builds, repaired, warnings)
            except SpecmgrError as error:
                warnings.append(f"the time outside the kernels is not known: {error}")
            warnings += (
                f"as a whole model, {found.name}: {found.problem}" for found in whole if found.problem
            )
        else:
            results = _bench_model(context, builds, repaired, warnings, modules, limit)
        errors = tuple(limit.messages(results, "slower", "too_noisy")) if limit else ()
        warnings += limit.messages(results, "undecided") if limit else ()
        return BenchResult(
            results=tuple(results),
            target=context.target.name,
            device=context.product or "",
            warnings=tuple(dict.fromkeys([*context.evaluator.warnings, *warnings])),
            failed=bool(errors) or any(result.problem and result.spec for result in results),
            errors=errors,
            totals=tuple(totals(results, whole)) if dispatches else (),
        )


def _open_module(path: StrPath) -> _Module:
    source = Source.open(path)
    vmfb = source.read()
    return _Module(source.name, vmfb, read_module(source.name, vmfb))


def _check_module(module: _Module, context: TuneContext, lowering: Lowering) -> None:
    """Refuse a module that cannot race this model here. The race compares its arguments and its outputs."""
    name, functions, targets = module.name, module.info.functions, module.info.targets
    assert context.device is not None
    chips = (Chip(*target) for target in targets if target[0] == context.target.backend)
    if targets and not any(runs_on(chip, context.device) for chip in chips):
        built_for = " and ".join(arch for _, arch in targets)
        raise InputError(f"{name} is for {built_for}, but the target is {context.target.name}")
    for call in (call for call in lowering.requests[0] if call.function not in functions):
        raise InputError(
            f"{name} has no function @{call.function}, so it is not a build of {context.source.name}"
        )
    if lowering.has_state and WAIT not in functions:
        raise InputError(
            f"{context.source.name} has state, and {name} lacks the functions that reset it between samples; "
            "give its spec or its flags file with --spec, or a module that `specmgr tune --vmfb` wrote"
        )


def _open_contestant(path: StrPath, typed: Sequence[str]) -> tuple[str, Build]:
    """Return the name and the build of a flags file, or of a spec of any stage."""
    if is_flags_file(path):
        return os.fspath(path), Build.load(path, typed).opened()
    [spec] = open_specs([path])
    return spec.name, Build().with_spec(spec, stage_of(spec))


def _with_own_flags(context: TuneContext, name: str, build: Build) -> Build:
    """Add a contestant to the run's own flags. It must be for the run's target."""
    own, target = context.own, named_target(build.flags)
    if target and target.lower() not in (context.target.name, context.chip.arch):
        raise InputError(f"{name} is for {target}, but the target is {context.target.name}")
    added = context.for_this_machine(build).added_to(own)
    return Build(own.with_flags(added.flags).flags, {**own.specs, **build.specs})


def _repaired_tasks(context: TuneContext, lowering: Lowering, warnings: list[str]) -> list[Task]:
    """Repair the defaults that are known to be wrong, which would make every spec that is right look wrong."""
    if not any(is_miscompiled(dispatch, context.chip, dispatch.default) for dispatch in lowering.dispatches):
        return []
    tasks = make_plan(lowering.dispatches, context.chip, Options(triton=False)).tasks
    repaired = [own for task in tasks if (own := with_known_repair(task, context.chip)).baseline.is_repair]
    if names := [member.name for task in repaired for member in task.members]:
        warnings.append(
            f"IREE's own config gives WRONG RESULTS for {len(names)} of the dispatches, such as {names[0]}, "
            "so the baseline gives those a config that is right"
        )
    return repaired


def _bench_model(
    context: TuneContext,
    builds: Sequence[tuple[str, Build]],
    repaired: Sequence[Task],
    warnings: list[str],
    modules: Sequence[_Module] = (),
    limit: LossLimit | None = None,
) -> list[Measurement]:
    compiler, bench = context.lower(context.own), ModelBench(context)
    context.check_memory(dispatch for dispatch in compiler.lowering.dispatches if dispatch.calls)
    matched = {task.matcher: task.members for task in repaired}
    baseline, _ = with_configs(context, context.own, matched, lambda member: member.baseline.config)
    linked = (
        build.with_spec(compiler.link(None, [build.spec])) if build.spec else build for _, build in builds
    )
    models = [bench.compile_once(build).result() for build in (baseline, *linked)]
    if modules:  # The driver assembles their PTX, so it has to assemble that of the others too.
        models = [replace(model, cubins={}) for model in models]
    models += (CompiledModel(module.vmfb, None) for module in modules)
    race_once = functools.partial(bench.race, models, compiler.lowering)
    race = limit.race(race_once) if limit else race_once()
    if fault := race.faults[0]:
        raise SpecmgrError(f"cannot time the model: {fault.message}")
    if race.weakness:
        warnings.append(f"{race.weakness}, so a wrong result could pass; give real --input and --parameters")
    warnings += drift_warning("the model", race.drift)
    sizes = [size.at for size in compiler.lowering.sizes]
    names = [None, *(name for name, _ in builds), *(module.name for module in modules)]

    def rows(table: Sequence[Rounds], **labels: Any) -> list[Measurement]:
        return [
            replace(
                measurement(name, rounds, table[0], MODEL_MARGIN, fault.message if fault else None), **labels
            )
            for name, rounds, fault in zip(names, table, race.faults, strict=True)
        ]

    found = [] if len(sizes) == 1 else rows(race.rounds)
    for at, table in zip(sizes, race.by_size, strict=True):
        found += rows(table, at=at)
    for call, table in zip(compiler.lowering.named_calls, race.by_call, strict=True):
        found += rows(table, function=call.function, calls=call.repeats)
    return list(map(limit.applied, found)) if limit else found
