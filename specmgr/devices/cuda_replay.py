"""Replay a loaded model's calls as CUDA graphs.

IREE hands each call to another thread, which launches the kernels one at a time, and a third reports their end. That
can take as long as the kernels do. So once a function is called again with the same shapes, IREE's launches are
recorded, and later calls start them all at once, with the addresses of their own arguments and results.
"""

import collections
import functools
import logging
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt

from specmgr.core.calls import twin_name, user_functions
from specmgr.core.errors import DeviceError
from specmgr.devices.base import Span
from specmgr.devices.cuda_graph import Graph, Node, Spans
from specmgr.devices.cuda_sharing import MemoryRequest, RecordingAllocation, SharedGpu, shared_gpu
from specmgr.devices.runtime import Caller, DeviceValue, Model, Runtime, Wait
from specmgr.iree.bytecode import HostCode, read_host_code

_log = logging.getLogger(__name__)

_MOST_GRAPHS = 64
"""Of one function."""
_MOST_COUNTED_FORMS = 4096


def replaying_runtime(vmfb: bytes | memoryview, public: Sequence[str], ordinal: int) -> Runtime | None:
    """Return a runtime for a module with these public functions, unless none of their calls can be replayed."""
    called = [twin_name(name) if twin_name(name) in public else name for name in user_functions(public)]
    try:
        host_code = read_host_code(vmfb, called)
        for name, obstacle in host_code.obstacles.items():
            _log.info("@%s is not replayed as a CUDA graph, since %s", name, obstacle)
        if len(host_code.obstacles) < len(called):
            return ReplayingRuntime(shared_gpu(ordinal), host_code)
    except (DeviceError, OSError) as error:
        _log.info("no call is replayed as a CUDA graph, since %s", error)
    return None


class ReplayingRuntime(Runtime):
    """A runtime for one model. A recording has all that one of IREE's devices does, so the model has its own."""

    def __init__(self, gpu: SharedGpu, host_code: HostCode) -> None:
        device, self.recorder = borrowed = gpu.lend_device()
        weakref.finalize(self, gpu.idle_devices.append, borrowed)
        super().__init__("cuda", gpu.ordinal, device)
        self.gpu, self._obstacles = gpu, host_code.obstacles
        self.allocation = RecordingAllocation(gpu, device, host_code.leaves_work)

    def _allocation(self, sizes_vary: bool) -> RecordingAllocation:
        return self.allocation

    def caller(self, model: Model, name: str) -> Caller:
        self.allocation.wait()
        in_iree = super().caller(model, name)

        def in_iree_to_the_end(arguments: Sequence[DeviceValue]) -> tuple[Sequence[Any], Wait]:
            self.allocation.fences.clear()  # Those of a call that failed may never be reached.
            results, wait = in_iree(arguments)

            def wait_for_all() -> None:
                try:
                    wait()
                except KeyboardInterrupt:
                    self.allocation.wait()
                    raise
                self.allocation.wait()

            return results, wait_for_all

        if name in self._obstacles or twin_name(name) in self._obstacles:
            return in_iree_to_the_end
        return _Function(self, name, in_iree_to_the_end, model.context).start

    def subspan(self, context: Any, buffer: Any, offset: int, size: int) -> Any:
        """Return a part of a buffer. The bindings cannot make one, but the module that compiled code calls can."""
        given, results = rt.VmVariantList(3), rt.VmVariantList(1)
        given.push_ref(buffer)
        given.push_int(offset)
        given.push_int(size)
        context.invoke(self._subspan, given, results)
        return results.get_as_object(0, rt.HalBuffer)

    @functools.cached_property
    def _subspan(self) -> Any:
        *_, hal = self._modules
        return hal.lookup_function("buffer.subspan")


class _Function:
    """Decides for each call of a function whether to replay it, to record it, or to leave it to IREE."""

    def __init__(self, runtime: ReplayingRuntime, name: str, in_iree: Caller, context: Any) -> None:
        self._runtime, self._name, self._in_iree, self._context = runtime, name, in_iree, context
        self._replays: dict[Hashable, _Replay | None] = {}
        """By the form of a call. None stands for one that cannot be replayed."""
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def start(self, arguments: Sequence[DeviceValue]) -> tuple[Sequence[Any], Wait]:
        gpu = self._runtime.gpu
        spans = [one.span or gpu.span(one.value()) for one in arguments]
        starts = [start for start, _ in spans]
        form = (*[one.form for one in arguments], _aliases(starts))
        if replay := self._replays.get(form):
            try:
                return replay.start(starts), gpu.stream.wait
            except DeviceError as error:
                self._give_up(form, error)
            except KeyboardInterrupt:  # The device may be writing to memory that is about to be freed.
                gpu.stream.wait()
                raise
        elif self._is_due(form) and not Spans(spans).are_ambiguous:
            return self._record(form, arguments, spans), lambda: None
        return self._in_iree(arguments)

    def _is_due(self, form: Hashable) -> bool:
        """A recording costs as much as some thirty replays gain, so each further one waits for one more call."""
        if form in self._replays or len(self._replays) >= _MOST_GRAPHS:
            return False
        if len(self._counts) >= _MOST_COUNTED_FORMS:
            self._counts.clear()
        self._counts[form] += 1
        return self._counts[form] >= 2 + len(self._replays)

    def _record(
        self, form: Hashable, arguments: Sequence[DeviceValue], spans: Sequence[Span]
    ) -> Sequence[Any]:
        runtime = self._runtime
        with runtime.allocation.recording() as allocated, runtime.recorder.recording() as nodes:
            results, wait = self._in_iree(arguments)
            wait()
        try:
            self._replays[form] = _Replay(runtime, self._context, nodes, spans, allocated, results)
            _log.info("a call of @%s is recorded as a CUDA graph of %d nodes", self._name, len(nodes))
        except DeviceError as error:
            self._give_up(form, error)
        return results

    def _give_up(self, form: Hashable, error: DeviceError) -> None:
        _log.info("a call of @%s is not replayed as a CUDA graph, since %s", self._name, error)
        self._replays[form] = None


def _aliases(starts: list[int]) -> tuple[int, ...]:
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
        allocated: Mapping[Span, MemoryRequest],
        results: Sequence[Any],
    ) -> None:
        if not nodes:
            raise DeviceError("its work could not be recorded")
        self._runtime, self._context, gpu = runtime, context, runtime.gpu
        spans = list(allocated)
        index = Spans(spans)
        returned: dict[Span, int] = {}

        def described(view: Any) -> _Result:
            if (found := index.find(gpu.span(view)[0])) is None:
                raise DeviceError("it returns an argument or an empty tensor")
            number = returned.setdefault(spans[found[0]], len(returned))
            return _Result(number, found[1], view.byte_length, view.shape, view.element_type)

        self._results = [described(one) if isinstance(one, rt.HalBufferView) else one for one in results]
        self._returned = [allocated[span] for span in returned]
        scratch = [span for span in spans if span not in returned]
        self._scratch = gpu.scratch([allocated[span] for span in scratch])
        self._graph = Graph(gpu.stream, nodes, [*arguments, *returned, *scratch])

    def start(self, arguments: list[int]) -> Sequence[Any]:
        gpu = self._runtime.gpu
        buffers = list(map(gpu.allocate, self._returned))
        self._graph.launch([*arguments, *map(gpu.address, buffers), *self._scratch])
        return [self._view(one, buffers) if isinstance(one, _Result) else one for one in self._results]

    def _view(self, result: _Result, buffers: Sequence[Any]) -> Any:
        buffer = buffers[result.buffer]
        if result.offset:
            buffer = self._runtime.subspan(self._context, buffer, result.offset, result.size)
        return rt.HalBufferView(buffer, result.shape, result.element)
