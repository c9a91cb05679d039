"""Which task gets the next trials, and when a search stops."""

import itertools
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from specmgr.core.records import DEFAULT, HEURISTIC, IREE, TRITON, Config, Trial
from specmgr.measure.records import Failure
from specmgr.measure.replay import Recorded
from specmgr.options import Options
from specmgr.search import create_strategy
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.tuning.baseline import DefaultChecks
from specmgr.tuning.policy import POLICY
from specmgr.tuning.scheduler import Scheduler, priority, should_stop
from specmgr.tuning.task import TaskState, TaskStats

from support.stored_runs import begin_run
from support.toys import (
    CHIP,
    GRID,
    new_state,
    replay_context,
    toy_config,
    toy_dispatch,
    toy_recording,
    toy_space,
    toy_task,
    toy_time,
)


def reused_by(state):
    return sum(trial.reused for trial in state.own_trials.values())


def stats_after(best_us, trials_without_gain, floor_us=None):
    stats = TaskStats(asked=trials_without_gain + 1, floor_us=floor_us)
    for _ in range(trials_without_gain + 1):
        stats.update(best_us)
    return stats


def test_the_next_batch_goes_where_most_time_is_left():
    assert priority(TaskStats()) > priority(stats_after(1000, 8)) > priority(stats_after(100, 8))
    assert priority(stats_after(1000, 200)) < priority(stats_after(200, 0))


def test_a_minor_task_is_given_up_sooner():
    major, minor = stats_after(1000, 40), stats_after(5, 40)
    assert [should_stop(one, [major, minor]) for one in (major, minor)] == [False, True]
    assert should_stop(stats_after(1000, 300), [major])


def test_trials_go_by_the_distance_from_the_floor():
    assert priority(stats_after(300, 0, floor_us=20)) > priority(stats_after(1000, 0, floor_us=900))


def test_a_task_that_is_far_off_is_never_given_up_and_costs_the_others_nothing():
    both = far, other = stats_after(100_000, 5000, floor_us=10), stats_after(100, 100, floor_us=50)
    assert not should_stop(far, both) and not should_stop(other, both)
    assert priority(other) > priority(far)
    far.floor_us = 50_000
    assert should_stop(far, both) and should_stop(other, both)


@pytest.fixture
def schedule(db):
    """Search some tasks, until `total` trials have ended or nothing is left to try."""

    def run(tasks, recording=toy_recording, total=10**6, heuristics=(), policy=POLICY, **options):
        members, settings = (
            [m for task in tasks for m in task.members],
            Options(**{"search": "random"} | options),
        )
        with Store(db) as store, replay_context(members, recording) as context:
            cache = TrialCache(store, Conditions(), settings)
            scheduler = Scheduler(
                context.evaluator, cache, begin_run(store, cache, members), settings, policy=policy
            )
            scheduler.expect(heuristics)
            scheduler.focus(map(scheduler.add, tasks))
            while scheduler.ended < total and scheduler.step():
                pass
            scheduler.finish()
        return scheduler.states

    return run


def test_a_search_that_has_stopped_does_not_wait_for_a_candidate_that_is_slow_to_compile(db):
    task, options = toy_task(), Options(search="guided")
    started, released = itertools.count(1), threading.Event()

    def recording(dispatch, config):
        if next(started) == 3:
            released.wait(20)
        return Recorded([100.0])

    policy = replace(POLICY, longest_patience=8, shortest_patience=8, straggler_s=0.2)
    with Store(db) as store, replay_context(task.members, recording, builders=2) as context:
        cache = TrialCache(store, Conditions(), options)
        log = begin_run(store, cache, task.members)
        scheduler = Scheduler(context.evaluator, cache, log, options, policy=policy)
        scheduler.focus([state := scheduler.add(task)])
        while scheduler.step():
            pass
        left = state.pending
        scheduler.finish()
        released.set()
    assert left == 1 and scheduler.finished() == [state]


def test_the_search_goes_on_while_the_queue_is_full_of_the_candidates_of_a_task_out_of_focus(db):
    tasks, options = [toy_task(toy_dispatch(name)) for name in "ab"], Options(search="random")
    members, released = [task.representative for task in tasks], threading.Event()

    def recording(dispatch, config):
        assert config == DEFAULT or released.wait(5)
        return toy_recording(dispatch, config)

    with Store(db) as store, replay_context(members, recording) as context:
        cache = TrialCache(store, Conditions(), options)
        scheduler = Scheduler(context.evaluator, cache, begin_run(store, cache, members), options)
        (first, second), turns = map(scheduler.add, tasks), []

        def goes_on():
            if turns or (first.stats.ended and not context.evaluator.has_room()):
                turns.append(None)
                scheduler.focus([] if len(turns) == 1 else [second])
            if len(turns) > 1:
                released.set()
            return second.stats.ended < 5

        scheduler.focus([first])
        try:
            while goes_on() and scheduler.step():
                pass
        finally:
            released.set()
    assert second.stats.ended >= 5


def test_most_trials_go_to_the_task_that_takes_most_time_but_every_task_gets_some(schedule):
    heavy, light = schedule(
        [toy_task(toy_dispatch("heavy", 1000)), toy_task(toy_dispatch("light"))], total=80
    )
    assert len(heavy.own_trials) > 5 * len(light.own_trials) > 5


def test_a_search_makes_as_many_trials_as_it_may_and_a_second_one_reuses_them(schedule):
    [first], [second] = (schedule([toy_task()], trials=trials) for trials in (10, 15))
    assert (len(first.own_trials), len(second.own_trials), reused_by(second)) == (
        10,
        15,
        9,
    )  # The default is timed again.
    assert first.own_trials.items() <= second.own_trials.items()


def test_the_other_members_try_only_the_promising_configs(schedule):
    [state] = schedule([toy_task(toy_dispatch("often", 5), toy_dispatch("seldom"))], trials=40)
    (_, best), *_ = state.leaders()
    assert {DEFAULT, best} <= state.trials["seldom"].keys() and len(state.trials["seldom"]) < 15
    assert state.time_us(best) == 6 * toy_time(best.knobs)


def test_a_guided_search_stops_by_itself(schedule):
    policy = replace(POLICY, longest_patience=30)
    [state] = schedule([toy_task()], lambda *_: Recorded([50.0]), search="guided", policy=policy)
    assert 30 <= len(state.own_trials) <= 33


def test_a_task_whose_default_fails_gets_no_more_candidates(schedule):
    crash = Recorded(failure=Failure("crash", "it broke"))
    [state] = schedule(
        [toy_task()], lambda d, config: crash if config == DEFAULT else toy_recording(d, config)
    )
    assert state.failure == "its default config crashed: it broke" and len(state.own_trials) <= 5


def test_a_config_from_the_heuristics_goes_ahead_of_the_space(schedule):
    offered, answer = Config("offered", knobs={**toy_config(32).knobs, HEURISTIC: "flag"}), Future()
    answer.set_result([(toy_dispatch(), offered)])
    [state] = schedule([toy_task()], heuristics=[answer], trials=8)
    assert list(state.own_trials)[:2] == [DEFAULT, offered] and len(state.own_trials) == 8


def test_dispatches_of_one_name_in_two_lowerings_are_kept_apart(schedule):
    def recording(dispatch, config):
        return Recorded([toy_recording(dispatch, config).times_us[0] * (2 if dispatch.flags else 1)])

    tasks = [toy_task(toy_dispatch(flags=flags)) for flags in ((), ("--slower",))]
    for reused in (0, 5):
        states = schedule(tasks, recording, trials=6)
        assert [(state.default_us, reused_by(state)) for state in states] == [
            (100, reused),
            (200, reused),
        ]


@pytest.mark.parametrize(("status", "suspect"), [("wrong_result", True), ("ok", False)])
def test_a_default_that_disagrees_with_itself_is_suspect(status, suspect):
    task = toy_task()
    state = new_state(task)
    state.resume(task.representative, [Trial("a", DEFAULT, status)])
    checks = DefaultChecks(None, None, CHIP)
    assert checks.in_doubt(state) == suspect and DEFAULT not in checks.possible_repairs(state)


def test_a_kernel_is_the_last_repair_to_be_tried_although_it_disagreed_first():
    state, kernel = new_state(toy_task()), Config("kernel", {}, TRITON)
    state.resume(state.task.representative, [Trial("a", c, "wrong_result") for c in (kernel, toy_config(8))])
    first, *_, last = DefaultChecks(None, None, CHIP).possible_repairs(state)
    assert (first, last) == (toy_config(8), kernel)


def with_two_generators():
    other = replace(toy_space(), config=lambda knobs: Config(repr(knobs), knobs, "other"))
    task = replace(toy_task(), spaces={IREE: toy_space(), "other": other})
    return TaskState(
        task, {name: create_strategy("random", own, 0) for name, own in task.spaces.items()}, None
    )


@pytest.mark.parametrize(
    ("other_us", "least", "most"), [(25.0, 50, 55), (50.0, 27, 33), (100.0, 5, 9), (None, 1, 4)]
)
def test_a_generator_gets_trials_by_its_best_time_and_few_if_all_of_its_fail(other_us, least, most):
    state = with_two_generators()
    state.stats.floor_us = 90.0
    state.tell(Trial("a", DEFAULT, "ok", 100.0))
    asked = []
    for _ in range(15):
        for config in (candidate.config for candidate in state.ask(4)):
            time_us = 50.0 if config.generator == IREE else other_us
            state.tell(Trial("a", config, "ok" if time_us else "crash", time_us))
            asked.append(config.generator)
    assert len(asked) == 60 and least <= asked.count("other") <= most


@pytest.mark.parametrize(
    ("floor_us", "first"), [(10.0, ["other"] * 4), (90.0, [IREE, IREE, "other", "other"])]
)
def test_the_first_trials_go_to_new_kernels_where_the_default_is_far_from_its_floor(floor_us, first):
    state = with_two_generators()
    state.stats.floor_us = floor_us
    state.tell(Trial("a", DEFAULT, "ok", 100.0))
    state.offer(toy_space().config(toy_space().tilings[0]))
    assert [candidate.config.generator for candidate in state.ask(4)] == first


def test_a_new_generator_gets_the_first_trials_after_a_stored_search_of_irees_configs():
    state = with_two_generators()
    stored = [Trial("a", toy_space().config(tiling), "ok", 10.0) for tiling in toy_space().tilings[:8]]
    state.resume(state.task.representative, [Trial("a", DEFAULT, "ok", 100.0), *stored])
    assert [candidate.config.generator for candidate in state.ask(4)] == ["other"] * 4


def test_only_the_member_whose_default_fails_is_broken():
    sound, crashing = toy_dispatch("sound"), toy_dispatch("crashing")
    state = new_state(toy_task(sound, crashing))
    state.resume(crashing, [Trial(crashing.id, DEFAULT, "crash")])
    state.resume(sound, [Trial(sound.id, DEFAULT, "ok", 1.0)])
    assert state.broken == [crashing]


def test_every_task_tries_one_kernel_before_any_gets_more(schedule):
    kernels = replace(toy_space(), config=lambda knobs: Config(repr(knobs), knobs, TRITON))
    members = [toy_dispatch(f"layer{place}", calls=10**place) for place in range(4)]
    order = []

    def recording(dispatch, config):
        order.extend([] if config == DEFAULT else [dispatch.name])
        return toy_recording(dispatch, config)

    schedule([replace(toy_task(one), spaces={TRITON: kernels}) for one in members], recording, total=16)
    assert sorted(order[:4]) == [one.name for one in members] and order[4:7] == ["layer3"] * 3


def test_a_space_is_not_described_until_it_is_asked_for_a_candidate():
    estimated = []
    space = replace(
        toy_space(),
        default=GRID[0],
        estimate=lambda points: estimated.append(1) or toy_space().estimate(points),
    )
    strategy = create_strategy("guided", space, 0)
    strategy.tell(Trial("a", DEFAULT, "ok", 100.0))
    assert not estimated
    assert strategy.ask(1) and estimated
