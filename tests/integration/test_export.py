"""`db export`, from runs that are written to the store as `tune` writes them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from specmgr.api import InputError, Options, SpecmgrError, Timing, check, db_export, db_prune, show
from specmgr.core.records import DEFAULT, Baseline, DeviceInfo, Trial
from specmgr.generators.rules import Candidate
from specmgr.iree.release import SPEC_PATH_FLAG
from specmgr.iree.target import Target
from specmgr.results import DispatchResult, ModelResult, SearchResult, TuneResult
from specmgr.specs.build import Build
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.store.run_log import Winner

from support.models import elementwise, matmul, matmul_then, read, tasks, write
from support.runs import KERNEL, configured, spec_with
from support.spec_kit import compiler
from support.special_models import pointwise_convolution
from support.stored_runs import begin_run

PLAIN, SCALED = matmul(name="plain"), matmul_then("mulf", name="scaled")
MARK = "// unchecked: it was exported from a store, with no device\n"


def config_with(text, threads):
    [task] = tasks(text)
    return task.space.config(next(tiling for tiling in task.space.tilings if tiling["threads"] == threads))


def store_run(db, text, config, *, tuned_us=50.0, validated=True, repaired=False, status="ok", **setup):
    """Add a run of a model with one dispatch. With no `tuned_us`, its config is a repair that won no race."""
    name = setup.pop("target", "gfx942")
    [dispatch], target = read(text, name).dispatches, Target.parse(name)
    dispatch = replace(dispatch, baseline=Baseline(reason="it is wrong" if repaired else None))
    device = DeviceInfo("Instinct MI300X", name, 2**30, 304)
    conditions = Conditions.of(
        target, compiler(name)[1], (*target.flags, *setup.pop("flags", ())), device, Timing()
    )
    with Store(db) as store:
        cache = TrialCache(store, replace(conditions, setup={**conditions.setup, **setup}), Options())
        log = begin_run(store, cache, [dispatch], "model.mlir")
        log.record([Trial(dispatch.id, DEFAULT, "ok", 100.0), Trial(dispatch.id, config, status, tuned_us)])
        log.record_winners(
            [Winner(Candidate(dispatch, config, "a spec"), 100.0, tuned_us, validated)] if tuned_us else []
        )
        in_spec = validated and config != DEFAULT
        outcome = DispatchResult(dispatch.name, dispatch.kind, 1, "improved" if in_spec else "kept_default")
        outcomes = (replace(outcome, config=config.text if in_spec else None),)
        header = ("spec.mlir" if in_spec else None, None, name, device.product, 1.0)
        log.end(TuneResult(*header, SearchResult("", ""), ModelResult(), outcomes), None)


@pytest.fixture
def export(db, tmp_path):
    def run(text, target="gfx942", **options):
        return db_export(write(tmp_path, text), target, db=db, output=tmp_path / "out.mlir", **options)

    return run


def threads_of(result):
    return [rule.knobs["workgroup_size"][0] for rule in show([result.spec]).rules]


@pytest.mark.slow
def test_the_best_winner_that_still_holds_is_exported_and_the_rest_is_named(db, export):
    small, large, dropped, wrong = (config_with(PLAIN, threads) for threads in (64, 128, 512, 1024))
    store_run(db, PLAIN, small, tuned_us=40.0)
    store_run(db, PLAIN, large, tuned_us=60.0)
    for config, later in (
        (dropped, {"validated": False}),
        (wrong, {"tuned_us": None, "status": "wrong_result"}),
    ):
        store_run(db, PLAIN, config, tuned_us=10.0)
        store_run(db, PLAIN, config, **later)
    for setup in (
        {"compiler": "3.1.0"},
        {"flags": ["--iree-llvmgpu-prefetch-num-stages=3"]},
        {"arch": "gfx950"},
    ):
        store_run(db, PLAIN, large, tuned_us=1.0, **setup)
    store_run(db, elementwise(), DEFAULT, tuned_us=None)
    result = export(matmul(name="renamed") + elementwise(name="known") + elementwise("64x64xf32", name="new"))
    assert [(one.covered, one.tuned_us, one.run, one.reason) for one in result.dispatches] == [
        (True, 40.0, 1, None),
        (False, None, None, "no config that beat the default was confirmed"),
        (False, None, None, "the store has no trial of it"),
    ]
    assert threads_of(result) == [64] and not result.failed
    assert (
        "not run or timed as a whole" in result.warnings[-1] and "prefetch-num-stages=3" in result.warnings[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("scaled", "threads"), [(None, [64]), (64, [64]), (128, [64, 128])])
def test_a_rule_lands_only_on_dispatches_that_its_config_was_confirmed_on(
    db, export, tmp_path, scaled, threads
):
    store_run(db, PLAIN, config_with(PLAIN, 64))
    if scaled:
        store_run(db, SCALED, config_with(PLAIN, scaled))
    result = export(PLAIN + SCALED)
    checked = check([result.spec], model=tmp_path / "model.mlir")
    assert threads_of(result) == threads and [found.code for found in checked.findings] == ["unchecked"]
    assert sum(len(rule.matches) for rule in checked.rules) == 1 + bool(scaled)
    assert [one.covered for one in result.dispatches] == [True, bool(scaled)]


@pytest.mark.slow
def test_a_wrong_default_gets_its_repair_and_not_a_config_that_agreed_with_it(db, export):
    store_run(db, PLAIN, config_with(PLAIN, 64), tuned_us=1.0)
    store_run(db, PLAIN, DEFAULT, tuned_us=None, repaired=True)
    with pytest.raises(SpecmgrError, match=r"no spec was written.*WRONG RESULTS"):
        export(PLAIN)
    store_run(db, PLAIN, config_with(PLAIN, 128), tuned_us=None, repaired=True, device="Instinct MI308X")
    result = export(PLAIN, device="mi300x")
    assert threads_of(result) == [128] and show([result.spec]).rules[0].repair
    assert result.warnings[0].startswith("DO NOT COMPILE THIS MODEL WITHOUT THE SPEC")


@pytest.mark.slow
def test_a_known_miscompile_that_the_store_has_no_rule_for_is_repaired(db, export, tmp_path):
    store_run(db, elementwise(), DEFAULT, tuned_us=None, target="sm_80")
    result = export(pointwise_convolution() + elementwise(name="known"), "sm_80")
    assert [rule.repair for rule in show([result.spec]).rules] == [True]
    assert [one.kind for one in result.dispatches if one.covered] == ["contraction"]
    assert result.warnings[0].startswith("DO NOT COMPILE THIS MODEL WITHOUT THE SPEC")
    assert [found.code for found in check([result.spec], model=tmp_path / "model.mlir").findings] == [
        "unchecked"
    ]


@pytest.mark.slow
def test_a_flags_file_with_other_options_goes_on_giving_its_build(db, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_run(db, PLAIN, config_with(PLAIN, 64))
    write(tmp_path, spec_with(PLAIN, 128), "out.mlir")
    flags = [*Target.parse("gfx942").flags, "--iree-opt-outer-dim-concat", f"{SPEC_PATH_FLAG}=out.mlir"]
    before = Build.load(write(tmp_path, "\n".join(flags), "out.flags")).opened()
    result = export(PLAIN)
    assert threads_of(result) == [64] and "out.flags has other options" in result.warnings[0]
    assert Build.load("out.flags") == before
    assert "workgroup_size = [128," in configured("iree-compile model.mlir @out.flags -o unused")


@pytest.mark.slow
def test_a_store_with_several_products_asks_which(db, export):
    store_run(db, PLAIN, config_with(PLAIN, 64))
    store_run(db, PLAIN, config_with(PLAIN, 128), device="Instinct MI308X")
    for device, message in (
        (None, "choose one with --device"),
        ("instinct", "--device"),
        ("h100", "not among"),
    ):
        with pytest.raises(InputError, match=message) as raised:
            export(PLAIN, device=device)
        assert "'Instinct MI300X', 'Instinct MI308X'" in str(raised.value)
    result = export(PLAIN, device="MI308X")
    assert threads_of(result) == [128] and "// device: Instinct MI308X" in Path(result.spec).read_text()
    assert "is kept in" in export(PLAIN, device="300x").warnings[0]
    with pytest.raises(InputError, match="no run that timed sm_80; it has gfx942"):
        export(PLAIN, "sm_80")


@pytest.mark.slow
def test_a_rule_that_breaks_the_model_is_dropped(db, export):
    other, good = matmul(256, name="other"), config_with(PLAIN, 64)
    lacking = re.sub(r"<\w*MFMA_\w+>", "<WMMAR3_F32_16x16x16_F16>", good.text)
    store_run(db, PLAIN, replace(good, text=lacking))
    store_run(db, other, config_with(other, 128))
    result = export(PLAIN + other)
    assert [one.covered for one in result.dispatches] == [False, True] and threads_of(result) == [128]
    assert "does not compile" in result.dispatches[0].reason


@pytest.mark.slow
def test_an_export_from_a_colleague_s_store_is_the_spec_that_they_tuned(hip, run_tune, cli, db, monkeypatch):
    flags = ("--iree-opt-level=O3",)
    run_tune(KERNEL, compiler_flags=flags)
    tuned = Path(run_tune(KERNEL, compiler_flags=flags, output=db.with_name("again.mlir")).spec).read_text()
    db_prune(db, runs=[1])  # The second run reused its trials.
    monkeypatch.delenv("ROCM_PATH")
    assert "added 1 run" in cli("db", "merge", db).stdout
    [run] = json.loads(cli("db", "list", "--json").stdout)["runs"]
    assert (run["winners"], run["target"]) == (1, "gfx942") and "0 runs" in cli(
        "db", "prune", "--older-compilers"
    ).stdout
    missed = cli("db", "export", "model.mlir", "--target", "gfx942", status=1)
    assert "not covered" in missed.stdout and "`-- --iree-opt-level=O3`" in missed.stderr
    done = cli("db", "export", "model.mlir", "--target", "gfx942", "--", *flags)
    assert "covers 1 of 1" in done.stdout and "not run or timed" in done.stderr
    assert db.with_name("model.spec.mlir").read_text().replace(MARK, "") == tuned


@pytest.mark.slow
def test_the_kernels_of_a_specialized_dispatch_get_the_rules_that_tune_wrote(hip, run_tune, export):
    hip.set(kernels="-512,slow")
    ranges = "#util<int.assumption.multi_array[[<umax = 16>, <umin = 1>, <umin = 1>]]>"
    attribute = f"{{iree_codegen.specialization_ranges = {ranges}}}"
    text = matmul("?", 512, 256).replace("linalg.matmul", f"linalg.matmul {attribute}")
    sizes = ["512x256", "1024x256"]
    tuned = run_tune(text, sizes=sizes, knobs=["threads=512"], trials=3)
    result = export(text, sizes=sizes)
    assert Path(result.spec).read_text().replace(MARK, "") == Path(tuned.spec).read_text()
    # The first rule keeps the second off the kernel for few rows, which was not tuned.
    assert [rule.at for rule in show([result.spec]).rules] == [None, "512x256xf16 and 1024x256xf16"]
