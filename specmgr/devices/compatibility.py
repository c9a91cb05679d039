"""Whether code that was compiled for one chip runs on a device."""

from specmgr.compiler.target import Chip
from specmgr.records import DeviceInfo


def runs_on(chip: Chip, device: DeviceInfo) -> bool:
    """The device is of the chip's back end. NVIDIA's also run the code of older chips, and AMD's do not."""
    if chip.backend == "cuda":
        return int(chip.arch[3:]) <= int(device.arch[3:])  # Both are like sm_80.
    return chip.backend == "cpu" or chip.arch == device.arch
