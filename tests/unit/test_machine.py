"""Where ROCm is looked for, which devices are used together, and what `doctor` makes of a machine."""

import os
import pwd
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from specmgr.commands.doctor import vendors
from specmgr.core.errors import InputError
from specmgr.core.privacy import anonymized
from specmgr.core.records import DeviceInfo
from specmgr.devices import rocm
from specmgr.devices.gpu import usable_memory
from specmgr.measure.local import LocalExecutor


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("ROC", "HIP_", "CUDA_", "IREE_", "LD_PRELOAD"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(vendors, "_ROOT", tmp_path)
    monkeypatch.setattr(rocm, "_USUAL_ROOT", tmp_path / "opt/rocm")


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


def test_the_profiler_and_libstdcxx_come_from_the_rocm_that_hip_does(tmp_path, monkeypatch):
    def expect(root):
        assert rocm.find_tool("rocprofv3") == f"{tmp_path}/{root}/bin/rocprofv3"
        assert rocm.worker_environment() == {"LD_PRELOAD": f"mine.so {tmp_path}/{root}/lib/libstdc++.so.6"}

    files = ("lib/libamdhip64.so.7", "lib/libstdc++.so.6", "bin/rocprofv3")
    for root in ("opt/rocm", "site/_rocm_sdk_core", "chosen", "other"):
        make(tmp_path / root, dict.fromkeys(files, ""))
    monkeypatch.setenv("PATH", f"{tmp_path}/other/bin")
    monkeypatch.setenv("LD_PRELOAD", "mine.so")
    expect("opt/rocm")
    monkeypatch.syspath_prepend(tmp_path / "site")
    expect("site/_rocm_sdk_core")
    monkeypatch.setenv("ROCM_PATH", f"{tmp_path}/chosen")
    expect("chosen")
    (tmp_path / "chosen/lib/libstdc++.so.6").unlink()
    (tmp_path / "chosen/bin/rocprofv3").unlink()
    assert (
        rocm.worker_environment() == {} and rocm.find_tool("rocprofv3") == f"{tmp_path}/other/bin/rocprofv3"
    )


def chosen_among(monkeypatch, found, devices):
    monkeypatch.setattr("specmgr.measure.local.find_devices", lambda target, _: (target, found))
    executor = LocalExecutor()
    return executor.choose_devices("gfx942", devices)[1].warnings, list(executor._ordinals)


def test_only_one_partition_of_each_chip_is_timed_on(monkeypatch):
    part = DeviceInfo("MI300X (DPX, NPS1)", "gfx942", 96 << 30, 152)
    found = [replace(part, partition_of=chip) for chip in "aabb"]
    [warning], ordinals = chosen_among(monkeypatch, found, "all")
    assert ordinals == [0, 2] and warning.endswith("only these devices are used: 0, 2")
    assert chosen_among(monkeypatch, found, (1, 3)) == ((), [1, 3])
    assert chosen_among(monkeypatch, [part] * 3, "all") == ((), [0, 1, 2])


def test_chips_that_rocm_gives_one_name_are_still_different_products(monkeypatch):
    found = [DeviceInfo("AMD Radeon Graphics", arch, 1 << 30, 1) for arch in ("gfx1201", "gfx1036")]
    with pytest.raises(InputError, match="different products"):
        chosen_among(monkeypatch, found, "all")


def test_only_memory_that_may_be_the_host_s_is_held_back():
    host = psutil.virtual_memory().total
    assert usable_memory(host, integrated=True) < host == usable_memory(host, integrated=False)
    assert [usable_memory(size, integrated=True) for size in (host // 2, 3 * host)] == [host // 2, 3 * host]


def pci(vendor, kind):
    folder = "sys/bus/pci/devices/0000:05:00.0"
    return {f"{folder}/vendor": f"{vendor}\n", f"{folder}/class": f"{kind}\n"}


@pytest.mark.parametrize(
    ("backend", "files", "cure"),
    [
        ("hip", {}, "--compile-only"),
        ("hip", pci("0x1002", "0x040300"), "--compile-only"),  # That is a sound card.
        ("hip", pci("0x10de", "0x030200"), "--compile-only"),
        ("hip", pci("0x1002", "0x120000"), "sudo modprobe amdgpu"),
        ("hip", {"dev/kfd": ""}, "--device /dev/dri"),
        ("hip", {"dev/kfd": "", "dev/dri/renderD128": ""}, "rocminfo"),
        ("cuda", pci("0x10de", "0x030200"), "--gpus all"),
        ("cuda", {"dev/nvidiactl": ""}, "nvidia-smi"),
    ],
)
def test_each_reason_for_no_device_has_its_cure(tmp_path, backend, files, cure):
    make(tmp_path, files)
    assert cure in vendors.no_device_cure(backend)


@pytest.mark.parametrize("closed", ["kfd", "renderD128"])
def test_a_user_who_may_not_open_the_gpu_is_told_which_group_to_join(tmp_path, monkeypatch, closed):
    make(tmp_path, {"dev/kfd": "", "dev/dri/renderD128": ""})
    monkeypatch.setattr(
        os, "access", lambda file, mode: file.name != closed
    )  # The superuser may open anything.
    monkeypatch.setattr(Path, "group", lambda file: "render")
    assert f"{closed}, so run `sudo usermod -aG render $USER`" in vendors.no_device_cure("hip")
    monkeypatch.setattr(Path, "group", lambda file: {}["a group with no name"])
    assert f"--group-add {tmp_path.stat().st_gid}" in vendors.no_device_cure("hip")


@pytest.mark.parametrize(
    ("user", "host", "text", "expected"),
    [
        ("alice", "node7", "/data/alice/x.so, /data/alice2/x.so", "~/x.so, /data/<user>2/x.so"),
        ("alice", "node7", "A=/data/alice:/tmp/aliceenv", "A=~:/tmp/<user>env"),
        ("alice", "node7.lab.example", "on node7.lab.example and node7", "on <host> and <host>"),
        ("alice", "node7", "node7.lab.example:/home/bob/rocm", "<host>:/home/<user>/rocm"),
        ("al", "gpu", "all of amdgpu, in /al_env on gpu", "all of amdgpu, in /<user>_env on <host>"),
        ("host", "box", "host on box", "<user> on <host>"),
    ],
)
def test_a_report_loses_the_names_of_users_and_of_the_host(monkeypatch, user, host, text, expected):
    for name in ("USER", "LOGNAME", "SUDO_USER", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        pwd, "getpwuid", lambda _: pwd.struct_passwd((user, "", 1, 1, "", f"/data/{user}", ""))
    )
    monkeypatch.setattr("socket.gethostname", lambda: host)
    assert anonymized(text) == expected
