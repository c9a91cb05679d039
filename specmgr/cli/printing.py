"""Tables, figures and JSON for the terminal. Names from a model are never read as markup."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specmgr.specs.text import printable

_LOG_WIDTH = 200


def console(stderr: bool = False) -> Console:
    """A log is not wrapped at the width of a terminal that it does not have."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() or "COLUMNS" in os.environ else _LOG_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], text_columns: int = 1) -> None:
    """Only the first column gives way on a narrow screen. Those after the text columns are figures."""
    columns = [
        Column(
            header, justify="left" if index < text_columns else "right", no_wrap=index > 0, overflow="fold"
        )
        for index, header in enumerate(headers)
    ]
    table = Table(*columns, box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="bold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console().print(table)


def print_json(result: Any) -> None:
    print(json.dumps(dataclasses.asdict(result), indent=2))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def duration(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    if time_us >= 1e6:
        return f"{time_us / 1e6:.2f} s"
    return f"{time_us / 1000:.2f} ms" if time_us >= 1000 else f"{time_us:.1f} us"


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Drop the function's name from the front of each dispatch's, where the rest tells them apart."""
    short = {name: re.sub(r"^[^_].*?_dispatch_(?=\d)", "", name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}
