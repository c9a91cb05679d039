"""Read what a compiled module says of itself, without a device."""

import re
from dataclasses import dataclass

from specmgr.core.errors import InputError, one_line
from specmgr.core.records import Backend

# A module keeps its targets only as text, in the error that it gives when it finds no device.
_TARGET = re.compile(rb'#hal\.executable\.target<"(rocm|cuda|llvm-cpu)"(?:[^\0#]|#(?!hal\.))*')
_ARCH = re.compile(rb'arch = "(\w+)"')
_BACKENDS: dict[bytes, Backend] = {b"rocm": "hip", b"cuda": "cuda", b"llvm-cpu": "cpu"}


@dataclass(frozen=True)
class ModuleInfo:
    """A compiled module's public functions and targets."""

    functions: frozenset[str]
    targets: tuple[tuple[Backend, str], ...]
    """The back end and the chip of each, where the module names them. The CPU's chip is `cpu`."""


def read_module(name: str, vmfb: bytes) -> ModuleInfo:
    """Describe a module, or refuse one that this release of IREE's runtime cannot load."""
    import iree.runtime as rt  # It takes a second to import.

    try:
        functions = frozenset(rt.VmModule.copy_buffer(rt.VmInstance(), vmfb).function_names)
    except (RuntimeError, ValueError, IndexError) as error:
        cause = one_line(error).rpartition("; ")[2]
        raise InputError(f"{name} is not a module that this release of IREE can load: {cause}") from error
    targets = (
        (_BACKENDS[found[1]], arch[1].decode() if (arch := _ARCH.search(found[0])) else "cpu")
        for found in _TARGET.finditer(vmfb)
    )
    return ModuleInfo(functions, tuple(dict.fromkeys(targets)))
