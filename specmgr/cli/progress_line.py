"""What `specmgr tune` shows while it runs."""

import math
import threading
from typing import Self

from rich.status import Status
from rich.text import Text

from specmgr.cli.tables import console
from specmgr.core.errors import printable
from specmgr.results import Progress

_LOG_EVERY_S = 10.0
_PHASES = {
    "reading": "reading the model",
    "choosing": "choosing options",
    "searching": "searching",
    "racing": "racing the finalists",
    "proving": "checking the whole model",
}


class ProgressLine:
    """Shows a run's progress: as one live line on a terminal, and as a line now and then in a log."""

    def __init__(self, limit_s: float, stop: threading.Event) -> None:
        self.phase = ""
        self._limit_s = limit_s
        self._stop = stop
        self._console = console(stderr=True)
        self._status = Status("", console=self._console) if self._console.is_terminal else None
        self._logged_s = 0.0
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def update(self, progress: Progress) -> None:
        if progress.device:
            self._say_once(f"tuning on {progress.device}")
        for warning in progress.warnings:
            self._say_once(f"warning: {warning}")
        if self._stop.is_set():
            self._say_once("interrupted: checking the best so far; Ctrl-C now quits, and keeps the trials")
        line = _PHASES[progress.phase]
        if progress.phase != "reading":
            limit = f" of {self._limit_s:.0f}" if progress.elapsed_s <= self._limit_s < math.inf else ""
            estimate = progress.speedup if progress.phase != "proving" else None
            speedup = f", whole model about {estimate:.1f}x by quick timings" if estimate else ""
            trials = f", {progress.trials} trials" * (progress.phase != "choosing")
            line += f": {progress.elapsed_s:.0f}{limit} s{trials}{speedup}"
        if self._status:
            self._status.update(Text(line))
        elif progress.phase != self.phase or progress.elapsed_s - self._logged_s >= _LOG_EVERY_S:
            self._console.print(line)
            self._logged_s = progress.elapsed_s
        self.phase = progress.phase

    def has_warned(self, warning: str) -> bool:
        return f"warning: {warning}" in self._said

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._console.print(printable(line), soft_wrap=True)
