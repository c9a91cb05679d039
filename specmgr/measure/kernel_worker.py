"""The object in a device's child process: the device, the timer, and the buffers of recent dispatches.

Running a kernel and preparing to are separate calls, so that only the running has a tight time limit.
"""

import contextlib
import functools
import statistics
from collections.abc import Sequence

from specmgr.bench import Timer, Timing, interleave
from specmgr.core.errors import DeviceError
from specmgr.core.records import Artifact, Backend, DeviceInfo, Dispatch
from specmgr.devices import open_device
from specmgr.devices.base import Run
from specmgr.measure import rocprof
from specmgr.measure.buffers import Buffers, memory_needed
from specmgr.measure.records import DispatchOutputs

_Key = tuple[str, int]
"""A dispatch's key, and the index of one of its launches."""

# The buffers of recent dispatches may fill this share of the device's memory.
_MEMORY_SHARE = 0.25
# A candidate is dropped after its first few samples if even the fastest is this many times the best so far.
_FIRST_SAMPLES = 4
_CLEAR_LOSS = 1.15
# Otherwise it gets more samples, for this share of `--rep`.
_MORE_SAMPLES_SHARE = 0.1
_MOST_MORE_SAMPLES = 20
# A launch this long is hardly changed by a cold start, so its first run can show that it has lost.
# On a busy CPU, any launch can wait for several ticks of the scheduler.
_TRUSTED_FIRST_LAUNCH_US = {"cpu": 20_000, "hip": 2000, "cuda": 2000}


class KernelWorker:
    """Loads, checks and times kernels on one device."""

    def __init__(self, backend: Backend, ordinal: int, timing: Timing) -> None:
        self._device = open_device(backend, ordinal, flushes=timing.flush != "none")
        try:
            self._timer = Timer(self._device, timing)
        except DeviceError:
            self._device.close()
            raise
        self._ordinal = ordinal
        self._timing = timing
        self._trusted_us = _TRUSTED_FIRST_LAUNCH_US[backend]
        self._buffers: dict[_Key, Buffers] = {}
        self._loaded = contextlib.ExitStack()
        self._artifacts: Sequence[Artifact] = ()
        self._runs: list[Run] = []

    def info(self) -> DeviceInfo:
        return self._device.info

    def holds(self, key: _Key) -> bool:
        return key in self._buffers

    def allocate(self, dispatch: Dispatch, index: int) -> None:
        """Make the buffers for a launch, in place of those used longest ago if memory is short."""
        room = _MEMORY_SHARE * self._device.info.memory_bytes - memory_needed(dispatch.launches[index])
        while self._buffers and sum(memory_needed(w.launch) for w in self._buffers.values()) > room:
            self.discard(next(iter(self._buffers)))
        try:
            buffers = Buffers(self._device, dispatch, index)
        except DeviceError:  # Other programs hold memory too.
            self.discard_all()
            buffers = Buffers(self._device, dispatch, index)
        self._buffers[dispatch.key, index] = buffers
        buffers.fill_inputs()

    def discard(self, key: _Key) -> None:
        self._loaded.close()
        if buffers := self._buffers.pop(key, None):
            buffers.close()

    def load(self, key: _Key, artifacts: Sequence[Artifact]) -> None:
        self._loaded.close()
        buffers = self._buffers[key] = self._buffers.pop(key)
        self._artifacts = artifacts
        self._runs = [self._loaded.enter_context(buffers.load(artifact)) for artifact in artifacts]
        buffers.reset_outputs()

    def launch(self) -> float:
        """Launch each loaded kernel once, and return how long the slowest took."""
        return max(self._timer.sample(run, 1)[0] for run in self._runs)

    def expect(self) -> None:
        self._current().expect(self._runs[0])

    def allocate_for(self, dispatch: Dispatch, reference: DispatchOutputs) -> None:
        """Make new buffers for the first launch, with the reference's inputs and expected outputs."""
        self.discard((dispatch.key, 0))
        self.allocate(dispatch, 0)
        self._current().expect_reference(reference)

    def expects_finite(self) -> bool:
        return self._current().finite

    def mismatch(self) -> str | None:
        return self._current().mismatch()

    def time(self, first_us: float, best_us: float) -> list[float]:
        """Time in stages: a few launches are enough to drop a clear loser."""
        self._timer.pause()
        [run] = self._runs
        if self._timing.timer == "rocprof":
            return self._profile(self._artifacts[0])
        if self._timing.timer == "legacy":
            return self._timer.legacy(run)
        if first_us > max(3 * best_us, self._trusted_us):
            return [first_us]
        samples = self._timer.sample(run, _FIRST_SAMPLES)
        if min(samples) > _CLEAR_LOSS * best_us:
            return samples
        more = int(_MORE_SAMPLES_SHARE * self._timing.rep_ms * 1000 / statistics.median(samples))
        return samples + self._timer.sample(run, min(max(more // 2 * 2, 2), _MOST_MORE_SAMPLES))

    def measure(self) -> list[float]:
        """Time the first loaded kernel in full."""
        self._timer.pause()
        if self._timing.timer == "rocprof":
            return self._profile(self._artifacts[0])
        return self._timer.measure(self._runs[0])

    def race(self, rounds: int, share: float = 1.0) -> list[list[list[float]]]:
        self._timer.pause()
        if self._timing.timer == "rocprof":
            return interleave([functools.partial(self._profile, a) for a in self._artifacts], rounds)
        return self._timer.race(self._runs, rounds, share)

    def bank_conflicts(self) -> list[float | None]:
        if self._timing.timer != "rocprof":
            return [None] * len(self._artifacts)
        return [rocprof.bank_conflicts(self._job(artifact)) for artifact in self._artifacts]

    def close(self) -> None:
        self.discard_all()
        self._timer.close()
        self._device.close()

    def discard_all(self) -> None:
        for key in list(self._buffers):
            self.discard(key)

    def _current(self) -> Buffers:
        """Return the buffers that were used last. `load` moves them to the end of the dictionary."""
        return next(reversed(self._buffers.values()))

    def _job(self, artifact: Artifact) -> rocprof.ProfilerJob:
        return rocprof.ProfilerJob(self._ordinal, self._timing, self._current().dispatch, artifact)

    def _profile(self, artifact: Artifact) -> list[float]:
        time_us = rocprof.kernel_time_us(self._job(artifact))
        return [] if time_us is None else [time_us]
