"""Compile a dispatch for the CPU, to have outputs that do not depend on the target's code generator."""

from collections.abc import Sequence
from dataclasses import replace

from specmgr.compiler import Compiler, bytecode, find_ops
from specmgr.errors import CompileError, WorkerError
from specmgr.evaluate.build import build
from specmgr.evaluate.builder import Failure
from specmgr.files import Source
from specmgr.records import DEFAULT, Artifact, Candidate, Dispatch, Op
from specmgr.target import Backend, Target
from specmgr.worker import Worker

_ANY_MODEL = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.negf %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
# Ops that were fused for a GPU may need more than the CPU's usual 32 KiB of stack.
_LARGER_STACK = "--iree-llvmcpu-stack-allocation-limit=131072"


def build_reference(dispatch: Dispatch, backend: Backend, timeout_s: float) -> Artifact | Failure:
    """Where the target is this CPU, the reference is code for a generic one, which gets other tiles."""
    if any("#iree_encoding" in o.type for op in _first_ops(dispatch) for o in op.operands):
        return Failure("compile_error", "its tensors are laid out for this target alone")
    generic = ("--iree-llvmcpu-target-cpu=generic",) if backend == "cpu" else ()
    try:
        with Worker(Compiler, Target.parse("cpu").flags_with((*generic, _LARGER_STACK))) as worker:
            return worker.call(_build, dispatch, timeout_s=timeout_s)
    except CompileError as error:
        return Failure("compile_error", error.first.message[:200])
    except WorkerError as error:
        return Failure("compile_error", " ".join(str(error).split())[:200])


def _first_ops(dispatch: Dispatch) -> Sequence[Op]:
    return dispatch.rewrite.before if dispatch.rewrite else dispatch.ops


def _build(compiler: Compiler, dispatch: Dispatch) -> Artifact:
    """Give the dispatch the device and the target that this compiler gives a model of its own."""
    donor, module = compiler.parse(_ANY_MODEL), compiler.parse(Source("<lowered>", dispatch.module))
    compiler.run(donor, stop="executable-sources")
    for name, attribute in (("util.global", "initial_value"), ("hal.executable.variant", "target")):
        for op in find_ops(module, name):
            op.attributes[attribute] = find_ops(donor, name)[0].attributes[attribute]
    retargeted = replace(dispatch, module=bytecode(module))
    return build(compiler, Candidate(retargeted, DEFAULT), "cpu", "", verify=True)
