"""`--knob` and `--commands`, with the real compiler."""

import json
import re

import pytest

from specmgr.api import InputError, Options, Timing, check, report, tune_commands
from specmgr.search.space import knob_values
from specmgr.tuning.plan import make_plan

from support.command_kit import NHWC, flags_of, lowered, model_of
from support.kernels import build_knobs
from support.models import elementwise, matmul, read, write
from support.runs import KERNEL, SLOW_DEFAULT
from support.spec_kit import compiler

CONV = f"convbfp16 -n 2 -c 32 -H 16 -W 16 -k 64 -p 1 -q 1 {NHWC}"


def plan_with(*knobs):
    return make_plan(
        read(matmul() + elementwise(name="other")).dispatches, compiler()[1], Options(knobs=knobs)
    )


def test_a_dispatch_without_the_knob_keeps_its_space_and_one_without_the_value_is_skipped():
    [_, whole], [narrowed, untouched] = plan_with().tasks, plan_with("mma_kind=MFMA*32x32*").tasks
    assert knob_values(narrowed.space)["mma_kind"] == {"MFMA_F32_32x32x8_F16"}
    assert untouched.space.size == whole.space.size
    plan = plan_with("pipeline=VectorDistribute", "waves_per_eu=2")
    assert list(plan.skipped.values()) == ["--knob leaves it no config but the default"]
    [task] = plan.tasks
    knobs = task.space.tilings[0]
    assert re.search(r'VectorDistribute.*waves-per-eu" = "2"', task.space.config(knobs).text, re.DOTALL)
    assert build_knobs(task, knobs).code


def test_repeats_are_the_calls_of_a_command_s_dispatches():
    lines = [CONV, f"7 {CONV} -F 4", CONV]
    found = [(d.name.partition("$")[0], d.kind, d.calls) for d in lowered(model_of(*lines), flags_of(lines))]
    assert found == [("line1_fwd", "convolution", 2), ("line2_wrw", "convolution", 7)]


@pytest.mark.slow
def test_a_dry_run_lists_what_is_left_of_the_knobs_and_writes_nothing(cli, tmp_path):
    write(tmp_path, f"{CONV}\r\nbnorm -n 2\r\n", "convs.txt")
    run = ("tune", "--commands", "convs.txt", "--target", "gfx942", "--dry-run")
    done = cli(*run, "--knob", "waves-per-eu=2,4")
    assert "line1_0_conv" in done.stdout and re.search(r"waves_per_eu +2, 4\n", done.stdout)
    assert done.stderr.count("skipped line 2: bnorm") == 1
    [dispatch] = json.loads(cli(*run, "--json").stdout)["dispatches"]
    assert dispatch["knobs"]["igemm"] == ["0", "1"]
    assert "did you mean 'igemm'" in cli(*run, "--knob", "igem=1", "--pipeline", status=2).stderr
    assert "either a MODEL or --commands" in cli(*run, "convs.txt", status=2).stderr
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["convs.txt"]


@pytest.mark.slow
def test_commands_are_compiled_for_the_product_as_the_libraries_do(hip, tmp_path):
    hip.set(devices="gfx1036,AMD Radeon Graphics,1;gfx942,AMD Instinct MI300X,1")
    commands, settings = write(tmp_path, "gemmfp16\n", "gemms.txt"), {"dry_run": True, "jobs": 1}
    auto, chip = (tune_commands(commands, Options(target=name, **settings)) for name in ("auto", "gfx942"))
    assert (auto.target, chip.target) == ("mi300x", "gfx942")
    assert ["give --target mi300x or" in " ".join(run.warnings) for run in (auto, chip)] == [False, True]


@pytest.mark.slow
def test_a_whole_run_tries_only_the_values(run_tune, db):
    run_tune(KERNEL, "cpu", knobs=["distribution=32x*"], trials=4)
    trials = json.loads(report(db, format="json"))["trials"]
    tried = [trial["knobs"] for trial in trials if not trial["default"] and "distribution" in trial["knobs"]]
    assert tried and {knobs["distribution"][0] for knobs in tried} == {32}


@pytest.mark.slow
def test_commands_get_one_spec_and_a_model_that_replaces_no_file_of_the_user_s(tmp_path, db):
    commands = write(tmp_path, "5 gemm -m 256 -k 256 -n 256\ngemm -m 128 -k 256 -n 256 -v 1\n", "gemms.txt")
    (tmp_path / "gemms.commands.mlir").write_text("mine")
    settings = {"target": "cpu", "db": db, "jobs": 1, "trials": 3, "compiler_flags": SLOW_DEFAULT}
    options = Options(output=tmp_path / "gemms.spec.mlir", timing=Timing(warmup_ms=1, rep_ms=10), **settings)
    result = tune_commands(commands, options)
    assert [dispatch.calls for dispatch in result.dispatches] == [5, 1] and result.model.outputs_match
    model = tmp_path / "gemms.commands2.mlir"
    assert str(model) in result.command and (tmp_path / "gemms.commands.mlir").read_text() == "mine"
    flags = flags_of(["gemm"], "cpu", SLOW_DEFAULT)
    rules = check([result.spec], model=model, target="cpu", compiler_flags=flags).rules
    assert rules and all(rule.matches for rule in rules)
    with pytest.raises(InputError, match="also an input"):
        tune_commands(commands, Options(output=commands, **settings))
