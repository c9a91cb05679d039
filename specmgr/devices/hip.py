"""AMD GPUs, through hip-python."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from hip import hip, hiprtc

from specmgr.core.errors import DeviceError, LibraryError, SpecmgrError, WorkerError
from specmgr.core.records import DeviceInfo, Kernel, Launch
from specmgr.core.worker import Worker
from specmgr.devices import rocm
from specmgr.devices.base import PIECE_BYTES, Run
from specmgr.devices.gpu import FLUSH_KERNEL, GpuDevice, call, staging_slots, usable_memory

# HIP reports one die's L2: 4 MiB on an MI300X, whose last-level cache holds 256 MiB. A flush of that size
# has ranked the worst config first. Names are matched whole, since a prefix is not a family. Each size is
# that of the largest product with the chip. A partition gets it all, since it can fill the whole chip's cache.
_LAST_LEVEL_CACHE_MIB = {
    **{"gfx906": 4, "gfx908": 8, "gfx90a": 8, "gfx942": 256, "gfx950": 256},
    **{"gfx1030": 128, "gfx1031": 96, "gfx1032": 32, "gfx1035": 2},
    **{"gfx1100": 96, "gfx1101": 64, "gfx1102": 32, "gfx1103": 2},
    **{"gfx1150": 2, "gfx1151": 32, "gfx1152": 1},
    **{"gfx1200": 32, "gfx1201": 64, "gfx1250": 192},
}
_LARGEST_CACHE_MIB = 256
# hip-python lacks this flag of hip_runtime_api.h. Without it, each event writes back and invalidates the caches,
# which is timed as part of the kernel. Results are read only after a wait on the stream, which has its own fence.
_EVENT_DISABLE_SYSTEM_FENCE = 0x20000000
_OLDEST_HIP = 6
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_HIP_NAMES = {
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "MemsetD8Async": "MemsetAsync",
    "LaunchKernel": "ModuleLaunchKernel",
}
# The no-ops run out whatever was fetched before the invalidation took effect.
_FLUSH_SOURCE = f"""
extern "C" __global__ void {FLUSH_KERNEL}() {{
  asm volatile("s_icache_inv\\n.rept 16\\ns_nop 0\\n.endr");
}}
"""
# Blocks cannot be pinned to compute units, so launch enough of them to reach every one.
_BLOCKS_PER_COMPUTE_UNIT = 60


def list_devices() -> list[DeviceInfo]:
    path = rocm.serve_hip_python().path
    try:
        return [_describe(ordinal) for ordinal in range(call(hip.hipGetDeviceCount))]
    except RuntimeError as error:  # hip-python looks a function up at its first call.
        cure = f"install ROCm {_OLDEST_HIP} or later"
        raise LibraryError(f"{path} lacks a function of HIP {_OLDEST_HIP} ({error}); {cure}") from error


def runtime_version() -> str:
    rocm.serve_hip_python()
    number = call(hip.hipRuntimeGetVersion)
    return f"HIP {number // 10_000_000}.{number // 100_000 % 100}.{number % 100_000}"


class HipDevice(GpuDevice):
    """A `Device` for one AMD GPU."""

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
            code, kernel = build(properties.gcnArchName, self.info.compute_units, properties.warpSize)
            flush = owned.enter_context(self.load(code, kernel, Launch((), (), (), 0), ()))
            flush()
            self.synchronize()
            self._flush = flush
        except SpecmgrError as error:
            warning = f"timing without an instruction-cache flush: {error}"
            self.info = replace(self.info, warnings=(warning,))

    def _function(self, name: str) -> Any:
        return getattr(hip, f"hip{_HIP_NAMES.get(name, name)}")

    def flush_instructions(self) -> None:
        if self._flush:
            self._flush()

    def create_event(self) -> Any:
        return call(hip.hipEventCreateWithFlags, _EVENT_DISABLE_SYSTEM_FENCE)

    def close(self) -> None:
        self._owned.close()


def build(arch: str, compute_units: int, wave_size: int) -> tuple[bytes, Kernel]:
    """Build the kernel that flushes the instruction caches, in a child, since hiprtc segfaults on newer chips."""
    try:
        with Worker(str, arch, environment=rocm.worker_environment()) as worker:
            code = worker.call(_compile_flush, timeout_s=60)
    except WorkerError as error:
        raise DeviceError(f"hiprtc failed for {arch}: {error}") from error
    return code, Kernel(FLUSH_KERNEL, (_BLOCKS_PER_COMPUTE_UNIT * compute_units, 1, 1), (wave_size, 1, 1))


def _compile_flush(arch: str) -> bytes:
    rocm.load_hiprtc()
    program = call(hiprtc.hiprtcCreateProgram, _FLUSH_SOURCE.encode(), b"flush.hip", 0, [], [])
    call(hiprtc.hiprtcCompileProgram, program, 1, [f"--offload-arch={arch}".encode()])
    code = bytearray(call(hiprtc.hiprtcGetCodeSize, program))
    call(hiprtc.hiprtcGetCode, program, code)
    return bytes(code)


def _describe(ordinal: int) -> DeviceInfo:
    properties = call(hip.hipGetDeviceProperties, ordinal)
    arch = properties.gcnArchName.partition(":")[0]
    # The partitions of a chip differ at most in the function of their PCI addresses, and the chip's own is 0.
    address = f"{properties.pciDomainID:04x}:{properties.pciBusID:02x}:{properties.pciDeviceID:02x}.0"
    modes = _partition_modes(address)
    name = properties.name or arch  # ROCm gives no name to a product that its table lacks.
    return DeviceInfo(
        product=f"{name} ({', '.join(modes)})" if modes else name,
        arch=arch,
        memory_bytes=usable_memory(properties.totalGlobalMem, bool(properties.integrated)),
        compute_units=properties.multiProcessorCount,
        l2_bytes=properties.l2CacheSize,
        last_level_cache_bytes=_LAST_LEVEL_CACHE_MIB.get(arch, _LARGEST_CACHE_MIB) << 20,
        driver=call(hip.hipDriverGetVersion),
        shared_memory_bytes=properties.sharedMemPerBlock,
        max_threads=properties.maxThreadsPerBlock,
        max_grid=tuple(properties.maxGridSize),
        subgroup_size=properties.warpSize,
        integrated=bool(properties.integrated),
        partition_of=address if modes else "",
    )


def _partition_modes(address: str) -> list[str]:
    """Return how a chip's compute units and memory are split, such as CPX and NPS4, or nothing if it is whole.

    HIP gives a partition the name of the whole chip, so this asks the kernel's driver.
    """
    modes = []
    for part in ("compute", "memory"):
        with contextlib.suppress(OSError):  # Only a chip that can be split has these files.
            modes.append((_PCI_DEVICES / address / f"current_{part}_partition").read_text().strip())
    return modes if modes and modes[0] in ("DPX", "TPX", "QPX", "CPX") else []
