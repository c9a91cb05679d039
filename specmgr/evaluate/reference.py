"""Compute a dispatch's outputs on the CPU, where they do not depend on the target's code generator."""

import contextlib
import queue
from dataclasses import replace

from specmgr.compiler import Compiler, bytecode, find_ops
from specmgr.devices import open_device
from specmgr.errors import CompileError, DeviceError, WorkerError
from specmgr.evaluate.build import build
from specmgr.evaluate.workload import Reference, Workload
from specmgr.files import Source
from specmgr.records import DEFAULT, Candidate, Dispatch
from specmgr.target import Backend, Target
from specmgr.worker import Worker

_ANY_MODEL = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.negf %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
# Ops that were fused for a GPU may need more than the CPU's usual 32 KiB of stack.
_LARGER_STACK = "--iree-llvmcpu-stack-allocation-limit=131072"


class References:
    """A pool of CPU compilers that any thread may ask. None starts until it is needed."""

    def __init__(self, backend: Backend, count: int, timeout_s: float) -> None:
        # Where the target is this CPU, the reference is code for a generic one, which gets other tiles.
        generic = ("--iree-llvmcpu-target-cpu=generic",) if backend == "cpu" else ()
        flags = Target.parse("cpu").flags_with((*generic, _LARGER_STACK, "--mlir-disable-threading"))
        self._timeout_s = timeout_s
        self._workers = [Worker(Compiler, flags) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker[Compiler]] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def compute(self, dispatch: Dispatch) -> Reference | str:
        """Return the outputs of its first launch, or why there are none."""
        ops = dispatch.rewrite.before if dispatch.rewrite else dispatch.ops
        if any("#iree_encoding" in o.type or o.tile_bytes for op in ops for o in op.operands):
            return "its tensors are laid out for this target alone"
        worker = self._idle.get()
        try:
            return worker.call(_compute, dispatch, timeout_s=self._timeout_s)
        except CompileError as error:
            return error.first.message[:200]
        except (DeviceError, WorkerError) as error:
            return " ".join(str(error).split())[:200]
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _compute(compiler: Compiler, dispatch: Dispatch) -> Reference:
    artifact = build(compiler, Candidate(_retargeted(compiler, dispatch), DEFAULT), "cpu", "", verify=False)
    with (
        contextlib.closing(open_device("cpu", 0, flushes=False)) as device,
        contextlib.closing(Workload(device, dispatch)) as workload,
        workload.load(artifact) as run,
    ):
        workload.fill_inputs()
        workload.reset_outputs()
        run()
        workload.expect(run)
        return workload.as_reference()


def _retargeted(compiler: Compiler, dispatch: Dispatch) -> Dispatch:
    """Give the dispatch the device and the target that this compiler gives a model of its own."""
    donor, module = compiler.parse(_ANY_MODEL), compiler.parse(Source("<lowered>", dispatch.module))
    compiler.run(donor, stop="executable-sources")
    for name, attribute in (("util.global", "initial_value"), ("hal.executable.variant", "target")):
        for op in find_ops(module, name):
            op.attributes[attribute] = find_ops(donor, name)[0].attributes[attribute]
    return replace(dispatch, module=bytecode(module))
