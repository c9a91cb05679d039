"""Prove a spec on the whole model, and drop the rules that break it."""

import statistics
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from specmgr import stats
from specmgr.errors import SpecmgrError
from specmgr.evaluate.whole_model import Outcome
from specmgr.tuning.finals import Final
from specmgr.tuning.incumbents import RuleName
from specmgr.tuning.lineup import Lineup
from specmgr.tuning.model_build import ModelBuild, build_model
from specmgr.tuning.result import ModelResult
from specmgr.worker import in_background


@dataclass
class Proof:
    spec: str | None = None
    model: ModelResult = field(default_factory=ModelResult)
    rejected: dict[Final, str] = field(default_factory=dict)
    """The winners that failed in the whole model, and how."""
    left_out: Collection[RuleName] = ()
    warnings: list[str] = field(default_factory=list)


class Prover:
    def __init__(self, lineup: Lineup, baseline: Future[ModelBuild]) -> None:
        self._lineup = lineup
        self._baseline = baseline
        self._baseline_fault: str | None = None
        self._proof = Proof()

    def prove(self) -> Proof:
        """Repairs make the model right, so they are written however slow it is."""
        proof, winners = self._proof, self._lineup.winners
        self._prove(winners)
        if proof.model.verdict == "slower":
            slower = "it won alone, but the model as a whole got slower"
            proof.rejected |= {winner: slower for winner in winners if winner not in proof.rejected}
            if not self._lineup.repaired:
                proof.spec = None
            elif winners:
                self._proof = proof = Proof(rejected=proof.rejected)
                self._prove([])
        return proof

    def _prove(self, winners: list[Final]) -> None:
        proof = self._proof
        fault, outcome = self._attempt(winners, timed=True)
        if fault and winners:
            self._require_sound(self._attempt([], timed=False)[0])
            winners = self._without_culprits([], winners, fault)
            fault, outcome = self._attempt(winners, timed=True)
        self._require_sound(fault)
        proof.spec, proof.left_out = self._lineup.spec(winners), (left_out := self._lineup.left_out(winners))
        proof.warnings += left_out.values()
        if self._baseline_fault:
            proof.warnings.append(
                f"even untuned, {self._baseline_fault}. So the rules were checked on their own dispatches only"
            )
        if outcome and outcome.rounds:
            proof.warnings += outcome.warnings
            proof.model = _model_result(outcome)

    def _attempt(self, winners: Sequence[Final], timed: bool) -> tuple[str | None, Outcome | None]:
        if self._lineup.specs:  # Linking them needs the compiler, which takes one call at a time.
            self._baseline.result()
        shop, spec = self._lineup.shop, self._lineup.spec(winners)
        if spec is None:
            return None, None
        baseline = self._baseline.result()
        self._baseline_fault = self._baseline_fault or baseline.fault
        untuned = None if self._baseline_fault else baseline.vmfb
        # Loading the untuned model takes about as long as compiling the tuned one.
        loaded = in_background(
            lambda: untuned and shop.pipeline.race_models(shop.model_job([untuned], timed=False)).faults[0]
        )
        expected, limit_s = self._lineup.expected(winners), 120 + 20 * baseline.elapsed_s
        built = build_model(shop.compiler, shop.program.lowered, spec, expected, not baseline.fault, limit_s)
        if fault := loaded.result():
            self._baseline_fault = str(fault)
        if built.vmfb is None or untuned is None or self._baseline_fault:
            return built.fault, None
        outcome = shop.pipeline.race_models(shop.model_job([untuned, built.vmfb], timed))
        return outcome.faults[1] and f"the model's run differs: {outcome.faults[1]}", outcome

    def _without_culprits(self, good: list[Final], suspects: Sequence[Final], fault: str) -> list[Final]:
        """Halve the suspects until the rules that cause the fault are found, and return all others."""
        if len(suspects) == 1:
            self._proof.rejected[suspects[0]] = fault
            self._proof.warnings.append(f"the winner for {suspects[0].group.lead.name} was dropped: {fault}")
            return good
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            found, _ = self._attempt([*good, *half], timed=False)
            good = self._without_culprits(good, half, found) if found else [*good, *half]
        return good

    def _require_sound(self, fault: str | None) -> None:
        if fault:
            rules = "the rules of --spec" if self._lineup.specs else "rules that have just passed"
            raise SpecmgrError(f"no spec was written, since even with only {rules}, {fault}")


def _model_result(outcome: Outcome) -> ModelResult:
    before, after = ([statistics.median(samples) for samples in rounds] for rounds in outcome.rounds)
    comparison = stats.compare(before, after, stats.MODEL_MARGIN)
    return ModelResult(
        statistics.median(before), statistics.median(after), comparison.speedup, comparison.verdict
    )
