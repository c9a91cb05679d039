"""Checks that need AMD's real software, or a real AMD GPU. CONTRIBUTING.md says how to run them."""

import contextlib
import io

import pytest
from elftools.elf.elffile import ELFFile

from specmgr.api import ModelOptions, Timing, bench, doctor
from specmgr.core.errors import InputError, LostError
from specmgr.devices import find_devices
from specmgr.measure.records import ModelJob, RunSettings
from specmgr.measure.runner import LocalRunner

from support import models
from support.kernels import KERNELS


@pytest.mark.rocm
def test_the_real_runtime_says_that_there_is_no_device(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    with pytest.raises(InputError, match=r"hipErrorNoDevice.*--compile-only"):
        find_devices("gfx942")


@pytest.mark.rocm
def test_both_of_a_runner_s_workers_get_as_far_as_the_real_runtime(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    with contextlib.closing(LocalRunner(RunSettings("hip", Timing()), 0)) as runner:
        with pytest.raises(LostError, match="hipErrorNoDevice"):
            runner.start()
        assert "hipErrorNoDevice" in runner.race_models(ModelJob((b"",), (), (), (), (), 0)).faults[0]


@pytest.mark.rocm
def test_with_only_rocm_path_both_libraries_load_and_doctor_says_what_to_do(monkeypatch):
    for name in ("IREE_HIP_DYLIB_PATH", "LD_LIBRARY_PATH", "LD_PRELOAD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    checks = {check.name: check for check in doctor().checks}
    assert checks["hip library"].status == checks["hip runtime"].status == "ok"
    assert checks["hip library"].message.endswith("found through ROCM_PATH")
    assert "there is no device" in checks["hip devices"].message
    assert "HIP_VISIBLE_DEVICES is '-1'" in checks["hip devices"].message


@pytest.mark.rocm
@pytest.mark.parametrize("arch", ["gfx942:sramecc+:xnack-", "gfx90a", "gfx1100", "gfx1201"])
def test_the_real_hiprtc_builds_the_flush_kernel(arch):
    from specmgr.devices import hip

    code, kernel = hip.build(arch, 304, 64)
    elf = ELFFile(io.BytesIO(code))
    assert elf["e_machine"] == "EM_AMDGPU" and elf.get_section_by_name(".dynsym").get_symbol_by_name(
        kernel.entry
    )


@pytest.fixture
def amd_target():
    target, _ = find_devices("auto")
    assert target.backend == "hip", "no AMD GPU was found"
    return target.name


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["f16", "unaligned", "nhwc", "attention", "softmax", "elementwise"])
def test_each_kind_is_tuned_on_an_amd_gpu(amd_target, run_tune, name):
    result = run_tune(KERNELS[name][1], amd_target, trials=24, jobs=None, timing=Timing())
    [dispatch] = result.dispatches
    assert dispatch.trials["ok"] > 12 and 1 < dispatch.baseline_us < 10_000
    assert result.model.verdict != "not_run" or dispatch.outcome == "kept_default"
    assert not result.warnings


@pytest.mark.hardware
def test_doctor_passes_on_an_amd_gpu(amd_target):
    result = doctor()
    assert result.passed() and "hip:0 model" in [check.name for check in result.checks]


@pytest.mark.hardware
def test_the_timers_agree_on_an_amd_gpu(amd_target, tmp_path):
    model = models.write(tmp_path, models.matmul(4096, 4096, 4096))
    options = [
        ModelOptions(target=amd_target, timing=Timing(timer)) for timer in ("do-bench", "legacy", "rocprof")
    ]
    times_us = [bench(model, options=one, dispatches=True).results[0].median_us for one in options]
    assert max(times_us) < 1.5 * min(times_us)
