"""The repeats of a command are weighed in the race of the whole model, and are not run."""

from types import SimpleNamespace

import pytest

from specmgr.measure.model_bench import ModelBench
from specmgr.measure.records import CompiledModel, ModelRace
from specmgr.measure.replay import ReplayRunner
from specmgr.options import Options
from specmgr.tuning.budget import StepTimes
from specmgr.tuning.policy import POLICY

from support.command_kit import model_of
from support.models import read
from support.toys import DEFAULT_US, replay_context, searched_state, toy_task


@pytest.fixture
def lowering():
    return read(model_of("5000 gemm -m 64", "gemm -m 32").content.decode())


@pytest.fixture
def context():
    with replay_context([]) as replaying:
        yield replaying


def test_the_race_weighs_each_function_by_its_repeats(context, lowering, monkeypatch):
    jobs = []
    monkeypatch.setattr(
        ReplayRunner, "race_models", lambda _, job: jobs.append(job) or ModelRace((), by_size=[[]])
    )
    assert ModelBench(context).race([CompiledModel(b"code", None, 0)], lowering).by_size == []
    assert jobs[0].weights == (1,) and [call.repeats for call in jobs[0].requests[0]] == [5000, 1]


def test_the_budget_keeps_time_for_one_call_of_each_function(context, lowering):
    states = [searched_state(toy_task(dispatch)) for dispatch in lowering.dispatches]
    assert [state.default_us for state in states] == [5000 * DEFAULT_US, DEFAULT_US]
    times = StepTimes(context, Options(), lowering, {}, 0, None, SimpleNamespace(skipped_us=0), None, POLICY)
    assert times.round_s(states) == pytest.approx(2 * 2 * DEFAULT_US / 1e6)
