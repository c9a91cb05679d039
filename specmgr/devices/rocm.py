"""Find one installation of ROCm for hip-python, hiprtc, IREE's runtime and rocprofv3.

Left to themselves they search different places, and may end up with different libraries or with none.
"""

import functools
import importlib.util
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from specmgr.core.errors import DeviceError, LibraryError
from specmgr.devices.base import load_library, loaded_files

IREE_VARIABLE = "IREE_HIP_DYLIB_PATH"
HIP_LIBRARY = "libamdhip64.so"

_USUAL_ROOT = Path("/opt/rocm")
_PIP_PACKAGE = "_rocm_sdk_core"
# Only development packages have the name with no version. hip-python needs HIP 6 or later.
_SONAMES = (HIP_LIBRARY, f"{HIP_LIBRARY}.7", f"{HIP_LIBRARY}.6")


@dataclass(frozen=True)
class HipLibrary:
    """A file of HIP's runtime, and the setting or place that led to it."""

    path: Path
    origin: str


def worker_environment() -> dict[str, str]:
    """Return the variables that a process needs from its start if it is to load HIP.

    A conda environment's ROCm needs the libstdc++ beside it, but NumPy and IREE load the system's first.
    """
    folder = _library_folder()
    if folder is None or not os.access(own := folder / "libstdc++.so.6", os.R_OK):
        return {}
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {own}".strip()}


@functools.cache
def load_hip() -> HipLibrary:
    """Load HIP's runtime, and point IREE's runtime at the same file unless the user has pointed it."""
    found = next(_installed(), None)
    if found is None and (given := os.environ.get(IREE_VARIABLE)):
        problem = f"{IREE_VARIABLE} is {given}, where there is no {HIP_LIBRARY}"
        raise LibraryError(f"{problem}; correct it or unset it")
    if found is None:
        found = _from_loader()
    else:
        load_library(str(found.path))
        if not found.path.is_absolute():
            found = HipLibrary(loaded_files(found.path.name)[0], found.origin)
    os.environ[IREE_VARIABLE] = os.environ.get(IREE_VARIABLE) or f"file:{found.path}"
    return found


def serve_hip_python() -> HipLibrary:
    """Load HIP's runtime, and make hip-python take it and the hiprtc beside it.

    hip-python has no setting that names a file. It asks this function of its own, at the first call of a library.
    """
    from rocm.bindings.util import paths

    found = load_hip()

    def library_path(shortname: str, bundled_location: Path | None = None) -> bytes:
        return os.fsencode(_beside_hip(found, f"lib{shortname}.so"))

    paths.get_library_path = library_path
    return found


def load_hiprtc() -> None:
    load_library(str(_beside_hip(serve_hip_python(), "libhiprtc.so")))


def find_tool(name: str) -> str | None:
    """Return a program of the ROCm that HIP comes from, or else one on the PATH or in another ROCm.

    rocprofv3 loads its own ROCm's libraries into the process that it watches, so the two should be the same.
    """
    own = [folder.parent / "bin"] if (folder := _library_folder()) else []
    folders = [*own, *os.get_exec_path(), *(root / "bin" for _, root in _roots())]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def _library_folder() -> Path | None:
    found = next(_installed(), None)
    return found.path.parent if found and found.path.is_absolute() else None


def _roots() -> Iterator[tuple[str, Path]]:
    for variable in ("ROCM_PATH", "ROCM_HOME"):
        if os.environ.get(variable):
            yield variable, Path(os.environ[variable]).absolute()
    if (package := importlib.util.find_spec(_PIP_PACKAGE)) and package.submodule_search_locations:
        yield "ROCm's pip packages", Path(package.submodule_search_locations[0])
    yield str(_USUAL_ROOT), _USUAL_ROOT


def _installed() -> Iterator[HipLibrary]:
    """Yield the libraries that are found without the loader, the most wanted first."""
    if given := os.environ.get(IREE_VARIABLE):
        # IREE reads a list of folders, and of files that are marked as such. A file's bare name is for the loader.
        for entry in filter(None, given.split(";")):
            name = entry.removeprefix("file:")
            path = Path(entry, HIP_LIBRARY) if name == entry else Path(name)
            if name != entry and "/" not in name:
                yield HipLibrary(path, IREE_VARIABLE)
            elif os.access(path, os.F_OK):
                yield HipLibrary(path.absolute(), IREE_VARIABLE)
        return
    for origin, root in _roots():
        if file := _library_in(root / "lib", HIP_LIBRARY) or _library_in(root / "lib64", HIP_LIBRARY):
            yield HipLibrary(file, origin)


def _library_in(folder: Path, name: str) -> Path | None:
    """Return the file with the shortest name. ROCm's pip and runtime packages have only names with a version."""
    return min(sorted(folder.glob(f"{name}*"), reverse=True), key=lambda file: len(file.name), default=None)


def _beside_hip(found: HipLibrary, name: str) -> Path:
    if name == HIP_LIBRARY:
        return found.path
    return _library_in(found.path.parent, name) or found.path.with_name(name)


def _from_loader() -> HipLibrary:
    for name in _SONAMES:
        try:
            load_library(name)
        except LibraryError:
            raise
        except DeviceError:
            continue
        return HipLibrary(loaded_files(HIP_LIBRARY)[0], "the loader's path")
    places = f"$ROCM_PATH, ROCm's pip packages, {_USUAL_ROOT} or the loader's path"
    raise DeviceError(f"ROCm's {HIP_LIBRARY} was not found in {places}")
