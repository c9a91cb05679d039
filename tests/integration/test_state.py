"""A model's state is reset before each sample, and what a request leaves in it is compared."""

import functools
import os
from unittest import mock

import numpy as np
import pytest

from specmgr.bench import Timing
from specmgr.core.calls import Slot
from specmgr.core.files import Source
from specmgr.devices.runtime import Runtime
from specmgr.iree.ir.executables import cut_out_each
from specmgr.measure.model_compiler import LocalModelCompiler
from specmgr.measure.model_worker import ModelWorker
from specmgr.measure.protocols import BuildSettings
from specmgr.measure.records import ModelJob
from specmgr.model.extract import Selection, lower_model
from specmgr.model.open import dispatch_sources
from specmgr.tuning.advice import state_copy_warnings

from support.models import compiler
from support.served import ROWS, WIDTH, accumulator, decoder

CALLS = (f"prefill,3x{WIDTH}", "decode:100")
QUICK = Timing(warmup_ms=1, rep_ms=1)


@pytest.fixture(autouse=True)
def usual_scheduling(monkeypatch):
    monkeypatch.setattr(os, "sched_setscheduler", mock.Mock())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(text, *calls):
        (worker, chip), path = compiler("cpu"), tmp_path_factory.mktemp("model") / "lowered"
        lowering = worker.call(
            lower_model, Source("model.mlir", text.encode()), chip, Selection(calls=calls), path
        )
        model = LocalModelCompiler(lowering, worker, chip, BuildSettings("cpu", (), chip.arch, 30)).build(
            None
        )
        return model.vmfb, lowering

    return build


def loaded(vmfb, lowering, weights=()):
    worker = ModelWorker("cpu", 0)
    assert (
        worker.load_baseline(ModelJob((vmfb,), lowering.requests, (), (), (), 1e-5, weights=weights)) is None
    )
    return worker


@pytest.fixture
def runtime():
    runtime = Runtime("cpu", 0)
    runtime.provide_weights({})
    return runtime


def test_each_call_starts_from_what_the_last_left_and_each_request_from_the_start(built, runtime):
    vmfb, lowering = built(decoder(), *CALLS)
    model = runtime.load(vmfb)
    for _ in range(2):
        outputs = runtime.outputs(model, *lowering.requests)
        assert outputs[Slot("global", "length")].sample().values.tolist() == [4]
        cache = outputs[Slot("global", "cache")].sample().values.reshape(ROWS, WIDTH)
        assert cache.any(axis=1).tolist() == [True] * 4 + [False] * (ROWS - 4)
        assert np.array_equal(cache[3], outputs[Slot("result", "decode", 1, 0)].sample().values)


def test_timing_does_not_fill_the_cache(built):
    vmfb, lowering = built(decoder(), *CALLS)
    worker = loaded(vmfb, lowering, weights=(1,))
    assert worker.add(vmfb) is None
    race = worker.race(QUICK, time_s=0)
    prefill, decode = (table[0] for table in race.by_call)
    assert sum(map(len, decode)) > ROWS
    assert race.rounds[0][0] == pytest.approx([np.median(prefill[0]) + 100 * np.median(decode[0])])


def test_a_later_call_is_timed_on_the_state_that_the_earlier_ones_leave(built, runtime):
    vmfb, lowering = built(decoder(), *CALLS)
    _, [decode] = runtime.bind([model := runtime.load(vmfb)], *lowering.requests)
    for _ in range(2):
        decode.reset()
        decode.run()
        assert model.bind("__specmgr_read$length")().get_variant(0) == 4


def test_a_fault_that_shows_only_in_a_global_is_found(built):
    worker = loaded(*built(decoder(), *CALLS))
    assert worker.add(built(decoder(stored="%x"), *CALLS)[0]).startswith("in the global @cache, ")


def test_a_global_that_starts_uninitialized_is_not_compared(built, runtime):
    vmfb, lowering = built(decoder("#util.uninitialized"), *CALLS)
    outputs = runtime.outputs(runtime.load(vmfb), *lowering.requests)
    assert [slot.name for slot in outputs if slot.kind == "global"] == ["length"]


def test_a_fault_that_shows_only_in_an_argument_is_found(built):
    worker = loaded(*built(accumulator()))
    assert worker.add(built(accumulator())[0]) is None
    assert worker.add(built(accumulator("sub"))[0]).startswith("in argument 0 of @main, ")


def test_an_updated_argument_is_reset(built, runtime, monkeypatch):
    vmfb, lowering = built(accumulator(), f"main,1x{WIDTH}xf32=1,1x{WIDTH}xf32=2")
    arguments = runtime._arguments(lowering.requests[0][0])
    monkeypatch.setattr(runtime, "_arguments", lambda call: arguments)
    [[call]] = runtime.bind([runtime.load(vmfb)], *lowering.requests)
    for _ in range(2):
        call.reset()
        call.run()
        assert set(runtime._output(arguments, 0).sample().values) == {3}


def _stock_executables(compiler, text):
    return cut_out_each(dispatch_sources(compiler, Source("model.mlir", text.encode())))


def test_the_functions_that_reset_a_model_leave_its_dispatches_as_they_are(built):
    stock = compiler("cpu")[0].call(_stock_executables, decoder())
    assert {dispatch.module for dispatch in built(decoder(), *CALLS)[1].dispatches} == set(stock.values())


def test_copies_of_state_are_named_with_their_size(built):
    assert list(state_copy_warnings(built(decoder(), *CALLS)[1])) == []
    [warning] = state_copy_warnings(built(decoder(returns_cache=True), *CALLS)[1])
    assert warning.startswith("each call of @decode makes 1 copy (2.0 kB in all) of mutable globals")
    [warning] = state_copy_warnings(built(accumulator(result="%new"))[1])
    assert "of argument 0, which it updates" in warning and "a buffer of the module" in warning
