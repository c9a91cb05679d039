import os
from unittest import mock

import pytest

from specmgr.bench import Timer, Timing
from specmgr.core.errors import InputError
from specmgr.devices.cpu import CpuDevice
from specmgr.measure import rocprof


def test_a_missing_rocprof_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr("specmgr.devices.rocm._USUAL_ROOT", tmp_path)
    with pytest.raises(InputError, match="needs rocprofv3"):
        rocprof.find_profiler()


@pytest.mark.parametrize(
    "settings", [{"rep_ms": 0}, {"warmup_ms": -1}, {"sleep_us": -1}, {"rep_ms": float("nan")}]
)
def test_impossible_timings_are_refused(settings):
    with pytest.raises(InputError):
        Timing(**settings)


def test_the_pause_between_configs_follows_the_timer():
    assert [t.pause_us for t in (Timing(), Timing("legacy"), Timing("legacy", sleep_us=0))] == [100, 1000, 0]


@pytest.mark.parametrize("field", ["timer", "flush"])
def test_a_timing_with_an_unknown_word_is_refused(field):
    with pytest.raises(InputError, match=f"there is no {field} 'bogus'; choose from"):
        Timing(**{field: "bogus"})


def test_the_cpu_s_timing_thread_yields_only_while_no_other_program_wants_every_core(monkeypatch, tmp_path):
    monkeypatch.setattr("specmgr.devices.runtime._LOAD", load := tmp_path / "loadavg")
    monkeypatch.setattr(os, "sched_setscheduler", set_policy := mock.Mock())
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    timer, policies = Timer(CpuDevice(), Timing()), []
    for runnable in (1, 2, 3, 1):
        load.write_text(f"0.50 0.40 0.30 {runnable}/180 4321\n")
        timer.sample(lambda: None, 1)
        policies.append(set_policy.call_args.args[1])
    assert policies == [os.SCHED_BATCH, os.SCHED_BATCH, os.SCHED_OTHER, os.SCHED_BATCH]
