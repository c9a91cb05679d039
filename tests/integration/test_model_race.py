import os
import subprocess
from unittest import mock

from iree.compiler.tools.binaries import find_tool

from specmgr.bench import Timing
from specmgr.core.calls import Call, Input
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
