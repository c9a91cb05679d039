"""Let a model's name in the project file stand for its path and its options."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from specmgr.cli.printing import check_release, tell, warn
from specmgr.errors import InputError, printable

if TYPE_CHECKING:
    from specmgr.project.named_models import Project

ProjectOption = Annotated[
    Path | None,
    Option("--project", metavar="FILE", help="The project file. [default: the nearest specmgr.toml]"),
]

_SAME_NAMES = {"function", "inputs", "sizes", "parameters", "output", "specs", "pipeline"}
"""The fields of `Options` that the project sets, and whose command-line parameters have the same names."""


def project_naming(argument: Path, file: Path | None) -> "Project | None":
    """Return the project in which an argument is a model's name, or None if it is a path. A file wins over a name."""
    name = str(argument)
    if name == "-" or os.sep in name or argument.is_file():
        return None
    check_release()
    from specmgr.project.project_file import find_project, load_project

    if not (file := file or find_project()):
        return None
    project = load_project(file)
    if name not in project.models and (argument.suffix or argument.exists()):
        return None
    project.model(name)  # A misspelt name gets a suggestion.
    return project


def takes_names(command: Callable[..., None]) -> Callable[..., None]:
    """Give `tune`, `bench` or `db export` the project's value for each option that the command line leaves out."""

    @functools.wraps(command)
    def run(ctx: typer.Context, **given: Any) -> None:
        if given["model"] and (project := project_naming(given["model"], given["project"])):
            given |= _from_project(ctx, project, given)
        elif given["project"]:
            warn(["--project has no effect, since no model of it is named"])
        command(ctx, **given)

    return run


def _from_project(ctx: typer.Context, project: "Project", given: dict[str, Any]) -> dict[str, Any]:
    model = project.model(str(given["model"]))
    sources = {name: ctx.get_parameter_source(name) for name in given}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    target = given["target"] if "target" in typed else None
    if target is None and given.get("ray") not in (None, "local") and len(model.targets) > 1:
        raise InputError(f"{model.name} has several targets; name the cluster's with --target")
    runs = not (given.get("dry_run") or given.get("compile_only"))
    options = project.options(model.name, target=target, compiler_flags=ctx.obj, runs=runs)
    ctx.obj = options.compiler_flags
    stated = {name: getattr(options, name) for name in given.keys() & _SAME_NAMES}
    stated["budget"] = options.budget_s and f"{options.budget_s:f}"
    if ctx.info_name == "bench" and "specs" not in typed:
        stated["specs"] = project.contestants(model.name, options.target)
        if not stated["specs"]:
            warn([f"there is no {options.output} yet, so only the untuned model is timed"])
    if ctx.info_name in ("tune", "export") and runs and "output" not in typed:
        model.output(options.target).parent.mkdir(parents=True, exist_ok=True)
    where = "" if options.target == "auto" else f", for {options.target}"
    tell(printable(f"{project.file}: {model.name} is {model.file}{where}"))
    filled = {name: value for name, value in stated.items() if name in given.keys() - typed}
    return filled | {"model": model.file, "target": options.target}
