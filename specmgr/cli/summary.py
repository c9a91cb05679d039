"""What `specmgr tune` prints: a line of progress while it runs, and a summary when it is done."""

import itertools
import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Self

from rich.status import Status
from rich.text import Text

from specmgr.cli.printing import abridged, duration, speedup_words, verdict_words
from specmgr.cli.tables import console, print_table, print_wrapped
from specmgr.core.errors import counted, printable
from specmgr.core.records import FAILURE_WORDS, TRITON
from specmgr.options import Options
from specmgr.results import (
    DispatchResult,
    FunctionResult,
    ModelResult,
    PipelineResult,
    Progress,
    Remaining,
    SizeResult,
    TuneResult,
    VariantResult,
    check_words,
    origin_label,
    short_names,
    time_shares,
)
from specmgr.tuning.advice import add_pipeline
from specmgr.tuning.delivery import NO_BUILD_WORDS, Delivery, delivery_of
from specmgr.tuning.plan import Skip

_LOG_EVERY_S = 10.0
_PHASES = {
    "reading": "reading the model",
    "choosing": "choosing options",
    "checking": "checking the untuned model",
    "searching": "searching",
    "racing": "racing the finalists",
    "proving": "checking the whole model",
}
# A run checks the untuned model again in case the search has repaired it. The same label would look like a loop.
_CHECKING_AGAIN = "preparing the final comparison"
_LABEL_WIDTH = 8
_MOST_LARGEST = 3
# The table lists every dispatch that was improved, and this many of the largest others.
_MOST_UNIMPROVED_ROWS = 6
_MOST_NAMES = 3
_MOST_VARIANT_ROWS = 8

_OUTCOMES = {
    "improved": "was improved",
    "kept_default": "kept the default",
    "kept_rule": "kept an earlier rule",
    "skipped": "was skipped",
    "not_run": "was not tuned",
}
_VARIANT_WORDS = {"not_faster": "not faster", "not_reached": "not reached in time"}

_Fact = tuple[str, str]
"""A label and its text."""


class ProgressLine:
    """Shows a run's progress: as one live line on a terminal, and as a line now and then in a log."""

    def __init__(self, limit_s: float, stop: threading.Event) -> None:
        self.phase = ""
        self._limit_s = limit_s
        self._stop = stop
        self._console = console(stderr=True)
        self._status = Status("", console=self._console) if self._console.is_terminal else None
        self._logged_s = 0.0
        self._has_checked = False
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def update(self, progress: Progress) -> None:
        if progress.device:
            self._say_once(f"tuning on {progress.device}")
        for warning in progress.warnings:
            self._say_once(f"warning: {warning}")
        if self._stop.is_set():
            self._say_once(
                "interrupted: checking and writing the best so far; Ctrl-C again quits, and keeps the trials"
            )
        if self.phase == "checking" and progress.phase != "checking":
            self._has_checked = True
        line = (
            _CHECKING_AGAIN if self._has_checked and progress.phase == "checking" else _PHASES[progress.phase]
        )
        if progress.phase != "reading":
            limit = f" of {self._limit_s:.0f}" if progress.elapsed_s <= self._limit_s < math.inf else ""
            estimate = progress.speedup if progress.phase != "proving" else None
            speedup = f", whole model about {estimate:.1f}x by quick timings" if estimate else ""
            trials = (
                f", {counted(progress.trials, 'trial')}"
                if progress.phase not in ("choosing", "checking")
                else ""
            )
            line += f": {progress.elapsed_s:.0f}{limit} s{trials}{speedup}"
        if self._status:
            self._status.update(Text(line))
        elif progress.phase != self.phase or progress.elapsed_s - self._logged_s >= _LOG_EVERY_S:
            self._console.print(line)
            self._logged_s = progress.elapsed_s
        self.phase = progress.phase

    def has_warned(self, warning: str) -> bool:
        return f"warning: {warning}" in self._said

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._console.print(printable(line), soft_wrap=True)


def print_summary(result: TuneResult, options: Options) -> None:
    if result.pipeline:
        _print_variants(result.pipeline, options.times_candidates)
    if not result.error or any(dispatch.trials for dispatch in result.dispatches):
        _print_dispatches(result.dispatches, options)
    if any(size.speedup for size in result.sizes):
        print()
        print_table(["size", "weight", "untuned", "tuned", "speedup"], map(_size, result.sizes))
    if any(function.speedup for function in result.functions):
        print()
        print_table(["function", "calls", "untuned", "tuned", "speedup"], map(_function, result.functions))
    _print_reasons(result.dispatches)
    print()
    _print_facts(_run_facts(result, options))
    if not options.dry_run:
        print()
        for line in _file_lines(result):
            print(printable(line))
    if result.command:
        print(f"\n  {result.command}")
    if result.imported and result.imported.run_command:
        print(f"\nTo run it:\n\n  {result.imported.run_command}")
    if result.remaining:
        print()
        _print_facts(_remaining_facts(result, result.remaining, options))


def _print_variants(pipeline: PipelineResult, timed: bool) -> None:
    """Print the distinct variants, or the fastest of them, and why any failed."""
    if timed:
        compared = (one for one in pipeline.tried if one.status in ("chosen", "not_faster"))
        shown = [one for one in compared if one.tuned_us or one.model_us]
        shown.sort(key=lambda one: (one.status != "chosen", bool(one.options), one.tuned_us or 0))
        by_kernels = any(one.tuned_us for one in shown)
        columns = (
            ["kernels, untuned", "briefly tuned", "whole model"] if by_kernels else ["whole model, untuned"]
        )
        header, rows = ["variant", "launches", *columns], []
        for one in shown[:_MOST_VARIANT_ROWS]:
            name = f"{_variant_name(one)} (chosen)" if one.status == "chosen" else _variant_name(one)
            times = (one.untuned_us, one.tuned_us, one.model_us) if by_kernels else (one.model_us,)
            rows.append([name, str(one.launches), *map(duration, times)])
    else:
        shown = [one for one in pipeline.tried if one.status in ("distinct", "compiled")]
        header = ["variant", "status", "launches"]
        rows = [[_variant_name(one), one.status, str(one.launches)] for one in shown]
    if rows:
        print_table(header, rows, text_columns=1 if timed else 2)
        print()
    for line in variant_lines(pipeline):
        print(printable(line))
    print()


def variant_lines(pipeline: PipelineResult) -> Iterator[str]:
    """Say which variants were dropped and why, and count them all by what became of them."""
    failures = defaultdict(list)
    for one in pipeline.tried:
        if one.status == "failed" and one.options:
            failures[one.reason].append(_variant_name(one))
        elif one.status == "failed":
            yield f"With no added options, the model failed: {one.reason}"
        elif one.status == "not_faster" and one.reason:
            yield f"{_variant_name(one)} led at first, but was slower in the last race, so it is not used."
    if failures:
        yield "These variants (sets of compiler options) failed and were dropped, which does not affect your build:"
    for reason, names in failures.items():
        yield from (f"  {name}" for name in names)
        yield f"    {reason}"
    counts = Counter(one.status for one in pipeline.tried if one.status != "chosen")
    listed = ", ".join(f"{count} {_VARIANT_WORDS.get(status, status)}" for status, count in counts.items())
    if chosen := next((one for one in pipeline.tried if one.status == "chosen"), None):
        choice = "1 chosen" if chosen.options else "the one with no added options was kept"
        listed = f"{choice}; {listed}" if listed else choice
    yield f"Variants: {listed}"


def _variant_name(variant: VariantResult) -> str:
    return " + ".join(variant.options) or "no added options"


def _print_dispatches(dispatches: Sequence[DispatchResult], options: Options) -> None:
    names = short_names([dispatch.name for dispatch in dispatches])
    shown = [d for d in dispatches if d.outcome != "skipped" or d.time_us]
    if all(dispatch.outcome == "skipped" for dispatch in shown):
        print("No dispatch of this model can be tuned.")
    if shown and options.dry_run:
        rows = ([names[d.name], d.kind, str(d.calls), f"{d.space_size:,}"] for d in shown)
        print_table(["dispatch", "kind", "calls", "configs"], rows, text_columns=2, notes=_origins(shown))
        _print_knobs(shown)
    elif shown and options.compile_only:
        headers = ["dispatch", "built", "failed", "over --max-spill", "registers", "spill bytes"]
        print_table(headers, (_built(names, d) for d in shown), notes=_origins(shown))
    elif shown:
        _print_times(names, shown)


def _print_times(names: dict[str, str], dispatches: Sequence[DispatchResult]) -> None:
    ranked = sorted(dispatches, key=lambda d: -d.calls * d.frequency * (d.baseline_us or 0))
    folded = [d for d in ranked if d.outcome != "improved"][_MOST_UNIMPROVED_ROWS:]
    shares, listed = time_shares(dispatches), [d for d in ranked if d not in folded]
    headers = ["dispatch", "calls", "trials", "default", "tuned", "speedup", "floor", "share"]
    print_table(headers, (_timed(names, d, shares.get(d.name)) for d in listed), notes=_origins(listed))
    if folded:
        share = sum(shares.get(d.name, 0) for d in folded)
        percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
        count = counted(len(folded), "smaller dispatch", "smaller dispatches")
        line = f"Not listed: {count}, with {percent} of the kernels' time."
        print_wrapped(f"{line} `specmgr report` lists every dispatch.", indent=2)


def _timed(names: dict[str, str], dispatch: DispatchResult, share: float | None) -> list[str | Text]:
    gain: str | Text = "-"
    if dispatch.outcome == "improved" and dispatch.baseline_us and dispatch.best_us:
        gain = Text(f"{dispatch.baseline_us / dispatch.best_us:.2f}x", style="green")
    counts = (str(dispatch.calls), str(sum(dispatch.trials.values())))
    times = (duration(dispatch.baseline_us), duration(dispatch.best_us))
    percent = "-" if share is None else f"{share:.0%}"
    return [names[dispatch.name], *counts, *times, gain, duration(dispatch.floor_us), percent]


def _built(names: dict[str, str], dispatch: DispatchResult) -> list[str]:
    counts = Counter(dispatch.trials)
    failed = counts["compile_error"] + counts["compile_timeout"]
    spans = (f"{span[0]}-{span[1]}" if span else "-" for span in (dispatch.registers, dispatch.spill_bytes))
    return [names[dispatch.name], str(counts.total() - failed), str(failed), str(counts["spills"]), *spans]


def _origins(dispatches: Sequence[DispatchResult]) -> list[str]:
    return [origin_label(d.source, d.node, d.weights) for d in dispatches]


def _print_knobs(dispatches: Sequence[DispatchResult]) -> None:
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
    """List as many values as fit in `width` columns."""
    text = ", ".join(values)
    for count in range(min(len(values) - 1, width), 0, -1):
        if len(text) > width:
            text = abridged(values, count)
    return text


def _natural_order(value: str) -> tuple[bool, list[int | str]]:
    return value != "none", [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", value)]


def _print_reasons(dispatches: Sequence[DispatchResult]) -> None:
    """Print each reason once, with the largest of the dispatches that it holds for."""
    names, reasons = short_names([dispatch.name for dispatch in dispatches]), defaultdict(list)
    for dispatch in sorted(dispatches, key=lambda dispatch: -dispatch.total_us):
        if dispatch.reason:
            outcome = "kept_rule" if dispatch.kept_from else dispatch.outcome
            reasons[outcome, dispatch.reason].append(names[dispatch.name])
    if reasons:
        print()
    for (outcome, reason), own in reasons.items():
        if reason in (Skip.NOT_IN_A_RUN, Skip.BY_ONLY):
            listed = counted(len(own), "dispatch", "dispatches")
        else:
            listed = abridged(own, _MOST_NAMES)
        subject = listed if len(own) == 1 else f"Each of {listed}"
        print_wrapped(f"{subject} {_OUTCOMES[outcome]}: {reason}", indent=2)


def with_short_names(text: str, dispatches: Sequence[DispatchResult]) -> str:
    """Name dispatches as the table does. A longer word that holds a name, such as a rule's or a file's, stays."""
    names = short_names([dispatch.name for dispatch in dispatches])
    return re.sub(r"[\w$]+(?:[./-][\w$]+)*", lambda word: names.get(word[0], word[0]), text)


def _print_facts(facts: Iterator[_Fact]) -> None:
    for label, text in facts:
        start = f"{label}:" if label else ""
        print_wrapped(start.ljust(_LABEL_WIDTH) + text, indent=_LABEL_WIDTH)


def _size(size: SizeResult) -> list[str]:
    return [size.at, f"{size.weight:.0%}", duration(size.baseline_us), duration(size.tuned_us), _gain(size)]


def _function(one: FunctionResult) -> list[str]:
    return [one.function, str(one.calls), duration(one.baseline_us), duration(one.tuned_us), _gain(one)]


def _gain(result: ModelResult | SizeResult | FunctionResult) -> str:
    words = "no clear change" if result.verdict == "same" else result.verdict
    verdict = verdict_words(words, result.conclusive)
    return f"{speedup_words(result.speedup, result.interval)}, {verdict}" if result.speedup else "-"


def _run_facts(result: TuneResult, options: Options) -> Iterator[_Fact]:
    yield "Target", result.target + (f", on {result.device}" if result.device else "")
    if options.dry_run:
        return
    counts = Counter(
        status for dispatch in result.dispatches for status in Counter(dispatch.trials).elements()
    )
    reused = sum(dispatch.reused for dispatch in result.dispatches)
    statuses = ", ".join(f"{count} {FAILURE_WORDS.get(name, name)}" for name, count in counts.most_common())
    yield "Trials", f"{statuses or 'none'}, in {result.elapsed_s:.0f} s"
    if reused:
        yield "", f"{reused} of these {counts.total()} came from earlier runs"
    if (search := result.search).effective != search.requested:
        yield (
            "Search",
            f"{search.effective}, since --search {search.requested} could not be used for every dispatch",
        )
    if options.compile_only:
        return
    if (model := result.model).speedup:
        change = f"{duration(model.baseline_us)} -> {duration(model.tuned_us)}"
        if len(result.sizes) > 1:
            change += " on the weighted mean"
        yield "Model", f"{change}, {_gain(model)}"
        if model.incumbent_us:
            yield "", _earlier_time(model.incumbent_us, model.tuned_us or 0)
    else:
        yield "Model", "not timed" if model.reason == model.unchecked else f"not timed, since {model.reason}"
    yield "Check", check_words(model, result.basis)


def _earlier_time(earlier_us: float, tuned_us: float) -> str:
    words = f"with the earlier rules it took {duration(earlier_us)}"
    # Sound rules that were clearly faster would have been kept, and the tuned time would then be theirs.
    if earlier_us < 0.995 * tuned_us:
        words += (
            ", but that lead was within the noise, or they failed a check such as that of other input sizes. "
            "To race the two, give `specmgr bench` a --spec for each"
        )
    return words


def _file_lines(result: TuneResult) -> Iterator[str]:
    if imported := result.imported:
        weights = f", and its weights are in {imported.parameters}" if imported.parameters else ""
        yield f"The imported model is {imported.mlir}{weights}."
    if result.spec_unchanged:
        yield f"This run found no better rule, so {result.spec} is unchanged."
    if result.kept:
        yield f"The files that this run replaced are kept in {result.kept}."
    if result.spec and (kernels := sum(one.generator == TRITON for one in result.dispatches)):
        yield f"The spec carries the code of {counted(kernels, 'Triton kernel')}, so the build needs no Triton."
    if result.vmfb:
        yield f"The compiled module is {result.vmfb}{', with the spec applied' if result.spec else ''}."
    delivery = delivery_of(asdict(result))
    if delivery in NO_BUILD_WORDS:
        yield ". ".join(NO_BUILD_WORDS[delivery])
    elif delivery is Delivery.SPEC:
        yield f"The spec is {result.spec}. To {'build the module again' if result.vmfb else 'apply it'}:"
    elif delivery is Delivery.EARLIER_BUILD:
        yield "The earlier build stays, with its own options. For a spec without them, use another -o. To build:"
    if result.pipeline and result.pipeline.file:
        yield from option_lines(result.pipeline)
        only_own = "" if delivery is Delivery.FLAGS_FILE else ", which adds nothing"
        yield f"The flags file is {result.pipeline.file}{only_own}. To build:"


def option_lines(pipeline: PipelineResult) -> list[str]:
    if pipeline.options:
        groups = itertools.groupby(pipeline.options, lambda one: one.reason)
        return ["Options:", *(f"  {', '.join(one.name for one in own)}: {reason}" for reason, own in groups)]
    if pipeline.flags:
        return [f"Options: {' '.join(pipeline.flags)}"]
    if untried := sum(one.status == "not_reached" for one in pipeline.tried):
        return [f"Options: none added; {counted(untried, 'variant')} went untimed for lack of --budget"]
    return ["Options: none added, since none that was tried makes the model clearly faster"]


def _remaining_facts(result: TuneResult, remaining: Remaining, options: Options) -> Iterator[_Fact]:
    parts = [
        f"{remaining.tuned:.0%} in tuned dispatches",
        f"{remaining.untuned:.0%} in ones with their default",
        f"{remaining.skipped:.0%} in skipped ones",
    ]
    if remaining.outside_kernels:
        parts.append(f"{remaining.outside_kernels:.0%} outside kernels")
    if remaining.untimed_dispatches:
        parts[-1] += f" ({counted(remaining.untimed_dispatches, 'dispatch', 'dispatches')} not timed)"
    whole = "model's" if remaining.outside_kernels else "kernels'"
    yield "Left", f"of the {whole} time, {', '.join(parts)}"
    if remaining.outside_kernels == 0:
        total = duration(result.model.kernel_us)
        yield (
            "",
            f"the kernels add up to {total}, more than the model takes, as is usual when each is timed alone",
        )
    names = short_names([dispatch.name for dispatch in result.dispatches])
    for d in sorted(result.dispatches, key=lambda dispatch: -dispatch.total_us)[:_MOST_LARGEST]:
        if d.total_us:
            off = f", {d.time_us / d.floor_us:.1f} times its floor" if d.time_us and d.floor_us else ""
            calls = f" in {d.calls} calls" if d.calls > 1 else ""
            yield "", f"{names[d.name]} takes {duration(d.total_us)}{calls}{off}"
    yield "Next", remaining.next_step
    tip = add_pipeline(options)
    if not (result.pipeline or result.model.unchecked) and remaining.next_step != tip:
        yield "Tip", tip
