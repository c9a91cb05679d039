"""A crash of the untuned model at a size that the user did not give drops only that size."""

from dataclasses import replace

import pytest

from specmgr.core.calls import Call, Input
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.records import CompiledModel, Failure, ModelOutputs, ModelRace
from specmgr.measure.replay import ReplayRunner

from support.toys import replay_context

CRASH = Failure("crash", "it failed to run: killed by SIGSEGV")
MODELS = [CompiledModel(code, None, 0) for code in (b"untuned", b"tuned")]


def request_at(rows):
    return (Call("main", (Input("f32", (rows, 8)),)),)


@pytest.fixture
def raced(monkeypatch):
    """Race twice, where each module crashes at the given rows. Return the faults, the warnings and the last job."""

    def race(crashes, expected=None, **options):
        jobs = []

        def race_models(_, job):
            jobs.append(job)
            requests = {*job.requests, *job.other_requests}
            crashed = (requests & set(map(request_at, crashes.get(code, ()))) for code in job.modules)
            return ModelRace(tuple(CRASH if at else None for at in crashed))

        monkeypatch.setattr(ReplayRunner, "race_models", race_models)
        with replay_context([]) as context:
            bench, lowering = ModelBench(context), context.lower(context.own).lowering
            bench.expected = expected
            others = (request_at(19), request_at(96))
            lowering = replace(lowering, requests=(request_at(64),), other_requests=others)
            [faults] = {bench.race(MODELS, lowering, timed=False, **options).faults for _ in range(2)}
            return faults, context.evaluator.warnings, jobs[-1]

    return race


def test_the_size_is_dropped_with_one_warning_and_the_others_stay(raced):
    faults, [warning], job = raced({b"untuned": [19], b"tuned": [19]})
    assert faults == (None, None) and job.other_requests == (request_at(96),)
    assert "not checked at @main(19x8xf32)" in warning and "SIGSEGV" in warning


def test_a_crash_at_a_tuned_size_is_a_fault(raced):
    assert raced({b"untuned": [64, 19]})[:2] == ((CRASH, None), [])


def test_a_crash_at_a_size_that_the_framework_runs_is_a_fault(raced):
    expected = ModelOutputs("pytorch", {request_at(19): {}}, 0)
    assert raced({b"untuned": [19]}, expected)[:2] == ((CRASH, None), [])


def test_a_crash_of_a_tuned_model_at_another_size_is_a_fault(raced):
    assert raced({b"tuned": [19]})[:2] == ((None, CRASH), [])


@pytest.mark.parametrize("keyword", ["checked", "first_is_tuned"])
def test_no_size_is_dropped_where_the_first_model_is_tuned_too(raced, keyword):
    assert raced({b"untuned": [19]}, **{keyword: True})[:2] == ((CRASH, None), [])
