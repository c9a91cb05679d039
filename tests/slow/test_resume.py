import os

import pytest

from specmgr.api import Timing
from specmgr.measure.builder import LocalBuilder

from support.runs import KERNEL


def test_a_second_run_compiles_no_loser_again_and_races_afresh(hip, run_tune, monkeypatch):
    first = run_tune(KERNEL, trials=8)
    hip.set(devices="gfx942,Double,2")
    built, build = [], LocalBuilder.build
    monkeypatch.setattr(LocalBuilder, "build", lambda self, *job: built.append(job) or build(self, *job))
    [again] = run_tune(KERNEL.replace("@main", "@renamed"), name="other.mlir", trials=8).dispatches
    assert again.reused == 7 and again.best_us == pytest.approx(2 * first.dispatches[0].best_us)
    finals = [final for candidate, final in built if "probe" not in candidate.dispatch.name]
    assert 2 <= len(finals) <= 5 and all(finals)


def test_a_search_that_stopped_by_itself_stays_finished(hip, run_tune, policy):
    policy(longest_patience=4, shortest_patience=4)
    first, second = (run_tune(KERNEL, search="guided", trials=None).dispatches[0] for _ in range(2))
    assert second.reused + 1 == sum(second.trials.values()) == sum(first.trials.values()) < 30


def test_nothing_is_reused_that_could_have_turned_out_otherwise(hip, run_tune):
    def reused(text=KERNEL, **options):
        return run_tune(text, trials=2, output=os.devnull, **options).dispatches[0].reused

    assert [reused(), reused(), reused(fresh=True)] == [0, 1, 0]
    assert reused(timing=Timing(flush="l2")) == reused(compiler_flags=["--iree-rocm-waves-per-eu=2"]) == 0
    hip.set(devices="gfx942,Another Product,1")
    assert reused() == 0


def test_a_trial_that_ran_into_a_limit_is_tried_again_under_a_wider_one(hip, run_tune):
    hip.set(kernels="-256,hang")
    first = run_tune(KERNEL, trials=3, run_timeout_s=0.5).dispatches[0]
    hip.set(kernels="")
    again = run_tune(KERNEL, trials=3).dispatches[0]
    assert first.trials["run_timeout"] == 2 - again.reused > 0 and "run_timeout" not in again.trials
