"""The arguments that several commands share, and how a project file fills them in.

Compiler flags are in Typer's `ctx.obj`.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from specmgr.cli.printing import check_release, tell, warn
from specmgr.core.deadline import seconds
from specmgr.core.errors import InputError, printable
from specmgr.core.files import file_path

if TYPE_CHECKING:
    from specmgr.commands.project import Project

UNUSED_PROJECT = "--project has no effect, since no model of it is named"
_SAME_NAMES = {"function", "inputs", "sizes", "calls", "parameters", "output", "specs", "pipeline"}
"""The fields of `Options` that the project sets, and whose command-line parameters have the same names."""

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
CallsOption = Annotated[
    list[str] | None,
    Option(
        "--call",
        metavar="FUNCTION[,INPUT...][:WEIGHT]",
        help="One of several calls that make a run, as prefill,64x256 or decode:128. Repeat in order.",
    ),
]
ParametersOption = Annotated[
    list[str] | None,
    Option("--parameters", metavar="SCOPE=FILE", help="A weights file. Missing weights are synthetic."),
]
TrustOption = Annotated[
    bool, Option("--trust", help="Load a .pt2 even if that runs code of its own, as unpickling does.")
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
SpecOutputOption = Annotated[
    Path | None,
    Option(
        "--output",
        "-o",
        parser=file_path,
        metavar="SPEC",
        help="The spec to write. [default: <model>.spec.mlir]",
    ),
]
StoreOption = Annotated[
    Path | None, Option("--db", metavar="FILE", help="The results store. [default: the one that tune uses]")
]
ProjectOption = Annotated[
    Path | None,
    Option("--project", metavar="FILE", help="The project file. [default: the nearest specmgr.toml]"),
]

TimerOption = Annotated[Literal["do-bench", "legacy", "rocprof"], Option(help="How kernels are timed.")]
WarmupOption = Annotated[float, Option("--warmup", metavar="MS", help="Milliseconds of warm-up.")]
RepOption = Annotated[float, Option("--rep", metavar="MS", help="Milliseconds of timed launches.")]
FlushOption = Annotated[Literal["llc", "l2", "none"], Option(help="The GPU cache to flush before a launch.")]
SleepOption = Annotated[
    float | None, Option("--sleep-us", metavar="US", help="The pause between configs. [default: 100]")
]
JobsOption = Annotated[
    int | None, Option("--jobs", "-j", metavar="N", help="Compile workers. [default: cores]")
]
CompileTimeoutOption = Annotated[
    str, Option("--compile-timeout", metavar="TIME", help="The limit for compiling one candidate.")
]
RunTimeoutOption = Annotated[
    str | None,
    Option(
        "--run-timeout",
        metavar="TIME",
        help="The limit for one launch. [default: 3s + 10x the default's time]",
    ),
]


def optional_seconds(option: str, text: str | None) -> float | None:
    return None if text is None else seconds(option, text)


def is_typed(ctx: typer.Context, name: str) -> bool:
    """Whether a parameter was given on the command line."""
    source = ctx.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def refuse_flags(ctx: typer.Context, advice: str = "") -> None:
    """Refuse flags after `--`, for a command that passes none to the compiler."""
    if ctx.obj:
        problem = f"{ctx.command_path.partition(' ')[2]} takes no compiler flags"
        raise InputError(f"{problem}; {advice}" if advice else problem)


def project_naming(argument: Path, file: Path | None) -> "Project | None":
    """Return the project in which an argument is a model's name, or None if it is a path. A file wins over a name."""
    name = str(argument)
    if name == "-" or os.sep in name or argument.is_file():
        return None
    check_release()
    from specmgr.commands.project.file import find_project, load_project

    if not (file := file or find_project()):
        return None
    project = load_project(file)
    if name not in project.models and (argument.suffix or argument.exists()):
        return None
    project.model(name)  # A misspelt name gets a suggestion.
    return project


def takes_names(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take the name of a project's model, and the project's value for each option left out."""

    @functools.wraps(command)
    def run(ctx: typer.Context, **given: Any) -> None:
        if given["model"] and (project := project_naming(given["model"], given["project"])):
            given |= _from_project(ctx, project, given)
        elif given["project"]:
            warn(UNUSED_PROJECT)
        command(ctx, **given)

    return run


def _from_project(ctx: typer.Context, project: "Project", given: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters that the project fills in, and put its flags and its root in the context."""
    model = project.model(str(given["model"]))
    typed = {name for name in given if is_typed(ctx, name)}
    target = given["target"] if "target" in typed else None
    if target is None and given.get("ray") not in (None, "local") and len(model.targets) > 1:
        raise InputError(f"{model.name} has several targets; name the cluster's with --target")
    runs = not (given.get("dry_run") or given.get("compile_only"))
    options = project.options(model.name, target=target, compiler_flags=ctx.obj, runs=runs)
    ctx.obj, ctx.meta["root"] = options.compiler_flags, options.root
    stated = {name: getattr(options, name) for name in given.keys() & _SAME_NAMES}
    # One way to name the calls on the command line replaces the project's other way.
    if "calls" in typed:
        stated |= {"function": None, "inputs": ()}
    elif typed & {"function", "inputs"}:
        stated["calls"] = ()
    stated["budget"] = options.budget_s and f"{options.budget_s:f}"
    if ctx.info_name == "bench" and "specs" not in typed and "vmfbs" in typed:
        stated["specs"] = ()
    elif ctx.info_name == "bench" and "specs" not in typed:
        stated["specs"] = project.contestants(model.name, options.target)
        if not stated["specs"]:
            warn(f"there is no {options.output} yet, so only the untuned model is timed")
    if ctx.info_name in ("tune", "export") and runs and "output" not in typed:
        model.output(options.target).parent.mkdir(parents=True, exist_ok=True)
    where = "" if options.target == "auto" else f", for {options.target}"
    tell(printable(f"{project.file}: {model.name} is {model.file}{where}"))
    filled = {name: value for name, value in stated.items() if name in given.keys() - typed}
    return filled | {"model": model.file, "target": options.target}
