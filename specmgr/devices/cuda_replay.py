"""Replay a loaded model's calls as CUDA graphs.

IREE hands each call to another thread, which launches the kernels one at a time, and a third reports their end. That
can take as long as the kernels do. So once a function is called again with the same shapes, IREE's launches are
recorded, and later calls start them all at once, with the addresses of their own arguments and results.
"""

import collections
import ctypes
import logging
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt

from specmgr.core.calls import user_functions
from specmgr.core.errors import DeviceError
from specmgr.devices import cuda
from specmgr.devices.cuda_graph import Graph, Node, Span, Spans, Stream
from specmgr.devices.cuda_memory import Allocation
from specmgr.devices.cuda_recorder import Recorder
from specmgr.devices.runtime import Argument, Caller, Model, Runtime, Wait, new_device, runtime_errors
from specmgr.iree.bytecode import read_host_code

_log = logging.getLogger(__name__)

_MOST_GRAPHS = 64
"""Of one function. A recording costs as much as some twenty replays gain, so each further one needs one more call."""
_MOST_COUNTED = 4096
_DLPACK_CUDA = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Device:
    """One of IREE's devices. A recording has all that it does, so it serves one model at a time."""

    def __init__(self, ordinal: int) -> None:
        driver, self.hal = new_device("cuda", ordinal)
        self.recorder, self.stream, self._ordinal = Recorder(driver), Stream(ordinal), ordinal

    def address(self, buffer: Any) -> int:
        """The bindings tell this only through DLPack, whose tensors start with the address of their data."""
        view = rt.HalBufferView(buffer, [0], rt.HalElementType.INT_8)
        capsule = self.hal.create_dlpack_capsule(view, _DLPACK_CUDA, self._ordinal)
        return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor")).value


_idle_devices: dict[int, list[_Device]] = collections.defaultdict(list)
"""By GPU, those whose models are gone. They keep their memory, which the next model can use."""
_choosing_device = threading.Lock()


@dataclass(frozen=True)
class _Request:
    """What a call asks of the allocator."""

    memory: int
    usage: int
    size: int


class _Observed(Allocation):
    """Notes the memory that a call gets, and the fences that it makes if its work can go on after it has returned."""

    def __init__(self, device: _Device, leaves_work: bool) -> None:
        super().__init__(device.hal.allocator)
        self._device = device
        self.allocated: dict[Span, _Request] | None = None
        self.fences: list[Any] = []
        if leaves_work:
            self.functions["fence.create"] = ("0rI_r", _Observed._create_fence)

    def allocate(self, memory: int, usage: int, size: int) -> Any:
        buffer = super().allocate(memory, usage, size)
        if self.allocated is not None:
            start, size = self._device.address(buffer), buffer.byte_length()
            self.allocated[start, start + size] = _Request(memory, usage, size)
        return buffer

    def _create_fence(self, *_: Any) -> Any:
        self.fences.append(rt.HalFence.create_at(self._device.hal.create_semaphore(0), 1))
        return self.fences[-1].ref

    def wait(self) -> None:
        with runtime_errors():
            while self.fences:
                self.fences.pop().wait()


class ReplayingRuntime(Runtime):
    """A runtime for one model, whose host code repeats."""

    def __init__(self, ordinal: int, leaves_work: bool) -> None:
        with _choosing_device:
            self.own = idle.pop() if (idle := _idle_devices[ordinal]) else _Device(ordinal)
        weakref.finalize(self, idle.append, self.own)
        super().__init__("cuda", ordinal, self.own.hal)
        self.observed = self._allocation = _Observed(self.own, leaves_work)
        self._scratch: dict[tuple[_Request, int], Any] = {}

    def caller(self, model: Model, name: str) -> Caller:
        self.observed.wait()
        return _Function(self, name, super().caller(model, name), model.context).start

    def allocate(self, request: _Request) -> Any:
        with runtime_errors():
            return self.device.allocator.allocate_buffer(request.memory, request.usage, request.size)

    def scratch(self, requests: Sequence[_Request]) -> list[int]:
        """Return the addresses of memory that is needed only during a call. All of the model's graphs share it."""
        keys = [(request, requests[:place].count(request)) for place, request in enumerate(requests)]
        self._scratch |= {key: self.allocate(key[0]) for key in keys if key not in self._scratch}
        return [self.own.address(self._scratch[key]) for key in keys]

    def part(self, context: Any, buffer: Any, offset: int, size: int) -> Any:
        """Return a part of a buffer. The bindings cannot make one, but the module that compiled code calls can."""
        given, results = rt.VmVariantList(3), rt.VmVariantList(1)
        given.push_ref(buffer)
        given.push_int(offset)
        given.push_int(size)
        context.invoke(self._modules[-1].lookup_function("buffer.subspan"), given, results)
        return results.get_as_object(0, rt.HalBuffer)


def runtime_for(vmfb: bytes | memoryview, functions: Sequence[str], ordinal: int) -> Runtime:
    """Return a runtime for a module with these public functions: one that replays their calls, if that is possible."""
    called = [f"{name}$async" if f"{name}$async" in functions else name for name in user_functions(functions)]
    try:
        cuda.runtime_version()
        if not (host_code := read_host_code(vmfb, called)).repeats:
            raise DeviceError("its host code reads or keeps data")
        return ReplayingRuntime(ordinal, host_code.leaves_work)
    except (DeviceError, OSError) as error:
        _log.info("the model's calls are not replayed as CUDA graphs, since %s", error)
        return Runtime("cuda", ordinal)


class _Function:
    """Decides for each call of a function whether to replay it, to record it, or to leave it to IREE."""

    def __init__(self, runtime: ReplayingRuntime, name: str, in_iree: Caller, context: Any) -> None:
        self._runtime, self._name, self._in_iree, self._context = runtime, name, in_iree, context
        self._replays: dict[Hashable, _Replay | None] = {}
        """By the form of a call. None stands for one that cannot be replayed."""
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def start(self, arguments: Sequence[Argument]) -> tuple[Sequence[Any], Wait]:
        spans = [one.span or self._span(one.value()) for one in arguments]
        starts = [start for start, _ in spans]
        form = (*[one.form for one in arguments], _ties(starts))
        if replay := self._replays.get(form):
            try:
                return replay.start(starts), self._runtime.own.stream.wait
            except DeviceError as error:
                self._give_up(form, error)
        elif self._is_due(form) and not Spans(spans).are_ambiguous:
            return self._record(form, arguments, spans), lambda: None
        return self._start_in_iree(arguments)

    def _span(self, view: Any) -> Span:
        start = self._runtime.own.address(view.get_buffer()) if view.byte_length else 0
        return start, start + view.byte_length

    def _is_due(self, form: Hashable) -> bool:
        if form in self._replays or len(self._replays) >= _MOST_GRAPHS:
            return False
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[form] += 1
        return self._counts[form] >= 2 + len(self._replays)

    def _start_in_iree(self, arguments: Sequence[Argument]) -> tuple[Sequence[Any], Wait]:
        observed = self._runtime.observed
        observed.fences.clear()  # Those of a call that failed may never be reached.
        results, wait = self._in_iree(arguments)

        def wait_for_all() -> None:
            wait()
            observed.wait()

        return results, wait_for_all

    def _record(self, form: Hashable, arguments: Sequence[Argument], spans: Sequence[Span]) -> Sequence[Any]:
        runtime = self._runtime
        allocated = runtime.observed.allocated = {}
        try:
            with runtime.own.recorder.recording() as nodes:
                results, wait = self._start_in_iree(arguments)
                wait()
        finally:
            runtime.observed.allocated = None
        try:
            self._replays[form] = _Replay(runtime, self._context, nodes, spans, allocated, results)
            _log.info("a call of @%s is recorded as a CUDA graph of %d nodes", self._name, len(nodes))
        except DeviceError as error:
            self._give_up(form, error)
        return results

    def _give_up(self, form: Hashable, error: DeviceError) -> None:
        _log.info("a call of @%s is not replayed as a CUDA graph, since %s", self._name, error)
        self._replays[form] = None


def _ties(starts: list[int]) -> tuple[int, ...]:
    """Say which arguments start together. A recording cannot tell which of those a kernel was given."""
    if len(set(starts)) == len(starts):
        return ()
    first: dict[int, int] = {}
    return tuple(first.setdefault(start, position) for position, start in enumerate(starts))


@dataclass(frozen=True)
class _Result:
    """A tensor that a call returns, as a part of one of its new buffers."""

    buffer: int
    offset: int
    size: int
    shape: list[int]
    element: int


class _Replay:
    """One recorded call. Its graph's buffers are its arguments, those of its results, and its scratch memory."""

    def __init__(
        self,
        runtime: ReplayingRuntime,
        context: Any,
        nodes: Sequence[Node],
        arguments: Sequence[Span],
        allocated: dict[Span, _Request],
        results: Sequence[Any],
    ) -> None:
        if not nodes:
            raise DeviceError("its work could not be recorded")
        self._runtime, self._context = runtime, context
        spans = list(allocated)
        returned: dict[Span, int] = {}

        def described(view: Any) -> _Result:
            found = view.byte_length and Spans(spans).find(runtime.own.address(view.get_buffer()))
            if not found:
                raise DeviceError("it returns an argument or an empty tensor")
            number = returned.setdefault(spans[found[0]], len(returned))
            return _Result(number, found[1], view.byte_length, view.shape, view.element_type)

        self._results = [described(one) if isinstance(one, rt.HalBufferView) else one for one in results]
        self._returned = [allocated[span] for span in returned]
        scratch = [span for span in spans if span not in returned]
        self._scratch = runtime.scratch([allocated[span] for span in scratch])
        self._graph = Graph(runtime.own.stream, nodes, [*arguments, *returned, *scratch])

    def start(self, arguments: list[int]) -> Sequence[Any]:
        runtime = self._runtime
        buffers = list(map(runtime.allocate, self._returned))
        self._graph.launch([*arguments, *map(runtime.own.address, buffers), *self._scratch])
        return [self._view(one, buffers) if isinstance(one, _Result) else one for one in self._results]

    def _view(self, result: _Result, buffers: Sequence[Any]) -> Any:
        buffer = buffers[result.buffer]
        if result.offset:
            buffer = self._runtime.part(self._context, buffer, result.offset, result.size)
        return rt.HalBufferView(buffer, result.shape, result.element)
