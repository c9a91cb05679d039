"""What differs in a run on an imported model: it brings weights and inputs, and its files are handed over too."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from specmgr.core.calls import Argument
from specmgr.core.files import Source
from specmgr.iree.importers import SCOPE
from specmgr.measure.context import TuneContext
from specmgr.model.importers import ImportedModel
from specmgr.model.inputs import read_parameter_files
from specmgr.options import ModelOptions
from specmgr.results import CheckBasis, ImportResult

_AnyOptions = TypeVar("_AnyOptions", bound=ModelOptions)


def with_imported_data(options: _AnyOptions, model: Source) -> _AnyOptions:
    """Add an imported model's weights and example inputs. The user's own come first."""
    if not isinstance(model, ImportedModel):
        return options
    if model.archive and not _has_every_weight(options.parameters, model.archive):
        options = replace(options, parameters=[*options.parameters, f"{SCOPE}={model.archive}"])
    return options if options.inputs else replace(options, inputs=model.inputs)


def _has_every_weight(parameters: Sequence[str], archive: Path) -> bool:
    if not (files := [file for file in read_parameter_files(parameters) if file[0] == SCOPE]):
        return False
    from specmgr.devices.runtime import parameter_keys

    [wanted] = parameter_keys([(SCOPE, str(archive))]).values()
    return not wanted.difference(*parameter_keys(files).values())


def import_result(context: TuneContext, mlir: Path, archive: Path | None, vmfb: str | None) -> ImportResult:
    """`vmfb` is the module that the run wrote, or that its command will."""
    backend, call = context.target.backend, context.compiler.lowering.calls[0]
    inputs = (one.data if one.shape is None else Argument(one.element, one.shape) for one in call.inputs)
    command = [
        *("iree-run-module", f"--module={vmfb}", f"--device={'local-task' if backend == 'cpu' else backend}"),
        *([f"--parameters={SCOPE}={archive}"] if archive else []),
        f"--function={call.function}",
        *(f"--input={one}" for one in inputs),
    ]
    return ImportResult(str(mlir), str(archive) if archive else None, shlex.join(command) if vmfb else None)


def basis_with_kept_archive(context: TuneContext, imported: ImportResult | None) -> CheckBasis:
    """Name the archive as the user has it, or else by the model, and not by its place in the cache."""
    model, basis = context.source, context.basis
    if not isinstance(model, ImportedModel):
        return basis
    names = {str(model.archive): (imported and imported.parameters) or model.name}
    return replace(
        basis, weights_by_file={names.get(file, file): n for file, n in basis.weights_by_file.items()}
    )
