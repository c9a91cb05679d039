"""The protocol that every device follows."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from specmgr.records import DeviceInfo, Kernel, Launch

Bytes = NDArray[np.uint8]
Run = Callable[[], None]

PIECE_BYTES = 4 << 20
"""The most that is ever copied to or from a device at once, so that host memory stays flat."""


def host_bytes(address: int, size: int) -> Bytes:
    """View host memory, without copying it."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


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
