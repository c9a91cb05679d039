"""Run an imported model in its own framework, and find the layer at which IREE departs from that.

Each front end has a module of its name in this package, whose class `Model` follows `FrameworkModel`.
"""

import importlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from specmgr.core.calls import SCOPE, Call, Parameter
from specmgr.devices.base import Bytes
from specmgr.devices.model_data import parameter_keys, read_weights, with_values
from specmgr.iree.compiler import Compiler
from specmgr.measure.reference.cpu import compiled
from specmgr.measure.reference.job import ReferenceJob, ReferenceModel, run_twice
from specmgr.measure.reference.module import CompiledReference
from specmgr.model.importers import ImportedModel

# The model is compiled once more with so many of its layers' results as outputs.
_MOST_LAYERS = 300


class FrameworkModel(ReferenceModel, Protocol):
    """Is made of an `ImportedModel`, and of the weights that replace its own, by their keys."""

    def layers(self, function: str) -> dict[str, str]:
        """Describe each of a function's ops that gives floats, in order, by the name of its result."""

    def save_returning(self, layers: Sequence[str], call: Call, folder: Path) -> Path:
        """Write a model that takes the inputs of this call, and returns these results."""


def loader(compiler: Compiler, job: ReferenceJob) -> Callable[[int], FrameworkModel]:
    """The model keeps its own weights, but for those that the user has replaced or that have to be made up."""
    imported = job.source
    assert isinstance(imported, ImportedModel)
    keys = parameter_keys(job.parameter_files)
    archived = keys.pop((SCOPE, str(imported.archive)), set())
    own = archived.difference(*(names for (scope, _), names in keys.items() if scope == SCOPE))

    def load(tameness: int) -> FrameworkModel:
        weights = read_weights(job.parameters, job.parameter_files, tameness)
        return _model(imported, {one.key: data for one, data in weights.items() if one.key not in own})

    return load


def first_wrong_layer(compiler: Compiler, job: ReferenceJob, tameness: int) -> str | None:
    """Have the model return the results of its layers, and compare IREE's on the CPU with the framework's."""
    imported, call = job.source, job.requests[0][0]
    assert isinstance(imported, ImportedModel)
    model = loader(compiler, job)(tameness)
    request, layers = (call,), model.layers(call.function)
    step = -(-len(layers) // _MOST_LAYERS) or 1
    names = list(layers)[step - 1 :: step]
    with tempfile.TemporaryDirectory(prefix="specmgr-") as folder:
        path = model.save_returning(names, with_values(call, tameness), Path(folder))
        layered = _model(replace(imported, original=path, trusted=True), {})
        expected = run_twice(layered, replace(job, requests=(request,), other_requests=()), tameness)[request]
        importer = importlib.import_module(f"specmgr.model.importers.{imported.front_end}")
        conversion = importer.convert(compiler, path, True)
    weights = {
        Parameter(SCOPE, key, "", ()): np.frombuffer(data, np.uint8)
        for key, data in conversion.weights.items()
    }
    on_cpu = CompiledReference(compiled(compiler, compiler.parse(conversion.mlir)), weights)
    actual = on_cpu.run((with_values(call, tameness),))
    for name, slot in zip(names, (slot for slot in expected if slot.kind == "result"), strict=True):
        if difference := expected[slot].mismatch(actual[slot], job.roundoff):
            return f"{'at' if step == 1 else 'at or shortly before'} {layers[name]}, where {difference}"
    return None


def _model(imported: ImportedModel, weights: dict[str, Bytes]) -> FrameworkModel:
    model: FrameworkModel = importlib.import_module(f"{__package__}.{imported.front_end}").Model(
        imported, weights
    )
    return model
