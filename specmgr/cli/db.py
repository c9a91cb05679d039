"""`specmgr db`: list, merge, prune and export the results store."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from specmgr.cli import arguments
from specmgr.cli.arguments import JsonOption, StoreOption, VerboseOption, refuse_flags
from specmgr.cli.printing import check_release, duration, print_columns, print_json, warn
from specmgr.core.errors import counted, printable
from specmgr.results import short_names

if TYPE_CHECKING:
    from specmgr.commands.db import RunSummary
    from specmgr.commands.db_export import ExportResult

db = typer.Typer(
    name="db",
    no_args_is_help=True,
    rich_markup_mode=None,
    help="List, merge, prune or export the results store.",
)


@db.command("list")
def list_runs(
    ctx: typer.Context, store: StoreOption = None, as_json: JsonOption = False, verbose: VerboseOption = False
) -> None:
    """List the runs in the store."""
    from specmgr.commands.db import db_list

    refuse_flags(ctx)
    result = db_list(store)
    if as_json:
        print_json(result)
        return
    _print_runs(result.runs)
    print(printable(f"{result.db}: {_totals(result.runs)}, {result.size_bytes / 2**20:.1f} MiB"))


@db.command()
def merge(
    ctx: typer.Context,
    others: Annotated[list[Path], Argument(metavar="DB...", help="The stores to add. They are only read.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Add other stores to this one, whole or not at all. What is there already is not added again."""
    from specmgr.commands.db import db_merge

    refuse_flags(ctx)
    result = db_merge(others, store)
    if as_json:
        print_json(result)
        return
    for one in result.inputs:
        runs, trials = counted(one.runs, "run"), counted(one.trials, "trial")
        added = f"{runs}, {trials} and {counted(one.winners, 'winner')}"
        known = f"; it had {counted(one.known_runs, 'run')} already" if one.known_runs else ""
        print(printable(f"{one.file}: added {added} to {result.db}{known}"))


@db.command()
def prune(
    ctx: typer.Context,
    runs: Annotated[
        list[int] | None, Option("--run", metavar="N", help="Remove this run. May be repeated.")
    ] = None,
    before: Annotated[
        datetime.datetime | None,
        Option(
            formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="Remove the runs that started before this day."
        ),
    ] = None,
    older_compilers: Annotated[
        bool, Option("--older-compilers", help="Remove the runs of compilers older than the installed one.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be removed.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Remove the chosen runs, with their trials."""
    from specmgr.commands.db import db_prune

    refuse_flags(ctx)
    day = before.date() if before else None
    result = db_prune(store, runs=runs or (), before=day, older_compilers=older_compilers, dry_run=dry_run)
    if as_json:
        print_json(result)
        return
    _print_runs(result.removed)
    done = f"{'would remove' if dry_run else 'removed'} {_totals(result.removed)}"
    freed = f", which freed {result.freed_bytes / 2**20:.1f} MiB" if result.freed_bytes else ""
    print(printable(f"{result.db}: {done}{freed}; {counted(result.kept_runs, 'run')} left"))


@db.command()
@arguments.takes_names
def export(
    ctx: typer.Context,
    model: arguments.ModelArgument,
    target: Annotated[
        str, Option("--target", metavar="T", help="cpu, or a chip such as gfx942, mi300x or sm_80.")
    ],
    output: arguments.SpecOutputOption = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="The product, where the store has several of this chip.")
    ] = None,
    function: arguments.FunctionOption = None,
    inputs: arguments.InputOption = None,
    sizes: arguments.SizesOption = None,
    calls: arguments.CallsOption = None,
    trust: arguments.TrustOption = False,
    project: arguments.ProjectOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Write a model's spec from the store's confirmed winners. It needs no GPU. Flags after -- go to the compiler."""
    check_release()
    from specmgr.commands.db_export import db_export

    result = db_export(
        model,
        target,
        output=output,
        db=store,
        device=device,
        function=function,
        inputs=inputs or (),
        sizes=sizes or (),
        calls=calls or (),
        compiler_flags=ctx.obj,
        trust=trust,
        root=ctx.meta.get("root"),
    )
    warn(*result.warnings)
    if as_json:
        print_json(result)
    else:
        _print_export(result)
    if result.failed:
        raise typer.Exit(1)


def _print_export(result: "ExportResult") -> None:
    names, rows = short_names([one.name for one in result.dispatches]), []
    for one in result.dispatches:
        rule = f"{duration(one.baseline_us)} -> {duration(one.tuned_us)}" if one.tuned_us else "covered"
        if not one.covered:
            rule = f"not covered: {one.reason}"
        elif one.run:
            rule += f" in run {one.run}"
        rows.append([names[one.name], one.kind, str(one.calls), rule])
    print_columns(["dispatch", "kind", "calls", "rule"], rows)
    share = f"{sum(one.covered for one in result.dispatches)} of {len(result.dispatches)} dispatches"
    done = f"wrote {result.spec}" if result.spec else "wrote no spec"
    print(printable(f"{done}: the store covers {share} on the {result.device}"))
    if result.command:
        print(printable(f"compile with: {result.command}"))


def _totals(runs: Sequence["RunSummary"]) -> str:
    return f"{counted(len(runs), 'run')} with {counted(sum(run.trials for run in runs), 'trial')}"


def _print_runs(runs: Sequence["RunSummary"]) -> None:
    rows = [
        {
            "run": str(run.run),
            "started (UTC)": run.started[:16].replace("T", " "),
            "model": run.model,
            "target": run.target or "-",
            "device": run.device or "-",
            "compiler": run.compiler or "-",
            "new trials": str(run.trials),
            "new winners": str(run.winners),
            "speedup": f"{run.speedup:.2f}x" if run.speedup else "-" if run.ended else "did not end",
        }
        for run in runs
    ]
    if rows:
        print_columns(list(rows[0]), [list(row.values()) for row in rows])
