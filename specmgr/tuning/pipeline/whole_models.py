"""Compile variants whole, compare their outputs with those under the user's own flags, and race them."""

from collections.abc import Sequence
from concurrent.futures import Future

from specmgr.core.worker import in_background
from specmgr.measure.records import CompiledModel, ModelRace
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.variants import Variant
from specmgr.tuning.run import Run


class WholeModels:
    """Compiles each variant once, with the best configs that it has by then."""

    def __init__(self, run: Run, pool: TaskPool, own: Variant) -> None:
        """`own` is the variant with no options."""
        self._run, self._pool, self._own = run, pool, own
        self._reference: CompiledModel | None = None
        """The first model that ran, which is the untuned one under the user's own flags if that works."""
        self._compiled: dict[Variant, CompiledModel] = {}

    def start_baseline(self) -> Future[CompiledModel] | None:
        own = self._own
        return None if own.failure else self._run.bench.reference(*self._pool.build(own, tuned=False))

    def check(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return those that compile, run and give the right outputs. The others get their `failure`."""
        baseline = future.result() if (future := self.start_baseline()) else None
        started = {
            v: self._start(v, tuned=True) for v in variants if v not in self._compiled and not v.failure
        }
        if baseline and baseline is not self._reference:
            self._reference = None
            self._own.failure = self._fault(self._own, baseline)
        compiled = {variant: future.result() for variant, future in started.items()}
        for variant, model in ((v, model) for v, model in compiled.items() if not v.failure):
            fault = self._fault(variant, model)
            # A config that no race has confirmed may be to blame, and not the options.
            if fault and self._pool.build(variant, True)[0] != self._pool.build(variant, False)[0]:
                model = self._start(variant, tuned=False).result()
                fault = self._fault(variant, model)
            variant.failure, self._compiled[variant] = fault, model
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
            if not is_out and race.compare(best, to=index).loses:
                best = index
        return ordered[best]

    def is_slower(self, variant: Variant, other: Variant, time_s: float) -> bool:
        """Race two variants that have passed `check`, and say whether the first loses or fails."""
        race = self._race([other, variant], time_s)
        return any(race.faults) or race.compare(1).loses or race.loses_at_a_size(1)

    def _race(self, variants: Sequence[Variant], time_s: float) -> ModelRace:
        """Note each variant's time, or how it fails."""
        models = [self._compiled[v] for v in variants]
        lowering = self._run.context.lower(variants[-1].build).lowering
        # Each is within the tolerance of the baseline, and so within twice that of the others.
        race = self._run.bench.race(models, lowering, time_s=time_s, slack=2)
        for index, (variant, fault) in enumerate(zip(variants, race.faults, strict=True)):
            if fault:
                variant.failure = f"in the race, {fault.message}"
            elif race.rounds:
                variant.model_us = race.time_us(index)
        return race

    def _start(self, variant: Variant, tuned: bool) -> Future[CompiledModel]:
        build, expected = self._pool.build(variant, tuned)
        return in_background(lambda: self._run.bench.compile(build, expected))

    def _fault(self, variant: Variant, model: CompiledModel) -> str | None:
        if model.fault:
            return model.fault
        models, lowering = [self._reference or model, model], self._run.context.lower(variant.build).lowering
        if fault := next(filter(None, self._run.bench.race(models, lowering, timed=False).faults), None):
            return fault.message
        self._reference = self._reference or model
        return None
