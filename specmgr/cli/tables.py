"""Tables for the terminal. Names from a model are never read as markup."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specmgr.core.errors import printable

_LOG_WIDTH = 200
_GAP = 2


def console(stderr: bool = False) -> Console:
    """Return a console. Output to a log is not wrapped at a terminal's width."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() or "COLUMNS" in os.environ else _LOG_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    text_columns: int = 1,
    notes: Sequence[str] = (),
) -> None:
    """Print columns of text and then of figures. Only the first column wraps on a narrow screen.

    Each note goes under its row, and may run under all the columns.
    """
    cells = [[cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row] for row in rows]
    out = console()
    if not any(notes):
        out.print(_table(headers, cells, text_columns))
        return
    # A cell cannot span columns, so each row is a table of its own, with the same widths as the others.
    longest, *widths = (max(map(len, column)) for column in zip(headers, *cells, strict=True))
    first = min(longest, max(out.width - sum(widths) - _GAP * len(widths), len(headers[0])))
    for index, (row, note) in enumerate(zip(cells, notes, strict=True)):
        table = _table(headers, [row], text_columns)
        table.show_header = index == 0
        for column, width in zip(table.columns, (first, *widths), strict=True):
            column.width = width
        out.print(table)
        if note:
            out.print(Text(f"  {printable(note)}", "dim"), soft_wrap=True)


def print_wrapped(line: str, indent: int) -> None:
    """Print a line that may be long. No name or option is broken, so each can be copied."""
    wrapper = textwrap.TextWrapper(console().width, break_long_words=False, break_on_hyphens=False)
    wrapper.subsequent_indent = " " * indent
    print(wrapper.fill(printable(line)))


def _table(headers: Sequence[str], rows: Iterable[Sequence[Text]], text_columns: int) -> Table:
    figures = [Column(header, justify="right", no_wrap=True) for header in headers[text_columns:]]
    texts = [
        Column(header, no_wrap=i > 0, overflow="fold") for i, header in enumerate(headers[:text_columns])
    ]
    table = Table(*texts, *figures, box=None, pad_edge=False, padding=(0, _GAP, 0, 0), header_style="bold")
    for row in rows:
        table.add_row(*row)
    return table
