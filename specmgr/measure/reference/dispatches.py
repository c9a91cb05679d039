"""Compute a dispatch's outputs on the CPU, where they do not depend on the target's code generator."""

import contextlib
import queue
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from specmgr.core.errors import CompileError, DeviceError, WorkerError, one_line
from specmgr.core.records import DEFAULT, Artifact, Backend, Dispatch, Flags
from specmgr.core.worker import Worker
from specmgr.devices import open_device
from specmgr.generators.rules import Candidate
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.as_reference import REFERENCE_STACK, keep_heads_whole, make_reference, use_scalar_windows
from specmgr.iree.ir.executables import retarget
from specmgr.iree.release import GENERIC_CPU_FLAG, ONE_THREAD_FLAG
from specmgr.iree.target import Target
from specmgr.measure.buffers import Buffers
from specmgr.measure.builder import compile_candidate
from specmgr.measure.protocols import ReferenceOf
from specmgr.measure.records import DispatchOutputs


def cpu_flags(added: Flags) -> Flags:
    return Target.parse("cpu").flags_with((*added, REFERENCE_STACK))


@contextlib.contextmanager
def cpu_references(backend: Backend, count: int, timeout_s: float) -> Iterator[ReferenceOf]:
    """Provide a function that any thread may call, with a pool of compilers. None starts until it is needed."""
    # Where the target is this CPU, the reference is code for a generic one, which gets other tiles.
    generic = (GENERIC_CPU_FLAG,) if backend == "cpu" else ()
    flags = cpu_flags((*generic, ONE_THREAD_FLAG))
    idle: queue.LifoQueue[Worker[Compiler]] = queue.LifoQueue()

    def compute(dispatch: Dispatch) -> DispatchOutputs | str:
        """Return the outputs of a dispatch's first launch, or why there are none."""
        ops = dispatch.rewrite.before if dispatch.rewrite else dispatch.ops
        if any(operand.encoded or operand.tile_bytes for op in ops for operand in op.operands):
            return "its tensors are laid out for this target alone"
        worker = idle.get()
        try:
            return worker.call(_compute, dispatch, timeout_s=timeout_s)
        except CompileError as error:
            return error.first.message[:200]
        except (DeviceError, WorkerError) as error:
            return one_line(error)[:200]
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as workers:
        for _ in range(count):
            idle.put(workers.enter_context(Worker(Compiler, flags)))
        yield compute


def cpu_code(compiler: Compiler, dispatch: Dispatch, module: Any) -> Artifact:
    """Compile a dispatch's module, which was made for any target, for the CPU."""

    def compiled() -> Artifact:
        on_cpu = replace(dispatch, module=retarget(compiler, module))
        return compile_candidate(compiler, Candidate(on_cpu, DEFAULT), "cpu", "", verify=False)

    keep_heads_whole(module)
    try:
        return compiled()
    except CompileError:
        if not use_scalar_windows(module):
            raise
        return compiled()


def _compute(compiler: Compiler, dispatch: Dispatch) -> DispatchOutputs:
    module = compiler.parse(dispatch.module)
    make_reference(compiler, module)
    artifact = cpu_code(compiler, dispatch, module)
    with (
        contextlib.closing(open_device("cpu", 0, flushes=False)) as device,
        contextlib.closing(Buffers(device, dispatch)) as buffers,
        buffers.load(artifact) as run,
    ):
        buffers.fill_inputs()
        buffers.reset_outputs()
        run()
        buffers.expect(run)
        return buffers.as_reference()
