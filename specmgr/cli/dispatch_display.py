"""What the summary of `specmgr tune` says of each dispatch: a table, and the reasons for those with no rule."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.text import Text

from specmgr.cli.knob_display import print_knobs
from specmgr.cli.printing import duration
from specmgr.cli.tables import print_table, print_wrapped
from specmgr.errors import counted
from specmgr.options import Options
from specmgr.results import DispatchResult, origin_label, short_names, time_shares
from specmgr.tuner.plan import LEFT_OUT_BY_ONLY, NOT_IN_A_RUN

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
        if reason in (NOT_IN_A_RUN, LEFT_OUT_BY_ONLY):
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
