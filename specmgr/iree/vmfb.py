"""Read what a compiled module says of itself, without a device."""

import ctypes
import mmap
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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


def aligned_copy(vmfb: bytes | memoryview, renamed: Iterable[tuple[str, str]] = ()) -> memoryview:
    """Copy a module to the start of a page, from where it can be opened many times with no further copy.

    `renamed` has the old and the new names of imports, which must be equally long.
    """
    memory = bytearray(len(vmfb) + mmap.PAGESIZE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % mmap.PAGESIZE
    copy = memoryview(memory)[start : start + len(vmfb)]
    copy[:] = vmfb
    for old, new in renamed:
        if (place := memory.find(f"{old}\0".encode())) >= 0:
            memory[place : place + len(old)] = new.encode()
    return copy.toreadonly()


def open_module(instance: Any, vmfb: bytes | memoryview) -> Any:
    """Return a module of IREE's runtime, which takes only aligned memory. A `memoryview` has to be aligned."""
    import iree.runtime as rt  # It takes a second to import.

    return rt.VmModule.wrap_buffer(instance, vmfb if isinstance(vmfb, memoryview) else aligned_copy(vmfb))


def read_module(name: str, vmfb: bytes | memoryview) -> ModuleInfo:
    """Describe a module, or refuse one that this release of IREE's runtime cannot load."""
    import iree.runtime as rt

    try:
        functions = frozenset(open_module(rt.VmInstance(), vmfb).function_names)
    except (RuntimeError, ValueError, IndexError) as error:
        cause = one_line(error).rpartition("; ")[2]
        raise InputError(f"{name} is not a module that this release of IREE can load: {cause}") from error
    targets = (
        (_BACKENDS[found[1]], arch[1].decode() if (arch := _ARCH.search(found[0])) else "cpu")
        for found in _TARGET.finditer(vmfb)
    )
    return ModuleInfo(functions, tuple(dict.fromkeys(targets)))
