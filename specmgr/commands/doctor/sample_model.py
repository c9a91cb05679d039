"""The model that `doctor` runs, and the code that runs it in a device's worker.

Its inputs are small integers, so every sum is exact in any order and the results must equal NumPy's.
"""

import contextlib
import statistics

import numpy as np
from numpy.typing import NDArray

from specmgr.bench import Timer, Timing
from specmgr.core import numerics
from specmgr.core.calls import Call, Input
from specmgr.core.errors import DeviceError
from specmgr.core.records import Artifact, Backend, Dispatch
from specmgr.devices import open_device
from specmgr.devices.base import Bytes

# It is in f32 because every chip compiles that. It has two dispatches so that the runtime must allocate between them.
MODEL = """
func.func @main(%a: tensor<256x128xf32>, %b: tensor<128x192xf32>, %c: tensor<192x64xf32>) -> tensor<256x64xf32> {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.empty() : tensor<256x192xf32>
  %wide_zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<256x192xf32>) -> tensor<256x192xf32>
  %ab = linalg.matmul ins(%a, %b : tensor<256x128xf32>, tensor<128x192xf32>)
      outs(%wide_zeros : tensor<256x192xf32>) -> tensor<256x192xf32>
  %narrow = tensor.empty() : tensor<256x64xf32>
  %narrow_zeros = linalg.fill ins(%zero : f32) outs(%narrow : tensor<256x64xf32>) -> tensor<256x64xf32>
  %abc = linalg.matmul ins(%ab, %c : tensor<256x192xf32>, tensor<192x64xf32>)
      outs(%narrow_zeros : tensor<256x64xf32>) -> tensor<256x64xf32>
  return %abc : tensor<256x64xf32>
}
"""
TIMING = Timing(warmup_ms=25, rep_ms=50)

_SHAPES = ((256, 128), (128, 192), (192, 64))
_PAGE_BYTES = 4096


class FirstDispatch:
    """Launches the model's first matmul in a child process, as `tune` launches a candidate."""

    def __init__(self, backend: Backend, ordinal: int) -> None:
        self._device = open_device(backend, ordinal, flushes=True)
        self._loaded = contextlib.ExitStack()

    def launch(self, dispatch: Dispatch, artifact: Artifact) -> None:
        device, launch = self._device, dispatch.launches[0]
        buffers = [device.allocate(size) for size in launch.binding_bytes]
        inputs = {matrix.nbytes: matrix for matrix in _inputs()}
        for tensor in launch.tensors:
            address = buffers[tensor.binding] + tensor.offset
            if tensor.written:
                self._output = (address, tensor.size_bytes)
            else:
                device.write(address, inputs[tensor.size_bytes].ravel().view(np.uint8))
        loaded = device.load(artifact.code, artifact.kernels[0], launch, buffers)
        self._run = self._loaded.enter_context(loaded)
        self._launch_once()

    def compare(self) -> int:
        a, b, _ = _inputs()
        return _compare(self._device.read(*self._output, 0), a @ b)

    def time_twice(self) -> list[float]:
        with contextlib.closing(Timer(self._device, TIMING)) as timer:
            return [statistics.median(timer.do_bench(self._run)) for _ in range(2)]

    def flush(self) -> tuple[str, ...]:
        """Check that a flush fills its whole buffer and leaves the kernel correct. Return the device's warnings."""
        device, size = self._device, self._device.info.last_level_cache_bytes
        start = device.allocate(size)
        ends = (start, start + size - _PAGE_BYTES)
        for end in ends:
            device.fill(end, _PAGE_BYTES, numerics.POISON)
        device.flush_instructions()
        device.fill(start, size, 0)
        if any(device.read(end, _PAGE_BYTES, 0).any() for end in ends):
            raise DeviceError(f"a fill of {size >> 20} MiB did not reach both ends of its buffer")
        device.free(start)
        self._launch_once()
        self.compare()
        return device.info.warnings

    def _launch_once(self) -> None:
        self._device.fill(*self._output, numerics.POISON)
        self._run()
        self._device.synchronize()


def run_whole_model(_: object, backend: Backend, ordinal: int, vmfb: bytes) -> int:
    """Run the model in IREE's runtime, and return how many results were compared."""
    from specmgr.devices.runtime import Runtime

    runtime, (a, b, c) = Runtime(backend, ordinal), _inputs()
    runtime.provide_weights({})
    call = Call("main", tuple(Input("f32", matrix.shape, matrix) for matrix in (a, b, c)))
    [output] = runtime.outputs(runtime.load(vmfb), (call,)).values()
    return _compare(output.read(0, output.size_bytes, 0), a @ b @ c)


def _inputs() -> list[NDArray[np.float32]]:
    generator = np.random.default_rng(0)
    return [generator.integers(-2, 3, shape).astype(np.float32) for shape in _SHAPES]


def _compare(actual: Bytes, expected: NDArray[np.float32]) -> int:
    got, wanted = actual.view(np.float32), expected.ravel()
    if (wrong := np.flatnonzero(got != wanted)).size:
        first = f"element {wrong[0]} is {got[wrong[0]]:g}, not {wanted[wrong[0]]:g}"
        raise DeviceError(f"{wrong.size} of {wanted.size} results differ from NumPy's: {first}")
    return expected.size
