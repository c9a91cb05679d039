"""End a run: save the build that it has found, and sum up what became of the model and of each dispatch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specmgr.core.files import is_same_file, stamps
from specmgr.core.records import DEFAULT, Config, Dispatch, Knob, failure_phrase
from specmgr.generators.rules import ExistingRule, ExistingRules
from specmgr.generators.triton import why_inexpressible
from specmgr.measure.context import check_basis
from specmgr.model.importers import ImportedModel
from specmgr.options import Options
from specmgr.results import (
    BuiltModule,
    CheckBasis,
    DispatchResult,
    FunctionResult,
    ModelResult,
    PipelineResult,
    SearchResult,
    SizeResult,
    TuneResult,
    UnprovedError,
)
from specmgr.search.space import knob_values, spelt_values
from specmgr.specs.link import rule_words
from specmgr.specs.unchecked import with_unchecked
from specmgr.tuning import advice
from specmgr.tuning.confirm import Confirmation, finalists
from specmgr.tuning.output import Written
from specmgr.tuning.plan import Plan
from specmgr.tuning.run import Run, Tuning
from specmgr.tuning.task import Task, TaskState
from specmgr.tuning.untuned import UntunedTimes
from specmgr.tuning.validate import Validation

_NO_WINNER = "nothing clearly beat the default"


def conclude(run: Run, tuning: Tuning) -> TuneResult:
    """Save the build, and return the run's result, which is stored too. An `UnprovedError` carries the result."""
    context, options, final, lowering = run.context, run.options, tuning.validation, tuning.lowering
    error = tuning.error
    if final.unsound:
        rules = "the rules of --spec" if tuning.old.sources else "rules that have just passed"
        error = UnprovedError(f"no spec was written, since even with only {rules}, {final.unsound}")
    written = _save(run, tuning) if context.device and not error else Written()
    if options.vmfb and not (written.vmfb or error):
        error = UnprovedError(f"{options.vmfb} was not written, since the model does not compile")
    summary, untuned = _summary(run, tuning), run.scheduler.untuned
    warnings = [
        *run.warnings,
        *run.proof.warnings,
        *lowering.warnings,
        *context.evaluator.warnings,
        *final.warnings,
        *written.warnings,
    ]
    if not error:
        repaired = tuning.repaired if context.device else []
        warnings += advice.wrong_default_warnings(lowering.dispatches, repaired, tuning.states, context.chip)
        warnings += advice.state_copy_warnings(lowering)
    if context.device and not error:
        warnings += [*untuned.warnings, *advice.unsteady_speed_warnings(summary.results, tuning.states)]
        warnings += advice.far_off_warnings(summary.results, tuning, context.chip)
        warnings += advice.host_time_warnings(lowering, summary.results.values(), final.delivered_us)
    if final.spec and tuning.old.sources and written.spec and not run.deadline.hurry.is_set():
        warnings += (
            run.earlier.unmatched_warnings(written.spec, tuning.compiler) if written.spec.is_file() else ()
        )
    strategies = {strategy.name for state in tuning.states for strategy in state.strategies.values()}
    effective = "+".join(sorted(strategies, key=lambda name: (name != options.search, name)))
    problem = str(error) if error else None
    if not (error or options.dry_run) and _every_default_failed(lowering.dispatches, tuning.states, final):
        problem = (
            "every default config failed, so nothing could be tuned; the summary has each dispatch's reason"
        )
    remaining = None
    if not (final.beaten_by or error):
        remaining = advice.remaining(summary.results, tuning, options, advice.comparing_budget_s(run, tuning))
    result = TuneResult(
        spec=_name(written.spec),
        command=written.command,
        target=context.target.name,
        device=context.product,
        elapsed_s=run.deadline.elapsed_s,
        search=SearchResult(options.search, effective or options.search),
        model=_with_proof(summary.model(final, options), run.proof.found, error),
        dispatches=tuple(summary.results.values()),
        warnings=tuple(dict.fromkeys(warnings)),
        interrupted=run.deadline.interrupted,
        run=run.log.run or None,
        basis=_basis(run, tuning, written),
        failed=bool(problem),
        error=problem,
        pipeline=_pipeline_result(run, tuning, written),
        vmfb=_name(written.vmfb),
        imported=written.imported,
        sizes=final.sizes or tuple(SizeResult(size.at, size.weight) for size in lowering.sizes),
        functions=final.functions
        or tuple(FunctionResult(call.function, call.repeats) for call in lowering.named_calls),
        built=_built(run, final.vmfb, written) if final.vmfb and not problem else None,
        remaining=remaining,
        spec_unchanged=written.spec_unchanged,
        kept=_name(written.kept),
    )
    if run.log.run:
        run.log.record_winners(final.winners)
        run.log.record_variant(lowering, run.destination.added_flags(tuning.chosen.build), result)
        run.log.end(result, untuned.peaks)
    if error:
        error.result = result
        raise error
    return result


def _with_proof(model: ModelResult, found: ModelResult, error: UnprovedError | None) -> ModelResult:
    return replace(
        model,
        reason="it did not pass its check" if error else model.reason,
        reference=found.reference,
        reference_matches=None if error and found.reference_matches else found.reference_matches,
        by_dispatch=found.by_dispatch,
        unchecked=found.unchecked,
    )


def _save(run: Run, tuning: Tuning) -> Written:
    """Save this run's build, or else the earlier one that beat it."""
    final, destination, pipeline = tuning.validation, run.destination, run.options.pipeline
    build = tuning.chosen.build.with_spec(final.spec)
    same = next((rival for rival in final.raced if rival.linked == build), None)
    if earlier := final.beaten_by or same:
        build = earlier.build
    unchecked = run.proof.found.unchecked
    # An earlier build is not marked, nor is its mark removed, by a run that could not check it.
    if build.spec and not (unchecked and earlier):
        build = build.with_spec(with_unchecked(build.spec.read().decode(), unchecked))
    harmful = {file for (file, _), reason in final.left_out.items() if reason and not build.spec}
    retire = not earlier and any(is_same_file(file, destination.spec) for file in harmful)
    saved, is_written = destination.saved_build(), earlier or build.spec or pipeline or retire
    written = destination.save(build if is_written else None, final.vmfb, tuning.lowering, retire)
    if final.beaten_by:
        name = final.beaten_by.name
        written.warnings.append(
            f"this run did not beat the earlier build, so {name} stays; go on using it. The whole model's time is "
            "that build's, but the dispatches' times are this run's"
        )
        if not pipeline and build.untuned != run.context.own:  # It is no spec for the user's own flags.
            written.spec, written.spec_unchanged = None, False
    if retire:
        written.warnings.append(
            f"{destination.spec} was removed, since none of its rules is of use; build without it"
        )
    if others := sorted(file for file in harmful if Path(file).exists()):
        written.warnings.append(
            f"the rules that were left out are still in {' and '.join(others)}; do not build with them"
        )
    raced = [path for rival in final.raced for path in rival.files]
    if raced and written.vmfb:  # The old module is taken to be that of the build beside it.
        raced.append(written.vmfb)
    if saved == run.context.own:  # This flags file gave the baseline, which always races.
        raced.append(destination.flags_file)
    unraced = [path for path in written.replaced if not any(is_same_file(path, one) for one in raced)]
    if unraced:
        written.warnings.append(
            f"the earlier {unraced[0]} was replaced, though it did not race against this run's result; "
            f"if it was better, take it back from {written.kept}"
        )
    elif written.kept and any(final.left_out.values()):
        written.warnings.append(
            f"{destination.spec} no longer has the earlier rules named above; "
            f"if you need them, they are in {written.kept}"
        )
    return written


def _summary(run: Run, tuning: Tuning) -> "Summary":
    summary, timed = Summary(tuning.lowering.dispatches, tuning.plan), run.context.device is not None
    if run.options.dry_run:
        summary.add_knobs(tuning.plan)
    if run.context.target.backend != "cpu":
        summary.add_missing_kernels(tuning.plan)
    for state in tuning.states:
        race = tuning.validation.confirmations.get(state.task)
        summary.add_search(state, timed, has_winner=bool(race and race.winner))
        if timed:
            has_finalist = bool(finalists(state, tuning.states, run.context.target.backend, 1))
            summary.add_outcome(state, tuning.validation, tuning.old.rules, has_finalist)
    for task in tuning.plan.repairs if tuning.validation.spec else ():
        summary.add_repair(task)
    summary.add_floors(run.scheduler.untuned)
    return summary


def _pipeline_result(run: Run, tuning: Tuning, written: Written) -> PipelineResult | None:
    if (result := tuning.chosen.pipeline) is None or not written.flags_file:
        return result
    chosen, earlier = tuning.chosen.build, tuning.validation.beaten_by
    build = earlier.build.untuned if earlier else chosen
    # Where an earlier build stays, this run's reasons are not for its options.
    options = result.options if build == chosen else ()
    return replace(
        result, file=str(written.flags_file), flags=run.destination.added_flags(build), options=options
    )


def _basis(run: Run, tuning: Tuning, written: Written) -> CheckBasis:
    """Name an imported model's archive as the user has it, or else by the model, and not by its place in the cache."""
    model, basis = run.context.source, check_basis(tuning.lowering, run.context.parameter_keys)
    basis = replace(basis, tamed=run.bench.tameness > 0)
    if not isinstance(model, ImportedModel):
        return basis
    names = {str(model.archive): (written.imported and written.imported.parameters) or model.name}
    return replace(
        basis, weights_by_file={names.get(file, file): n for file, n in basis.weights_by_file.items()}
    )


def _built(run: Run, vmfb: bytes, written: Written) -> BuiltModule:
    """An imported model's archive in the cache may not outlast the run, so this names the one beside the spec."""
    model, moved = run.context.source, {}
    if isinstance(model, ImportedModel) and written.imported and written.imported.parameters:
        moved[str(model.archive)] = str(Path(written.imported.parameters).absolute())
    files = tuple((scope, moved.get(file, file)) for scope, file in run.context.parameter_keys)
    return BuiltModule(vmfb, files, stamps(file for _, file in files))


def _name(path: Path | None) -> str | None:
    return str(path) if path else None


class Summary:
    """Holds the `DispatchResult` of each dispatch, by its id. Each step of a run adds what it has found."""

    def __init__(self, dispatches: Sequence[Dispatch], plan: Plan) -> None:
        self._dispatches, reasons = dispatches, plan.skipped
        self.results = {
            d.id: DispatchResult(
                name=d.name,
                kind=d.kind,
                calls=d.calls,
                outcome="skipped",
                reason=str(reasons[d.id]) if d.id in reasons else None,
                at=tuple(dict.fromkeys(use.at for use in d.sizes)),
                frequency=d.frequency,
                source=d.origin.source,
                node=d.origin.node,
                weights=d.origin.weights,
                flops=sum(d.work.matmul_flops.values()) + d.work.other_ops if d.launches else None,
                moved_bytes=d.work.moved_bytes if d.launches else None,
            )
            for d in dispatches
        }
        for task in plan.tasks:
            for member in task.members:
                self._set(member.id, outcome="not_run", space_size=task.space_size)

    def add_knobs(self, plan: Plan) -> None:
        for task in plan.tasks:
            values = defaultdict[str, set[Knob | None]](set)
            for name, own in (pair for space in task.spaces.values() for pair in knob_values(space).items()):
                values[name] |= own
            knobs = {name: spelt_values(own) for name, own in values.items()}
            for member in task.members:
                self._set(member.id, knobs=knobs)

    def add_missing_kernels(self, plan: Plan) -> None:
        for task in plan.tasks:
            reasons = {member.id: why_inexpressible(member) for member in task.members}
            unfit = (one for one in task.members if reasons[one.id] or not one.is_launched)
            shared = next(
                (f"it shares its rule with {one.name}, which can have no kernel" for one in unfit), None
            )
            for key, reason in reasons.items():
                self._set(key, no_kernel=reason or shared)

    def add_search(self, state: TaskState, timed: bool, has_winner: bool) -> None:
        """Add the counts of a task's trials, and what went wrong in its search as the reason."""
        failure, check = state.failure or advice.common_failure(state, has_winner), state.check
        # That the default agrees with the CPU is worth saying only where most candidates failed.
        finding = check.finding if check and (failure or not check.cleared) else None
        for key, trials in state.trials.items():
            self._set(
                key,
                outcome="skipped" if state.failure and (timed or len(trials) < 2) else "not_run",
                reason="; ".join(filter(None, (failure, finding))) or None,
                baseline_us=trials[DEFAULT].median_us if DEFAULT in trials else None,
                reused=sum(trial.reused for trial in trials.values()),
                trials=dict(Counter(trial.status for trial in trials.values())),
                registers=_span(trial.resources.registers for trial in trials.values()),
                spill_bytes=_span(trial.resources.spill_bytes for trial in trials.values()),
            )

    def add_outcome(
        self, state: TaskState, final: Validation, existing: ExistingRules, has_finalist: bool
    ) -> None:
        """Add a task's outcome, with its confirmed times and the config that the spec gives it."""
        for key, trials in state.trials.items() if not state.failure else ():
            reason = self.results[key].reason
            if race := final.confirmations.get(state.task):
                self._add_race(key, race, final, existing.get(key))
            elif (old := existing.get(key)) or has_finalist:
                stays = f", so {rule_words(old.name)} stays" if old else ""
                self._set(
                    key, reason=f"the run ended before its best configs were raced against the default{stays}"
                )
                if old:
                    self._set_config(key, old.candidate.config, kept_from=old.name[0])
            elif state.time_us(DEFAULT) and state.stats.ended > 1:
                self._keep_default(key, reason or _NO_WINNER)
            else:
                message = next((trial.message for trial in trials.values() if trial.message), None)
                self._set(key, reason=reason or message or "the run ended before it was searched")
            if (baseline := state.task.baseline).is_repair and final.spec:
                self._set(key, outcome="improved", reason=baseline.reason, best_us=self.results[key].time_us)
                if not self.results[key].config:
                    self._set_config(key, baseline.config)

    def add_repair(self, task: Task) -> None:
        for member in task.members:
            self._set_config(member.id, task.baseline.config, outcome="improved", reason=task.baseline.reason)

    def add_floors(self, untuned: UntunedTimes) -> None:
        """Add the times of skipped dispatches, and the floors. What was measured below a floor lowers it."""
        skipped = {dispatch.id for dispatch in untuned.skipped}
        for dispatch in self._dispatches:
            if dispatch.id in skipped and dispatch.id in untuned.times_us:
                self._set(dispatch.id, baseline_us=untuned.times_us[dispatch.id])
            if untuned.peaks and dispatch.fingerprint and dispatch.launches:
                time_us = self.results[dispatch.id].time_us or math.inf
                self._set(dispatch.id, floor_us=min(untuned.peaks.floor_us(dispatch.work), time_us))

    def model(self, final: Validation, options: Options) -> ModelResult:
        """Return the whole model's result with its kernels' time, and with a reason if it was not timed."""
        model, outcomes = final.model, {result.outcome for result in self.results.values()}
        if model.speedup or model.reason:
            reason = model.reason
        elif not options.times_candidates:
            reason = f"{'--dry-run' if options.dry_run else '--compile-only'} runs nothing"
        elif "kept_default" in outcomes:
            reason = "no config beat the defaults, so the model is unchanged"
        elif "not_run" in outcomes:
            reason = "no candidate was timed and confirmed, so the model is unchanged"
        else:
            reason = "no dispatch could be tuned, so the model is unchanged"
        kernel_us = sum(result.total_us for result in self.results.values())
        return replace(model, kernel_us=kernel_us or None, reason=reason)

    def _add_race(self, key: str, race: Confirmation, final: Validation, old: ExistingRule | None) -> None:
        if failure := race.default.failure:
            reason = f"its default config {failure_phrase(failure.status)}: {failure.message}"
            return self._set(key, outcome="skipped", reason=reason)
        self._set(key, baseline_us=race.default.times_us.get(key))
        stays = final.spec and old and old.name not in final.left_out
        if final.spec and race.winner and race not in final.rejected:
            self._set_config(
                key, race.winner.config, outcome="improved", best_us=race.winner.times_us.get(key)
            )
            self._set(key, interval=race.winner.interval(race.default, key))
        elif old and stays and race.existing and not race.existing.failure:
            verdict = race.existing.against(race.default).verdict
            reason = f"nothing clearly beat the config from {old.name[0]}"
            if verdict == "slower":
                reason = (
                    f"{rule_words(old.name)} is slower than the default here, but stays for other dispatches"
                )
            reason = final.rejected.get(race, reason)
            self._set(key, outcome="improved" if verdict == "faster" else "kept_default", reason=reason)
            self._set_config(key, old.candidate.config, best_us=race.existing.times_us.get(key))
            self._set(key, interval=race.existing.interval(race.default, key), kept_from=old.name[0])
        else:
            failed = "".join(
                f"; a finalist {failure_phrase(t.status)}: {t.message}" for t in race.failures[:1]
            )
            reason = self.results[key].reason or f"{_NO_WINNER}{failed}"
            if race.unsettled:
                reason = (
                    f"a config seemed {race.unsettled:.2f} times as fast, but the timings were too noisy to tell; "
                    "run again on a quieter machine"
                )
            elif race.untimed:
                reason = (
                    f"a config was faster, but the run ended before it was timed at {race.untimed.at}, another "
                    "size that the model's shapes allow; run again, or with a larger --budget"
                )
            elif race.slowdown:
                reason = (
                    f"the config that wins at your size {race.slowdown}, which the model's shapes allow. To search for "
                    f"one that suits both, give an --at for each of your sizes and `--at {race.slowdown.at}:0.01`, "
                    "or use --pipeline and a long --budget"
                )
            self._keep_default(key, final.rejected.get(race, reason))

    def _keep_default(self, key: str, reason: str) -> None:
        self._set(key, outcome="kept_default", reason=reason, best_us=self.results[key].baseline_us)

    def _set_config(self, key: str, config: Config, **changes: Any) -> None:
        self._set(key, config=config.text, generator=config.generator, **changes)

    def _set(self, key: str, **changes: Any) -> None:
        self.results[key] = replace(self.results[key], **changes)


def _span(values: Iterable[int | None]) -> tuple[int, int] | None:
    known = [value for value in values if value is not None]
    return (min(known), max(known)) if known else None


def _every_default_failed(
    dispatches: Sequence[Dispatch], states: Sequence[TaskState], final: Validation
) -> bool:
    """Whether there was something to tune, and no default to compare any candidate with."""
    if not states:
        return bool(dispatches) and all(dispatch.unconfigurable for dispatch in dispatches)
    raced = {task: race.default.failure for task, race in final.confirmations.items()}
    return all(state.failure or raced.get(state.task) for state in states)
