"""Compute a model's outputs with something other than the build that is being checked, in the background.

A PyTorch model runs in PyTorch, an ONNX model in ONNX Runtime, and MLIR for a GPU as IREE compiles it for the CPU.
"""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TypeAlias

import psutil

from specmgr.core.agreement import roundoff
from specmgr.core.errors import CompileError, SpecmgrError
from specmgr.core.files import Source
from specmgr.core.records import Backend, Flags
from specmgr.core.worker import Worker, in_background
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import named_values, spelled
from specmgr.measure.protocols import ParameterKeys
from specmgr.measure.records import ModelOutputs, Weakness
from specmgr.measure.reference.cache import CachedOutputs
from specmgr.measure.reference.dispatches import cpu_flags
from specmgr.measure.reference.job import NoReferenceError, ReferenceJob, compute
from specmgr.model.extract import Lowering
from specmgr.model.importers import ImportedModel, brief
from specmgr.results import REFERENCE_WORDS, ReferenceName

_log = logging.getLogger(__name__)

Computed: TypeAlias = Future[ModelOutputs | Weakness]
"""It raises `NoReferenceError` if the reference cannot run the model."""

_FRAMEWORKS: dict[str, ReferenceName] = {"torch": "pytorch", "onnx": "onnxruntime"}
# These flags say what a model means. Any other could be the cause of a fault, so the reference does without it.
_READING_FLAGS = ("--iree-input-", "--iree-parameter-import")
_TIMEOUT_S = 1800.0
# Otherwise ONNX Runtime reports on each model to its makers. Its function for this misses the first events.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


def reference_names(source: Source, backend: Backend) -> list[ReferenceName]:
    """Return the references that a model has, the most independent first."""
    framework = [_FRAMEWORKS[source.front_end]] if isinstance(source, ImportedModel) else []
    return framework if backend == "cpu" else [*framework, "cpu"]


class References:
    """Starts the references of one model, each in a worker that ends with its job."""

    def __init__(self, source: Source, backend: Backend, flags: Flags, files: ParameterKeys) -> None:
        self._source, self._files = source, tuple(files)
        self._flags = spelled(pair for pair in named_values(flags) if pair[0].startswith(_READING_FLAGS))
        self._workers: list[Worker[Compiler]] = []
        self.names = reference_names(source, backend)

    def start(self, name: ReferenceName, lowering: Lowering) -> Computed:
        job, worker = self._job(lowering), self._worker()

        def work() -> ModelOutputs | Weakness:
            cached = CachedOutputs(name, job)
            if outputs := cached.read():
                return outputs
            try:
                with worker:
                    found = worker.call(_compute, name, job, timeout_s=_TIMEOUT_S)
            except SpecmgrError as error:
                reason = error.first.message if isinstance(error, CompileError) else error
                raise NoReferenceError(
                    f"{REFERENCE_WORDS[name]} cannot run the model: {brief(reason)}"
                ) from error
            _log.info("the reference took %.1f s", worker.last_call_s)
            if isinstance(found, ModelOutputs):
                cached.write(found)
            return found

        return in_background(work)

    def first_wrong_layer(self, lowering: Lowering, tameness: int) -> str | None:
        """Say where IREE's results for an imported model begin to differ from its framework's, if that can be found."""
        try:
            with self._worker() as worker:
                return worker.call(_first_wrong_layer, self._job(lowering), tameness, timeout_s=_TIMEOUT_S)
        except SpecmgrError:
            return None

    def close(self) -> None:
        """Stop whatever is being computed."""
        for worker in self._workers:
            worker.close()

    def _worker(self) -> Worker[Compiler]:
        room = psutil.virtual_memory().available // 2
        worker = Worker(Compiler, cpu_flags(self._flags), memory_limit_bytes=room, environment=_NO_TELEMETRY)
        self._workers.append(worker)
        return worker

    def _job(self, lowering: Lowering) -> ReferenceJob:
        return ReferenceJob(
            source=self._source,
            flags=self._flags,
            requests=lowering.requests,
            other_requests=lowering.other_requests,
            parameters=lowering.parameters,
            parameter_files=self._files,
            roundoff=roundoff(lowering.dispatches),
        )


def _compute(compiler: Compiler, name: ReferenceName, job: ReferenceJob) -> ModelOutputs | Weakness:
    with _any_error():
        from specmgr.measure.reference import cpu, frameworks

        return compute(name, (cpu if name == "cpu" else frameworks).loader(compiler, job), job)


def _first_wrong_layer(compiler: Compiler, job: ReferenceJob, tameness: int) -> str | None:
    with _any_error():
        from specmgr.measure.reference.frameworks import first_wrong_layer

        return first_wrong_layer(compiler, job, tameness)


@contextlib.contextmanager
def _any_error() -> Iterator[None]:
    """The frameworks raise all kinds of error, and some cannot be sent to another process."""
    try:
        yield
    except SpecmgrError:
        raise
    except Exception as error:
        raise NoReferenceError(brief(error)) from error
