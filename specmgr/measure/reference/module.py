"""Run a module that IREE has compiled as a reference, on any back end."""

from specmgr.core.agreement import Sample, is_matrix, jittered
from specmgr.core.calls import Parameter, Request, Slot
from specmgr.core.records import Backend
from specmgr.devices.base import Bytes
from specmgr.devices.model_data import indexes_of
from specmgr.devices.runtime import Runtime


class CompiledReference:
    """A `ReferenceModel` in IREE's runtime."""

    def __init__(
        self, vmfb: bytes, weights: dict[Parameter, Bytes], backend: Backend = "cpu", ordinal: int = 0
    ) -> None:
        self._runtime, self._vmfb = Runtime(backend, ordinal), vmfb
        self._load(weights)

    def run(self, request: Request) -> dict[Slot, Sample]:
        return {slot: output.sample() for slot, output in self._runtime.outputs(self._model, request).items()}

    def jitter(self, roundoff: float) -> None:
        matrices = {one: data for one, data in self._weights.items() if is_matrix(one.shape)}
        self._load(
            self._weights | {one: jittered(data, one.element, roundoff) for one, data in matrices.items()}
        )

    def _load(self, weights: dict[Parameter, Bytes]) -> None:
        self._weights = weights
        self._runtime.provide_weights(indexes_of(weights))
        self._model = self._runtime.load(self._vmfb)
