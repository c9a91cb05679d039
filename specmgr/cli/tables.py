"""Tables for the terminal. Names from a model are never read as markup."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specmgr.errors import printable

_LOG_WIDTH = 200


def console(stderr: bool = False) -> Console:
    """Return a console. Output to a log is not wrapped at a terminal's width."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() or "COLUMNS" in os.environ else _LOG_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], text_columns: int = 1) -> None:
    """Print columns of text and then of figures. Only the first column wraps on a narrow screen."""
    figures = [Column(header, justify="right", no_wrap=True) for header in headers[text_columns:]]
    texts = [
        Column(header, no_wrap=i > 0, overflow="fold") for i, header in enumerate(headers[:text_columns])
    ]
    columns = [*texts, *figures]
    table = Table(*columns, box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="bold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console().print(table)


def print_wrapped(line: str, indent: int) -> None:
    """Print a line that may be long. No name or option is broken, so each can be copied."""
    wrapper = textwrap.TextWrapper(
        console().width, "", " " * indent, break_long_words=False, break_on_hyphens=False
    )
    print(wrapper.fill(printable(line)))
