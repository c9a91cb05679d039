"""Validate a spec on the whole model: compile it, compare its outputs and time it. Drop the rules that break it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from specmgr.core import stats
from specmgr.core.worker import in_background
from specmgr.measure.model_bench import bisect
from specmgr.measure.protocols import Expected
from specmgr.measure.race import not_finite_warning
from specmgr.measure.records import CompiledModel, Failure, ModelRace
from specmgr.results import FunctionResult, ModelResult, PartTimes, SizeResult
from specmgr.specs.build import Build
from specmgr.specs.link import RuleName
from specmgr.store.run_log import Winner
from specmgr.tuning.budget import Budget
from specmgr.tuning.confirm import Confirmation
from specmgr.tuning.earlier import Rival
from specmgr.tuning.proof import Proof
from specmgr.tuning.rules import RuleSelection
from specmgr.tuning.task import Task

_Part = TypeVar("_Part", bound=PartTimes)

# The places in a race of the whole model. The rivals follow.
_BASELINE, _TUNED = 0, 1


@dataclass
class Validation:
    """The build that the user is to be left with, and how the model did."""

    confirmations: Mapping[Task, Confirmation] = field(default_factory=dict)
    spec: str | None = None
    """This run's, unless that is not to be written."""
    model: ModelResult = field(default_factory=ModelResult)
    sizes: tuple[SizeResult, ...] = ()
    functions: tuple[FunctionResult, ...] = ()
    rejected: dict[Confirmation, str] = field(default_factory=dict)
    """The winners that failed in the whole model, and how."""
    left_out: Mapping[RuleName, str | None] = field(default_factory=dict)
    """The old rules that are not in the spec, as `RuleSelection.left_out` gives them."""
    warnings: list[str] = field(default_factory=list)
    fails_untuned: bool = False
    """Whether the whole model does not compile or run even without this run's rules."""
    unsound: str | None = None
    """What is wrong with the model, where none of this run's winners is to blame."""
    loses_to_baseline: bool = False
    beaten_by: Rival | None = None
    """The fastest earlier build, if it clearly beats this run's. Then it stays, and `model` describes it."""
    raced: Sequence[Rival] = ()
    """The earlier builds that took part, or that are the same as this run's."""
    vmfb: bytes | None = field(default=None, repr=False)

    @property
    def delivered_us(self) -> float | None:
        """The time of the model that the user is left with, if it was raced."""
        untuned = self.loses_to_baseline and not (self.spec or self.beaten_by)
        return self.model.baseline_us if untuned else self.model.tuned_us

    @property
    def winners(self) -> list[Winner]:
        """The winner of each task, for each of its members, as the store keeps it."""
        return [
            Winner(
                task.candidate(member, won.config),
                race.default.times_us[member.id],
                won.times_us[member.id],
                kept,
            )
            for task, race in self.confirmations.items()
            if (won := race.winner)
            for kept in [bool(self.spec) and race not in self.rejected]
            for member in task.runnable
        ]


@dataclass
class Validator:
    """Compares the tuned model with the untuned one, and with the builds that the user had."""

    selection: RuleSelection
    proof: Proof
    budget: Budget
    baseline: tuple[Build, Expected]
    """The model under the user's own flags, with no rule but its repairs."""
    rivals: Sequence[Rival] = ()
    needs_module: bool = False
    """Whether a module or a flags file is written even with no rule. The rivals then race the untuned model."""
    _baseline_fault: Failure | None = None
    _attempt_s: float = 0.0

    def validate(self) -> Validation:
        """Find the build to write. If the winners make the model slower, it has only the old rules and the repairs."""
        selection = self.selection
        result = self._validate(winners := selection.winners, {})
        if winners and (result.loses_to_baseline or result.beaten_by):
            than = (
                f" than with {result.beaten_by.name}"
                if result.beaten_by and not result.loses_to_baseline
                else ""
            )
            verb = "got" if result.beaten_by or result.model.verdict == "slower" else "seemed"
            reason = f"a config was faster on the dispatch alone, but the whole model {verb} slower{than}"
            result.rejected = dict.fromkeys(winners, reason) | result.rejected
            # If the rules make the model slower than the baseline, the chosen options may still gain without them.
            may_do_alone = selection.build != selection.context.own and result.loses_to_baseline
            if selection.repaired or selection.specs or may_do_alone:
                self.budget.need(self._attempt_s, "to check the model again without the new rules")
                result = self._validate([], result.rejected)
                result.warnings.append(
                    f"this run's configs won on their own dispatches but made the whole model slower{than}, so they "
                    "were dropped; the result has only the earlier rules, repairs and options"
                )
        if result.beaten_by:
            result.spec = None
        elif result.loses_to_baseline and not selection.repaired:
            result.spec, result.vmfb = None, self._untuned().vmfb
        if result.loses_to_baseline and selection.specs:
            verb = "is" if result.model.conclusive else "seems"
            names = (spec.name for spec in selection.specs)
            result.warnings.append(
                f"the model {verb} slower with {' and '.join(names)} than with no spec; "
                "use those rules only where they repair a dispatch"
            )
        return result

    def _validate(self, winners: list[Confirmation], rejected: dict[Confirmation, str]) -> Validation:
        selection = self.selection
        result = Validation({found.task: found for found in selection.confirmations}, rejected=rejected)
        attempt, culprits = self._attempt(winners, timed=True), dict[Confirmation, Failure]()
        if (fault := attempt.fault) and winners:
            attempts = 2 + 2 * math.ceil(math.log2(len(winners)))
            self.budget.need(attempts * self._attempt_s, "to find the rule that breaks the model")
            if not (attempt := self._attempt([], timed=False)).fault:
                culprits = bisect([], winners, fault, lambda some: self._attempt(some, timed=False).fault)
                winners = [winner for winner in winners if winner not in culprits]
                attempt = self._attempt(winners, timed=True)
        if attempt.fault:
            return replace(result, unsound=_described(attempt.fault))
        for culprit, failure in culprits.items():
            result.rejected[culprit] = cause = _described(failure)
            result.warnings.append(
                f"the best config for {culprit.task.representative.name} broke the whole model, "
                f"so it was dropped: {cause}"
            )
        result.spec, result.left_out, result.vmfb = attempt.spec, selection.left_out(winners), attempt.vmfb
        result.warnings += [*self._rule_warnings(winners), *filter(None, result.left_out.values())]
        build = selection.build.with_spec(result.spec)
        result.raced = [rival for rival in self.rivals if rival.linked == build]
        if self._baseline_fault and self._baseline_fault.status == "wrong_result":
            result.unsound = _described(self._baseline_fault)
        elif self._baseline_fault:
            reason = f"even untuned, {self._baseline_fault.message}"
            self.proof.give_up(reason)
            result.model, result.fails_untuned = ModelResult(reason=reason), True
        elif attempt.race and attempt.race.rounds:
            self._judge(attempt.race, attempt.rivals, result)
        elif result.rejected:
            differed = any(failure.status == "wrong_result" for failure in culprits.values())
            reason = "every winner was dropped after a check of the whole model"
            result.model = ModelResult(outputs_match=False if differed else None, reason=reason)
        return result

    def _attempt(self, winners: Sequence[Confirmation], timed: bool) -> "_Attempt":
        """Compile the model with these winners, compare it with the baseline, and race it if it is to be `timed`."""
        selection, bench, spec = self.selection, self.proof.bench, self.selection.spec(winners)
        build, lowering = selection.build.with_spec(spec), selection.context.lower(selection.build).lowering
        is_baseline = build == selection.context.own
        if is_baseline and not (timed and self.needs_module and self.rivals):
            return _Attempt(None, self._untuned().vmfb)
        untuned, started_s = self._untuned(), self.budget.deadline.elapsed_s
        if untuned.fault:
            self._baseline_fault = Failure("compile_error", untuned.fault)
        # Loading the untuned model takes about as long as compiling the tuned one.
        loaded = in_background(
            lambda: self._baseline_fault or bench.race([untuned], lowering, timed=False).faults[0]
        )
        tuned = (
            untuned if is_baseline else bench.compile(build, selection.expected(winners), not untuned.fault)
        )
        self._baseline_fault = loaded.result()
        self._attempt_s = self.budget.deadline.elapsed_s - started_s
        if self._baseline_fault:
            failure = Failure("compile_error", tuned.fault) if tuned.fault and not is_baseline else None
            return _Attempt(spec, tuned.vmfb, failure)
        rivals = [rival for rival in self.rivals if rival.linked != build] if timed else []
        models = [untuned, tuned, *(bench.compile_once(rival.linked).result() for rival in rivals)]
        race = bench.race(models, lowering, timed=timed, time_s=self.budget.model_race_s, needed=2)
        self._baseline_fault = fault = race.faults[_BASELINE]
        return _Attempt(spec, tuned.vmfb, None if fault else race.faults[_TUNED], race, rivals)

    def _untuned(self) -> CompiledModel:
        return self.proof.bench.compile_once(*self.baseline).result()

    def _judge(self, race: ModelRace, rivals: Sequence[Rival], result: Validation) -> None:
        """Decide whether the tuned model loses, and describe the one that the user is left with."""
        ran = {place: rival for place, rival in enumerate(rivals, _TUNED + 1) if not race.faults[place]}
        result.raced = [*result.raced, *ran.values()]
        result.loses_to_baseline = race.compare(_TUNED).loses or race.loses_at_a_size(_TUNED)
        # An earlier build that loses at one of the sizes sets no standard, however fast it is at the others.
        uneven = [p for p in ran if race.loses_at_a_size(p) or self.selection.loses_at_a_size(ran[p].build)]
        wrong = [p for p in ran if self.selection.lacks_a_repair(ran[p].build)]
        ahead = [p for p in ran if race.compare(_TUNED, to=p).loses and p not in (*uneven, *wrong)]
        place = min(ahead, key=race.time_us, default=_TUNED)
        if ahead:
            result.beaten_by, result.vmfb = (
                ran[place],
                self.proof.bench.compile_once(ran[place].linked).result().vmfb,
            )
        found, time_us = race.compare(place), race.time_us(place)
        result.model = ModelResult(
            baseline_us=race.time_us(_BASELINE),
            tuned_us=time_us,
            speedup=found.speedup,
            verdict=found.verdict,
            conclusive=found.conclusive,
            outputs_match=None if race.weakness else True,
            incumbent_us=min(
                (time_us * race.compare(place, to=other).speedup for other in ran), default=None
            ),
            interval=found.interval,
        )
        self._judge_parts(race, place, result)
        unknown, rounds = "cannot tell whether the whole model is faster", len(race.rounds[place])
        if rounds < stats.FEWEST_ROUNDS and not found.conclusive:
            needed = f"{stats.FEWEST_ROUNDS} rounds that a verdict needs"
            result.warnings.append(
                f"{unknown}: there was time for {rounds} of the {needed}; use a larger --budget"
            )
        elif found.unsettled:
            seemed = f"it seemed {found.speedup:.2f} times as fast"
            result.warnings.append(
                f"{unknown}: {seemed}, but {rounds} rounds were too noisy to be sure; run again on a quieter machine"
            )

    def _judge_parts(self, race: ModelRace, place: int, result: Validation) -> None:
        """Add the times at each size and of each call, and warn of any that the spec makes slower."""
        lowering = self.selection.context.lower(self.selection.build).lowering

        def judged(part: _Part, own: ModelRace, where: str) -> _Part:
            if stats.is_slower_at_a_size(own.rounds[_BASELINE], own.rounds[_TUNED]):
                result.warnings.append(
                    f"with this run's rules, the model took {1 / own.compare(_TUNED).speedup:.2f} times as long "
                    f"{where}"
                )
            found = own.compare(place)
            return replace(
                part,
                baseline_us=own.time_us(_BASELINE),
                tuned_us=own.time_us(place),
                speedup=found.speedup,
                verdict=found.verdict,
                conclusive=found.conclusive,
                interval=found.interval,
            )

        for size, own in zip(lowering.sizes, map(race.part, race.by_size), strict=False):
            result.sizes += (judged(SizeResult(size.at, size.weight), own, f"at {size.at}"),)
        for call, own in zip(lowering.named_calls, map(race.part, race.by_call), strict=False):
            where = f"in @{call.function}; if that matters, give it more weight in --call"
            result.functions += (judged(FunctionResult(call.function, call.repeats), own, where),)

    def _rule_warnings(self, winners: Sequence[Confirmation]) -> list[str]:
        """Warn of rules whose check was weak."""
        warnings = list[str]()
        for found in self.selection.confirmations:
            if found in winners or found.task.baseline.is_repair:
                warnings += (
                    not_finite_warning(m) for m in found.task.members if m.id in found.default.not_finite
                )
        return warnings


@dataclass(frozen=True)
class _Attempt:
    """What came of compiling the model with some of the winners."""

    spec: str | None
    vmfb: bytes | None
    fault: Failure | None = None
    race: ModelRace | None = None
    rivals: Sequence[Rival] = ()
    """Those in the race."""


def _described(fault: Failure) -> str:
    return fault.message if fault.status == "compile_error" else f"the model's run differs: {fault.message}"
