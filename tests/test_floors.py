"""Floors, what they do to the search, and what a run says of a dispatch that stays far off."""

import models
import pytest
import special_models as special
from models import compiled, matmul, read
from spec_kit import compiler
from test_search import standing

from specmgr.dispatch.probes import make_probes
from specmgr.records import DEFAULT, Candidate, Resources, Work
from specmgr.store import Store
from specmgr.tuning.floors import Peaks, read_peaks
from specmgr.tuning.opinions import OPINION, Opinions

PEAKS = Peaks(latency_us=2, bytes_per_us=1000, ops_per_us=50, matmul_flops_per_us={"f16": 10_000})


@pytest.mark.parametrize(
    ("text", "work"),
    [
        (matmul(64, 32, 16), Work(2 * (64 * 16 + 16 * 32) + 4 * 64 * 32, {"f16": 2 * 64 * 32 * 16}, 0)),
        (models.elementwise("8x16xf32", ("mulf", "addf")), Work(2 * 4 * 128, {}, 2 * 128)),
    ],
    ids=["matmul", "elementwise"],
)
def test_work_is_counted(text, work):
    assert read(text).dispatches[0].work == work


@pytest.mark.parametrize(
    ("work", "floor_us"),
    [
        (Work(8000, {"f16": 10_000}), 10),
        (Work(1000, {"f16": 50_000}), 7),
        (Work(1000, {"f32": 1000}), 12),  # There is no instruction for it, so it takes multiply-adds.
        (Work(1000, {"i8": 50_000}), 7),
        (Work(1000, {}, 500), 12),
    ],
)
def test_a_floor_is_set_by_whatever_takes_longest(work, floor_us):
    assert PEAKS.floor_us(work) == pytest.approx(floor_us)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "instruction"), [("gfx942", True), ("sm_80", True), ("cpu", False)])
def test_probes_compile_and_their_times_give_the_peaks(target, instruction):
    worker, chip = compiler(target)
    probes = worker.call(make_probes, chip, ["f16"])
    assert ("f16" in probes) == instruction
    assert all(compiled(Candidate(probe, DEFAULT), target).code for probe in probes.values())
    times_us = {probe.name: 5.0 if name == "latency" else 105.0 for name, probe in probes.items()}
    peaks = read_peaks(probes, times_us)
    assert [peaks.floor_us(p.work) for p in probes.values()] == pytest.approx(list(times_us.values()))
    del times_us[probes["bandwidth"].name]
    assert read_peaks(probes, times_us) is None


def with_floor(best_us, floor_us, dry_trials):
    found = standing(best_us, dry_trials)
    found.floor_us = floor_us
    return found


def test_trials_go_by_the_distance_from_the_floor():
    assert with_floor(300, 20, 0).promise > with_floor(1000, 900, 0).promise


def test_a_dispatch_that_is_far_off_is_never_given_up_and_costs_the_others_nothing():
    cliff, other = with_floor(100_000, 10, 5000), with_floor(100, 50, 100)
    assert not cliff.is_spent([cliff, other]) and not other.is_spent([cliff, other])
    assert other.promise > cliff.promise
    cliff.floor_us = 50_000
    assert cliff.is_spent([cliff, other]) and other.is_spent([cliff, other])


def test_a_dispatch_that_cannot_be_tuned_is_timed_and_warned_of(run_tune):
    text = special.sort(1, 32768) + models.elementwise(name="scale")
    result = run_tune(text, "cpu", trials=2)
    [sort] = [d for d in result.dispatches if "sort" in d.name]
    assert sort.outcome == "skipped" and 0 < sort.floor_us < sort.baseline_us
    [warning] = [warning for warning in result.warnings if sort.name in warning]
    assert "% of the model's time" in warning and "each row of iree_linalg_ext.sort on one thread" in warning


def test_a_spill_counts_from_the_default_s():
    default = Resources(spill_bytes=1000)
    assert [Resources(spill_bytes=n).spills_beyond(default, 128) for n in (1128, 1132)] == [False, True]


def test_a_way_in_which_most_candidates_fail_is_the_reason(hip, run_tune):
    hip.set(only="main", kernels="-256,fault")
    [dispatch] = run_tune(matmul(512, 512, 256), trials=8).dispatches
    assert dispatch.outcome == "kept_default"
    assert dispatch.reason.startswith(f"{dispatch.trials['crash']} of 7 candidates ended in crash")


def test_the_compiler_s_other_opinions_are_rules_that_need_no_flag():
    [group] = models.groups(matmul(512, 512, 256))
    worker, chip = compiler()
    found = []
    with Opinions([group.lead], chip, worker.call(_flags)) as opinions:
        while not opinions.is_done:
            found += opinions.take()
    [(name, config)] = found
    assert (name, config.knobs["pipeline"]) == (group.lead.name, "VectorDistribute")
    assert "TileAndFuse" in group.lead.default.text
    assert compiled(group.candidate(group.lead, config)).code


def _flags(iree):
    return iree.flags


def test_an_opinion_is_tried_stored_and_reused(hip, run_tune, tmp_path):
    first = run_tune(matmul(512, 512, 256), trials=4)
    with Store(tmp_path / "trials.db") as store:
        [listed] = store.runs()[-1].dispatches
        trials = [stored.trial for stored in store.trials(listed["key"], "")]
    assert [t.status for t in trials if OPINION in t.config.knobs] == ["ok"]
    again = run_tune(matmul(512, 512, 256), trials=4)
    assert again.dispatches[0].reused == sum(first.dispatches[0].trials.values()) == 4
