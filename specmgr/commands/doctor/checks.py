"""What `doctor` returns, and its first checks: the versions and settings in use, and whether IREE can be imported."""

import contextlib
import importlib
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from specmgr import __version__
from specmgr.core.errors import InputError, SpecmgrError, one_line
from specmgr.core.worker import Worker

CheckStatus = Literal["ok", "warning", "error", "skipped"]

STEP_TIMEOUT_S = 30.0
"""Each step takes a second or so, and one that takes this long has hung."""

_LONGEST_REASON = 1000
_COMPILER, _RUNTIME = "iree-base-compiler", "iree-base-runtime"
_GPU_PACKAGES = ("hip-python", "rocm-sdk-core", "cuda-bindings", "nvidia-cuda-nvcc")
_PACKAGES = (_COMPILER, _RUNTIME, *_GPU_PACKAGES, "numpy", "ray", "triton", "llvmlite")
_VARIABLES = (
    "ROCM_PATH",
    "ROCM_HOME",
    "IREE_HIP_DYLIB_PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "HSA_OVERRIDE_GFX_VERSION",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class DoctorCheck:
    """One thing that was checked. The message of a warning or an error ends with what to do."""

    name: str
    status: CheckStatus
    message: str


@dataclass(frozen=True)
class DoctorResult:
    """The checks, in the order in which they ran."""

    checks: tuple[DoctorCheck, ...]

    def passed(self) -> bool:
        return all(check.status != "error" for check in self.checks)


def reason(error: Exception) -> str:
    """Describe any exception on one line. A broken installation can raise any kind."""
    text = one_line(error)[:_LONGEST_REASON]
    return text if isinstance(error, SpecmgrError) else f"{type(error).__name__}: {text}"


def describe_installation() -> list[DoctorCheck]:
    system = platform.system()
    with contextlib.suppress(OSError, KeyError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    machine = f"{system}, kernel {platform.release()}, {platform.machine()}"
    packages = (f"{name} {version}" for name in _PACKAGES if (version := _installed_version(name)))
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    environment = " ".join(variables) or "no variable that steers a GPU's libraries is set"
    return [
        DoctorCheck("specmgr", "ok", f"{__version__}, with Python {platform.python_version()}, on {machine}"),
        DoctorCheck("packages", "ok", ", ".join(packages)),
        DoctorCheck("environment", "ok", environment),
    ]


def check_iree(worker: Worker[object]) -> list[DoctorCheck]:
    """Check the compiler and the runtime in a child process, which a bad build can crash, and then the release."""
    version = _installed_version(_COMPILER)
    reinstall = f"run `pip install --force-reinstall {_COMPILER}=={version} {_RUNTIME}=={version}`"
    cure = reinstall if version else "install specmgr again with pip, which brings IREE"
    checks = []
    for name, check in (("compiler", _check_compiler), ("runtime", _check_runtime)):
        try:
            checks.append(worker.call(check, timeout_s=STEP_TIMEOUT_S))
        except InputError as error:  # The release is not supported, and the message says which is.
            checks.append(DoctorCheck(name, "error", reason(error)))
        except Exception as error:
            problem = f"IREE's {name} cannot be imported: {reason(error)}"
            checks.append(DoctorCheck(name, "error", f"{problem}; {cure}"))
    if all(check.status != "error" for check in checks):
        checks.append(_check_release())
    return checks


def _check_release() -> DoctorCheck:
    """Check that IREE is a tested release, or passes the self-test. This imports its compiler."""
    from specmgr.commands.release_check import release_warning

    try:
        warning = release_warning(runs=True)
    except InputError as error:
        return DoctorCheck("release", "error", reason(error))
    return DoctorCheck(
        "release", "warning" if warning else "ok", warning or "specmgr is tested with this release of IREE"
    )


def _check_compiler(_: object) -> DoctorCheck:
    """Check the compiler's release. Importing `release` refuses one that is not supported."""
    from specmgr.iree.release import COMPILER_VERSION

    return DoctorCheck("compiler", "ok", f"IREE {COMPILER_VERSION}")


def _check_runtime(_: object) -> DoctorCheck:
    importlib.import_module("iree.runtime")
    version = _installed_version(_RUNTIME) or "from a build of its source"
    return DoctorCheck("runtime", "ok", f"IREE {version}")


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
