"""The reference for MLIR: the whole model, compiled for this machine's CPU with no option and no config."""

from collections.abc import Callable
from typing import Any

from specmgr.devices.model_data import read_weights
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import strip_config
from specmgr.iree.ir import state
from specmgr.iree.ir.as_reference import keep_heads_whole, make_reference
from specmgr.iree.ir.mlir import find_ops
from specmgr.measure.reference.job import NoReferenceError, ReferenceJob
from specmgr.measure.reference.module import CompiledReference
from specmgr.model.open import parse_model


def loader(compiler: Compiler, job: ReferenceJob) -> Callable[[int], CompiledReference]:
    vmfb = compiled(compiler, parse_model(compiler, job.source), as_reference=True)
    return lambda tameness: CompiledReference(
        vmfb, read_weights(job.parameters, job.parameter_files, tameness)
    )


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
