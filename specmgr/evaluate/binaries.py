"""Finish GPU code, and read how many registers it uses and how much it spills."""

import io
import re

import msgpack
from elftools.elf.elffile import ELFFile

from specmgr.errors import CompileError, Diagnostic
from specmgr.records import Kernel, Resources


def amdgpu_resources(code: bytes, kernel: Kernel) -> Resources:
    notes = ELFFile(io.BytesIO(code)).get_section_by_name(".note").iter_notes()
    metadata = next(msgpack.unpackb(note["n_descdata"]) for note in notes if note["n_name"] == "AMDGPU")
    found = next(entry for entry in metadata["amdhsa.kernels"] if entry[".name"] == kernel.entry)
    return Resources(
        found[".vgpr_count"], found[".private_segment_fixed_size"], found[".group_segment_fixed_size"]
    )


def assemble_ptx(ptx: bytes, arch: str, kernel: Kernel) -> tuple[bytes, Resources]:
    """The driver would do this as it loads the code, one kernel at a time, in the process that times them."""
    from cuda.bindings import nvjitlink

    options = [f"-arch={arch}", "-no-cache", "-verbose", "-Xptxas=-v"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), kernel.entry)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise CompileError(
            [Diagnostic("error", f"ptxas: {log.decode().strip(chr(0)).strip() or error}")]
        ) from None
    finally:
        nvjitlink.destroy(linker)
    usage = re.search(rf"'{re.escape(kernel.entry)}':\n.*used (\d+) registers.* (\d+) stack", log.decode())
    registers, stack = map(int, usage.groups()) if usage else (None, None)
    return bytes(cubin), Resources(registers, stack, kernel.dynamic_shared_bytes)
