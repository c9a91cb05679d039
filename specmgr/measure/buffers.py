"""A launch's buffers on a device, and the default's outputs to compare with."""

import contextlib
from collections.abc import Iterator

import numpy as np

from specmgr.core import elements, numerics
from specmgr.core.records import Artifact, Dispatch, Launch, Tensor
from specmgr.devices.base import PIECE_BYTES, Device, Run
from specmgr.measure.records import DispatchOutputs

# This many poisoned bytes follow each binding, to catch a kernel that writes past its end.
_GUARD_BYTES = 4096
# This share of finite outputs is enough for a check. It is low because half of a causal mask is infinite by design.
_ENOUGH_TO_CHECK = 0.25


def memory_needed(launch: Launch) -> int:
    return sum(launch.binding_bytes) + sum(tensor.size_bytes for tensor in launch.tensors if tensor.written)


class Buffers:
    """The memory of one launch. Tensors are filled on the device and compared in pieces, so host memory stays flat."""

    def __init__(self, device: Device, dispatch: Dispatch, launch_index: int = 0) -> None:
        self.dispatch = dispatch
        self.launch = dispatch.launches[launch_index]
        self.finite = True
        """Whether enough of the expected outputs are finite for a comparison with them to show faults."""
        self._device = device
        self._index = launch_index
        self._tolerance = numerics.tolerance([dispatch])
        self._positive = False
        self._outputs = [tensor for tensor in self.launch.tensors if tensor.written and tensor.size_bytes]
        sizes = self.launch.binding_bytes
        self._guards = [
            Tensor(binding, sizes[binding], _GUARD_BYTES, "i8", read=False, written=True)
            for binding in {tensor.binding for tensor in self._outputs}
        ]
        with contextlib.ExitStack() as owned:

            def allocate(size: int) -> int:
                address = device.allocate(size)
                owned.callback(device.free, address)
                return address

            self._buffers = [allocate(size + _GUARD_BYTES) for size in sizes]
            self._expected = [allocate(tensor.size_bytes) for tensor in self._outputs]
            self._owned = owned.pop_all()

    def close(self) -> None:
        self._owned.close()

    def load(self, artifact: Artifact) -> contextlib.AbstractContextManager[Run]:
        return self._device.load(artifact.code, artifact.kernels[self._index], self.launch, self._buffers)

    def fill_inputs(self) -> None:
        for tensor in self.launch.tensors:
            if tensor.read and not tensor.written:
                self._fill(tensor)

    def reset_outputs(self) -> None:
        for tensor in (*self._outputs, *self._guards):
            if not tensor.read:
                self._device.fill(self._address(tensor), tensor.size_bytes, numerics.POISON)
        for tensor in self._outputs:
            if tensor.read:
                self._fill(tensor)
        self._device.synchronize()

    def expect(self, default: Run) -> None:
        """Keep what the default has just computed. NaNs would hide faults, so try positive inputs if there are many."""
        if not self._outputs_are_finite(numerics.NEARLY_ALL):
            self._positive = True
            self.fill_inputs()
            self.reset_outputs()
            default()
            self.finite = self._outputs_are_finite(_ENOUGH_TO_CHECK)
        for tensor, expected in zip(self._outputs, self._expected, strict=True):
            self._device.copy(expected, self._address(tensor), tensor.size_bytes)
        self._device.synchronize()

    def as_reference(self) -> DispatchOutputs:
        """Copy the expected outputs to the host."""
        outputs = []
        for tensor, expected in zip(self._outputs, self._expected, strict=True):
            pieces = self._pieces(expected, tensor.size_bytes)
            outputs.append(tuple(self._device.read(address, size, 0).tobytes() for address, size in pieces))
        return DispatchOutputs(tuple(outputs), self._positive)

    def expect_reference(self, reference: DispatchOutputs) -> None:
        if reference.positive:
            self._positive = True
            self.fill_inputs()
        for expected, pieces in zip(self._expected, reference.outputs, strict=True):
            for index, piece in enumerate(pieces):
                self._device.write(expected + index * PIECE_BYTES, np.frombuffer(piece, np.uint8))

    def mismatch(self) -> str | None:
        for number, (tensor, expected) in enumerate(zip(self._outputs, self._expected, strict=True)):
            start, width = self._address(tensor), elements.dtype(tensor.element).itemsize
            for address, size in self._pieces(start, tensor.size_bytes):
                actual = self._device.read(address, size, 0)
                wanted = self._device.read(expected + address - start, size, 1)
                first = (address - start) // width
                if found := numerics.mismatch(actual, wanted, tensor.element, self._tolerance, first):
                    return f"in output {number}, {found}"
        guards = (self._device.read(self._address(guard), guard.size_bytes, 0) for guard in self._guards)
        if any((data != numerics.POISON).any() for data in guards):
            return "it writes past the end of its output"
        return None

    def _outputs_are_finite(self, share: float) -> bool:
        """Whether more than this share of the first piece of each output is finite."""
        for tensor in self._outputs:
            piece = self._device.read(self._address(tensor), min(tensor.size_bytes, PIECE_BYTES), 0)
            if not numerics.is_finite(piece, tensor.element, share):
                return False
        return True

    def _address(self, tensor: Tensor) -> int:
        return self._buffers[tensor.binding] + tensor.offset

    def _pieces(self, address: int, size: int) -> Iterator[tuple[int, int]]:
        return ((address + done, min(PIECE_BYTES, size - done)) for done in range(0, size, PIECE_BYTES))

    def _fill(self, tensor: Tensor) -> None:
        """Upload one period of the pattern, and double it on the device until the tensor is full."""
        seed, element = self.launch.tensors.index(tensor), tensor.element
        if tensor.indices:
            values = numerics.index_values(tensor.indices, tensor, seed)
        elif numerics.picks_positions(self.dispatch) and elements.is_float(element) and not self._positive:
            values = numerics.untied_values(element, tensor.size_bytes * 8 // elements.bits(element), seed)
        else:
            count = min(numerics.PATTERN_LENGTH, tensor.size_bytes)
            values = numerics.random_values(
                element, count, seed, indices=self.dispatch.indexed, positive=self._positive
            )
        pattern = values.view(np.uint8)[: tensor.size_bytes]
        address, filled = self._address(tensor), pattern.size
        if filled:
            self._device.write(address, pattern)
        while filled < tensor.size_bytes:
            size = min(filled, tensor.size_bytes - filled)
            self._device.copy(address + filled, address, size)
            filled += size
