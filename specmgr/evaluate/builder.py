"""A compile worker as its driver sees it: whatever goes wrong in it costs one trial."""

import socket
import time
from dataclasses import dataclass

import psutil

from specmgr.compiler import Compiler
from specmgr.errors import CompileError, SpecmgrError, WorkerCrashedError, WorkerTimeoutError
from specmgr.evaluate.build import build, warm_up
from specmgr.records import Artifact, Candidate, Status
from specmgr.target import Backend
from specmgr.worker import Worker

# An MLIR context never frees an attribute, and a large kernel leaves the heap large.
_RECYCLE_GROWTH_BYTES = 96 << 20
_LEAST_MEMORY_LIMIT_BYTES = 2 << 30


@dataclass(frozen=True)
class BuildSettings:
    backend: Backend
    flags: tuple[str, ...]
    arch: str
    """The chip that will run the code, which may be newer than the target."""
    timeout_s: float
    memory_limit_bytes: int | None = None
    """By default, a worker gets its core's share of the machine's memory."""


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str
    limit_s: float | None = None


class LocalBuilder:
    def __init__(self, settings: BuildSettings) -> None:
        self.host = socket.gethostname()
        self._settings = settings
        share = max(psutil.virtual_memory().total // psutil.cpu_count(), _LEAST_MEMORY_LIMIT_BYTES)
        flags = (*settings.flags, "--mlir-disable-threading")
        self._worker = Worker(Compiler, flags, memory_limit_bytes=settings.memory_limit_bytes or share)
        self._settled_bytes = 0

    def start(self) -> None:
        self._worker.call(warm_up, self._settings.backend)

    def build(self, candidate: Candidate, final: bool) -> tuple[Artifact | Failure, float]:
        """Also return the seconds that it took.

        What is `final` is verified after every pass, with more time.
        """
        settings = self._settings
        limit_s = settings.timeout_s * (4 if final else 1)
        started = time.monotonic()
        result: Artifact | Failure
        try:
            result = self._worker.call(
                build, candidate, settings.backend, settings.arch, final, timeout_s=limit_s
            )
        except CompileError as error:
            result = Failure("compile_error", error.first.message[:1000])
        except WorkerCrashedError as error:
            result = Failure("compile_error", f"the compiler crashed: {error}")
        except WorkerTimeoutError as error:
            result = Failure("compile_timeout", f"the compiler gave {error}", settings.timeout_s)
        except (SpecmgrError, OSError):
            raise  # A full disk, say, is not the candidate's fault.
        except Exception as error:
            result = Failure("compile_error", f"specmgr cannot read what the compiler made of it: {error!r}")
        elapsed_s = time.monotonic() - started
        used = self._worker.memory_bytes()
        self._settled_bytes = self._settled_bytes or used
        if used > self._settled_bytes + _RECYCLE_GROWTH_BYTES:
            self._worker.kill()
        return result, elapsed_s

    def pause(self, paused: bool) -> None:
        self._worker.pause(paused)

    def abort(self) -> None:
        self._worker.kill()

    def close(self) -> None:
        self._worker.close()
