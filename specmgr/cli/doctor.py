"""`specmgr doctor`."""

from typing import TYPE_CHECKING

import typer

from specmgr.cli.arguments import JsonOption, VerboseOption
from specmgr.cli.printing import print_json
from specmgr.core.errors import counted, printable

if TYPE_CHECKING:
    from specmgr.commands.doctor import DoctorCheck


def doctor(as_json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """Check the installation and the devices, and print what a bug report needs."""
    from specmgr.commands.doctor import doctor

    if as_json:
        print_json(result := doctor())
    else:
        result = doctor(on_check=_print_check)
        statuses = [check.status for check in result.checks]
        errors, warnings = (counted(statuses.count(status), status) for status in ("error", "warning"))
        print(f"\n{'Passed' if result.passed() else 'Failed'}: {errors}, {warnings}")
    if not result.passed():
        raise typer.Exit(1)


def _print_check(check: "DoctorCheck") -> None:
    print(f"{check.status:<8} {check.name:<16} {printable(check.message)}")
