"""What all the steps of a run share, and the steps that tune a model under one set of options."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specmgr.core.deadline import Deadline
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, IREE, Config, Dispatch
from specmgr.generators import triton
from specmgr.generators.iree import build_space, replacement_for
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.measure.context import TuneContext, unused_file_warnings
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.protocols import Expected, ModelCompiler
from specmgr.model.extract import Lowering
from specmgr.options import UNCHECKED, USUAL_BUDGET_S, Options
from specmgr.results import Phase, PipelineResult, Progress, UnprovedError, WrongDispatchError, layer_words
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
from specmgr.tuning.plan import Matched, Plan, gets_kernel, make_plan, match_dispatches
from specmgr.tuning.policy import POLICY, Policy
from specmgr.tuning.proof import Proof, Repaired
from specmgr.tuning.rules import RuleSelection, with_configs
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import Task, TaskState, usual_floor_us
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
    proof: Proof
    destination: Destination
    earlier: EarlierBuilds
    on_progress: Callable[[Progress], None]
    warnings: list[str] = field(default_factory=list)
    """Those that a user should see before the run ends."""
    _known_repairs: dict[str, Config] = field(default_factory=dict)
    _latest: Progress = field(default_factory=lambda: Progress("reading", 0.0))

    @property
    def uses_triton(self) -> bool:
        return bool(self.options.triton and self.context.target.backend != "cpu" and triton.installed())

    def report(self, phase: Phase, speedup: float | None = None) -> None:
        elapsed_s, trials, warnings = self.deadline.elapsed_s, self.scheduler.ended, tuple(self.warnings)
        if phase != self._latest.phase:
            _log.info("%s begins at %.1f s, after %d trials", phase, elapsed_s, trials)
        self._latest = Progress(phase, elapsed_s, trials, speedup, self.context.product, warnings)
        self.on_progress(self._latest)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        self.report(self._latest.phase, self._latest.speedup)

    def budget_for_choosing_s(self, dispatches: Iterable[Dispatch], s_per_dispatch: float) -> float:
        """Return the least budget whose time for choosing allows a step that takes a builder so long a dispatch."""
        called = sum(bool(dispatch.calls) for dispatch in dispatches)
        return called * s_per_dispatch / len(self.context.evaluator.builders) / self.policy.improving_end

    def baseline_config(self, dispatch: Dispatch) -> Config:
        """Return the baseline that the run now has for a dispatch's kernel, in whichever lowering it found that."""
        # A task whose default is known to be wrong gets its repair only once that has been checked.
        if (found := self.scheduler.latest_like(dispatch)) and (
            found[1].baseline.is_repair or not self.context.device
        ):
            return found[1].baseline.config
        if not is_miscompiled(dispatch, self.context.chip, dispatch.default):
            return DEFAULT
        if dispatch.id not in self._known_repairs:
            space = build_space(dispatch, self.context.chip)
            self._known_repairs[dispatch.id] = replacement_for(dispatch, space) if space.tilings else DEFAULT
        return self._known_repairs[dispatch.id]


@dataclass(frozen=True)
class ChosenOptions:
    """The options to tune a model under."""

    build: Build
    baseline: Build
    """Those that it is compared with: the user's own flags, unless the model fails with them."""
    pipeline: PipelineResult | None = None

    def as_own_baseline(self, reason: str) -> "ChosenOptions":
        """Compare the tuned model with the untuned one under the same options, since it fails without them."""
        assert self.pipeline is not None
        tried = (
            one if one.options else replace(one, status="failed", reason=reason)
            for one in self.pipeline.tried
        )
        return ChosenOptions(self.build, self.build, replace(self.pipeline, tried=tuple(tried)))

    def withdrawn(self, reason: str, *, failed: bool) -> "ChosenOptions":
        """Go back to the user's own flags, since the chosen options `failed` the last check, or else were slower."""
        assert self.pipeline is not None
        tried = []
        for one in self.pipeline.tried:
            if one.status == "chosen":
                tried.append(replace(one, status="failed" if failed else "not_faster", reason=reason))
            else:
                tried.append(one if one.options else replace(one, status="chosen", reason=None))
        return ChosenOptions(self.baseline, self.baseline, PipelineResult(None, (), tuple(tried)))


@dataclass
class Tuning:
    """The tuning of a model under one set of options. Each step adds what it has found."""

    chosen: ChosenOptions
    compiler: ModelCompiler
    plan: Plan
    old: OldSpecs
    rivals: Sequence[Rival]
    untuned: Repaired
    states: Sequence[TaskState] = ()
    finished: Sequence[TaskState] = ()
    """Those whose search had nothing more to try."""
    validation: Validation = field(default_factory=Validation)
    own_fault: str | None = None
    """How the model fails under the user's own flags, until the chosen options have been shown to mend that."""
    error: UnprovedError | None = None
    """What ended the steps early."""

    @property
    def lowering(self) -> Lowering:
        return self.compiler.lowering

    @property
    def repaired(self) -> list[Task]:
        """The tasks that need a rule, since their default is wrong."""
        return [*(state.task for state in self.states if state.task.baseline.is_repair), *self.plan.repairs]

    @property
    def why_options_lose(self) -> str | None:
        """Say why the user's own flags are better than the chosen options, if the last check showed that."""
        final, own = self.validation, self.chosen.baseline
        if self.chosen.build == own:
            return None
        if self.error:
            return self.error.fault if isinstance(self.error, WrongDispatchError) else None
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
        bench = ModelBench(context, lambda dispatch: gets_kernel(dispatch, context.chip, options))
        whole_on_cpu_s = policy.whole_on_cpu * min(deadline.limit_s, USUAL_BUDGET_S)
        yield Run(
            context,
            options,
            policy,
            deadline,
            cache,
            log,
            scheduler,
            bench,
            Proof(context, bench, scheduler, whole_on_cpu_s, UNCHECKED in options.allow),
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
    try:
        _search(run, tuning, confirmer, budget)
        if run.context.device:
            confirmations = _confirm(run, tuning, confirmer, budget)
            tuning.validation = _validate(run, tuning, confirmations, budget)
    except UnprovedError as error:
        run.context.evaluator.cancel()
        tuning.states, tuning.error = run.scheduler.states, error
    return tuning


def how_to_mend(pipeline: PipelineResult | None) -> str:
    """Say what to do about a model that fails untuned."""
    if pipeline is None:
        return "Add --pipeline to look for compiler options under which it works"
    if any(variant.status == "not_reached" for variant in pipeline.tried):
        return "There was no time to try all compiler options on it, so run again with a larger --budget"
    return "No option that was tried mends it, so change the model or your compiler flags"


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
    if context.device and not (plan or context.evaluator.pauses_builders):
        _compile_while_planning(run, chosen, lowering)
    plan = plan or make_plan(lowering.dispatches, context.chip, options)
    context.check_memory(member for task in plan.tasks for member in task.runnable)
    run.warnings += unused_file_warnings(lowering, context.parameter_keys)
    old = run.earlier.old_specs(chosen.build, compiler)
    rivals = run.earlier.rivals(compiler) if context.device else []
    if plan.repairs:  # No race can show that a build lacks these.
        rivals = [rival for rival in rivals if not _unrepaired(context, rival.linked)]
    return Tuning(chosen, compiler, plan, old, rivals, _baseline(run, chosen, plan.matched))


def _compile_while_planning(run: Run, chosen: ChosenOptions, lowering: Lowering) -> None:
    """Start on the largest defaults and on the baseline, since a large model's plan takes seconds on one core."""
    evaluator = run.context.evaluator
    largest = sorted(filter(run.context.can_run, lowering.dispatches), key=usual_floor_us, reverse=True)
    evaluator.build_defaults(largest[: run.policy.defaults_ahead * len(evaluator.builders)])
    # The baseline's compiler has yet to read any earlier builds, and the search would wait for that.
    if chosen.baseline != chosen.build and not run.earlier.exist:
        run.proof.compile(_baseline(run, chosen, {}))


def _unrepaired(context: TuneContext, build: Build) -> list[Dispatch]:
    """Return the dispatches whose default is known to be wrong, and which a build gives no rule."""
    compiler = context.lower(build)
    ruled = compiler.existing_rules([build.spec]) if build.spec else {}
    dispatches = compiler.lowering.dispatches
    return [d for d in dispatches if d.id not in ruled and is_miscompiled(d, context.chip, d.default)]


def _refuse_known_miscompiles(run: Run, tuning: Tuning) -> None:
    """Refuse a model with a dispatch that is known to be wrong, and that can have no rule."""
    repaired = {member.id for task in tuning.plan.repairs for member in task.members}
    for dispatch in _unrepaired(run.context, tuning.chosen.build):
        if (reason := tuning.plan.skipped.get(dispatch.id)) and dispatch.id not in repaired:
            fault = f"IREE MISCOMPILES {layer_words(dispatch.name, dispatch.origin)}"
            raise WrongDispatchError(
                f"{fault}, so nothing was written. No rule can repair it, since {reason}", fault
            )


def _refuse_failing_options(run: Run, tuning: Tuning) -> None:
    """Stop searching under options once they have broken a default for good, while there is time for others."""
    chosen = tuning.chosen
    failed = [state for state in run.scheduler.trusted() if state.broken and not state.pending]
    if failed and chosen.build != chosen.baseline:
        # A dispatch that the baseline has too may only fail alone, on made-up inputs.
        shared = {dispatch.fingerprint for dispatch in run.context.lower(chosen.baseline).lowering.dispatches}
        for state in (state for state in failed if not shared >= {one.fingerprint for one in state.broken}):
            fault = f"for {state.task.representative.name}, {state.failure}"
            raise WrongDispatchError(fault, fault)


def _refuse_lost_repairs(run: Run) -> None:
    """Stop where a default is wrong and only an old kernel repairs it. A winner would agree with the default."""
    checks = run.scheduler.checks
    for state in run.scheduler.states:
        old = checks and state.is_wrong and checks.old_repair(state.task)
        if old and old.generator not in state.task.spaces:
            dispatch = state.task.representative
            raise UnprovedError(
                f"nothing was written, since the earlier spec repairs {layer_words(dispatch.name, dispatch.origin)} "
                f"with a kernel, and no config can take its place.\nRun again with {old.generator.title()}."
            )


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
            _refuse_failing_options(run, tuning)
            _refuse_lost_repairs(run)
            # The legacy timer goes by the host's clock, which busy compilers would disturb.
            if context.device and run.options.timing.timer != "legacy":
                ready = [*scheduler.finished(), *filter(budget.is_time_to_race, scheduler.trusted())]
                confirmer.race_early(ready, scheduler.states, run.deadline.unlimited())
            if not scheduler.step():
                break
            run.report("searching", _speedup_so_far(run, tuning))
        scheduler.finish(hurried=run.deadline.hurry.is_set())
    _refuse_failing_options(run, tuning)
    _refuse_lost_repairs(run)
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
    _refuse_known_miscompiles(run, tuning)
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
