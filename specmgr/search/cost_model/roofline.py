"""The roofline: the least time that a dispatch could take, from its work and the device's measured peaks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from specmgr.core import elements
from specmgr.core.records import Dispatch, Work
from specmgr.iree.probes import ARITHMETIC, BANDWIDTH, LATENCY

FAR_OFF = 10
"""A dispatch is far off if it takes more than this many times its floor."""
USUAL_TIME_OVER_FLOOR = 2.0
"""With nothing else to go by, a tuned kernel is expected to take this many times its floor."""
LARGE_SHARE = 0.05
"""A dispatch holds much of the model's time if it takes more than this share."""
SUBMISSION_US = 50
"""About what the host spends on one more submission, with its allocations and its fences."""
# The probes reach about 620 TFLOP/s in f16 with `mma.sync` on an H100, whose rate with `wgmma` is 989.
_WGMMA_GAIN = 1.6


@dataclass(frozen=True)
class Peaks:
    """The highest rates that a device reached on the probes."""

    latency_us: float
    """What the timer reads for a kernel that does next to nothing."""
    bytes_per_us: float
    ops_per_us: float
    """Of 32-bit arithmetic, in which a multiply-add is one op."""
    matmul_flops_per_us: Mapping[str, float]
    """For each element type that has a matrix instruction."""

    def floor_us(self, work: Work) -> float:
        """Return the least time for some work. Memory and the arithmetic units overlap, so the slowest counts."""
        matmuls_us = sum(flops / self._matmul_rate(element) for element, flops in work.matmul_flops.items())
        memory_us, others_us = work.moved_bytes / self.bytes_per_us, work.other_ops / self.ops_per_us
        return self.latency_us + max(memory_us, matmuls_us, others_us)

    def with_wgmma(self) -> "Peaks":
        """Return the peaks of code for sm_90a, whose matrix instruction no probe of IREE's can use."""
        rates = {element: _WGMMA_GAIN * rate for element, rate in self.matmul_flops_per_us.items()}
        return replace(self, matmul_flops_per_us=rates)

    def _matmul_rate(self, element: str) -> float:
        """Return a type's peak. One with no matrix instruction could be widened to a type that has one."""
        rates = self.matmul_flops_per_us.items()
        wider = (rate for other, rate in rates if elements.bits(other) > elements.bits(element))
        return self.matmul_flops_per_us.get(element) or max(wider, default=2 * self.ops_per_us)


USUAL_PEAKS = Peaks(
    latency_us=3, bytes_per_us=2e6, ops_per_us=2e7, matmul_flops_per_us={"f16": 4e8, "bf16": 4e8}
)
"""What tuned kernels reach on a recent data-center GPU. They serve to rank work before anything has been timed."""


def read_peaks(probes: Mapping[str, Dispatch], times_us: Mapping[str, float]) -> Peaks | None:
    """Work out the peaks from times by dispatch id. Return None until the three basic probes have been timed."""
    timed = {name: times_us[probe.id] for name, probe in probes.items() if probe.id in times_us}
    if not {LATENCY, BANDWIDTH, ARITHMETIC} <= timed.keys():
        return None
    latency_us = timed.pop(LATENCY)

    def rate(name: str, amount: int) -> float:
        return amount / max(timed[name] - latency_us, timed[name] / 2)

    work = {name: probes[name].work for name in timed}
    matmuls = {element: rate(name, n) for name in timed for element, n in work[name].matmul_flops.items()}
    bandwidth = rate(BANDWIDTH, work[BANDWIDTH].moved_bytes)
    return Peaks(latency_us, bandwidth, rate(ARITHMETIC, work[ARITHMETIC].other_ops), matmuls)
