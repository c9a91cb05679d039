"""The `Executor` for this machine: a builder for each core, and a runner for each chosen device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from specmgr.core.errors import InputError
from specmgr.core.files import require_temporary_space
from specmgr.core.records import DeviceInfo
from specmgr.core.worker import usable_cores
from specmgr.devices import DeviceChoice, find_devices
from specmgr.iree.target import Target
from specmgr.measure import rocprof
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.protocols import Builder, BuildSettings, Runner
from specmgr.measure.records import RunSettings
from specmgr.measure.runner import LocalRunner

_Device = TypeVar("_Device", int, str)


class LocalExecutor:
    """Provides builders and runners that are child processes of this one."""

    def __init__(self) -> None:
        self._ordinals: Sequence[int] = ()

    def choose_devices(self, target: str, devices: DeviceChoice) -> tuple[Target, DeviceInfo]:
        chosen, found = find_devices(target, devices)
        if devices is None:
            targets = [Target.for_device(chosen.backend, device.arch) for device in found]
            devices = [targets.index(chosen) if chosen in targets else 0]
        asked = _choose_ordinals(found, devices)
        self._ordinals, warnings = one_partition_of_each_chip({n: found[n].partition_of for n in asked})
        first = found[self._ordinals[0]]
        return chosen, replace(first, warnings=(*first.warnings, *warnings))

    def builders(self, settings: BuildSettings, jobs: int | None) -> list[Builder]:
        require_temporary_space()
        return [LocalBuilder(settings) for _ in range(jobs or usable_cores())]

    def runners(self, settings: RunSettings) -> list[Runner]:
        if settings.timing.timer == "rocprof":
            rocprof.find_profiler()
        return [LocalRunner(settings, ordinal) for ordinal in self._ordinals]

    def close(self) -> None:
        """Do nothing, since the evaluator closes the builders and runners."""


def _choose_ordinals(found: Sequence[DeviceInfo], devices: Sequence[int] | Literal["all"]) -> Sequence[int]:
    """Return the chosen devices' ordinals. They must exist and be all one product."""

    def listed(ordinals: Sequence[int]) -> str:
        return ", ".join(f"{ordinal} ({found[ordinal].product})" for ordinal in ordinals)

    ordinals = range(len(found)) if devices == "all" else devices
    if absent := [ordinal for ordinal in ordinals if not 0 <= ordinal < len(found)]:
        raise InputError(f"there is no device {absent[0]}; the visible ones are {listed(range(len(found)))}")
    # ROCm may give different chips one name, such as AMD Radeon Graphics.
    if len({(found[n].product, found[n].arch, found[n].compute_units) for n in ordinals}) > 1:
        raise InputError(
            f"the devices {listed(ordinals)} are different products, whose times cannot be compared; "
            "choose those of one kind with --devices"
        )
    return ordinals


def one_partition_of_each_chip(chips: Mapping[_Device, str]) -> tuple[list[_Device], list[str]]:
    """Return the devices that can time side by side, and a warning if that is not all of them.

    `chips` names the chip of each device that is a partition, and is empty for any other.
    The partitions of a chip share its last-level cache and its power, so one's flush would land in another's sample.
    """
    first_of_chip: dict[str | _Device, _Device] = {}
    for device, chip in chips.items():
        first_of_chip.setdefault(chip or device, device)
    kept = list(first_of_chip.values())
    if len(kept) == len(chips):
        return kept, []
    cause = "partitions of one chip share its cache, and would disturb each other's times"
    return kept, [f"{cause}, so only these devices are used: {', '.join(map(str, kept))}"]
