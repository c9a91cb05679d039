"""What `--knob` leaves of a space, and what a run then tries."""

from dataclasses import replace

import pytest

from specmgr.core.errors import InputError
from specmgr.core.records import DEFAULT, HEURISTIC, IREE, Config, Trial
from specmgr.search import STRATEGIES, create_strategy
from specmgr.search.space import KnobFilter, key, knob_values, spelt_values
from specmgr.store import Store

from support.toys import GRID, new_state, replay_run, toy_space, toy_task, toy_time

TILINGS = [
    {"workgroup": (m, 4), "reduction": (k,), **more}
    for m in (8, 16, 32)
    for k in (1, 2)
    for more in ({"mma": "Small", "stages": 2}, {"mma": "Large"}, {})
]
SPACE = replace(
    toy_space(TILINGS),
    fine=lambda tiling: {"waves": (1, 2, 4), "stages": (0, 3) if "stages" in tiling else (2,)},
)


def points(space):
    return [point for tiling in space.tilings for point in space.variants(tiling)]


@pytest.mark.parametrize(
    ("knobs", "wanted"),
    [
        (["waves=2,4"], lambda p: p.get("waves") in (2, 4)),
        (["waves=0", "WAVES = 4"], lambda p: p.get("waves") in (None, 4)),
        (["stages=0"], lambda p: not p.get("stages")),
        (["stages=3", "waves=1"], lambda p: (p.get("stages"), p.get("waves")) == (3, 1)),
        (["mma=none,small"], lambda p: p.get("mma") != "Large"),
        (["mma=*", "workgroup=16x*,8x4"], lambda p: "mma" in p and p["workgroup"][0] < 32),
        (["absent=1"], lambda p: True),
    ],
)
def test_exactly_the_configs_with_the_values_are_left(knobs, wanted):
    narrowed, expected = KnobFilter(knobs).narrow(SPACE), list(filter(wanted, points(SPACE)))
    assert set(map(key, points(narrowed))) == set(map(key, expected))
    assert narrowed.size == len(expected) + 1
    for point in points(SPACE):
        assert (narrowed.tiling_of(point) is not None) == narrowed.allows(point) == wanted(point)


@pytest.mark.parametrize("search", STRATEGIES)
def test_no_search_leaves_the_narrowed_space_whatever_it_is_hinted(search):
    outside = {"workgroup": (32, 4), "reduction": (2,), "mma": "Large", "waves": 1}
    space = KnobFilter(["waves=2,4", "mma=Small"]).narrow(
        replace(SPACE, default=outside, default_point=outside)
    )
    strategy, tried = create_strategy(search, space, 0), []
    strategy.tell(Trial("a", DEFAULT, "ok", 100.0))
    strategy.hint(outside, same_sizes=True)
    while len(tried) < 12 and (configs := strategy.ask(3)):
        tried += configs
        for config in configs:
            strategy.tell(Trial("a", config, "ok", float(toy_time(config.knobs))))
    assert len(tried) >= 6 and all(space.allows(config.knobs) for config in tried)


def test_another_heuristic_s_config_is_tried_only_with_the_values():
    task = replace(toy_task(), spaces={IREE: KnobFilter(["waves=2"]).narrow(SPACE)})
    state = new_state(task)
    for waves in (1, 2):
        state.offer(Config(f"{waves} waves", knobs={"waves": waves, HEURISTIC: "a flag"}))
    assert [one.config.knobs["waves"] for one in state.ask(5, searching=False)] == [2]


def test_stored_trials_with_other_values_neither_win_nor_are_lost(tmp_path):
    whole = toy_task(tilings=GRID[::37])
    [first] = replay_run(tmp_path, [whole], trials=None, search="exhaustive").dispatches
    with Store(tmp_path / "trials.db") as store:
        [run] = store.runs()
        stored = [one.trial for one in store.trials(run.dispatches[0]["key"], "a")]
    kept = [trial for trial in stored if trial.config.knobs.get("reduction") == (1,)]
    narrowed = replace(whole, spaces={IREE: KnobFilter(["reduction=1"]).narrow(whole.space)})
    [second] = replay_run(tmp_path, [narrowed], trials=None, search="exhaustive").dispatches
    assert first.best_us < second.best_us == min(trial.median_us for trial in kept)
    assert second.trials == {"ok": len(kept) + 1}
    [third] = replay_run(tmp_path, [whole], trials=None, search="exhaustive").dispatches
    assert (third.best_us, third.reused) == (first.best_us, len(whole.space.tilings))


def test_every_listed_value_can_be_asked_for():
    listed = {name: spelt_values(values) for name, values in knob_values(SPACE).items()}
    assert listed["mma"] == ("none", "Large", "Small") and listed["stages"] == ("0", "2", "3")
    assert listed["workgroup"] == ("8x4", "16x4", "32x4")
    for name, values in listed.items():
        sizes = [KnobFilter([f"{name}={value}"]).narrow(SPACE).size - 1 for value in values]
        assert all(sizes) and sum(sizes) == SPACE.size - 1


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        (["waves"], "a name and its values"),
        (["=2"], "a name and its values"),
        (["waves=2,"], "a name and its values"),
        (["workgroup=[8, 4]"], "join the sizes of one tile with x"),
        (["wavs=2"], "did you mean 'waves'"),
        (["prefetch-num-stages=2"], "did you mean 'stages'"),
        (["zzz=2"], "they have mma, reduction, stages, waves, workgroup"),
        (["waves=2,3"], "waves=3: no config has that value; there are 0, 1, 2, 4"),
        (["mma=0"], "there are none, Large, Small"),
        (["mma=Large", "stages=3"], "no config has those values of mma and stages together"),
    ],
)
def test_a_knob_that_cannot_be_meant_is_refused(knobs, words):
    with pytest.raises(InputError, match=words):
        KnobFilter(knobs).check([SPACE, toy_space(GRID[:2])])
