import functools

import numpy as np
import pytest

from specmgr.core.records import Trial
from specmgr.measure.replay import read_recorded_space, recorded_space
from specmgr.options import Options
from specmgr.search import create_strategy
from specmgr.search.cost_model.pretrained import (
    WEIGHTS,
    DescribedFeatures,
    Experience,
    PretrainedModel,
    load_network,
)
from specmgr.search.guided import Guided, PretrainedGuided
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.tuning.scheduler import Scheduler

from support import kernels
from support.kernels import KERNELS
from support.models import compiler, matmul, tasks
from support.paths import ROOT
from support.stored_runs import begin_run


@functools.cache
def task_of(m, n, k, target="sm_80"):
    [task] = tasks(matmul(m, n, k), target)
    return task


def predicted(space, experience=None):
    features = DescribedFeatures(space)
    rows, model = features.of_outsiders(space.tilings), PretrainedModel(features, experience)
    model.update(rows[:0], np.zeros(0))
    return model.predict(rows).slowdown


def distributes(knobs):
    return knobs["pipeline"] == "VectorDistribute"


def odd_device_trials(task):
    """Make up the trials of a device on which VectorDistribute takes twice as long as the network expects."""
    space = task.space
    slowdowns = predicted(space)
    return [
        Trial(
            task.representative.id, space.config(tiling), "ok", 2 ** slowdowns[i] * (1 + distributes(tiling))
        )
        for i in np.argsort(slowdowns)[:64]
        for tiling in [space.tilings[i]]
    ]


def stored_experience(cache, dispatches, chip):
    (scheduler := Scheduler(None, cache, None, Options())).learn_from_store(dispatches, chip)
    return scheduler.experience


def handicap(space, experience):
    change = predicted(space, experience) - predicted(space)
    chosen = np.array(list(map(distributes, space.tilings)))
    return change[chosen].mean() - change[~chosen].mean()


def test_the_weights_are_small_and_match_the_descriptors():
    space = task_of(512, 512, 512).space
    assert WEIGHTS.stat().st_size < 200_000
    assert space.describe(space.tilings[:2]).keys() <= set(load_network().names)


@pytest.mark.parametrize(("target", "pretrained"), [("sm_80", True), ("gfx942", False), ("cpu", False)])
def test_only_nvidia_s_searches_learn_from_the_descriptors(target, pretrained):
    strategy = create_strategy("guided", task_of(64, 64, 64, target).space, 0)
    assert isinstance(strategy, PretrainedGuided) == pretrained


@pytest.mark.parametrize(
    ("name", "target", "pretrained"),
    [("nhwc", "gfx942", True), ("f16", "gfx942", False), ("nhwc", "gfx1100", False)],
)
def test_on_cdna_it_orders_the_first_trials_of_a_convolution_but_not_of_a_matmul(name, target, pretrained):
    space = kernels.task_of(name, target).space
    ours, plain = (strategy.ask(8) for strategy in (create_strategy("guided", space, 0), Guided(space, 0)))
    assert (ours != plain) == pretrained


def test_it_ranks_a_space_that_it_has_not_seen_better_than_the_estimate():
    name = "mm_1024x1024x1024_f32"
    header, results = read_recorded_space(ROOT / f"benchmarks/spaces/{name}.jsonl.gz")
    [task] = tasks((ROOT / f"benchmarks/kernels/{name}.mlir").read_text(), header["target"])
    space = recorded_space(task.space, results)
    times_us = np.array([min(results[space.config(t)].times_us, default=np.inf) for t in space.tilings])
    ours, estimated = (
        times_us[np.argsort(scores)[:8]].min()
        for scores in (predicted(space), space.estimate(space.tilings).cost)
    )
    assert ours < 1.02 * times_us.min() < estimated


def test_a_fine_knob_changes_a_row_as_it_changes_the_config():
    space = task_of(512, 512, 512).space
    features = DescribedFeatures(space)
    assert len(features.offered) >= 4
    for (name, value), offered in features.offered.items():
        index = offered.argmax()
        row = features.with_settings(np.array([index]), frozenset([(name, value)]))
        assert (row == features.of_outsiders([{**space.tilings[index], name: value}])).all()
        assert (row != features.of_outsiders([space.tilings[index]])).any()


def test_it_learns_from_its_own_trials_and_from_another_dispatch_s():
    task, experience = task_of(512, 512, 512), Experience()
    strategy = PretrainedGuided(task.space, 0, experience)
    for trial in (trials := odd_device_trials(task)):
        strategy.tell(trial)
    assert sum(distributes(trial.config.knobs) for trial in trials) > 8
    assert not any(distributes(config.knobs) for config in strategy.ask(7))
    assert handicap(task_of(1024, 256, 512).space, experience) > 0.05


def test_it_learns_from_the_store_unless_the_run_is_fresh(tmp_path):
    old, new, chip = task_of(512, 512, 512), task_of(1024, 256, 512), compiler("sm_80")[1]
    with Store(tmp_path / "db") as store:
        cache = TrialCache(store, Conditions(), Options())
        begin_run(store, cache, old.members).record(odd_device_trials(old))
        fresh = TrialCache(store, Conditions(), Options(fresh=True))
        assert handicap(new.space, stored_experience(cache, new.members, chip)) > 0.05
        assert handicap(new.space, stored_experience(fresh, new.members, chip)) == 0


@pytest.mark.parametrize("name", ["f16", "rows"])
def test_the_default_is_known_as_a_point_of_its_space(name):
    space = kernels.task_of(name, "sm_80").space
    assert space.tiling_of(space.default_point) is not None


def test_a_direct_convolution_that_leads_has_its_fine_knobs_varied():
    space = kernels.task_of("nhwc", "sm_80").space
    strategy, direct = PretrainedGuided(space, 0), next(t for t in space.tilings if "igemm" not in t)
    for config in strategy.ask(8):
        strategy.tell(Trial("", config, "ok", 100.0))
    strategy.tell(Trial("", space.config(direct), "ok", 10.0))
    assert any(c.knobs != direct and space.tiling_of(c.knobs) == direct for c in strategy.ask(32))


def test_a_search_in_which_every_trial_fails_goes_on():
    strategy = PretrainedGuided(task_of(512, 512, 512).space, 0)
    for _ in range(3):
        batch = strategy.ask(8)
        assert len(batch) == 8
        for config in batch:
            strategy.tell(Trial("", config, "compile_error"))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_every_kind_of_dispatch_gets_finite_predictions(name):
    assert np.isfinite(predicted(kernels.task_of(name, "sm_80").space)).all()
