"""The race of a task's finalists. Its times may differ from the search's, as they do on a device."""

import contextlib
import math
import threading
from dataclasses import replace

import pytest

from specmgr.core.deadline import Deadline
from specmgr.core.records import Trial
from specmgr.generators.rules import ExistingRule
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.records import Race, RaceEntry
from specmgr.measure.replay import Recorded, ReplayBuilder, ReplayRunner
from specmgr.tuning.confirm import Confirmer, finalists
from specmgr.tuning.policy import Pace

from support.toys import (
    WRONG,
    replay_context,
    searched_state,
    toy_config,
    toy_dispatch,
    toy_recording,
    toy_task,
)

BEST, SECOND, THIRD = toy_config(32), toy_config(16), toy_config(8)


def confirm(evaluator, states, rules, backend, pace, known=None, limit_s=math.inf):
    return Confirmer(evaluator, rules, backend).confirm(states, pace, Deadline(limit_s), known)


def race(state, times, existing=(), backend="cpu", most=3):
    """`times` gives what some configs now come to, as microseconds or as a `Recorded`."""

    def recording(dispatch, config):
        found = times.get((dispatch.name, config), times.get(config)) or toy_recording(dispatch, config)
        return found if isinstance(found, Recorded) else Recorded([found])

    task = state.task
    rules = {
        m.id: ExistingRule(("old.mlir", "old"), task.candidate(m, c)) for c in existing for m in task.members
    }
    with replay_context(task.members, recording) as context:
        return confirm(context.evaluator, [state], rules, backend, Pace(most)).get(task)


@pytest.fixture
def state():
    return searched_state(toy_task(), BEST, SECOND, THIRD)


def test_the_finalists_are_those_within_the_device_s_noise_of_the_best(state):
    assert [finalists(state, [state], backend, 3) for backend in ("hip", "cpu")] == [[BEST], [BEST, SECOND]]
    heavy = searched_state(toy_task(toy_dispatch("heavy", calls=100)), BEST)
    assert finalists(state, [state, heavy], "cpu", 3) == [BEST]


def test_the_race_decides_and_not_the_search(state):
    found = race(state, {BEST: 30})
    assert (found.winner.config, found.winner.times_us, found.default.times_us) == (
        SECOND,
        {"a": pytest.approx(11)},
        {"a": 100},
    )


def test_a_gain_within_the_margin_is_no_win(state):
    assert race(state, {BEST: 99.5, SECOND: 120}).winner is None


def test_the_next_fastest_are_raced_when_all_finalists_fail(state):
    found = race(state, {BEST: WRONG, SECOND: WRONG}, most=1)
    assert found.winner.config == THIRD and [trial.config for trial in found.failures] == [BEST, SECOND]
    assert state.own_trials[BEST].status == "wrong_result" and state.leaders() == [(12, THIRD)]


def test_a_winner_must_be_right_and_faster_across_all_members():
    task = toy_task(toy_dispatch("often", calls=3), toy_dispatch("seldom"))
    assert race(searched_state(task, BEST, SECOND), {("seldom", BEST): 20}).winner.config == SECOND
    found = race(searched_state(task, BEST, SECOND), {("seldom", BEST): WRONG})
    assert found.winner.config == SECOND and [trial.dispatch for trial in found.failures] == ["seldom"]


@pytest.mark.parametrize(("weights", "winner"), [((0.9, 0.1), BEST), ((0.1, 0.9), SECOND)])
def test_the_launches_weights_decide_between_configs_that_suit_different_sizes(weights, winner):
    state = searched_state(toy_task(toy_dispatch(weights=weights)), BEST, SECOND)
    found = race(state, {BEST: Recorded([10, 50]), SECOND: Recorded([50, 10])})
    assert found.winner.config == winner and found.winner.times_us["a"] == pytest.approx(14)


@pytest.mark.parametrize(
    ("old_us", "winner", "beaten"),
    [(10, None, False), (50, BEST, False), (200, BEST, True), (WRONG, BEST, True)],
)
def test_a_winner_must_also_beat_the_existing_rule(state, old_us, winner, beaten):
    old = toy_config(1)
    found = race(state, {old: old_us}, existing=[old])
    assert (found.winner and found.winner.config, found.default_beats_existing) == (winner, beaten)


def test_a_task_with_no_finalist_and_no_rule_is_not_raced():
    assert race(searched_state(toy_task()), {}) is None


class Stalling(ReplayRunner):
    """Stalls each challenger in the first `stalls[n]` rounds of its nth race."""

    def __init__(self, stalls):
        super().__init__()
        self.stalls, self.races = stalls, 0

    def race(self, *arguments):
        default, *others = super().race(*arguments).entries
        count, self.races = self.stalls[self.races], self.races + 1
        stalled = (RaceEntry([[500.0]] * count + entry.rounds[count:]) for entry in others)
        return Race((default, *stalled))


@pytest.mark.parametrize(
    ("stalls", "races", "winner", "unsettled"),
    [([0], 1, BEST, None), ([1, 0], 2, BEST, None), ([4] * 4 + [0], 5, BEST, None), ([4] * 12, 12, None, 10)],
)
def test_a_race_goes_on_while_noise_hides_a_large_gain(state, stalls, races, winner, unsettled):
    runner = Stalling(stalls)
    with contextlib.closing(Evaluator([ReplayBuilder(toy_recording)], [runner])) as evaluator:
        [found] = confirm(evaluator, [state], {}, "hip", Pace(1)).values()
    assert (runner.races, found.winner and found.winner.config, found.unsettled) == (races, winner, unsettled)


def test_when_time_runs_out_the_tasks_that_gain_most_have_been_raced():
    states = [
        searched_state(toy_task(toy_dispatch(name, calls)), BEST) for name, calls in (("a", 1), ("b", 5))
    ]
    with replay_context([state.task.representative for state in states]) as context:
        assert list(confirm(context.evaluator, states, {}, "hip", Pace(), limit_s=0)) == [states[1].task]


class CountingRunner(ReplayRunner):
    """Notes each race's share. Its first race gives the default a slow and a fast round too many, if it is `noisy`."""

    def __init__(self, noisy=False):
        super().__init__()
        self.shares, self._noisy = [], noisy

    def race(self, dispatch, launch, artifacts, drift, share=1.0):
        self.shares.append(share)
        found = super().race(dispatch, launch, artifacts, drift, share)
        if self._noisy and len(self.shares) == 1:
            default, *others = found.entries
            return Race((RaceEntry([[1.0], *default.rounds[1:]]), *others))
        return found


def evaluator_with(runner, recording=toy_recording, **settings):
    return contextlib.closing(Evaluator([ReplayBuilder(recording)], [runner], **settings))


@pytest.mark.parametrize(("noisy", "shares"), [(False, [0.25]), (True, [0.25, 0.25])])
def test_a_gpu_gets_a_short_race_and_more_only_for_a_close_call(state, noisy, shares):
    def recording(dispatch, config):
        return Recorded([96.0]) if config == BEST else toy_recording(dispatch, config)

    with evaluator_with(runner := CountingRunner(noisy), recording) as evaluator:
        assert confirm(evaluator, [state], {}, "cuda", Pace())[state.task].winner.config == BEST
    assert runner.shares == shares


def test_a_task_that_was_raced_during_the_search_is_not_raced_again(state):
    with evaluator_with(runner := CountingRunner()) as evaluator:
        (early := Confirmer(evaluator, {}, "cuda")).race_early([state], [state], Deadline())
        found = confirm(evaluator, [state], {}, "cuda", Pace(), early.early_results())
    assert found[state.task].winner.config == BEST and len(runner.shares) == 1


def test_an_early_race_lapses_once_a_faster_config_turns_up():
    state = searched_state(toy_task(), THIRD)
    with evaluator_with(ReplayRunner()) as evaluator:
        (early := Confirmer(evaluator, {}, "cuda")).race_early([state], [state], Deadline())
        assert early.early_results()[state.task].winner.config == THIRD
        state.tell(Trial("a", BEST, "ok", 5.0, default_us=100))
        assert early.early_results() == {}
        early.race_early([state], [state], Deadline())
        assert early.early_results()[state.task].winner.config == BEST


def test_an_early_race_that_holds_is_not_repeated_and_the_smallest_task_goes_first(state):
    heavy = searched_state(toy_task(toy_dispatch("heavy", calls=100)), BEST)
    with evaluator_with(runner := CountingRunner()) as evaluator:
        early, raced = Confirmer(evaluator, {}, "cuda"), []
        for _ in range(3):
            early.race_early([heavy, state], [heavy, state], Deadline())
            raced.append(list(early.early_results()))
    assert raced == [[state.task], *[[state.task, heavy.task]] * 2] and len(runner.shares) == 2


def test_an_early_race_that_noise_left_open_is_run_again(state):
    with evaluator_with(ReplayRunner()) as evaluator:
        won = confirm(evaluator, [state], {}, "cuda", Pace())[state.task]
        known = {state.task: replace(won, winner=None, unsettled=2.0)}
        assert confirm(evaluator, [state], {}, "cuda", Pace(), known)[state.task].winner.config == BEST


def test_a_finalist_that_fails_an_early_race_gets_no_second_chance(state):
    faults = iter([WRONG])

    def recording(dispatch, config):
        return (config == BEST and next(faults, None)) or toy_recording(dispatch, config)

    with evaluator_with(ReplayRunner(), recording) as evaluator:
        (early := Confirmer(evaluator, {}, "cuda")).race_early([state], [state], Deadline())
        found = confirm(evaluator, [state], {}, "cuda", Pace(), early.early_results())[state.task]
    assert found.winner.config == SECOND and [trial.config for trial in found.failures] == [BEST]


def test_the_end_of_the_search_spares_the_builds_of_a_race(state):
    building, cancelled = threading.Event(), threading.Event()

    def recording(dispatch, config):
        building.set()
        cancelled.wait()
        return toy_recording(dispatch, config)

    with evaluator_with(ReplayRunner(), recording) as evaluator:
        (early := Confirmer(evaluator, {}, "cuda")).race_early([state], [state], Deadline())
        building.wait()
        assert early.early_results(wait_s=0) == {}
        evaluator.cancel()
        cancelled.set()
        assert early.early_results(wait_s=60)[state.task].winner.config == BEST


def test_there_is_no_early_race_where_timing_pauses_the_compilers(state):
    with evaluator_with(ReplayRunner(), on_cpu=True) as evaluator:
        (early := Confirmer(evaluator, {}, "cpu")).race_early([state], [state], Deadline())
        assert not early.has_raced(state)
