"""Hand NumPy's arrays and PyTorch's tensors to IREE's runtime and back, with no copy where their memory allows."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt
import numpy as np

from specmgr.core import elements
from specmgr.core.errors import InputError
from specmgr.core.records import Backend
from specmgr.devices.base import DLPACK_DEVICES, Span
from specmgr.devices.runtime import Caller, DeviceValue, Runtime, element_of, hal_type

# IREE's kernels may assume that each of their buffers starts at a multiple of this.
_ALIGNMENT = 64
_FLOATS = ("f16", "f32", "f64", "bf16", "f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ", "f8E8M0FNU")
_INTEGERS = tuple(f"{sign}{bits}" for sign in ("i", "ui") for bits in (8, 16, 32, 64))

_WriteBack = Callable[[], object]
"""Copies what a call has left in the copy of an argument to the argument itself."""


@dataclass(frozen=True, slots=True)
class _Weight:
    """A `torch.nn.Parameter` as it was in an earlier call, and the argument that was made of it then."""

    tensor: Any
    shape: Any
    addresses: Span
    argument: DeviceValue

    def is_still(self, value: Any) -> bool:
        """Whether a value is this weight, and has been neither moved nor reshaped since."""
        return bool(
            value is self.tensor
            and value.data_ptr() == self.addresses[0]
            and value.shape == self.shape
            and value.is_contiguous()
        )


class TorchStream:
    """Waits for PyTorch's current stream on one GPU.

    Making a `torch.cuda.Stream` costs more than waiting for an idle one, so it is kept while it is the current one.
    """

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._handle: int | None = None
        self._stream: Any = None

    def wait(self, torch: Any) -> None:
        if self._handle is None and not torch.cuda.is_initialized():
            return
        if (handle := torch._C._cuda_getCurrentRawStream(self._ordinal)) != self._handle:
            self._stream, self._handle = torch.cuda.current_stream(self._ordinal), handle
        self._stream.synchronize()


class Exchange:
    """Calls functions on one device with a user's values, and returns their results as values of the same kind."""

    def __init__(self, runtime: Runtime, backend: Backend, ordinal: int) -> None:
        self.runtime, self._device, self._ordinal = runtime, runtime.device, ordinal
        self._allocates_at_once = backend == "cuda"
        """Whether results have their addresses before a call has ended, and so can be wrapped meanwhile."""
        self._is_gpu, self._dlpack_device = backend != "cpu", DLPACK_DEVICES[backend]
        self._torch_stream = TorchStream(ordinal)
        self._weights: dict[int, _Weight] = {}
        """The last weight at each position. A graph of `torch.compile` gets hundreds of them in every call."""

    def call(
        self,
        start: Caller,
        values: Sequence[Any],
        updated: Collection[int] | None,
        result_types: Sequence[str],
        structured: Callable[[Sequence[Any]], Any],
    ) -> Any:
        """`updated` has the positions of the arguments that change, or is None if any may. A type may be blank."""
        torch, arguments, write_backs = sys.modules.get("torch"), [], []
        home, taken = None, []
        for position, value in enumerate(values):
            if (weight := self._weights.get(position)) and weight.is_still(value):
                home = value if home is None or self._is_gpu else home
                taken.append(weight.addresses)
                arguments.append(weight.argument)
                continue
            taken.append(_addresses(value))
            if torch and isinstance(value, torch.Tensor):
                home = value if home is None or value.is_cuda else home
                argument, write_back = self._from_tensor(torch, value, taken[-1], position)
            elif isinstance(value, np.ndarray | np.generic):
                argument, write_back = self._from_array(np.asarray(value))
            elif isinstance(value, int | float):
                argument, write_back = _from_number(value), None
            else:
                raise InputError(
                    f"it takes tensors, arrays and numbers, but was given a {type(value).__name__}"
                )
            arguments.append(argument)
            if write_back and (updated is None or position in updated):
                write_backs.append(write_back)
        if updated:
            _require_own_memory(taken, updated)
        # IREE has a stream of its own, and it may reuse the memory of results that PyTorch has let go of.
        if self._is_gpu and torch:
            self._torch_stream.wait(torch)
        results, wait = start(arguments)
        try:
            if not (self._allocates_at_once and home is not None and self._is_here(home)):
                wait()
            types = itertools.chain(result_types, itertools.repeat(""))
            found = [self._result(result, next(types), home) for result in results]
            if home is not None:  # IREE drops a clone, so a result may be an argument or another result.
                for index, result in enumerate(found):
                    if _overlaps(own := _addresses(result), taken):
                        wait()
                        found[index] = result.clone()
                    taken.append(own)
            return structured(found)
        finally:
            wait()
            for write_back in write_backs:
                write_back()

    def _result(self, view: Any, element: str, home: Any) -> Any:
        """`home` is one of the tensors that were given, whose device the results get."""
        if not isinstance(view, rt.HalBufferView):
            return bool(view) if element == "i1" else view
        if home is None:
            return self._to_array(view, element or element_of(view))
        tensor = self._to_tensor(view, element or element_of(view))
        return tensor if self._is_here(home) else tensor.to(home.device)

    def _is_here(self, tensor: Any) -> bool:
        return bool(
            tensor.is_cuda and tensor.get_device() == self._ordinal if self._is_gpu else tensor.is_cpu
        )

    def _from_tensor(
        self, torch: Any, tensor: Any, addresses: Span, position: int
    ) -> tuple[DeviceValue, _WriteBack | None]:
        """Pass a PyTorch tensor, or else a copy of it."""
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        form = (tensor.shape, tensor.dtype)
        if is_plain and self._is_here(tensor) and not addresses[0] % _ALIGNMENT:
            if type(tensor) is not torch.nn.Parameter:
                return DeviceValue(form, addresses, functools.partial(self._view, tensor)), None
            view = self._view(tensor)
            argument = DeviceValue(form, addresses, lambda: view)
            self._weights[position] = _Weight(tensor, tensor.shape, addresses, argument)
            return argument, None
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._torch_device).copy_(tensor.detach())
        write_back = functools.partial(tensor.detach().copy_, copy) if 0 not in tensor.stride() else None
        return DeviceValue(form, _addresses(copy), functools.partial(self._view, copy)), write_back

    def _from_array(self, array: Any) -> tuple[DeviceValue, _WriteBack | None]:
        """Pass a copy of a NumPy array."""
        if (element := _elements_by_name().get(array.dtype.name)) is None:
            raise InputError(f"its elements are {array.dtype}, which IREE does not take")
        raw = np.ravel(array.astype(array.dtype.newbyteorder("="), copy=False)).view(np.uint8)
        view = rt.HalBufferView(self.runtime.upload(raw), list(array.shape), hal_type(element))

        def write_back() -> None:
            array[...] = self._to_array(view, element)

        argument = DeviceValue((array.shape, element), None, lambda: view)
        return argument, write_back if array.flags.writeable else None

    def _to_array(self, view: Any, element: str) -> Any:
        return self.runtime.download(view).view(_numpy_type(element)).reshape(view.shape)

    def _to_tensor(self, view: Any, element: str) -> Any:
        """Return a tensor on this device that shares a result's memory."""
        torch = sys.modules["torch"]
        kind, shape = _torch_type(element), view.shape
        if not math.prod(shape):
            return torch.empty(shape, dtype=kind, device=self._torch_device)
        if element.startswith("f8"):  # IREE has no DLPack type for these.
            view = rt.HalBufferView(view.get_buffer(), shape, rt.HalElementType.INT_8)
        capsule = self._device.create_dlpack_capsule(view, self._dlpack_device, self._ordinal)
        tensor = torch._C._from_dlpack(capsule)
        return tensor if tensor.dtype is kind else tensor.view(kind)

    @functools.cached_property
    def _torch_device(self) -> Any:
        return sys.modules["torch"].device(f"cuda:{self._ordinal}" if self._is_gpu else "cpu")

    def _view(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        if tensor.numel() and not _is_float8(tensor.dtype):
            return self._device.from_dlpack_capsule(torch._C._to_dlpack(tensor))
        # IREE takes no empty tensor and no 8-bit float through DLPack.
        element = _elements_by_name()[str(tensor.dtype).removeprefix("torch.")]
        raw = tensor.detach().view(torch.int8) if tensor.numel() else tensor.new_empty(1, dtype=torch.int8)
        return rt.HalBufferView(self._view(raw).get_buffer(), list(tensor.shape), hal_type(element))


def _from_number(number: float) -> DeviceValue:
    """Its text is its form, since 0, 0.0 and -0.0 are equal as numbers."""
    plain = int(number) if isinstance(number, int) else float(number)
    return DeviceValue(repr(plain), (0, 0), lambda: plain)


def _addresses(value: Any) -> Span:
    """Return where the memory of a tensor or an array starts and ends. A number has none."""
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    if not hasattr(value, "data_ptr"):
        return 0, 0
    memory, size = (
        (value, value.nbytes)
        if value.is_contiguous()
        else (storage := value.untyped_storage(), storage.nbytes())
    )
    return memory.data_ptr(), memory.data_ptr() + size


def _overlaps(own: Span, others: Sequence[Span]) -> bool:
    start, end = own
    return start < end and any(start < other_end and other_start < end for other_start, other_end in others)


def _require_own_memory(ranges: list[Span], updated: Collection[int]) -> None:
    """IREE takes it that an argument which it updates overlaps no other."""
    for position in updated:
        if _overlaps(ranges[position], ranges[:position] + ranges[position + 1 :]):
            raise InputError(
                f"it updates its tensor {position}, which shares memory with another of its arguments"
            )


@functools.cache
def _is_float8(kind: Any) -> bool:
    return bool(kind.is_floating_point and kind.itemsize == 1)


def _numpy_type(element: str) -> np.dtype[Any]:
    return np.dtype(bool) if element == "i1" else elements.dtype(element)


@functools.cache
def _torch_type(element: str) -> Any:
    return getattr(sys.modules["torch"], _numpy_type(element).name)


@functools.cache
def _elements_by_name() -> dict[str, str]:
    """NumPy and PyTorch give their types the same names."""
    return {
        _numpy_type(one).name: one for one in ("i1", *_INTEGERS, *_FLOATS, "complex<f32>", "complex<f64>")
    }
