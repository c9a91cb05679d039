"""Keep a model's memory on CUDA for its next call, without ever letting IREE's caching allocator free any.

That allocator frees a buffer twice when its list of idle ones overflows, and in between CUDA may give the address to
another thread. So here the list has room for them all. The allocator reuses a buffer only for the very same size, so
sizes that vary are rounded, or each new one would add a buffer for good.
"""

import re
from collections.abc import Callable
from typing import Any

import iree.runtime as rt

from specmgr.iree.vmfb import aligned_copy

_MOST_IDLE_BUFFERS = 1 << 24
"""The pages of such a list take memory only once they are used."""
_HEAPS = ("device_local", "*;mapping", "host_local", "host_cached")
"""The second is managed memory, on a GPU that has it."""
CACHING_ALLOCATOR = "caching:" + ",".join(f"{heap}=*;*;{_MOST_IDLE_BUFFERS}" for heap in _HEAPS)

_READS_SIZE = re.compile(rb"hal\.(buffer_view\.dim|buffer\.load)\0")
# The bindings give a function's calling convention only in its `repr`.
_TAKES_NO_NUMBER = re.compile(r"\(0[rv]*_")
_OWN_MODULE = "mem"
"""It replaces `hal` in a compiled module, so it has to be as long."""


def rounded(size: int) -> int:
    """Round up to a power of two, or to one and a half times one."""
    step = 1 << max(size.bit_length() - 2, 0)
    return -(-size // step) * step


def sizes_can_vary(vmfb: bytes | memoryview, module: Any) -> bool:
    """Whether a module reads a tensor's size or a value from the device, or has a function that takes a number."""
    functions = map(module.lookup_function, module.function_names)
    return bool(_READS_SIZE.search(vmfb)) or not all(_TAKES_NO_NUMBER.search(repr(one)) for one in functions)


class Allocation:
    """Gives one model its memory as IREE's driver for CUDA does, but can round the sizes."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = allocator
        self.rounds = False
        """Set this once the model is loaded, so that its weights take no more than they need."""
        self.functions: dict[str, tuple[str, Callable[..., Any]]] = {
            "device.queue.alloca": ("0rIrrIiiII_r", Allocation._allocate_in_order)
        }
        """The functions of `hal` that it replaces, each with its calling convention and its method."""

    def redirected(self, vmfb: bytes | memoryview) -> memoryview:
        """Return a copy of a compiled module that calls `module` for these functions."""
        return aligned_copy(vmfb, [(f"hal.{name}", f"{_OWN_MODULE}.{name}") for name in self.functions])

    def module(self) -> Any:
        interface = rt.PyModuleInterface(_OWN_MODULE, lambda _: self)
        for name, (convention, method) in self.functions.items():
            interface.export(name, convention, method)
        return interface.create()

    def allocate(self, memory: int, usage: int, size: int) -> Any:
        return self._allocator.allocate_buffer(memory, usage, rounded(size) if self.rounds else size)

    def _allocate_in_order(self, *arguments: Any) -> Any:
        _device, _queues, ready, done, _pool, memory, usage, size, _flags = arguments
        if fence := ready.deref(rt.HalFence, optional=True):
            fence.wait()
        buffer = self.allocate(memory, usage, size)
        if fence := done.deref(rt.HalFence, optional=True):
            fence.signal()
        return buffer.ref
