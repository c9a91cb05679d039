"""`specmgr tune`."""

import logging
import time
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from specmgr.cli import arguments
from specmgr.cli.printing import check_release, print_json, warn, write_output
from specmgr.cli.process import Interruption
from specmgr.core.deadline import seconds
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import file_path


@arguments.takes_names
def tune(
    ctx: typer.Context,
    model: Annotated[Path | None, arguments.MODEL] = None,
    commands: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="In place of a model, tune a list or a log of kernel libraries' commands."
        ),
    ] = None,
    output: arguments.SpecOutputOption = None,
    target: arguments.TargetOption = "auto",
    budget: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Wall time for the whole run, as 90s or 1h30m. "
            "[default: 5m; no limit with --trials, or with a --search that ends by itself]",
        ),
    ] = None,
    pipeline: Annotated[
        bool,
        Option(
            "--pipeline/--no-pipeline",
            show_default=False,
            help="Also choose compiler options, and write them to a flags file.",
        ),
    ] = False,
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="`unchecked` writes a spec even if the model cannot be checked. The name of a compiler option "
            "that changes results lets --pipeline try it. May be repeated.",
        ),
    ] = None,
    vmfb: Annotated[
        Path | None,
        Option(parser=file_path, metavar="FILE", help="Also write the module that was validated."),
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="The most candidates for each dispatch.")] = None,
    search: Annotated[
        Literal["guided", "quick", "full", "exhaustive", "random", "greedy"],
        Option(help="How candidates are chosen."),
    ] = "guided",
    seed: Annotated[int, Option(metavar="N", help="The seed of the search's random choices.")] = 0,
    specs: Annotated[
        list[Path] | None, Option("--spec", metavar="SPEC", help="A spec to start from. May be repeated.")
    ] = None,
    in_place: Annotated[
        bool, Option("--in-place", help="Let the output be one of the --spec files.")
    ] = False,
    only: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Tune dispatches of this name or kind. May be repeated."),
    ] = None,
    knobs: Annotated[
        list[str] | None,
        Option("--knob", metavar="NAME=VALUES", help="Try only these values of a knob. May be repeated."),
    ] = None,
    function: arguments.FunctionOption = None,
    inputs: arguments.InputOption = None,
    sizes: arguments.SizesOption = None,
    calls: arguments.CallsOption = None,
    parameters: arguments.ParametersOption = None,
    max_spill: Annotated[
        int,
        Option(metavar="WORDS", help="Do not time a candidate that spills this much more than the default."),
    ] = 32,
    flush_denormals: Annotated[
        bool, Option("--flush-denormals", help="Also try flushing f32 denormals, which changes results.")
    ] = False,
    no_triton: Annotated[
        bool, Option("--no-triton", help="Try only IREE's own configs, so that the spec carries no code.")
    ] = False,
    devices: Annotated[
        str | None, Option(metavar="LIST", help="GPUs to use, as 0,1,2 or all. [default: 0; with --ray, all]")
    ] = None,
    jobs: arguments.JobsOption = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Use a Ray cluster, or `local`.")] = None,
    timer: arguments.TimerOption = "do-bench",
    warmup: arguments.WarmupOption = 25,
    rep: arguments.RepOption = 100,
    flush: arguments.FlushOption = "llc",
    sleep_us: arguments.SleepOption = None,
    compile_timeout: arguments.CompileTimeoutOption = "30s",
    run_timeout: arguments.RunTimeoutOption = None,
    db: Annotated[
        Path | None,
        Option(parser=file_path, metavar="FILE", help="The results store. [default: in your cache]"),
    ] = None,
    report_file: Annotated[
        Path | None, Option("--report", parser=file_path, metavar="FILE", help="Also write the HTML report.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Ignore stored trials.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the dispatches and their knobs.")] = False,
    compile_only: Annotated[
        bool, Option("--compile-only", help="Build candidates without running them. Needs no GPU.")
    ] = False,
    trust: arguments.TrustOption = False,
    project: arguments.ProjectOption = None,
    as_json: arguments.JsonOption = False,
    verbose: Annotated[
        bool, Option("--verbose", help="Log the run's decisions, and show a traceback on errors.")
    ] = False,
) -> None:
    """Find a spec that makes a model faster, and check it. Flags after -- go to the compiler."""
    started = time.monotonic()
    if (source := model or commands) is None or (model and commands):
        problem = "a MODEL and --commands cannot be tuned together" if model else "there is nothing to tune"
        raise InputError(f"{problem}; give either a MODEL or --commands FILE")
    if verbose:
        logging.basicConfig(format="%(relativeCreated)6.0f ms  %(message)s")
        logging.getLogger("specmgr").setLevel(logging.DEBUG)
    check_release(runs=not (compile_only or dry_run))
    from specmgr.bench import Timing
    from specmgr.cli.summary import ProgressLine, print_summary, with_short_names
    from specmgr.commands.tune import tune, tune_commands
    from specmgr.options import Options
    from specmgr.results import Progress, UnprovedError
    from specmgr.tuning.output import check_outputs

    options = Options(
        output=output,
        target=target,
        budget_s=arguments.optional_seconds("--budget", budget),
        trials=trials,
        search=search,
        seed=seed,
        specs=specs or (),
        in_place=in_place,
        only=only or (),
        knobs=knobs or (),
        function=function,
        inputs=inputs or (),
        sizes=sizes or (),
        calls=calls or (),
        parameters=parameters or (),
        compiler_flags=ctx.obj,
        trust=trust,
        max_spill_words=max_spill,
        flush_denormals=flush_denormals,
        triton=not no_triton,
        devices=_device_list(devices),
        jobs=jobs,
        ray=ray,
        timing=Timing(timer, warmup, rep, flush, sleep_us),
        compile_timeout_s=seconds("--compile-timeout", compile_timeout),
        run_timeout_s=arguments.optional_seconds("--run-timeout", run_timeout),
        db=db,
        fresh=fresh,
        dry_run=dry_run,
        compile_only=compile_only,
        pipeline=pipeline,
        allow=allow or (),
        vmfb=vmfb,
        root=ctx.meta.get("root"),
    )
    if report_file and dry_run:
        raise InputError("--dry-run makes no trials, so there is nothing for --report to show")
    check_outputs(source, options, report_file)
    interruption = Interruption(has_work=lambda: progress.phase not in ("", "reading"))
    with ProgressLine(options.time_limit_s, interruption.stop) as progress:

        def on_progress(update: Progress) -> None:
            if update.phase != progress.phase:
                interruption.listen()  # Ray replaces the handler of SIGTERM as it starts.
            progress.update(update)

        run = tune_commands if commands else tune
        stop, hurry = interruption.stop, interruption.hurry
        try:
            result = run(source, options, on_progress=on_progress, stop=stop, hurry=hurry, started=started)
        except UnprovedError as error:
            assert error.result is not None
            result = error.result
    try:
        if as_json:
            print_json(result)
        else:
            print_summary(result, options)
    finally:
        # These speak of what the summary shows, so they follow it.
        unsaid = (warning for warning in result.warnings if not progress.has_warned(warning))
        warn(*(with_short_names(warning, result.dispatches) for warning in unsaid))
        if report_file:
            from specmgr.commands.report import report

            write_output(report_file, report(db, run=result.run).encode())
    if result.error:
        raise SpecmgrError(result.error)
    if result.interrupted:
        raise typer.Exit(interruption.exit_code)


def _device_list(text: str | None) -> tuple[int, ...] | Literal["all"] | None:
    if text is None:
        return None
    if text.strip().lower() == "all":
        return "all"
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise InputError(f"--devices '{text}' is neither `all` nor a list of numbers such as 0,1,2") from None
