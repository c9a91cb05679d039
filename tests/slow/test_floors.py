import pytest

from specmgr.core.records import DEFAULT, HEURISTIC
from specmgr.generators.iree.heuristics import ask_heuristics
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Target
from specmgr.model.extract import make_probes
from specmgr.search.cost_model.roofline import read_peaks
from specmgr.store import Store

from support import models
from support import special_models as special
from support.models import compiled, matmul
from support.spec_kit import compiler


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


def test_a_dispatch_that_cannot_be_tuned_is_timed_and_warned_of(run_tune):
    text = special.sort(1, 32768) + models.elementwise(name="scale")
    result = run_tune(text, "cpu", trials=2)
    [sort] = [d for d in result.dispatches if "sort" in d.name]
    assert sort.outcome == "skipped" and 0 < sort.floor_us < sort.baseline_us
    [warning] = [warning for warning in result.warnings if sort.name in warning]
    assert "% of the kernels' time" in warning and "each row of iree_linalg_ext.sort on one thread" in warning


def test_a_way_in_which_most_candidates_fail_is_the_reason(hip, run_tune):
    hip.set(only="main", kernels="-256,fault")
    [dispatch] = run_tune(matmul(512, 512, 256), trials=8).dispatches
    assert dispatch.outcome == "kept_default"
    assert dispatch.reason.startswith(f"{dispatch.trials['crash']} of 7 candidates crashed")


def test_the_configs_of_other_heuristics_are_rules_that_need_no_flag():
    [task] = models.tasks(matmul(512, 512, 256))
    with ask_heuristics([task.representative], compiler()[1], Target.parse("gfx942").flags) as answers:
        [(dispatch, config)] = [pair for answer in answers for pair in answer.result()]
    assert (dispatch.id, config.knobs["pipeline"]) == (task.representative.id, "VectorDistribute")
    assert "TileAndFuse" in task.representative.default.text
    assert compiled(task.candidate(task.representative, config)).code


def test_a_heuristic_s_config_is_tried_stored_and_reused(hip, run_tune, tmp_path):
    first = run_tune(matmul(512, 512, 256), trials=4)
    with Store(tmp_path / "trials.db") as store:
        [listed] = store.runs()[-1].dispatches
        trials = [stored.trial for stored in store.trials(listed["key"], "")]
    assert [t.status for t in trials if HEURISTIC in t.config.knobs] == ["ok"]
    again = run_tune(matmul(512, 512, 256), trials=4)
    assert again.dispatches[0].reused + 1 == sum(first.dispatches[0].trials.values()) == 4
