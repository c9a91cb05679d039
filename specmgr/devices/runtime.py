"""Run whole models in IREE's runtime, on any of the three back ends."""

import contextlib
import ctypes
import functools
import math
import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np

from specmgr.core import elements, numerics
from specmgr.core.agreement import FLIPPED_INTEGERS, Sample, stride
from specmgr.core.calls import BUFFERS, GET, READ, SET, WAIT, Call, Input, Request, Slot, twin_name
from specmgr.core.errors import DeviceError, one_line
from specmgr.core.records import Backend
from specmgr.core.worker import usable_cores
from specmgr.devices import cuda_memory, rocm
from specmgr.devices.base import PIECE_BYTES, Bytes, Run, Span
from specmgr.devices.model_data import input_pattern
from specmgr.iree.vmfb import open_module

_HAL_FLOATS = {
    "f16": "FLOAT_16",
    "f32": "FLOAT_32",
    "f64": "FLOAT_64",
    "bf16": "BFLOAT_16",
    "f8E4M3FN": "FLOAT_8_E4M3_FN",
    "f8E4M3FNUZ": "FLOAT_8_E4M3_FNUZ",
    "f8E5M2": "FLOAT_8_E5M2",
    "f8E5M2FNUZ": "FLOAT_8_E5M2_FNUZ",
    "f8E8M0FNU": "FLOAT_8_E8M0_FNU",
    "complex<f32>": "COMPLEX_64",
    "complex<f64>": "COMPLEX_128",
}

_ELEMENTS = {
    int(getattr(rt.HalElementType, name)): ours for ours, name in {**_HAL_FLOATS, "i1": "BOOL_8"}.items()
}

_PUSHES = {int: rt.VmVariantList.push_int, float: rt.VmVariantList.push_float}
_LOAD = Path("/proc/loadavg")
# A thread that has slept wakes tens of microseconds late, which matters little to a call that is longer than this.
_POLL_S = 0.002
# IREE launches kernels from one thread and waits for them in another, and polling must take a core from neither.
_CORES_TO_POLL = 4


class DeviceValue(NamedTuple):
    """A user's value, on the device if it is a tensor."""

    form: Hashable
    """All that a function's host code can see of it: a tensor's shape and type, or a number."""
    span: Span | None
    """None if only IREE knows where its memory is."""
    value: Callable[[], Any]
    """Returns its buffer view or its number. Making the view of PyTorch's tensor takes several microseconds."""


Wait = Callable[[], None]
Start = Callable[[Any], tuple[Any, Wait]]
"""Takes a call's arguments, and returns its results with a function that waits until they have their values."""
Caller = Callable[[Sequence[DeviceValue]], tuple[Sequence[Any], Wait]]
"""The same, for a user's arguments. Its results are buffer views and numbers."""

RUNTIME_ERRORS = (RuntimeError, ValueError, IndexError)
"""The built-in exceptions that IREE's runtime raises."""


# IREE passes on an exception of `cuda_memory.Allocation` only as text, with its traceback first.
_FROM_PYTHON = re.compile(
    r"from Python module: Traceback.*\n(?: .*\n)*(\w+): (.*?)(?:; while calling|$)", re.MULTILINE
)


def device_error(error: Exception) -> DeviceError | KeyboardInterrupt:
    """Return what to raise in place of one of `RUNTIME_ERRORS`."""
    if inner := _FROM_PYTHON.search(str(error)):
        if inner[1] == KeyboardInterrupt.__name__:
            return KeyboardInterrupt()
        return DeviceError(inner[2])
    return DeviceError(one_line(error)[:600])


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    """Turn `RUNTIME_ERRORS` into `DeviceError`. This takes a microsecond, so a model's calls catch them directly."""
    try:
        yield
    except RUNTIME_ERRORS as error:
        raise device_error(error) from error


def yield_to_workers() -> None:
    """Keep the calling thread from preempting the CPU device's workers when it wakes.

    It would then spin on a core whose worker it is waiting for, until the scheduler's next tick. That adds
    up to 4 ms to as many as a third of the calls. Some sandboxes have no other policy, and stay noisy.

    While other programs want every core, the thread must preempt them, or each call would end only at a tick,
    and a fast kernel would seem as slow as any other. So call this again between batches of samples.
    """
    with contextlib.suppress(OSError):
        runnable = int(_LOAD.read_text().split()[3].partition("/")[0])
        policy = os.SCHED_OTHER if runnable > (os.cpu_count() or 1) else os.SCHED_BATCH
        os.sched_setscheduler(0, policy, os.sched_param(0))


def wait_for_fence(fence: Any, poll_s: float) -> None:
    """Poll a fence for some time, as CUDA does for a stream, and then sleep until it is reached."""
    end = time.perf_counter() + poll_s
    try:
        while time.perf_counter() < end:
            if fence.wait(0):  # Unlike a semaphore's `query`, this lets Python's other threads run.
                return
    except KeyboardInterrupt:  # The device may still be writing to the caller's tensors.
        fence.wait()
        raise
    fence.wait()


@dataclass(frozen=True)
class Output:
    """One result of a model. A tensor stays on the device, and is read in pieces."""

    element: str
    size_bytes: int
    read: Callable[[int, int, int], Bytes]
    """Takes an offset, a size of at most `PIECE_BYTES`, and a slot, as `Device.read` does."""

    def sample(self) -> Sample:
        kind = elements.dtype(self.element)
        count = self.size_bytes // kind.itemsize
        step, picked = stride(count), [np.empty(0, kind)]
        for offset in range(0, self.size_bytes, PIECE_BYTES):
            piece = self.read(offset, min(PIECE_BYTES, self.size_bytes - offset), 0).view(kind)
            picked.append(piece[-(offset // kind.itemsize) % step :: step].copy())
        return Sample.from_picked(count, np.concatenate(picked))

    def mismatch(self, expected: "Output", tolerance: float) -> str | None:
        if self.size_bytes != expected.size_bytes:
            return f"there are {self.size_bytes} bytes, not {expected.size_bytes}"
        kind = elements.dtype(self.element)
        for offset in range(0, self.size_bytes, PIECE_BYTES):
            size = min(PIECE_BYTES, self.size_bytes - offset)
            actual, wanted = self.read(offset, size, 0), expected.read(offset, size, 1)
            may_flip = tolerance and not elements.is_float(self.element)
            if may_flip and np.mean(actual.view(kind) != wanted.view(kind)) <= FLIPPED_INTEGERS:
                continue
            if found := numerics.mismatch(actual, wanted, self.element, tolerance, offset // kind.itemsize):
                return found
        return None


@dataclass
class Model:
    """A loaded model."""

    module: Any
    context: Any
    gpu: Any = None
    """Its device, unless that is the CPU."""
    reset: Run = lambda: None
    """Puts its globals back as they were when it was loaded."""

    @functools.cached_property
    def _wait(self) -> Any:
        """None if it has no state."""
        return self.module.lookup_function(WAIT)

    @property
    def has_state(self) -> bool:
        return self._wait is not None

    def starter(self, name: str) -> Start:
        """Return the fastest way to call a function. On a GPU, that is to poll for the end of its asynchronous twin."""
        twin = self._twin(name)
        function, invoke, nothing = (
            twin or self.module.lookup_function(name),
            self.context.invoke,
            rt.HalFence(0),
        )
        poll_s = _POLL_S if usable_cores() >= _CORES_TO_POLL else 0.0

        def wait(done: Any) -> None:
            try:
                if done:
                    wait_for_fence(done, poll_s)
                if self._wait:  # What a call writes to the globals may go on after it has returned.
                    invoke(self._wait, none := rt.VmVariantList(0), none)
            except RUNTIME_ERRORS as error:
                raise device_error(error) from error

        def start(arguments: Any) -> tuple[Any, Wait]:
            done = None
            try:
                if twin:  # A semaphore that has failed stays so, and therefore each call has its own.
                    arguments.push_ref(nothing)
                    arguments.push_ref(done := rt.HalFence.create_at(self.gpu.create_semaphore(0), 1))
                invoke(function, arguments, results := rt.VmVariantList(1))
            except RUNTIME_ERRORS as error:
                raise device_error(error) from error
            return results, functools.partial(wait, done)

        return start

    def bind(self, name: str, arguments: Any = None) -> Callable[[], Any]:
        """Return a function that makes a call with these arguments, waits for its end, and returns its results."""
        start, given = self.starter(name), arguments or rt.VmVariantList(0)
        # A twin's fences are appended to its arguments, so it needs a new list each time.
        values = [given.get_variant(place) for place in range(len(given))] if self._twin(name) else None

        def run() -> Any:
            results, wait = start(given if values is None else _listed(values))
            wait()
            return results

        return run

    def _twin(self, name: str) -> Any:
        """Only an imported function has one."""
        return self.gpu and self.module.lookup_function(twin_name(name))


def _listed(values: Sequence[Any]) -> Any:
    listed = rt.VmVariantList(len(values) + 2)
    for value in values:
        _PUSHES.get(type(value), rt.VmVariantList.push_ref)(listed, value)
    return listed


@dataclass(frozen=True)
class BoundCall:
    """One call of a request, with its arguments on the device."""

    reset: Run
    """Puts the model's globals and the call's arguments back as they were before it."""
    run: Run


def open_driver(backend: Backend) -> Any:
    """Return IREE's driver for a back end. That for HIP loads the library that hip-python does."""
    if backend == "hip":
        rocm.load_hip()
    with runtime_errors():
        return rt.get_driver("local-task" if backend == "cpu" else backend)


def new_device(backend: Backend, ordinal: int) -> tuple[Any, Any]:
    """Return a driver and its device, which last as long as the process."""
    # With its own pool, CUDA's driver sleeps until each call has ended, and cannot export a result.
    is_cached = backend == "cuda"
    driver = _without_pool(backend) if is_cached else open_driver(backend)
    with runtime_errors():
        if not 0 <= ordinal < len(devices := driver.query_available_devices()):
            raise DeviceError(f"there is no {backend} device {ordinal}")
        allocators = [cuda_memory.CACHING_ALLOCATOR] if is_cached else None
        device = driver.create_device(devices[ordinal], allocators=allocators)
    # A buffer does not keep its device alive, and crashes if it is freed later. A user's tensor may hold one until
    # the interpreter has all but ended, so the device is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    rt._binding.disable_leak_checker()
    return driver, device


shared_device = functools.cache(new_device)


def _without_pool(backend: Backend) -> Any:
    """Make a driver that allocates synchronously. It reads the process's flag only as it is made."""
    rt.flags.parse_flags(f"--{backend}_async_allocations=false")
    try:
        with runtime_errors():
            return rt._binding.create_hal_driver(backend)
    finally:
        rt.flags.parse_flags(f"--{backend}_async_allocations=true")


def hal_type(element: str) -> Any:
    integer = "BOOL_8" if element == "i1" else f"INT_{elements.bits(element)}"
    return getattr(rt.HalElementType, _HAL_FLOATS.get(element, integer))


def element_of(view: Any) -> str:
    """Return the type of a buffer view's elements. Integers have no sign in IREE."""
    kind = int(view.element_type)
    return _ELEMENTS.get(kind) or f"i{kind & 0xFF}"


class Runtime:
    """Loads compiled models on one device, and calls them."""

    def __init__(self, backend: Backend, ordinal: int, device: Any = None) -> None:
        self.device = device or shared_device(backend, ordinal)[1]
        self._backend = backend
        self._instance = rt.VmInstance()
        self._modules: list[Any] = []
        self._rounds_sizes = False
        self.tameness = 0
        """Of the inputs that it makes. See `model_data`."""

    def prepare_to_time(self) -> None:
        """Call this before each batch of timed calls."""
        if self._backend == "cpu":
            yield_to_workers()

    def provide_weights(self, indexes: Mapping[str, Any]) -> None:
        """Have the models that are loaded from now on take their weights from these indexes, by scope."""
        providers = [index.create_provider(scope=scope) for scope, index in indexes.items()]
        self._modules = [
            rt.create_io_parameters_module(self._instance, *providers),
            rt.create_hal_module(self._instance, self.device),
        ]

    def load(self, vmfb: bytes | memoryview, can_reset: bool = True) -> Model:
        """Load a model. One that `can_reset` keeps a copy of its initial state."""
        with runtime_errors():
            module = open_module(self._instance, vmfb)
            varies = self._backend == "cuda" and cuda_memory.sizes_can_vary(vmfb, module)
            modules = self._modules
            if allocation := self._allocation(varies):
                module = open_module(self._instance, allocation.redirected(vmfb))
                modules = [*modules, allocation.module()]
            context = rt.VmContext(self._instance, [*modules, module])
        if allocation and varies:  # Its calls and their uploads then ask CUDA's cache for only a few sizes.
            allocation.rounds = self._rounds_sizes = True
        model = Model(module, context, None if self._backend == "cpu" else self.device)
        return replace(model, reset=self._snapshot(model)) if can_reset else model

    def _allocation(self, sizes_vary: bool) -> cuda_memory.Allocation | None:
        """Return what gives a model its memory, or None to leave that to IREE."""
        return cuda_memory.Allocation(self.device.allocator) if sizes_vary else None

    def caller(self, model: Model, name: str) -> Caller:
        """Return the fastest way to call a function with a user's arguments."""
        start = model.starter(name)

        def call(arguments: Sequence[DeviceValue]) -> tuple[Sequence[Any], Wait]:
            results, wait = start(_listed([one.value() for one in arguments]))
            found = map(results.get_variant, range(len(results)))
            return [one.deref(rt.HalBufferView) if isinstance(one, rt.VmRef) else one for one in found], wait

        return call

    def bind(self, models: Sequence[Model], request: Request) -> list[list[BoundCall]]:
        """Return, for each call and each model, how to make that call from the state that the earlier ones leave.

        The models all read one copy of the inputs, since a kernel's time depends on where its inputs lie in memory.
        """
        bound: list[list[BoundCall]] = []
        for call in request:
            resets = [model.reset for model in models]
            for number, (model, before) in enumerate(zip(models, bound[-1] if bound else (), strict=False)):
                if model.has_state:
                    before.reset()
                    before.run()
                    resets[number] = self._snapshot(model)
            arguments = self._arguments(call)
            updated = [
                arguments.get_as_object(n, rt.HalBufferView)
                for n, one in enumerate(call.inputs)
                if one.updated
            ]
            restore = self._saved([(view.get_buffer(), view.byte_length) for view in updated])
            runs = (model.bind(call.function, arguments) for model in models)
            bound.append(
                [BoundCall(_both(reset, restore), run) for reset, run in zip(resets, runs, strict=True)]
            )
        return bound

    def outputs(self, model: Model, request: Request) -> dict[Slot, Output]:
        """Run a request from the model's initial state."""
        found = {}
        # Each model and size leaves buffers of its own in the cache. IREE frees those twice, which CUDA ignores unless
        # another thread allocates meanwhile, so `load` does not do this in a user's process.
        with runtime_errors():
            self.device.allocator.trim()
        model.reset()
        for place, call in enumerate(request):
            results = model.bind(call.function, arguments := self._arguments(call))()
            for number in range(len(results)):
                found[Slot("result", call.function, place, number)] = self._output(results, number)
            for number in (number for number, given in enumerate(call.inputs) if given.updated):
                found[Slot("argument", call.function, place, number)] = self._output(arguments, number)
        for name in (name for name in model.module.function_names if name.startswith(READ)):
            found[Slot("global", name.removeprefix(READ))] = self._output(model.bind(name)(), 0)
        return found

    def upload(self, data: Bytes) -> Any:
        """Return a buffer that starts with a copy of some bytes."""
        if self._rounds_sizes:
            data = np.concatenate([data, np.empty(cuda_memory.rounded(data.size) - data.size, np.uint8)])
        memory, usage = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        with runtime_errors():
            return self.device.allocator.allocate_buffer_copy(memory, usage, self.device, data)

    def download(self, view: Any) -> Bytes:
        """Return a copy of a buffer view's bytes."""
        data = np.empty(view.byte_length, np.uint8)
        for start in range(0, data.size, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            piece[:] = self._read(view, start, piece.size, 0)
        return data

    def _snapshot(self, model: Model) -> Run:
        """Return a function that puts a model's globals back as they are now."""
        if not model.has_state:
            return lambda: None
        values, memory = model.bind(GET)(), model.bind(BUFFERS)()
        # A global that has not been stored to yet may have no buffer.
        handles = (memory.get_variant(index) for index in range(len(memory)))
        buffers = filter(None, (one.deref(rt.HalBuffer, optional=True) for one in handles if one))
        return _both(
            self._saved([(buffer, buffer.byte_length()) for buffer in buffers]), model.bind(SET, values)
        )

    def _saved(self, buffers: Sequence[tuple[Any, int]]) -> Run:
        """Copy buffers of the given sizes, and return a function that writes the copies back."""
        pairs = [(buffer, self._allocate(size), size) for buffer, size in buffers if size]
        self._copy([(buffer, copy, 0, 0, size) for buffer, copy, size in pairs])
        return functools.partial(self._copy, [(copy, buffer, 0, 0, size) for buffer, copy, size in pairs])

    def _arguments(self, call: Call) -> Any:
        arguments = rt.VmVariantList(len(call.inputs))
        for seed, given in enumerate(call.inputs):
            if given.shape is not None:
                arguments.push_ref(self._upload(given, given.shape, seed))
            elif given.element.startswith("!") or given.data is None:
                raise DeviceError(f"@{call.function} takes a {given.element}, which specmgr cannot make")
            elif elements.is_float(given.element):
                arguments.push_float(float(given.data))
            else:
                arguments.push_int(int(given.data))
        return arguments

    def _upload(self, given: Input, shape: tuple[int, ...], seed: int) -> Any:
        """Make an argument's buffer. Random values are uploaded once, and repeated on the device."""
        size = elements.size_bytes(given.element, math.prod(shape))
        raw = np.ravel(input_pattern(given, seed, self.tameness)).view(np.uint8)[:size]
        buffer = pattern = self.upload(raw)
        if raw.size < size:
            buffer, starts = self._allocate(size), range(0, size, raw.size)
            self._copy([(pattern, buffer, 0, start, min(raw.size, size - start)) for start in starts])
        with runtime_errors():
            return buffer if given.storage else rt.HalBufferView(buffer, list(shape), hal_type(given.element))

    def _allocate(self, size: int) -> Any:
        with runtime_errors():
            return self.device.allocator.allocate_buffer(
                rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, size
            )

    def _output(self, values: Any, index: int) -> Output:
        with runtime_errors():
            result = values.get_variant(index)
        if not isinstance(result, rt.VmRef):
            return Output("f64", 8, lambda *_: np.array([result or 0], np.float64).view(np.uint8))
        if (view := result.deref(rt.HalBufferView, optional=True)) is None:
            return Output("i8", 0, lambda *_: np.empty(0, np.uint8))
        return Output(element_of(view), view.byte_length, functools.partial(self._read, view))

    def _read(self, view: Any, offset: int, size: int, slot: int) -> Bytes:
        staging, mapped = self._slots[slot]
        self._copy([(view.get_buffer(), staging, offset, 0, size)])
        return np.asarray(mapped[:size])

    @functools.cached_property
    def _slots(self) -> list[tuple[Any, Bytes]]:
        with runtime_errors():
            return [self._staging(), self._staging()]

    def _staging(self) -> tuple[Any, Bytes]:
        visible = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING
        buffer = self.device.allocator.allocate_buffer(visible, usage, PIECE_BYTES)
        return buffer, buffer.map().asarray([PIECE_BYTES], np.dtype(np.uint8))

    def _copy(self, ranges: Sequence[tuple[Any, Any, int, int, int]]) -> None:
        """Each range has a source and a target, an offset into each, and a size."""
        if not ranges:
            return
        with runtime_errors():
            commands = rt.HalCommandBuffer(self.device)
            for one in ranges:
                commands.copy(*one)
            commands.end()
            done = self.device.create_semaphore(0)
            self.device.queue_execute(commands, [], [(done, 1)])
            done.wait(1)


def _both(first: Run, second: Run) -> Run:
    def run() -> None:
        first()
        second()

    return run
