"""Validate a spec on the whole model: compile it, compare its outputs and time it. Drop the rules that break it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from specmgr.core import stats
from specmgr.core.errors import SpecmgrError, counted
from specmgr.core.worker import in_background
from specmgr.measure.protocols import ModelRace
from specmgr.measure.race import not_finite_warning
from specmgr.results import ModelResult, SizeResult
from specmgr.specs.link import RuleName
from specmgr.store.run_log import Winner
from specmgr.tuning.budget import Budget
from specmgr.tuning.confirm import Confirmation
from specmgr.tuning.model_builds import ModelBuilds
from specmgr.tuning.rules import REPLACED, RuleSelection
from specmgr.tuning.task import Task

_DIFFERS = "the model's run differs"


class UnsoundSpecError(SpecmgrError):
    """The model is wrong with a spec, and none of this run's winners is to blame."""

    def __init__(self, rules: str, fault: str) -> None:
        super().__init__(f"no spec was written, since even with only {rules}, {fault}")
        self.fault = fault


@dataclass
class Validation:
    """The spec to write, if there is one, and how the model did with it."""

    confirmations: Mapping[Task, Confirmation] = field(default_factory=dict)
    spec: str | None = None
    model: ModelResult = field(default_factory=ModelResult)
    sizes: tuple[SizeResult, ...] = ()
    rejected: dict[Confirmation, str] = field(default_factory=dict)
    """The winners that failed in the whole model, and how."""
    left_out: Mapping[RuleName, str] = field(default_factory=dict)
    """The old rules that are not in the spec, and why."""
    warnings: list[str] = field(default_factory=list)
    fails_untuned: bool = False
    """Whether the whole model does not compile or run even without this run's rules."""
    loses_to_baseline: bool = False
    loses_to_old_specs: bool = False
    vmfb: bytes | None = field(default=None, repr=False)
    """The module that the user is left with, unless that is the untuned one."""
    race: ModelRace | None = field(default=None, repr=False)
    """The race of the untuned model, the tuned one and, if there is one, the model with the old specs."""

    @property
    def delivered_us(self) -> float | None:
        """The time of the model that the user is left with, if it was raced."""
        if self.loses_to_old_specs:
            return self.model.incumbent_us
        return self.model.baseline_us if self.loses_to_baseline and not self.spec else self.model.tuned_us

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


class Validator:
    """Compares the tuned model with the untuned one, and with the one that the old specs give."""

    def __init__(self, selection: RuleSelection, builds: ModelBuilds, budget: Budget) -> None:
        self._selection, self._builds, self._budget = selection, builds, budget
        self._baseline_fault: str | None = None
        self._attempt_s = 0.0
        self._vmfb: bytes | None = None

    def validate(self) -> Validation:
        """Find the spec to write. If the winners make the model slower, that has only the old rules and the repairs."""
        selection = self._selection
        result = self._validate(winners := selection.winners, {})
        if winners and (result.loses_to_baseline or result.loses_to_old_specs):
            than = "" if result.loses_to_baseline else f" than with {self._builds.rival_name}"
            reason = f"a config was faster on the dispatch alone, but the whole model got slower{than}"
            result.rejected = dict.fromkeys(winners, reason) | result.rejected
            # If these options lose to an earlier build with rules that help, they would lose without the rules too.
            may_do_alone = selection.context.added and result.loses_to_baseline
            if selection.repaired or selection.specs or may_do_alone:
                self._budget.need(self._attempt_s, "to check the model again without the new rules")
                result = self._validate([], result.rejected)
                result.warnings.append(f"the new rules were dropped, since they made the model slower{than}")
        if result.loses_to_old_specs or (result.loses_to_baseline and not selection.repaired):
            rival = self._builds.rival_of(result.spec) if result.loses_to_old_specs else None
            result.spec, result.vmfb = None, rival.vmfb if rival else None
        if result.loses_to_baseline and selection.specs:
            verb = "is" if result.model.conclusive else "seems"
            result.warnings.append(
                f"the model {verb} slower with {self._builds.rival_name} than with no spec"
            )
        if result.loses_to_old_specs and result.race:  # The result is to describe the build that stays.
            self._judge(result.race.of([0, 2, 2]), kept := Validation())
            result.model, result.sizes = kept.model, kept.sizes
        return result

    def _validate(self, winners: list[Confirmation], rejected: dict[Confirmation, str]) -> Validation:
        selection = self._selection
        result = Validation({found.task: found for found in selection.confirmations}, rejected=rejected)
        fault, race = self._attempt(winners, timed=True)
        if fault and winners:
            attempts = 2 + 2 * math.ceil(math.log2(len(winners)))
            self._budget.need(attempts * self._attempt_s, "to find the rule that breaks the model")
            self._require_sound(self._attempt([], timed=False)[0])
            for culprit, cause in self._bisect([], winners, fault).items():
                result.rejected[culprit] = cause
                name = culprit.task.representative.name
                result.warnings.append(f"the winner for {name} was dropped: {cause}")
            winners = [winner for winner in winners if winner not in result.rejected]
            fault, race = self._attempt(winners, timed=True)
        self._require_sound(fault)
        result.spec, result.left_out = selection.spec(winners), (left_out := selection.left_out(winners))
        result.vmfb = self._vmfb
        result.warnings += _slowdown_warning(winners)
        ruled = (one for one in selection.confirmations if one in winners or one.task in selection.repaired)
        result.warnings += (
            not_finite_warning(m) for one in ruled for m in one.task.members if m.id in one.default.not_finite
        )
        result.warnings += (reason for reason in left_out.values() if not reason.endswith(REPLACED))
        if fault := self._baseline_fault:
            limit = "the rules were checked on their own dispatches only"
            result.model, result.fails_untuned = ModelResult(reason=f"even untuned, {fault}"), True
            result.warnings.append(f"even untuned, {fault}. So {limit}")
        if race and race.rounds:
            self._judge(race, result)
            result.race = race
        elif result.rejected and not result.model.reason:
            differed = any(cause.startswith(_DIFFERS) for cause in result.rejected.values())
            reason = "every winner was dropped after a check of the whole model"
            result.model = ModelResult(outputs_match=False if differed else None, reason=reason)
        return result

    def _judge(self, race: ModelRace, result: Validation) -> None:
        before, after, *old = map(stats.medians, race.rounds)
        found, *against_old = (stats.compare(other, after, stats.MODEL_MARGIN) for other in (before, *old))
        tuned_us = stats.paired_time_us(before, after)
        result.model = ModelResult(
            *(median(before), tuned_us, found.speedup, found.verdict, found.conclusive),
            outputs_match=True,
            incumbent_us=tuned_us * against_old[0].speedup if old else None,
            interval=found.interval,
        )
        result.loses_to_baseline, result.loses_to_old_specs = _loses(found), any(map(_loses, against_old))
        # Old specs that lose at one of the sizes set no standard, however fast they are at the others.
        result.loses_to_old_specs &= not (old and race.loses_at_a_size(2))
        result.warnings += race.warnings
        self._judge_sizes(race, result)
        if len(after) < stats.FEWEST_ROUNDS and not found.conclusive:
            had = f"there was time for {len(after)} of the {stats.FEWEST_ROUNDS} rounds that a verdict needs"
            result.warnings.append(f"cannot tell whether the whole model is faster: {had}")
        elif found.unsettled:
            seemed = f"it seemed {found.speedup:.2f} times as fast, but {len(after)} rounds were too noisy to be sure"
            result.warnings.append(f"cannot tell whether the whole model is faster: {seemed}")

    def _judge_sizes(self, race: ModelRace, result: Validation) -> None:
        """A model that is clearly slower at one of its sizes loses, whatever it gains at the others."""
        sizes = []
        for size, rounds in zip(self._selection.context.compiler.lowering.sizes, race.by_size, strict=False):
            before, after, *_ = map(stats.medians, rounds)
            found = stats.compare(before, after, stats.MODEL_MARGIN)
            times_us = (median(before), stats.paired_time_us(before, after))
            judged = (*times_us, found.speedup, found.verdict, found.conclusive, found.interval)
            sizes.append(SizeResult(size.at, size.weight, *judged))
            if stats.compare(before, after, stats.SIZE_MARGIN).verdict == "slower":
                result.loses_to_baseline = True
                result.warnings.append(f"the model took {1 / found.speedup:.2f} times as long at {size.at}")
        result.sizes = tuple(sizes)

    def _attempt(self, winners: Sequence[Confirmation], timed: bool) -> tuple[str | None, ModelRace | None]:
        """Build the model with these winners, and return what is wrong with it and its race, if it had one."""
        context, spec, builds = self._selection.context, self._selection.spec(winners), self._builds
        self._vmfb = None
        if spec is None and not context.added:
            return None, None
        baseline = builds.baseline()
        self._baseline_fault = self._baseline_fault or baseline.fault
        untuned, started_s = None if self._baseline_fault else baseline.vmfb, self._budget.elapsed_s
        # Loading the untuned model takes about as long as compiling the tuned one.
        loaded = in_background(lambda: untuned and context.race_models([untuned], timed=False).faults[0])
        expected, limit_s = self._selection.expected(winners), 120 + 20 * baseline.elapsed_s
        built = context.compiler.build(spec, expected, not baseline.fault, limit_s)
        if fault := loaded.result():
            self._baseline_fault = str(fault)
        self._attempt_s, self._vmfb = self._budget.elapsed_s - started_s, built.vmfb
        if built.vmfb is None or untuned is None or self._baseline_fault:
            return built.fault, None
        rival = old.vmfb if timed and (old := builds.rival_of(spec)) else None
        modules = [untuned, built.vmfb, *filter(None, [rival])]
        race = self._race(modules, timed)
        if rival and race.faults[2] and not race.faults[1]:  # Old specs that break the model set no standard.
            race = self._race(modules[:2], timed)
        return race.faults[1] and f"{_DIFFERS}: {race.faults[1]}", race

    def _race(self, modules: Sequence[bytes], timed: bool) -> ModelRace:
        """Identical modules share one entry in the race, so that noise cannot make either of them lose."""
        distinct = list(dict.fromkeys(modules))
        race = self._selection.context.race_models(distinct, timed, self._budget.model_race_s)
        return race.of([distinct.index(module) for module in modules])

    def _bisect(
        self, good: list[Confirmation], suspects: list[Confirmation], fault: str
    ) -> dict[Confirmation, str]:
        """Halve the suspects until the winners that cause the fault are found, and return those with their faults."""
        if len(suspects) == 1:
            return {suspects[0]: fault}
        culprits: dict[Confirmation, str] = {}
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            if found := self._attempt([*good, *half], timed=False)[0]:
                culprits |= self._bisect(good, half, found)
            good = [*good, *(winner for winner in half if winner not in culprits)]
        return culprits

    def _require_sound(self, fault: str | None) -> None:
        if fault:
            rules = "the rules of --spec" if self._selection.specs else "rules that have just passed"
            raise UnsoundSpecError(rules, fault)


def _slowdown_warning(winners: Sequence[Confirmation]) -> list[str]:
    """Warn of the rule that does worst at a size that it was not tuned for."""
    slower = [(found.slowdown, found.task.representative.name) for found in winners if found.slowdown]
    if not slower:
        return []
    worst, name = max(slower, key=lambda pair: pair[0].factor)
    return [
        f"the spec is tuned for one size, and makes {counted(len(slower), 'kernel')} slower at some other size. "
        f"At worst, {name} takes {worst.factor:.1f} times as long at {worst.at}. This affects only speed. If the "
        "speed at other sizes matters, give each of them with --at"
    ]


def _loses(comparison: stats.Comparison) -> bool:
    """Whether it is slower, or seems much slower in a race that could not tell."""
    return comparison.verdict == "slower" or (comparison.unsettled and comparison.speedup < 1)
