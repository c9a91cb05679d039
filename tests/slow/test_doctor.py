"""`doctor` on this machine's CPU, and on the doubles of HIP and CUDA."""

import json
import os
import socket
from importlib.metadata import version

import pytest

from specmgr.api import doctor
from specmgr.commands.doctor import vendors

from support.doubles import build_forwarder, install_profiler

STEPS = ("compile", "launch", "compare", "time", "flush", "model")


def by_name(result):
    return {check.name: check for check in result.checks}


def statuses(result, device):
    return [by_name(result)[f"{device} {step}"].status for step in STEPS]


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Hide any real GPU, and return the folder that stands for the root of the file system."""
    (root := tmp_path / "machine/dev").mkdir(parents=True)
    monkeypatch.setattr(vendors, "_ROOT", root.parent)
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "-1")
    return root.parent


def test_with_no_gpu_it_tests_the_cpu_and_names_neither_user_nor_host(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("USER", "mallory")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", f"{tmp_path}/lib:/scratch/mallory/lib:/nfs/{socket.gethostname()}/lib"
    )
    printed = json.loads(cli("doctor", "--json").stdout)
    assert list(printed) == ["checks"] and list(printed["checks"][0]) == ["name", "status", "message"]
    checks = {check["name"]: check for check in printed["checks"]}
    assert "LD_LIBRARY_PATH=~/lib:/scratch/<user>/lib:/nfs/<" in checks["environment"]["message"]
    assert f"iree-base-compiler {version('iree-base-compiler')}" in checks["packages"]["message"]
    assert [checks[f"cpu:0 {step}"]["status"] for step in ("compile", "launch", "compare", "model")] == [
        "ok"
    ] * 4
    assert (
        checks["cpu:0 time"]["status"] in ("ok", "warning") and checks["cpu:0 flush"]["status"] == "skipped"
    )


def test_an_amd_gpu_is_described_and_tested_and_a_second_unknown_chip_is_only_a_warning(
    hip, tmp_path, monkeypatch
):
    hip.set(compute=1, us=500, devices="gfx942,MI,1;gfx942,MI,1;gfx803,Old,1")
    monkeypatch.setenv("PATH", str(install_profiler(tmp_path / "bin").parent), prepend=os.pathsep)
    seen = []
    result = doctor(on_check=seen.append)
    checks = by_name(result)
    assert result.passed() and tuple(seen) == result.checks and statuses(result, "hip:0") == ["ok"] * 6
    assert "HIP 7.0.51831" in checks["hip library"].message and checks["hip runtime"].status == "ok"
    assert "304 compute units, subgroups of 64, 1024 threads and 64 KiB" in checks["hip:1"].message
    assert checks["hip:0 time"].message == "500.0 us, and then 500.0 us"
    assert checks["hip:0 rocprofv3"].message.startswith("7.0 us")
    assert "hip:1 compile" not in checks and "cpu:0 compile" not in checks
    assert statuses(result, "hip:2") == ["warning", *["skipped"] * 5]
    assert "does not know the chip gfx803" in checks["hip:2 compile"].message


@pytest.mark.parametrize(
    ("settings", "expected", "words"),
    [
        ({"kernels": "-1,wrong"}, "ok ok error skipped skipped error", "results differ from NumPy's"),
        ({"kernels": "-1,model-wrong", "hiprtc": "fail"}, "ok ok ok ok warning error", "install the hiprtc"),
        ({"kernels": "-1,segv"}, "ok error skipped skipped skipped error", "SIGSEGV"),
        ({"drift": 0.05}, "ok ok ok warning ok ok", "stop other programs"),
        (
            {"devices": "gfx803,Old,1"},
            "error skipped skipped skipped skipped skipped",
            "HSA_OVERRIDE_GFX_VERSION",
        ),
    ],
    ids=["wrong", "wrong model", "crash", "drift", "unknown chip"],
)
def test_a_fault_is_blamed_on_its_step(hip, settings, expected, words):
    hip.set(compute=1, us=500, **settings)
    result = doctor()
    assert statuses(result, "hip:0") == expected.split() and result.passed() == ("error" not in expected)
    assert any(words in check.message for check in result.checks if check.status != "ok")


def test_a_kernel_that_hangs_is_ended(hip, monkeypatch):
    def hurry(check):
        if check.name == "hip:0 compile":
            monkeypatch.setattr("specmgr.commands.doctor.devices.STEP_TIMEOUT_S", 0.5)

    hip.set(kernels="-1,hang")
    launch = by_name(doctor(on_check=hurry))["hip:0 launch"]
    assert launch.status == "error" and "no answer" in launch.message and "dmesg" in launch.message


def test_it_passes_on_an_h100_and_through_the_forwarder(cuda, cuda_double, tmp_path, monkeypatch):
    pytest.importorskip("hip")
    build_forwarder(tmp_path / "forwarder", f"-L{cuda_double}")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "forwarder"))
    result = doctor()
    assert result.passed() and by_name(result)["hip runtime"].status == "ok"
    assert statuses(result, "cuda:0") == ["ok"] * 6
    assert statuses(result, "hip:0") == ["ok", "ok", "ok", "ok", "warning", "ok"]  # It has no hiprtc.
    assert by_name(result)["hip:0 compile"].message.endswith("for sm_80")


@pytest.fixture
def broken_iree(tmp_path, monkeypatch):
    (package := tmp_path / "broken/iree").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "compiler.py").write_text("raise ImportError('libIREECompiler.so: file too short')")
    (package / "runtime.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    monkeypatch.syspath_prepend(package.parent)


def test_without_iree_it_still_lists_the_devices(hip, broken_iree, cli):
    lines = [" ".join(line.split()) for line in cli("doctor", status=1).stdout.splitlines()]
    compiler, runtime = (line for line in lines if line.startswith("error"))
    assert "file too short" in compiler and "SIGABRT" in runtime and "pip install" in runtime
    assert any(line.startswith("ok hip:0 Double, gfx942") for line in lines)
    assert lines[-3].startswith("skipped self-test") and lines[-1].startswith("Failed: 2 errors")


def test_a_gpu_that_cannot_be_used_is_an_error_with_its_cure(hip, cuda, broken_iree, machine, monkeypatch):
    for file in ("kfd", "nvidiactl", "dri/renderD128"):
        (machine / "dev" / file).parent.mkdir(exist_ok=True)
        (machine / "dev" / file).touch()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    hip.set(cuda=12080)
    checks = by_name(doctor())
    assert checks["hip devices"].status == checks["cuda library"].status == "error"
    assert checks["hip devices"].message.endswith(
        "HIP_VISIBLE_DEVICES is '3', which may hide every GPU, so unset it"
    )
    assert "is for CUDA 12.8" in checks["cuda library"].message and "580.65" in checks["cuda library"].message
