"""The steps that tune a model under one set of options: prepare, search, prove, confirm and validate."""

import functools
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from specmgr.core.records import IREE, Config
from specmgr.measure.context import unused_file_warnings
from specmgr.measure.protocols import Expected
from specmgr.model.extract import Lowering
from specmgr.results import UnprovedError
from specmgr.search.cost_model.roofline import SUBMISSION_US
from specmgr.specs.build import Build
from specmgr.tuning.budget import Budget, StepTimes
from specmgr.tuning.confirm import Confirmation, Confirmer
from specmgr.tuning.plan import Matched, Plan, make_plan, match_dispatches
from specmgr.tuning.proof import Repaired
from specmgr.tuning.refusals import (
    refuse_embedded_spec,
    refuse_failing_options,
    refuse_known_miscompiles,
    refuse_lost_repairs,
    unrepaired,
)
from specmgr.tuning.rules import RuleSelection, with_configs
from specmgr.tuning.run import ChosenOptions, Run, Tuning, how_to_mend
from specmgr.tuning.task import usual_floor_us
from specmgr.tuning.validate import Validation, Validator

_log = logging.getLogger(__name__)


def tune_under(run: Run, chosen: ChosenOptions, plan: Plan | None = None) -> Tuning:
    """Search the model's tasks, confirm their winners, and validate those on the whole model. Nothing is written."""
    tuning = _prepare(run, chosen, plan)
    if run.options.dry_run:
        return tuning
    confirmer = Confirmer(run.context.evaluator, tuning.old.rules, run.context.target.backend, run.policy)
    budget = _budget(run, tuning, confirmer)
    try:
        _search(run, tuning, confirmer, budget)
        if run.context.device:
            confirmations = _confirm(run, tuning, confirmer, budget)
            tuning.validation = _validate(run, tuning, confirmations, budget)
    except UnprovedError as error:
        run.context.evaluator.cancel()
        tuning.states, tuning.error = run.scheduler.states, error
    return tuning


def _prepare(run: Run, chosen: ChosenOptions, plan: Plan | None) -> Tuning:
    context, options = run.context, run.options
    compiler = context.lower(chosen.build)
    lowering = compiler.lowering
    refuse_embedded_spec(context, lowering)
    if context.device and not (plan or context.evaluator.pauses_builders):
        _compile_while_planning(run, chosen, lowering)
    plan = plan or make_plan(lowering.dispatches, context.chip, options)
    context.check_memory(member for task in plan.tasks for member in task.runnable)
    run.warnings += unused_file_warnings(lowering, context.parameter_keys)
    old = run.earlier.old_specs(chosen.build, compiler)
    rivals = run.earlier.rivals(compiler) if context.device else []
    if plan.repairs:  # No race can show that a build lacks these.
        rivals = [rival for rival in rivals if not unrepaired(context, rival.linked)]
    return Tuning(chosen, compiler, plan, old, rivals, _baseline(run, chosen, plan.matched))


def _compile_while_planning(run: Run, chosen: ChosenOptions, lowering: Lowering) -> None:
    """Start on the largest defaults and on the baseline, since a large model's plan takes seconds on one core."""
    evaluator = run.context.evaluator
    largest = sorted(filter(run.context.can_run, lowering.dispatches), key=usual_floor_us, reverse=True)
    evaluator.build_defaults(largest[: run.policy.defaults_ahead * len(evaluator.builders)])
    # The baseline's compiler has yet to read any earlier builds, and the search would wait for that.
    if chosen.baseline != chosen.build and not run.earlier.exist:
        run.proof.compile(_baseline(run, chosen, {}))


def _budget(run: Run, tuning: Tuning, confirmer: Confirmer) -> Budget:
    times = StepTimes(
        context=run.context,
        options=run.options,
        lowering=tuning.lowering,
        existing=tuning.old.rules,
        rivals=len(tuning.rivals),
        bench=run.bench,
        untuned=run.scheduler.untuned,
        confirmer=confirmer,
        policy=run.policy,
    )
    after_choosing = tuning.chosen.pipeline is not None
    return Budget(
        replace(run.deadline), times if run.context.device else None, run.warn, after_choosing, run.policy
    )


def _search(run: Run, tuning: Tuning, confirmer: Confirmer, budget: Budget) -> None:
    context, scheduler = run.context, run.scheduler
    representatives = [task.representative for task in tuning.plan.tasks]
    generators = {IREE, *(name for task in tuning.plan.tasks for name in task.spaces)}
    run.cache.record_dispatches(run.log, tuning.lowering.dispatches, sorted(generators))
    probes = scheduler.untuned.probe(tuning.compiler) if context.device else None
    scheduler.untuned.set_peaks_for(representatives)
    if scheduler.checks:
        scheduler.checks.old_rules = tuning.old.rules
        skipped = [d for d in tuning.lowering.dispatches if d.id in tuning.plan.skipped and d.calls]
        skipped = list(filter(context.can_run, skipped))
        scheduler.untuned.skip(skipped, {d.id: us for d in skipped if (us := run.cache.default_us(d))})
    with tuning.compiler.heuristic_configs(representatives) as heuristics:
        scheduler.expect(heuristics)
        scheduler.learn_from_store(representatives, context.chip)
        scheduler.focus(map(scheduler.add, tuning.plan.tasks))
        for state in scheduler.states:
            tuning.old.suggest_to(state)
        is_proved = _prove_early(run, tuning, probes)
        run.report("searching")
        while budget.allows_search(scheduler.states):
            if not is_proved and scheduler.has_sound_defaults():
                is_proved = _prove_if_ready(run, tuning)
            refuse_failing_options(run, tuning)
            refuse_lost_repairs(run)
            # The legacy timer goes by the host's clock, which busy compilers would disturb.
            if context.device and run.options.timing.timer != "legacy":
                ready = [*scheduler.finished(), *filter(budget.is_time_to_race, scheduler.trusted())]
                confirmer.race_early(ready, scheduler.states, run.deadline.unlimited())
            if not scheduler.step():
                break
            run.report("searching", _speedup_so_far(run, tuning))
        scheduler.finish(hurried=run.deadline.hurry.is_set())
    refuse_failing_options(run, tuning)
    refuse_lost_repairs(run)
    # The search may have found more repairs since the proof.
    if (context.device or not is_proved) and not run.deadline.hurry.is_set():
        _prove(run, tuning)
    tuning.states, tuning.finished = scheduler.states, scheduler.finished()


def _prove_early(run: Run, tuning: Tuning, probes: Future[Any] | None) -> bool:
    """Start on the proof of the untuned model, and return whether it is done.

    Beside a GPU it is compiled during the search. On the CPU that would disturb the timings, so it goes first.
    """
    if not run.context.device:
        tried = tuning.chosen.pipeline.tried if tuning.chosen.pipeline else ()
        return any(variant.status == "compiled" for variant in tried)
    refuse_known_miscompiles(run, tuning)
    run.proof.start(tuning.lowering)
    if run.context.target.backend == "cpu" and not run.deadline.hurry.is_set():
        _prove(run, tuning)
        return True
    if not run.context.evaluator.pauses_builders:
        # The search stands still while the untuned model is checked, so the worker for that starts now.
        run.context.evaluator.on_device(lambda runner: runner.prepare_models())
    _compile_ahead(run, tuning, after=probes)
    # The tasks in doubt cannot be searched until the CPU has had them, so they go first.
    if run.scheduler.checks:
        run.scheduler.checks.start(run.scheduler.states)
    run.proof.start_dispatches(tuning.lowering)
    run.proof.wait_for_quiet()
    return False


def _prove_if_ready(run: Run, tuning: Tuning) -> bool:
    """Prove the untuned model if that needs no more compiling, and return whether it is done."""
    if not run.proof.advance(tuning.untuned, tuning.lowering):
        return False
    run.report("checking")
    if _change_failing_baseline(run, tuning):
        return False
    _require_proof(run, tuning)
    return True


def _prove(run: Run, tuning: Tuning) -> None:
    run.report("checking")
    _require_proof(run, tuning)


def _require_proof(run: Run, tuning: Tuning) -> None:
    _change_failing_baseline(run, tuning)
    run.proof.require(tuning.untuned, tuning.lowering, how_to_mend(tuning.chosen.pipeline))
    if tuning.own_fault:
        run.warn(
            f"the model fails with your flags alone, but works with the chosen options, so build it with "
            f"those. The failure was: {tuning.own_fault}"
        )
        tuning.own_fault = None


def _change_failing_baseline(run: Run, tuning: Tuning) -> bool:
    """If the model fails under the user's own flags, let the chosen options give the baseline, and return True."""
    chosen = tuning.chosen
    if fault := chosen.build != chosen.baseline and run.proof.baseline_fault(tuning.untuned):
        tuning.chosen, tuning.own_fault = chosen.as_own_baseline(fault.message), fault.message
        tuning.untuned = _baseline(run, tuning.chosen, tuning.plan.matched)
    return bool(fault)


def _confirm(run: Run, tuning: Tuning, confirmer: Confirmer, budget: Budget) -> list[Confirmation]:
    run.report("racing", _speedup_so_far(run, tuning))
    evaluator, states = run.context.evaluator, tuning.states
    if states and run.context.target.backend != "cpu":
        tuning.compiler.start()
        _compile_ahead(run, tuning)
        evaluator.on_device(lambda runner: runner.prepare_models())
    known = confirmer.early_results(0 if run.deadline.hurry.is_set() else None)
    races = confirmer.confirm(states, *budget.for_confirming(states), known)
    run.log.record([trial for race in races.values() for trial in race.failures])
    if states and run.context.target.backend == "cpu":
        # Here the worker for whole models starts only now, since it would have taken a core from the races.
        evaluator.on_device(lambda runner: runner.prepare_models())
    return list(races.values())


def _validate(run: Run, tuning: Tuning, confirmations: Sequence[Confirmation], budget: Budget) -> Validation:
    """Select the rules, and validate them. If the incumbent's break the model, do without those."""
    selection = RuleSelection(
        run.context, tuning.chosen.build, confirmations, tuning.old.sources, tuning.old.rules, tuning.repaired
    )
    needs_module = run.options.pipeline or bool(run.options.vmfb)
    unchecked = (
        selection.spec(selection.winners) if run.deadline.hurry.is_set() and selection.winners else None
    )
    with run.destination.provisional(unchecked):
        run.report("proving", _speedup_so_far(run, tuning))
        # A run that was hurried has not waited for this yet.
        _require_proof(run, tuning)
        validator = Validator(selection, run.proof, budget, tuning.untuned(), tuning.rivals, needs_module)
        final = validator.validate()
        if final.unsound and (old := tuning.old.without_incumbent):
            run.warn(f"the earlier rules in {run.destination.spec} break this model, so they are not used")
            tuning.old = old
            final = replace(
                validator, selection=replace(selection, specs=old.sources, existing=old.rules)
            ).validate()
    _log.info("the whole model: %s", final.unsound or final.model)
    return final


def _baseline(run: Run, chosen: ChosenOptions, matched: Matched) -> Repaired:
    """Return what gives the build that the tuned model is compared with, with the repairs found by then.

    `matched` are the dispatches under the chosen options.
    """
    context, build = run.context, chosen.baseline
    if build != chosen.build:
        matched, _ = match_dispatches(context.lower(build).lowering.dispatches, context.chip)

    @functools.cache
    def with_repairs(configs: tuple[Config, ...]) -> tuple[Build, Expected]:
        return with_configs(context, build, matched, run.baseline_config)

    # The search asks at every step, and printing a spec is slow.
    members = [member for members in matched.values() for member in members]
    return lambda: with_repairs(tuple(map(run.baseline_config, members)))


def _compile_ahead(run: Run, tuning: Tuning, after: Future[Any] | None = None) -> None:
    """Start compiling the builds that the tuned model will race."""
    after = run.proof.compile(tuning.untuned, after)
    for rival in tuning.rivals:
        after = run.bench.compile_once(rival.linked, after=after)


def _speedup_so_far(run: Run, tuning: Tuning) -> float | None:
    """Estimate the whole model's speedup. Until every dispatch has a time, any figure would flatter."""
    untuned, timed = run.scheduler.untuned, [state for state in run.scheduler.states if not state.failure]
    if not (timed and untuned.has_all_skipped and all(state.default_us for state in timed)):
        return None
    before_us = untuned.skipped_us + sum(state.default_us or 0 for state in timed)
    after_us = untuned.skipped_us + sum(state.stats.best_us or 0 for state in timed)
    if (pipeline := tuning.chosen.pipeline) and tuning.chosen.build != run.context.own:
        # The speedup is measured against the user's own flags.
        before_us = next(one.untuned_us for one in pipeline.tried if not one.options) or before_us
    outside_us = SUBMISSION_US * (1 + tuning.lowering.extra_submissions)
    return (before_us + outside_us) / (after_us + outside_us)
