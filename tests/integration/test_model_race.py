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


def sine(*factors, spoiled=-1):
    """The sine of a large multiple of the input, which magnifies its rounding. One element can be `spoiled`."""
    products = "".join(
        f"%c{n} = arith.constant {factor} : f32\n%x{n + 1} = arith.mulf %x{n}, %c{n} : f32\n"
        for n, factor in enumerate(factors)
    )
    text = f"""func.func @main(%in: tensor<600000xf32>) -> tensor<600000xf32> {{
      %out = linalg.map ins(%in : tensor<600000xf32>) outs(%in : tensor<600000xf32>) (%x0: f32, %old: f32) {{
        {products}
        %sine = math.sin %x{len(factors)} : f32
        %place = linalg.index 0 : index
        %spoiled = arith.constant {spoiled} : index
        %is_spoiled = arith.cmpi eq, %place, %spoiled : index
        %error = arith.constant 0.05 : f32
        %wrong = arith.addf %sine, %error : f32
        %result = arith.select %is_spoiled, %wrong, %sine : f32
        linalg.yield %result : f32
      }}
      return %out : tensor<600000xf32>
    }}"""
    command = [find_tool("iree-compile"), "-", *Target.parse("cpu").flags]
    return subprocess.check_output(command, input=text.encode())


def test_a_contestant_may_differ_from_the_baseline_by_what_rounding_does_to_that_model_and_no_more():
    worker, request = ModelWorker("cpu", 0), (Call("main", (Input("f32", (600000,)),)),)
    job = ModelJob((sine(21000.0),), (request,), (), (), (), tolerance=1e-5, roundoff=2**-24)
    worker.load_baseline(job)
    assert worker.add(sine(21000.0)) is None and worker._noisy is None

    assert worker.add(sine(3000.0, 7.0)) is None and worker._noisy
    assert "in result 0 of @main" in worker.add(sine(21000.05))
    # The sample has only every third element.
    assert "element 7 is" in worker.add(sine(3000.0, 7.0, spoiled=7))
