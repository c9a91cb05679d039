"""Check each model of a project, for each of its targets, with its own specs and flags."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from specmgr.commands.check import CheckCase, check_cases, implied_targets, target_names
from specmgr.commands.project import Project, ProjectModel
from specmgr.commands.release_check import require_working_release
from specmgr.core.files import Source, StrPath
from specmgr.core.records import Flags
from specmgr.iree.flags import expanded_flags, named_target, with_flags
from specmgr.model.open import open_model
from specmgr.specs.build import Build, flags_file_findings, unpack_flags_files
from specmgr.specs.lint.results import IDLE_CODES, CheckResult, RuleMatches, merged
from specmgr.specs.spec import Finding


class _SpecSet(NamedTuple):
    """Specs that are linked together, and the flags that they are used under."""

    sources: Sequence[Source]
    flags: Flags
    shared: bool
    """Whether they may also hold rules for the project's other targets."""


def check_project(
    project: Project,
    names: Sequence[str] = (),
    *,
    specs: Sequence[StrPath] = (),
    targets: Sequence[str] = (),
    compiler_flags: Sequence[str] = (),
    trust: bool = False,
) -> CheckResult:
    """Check the named models, or all. What `tune` wrote and the specs that it starts from are each checked alone.

    `specs` take the place of both. `targets` take the place of a named model's own. With no names, a target that
    some models list is checked only on those, and on the models that list none.
    """
    require_working_release()
    given_flags = expanded_flags(compiler_flags)
    if not targets and (named := named_target(given_flags)):
        targets = [named]
    asked = target_names(targets, given_flags)
    listed = list(dict.fromkeys(target for model in project.models.values() for target in model.targets))
    models = [project.model(name) for name in dict.fromkeys(names or project.models)]
    given_specs = unpack_flags_files(specs, compiler_flags) if specs else None
    cases: list[CheckCase] = []
    of_files: list[Finding] = []
    for model in models:
        own = [t for t in asked if names or t in model.targets or t not in listed or not model.targets]
        if asked and not own:
            continue
        source = open_model(model.file, trust=trust)
        for target in own or model.targets or ["auto"]:
            if given_specs:
                builds = [_SpecSet(given_specs[0], model.flags(given_specs[1]), shared=True)]
            else:
                builds = _builds(project, model, target, compiler_flags)
                if file := model.flags_file(target):
                    of_files += flags_file_findings(file)
            if not builds and model.needs_spec:
                of_files.append(_missing_spec(project, model, target))
            # With no target named, each spec is checked for the one in its header, or else for the output's.
            stated = [implied_targets(one.sources, one.flags) if target == "auto" else [] for one in builds]
            for (sources, flags, shared), implied in zip(builds, stated, strict=True):
                chosen = target_names(implied or stated[0] or [target], flags)
                others = list(dict.fromkeys([*listed, *asked, *chosen])) if shared else []
                cases += (CheckCase(sources, source, name, flags, others) for name in chosen)
    result = merged(check_cases(cases))
    excused = _judged_elsewhere(project, models, result) if not specs else set()
    kept = (f for f in result.findings if f.code not in IDLE_CODES or (f.file, f.rule) not in excused)
    return replace(result, findings=(*of_files, *kept))


def _builds(project: Project, model: ProjectModel, target: str, given: Sequence[str]) -> list[_SpecSet]:
    """Return what `tune` wrote for a model and a target, and then the specs that it starts from."""
    builds: list[_SpecSet] = []
    output = model.output(target)
    if path := model.flags_file(target):
        build = Build.load(path, given)
        tuned = replace(
            model, own_flags=with_flags(expanded_flags(model.own_flags, given), build.untuned.naming())
        )
        builds.append(_opened([output] if build.spec else [], tuned.flags(given), shared=False))
    elif output.is_file():
        builds.append(_opened([output], model.flags(given), shared=False))
    if starting := project.specs(model.name, target):
        builds.append(_opened(starting, model.flags(given), shared=True))
    return builds


def _opened(paths: Sequence[Path], flags: Flags, *, shared: bool) -> _SpecSet:
    sources, others = unpack_flags_files(paths, flags, may_be_empty=True)
    return _SpecSet(sources, others, shared)


def _missing_spec(project: Project, model: ProjectModel, target: str) -> Finding:
    where, option = ("", "") if target == "auto" else (f" for {target}", f" --target {target}")
    advice = f"`specmgr tune {model.name}{option}` writes {model.output(target)}"
    message = f"{model.name} has no spec{where}; {advice}, and `specs = []` says that it needs none"
    return Finding("missing-spec", "warning", str(project.file), model.line, None, message)


def _judged_elsewhere(
    project: Project, checked: Sequence[ProjectModel], result: CheckResult
) -> set[tuple[str, str | None]]:
    """Return the rules that are not reported as unused, even if they apply to nothing in this run.

    `tune` copies all the rules that it starts from into its output, and those are judged in their own files. A spec
    may also be there for a model or a target that this run leaves out.
    """
    outputs = {
        str(model.output(target))
        for model in checked
        if model.spec_patterns
        for target in result.targets or model.targets
    }
    unchecked = {
        str(path)
        for model in project.models.values()
        for target in model.targets or ["auto"]
        if model not in checked or target not in (*result.targets, "auto")
        for path in project.specs(model.name, target)
    }

    def is_copy(rule: RuleMatches) -> bool:
        own = ("<tuned>", Path(rule.file).name)
        return rule.file in outputs and rule.origin is not None and Path(rule.origin).name not in own

    return {(rule.file, rule.name) for rule in result.rules if rule.file in unchecked or is_copy(rule)}
