"""Time kernels on a device, with do_bench or with the legacy method."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from specmgr.core.errors import InputError, require_choice
from specmgr.devices.base import Device, Run

Method = Literal["do-bench", "legacy", "rocprof"]
Flush = Literal["llc", "l2", "none"]

MAX_SAMPLES = 2000
"""Without this limit, a kernel of a microsecond would ask for hundreds of thousands of events."""

_ESTIMATE_LAUNCHES = 5
_SHORTEST_ESTIMATE_US = 1.0
_CLOCK_RESOLUTION_US = 0.001
_LEGACY_WARMUPS = 10
_LEGACY_LAUNCHES = 100
_LEGACY_SMALL_KERNEL_US = 1000.0


@dataclass(frozen=True)
class Timing:
    """How kernels are timed. Figures are compared only when all of this is equal."""

    timer: Method = "do-bench"
    warmup_ms: float = 25.0
    rep_ms: float = 100.0
    flush: Flush = "llc"
    sleep_us: float | None = None
    """The pause between configs. By default it is 100, and 1,000 for the legacy timer."""

    def __post_init__(self) -> None:
        require_choice("timer", self.timer, get_args(Method))
        require_choice("flush", self.flush, get_args(Flush))
        if not (0 <= self.warmup_ms < math.inf and 0 < self.rep_ms < math.inf):
            raise InputError("--warmup must be 0 or more milliseconds, and --rep more than 0")
        if not 0 <= self.pause_us < math.inf:
            raise InputError("--sleep-us must be 0 or more")

    @property
    def pause_us(self) -> float:
        return self.sleep_us if self.sleep_us is not None else 1000.0 if self.timer == "legacy" else 100.0


def interleave(turns: Sequence[Callable[[], list[float]]], rounds: int) -> list[list[list[float]]]:
    """Return each contestant's samples from each round. Every other round is reversed, since going first costs."""
    samples: list[list[list[float]]] = [[] for _ in turns]
    for number in range(rounds):
        for index in reversed(range(len(turns))) if number % 2 else range(len(turns)):
            samples[index].append(turns[index]())
    return samples


class Timer:
    """Times kernels on one device. It flushes once when it is made, so no estimate or time limit counts the setup."""

    def __init__(self, device: Device, timing: Timing) -> None:
        self._device = device
        self._timing = timing
        l2_bytes = int(1.2 * device.info.l2_bytes)
        sizes = {"llc": max(device.info.last_level_cache_bytes, l2_bytes), "l2": l2_bytes, "none": 0}
        self._flush_bytes = sizes[timing.flush]
        self._flush_buffer = device.allocate(self._flush_bytes) if self._flush_bytes else 0
        try:
            self._flush()
            device.synchronize()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._flush_bytes:
            self._device.free(self._flush_buffer)

    def measure(self, run: Run) -> list[float]:
        """Time a kernel that has run at least once."""
        return self.legacy(run) if self._timing.timer == "legacy" else self.do_bench(run)

    def do_bench(self, run: Run) -> list[float]:
        warmups, samples = self._counts(run)
        return self.sample(run, samples, warmups)

    def race(self, runs: Sequence[Run], rounds: int, share: float = 1.0) -> list[list[list[float]]]:
        """Spread a `share` of each kernel's samples over rounds, and take turns, so that drift falls on all alike."""
        if self._timing.timer == "legacy":
            return interleave([functools.partial(self.legacy, run, share / rounds) for run in runs], rounds)
        turns = []
        for run in runs:
            warmups, samples = self._counts(run)
            self.sample(run, 0, math.ceil(share * warmups))
            turns.append(functools.partial(self.sample, run, _halvable(math.ceil(share * samples / rounds))))
        return interleave(turns, rounds)

    def sample(self, run: Run, count: int, warmups: int = 0) -> list[float]:
        """Time `count` launches. All are enqueued before the one wait, so that no sample includes the host's time."""
        device = self._device
        with self._events(count) as pairs:
            for _ in range(warmups):
                run()
            for index, (start, end) in enumerate(pairs):
                if index and index == count // 2 and self._flush_bytes:
                    # On an H100, a launch takes 0.8 us more or less by whether an odd or an even number of kernels
                    # went before it. A flush and a launch keep that parity, so flip it for half of the samples.
                    run()
                self._flush()
                device.record(start)
                run()
                device.record(end)
            device.synchronize()
            return [max(device.elapsed_us(start, end), _CLOCK_RESOLUTION_US) for start, end in pairs]

    def legacy(self, run: Run, share: float = 1.0) -> list[float]:
        """Time a small kernel as one batch by the host's clock, and a larger one launch by launch."""
        launches = math.ceil(share * _LEGACY_LAUNCHES)
        if self._batch_us(run, math.ceil(share * _LEGACY_WARMUPS)) < _LEGACY_SMALL_KERNEL_US:
            return [self._batch_us(run, launches)]
        return [self.sample(run, 1)[0] for _ in range(launches)]

    def pause(self) -> None:
        time.sleep(self._timing.pause_us / 1e6)

    def _counts(self, run: Run) -> tuple[int, int]:
        """Return how many launches fill the time for warm-up, and how many that for samples."""
        device = self._device
        with self._events(1) as [(start, end)]:
            device.record(start)
            for _ in range(_ESTIMATE_LAUNCHES):
                self._flush()
                run()
            device.record(end)
            device.synchronize()
            estimate_us = max(device.elapsed_us(start, end) / _ESTIMATE_LAUNCHES, _SHORTEST_ESTIMATE_US)

        def count(budget_ms: float) -> int:
            return min(max(int(budget_ms * 1000 / estimate_us), 1), MAX_SAMPLES)

        return count(self._timing.warmup_ms), _halvable(count(self._timing.rep_ms))

    def _batch_us(self, run: Run, launches: int) -> float:
        """Return the mean of a batch by the host's clock. A flush inside it would be counted too."""
        self._flush()
        self._device.synchronize()
        started = time.perf_counter()
        for _ in range(launches):
            run()
        self._device.synchronize()
        return (time.perf_counter() - started) * 1e6 / launches

    def _flush(self) -> None:
        if self._flush_bytes:
            self._device.flush_instructions()
            self._device.fill(self._flush_buffer, self._flush_bytes, 0)

    @contextlib.contextmanager
    def _events(self, pairs: int) -> Iterator[list[tuple[Any, Any]]]:
        events: list[Any] = []
        try:
            for _ in range(2 * pairs):
                events.append(self._device.create_event())
            yield list(zip(events[::2], events[1::2], strict=True))
        finally:
            for event in events:
                self._device.destroy_event(event)


def _halvable(count: int) -> int:
    """Round a count above 1 up to an even one, since `Timer.sample` takes its samples in two halves."""
    return count if count == 1 else count + count % 2
