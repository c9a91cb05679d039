"""Sum up what became of each dispatch."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from specmgr.records import DEFAULT, Dispatch
from specmgr.tuning.diagnosis import common_failure
from specmgr.tuning.finals import Final
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.incumbents import Incumbent
from specmgr.tuning.plan import Group, Plan
from specmgr.tuning.proof import Proof
from specmgr.tuning.result import DispatchResult, SearchResult
from specmgr.tuning.survey import Survey


def planned(dispatches: Sequence[Dispatch], plan: Plan) -> dict[str, DispatchResult]:
    """The results before anything has been compiled."""
    sizes = {member.name: group.space.size for group in plan.groups for member in group.members}
    return {
        d.name: DispatchResult(
            d.name,
            d.kind,
            d.calls,
            "not_run" if d.name in sizes else "skipped",
            plan.skipped.get(d.name),
            sizes.get(d.name),
        )
        for d in dispatches
    }


def searched(
    results: Mapping[str, DispatchResult], hunts: Sequence[Hunt], runs: bool
) -> dict[str, DispatchResult]:
    """Each reason so far is what went wrong in the search, which later steps do not write over."""
    updated = dict(results)
    for hunt in hunts:
        for name, trials in hunt.trials.items():
            resources = [trial.resources for trial in trials.values()]
            default = trials.get(DEFAULT)
            updated[name] = dataclasses.replace(
                results[name],
                outcome="skipped" if hunt.failure and (runs or len(trials) < 2) else "not_run",
                reason=_trouble(hunt),
                baseline_us=default.median_us if default else None,
                reused=hunt.reused[name],
                trials=dict(Counter(trial.status for trial in trials.values())),
                registers=_span(found.registers for found in resources),
                spill_bytes=_span(found.spill_bytes for found in resources),
            )
    return updated


def decided(
    results: Mapping[str, DispatchResult],
    hunts: Sequence[Hunt],
    finals: Mapping[Group, Final],
    proof: Proof,
    incumbents: Mapping[str, Incumbent],
) -> dict[str, DispatchResult]:
    updated = dict(results)
    for hunt in (hunt for hunt in hunts if not hunt.failure):
        for name in hunt.trials:
            if final := finals.get(hunt.group):
                updated[name] = _raced(results[name], final, proof, incumbents.get(name))
            elif hunt.time_us(DEFAULT) and hunt.standing.ended > 1:
                updated[name] = _kept(results[name], results[name].reason or "nothing beat the default")
            else:
                reason = next(
                    (t.message for t in hunt.trials[name].values() if t.message),
                    "the run ended before its turn",
                )
                updated[name] = dataclasses.replace(results[name], reason=results[name].reason or reason)
            if (repair := hunt.group.repair) and proof.spec:
                config, time_us = updated[name].config or repair.text, updated[name].time_us
                updated[name] = dataclasses.replace(
                    updated[name], outcome="improved", reason=hunt.finding, config=config, best_us=time_us
                )
    return updated


def surveyed(
    results: Mapping[str, DispatchResult], dispatches: Sequence[Dispatch], survey: Survey
) -> dict[str, DispatchResult]:
    """Add the times of skipped dispatches, and the floors. What was measured below a floor lowers it."""
    updated = {}
    for dispatch in dispatches:
        result = results[dispatch.name]
        result = dataclasses.replace(
            result, baseline_us=survey.times_us.get(dispatch.name, result.baseline_us)
        )
        if survey.peaks and dispatch.fingerprint and dispatch.launches:
            floor_us = min(survey.peaks.floor_us(dispatch.work), result.time_us or math.inf)
            result = dataclasses.replace(result, floor_us=floor_us)
        updated[dispatch.name] = result
    return updated


def search_result(requested: str, hunts: Sequence[Hunt]) -> SearchResult:
    names = sorted({hunt.strategy.name for hunt in hunts}, key=lambda name: name != requested)
    return SearchResult(requested, "+".join(names) or requested)


def _raced(result: DispatchResult, final: Final, proof: Proof, old: Incumbent | None) -> DispatchResult:
    name = result.name
    if failure := final.default.failure:
        return dataclasses.replace(
            result,
            outcome="skipped",
            reason=f"its default config ends in {failure.status}: {failure.message}",
        )
    result = dataclasses.replace(result, baseline_us=final.default.times_us.get(name))
    if final.winner and final not in proof.rejected and proof.spec:
        config = final.winner.configs[final.group.lead.name]
        return dataclasses.replace(
            result, outcome="improved", best_us=final.winner.times_us.get(name), config=config.text
        )
    if (
        old
        and final.incumbent
        and proof.spec
        and old.rule not in proof.left_out
        and not final.incumbent.failure
    ):
        verdict = final.incumbent.against(final.default).verdict
        rule = f"the rule @{old.rule[1]} of {old.rule[0]}"
        return dataclasses.replace(
            result,
            outcome="improved" if verdict == "faster" else "kept_default",
            reason=f"{rule} is slower than the default here, but stays for other dispatches"
            if verdict == "slower"
            else f"nothing clearly beat {rule}, which stays",
            best_us=final.incumbent.times_us.get(name),
            config=old.candidate.config.text,
        )
    failed = "".join(f"; a finalist ended in {t.status}: {t.message}" for t in final.failures[:1])
    return _kept(
        result, proof.rejected.get(final, result.reason or f"nothing clearly beat the default{failed}")
    )


def _trouble(hunt: Hunt) -> str | None:
    """That the default agrees with the CPU is worth saying only where most candidates do not."""
    failure, settlement = hunt.failure or common_failure(hunt), hunt.settlement
    finding = settlement.finding if settlement and (failure or not settlement.cleared) else None
    return "; ".join(filter(None, (failure, finding))) or None


def _kept(result: DispatchResult, reason: str) -> DispatchResult:
    return dataclasses.replace(result, outcome="kept_default", reason=reason, best_us=result.baseline_us)


def _span(values: Iterable[int | None]) -> tuple[int, int] | None:
    known = [value for value in values if value is not None]
    return (min(known), max(known)) if known else None
