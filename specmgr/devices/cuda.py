"""NVIDIA GPUs, through the CUDA driver."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from specmgr.core.errors import LibraryError
from specmgr.core.records import DeviceInfo, Kernel
from specmgr.devices.base import PIECE_BYTES, load_library
from specmgr.devices.gpu import GpuDevice, call, staging_slots, usable_memory

CUDA_LIBRARY = "libcuda.so.1"
# cuda-bindings 13 needs a driver for CUDA 13, and so does the code that ptxas 13 assembles.
_OLDEST_CUDA, _OLDEST_DRIVER = 13, "580.65.06"
# CUDA reports only the L2. Zeroing this much evicts it on every chip so far, and is what Triton zeroes.
_FLUSH_BYTES = 256 << 20


def list_devices() -> list[DeviceInfo]:
    runtime_version()
    call(cu.cuInit, 0)
    return [_describe(call(cu.cuDeviceGet, ordinal)) for ordinal in range(call(cu.cuDeviceGetCount))]


def runtime_version() -> str:
    """Return the newest CUDA that the driver supports. cuda-bindings cannot ask a driver that is too old for it."""
    number = ctypes.c_int()
    if load_library(CUDA_LIBRARY).cuDriverGetVersion(ctypes.byref(number)):
        cure = "take its folder out of LD_LIBRARY_PATH"
        raise LibraryError(f"{CUDA_LIBRARY} is the CUDA toolkit's stub; {cure}")
    version = f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"
    if number.value // 1000 < _OLDEST_CUDA:
        cure = f"install driver {_OLDEST_DRIVER} or later"
        raise LibraryError(f"NVIDIA's driver is for {version}, and specmgr needs CUDA {_OLDEST_CUDA}; {cure}")
    return version


class CudaDevice(GpuDevice):
    """A `Device` for one NVIDIA GPU."""

    def __init__(self, ordinal: int) -> None:
        self.info = list_devices()[ordinal]
        call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal)))
        self._stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._slots = staging_slots(int(call(cu.cuMemAllocHost, 2 * PIECE_BYTES)))

    def _function(self, name: str) -> Any:
        return getattr(cu, f"cu{name}")

    def _prepare(self, function: Any, kernel: Kernel) -> None:
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, limit, kernel.dynamic_shared_bytes)

    def flush_instructions(self) -> None:
        """Do nothing, since CUDA has no way to flush them."""

    def create_event(self) -> Any:
        return call(cu.cuEventCreate, 0)

    def close(self) -> None:
        cu.cuMemFreeHost(self._slots.ctypes.data)
        cu.cuStreamDestroy(self._stream)


def _describe(device: Any) -> DeviceInfo:
    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, key, device))

    return DeviceInfo(
        product=call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        arch=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        memory_bytes=usable_memory(call(cu.cuDeviceTotalMem, device), bool(attribute("INTEGRATED"))),
        compute_units=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        last_level_cache_bytes=_FLUSH_BYTES,
        driver=call(cu.cuDriverGetVersion),
        shared_memory_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        max_threads=attribute("MAX_THREADS_PER_BLOCK"),
        max_grid=tuple(attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"),
        subgroup_size=attribute("WARP_SIZE"),
        integrated=bool(attribute("INTEGRATED")),
    )
