"""Sum up what became of each dispatch."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from specmgr.core.records import DEFAULT, Dispatch
from specmgr.generators.rules import ExistingRule, ExistingRules
from specmgr.model.kernels import UNCONFIGURABLE
from specmgr.options import Options
from specmgr.results import DispatchResult, ModelResult
from specmgr.search.space import knob_values, spelt_values
from specmgr.tuning.advice import common_failure
from specmgr.tuning.confirm import Confirmation
from specmgr.tuning.plan import Plan
from specmgr.tuning.task import TaskState
from specmgr.tuning.untuned import UntunedTimes
from specmgr.tuning.validate import Validation

_NO_WINNER = "nothing clearly beat the default"


class Summary:
    """Holds the `DispatchResult` of each dispatch, by its id. Each step of a run adds what it has found."""

    def __init__(self, dispatches: Sequence[Dispatch], plan: Plan) -> None:
        self._dispatches, reasons = dispatches, plan.skipped
        self.results = {
            d.id: DispatchResult(
                *(d.name, d.kind, d.calls, "skipped", reasons.get(d.id)),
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
                self._set(member.id, outcome="not_run", space_size=task.space.size)

    def add_knobs(self, plan: Plan) -> None:
        for task in plan.tasks:
            knobs = {name: spelt_values(values) for name, values in knob_values(task.space).items()}
            for member in task.members:
                self._set(member.id, knobs=knobs)

    def add_search(self, state: TaskState, timed: bool) -> None:
        """Add the counts of a task's trials, and what went wrong in its search as the reason."""
        failure, check = state.failure or common_failure(state), state.check
        # That the default agrees with the CPU is worth saying only where most candidates failed.
        finding = check.finding if check and (failure or not check.cleared) else None
        for key, trials in state.trials.items():
            self._set(
                key,
                outcome="skipped" if state.failure and (timed or len(trials) < 2) else "not_run",
                reason="; ".join(filter(None, (failure, finding))) or None,
                baseline_us=trials[DEFAULT].median_us if DEFAULT in trials else None,
                reused=state.reused[key],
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
                stays = f", so the rule @{old.name[1]} of {old.name[0]} stays" if old else ""
                self._set(
                    key,
                    reason=f"the run ended before its race{stays}",
                    config=old and old.candidate.config.text,
                    kept_from=old and old.name[0],
                )
            elif state.time_us(DEFAULT) and state.stats.ended > 1:
                self._keep_default(key, reason or _NO_WINNER)
            else:
                message = next((trial.message for trial in trials.values() if trial.message), None)
                self._set(key, reason=reason or message or "the run ended before its turn")
            if state.task.repair and state.check and final.spec:
                result = self.results[key]
                config, time_us = result.config or state.task.repair.text, result.time_us
                self._set(key, outcome="improved", reason=state.check.finding, config=config, best_us=time_us)

    def add_floors(self, untuned: UntunedTimes) -> None:
        """Add the times of skipped dispatches, and the floors. What was measured below a floor lowers it."""
        for dispatch in self._dispatches:
            if dispatch.id in untuned.times_us:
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
            reason = f"its default config ends in {failure.status}: {failure.message}"
            return self._set(key, outcome="skipped", reason=reason)
        self._set(key, baseline_us=race.default.times_us.get(key))
        stays = final.spec and old and old.name not in final.left_out
        if final.spec and race.winner and race not in final.rejected:
            time_us = race.winner.times_us.get(key)
            self._set(key, outcome="improved", best_us=time_us, config=race.winner.config.text)
            self._set(key, interval=race.winner.interval(race.default, key))
        elif old and stays and race.existing and not race.existing.failure:
            verdict = race.existing.against(race.default).verdict
            reason = f"nothing clearly beat the config from {old.name[0]}"
            if verdict == "slower":
                rule = f"the rule @{old.name[1]} of {old.name[0]}"
                reason = f"{rule} is slower than the default here, but stays for other dispatches"
            reason = final.rejected.get(race, reason)
            self._set(key, outcome="improved" if verdict == "faster" else "kept_default", reason=reason)
            self._set(key, best_us=race.existing.times_us.get(key), config=old.candidate.config.text)
            self._set(key, interval=race.existing.interval(race.default, key), kept_from=old.name[0])
        else:
            failed = "".join(f"; a finalist ended in {t.status}: {t.message}" for t in race.failures[:1])
            reason = self.results[key].reason or f"{_NO_WINNER}{failed}"
            if race.unsettled:
                reason = (
                    f"a config seemed {race.unsettled:.2f} times as fast, but the race was too noisy to tell"
                )
            elif (worst := race.slowdown) and not race.winner:
                reason = (
                    f"its best config gains little, and takes {worst.factor:.1f} times as long at {worst.at}, "
                    "another size that the model accepts"
                )
            self._keep_default(key, final.rejected.get(race, reason))

    def _keep_default(self, key: str, reason: str) -> None:
        self._set(key, outcome="kept_default", reason=reason, best_us=self.results[key].baseline_us)

    def _set(self, key: str, **changes: Any) -> None:
        self.results[key] = replace(self.results[key], **changes)


def _span(values: Iterable[int | None]) -> tuple[int, int] | None:
    known = [value for value in values if value is not None]
    return (min(known), max(known)) if known else None


def every_default_failed(
    dispatches: Sequence[Dispatch], states: Sequence[TaskState], final: Validation
) -> bool:
    """Whether there was something to tune, and no default to compare any candidate with."""
    if not states:
        return bool(dispatches) and all((d.skip_reason or "").startswith(UNCONFIGURABLE) for d in dispatches)
    raced = {task: race.default.failure for task, race in final.confirmations.items()}
    return all(state.failure or raced.get(state.task) for state in states)
