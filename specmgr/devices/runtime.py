"""Run whole models in IREE's runtime, on any of the three back ends."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from specmgr.core import elements, numerics
from specmgr.core.agreement import FLIPPED_INTEGERS, Sample, stride
from specmgr.core.calls import Call, Input
from specmgr.core.errors import DeviceError, one_line
from specmgr.core.records import Backend
from specmgr.devices import rocm
from specmgr.devices.base import PIECE_BYTES, Bytes, Run
from specmgr.devices.model_data import input_pattern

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

_LOAD = Path("/proc/loadavg")


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    """Turn the built-in exceptions that IREE's runtime raises into `DeviceError`."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise DeviceError(one_line(error)[:600]) from error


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


def open_driver(backend: Backend) -> Any:
    """Return IREE's driver for a back end. That for HIP loads the library that hip-python does."""
    if backend == "hip":
        rocm.load_hip()
    with runtime_errors():
        return rt.get_driver("local-task" if backend == "cpu" else backend)


class Runtime:
    """Loads compiled models on one device, and calls them."""

    def __init__(self, backend: Backend, ordinal: int) -> None:
        driver = open_driver(backend)
        with runtime_errors():
            self._device = driver.create_device(driver.query_available_devices()[ordinal])
            self._slots = [self._staging(), self._staging()]
        self._backend = backend
        self._instance = rt.VmInstance()
        self._modules: list[Any] = []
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
            rt.create_hal_module(self._instance, self._device),
        ]

    def load(self, vmfb: bytes) -> Any:
        with runtime_errors():
            module = rt.VmModule.copy_buffer(self._instance, vmfb)
            return module, rt.VmContext(self._instance, [*self._modules, module])

    def bind(self, models: Sequence[Any], call: Call) -> list[Run]:
        """Return, for each model, a function that calls it and waits for it.

        They all read one copy of the inputs, since a kernel's time depends on where its inputs lie in memory.
        """
        arguments = self._arguments(call)

        def run(context: Any, function: Any) -> None:
            with runtime_errors():
                context.invoke(function, arguments, rt.VmVariantList(1))

        functions = [(context, module.lookup_function(call.function)) for module, context in models]
        return [functools.partial(run, context, function) for context, function in functions]

    def outputs(self, model: Any, call: Call) -> list[Output]:
        module, context = model
        results = rt.VmVariantList(1)
        with runtime_errors():
            context.invoke(module.lookup_function(call.function), self._arguments(call), results)
            return [self._output(results.get_variant(index)) for index in range(len(results))]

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
        integer = "BOOL_8" if given.element == "i1" else f"INT_{elements.bits(given.element)}"
        allocator, memory, usage = self._device.allocator, rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        with runtime_errors():
            buffer = pattern = allocator.allocate_buffer_copy(memory, usage, self._device, raw)
            if raw.size < size:
                buffer = allocator.allocate_buffer(memory, usage, size)
                starts = range(0, size, raw.size)
                self._copy(pattern, buffer, [(0, start, min(raw.size, size - start)) for start in starts])
            if given.storage:
                return buffer
            kind = getattr(rt.HalElementType, _HAL_FLOATS.get(given.element, integer))
            return rt.HalBufferView(buffer, list(shape), kind)

    def _output(self, result: Any) -> Output:
        if not isinstance(result, rt.VmRef):
            return Output("f64", 8, lambda *_: np.array([result or 0], np.float64).view(np.uint8))
        view = result.deref(rt.HalBufferView, optional=True)
        kind = 8 if view is None else int(view.element_type)
        floats = (ours for ours, name in _HAL_FLOATS.items() if int(getattr(rt.HalElementType, name)) == kind)

        def read(offset: int, size: int, slot: int) -> Bytes:
            staging, mapped = self._slots[slot]
            with runtime_errors():
                self._copy(view.get_buffer(), staging, [(offset, 0, size)])
            return np.asarray(mapped[:size])

        return Output(next(floats, f"i{kind & 0xFF}"), 0 if view is None else view.byte_length, read)

    def _staging(self) -> tuple[Any, Bytes]:
        visible = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING
        buffer = self._device.allocator.allocate_buffer(visible, usage, PIECE_BYTES)
        return buffer, buffer.map().asarray([PIECE_BYTES], np.dtype(np.uint8))

    def _copy(self, source: Any, target: Any, ranges: Sequence[tuple[int, int, int]]) -> None:
        commands = rt.HalCommandBuffer(self._device)
        for source_offset, target_offset, size in ranges:
            commands.copy(source, target, source_offset, target_offset, size)
        commands.end()
        done = self._device.create_semaphore(0)
        self._device.queue_execute(commands, [], [(done, 1)])
        done.wait(1)
