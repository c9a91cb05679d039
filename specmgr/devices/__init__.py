"""The devices that run candidates, and which of them this machine has.

A back end's module loads its vendor's libraries, so it is imported only inside a worker. IREE's compiler is
imported only where a target is named, so that `doctor` can list the devices without it.
"""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from specmgr.core.errors import DeviceError, InputError, LibraryError, WorkerError
from specmgr.core.records import Backend, DeviceInfo, Flags
from specmgr.core.worker import Worker
from specmgr.devices import rocm
from specmgr.devices.base import Device

if TYPE_CHECKING:
    from specmgr.iree.target import Chip, Target

DeviceChoice = Sequence[int] | Literal["all"] | None
"""None means the first GPU of a machine that has the target's chip, and every GPU of a cluster."""

VENDORS = {"hip": "AMD", "cuda": "NVIDIA"}

_PROBE_TIMEOUT_S = 120.0


def worker_environment(*backends: Backend) -> dict[str, str]:
    """Return the variables for a worker that will open devices of these back ends."""
    return rocm.worker_environment() if "hip" in backends else {}


def open_device(backend: Backend, ordinal: int, flushes: bool) -> Device:
    if backend == "hip":
        from specmgr.devices.hip import HipDevice

        return HipDevice(ordinal, flushes)
    if backend == "cuda":
        from specmgr.devices.cuda import CudaDevice

        return CudaDevice(ordinal)
    from specmgr.devices.cpu import CpuDevice

    return CpuDevice()


def find_devices(name: str, asked: DeviceChoice = None) -> tuple["Target", list[DeviceInfo]]:
    """Return the target that a name, or `auto`, means here, and the visible devices of its kind.

    `auto` is the chip of the first device that is `asked` for, or else of the first that IREE can compile for.
    """
    from specmgr.iree.target import Target, is_known

    if name.strip().lower() != "auto":
        target = Target.parse(name)
        try:
            return target, _probe([target.backend])[1]
        except DeviceError as error:
            if target.backend == "cpu":
                raise
            raise InputError(
                f"the target {target.name} needs an {VENDORS[target.backend]} GPU, but {error}. "
                "`specmgr doctor` says what to do. "
                "With no GPU, `specmgr tune --compile-only` still builds candidates and reports on them."
            ) from error
    backends: list[Backend] = ["hip", "cuda", "cpu"]
    warnings: list[str] = []
    while True:
        backend, devices = _probe(backends)
        targets = [Target.for_device(backend, device.arch) for device in devices]
        if asked and asked != "all":  # The caller refuses a device that is not there.
            return targets[asked[0] if 0 <= asked[0] < len(targets) else 0], devices
        if known := next(filter(is_known, dict.fromkeys(targets)), None):
            return known, [replace(one, warnings=(*warnings, *one.warnings)) for one in devices]
        chips = " or ".join(dict.fromkeys(target.name for target in targets))
        warnings += (
            *devices[0].warnings,
            f"no {VENDORS[backend]} GPU is used, since IREE cannot compile for {chips}",
        )
        backends = backends[backends.index(backend) + 1 :]


def target_name(name: str, flags: Flags) -> str:
    """Return the target that the compiler flags name in place of `auto`, and any other name as it is."""
    from specmgr.iree.flags import named_target

    return (named_target(flags) or "auto") if name.strip().lower() == "auto" else name


def resolve_target(name: str, flags: Flags = (), asked: DeviceChoice = None) -> "Target":
    """Return the target that a name means here. Only `auto` needs a device, unless the flags name one."""
    from specmgr.iree.target import Target

    name = target_name(name, flags)
    return find_devices(name, asked)[0] if name == "auto" else Target.parse(name)


def visible_devices(backend: Backend) -> list[DeviceInfo]:
    """List a back end's devices, inside a worker. Raise `DeviceError` with the reason if there is none."""
    try:
        module = importlib.import_module(f"specmgr.devices.{backend}")
    except ImportError as error:
        raise DeviceError(f"the Python package '{error.name}' is not available on this platform") from error
    devices: list[DeviceInfo] = module.list_devices()
    if not devices:
        raise DeviceError("none is visible")
    return devices


def runs_on(chip: "Chip", device: DeviceInfo) -> bool:
    """Whether a device of the chip's back end runs its code. NVIDIA's run that of older chips, and AMD's do not."""
    if chip.backend == "cuda" and not chip.arch.endswith("a"):  # Code for sm_90a runs on sm_90 alone.
        return int(chip.arch[3:]) <= int(device.arch[3:])
    return chip.backend == "cpu" or device.arch in (chip.arch, chip.arch.removesuffix("a"))


def _probe(backends: Sequence[Backend]) -> tuple[Backend, list[DeviceInfo]]:
    with Worker(list[Backend], backends, environment=worker_environment(*backends)) as worker:
        try:
            return worker.call(_first_with_devices, timeout_s=_PROBE_TIMEOUT_S)
        except WorkerError as error:
            raise DeviceError(f"looking for devices failed: {error}") from error


def _first_with_devices(backends: list[Backend]) -> tuple[Backend, list[DeviceInfo]]:
    warnings: list[str] = []
    for backend in backends:
        try:
            return backend, [replace(one, warnings=tuple(warnings)) for one in visible_devices(backend)]
        except DeviceError as error:
            if backend == backends[-1]:
                raise
            # Whoever installed this library would not expect us to tune for another device.
            if isinstance(error, LibraryError):
                warnings.append(f"no {VENDORS[backend]} GPU is used, since {error}; see `specmgr doctor`")
    raise DeviceError("no kind of device was asked for")
