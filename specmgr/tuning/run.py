"""What all the steps of a run share, and the steps that tune a model under one set of options."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specmgr.core.deadline import Deadline
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, Config, Dispatch
from specmgr.measure.context import TuneContext, unused_file_warnings
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.protocols import Expected, ModelCompiler
from specmgr.model.extract import Lowering
from specmgr.options import Options
from specmgr.results import Phase, PipelineResult, Progress
from specmgr.search.cost_model.roofline import SUBMISSION_US
from specmgr.specs.build import Build
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.store.run_log import RunLog
from specmgr.tuning.baseline import DefaultChecks
from specmgr.tuning.budget import Budget, StepTimes
from specmgr.tuning.confirm import Confirmation, Confirmer
from specmgr.tuning.earlier import EarlierBuilds, OldSpecs, Rival
from specmgr.tuning.output import Destination, store_path
from specmgr.tuning.plan import Plan, make_plan, match_dispatches
from specmgr.tuning.policy import POLICY, Policy
from specmgr.tuning.rules import RuleSelection, with_configs
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import TaskState
from specmgr.tuning.validate import Validation, Validator

_log = logging.getLogger(__name__)


@dataclass
class Run:
    """One run of `tune`. With a context that replays, it starts no process."""

    context: TuneContext
    options: Options
    policy: Policy
    deadline: Deadline
    cache: TrialCache
    log: RunLog
    scheduler: Scheduler
    bench: ModelBench
    destination: Destination
    earlier: EarlierBuilds
    on_progress: Callable[[Progress], None]
    warnings: list[str] = field(default_factory=list)
    """Those that a user should see before the run ends."""
    _latest: Progress = field(default_factory=lambda: Progress("reading", 0.0))

    def report(self, phase: Phase, speedup: float | None = None) -> None:
        elapsed_s, trials, warnings = self.deadline.elapsed_s, self.scheduler.ended, tuple(self.warnings)
        self._latest = Progress(phase, elapsed_s, trials, speedup, self.context.product, warnings)
        self.on_progress(self._latest)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        self.report(self._latest.phase, self._latest.speedup)

    def baseline_config(self, dispatch: Dispatch) -> Config:
        """Return the baseline that the run now has for a dispatch's kernel, in whichever lowering it found that."""
        found = self.scheduler.latest_like(dispatch)
        return found[1].baseline.config if found else DEFAULT


@dataclass(frozen=True)
class ChosenOptions:
    """The options to tune a model under."""

    build: Build
    baseline: Build
    """Those that it is compared with: the user's own flags, unless the model fails with them."""
    pipeline: PipelineResult | None = None

    def withdrawn(self, reason: str) -> "ChosenOptions":
        """Go back to the user's own flags, since the chosen options failed the last check."""
        assert self.pipeline is not None
        tried = []
        for one in self.pipeline.tried:
            if one.status == "chosen":
                tried.append(replace(one, status="failed", reason=reason))
            else:
                tried.append(one if one.options else replace(one, status="chosen"))
        return ChosenOptions(self.baseline, self.baseline, PipelineResult(None, (), tuple(tried)))


@dataclass
class Tuning:
    """The tuning of a model under one set of options. Each step adds what it has found."""

    chosen: ChosenOptions
    compiler: ModelCompiler
    plan: Plan
    old: OldSpecs
    rivals: Sequence[Rival]
    states: Sequence[TaskState] = ()
    finished: Sequence[TaskState] = ()
    """Those whose search had nothing more to try."""
    validation: Validation = field(default_factory=Validation)

    @property
    def lowering(self) -> Lowering:
        return self.compiler.lowering

    @property
    def why_options_lose(self) -> str | None:
        """Say why the user's own flags are better than the chosen options, if the last check showed that."""
        final, own = self.validation, self.chosen.baseline
        if self.chosen.build == own:
            return None
        if final.unsound:
            return final.unsound
        if final.beaten_by:
            is_own = final.beaten_by.build.untuned == own
            return (
                f"the whole model was faster with {final.beaten_by.name} and no options" if is_own else None
            )
        return "the whole model was slower with them" if final.loses_to_baseline else None


@contextlib.contextmanager
def open_run(
    context: TuneContext,
    options: Options,
    specs: Sequence[Source],
    deadline: Deadline,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    policy: Policy = POLICY,
) -> Iterator[Run]:
    destination = Destination(context, options)
    earlier = EarlierBuilds(context, destination if context.device else None, specs)
    with Store(Path(":memory:") if options.dry_run else store_path(options)) as store:
        conditions = Conditions.of(
            context.target, context.chip, context.flags, context.device, options.timing
        )
        cache = TrialCache(store, conditions, options)
        log = RunLog(store, context.source.name, deadline.started)
        checks = (
            DefaultChecks(context.evaluator, context.reference_of, context.chip) if context.device else None
        )
        scheduler = Scheduler(context.evaluator, cache, log, options, checks, policy)
        bench = ModelBench(context)
        yield Run(
            context,
            options,
            policy,
            deadline,
            cache,
            log,
            scheduler,
            bench,
            destination,
            earlier,
            on_progress,
        )


def tune_under(run: Run, chosen: ChosenOptions, plan: Plan | None = None) -> Tuning:
    """Search the model's tasks, confirm their winners, and validate those on the whole model. Nothing is written."""
    tuning = _prepare(run, chosen, plan)
    if run.options.dry_run:
        return tuning
    confirmer = Confirmer(run.context.evaluator, tuning.old.rules, run.context.target.backend, run.policy)
    budget = _budget(run, tuning, confirmer)
    _search(run, tuning, confirmer, budget)
    if run.context.device:
        confirmations = _confirm(run, tuning, confirmer, budget)
        tuning.validation = _validate(run, tuning, confirmations, budget)
    return tuning


def refuse_embedded_spec(context: TuneContext, lowering: Lowering) -> None:
    if lowering.embeds_spec:
        raise InputError(
            f"{context.source.name} has a spec embedded, which a new one would replace; "
            "tune the model as it was before, and give that spec with --spec"
        )


def _prepare(run: Run, chosen: ChosenOptions, plan: Plan | None) -> Tuning:
    context, options = run.context, run.options
    compiler = context.lower(chosen.build)
    lowering = compiler.lowering
    refuse_embedded_spec(context, lowering)
    plan = plan or make_plan(
        lowering.dispatches, context.chip, options.only, options.flush_denormals, options.knobs
    )
    context.check_memory(member for task in plan.tasks for member in task.runnable)
    run.warnings += unused_file_warnings(lowering, context.parameter_keys)
    old = run.earlier.old_specs(chosen.build, compiler)
    return Tuning(chosen, compiler, plan, old, run.earlier.rivals(compiler) if context.device else ())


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
    run.cache.record_dispatches(run.log, tuning.lowering.dispatches)
    probes = scheduler.untuned.probe(tuning.compiler) if context.device else None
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
        if context.device and representatives:
            _compile_ahead(run, tuning, with_baseline=tuning.chosen.pipeline is None, after=probes)
        run.report("searching")
        while budget.allows_search(scheduler.states):
            # The legacy timer goes by the host's clock, which busy compilers would disturb.
            if context.device and run.options.timing.timer != "legacy":
                ready = [*scheduler.finished(), *filter(budget.is_time_to_race, scheduler.trusted())]
                confirmer.race_early(ready, scheduler.states, run.deadline.unlimited())
            if not scheduler.step():
                break
            run.report("searching", _speedup_so_far(run, tuning))
        scheduler.finish(hurried=run.deadline.hurry.is_set())
    tuning.states, tuning.finished = scheduler.states, scheduler.finished()


def _confirm(run: Run, tuning: Tuning, confirmer: Confirmer, budget: Budget) -> list[Confirmation]:
    run.report("racing", _speedup_so_far(run, tuning))
    evaluator, states = run.context.evaluator, tuning.states
    if states and run.context.target.backend != "cpu":
        _compile_ahead(run, tuning, with_baseline=True)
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
    repaired = [state.task for state in tuning.states if state.task.baseline.is_repair]
    selection = RuleSelection(
        run.context, tuning.chosen.build, confirmations, tuning.old.sources, tuning.old.rules, repaired
    )
    needs_module = run.options.pipeline or bool(run.options.vmfb)
    validator = Validator(selection, run.bench, budget, _baseline(run, tuning), tuning.rivals, needs_module)
    unchecked = (
        selection.spec(selection.winners) if run.deadline.hurry.is_set() and selection.winners else None
    )
    with run.destination.provisional(unchecked):
        run.report("proving", _speedup_so_far(run, tuning))
        final = validator.validate()
        if final.unsound and (old := tuning.old.without_incumbent):
            run.warn(f"the rules of {run.destination.spec} break this model, so they are not used")
            tuning.old = old
            final = replace(
                validator, selection=replace(selection, specs=old.sources, existing=old.rules)
            ).validate()
    _log.info("the whole model: %s", final.unsound or final.model)
    return final


def _baseline(run: Run, tuning: Tuning) -> tuple[Build, Expected]:
    """Return the build that the tuned model is compared with, with all the repairs that have been found by now."""
    build, matched = tuning.chosen.baseline, tuning.plan.matched
    if build != tuning.chosen.build:
        matched, _ = match_dispatches(run.context.lower(build).lowering.dispatches, run.context.chip)
    return with_configs(run.context, build, matched, run.baseline_config)


def _compile_ahead(run: Run, tuning: Tuning, with_baseline: bool, after: Future[Any] | None = None) -> None:
    """Start compiling the builds that the tuned model will race. On the CPU, that would disturb the timings."""
    if run.context.target.backend != "cpu":
        if with_baseline:
            after = run.bench.reference(*_baseline(run, tuning), after)
        for rival in tuning.rivals:
            after = run.bench.reference(rival.linked, after=after)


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
