"""Record the launches, fills and copies that IREE's driver asks of CUDA.

CUDA's own capture of a stream cannot do this, since IREE waits for an event after each submission, which ends a
capture with an error. But each of IREE's drivers calls CUDA through a table of its own, whose entries can be swapped.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from specmgr.core.errors import DeviceError
from specmgr.devices.cuda_graph import CopyNode, FillNode, KernelNode, Node, library

# IREE asks CUDA for the functions of this version, and has them within so many words of its driver's start.
_API_VERSION, _DRIVER_WORDS = 11030, 96
_WORD = ctypes.sizeof(c_void_p)
_INVALID_VALUE = 1
_MOST_NODES = 20_000
"""A loop on the host may launch any number of kernels, and each takes some 80 us to record."""


class Recorder:
    """Watches one of IREE's drivers. Making it raises `DeviceError` if that is not laid out as expected."""

    def __init__(self, driver: Any) -> None:
        self._nodes: list[Node] = []
        self._calls = 0
        self._parameters: dict[int, list[int]] = {}
        watched: dict[str, tuple[Callable[..., Node], list[Any]]] = {
            "cuLaunchKernel": (self._kernel, [c_void_p, *[c_uint32] * 7, *[c_void_p] * 3]),
            "cuMemcpyAsync": (_copy, [c_uint64, c_uint64, c_size_t, c_void_p]),
        }
        for kind in (c_uint8, c_uint16, c_uint32):
            fill = functools.partial(_fill, width := ctypes.sizeof(kind))
            watched[f"cuMemsetD{8 * width}Async"] = (fill, [c_uint64, kind, c_size_t, c_void_p])
        self._entries = []
        for name, (describe, types) in watched.items():
            entry = _entry(driver, name)
            original = ctypes.PYFUNCTYPE(ctypes.c_int, *types)(entry.value)
            watcher = ctypes.CFUNCTYPE(ctypes.c_int, *types)(
                functools.partial(self._forward, original, describe)
            )
            self._entries.append((entry, entry.value, watcher))

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Node]]:
        """Give a list that gets the work done meanwhile, or ends up empty. The driver must be idle at both ends."""
        self._nodes, self._calls, self._parameters = [], 0, {}
        try:
            for entry, _, watcher in self._entries:
                entry.value = ctypes.cast(watcher, c_void_p).value or 0
            yield self._nodes
        finally:
            for entry, original, _ in self._entries:
                entry.value = original
        if len(self._nodes) != self._calls:
            self._nodes.clear()

    def _forward(self, original: Callable[..., int], describe: Callable[..., Node], *arguments: Any) -> int:
        """This runs in IREE's thread, where an exception would give IREE a wrong status."""
        self._calls += 1
        if self._calls <= _MOST_NODES:
            with contextlib.suppress(Exception):  # The count of calls shows that a node is missing.
                self._nodes.append(describe(*arguments))
        return original(*arguments)

    def _kernel(self, function: int, *arguments: Any) -> Node:
        """IREE passes the addresses of a kernel's buffers, and then its constants of 32 bits."""
        *geometry, _stream, parameters, _extra = arguments
        if function not in self._parameters:
            self._parameters[function] = _parameter_sizes(function)
        sizes = self._parameters[function]
        if sizes != [8] * (buffers := sizes.count(8)) + [4] * (len(sizes) - buffers):
            raise DeviceError(f"a kernel's parameters have the sizes {sizes}")
        places = (c_uint64 * len(sizes)).from_address(parameters)
        addresses = [c_uint64.from_address(place).value for place in places[:buffers]]
        constants = [c_uint32.from_address(place).value for place in places[buffers:]]
        return KernelNode(function, geometry, addresses, constants)


def _copy(target: int, source: int, size: int, _stream: int) -> Node:
    return CopyNode(target, source, size)


def _fill(width: int, address: int, value: int, count: int, _stream: int) -> Node:
    return FillNode(address, value, count, width)


def _parameter_sizes(function: int) -> list[int]:
    """CUDA tells how many there are only by refusing the index after the last."""
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    describe = functools.partial(library().cuFuncGetParamInfo, c_void_p(function))
    while not (status := describe(c_size_t(len(sizes)), ctypes.byref(offset), ctypes.byref(size))):
        sizes.append(size.value)
    if not sizes or status != _INVALID_VALUE:
        raise DeviceError(f"cuFuncGetParamInfo failed with {status}")
    return sizes


def _entry(driver: Any, name: str) -> c_uint64:
    """Find where a driver keeps the address of one of CUDA's functions.

    The last word of the Python object points to the driver. That is read as a file, so a wrong guess cannot crash.
    """
    function = c_uint64()
    if library().cuGetProcAddress(name.encode(), ctypes.byref(function), _API_VERSION, c_uint64()):
        raise DeviceError(f"CUDA has no {name}")
    start = c_uint64.from_address(id(driver) + type(driver).__basicsize__ - _WORD).value
    try:
        with Path("/proc/self/mem").open("rb", buffering=0) as memory:
            memory.seek(start)
            words = memoryview(memory.read(_DRIVER_WORDS * _WORD)).cast("Q").tolist()
        return c_uint64.from_address(start + words.index(function.value) * _WORD)
    except (OSError, ValueError) as error:
        raise DeviceError(f"IREE's driver has no entry for {name}") from error
