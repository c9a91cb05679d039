"""What HIP and CUDA share: IREE's kernel ABI, and how status codes become errors."""

import ctypes
from collections.abc import Sequence
from typing import Any

from specmgr.devices.base import PIECE_BYTES, Bytes, host_bytes
from specmgr.errors import DeviceError

FLUSH_KERNEL = "specmgr_flush_instructions"


class KernelArguments:
    """Binding pointers in layout order, then 32-bit push constants, as a `kernelParams` array.

    Built once, this makes a launch cost a few microseconds. The bindings' own conversions cost ten
    times that, and pass a buffer's contents in place of its address.
    """

    def __init__(self, buffers: Sequence[int], constants: Sequence[int]) -> None:
        self._values = [*map(ctypes.c_uint64, buffers), *map(ctypes.c_uint32, constants)]
        self._pointers = (ctypes.c_void_p * len(self._values))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


def call(function: Any, *arguments: Any) -> Any:
    """Call hip-python or cuda-bindings, which return `(status, value)` and never raise for a status."""
    status, *values = function(*arguments)
    if status != 0:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None


def staging_slots(address: int) -> Bytes:
    """View pinned host memory as the two slots that reads arrive in."""
    return host_bytes(address, 2 * PIECE_BYTES).reshape(2, PIECE_BYTES)
