"""Print results, warnings and figures. This needs no Rich, which `--help` should not wait for."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specmgr.core.errors import printable
from specmgr.core.files import write_keeping

# One long cell should not widen its column for every row.
_WIDEST_COLUMN = 88


def print_json(result: Any) -> None:
    print(json.dumps(dataclasses.asdict(result), indent=2))


def warn(*warnings: str) -> None:
    tell(*(f"warning: {printable(warning)}" for warning in warnings))


def with_error_prefix(message: str) -> str:
    """Start a message with `error:`, unless it is itself a diagnostic, and does not merely quote one."""
    place, found, _ = message.partition(": error: ")
    file = re.sub(r":\d+:\d+$", "", place)
    # Unlike `Path.exists`, this takes a value that is too long for a path.
    is_placed = found and (" " not in file or os.path.exists(file))  # noqa: PTH110
    return message if is_placed or message.startswith("error: ") else f"error: {message}"


def tell(*lines: object) -> None:
    """Print lines to standard error."""
    for line in lines:
        print(line, file=sys.stderr)


def print_columns(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print each row whole on one line, so that thousands print at once and can be searched."""
    lines = [[printable(cell) for cell in row] for row in (headers, *rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def check_release(runs: bool = False) -> None:
    """Check IREE before a command imports it, and print the warning that the API would raise."""
    from specmgr.commands.release_check import require_working_release

    require_working_release(runs=runs, warn=warn)


def write_output(output: Path | None, content: bytes) -> None:
    if output is None or str(output) == "-":
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    elif kept := write_keeping(output, content):
        tell(printable(f"the earlier {output} is kept as {kept}"))


def abridged(names: Sequence[str], most: int) -> str:
    """List the first `most` names, and count the rest."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def duration(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    if time_us >= 1e6:
        return f"{time_us / 1e6:.2f} s"
    return f"{time_us / 1000:.2f} ms" if time_us >= 1000 else f"{time_us:.{1 if time_us >= 10 else 2}f} us"


def verdict_words(verdict: str | None, conclusive: bool | None) -> str:
    return "cannot tell" if conclusive is False else str(verdict)


def speedup_words(speedup: float, interval: tuple[float, float] | None) -> str:
    """Spell a speedup with its confidence interval, if it has one."""
    return f"{speedup:.2f}x" + (f" ({interval[0]:.2f}-{interval[1]:.2f})" if interval else "")
