"""The evaluator's queue, and what it does with several devices, launches and builders."""

import contextlib
import socket
import threading
from dataclasses import replace

import pytest

from specmgr.core.errors import LostError
from specmgr.core.records import DEFAULT, Resources
from specmgr.generators.rules import Candidate
from specmgr.measure.evaluator import AdaptiveQueue, Evaluator
from specmgr.measure.replay import Recorded, ReplayBuilder, ReplayRunner

from support.toys import SIZES, toy_config, toy_dispatch, toy_recording, toy_task, toy_time


def evaluate(configs, recording=toy_recording, dispatch=None, builders=None, runners=None, **settings):
    task = toy_task(dispatch or toy_dispatch())
    builders, runners = builders or [ReplayBuilder(recording)], runners or [ReplayRunner()]
    with contextlib.closing(Evaluator(builders, runners, **settings)) as evaluator:
        trials = []
        for config in configs:
            evaluator.submit(task.candidate(task.representative, config))
        while len(trials) < len(configs):
            trials += evaluator.completed(60)
    return trials, evaluator.warnings


def test_the_queue_pushes_back_and_adapts():
    jobs = AdaptiveQueue(most=3)
    jobs.put(0)
    producer = threading.Thread(target=jobs.put, args=[1])
    producer.start()
    producer.join(0.2)
    assert producer.is_alive() and [jobs.take(), jobs.take()] == [0, 1]
    for _ in range(4):  # A device that finds it empty makes it grow.
        threading.Timer(0.05, jobs.put, [2]).start()
        jobs.take()
    assert jobs.capacity == 3
    for _ in range(4):
        jobs.put(3)
        jobs.take()
    assert jobs.capacity == 1


def test_only_new_code_within_the_spill_limit_is_timed():
    def recording(dispatch, config):
        return Recorded([1.0], resources=Resources(spill_bytes=config.knobs.get("workgroup", [0])[0]))

    configs = [DEFAULT, toy_config(8), replace(toy_config(8), generator="other"), toy_config(16)]
    trials, _ = evaluate(configs, recording, max_spill_bytes=8)
    assert sorted(trial.status for trial in trials) == ["duplicate", "ok", "ok", "spills"]


def test_a_candidate_that_was_cancelled_as_it_ran_is_no_duplicate_of_itself():
    running, cancelled, task = threading.Event(), threading.Event(), toy_task()

    class Runner(ReplayRunner):
        def trial(self, *arguments):
            running.set()
            assert cancelled.wait(60)
            return super().trial(*arguments)

    with contextlib.closing(Evaluator([ReplayBuilder(toy_recording)], [Runner()])) as evaluator:
        evaluator.submit(candidate := task.candidate(task.representative, toy_config(32)))
        assert running.wait(60)
        evaluator.cancel()
        cancelled.set()
        evaluator.submit(candidate)
        assert [(trial.status, trial.median_us) for trial in evaluator.completed(60)] == [("ok", 10)]


def test_defaults_that_are_built_ahead_can_be_cancelled():
    started, cancelled, built = threading.Event(), threading.Event(), []

    def recording(dispatch, config):
        built.append(dispatch.name)
        started.set()
        assert cancelled.wait(60)
        return toy_recording(dispatch, config)

    with contextlib.closing(Evaluator([ReplayBuilder(recording)], [])) as evaluator:
        evaluator.build_defaults(map(toy_dispatch, "abc"))
        assert started.wait(60)
        evaluator.cancel()
        cancelled.set()
        evaluator.build([Candidate(toy_dispatch("d"))])
    assert built == ["a", "d"]


@pytest.mark.parametrize("was_checked", [True, False])
def test_a_repair_that_was_compiled_for_its_check_is_not_compiled_again_as_the_baseline(was_checked):
    task, repair, built = toy_task(), toy_config(4), []

    class Builder(ReplayBuilder):
        def build(self, candidate, final):
            built.append(config := candidate.config if candidate.rule else candidate.dispatch.baseline.config)
            return super().build(replace(candidate, config=config), final)[0], 2.5

    with contextlib.closing(Evaluator([Builder(toy_recording)], [ReplayRunner()])) as evaluator:
        evaluator.build([task.candidate(task.representative, repair if was_checked else toy_config(8))])
        evaluator.submit(Candidate(task.with_baseline(repair, "it is wrong").representative))
        [trial] = evaluator.completed(60)
    assert (trial.config, trial.median_us, trial.compile_s, built.count(repair)) == (DEFAULT, 13, 2.5, 1)


def test_a_trial_is_the_weighted_time_of_its_launches():
    [trial], _ = evaluate([toy_config(8)], lambda *_: Recorded([10, 50]), toy_dispatch(weights=(0.75, 0.25)))
    assert (trial.median_us, trial.samples) == (20, 2)


@pytest.mark.parametrize(
    ("on_cpu", "host", "waits"),
    [(True, socket.gethostname(), True), (True, "elsewhere", False), (False, socket.gethostname(), False)],
    ids=["this CPU", "another CPU", "a GPU"],
)
def test_a_timing_waits_for_the_search_only_if_they_share_the_cpu(monkeypatch, on_cpu, host, waits):
    monkeypatch.setattr("specmgr.measure.evaluator._LONGEST_WAIT_S", 600)
    timed, task = threading.Event(), toy_task(toy_dispatch())

    class Watched(ReplayRunner):
        def trial(self, *arguments):
            timed.set()
            return super().trial(*arguments)

    runner = Watched()
    runner.host = host
    with contextlib.closing(Evaluator([ReplayBuilder(toy_recording)], [runner], on_cpu)) as evaluator:
        evaluator.submit(task.candidate(task.representative, toy_config(8)))
        assert timed.wait(0.3 if waits else 60) != waits
        assert [trial.status for trial in evaluator.completed(60)] == ["ok"]


class Device(ReplayRunner):
    """Waits until every device has a job, so that none can take them all."""

    def __init__(self, name, barrier, slowness=1, lost=False):
        super().__init__(name)
        self._barrier, self._slowness, self._lost = barrier, slowness, lost

    def trial(self, *arguments):
        if barrier := self._barrier:
            self._barrier = None
            barrier.wait(60)
        if self._lost:
            raise LostError(f"{self.name} has gone")
        return [self._slowness * time_us for time_us in super().trial(*arguments)]


def test_a_slower_device_skews_no_time():
    barrier, configs = threading.Barrier(2), [toy_config(rows) for rows in SIZES]
    trials, _ = evaluate(configs, runners=[Device("fast", barrier), Device("slow", barrier, slowness=3)])
    scales = [trial.median_us / toy_time(trial.config.knobs) for trial in trials]
    assert {trial.device for trial in trials} == {"fast", "slow"} and max(scales) == pytest.approx(
        min(scales)
    )


def test_a_lost_device_costs_no_trial():
    barrier, configs = threading.Barrier(2), [toy_config(rows) for rows in SIZES]
    trials, warnings = evaluate(
        configs, runners=[Device("one", barrier, lost=True), Device("other", barrier)]
    )
    assert [(trial.status, trial.device) for trial in trials] == [("ok", "other")] * len(configs)
    assert warnings == ["one has gone; it is retired, and its work has moved to the others"]


def test_the_last_builder_that_is_lost_ends_the_run():
    class Lost(ReplayBuilder):
        def build(self, candidate, final):
            raise LostError("its node has gone")

    with pytest.raises(LostError, match="no compiler is left: its node has gone"):
        evaluate([DEFAULT], builders=[Lost(toy_recording), Lost(toy_recording)])


@pytest.mark.parametrize(
    ("on_cpu", "times_us", "kept_us"),
    [(True, [200, 100, 150], 100), (True, [90_000, 100], 90_000), (False, [200, 100], 200)],
)
def test_on_the_cpu_a_quick_default_gets_the_best_of_three_timings(on_cpu, times_us, kept_us):
    left = iter(times_us)

    class Unsteady(ReplayRunner):
        def trial(self, *_):
            return [next(left)]

    [trial], _ = evaluate([DEFAULT], runners=[Unsteady()], on_cpu=on_cpu)
    assert trial.median_us == kept_us
