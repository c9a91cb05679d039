"""Run a model on the CPU, and collect the tensors that it traces."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from specmgr.core.calls import Request
from specmgr.core.records import MOST_INDEX_BYTES
from specmgr.devices.runtime import Runtime

# A tensor that is too large is reported as empty, and so is any new one once they add up to this.
_MOST_BYTES = 4 * MOST_INDEX_BYTES

Reports = dict[int, list[tuple[bytes, ...]]]
"""By each trace's key, the tensors that it reported each time that it was reached."""


class Tracer(Runtime):
    """A runtime for models whose `flow.tensor.trace` ops have numbers as their keys."""

    def __init__(self, indexes: Mapping[str, Any]) -> None:
        super().__init__("cpu", 0)
        self.provide_weights(indexes)
        sink = rt.HalModuleDebugSink(self._report)
        self._modules[-1] = rt.create_hal_module(self._instance, self.device, debug_sink=sink)
        self._reports: Reports = defaultdict(list)
        self._distinct: dict[bytes, bytes] = {}
        self._kept_bytes = 0

    def trace(self, vmfb: bytes, request: Request) -> Reports:
        """Load the model and make each call once. Use each tracer for only one request."""
        model = self.load(vmfb, can_reset=False)
        for call in request:
            model.bind(call.function, self._arguments(call))()
        return dict(self._reports)

    def _report(self, key: str, views: Sequence[Any]) -> None:
        self._reports[int(key)].append(tuple(map(self._kept, views)))

    def _kept(self, view: Any) -> bytes:
        if not 0 < view.byte_length <= MOST_INDEX_BYTES:
            return b""
        data: bytes = view.map().asarray([view.byte_length], np.dtype(np.uint8)).tobytes()
        if data not in self._distinct and self._kept_bytes + len(data) <= _MOST_BYTES:
            self._distinct[data] = data
            self._kept_bytes += len(data)
        return self._distinct.get(data, b"")
