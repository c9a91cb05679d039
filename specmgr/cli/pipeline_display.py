"""What the summary of `specmgr tune --pipeline` says of the variants and of the chosen options."""

from collections import Counter

from specmgr.cli.printing import duration
from specmgr.cli.tables import print_table
from specmgr.errors import counted, printable
from specmgr.results import PipelineResult, VariantResult

_MOST_ROWS = 8


def print_variants(pipeline: PipelineResult, timed: bool) -> None:
    """Print the distinct variants, or the fastest of them, and why any failed."""
    if timed:
        shown = [one for one in pipeline.tried if one.status in ("chosen", "not_faster")]
        shown.sort(key=lambda one: (one.status != "chosen", bool(one.options), one.tuned_us or 0))
        rows = (
            [
                _name(one) + " (chosen)" * (one.status == "chosen"),
                str(one.launches),
                *map(duration, (one.untuned_us, one.tuned_us, one.model_us)),
            ]
            for one in shown[:_MOST_ROWS]
        )
        header, left = ["variant", "launches", "kernels, untuned", "briefly tuned", "whole model"], 1
    else:
        shown = [one for one in pipeline.tried if one.status in ("distinct", "compiled")]
        rows = ([_name(one), one.status, str(one.launches)] for one in shown)
        header, left = ["variant", "status", "launches"], 2
    if shown:
        print_table(header, rows, left)
        print()
    for one in (one for one in pipeline.tried if one.status == "failed"):
        print(printable(f"Failed ({_name(one)}): {one.reason}"))
    counts = Counter(one.status.replace("_", " ") for one in pipeline.tried)
    print(f"Variants: {', '.join(f'{count} {status}' for status, count in counts.items())}\n")


def option_lines(pipeline: PipelineResult) -> list[str]:
    if pipeline.options:
        return ["Options:", *(f"  {one.name}: {one.reason}" for one in pipeline.options)]
    if pipeline.flags:
        return [f"Options: {' '.join(pipeline.flags)}"]
    if untried := sum(one.status == "not_reached" for one in pipeline.tried):
        return [f"Options: none was chosen, and there was no time to try {counted(untried, 'variant')}"]
    return ["Options: none made the model faster"]


def _name(variant: VariantResult) -> str:
    return " + ".join(variant.options) or "no added options"
