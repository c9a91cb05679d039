"""`specmgr link`."""

from collections import defaultdict
from typing import Annotated

import typer
from typer import Option

from specmgr.cli.arguments import OutputOption, SpecsArgument, VerboseOption, refuse_flags
from specmgr.cli.printing import abridged, check_release, tell, warn, write_output
from specmgr.core.errors import InputError, counted, printable
from specmgr.core.files import check_output

_MOST_NAMES = 8


def link(
    ctx: typer.Context,
    specs: SpecsArgument,
    output: OutputOption = None,
    target: Annotated[
        str | None,
        Option("--target", metavar="T", help="Keep only the rules for this chip, such as gfx942 or cpu."),
    ] = None,
    drop: Annotated[
        list[str] | None,
        Option("--drop", metavar="GLOB", help="Leave out the rules with this name. May be repeated."),
    ] = None,
    verbose: VerboseOption = False,
) -> None:
    """Link specs into one. The first match wins, and a user's own config beats them all."""
    check_release()
    from specmgr.commands.link import compile_command, link

    refuse_flags(ctx, "put every spec before `--`")
    if output:
        check_output(output, specs)
    result = link(specs, target=target, drop=drop or ())
    names_by_cause = defaultdict(list)
    for rule in result.left_out:
        names_by_cause[rule.file, rule.reason].append(f"@{rule.name}")
    for (file, reason), names in names_by_cause.items():
        listed = abridged(names, _MOST_NAMES)
        tell(printable(f"{file}: note: left out {counted(len(names), 'rule')} ({reason}): {listed}"))
    tell(*result.findings)
    write_output(output, result.text.encode())
    chips = f" for {', '.join(result.chips)}" if result.chips else ""
    merged = f", and merged {counted(result.merged, 'duplicate')}" if result.merged else ""
    rules = counted(result.rules, "rule")
    into = f" into {output}" if output and str(output) != "-" else ""
    tell(printable(f"linked {rules}{chips} from {counted(len(specs), 'spec')}{into}{merged}"))
    if output and output.is_file():
        try:
            tell(printable(f"apply it with: {compile_command(result.text, output)}"))
        except InputError as error:
            warn(str(error))
