"""`bench --dispatches`: time each dispatch alone, and compare the sums with the floors and the whole model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from specmgr.commands.bench_results import BASELINE, Measurement, ProfileTotal, drift_warning, measurement
from specmgr.core import stats
from specmgr.core.calls import SizeUse
from specmgr.core.files import Source
from specmgr.core.records import Dispatch, failure_phrase
from specmgr.core.stats import KERNEL_MARGIN
from specmgr.generators.rules import Candidate, ExistingRules
from specmgr.measure.context import TuneContext
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Built
from specmgr.measure.race import joined_races, not_finite_warning, race_dispatch
from specmgr.measure.records import Race
from specmgr.search.cost_model.roofline import Peaks
from specmgr.tuning.task import Task
from specmgr.tuning.untuned import measure_peaks


def profile(
    context: TuneContext,
    specs: Sequence[Source],
    rules: Sequence[ExistingRules],
    repaired: Sequence[Task],
    warnings: list[str],
) -> list[Measurement]:
    """Race each dispatch's configs. At each size, the dispatch that holds most of the baseline's time comes first."""
    compiler = context.lower(context.own)
    replaced = {m.id: m for task in repaired for m in task.members}
    called = [d for d in compiler.lowering.dispatches if d.calls]
    runnable, names = [d for d in called if d.launches], [None, *(spec.name for spec in specs)]
    context.check_memory(runnable)
    peaks = measure_peaks(context.evaluator, compiler, warnings) if runnable else None
    candidates, sizes = [], [size.at for size in compiler.lowering.sizes]
    for d in runnable:
        ruled = (own[d.id].candidate if d.id in own else Candidate(d) for own in rules)
        candidates += [Candidate(replaced.get(d.id, d)), *ruled]
    built, groups = iter(context.evaluator.build(candidates)), []
    for dispatch in (replaced.get(d.id, d) for d in runnable):
        code = [next(built) for _ in names]
        for use in dispatch.sizes if sizes else [SizeUse("", 0, dispatch.calls)]:
            race = _settled_race(context.evaluator, dispatch, use.launch, code)
            warnings += drift_warning(dispatch.name, race.drift)
            groups.append([_for_dispatch(found, dispatch, use, peaks) for found in _rows(names, race)])
    groups.sort(key=lambda rows: (sizes.index(rows[0].at) if rows[0].at else 0, -_total_us(rows[0])))
    results, totals_us = [found for rows in groups for found in rows], defaultdict[object, float](float)
    for found in results:
        totals_us[found.spec, found.at] += _total_us(found)
    results = [
        replace(r, share=_total_us(r) / totals_us[r.spec, r.at]) if r.median_us else r for r in results
    ]
    for d in (d for d in called if not d.launches):
        problem = d.skip_reason or "its sizes depend on the model's data"
        results.append(_for_dispatch(Measurement(BASELINE, problem=problem), d, SizeUse("", 0, d.calls)))
    return results


def totals(kernels: Sequence[Measurement], models: Sequence[Measurement]) -> Iterator[ProfileTotal]:
    """Sum up the rows of `profile`, beside those of a race of the whole model."""
    models_us = {(found.spec, found.at): found.median_us for found in models if not found.function}
    for spec, at in dict.fromkeys((found.spec, found.at) for found in kernels if found.median_us):
        timed = [found for found in kernels if found.median_us and (found.spec, found.at) == (spec, at)]
        kernel_us, model_us = sum(map(_total_us, timed)), models_us.get((spec, at))
        floor_us = sum((found.floor_us or 0) * (found.calls or 0) for found in timed)
        is_whole = not any(
            one.problem and one.spec in (None, spec) and one.at in (None, at) for one in kernels
        )
        # Kernels that are timed alone start with cold caches, so their sum can be more than the model's time.
        outside = max(1 - kernel_us / model_us, 0.0) if model_us and is_whole else None
        yield ProfileTotal(spec, at, kernel_us, floor_us or None, model_us, outside)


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


def _rows(names: Sequence[str | None], race: Race) -> Iterator[Measurement]:
    for name, entry in zip(names, race.entries, strict=True):
        failure = entry.failure
        problem = f"it {failure_phrase(failure.status)}: {failure.message}" if failure else None
        found = measurement(name, entry.rounds, race.entries[0].rounds, KERNEL_MARGIN, problem)
        yield replace(found, bank_conflicts=entry.bank_conflicts)


def _for_dispatch(
    found: Measurement, dispatch: Dispatch, use: SizeUse, peaks: Peaks | None = None
) -> Measurement:
    name = f"{dispatch.name} {found.spec}" if found.spec else dispatch.name
    found = replace(found, name=name, dispatch=dispatch.name, calls=use.calls, at=use.at or None)
    origin = dispatch.origin
    found = replace(found, source=origin.source, node=origin.node, weights=origin.weights)
    if (time_us := found.median_us) is None:
        return found
    op, work = dispatch.op, dispatch.work_at(use.launch)
    flops = sum(work.matmul_flops.values())
    if peaks and dispatch.fingerprint:  # What was measured below a floor lowers it.
        found = replace(found, floor_us=min(peaks.floor_us(work), time_us))
    if op.kind in ("attention", "contraction", "convolution"):
        return replace(found, tflops=(flops or 2 * math.prod(op.sizes)) / time_us / 1e6)
    moved = sum(
        tensor.size_bytes * (tensor.read + tensor.written) for tensor in dispatch.launches[use.launch].tensors
    )
    # A gather reads only some rows of its table.
    return found if dispatch.indexed else replace(found, gb_per_s=moved / time_us / 1000)


def _total_us(found: Measurement) -> float:
    return (found.median_us or 0) * (found.calls or 0)
