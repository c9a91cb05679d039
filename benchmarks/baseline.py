"""The usual method: one `iree-compile` process for each candidate, and then one `iree-benchmark-module` each."""

import subprocess
from pathlib import Path

import iree.runtime as rt
from iree.compiler.tools.binaries import find_tool

from specmgr.core.files import Source
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import strip_config
from specmgr.iree.ir.mlir import find_ops
from specmgr.iree.target import Target


def dump_dispatch(model: Path, target: Target, folder: Path) -> Path:
    """Write a model's one dispatch as a benchmark module with no config."""
    dumping = [f"--iree-hal-dump-executable-benchmarks-to={folder / 'dumps'}", "-o", folder / "model.vmfb"]
    subprocess.run([find_tool("iree-compile"), model, *target.flags, *dumping], check=True)
    [path] = (folder / "dumps").iterdir()
    compiler = Compiler()
    module = compiler.parse(Source.open(path))
    strip_config(find_ops(module, "func.func")[0])
    path.write_text(str(module))
    return path


def compile_candidate(dump: Path, target: Target, spec: Path) -> Path | None:
    flag = "transform-dialect-library" if target.backend == "cuda" else "tuning-spec-path"
    vmfb = spec.with_suffix(".vmfb")
    command = [find_tool("iree-compile"), dump, *target.flags, f"--iree-codegen-{flag}={spec}", "-o", vmfb]
    return None if subprocess.run(command, capture_output=True).returncode else vmfb


def time_candidate(vmfb: Path, target: Target) -> None:
    command = [
        rt.benchmark_exe(),
        f"--module={vmfb}",
        f"--device={'local-task' if target.backend == 'cpu' else target.backend}",
        "--benchmark_repetitions=3",
    ]
    subprocess.run(command, capture_output=True, check=True)
