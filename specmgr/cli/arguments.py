"""The arguments that several commands share, and how their values are read. Compiler flags are in Typer's `ctx.obj`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from specmgr.durations import seconds as seconds
from specmgr.errors import InputError
from specmgr.files import file_path

MODEL = typer.Argument(metavar="MODEL", help="MLIR, .onnx, .pt2, or - for standard input.")
ModelArgument = Annotated[Path, MODEL]
TargetOption = Annotated[
    str, Option("--target", metavar="T", help="auto, cpu, or a chip such as gfx942, mi300x or sm_80.")
]
FunctionOption = Annotated[
    str | None, Option("--function", metavar="NAME", help="The entry point, where there are several.")
]
InputOption = Annotated[
    list[str] | None,
    Option("--input", metavar="VALUE", help="An argument, as 8x128xi64 or @file.npy. Repeat in order."),
]
SizesOption = Annotated[
    list[str] | None,
    Option(
        "--at",
        metavar="SHAPES[:WEIGHT]",
        help="One size of a dynamic model, as 8x128 or 8x128xi64,8x64xf16:3. Repeat for each size.",
    ),
]
ParametersOption = Annotated[
    list[str] | None,
    Option("--parameters", metavar="SCOPE=FILE", help="A weights file. Missing weights are synthetic."),
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
VerboseOption = Annotated[bool, Option("--verbose", help="Show a traceback on errors.")]
SpecsArgument = Annotated[
    list[Path], typer.Argument(metavar="SPEC...", help="Specs in text or bytecode, or - for standard input.")
]
OutputOption = Annotated[
    Path | None,
    Option("--output", "-o", parser=file_path, metavar="FILE", help="Write here, not to standard output."),
]
StatedTargetOption = Annotated[
    str | None,
    Option("--target", metavar="T", help="auto, cpu, or a chip such as gfx942. Default: from the specs."),
]

TimerOption = Annotated[Literal["do-bench", "legacy", "rocprof"], Option(help="How kernels are timed.")]
WarmupOption = Annotated[float, Option("--warmup", metavar="MS", help="Milliseconds of warm-up.")]
RepOption = Annotated[float, Option("--rep", metavar="MS", help="Milliseconds of timed launches.")]
FlushOption = Annotated[Literal["llc", "l2", "none"], Option(help="The GPU cache to flush before a launch.")]
SleepOption = Annotated[
    float | None, Option("--sleep-us", metavar="US", help="The pause between configs. [default: 100]")
]
DevicesOption = Annotated[
    str | None,
    Option("--devices", metavar="LIST", help="GPUs to use, as 0,1,2 or all. [default: 0; with --ray, all]"),
]
JobsOption = Annotated[
    int | None, Option("--jobs", "-j", metavar="N", help="Compile workers. [default: cores]")
]
CompileTimeoutOption = Annotated[str, Option("--compile-timeout", metavar="TIME", help="For one candidate.")]
RunTimeoutOption = Annotated[
    str | None,
    Option("--run-timeout", metavar="TIME", help="For one launch. [default: 3s + 10x the default's time]"),
]


def optional_seconds(option: str, text: str | None) -> float | None:
    return None if text is None else seconds(option, text)


def device_list(text: str | None) -> tuple[int, ...] | Literal["all"] | None:
    if text is None:
        return None
    if text.strip().lower() == "all":
        return "all"
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise InputError(f"--devices '{text}' is neither `all` nor a list of numbers such as 0,1,2") from None
