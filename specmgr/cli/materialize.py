"""`specmgr materialize`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from specmgr.cli.arguments import ModelArgument, OutputOption, TargetOption, TrustOption, VerboseOption
from specmgr.cli.printing import check_release, tell, write_output
from specmgr.core.errors import InputError, printable
from specmgr.core.files import check_output


def materialize(
    ctx: typer.Context,
    model: ModelArgument,
    specs: Annotated[
        list[Path] | None, Option("--spec", metavar="SPEC", help="A spec. Repeat it; the first match wins.")
    ] = None,
    target: TargetOption = "auto",
    emit: Annotated[
        Literal["configured", "embedded", "vmfb"],
        Option(help="The configured IR, the model with the spec embedded, or the compiled module."),
    ] = "configured",
    output: OutputOption = None,
    iree_remarks: Annotated[
        bool, Option("--iree-remarks", help="Also show IREE's 'Applied transform...' remark.")
    ] = False,
    trust: TrustOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Apply any specs to a model, and say who chose each dispatch's config."""
    check_release()
    from specmgr.core.calls import SCOPE
    from specmgr.materialize import materialize
    from specmgr.model.importers import ImportedModel
    from specmgr.model.importers.keep import keep_import
    from specmgr.model.open import open_model

    specs = specs or []
    if output:
        check_output(output, [model, *specs])
    elif emit == "vmfb" and sys.stdout.isatty():
        raise InputError("a vmfb is binary; name a file with -o")
    source = open_model(model, trust=trust)
    if output and isinstance(source, ImportedModel):
        check_output(output, source.files)
    result = materialize(
        source, specs, target=target, emit=emit, iree_remarks=iree_remarks, compiler_flags=ctx.obj
    )
    if target.lower() == "auto":
        tell(f"target: {result.target}")
    tell(*result.findings, *result.diagnostics, *(choice.remark for choice in result.choices))
    write_output(output, result.output)
    if isinstance(source, ImportedModel) and (archive := source.archive):
        if output and output.is_file():
            archive = keep_import(source, output)[1]
        tell(printable(f"the output loads its weights when it runs: --parameters={SCOPE}={archive}"))
