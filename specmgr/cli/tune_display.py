"""What `specmgr tune` shows while it runs, and when it is done."""

import math
import textwrap
import threading
from collections import Counter, defaultdict
from typing import Self

from rich.status import Status
from rich.text import Text

from specmgr.cli.knob_display import print_knobs
from specmgr.cli.pipeline_display import option_lines, print_variants
from specmgr.cli.printing import duration, short_names, verdict_words
from specmgr.cli.tables import console, print_table
from specmgr.errors import counted, printable
from specmgr.options import Options
from specmgr.results import CheckBasis, DispatchResult, Progress, SizeResult, TuneResult, time_shares

_LOG_EVERY_S = 10.0
_PHASES = {
    "reading": "reading the model",
    "choosing": "choosing options",
    "searching": "searching",
    "racing": "racing the finalists",
    "proving": "checking the whole model",
}


class ProgressLine:
    """Shows a run's progress: as one live line on a terminal, and as a line now and then in a log."""

    def __init__(self, limit_s: float, stop: threading.Event) -> None:
        self.phase = ""
        self._limit_s = limit_s
        self._stop = stop
        self._console = console(stderr=True)
        self._status = Status("", console=self._console) if self._console.is_terminal else None
        self._logged_s = 0.0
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
            self._say_once("interrupted: checking the best so far; Ctrl-C now quits, and keeps the trials")
        line = _PHASES[progress.phase]
        if progress.phase != "reading":
            limit = f" of {self._limit_s:.0f}" if progress.elapsed_s <= self._limit_s < math.inf else ""
            speedup = f", {progress.speedup:.2f}x so far" if progress.speedup else ""
            trials = f", {progress.trials} trials" * (progress.phase != "choosing")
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
        print_variants(result.pipeline, options.times_candidates)
    names = short_names([dispatch.name for dispatch in result.dispatches])
    shown = [d for d in result.dispatches if d.outcome != "skipped" or d.time_us]
    if all(dispatch.outcome == "skipped" for dispatch in shown):
        print("No dispatch of this model can be tuned.")
    if shown and options.dry_run:
        rows = ([names[d.name], d.kind, str(d.calls), f"{d.space_size:,}"] for d in shown)
        print_table(["dispatch", "kind", "calls", "configs"], rows, text_columns=2)
        print_knobs(shown)
    elif shown and options.compile_only:
        print_table(
            ["dispatch", "built", "failed", "spill", "registers", "spill bytes"],
            (_built(names, d) for d in shown),
        )
    elif shown:
        shown.sort(key=lambda d: -d.calls * d.frequency * (d.baseline_us or 0))
        shares = time_shares(shown)
        print_table(
            ["dispatch", "calls", "trials", "default", "tuned", "speedup", "floor", "share"],
            (_timed(names, d, shares.get(d.name)) for d in shown),
        )

    if any(size.speedup for size in result.sizes):
        print()
        print_table(["size", "weight", "untuned", "tuned", "speedup"], map(_size, result.sizes))

    reasons = defaultdict(list)
    for dispatch in result.dispatches:
        if dispatch.reason:
            reasons[dispatch.outcome, dispatch.reason].append(names[dispatch.name])
    print(end="\n" if reasons else "")
    for (outcome, reason), listed in reasons.items():
        line = printable(f"{outcome.replace('_', ' ').capitalize()} ({reason}): {', '.join(listed)}")
        print(textwrap.fill(line, console().width, subsequent_indent="  ", break_long_words=False))
    print()
    for line in _closing_lines(result, options):
        print(printable(line))
    if result.command:
        print(f"\n  {result.command}")
    if result.imported and result.imported.run_command:
        print(f"\nTo run it:\n\n  {result.imported.run_command}")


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


def _size(size: SizeResult) -> list[str]:
    gain = f"{size.speedup:.2f}x {verdict_words(size.verdict, size.conclusive)}"
    return [size.at, f"{size.weight:.0%}", duration(size.baseline_us), duration(size.tuned_us), gain]


def _closing_lines(result: TuneResult, options: Options) -> list[str]:
    lines = [f"Target: {result.target}" + (f", on {result.device}" if result.device else "")]
    if options.dry_run:
        return lines
    counts = sum((Counter(dispatch.trials) for dispatch in result.dispatches), Counter[str]())
    reused = sum(dispatch.reused for dispatch in result.dispatches)
    statuses = ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "none"
    statuses += f" ({reused} from the store)" if reused else ""
    lines.append(f"Trials: {statuses}, in {result.elapsed_s:.0f} s")
    if result.search.effective != result.search.requested:
        search = result.search
        lines.append(f"Search: {search.effective}, since {search.requested} could not apply everywhere")
    if options.compile_only:
        return [*lines, "Nothing was run, so no spec was written."]
    model = result.model
    if model.speedup:
        change = f"{duration(model.baseline_us)} -> {duration(model.tuned_us)}"
        verdict = verdict_words(
            "no clear change" if model.verdict == "same" else model.verdict, model.conclusive
        )
        old = f", and {duration(model.incumbent_us)} with the old rules" if model.incumbent_us else ""
        change += " on the weighted mean" * (len(result.sizes) > 1)
        lines.append(f"Model:  {change} ({model.speedup:.2f}x, {verdict}){old}")
        lines.append(f"Check:  outputs match, on {_basis_words(result.basis)}")
    if imported := result.imported:
        weights = f", and its weights are in {imported.parameters}" * bool(imported.parameters)
        lines.append(f"The imported model is {imported.mlir}{weights}.")
    if result.vmfb:
        lines.append(f"The compiled module is {result.vmfb}.")
    if result.pipeline and result.pipeline.file:
        return [
            *lines,
            *option_lines(result.pipeline),
            f"The flags file is {result.pipeline.file}. To build:",
        ]
    if not result.pipeline:
        lines.append("Tip:    --pipeline also chooses compiler options, which can gain more than a spec.")
    if result.spec:
        return [*lines, f"The spec is {result.spec}. To apply it:"]
    why = "No config won"
    if model.speedup:
        why = "The model got slower"
    elif not any(dispatch.outcome == "kept_default" for dispatch in result.dispatches):
        why = "No candidate was timed"
    return [*lines, f"{why}, so no spec was written."]


def _basis_words(basis: CheckBasis) -> str:
    counts = {"given input": basis.given_inputs, "synthetic input": basis.synthetic_inputs}
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    parts += (f"{counted(count, 'weight')} from {file}" for file, count in basis.weights_by_file.items())
    parts += [counted(basis.synthetic_weights, "synthetic weight")] * bool(basis.synthetic_weights)
    return ", ".join(parts) or "the model's own constants"
