"""`tune --pipeline` with the real compiler, on the CPU and on the HIP double, where each launch costs time."""

import json
import shlex
import signal
from pathlib import Path

import pytest

from specmgr.api import ModelOptions, Timing, bench, check, materialize
from specmgr.iree.pipeline_options import OPTIONS, flags_of
from specmgr.iree.target import Target
from specmgr.specs.build import Build

from support.models import convolution, matmul, write
from support.runs import start, stock, stored, threads, wait_for
from support.special_models import linear_on_images

RESHAPES = "--iree-dispatch-creation-enable-aggressive-reshape-movement"
CHANNELS_FIRST = convolution("conv_2d_nchw_fchw", "1x32x34x34xf32", "32x32x3x3xf32", "1x32x32x32xf32")


@pytest.mark.parametrize("name", ["gfx942", "sm_80", "cpu"])
def test_the_compiler_takes_every_option_of_the_table(tmp_path, name):
    target, model = Target.parse(name), write(tmp_path, CHANNELS_FIRST)
    for option in (
        option for option in OPTIONS if option.is_in_compiler and target.backend in option.backends
    ):
        ir = stock("iree-compile", model, *target.flags, *flags_of([option]), "--compile-to=preprocessing")
        assert "@main" in ir


def test_a_linear_layer_on_images_becomes_one_matmul_and_every_command_takes_the_result(
    hip, run_tune, tmp_path
):
    hip.set(us=100)
    result = run_tune(linear_on_images(), trials=2, jobs=2, pipeline=True, vmfb=tmp_path / "checked.vmfb")
    model, flags = tmp_path / "model.mlir", Path(result.pipeline.file)
    assert RESHAPES in result.pipeline.flags and len(result.pipeline.flags) <= 2
    assert [dispatch.kind for dispatch in result.dispatches] == ["contraction"]
    assert result.model.outputs_match and result.model.speedup > 1.3

    stock(*shlex.split(result.command)[:-1], tmp_path / "stock.vmfb")
    for module in ("stock.vmfb", "checked.vmfb"):
        assert b"matmul_like_512x128x64" in (content := (tmp_path / module).read_bytes())
        assert b"broadcast" not in content
    assert [choice.dispatch for choice in materialize(model, [flags]).choices] == [result.dispatches[0].name]
    assert check([flags], model=model).findings == ()
    _, built = bench(model, [flags], ModelOptions(timing=Timing(warmup_ms=1, rep_ms=10))).results
    assert built.spec == str(flags) and built.speedup > 1.3


def test_on_the_cpu_the_flags_file_builds_a_model_with_the_same_outputs(run_tune, tmp_path):
    result = run_tune(CHANNELS_FIRST, "cpu", trials=2, jobs=2, pipeline=True)
    assert {"chosen", "not_faster"} <= {one.status for one in result.pipeline.tried}
    stock(*shlex.split(result.command)[:-1], tmp_path / "stock.vmfb")
    inputs = ["--input=1x32x34x34xf32=1", "--input=32x32x3x3xf32=0.5", "--expected_output=1x32x32x32xf32=144"]
    assert "SUCCESS" in stock("iree-run-module", f"--module={tmp_path / 'stock.vmfb'}", *inputs)


def test_it_shares_the_work_among_devices_and_a_second_run_resumes(hip, run_tune, only_options):
    only_options("split-reduction")
    hip.set(devices="gfx942,Double,1;gfx942,Double,1")
    options = {"pipeline": True, "devices": "all", "jobs": 2, "trials": 8}
    first = run_tune(matmul(512, 512, 256), **options)
    assert all(any(call.startswith("launch main") for call in hip.calls(device)) for device in (0, 1))
    files = {path: Path(path).read_bytes() for path in (first.spec, first.pipeline.file)}
    second = run_tune(matmul(512, 512, 256), **options)
    assert second.dispatches[0].reused == 7 and second.run == first.run + 1
    assert {path: Path(path).read_bytes() for path in files} == files and second.warnings == ()


def test_ctrl_c_while_it_chooses_leaves_a_flags_file_that_builds(hip, tmp_path):
    process = start(tmp_path, "--pipeline", "--search", "random", "--json")
    assert wait_for(lambda: len(stored(tmp_path / "trials.db")) >= 3)
    process.send_signal(signal.SIGINT)
    result = json.loads(process.communicate()[0])
    assert process.returncode == 130 and result["interrupted"]
    assert {"flags", "status", "untuned_us", "tuned_us"} <= result["pipeline"]["tried"][0].keys()
    stock("iree-compile", "model.mlir", "@model.spec.flags", "-o", "out", folder=tmp_path)


def test_compile_only_lists_the_variants_for_an_amd_chip_with_no_gpu(cli, tmp_path):
    model = write(tmp_path, matmul(64, 64, 16384))
    done = cli("tune", model, "--pipeline", "--compile-only", "--trials", 2, "--target", "gfx942", "--json")
    tried = json.loads(done.stdout)["pipeline"]["tried"]
    compiled = {" ".join(one["options"]): one["launches"] for one in tried if one["status"] == "compiled"}
    assert compiled[""] == 1 and compiled["split-reduction"] == 2
    assert compiled["split-contraction_64x64x16384_f16-in-64"] == 2 and "tensor-microkernels" not in compiled
    assert not list(tmp_path.glob("*.flags"))


def test_a_split_that_wins_is_handed_over_in_a_spec_of_its_own(hip, run_tune, tmp_path, only_options):
    only_options()
    hip.set(only="main_dispatch_0_matmul_64x64x16384", kernels="-1,slow;-1,model-slow")
    fixed = ["--iree-dispatch-creation-enable-split-reduction=false", "--iree-opt-data-tiling=false"]
    # The double rewards small workgroups, so the random sample must be large enough to hold one.
    result = run_tune(matmul(64, 64, 16384), trials=10, jobs=2, pipeline=True, compiler_flags=fixed)
    split, flags = tmp_path / "spec.split.mlir", tmp_path / "spec.flags"
    assert result.pipeline.flags == (f"--iree-preprocessing-transform-spec-filename={split}",)
    assert (result.dispatches[0].kind, result.dispatches[0].outcome) == ("contraction", "improved")

    configured = stock(*shlex.split(result.command)[:-2], "--compile-to=executable-configurations")
    assert f"workgroup_size = [{threads(result.dispatches[0].config)}," in configured
    found = check([flags], model=tmp_path / "model.mlir")
    assert found.findings == () and len(found.rules) > 1 and all(rule.matches for rule in found.rules)


def test_it_runs_on_ray(run_tune, only_options):
    only_options("data-tiling")
    pytest.importorskip("ray")
    result = run_tune(matmul(128, 128, 128, "f32"), "cpu", trials=2, jobs=2, pipeline=True, ray="local")
    timed = [one for one in result.pipeline.tried if one.status in ("chosen", "not_faster")]
    assert len(timed) > 1 and all(one.tuned_us for one in timed) and Path(result.pipeline.file).is_file()


def test_runs_with_and_without_it_never_spoil_each_others_build(hip, run_tune, tmp_path, only_options):
    only_options("split-reduction")
    hip.set(only="main_dispatch_0_matmul_64x64x16384", kernels="-1,slow")
    model, options = matmul(64, 64, 16384), {"trials": 4, "jobs": 2}
    spec, flags = tmp_path / "spec.mlir", tmp_path / "spec.flags"

    def findings(*specs):
        return [finding.code for finding in check(specs, model=tmp_path / "model.mlir").findings]

    assert run_tune(model, **options).spec
    plain = spec.read_text()
    assert "// options: none\n" in plain
    assert run_tune(model, pipeline=True, **options).pipeline.flags
    with_options = spec.read_text()
    assert (tmp_path / "spec.old/1/spec.mlir").read_text() == plain
    assert findings(flags) == [] and "options-mismatch" in findings(spec)

    before = flags.read_text()
    again = run_tune(model, **options)
    assert again.spec is None and "@spec.flags" in again.command and "spec.flags stays" in again.warnings[-1]
    assert (spec.read_text(), flags.read_text()) == (with_options, before) and findings(flags) == []

    assert again.model.tuned_us == again.model.incumbent_us and again.remaining is None

    brief = run_tune(model, pipeline=True, fresh=True, trials=1, jobs=2)
    assert flags.read_text() == before and brief.spec_unchanged and brief.model.verdict == "faster"


def test_options_that_lose_to_an_earlier_spec_give_way_to_a_summary_of_that_spec(
    hip, run_tune, tmp_path, only_options
):
    """Untuned, splitting the reduction is far faster than not. The earlier spec is faster still."""
    only_options("split-reduction")
    hip.set(only="main_dispatch_0_matmul_64x64x16384", kernels="-64,slow")
    model, spec = matmul(64, 64, 16384), tmp_path / "spec.mlir"
    assert run_tune(model, trials=3, knobs=["threads=64"], jobs=2).spec
    earlier = spec.read_text()
    result = run_tune(model, pipeline=True, fresh=True, trials=1, jobs=2)
    assert any("are not used: the whole model was faster with" in warning for warning in result.warnings)
    assert spec.read_text() == earlier and Build.load(tmp_path / "spec.flags").spec.name == str(spec)
    assert [variant.options for variant in result.pipeline.tried if variant.status == "chosen"] == [()]
    assert result.model.verdict == "faster" and result.remaining.tuned > 0
    assert threads(result.dispatches[0].config) == 64
