"""The roofline: the least time that a dispatch could take, from its work and the device's measured peaks."""

from collections.abc import Mapping
from dataclasses import dataclass

from specmgr import elements
from specmgr.dispatch.probes import ARITHMETIC, BANDWIDTH, LATENCY
from specmgr.records import Dispatch, Work


@dataclass(frozen=True)
class Peaks:
    latency_us: float
    """What the timer reads for a kernel that does next to nothing."""
    bytes_per_us: float
    ops_per_us: float
    """Of 32-bit arithmetic, in which a multiply-add is one op."""
    matmul_flops_per_us: Mapping[str, float]
    """For each element type that has a matrix instruction."""

    def floor_us(self, work: Work) -> float:
        """Memory, matrix units and other arithmetic can all work at once, so the slowest of them counts."""
        matmuls_us = sum(flops / self._matmul_rate(element) for element, flops in work.matmul_flops.items())
        return self.latency_us + max(
            work.moved_bytes / self.bytes_per_us, matmuls_us, work.other_ops / self.ops_per_us
        )

    def _matmul_rate(self, element: str) -> float:
        """A type that is narrower than any with a matrix instruction could be widened to one."""
        wider = (
            rate
            for other, rate in self.matmul_flops_per_us.items()
            if elements.bits(other) > elements.bits(element)
        )
        return self.matmul_flops_per_us.get(element) or max(wider, default=2 * self.ops_per_us)


def read_peaks(probes: Mapping[str, Dispatch], times_us: Mapping[str, float]) -> Peaks | None:
    """`times_us` is by the names of dispatches. Return None unless the three basic probes have been timed."""
    timed = {name: times_us[probe.name] for name, probe in probes.items() if probe.name in times_us}
    if not {LATENCY, BANDWIDTH, ARITHMETIC} <= timed.keys():
        return None
    latency_us = timed.pop(LATENCY)

    def rate(name: str, amount: int) -> float:
        return amount / max(timed[name] - latency_us, timed[name] / 2)

    return Peaks(
        latency_us,
        rate(BANDWIDTH, probes[BANDWIDTH].work.moved_bytes),
        rate(ARITHMETIC, probes[ARITHMETIC].work.other_ops),
        {
            element: rate(name, flops)
            for name in timed
            for element, flops in probes[name].work.matmul_flops.items()
        },
    )
