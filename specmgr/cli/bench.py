"""`specmgr bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from specmgr.cli import arguments
from specmgr.cli.printing import check_release, duration, print_json, speedup_words, tell, verdict_words, warn
from specmgr.core.deadline import seconds
from specmgr.core.errors import printable

if TYPE_CHECKING:
    from specmgr.commands.bench_results import BenchResult, Measurement, ProfileTotal

# A CI job may want to retry this failure, and no other.
_TOO_NOISY = 3


@arguments.takes_names
def bench(
    ctx: typer.Context,
    model: arguments.ModelArgument,
    specs: Annotated[
        list[Path] | None, Option("--spec", metavar="SPEC", help="A contestant. May be repeated.")
    ] = None,
    vmfbs: Annotated[
        list[Path] | None,
        Option("--vmfb", metavar="FILE", help="A contestant that is already compiled. May be repeated."),
    ] = None,
    fail_if_slower: Annotated[
        float | None,
        Option(
            "--fail-if-slower", metavar="PERCENT", help="Exit with 1 if a contestant clearly loses by more."
        ),
    ] = None,
    target: arguments.TargetOption = "auto",
    dispatches: Annotated[
        bool, Option("--dispatches", help="Profile each dispatch against its floor.")
    ] = False,
    function: arguments.FunctionOption = None,
    inputs: arguments.InputOption = None,
    sizes: arguments.SizesOption = None,
    calls: arguments.CallsOption = None,
    parameters: arguments.ParametersOption = None,
    device: Annotated[int, Option("--device", metavar="N", help="Which GPU to use.")] = 0,
    jobs: arguments.JobsOption = None,
    timer: arguments.TimerOption = "do-bench",
    warmup: arguments.WarmupOption = 25,
    rep: arguments.RepOption = 100,
    flush: arguments.FlushOption = "llc",
    sleep_us: arguments.SleepOption = None,
    compile_timeout: arguments.CompileTimeoutOption = "30s",
    run_timeout: arguments.RunTimeoutOption = None,
    trust: arguments.TrustOption = False,
    project: arguments.ProjectOption = None,
    as_json: arguments.JsonOption = False,
    verbose: arguments.VerboseOption = False,
) -> None:
    """Time a model, and race it against itself with each spec. Flags after -- go to the compiler."""
    check_release(runs=True)
    from specmgr.bench import Timing
    from specmgr.commands.bench import bench
    from specmgr.options import ModelOptions

    options = ModelOptions(
        target=target,
        function=function,
        inputs=inputs or (),
        sizes=sizes or (),
        calls=calls or (),
        parameters=parameters or (),
        compiler_flags=ctx.obj,
        trust=trust,
        timing=Timing(timer, warmup, rep, flush, sleep_us),
        devices=(device,) if arguments.is_typed(ctx, "device") else None,
        jobs=jobs,
        compile_timeout_s=seconds("--compile-timeout", compile_timeout),
        run_timeout_s=arguments.optional_seconds("--run-timeout", run_timeout),
    )
    result = bench(
        model, specs or (), options, dispatches=dispatches, vmfbs=vmfbs or (), fail_if_slower=fail_if_slower
    )
    warn(*result.warnings, *(f"{found.name}: {found.problem}" for found in result.results if found.problem))
    if as_json:
        print_json(result)
    else:
        _print_results(result, dispatches, profiled=timer == "rocprof")
    tell(*(f"error: {printable(error)}" for error in result.errors))
    if result.failed:
        is_certain = any(one.gate == "slower" or (one.problem and one.spec) for one in result.results)
        raise typer.Exit(1 if is_certain else _TOO_NOISY)


def _print_results(result: "BenchResult", dispatches: bool, profiled: bool) -> None:
    from specmgr.cli.tables import print_table, print_wrapped
    from specmgr.results import origin_label, short_names

    names = short_names([found.dispatch for found in result.results if found.dispatch])
    has_sizes = any(found.at for found in result.results)
    has_calls = any(found.function for found in result.results)
    has_specs = any(found.spec for found in result.results)

    def row(found: "Measurement") -> dict[str, str]:
        cells = {"size": found.at or "weighted mean"} if has_sizes else {}
        if has_calls:
            cells["function"] = f"{found.function} (1 of {found.calls})" if found.function else "all calls"
        if dispatches:
            cells["dispatch"] = f"  {found.spec}" if found.spec else names[found.dispatch or ""]
            cells["calls"] = "" if found.spec else str(found.calls)
            cells["share"] = "-" if found.share is None else f"{found.share:.1%}"
        else:
            cells["model"] = found.name
        cells["median"] = "not measured" if found.median_us is None else duration(found.median_us)
        if dispatches:
            if not has_specs:
                cells["floor"] = duration(found.floor_us)
            cells["rate"] = _rate(found)
        else:
            cells["20% to 80%"] = f"{duration(found.p20_us)} to {duration(found.p80_us)}"
        if profiled:
            conflicts = found.bank_conflicts
            cells["bank conflicts"] = "not measured" if conflicts is None else f"{conflicts:.1f}%"
        if has_specs:
            gain = speedup_words(found.speedup, found.interval) if found.speedup else ""
            cells["speedup"] = f"{gain} {verdict_words(found.verdict, found.conclusive)}" if gain else ""
        return cells

    def note(found: "Measurement") -> str:
        # Beside the speedups, a terminal has no room for a column of floors.
        floor = f"floor {duration(found.floor_us)}" if has_specs and found.floor_us else ""
        parts = (origin_label(found.source, found.node, found.weights), floor)
        return "" if found.spec else "; ".join(filter(None, parts))

    if rows := [row(found) for found in result.results]:
        values = (list(cells.values()) for cells in rows)
        print_table(list(rows[0]), values, 1 + has_sizes + has_calls, list(map(note, result.results)))
    print()
    for total in result.totals:
        print_wrapped(_total_words(total), indent=2)
    print(f"Target: {result.target}, on {result.device}")


def _total_words(total: "ProfileTotal") -> str:
    subject = f"With {total.spec}" if total.spec else "Untuned"
    words = f"{subject}{f', at {total.at}' if total.at else ''}: the kernels take {duration(total.kernel_us)}"
    if total.floor_us:
        words += f", {total.kernel_us / total.floor_us:.1f} times their floors"
    if total.model_us:
        words += f". The model takes {duration(total.model_us)}"
    if total.outside_kernels is not None:
        words += f", {total.outside_kernels:.0%} of it outside them"
    return f"{words}."


def _rate(found: "Measurement") -> str:
    if found.tflops is not None:
        return f"{found.tflops:.3g} TFLOP/s"
    return "-" if found.gb_per_s is None else f"{found.gb_per_s:,.1f} GB/s"
