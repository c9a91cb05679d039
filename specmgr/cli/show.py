"""`specmgr show` and `specmgr diff`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from specmgr.cli.arguments import JsonOption, SpecsArgument, VerboseOption, refuse_flags
from specmgr.cli.printing import check_release, duration, print_columns, print_json
from specmgr.core.errors import counted, printable

if TYPE_CHECKING:
    from specmgr.commands.show import ShownRule


def show(
    ctx: typer.Context, specs: SpecsArgument, as_json: JsonOption = False, verbose: VerboseOption = False
) -> None:
    """List the rules of specs: what each matches, its target, its config and what it gained."""
    check_release()
    from specmgr.commands.show import show

    refuse_flags(ctx, "put every spec before `--`")
    result = show(specs)
    if as_json:
        print_json(result)
        return
    headers = ["rule", "op", "target", "config", "gain"]
    rows = [[rule.name, rule.op, rule.target or "-", rule.config, _gain(rule)] for rule in result.rules]
    if len({rule.file for rule in result.rules}) > 1:
        headers.insert(0, "place")
        rows = [[f"{rule.file}:{rule.line}", *row] for rule, row in zip(result.rules, rows, strict=True)]
    if rows:
        print_columns(headers, rows)
    print(counted(len(rows), "rule"))
    for reason, count in Counter(rule.unchecked for rule in result.rules if rule.unchecked).items():
        print(printable(f"{count} unchecked on the whole model: {reason}"))


def diff(
    ctx: typer.Context,
    old: Annotated[
        Path, Argument(metavar="OLD", help="A spec in text or bytecode, or - for standard input.")
    ],
    new: Annotated[Path, Argument(metavar="NEW", help="The spec to compare with it.")],
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Show the rules that were added, removed and changed, paired by what they match."""
    check_release()
    from specmgr.commands.show import diff

    refuse_flags(ctx, "put both specs before `--`")
    result = diff(old, new)
    if as_json:
        print_json(result)
        return
    for sign, rules in (("-", result.removed), ("+", result.added)):
        for rule in rules:
            print(printable(f"{sign} {_heading(rule)}: {rule.config}"))
    for change in result.changed:
        was = f" (was @{change.old.name})" if change.old.name != change.name else ""
        print(printable(f"~ {_heading(change.new)}{was}"))
        for knob, values in change.knobs.items():
            print(printable(f"    {knob}: {' -> '.join(map(_value, values))}"))
    for flag, values in result.options.items():
        print(printable(f"~ {flag}: {' -> '.join(map(_value, values))}"))
    counts = {"added": result.added, "removed": result.removed, "changed": result.changed}
    totals = [*(f"{len(rules)} {what}" for what, rules in counts.items()), f"{result.unchanged} unchanged"]
    options = f"; {counted(len(result.options), 'option')} changed" if result.options else ""
    print(", ".join(totals) + options)


def _heading(rule: "ShownRule") -> str:
    return f"@{rule.name}: {rule.op}" + (f" on {rule.target}" if rule.target else "")


def _value(value: object) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def _gain(rule: "ShownRule") -> str:
    parts = []
    if rule.baseline_us and rule.tuned_us:
        times = f"{duration(rule.baseline_us)} -> {duration(rule.tuned_us)}"
        at = f" at {rule.at}" if rule.at else ""
        parts.append(f"{rule.baseline_us / rule.tuned_us:.2f}x ({times}){at}")
    if rule.repair:
        parts.append("repairs the default")
    if rule.unchecked:
        parts.append("unchecked")
    return ", ".join(parts) or "-"
