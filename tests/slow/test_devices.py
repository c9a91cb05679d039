"""Finding the vendors' libraries, and what a device says of itself, through the real bindings."""

import contextlib
import shutil
from pathlib import Path

import psutil
import pytest

from specmgr.core.errors import DeviceError, InputError
from specmgr.core.files import Source
from specmgr.core.records import Kernel, Launch
from specmgr.core.worker import Worker
from specmgr.devices import find_devices, open_device, visible_devices, worker_environment
from specmgr.devices.base import loaded_files
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.context import open_context
from specmgr.model.extract import Selection
from specmgr.options import ModelOptions

from support.doubles import build_library
from support.models import default_artifact, matmul, read


def in_worker(function, *arguments):
    with Worker(object, environment=worker_environment("hip")) as worker:
        return worker.call(function, *arguments)


def load_everything(_):
    """Open the device with hip-python, hiprtc and IREE's runtime, and return the libraries that they took."""
    from specmgr.devices.runtime import Runtime

    Runtime("hip", 0)
    assert not open_device("hip", 0, flushes=True).info.warnings
    return loaded_files("libamdhip64")


@pytest.mark.parametrize("place", ["ROCM_PATH", "pip", "loader", "IREE's folder", "IREE's file"])
def test_hip_python_and_iree_take_one_library_from_each_place(hip, rocm_double, tmp_path, monkeypatch, place):
    # Like ROCm's pip and runtime packages, this has only names with a version.
    (folder := tmp_path / "site/_rocm_sdk_core/lib").mkdir(parents=True)
    library = folder / ("libamdhip64.so" if place == "IREE's folder" else "libamdhip64.so.7")
    shutil.copy(rocm_double / "lib/libamdhip64.so", library)
    shutil.copy(rocm_double / "lib/libhiprtc.so", folder / "libhiprtc.so.7")
    if place == "ROCM_PATH":
        monkeypatch.setenv("ROCM_PATH", str(folder.parent))
    elif place == "pip":
        monkeypatch.delenv("ROCM_PATH")
        monkeypatch.syspath_prepend(tmp_path / "site")
    elif place == "loader":
        monkeypatch.delenv("ROCM_PATH")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
        if Path("/opt/rocm").exists():
            pytest.skip("/opt/rocm comes before the loader")
    else:  # ROCM_PATH names another.
        entry = folder if place == "IREE's folder" else f"file:{library}"
        monkeypatch.setenv("IREE_HIP_DYLIB_PATH", f"{tmp_path}/absent;{entry}")
    assert in_worker(load_everything) == [library]


def test_a_variable_of_iree_s_that_leads_nowhere_is_not_overruled(hip, monkeypatch):
    monkeypatch.setenv("IREE_HIP_DYLIB_PATH", "/absent")
    with pytest.raises(InputError, match="IREE_HIP_DYLIB_PATH is /absent, where there is no libamdhip64"):
        find_devices("gfx942")


def test_a_library_that_does_not_load_is_reported_with_the_loader_s_reason(hip, tmp_path, monkeypatch):
    # Like conda's HIP, this one is built against a libstdc++ that is newer than the system's.
    (tmp_path / "new.c").write_text("int newer(void) { return 0; }")
    (tmp_path / "use.c").write_text("int newer(void); int use(void) { return newer(); }")
    (tmp_path / "new.map").write_text("CXXABI_9.9 { global: newer; };")
    options = f"-Wl,--version-script={tmp_path}/new.map,-soname,libstdc++.so.6"
    newer = build_library(tmp_path / "new.c", tmp_path / "newer.so", options)
    build_library(tmp_path / "use.c", tmp_path / "lib/libamdhip64.so", newer)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(InputError, match=r"libamdhip64.so does not load: .*`CXXABI_9.9' not found"):
        find_devices("gfx942")
    with opened("auto") as context:
        assert context.target.name == "cpu" and "no AMD GPU is used, since" in context.evaluator.warnings[0]


def test_a_cuda_driver_that_is_too_old_is_named(cuda, monkeypatch):
    monkeypatch.setenv("DOUBLE_CUDA", "12080")
    with pytest.raises(InputError, match=r"driver is for CUDA 12\.8.*install driver 580\.65"):
        find_devices("sm_80")


def opened(target, **options):
    options = ModelOptions(target=target, jobs=1, **options)
    return open_context(
        Source("model.mlir", matmul().encode()), options, Selection(), compiles=True, runs=True
    )


@pytest.mark.parametrize(("sm", "target", "shared_kib"), [(86, "sm_86", 99), (90, "sm_80", 163)])
def test_a_chip_has_the_lesser_of_the_compiler_s_limit_and_the_device_s(
    cuda, monkeypatch, sm, target, shared_kib
):
    monkeypatch.setenv("DOUBLE_SM", str(sm))
    with opened(target) as context:
        assert (context.chip.shared_memory_bytes >> 10, context.chip.compute_units) == (shared_kib, 132)


def list_with_sysfs(_, folder):
    from specmgr.devices import hip

    hip._PCI_DEVICES = folder
    return visible_devices("hip")


def test_a_partition_is_a_product_of_its_own_and_knows_its_chip(hip, tmp_path):
    hip.set(devices=";".join(["gfx942,MI300X,1"] * 5), parts=4)
    for bus, compute, memory in (("e0", "QPX", "NPS4"), ("e1", "SPX", "NPS1")):
        (folder := tmp_path / f"0000:{bus}:00.0").mkdir()
        (folder / "current_compute_partition").write_text(f"{compute}\n")
        (folder / "current_memory_partition").write_text(f"{memory}\n")
    *parts, whole = in_worker(list_with_sysfs, tmp_path)
    assert {(p.product, p.partition_of, p.compute_units, p.last_level_cache_bytes >> 20) for p in parts} == {
        ("MI300X (QPX, NPS4)", "0000:e0:00.0", 76, 256)
    }
    assert (whole.product, whole.partition_of) == ("MI300X", "")


def test_an_apu_leaves_memory_to_the_host_and_is_timed_while_the_compilers_stand_still(hip, monkeypatch):
    hip.set(devices="gfx1151,Halo,1", apu=1, memory=(host := psutil.virtual_memory().total))
    pauses = []
    monkeypatch.setattr(LocalBuilder, "pause", lambda _, paused: pauses.append(paused))
    with opened("auto") as context:
        assert context.device.memory_bytes == int(0.75 * host)
        assert context.evaluator.on_device(lambda runner: list(pauses)) == [True]


def launch_with(_, code, kernel):
    with contextlib.closing(open_device("hip", 0, flushes=False)) as device:
        buffers = [device.allocate(64)] * 3
        with device.load(code, kernel, Launch((), (0,) * 8, (), 3), buffers) as run:
            run()


def test_a_launch_that_is_refused_names_the_limit(hip):
    artifact = default_artifact(read(matmul()).dispatches[0])
    entry = artifact.kernels[0].entry
    refused = {
        "65537 workgroups along y are over the device's 65535": Kernel(entry, (1, 65537, 1)),
        "4294967296 threads along x": Kernel(entry, (2**24, 1, 1), (256, 1, 1)),
        "2048 threads in a workgroup": Kernel(entry, block=(1024, 2, 1)),
        "65540 bytes of shared memory": Kernel(entry, dynamic_shared_bytes=65540),
    }
    with Worker(object) as worker:
        worker.call(launch_with, artifact.code, Kernel(entry, (1, 65536, 1)))
        for limit, kernel in refused.items():
            with pytest.raises(DeviceError, match=f"hipModuleLaunchKernel failed with .*: {limit}"):
                worker.call(launch_with, artifact.code, kernel)
