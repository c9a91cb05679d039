"""Put the winners into one spec, and prove it on the whole model."""

import datetime
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from specmgr import __version__, stats
from specmgr.compiler import COMPILER_VERSION
from specmgr.errors import SpecmgrError
from specmgr.evaluate import whole_model
from specmgr.files import Source
from specmgr.records import DEFAULT, Rule
from specmgr.specs.emit import emit_spec, symbol
from specmgr.tuning.finals import Final
from specmgr.tuning.incumbents import Incumbent, RuleName, link_after
from specmgr.tuning.model_build import ModelBuild, build_model
from specmgr.tuning.result import ModelResult
from specmgr.tuning.workshop import Workshop


@dataclass
class Proof:
    spec: str | None = None
    model: ModelResult = field(default_factory=ModelResult)
    rejected: dict[Final, str] = field(default_factory=dict)
    """The winners that failed in the whole model, and how."""
    warnings: list[str] = field(default_factory=list)


class Prover:
    def __init__(
        self,
        shop: Workshop,
        baseline: ModelBuild,
        finals: Sequence[Final],
        specs: Sequence[Source],
        incumbents: Mapping[str, Incumbent],
    ) -> None:
        self._shop = shop
        self._baseline = baseline
        self._finals = finals
        self._specs = specs
        self._incumbents = incumbents
        self._proof = Proof()

    def prove(self) -> Proof:
        proof = self._proof
        winners = [final for final in self._finals if final.winner]
        if self._baseline.fault:
            self._not_run(self._baseline.fault)
        fault, outcome = self._attempt(winners, timed=True)
        if fault:
            winners = self._without_culprits([], winners, fault)
            fault, outcome = self._attempt(winners, timed=True)
        if fault:
            raise SpecmgrError(f"no spec was written, since with the rules of --spec alone {fault}")
        proof.warnings += self._left_out(winners).values()
        proof.spec = self._spec(winners)
        if outcome and outcome.rounds:
            proof.warnings += outcome.warnings
            proof.model = _model_result(outcome)
        if proof.model.verdict == "slower":
            proof.spec = None
            proof.rejected |= dict.fromkeys(winners, "it won alone, but the model as a whole got slower")
        return proof

    def _attempt(
        self, winners: Sequence[Final], timed: bool
    ) -> tuple[str | None, whole_model.Outcome | None]:
        shop, spec = self._shop, self._spec(winners)
        if spec is None:
            return None, None
        left_out = self._left_out(winners)
        configs = {
            name: old.candidate.config for name, old in self._incumbents.items() if old.rule not in left_out
        }
        configs |= {
            m.name: f.winner.configs[f.group.lead.name] for f in winners if f.winner for m in f.group.members
        }
        # A later rule of the old specs may take the place of one that is left out.
        unknown = {name for name, old in self._incumbents.items() if old.rule in left_out} - configs.keys()
        expected = [
            (d, configs.get(d.name, DEFAULT))
            for d in shop.program.dispatches
            if d.ops and d.name not in unknown
        ]
        baseline = self._baseline
        limit_s = 120 + 20 * baseline.elapsed_s
        with ThreadPoolExecutor(1) as meanwhile:
            if baseline.vmfb:  # Loading the untuned model takes about as long as compiling the tuned one.
                meanwhile.submit(shop.pipeline.race_models, shop.model_job([baseline.vmfb], timed=False))
            built = build_model(
                shop.compiler, shop.program.lowered, spec, expected, not baseline.fault, limit_s
            )
        if built.vmfb is None or baseline.vmfb is None:
            return built.fault, None
        job = shop.model_job([baseline.vmfb, built.vmfb], timed)
        outcome = shop.pipeline.race_models(job)
        if outcome.faults[0]:
            self._not_run(outcome.faults[0])
            return None, None
        return outcome.faults[1] and f"the model's run differs: {outcome.faults[1]}", outcome

    def _without_culprits(self, good: list[Final], suspects: Sequence[Final], fault: str) -> list[Final]:
        """Halve the suspects until the rules that cause the fault are found, and return all others."""
        if len(suspects) <= 1:
            self._proof.rejected |= dict.fromkeys(suspects, fault)
            self._proof.warnings += [
                f"the winner for {f.group.lead.name} was dropped: {fault}" for f in suspects
            ]
            return good
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            found, _ = self._attempt([*good, *half], timed=False)
            good = self._without_culprits(good, half, found) if found else [*good, *half]
        return good

    def _not_run(self, cause: str) -> None:
        warning = f"even untuned, {cause}. So the rules were checked on their own dispatches only"
        if warning not in self._proof.warnings:
            self._proof.warnings.append(warning)

    def _left_out(self, winners: Sequence[Final]) -> dict[RuleName, str]:
        """An old rule goes if it is of no use anywhere in this model, and is beaten or has been tuned anew."""
        finals = {member.name: final for final in self._finals for member in final.group.members}
        renewed = {f"match_{symbol(final.group.lead.name)}" for final in winners}
        found = {}
        for rule in dict.fromkeys(old.rule for old in self._incumbents.values()):
            raced = [finals.get(name) for name, old in self._incumbents.items() if old.rule == rule]
            if all(final and (final.incumbent_is_beaten or final in winners) for final in raced):
                if beaten := next((f.incumbent for f in raced if f and f.incumbent_is_beaten), None):
                    why = (
                        f"it ends in {beaten.failure.status}"
                        if beaten.failure
                        else "the default now beats it"
                    )
                    found[rule] = f"the rule @{rule[1]} of {rule[0]} is left out: {why}"
                elif rule[1] in renewed:
                    found[rule] = f"the rule @{rule[1]} of {rule[0]} is replaced by a faster one"
        return found

    def _spec(self, winners: Sequence[Final]) -> str | None:
        shop = self._shop
        header = [
            f"Tuning spec by specmgr {__version__}",
            f"compiler: {COMPILER_VERSION}",
            f"target: {shop.target.name}",
            f"device: {shop.device.product if shop.device else 'none'}",
            f"date: {datetime.date.today().isoformat()}",
        ]
        # A rule for a whole dispatch is the narrower one, so it goes first.
        rules = sorted(map(_rule, winners), key=lambda rule: not rule.matcher.whole_dispatch)
        new = emit_spec(rules, header) if rules else None
        return (
            shop.compiler.call(link_after, new, self._specs, set(self._left_out(winners)))
            if self._specs
            else new
        )


def _rule(final: Final) -> Rule:
    assert final.winner is not None
    lead, members = final.group.lead, final.group.members
    before_us, after_us = final.default.times_us[lead.name], final.winner.times_us[lead.name]
    others = f" and {len(members) - 1} more" if len(members) > 1 else ""
    calls = sum(member.calls for member in members)
    comment = (
        f"{lead.name}{others}: {before_us:.1f} us -> {after_us:.1f} us, {calls} call{'s' * (calls != 1)}"
    )
    return final.group.rule(final.winner.configs[lead.name], comment)


def _model_result(outcome: whole_model.Outcome) -> ModelResult:
    before, after = ([statistics.median(samples) for samples in rounds] for rounds in outcome.rounds)
    comparison = stats.compare(before, after, stats.MODEL_MARGIN)
    return ModelResult(
        statistics.median(before), statistics.median(after), comparison.speedup, comparison.verdict
    )
