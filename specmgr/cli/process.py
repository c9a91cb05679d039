"""Handle signals and closed output streams, so that a command does not lose its work to them."""

import errno
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from specmgr.core.errors import SpecmgrError

# These come from a scheduler, a CI job or a terminal that has closed, and a kill may follow them.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class Interruption:
    """Turns signals into the events that end a search early.

    Any signal quits at once until `has_work` returns True. After that, only a second Ctrl-C does.
    """

    def __init__(self, has_work: Callable[[], bool] = lambda: False) -> None:
        self.stop, self.hurry = threading.Event(), threading.Event()
        self.exit_code = 0
        self._has_work = has_work

    def listen(self) -> None:
        for number in (signal.SIGINT, *_ENDING_SIGNALS):
            # A signal that the parent ignores, as nohup does SIGHUP, stays ignored.
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        self.exit_code = 128 + number
        if not self._has_work() or (number == signal.SIGINT and self.stop.is_set()):
            sys.exit(self.exit_code)
        self.stop.set()
        if number in _ENDING_SIGNALS:
            self.hurry.set()


def survive_closed_streams() -> None:
    """Drop what is printed once nobody reads it, so that a command still writes its files."""
    sys.stdout, sys.stderr = _forgiving(sys.stdout), _forgiving(sys.stderr)


class _ForgivingFile(io.FileIO):
    """A standard stream that ignores a pipe with no reader, and a terminal that has hung up.

    Any other error is raised only once, since Python flushes the stream again as it exits.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._label = "standard error" if descriptor == 2 else "standard output"
        self._ignored = {errno.EPIPE, errno.EIO} if self.isatty() else {errno.EPIPE}

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in self._ignored:
                self._ignored.add(error.errno or 0)
                raise SpecmgrError(f"cannot write to {self._label}: {error.strerror}") from error
            return len(data)


def _forgiving(stream: TextIO | None) -> TextIO:
    if stream is None:  # It was closed from the start.
        return io.TextIOWrapper(io.FileIO(os.devnull, "w"), errors="replace")
    buffer = io.BufferedWriter(_ForgivingFile(stream.fileno()))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)
