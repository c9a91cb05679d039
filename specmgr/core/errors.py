"""Errors and diagnostics that are shown to users as they are, with no traceback."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "remark", "note"]


@dataclass(frozen=True)
class Diagnostic:
    """A message about a place in a file. A line of 0 means the file as a whole."""

    severity: Severity
    message: str
    file: str = ""
    line: int = 0
    column: int = 0
    layer: str = ""
    """The model's name for the op: an ONNX node, or the path of a PyTorch module."""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        layer = f"in the layer {self.layer}: " if self.layer else ""
        return f"{place}{': ' if place else ''}{self.severity}: {layer}{self.message}"


class SpecmgrError(Exception):
    """A run failed. The message says what is wrong, where, and what to do."""

    exit_code = 1


class InputError(SpecmgrError):
    """The input or the options cannot be used."""

    exit_code = 2


class LoweringError(InputError):
    """IREE cannot split a model into dispatches under some flags. Under others it may."""


class DeviceError(SpecmgrError):
    """A device is absent, or refused a call."""


class LibraryError(DeviceError):
    """A vendor's library is installed, but does not load or is too old."""


class LostError(SpecmgrError):
    """A device or a machine has gone, through no fault of the work that it was given."""


class CompileError(SpecmgrError):
    """IREE's compiler rejected its input."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        errors = [d for d in self.diagnostics if d.severity == "error"]
        self.first = errors[0] if errors else Diagnostic("error", "the compiler failed with no diagnostic")
        # An op that a pass has made may have no location. A later error then names its dispatch.
        placed = next((error for error in errors if error.layer), None)
        if placed and not (self.first.file or self.first.layer):
            self.first = replace(placed, message=self.first.message)
        super().__init__(str(self.first))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.diagnostics,), self.__dict__


class WorkerError(SpecmgrError):
    """A child process ended without answering."""


class WorkerCrashedError(WorkerError):
    """A child process died, or was killed for using too much memory."""


class WorkerTimeoutError(WorkerError):
    """A child process was killed for taking too long."""


class UntestedReleaseWarning(UserWarning):
    """The installed IREE has passed the self-test, but is not a release that specmgr is tested with."""


def printable(value: str) -> str:
    """Escape what would let a user's name or path end a comment or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"


def require_choice(noun: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"there is no {noun} '{value}'; choose from {', '.join(choices)}")
