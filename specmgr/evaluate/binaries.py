"""Finish GPU code, and read how many registers it uses and how much it spills."""

import functools
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgpack
from elftools.elf.elffile import ELFFile

from specmgr.errors import CompileError, Diagnostic, InputError
from specmgr.records import Kernel, Resources

_PTXAS_USAGE = r"\s*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) registers"


def amdgpu_resources(code: bytes, kernel: Kernel) -> Resources:
    notes = ELFFile(io.BytesIO(code)).get_section_by_name(".note").iter_notes()
    metadata = next(msgpack.unpackb(note["n_descdata"]) for note in notes if note["n_name"] == "AMDGPU")
    found = next(entry for entry in metadata["amdhsa.kernels"] if entry[".name"] == kernel.entry)
    return Resources(
        found[".vgpr_count"], found[".private_segment_fixed_size"], found[".group_segment_fixed_size"]
    )


def assemble_ptx(ptx: bytes, arch: str, kernel: Kernel) -> tuple[bytes, Resources]:
    """The driver would do this as it loads the code, one kernel at a time, in the process that times them.

    nvJitLink would save a process, but it makes relocatable code, which runs up to 5% off the driver's.
    """
    with tempfile.TemporaryDirectory(prefix="specmgr-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_bytes(ptx)
        command = [find_ptxas(), f"-arch={arch}", "-v", str(source), "-o", str(cubin)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise CompileError([Diagnostic("error", " ".join(done.stderr.replace(folder, "").split()))])
        usage = re.search(rf"properties for {kernel.entry}\n{_PTXAS_USAGE}", done.stderr)
        registers = spill_bytes = None
        if usage:  # The stack also holds small arrays, which IREE's fastest matmuls have for their epilogues.
            registers, spill_bytes = int(usage[3]), min(int(usage[1]), int(usage[2]))
        return cubin.read_bytes(), Resources(registers, spill_bytes, kernel.dynamic_shared_bytes)


@functools.cache
def find_ptxas() -> str:
    """The one from the nvidia-cuda-nvcc package, or else the CUDA toolkit's."""
    folders = [*(str(Path(site, "nvidia/cu13/bin")) for site in sys.path), *os.get_exec_path()]
    found = shutil.which("ptxas", path=os.pathsep.join(folders))
    if found is None:
        raise InputError("a CUDA target needs ptxas; install the Python package nvidia-cuda-nvcc")
    return found
