"""The stage of `tune --pipeline` that chooses the options under which the model is then tuned."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import Dispatch, Flags
from specmgr.core.worker import in_background
from specmgr.generators.iree.gpu.limits import compute_units
from specmgr.iree.flags import named_values
from specmgr.iree.pipeline_options import available_options
from specmgr.iree.release import SPLIT_SPEC_FLAG
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import ModelBuild
from specmgr.options import Options
from specmgr.results import PipelineResult, VariantResult, VariantStatus
from specmgr.specs.read import open_specs
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.store.run_log import RunLog
from specmgr.tuning.build_files import BuildFiles
from specmgr.tuning.incumbent import find_old_specs
from specmgr.tuning.model_builds import OtherBuilds, start_build
from specmgr.tuning.output import flags_path, split_path, store_path
from specmgr.tuning.pipeline.halving import Clock, Halving
from specmgr.tuning.pipeline.listing import option_results, variant_result
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.specialize import OTHER_OPTIONS_SHARE, Specializer, first_grouping, range_option
from specmgr.tuning.pipeline.variants import Moves, Variant, Variants, split_options
from specmgr.tuning.pipeline.whole_models import WholeModels
from specmgr.tuning.untuned import UntunedTimes

# With `--compile-only`, variants are built whole until this share of the budget has gone.
_BUILDING_END = 0.7


@dataclass(frozen=True)
class PipelineChoice:
    """The options to tune under, and what the rest of the run takes over from choosing them."""

    added: Flags
    result: PipelineResult
    split_spec: str | None = None
    builds: OtherBuilds = field(default_factory=OtherBuilds)
    run: int | None = None
    """The run's number in the store."""
    probes: Future[Mapping[str, Dispatch]] | None = None
    warnings: tuple[str, ...] = ()
    own_flags_work: bool = True
    range_spec: str | None = None

    def withdrawn(self, reason: str) -> "PipelineChoice":
        """Go back to the user's own flags, since the chosen options failed the last check."""

        def changed(one: VariantResult) -> VariantResult:
            if one.status == "chosen":
                return replace(one, status="failed", reason=reason)
            return one if one.flags else replace(one, status="chosen")

        result = PipelineResult(None, (), tuple(map(changed, self.result.tried)))
        warnings = (*self.warnings, f"the options that were chosen are not used: {reason}")
        return replace(self, added=(), result=result, split_spec=None, range_spec=None, warnings=warnings)


class PipelineChooser:
    """Sets up the search among the variants. It owns their split specs, so it is closed only after the run."""

    def __init__(self, context: TuneContext, options: Options, output: Path, clock: Clock) -> None:
        self._options, self._output, self._clock = options, output, clock
        self._folder = tempfile.TemporaryDirectory(prefix="specmgr-")
        self._variants = Variants(context, Path(self._folder.name), split_path(output).name)
        self._own = own = self._variants.get(())
        self._variants.take(own, lambda: context.compiler)
        kinds = None if own.dispatches is None else {dispatch.kind for dispatch in own.called}
        self._moves = Moves(available_options(context.target.backend, kinds, context.flags, options.allow))
        self.context = (
            context if own.dispatches is not None else replace(context, added=self._any_that_lowers(context))
        )
        """Under the user's own flags or, if IREE cannot lower the model with those, under some that it can."""

    def close(self) -> None:
        self._folder.cleanup()

    def choose(self, specs: Sequence[Source], started: float) -> PipelineChoice:
        context = self.context
        if SPLIT_SPEC_FLAG not in dict(
            named_values(context.flags)
        ):  # IREE takes only one preprocessing spec.
            ops = context.compiler.splittable_ops(context.source)
            self._moves.available += split_options(ops, compute_units(context.chip))
        if not self._options.times_candidates:
            return self._list()
        with Store(store_path(self._options)) as store:
            conditions = Conditions.of(
                context.target, context.chip, context.flags, context.device, self._options.timing
            )
            cache = TrialCache(store, conditions, self._options)
            return self._search(
                cache, cache.begin_run(context.source.name, context.dispatches, started), specs
            )

    def _any_that_lowers(self, context: TuneContext) -> Flags:
        tried = [self._variants.get(options) for options in self._moves.additions(())]

        def found() -> Variant | None:
            return next((variant for variant in tried if variant.dispatches is not None), None)

        self._variants.lower(tried, lambda: not found(), self._clock.goes_on)
        if (variant := found()) is None:
            raise InputError(
                f"{self._own.failure}\nIREE cannot compile this model under any options that were tried."
            )
        return variant.flags

    def _list(self) -> PipelineChoice:
        """Lower the model with each option and its partners, and with `--compile-only` build each distinct variant."""
        context, goes_on, compiles = self.context, self._clock.goes_on, not self._options.dry_run
        ranges = range_option(context, "kernel-for-each-size", first_grouping(context, self._own))
        listed = [*([frozenset([ranges])] if ranges else []), *self._moves.additions(())]
        self._variants.lower(map(self._variants.get, listed), goes_on, goes_on)
        status: VariantStatus = "compiled" if compiles else "distinct"
        distinct = [
            v for v in self._variants.all if v.dispatches is not None and not (v.failure or v.same_as)
        ]
        unbuilt = list(distinct) if compiles else []
        while unbuilt and self._clock.is_before(_BUILDING_END):
            variant = unbuilt.pop(0)
            variant.failure = start_build(context, variant.flags, None).result().fault
        tried = (
            variant_result(v, self._own, {}, self._output, "distinct" if v in unbuilt else status)
            for v in self._variants.all
        )
        working = [variant.name for variant in distinct if not variant.failure]
        warnings = self._own_flags_warning(working[0]) if working else ()
        return PipelineChoice(context.added, PipelineResult(None, (), tuple(tried)), warnings=warnings)

    def _search(self, cache: TrialCache, log: RunLog, specs: Sequence[Source]) -> PipelineChoice:
        context, variants, own = self.context, self._variants, self._own
        files = BuildFiles(replace(context, added=()), self._output, self._options)
        variants.keep(context.added)
        probes = in_background(context.compiler.probes)
        with context.compiler.references(workers=max(len(context.evaluator.builders) // 2, 1)) as references:
            pool = TaskPool(context, cache, log, self._options, UntunedTimes(probes, []), references)
            models = WholeModels(context, pool, own)
            clock, range_reason = self._clock, ""
            if first_grouping(context, own):
                clock = replace(clock, limit_s=OTHER_OPTIONS_SHARE * clock.limit_s)
            halving = Halving(variants, self._moves, pool, models, clock, context.target.backend)
            if winner := halving.choose([self._moves.among(files.old_added or ())]):
                winner, range_reason = Specializer(context, variants, pool, models, self._clock).choose(
                    winner
                )
        chosen = winner or next(variant for variant in variants.all if variant.flags == context.added)
        times, spec = pool.times(variants.all), self._output
        tried = {
            variant: variant_result(variant, chosen, times, spec, "not_reached") for variant in variants.all
        }
        others = (variant for variant in variants.all if variant is not chosen)
        log.record_other_variants([(tried[variant], _calls_by_key(variant, cache)) for variant in others])
        builds = OtherBuilds(models.baseline, *self._old_build(chosen, specs))
        variants.release_all_but([chosen])
        result = PipelineResult(
            None,
            (),
            tuple(tried.values()),
            tuple(option_results(chosen, variants.all, times, spec, range_reason)),
        )
        warnings = self._own_flags_warning(chosen.name) if winner else ()
        return PipelineChoice(
            chosen.flags,
            result,
            chosen.split_spec,
            builds,
            log.run,
            probes,
            warnings,
            not own.failure,
            chosen.range_spec,
        )

    def _old_build(self, chosen: Variant, specs: Sequence[Source]) -> tuple[ModelBuild | None, str]:
        """Compile what the user had before this run, and name it, if that is not under the chosen options."""
        context = replace(self.context, added=chosen.flags)
        files = BuildFiles(context, self._output, self._options, chosen.split_spec, chosen.range_spec)
        try:
            if files.old and files.old_added is not None and not files.old_is_this_build:
                added, name = files.old_added, str(flags_path(self._output))
                sources = open_specs([files.old.spec]) if files.old.spec else ()
            elif chosen.flags and files.old_added is None and not self._own.failure:
                added, sources = (), tuple(find_old_specs(self.context, specs, self._output).rivals)
                name = " and ".join(source.name for source in sources)
            else:
                return None, ""
            spec = self.context.compiler.link(None, sources) if sources else None
        except InputError:  # A build that no longer works sets no standard.
            return None, ""
        build = start_build(context, added, spec).result() if spec or added else None
        return (build, name) if build and build.vmfb else (None, "")

    def _own_flags_warning(self, working: str) -> tuple[str, ...]:
        failure = self._own.failure
        return (
            (f"the model fails with your flags alone, but compiles with {working}: {failure}",)
            if failure
            else ()
        )


def _calls_by_key(variant: Variant, cache: TrialCache) -> Counter[str]:
    calls = Counter[str]()
    for dispatch in variant.called:
        calls[cache.keys(dispatch)[0]] += dispatch.calls
    return calls
