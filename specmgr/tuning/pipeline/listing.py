"""Say what became of each variant, and which measurement speaks for each option that was chosen."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from specmgr.core.stats import KERNEL_MARGIN
from specmgr.iree.flags import range_spec_flag
from specmgr.iree.pipeline_options import PipelineOption, flags_of
from specmgr.iree.release import SPLIT_SPEC_FLAG
from specmgr.results import OptionResult, VariantResult, VariantStatus
from specmgr.tuning.output import ranges_path, split_path
from specmgr.tuning.pipeline.pool import KernelTimes
from specmgr.tuning.pipeline.variants import Variant
from specmgr.tuning.side_specs import with_final_paths

Times = Mapping[Variant, KernelTimes]


def variant_result(
    variant: Variant, chosen: Variant, times: Times, spec: Path, untimed: VariantStatus
) -> VariantResult:
    """`untimed` is the status of a variant that was only lowered. `spec` is where the tuning spec would go."""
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
    elif own:
        status = "not_faster"
    elif untimed == "not_reached":
        reason = "there was no time to time its dispatches"
    return VariantResult(
        with_final_paths(variant.flags, spec),
        status,
        own.untuned_us if own else None,
        own.tuned_us if own else None,
        tuple(option.name for option in variant.options),
        reason,
        None if variant.dispatches is None else variant.launches,
        variant.model_us,
    )


def option_results(
    chosen: Variant, variants: Sequence[Variant], times: Times, spec: Path, range_reason: str
) -> list[OptionResult]:
    def result(option: PipelineOption) -> OptionResult:
        if option.range_spec:
            return OptionResult(option.name, (range_spec_flag(ranges_path(spec).absolute()),), range_reason)
        flags = (f"{SPLIT_SPEC_FLAG}={split_path(spec).absolute()}",) if option.split else flags_of([option])
        return OptionResult(option.name, flags, _reason(option, chosen, variants, times))

    return list(map(result, chosen.options))


def _reason(option: PipelineOption, chosen: Variant, variants: Sequence[Variant], times: Times) -> str:
    """Compare the two variants that differ least by the option, and that are nearest to the chosen one.

    A variant with ranges is left out, since it has had more trials than those without.
    """
    pairs = [
        (more, less)
        for more in times
        if not more.range_spec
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
