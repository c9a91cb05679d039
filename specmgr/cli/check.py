"""`specmgr check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from specmgr.cli.arguments import (
    UNUSED_PROJECT,
    JsonOption,
    ProjectOption,
    TrustOption,
    VerboseOption,
    project_naming,
)
from specmgr.cli.printing import check_release, print_json, tell, warn
from specmgr.core.errors import InputError, counted, printable

if TYPE_CHECKING:
    from specmgr.specs.lint.results import CheckResult, RuleMatches


def check(
    ctx: typer.Context,
    specs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SPEC|NAME]...",
            help="Specs, - for standard input, or models of the project. With none, the whole project.",
        ),
    ] = None,
    models: Annotated[
        list[Path] | None,
        Option(
            "--model", metavar="MODEL", help="Also match the rules on it, and compile it. May be repeated."
        ),
    ] = None,
    targets: Annotated[
        list[str] | None,
        Option(
            "--target",
            metavar="T",
            help="auto, cpu, or a chip such as gfx942. May be repeated. [default: from the project or the specs]",
        ),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    format: Annotated[
        Literal["text", "github", "sarif"],
        Option(help="Print findings as text, as annotations of GitHub Actions, or as a SARIF log."),
    ] = "text",
    trust: TrustOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Find the ways in which specs would fail silently. Flags after -- go to the compiler."""
    if as_json and format != "text":
        raise InputError(f"--json and --format {format} both print to standard output; choose one")
    check_release()
    from specmgr.specs.lint.results import format_findings

    result = _run(specs or (), models or (), targets or (), ctx.obj, project, trust)
    if format == "text":
        tell(*result.findings)
    else:
        print(format_findings(result.findings, format), end="")
    if as_json:
        print_json(result)
    elif format == "text":
        for rule in result.rules:
            if rule.matches is not None:
                print(printable(f"{rule.file}: @{rule.name} matches {_dispatches(rule, result)}"))
        print(_summary(result))
    else:
        tell(_summary(result))
    if not result.passed(strict=strict):
        raise typer.Exit(1)


def _run(
    specs: Sequence[Path],
    models: Sequence[Path],
    targets: Sequence[str],
    flags: Sequence[str],
    project_file: Path | None,
    trust: bool,
) -> "CheckResult":
    """Check the project if the arguments name its models or are absent, and otherwise only what they name."""
    from specmgr.commands.check import check

    named = {path: found for path in (*specs, *models) if (found := project_naming(path, project_file))}
    if specs and not named:
        if project_file:
            warn(UNUSED_PROJECT)
        return check(specs, models=models, targets=targets, compiler_flags=flags, trust=trust)
    if file := next((path for path in models if path not in named), None):
        advice = "give the specs to check on it"
        if named:
            advice = "name models of the project, or files, but not both"
        raise InputError(printable(f"--model {file} is not a model of the project; {advice}"))
    from specmgr.commands.project.check import check_project
    from specmgr.commands.project.file import find_project, load_project

    if not (project_file := project_file or find_project()):
        raise InputError(
            "there is nothing to check; give the specs to check, or list models and their specs in a specmgr.toml"
        )
    files, names = [path for path in specs if path not in named], list(map(str, named))
    project = load_project(project_file)
    return check_project(project, names, specs=files, targets=targets, compiler_flags=flags, trust=trust)


def _dispatches(rule: "RuleMatches", result: "CheckResult") -> str:
    if len(result.models) < 2 and len(result.targets) < 2:
        return ", ".join(rule.matches or ()) or "no dispatch"
    uses = (f"{', '.join(use.dispatches)} in {use.model} on {use.target}" for use in rule.uses)
    return "; ".join(uses) or "no dispatch"


def _summary(result: "CheckResult") -> str:
    errors = sum(found.severity == "error" for found in result.findings)
    counts = f"{counted(errors, 'error')}, {counted(len(result.findings) - errors, 'warning')}"
    where = f" on {len(result.models)} models" if len(result.models) > 1 else ""
    if result.targets:
        where += f" for {', '.join(result.targets)}"
    elif result.rules:
        where += " with no --target, so against no chip's limits"
    return f"checked {counted(len(result.rules), 'rule')}{where}: {counts}"
