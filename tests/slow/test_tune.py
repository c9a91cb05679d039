"""Whole runs. On the HIP double, a smaller workgroup is faster, so what should win is known."""

import json
import os
import re
import subprocess
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest

from specmgr.api import ModelOptions, bench, check
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Target
from specmgr.store import Store

from support import models
from support.models import CHAIN, matmul, matmul_then, read, write
from support.paths import TOOLS
from support.runs import DEFAULT_THREADS, KERNEL, SLOW_DEFAULT, spec_with, threads, without_its_weights


def test_a_model_gets_a_spec_that_stock_iree_applies(hip, cli, tmp_path):
    hip.set(kernels=f"{DEFAULT_THREADS},model-slow")
    model = write(
        tmp_path,
        matmul(512, 512, 512, name="plain") + matmul_then("mulf", name="scaled", size=512),
        "a b$é@.mlir",
    )
    arguments = ["tune", model.name, "--trials", 10, "--rep", 10, "--jobs", 1]
    result = json.loads(cli(*arguments, "--json").stdout)
    assert (result["spec"], result["target"], result["device"]) == ("a b$é@.spec.mlir", "gfx942", "Double")
    assert result["search"] == {"requested": "guided", "effective": "guided"}
    assert (
        result["model"]["verdict"] == "faster" and result["model"]["speedup"] > 1 and not result["warnings"]
    )
    first, second = result["dispatches"]
    assert first["outcome"] == second["outcome"] == "improved" and first["config"] == second["config"]
    assert (first["baseline_us"], first["best_us"]) == pytest.approx((84, 20 + threads(first["config"]) / 4))
    assert 0 < first["floor_us"] <= first["best_us"]
    assert sum(first["trials"].values()) == 10 and first["reused"] == 0 and first["space_size"] > 1000

    spec = (tmp_path / result["spec"]).read_text()
    assert f"// compiler: {COMPILER_VERSION}\n// target: gfx942\n// device: Double" in spec
    assert re.search(r"// plain\w+ and 1 more: 84.0 us -> \d+.0 us, 2 calls", spec)
    checked = check([tmp_path / result["spec"]], model=model)
    assert not checked.findings and [len(rule.matches) for rule in checked.rules] == [2]

    configured = subprocess.run(
        f"{result['command']} --mlir-disable-threading --compile-to=executable-configurations",
        shell=True,
        cwd=tmp_path,
        env=TOOLS,
    )
    assert configured.returncode == 0
    [output] = tmp_path.glob("*.vmfb")
    assert output.read_text().count(f"workgroup_size = [{threads(first['config'])}, 1, 1]") == 2

    summary = cli(*arguments).stdout
    assert "84.0 us" in summary and "from earlier runs" in summary and result["command"] in summary


def test_when_nothing_beats_the_default_no_spec_is_written_or_replaced(hip, run_tune, tmp_path):
    hip.set(us=30)
    (tmp_path / "spec.mlir").write_text("earlier")
    result = run_tune(KERNEL)
    assert (result.spec, result.model.verdict, result.dispatches[0].outcome) == (
        None,
        "not_run",
        "kept_default",
    )
    assert (tmp_path / "spec.mlir").read_text() == "earlier"


def test_a_rule_that_makes_the_model_wrong_is_found_and_dropped(hip, run_tune):
    text = KERNEL + models.sums(64, 4096).replace("@main", "@sums")
    hip.set(only="sums", kernels=f"-{threads(read(text).dispatches[1].default.text)},model-wrong")
    result = run_tune(text)
    assert {d.kind: d.outcome for d in result.dispatches} == {
        "contraction": "improved",
        "reduction": "kept_default",
    }
    assert "in result 0 of @sums" in result.warnings[0] and "match_sums" not in Path(result.spec).read_text()


def test_a_spec_that_makes_the_model_slower_is_not_handed_over(hip, run_tune, tmp_path):
    hip.set(kernels=f"-{DEFAULT_THREADS},model-slow")
    result = run_tune(KERNEL)
    assert (result.spec, result.model.verdict, result.dispatches[0].outcome) == (
        None,
        "slower",
        "kept_default",
    )
    assert not (tmp_path / "spec.mlir").exists()


def test_a_dynamic_winner_is_checked_at_other_sizes(hip, run_tune):
    hip.set(kernels="64,slow")
    result = run_tune(
        matmul("?", 512, 256),
        inputs=["512x256xf16"],
        compiler_flags=["--iree-rocm-specialize-dispatches=false"],
    )
    [dispatch] = result.dispatches
    block = f"block={threads(dispatch.config)},1,1"
    launches = [call for call in hip.calls() if "launch main" in call and block in call]
    assert {512, 147, 517, 1} <= {int(call.split()[-2]) for call in launches}
    assert "dims_equal %m_dims, [-9223372036854775808]" in Path(result.spec).read_text()


def test_old_specs_race_too(hip, run_tune, tmp_path):
    kept, beaten, elsewhere = (matmul(512, 512, k, name=f"k{k}") for k in (256, 512, 64))
    old = [
        write(tmp_path, spec_with(text, count).replace("match_k", f"old{count}_"), f"old{count}.mlir")
        for text, count in ((kept, 64), (beaten, 512), (elsewhere, 128))
    ]
    result = run_tune(kept + beaten, specs=old, trials=1)
    assert [(d.outcome, d.best_us) for d in result.dispatches] == [
        ("improved", pytest.approx(36)),
        ("kept_default", pytest.approx(84)),
    ]
    assert re.fullmatch(
        r"the rule @old512\w+ of .*old512.mlir is left out: the default now beats it", *result.warnings
    )
    assert [rule.name.partition("_")[0] for rule in check([result.spec]).rules] == ["old64", "old128"]

    again = run_tune(kept + beaten, specs=[result.spec], in_place=True)
    assert [d.outcome for d in again.dispatches] == ["improved", "improved"]
    assert [rule.name.partition("_")[0] for rule in check([again.spec]).rules] == ["match", "old64", "old128"]


def test_later_runs_keep_the_rules_of_the_spec_that_is_there(hip, run_tune, tmp_path):
    model, spec = matmul(512, 512, 256, name="f") + matmul(512, 512, 512, name="g"), tmp_path / "spec.mlir"
    spec.write_text("// By hand")
    first = run_tune(model, only=["f_*"], compiler_flags=["--iree-codegen-enable-default-tuning-specs"])
    assert (tmp_path / "spec.old/1/spec.mlir").read_text() == "// By hand"
    assert "spec.old/1" in first.warnings[0]

    second = run_tune(model, only=["g_*"], db=tmp_path / "second.db")
    assert [rule.name[:7] for rule in check([spec]).rules] == ["match_g", "match_f"]
    [of_the_other_flags] = second.warnings
    assert second.model.incumbent_us and "did not race against" in of_the_other_flags

    text, third = spec.read_text(), run_tune(model, trials=1, db=tmp_path / "third.db")
    assert [d.outcome for d in third.dispatches] == ["improved"] * 2 and spec.read_text() == text
    assert (third.spec, third.warnings) == (str(spec), ())


def test_functions_whose_names_make_one_symbol_both_get_their_rules(hip, run_tune):
    transposed = models.contract(models.MMT, "512x256xf16", "512x256xf16", "512x512xf32", name="enc_fwd")
    result = run_tune(matmul(512, 512, 256, name='"enc.fwd"') + transposed)
    assert [d.outcome for d in result.dispatches] == ["improved"] * 2 and len(check([result.spec]).rules) == 2


def test_a_model_with_an_output_buffer_and_a_file_that_gives_no_weight_is_checked_and_says_on_what(
    cli, tmp_path
):
    index = rt.ParameterIndex()
    index.add_buffer("w", np.ones((256, 256), np.float32))
    index.create_archive_file(str(tmp_path / "w.irpa"))
    kind = "tensor<256x256xf32>"
    head, _, body = matmul(256, 256, 256, "f32").partition("{\n")
    head = head.replace(f"%b: {kind}", "%out: !hal.buffer {iree.abi.output = 0 : index}")
    weight = f'util.global private @w = #flow.parameter.named<"m"::"w"> : {kind}'
    model = write(tmp_path, f"{weight}\n{head}{{\n%b = util.global.load @w : {kind}\n{body}")
    done = cli("tune", model, "--target", "cpu", "--trials", 3, "--parameters", "w.irpa", "--", *SLOW_DEFAULT)
    summary = " ".join(done.stdout.split())
    assert re.search(
        r"outputs match the untuned model's, on 1 synthetic input, 0 weights from \S+w.irpa, 1 synthetic weight",
        summary,
    )
    assert done.stderr.count("w.irpa gives none of the model's weights; write --parameters m=") == 1


def test_a_run_in_which_every_default_fails_exits_with_1(hip, cli, tmp_path):
    hip.set(kernels=f"{DEFAULT_THREADS},fault")
    command = ("tune", write(tmp_path, KERNEL), "--trials", 2)
    assert "the model cannot be checked" in cli(*command, status=1).stderr
    assert "every default config failed" in cli(*command, "--allow", "unchecked", status=1).stderr


def test_outputs_that_are_not_finite_get_a_warning(tmp_path):
    text = matmul(96, 96, 96, "f32").replace("arith.constant 0.0", "arith.constant 0x7FC00000")
    result = bench(write(tmp_path, text), options=ModelOptions(target="cpu"), dispatches=True)
    assert any("f32 are not finite on made-up inputs" in warning for warning in result.warnings)


@pytest.mark.parametrize("kind", ["benchmarks", "sources"])
def test_a_dumped_dispatch_is_tuned_like_a_model(hip, run_tune, tmp_path, kind):
    hip.set(kernels=f"{DEFAULT_THREADS},slow")

    model = write(tmp_path, CHAIN.replace("64x64", "512x512"))
    flags = [*Target.parse("gfx942").flags, f"--iree-hal-dump-executable-{kind}-to={tmp_path / 'dumps'}"]
    subprocess.run(["iree-compile", model, *flags, "-o", os.devnull], env=TOOLS, check=True)
    [dump] = (tmp_path / "dumps").iterdir()
    result = run_tune(dump.read_text(), name=dump.name)
    assert result.model.verdict != "not_run" and not result.warnings
    assert [len(rule.matches) for rule in check([result.spec], model=model).rules] == [1]


@pytest.mark.parametrize("target", ["GFX942", "sm_80"])
def test_compile_only_needs_no_gpu_and_reports_registers_and_spills(cli, tmp_path, target):
    done = cli("tune", write(tmp_path, KERNEL), "--target", target, "--compile-only", "--trials", 4, "--json")
    result = json.loads(done.stdout)
    [dispatch] = result["dispatches"]
    assert (result["spec"], result["device"], dispatch["outcome"], dispatch["baseline_us"]) == (
        None,
        None,
        "not_run",
        None,
    )
    assert (
        dispatch["trials"]["compiled"] >= 3
        and min(dispatch["registers"]) > 16
        and min(dispatch["spill_bytes"]) == 0
    )


def test_a_dry_run_lists_spaces_and_reasons_and_stores_nothing(cli, tmp_path):
    done = cli(
        "tune",
        "-",
        "--dry-run",
        "--target",
        "cpu",
        stdin=matmul("?") + models.elementwise("1x1xf32", name='"[red]x"'),
    )
    assert (
        re.search(r"contraction +1 +[\d,]{4,}", done.stdout)
        and "0_elementwise was skipped: it computes a single element" in done.stdout
    )
    assert "argument 0 (?x128xf16)" in done.stderr and not list(tmp_path.iterdir())


def test_several_devices_share_the_work(hip, monkeypatch, run_tune, tmp_path):
    """Of the four that are visible, one is three times slower, one fails every launch, and one dies."""
    hip.set(
        devices=";".join(f"gfx942,Double,{slowness}" for slowness in (1, 1, 3, 1, 1)),
        broken=3,
        lose=f"4,20,{tmp_path / 'lost'}",
        only="main",  # Any device may get the probes of the chip's peaks, and this one is to outlive them.
    )
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,2,3,4")
    result = run_tune(matmul(64, 256, 32), devices="all", trials=40, search="random", jobs=2)
    [dispatch] = result.dispatches
    assert sum(dispatch.trials.values()) == 40 and dispatch.trials.keys() <= {"ok", "duplicate", "spills"}
    assert not hip.calls(0) and all(any(c.startswith("launch main") for c in hip.calls(d)) for d in (1, 2, 4))
    assert sorted(re.search(r"hip:\d", w)[0] for w in result.warnings if "retired" in w) == ["hip:2", "hip:3"]

    with Store(tmp_path / "trials.db") as store:
        trials = [found.trial for found in store.trials(store.runs()[0].dispatches[0]["key"], "")]
    timed = [trial for trial in trials if trial.median_us and trial.config.knobs]
    assert {"hip:0", "hip:1"} <= {trial.device for trial in timed}
    scales = [trial.median_us / (20 + trial.config.knobs["threads"] / 4) for trial in timed]
    assert max(scales) == pytest.approx(min(scales), rel=1e-3)


def test_tune_writes_the_report_of_its_run(cli, tmp_path):
    arguments = ["--target", "gfx942", "--compile-only", "--trials", 2, "--report", "run.html"]
    cli("tune", write(tmp_path, KERNEL), *arguments)
    assert "matmul_512x512x256" in (tmp_path / "run.html").read_text()


def test_a_model_whose_weights_were_stripped_is_checked_by_its_dispatches_if_that_is_allowed(hip, run_tune):
    result = run_tune(
        without_its_weights(),
        compiler_flags=["--iree-opt-const-eval=false"],
        allow=["unchecked"],
    )
    assert result.spec and result.model.verdict == "not_run"
    assert result.model.unchecked.startswith("even untuned, the model does not compile")
    assert result.remaining.next_step.startswith("The model fails even untuned. Add --pipeline")


def test_a_causal_mask_s_infinities_get_no_warning(tmp_path):
    text = """func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %hidden = arith.constant 0xFF800000 : f32
  %empty = tensor.empty() : tensor<64x64xf32>
  %y = linalg.map ins(%x : tensor<64x64xf32>) outs(%empty : tensor<64x64xf32>) (%a: f32, %out: f32) {
    %row = linalg.index 0 : index
    %column = linalg.index 1 : index
    %seen = arith.cmpi ule, %column, %row : index
    %b = arith.select %seen, %a, %hidden : f32
    linalg.yield %b : f32
  }
  return %y : tensor<64x64xf32>
}"""
    result = bench(write(tmp_path, text), options=ModelOptions(target="cpu"), dispatches=True)
    assert result.results[0].median_us and not any("not finite" in warning for warning in result.warnings)
