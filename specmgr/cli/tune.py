"""`specmgr tune`."""

import signal
import threading
from pathlib import Path
from typing import Annotated, Literal

import typer

from specmgr.cli import options as shared
from specmgr.cli import run_options as run
from specmgr.errors import InputError
from specmgr.files import check_output, write_atomically


def tune(
    ctx: typer.Context,
    model: shared.ModelArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="SPEC", help="[default: <model>.spec.mlir]")
    ] = None,
    target: shared.TargetOption = "auto",
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Wall time for the whole run, as 90s or 1h30m. [default: 5m]"),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="The most candidates for each dispatch.")
    ] = None,
    search: Annotated[
        Literal["guided", "quick", "full", "exhaustive", "random", "greedy"],
        typer.Option(help="How candidates are chosen."),
    ] = "guided",
    seed: Annotated[int, typer.Option(metavar="N", help="For the search.")] = 0,
    specs: Annotated[
        list[Path] | None,
        typer.Option("--spec", metavar="SPEC", help="A spec to start from. May be repeated."),
    ] = None,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Let the output be one of the --spec files.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Tune dispatches of this name or kind. May be repeated."),
    ] = None,
    function: shared.FunctionOption = None,
    inputs: shared.InputOption = None,
    parameters: shared.ParametersOption = None,
    max_spill: Annotated[
        int, typer.Option(metavar="WORDS", help="Do not time what spills this much more than the default.")
    ] = 32,
    flush_denormals: Annotated[
        bool,
        typer.Option("--flush-denormals", help="Also try flushing f32 denormals, which changes results."),
    ] = False,
    devices: run.DevicesOption = None,
    jobs: run.JobsOption = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use a Ray cluster, or `local`.")] = None,
    timer: run.TimerOption = "do-bench",
    warmup: run.WarmupOption = 25,
    rep: run.RepOption = 100,
    flush: run.FlushOption = "llc",
    sleep_us: run.SleepOption = None,
    compile_timeout: run.CompileTimeoutOption = "30s",
    run_timeout: run.RunTimeoutOption = None,
    db: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The results store. [default: in your cache]")
    ] = None,
    report_file: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Also write the HTML report.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Ignore stored trials.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the dispatches and their spaces.")
    ] = False,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Build candidates without running them. Needs no GPU.")
    ] = False,
    as_json: shared.JsonOption = False,
    verbose: shared.VerboseOption = False,
) -> None:
    """Find a spec that makes a model faster, and prove it. Flags after -- go to the compiler."""
    from specmgr.bench import Timing
    from specmgr.cli.printing import print_json, warn
    from specmgr.cli.tune_output import ProgressLine, print_summary
    from specmgr.tune import tune
    from specmgr.tuning.options import Options

    options = Options(
        output=output,
        target=target,
        budget_s=run.optional_seconds("--budget", budget),
        trials=trials,
        search=search,
        seed=seed,
        specs=specs or (),
        in_place=in_place,
        only=only or (),
        function=function,
        inputs=inputs or (),
        parameters=parameters or (),
        compiler_flags=ctx.obj,
        max_spill_words=max_spill,
        flush_denormals=flush_denormals,
        devices=run.device_list(devices),
        jobs=jobs,
        ray=ray,
        timing=Timing(timer, warmup, rep, flush, sleep_us),
        compile_timeout_s=run.seconds("--compile-timeout", compile_timeout),
        run_timeout_s=run.optional_seconds("--run-timeout", run_timeout),
        db=db,
        fresh=fresh,
        dry_run=dry_run,
        compile_only=compile_only,
    )
    if report_file and dry_run:
        raise InputError("--dry-run makes no trials, so there is nothing for --report to show")
    if report_file:
        check_output(
            report_file,
            [model, *options.specs, *filter(None, [db, output])],
            "choose another name for --report",
        )
    stop = threading.Event()
    with ProgressLine(options.time_limit_s, stop) as progress:

        def interrupt(*_: object) -> None:
            if stop.is_set() or progress.phase == "reading":
                raise KeyboardInterrupt
            stop.set()

        signal.signal(signal.SIGINT, interrupt)
        result = tune(model, options, on_progress=progress.update, stop=stop)
    warn(result.warnings)
    if as_json:
        print_json(result)
    else:
        print_summary(result, options)
    if report_file:
        from specmgr.report import report

        write_atomically(report_file, report(db, run=result.run))
    if result.interrupted:
        raise typer.Exit(130)
