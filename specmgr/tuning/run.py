"""Tune one lowering of a model: search its tasks, confirm the winners, validate the spec and write it."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.errors import SpecmgrError
from specmgr.core.files import Source, is_same_file
from specmgr.core.worker import in_background
from specmgr.measure.context import TuneContext
from specmgr.options import Options
from specmgr.results import Phase, PipelineResult, Progress, SearchResult, SizeResult, TuneResult
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.store.run_log import RunLog
from specmgr.tuning.advice import (
    RunEnd,
    far_off_warnings,
    host_time_warnings,
    unsteady_speed_warnings,
    wrong_default_warnings,
)
from specmgr.tuning.budget import Budget, StepTimes
from specmgr.tuning.build_files import BuildFiles, Written
from specmgr.tuning.confirm import EarlyRaces, confirm, finalists
from specmgr.tuning.imported_model import basis_with_kept_archive
from specmgr.tuning.incumbent import find_old_specs
from specmgr.tuning.live_speedup import speedup_so_far
from specmgr.tuning.model_builds import ModelBuilds
from specmgr.tuning.output import store_path
from specmgr.tuning.pipeline import PipelineChoice
from specmgr.tuning.plan import Plan
from specmgr.tuning.rules import RuleSelection
from specmgr.tuning.scheduler import TaskScheduler
from specmgr.tuning.stored_experience import stored_experience
from specmgr.tuning.summary import Summary, every_default_failed
from specmgr.tuning.task import TaskState
from specmgr.tuning.untuned import UntunedTimes
from specmgr.tuning.validate import UnsoundSpecError, Validation, Validator


class VariantLostError(SpecmgrError):
    """The chosen options failed the last check of the whole model, and nothing has been written."""


@dataclass
class TuningRun:
    """The steps that follow the lowering of a model. With a context that replays, they start no process."""

    context: TuneContext
    plan: Plan
    options: Options
    output: Path
    specs: Sequence[Source] = ()
    started: float = field(default_factory=time.monotonic)
    on_progress: Callable[[Progress], None] = lambda progress: None
    stop: threading.Event = field(default_factory=threading.Event)
    hurry: threading.Event = field(default_factory=threading.Event)
    choice: PipelineChoice | None = None

    def run(self) -> TuneResult:
        context, options, choice = self.context, self.options, self.choice
        context.check_memory(member for task in self.plan.tasks for member in task.runnable)
        self._early_warnings = [*context.basis_warnings, *(choice.warnings if choice else ())]
        self._files = BuildFiles(
            context, self.output, options, *((choice.split_spec, choice.range_spec) if choice else ())
        )
        in_place = any(is_same_file(spec.name, self.output) for spec in self.specs)
        starts_from_output = context.device and (in_place or self._files.spec_is_for_these_options)
        self._old = find_old_specs(context, self.specs, self.output if starts_from_output else None)
        self._builds = ModelBuilds(
            context, self._old.rivals if context.device else (), choice.builds if choice else None
        )
        self.plan = self.plan.with_old_repairs(self._old.rules)
        self._summary = Summary(context.dispatches, self.plan)
        self._scheduler: TaskScheduler | None = None
        self._untuned: UntunedTimes | None = None
        self._phase: Phase = "reading"
        if options.dry_run:
            self._summary.add_knobs(self.plan)
            return self._conclude((), None, Validation())
        with Store(store_path(options)) as store:
            conditions = Conditions.of(
                context.target, context.chip, context.flags, context.device, options.timing
            )
            cache = TrialCache(store, conditions, options)
            log = cache.begin_run(
                context.source.name, context.dispatches, self.started, choice.run if choice else None
            )
            untuned = self._untuned = self._start_untuned(cache) if context.device else None
            self._early = EarlyRaces(
                context.evaluator, self._old.rules, context.target.backend, lambda: self._interrupted
            )
            estimating = (context, options, self._old, self._builds)
            times = StepTimes(*estimating, untuned, self._early.holds) if untuned else None
            budget = Budget(
                options.time_limit_s, self.started, times, self.hurry.is_set, self._warn, bool(choice)
            )
            states = self._search(cache, log, budget, untuned)
            final = (
                self._decide(states, log, budget) if untuned and (states or context.added) else Validation()
            )
            result = replace(self._conclude(states, untuned, final), run=log.run)
            log.record_winners(final.winners)
            log.record_variant(context.compiler.lowering, result)
            log.end(result, untuned.peaks if untuned else None)
            return result

    @property
    def _interrupted(self) -> bool:
        return self.stop.is_set() or self.hurry.is_set()

    def _start_untuned(self, cache: TrialCache) -> UntunedTimes:
        """Have the model's compiler make the probes and then, unless that would disturb timings, the whole models."""
        context = self.context
        probes = (self.choice and self.choice.probes) or in_background(context.compiler.probes)
        if self.plan.tasks and context.target.backend != "cpu":
            self._builds.start(after=probes)
        skipped = [
            d for d in context.dispatches if d.id in self.plan.skipped and d.calls and context.can_run(d)
        ]
        stored_us = {d.id: time_us for d in skipped if (time_us := cache.default_us(d))}
        return UntunedTimes(probes, skipped, stored_us)

    def _search(
        self, cache: TrialCache, log: RunLog, budget: Budget, untuned: UntunedTimes | None
    ) -> list[TaskState]:
        compiler, evaluator, tasks = self.context.compiler, self.context.evaluator, self.plan.tasks
        with (
            compiler.heuristic_configs([task.representative for task in tasks]) as heuristic,
            compiler.references(workers=max(len(evaluator.builders) // 2, 1)) as references,
        ):
            helpers = (untuned, heuristic, references if self.context.device else None)
            learned = stored_experience(cache, [task.representative for task in tasks], self.context.chip)
            scheduler = TaskScheduler(tasks, evaluator, cache, log, self.options, *helpers, learned)
            self._scheduler = scheduler
            for state in scheduler.states:
                self._old.suggest_to(state)

            def goes_on() -> bool:
                self._report("searching")
                searches = not self._interrupted and budget.allows_search(scheduler.states)
                # The legacy timer goes by the host's clock, which busy compilers would disturb.
                if searches and untuned and self.options.timing.timer != "legacy":
                    ready = [*scheduler.finished(), *filter(budget.is_time_to_race, scheduler.trusted())]
                    self._early.start(ready, scheduler.states)
                return searches

            scheduler.run(goes_on, self.hurry.is_set)
        return scheduler.states

    def _decide(self, states: Sequence[TaskState], log: RunLog, budget: Budget) -> Validation:
        """Confirm the winners, select the rules, and validate them on the whole model."""
        context, old, backend = self.context, self._old, self.context.target.backend
        self._report("racing")
        self._builds.set_repairs(repaired := [state.task for state in states if state.task.repair])
        # On the CPU, a process that compiles or starts up would take cores from the races.
        if backend != "cpu":
            self._builds.start()
            context.evaluator.on_device(lambda runner: runner.prepare_models())
        known = self._early.results(0 if self.hurry.is_set() else None)
        pace = budget.pace(states, self._interrupted)
        races = confirm(context.evaluator, states, old.rules, backend, pace, known)
        log.record([trial for race in races.values() for trial in race.failures])
        if backend == "cpu":
            context.evaluator.on_device(lambda runner: runner.prepare_models())

        selection = RuleSelection(context, list(races.values()), old.sources, old.rules, repaired)
        unchecked = selection.spec(selection.winners) if self.hurry.is_set() and selection.winners else None
        may_go_back = bool(context.added and self.choice and self.choice.own_flags_work)
        with self._files.spec_file.provisional(unchecked):
            self._report("proving")
            try:
                final = self._validate(selection, budget)
            except UnsoundSpecError as error:
                if not may_go_back:
                    raise
                raise VariantLostError(error.fault) from error
        if may_go_back and final.loses_to_baseline:
            raise VariantLostError("the whole model was slower with them")
        if may_go_back and final.loses_to_old_specs and not self._files.old_added:
            raise VariantLostError(
                f"the whole model was faster with {self._builds.rival_name} and no options"
            )
        return final

    def _validate(self, selection: RuleSelection, budget: Budget) -> Validation:
        """Validate the rules. If the incumbent's break the model, do without those."""
        try:
            return Validator(selection, self._builds, budget).validate()
        except UnsoundSpecError:
            if self._old.without_incumbent is None:
                raise
        self._warn(f"the rules of {self.output} break this model, so they are not used")
        self._old = old = self._old.without_incumbent
        self._builds.set_rivals(old.rivals)
        return Validator(
            replace(selection, specs=old.sources, existing=old.rules), self._builds, budget
        ).validate()

    def _conclude(
        self, states: Sequence[TaskState], untuned: UntunedTimes | None, final: Validation
    ) -> TuneResult:
        """Write the spec, if there is one, and sum up the run."""
        context, summary = self.context, self._summary
        warnings = [*self._early_warnings, *context.compiler.lowering.warnings, *context.evaluator.warnings]
        written = self._files.write(final, self._old, self._builds) if context.device else Written()
        warnings += [*final.warnings, *written.warnings]
        for state in states:
            summary.add_search(state, timed=untuned is not None)
            if untuned:
                has_finalist = bool(finalists(state, states, context.target.backend, 1))
                summary.add_outcome(state, final, self._old.rules, has_finalist)
        warnings += wrong_default_warnings(context.dispatches, states, context.chip)
        if untuned:
            summary.add_floors(untuned)
            warnings += [*untuned.warnings, *unsteady_speed_warnings(summary.results, states)]
            warnings += far_off_warnings(summary.results, context.dispatches, states, context.chip)
            warnings += host_time_warnings(
                context.compiler.lowering, summary.results.values(), final.delivered_us
            )
        pipeline, finished = (
            self._pipeline_result(written),
            self._scheduler.finished() if self._scheduler else (),
        )
        end = RunEnd(
            summary.results, states, finished, final, context.compiler.lowering, self.options, pipeline
        )
        requested = self.options.search
        names = sorted({state.strategy.name for state in states}, key=lambda name: name != requested)
        return TuneResult(
            spec=_name(written.spec),
            command=written.command,
            target=context.target.name,
            device=context.product,
            elapsed_s=time.monotonic() - self.started,
            search=SearchResult(requested, "+".join(names) or requested),
            model=summary.model(final, self.options),
            dispatches=tuple(summary.results.values()),
            warnings=tuple(dict.fromkeys(warnings)),
            interrupted=self._interrupted,
            basis=basis_with_kept_archive(context, written.imported),
            failed=not self.options.dry_run and every_default_failed(context.dispatches, states, final),
            pipeline=pipeline,
            vmfb=_name(written.vmfb),
            imported=written.imported,
            sizes=final.sizes or tuple(SizeResult(s.at, s.weight) for s in context.compiler.lowering.sizes),
            remaining=None if final.loses_to_old_specs else end.remaining(),
            spec_unchanged=written.spec_unchanged,
        )

    def _pipeline_result(self, written: Written) -> PipelineResult | None:
        if self.choice is None:
            return None
        # Where an earlier build stays, this run's reasons are not for its options.
        options = self.choice.result.options if written.added == self._files.added else ()
        return replace(
            self.choice.result, file=_name(written.flags_file), flags=written.added, options=options
        )

    def _warn(self, warning: str) -> None:
        self._early_warnings.append(warning)
        self._report(self._phase)

    def _report(self, phase: Phase) -> None:
        self._phase, scheduler = phase, self._scheduler
        speedup, elapsed_s = None, time.monotonic() - self.started
        if scheduler and self._untuned:
            pipeline = self.choice.result if self.choice and self.choice.added else None
            speedup = speedup_so_far(
                scheduler.states, self._untuned, self.context.compiler.lowering, pipeline
            )
        trials, warnings = scheduler.ended if scheduler else 0, tuple(self._early_warnings)
        self.on_progress(Progress(phase, elapsed_s, trials, speedup, self.context.product, warnings))


def _name(path: Path | None) -> str | None:
    return str(path) if path else None
