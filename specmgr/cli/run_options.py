"""Options of the commands that run a model, and how their values are read."""

import re
from typing import Annotated, Literal

import typer

from specmgr.errors import InputError

_UNITS_S = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"\d+\.?\d*|\.\d+"

TimerOption = Annotated[Literal["do-bench", "legacy", "rocprof"], typer.Option(help="How kernels are timed.")]
WarmupOption = Annotated[float, typer.Option("--warmup", metavar="MS", help="Milliseconds of warm-up.")]
RepOption = Annotated[float, typer.Option("--rep", metavar="MS", help="Milliseconds of timed launches.")]
FlushOption = Annotated[
    Literal["llc", "l2", "none"], typer.Option(help="The GPU cache to flush before a launch.")
]
SleepOption = Annotated[
    float | None, typer.Option("--sleep-us", metavar="US", help="The pause between configs. [default: 100]")
]
DevicesOption = Annotated[
    str | None,
    typer.Option(
        "--devices", metavar="LIST", help="GPUs to use, as 0,1,2 or all. [default: 0; with --ray, all]"
    ),
]
JobsOption = Annotated[
    int | None, typer.Option("--jobs", "-j", metavar="N", help="Compile workers. [default: cores]")
]
CompileTimeoutOption = Annotated[
    str, typer.Option("--compile-timeout", metavar="TIME", help="For one candidate.")
]
RunTimeoutOption = Annotated[
    str | None,
    typer.Option(
        "--run-timeout", metavar="TIME", help="For one launch. [default: 3s + 10x the default's time]"
    ),
]


def seconds(option: str, text: str) -> float:
    """Read a duration such as 90, 90s, 5m or 1h30m."""
    compact = "".join(text.lower().split())
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    part = rf"({_NUMBER})(h|ms|m|s)"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise InputError(f"{option} '{text}' is not a duration; write it like 90, 90s, 5m or 1h30m")
    return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(part, compact))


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
