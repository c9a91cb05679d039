"""The timer, through real hip-python against the C double."""

import contextlib
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import iree.runtime as rt
import pytest

from specmgr.bench import MAX_SAMPLES, Timing
from specmgr.core.errors import DeviceError
from specmgr.core.worker import Worker
from specmgr.measure import rocprof
from specmgr.measure.kernel_worker import KernelWorker
from specmgr.measure.records import ModelJob, RunSettings
from specmgr.measure.runner import LocalRunner

from support.doubles import install_profiler
from support.models import CHAIN, default_artifact, matmul, read
from support.spec_kit import compiler

FLUSH = ["launch specmgr_flush_instructions", f"flush {256 << 20}"]
FLUSH_US = 50


def brief(calls):
    return [re.sub(r"^launch main.*", "launch", call).partition(" grid")[0] for call in calls]


@contextlib.contextmanager
def loaded(text=None, **timing):
    [dispatch] = read(text or matmul()).dispatches
    with Worker(KernelWorker, "hip", 0, Timing(**timing)) as worker:
        worker.call(KernelWorker.allocate, dispatch, 0)
        worker.call(KernelWorker.load, (dispatch.name, 0), [default_artifact(dispatch)])
        yield worker


def test_do_bench_estimates_warms_up_and_then_samples_with_one_wait(hip):
    hip.set(us=150)
    with loaded(warmup_ms=1, rep_ms=2) as worker:
        assert Counter(hip.calls())["create stream"] == 1
        assert worker.call(KernelWorker.measure) == pytest.approx([150] * 10)
    calls = brief(hip.calls())
    estimate = ["record", *[*FLUSH, "launch"] * 5, "record", "synchronize"]
    sample = [*FLUSH, "record", "launch", "record"]
    sampling = [*["launch"] * 5, *sample * 5, "launch", *sample * 5, "synchronize"]
    assert [call for call in calls if "event" not in call] == estimate + sampling
    assert {call for call in calls if call.startswith("create event")} == {"create event"}
    assert "create event" not in calls[len(estimate) + 4 + 20 :]


@pytest.mark.parametrize(
    ("kernel_us", "rep_ms", "samples"), [(0, 1, 1000), (1, 100, MAX_SAMPLES), (10**6, 100, 1)]
)
def test_the_estimate_is_clamped_and_the_count_is_capped(hip, kernel_us, rep_ms, samples):
    hip.set(us=kernel_us)
    with loaded(rep_ms=rep_ms, warmup_ms=0, flush="none") as worker:
        found = worker.call(KernelWorker.measure)
    assert len(found) == samples and min(found) > 0


@pytest.mark.parametrize(
    ("arch", "flush", "size"),
    [
        ("gfx942", "l2", int(1.2 * (4 << 20))),
        ("gfx1100", "llc", 96 << 20),
        ("gfx950", "llc", 256 << 20),
        ("gfx1151", "llc", 32 << 20),
        ("gfx1170", "llc", 256 << 20),
        ("gfx942", "none", None),
    ],
)
def test_the_flush_is_sized_for_the_chip(hip, arch, flush, size):
    hip.set(devices=f"{arch},Double,1")
    with loaded(flush=flush, rep_ms=1) as worker:
        worker.call(KernelWorker.measure)
    assert {call for call in brief(hip.calls()) if "flush" in call} == (
        {FLUSH[0], f"flush {size}"} if size else set()
    )


@pytest.mark.parametrize("fault", ["fail", "segv"])
def test_without_hiprtc_it_warns_and_goes_on(hip, fault):
    hip.set(hiprtc=fault, us=20)
    with loaded(rep_ms=1) as worker:
        [warning] = worker.call(KernelWorker.info).warnings
        assert worker.call(KernelWorker.measure)[0] == pytest.approx(20)
    assert "without an instruction-cache flush" in warning and ("SIGSEGV" in warning) == (fault == "segv")
    assert FLUSH[0] not in brief(hip.calls())


def test_legacy_times_a_small_kernel_as_one_batch_by_the_host_s_clock(hip):
    with loaded(timer="legacy") as worker:
        hip.calls()
        assert len(worker.call(KernelWorker.measure)) == 1
    assert brief(hip.calls()) == [
        c for n in (10, 100) for c in (*FLUSH, "synchronize", *["launch"] * n, "synchronize")
    ]


def test_legacy_waits_for_each_launch_of_a_long_kernel(hip):
    hip.set(us=3000, calls="hipStreamSynchronize,7,30")
    with loaded(timer="legacy") as worker:
        assert Counter(hip.calls())["synchronize"] == 5
        assert worker.call(KernelWorker.measure) == pytest.approx([3000] * 100)
    assert Counter(hip.calls())["synchronize"] == 102


def test_a_clear_loser_gets_only_a_few_samples(hip):
    hip.set(us=100)
    with loaded() as worker:
        counts = [
            len(worker.call(KernelWorker.time, first_us, best_us))
            for first_us, best_us in [(100, 100), (100, 50), (9000, 50)]
        ]
    assert counts == [24, 4, 1]


def test_a_race_takes_turns(hip):
    [dispatch] = read(matmul()).dispatches
    one = default_artifact(dispatch)
    other = type(one)(one.code, "", (type(one.kernels[0])(one.kernels[0].entry, block=(64, 1, 1)),))
    with loaded(rep_ms=0.1, warmup_ms=0) as worker:
        worker.call(KernelWorker.load, (dispatch.name, 0), [one, other])
        worker.call(KernelWorker.race, 4)
    order = ["block=64," in call for call in hip.calls() if call.startswith("launch main")]
    assert order[-8:] == [False, True, True, False] * 2


def whole_life(_, timing, dispatch, artifact):
    with contextlib.closing(KernelWorker("hip", 0, timing)) as worker:
        worker.allocate(dispatch, 0)
        worker.load((dispatch.name, 0), [artifact, artifact])
        worker.launch(), worker.expect(), worker.mismatch(), worker.race(2)


@pytest.mark.parametrize(
    "failing",
    [
        "",
        "hipMalloc,1",
        "hipMalloc,2",
        "hipMalloc,4",
        "hipMemsetAsync,1",
        "hipModuleLoadData,3",
        "hipModuleGetFunction,2",
        "hipEventCreateWithFlags,12",
        "hipEventRecord,9",
        "hipModuleLaunchKernel,30",
        "hipEventElapsedTime,4",
    ],
)
def test_nothing_leaks_on_any_path(hip, failing):
    hip.set(calls=f"{failing},fail" if failing else "")
    [dispatch] = read(matmul()).dispatches
    recovers = failing in ("", "hipMalloc,4")
    with Worker(object) as worker, contextlib.nullcontext() if recovers else pytest.raises(DeviceError):
        worker.call(whole_life, Timing(rep_ms=1), dispatch, default_artifact(dispatch))
    calls = Counter(tuple(call.split()[:2]) for call in hip.calls())
    assert calls["create", "stream"] == 1
    for kind in ("event", "buffer", "module", "stream"):
        assert calls["create", kind] == calls["destroy", kind], kind


@pytest.mark.parametrize("timer", ["do-bench", "legacy"])
def test_slow_preparation_is_outside_the_time_limit_and_the_estimate(hip, timer):
    hip.set(us=20, calls="hipMalloc,2,700;hipMalloc,3,700;hipModuleLoadData,3,700")
    [dispatch] = read(matmul()).dispatches
    artifact = default_artifact(dispatch)
    with contextlib.closing(LocalRunner(RunSettings("hip", Timing(timer, 1, 7), timeout_s=0.5), 0)) as runner:
        default, contestant = runner.race(dispatch, 0, [artifact, artifact], False).entries
    assert default.failure is contestant.failure is None
    assert timer == "legacy" or sum(map(len, default.rounds)) >= 7000 // (20 + FLUSH_US)


def test_the_check_of_a_model_takes_the_kernels_memory_and_leaves_their_worker(hip, monkeypatch):
    monkeypatch.setattr("specmgr.measure.runner.race_in_worker", lambda *_: None)
    [dispatch] = read(matmul()).dispatches
    artifact = default_artifact(dispatch)
    with contextlib.closing(
        LocalRunner(RunSettings("hip", Timing(warmup_ms=1, rep_ms=7), None), 0)
    ) as runner:
        runner.trial(dispatch, 0, artifact, artifact, 0)
        runner.race_models(ModelJob((b"",), (), (), (), (), 0, timed=False))
        assert not runner._call(KernelWorker.holds, (dispatch.key, 0))
    assert Counter(hip.calls())["create stream"] == 1


def test_tensors_are_filled_on_the_device_and_compared_in_pieces(hip):
    with loaded(matmul(4096, 1024, 4096)) as worker:
        worker.call(KernelWorker.launch), worker.call(KernelWorker.expect)
        assert worker.call(KernelWorker.mismatch) is None
    sizes = [
        (call.split()[0], int(call.split()[1])) for call in hip.calls() if re.match("(up|down)load", call)
    ]
    assert sum(size for kind, size in sizes if kind == "upload") < 2 << 20
    assert max(size for _, size in sizes) == 4 << 20


def whole_vmfb(iree, text):
    module = iree.parse(text)
    iree.run(module)
    return iree.vmfb(module)


@pytest.mark.parametrize(
    ("text", "inputs"),
    [(CHAIN, ("64x64xf32", "64x64xf32")), (matmul("?", 256, 64), ("200x64xf16", "64x256xf16"))],
    ids=["offsets", "dynamic"],
)
def test_our_launch_is_the_one_that_iree_s_driver_makes(hip, rocm_double, tmp_path, text, inputs):
    (vmfb := tmp_path / "model.vmfb").write_bytes(compiler()[0].call(whole_vmfb, text))
    tool = Path(rt.benchmark_exe()).with_name("iree-run-module")
    command = [tool, "--device=hip", f"--module={vmfb}", *(f"--input={given}" for given in inputs)]
    subprocess.run([*command, f"--hip_dylib_path={rocm_double}/lib"], check=True, capture_output=True)
    theirs = {call for call in hip.calls() if call.startswith("launch")}
    [dispatch] = read(text, inputs=inputs).dispatches
    with Worker(KernelWorker, "hip", 0, Timing(flush="none")) as worker:
        worker.call(KernelWorker.allocate, dispatch, 0)
        worker.call(KernelWorker.load, (dispatch.name, 0), [default_artifact(dispatch)])
        worker.call(KernelWorker.launch)
    [ours] = [call for call in hip.calls() if call.startswith("launch")]
    assert ours in theirs and re.search(r"buffer \d+", ours)


@pytest.fixture
def profiler(hip, tmp_path, monkeypatch):
    install_profiler(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    [dispatch] = read(matmul()).dispatches
    return rocprof.ProfilerJob(0, Timing("rocprof"), dispatch, default_artifact(dispatch))


@pytest.mark.parametrize("release", ["6.2", "7.0", "next"])
def test_rocprof_counts_only_the_candidate_s_kernels(profiler, hip, release):
    hip.set(rocm=release)
    with loaded(timer="rocprof") as worker:
        assert worker.call(KernelWorker.measure) == [7.0]
        assert worker.call(KernelWorker.bank_conflicts) == [12.0]


def test_bench_shows_bank_conflicts_as_a_percentage(profiler, cli, tmp_path):
    (tmp_path / "model.mlir").write_text(matmul())
    assert " 12.0%" in cli("bench", "model.mlir", "--dispatches", "--timer", "rocprof", "-j1").stdout


def test_what_rocprof_does_not_offer_is_not_measured(profiler, hip):
    hip.set(profiler="blind")
    assert rocprof.kernel_time_us(profiler) is None and rocprof.bank_conflicts(profiler) is None
