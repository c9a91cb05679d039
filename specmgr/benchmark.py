"""Time a model, or each of its dispatches, with no spec and with each of several."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from specmgr import stats
from specmgr.dispatch import Selection
from specmgr.errors import InputError, SpecmgrError
from specmgr.evaluate.runner import Entry
from specmgr.files import Source, StrPath
from specmgr.model import open_model
from specmgr.records import DEFAULT, Candidate, Dispatch
from specmgr.spaces.miscompiles import is_miscompiled
from specmgr.specs.linker import link_sources
from specmgr.specs.read import open_specs
from specmgr.tuning.incumbents import find_incumbents
from specmgr.tuning.lineup import repair_spec
from specmgr.tuning.model_build import build_model
from specmgr.tuning.options import ModelOptions
from specmgr.tuning.plan import Group, make_plan
from specmgr.tuning.workshop import Workshop, open_workshop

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
    problem: str | None = None
    """Why it was not measured."""


@dataclass(frozen=True)
class BenchResult:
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
    """Each spec is a contestant of its own.

    Its outputs are compared with the baseline's before it is timed.
    """
    options = options or ModelOptions()
    if options.timing.timer != "do-bench" and not dispatches:
        raise InputError(f"--timer {options.timing.timer} times single kernels; add --dispatches")
    source, sources = open_model(model), open_specs(specs) if specs else []
    selection = Selection(options.function, tuple(options.inputs), needs_one_function=not dispatches)
    with open_workshop(source, options, selection, compiles=dispatches, runs=True) as shop:
        warnings: list[str] = []
        repaired = _repaired_groups(shop, warnings)
        results = (_bench_dispatches if dispatches else _bench_model)(shop, sources, repaired, warnings)
        failed = any(result.problem and result.spec for result in results)
        device = shop.device.product if shop.device else ""
        return BenchResult(
            tuple(results), shop.target.name, device, (*shop.pipeline.warnings, *warnings), failed
        )


def _repaired_groups(shop: Workshop, warnings: list[str]) -> list[Group]:
    """A baseline that is known to be wrong would make every spec that is right look wrong."""
    dispatches = shop.program.dispatches
    if not any(is_miscompiled(dispatch, shop.chip, dispatch.default) for dispatch in dispatches):
        return []
    groups = make_plan(dispatches, shop.chip, (), flush_denormals=False).groups
    repaired = [group.repaired(group.stand_in) for group in groups if group.stand_in]
    if names := [member.name for group in repaired for member in group.members]:
        warnings.append(
            f"IREE's own config gives WRONG RESULTS for {len(names)} of the dispatches, such as {names[0]}, "
            "so the baseline gives those a config that is right"
        )
    return repaired


def _bench_model(
    shop: Workshop, specs: Sequence[Source], repaired: Sequence[Group], warnings: list[str]
) -> list[Measurement]:
    shop.check_memory([dispatch for dispatch in shop.program.dispatches if dispatch.calls])
    names = [None, *(spec.name for spec in specs)]
    texts = [repair_spec(repaired), *(shop.compiler.call(link_sources, [spec]).text for spec in specs)]
    warnings += _idle_specs(
        specs, [shop.compiler.call(find_incumbents, shop.program.dispatches, [s]) for s in specs]
    )
    builds = [
        build_model(shop.compiler, shop.program.lowered, text, timeout_s=shop.model_timeout_s)
        for text in texts
    ]
    problems = [build.fault for build in builds]
    while not problems[0]:
        starters = [index for index, problem in enumerate(problems) if not problem]
        job = shop.model_job([builds[index].vmfb or b"" for index in starters])
        outcome = shop.pipeline.race_models(job)
        if outcome.rounds:
            warnings += [*outcome.warnings, *_drift_warning("the model", outcome.drift)]
            rounds = dict(zip(starters, outcome.rounds, strict=True))
            return [
                _measurement(
                    name, Entry(rounds.get(index, ())), rounds[0], stats.MODEL_MARGIN, problems[index]
                )
                for index, name in enumerate(names)
            ]
        # After a crash, those that come later have not had their turn.
        first = next(place for place, fault in enumerate(outcome.faults) if fault)
        problems[starters[first]] = outcome.faults[first]
    raise SpecmgrError(f"cannot time the model: {problems[0]}")


def _bench_dispatches(
    shop: Workshop, specs: Sequence[Source], repaired: Sequence[Group], warnings: list[str]
) -> list[Measurement]:
    replaced = {member.name: member for group in repaired for member in group.members}
    called = [replaced.get(d.name, d) for d in shop.program.dispatches if d.calls]
    runnable = [dispatch for dispatch in called if dispatch.launches]
    shop.check_memory(runnable)
    chosen = [shop.compiler.call(find_incumbents, runnable, [spec]) for spec in specs]
    warnings += _idle_specs(specs, chosen)
    candidates = [
        [
            Candidate(d, DEFAULT),
            *(
                rules[d.name].candidate if d.name in rules else Candidate(replace(d, repair=None), DEFAULT)
                for rules in chosen
            ),
        ]
        for d in runnable
    ]
    built = iter(shop.pipeline.build([candidate for row in candidates for candidate in row]))
    results = []
    for dispatch, row in zip(runnable, candidates, strict=True):
        race = shop.pipeline.race(dispatch, [next(built) for _ in row], drift=True)
        warnings += _drift_warning(dispatch.name, race.drift)
        for name, entry in zip([None, *(spec.name for spec in specs)], race.entries, strict=True):
            problem = f"{entry.failure.status}: {entry.failure.message}" if entry.failure else None
            found = _measurement(name, entry, race.entries[0].rounds, stats.KERNEL_MARGIN, problem)
            results.append(_for_dispatch(found, dispatch))
    totals = {name: sum(_weight(r) for r in results if r.spec == name) for name in {r.spec for r in results}}
    results = [replace(r, share=_weight(r) / totals[r.spec]) if r.median_us else r for r in results]
    unknown = Measurement(BASELINE, problem="its sizes depend on the model's data")
    return results + [
        _for_dispatch(replace(unknown, problem=d.obstacle or unknown.problem), d)
        for d in called
        if not d.launches
    ]


def _measurement(
    spec: str | None, entry: Entry, baseline: Sequence[Sequence[float]], margin: float, problem: str | None
) -> Measurement:
    if problem or not (entry.rounds and all(entry.rounds)):
        return Measurement(spec or BASELINE, spec=spec, problem=problem or "not measured")
    summary = stats.summarize([sample for samples in entry.rounds for sample in samples])
    found = Measurement(spec or BASELINE, **asdict(summary), spec=spec, bank_conflicts=entry.bank_conflicts)
    if spec is None or not all(baseline):
        return found
    before, after = (
        [statistics.median(samples) for samples in rounds] for rounds in (baseline, entry.rounds)
    )
    comparison = stats.compare(before, after, margin)
    return replace(
        found,
        speedup=comparison.speedup,
        verdict=comparison.verdict,
        interval=(comparison.low, comparison.high),
    )


def _for_dispatch(found: Measurement, dispatch: Dispatch) -> Measurement:
    name = f"{dispatch.name} {found.spec}" if found.spec else dispatch.name
    found = replace(found, name=name, dispatch=dispatch.name, calls=dispatch.calls)
    if found.median_us is None:
        return found
    op, flops = dispatch.op, sum(dispatch.work.matmul_flops.values())
    if op.kind in ("attention", "contraction", "convolution"):
        return replace(found, tflops=(flops or 2 * math.prod(op.sizes)) / found.median_us / 1e6)
    moved = sum(tensor.size_bytes * (tensor.read + tensor.written) for tensor in dispatch.launches[0].tensors)
    # A gather reads only some rows of its table.
    return found if dispatch.indexed else replace(found, gb_per_s=moved / found.median_us / 1000)


def _weight(found: Measurement) -> float:
    return (found.median_us or 0) * (found.calls or 0)


def _idle_specs(specs: Sequence[Source], chosen: Sequence[object]) -> list[str]:
    idle = (spec.name for spec, rules in zip(specs, chosen, strict=True) if not rules)
    return [f"{name} configures no dispatch of this model; `specmgr check --model` says why" for name in idle]


def _drift_warning(subject: str, drift: float | None) -> list[str]:
    if drift is None or abs(math.log(drift)) < math.log1p(_NOTABLE_DRIFT):
        return []
    return [
        f"the baseline of {subject} drifted by {drift - 1:+.0%} during the run; "
        "the device is busy, or its clock is changing"
    ]
