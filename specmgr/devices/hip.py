"""AMD GPUs, through hip-python."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from hip import hip

from specmgr.devices import icache
from specmgr.devices.base import PIECE_BYTES, Bytes, Run
from specmgr.devices.gpu import KernelArguments, call, staging_slots
from specmgr.errors import DeviceError, SpecmgrError
from specmgr.records import DeviceInfo, Kernel, Launch

# HIP reports one die's L2: 4 MiB on an MI300X, whose last-level cache holds 256 MiB. A flush of that size
# has ranked the worst config first. Names are matched whole, since a prefix is not a family.
_LAST_LEVEL_CACHE_MIB = {
    "gfx908": 8,
    "gfx90a": 8,
    "gfx1030": 128,
    "gfx1031": 96,
    "gfx1032": 32,
    "gfx1035": 2,
    "gfx1100": 96,
    "gfx1101": 64,
    "gfx1102": 32,
    "gfx1103": 2,
    "gfx1150": 2,
    "gfx1151": 32,
    "gfx1200": 32,
    "gfx1201": 64,
    "gfx1250": 192,
}
_LARGEST_CACHE_MIB = 256


def list_devices() -> list[DeviceInfo]:
    try:
        count = call(hip.hipGetDeviceCount)
    except RuntimeError as error:
        raise DeviceError(
            "ROCm's libamdhip64.so was not found in $ROCM_PATH/lib, /opt/rocm/lib or the loader's path"
        ) from error
    return [_describe(ordinal) for ordinal in range(count)]


def _describe(ordinal: int) -> DeviceInfo:
    properties = call(hip.hipGetDeviceProperties, ordinal)
    arch = properties.gcnArchName.partition(":")[0]
    return DeviceInfo(
        product=properties.name,
        arch=arch,
        memory_bytes=properties.totalGlobalMem,
        compute_units=properties.multiProcessorCount,
        l2_bytes=properties.l2CacheSize,
        last_level_cache_bytes=_LAST_LEVEL_CACHE_MIB.get(arch, _LARGEST_CACHE_MIB) << 20,
    )


class HipDevice:
    def __init__(self, ordinal: int, flushes: bool = True) -> None:
        self.info = list_devices()[ordinal]
        call(hip.hipSetDevice, ordinal)
        self._flush: Run | None = None
        with contextlib.ExitStack() as owned:
            self._stream = call(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking)
            owned.callback(hip.hipStreamDestroy, self._stream)
            pinned = call(hip.hipHostMalloc, 2 * PIECE_BYTES, 0)
            owned.callback(hip.hipHostFree, pinned)
            self._slots = staging_slots(int(pinned))
            if flushes:
                self._prepare_flush(owned, call(hip.hipGetDeviceProperties, ordinal))
            self._owned = owned.pop_all()

    def _prepare_flush(self, owned: contextlib.ExitStack, properties: Any) -> None:
        try:
            code, kernel = icache.build(properties.gcnArchName, self.info.compute_units, properties.warpSize)
            flush = owned.enter_context(self.load(code, kernel, Launch((), (), (), 0), ()))
            flush()
            self.synchronize()
            self._flush = flush
        except SpecmgrError as error:
            warning = f"timing without an instruction-cache flush: {error}"
            self.info = dataclasses.replace(self.info, warnings=(warning,))

    def allocate(self, size: int) -> int:
        return int(call(hip.hipMalloc, size))

    def free(self, address: int) -> None:
        hip.hipFree(address)

    def fill(self, address: int, size: int, byte: int) -> None:
        call(hip.hipMemsetAsync, address, byte, size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        call(hip.hipMemcpyDtoDAsync, destination, source, size, self._stream)

    def write(self, address: int, data: Bytes) -> None:
        call(hip.hipMemcpyHtoDAsync, address, data.ctypes.data, data.size, self._stream)
        self.synchronize()

    def read(self, address: int, size: int, slot: int) -> Bytes:
        piece: Bytes = self._slots[slot, :size]
        call(hip.hipMemcpyDtoHAsync, piece.ctypes.data, address, size, self._stream)
        self.synchronize()
        return piece

    @contextlib.contextmanager
    def load(self, code: bytes, kernel: Kernel, launch: Launch, buffers: Sequence[int]) -> Iterator[Run]:
        module = call(hip.hipModuleLoadData, code)
        try:
            function = call(hip.hipModuleGetFunction, module, kernel.entry.encode())
            arguments = KernelArguments(buffers, launch.constants)
            geometry = (function, *kernel.grid, *kernel.block, kernel.dynamic_shared_bytes, self._stream)
            yield lambda: call(hip.hipModuleLaunchKernel, *geometry, arguments.address, None)
        finally:
            hip.hipModuleUnload(module)

    def flush_instructions(self) -> None:
        if self._flush:
            self._flush()

    def create_event(self) -> Any:
        return call(hip.hipEventCreate)

    def destroy_event(self, event: Any) -> None:
        hip.hipEventDestroy(event)

    def record(self, event: Any) -> None:
        call(hip.hipEventRecord, event, self._stream)

    def elapsed_us(self, start: Any, end: Any) -> float:
        return float(call(hip.hipEventElapsedTime, start, end)) * 1000

    def synchronize(self) -> None:
        call(hip.hipStreamSynchronize, self._stream)

    def close(self) -> None:
        self._owned.close()
