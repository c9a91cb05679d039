"""The CPU, through IREE's runtime. Launches finish before they return, so events are clock readings."""

import contextlib
import ctypes
import platform
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import psutil

from specmgr.core.records import DeviceInfo, Kernel, Launch
from specmgr.devices.base import Bytes, Run, host_bytes
from specmgr.devices.runtime import runtime_errors, yield_to_workers


def list_devices() -> list[DeviceInfo]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = psutil.cpu_count(logical=False) or 1
    product = f"{model[1] if model else platform.machine()} ({cores} cores)"
    return [DeviceInfo(product, platform.machine(), psutil.virtual_memory().total, cores)]


class CpuDevice:
    """A `Device` that runs a dispatch's vmfb."""

    def __init__(self) -> None:
        self.info = list_devices()[0]
        self._instance = rt.VmInstance()
        self._device = rt.get_device("local-task")
        self._hal = rt.create_hal_module(self._instance, self._device)
        self._buffers: dict[int, tuple[Any, Any]] = {}
        yield_to_workers()

    def allocate(self, size: int) -> int:
        with runtime_errors():
            memory = rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE
            usage = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
            buffer = self._device.allocator.allocate_buffer(memory, usage, size)
        mapping = buffer.map().asarray([size], np.dtype(np.uint8))
        address: int = mapping.ctypes.data
        self._buffers[address] = (buffer, mapping)
        return address

    def free(self, address: int) -> None:
        del self._buffers[address]

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def write(self, address: int, data: Bytes) -> None:
        self.copy(address, data.ctypes.data, data.size)

    def read(self, address: int, size: int, slot: int) -> Bytes:
        return host_bytes(address, size)

    @contextlib.contextmanager
    def load(self, code: bytes, kernel: Kernel, launch: Launch, buffers: Sequence[int]) -> Iterator[Run]:
        with runtime_errors():
            module = rt.VmModule.copy_buffer(self._instance, code)
            context = rt.VmContext(self._instance, [self._hal, module])
            function = module.lookup_function(kernel.entry)
            arguments, results = rt.VmVariantList(8), rt.VmVariantList(0)
            for address in buffers:
                arguments.push_ref(self._buffers[address][0])
            for number in (*launch.constants, *launch.workload):
                arguments.push_int(number)
            yield lambda: context.invoke(function, arguments, results)

    def flush_instructions(self) -> None:
        """Do nothing, since the CPU's caches are not flushed."""

    def create_event(self) -> list[int]:
        return [0]

    def destroy_event(self, event: list[int]) -> None:
        """Do nothing, since an event is only a clock reading."""

    def record(self, event: list[int]) -> None:
        event[0] = time.perf_counter_ns()

    def elapsed_us(self, start: list[int], end: list[int]) -> float:
        return (end[0] - start[0]) / 1000

    def synchronize(self) -> None:
        """Prepare for the next batch. No launch is ever pending, so there is nothing to wait for."""
        yield_to_workers()

    def close(self) -> None:
        self._buffers.clear()
