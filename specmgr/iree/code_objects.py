"""Generate the code of a configured dispatch, and read how many registers it uses and how much it spills."""

import hashlib
import io
import re
from dataclasses import replace
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile
from iree.compiler import ir

from specmgr.core.errors import CompileError, Diagnostic
from specmgr.core.records import Artifact, Backend, Dispatch, Kernel, Resources
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.executables import read_kernel
from specmgr.iree.ir.mlir import find_ops, reference, symbol_name
from specmgr.iree.ptx import PTX_START, assemble_kernel

_LAUNCHER = "specmgr_launch"
_CODE_START = re.compile(rb"\x7fELF|" + PTX_START)


def cpu_artifact(compiler: Compiler, module: Any, dispatch: Dispatch, verify: bool) -> Artifact:
    _add_launcher(compiler, module, dispatch)
    compiler.run(module, "executable-configurations", "hal", verify)
    digest = hashlib.sha256(_binary(module)).hexdigest()
    compiler.run(module, "hal", "end", verify)
    return Artifact(compiler.vmfb(module), digest, (Kernel(_LAUNCHER),) * len(dispatch.launches))


def gpu_artifact(
    compiler: Compiler, module: Any, dispatch: Dispatch, backend: Backend, arch: str, verify: bool
) -> Artifact:
    """Generate a code object for `arch`, the chip that will run it, which may be newer than the target."""
    compiler.run(module, "executable-configurations", "executable-targets", verify)
    kernels = tuple(read_kernel(module, dispatch.name, launch) for launch in dispatch.launches)
    if backend == "cuda":  # IREE renames what PTX cannot spell.
        kernels = tuple(replace(k, entry=re.sub(rb"\W", b"_", k.entry.encode()).decode()) for k in kernels)
    compiler.run(module, "executable-targets", "hal", verify)
    code = _code_object(_binary(module))
    digest = hashlib.sha256(code + repr(kernels).encode()).hexdigest()
    if backend == "hip":
        return Artifact(code, digest, kernels, _amdgpu_resources(code, kernels[0]))
    cubin, resources = assemble_kernel(code, arch, kernels[0])
    return Artifact(cubin, digest, kernels, resources)


def _binary(module: Any) -> bytes:
    return bytes(memoryview(find_ops(module, "hal.executable.binary")[0].attributes["data"]))


def _code_object(flatbuffer: bytes) -> bytes:
    """Cut the code out of IREE's flatbuffer, for which the wheel has no reader. It is a string after its length."""
    found = _CODE_START.search(flatbuffer)
    if found is None:
        raise CompileError([Diagnostic("error", "the executable holds neither an ELF code object nor PTX")])
    start = found.start()
    return flatbuffer[start : start + int.from_bytes(flatbuffer[start - 4 : start], "little")]


def _amdgpu_resources(code: bytes, kernel: Kernel) -> Resources:
    notes = ELFFile(io.BytesIO(code)).get_section_by_name(".note").iter_notes()
    metadata = next(msgpack.unpackb(note["n_descdata"]) for note in notes if note["n_name"] == "AMDGPU")
    found = next(entry for entry in metadata["amdhsa.kernels"] if entry[".name"] == kernel.entry)
    return Resources(
        registers=found[".vgpr_count"],
        spill_bytes=found[".private_segment_fixed_size"],
        shared_bytes=found[".group_segment_fixed_size"],
    )


def _add_launcher(compiler: Compiler, module: Any, dispatch: Dispatch) -> None:
    """Add a function that takes a buffer for each binding, then the push constants, then the workload."""
    launch = dispatch.launches[0]
    variant = find_ops(module, "hal.executable.variant")[0]
    path = [symbol_name(variant.parent), symbol_name(variant), dispatch.name]
    executable, export = reference(path[0]), reference(*path)
    buffers = range(launch.binding_count)
    constants = [f"%constant{i}" for i in range(len(launch.constants))]
    workload = [f"%size{i}" for i in range(len(launch.workload))]
    arguments = [
        *(f"%buffer{i}: !hal.buffer" for i in buffers),
        *(f"{name}: i32" for name in constants),
        *(f"{name}: index" for name in workload),
    ]
    lengths = "\n".join(f"%length{i} = hal.buffer.length<%buffer{i} : !hal.buffer> : index" for i in buffers)
    bindings = ", ".join(f"(%buffer{i} : !hal.buffer)[%zero, %length{i}]" for i in buffers)
    text = f"""
util.func public @{_LAUNCHER}({", ".join(arguments)}) attributes {{iree.abi.stub}} {{
  %zero = arith.constant 0 : index
  %forever = arith.constant -1 : i32
  {lengths}
  %device, %queue = hal.device.resolve on({module.attributes["stream.affinity.default"]}) : !hal.device, i64
  %x, %y, %z = hal.executable.calculate_workgroups device(%device : !hal.device) target({export})
      {f"workload([{', '.join(workload)}])" if workload else ""} : index, index, index
  %executable = hal.executable.lookup device(%device : !hal.device)
      executable({executable}) : !hal.executable
  %function = hal.executable.lookup.function target(%executable : !hal.executable) function({export}) : i64
  %commands = hal.command_buffer.create device(%device : !hal.device)
      mode("OneShot|AllowInlineExecution") categories(Dispatch) affinity(%queue) : !hal.command_buffer
  hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%executable : !hal.executable)[%function]
      workgroups([%x, %y, %z]) {f"constants([{', '.join(constants)}])" if constants else ""}
      bindings([{bindings}]) flags("None")
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %now = util.null : !hal.fence
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%queue) wait(%now) signal(%done)
      commands(%commands) flags("None")
  %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "the dispatch failed"
  util.return
}}"""
    module.regions[0].blocks[0].append(ir.Operation.parse(text, context=compiler.context))
