"""Compile variants whole, compare their outputs with those under the user's own flags, and race them."""

from collections.abc import Sequence
from concurrent.futures import Future

from specmgr.core import stats
from specmgr.core.worker import in_background
from specmgr.measure.records import CompiledModel, Failure, ModelRace
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.variants import Variant
from specmgr.tuning.run import Run


class WholeModels:
    """Compiles each variant once, with the best configs that it has by then."""

    def __init__(self, run: Run, pool: TaskPool, own: Variant) -> None:
        """`own` is the variant with no options."""
        self._run, self._pool, self._own = run, pool, own
        self._baseline: CompiledModel | None = None
        """The first model that ran, which is the untuned one under the user's own flags if that works."""
        self._compiled: dict[Variant, CompiledModel] = {}

    def start_baseline(self) -> Future[CompiledModel] | None:
        own = self._own
        return None if own.failure else self._run.bench.compile_once(*self._pool.build(own, tuned=False))

    def check_baseline(self) -> None:
        """Prove the untuned model under the user's own flags, or else give that variant its `failure`."""
        if not self._own.failure:
            fault = self._run.proof.baseline_fault(lambda: self._pool.build(self._own, tuned=False))
            self._own.failure = fault.message if fault else None
            self._baseline = future.result() if (future := self.start_baseline()) else None

    def check(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return those that compile, run and give the right outputs. The others get their `failure`."""
        self.start_baseline()
        started = {
            v: self._start(v, tuned=True) for v in variants if v not in self._compiled and not v.failure
        }
        self.check_baseline()
        compiled = {variant: future.result() for variant, future in started.items()}
        for variant, model in ((v, model) for v, model in compiled.items() if not v.failure):
            self._compiled[variant], fault = self._mended(variant, model)
            variant.failure = fault.message if fault else None
        return [variant for variant in variants if not variant.failure]

    def fastest(self, variants: Sequence[Variant], time_s: float) -> Variant:
        """Race variants that have passed `check`. One with more options has to be clearly faster."""
        ordered = sorted(variants, key=lambda variant: len(variant.options))
        if len(ordered) == 1:
            return ordered[0]
        if not (race := self._race(ordered, time_s)).rounds:
            return self.fastest(ordered[1:], time_s)
        best = 0
        for index, variant in enumerate(ordered):
            is_out = variant.failure or (ordered[0] is self._own and race.loses_at_a_size(index))
            if not is_out and race.compare(best, to=index).clearly_loses:
                best = index
        return ordered[best]

    def is_slower(self, variant: Variant, other: Variant, time_s: float) -> bool:
        """Race two variants that have passed `check`, and say whether the first clearly loses or fails."""
        race = self._race([other, variant], time_s)
        # Both are tuned, so noise must not decide. The last check holds the winner to the baseline more strictly.
        verdicts = (stats.compare_at_a_size(*size).verdict for size in race.by_size)
        return any(race.faults) or race.compare(1).clearly_loses or "slower" in verdicts

    def _race(self, variants: Sequence[Variant], time_s: float) -> ModelRace:
        """Note each variant's time, or how it fails."""
        models = [self._compiled[v] for v in variants]
        lowering = self._run.context.lower(variants[-1].build).lowering
        race = self._run.bench.race(models, lowering, time_s=time_s, checked=True)
        for index, (variant, fault) in enumerate(zip(variants, race.faults, strict=True)):
            if fault:
                variant.failure = f"in the race, {fault.message}"
            elif race.rounds:
                variant.model_us = race.time_us(index)
        return race

    def _start(self, variant: Variant, tuned: bool) -> Future[CompiledModel]:
        build, expected = self._pool.build(variant, tuned)
        return in_background(lambda: self._run.bench.compile(build, expected))

    def _mended(self, variant: Variant, model: CompiledModel) -> tuple[CompiledModel, Failure | None]:
        """Check a variant's model. If it fails, try it without its configs, and then with its defaults repaired."""
        fault, (untuned, _) = self._fault(variant, model), self._pool.build(variant, tuned=False)
        # A config that no race has confirmed may be to blame, and not the options.
        if fault and self._pool.build(variant, tuned=True)[0] != untuned:
            model = self._start(variant, tuned=False).result()
            fault = self._fault(variant, model)
        # On the CPU, the comparison of every dispatch can take minutes.
        if fault and fault.status == "wrong_result" and self._run.context.target.backend != "cpu":
            self._run.proof.dispatches.doubts(variant.dispatches or ())
            if self._pool.build(variant, tuned=False)[0] != untuned:
                model = self._start(variant, tuned=True).result()
                fault = self._fault(variant, model)
        return model, fault

    def _fault(self, variant: Variant, model: CompiledModel) -> Failure | None:
        lowering = self._run.context.lower(variant.build).lowering
        if not self._baseline and not model.fault:
            self._run.proof.await_reference(lowering)
        race = self._run.bench.race(
            [self._baseline or model, model], lowering, timed=False, first_is_tuned=bool(self._own.failure)
        )
        if not (fault := next(filter(None, race.faults), None)):
            self._baseline = self._baseline or model
        return fault
