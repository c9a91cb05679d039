"""What HIP and CUDA share: their calls, IREE's kernel ABI, and how status codes become errors."""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from specmgr.core.errors import DeviceError
from specmgr.core.records import DeviceInfo, Kernel, Launch
from specmgr.devices.base import PIECE_BYTES, Bytes, Run, host_bytes

FLUSH_KERNEL = "specmgr_flush_instructions"

# An integrated GPU leaves the rest of the host's memory to the compilers and the system.
_HOST_MEMORY_SHARE = 0.75


def call(function: Any, *arguments: Any) -> Any:
    """Call hip-python or cuda-bindings, which return `(status, value)` and never raise for a status."""
    status, *values = function(*arguments)
    if status != 0:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None


def staging_slots(address: int) -> Bytes:
    """View pinned host memory as the two slots that reads arrive in."""
    return host_bytes(address, 2 * PIECE_BYTES).reshape(2, PIECE_BYTES)


def usable_memory(reported_bytes: int, integrated: bool) -> int:
    """Return how much of a GPU's memory may be filled. An integrated one may report nearly all of the host's.

    If it reports more than the host has, the firmware has set that memory aside, and it is all the GPU's.
    """
    host_total = psutil.virtual_memory().total
    shared = integrated and reported_bytes <= host_total
    return min(reported_bytes, int(_HOST_MEMORY_SHARE * host_total)) if shared else reported_bytes


class GpuDevice:
    """The part of a `Device` that is the same for CUDA and HIP, whose functions differ by little but a prefix."""

    info: DeviceInfo
    _stream: Any
    _slots: Bytes

    def _function(self, name: str) -> Any:
        """Return the vendor's function, given its name in CUDA's driver API without the prefix."""
        raise NotImplementedError

    def _prepare(self, function: Any, kernel: Kernel) -> None:
        """Do what the vendor needs before a kernel's first launch."""

    def allocate(self, size: int) -> int:
        return int(call(self._function("MemAlloc"), size))

    def free(self, address: int) -> None:
        self._function("MemFree")(address)

    def fill(self, address: int, size: int, byte: int) -> None:
        call(self._function("MemsetD8Async"), address, byte, size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        call(self._function("MemcpyDtoDAsync"), destination, source, size, self._stream)

    def write(self, address: int, data: Bytes) -> None:
        call(self._function("MemcpyHtoDAsync"), address, data.ctypes.data, data.size, self._stream)
        self.synchronize()

    def read(self, address: int, size: int, slot: int) -> Bytes:
        piece: Bytes = self._slots[slot, :size]
        call(self._function("MemcpyDtoHAsync"), piece.ctypes.data, address, size, self._stream)
        self.synchronize()
        return piece

    @contextlib.contextmanager
    def load(self, code: bytes, kernel: Kernel, launch: Launch, buffers: Sequence[int]) -> Iterator[Run]:
        def explained(error: DeviceError) -> DeviceError:
            # Limits are checked only after a failure, since HIP launches a grid of 65,536 where it reports 65,535.
            limit = _exceeded_limit(self.info, kernel)
            return DeviceError(f"{error}: {limit}" if limit else str(error))

        def run() -> None:
            try:
                call(enqueue, *geometry, arguments.address, 0)
            except DeviceError as error:
                raise explained(error) from error

        module = call(self._function("ModuleLoadData"), code)
        try:
            function = call(self._function("ModuleGetFunction"), module, kernel.entry.encode())
            try:
                self._prepare(function, kernel)
            except DeviceError as error:
                raise explained(error) from error
            arguments, enqueue = KernelArguments(buffers, launch.constants), self._function("LaunchKernel")
            geometry = (function, *kernel.grid, *kernel.block, kernel.dynamic_shared_bytes, self._stream)
            yield run
        finally:
            self._function("ModuleUnload")(module)

    def destroy_event(self, event: Any) -> None:
        self._function("EventDestroy")(event)

    def record(self, event: Any) -> None:
        call(self._function("EventRecord"), event, self._stream)

    def elapsed_us(self, start: Any, end: Any) -> float:
        return float(call(self._function("EventElapsedTime"), start, end)) * 1000

    def synchronize(self) -> None:
        call(self._function("StreamSynchronize"), self._stream)


class KernelArguments:
    """A `kernelParams` array: binding pointers in layout order, then 32-bit push constants.

    Built once, this makes a launch cost a few microseconds. The bindings' own conversions cost ten
    times that, and pass a buffer's contents in place of its address.
    """

    def __init__(self, buffers: Sequence[int], constants: Sequence[int]) -> None:
        self.values = [*map(ctypes.c_uint64, buffers), *map(ctypes.c_uint32, constants)]
        self._pointers = (ctypes.c_void_p * len(self.values))(*map(ctypes.addressof, self.values))
        self.address = ctypes.addressof(self._pointers)


def _exceeded_limit(info: DeviceInfo, kernel: Kernel) -> str | None:
    """Say which of a device's limits a kernel is over. The vendors' errors say only that some value is invalid."""
    threads = math.prod(kernel.block)
    if 0 < info.shared_memory_bytes < kernel.dynamic_shared_bytes:
        return f"{kernel.dynamic_shared_bytes} bytes of shared memory are over the device's {info.shared_memory_bytes}"
    if 0 < info.max_threads < threads:
        return f"{threads} threads in a workgroup are over the device's {info.max_threads}"
    for axis, count, most in zip("xyz", kernel.grid, info.max_grid, strict=False):
        if count > most:
            return f"{count} workgroups along {axis} are over the device's {most}"
    if info.arch.startswith("gfx") and kernel.grid[0] * kernel.block[0] >= 2**32:
        return f"{kernel.grid[0] * kernel.block[0]} threads along x do not fit the 32 bits that an AMD GPU has for them"
    return None
