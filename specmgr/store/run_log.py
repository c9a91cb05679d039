"""Write one run to the store: its trials as they end, and then what it concluded."""

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from specmgr.core.calls import Call
from specmgr.core.records import Flags, Trial
from specmgr.generators import version_of
from specmgr.generators.rules import Candidate
from specmgr.model.extract import Lowering
from specmgr.results import ModelResult, SizeResult, TuneResult, VariantResult
from specmgr.search.cost_model.roofline import Peaks
from specmgr.store import Store, config_key


@dataclass(frozen=True)
class Winner:
    """A candidate that clearly beat the default in a race."""

    candidate: Candidate
    default_us: float
    tuned_us: float
    validated: bool


@dataclass
class RunLog:
    """The writer of one run's rows."""

    store: Store
    model: str
    started: float
    run: int = 0
    """Its number, once `TrialCache.record_dispatches` has added it to the store."""
    keys: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By a dispatch's id, the key that its trials go under and that of its family."""

    def record(self, trials: Sequence[Trial]) -> None:
        if trials:
            keyed = [(*self.keys[trial.dispatch], trial) for trial in trials]
            versions = {name: version_of(name) for name in {trial.config.generator for trial in trials}}
            self.store.add(self.run, time.monotonic() - self.started, keyed, versions)

    def record_winners(self, winners: Sequence[Winner]) -> None:
        def row(winner: Winner) -> Mapping[str, object]:
            candidate = winner.candidate
            return {
                "run": self.run,
                "dispatch_key": self.keys[candidate.dispatch.id][0],
                "config_key": config_key(candidate.config),
                "spec": candidate.spec(),
                "default_us": winner.default_us,
                "tuned_us": winner.tuned_us,
                "validated": winner.validated,
            }

        self.store.insert("winners", list(map(row, winners)))

    def record_variant(self, lowering: Lowering, added: Flags, result: TuneResult) -> None:
        """Record a lowering, and the whole model's times at each of its sizes, or else at those of its calls."""
        calls: Counter[str] = Counter()
        for dispatch in lowering.dispatches:
            calls[self.keys[dispatch.id][0]] += dispatch.calls
        row = {"run": self.run, "flags": added, "dispatches": calls, "status": result.model.verdict}
        variant = self.store.insert("variants", [row])
        pairs = zip(lowering.sizes, result.sizes, strict=True)
        rows = [_size_row(variant, size.request, size.weight, times) for size, times in pairs]
        self.store.insert("sizes", rows or [_size_row(variant, lowering.requests[0], 1.0, result.model)])

    def record_other_variants(self, variants: Sequence[tuple[VariantResult, Mapping[str, int]]]) -> None:
        """Record the variants that were not chosen, each with the calls of its dispatches by their keys."""
        rows = (
            {"flags": one.flags, "dispatches": dict(calls), "status": one.status} for one, calls in variants
        )
        self.store.insert("variants", [{"run": self.run, **row} for row in rows])

    def end(self, result: TuneResult, peaks: Peaks | None) -> None:
        self.store.end_run(self.run, dataclasses.asdict(result), dataclasses.asdict(peaks) if peaks else None)


def _size_row(
    variant: int, calls: Sequence[Call], weight: float, times: ModelResult | SizeResult
) -> dict[str, object]:
    shapes = {call.function: [given.shape for given in call.inputs] for call in calls}
    row = {"variant": variant, "shapes": shapes, "weight": weight}
    return row | {"untuned_us": times.baseline_us, "tuned_us": times.tuned_us}
