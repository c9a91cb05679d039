"""`specmgr report`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from specmgr.cli.arguments import StoreOption, VerboseOption, refuse_flags
from specmgr.cli.printing import tell, write_output
from specmgr.core.files import check_output, file_path

_Format = Literal["html", "csv", "json"]
_FORMAT_OF_SUFFIX: dict[str, _Format] = {".csv": "csv", ".json": "json"}
_OUTPUT_HELP = "[default: report.html, or standard output for trials]"


def report(
    ctx: typer.Context,
    db: StoreOption = None,
    run: Annotated[int | None, Option(metavar="N", help="A run's number. [default: the latest]")] = None,
    format: Annotated[
        _Format | None, Option(help="A page, or the trials. [default: by the output's suffix, or html]")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", parser=file_path, metavar="FILE", help=_OUTPUT_HELP)
    ] = None,
    verbose: VerboseOption = False,
) -> None:
    """Show a tuning run as one HTML page that works offline, or export its trials."""
    from specmgr.commands.report import report
    from specmgr.store import default_path

    refuse_flags(ctx)
    format = format or _FORMAT_OF_SUFFIX.get(output.suffix.lower() if output else "", "html")
    output = output or Path("report.html" if format == "html" else "-")
    to_file = str(output) != "-"
    if to_file:
        check_output(output, [db or default_path()])
    write_output(output, report(db, run=run, format=format).encode())
    if to_file:
        tell(f"wrote {output}")
