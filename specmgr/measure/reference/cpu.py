"""The reference for MLIR: the whole model, compiled for this machine's CPU with no option and no config."""

from collections.abc import Callable
from typing import Any

from specmgr.core.agreement import Sample, is_matrix, jittered
from specmgr.core.calls import Parameter, Request, Slot
from specmgr.devices.base import Bytes
from specmgr.devices.model_data import indexes_of, read_weights
from specmgr.devices.runtime import Runtime
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import strip_config
from specmgr.iree.ir import state
from specmgr.iree.ir.as_reference import keep_heads_whole, make_reference
from specmgr.iree.ir.mlir import find_ops
from specmgr.measure.reference.job import NoReferenceError, ReferenceJob
from specmgr.model.open import parse_model


class CpuModel:
    """A `ReferenceModel` in IREE's runtime."""

    def __init__(self, vmfb: bytes, weights: dict[Parameter, Bytes]) -> None:
        self._runtime, self._vmfb = Runtime("cpu", 0), vmfb
        self._load(weights)

    def run(self, request: Request) -> dict[Slot, Sample]:
        return {slot: output.sample() for slot, output in self._runtime.outputs(self._model, request).items()}

    def jitter(self, roundoff: float) -> None:
        matrices = {one: data for one, data in self._weights.items() if is_matrix(one.shape)}
        self._load(
            self._weights | {one: jittered(data, one.element, roundoff) for one, data in matrices.items()}
        )

    def _load(self, weights: dict[Parameter, Bytes]) -> None:
        self._weights = weights
        self._runtime.provide_weights(indexes_of(weights))
        self._model = self._runtime.load(self._vmfb)


def loader(compiler: Compiler, job: ReferenceJob) -> Callable[[int], CpuModel]:
    vmfb = compiled(compiler, parse_model(compiler, job.source), as_reference=True)
    return lambda tameness: CpuModel(vmfb, read_weights(job.parameters, job.parameter_files, tameness))


def compiled(compiler: Compiler, module: Any, as_reference: bool = False) -> bytes:
    if find_ops(module, "hal.executable", "hal.executable.source"):
        raise NoReferenceError("it has code for another device")
    strip_config(module)
    compiler.run(module, stop="abi")
    if as_reference:
        make_reference(compiler, module)
    defined = state.lower_to_flow(compiler, module)
    state.lower_from_flow(compiler, module, defined)
    keep_heads_whole(module)
    compiler.run(module, "executable-sources", verify=False)
    return compiler.vmfb(module)
