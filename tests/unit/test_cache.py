"""Which stored trials a run reuses, and on what scale."""

import math
from dataclasses import replace

import numpy as np
import pytest

from specmgr.core.records import DEFAULT, IREE, TRITON, Config, Trial
from specmgr.measure.replay import Recorded
from specmgr.options import Options
from specmgr.search.space import Estimate
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.tuning.scheduler import Scheduler

from support.stored_runs import begin_run
from support.toys import (
    GRID,
    SIZES,
    replay_context,
    replay_run,
    toy_config,
    toy_dispatch,
    toy_recording,
    toy_space,
    toy_task,
)

CONFIG = toy_config(32)
HERE = {"specmgr": "1", "assembler": "13.0", "driver": 1, "memory_gib": 16}


@pytest.fixture
def recalled(db):
    """Store each run's trial after the default's, and give the statuses that one more run would reuse."""

    def recall(*runs, environment=HERE, default_us=100.0, **options):
        dispatch = toy_dispatch()
        with Store(db) as store:
            for trial in runs:
                log = begin_run(store, TrialCache(store, Conditions({}, HERE), Options()), [dispatch])
                log.record([Trial("a", DEFAULT, "ok", default_us, default_us=default_us), trial])
            found = TrialCache(store, Conditions({}, environment), Options(**options)).recall(
                dispatch, {IREE: toy_space()}
            )
        return [trial.status for trial in found if trial.config != DEFAULT]

    return recall


@pytest.mark.parametrize("part", HERE)
def test_a_failure_is_not_trusted_in_another_environment_though_a_time_is(recalled, part):
    other = HERE | {part: "other"}
    assert recalled(Trial("a", CONFIG, "wrong_result")) == ["wrong_result"] and not recalled(
        environment=other
    )
    assert recalled(Trial("a", CONFIG, "ok", 5.0), environment=other) == ["ok"]


def test_a_failure_that_may_be_the_machine_s_is_believed_only_the_second_time(recalled):
    killed = Trial("a", CONFIG, "compile_error", transient=True)
    assert [recalled(killed), recalled(killed)] == [[], ["compile_error"]]


def test_a_timeout_is_tried_again_under_a_usual_limit_that_is_wider(recalled):
    hung = Trial("a", CONFIG, "run_timeout", limit_s=4.0, transient=True)
    assert recalled(hung, hung, default_us=50_000.0) == recalled(run_timeout_s=4.0) == ["run_timeout"]
    assert not recalled(hung, default_us=500_000.0)


def key(db, *flags, added=()):
    with Store(db) as store:
        return TrialCache(store, Conditions({"flags": flags}), Options()).keys(toy_dispatch(flags=added))[0]


def test_flags_keep_their_order_in_a_key(db):
    assert key(db, "--x=1", "--x=2") != key(db, "--x=2", "--x=1")
    assert key(db, "--a", "1", "--b", "2") != key(db, "--a", "2", "--b", "1")


def test_variants_that_leave_a_dispatch_and_its_code_generation_alone_share_its_trials(db):
    fusion, codegen = "--iree-dispatch-creation-enable-aggressive-fusion", "--iree-opt-level=O3"
    assert (
        key(db)
        == key(db, fusion)
        == key(db, added=(fusion,))
        != key(db, codegen)
        == key(db, added=(codegen,))
    )


def test_a_better_config_wins_although_the_device_has_become_slower(tmp_path):
    poor = [tiling for tiling in GRID if tiling["reduction"] == (1,)][:3]
    first = replay_run(tmp_path, [toy_task(tilings=poor)]).dispatches[0]
    (tmp_path / "spec.mlir").unlink()

    def slower(dispatch, config):
        return Recorded([3 * toy_recording(dispatch, config).times_us[0]])

    second = replay_run(tmp_path, [toy_task(tilings=[*poor, CONFIG.knobs])], slower).dispatches[0]
    assert first.best_us < 30 and (second.reused, second.baseline_us, second.best_us) == (3, 300, 30)


def sized_task(size, best_rows):
    """Return a task whose one loop has this size, and a recording in which a tile of `best_rows` is the fastest."""
    dispatch = toy_dispatch(f"at{size}")
    dispatch = replace(dispatch, ops=(replace(dispatch.op, sizes=(size,)),))
    tried = []

    def recording(dispatch, config):
        if config == DEFAULT:
            return Recorded([100.0])
        tried.append(rows := config.knobs["workgroup"][0])
        return Recorded([10 + abs(math.log2(rows / best_rows)) + rows / 1000])

    task = toy_task(dispatch, tilings=[toy_config(rows).knobs for rows in SIZES])
    # With groups, as Triton's spaces have, a hint is dropped if its estimate is poor. Here only 1 row looks good.
    space = replace(
        task.space,
        group_of=lambda knobs: 0,
        estimate=lambda points: Estimate(np.array([one["workgroup"][0] for one in points], float), {}),
    )
    return replace(task, spaces={IREE: space}), recording, tried


@pytest.mark.parametrize(
    ("size", "fresh", "first"),
    [(128, False, [32, 16, 64, 8]), (128, True, [1, 2, 4, 8]), (4, False, [1, 2, 4, 8])],
)
def test_a_search_starts_from_the_leaders_of_the_nearest_size_if_that_is_close(tmp_path, size, fresh, first):
    for old_size, best_rows in [(64, 32), (512, 128), (4096, 128)]:
        task, recording, _ = sized_task(old_size, best_rows)
        replay_run(tmp_path, [task], recording)
        (tmp_path / "spec.mlir").unlink()
    task, recording, tried = sized_task(size, 64)
    replay_run(tmp_path, [task], recording, search="guided", trials=5, fresh=fresh)
    assert tried[:4] == first


def search_as_a_variant(db, size, best_rows, trials):
    """Search a task as `--pipeline` does one of a variant that it does not choose, whose run lists no such dispatch."""
    (task, recording, _), options = (
        sized_task(size, best_rows),
        Options(search="guided", trials=trials, fresh=True),
    )
    with Store(db) as store, replay_context(task.members, recording) as context:
        conditions = Conditions.of(
            context.target, context.chip, context.flags, context.device, options.timing
        )
        cache = TrialCache(store, conditions, options)
        scheduler = Scheduler(context.evaluator, cache, begin_run(store, cache, []), options)
        scheduler.focus([scheduler.add(task)])
        while scheduler.step():
            pass
        scheduler.finish()


def test_a_search_starts_from_a_variant_that_was_not_chosen_unless_that_was_hardly_searched(tmp_path):
    search_as_a_variant(tmp_path / "trials.db", 64, best_rows=32, trials=12)
    search_as_a_variant(tmp_path / "trials.db", 100, best_rows=32, trials=3)
    task, recording, tried = sized_task(128, 64)
    replay_run(tmp_path, [task], recording, search="guided", trials=5)
    assert tried[:4] == [32, 16, 64, 8]


def test_a_generator_that_lost_by_far_at_nearly_the_same_size_gets_few_of_the_first_trials(db):
    def first_generators(size):
        task = sized_task(size, 32)[0]
        other = replace(toy_space(), config=lambda knobs: Config(repr(knobs), knobs, TRITON))
        task, options = replace(task, spaces={IREE: toy_space(), TRITON: other}), Options()
        with Store(db) as store, replay_context(task.members) as context:
            cache = TrialCache(store, Conditions({}, HERE), options)
            log = begin_run(store, cache, task.members)
            asked = Scheduler(context.evaluator, cache, log, options).add(task).ask(12)
            times_us = {IREE: 90.0, TRITON: 30.0}
            log.record(
                [
                    Trial(one.dispatch.id, one.config, "ok", times_us[one.config.generator], default_us=100.0)
                    for one in asked
                ]
            )
        return [one.config.generator for one in asked]

    assert [first_generators(size).count(IREE) for size in (64, 128, 1 << 14)] == [6, 0, 6]
