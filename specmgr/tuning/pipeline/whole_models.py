"""Build variants whole, compare their outputs with those under the user's own flags, and race them."""

import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from statistics import median

from specmgr.core import stats
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import ModelBuild
from specmgr.tuning.model_builds import start_build
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.variants import Variant

# A build may take this long, and this many times as long as the untuned model's under the user's own flags.
_LEAST_LIMIT_S, _SLOWEST = 120.0, 20


class WholeModels:
    """Builds each variant once, with the best configs that it has by then."""

    def __init__(self, context: TuneContext, pool: TaskPool, own: Variant) -> None:
        """`own` is the variant with no options."""
        self._context, self._pool, self._own = context, pool, own
        self._baseline: Future[ModelBuild] | None = None
        self._reference: bytes | None = None
        self._modules: dict[Variant, bytes] = {}

    @property
    def baseline(self) -> ModelBuild | None:
        """The untuned model under the user's own flags, if it has been asked for and it works."""
        return self._baseline.result() if self._baseline and not self._own.failure else None

    def start_baseline(self) -> None:
        if self._baseline is None and not self._own.failure:
            self._baseline = self._start(self._own, tuned=False, limit_s=None)

    def check(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return the variants that compile, run and give the right outputs. The others get their `failure`."""
        self.start_baseline()
        limit_s = _LEAST_LIMIT_S + _SLOWEST * (
            self._baseline.result().elapsed_s if self._baseline else _LEAST_LIMIT_S
        )
        builds = {
            v: self._start(v, True, limit_s) for v in variants if v not in self._modules and not v.failure
        }
        if self._reference is None and (baseline := self.baseline):
            self._own.failure = self._fault(self._own, baseline)
        concurrent.futures.wait(builds.values())
        for variant, build in ((v, build.result()) for v, build in builds.items() if not v.failure):
            # A config that no race has confirmed may be to blame, and not the options.
            if (fault := self._fault(variant, build)) and self._pool.spec(variant, True) != self._pool.spec(
                variant, False
            ):
                build = self._start(variant, False, limit_s).result()
                fault = self._fault(variant, build)
            variant.failure = fault
            self._modules[variant] = build.vmfb or b""
        return [variant for variant in variants if not variant.failure]

    def fastest(self, variants: Sequence[Variant], time_s: float) -> Variant:
        """Race variants that have passed `check`. One with more options has to be clearly faster."""
        best, *others = ordered = sorted(variants, key=lambda variant: len(variant.options))
        if not others:
            return best
        modules = [self._modules[variant] for variant in ordered]
        # Each is within the tolerance of the baseline, and so within twice that of the others.
        race = self._under(ordered[-1]).race_models(modules, time_s=time_s, slack=2)
        if not race.rounds:
            failed, fault = next(pair for pair in zip(ordered, race.faults, strict=True) if pair[1])
            failed.failure = f"in the race, {fault}"
            return self.fastest([variant for variant in ordered if variant is not failed], time_s)
        times_us = dict(zip(ordered, map(stats.medians, race.rounds), strict=True))
        for index, variant in enumerate(ordered):
            variant.model_us = stats.paired_time_us(times_us[ordered[0]], times_us[variant])
            if ordered[0] is self._own and race.loses_at_a_size(index):
                continue
            found = stats.compare(times_us[best], times_us[variant], stats.MODEL_MARGIN)
            if found.verdict == "faster" or (found.unsettled and found.speedup > 1):
                best = variant
        return best

    def is_slower(self, variant: Variant, other: Variant, time_s: float) -> bool:
        """Race two variants that have passed `check`, and say whether the first clearly loses."""
        modules = [self._modules[other], self._modules[variant]]
        race = self._under(variant).race_models(modules, time_s=time_s, slack=2)
        if not race.rounds:
            variant.failure = f"in the race, {next(filter(None, race.faults))}"
            return True
        before, after = map(stats.medians, race.rounds)
        other.model_us, variant.model_us = median(before), stats.paired_time_us(before, after)
        return stats.compare(before, after, stats.MODEL_MARGIN).verdict == "slower" or race.loses_at_a_size(1)

    def _start(self, variant: Variant, tuned: bool, limit_s: float | None) -> Future[ModelBuild]:
        return start_build(self._context, variant.flags, *self._pool.spec(variant, tuned), limit_s)

    def _fault(self, variant: Variant, build: ModelBuild) -> str | None:
        """Say what is wrong with a build. The first that runs is what the later ones are compared with."""
        if build.vmfb is None:
            return build.fault
        modules = [*filter(None, [self._reference]), build.vmfb]
        if fault := self._under(variant).race_models(modules, timed=False).faults[-1]:
            return fault if fault.startswith("it ") else f"its outputs differ {fault}"
        self._reference = self._reference or build.vmfb
        return None

    def _under(self, variant: Variant) -> TuneContext:
        return replace(self._context, added=variant.flags)
