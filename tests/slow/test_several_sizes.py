"""Whole runs with `--at`. On the HIP double, a workgroup is fastest with as many threads as the matmul has rows."""

import contextlib
import shlex
import sqlite3
from pathlib import Path

import pytest

from specmgr.api import ModelOptions, Timing, bench, check, materialize
from specmgr.iree.flags import range_spec_in
from specmgr.specs.build import Build
from specmgr.specs.spec import Stage

from support.models import matmul, write
from support.runs import SLOW_DEFAULT, stock, threads

MODEL = matmul("?", 512, 256)
PLAIN = ["--iree-rocm-specialize-dispatches=false"]
SIZES = ["128x256", "512x256"]
BRIEF = Timing(warmup_ms=1, rep_ms=10)


@pytest.fixture(autouse=True)
def no_other_options(only_options):
    only_options()


def test_sizes_that_want_different_configs_get_a_kernel_each(hip, run_tune, tmp_path):
    hip.set(rows=1)
    options = {"sizes": SIZES, "compiler_flags": PLAIN, "knobs": ["threads=128,512"], "jobs": 2}
    result = run_tune(MODEL, pipeline=True, **options)
    # The last kernel keeps the default, for the sizes at which those configs lose.
    assert {(d.at, threads(d.config)) for d in result.dispatches[:-1]} == {
        (("128x256xf16",), 128),
        (("512x256xf16",), 512),
    }
    assert [(size.at, size.verdict) for size in result.sizes] == [(f"{s}xf16", "faster") for s in SIZES]
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as db:
        stored = db.execute("SELECT shapes ->> '$.main[0][0]', weight, tuned_us FROM sizes").fetchall()
    assert stored == [(128, 0.5, result.sizes[0].tuned_us), (512, 0.5, result.sizes[1].tuned_us)]
    assert range_spec_in(result.pipeline.flags) == str(tmp_path / "spec.ranges.mlir")
    assert "would lose at some size" in result.pipeline.options[-1].reason
    assert {variant.launches for variant in result.pipeline.tried} == {1}

    model, flags = tmp_path / "model.mlir", Path(result.pipeline.file)
    stock(*shlex.split(result.command)[:-1], tmp_path / "stock.vmfb")
    assert [one.chosen_by for one in materialize(model, [flags]).choices] == ["rule", "rule", "heuristics"]
    assert check([flags], model=model).findings == ()
    settings = ModelOptions(sizes=SIZES, timing=BRIEF, compiler_flags=[f"@{flags}"])
    tuned = [found for found in bench(model, (), settings, dispatches=True).results if found.spec]
    assert [(found.at, round(found.median_us)) for found in tuned] == [
        ("128x256xf16", 20),
        ("512x256xf16", 20),
    ]

    files = {path: path.read_bytes() for path in tmp_path.glob("spec.*")}
    run_tune(MODEL, pipeline=True, **options)
    assert {path: path.read_bytes() for path in tmp_path.glob("spec.*")} == files

    # A build with no ranges takes its place, and the old one is kept with its ranges.
    hip.set(us=100)
    run_tune(matmul(64, 64, 64), pipeline=True, compiler_flags=[], jobs=2)
    kept = Build.load(tmp_path / "spec.old/1/spec.flags").specs[Stage.RANGES]
    assert kept.read() == files[tmp_path / "spec.ranges.mlir"]
    assert not (tmp_path / "spec.ranges.mlir").exists()


def test_sizes_that_want_one_config_share_a_kernel(hip, run_tune, tmp_path):
    hip.set(kernels="-128,slow")
    result = run_tune(MODEL, pipeline=True, sizes=SIZES, compiler_flags=PLAIN, knobs=["threads=128"], jobs=2)
    [dispatch] = result.dispatches
    assert (dispatch.outcome, len(dispatch.at)) == ("improved", 2)
    assert not range_spec_in(result.pipeline.flags) and not (tmp_path / "spec.ranges.mlir").exists()
    assert ("kernel-for-each-size",) in [variant.options for variant in result.pipeline.tried]


def test_without_pipeline_no_rule_is_written_that_loses_at_a_size(hip, run_tune):
    hip.set(rows=1)
    result = run_tune(MODEL, sizes=SIZES, compiler_flags=PLAIN, knobs=["threads=512"])
    [dispatch] = result.dispatches
    assert result.spec is None and dispatch.trials["regresses"] and "at 128x256xf16" in dispatch.reason


def test_on_the_cpu_a_kernel_for_each_size_gives_right_results_inside_and_outside_the_ranges(
    run_tune, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("specmgr.tuning.pipeline.specialize.merged_groups", lambda groups, *_: groups)
    monkeypatch.setattr("specmgr.tuning.pipeline.whole_models.WholeModels.is_slower", lambda *_: False)
    monkeypatch.setattr("specmgr.tuning.validate.Validator._judge", lambda *_: None)
    options = {"sizes": ["1x32", "8192x32:0.1"], "compiler_flags": SLOW_DEFAULT, "trials": 4, "jobs": 2}
    result = run_tune(matmul("?", 64, 32, "f32"), "cpu", pipeline=True, **options)
    assert [dispatch.at for dispatch in result.dispatches] == [("1x32xf32",), ("8192x32xf32",)]
    assert "improved" in {dispatch.outcome for dispatch in result.dispatches}
    stock(*shlex.split(result.command)[:-1], tmp_path / "stock.vmfb")
    for rows in (1, 7, 37, 1001, 8192, 8209):
        values = [f"--input={rows}x32xf32=1", "--input=32x64xf32=0.5", f"--expected_output={rows}x64xf32=16"]
        assert "SUCCESS" in stock("iree-run-module", f"--module={tmp_path / 'stock.vmfb'}", *values)


def test_bench_has_rows_for_each_of_a_project_s_sizes(cli, tmp_path):
    write(tmp_path, matmul("?", 64, 32, "f32"))
    project = '[models.rows]\nfile = "model.mlir"\ntargets = ["cpu"]\nsizes = ["1x32", "512x32:0.1"]\n'
    write(tmp_path, project, "specmgr.toml")
    table = cli("bench", "rows", "--rep", "10").stdout
    assert all(row in table for row in ("weighted mean", "1x32xf32", "512x32xf32"))


def test_a_promise_of_a_multiple_gives_a_dynamic_reduction_matrix_instructions(
    hip, run_tune, policy, tmp_path
):
    hip.set(kernels="-128,slow")
    policy(size_slack={"hip": 0.5})  # The double's times ignore instructions.
    options = {"sizes": ["256x512,512x256"], "compiler_flags": PLAIN, "jobs": 2}
    model = matmul(256, 256, "?")
    assert "mma_kind" not in run_tune(model, dry_run=True, **options).dispatches[0].knobs
    knobs = ["threads=128"]
    result = run_tune(model, pipeline=True, knobs=knobs, **options)
    aligned, rest = result.dispatches
    assert aligned.outcome == "improved" and rest.reason == "none of the sizes selects this kernel"
    choices = materialize(tmp_path / "model.mlir", [result.pipeline.file]).choices
    assert [choice.chosen_by for choice in choices] == ["rule", "heuristics"]
    flags = [*PLAIN, *result.pipeline.flags]
    specialized = run_tune(model, dry_run=True, **options | {"compiler_flags": flags})
    assert "MFMA_F32_16x16x16_F16" in specialized.dispatches[0].knobs["mma_kind"]


def test_an_old_spec_that_loses_at_a_new_size_gives_way_to_one_that_is_slower_on_the_mean(
    hip, run_tune, monkeypatch
):
    monkeypatch.setattr("specmgr.measure.other_sizes.untuned_sizes", lambda _: [])
    hip.set(rows=1)
    run_tune(MODEL, sizes=["1024x256"], compiler_flags=PLAIN, knobs=["threads=1024"])
    result = run_tune(MODEL, sizes=["1024x256:9", "192x256"], compiler_flags=PLAIN, knobs=["threads=512"])
    assert result.spec and threads(result.dispatches[0].config) == 512
    assert "slower" not in {size.verdict for size in result.sizes}


def test_with_one_size_a_config_that_loses_at_smaller_ones_gets_no_rule(hip, run_tune):
    hip.set(rows=1)
    result = run_tune(MODEL, sizes=["512x256"], compiler_flags=PLAIN, knobs=["threads=512"])
    assert result.spec is None and "as long as the default at 1x256xf16" in result.dispatches[0].reason


def test_with_pipeline_that_config_is_kept_off_those_sizes(hip, run_tune, tmp_path):
    hip.set(rows=1)
    options = {"compiler_flags": PLAIN, "knobs": ["threads=512"], "jobs": 2}
    result = run_tune(MODEL, pipeline=True, sizes=["512x256"], **options)
    tuned, rest = result.dispatches
    assert (tuned.outcome, threads(tuned.config), rest.outcome) == ("improved", 512, "skipped")
    assert "keep the default, since a tuned config takes" in result.pipeline.options[-1].reason
    choices = materialize(tmp_path / "model.mlir", [result.pipeline.file]).choices
    assert [choice.chosen_by for choice in choices] == ["rule", "heuristics"]
    sizes = ["1x256", "100x256", "512x256", "4096x256"]
    settings = ModelOptions(sizes=sizes, timing=BRIEF, compiler_flags=[f"@{result.pipeline.file}"])
    timed = bench(tmp_path / "model.mlir", (), settings, dispatches=True).results
    speedups = {found.at: found.speedup for found in timed if found.spec}
    assert speedups["512x256xf16"] > 1.1 and min(speedups.values()) > 0.95
