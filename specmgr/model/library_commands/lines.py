"""Find the commands in a file's text, among the comments, counts and other output that lists and logs have."""

import codecs
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from specmgr.core.files import Source

Driver = Literal["MIOpenDriver", "fusilli", "hipblaslt-bench", "rocblas-bench", "TunableOp"]

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A comment starts a word, since `-#` is one of MIOpenDriver's options. fusilli's lists mark lines with `[SKIP]`.
_COMMENT = re.compile(r"(?<!\S)#[^\r]*|^\s*(?://|\[SKIP\]).*")
# What a log has before a command may hold a `#` that starts no comment, as in `worker #2`.
_COMMENT_BEFORE_LOGGED = re.compile(r"^\s*(?:#|//|\[SKIP\])|\s#\s[^\r]*$")
# MIOpen can put the elapsed time and the date before the colon.
_MIOPEN_PREFIX = re.compile(r"MIOpen(?:\(\w+\))?(?: *\d+\.\d+)?(?: \([\dTZ:.-]*\))?: ")
_LOGGED = re.compile(rf"(?={_MIOPEN_PREFIX.pattern}|(?:\./|(?<!\./))(?:hipblaslt|rocblas)-bench\s+-)")
_DRIVERS: dict[str, Driver] = {
    "MIOpenDriver": "MIOpenDriver",
    "iree-boo-driver": "MIOpenDriver",
    "fusilli_benchmark_driver": "fusilli",
    "hipblaslt-bench": "hipblaslt-bench",
    "rocblas-bench": "rocblas-bench",
}
_DRIVER = re.compile(rf"(?:^|[\s/\\])({'|'.join(_DRIVERS)})(?:\.exe)?(?=\s|$)")
_TUNABLE_OP = re.compile(r"TunableOp_|\b[nt]{2}(?:_\d+){3}_(?:ld|B)_|^\W*Validator\W", re.IGNORECASE)
# `uniq -c` pads a count to seven columns. Any other number counts only if the command comes right after it.
_COUNT = re.compile(
    r"(?= [ \d]{5}\d ) +([1-9]\d*) "
    rf"|\s*([1-9]\d{{0,6}})\s+(?={_MIOPEN_PREFIX.pattern}|\S*(?:MIOpenDriver|driver|-bench)|conv|gemm|matmul|aten::|--)"
)
_THREAD = re.compile(rf"\d+ (?={_MIOPEN_PREFIX.pattern})")
_PADDED_COUNT = re.compile(rf"\s+\d+\s+(?={_MIOPEN_PREFIX.pattern})")
_FUSILLI_RUN_OPTIONS = re.compile(r"(?:\s*(?:(?:--iter|--device|-i|-D)[\s=]+\d+|--dump|-d)(?=\s))+")
_BOO_RUN_OPTIONS = re.compile(
    r"(?<!\S)--(?:(?:(?:no-|numerics-)?verbose|verify-numerics|skip-structured-tests)(?!\S)"
    r"|(?:backend|csv|gpu-id|splat-input-value|cache-dir|numerics-[\w-]+)[\s=]+\S+)"
)
_SHELL_SYNTAX = re.compile(r"\s(?:\d?>|[|&])|;")


@dataclass(frozen=True)
class Command:
    """The text that may be a command, without its driver's name and the options that only say how to run it."""

    text: str
    driver: Driver | None
    is_from_miopen: bool = False
    """Whether it has the prefix of MIOpen's log."""
    is_echoed: bool = False
    """Whether BOO's driver printed it."""


@dataclass(frozen=True, slots=True)
class Line:
    """A command's place in a file. Processes that share a log can put several on one line."""

    number: int
    command: Command
    count: int
    is_ended: bool
    """Whether the end of a line follows it, and not the end of the file or other output."""
    has_thread: bool
    """Whether a number at its start was taken for a thread's id, and not for a count."""


def read_lines(source: Source) -> list[Line]:
    joined = list(_joined_lines(source))
    # A thread's id is never padded, but neither is a long count among those that are.
    has_counts = any(_PADDED_COUNT.match(text) for _, text, _ in joined)
    lines = []
    for number, text, is_ended in joined:
        has_thread = not has_counts and bool(_THREAD.match(text))
        found = None if has_thread else _COUNT.match(text)
        count = int(found[1] or found[2]) if found else 1
        for command, is_last in _commands(text[found.end() if found else 0 :]):
            lines.append(Line(number, command, count, is_ended and is_last, has_thread))
    return lines


def _joined_lines(source: Source) -> Iterator[tuple[int, str, bool]]:
    """Yield the number and the text of each line that is not blank, and whether it has its line end.

    The text has no comment, and is joined to the next line's if it ends in a backslash.
    """
    data = source.read()
    # PowerShell writes redirected output in UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8", errors="replace")
    # A lone CR in a log is from a progress bar, and editors do not count it as a line.
    lines = text.split("\n" if "\n" in text else "\r")
    first, parts = 1, []
    for number, line in enumerate([*lines, ""], 1):
        line = _without_comment(_COLOUR.sub("", line)).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if (joined := " ".join(parts)).strip():
                yield first, joined, number < len(lines)
            first, parts = number + 1, []


@functools.lru_cache(maxsize=4096)  # The log of a training run has the same lines for each step.
def _without_comment(line: str) -> str:
    logged = _LOGGED.search(line)
    if not logged or _COMMENT_BEFORE_LOGGED.search(before := line[: logged.start()]):
        return _COMMENT.sub("", line)
    return before + _COMMENT.sub("", line[logged.start() :])


@functools.lru_cache(maxsize=4096)
def _commands(line: str) -> list[tuple[Command, bool]]:
    """Return each command of a line, and whether nothing follows it."""
    # A progress bar goes back to the start of the line with a lone CR.
    parts = [part for between in line.split("\r") for part in _LOGGED.split(between) if part.strip()]
    found = [(_command(part), place == len(parts)) for place, part in enumerate(parts, 1)]
    return [(one, is_last) for one, is_last in found if one.driver or one.is_from_miopen] or found[-1:]


def _command(part: str) -> Command:
    text = re.sub(r"[\"']", "", part).strip()
    if _TUNABLE_OP.search(text):
        return Command(text, "TunableOp")
    named = _DRIVER.search(text)
    driver = _DRIVERS[named[1]] if named else None
    # BOO's driver prints `>>> ` before each command.
    rest = _SHELL_SYNTAX.split(text[named.end() :] if named else text.removeprefix(">>> "))[0]
    if driver not in ("hipblaslt-bench", "rocblas-bench"):
        rest = _BOO_RUN_OPTIONS.sub("", rest)
        if run_options := _FUSILLI_RUN_OPTIONS.match(rest):
            rest, driver = rest[run_options.end() :], driver or "fusilli"
    return Command(" ".join(rest.split()), driver, bool(_MIOPEN_PREFIX.match(text)), text.startswith(">>> "))
