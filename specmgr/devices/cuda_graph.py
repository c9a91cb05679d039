"""A CUDA graph of launches, fills and copies, whose buffers can move between its launches."""

import bisect
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from cuda.bindings import driver as cu

from specmgr.core.errors import DeviceError
from specmgr.devices.base import Span
from specmgr.devices.cuda import CUDA_LIBRARY
from specmgr.devices.gpu import KernelArguments, call


@functools.cache
def library() -> ctypes.PyDLL:
    """Return CUDA's driver, called with the GIL held. Beside a busy thread, each release of that would cost 5 ms."""
    return ctypes.PyDLL(CUDA_LIBRARY)


def _call_quickly(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise DeviceError(f"{name} failed with {cu.CUresult(status).name}")


class Node:
    """One piece of work. `addresses` are the memory that it was first given."""

    ADD: str
    UPDATE: str
    """CUDA's functions that add such a node to a graph, and that change it once the graph is instantiated."""

    def __init__(self, parameters: Any, addresses: Sequence[int]) -> None:
        self.parameters, self.addresses = parameters, addresses
        self.pointer, self.handle = c_void_p(parameters.getPtr()), c_void_p()

    def move(self, position: int, address: int) -> None:
        """Replace one of its addresses."""
        raise NotImplementedError


class KernelNode(Node):
    """The launch of a kernel. `geometry` has the grid, the block and the bytes of shared memory."""

    ADD, UPDATE = "cuGraphAddKernelNode_v2", "cuGraphExecKernelNodeSetParams_v2"

    def __init__(
        self, function: int, geometry: Sequence[int], addresses: Sequence[int], constants: Sequence[int]
    ) -> None:
        super().__init__(launch := cu.CUDA_KERNEL_NODE_PARAMS(), addresses)
        self._arguments = KernelArguments(addresses, constants)
        launch.func, launch.kernelParams = function, self._arguments.address
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = geometry[:3]
        launch.blockDimX, launch.blockDimY, launch.blockDimZ, launch.sharedMemBytes = geometry[3:]

    def move(self, position: int, address: int) -> None:
        self._arguments.values[position].value = address


class FillNode(Node):
    """A fill of `count` elements, each of `width` bytes."""

    ADD, UPDATE = "cuGraphAddMemsetNode", "cuGraphExecMemsetNodeSetParams"

    def __init__(self, address: int, value: int, count: int, width: int) -> None:
        super().__init__(fill := cu.CUDA_MEMSET_NODE_PARAMS(), [address])
        fill.dst, fill.value, fill.elementSize, fill.width, fill.height = address, value, width, count, 1

    def move(self, position: int, address: int) -> None:
        self.parameters.dst = address


class CopyNode(Node):
    """A copy within the device."""

    ADD, UPDATE = "cuGraphAddMemcpyNode", "cuGraphExecMemcpyNodeSetParams"

    def __init__(self, target: int, source: int, size: int) -> None:
        super().__init__(copy := cu.CUDA_MEMCPY3D(), [target, source])
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.srcDevice = target, source
        copy.WidthInBytes, copy.Height, copy.Depth = size, 1, 1

    def move(self, position: int, address: int) -> None:
        setattr(self.parameters, ("dstDevice", "srcDevice")[position], address)


class Spans:
    """Finds which of several spans has an address. Two that overlap must start together."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._sorted = sorted((*span, number) for number, span in enumerate(spans) if span[0] < span[1])

    def find(self, address: int) -> tuple[int, int] | None:
        """Return the span's number, and the address's offset in it."""
        if place := bisect.bisect(self._sorted, (address + 1,)):
            start, end, number = self._sorted[place - 1]
            if address < end:
                return number, address - start
        return None

    @property
    def are_ambiguous(self) -> bool:
        pairs = zip(self._sorted, self._sorted[1:], strict=False)
        return any(start < other < end for (start, end, _), (other, _, _) in pairs)


class Stream:
    """A stream on one GPU. While it is entered, that GPU's context is the thread's current one."""

    def __init__(self, ordinal: int) -> None:
        self.context = c_void_p(int(call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal))))
        with self:
            self.handle = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def __enter__(self) -> None:
        _call_quickly("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *_: object) -> None:
        library().cuCtxPopCurrent_v2(None)

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)


class Graph:
    """Runs nodes one after another. `buffers` are the spans of memory that may move, as the nodes first had them."""

    def __init__(self, stream: Stream, nodes: Sequence[Node], buffers: Sequence[Span]) -> None:
        self._stream, self._starts = stream, [start for start, _ in buffers]
        self._uses: dict[int, list[tuple[Node, int, int]]] = defaultdict(list)
        """For each buffer, the nodes that use it, with the position of that address and its offset in the buffer."""
        spans = Spans(buffers)
        for node in nodes:
            for position, address in enumerate(node.addresses):
                if found := spans.find(address):
                    self._uses[found[0]].append((node, position, found[1]))
        with stream:
            graph = self._owned(call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
            after: tuple[Any, c_size_t] = None, c_size_t(0)
            for node in nodes:  # A kernel's functions ignore the context.
                _call_quickly(
                    node.ADD, byref(node.handle), c_void_p(int(graph)), *after, node.pointer, stream.context
                )
                after = byref(node.handle), c_size_t(1)
            self._executable = self._owned(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)

    def _owned(self, handle: Any, destroy: Any) -> Any:
        """Destroy a handle with this graph, but not at exit, when a model may still be called."""
        weakref.finalize(self, destroy, handle).atexit = False
        return handle

    def launch(self, starts: list[int]) -> None:
        """Enqueue the work, with each buffer at a new start. If this raises `DeviceError`, nothing has run."""
        with self._stream:
            if starts != self._starts:
                self._move(starts)
            call(cu.cuGraphLaunch, self._executable, self._stream.handle)

    def _move(self, starts: list[int]) -> None:
        moved, earlier, executable = set(), self._starts, c_void_p(int(self._executable))
        self._starts = [-1] * len(starts)  # If this is interrupted, the next launch moves every buffer.
        for number, uses in self._uses.items():
            if starts[number] != earlier[number]:
                for node, position, offset in uses:
                    node.move(position, starts[number] + offset)
                    moved.add(node)
        for node in moved:
            _call_quickly(node.UPDATE, executable, node.handle, node.pointer, self._stream.context)
        self._starts = starts
