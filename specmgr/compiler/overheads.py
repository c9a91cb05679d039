"""Settings that make a process compile dispatches with less work, and to the same code."""

import os
import re

from specmgr.records import Flags

# IREE loads the dialects of every active back end, and each of the 40 or so canonicalizers that a dispatch
# goes through first collects the patterns of all loaded dialects. SPIR-V and the VM have hundreds of ops.
_UNUSED_BACKENDS = ("metal_spirv", "vulkan_spirv", "vmvx")
_NAMES_UNUSED_BACKEND = re.compile(rb'\.target<"(metal|vulkan|vmvx)')
# With these, glibc grows the heap in huge pages. That spares ptxas, which inherits them, most of its page faults.
_GLIBC_TUNABLES = f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={16 << 20}"


def backend_flags(module: bytes = b"") -> Flags:
    """Return the flags that turn off the back ends which specmgr does not tune for.

    There are none for a module that declares a device of such a back end, since IREE would then reject it.
    """
    if _NAMES_UNUSED_BACKEND.search(module):  # Bytecode holds HAL attributes as text.
        return ()
    return tuple(f"--iree-plugin=-hal_target_{name}" for name in _UNUSED_BACKENDS)


def allocator_environment() -> dict[str, str]:
    """Return the variables that make memory cheaper for a compiler. The user's own settings take precedence."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, [_GLIBC_TUNABLES, os.environ.get("GLIBC_TUNABLES")]))}
