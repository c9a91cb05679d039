"""The protocol that every device follows, and loading a vendor's shared library."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from specmgr.core.errors import DeviceError, LibraryError
from specmgr.core.records import DeviceInfo, Kernel, Launch

Bytes = NDArray[np.uint8]
Run = Callable[[], None]
Span = tuple[int, int]
"""Where some memory starts and ends."""

DLPACK_DEVICES = {"cpu": 1, "cuda": 2, "hip": 10}
PIECE_BYTES = 4 << 20
"""The most that is ever copied to or from a device at once, so that host memory stays flat."""


class Device(Protocol):
    """One device with one stream. Memory is named by address. A failed call raises `DeviceError`."""

    info: DeviceInfo

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def fill(self, address: int, size: int, byte: int) -> None:
        """Enqueue a fill."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Enqueue a copy within the device."""

    def write(self, address: int, data: Bytes) -> None:
        """Copy from the host, and wait."""

    def read(self, address: int, size: int, slot: int) -> Bytes:
        """Wait for at most `PIECE_BYTES`. They stay valid until the next read into the same slot, 0 or 1."""

    def load(
        self, code: bytes, kernel: Kernel, launch: Launch, buffers: Sequence[int]
    ) -> AbstractContextManager[Run]:
        """Load the code, and give a function that enqueues one launch of it."""

    def flush_instructions(self) -> None:
        """Enqueue a flush of the instruction caches, where the device has one."""

    def create_event(self) -> Any: ...

    def destroy_event(self, event: Any) -> None: ...

    def record(self, event: Any) -> None: ...

    def elapsed_us(self, start: Any, end: Any) -> float: ...

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Release what the device holds for itself."""


class LoaderError(LibraryError):
    """The dynamic loader found a library, but could not load it."""


def host_bytes(address: int, size: int) -> Bytes:
    """View host memory, without copying it."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def load_library(name: str) -> ctypes.CDLL:
    """Load a vendor's library. Raise `LoaderError` with the loader's reason if it is there, but does not load."""
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        if str(error).startswith(f"{name}: cannot open shared object file: No such file"):
            raise DeviceError(f"{name} was not found") from error
        raise LoaderError(f"{name} does not load: {str(error).removeprefix(f'{name}: ')}") from error


def loaded_files(name: str) -> list[Path]:
    """Return the files of a library that this process has loaded, in any version."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    files = dict.fromkeys(Path(line[line.index("/") :]) for line in lines if "/" in line)
    return [file for file in files if file.name.startswith(name)]
