import json
import re

import pytest

from specmgr.api import ModelOptions, Timing, bench

from support.models import elementwise, write
from support.runs import KERNEL, spec_with

QUICK = ModelOptions(target="gfx942", jobs=1, timing=Timing(warmup_ms=1, rep_ms=10))


@pytest.fixture
def specs(tmp_path):
    return [write(tmp_path, spec_with(KERNEL, count), f"[b]{count}.mlir") for count in (64, 256, 1024)]


def test_each_dispatch_has_its_share_its_rate_and_a_verdict_for_each_spec(hip, tmp_path, specs):
    model = write(tmp_path, elementwise(name="scale") + KERNEL)
    result = bench(model, specs, QUICK, dispatches=True)
    matmuls, streams = result.results[:4], result.results[4:]
    assert [found.verdict for found in matmuls] == [None, "faster", "same", "slower"]
    assert matmuls[1].interval == pytest.approx((84 / 36, 84 / 36))
    assert matmuls[0].tflops == pytest.approx(2 * 512 * 512 * 256 / 84e6)
    assert streams[0].gb_per_s == pytest.approx(2 * 4 * 256 * 256 / streams[0].median_us / 1000)
    assert matmuls[0].share == pytest.approx(84 / (84 + streams[0].median_us))
    assert [found.verdict for found in streams[1:]] == ["same"] * 3
    assert 0 < matmuls[0].floor_us <= 84 and re.search(r"model\.mlir:\d+$", matmuls[0].source)
    untuned, *others = result.totals
    assert [total.spec for total in others] == list(map(str, specs))
    assert untuned.kernel_us == pytest.approx(84 + streams[0].median_us)
    assert untuned.outside_kernels == pytest.approx(max(1 - untuned.kernel_us / untuned.model_us, 0))


def test_a_spec_with_other_outputs_is_not_timed_and_fails_the_run(hip, cli, tmp_path, specs):
    hip.set(kernels="64,wrong;1024,model-slow")
    arguments = ["--spec", specs[0].name, "--spec", specs[2].name, "--rep", 10]
    done = cli("bench", write(tmp_path, KERNEL), *arguments, "--json", status=1)
    baseline, wrong, slow = json.loads(done.stdout)["results"]
    assert (
        baseline["name"] == "baseline" and baseline["p20_us"] <= baseline["median_us"] <= baseline["p80_us"]
    )
    assert (wrong["median_us"], wrong["samples"], slow["verdict"]) == (None, 0, "slower")
    assert "[b]64.mlir: its outputs differ in result 0 of @main" in done.stderr


def test_a_crash_in_the_race_is_blamed_on_the_spec_that_caused_it(hip, tmp_path, specs):
    hip.set(kernels="64,late-fault")
    _, crashing, last = bench(write(tmp_path, KERNEL), [specs[0], specs[2]], QUICK).results
    assert "failed to run" in crashing.problem and last.problem is None and last.median_us


def test_drift_gets_a_warning_and_the_table_fits_a_terminal(hip, cli, tmp_path, specs, monkeypatch):
    hip.set(drift=1e-3)
    monkeypatch.setenv("COLUMNS", "80")
    done = cli("bench", write(tmp_path, KERNEL), "--spec", specs[0].name, "--dispatches", "--rep", 10, "-j1")
    assert re.search(r"warning: the baseline of main\w+ drifted by \+", done.stderr)
    assert "[b]64.mlir" in done.stdout and "TFLOP/s" in done.stdout and "faster" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80 and "…" not in done.stdout


def test_the_cpu_times_a_whole_model_and_notices_a_spec_that_does_nothing(tmp_path, specs):
    result = bench(write(tmp_path, elementwise()), specs[:1], ModelOptions(timing=QUICK.timing))
    assert result.target == "cpu" and all(found.samples >= 9 for found in result.results)
    assert any("configures no dispatch" in warning for warning in result.warnings)
