"""Options that several commands share. The flags after `--` are in the Typer context's `obj`."""

from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="Whatever iree-compile reads, or - for standard input.")
]
TargetOption = Annotated[
    str, typer.Option("--target", metavar="T", help="auto, cpu, or a chip such as gfx942, mi300x or sm_80.")
]
FunctionOption = Annotated[
    str | None, typer.Option("--function", metavar="NAME", help="The entry point, where there are several.")
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="VALUE", help="An argument, as 8x128xi64 or @file.npy. Repeat in order."),
]
ParametersOption = Annotated[
    list[str] | None,
    typer.Option("--parameters", metavar="SCOPE=FILE", help="A weights file. Missing weights are synthetic."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", help="Show a traceback on errors.")]
