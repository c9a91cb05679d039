"""The `bench` command: time a model, or each of its dispatches, with no spec and with each of several."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specmgr.commands.release_check import require_working_release
from specmgr.core import stats
from specmgr.core.calls import SizeUse
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import Source, StrPath, is_same_file
from specmgr.core.records import DEFAULT, Candidate, Dispatch, Flags
from specmgr.core.stats import KERNEL_MARGIN, MODEL_MARGIN, Rounds
from specmgr.generators.rules import ExistingRules
from specmgr.iree.flags import named_target, with_flags
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import SPLIT_SPEC_FLAG
from specmgr.measure.context import TuneContext, open_context
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Built, Race
from specmgr.measure.race import not_finite_warning, race_dispatch, until_settled
from specmgr.model.extract import Selection
from specmgr.model.open import open_model
from specmgr.options import ModelOptions
from specmgr.specs.build import FlagsFile, is_flags_file, take_specs
from specmgr.specs.read import is_split_spec, open_specs
from specmgr.tuning.imported_model import with_imported_data
from specmgr.tuning.model_builds import start_build
from specmgr.tuning.plan import make_plan
from specmgr.tuning.rules import repair_spec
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


@dataclass(frozen=True)
class BenchResult:
    """What `bench` measured, with the baseline first."""

    results: tuple[Measurement, ...]
    target: str
    device: str
    warnings: tuple[str, ...]
    failed: bool
    """Whether a spec did not compile, or gave other outputs."""


@dataclass(frozen=True)
class _Contestant:
    """A tuning spec, a split spec, or the whole build of a flags file."""

    name: str
    spec: Source | None
    flags: Flags = ()

    @property
    def specs(self) -> list[Source]:
        return [self.spec] if self.spec else []

    def added_to(self, context: TuneContext) -> Flags:
        """Return its flags that the run does not have. It must be for the run's target."""
        if (target := named_target(self.flags)) and target.lower() not in (
            context.target.name,
            context.chip.arch,
        ):
            raise InputError(f"{self.name} is for {target}, but the target is {context.target.name}")
        return tuple(flag for flag in self.flags if flag not in context.flags)


def _open_contestant(path: StrPath) -> _Contestant:
    if is_flags_file(path):
        found = FlagsFile.read(path)
        return _Contestant(os.fspath(path), open_specs([found.spec])[0] if found.spec else None, found.flags)
    [spec] = open_specs([path])
    if is_split_spec(spec):
        return _Contestant(spec.name, None, (f"{SPLIT_SPEC_FLAG}={spec.name}",))
    return _Contestant(spec.name, spec)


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
    source, (flags, named) = open_model(model), take_specs(options.compiler_flags)
    options = with_imported_data(replace(options, compiler_flags=flags), source)
    paths = [*specs, *(name for name in named if not any(is_same_file(name, spec) for spec in specs))]
    contestants = list(map(_open_contestant, paths))
    if dispatches and (other := next((one for one in contestants if one.flags), None)):
        raise InputError(
            f"{other.name} changes the dispatches, so --dispatches cannot pair them; give it after -- with @"
        )
    if options.target == "auto" and not named_target(flags):
        options = replace(
            options, target=next(filter(None, (named_target(c.flags) for c in contestants)), "auto")
        )
    selection = Selection(options.function, tuple(options.inputs), not dispatches, sizes=tuple(options.sizes))
    with open_context(source, options, selection, compiles=dispatches, runs=True) as context:
        warnings = context.basis_warnings
        repaired = _repaired_tasks(context, warnings)
        plain = [one.spec for one in contestants if one.spec and not one.flags]
        rules = [context.compiler.existing_rules([spec]) for spec in plain]
        timed = {d.id for d in context.dispatches if not dispatches or (d.calls and d.launches)}
        idle = (spec.name for spec, found in zip(plain, rules, strict=True) if timed.isdisjoint(found))
        advice = "`specmgr check --model` says why"
        warnings += (f"{name} configures no dispatch of this model; {advice}" for name in idle)
        for one in (one for one in contestants if one.spec):
            found = context.compiler.other_options(
                one.specs, with_flags(context.flags, one.added_to(context))
            )
            warnings += (f"{finding.file} was {finding.message}" for finding in found)
        if dispatches:
            results = _bench_dispatches(context, plain, rules, repaired, warnings)
        else:
            results = _bench_model(context, contestants, repaired, warnings)
        failed = any(result.problem and result.spec for result in results)
        warnings[:0] = context.evaluator.warnings
        device = context.product or ""
        return BenchResult(
            tuple(results), context.target.name, device, tuple(dict.fromkeys(warnings)), failed
        )


def _repaired_tasks(context: TuneContext, warnings: list[str]) -> list[Task]:
    """Repair the defaults that are known to be wrong, which would make every spec that is right look wrong."""
    dispatches = context.dispatches
    if not any(is_miscompiled(dispatch, context.chip, dispatch.default) for dispatch in dispatches):
        return []
    tasks = make_plan(dispatches, context.chip, (), flush_denormals=False).tasks
    repaired = [task.repaired(task.suggested_repair) for task in tasks if task.suggested_repair]
    if names := [member.name for task in repaired for member in task.members]:
        warnings.append(
            f"IREE's own config gives WRONG RESULTS for {len(names)} of the dispatches, such as {names[0]}, "
            "so the baseline gives those a config that is right"
        )
    return repaired


def _bench_model(
    context: TuneContext, contestants: Sequence[_Contestant], repaired: Sequence[Task], warnings: list[str]
) -> list[Measurement]:
    context.check_memory(dispatch for dispatch in context.dispatches if dispatch.calls)
    names = [None, *(one.name for one in contestants)]
    builds = [context.compiler.build(repair_spec(repaired))]
    for one in contestants:
        text = context.compiler.link(None, one.specs) if one.spec else None
        builds.append(start_build(context, one.added_to(context), text).result())
    problems = [build.fault for build in builds]
    while not problems[0]:
        starters = [index for index, problem in enumerate(problems) if not problem]
        race = context.race_models([builds[index].vmfb or b"" for index in starters])
        if race.rounds:
            warnings += [*race.warnings, *_drift_warning("the model", race.drift)]
            sizes = [size.at for size in context.compiler.lowering.sizes]
            tables = [(None, race.rounds)] * (len(sizes) != 1) + list(zip(sizes, race.by_size, strict=True))
            return [
                replace(
                    _measurement(name, rounds.get(index, ()), rounds[0], MODEL_MARGIN, problems[index]), at=at
                )
                for at, rounds in ((at, dict(zip(starters, table, strict=True))) for at, table in tables)
                for index, name in enumerate(names)
            ]
        # After a crash, those that come later have not had their turn.
        first = next(place for place, fault in enumerate(race.faults) if fault)
        problems[starters[first]] = race.faults[first]
    raise SpecmgrError(f"cannot time the model: {problems[0]}")


def _bench_dispatches(
    context: TuneContext,
    specs: Sequence[Source],
    rules: Sequence[ExistingRules],
    repaired: Sequence[Task],
    warnings: list[str],
) -> list[Measurement]:
    replaced = {member.id: member for task in repaired for member in task.members}
    called = [replaced.get(d.id, d) for d in context.dispatches if d.calls]
    runnable, names = [d for d in called if d.launches], [None, *(spec.name for spec in specs)]
    context.check_memory(runnable)
    candidates, results, sizes = [], [], [size.at for size in context.compiler.lowering.sizes]
    for d in runnable:
        unruled = Candidate(replace(d, default_spec=None), DEFAULT)
        ruled = (own[d.id].candidate if d.id in own else unruled for own in rules)
        candidates += [Candidate(d, DEFAULT), *ruled]
    built = iter(context.evaluator.build(candidates))
    for dispatch in runnable:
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
    def medians_us(races: Sequence[Race]) -> list[list[float]]:
        return [stats.medians(e.rounds) for e in races[0].entries if all(e.rounds) and not e.failure]

    [race] = until_settled(
        lambda: [race_dispatch(evaluator, dispatch, launch, built, drift=True)], medians_us
    )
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
