import os
import subprocess
from unittest import mock

import pytest
from iree.compiler.tools.binaries import find_tool

from specmgr.bench import Timing
from specmgr.core.calls import Call, Input
from specmgr.core.errors import DeviceError
from specmgr.iree.target import Target
from specmgr.measure.model_worker import ModelWorker
from specmgr.measure.records import ModelJob

from support.models import elementwise, write


def test_all_contestants_are_timed_on_one_copy_of_each_call_s_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_setscheduler", mock.Mock())
    model = write(tmp_path, elementwise(name="first") + elementwise(name="second"))
    module = subprocess.check_output([find_tool("iree-compile"), model, *Target.parse("cpu").flags])
    calls = tuple(Call(name, (Input("f32", (256, 256)),)) for name in ("first", "second"))
    worker = ModelWorker("cpu", 0)
    worker.load_baseline(ModelJob((module,), (calls,), (), (), (), tolerance=1e-5, weights=(1,)))
    assert [worker.add(module) for _ in range(2)] == [None, None]

    monkeypatch.setattr(worker._runtime, "_arguments", uploads := mock.Mock(wraps=worker._runtime._arguments))
    race = worker.race(Timing(warmup_ms=0, rep_ms=1), time_s=0)
    assert uploads.call_args_list == list(map(mock.call, calls))
    assert [len(size) for size in race.by_call] == [3, 3]


def test_a_size_that_the_baseline_refuses_is_passed_over_unless_it_leaves_the_device_broken():
    tuned, other = ((Call("main", (Input("f32", (rows,)),)),) for rows in (64, 19))
    job, error = ModelJob((b"",), (tuned,), (other,), (), (), tolerance=1e-5), DeviceError("it failed")

    def load(*outcomes):
        with mock.patch("specmgr.devices.runtime.Runtime") as runtime:
            runtime().outputs.side_effect = outcomes
            return ModelWorker("cpu", 0).load_baseline(job)

    assert load({}, error, {}) is None
    with pytest.raises(DeviceError):
        load({}, error, error)
