"""The summary that `specmgr tune` prints when it is done."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from specmgr.cli.printing import duration, speedup_words, verdict_words
from specmgr.cli.tables import console, print_table, print_wrapped
from specmgr.core.errors import counted, printable
from specmgr.options import Options
from specmgr.results import (
    ADD_PIPELINE,
    DispatchResult,
    ModelResult,
    PipelineResult,
    Remaining,
    SizeResult,
    TuneResult,
    VariantResult,
    check_words,
    origin_label,
    short_names,
    time_shares,
)
from specmgr.tuning.plan import Skip

_LABEL_WIDTH = 8
_MOST_LARGEST = 3

_Fact = tuple[str, str]
"""A label and its text."""


def print_summary(result: TuneResult, options: Options) -> None:
    if result.pipeline:
        print_variants(result.pipeline, options.times_candidates)
    print_dispatches(result.dispatches, options)
    if any(size.speedup for size in result.sizes):
        print()
        print_table(["size", "weight", "untuned", "tuned", "speedup"], map(_size, result.sizes))
    print_reasons(result.dispatches)
    print()
    _print_facts(_run_facts(result, options))
    if not options.dry_run:
        print()
        for line in _file_lines(result, options):
            print(printable(line))
    if result.command:
        print(f"\n  {result.command}")
    if result.imported and result.imported.run_command:
        print(f"\nTo run it:\n\n  {result.imported.run_command}")
    if result.remaining:
        print()
        _print_facts(_remaining_facts(result, result.remaining))


def _print_facts(facts: Iterator[_Fact]) -> None:
    for label, text in facts:
        print_wrapped(f"{label and f'{label}:':{_LABEL_WIDTH}}{text}", indent=_LABEL_WIDTH)


def _size(size: SizeResult) -> list[str]:
    return [size.at, f"{size.weight:.0%}", duration(size.baseline_us), duration(size.tuned_us), _gain(size)]


def _gain(result: ModelResult | SizeResult) -> str:
    verdict = verdict_words(
        "no clear change" if result.verdict == "same" else result.verdict, result.conclusive
    )
    return f"{speedup_words(result.speedup, result.interval)}, {verdict}" if result.speedup else "-"


def _run_facts(result: TuneResult, options: Options) -> Iterator[_Fact]:
    yield "Target", result.target + (f", on {result.device}" if result.device else "")
    if options.dry_run:
        return
    counts = sum((Counter(dispatch.trials) for dispatch in result.dispatches), Counter[str]())
    reused = sum(dispatch.reused for dispatch in result.dispatches)
    words = {"spills": "rejected for spilling", "regresses": "rejected as slower at another size"}
    statuses = ", ".join(f"{count} {words.get(name, name)}" for name, count in counts.most_common()) or "none"
    yield "Trials", f"{statuses}, in {result.elapsed_s:.0f} s"
    if reused:
        origin = "from earlier runs" + " or from comparing the variants" * bool(result.pipeline)
        yield "", f"{reused} of these {counts.total()} came {origin}"
    if (search := result.search).effective != search.requested:
        yield "Search", f"{search.effective}, since {search.requested} could not apply everywhere"
    if options.compile_only:
        return
    if (model := result.model).speedup:
        change = f"{duration(model.baseline_us)} -> {duration(model.tuned_us)}"
        change += " on the weighted mean" * (len(result.sizes) > 1)
        old = f"; with the old rules, {duration(model.incumbent_us)}" if model.incumbent_us else ""
        # Old rules that were clearly faster would have stayed, and the time after would then be theirs.
        old += ", which is not clearly faster" * (
            0 < (model.incumbent_us or 0) < 0.995 * (model.tuned_us or 0)
        )
        yield "Model", f"{change}, {_gain(model)}{old}"
    else:
        yield "Model", f"not timed, since {model.reason}"
    yield "Check", check_words(model.outputs_match, result.basis)


def _file_lines(result: TuneResult, options: Options) -> Iterator[str]:
    if options.compile_only:
        yield "Nothing was run, so no spec was written."
        return
    if imported := result.imported:
        weights = f", and its weights are in {imported.parameters}" * bool(imported.parameters)
        yield f"The imported model is {imported.mlir}{weights}."
    if result.spec_unchanged:
        yield f"This run found no better rule, so {result.spec} is unchanged."
    if result.kept:
        yield f"The build that this one replaces is kept in {result.kept}."
    if result.vmfb:
        yield f"The compiled module is {result.vmfb}{', with the spec applied' * bool(result.spec)}."
    if result.pipeline and result.pipeline.file:
        yield from option_lines(result.pipeline)
        yield f"The flags file is {result.pipeline.file}. To build:"
    elif result.spec:
        yield f"The spec is {result.spec}. To {'build the module again' if result.vmfb else 'apply it'}:"
    elif result.command:
        yield "The earlier build stays, with its own options. For a spec without them, use -o. To build:"
    else:
        yield (
            "This run's rules made the model slower, so no spec was written."
            if result.model.speedup
            else "No spec was written."
        )


def _remaining_facts(result: TuneResult, remaining: Remaining) -> Iterator[_Fact]:
    parts = [f"{remaining.tuned:.0%} in tuned dispatches", f"{remaining.untuned:.0%} in untuned ones"]
    parts.append(f"{remaining.skipped:.0%} in skipped ones")
    if remaining.outside_kernels:
        parts.append(f"{remaining.outside_kernels:.0%} outside kernels")
    if remaining.untimed_dispatches:
        parts[-1] += f" ({counted(remaining.untimed_dispatches, 'dispatch', 'dispatches')} not timed)"
    whole = "model's" if remaining.outside_kernels else "kernels'"
    yield "Left", f"of the {whole} time, {', '.join(parts)}"
    if remaining.outside_kernels == 0:
        total = duration(result.model.kernel_us)
        yield "", f"timed one by one, the kernels add up to {total}, which is more than the model takes"
    names = short_names([dispatch.name for dispatch in result.dispatches])
    for d in sorted(result.dispatches, key=lambda dispatch: -dispatch.total_us)[:_MOST_LARGEST]:
        if d.total_us:
            off = f", {d.time_us / d.floor_us:.1f} times its floor" if d.time_us and d.floor_us else ""
            calls = f" in {d.calls} calls" * (d.calls > 1)
            yield "", f"{names[d.name]} takes {duration(d.total_us)}{calls}{off}"
    yield "Next", remaining.next_step
    if not result.pipeline and remaining.next_step != ADD_PIPELINE:
        yield "Tip", "--pipeline tunes the compiler's options too, which can gain more"


# The table has every dispatch that was improved, and of the others so many of the largest.
_MOST_UNIMPROVED_ROWS = 6
_MOST_NAMES = 3


def print_dispatches(dispatches: Sequence[DispatchResult], options: Options) -> None:
    names = short_names([dispatch.name for dispatch in dispatches])
    shown = [d for d in dispatches if d.outcome != "skipped" or d.time_us]
    if all(dispatch.outcome == "skipped" for dispatch in shown):
        print("No dispatch of this model can be tuned.")
    if shown and options.dry_run:
        rows = ([names[d.name], d.kind, str(d.calls), f"{d.space_size:,}"] for d in shown)
        print_table(["dispatch", "kind", "calls", "configs"], rows, text_columns=2, notes=_origins(shown))
        print_knobs(shown)
    elif shown and options.compile_only:
        headers = ["dispatch", "built", "failed", "over --max-spill", "registers", "spill bytes"]
        print_table(headers, (_built(names, d) for d in shown), notes=_origins(shown))
    elif shown:
        _print_times(names, shown)


def print_reasons(dispatches: Sequence[DispatchResult]) -> None:
    """Print each reason once, with the largest of the dispatches that it holds for."""
    names, reasons = short_names([dispatch.name for dispatch in dispatches]), defaultdict(list)
    for dispatch in sorted(dispatches, key=lambda dispatch: -dispatch.total_us):
        if dispatch.reason:
            reasons[_outcome_words(dispatch), dispatch.reason].append(names[dispatch.name])
    print(end="\n" if reasons else "")
    for (outcome, reason), own in reasons.items():
        listed = ", ".join(own[:_MOST_NAMES])
        if reason in (Skip.NOT_IN_A_RUN, Skip.BY_ONLY):
            listed = counted(len(own), "dispatch", "dispatches")
        elif len(own) > _MOST_NAMES:
            listed += f" and {len(own) - _MOST_NAMES} more"
        print_wrapped(f"{outcome} ({reason}): {listed}", indent=2)


def _outcome_words(dispatch: DispatchResult) -> str:
    return "Kept an earlier rule" if dispatch.kept_from else dispatch.outcome.replace("_", " ").capitalize()


def _print_times(names: dict[str, str], dispatches: Sequence[DispatchResult]) -> None:
    ranked = sorted(dispatches, key=lambda d: -d.calls * d.frequency * (d.baseline_us or 0))
    folded = [d for d in ranked if d.outcome != "improved"][_MOST_UNIMPROVED_ROWS:]
    shares, listed = time_shares(dispatches), [d for d in ranked if d not in folded]
    print_table(
        ["dispatch", "calls", "trials", "default", "tuned", "speedup", "floor", "share"],
        (_timed(names, d, shares.get(d.name)) for d in listed),
        notes=_origins(listed),
    )
    if folded:
        share = sum(shares.get(d.name, 0) for d in folded)
        percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
        print_wrapped(
            f"Not listed: {counted(len(folded), 'smaller dispatch', 'smaller dispatches')}, with {percent} of "
            "the kernels' time. `specmgr report` lists every dispatch.",
            indent=2,
        )


def _origins(dispatches: Sequence[DispatchResult]) -> list[str]:
    return [origin_label(d.source, d.node, d.weights) for d in dispatches]


def _built(names: dict[str, str], dispatch: DispatchResult) -> list[str]:
    counts = Counter(dispatch.trials)
    failed = counts["compile_error"] + counts["compile_timeout"]
    spans = (f"{span[0]}-{span[1]}" if span else "-" for span in (dispatch.registers, dispatch.spill_bytes))
    return [names[dispatch.name], str(counts.total() - failed), str(failed), str(counts["spills"]), *spans]


def _timed(names: dict[str, str], dispatch: DispatchResult, share: float | None) -> list[str | Text]:
    gain: str | Text = "-"
    if dispatch.outcome == "improved" and dispatch.baseline_us and dispatch.best_us:
        gain = Text(f"{dispatch.baseline_us / dispatch.best_us:.2f}x", style="green")
    counts = (str(dispatch.calls), str(sum(dispatch.trials.values())))
    times = (duration(dispatch.baseline_us), duration(dispatch.best_us))
    percent = "-" if share is None else f"{share:.0%}"
    return [names[dispatch.name], *counts, *times, gain, duration(dispatch.floor_us), percent]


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


def print_knobs(dispatches: Sequence[DispatchResult]) -> None:
    """List the knobs of each kind of dispatch, with as many of their values as fit on a line."""
    kinds: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for dispatch in dispatches:
        for name, values in (dispatch.knobs or {}).items():
            kinds[dispatch.kind][name].update(values)
    widest = max((len(name) for knobs in kinds.values() for name in knobs), default=0)
    for kind, knobs in kinds.items():
        print(f"\nKnobs of {kind} dispatches, for --knob NAME=VALUES:")
        for name, own in sorted(knobs.items()):
            start = f"  {name:<{widest}}  "
            print(start + _fitted(sorted(own, key=_natural_order), min(console().width, 120) - len(start)))


def _fitted(values: Sequence[str], width: int) -> str:
    text = ", ".join(values)
    for count in range(min(len(values) - 1, width), 0, -1):
        if len(text) > width:
            text = f"{', '.join(values[:count])} and {len(values) - count} more"
    return text


def _natural_order(value: str) -> tuple[bool, list[int | str]]:
    return value != "none", [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", value)]
