"""Run generated kernels in Triton's interpreter, and compare them with IREE's code for the CPU."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from specmgr.core import elements, numerics
from specmgr.core.worker import Worker
from specmgr.devices import open_device
from specmgr.devices.base import host_bytes
from specmgr.generators.triton import write_kernel
from specmgr.generators.triton.compile import load_kernel
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.executables import interpret
from specmgr.iree.ir.graph import SUBSPAN
from specmgr.iree.ir.mlir import find_ops, operand_group
from specmgr.measure.buffers import Buffers
from specmgr.measure.reference.dispatches import cpu_code, cpu_flags

TORCH_TYPES = {
    **{"f32": "float32", "f16": "float16", "bf16": "bfloat16", "f8E5M2": "float8_e5m2"},
    **{"i4": "int8", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64"},
}


def interpreter():
    """Start a worker for `mismatches`. Triton decides on its interpreter as it is imported."""
    return Worker(Compiler, cpu_flags(()), environment={"TRITON_INTERPRET": "1"})


def mismatches(compiler, dispatch, points, edit=None, values=None):
    """Say how the kernel of each point differs from the CPU, at each launch. `edit` is an old and a new text.

    `values` has, by element type, what the inputs of that type hold. Only the first launch is run with those.
    """
    artifact = cpu_code(compiler, dispatch, compiler.parse(dispatch.module))
    found = []
    for index in range(1 if values else len(dispatch.launches) - dispatch.extremes):
        with (
            contextlib.closing(open_device("cpu", 0, flushes=False)) as device,
            contextlib.closing(Buffers(device, dispatch, index)) as buffers,
            buffers.load(artifact) as default,
        ):
            buffers.fill_inputs()
            for one in buffers.launch.tensors:
                if one.element in (values or {}) and not one.written:
                    given = np.asarray(values[one.element], elements.dtype(one.element)).reshape(-1)
                    assert given.nbytes == one.size_bytes
                    device.write(buffers._buffers[one.binding] + one.offset, given.view(np.uint8))
            buffers.reset_outputs()
            default()
            buffers.expect(default)
            parts = _parts(compiler, dispatch, buffers.launch)
            places = [host_bytes(buffers._buffers[binding] + start, size) for binding, start, size in parts]
            for knobs in points:
                buffers.reset_outputs()
                kernel = write_kernel(dispatch, knobs)
                _launch(
                    dispatch,
                    buffers.launch,
                    replace(kernel, text=kernel.text.replace(*edit or ("", ""))),
                    places,
                )
                if mismatch := buffers.mismatch():
                    found.append(f"{knobs} at {buffers.launch.workload}: {mismatch}")
    return found


def outputs(compiler, dispatch, knobs, inputs):
    """Run a kernel on these arrays, and return what it writes."""
    launch, given = dispatch.launches[0], iter(inputs)
    places = [
        np.full(one.size_bytes, numerics.POISON, np.uint8)
        if one.written
        else next(given).reshape(-1).view(np.uint8)
        for one in launch.tensors
    ]
    _launch(dispatch, launch, write_kernel(dispatch, knobs), places)
    pairs = zip(launch.tensors, places, strict=True)
    return [place.view(elements.dtype(one.element)) for one, place in pairs if one.written]


def _parts(compiler, dispatch, launch):
    """Yield the binding, the offset and the size of each of a graph's buffers."""
    [function] = find_ops(module := compiler.parse(dispatch.graph.text), "func.func")
    values = interpret(function, launch.constants)
    for buffer, op in zip(dispatch.graph.buffers, find_ops(module, SUBSPAN), strict=True):
        offset = sum(values.known[own] for own in operand_group(op, 0))
        assert offset % buffer.alignment_bytes == 0
        size = elements.size_bytes(buffer.element, math.prod(values.shape(op.result)))
        yield op.attributes["binding"].value, offset, size


def _launch(dispatch, launch, kernel, places):
    import torch

    graph = dispatch.graph
    sizes = {name: launch.workload[place] for name, (place, _) in graph.sizes.items()}
    assert all(sizes[name] % multiple == 0 for name, (_, multiple) in graph.sizes.items())
    # The interpreter tells tensors apart by their addresses, so those that start together get one storage.
    longest = {place.ctypes.data: torch.from_numpy(place) for place in sorted(places, key=len)}
    tensors = [
        longest[place.ctypes.data][: len(place)].view(getattr(torch, TORCH_TYPES[buffer.element]))
        for buffer, place in zip(graph.buffers, places, strict=True)
    ]
    constants = [int(np.uint32(own).view(np.int32)) for own in launch.constants] if graph.constants else []
    with _strict_interpreter(places, "is_second" in kernel.text), np.errstate(all="ignore"):
        few = kernel.shortcut and kernel.shortcut.size.where(sizes).constant <= kernel.shortcut.limit
        grid = ((kernel.shortcut if few else kernel).programs.where(sizes).constant,)
        load_kernel(kernel.text)[grid](*tensors, *sizes.values(), *constants)


@contextlib.contextmanager
def _strict_interpreter(places, is_joined):
    """Make the interpreter refuse an access outside the tensors, and treat bf16 and NaNs as a GPU does."""
    from unittest import mock

    import ml_dtypes
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def checked(name, mask_place):
        def access(self, pointers, *others, **options):
            addresses, mask = (
                pointers.data,
                np.broadcast_to(others[mask_place].data != 0, pointers.data.shape),
            )
            # A joined product reads each half of its tile from a tensor of its own.
            parts = 2 if is_joined and name.endswith("load") and addresses.shape[-1] > 1 else 1
            for own, used in zip(*(np.split(whole, parts, -1) for whole in (addresses, mask)), strict=True):
                within = (
                    ((own[used] >= one.ctypes.data) & (own[used] < one.ctypes.data + one.size)).all()
                    for one in places
                )
                assert any(within), f"{name} goes out of bounds"
            return original(self, pointers, *others, **options)

        original = getattr(InterpreterBuilder, name)
        return mock.patch.object(InterpreterBuilder, name, access)

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def dot(self, a, b, *others):
        return plain_dot(self, widened(a), widened(b), *others)

    def cast(self, value, wanted):
        if wanted.scalar == tl.bfloat16:
            return TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return plain_cast(self, widened(value), wanted)

    ignoring_nans = {
        "create_maxnumf": lambda self, a, b: self.binary_op(a, b, np.fmax),
        "create_minnumf": lambda self, a, b: self.binary_op(a, b, np.fmin),
    }
    plain_dot, plain_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl
    with (
        checked("create_masked_load", 0),
        checked("create_masked_store", 1),
        mock.patch.multiple(InterpreterBuilder, create_dot=dot, cast_impl=cast, **ignoring_nans),
    ):
        yield
