"""A build is committed, moved and replaced as a whole, and stock IREE builds it wherever it is."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from specmgr.api import Options, Timing, tune

from support.models import matmul, write
from support.onnx_models import linear, save
from support.paths import ROOT
from support.runs import KERNEL, SLOW_DEFAULT, configured, spec_with, stock

BRIEF = ("--search", "random", "--warmup", 1, "--rep", 10, "-j", 2)
PROJECT = """
[models.rows]
file = "rows.mlir"
targets = "gfx942"
output = "tuned/rows.spec.mlir"
pipeline = true
sizes = ["128x256:100", "512x256"]
flags = ["--iree-rocm-specialize-dispatches=false"]
"""


@pytest.fixture(autouse=True)
def one_option(only_options):
    only_options("split-reduction")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_small_weights_that_stay_in_the_model_reach_its_module(run_tune, tmp_path):
    """IREE packs such weights into one attribute, which loses them if it is written as bytecode."""
    blob = "0x04000000" + np.arange(96, dtype=np.float32).tobytes().hex()
    model = """func.func @main(%x: tensor<96xf32>) -> (tensor<96xf32>, tensor<96xf32>) {
      %a = arith.constant dense_resource<a> : tensor<96xf32>
      %b = arith.constant dense_resource<b> : tensor<96xf32>
      %sum = arith.addf %x, %a : tensor<96xf32>
      %product = arith.mulf %x, %b : tensor<96xf32>
      return %sum, %product : tensor<96xf32>, tensor<96xf32>
    }
    {-# dialect_resources: {builtin: {a: "BLOB", b: "BLOB"}} #-}""".replace("BLOB", blob)
    result = run_tune(model, "cpu", trials=1, jobs=2, pipeline=True, vmfb=tmp_path / "model.vmfb")
    assert not [warning for warning in result.warnings if "compile" in warning]
    ran = stock("iree-run-module", f"--module={result.vmfb}", "--input=96xf32=2")
    assert "96xf32=2 3 4 5" in ran and "96xf32=0 2 4 6" in ran


def test_a_project_builds_checks_and_races_after_it_has_moved(hip, tmp_path, cli):
    hip.set(rows=1)
    (first := tmp_path / "first").mkdir()
    (first / "tuned").mkdir()
    write(first, matmul("?", 512, 256), "rows.mlir")
    write(first, PROJECT, "specmgr.toml")
    cli("tune", "rows", "--knob", "threads=128,512", "--trials", 6, *BRIEF, folder=first)
    build = contents(first / "tuned")
    assert build.keys() == {"rows.spec.flags", "rows.spec.mlir", "rows.spec.ranges.mlir"}
    assert not [name for name, content in build.items() if str(tmp_path).encode() in content]

    moved = first.rename(tmp_path / "moved")
    ir = configured("iree-compile rows.mlir @tuned/rows.spec.flags -o unused", moved)
    assert "workgroup_size = [128," in ir and "workgroup_size = [512," in ir
    rules = json.loads(cli("check", "--strict", "--json", folder=moved / "tuned").stdout)["rules"]
    assert [len(rule["matches"]) for rule in rules] == [1, 1, 1]
    done = cli("tune", "rows", "--trials", 1, "--budget", "1s", "--db", "empty.db", *BRIEF, folder=moved)
    assert contents(moved / "tuned") == build and "rows.spec.flags stays" in done.stdout + done.stderr


def test_a_build_of_options_alone_races_before_it_is_replaced(hip, run_tune, tmp_path):
    """Splitting the reduction is the whole gain, so the first build has a flags file and a module, but no spec."""
    hip.set(only="main_dispatch_0_matmul_64x64x16384", kernels="-1,model-slow;-1,slow")
    model, options = matmul(64, 64, 16384), {"pipeline": True, "vmfb": tmp_path / "model.vmfb", "jobs": 2}
    first = run_tune(model, trials=1, **options)
    assert first.spec is None and first.pipeline.flags
    build = {path: Path(path).read_bytes() for path in (first.pipeline.file, first.vmfb)}
    second = run_tune(model, trials=1, budget_s=0.01, db=tmp_path / "empty.db", **options)
    assert {path: Path(path).read_bytes() for path in build} == build
    assert second.pipeline.flags == first.pipeline.flags and "spec.flags stays" in second.warnings[-1]


@pytest.mark.parametrize(("target", "pipeline"), [("gfx942", True), ("sm_80", False)])
def test_the_printed_command_works_in_a_folder_of_any_name(
    hip, cuda, tmp_path, monkeypatch, target, pipeline
):
    """On CUDA, the spec's path is an option of a pass, where MLIR gives quotes and braces a meaning."""
    (folder := tmp_path / "a \"b\" 'c' \\ {d").mkdir()
    monkeypatch.chdir(tmp_path)
    model, given = write(folder, KERNEL), write(tmp_path, spec_with(KERNEL, 64, target), "given.mlir")
    settings = {"trials": 1, "jobs": 2, "timing": Timing(warmup_ms=1, rep_ms=10), "pipeline": pipeline}
    settings["allow"] = ["unchecked"]  # The CUDA double cannot run a matmul in f16.
    result = tune(model, Options(target=target, specs=[given], output=folder / "a b@{c}'.mlir", **settings))
    assert "workgroup_size = [64," in configured(result.command, tmp_path)


def test_a_build_for_the_cpu_names_it(run_tune):
    result = run_tune(matmul(128, 128, 128, "f32"), "cpu", trials=2, jobs=2, compiler_flags=SLOW_DEFAULT)
    [cpu] = (word.partition("=")[2] for word in shlex.split(result.command) if "target-cpu=" in word)
    assert cpu != "host" and f"// cpu: {cpu}\n" in Path(result.spec).read_text()


def test_each_output_of_an_imported_model_has_weights_of_its_own(cli, tmp_path):
    model = save(linear(), tmp_path / "net.onnx")
    for name in ("one", "two"):
        cli(
            "materialize",
            model,
            "--spec",
            ROOT / "lit_tests/Inputs/cpu.mlir",
            "--target",
            "cpu",
            "--emit",
            "vmfb",
            "-o",
            f"{name}.vmfb",
        )
    weights = (tmp_path / "two.imported.irpa").read_bytes()
    with (tmp_path / "one.imported.irpa").open("r+b") as file:
        file.write(b"changed")
    assert (tmp_path / "two.imported.irpa").read_bytes() == weights
