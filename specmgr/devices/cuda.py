"""NVIDIA GPUs, through the CUDA driver."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from specmgr.devices.base import PIECE_BYTES, Bytes, Run
from specmgr.devices.gpu import KernelArguments, call, staging_slots
from specmgr.errors import DeviceError
from specmgr.records import DeviceInfo, Kernel, Launch

# CUDA reports only the L2. Zeroing this much evicts it on every chip so far, and is what Triton zeroes.
_FLUSH_BYTES = 256 << 20


def list_devices() -> list[DeviceInfo]:
    try:
        call(cu.cuInit, 0)
    except RuntimeError as error:
        raise DeviceError("NVIDIA's driver library, libcuda.so.1, was not found") from error
    return [_describe(call(cu.cuDeviceGet, ordinal)) for ordinal in range(call(cu.cuDeviceGetCount))]


def _describe(device: Any) -> DeviceInfo:
    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, key, device))

    return DeviceInfo(
        product=call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        arch=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        memory_bytes=call(cu.cuDeviceTotalMem, device),
        compute_units=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        last_level_cache_bytes=_FLUSH_BYTES,
    )


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        self.info = list_devices()[ordinal]
        call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal)))
        self._stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._slots = staging_slots(int(call(cu.cuMemAllocHost, 2 * PIECE_BYTES)))

    def allocate(self, size: int) -> int:
        return int(call(cu.cuMemAlloc, size))

    def free(self, address: int) -> None:
        cu.cuMemFree(address)

    def fill(self, address: int, size: int, byte: int) -> None:
        call(cu.cuMemsetD8Async, address, byte, size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        call(cu.cuMemcpyDtoDAsync, destination, source, size, self._stream)

    def write(self, address: int, data: Bytes) -> None:
        call(cu.cuMemcpyHtoDAsync, address, data.ctypes.data, data.size, self._stream)
        self.synchronize()

    def read(self, address: int, size: int, slot: int) -> Bytes:
        piece: Bytes = self._slots[slot, :size]
        call(cu.cuMemcpyDtoHAsync, piece.ctypes.data, address, size, self._stream)
        self.synchronize()
        return piece

    @contextlib.contextmanager
    def load(self, code: bytes, kernel: Kernel, launch: Launch, buffers: Sequence[int]) -> Iterator[Run]:
        module = call(cu.cuModuleLoadData, code)
        try:
            function = call(cu.cuModuleGetFunction, module, kernel.entry.encode())
            shared = kernel.dynamic_shared_bytes
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, function, limit, shared)
            arguments = KernelArguments(buffers, launch.constants)
            geometry = (function, *kernel.grid, *kernel.block, shared, self._stream)
            yield lambda: call(cu.cuLaunchKernel, *geometry, arguments.address, 0)
        finally:
            cu.cuModuleUnload(module)

    def flush_instructions(self) -> None:
        """CUDA offers no way to."""

    def create_event(self) -> Any:
        return call(cu.cuEventCreate, 0)

    def destroy_event(self, event: Any) -> None:
        cu.cuEventDestroy(event)

    def record(self, event: Any) -> None:
        call(cu.cuEventRecord, event, self._stream)

    def elapsed_us(self, start: Any, end: Any) -> float:
        return float(call(cu.cuEventElapsedTime, start, end)) * 1000

    def synchronize(self) -> None:
        call(cu.cuStreamSynchronize, self._stream)

    def close(self) -> None:
        cu.cuMemFreeHost(self._slots.ctypes.data)
        cu.cuStreamDestroy(self._stream)
