"""Find each back end's library and devices, in a child process as a real run would, and say why any is missing."""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from specmgr.commands.doctor.checks import STEP_TIMEOUT_S, CheckStatus, DoctorCheck, reason
from specmgr.core.errors import DeviceError, LibraryError, WorkerError
from specmgr.core.records import Backend, DeviceInfo
from specmgr.core.worker import Worker
from specmgr.devices import VENDORS, rocm, visible_devices
from specmgr.devices.base import LoaderError, loaded_files

STUCK_DRIVER = "look for the GPU's driver in `sudo dmesg`, and reboot if it is stuck"

_ROOT = Path("/")
_PCI_VENDORS = {"hip": "0x1002", "cuda": "0x10de"}
# These are display controllers, and the processing accelerators that an MI300 counts among.
_PCI_CLASSES = ("0x03", "0x12")
_CONTROL_FILES = {"hip": "dev/kfd", "cuda": "dev/nvidiactl"}
_HIDING_VARIABLES = {
    "hip": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "cuda": ("CUDA_VISIBLE_DEVICES",),
}
_INSTALL = {
    "hip": "install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm",
    "cuda": "install NVIDIA's driver, or start the container with `--gpus all`",
}
_LOAD_DRIVER = {
    "hip": "load the kernel's driver with `sudo modprobe amdgpu`, "
    "or start the container with `--device /dev/kfd --device /dev/dri`",
    "cuda": "load the kernel's driver with `sudo modprobe nvidia`, or start the container with `--gpus all`",
}
_LAST_RESORT = {
    "hip": "this ROCm or the kernel's driver may be older than the GPU; see what `rocminfo` says, and upgrade them",
    "cuda": "see what `nvidia-smi` says, and reboot if the driver has been upgraded",
}


@dataclass
class Survey:
    """What was found of one back end."""

    checks: list[DoctorCheck] = field(default_factory=list)
    devices: list[DeviceInfo] = field(default_factory=list)

    def first_of_each_product(self) -> list[int]:
        """Return the ordinal of the first device of each product."""
        kinds = [(device.product, device.arch) for device in self.devices]
        return [kinds.index(kind) for kind in dict.fromkeys(kinds)]


def survey(worker: Worker[object], backend: Backend, has_iree: bool) -> Survey:
    """Look for a back end's library and devices, and check that IREE's runtime loads the same library."""
    found = Survey()
    # A fault is an error only where it keeps a GPU from being used.
    severity: CheckStatus = "error" if backend == "cpu" or _has_gpu(backend) else "warning"
    if backend != "cpu":
        try:
            found.checks.append(worker.call(_check_library, backend, timeout_s=STEP_TIMEOUT_S))
        except Exception as error:
            return Survey([_library_fault(backend, error, severity)])
    try:
        found.devices = worker.call(_list_devices, backend, timeout_s=STEP_TIMEOUT_S)
    except Exception as error:
        found.checks.append(DoctorCheck(f"{backend} devices", severity, _no_device(backend, error)))
        if isinstance(error, WorkerError):  # IREE's driver would hang or crash in the same way.
            return found
    for ordinal, device in enumerate(found.devices):
        found.checks.append(DoctorCheck(f"{backend}:{ordinal}", "ok", _describe(device)))
    if backend == "hip" and has_iree:
        found.checks.append(_check_iree_driver(worker, bool(found.devices), severity))
    return found


def no_device_cure(backend: Backend) -> str:
    """Say what to do where a back end's library loads but finds no device."""
    return "; ".join(_causes(backend)) or _LAST_RESORT[backend]


def _list_devices(_: object, backend: Backend) -> list[DeviceInfo]:
    return visible_devices(backend)


def _check_library(_: object, backend: Backend) -> DoctorCheck:
    try:
        module = importlib.import_module(f"specmgr.devices.{backend}")
    except ModuleNotFoundError as error:
        raise DeviceError(f"the Python package '{error.name}' is not installed") from error
    name, version = f"{backend} library", module.runtime_version()
    if backend == "cuda":
        return DoctorCheck(name, "ok", f"{version}, in {', '.join(map(str, loaded_files('libcuda.so')))}")
    library = rocm.load_hip()
    message = f"{version}, in {library.path}, found through {library.origin}"
    if os.environ.get("ROCM_PATH") and library.origin not in ("ROCM_PATH", rocm.IREE_VARIABLE):
        cure = f"ROCM_PATH has no lib/{rocm.HIP_LIBRARY}, so correct it"
        return DoctorCheck(name, "warning", f"{message}; {cure}")
    return DoctorCheck(name, "ok", message)


def _library_fault(backend: Backend, error: Exception, severity: CheckStatus) -> DoctorCheck:
    name, problem = f"{backend} library", reason(error)
    if isinstance(error, DeviceError) and not isinstance(error, LibraryError):
        if not _has_gpu(backend):
            return DoctorCheck(name, "skipped", f"{problem}, and no {VENDORS[backend]} GPU is in sight")
        # Many machines have a GPU for their display alone.
        advice = f"this machine has an {VENDORS[backend]} GPU, so {_INSTALL[backend]}"
        return DoctorCheck(name, "warning", f"{problem}; {advice}")
    cure = _broken_library_cure(error) if isinstance(error, LibraryError) else "install it again"
    return DoctorCheck(name, severity, f"{problem}; {cure}" if cure else problem)


def _broken_library_cure(error: LibraryError) -> str | None:
    """Say what to do about the dynamic loader's complaint. The other errors hold their own advice."""
    problem = str(error)
    if "CXXABI_" in problem or "GLIBCXX_" in problem:
        return "it needs a newer libstdc++; set ROCM_PATH to the environment that holds both, or name one in LD_PRELOAD"
    if "cannot open shared object file" in problem:
        return "install the library that it needs, or add that library's folder to LD_LIBRARY_PATH"
    return "install it again, in a build for this system" if isinstance(error, LoaderError) else None


def _no_device(backend: Backend, error: Exception) -> str:
    if isinstance(error, LibraryError) or backend == "cpu":
        return reason(error)
    if isinstance(error, WorkerError):
        return f"looking for devices failed: {reason(error)}; {STUCK_DRIVER}"
    return f"there is no device ({reason(error)}); {no_device_cure(backend)}"


def _describe(device: DeviceInfo) -> str:
    facts = [device.product, device.arch, f"{device.memory_bytes / 2**30:.1f} GiB"]
    if device.max_threads:
        is_rdna = re.fullmatch(r"gfx1[012]\d\d", device.arch)
        facts += [
            f"{device.compute_units} {'workgroup processors' if is_rdna else 'compute units'}",
            f"subgroups of {device.subgroup_size}",
            f"{device.max_threads} threads and {device.shared_memory_bytes >> 10} KiB of shared memory in a workgroup",
            f"grids up to {'x'.join(map(str, device.max_grid))}",
            f"{device.l2_bytes / 2**20:g} MiB of L2",
        ]
    if device.integrated:
        facts.append("shares the host's memory")
    if device.partition_of:
        facts.append(f"a partition of the chip at {device.partition_of}")
    return ", ".join(facts)


def _check_iree_driver(worker: Worker[object], has_devices: bool, severity: CheckStatus) -> DoctorCheck:
    name = "hip runtime"
    cure = f"make {rocm.IREE_VARIABLE}, ROCM_PATH and LD_PRELOAD name one ROCm, of 6 or later"
    try:
        files = worker.call(_open_iree_driver, has_devices, timeout_s=STEP_TIMEOUT_S)
    except Exception as error:
        return DoctorCheck(name, severity, f"IREE's runtime cannot use HIP: {reason(error)}; {cure}")
    if len(files) > 1:
        return DoctorCheck(name, severity, f"several HIP libraries are loaded: {', '.join(files)}; {cure}")
    return DoctorCheck(name, "ok", "IREE's runtime loads the same library")


def _open_iree_driver(_: object, has_devices: bool) -> list[str]:
    """Return the HIP libraries in a process where both hip-python and IREE's runtime have loaded theirs."""
    from specmgr.devices.runtime import open_driver

    try:
        open_driver("hip")
    except DeviceError as error:
        if has_devices or "hipError" not in str(error):  # An error of HIP's own shows that it was loaded.
            raise
    return list(map(str, loaded_files(rocm.HIP_LIBRARY)))


def _has_gpu(backend: Backend) -> bool:
    """Whether the machine has one of the vendor's GPUs, usable or not."""
    for device in (_ROOT / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _PCI_VENDORS[backend] and kind.startswith(_PCI_CLASSES):
                return True
    return (_ROOT / _CONTROL_FILES[backend]).exists()


def _causes(backend: Backend) -> Iterator[str]:
    for name in _HIDING_VARIABLES[backend]:
        if name in os.environ:
            yield f"{name} is '{os.environ[name]}', which may hide every GPU, so unset it"
    control = _ROOT / _CONTROL_FILES[backend]
    if not _has_gpu(backend):
        yield (
            f"there is no /{_CONTROL_FILES[backend]} and no {VENDORS[backend]} GPU on the PCI bus, so run on a "
            "machine that has one, or use `specmgr tune --compile-only` or `--target cpu` here"
        )
    elif not control.exists():
        yield f"there is no /{_CONTROL_FILES[backend]}, so {_LOAD_DRIVER[backend]}"
    elif not _may_open(control):
        yield _permission_cure(control)
    elif backend == "hip":
        nodes = sorted((_ROOT / "dev/dri").glob("renderD*"))
        if not nodes:
            yield "there is no /dev/dri/renderD*, so start the container with `--device /dev/dri` too"
        elif not any(map(_may_open, nodes)):
            yield _permission_cure(nodes[0])


def _may_open(file: Path) -> bool:
    return os.access(file, os.R_OK | os.W_OK)


def _permission_cure(file: Path) -> str:
    problem = f"you may not open /{file.relative_to(_ROOT)}"
    try:
        return f"{problem}, so run `sudo usermod -aG {file.group()} $USER` and log in again"
    except KeyError:  # A container lacks the names of its host's groups.
        return f"{problem}, so start the container with `--group-add {file.stat().st_gid}`"
