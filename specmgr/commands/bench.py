"""The `bench` command: time a model, or each of its dispatches, with no spec and with each of several."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.commands.release_check import require_working_release
from specmgr.core import stats
from specmgr.core.calls import SizeUse
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import Source, StrPath, is_same_file
from specmgr.core.records import Dispatch
from specmgr.core.stats import KERNEL_MARGIN, MODEL_MARGIN, Rounds
from specmgr.generators.rules import Candidate, ExistingRules
from specmgr.iree.flags import named_target
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.measure.context import (
    TuneContext,
    open_context,
    selection_of,
    unused_file_warnings,
    with_imported_data,
)
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.protocols import Built
from specmgr.measure.race import joined_races, not_finite_warning, race_dispatch
from specmgr.measure.records import Race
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

BASELINE = "baseline"

_NOTABLE_DRIFT = 0.05


@dataclass(frozen=True)
class Measurement:
    """One contestant's times, for the whole model or for one dispatch."""

    name: str
    """`baseline` or a spec's file. With `dispatches`, the dispatch's name comes first."""
    median_us: float | None = None
    p20_us: float | None = None
    p80_us: float | None = None
    samples: int = 0
    speedup: float | None = None
    verdict: stats.Verdict | None = None
    interval: tuple[float, float] | None = None
    """The 99% confidence interval of the speedup."""
    spec: str | None = None
    dispatch: str | None = None
    calls: int | None = None
    share: float | None = None
    """Of this contestant's time in all dispatches, weighted by calls."""
    tflops: float | None = None
    gb_per_s: float | None = None
    bank_conflicts: float | None = None
    """The percentage of the time, from 0 to 100, that they stall LDS. Only rocprof measures it."""
    problem: str | None = None
    """Why it was not measured."""
    conclusive: bool | None = None
    """False where the verdict is `same` only because the noise is too large to tell."""
    at: str | None = None
    """The size of `--at` that it is for. With several sizes, a whole model's rows with none are the weighted means."""
    function: str | None = None
    """The `--call` that it is for. With several calls, a whole model's rows with none are for all of them."""


@dataclass(frozen=True)
class BenchResult:
    """What `bench` measured, with the baseline first."""

    results: tuple[Measurement, ...]
    target: str
    device: str
    warnings: tuple[str, ...]
    failed: bool
    """Whether a spec did not compile, or gave other outputs."""


def bench(
    model: StrPath,
    specs: Sequence[StrPath] = (),
    options: ModelOptions | None = None,
    *,
    dispatches: bool = False,
) -> BenchResult:
    """Race the untuned model against the model with each spec, once their outputs have been compared.

    A flags file may stand in place of a spec. It is built under its own options, and the baseline under the user's.
    """
    require_working_release(runs=True)
    options = options or ModelOptions()
    if options.timing.timer != "do-bench" and not dispatches:
        raise InputError(f"--timer {options.timing.timer} times single kernels; add --dispatches")
    source, (given, named) = open_model(model, trust=options.trust), read_flags(options.compiler_flags)
    options = with_imported_data(replace(options, compiler_flags=given.naming()), source)
    paths = [*specs, *(name for name in named if not any(is_same_file(name, spec) for spec in specs))]
    contestants = [_open_contestant(path, given.flags) for path in paths]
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
        warnings = [*unused_file_warnings(lowering, context.parameter_keys), *state_copy_warnings(lowering)]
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
        if dispatches:
            results = _bench_dispatches(context, plain, rules, repaired, warnings)
        else:
            results = _bench_model(context, builds, repaired, warnings)
        return BenchResult(
            results=tuple(results),
            target=context.target.name,
            device=context.product or "",
            warnings=tuple(dict.fromkeys([*context.evaluator.warnings, *warnings])),
            failed=any(result.problem and result.spec for result in results),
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
    context: TuneContext, builds: Sequence[tuple[str, Build]], repaired: Sequence[Task], warnings: list[str]
) -> list[Measurement]:
    compiler, bench = context.lower(context.own), ModelBench(context)
    context.check_memory(dispatch for dispatch in compiler.lowering.dispatches if dispatch.calls)
    matched = {task.matcher: task.members for task in repaired}
    baseline, _ = with_configs(context, context.own, matched, lambda member: member.baseline.config)
    linked = (
        build.with_spec(compiler.link(None, [build.spec])) if build.spec else build for _, build in builds
    )
    race = bench.race(
        [bench.compile_once(build).result() for build in (baseline, *linked)], compiler.lowering
    )
    if fault := race.faults[0]:
        raise SpecmgrError(f"cannot time the model: {fault.message}")
    if race.weakness:
        warnings.append(f"{race.weakness}, so a wrong result could pass; give real --input and --parameters")
    warnings += _drift_warning("the model", race.drift)
    sizes, names = [size.at for size in compiler.lowering.sizes], [None, *(name for name, _ in builds)]

    def rows(table: Sequence[Rounds], **labels: Any) -> list[Measurement]:
        return [
            replace(
                _measurement(name, rounds, table[0], MODEL_MARGIN, fault.message if fault else None), **labels
            )
            for name, rounds, fault in zip(names, table, race.faults, strict=True)
        ]

    found = [] if len(sizes) == 1 else rows(race.rounds)
    for at, table in zip(sizes, race.by_size, strict=True):
        found += rows(table, at=at)
    for call, table in zip(compiler.lowering.named_calls, race.by_call, strict=True):
        found += rows(table, function=call.function, calls=call.repeats)
    return found


def _bench_dispatches(
    context: TuneContext,
    specs: Sequence[Source],
    rules: Sequence[ExistingRules],
    repaired: Sequence[Task],
    warnings: list[str],
) -> list[Measurement]:
    lowering = context.lower(context.own).lowering
    replaced = {m.id: m for task in repaired for m in task.members}
    called = [d for d in lowering.dispatches if d.calls]
    runnable, names = [d for d in called if d.launches], [None, *(spec.name for spec in specs)]
    context.check_memory(runnable)
    candidates, results, sizes = [], [], [size.at for size in lowering.sizes]
    for d in runnable:
        ruled = (own[d.id].candidate if d.id in own else Candidate(d) for own in rules)
        candidates += [Candidate(replaced.get(d.id, d)), *ruled]
    built = iter(context.evaluator.build(candidates))
    for dispatch in (replaced.get(d.id, d) for d in runnable):
        code = [next(built) for _ in names]
        for use in dispatch.sizes if sizes else [SizeUse("", 0, dispatch.calls)]:
            race = _settled_race(context.evaluator, dispatch, use.launch, code)
            warnings += _drift_warning(dispatch.name, race.drift)
            for name, entry in zip(names, race.entries, strict=True):
                problem = f"{entry.failure.status}: {entry.failure.message}" if entry.failure else None
                found = _measurement(name, entry.rounds, race.entries[0].rounds, KERNEL_MARGIN, problem)
                results.append(
                    _for_dispatch(replace(found, bank_conflicts=entry.bank_conflicts), dispatch, use)
                )
    totals = defaultdict[object, float](float)
    for found in results:
        totals[found.spec, found.at] += _weight(found)
    results = [replace(r, share=_weight(r) / totals[r.spec, r.at]) if r.median_us else r for r in results]
    results.sort(key=lambda found: sizes.index(found.at) if found.at else 0)
    for d in (d for d in called if not d.launches):
        problem = d.skip_reason or "its sizes depend on the model's data"
        results.append(_for_dispatch(Measurement(BASELINE, problem=problem), d, SizeUse("", 0, d.calls)))
    return results


def _settled_race(evaluator: Evaluator, dispatch: Dispatch, launch: int, built: Sequence[Built]) -> Race:
    races: list[Race] = []

    def race_again() -> bool:
        races[:] = joined_races(races, [race_dispatch(evaluator, dispatch, launch, built, drift=True)])
        ran = (entry.rounds for entry in races[0].entries if all(entry.rounds) and not entry.failure)
        return stats.any_unsettled(map(stats.medians, ran), KERNEL_MARGIN)

    stats.race_until_settled(race_again)
    [race] = races
    if not race.finite:
        evaluator.warnings.append(not_finite_warning(dispatch))
    return race


def _measurement(
    spec: str | None, rounds: Rounds, baseline: Rounds, margin: float, problem: str | None
) -> Measurement:
    if problem or not (rounds and all(rounds)):
        return Measurement(spec or BASELINE, spec=spec, problem=problem or "not measured")
    samples = [sample for one in rounds for sample in one]
    median_us, p20_us, p80_us = stats.percentiles(samples)
    found = Measurement(spec or BASELINE, median_us, p20_us, p80_us, len(samples), spec=spec)
    if spec is None or not all(baseline):
        return found
    gain = stats.compare(stats.medians(baseline), stats.medians(rounds), margin)
    # As in `stats.paired_time_us`, the times are scaled so that their ratio to the baseline's is the speedup.
    scale = stats.percentiles([sample for one in baseline for sample in one])[0] / gain.speedup / median_us
    found = replace(found, median_us=scale * median_us, p20_us=scale * p20_us, p80_us=scale * p80_us)
    found = replace(found, speedup=gain.speedup, verdict=gain.verdict, interval=(gain.low, gain.high))
    return replace(found, conclusive=gain.conclusive)


def _for_dispatch(found: Measurement, dispatch: Dispatch, use: SizeUse) -> Measurement:
    name = f"{dispatch.name} {found.spec}" if found.spec else dispatch.name
    found = replace(found, name=name, dispatch=dispatch.name, calls=use.calls, at=use.at or None)
    if found.median_us is None:
        return found
    op, flops = dispatch.op, sum(dispatch.work_at(use.launch).matmul_flops.values())
    if op.kind in ("attention", "contraction", "convolution"):
        return replace(found, tflops=(flops or 2 * math.prod(op.sizes)) / found.median_us / 1e6)
    moved = sum(
        tensor.size_bytes * (tensor.read + tensor.written) for tensor in dispatch.launches[use.launch].tensors
    )
    # A gather reads only some rows of its table.
    return found if dispatch.indexed else replace(found, gb_per_s=moved / found.median_us / 1000)


def _weight(found: Measurement) -> float:
    return (found.median_us or 0) * (found.calls or 0)


def _drift_warning(subject: str, drift: float | None) -> list[str]:
    if drift is None or abs(math.log(drift)) < math.log1p(_NOTABLE_DRIFT):
        return []
    change = f"the baseline of {subject} drifted by {drift - 1:+.0%} during the run"
    return [f"{change}; the device is busy, or its clock is changing"]
