"""What `specmgr tune` prints when it is done."""

from collections import Counter
from collections.abc import Iterator

from specmgr.cli.dispatch_display import print_dispatches, print_reasons
from specmgr.cli.pipeline_display import option_lines, print_variants
from specmgr.cli.printing import duration, speedup_words, verdict_words
from specmgr.cli.tables import print_table, print_wrapped
from specmgr.errors import counted, printable
from specmgr.options import Options
from specmgr.results import ModelResult, Remaining, SizeResult, TuneResult, check_words, short_names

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
    if result.vmfb:
        yield f"The compiled module is {result.vmfb}{', with the spec applied' * bool(result.spec)}."
    if result.pipeline and result.pipeline.file:
        yield from option_lines(result.pipeline)
        yield f"The flags file is {result.pipeline.file}. To build:"
    elif result.spec:
        yield f"The spec is {result.spec}. To {'build the module again' if result.vmfb else 'apply it'}:"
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
    if not result.pipeline and "--pipeline" not in remaining.next_step:
        yield "Tip", "--pipeline tunes the compiler's options too, which can gain more"
