"""A builder's worker is set up to do less than `iree-compile` does, and must still make the same code."""

import contextlib
import subprocess

import pytest
from iree.compiler.tools.binaries import find_tool

from specmgr.core.errors import CompileError
from specmgr.core.records import DEFAULT, Artifact, Kernel
from specmgr.generators.rules import Candidate
from specmgr.iree.ptx import assemble_kernel, find_ptxas
from specmgr.iree.target import Target
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.protocols import BuildSettings
from specmgr.specs.build import Build
from specmgr.specs.spec import Stage

from support.kernels import KERNELS, task_of
from support.models import default_artifact, matmul, read, write


def started_builder(name):
    target = Target.parse(name)
    builder = LocalBuilder(BuildSettings(target.backend, target.flags, name, 60))
    builder.start()
    return contextlib.closing(builder)


@pytest.fixture(scope="module", params=["sm_80", "gfx942"])
def gpu(request):
    with started_builder(request.param) as builder:
        yield Target.parse(request.param), builder


def stock_code(model, spec, target, folder):
    """Return the machine code that `iree-compile`, and for CUDA the assembler, make of a model's one dispatch."""
    flags = Build(target.flags).naming({Stage.TUNING: write(folder, spec, "spec.mlir")})
    outputs = [f"--iree-hal-dump-executable-binaries-to={folder / 'dumps'}", "-o", folder / "model.vmfb"]
    subprocess.run([find_tool("iree-compile"), write(folder, model), *flags, *outputs], check=True)
    [path] = (folder / "dumps").iterdir()
    if target.backend == "hip":
        return path.read_bytes()
    subprocess.run([find_ptxas(), f"-arch={target.name}", "-v", path, "-o", folder / "cubin"], check=True)
    return (folder / "cubin").read_bytes()


@pytest.mark.parametrize("kernel", ["f16", "nhwc", "attention", "softmax"])
def test_a_candidate_has_the_machine_code_that_iree_compile_gives_the_model(gpu, kernel, tmp_path):
    target, builder = gpu
    task = task_of(kernel, target.name)
    tilings = task.space.tilings
    config = task.space.config(tilings[task.space.estimate(tilings).cost.argmin()])
    candidate = task.candidate(task.representative, config)
    built, _ = builder.build(candidate, final=False)
    assert built.code == stock_code(KERNELS[kernel][1], candidate.spec(), target, tmp_path)


def loaded_dialects(compiler):
    operations = ("func.func", "spirv.module", "vmvx.copy", "torch.aten.mm", "stablehlo.add")
    return {name.partition(".")[0] for name in operations if compiler.context.is_registered_operation(name)}


def test_a_worker_loads_no_dialects_of_other_back_ends_or_of_front_ends(gpu):
    target, builder = gpu
    [dispatch] = read(matmul(), target.name).dispatches
    assert isinstance(builder.build(Candidate(dispatch, DEFAULT), final=True)[0], Artifact)
    assert builder._worker(()).call(loaded_dialects) == {"func"}


@pytest.mark.parametrize(
    "device", ['"vulkan"', '"local", [#hal.executable.target<"vmvx", "vmvx-bytecode-fb">]']
)
def test_a_model_may_declare_a_device_of_a_back_end_that_workers_turn_off(device):
    chip = '#hal.device.alias<"hip"> : !hal.device'
    model = f"""module attributes {{stream.affinity.default = #hal.device.affinity<@gpu>}} {{
  util.global private @gpu = {chip}
  util.global public @other = #hal.device.target<{device}> : !hal.device
  {matmul()}
}}"""
    [dispatch] = read(model).dispatches
    with started_builder("gfx942") as builder:
        assert builder.build(Candidate(dispatch, DEFAULT), final=True)[0] == default_artifact(dispatch)


def inherited(compiler, variable):
    """Return a variable's value in a process that the worker starts, as it starts ptxas."""
    return subprocess.run(["printenv", variable], capture_output=True, text=True).stdout.strip()


def test_the_assembler_inherits_the_heap_s_settings_and_the_user_s_come_last(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    with started_builder("gfx942") as builder:
        settings = builder._worker(()).call(inherited, "GLIBC_TUNABLES").split(":")
    assert (settings[0], settings[-1]) == ("glibc.malloc.hugetlb=1", "glibc.malloc.hugetlb=0")


def test_a_kernel_whose_stack_cuda_would_refuse_does_not_compile():
    ptx = b""".version 8.0\n.target sm_80\n.address_size 64
.visible .entry big(.param .u64 out) {
  .local .align 4 .b8 stack[SIZE];
  .reg .u64 %p, %q; .reg .u32 %v;
  ld.param.u64 %p, [out]; ld.global.u64 %q, [%p];
  st.local.u32 [stack], 1; ld.local.u32 %v, [%q]; st.global.u32 [%p], %v;
}"""
    assert assemble_kernel(ptx.replace(b"SIZE", b"4096"), "sm_80", Kernel("big"))[1].registers
    with pytest.raises(CompileError, match="each thread needs 600000 bytes of stack"):
        assemble_kernel(ptx.replace(b"SIZE", b"600000"), "sm_80", Kernel("big"))
