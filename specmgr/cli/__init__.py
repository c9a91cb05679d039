"""The command line, which parses options, calls the commands and prints their results.

Commands import the rest of specmgr when they run, so that `--help` answers at once.
"""

import sys
from collections import Counter
from typing import Annotated

import typer
from typer import Option

from specmgr import __version__
from specmgr.cli.bench import bench
from specmgr.cli.check import check
from specmgr.cli.db import db
from specmgr.cli.doctor import doctor
from specmgr.cli.help import GroupedCommand
from specmgr.cli.link import link
from specmgr.cli.materialize import materialize
from specmgr.cli.printing import tell, warn, with_error_prefix
from specmgr.cli.process import Interruption, survive_closed_streams
from specmgr.cli.report import report
from specmgr.cli.show import diff, show
from specmgr.cli.tune import tune
from specmgr.cli.upgrade import upgrade
from specmgr.core.errors import SpecmgrError

app = typer.Typer(
    name="specmgr",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (tune, link, show, diff, materialize, check, bench, upgrade, report, doctor):
    app.command(cls=GroupedCommand if command in (tune, bench) else None)(command)
app.add_typer(db)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"specmgr {__version__} (IREE {version('iree-base-compiler')})")
        raise typer.Exit


@app.callback()
def _specmgr(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Tune IREE models, and keep their tuning specs linked, valid and alive."""


def _warn_of_repeats(arguments: list[str]) -> None:
    """Warn of an option that takes one file or target but is given several, since only the last counts."""
    given = Counter(argument.partition("=")[0] for argument in arguments)
    for name in ("--model", "--target", "--function", "--db"):
        if given[name] > 1 and arguments[0] != "check":
            warn(f"only the last {name} counts")


def main() -> None:
    # What follows `--` belongs to the compiler, and would otherwise be taken for more file names.
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    own, compiler_flags = arguments[:split], tuple(arguments[split + 1 :])
    survive_closed_streams()
    Interruption().listen()
    try:
        _warn_of_repeats(own)
        app(own, prog_name="specmgr", obj=compiler_flags)
    except Exception as error:
        if "--verbose" in own:
            raise
        known = isinstance(error, SpecmgrError | OSError)
        message = str(error) if known else f"internal error: {error!r}; --verbose shows the traceback"
        tell(with_error_prefix(message))
        sys.exit(error.exit_code if isinstance(error, SpecmgrError) else 1)
