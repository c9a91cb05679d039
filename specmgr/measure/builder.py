"""Compile candidates in a child process, so that whatever goes wrong in the compiler costs one trial."""

import socket
from dataclasses import replace

import psutil

from specmgr.core.errors import CompileError, Diagnostic, SpecmgrError, WorkerCrashedError, WorkerTimeoutError
from specmgr.core.files import require_temporary_space
from specmgr.core.records import DEFAULT, Artifact, Backend, Flags
from specmgr.core.worker import Worker
from specmgr.generators import GENERATORS, Generators
from specmgr.generators.rules import Candidate, took_effect
from specmgr.iree.code_objects import cpu_artifact, gpu_artifact
from specmgr.iree.compiler import Compiler, allocator_environment, backend_flags
from specmgr.iree.flags import DEVICE_FLAG, codegen_flags, spelled, with_flags
from specmgr.iree.ir.executables import launched_export, launched_function
from specmgr.iree.ir.mlir import symbol_name
from specmgr.iree.ir.specializations import keep_only_kernel
from specmgr.iree.ptx import find_ptxas
from specmgr.iree.quirks.unrolling import refuse_endless_unrolling
from specmgr.iree.release import ONE_THREAD_FLAG
from specmgr.measure.protocols import BuildSettings, Built
from specmgr.measure.records import Failure
from specmgr.specs.apply import apply_spec

# An MLIR context never frees an attribute, and a large kernel leaves the heap large.
_RECYCLE_GROWTH_BYTES = 96 << 20
_LEAST_MEMORY_LIMIT_BYTES = 2 << 30
# A builder keeps the worker for the run's own flags, and those for the latest others.
_MOST_WORKERS = 3


class LocalBuilder:
    """A `Builder` on this machine. A process takes flags only once, so other codegen flags need another worker."""

    def __init__(self, settings: BuildSettings) -> None:
        self.host = socket.gethostname()
        self._settings = settings
        self._workers: dict[Flags, Worker[Compiler]] = {}
        self._settled_bytes: dict[str, int] = {}
        """A worker's memory after the first candidate of each generator, which may load a large library."""
        self._paused = self._closed = False

    def start(self) -> None:
        self._worker(()).call(_warm_up, self._settings.backend)

    def build(self, candidate: Candidate, final: bool) -> tuple[Built, float]:
        settings, dispatch = self._settings, candidate.dispatch
        # A dispatch's module names its own device, so that flag calls for no other worker.
        added = spelled(pair for pair in codegen_flags(dispatch.flags) if pair[0] != DEVICE_FLAG)
        worker = self._worker(added, dispatch.module)
        limit_s = settings.timeout_s * (4 if final else 1)
        result: Built
        try:
            arguments = (candidate, settings.backend, settings.arch, final, settings.generators)
            result = worker.call(compile_candidate, *arguments, timeout_s=limit_s)
        except CompileError as error:
            result = Failure("compile_error", error.first.message[:1000])
        except WorkerCrashedError as error:
            result = Failure("compile_error", f"the compiler crashed: {error}", transient=True)
        except WorkerTimeoutError as error:
            result = Failure(
                "compile_timeout", f"the compiler gave {error}", settings.timeout_s, transient=True
            )
        except (SpecmgrError, OSError):
            raise  # A full disk, say, is not the candidate's fault.
        except Exception as error:
            result = Failure(
                "compile_error",
                f"specmgr cannot read what the compiler made of it: {error!r}",
                transient=True,
            )
        if isinstance(result, Failure):
            require_temporary_space()
        elapsed_s, used = worker.last_call_s, worker.memory_bytes()
        if used:
            self._settled_bytes.setdefault(candidate.config.generator, used)
        if used > max(self._settled_bytes.values(), default=0) + _RECYCLE_GROWTH_BYTES:
            worker.kill()
        return result, elapsed_s

    def pause(self, paused: bool) -> None:
        self._paused = paused
        for worker in list(self._workers.values()):
            worker.pause(paused)

    def abort(self) -> None:
        for worker in list(self._workers.values()):
            worker.kill()

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers.values()):
            worker.close()

    def _worker(self, added: Flags, module: bytes = b"") -> Worker[Compiler]:
        flags = (*with_flags(self._settings.flags, added), *backend_flags(module), ONE_THREAD_FLAG)
        if flags not in self._workers:
            if len(self._workers) == _MOST_WORKERS:
                _, oldest_other, *_ = self._workers
                self._workers.pop(oldest_other).close()
            share = max(psutil.virtual_memory().total // psutil.cpu_count(), _LEAST_MEMORY_LIMIT_BYTES)
            limit = self._settings.memory_limit_bytes or share
            worker = Worker(Compiler, flags, memory_limit_bytes=limit, environment=allocator_environment())
            self._workers[flags] = worker
            worker.pause(self._paused)
            if self._closed:
                worker.close()
        return self._workers[flags]


def compile_candidate(
    compiler: Compiler,
    candidate: Candidate,
    backend: Backend,
    arch: str,
    verify: bool,
    generators: Generators = GENERATORS,
) -> Artifact:
    """Compile one dispatch. Its config arrives as a user's would: as a spec, through IREE's own pipeline."""
    dispatch = candidate.dispatch
    module = apply_spec(compiler, dispatch.module, candidate.spec(generators), verify)
    if dispatch.export:
        # The CPU's reference may have fewer kernels, since some targets specialize by themselves.
        dispatch = replace(
            dispatch, name=symbol_name(launched_export(module, dispatch.export, dispatch.workload))
        )
        keep_only_kernel(module, dispatch.export, dispatch.name)
    function = launched_function(module, dispatch.name, dispatch.workload)
    if candidate.config != DEFAULT and not took_effect(function, candidate.config, generators):
        raise CompileError([Diagnostic("error", "its rule did not take effect")])
    if backend == "cpu":
        return cpu_artifact(compiler, module, dispatch, verify)
    refuse_endless_unrolling(dispatch, function)
    return gpu_artifact(compiler, module, dispatch, backend, arch, verify)


def _warm_up(compiler: Compiler, backend: Backend) -> None:
    """Load what the first candidate would otherwise wait for, while the driver reads the model.

    The earlier phases would load the front ends' dialects, which slow every later canonicalizer down.
    """
    compiler.run(compiler.parse("module {}"), "executable-sources", "hal")
    if backend == "cuda":
        find_ptxas()
