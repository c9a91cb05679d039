"""Each fault is injected into real child processes."""

import contextlib
import ctypes
import dataclasses
import json
import os
import random
import resource
import time

import psutil
import pytest

from specmgr.bench import Timing
from specmgr.core.errors import LostError, WorkerCrashedError, WorkerTimeoutError
from specmgr.core.records import Artifact
from specmgr.core.worker import Worker
from specmgr.iree.target import Target
from specmgr.measure.builder import LocalBuilder, compile_candidate
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import BuildSettings
from specmgr.measure.records import Failure, RunSettings
from specmgr.measure.runner import LocalRunner

from support.models import compiled, default_artifact, matmul, tasks
from support.runs import DEFAULT_THREADS, KERNEL, has_ended, start, stored, wait_for

GFX942 = Target.parse("gfx942").flags
LEAKED = []


def faulty_build(compiler, candidate, *rest):
    fault = os.environ["FAULTS"].split()[candidate.config.knobs.get("threads", 0) // 64]
    if fault == "abort" or (fault == "default" and candidate.dispatch.name.startswith("broken")):
        os.write(2, b"LLVM ERROR: out of luck")
        os.abort()
    if fault == "segfault":
        ctypes.string_at(0)
    while fault in ("hang", "memory"):
        LEAKED.append(b"x" * (fault == "memory") * (32 << 20))
        time.sleep(0.02)
    LEAKED.append(b"x" * (fault == "leak") * (128 << 20))
    return compile_candidate(compiler, candidate, *rest)


@pytest.fixture
def compiler_faults(monkeypatch):
    """Give a fault for the default, and then for workgroups of 64 threads, of 128, and so on."""
    monkeypatch.setattr("specmgr.measure.builder.compile_candidate", faulty_build)
    return lambda faults: monkeypatch.setenv("FAULTS", faults + " none" * 16)


def candidates(*counts):
    [task] = tasks(KERNEL)
    tilings = (next(t for t in task.space.tilings if t["threads"] == count) for count in counts)
    return [task.candidate(task.representative, task.space.config(tiling)) for tiling in tilings]


def evaluate(evaluator, submitted):
    trials = []
    for candidate in submitted:
        evaluator.submit(candidate)
    while len(trials) < len(submitted):
        trials += evaluator.completed(60)
    return trials


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("abort", "compile_error", "SIGABRT: LLVM ERROR: out of luck"),
        ("segfault", "compile_error", "SIGSEGV"),
        ("hang", "compile_timeout", "no answer after 1 s"),
        ("memory", "compile_error", "over 600 MiB"),
    ],
)
def test_a_compiler_s_fault_costs_one_trial(compiler_faults, fault, status, cause):
    compiler_faults(f"none {fault}")
    settings = BuildSettings("hip", GFX942, "gfx942", 1 if fault == "hang" else 60, 600 << 20)
    bad, good = candidates(64, 128)
    with contextlib.closing(LocalBuilder(settings)) as builder:
        failure = builder.build(bad, False)[0]
        builder._settings = dataclasses.replace(settings, timeout_s=60)  # Only the hang needs a short limit.
        artifact = builder.build(good, True)[0]
    assert failure.transient
    assert failure.status == status and cause in failure.message and isinstance(artifact, Artifact)


def test_a_worker_that_has_grown_is_replaced(compiler_faults):
    compiler_faults("none leak")
    leaking, plain = candidates(64, 128)
    with contextlib.closing(LocalBuilder(BuildSettings("hip", GFX942, "gfx942", 60))) as builder:
        alive = [
            builder.build(c, False) and builder._worker(()).memory_bytes() > 0
            for c in (plain, plain, leaking)
        ]
    assert alive == [True, True, False]


def test_a_dispatch_whose_default_does_not_compile_costs_only_itself(hip, compiler_faults, run_tune):
    compiler_faults("default")
    result = run_tune(KERNEL + matmul(name="broken"), trials=4)
    good, broken = result.dispatches
    assert (good.outcome, broken.outcome) == ("improved", "skipped") and "out of luck" in broken.reason


def test_a_kernel_s_fault_costs_one_trial(hip):
    hip.set(kernels="64,fault;128,segv;512,wrong;1024,hang")
    parts = (
        [LocalBuilder(BuildSettings("hip", GFX942, "gfx942", 60))],
        [LocalRunner(RunSettings("hip", Timing(), 1), 0)],
    )
    with contextlib.closing(Evaluator(*parts, on_cpu=False, max_spill_bytes=1 << 20)) as evaluator:
        *others, last = candidates(64, 128, 1024, 512, 256)
        respelt = dataclasses.replace(
            last, config=dataclasses.replace(last.config, text=f"{last.config.text} ")
        )
        trials = evaluate(evaluator, [*others, last, respelt])
    endings = {(trial.status, trial.config.knobs["threads"]): trial.message for trial in trials}
    assert endings.keys() == {
        ("crash", 64),
        ("crash", 128),
        ("wrong_result", 512),
        ("run_timeout", 1024),
        ("ok", 256),
        ("duplicate", 256),
    }
    assert "hipErrorLaunchFailure" in endings["crash", 64] and "SIGSEGV" in endings["crash", 128]
    calls = hip.calls()
    wrong = [index for index, call in enumerate(calls) if "block=512," in call]
    assert len(wrong) == 1  # It was checked, and never timed.


def test_a_write_past_the_output_is_a_wrong_result(hip):
    hip.set(kernels="64,overrun")
    [candidate] = candidates(64)

    with contextlib.closing(LocalRunner(RunSettings("hip", Timing()), 0)) as runner:
        result = runner.trial(
            candidate.dispatch, 0, default_artifact(candidate.dispatch), compiled(candidate), 100
        )
    assert result == Failure("wrong_result", "it writes past the end of its output")


def test_only_a_spill_over_the_limit_is_not_timed(hip):
    [task] = tasks(KERNEL)
    tiling = next(
        t
        for t in task.space.tilings
        if t["workgroup"] == (128, 128, 0) and t["threads"] == 256 and t["reduction"][2] == 1
    )
    # Six waves leave 80 registers. LLVM ignores a higher count, which shared memory would not allow.
    spilling = task.candidate(task.representative, task.space.config({**tiling, "waves_per_eu": 6}))

    spill = compiled(spilling).resources.spill_bytes
    statuses = []
    for limit in (spill, spill - 1):
        parts = (
            [LocalBuilder(BuildSettings("hip", GFX942, "gfx942", 60))],
            [LocalRunner(RunSettings("hip", Timing()), 0)],
        )
        with contextlib.closing(Evaluator(*parts, on_cpu=False, max_spill_bytes=limit)) as evaluator:
            statuses += [trial.status for trial in evaluate(evaluator, [spilling])]
    assert spill > 0 and statuses == ["ok", "spills"]


def test_on_the_cpu_nothing_compiles_while_a_candidate_is_timed():
    builder = LocalBuilder(BuildSettings("hip", GFX942, "gfx942", 60))
    states = []

    class Watcher:
        host, name = builder.host, "watcher"

        def start(self):
            return type("Info", (), {"warnings": ()})

        def trial(self, *_):
            process = psutil.Process(builder._worker(())._child._process.pid)
            states.append(wait_for(lambda: process.status() == psutil.STATUS_STOPPED))
            return [1.0]

        def close(self):
            pass

    with contextlib.closing(
        Evaluator([builder], [Watcher()], on_cpu=True, max_spill_bytes=1 << 20)
    ) as evaluator:
        assert {trial.status for trial in evaluate(evaluator, candidates(64, 128))} == {"ok"}
    assert states == [True] * 5  # The default is timed three times.


def test_a_finalist_that_faults_in_the_timed_rounds_costs_only_itself(hip):
    hip.set(kernels="64,late-fault")
    finalists = candidates(64, 128)
    dispatch = finalists[0].dispatch
    with contextlib.closing(LocalRunner(RunSettings("hip", Timing(rep_ms=10)), 0)) as runner:
        race = runner.race(dispatch, 0, [default_artifact(dispatch), *map(compiled, finalists)], False)
    endings = [entry.failure.status if entry.failure else len(entry.rounds) > 8 for entry in race.entries]
    assert endings == [True, "crash", True]


def test_nothing_waits_for_ever_on_a_process_that_will_not_die(monkeypatch):
    monkeypatch.setattr("specmgr.core.worker._DEATH_TIMEOUT_S", 0.1)
    with Worker(object) as worker, monkeypatch.context() as unkillable:
        survivor = psutil.Process(worker.call(sleep, 0))
        unkillable.setattr(os, "killpg", lambda *_: None)
        with pytest.raises(WorkerTimeoutError):
            worker.call(sleep, 600, timeout_s=0.1)
    with contextlib.suppress(psutil.NoSuchProcess):
        survivor.kill()


def sleep(_, seconds):
    time.sleep(seconds)
    return os.getpid()


def test_a_worker_starts_again_after_a_timeout_but_not_after_closing():
    with Worker(object) as worker:
        first = worker.call(sleep, 0)
        with pytest.raises(WorkerTimeoutError):
            worker.call(sleep, 60, timeout_s=0.1)
        assert worker.call(sleep, 0) != first and not psutil.pid_exists(first)
    with pytest.raises(WorkerCrashedError):
        worker.call(sleep, 0)


def test_a_lost_device_ends_the_run_with_its_cause_and_blames_no_config(hip, run_tune, tmp_path):
    hip.set(lose=f"0,250,{tmp_path / 'lost'}")
    with pytest.raises(LostError, match=r"hip:0 does not answer.*hipErrorLaunchFailure"):
        run_tune(KERNEL, trials=20)
    statuses = [status for *_, status in stored(tmp_path / "trials.db")]
    assert statuses.count("ok") >= 1 and "crash" not in statuses


def test_a_full_disk_ends_the_run_with_its_cause_and_keeps_the_trials(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    process = start(tmp_path, "--target", "gfx942", "--compile-only", "--trials", "100", preexec_fn=limit)
    _, errors = process.communicate()
    assert process.returncode == 1 and "cannot use the results store" in errors and "Traceback" not in errors
    assert stored(tmp_path / "trials.db")


def test_a_hung_worker_does_not_outlive_a_killed_driver(hip, tmp_path):
    hip.set(kernels=f"{DEFAULT_THREADS},hang")
    process = start(tmp_path)
    assert wait_for(lambda: (tmp_path / "hip.log").exists() and any("launch main" in c for c in hip.calls(0)))
    workers = process.children(recursive=True)
    process.kill()
    process.communicate()
    assert len(workers) >= 3 and wait_for(lambda: all(map(has_ended, workers)))


def test_a_run_that_is_killed_twenty_times_repeats_no_trial(hip, tmp_path):
    db, generator, seen = tmp_path / "trials.db", random.Random(0), set()
    for _ in range(20):
        process = start(tmp_path, "--search", "random", "--flush", "none", "--trials", "1000")
        if generator.random() < 0.5:  # Otherwise it is killed somewhere in its start-up.
            assert wait_for(lambda: stored(db) > seen)  # noqa: B023
        time.sleep(generator.uniform(0, 1.2))
        workers = process.children(recursive=True)
        process.kill()
        process.communicate()
        assert wait_for(lambda: all(map(has_ended, workers)))  # noqa: B023
        assert stored(db) >= seen
        seen = stored(db)
        assert len({config for _, config, *_ in seen}) == len(seen)
    process = start(
        tmp_path, "--search", "random", "--flush", "none", "--trials", str(len(seen) + 3), "--json"
    )
    [dispatch] = json.loads(process.communicate()[0])["dispatches"]
    assert dispatch["reused"] == len(seen) and stored(db) > seen


def test_the_budget_ends_a_search_that_would_go_on(hip, run_tune):
    result = run_tune(KERNEL, search="exhaustive", trials=None, budget_s=5)
    assert sum(result.dispatches[0].trials.values()) < result.dispatches[0].space_size // 1000


def test_a_failing_default_is_not_held_against_the_candidates(hip, run_tune):
    hip.set(kernels=f"{DEFAULT_THREADS},fault")
    result = run_tune(KERNEL, trials=3, allow=["unchecked"])
    [dispatch] = result.dispatches
    assert dispatch.outcome == "skipped" and dispatch.trials["crash"] == 1
    assert result.failed and dispatch.name in result.model.unchecked
