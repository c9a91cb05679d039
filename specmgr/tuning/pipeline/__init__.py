"""The stage of `tune --pipeline` that chooses the compiler's options, and has the model tuned under them."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set

from specmgr.core.errors import InputError
from specmgr.core.graph import Graph
from specmgr.core.ops import Kind
from specmgr.core.records import Flags
from specmgr.core.stats import KERNEL_MARGIN
from specmgr.generators.gpu_model import compute_units
from specmgr.iree.pipeline_options import (
    USUAL_ON_THE_CPU,
    USUAL_WITH_TRITON,
    PipelineOption,
    available_options,
    flags_of,
    hopper_option,
)
from specmgr.results import OptionResult, PipelineResult, VariantResult, VariantStatus, WrongDispatchError
from specmgr.specs.build import Build
from specmgr.specs.read import stage_of
from specmgr.specs.spec import Stage
from specmgr.tuning.advice import uncovered_input_warnings
from specmgr.tuning.pipeline.forecast import best_by_forecast
from specmgr.tuning.pipeline.halving import Halving
from specmgr.tuning.pipeline.pool import KernelTimes, TaskPool
from specmgr.tuning.pipeline.specialize import Specializer, first_grouping, range_option
from specmgr.tuning.pipeline.variants import Moves, OptionSet, Variant, Variants, split_options, variant_with
from specmgr.tuning.pipeline.whole_models import WholeModels
from specmgr.tuning.plan import check_knobs
from specmgr.tuning.refusals import refuse_embedded_spec
from specmgr.tuning.run import ChosenOptions, Run, Tuning
from specmgr.tuning.steps import tune_under
from specmgr.tuning.task import identity

_log = logging.getLogger(__name__)

_Times = Mapping[Variant, KernelTimes]

_BY_FORECAST = (
    "chosen for leaving the kernels the least work, since timing other options needs a far larger --budget"
)
_BY_RACE = "chosen in a race of a few variants, untuned, since comparing more needs a larger --budget"
_FOR_THE_CHIP = "it lets Triton's kernels use this chip's own matrix instructions"


def tune_with_options(run: Run) -> Tuning:
    """Choose options and tune under them. If they fail the last check, tune under the user's own flags."""
    guessed_kinds, guessed = _lower_ahead(run)
    variants = Variants(run)
    moves, usual = _prepare(run, variants, guessed_kinds)
    run.warnings += uncovered_input_warnings(run.context.lower(variants.first.build).lowering)
    for build in guessed - {variant.build for variant in variants.all}:
        run.context.release(build)
    tuning = None
    if usual and not (variants.own.failure or _has_time(run, variants, run.policy.comparing_s_per_dispatch)):
        tuning = _tune_by_forecast(run, variants)
    tuning = tuning or tune_under(run, _choose(run, variants, moves, usual))
    if reason := tuning.why_options_lose:
        _abandon(run, tuning, reason)
        failed = bool(tuning.error or tuning.validation.unsound)
        tuning = tune_under(run, tuning.chosen.withdrawn(reason, failed=failed))
    return tuning


def _moves(run: Run, kinds: Collection[Kind] | None) -> Moves:
    available = available_options(run.context.target.backend, kinds, run.context.flags, run.options.allow)
    usable = (option for option in available if not option.for_triton or run.uses_triton)
    return Moves([option for option in usable if not option.rewrites or _can_rewrite(run)])


def _can_rewrite(run: Run) -> bool:
    """A spec of the user's own may have the name of a rewrite spec, and must not be replaced."""
    given = run.context.own.specs.get(Stage.REWRITES)
    return (given is None or stage_of(given) is Stage.REWRITES) and run.context.rewrite_spec() is not None


def _lower_ahead(run: Run) -> tuple[Set[Kind], Set[Build]]:
    """Start lowering the usual variants beside the user's own flags, if there are cores to spare.

    Which they are depends on the kinds of the model's dispatches. Return a guess at those, and the variants.
    """
    context = run.context
    if not (context.device and run.uses_triton and (preview := context.preview())):
        return set(), set()
    is_hopper = context.device.arch == "sm_90" and context.chip.arch != "sm_90a"
    common = frozenset([hopper_option(preview.target_attribute)] if is_hopper else [])
    sets = {common | one for one in (frozenset(), *_moves(run, preview.kinds).usual(USUAL_WITH_TRITON))}
    builds = {variant_with(context, options).build for options in sets if options}
    if len(builds) >= context.lowerings_at_once():
        return set(), set()
    for build in builds:
        context.lower_ahead(build)
    return preview.kinds, builds


def _prepare(run: Run, variants: Variants, guessed_kinds: Set[Kind]) -> tuple[Moves, list[OptionSet]]:
    """Return the options that are open to this model and, with Triton on a device, the sets that usually win."""
    context = run.context
    kinds = None if variants.own.dispatches is None else {dispatch.kind for dispatch in variants.own.called}
    moves = _moves(run, kinds)
    if variants.own.dispatches is None:
        variants.first = _any_that_lowers(run, variants, moves)
    compiler = context.lower(variants.first.build)
    refuse_embedded_spec(context, compiler.lowering)
    check_knobs(compiler.lowering.dispatches, context.chip, run.options)
    run.proof.start(compiler.lowering)
    run.proof.wait_for_quiet()
    if context.device:  # Some options crash IREE on the probes, so those are made under the first flags.
        run.scheduler.untuned.probe(compiler)
    if not (run.uses_triton and context.device):
        return moves, []
    # An option for a kind that the model lacks does nothing, and a variant that has it may be lowered already.
    usual = _moves(run, kinds and kinds | guessed_kinds).usual(USUAL_WITH_TRITON)
    _lower_usual(run, variants, usual)
    return moves, usual


def _has_time(run: Run, variants: Variants, s_per_dispatch: float) -> bool:
    return run.budget_for_choosing_s(variants.own.called, s_per_dispatch) <= run.deadline.limit_s


def _choose(run: Run, variants: Variants, moves: Moves, usual: Sequence[OptionSet]) -> ChosenOptions:
    """Search the sets of options or, in a run that times nothing, only list those that differ."""
    context = run.context
    if _suits_a_race(run, variants) and (chosen := _race_usual(run, variants, moves)):
        return chosen
    if Stage.SPLIT not in context.own.specs:  # IREE takes only one preprocessing spec.
        ops = context.lower(variants.first.build).splittable_ops(context.source)
        moves.available += split_options(ops, compute_units(context.chip))
    return _search(run, variants, moves, usual) if context.device else _list(run, variants, moves)


def _suits_a_race(run: Run, variants: Variants) -> bool:
    """Whether there is time on the CPU to race a few variants whole, but not to compare many by their kernels."""
    context, policy = run.context, run.policy
    if not (context.device and context.target.backend == "cpu") or variants.own.failure:
        return False
    return (
        _has_time(run, variants, policy.cpu_racing_s_per_dispatch)
        and not _has_time(run, variants, policy.cpu_comparing_s_per_dispatch)
        and not first_grouping(context, variants.own)
    )


def _race_usual(run: Run, variants: Variants, moves: Moves) -> ChosenOptions | None:
    """Race the user's own flags against the likeliest variants, untuned. Return None if the model fails under all.

    A CPU takes far less time to compile a model once than to compile and time each of its dispatches.
    """
    own, policy = variants.own, run.policy
    sets = (*_earlier_options(run, moves), *moves.usual(USUAL_ON_THE_CPU), *moves.seeds().values())
    likeliest = [variant for variant in dict.fromkeys(map(variants.get, sets)) if variant is not own]
    rivals = likeliest[: max(len(run.context.evaluator.builders), policy.fewest_raced)]
    variants.lower(rivals, run.deadline.share(policy.halving_end, at_least=policy.shortest_step))
    distinct = [one for one in rivals if one.dispatches is not None and not (one.failure or one.same_as)]
    models = WholeModels(run, TaskPool(run, own), own)
    if run.deadline.interrupted or not (sound := models.check([own, *distinct])):
        return None
    chosen = models.fastest(sound, policy.variant_race * run.deadline.limit_s)
    _log.info("%s is chosen by a race, at %.1f s", chosen.name, run.deadline.elapsed_s)
    _warn_if_own_flags_fail(run, own, chosen)
    options = (OptionResult(option.name, flags_of([option]), _BY_RACE) for option in chosen.options)
    return _chosen(run, variants, chosen, {}, tuple(options))


def _earlier_options(run: Run, moves: Moves) -> list[OptionSet]:
    """Return the options of each build that the user already has."""
    return [moves.among(run.destination.added_flags(one)) for one in run.earlier.saved]


def _abandon(run: Run, tuning: Tuning, reason: str) -> None:
    """Get ready to tune under other options."""
    if tuning.chosen.build != run.context.own:
        assert tuning.chosen.pipeline is not None
        names = next(one.options for one in tuning.chosen.pipeline.tried if one.status == "chosen")
        run.warn(
            f"the compiler options that were tried first ({' + '.join(names)}) are not used: {reason}. "
            "Tuning goes on without them"
        )
    run.scheduler.finish(hurried=run.deadline.hurry.is_set())
    run.proof.try_again()


def _lower_usual(run: Run, variants: Variants, usual: Sequence[OptionSet]) -> None:
    """Lower some sets of options. On Hopper, every set is for that chip itself, where Triton's matmuls are far faster.

    Searching for that option as for the others would mean tuning every kernel twice.
    """
    device, graphs = run.context.device, (dispatch.graph for dispatch in variants.own.called)
    target = next((graph.target for graph in graphs if isinstance(graph, Graph)), None)
    if device and device.arch == "sm_90" and target and not target.has_wgmma:
        variants.common = frozenset([hopper_option(target.attribute)])
    variants.lower(map(variants.get, [variants.common, *usual]), run.deadline.unlimited())
    if variants.common and variants.get(variants.common).failure:
        variants.common = frozenset()
        variants.lower(map(variants.get, usual), run.deadline.unlimited())


def _tune_by_forecast(run: Run, variants: Variants) -> Tuning | None:
    """Tune under the variant with the best forecast, or the next if that fails. The last check still races it."""
    for _ in range(run.policy.most_forecasts):
        lowered = [one for one in variants.all if one.dispatches is not None and not one.failure]
        eligible = [variant for variant in lowered if variants.common <= set(variant.options)]
        if not (chosen := best_by_forecast(eligible or lowered)):
            break
        _log.info("%s is chosen by its forecast, at %.1f s", chosen.name, run.deadline.elapsed_s)
        tuning = tune_under(run, _untimed_choice(run, variants, chosen))
        if run.deadline.interrupted or not (fault := _fault(run, tuning)):
            if not tuning.error:
                _warn_if_own_flags_fail(run, variants.own, chosen)
            return tuning
        _abandon(run, tuning, fault)
        failing = [member for state in tuning.states for member in state.broken]
        failing += (
            state.task.representative for state in tuning.states if state.is_wrong and not state.broken
        )
        variants.rule_out(chosen, fault, set(map(identity, failing)))
    return None


def _fault(run: Run, tuning: Tuning) -> str | None:
    """Say what ended a tuning early, if other options might avoid that."""
    if isinstance(tuning.error, WrongDispatchError):
        return tuning.error.fault
    fault = run.proof.baseline_fault(tuning.untuned) if tuning.error else None
    return fault.message if fault else None


def _untimed_choice(run: Run, variants: Variants, chosen: Variant) -> ChosenOptions:
    options = (
        OptionResult(
            option.name,
            _flags(run, option, chosen),
            _FOR_THE_CHIP if option in variants.common else _BY_FORECAST,
        )
        for option in chosen.options
    )
    return _chosen(run, variants, chosen, {}, tuple(options))


def _any_that_lowers(run: Run, variants: Variants, moves: Moves) -> Variant:
    tried = list(map(variants.get, moves.additions(())))
    variants.lower(tried, run.deadline.unlimited(), one_is_enough=True)
    for variant in (variant for variant in tried if variant.dispatches is not None):
        return variant
    raise InputError(
        f"{variants.own.failure}\nIREE cannot compile this model under any options that were tried."
    )


def _search(run: Run, variants: Variants, moves: Moves, usual: Sequence[OptionSet]) -> ChosenOptions:
    context, checks, own, first = run.context, run.scheduler.checks, variants.own, variants.first
    assert checks is not None
    run.cache.record_dispatches(run.log, first.dispatches or ())
    pool = TaskPool(run, first)
    models, deadline, range_reason = WholeModels(run, pool, own), run.deadline, ""
    if first_grouping(context, own):
        deadline = deadline.share(run.policy.other_options)
    halving = Halving(variants, moves, pool, models, deadline, context.target.backend, run.policy)
    checks.own_faults_only = context.target.backend == "cpu"  # There, a repair can take minutes.
    if winner := halving.choose([variants.common, *_earlier_options(run, moves), *usual]):
        winner, range_reason = Specializer(run, variants, pool, models).choose(winner)
    checks.own_faults_only = False
    chosen, times = winner or first, pool.times(variants.all)
    _log.info("%s is chosen, at %.1f s", chosen.name, run.deadline.elapsed_s)
    if winner:
        _warn_if_own_flags_fail(run, own, winner)
    options = (
        _option_result(run, option, chosen, variants.all, times, range_reason) for option in chosen.options
    )
    return _chosen(run, variants, chosen, times, tuple(options))


def _chosen(
    run: Run, variants: Variants, chosen: Variant, times: _Times, options: tuple[OptionResult, ...]
) -> ChosenOptions:
    """Record and release the other variants, and return the choice."""
    tried = {variant: _variant_result(run, variant, chosen, times, "not_reached") for variant in variants.all}
    run.log.record_other_variants([(tried[v], _calls_by_key(run, v)) for v in tried if v is not chosen])
    variants.release_all_but([chosen])
    baseline = chosen if variants.own.failure else variants.own
    return ChosenOptions(
        chosen.build, baseline.build, PipelineResult(None, (), tuple(tried.values()), options)
    )


def _list(run: Run, variants: Variants, moves: Moves) -> ChosenOptions:
    """Lower the model with each option and its partners, and with `--compile-only` compile each distinct variant."""
    context, own, compiles = run.context, variants.own, not run.options.dry_run
    ranges = range_option(context, "kernel-for-each-size", first_grouping(context, own))
    listed = [*([frozenset([ranges])] if ranges else []), *moves.additions(())]
    variants.lower(map(variants.get, listed), run.deadline.unlimited())
    distinct = [v for v in variants.all if v.dispatches is not None and not (v.failure or v.same_as)]
    uncompiled, deadline = list(distinct), run.deadline.share(run.policy.building_end)
    while compiles and uncompiled and not deadline.passed:
        run.report("choosing")
        variant = uncompiled.pop(0)
        variant.failure = run.bench.compile(variant.build).fault
    tried = (
        _variant_result(run, v, own, {}, "distinct" if v in uncompiled else "compiled") for v in variants.all
    )
    for working in [variant for variant in distinct if not variant.failure][:1]:
        _warn_if_own_flags_fail(run, own, working)
    return ChosenOptions(variants.first.build, variants.first.build, PipelineResult(None, (), tuple(tried)))


def _warn_if_own_flags_fail(run: Run, own: Variant, working: Variant) -> None:
    if own.failure and working is not own:
        run.warn(f"the model fails with your flags alone, but works with {working.name}: {own.failure}")


def _calls_by_key(run: Run, variant: Variant) -> Counter[str]:
    calls = Counter[str]()
    for dispatch in variant.called:
        calls[run.cache.keys(dispatch)[0]] += dispatch.calls
    return calls


def _variant_result(
    run: Run, variant: Variant, chosen: Variant, times: _Times, untimed: VariantStatus
) -> VariantResult:
    """Say what became of a variant. `untimed` is the status of one that was only lowered."""
    status, reason, own = untimed, None, times.get(variant)
    if variant.failure:
        status, reason = "failed", variant.failure
    elif variant is chosen and untimed == "not_reached":
        status = "chosen"
    elif variant.dispatches is None:
        status, reason = "not_reached", "there was no time to lower it"
    elif variant.original is chosen.original and variant is not chosen:
        status, reason = "duplicate", f"it has the same dispatches as {chosen.name}"
    elif variant.same_as:
        status, reason = "duplicate", f"it has the same dispatches as {variant.same_as.name}"
    elif own or variant.model_us:
        status = "not_faster"
    elif untimed == "not_reached":
        reason = "timing its dispatches needs a larger --budget"
    return VariantResult(
        flags=run.destination.added_flags(variant.build),
        status=status,
        untuned_us=own.untuned_us if own else None,
        tuned_us=own.tuned_us if own else None,
        options=tuple(option.name for option in variant.options),
        reason=reason,
        launches=None if variant.dispatches is None else variant.launches,
        model_us=variant.model_us,
    )


def _option_result(
    run: Run,
    option: PipelineOption,
    chosen: Variant,
    variants: Sequence[Variant],
    times: _Times,
    range_reason: str,
) -> OptionResult:
    reason = range_reason if option.range_spec else _reason(option, chosen, variants, times)
    return OptionResult(option.name, _flags(run, option, chosen), reason)


def _flags(run: Run, option: PipelineOption, chosen: Variant) -> Flags:
    """Return the flags of one of the chosen options, with its spec as that will be saved."""
    specs = {Stage.REWRITES: option.rewrites, Stage.SPLIT: option.split, Stage.RANGES: option.range_spec}
    own = {stage: chosen.build.specs[stage] for stage, is_used in specs.items() if is_used}
    return run.destination.added_flags(Build((), own)) if own else flags_of([option])


def _reason(option: PipelineOption, chosen: Variant, variants: Sequence[Variant], times: _Times) -> str:
    """Compare the two variants that differ least by the option, and that are nearest to the chosen one.

    A variant with ranges is left out, since it has had more trials than those without.
    """
    pairs = [
        (more, less)
        for more in times
        if not any(one.range_spec for one in more.options)
        for less in variants
        if option in more.options and option not in less.options and set(less.options) < set(more.options)
        if less in times or less.failure
    ]

    def distance(pair: tuple[Variant, Variant]) -> tuple[int, int, int]:
        more, less = (set(variant.options) for variant in pair)
        return len(set(chosen.options) - more), len(more - less), len(more)

    if not pairs:
        return "there was no time to measure the model without it"
    more, less = min(pairs, key=distance)
    *first, last = "it", *(one.name for one in more.options if one not in (option, *less.options))
    without = f"{', '.join(first)} and {last}" if first else last
    if less.failure:
        return f"without {without}, the model fails: {less.failure}"
    if less.model_us and more.model_us:
        return f"without {without}, the model takes {less.model_us / more.model_us:.2f} times as long"
    if less.extra_submissions > more.extra_submissions:
        extra = less.extra_submissions - more.extra_submissions
        return f"without {without}, each run hands work to the device {extra} more times"
    if (ratio := times[less].tuned_us / times[more].tuned_us) < 1 + KERNEL_MARGIN:
        return "it is part of the fastest variant, though no gain was measured from it alone"
    return f"without {without}, the kernels take {ratio:.2f} times as long"
