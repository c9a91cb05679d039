"""Apply specs to a model with IREE's own pipeline, and say who chose each dispatch's config."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import CompileError, Diagnostic, InputError, SpecmgrError
from specmgr.core.files import Source, StrPath
from specmgr.core.worker import compiling
from specmgr.devices import resolve_target
from specmgr.iree.compiler import GENERATED, Compiler
from specmgr.iree.release import REMARK_FLAG
from specmgr.iree.target import Chip, start_compiler
from specmgr.model.importers import ImportedModel
from specmgr.model.open import open_model, parse_model
from specmgr.specs.apply import Choice, configure_with, embedded_specs
from specmgr.specs.build import unpack_flags_files
from specmgr.specs.link import Linker, link_findings
from specmgr.specs.lint.on_model import preprocessing_findings
from specmgr.specs.lint.static import guarded_off, other_options
from specmgr.specs.preprocessing import lower_with
from specmgr.specs.read import read_spec
from specmgr.specs.rule_targets import require_backend
from specmgr.specs.spec import Finding, Stage
from specmgr.tuning.repairs import KnownMiscompiles, Repair, require_none

Emit = Literal["configured", "embedded", "vmfb"]


@dataclass(frozen=True)
class MaterializeResult:
    """The model with the specs applied, and who chose each config."""

    output: bytes
    """MLIR text in UTF-8, or a vmfb."""
    target: str
    choices: tuple[Choice, ...]
    findings: tuple[Finding, ...]
    """Warnings about the specs."""
    diagnostics: tuple[Diagnostic, ...]
    """What IREE said while it configured the dispatches."""
    parameters: str | None = None
    """The archive of an imported model's weights, which the output loads when it runs. It is in specmgr's cache."""


def materialize(
    model: StrPath | Source,
    specs: Sequence[StrPath] = (),
    *,
    target: str = "auto",
    emit: Emit = "configured",
    iree_remarks: bool = False,
    compiler_flags: Sequence[str] = (),
    trust: bool = False,
) -> MaterializeResult:
    """Link the specs and apply them to the model. A flags file may stand in place of a spec, and there may be none.

    A default that is known to give wrong results gets a repair, and any other such config is an error.
    `emit` picks the output: the IR once its dispatches are configured, the model as it was with the spec
    embedded, or the compiled module. `iree_remarks` asks IREE for its own remark on each dispatch.
    """
    require_working_release()
    if emit not in get_args(Emit):
        raise InputError(f"cannot emit '{emit}'; choose from {', '.join(get_args(Emit))}")
    model_source = open_model(model, trust=trust)
    sources, flags = unpack_flags_files(specs, compiler_flags, may_be_empty=True)
    if iree_remarks and REMARK_FLAG not in flags:
        flags += (REMARK_FLAG,)
    chosen = resolve_target(target, flags)
    worker, chip = start_compiler(chosen, flags)
    with worker, compiling([model_source.name]):
        result = worker.call(_materialize, model_source, sources, emit, chosen.name, chip)
    if isinstance(model_source, ImportedModel) and model_source.archive:
        return replace(result, parameters=str(model_source.archive))
    return result


def _materialize(
    compiler: Compiler, model: Source, sources: Sequence[Source], emit: Emit, target: str, chip: Chip
) -> MaterializeResult:
    given = [read_spec(compiler, source) for source in sources]
    for spec in given:
        require_backend(spec, chip, target)
    specs = [spec for spec in given if spec.stage is Stage.TUNING]
    if emit == "embedded" and (others := [spec.stage for spec in given if spec.stage is not Stage.TUNING]):
        advice = f"leave it out, and give it to iree-compile with {others[0].flag}"
        raise InputError(f"a {others[0].noun} cannot be embedded; {advice}")
    effects = lower_with(compiler, module := parse_model(compiler, model), given)
    findings = link_findings(given)
    findings += preprocessing_findings(given, effects)
    findings += other_options(given, compiler.flags)
    findings += (replace(found, severity="warning") for found in guarded_off(compiler, specs, chip))
    try:
        known = KnownMiscompiles(compiler, module, chip)
        specs, repairs = known.with_repairs(specs)
        findings += (_added_repair(model, repair) for repair in repairs)
        choices = tuple(choice for choice, _ in configure_with(compiler, module, specs))
        # With no rule, MLIR warns that the entry point of the linked spec does not consume its argument.
        said = (one for one in compiler.diagnostics if specs or one.file != GENERATED)
        diagnostics = tuple(sorted(said, key=lambda d: (d.file, d.line, d.column)))
        require_none(model, known.among(module, choices))
        if emit == "vmfb":
            compiler.run(module, start="executable-configurations")
    except CompileError as error:
        cause = error if error.first.file or error.first.layer else error.first.message
        advice = "; `specmgr check --model` says whether a rule is at fault, and which" if given else ""
        raise SpecmgrError(f"{cause}\n{model.name} does not compile{advice}") from error
    if emit == "embedded":
        module = parse_model(compiler, model)
        if specs:
            linked = Linker([*specs, *embedded_specs(compiler, module)])
            compiler.embed_spec(module, compiler.parse(linked.text()))
    output = compiler.vmfb(module) if emit == "vmfb" else module.get_asm(binary=True)
    return MaterializeResult(output, target, choices, tuple(findings), diagnostics)


def _added_repair(model: Source, repair: Repair) -> Finding:
    message = f"IREE's own config gives WRONG RESULTS for {repair.rule.note.text}, so the output has a repair"
    return Finding("added-repair", "warning", model.name, 0, repair.rule.name, message)
