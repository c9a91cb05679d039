"""A CUDA graph of launches, fills and copies, whose buffers can move between its launches."""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

from cuda.bindings import driver as cu

from specmgr.devices.gpu import KernelArguments, call

Span = tuple[int, int]
"""Where some memory starts and ends."""


class Node(Protocol):
    """One piece of work."""

    addresses: Sequence[int]
    """The memory that it was first given."""

    def move(self, position: int, address: int) -> None:
        """Replace one of its addresses."""

    def add(self, graph: Any, after: list[Any], context: Any) -> Any:
        """Add it to a graph, and return its handle there."""

    def update(self, executable: Any, handle: Any, context: Any) -> None:
        """Give its present addresses to a graph that has been instantiated."""


class KernelNode:
    """The launch of a kernel. `geometry` has the grid, the block and the bytes of shared memory."""

    def __init__(
        self, function: int, geometry: Sequence[int], addresses: Sequence[int], constants: Sequence[int]
    ) -> None:
        self.addresses = addresses
        self._arguments = KernelArguments(addresses, constants)
        self._own = own = cu.CUDA_KERNEL_NODE_PARAMS()
        own.func, own.kernelParams = function, self._arguments.address
        own.gridDimX, own.gridDimY, own.gridDimZ = geometry[:3]
        own.blockDimX, own.blockDimY, own.blockDimZ, own.sharedMemBytes = geometry[3:]

    def move(self, position: int, address: int) -> None:
        self._arguments.values[position].value = address

    def add(self, graph: Any, after: list[Any], context: Any) -> Any:
        return call(cu.cuGraphAddKernelNode, graph, after, len(after), self._own)

    def update(self, executable: Any, handle: Any, context: Any) -> None:
        call(cu.cuGraphExecKernelNodeSetParams, executable, handle, self._own)


class FillNode:
    """A fill of `count` elements, each of `width` bytes."""

    def __init__(self, address: int, value: int, count: int, width: int) -> None:
        self.addresses: Sequence[int] = (address,)
        self._own = own = cu.CUDA_MEMSET_NODE_PARAMS()
        own.dst, own.value, own.elementSize, own.width, own.height = address, value, width, count, 1

    def move(self, position: int, address: int) -> None:
        self._own.dst = address

    def add(self, graph: Any, after: list[Any], context: Any) -> Any:
        return call(cu.cuGraphAddMemsetNode, graph, after, len(after), self._own, context)

    def update(self, executable: Any, handle: Any, context: Any) -> None:
        call(cu.cuGraphExecMemsetNodeSetParams, executable, handle, self._own, context)


class CopyNode:
    """A copy within the device."""

    def __init__(self, target: int, source: int, size: int) -> None:
        self.addresses: Sequence[int] = (target, source)
        self._own = own = cu.CUDA_MEMCPY3D()
        own.srcMemoryType = own.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        own.dstDevice, own.srcDevice, own.WidthInBytes, own.Height, own.Depth = target, source, size, 1, 1

    def move(self, position: int, address: int) -> None:
        setattr(self._own, ("dstDevice", "srcDevice")[position], address)

    def add(self, graph: Any, after: list[Any], context: Any) -> Any:
        return call(cu.cuGraphAddMemcpyNode, graph, after, len(after), self._own, context)

    def update(self, executable: Any, handle: Any, context: Any) -> None:
        call(cu.cuGraphExecMemcpyNodeSetParams, executable, handle, self._own, context)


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
        self.context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal))
        with self:
            self.handle = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self.context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)


class Graph:
    """Runs nodes one after another. `buffers` are the spans of memory that may move, as the nodes first had them."""

    def __init__(self, stream: Stream, nodes: Sequence[Node], buffers: Sequence[Span]) -> None:
        self._stream, self._starts = stream, [start for start, _ in buffers]
        self._uses: dict[int, list[tuple[Node, int, int]]] = defaultdict(list)
        """For each buffer, the nodes that use it, with the position of that address and its offset in the buffer."""
        self._handles: dict[Node, Any] = {}
        spans = Spans(buffers)
        after: list[Any] = []
        with stream:
            graph = call(cu.cuGraphCreate, 0)
            weakref.finalize(self, cu.cuGraphDestroy, graph)
            for node in nodes:
                after = [node.add(graph, after, stream.context)]
                self._handles[node] = after[0]
                for position, address in enumerate(node.addresses):
                    if found := spans.find(address):
                        self._uses[found[0]].append((node, position, found[1]))
            self._executable = call(cu.cuGraphInstantiate, graph, 0)
            weakref.finalize(self, cu.cuGraphExecDestroy, self._executable)

    def launch(self, starts: list[int]) -> None:
        """Enqueue the work, with each buffer at a new start. If this raises `DeviceError`, nothing has run."""
        with self._stream:
            if starts != self._starts:
                self._move(starts)
            call(cu.cuGraphLaunch, self._executable, self._stream.handle)

    def _move(self, starts: list[int]) -> None:
        moved, earlier = set(), self._starts
        self._starts = [-1] * len(starts)  # If this is interrupted, the next launch moves every buffer.
        for number, uses in self._uses.items():
            if starts[number] != earlier[number]:
                for node, position, offset in uses:
                    node.move(position, starts[number] + offset)
                    moved.add(node)
        for node in moved:
            node.update(self._executable, self._handles[node], self._stream.context)
        self._starts = starts
