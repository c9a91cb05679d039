"""Print results, warnings and figures."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from specmgr.core.errors import printable
from specmgr.core.files import write_atomically


def print_json(result: Any) -> None:
    print(json.dumps(dataclasses.asdict(result), indent=2))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def check_release(runs: bool = False) -> None:
    """Check IREE before a command imports it, and print as our own the warning that the API would raise."""
    from specmgr.commands.release_check import require_working_release

    require_working_release(runs=runs, warn=lambda message: warn([message]))


def duration(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    if time_us >= 1e6:
        return f"{time_us / 1e6:.2f} s"
    return f"{time_us / 1000:.2f} ms" if time_us >= 1000 else f"{time_us:.{1 if time_us >= 10 else 2}f} us"


def write_output(output: Path | None, content: bytes) -> None:
    if output is None or str(output) == "-":
        sys.stdout.buffer.write(content)
    else:
        write_atomically(output, content)


def tell(*lines: object) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def verdict_words(verdict: str | None, conclusive: bool | None) -> str:
    return "cannot tell" if conclusive is False else str(verdict)


def speedup_words(speedup: float, interval: tuple[float, float] | None) -> str:
    """Spell a speedup with its confidence interval, if it has one."""
    return f"{speedup:.2f}x" + (f" ({interval[0]:.2f}-{interval[1]:.2f})" if interval else "")
