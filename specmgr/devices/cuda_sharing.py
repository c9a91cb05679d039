"""What the models that are replayed on one GPU share: its memory, a stream, and the devices of IREE's that are idle."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import iree.runtime as rt

from specmgr.devices import cuda
from specmgr.devices.base import DLPACK_DEVICES, Span
from specmgr.devices.cuda_graph import Stream
from specmgr.devices.cuda_memory import Allocation
from specmgr.devices.cuda_recorder import Recorder
from specmgr.devices.runtime import RUNTIME_ERRORS, device_error, new_device, runtime_errors, shared_device

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_opening = threading.Lock()


class MemoryRequest(NamedTuple):
    """What a call asks of the allocator."""

    memory: int
    usage: int
    size: int


class SharedGpu:
    """Making one raises `DeviceError` if calls cannot be recorded here."""

    def __init__(self, ordinal: int) -> None:
        cuda.runtime_version()  # This refuses a driver that is too old.
        driver, self._device = shared_device("cuda", ordinal)
        Recorder(driver)  # If IREE has changed, this fails before any device is made in vain.
        self.ordinal, self.allocator, self.stream = ordinal, self._device.allocator, Stream(ordinal)
        self.idle_devices: list[tuple[Any, Recorder]] = []
        """Those whose models are gone. They keep the memory of their weights, which the next model can use."""
        self._scratch: dict[tuple[MemoryRequest, int], Any] = {}

    def lend_device(self) -> tuple[Any, Recorder]:
        with _opening:
            if self.idle_devices:
                return self.idle_devices.pop()
            driver, device = new_device("cuda", self.ordinal)
            return device, Recorder(driver)

    def allocate(self, request: MemoryRequest) -> Any:
        try:
            return self.allocator.allocate_buffer(*request)
        except RUNTIME_ERRORS as error:
            raise device_error(error) from error

    def scratch(self, requests: Sequence[MemoryRequest]) -> list[int]:
        """Return the addresses of memory that is needed only during a call. The stream runs one graph at a time."""
        keys = [(request, requests[:place].count(request)) for place, request in enumerate(requests)]
        for key in keys:
            if key not in self._scratch:  # Another thread may add it meanwhile, and its buffer has to stay.
                self._scratch.setdefault(key, self.allocate(key[0]))
        return [self.address(self._scratch[key]) for key in keys]

    def address(self, buffer: Any) -> int:
        """The bindings tell this only through DLPack, whose tensors start with the address of their data."""
        view = rt.HalBufferView(buffer, [0], rt.HalElementType.INT_8)
        capsule = self._device.create_dlpack_capsule(view, DLPACK_DEVICES["cuda"], self.ordinal)
        return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor")).value

    def span(self, view: Any) -> Span:
        start = self.address(view.get_buffer()) if view.byte_length else 0
        return start, start + view.byte_length


_gpu = functools.cache(SharedGpu)


def shared_gpu(ordinal: int) -> SharedGpu:
    with _opening:
        return _gpu(ordinal)


class RecordingAllocation(Allocation):
    """Gives a model on a device of its own the GPU's shared memory, and can note what a call gets of that.

    If a call can leave work behind, this also keeps the fences that it makes, to wait for that.
    """

    def __init__(self, gpu: SharedGpu, device: Any, leaves_work: bool) -> None:
        super().__init__(gpu.allocator)
        self._gpu, self._device = gpu, device
        self._allocated: dict[Span, MemoryRequest] | None = None
        self.fences: list[Any] = []
        self.functions["device.queue.dealloca"] = ("0rIrrrI_v", RecordingAllocation._release)
        if leaves_work:
            self.functions["fence.create"] = ("0rI_r", RecordingAllocation._create_fence)

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[Span, MemoryRequest]]:
        self._allocated = {}
        try:
            yield self._allocated
        finally:
            self._allocated = None

    def allocate(self, memory: int, usage: int, size: int) -> Any:
        buffer = super().allocate(memory, usage, size)
        if self._allocated is not None:
            start, size = self._gpu.address(buffer), buffer.byte_length()
            self._allocated[start, start + size] = MemoryRequest(memory, usage, size)
        return buffer

    def wait(self) -> None:
        with runtime_errors():
            while self.fences:
                self.fences.pop().wait()

    def _release(self, *arguments: Any) -> None:
        """IREE may hand this to the device whose allocator made the buffer, which does not watch the fences."""
        _device, _queues, ready, done, buffer, _flags = arguments
        fences = (one.deref(rt.HalFence, optional=True) or [] for one in (ready, done))
        self._device.queue_dealloca(buffer.deref(rt.HalBuffer), *fences)

    def _create_fence(self, *_: Any) -> Any:
        self.fences.append(rt.HalFence.create_at(self._device.create_semaphore(0), 1))
        return self.fences[-1].ref
