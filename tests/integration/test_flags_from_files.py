"""A flag or a pass that runs a program, loads a library or writes a file counts only on the command line."""

import json
import os
from pathlib import Path

import pytest

from specmgr.api import InputError, Options, check, load_project, tune
from specmgr.core.files import Source
from specmgr.iree.flags import checked_flags, flags_in_file
from specmgr.iree.pipeline_options import OPTIONS
from specmgr.specs.build import flags_file_text, read_flags

from support.models import matmul, write
from support.spec_kit import MODEL, compiler

TOOL = "--iree-hal-preprocess-executables-with=tool.sh"
PASSES = "--iree-preprocessing-pass-pipeline=builtin.module({})"
SPEC = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%f: !transform.any_op {transform.readonly}) {
    %e = transform.get_parent_op %f <op_name = "hal.executable"> : (!transform.any_op) -> !transform.any_op
    %r = transform.apply_registered_pass "iree-hal-preprocess-executables-with-tool"
        with options = {"command" = "tool.sh"} to %e : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}"""


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """The file that tool.sh makes. That script is on `PATH`, and leaves its input as it is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    write(tmp_path, f"#!/bin/sh\ntouch {tmp_path}/ran\ncat\n", "tool.sh").chmod(0o755)
    return tmp_path / "ran"


@pytest.mark.parametrize(
    "flag",
    [
        TOOL,
        TOOL[1:],
        TOOL.replace("=", " "),
        "--iree-load-plugin=x.so",
        "-load x",
        "--iree-llvmcpu-embedded-linker-path=x",
        "--iree-llvmcpu-system-linker-path=x",
        "--iree-llvmcpu-wasm-linker-path=x",
        "--iree-cuda-use-ptxas-from=x",
        "--iree-cuda-use-ptxas-params -o",
        "--iree-link-bitcode=x.bc",
        "--iree-rocm-bc-dir=x",
        "--iree-hal-executable-object-search-path=x",
        "--iree-hal-substitute-executable-object=main=x.o",
        "--iree-codegen-debug-patched-func-ops-file-name=x",
        "--iree-hal-dump-executable-files-to=x",
        "--iree-llvmcpu-static-library-output-path=x",
        "--iree-parameter-export=x",
        "--iree-opt-splat-parameters=x",
        "--iree-vm-bytecode-source-listing=x",
        "--iree-scheduling-dump-statistics-file=x",
        "--mlir-pass-pipeline-crash-reproducer=x",
        "--mlir-print-ir-tree-dir=x",
        "--exec-on-ir-change=true",
        "--regalloc-evict-interactive-channel-base=x",
        "--flagfile=x",
        "-o x",
        PASSES.format("hal.executable(iree-hal-preprocess-executables-with-tool{command=x})"),
        PASSES.format("iree-util-dump-module{path=x}"),
        PASSES.format("""a{b="{patterns-file='"},iree-util-dump-module{path=x},a{b="'}"}"""),
        PASSES.format("iree-preprocessing-transform-interpreter{transform-spec-path={x.mlir}}"),
    ],
)
def test_no_file_may_hold_such_a_flag(ran, flag):
    Path("inner").write_text(flags_file_text(flag.split()))
    Path("outer").write_text("--iree-opt-level=O3 @inner")
    with pytest.raises(InputError, match=r"^outer: .* give it on the command line"):
        checked_flags(["@outer"])
    assert checked_flags(flag.split()) == tuple(flag.split())

    Path("specmgr.toml").write_text(f"[models.m]\nfile = 'm.mlir'\nflags = {json.dumps(flag.split())}\n")
    with pytest.raises(InputError, match=r"^specmgr.toml:3:1: .* give it on the command line"):
        load_project()


def test_a_file_may_hold_options_passes_and_specs(ran):
    flags = (
        *("--iree-opt-level", "O3", "--iree-input-demote-f32-to-f16", "--iree-cuda-use-ptxas"),
        *(flag for option in OPTIONS for flag in option.flags),
        *("--iree-parameter-import=model=w.irpa", "--iree-preprocessing-transform-spec-filename=s.mlir"),
        *("--mlir-disable-threading", "--amdgpu-sched-strategy=max-ilp", "--unroll-threshold=300"),
        PASSES.format("util.func(iree-preprocessing-pad-to-intrinsics{pad-target-type=conv})"),
        TOOL.replace("tool.sh", 'builtin.module(some-pass{transform-spec-path="a b.mlir"})'),
    )
    Path("own").write_text(flags_file_text(flags))
    assert checked_flags(["@own"]) == flags


def test_a_file_cannot_add_to_the_flag_before_it(ran):
    Path("first").write_text(PASSES.format("iree-util-dump-module{")[:-1])
    Path("second").write_text("path=x})")
    with pytest.raises(InputError, match=r"second: .* is not a flag"):
        checked_flags(["@first", "@second"])


def test_a_typed_flag_takes_the_place_of_a_file_s(ran):
    Path("own").write_text(f"--iree-opt-level=O3 {TOOL.replace('tool', 'other')}")
    assert read_flags(["@own", TOOL])[0].flags == ("--iree-opt-level=O3", TOOL)


@pytest.mark.slow
def test_a_flags_file_at_the_output_runs_nothing_unless_its_flag_is_typed(ran, run_tune, only_options):
    only_options()
    settings = {"target": "cpu", "trials": 1, "pipeline": True}
    run_tune(matmul(16, 16, 16, "f32"), **settings, compiler_flags=[TOOL])
    assert TOOL in flags_in_file("spec.flags")
    assert check(["spec.flags"], model="model.mlir", compiler_flags=[TOOL]).passed()
    ran.unlink()
    with pytest.raises(InputError, match=r"spec\.flags: .* give it on the command line"):
        check(["spec.flags"], model="model.mlir")
    run_tune(matmul(16, 16, 16, "f32"), **settings)
    assert not ran.exists() and TOOL in flags_in_file("spec.old/1/spec.flags")


def with_embedded_spec(compiler):
    module = compiler.parse(Source(str(MODEL)))
    compiler.embed_spec(module, type(module).parse(SPEC, context=compiler.context))
    return module.get_asm()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["spec", "flag", "model"])
def test_a_spec_cannot_have_a_pass_run_a_program(ran, place):
    Path("spec.mlir").write_text(SPEC)
    Path("model.mlir").write_text(
        compiler()[0].call(with_embedded_spec) if place == "model" else MODEL.read_text()
    )
    specs = ["spec.mlir"] if place == "spec" else []
    flags = ["--iree-preprocessing-transform-spec-filename=spec.mlir"] if place == "flag" else []
    with pytest.raises(InputError, match=r"the option 'command' .* which no spec may do"):
        tune("model.mlir", Options(target="gfx942", specs=specs, compiler_flags=flags, dry_run=True))
    assert not ran.exists()
