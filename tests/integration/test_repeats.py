"""The repeats of a command are weighed in the race of the whole model, and are not run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from specmgr.measure.protocols import ModelRace
from specmgr.measure.replay import ReplayRunner
from specmgr.options import Options
from specmgr.tuning.budget import StepTimes

from support.command_kit import model_of
from support.models import read
from support.toys import DEFAULT_US, replay_context, searched_state, toy_task


@pytest.fixture
def context():
    lowering = read(model_of("5000 gemm -m 64", "gemm -m 32").content.decode())
    with replay_context([]) as replaying:
        yield replace(replaying, lower=lambda flags: SimpleNamespace(lowering=lowering))


def test_the_race_weighs_each_function_by_its_repeats(context, monkeypatch):
    jobs = []
    monkeypatch.setattr(
        ReplayRunner, "race_models", lambda _, job: jobs.append(job) or ModelRace((), by_size=[[]])
    )
    assert context.race_models([b""]).by_size == ()
    assert jobs[0].weights == (5000, 1)


def test_the_budget_keeps_time_for_one_call_of_each_function(context):
    states = [searched_state(toy_task(dispatch)) for dispatch in context.dispatches]
    assert [state.default_us for state in states] == [5000 * DEFAULT_US, DEFAULT_US]
    times = StepTimes(context, Options(), None, SimpleNamespace(rival_name=""), SimpleNamespace(skipped_us=0))
    assert times.round_s(states) == pytest.approx(2 * 2 * DEFAULT_US / 1e6)
