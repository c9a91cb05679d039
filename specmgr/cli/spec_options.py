"""The options and output that the spec commands share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from specmgr.files import write_atomically

SpecsArgument = Annotated[
    list[Path], typer.Argument(metavar="SPEC...", help="Specs in text or bytecode, or - for standard input.")
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output.")
]
StatedTargetOption = Annotated[
    str | None,
    typer.Option(
        "--target", metavar="T", help="auto, cpu, or a chip such as gfx942. Default: from the specs."
    ),
]


def write_output(output: Path | None, content: bytes) -> None:
    if output is None or str(output) == "-":
        sys.stdout.buffer.write(content)
    else:
        write_atomically(output, content)


def tell(*lines: object) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
