"""A child process that holds one object, and that can be killed and replaced.

Compilers abort and kernels hang, so both live in workers. `Worker(factory, *args)` builds
`factory(*args)` in the child, and `call(function, *args)` runs `function(that_object, *args)` there.
A worker that has died starts again on the next call.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, NoReturn, Self, TypeVar, TypeVarTuple

import psutil

from specmgr.core.deadline import seconds
from specmgr.core.errors import InputError, WorkerCrashedError, WorkerTimeoutError, printable

_State = TypeVar("_State")
_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")

TIMEOUT_VARIABLE = "SPECMGR_TIMEOUT"
_USUAL_TIMEOUT = "1h"

_POLL_S = 0.2
_START_TIMEOUT_S = 300.0
_LAST_WORDS_BYTES = 1500
# A process that is stuck in a GPU's driver outlives even SIGKILL, so it is left behind after this long.
_DEATH_TIMEOUT_S = 5.0

# Unlike multiprocessing's spawn, this does not import the user's main script again.
# SLURM and systemd signal every process of a job, but only the driver decides what to finish.
_BOOTSTRAP = (
    "import signal as s, sys; [s.signal(n, s.SIG_IGN) for n in (s.SIGINT, s.SIGTERM, s.SIGHUP)]; "
    "sys.path[:] = sys.argv[3:]; from specmgr.core.worker import serve; serve(*sys.argv[1:3])"
)


class Worker(Generic[_State]):
    """Runs functions in a child process. One thread may call it at a time, and any may `kill` or `close` it."""

    def __init__(
        self,
        factory: Callable[[*_Args], _State],
        *args: *_Args,
        memory_limit_bytes: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._environment = dict(environment or {})
        self._setup = (factory, args)
        self._memory_limit_bytes = memory_limit_bytes
        self._child: _Child | None = None
        self._closed = False
        self._paused = False
        self.timeout_s = usual_timeout_s()
        """The limit for a call that states none."""
        self.last_call_s = 0.0
        """How long the latest call took, without start-up and pauses."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Launch the child if there is none, without waiting for it."""
        self._running_child()

    def call(
        self, function: Callable[[_State, *_Args], _Result], *args: *_Args, timeout_s: float | None = None
    ) -> _Result:
        """Run `function` in the child and return its result, or raise what it raised.

        No call waits for ever. Start-up does not count against `timeout_s`, which defaults to the worker's.
        """
        limit_s = self.timeout_s if timeout_s is None else timeout_s
        child = self._running_child()
        try:
            if not child.ready:
                child.receive(_START_TIMEOUT_S, None)
                child.ready = True
            child.send((function, args))
            result: _Result = child.receive(limit_s, self._memory_limit_bytes)
        except WorkerTimeoutError as error:
            if timeout_s is None and limit_s == usual_timeout_s():
                raise WorkerTimeoutError(
                    f"{error}; if it only needs longer, set {TIMEOUT_VARIABLE}, as to 3h"
                ) from None
            raise
        finally:
            self.last_call_s = child.clock() - child.asked
            if child.waiting or not child.ready:
                self.kill()
        return result

    def memory_bytes(self) -> int:
        child = self._child
        return child.memory_bytes() if child else 0

    def pause(self, paused: bool) -> None:
        """Stop the child where it is, or let it go on. Time limits stand still meanwhile."""
        self._paused = paused
        if child := self._child:
            child.pause(paused)

    def kill(self) -> None:
        """End the child now. The next call starts another."""
        child, self._child = self._child, None
        if child:
            child.kill()

    def close(self) -> None:
        """End the child for good."""
        self._closed = True
        self.kill()

    def _running_child(self) -> "_Child":
        child = self._child
        if child is None and not self._closed:
            child = self._child = _Child(self._environment)
            child.send(self._setup)
            if self._paused:
                child.pause(True)
        if child is None or self._closed:
            self.kill()
            raise WorkerCrashedError("the worker was stopped")
        return child


def usual_timeout_s() -> float:
    """Return how long a call may take where nothing is known of how long it should, as for a model's first compile."""
    if (limit_s := seconds(TIMEOUT_VARIABLE, os.environ.get(TIMEOUT_VARIABLE) or _USUAL_TIMEOUT)) <= 0:
        raise InputError(f"{TIMEOUT_VARIABLE} must be above 0; write it like 90s, 5m or 1h30m")
    return limit_s


@contextlib.contextmanager
def compiling(files: Iterable[str]) -> Iterator[None]:
    """Name the files that a compiler was at work on, if it runs out of time."""
    try:
        yield
    except WorkerTimeoutError as error:
        raise WorkerTimeoutError(printable(f"IREE's compiler hung on {', '.join(files)}: {error}")) from error


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Do the work in a thread which, unlike an executor's, does not hold up an interrupted program's exit."""
    future = Future[_Result]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Child:
    """One process of a worker, and the pipe to it."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.ready = False
        self.waiting = False
        self._connection, far_end = Pipe()
        far_lifeline, self._lifeline = Pipe(duplex=False)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the child)
        descriptors = (far_end.fileno(), far_lifeline.fileno())
        with far_end, far_lifeline:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, descriptors), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
                process_group=0,  # So its own children are paused and killed with it.
            )
        self._log_start = 0
        self.clock, self.asked = _clock_from(0.0), 0.0

    def send(self, message: object) -> None:
        self.waiting = True
        if self.ready:
            self._log_start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(ConnectionError):  # `receive` finds out why the child is gone.
            self._connection.send(message)

    def receive(self, timeout_s: float, memory_limit_bytes: int | None) -> Any:
        self.asked = self.clock()
        while not self._connection.poll(min(_POLL_S, timeout_s)):
            if self.clock() - self.asked >= timeout_s:
                raise WorkerTimeoutError(f"no answer after {timeout_s:g} s")
            if memory_limit_bytes is not None and self.memory_bytes() > memory_limit_bytes:
                raise WorkerCrashedError(f"stopped for using over {memory_limit_bytes >> 20} MiB of memory")
        try:
            succeeded, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerCrashedError(self._cause_of_death()) from None
        self.waiting = False
        if not succeeded:
            raise value
        return value

    def memory_bytes(self) -> int:
        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.NoSuchProcess:
            return 0

    def pause(self, paused: bool) -> None:
        self._signal(signal.SIGSTOP if paused else signal.SIGCONT)
        now = self.clock()
        self.clock = (lambda: now) if paused else _clock_from(now)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._exit_code()

    def _exit_code(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_DEATH_TIMEOUT_S)
        return None

    def _signal(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _cause_of_death(self) -> str:
        if (code := self._exit_code()) is None:
            return "it closed its pipe, but did not end"
        ending = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        end = os.fstat(self._log.fileno()).st_size
        start = max(self._log_start, end - _LAST_WORDS_BYTES)
        last_words = os.pread(self._log.fileno(), end - start, start).decode(errors="replace").strip()
        return f"{ending}: {last_words}" if last_words else ending

    def __del__(self) -> None:
        self._log.close()


def _clock_from(reading: float) -> Callable[[], float]:
    origin = time.monotonic() - reading
    return lambda: time.monotonic() - origin


def serve(descriptor: str, lifeline: str) -> NoReturn:
    """Run the child's main loop."""
    # When the parent dies, even by SIGKILL, the pipe closes and SIGIO ends this process group.
    # No Python code has to run for that, so it also works in the middle of a hung native call.
    fcntl.fcntl(int(lifeline), fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(int(lifeline), fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    state: list[object] = []
    while True:
        try:
            function, args = connection.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        try:
            result = function(*state, *args)
            if not state:
                state, result = [result], None
            connection.send((True, result))
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            connection.send((False, error))


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
