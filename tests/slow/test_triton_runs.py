"""Whole runs with both generators, on the doubles. Only Triton's kernels may have the fastest workgroup size."""

import concurrent.futures
import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from specmgr.api import Options, UnprovedError, check, db_export, diff, link, report, show, upgrade
from specmgr.iree.flags import passes_flag
from specmgr.measure import reference
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.model_compiler import Lowerings
from specmgr.measure.records import Failure
from specmgr.specs.build import Build
from specmgr.tuning.plan import gets_kernel

from support.models import SQUARE, matmul, matmul_then, square, whole_model, write
from support.paths import NO_TRITON
from support.rewritable_models import rolled
from support.runs import KERNEL, configured, spec_with, stock
from support.triton_models import long_softmax, scalar_model

pytestmark = pytest.mark.triton

FAVORING_TRITON = {"knobs": ["warps=2", "threads=256"], "trials": 8}


def test_a_winning_kernel_is_written_built_linked_shown_exported_and_resumed(hip, run_tune, tmp_path, db):
    text = KERNEL + matmul_then("mulf", name="first") + matmul_then("addf", name="second")
    first, spec, model = run_tune(text, **FAVORING_TRITON), tmp_path / "spec.mlir", tmp_path / "model.mlir"
    assert [(one.outcome, one.generator) for one in first.dispatches] == [("improved", "triton")] * 3
    assert first.model.outputs_match and first.model.speedup > 1
    assert configured(first.command).count("iree_codegen.ukernel.generic") == 3
    stock(*shlex.split(first.command), folder=tmp_path)

    other = write(tmp_path, spec_with(KERNEL.replace("512", "1024"), 64), "other.mlir")
    linked = write(tmp_path, link([spec, other]).text, "linked.mlir")
    assert [rule.generator for rule in show([linked]).rules] == ["triton"] * 3 + ["iree"]
    assert len(diff(spec, linked).added) == 1 and not diff(spec, linked).changed
    assert check([spec], model=model).findings == ()
    assert upgrade([spec]).specs[0].text == spec.read_text()
    assert {trial["generator"] for trial in json.loads(report(db, format="json"))["trials"]} == {
        "iree",
        "triton",
    }
    assert '"template":"matmul"' in report(db)

    exported = db_export(model, "gfx942", db=db, output=tmp_path / "exported.mlir")
    assert all(one.covered for one in exported.dispatches) and not diff(spec, exported.spec).changed

    again = run_tune(text, **FAVORING_TRITON)
    assert again.spec_unchanged and all(one.reused and one.kept_from for one in again.dispatches)

    changed = write(tmp_path, text.replace("3.0", "4.0"), "changed.mlir")
    findings = check([spec], model=changed).findings
    assert [found.code for found in findings] == ["no-match"] * 2 and "very function" in findings[0].message


def test_a_kernel_that_gives_wrong_results_never_wins(hip, run_tune):
    hip.set(kernels="128,wrong")
    [dispatch] = run_tune(KERNEL, **FAVORING_TRITON).dispatches
    assert dispatch.outcome == "kept_default" and dispatch.trials["wrong_result"]


def test_one_kernel_serves_every_size_of_a_dynamic_model(hip, run_tune):
    hip.set(kernels="64,slow")  # The default has 64 threads.
    result = run_tune(matmul("?"), sizes=["64x128xf16", "512x128xf16"], **FAVORING_TRITON)
    assert [one.generator for one in result.dispatches] == ["triton"] and result.model.outputs_match


def test_the_command_line_says_what_the_spec_carries_or_how_to_get_triton(hip, cli, tmp_path, monkeypatch):
    model = write(tmp_path, KERNEL)
    brief = ("tune", model, "--trials", 6, "--warmup", 1, "--rep", 10, "--knob", "threads=256")
    assert "carries the code of 1 Triton kernel" in cli(*brief, "--knob", "warps=2").stdout
    result = json.loads(cli(*brief, "--no-triton", "--json", "-o", "plain.mlir").stdout)
    assert result["dispatches"][0]["generator"] != "triton"
    monkeypatch.setenv("PYTHONPATH", str(NO_TRITON), prepend=":")
    hip.set(only="main", kernels="256,slow")  # Triton is named only where there is much to gain.
    assert "Triton is missing" in cli(*brief, "-o", "without.mlir", "--fresh").stdout


def test_a_dry_run_lists_both_generators_knobs_and_why_a_dispatch_has_no_kernel(run_tune):
    text = KERNEL + scalar_model("%y = math.atan2 %x0, %x1 : f32").replace("@main", "@other")
    product, other = run_tune(text, dry_run=True).dispatches
    assert {"block", "workgroup"} <= product.knobs.keys() and product.no_kernel is None
    assert "block" not in other.knobs and other.no_kernel == "it has the op atan2"


def test_without_triton_its_rule_still_races_and_stays(hip, run_tune, monkeypatch):
    run_tune(KERNEL, **FAVORING_TRITON)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("PYTHONPATH", str(NO_TRITON), prepend=":")
    again = run_tune(KERNEL, knobs=["threads=256"])
    assert again.spec_unchanged and again.dispatches[0].generator == "triton"


def test_the_pipeline_compiles_for_hopper_and_every_command_takes_the_result(
    cuda, run_tune, only_options, tmp_path, db
):
    only_options("aggressive-fusion", "separate-constants")
    result = run_tune(matmul(128, 128, 64, "f32"), "auto", pipeline=True, **FAVORING_TRITON)
    model, spec, flags = tmp_path / "model.mlir", tmp_path / "spec.mlir", [f"@{result.pipeline.file}"]
    assert [option.name for option in result.pipeline.options] == ["sm_90a"]
    assert result.dispatches[0].generator == "triton" and result.model.reference_matches
    stock(*shlex.split(result.command)[:-1], "built.vmfb", folder=tmp_path)
    code = (tmp_path / "built.vmfb").read_bytes()
    assert b".target sm_90a" in code and b"global_smem" in code

    assert check([spec], model=model, compiler_flags=flags).findings == ()
    mismatch, dead = check([spec], model=model).findings
    assert "without the target sm_90a" in mismatch.message and dead.code == "no-match"
    exported = db_export(model, "sm_80", db=db, output=tmp_path / "exported.mlir", compiler_flags=flags)
    assert not diff(spec, exported.spec).changed
    assert not db_export(model, "sm_80", db=db, output=tmp_path / "plain.mlir").spec


def test_the_usual_variants_are_lowered_once_and_beside_the_users_flags(
    cuda, run_tune, only_options, policy, monkeypatch
):
    only_options("separate-constants", "channels-last")
    policy(comparing_s_per_dispatch=1e6)
    started, started_during_own, real = [], [], Lowerings._lower

    def lower(lowerings, build):
        started.append(build)
        lowered = real(lowerings, build)
        started_during_own.extend([] if lowered.lowering.flags else started)
        return lowered

    monkeypatch.setattr(Lowerings, "_lower", lower)
    monkeypatch.setattr(Lowerings, "how_many_at_once", lambda _: 16)
    text = matmul(128, 128, 64, "f32")
    result = run_tune(text, "auto", pipeline=True, budget_s=300, jobs=3, **FAVORING_TRITON)
    assert len(started) == len(result.pipeline.tried) == 3 and started_during_own == started


def failing(monkeypatch, which, status="compile_error"):
    real = LocalBuilder.build

    def build(builder, candidate, final):
        is_hit = candidate.dispatch.name.startswith("main") and which(candidate)
        return (Failure(status, "no way"), 0.0) if is_hit else real(builder, candidate, final)

    monkeypatch.setattr(LocalBuilder, "build", build)


def test_a_kernel_is_the_repair_where_no_config_works(hip, run_tune, monkeypatch, tmp_path, db):
    hip.compute()
    failing(monkeypatch, lambda candidate: "triton_config" not in (candidate.spec() or ""))
    result = run_tune(matmul(128, 128, 128, "f32"), trials=1)
    assert result.dispatches[0].generator == "triton" and "no way" in result.dispatches[0].reason
    assert result.model.outputs_match and "keep this rule" in (tmp_path / "spec.mlir").read_text()
    stock(*shlex.split(result.command), folder=tmp_path)
    exported = db_export(tmp_path / "model.mlir", "gfx942", db=db, output=tmp_path / "exported.mlir")
    assert [rule.generator for rule in show([exported.spec]).rules] == ["triton"]


def test_a_kernel_compiles_in_place_of_a_default_that_iree_would_unroll_for_hours(run_tune):
    result = run_tune(long_softmax(50257), "sm_80", compile_only=True, trials=1)
    assert "would unroll" in result.dispatches[0].reason
    assert any("does not compile, but others do" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "is_refused"),
    [
        ({}, True),
        ({"triton": False}, False),
        ({"only": ["contraction"]}, False),
        ({"knobs": ["warps=3"]}, False),
    ],
)
def test_such_a_model_is_refused_only_where_a_kernel_can_repair_it(options, is_refused):
    with whole_model(long_softmax(50257), "sm_80") as compiler:
        context = SimpleNamespace(lower=lambda build: compiler)
        bench = ModelBench(context, lambda one: gets_kernel(one, compiler.chip, Options(**options)))
        compiled = bench.compile_once(Build())
        concurrent.futures.wait([compiled], 60 if is_refused else 3)
        bench.abort(Build())
        assert ("would unroll" in compiled.result(60).fault) == is_refused


def test_a_run_without_triton_puts_no_wrong_config_ahead_of_a_kernel_that_repairs(
    hip, run_tune, monkeypatch, tmp_path
):
    hip.compute()
    hip.set(kernels="-128,wrong")
    text, spec = matmul(128, 128, 128, "f32"), tmp_path / "spec.mlir"
    assert run_tune(text, knobs=["warps=2", "threads=64"], trials=2).dispatches[0].generator == "triton"
    before = spec.read_text()
    monkeypatch.setattr(reference, "reference_names", lambda source, backend: [])
    with pytest.raises(UnprovedError, match="Run again with Triton"):
        run_tune(text, triton=False, knobs=["threads=64"], trials=4)
    assert spec.read_text() == before


@pytest.fixture
def with_no_time_to_compare(hip, run_tune, only_options, policy):
    """Tune a model in which `horizontal-fusion` saves a launch."""
    only_options("horizontal-fusion", "generalize-matmul")
    policy(comparing_s_per_dispatch=1e6)
    body = f"{square('a', 'x')}\n{square('b', 'x', 'v')}\nreturn %a, %b : {SQUARE}, {SQUARE}"
    text = f"func.func @main(%x: {SQUARE}, %w: {SQUARE}, %v: {SQUARE}) -> ({SQUARE}, {SQUARE}) {{\n{body}\n}}"
    return lambda more="": run_tune(text + more, pipeline=True, budget_s=300, **FAVORING_TRITON)


def test_a_short_budget_goes_to_the_variant_with_the_least_work(with_no_time_to_compare, tmp_path):
    result = with_no_time_to_compare()
    own, chosen = result.pipeline.tried
    assert (own.launches, chosen.launches, chosen.status) == (2, 1, "chosen")
    assert own.tuned_us is None and "horizontal-fusion" in chosen.options
    assert result.dispatches[0].generator == "triton" and result.dispatches[0].floor_us
    stock(*shlex.split(result.command)[:-1], "built.vmfb", folder=tmp_path)


def test_options_that_were_not_timed_are_withdrawn_if_a_dispatch_fails(with_no_time_to_compare, monkeypatch):
    failing(monkeypatch, lambda candidate: candidate.dispatch.flags)
    result = with_no_time_to_compare(matmul(256, 64, 128, "f32").replace("@main", "@other"))
    assert result.elapsed_s < 200  # The candidates of the first search must not hold up the second.
    assert not result.pipeline.flags and result.dispatches[0].generator == "triton"
    assert any(") are not used: " in one and "no way" in one for one in result.warnings)


def test_options_stay_if_a_default_only_compiles_slowly(with_no_time_to_compare, monkeypatch):
    failing(monkeypatch, lambda candidate: candidate.dispatch.flags, "compile_timeout")
    assert not any("are not used: for main" in one for one in with_no_time_to_compare().warnings)


def test_options_are_tried_if_the_forecast_picks_none_and_the_model_fails_without(
    hip, run_tune, only_options, policy
):
    only_options("generalize-matmul", "pad-to-instructions")
    policy(comparing_s_per_dispatch=1e6)
    hip.set(only="main_dispatch_0_matmul_250", kernels="-1,fault")
    result = run_tune(matmul(250, 250, 250, "f16"), pipeline=True, budget_s=300, **FAVORING_TRITON)
    assert result.pipeline.flags and result.model.outputs_match and not result.model.unchecked
    assert sum("fails with your flags alone, but works" in one for one in result.warnings) == 1


def test_options_that_were_not_timed_give_the_baseline_if_the_model_fails_without(
    with_no_time_to_compare, hip
):
    hip.set(only="main_dispatch_0_matmul", kernels="-1,fault")  # With the options, it has another name.
    result = with_no_time_to_compare()
    assert [one.status for one in result.pipeline.tried] == [
        "failed",
        "chosen",
    ] and result.model.outputs_match
    assert any("fails with your flags alone, but works" in one for one in result.warnings)


def test_doctor_runs_a_kernel(cuda, cli):
    [line] = (line for line in cli("doctor").stdout.splitlines() if "cuda:0 triton" in line)
    assert line.startswith("ok") and "results equal NumPy's" in line


def test_a_rewrite_spec_is_chosen_saved_built_and_resumed(hip, run_tune, only_options, policy, tmp_path):
    only_options("rewrites", "separate-constants")
    policy(comparing_s_per_dispatch=1e6)
    settings = {"pipeline": True, "budget_s": 300, "compiler_flags": passes_flag("cse"), **FAVORING_TRITON}
    result = run_tune(text := KERNEL + rolled().replace("@main", "@other"), **settings)
    [option] = (option for option in result.pipeline.options if option.name == "rewrites")
    assert "spec.rewrites.mlir" in option.flags[0] and result.model.outputs_match
    built = configured(result.command, tmp_path)
    assert built.count("iree_codegen.ukernel.generic") == 1 and "slow_memcpy" not in built
    assert '.rewrites.mlir\\"}, cse, ' in Path(result.pipeline.file).read_text()

    model = tmp_path / "model.mlir"
    assert check([result.pipeline.file], model=model).findings == ()
    assert "without a rewrite spec" in check([tmp_path / "spec.mlir"], model=model).findings[0].message
    assert run_tune(text, **settings).spec_unchanged
