"""A few whole runs with real processes. tests/slow has the rest."""

import json
import re
from dataclasses import replace

import iree.runtime as rt
import numpy as np
import pytest

from specmgr.api import check
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, IREE, Artifact
from specmgr.generators.rules import Candidate
from specmgr.iree.release import COMPILER_VERSION
from specmgr.measure.context import open_context
from specmgr.measure.replay import read_recorded_space, recorded_space
from specmgr.model.extract import Selection
from specmgr.options import Options
from specmgr.store import Store

from support import models
from support.models import matmul, read, tasks, write
from support.paths import ROOT
from support.runs import DEFAULT_THREADS, KERNEL, SLOW_DEFAULT, threads
from support.stored_runs import from_fixture
from support.toys import replay_run


@pytest.mark.slow
@pytest.mark.skipif(not COMPILER_VERSION.startswith("3.14."), reason="the stored kernel is that of IREE 3.14")
def test_the_keys_of_the_first_format_still_find_their_trials(run_tune, tmp_path, monkeypatch):
    with Store(from_fixture(tmp_path)) as store:
        monkeypatch.setattr("specmgr.store.cache.COMPILER_VERSION", store.runs()[0].setup["compiler"])
    # Its third trial was a duplicate, which is tried again.
    assert run_tune(matmul(), compile_only=True, trials=3).dispatches[0].reused == 2


@pytest.mark.slow
def test_names_from_the_model_stay_text_in_the_spec(hip, run_tune):
    result = run_tune(KERNEL.replace("@main", '@"a \\22b\\22 } // é"'))
    assert result.model.verdict != "not_run" and not check([result.spec]).findings


@pytest.mark.slow
def test_the_cpu_runs_every_kind_with_real_and_synthetic_weights(run_tune, tmp_path):
    index = rt.ParameterIndex()
    index.add_buffer("hidden.bias", np.ones(768, np.float32))
    index.create_archive_file(str(tmp_path / "bias.irpa"))
    convolution = models.convolution("conv_2d_nhwc_hwcf", "2x10x10x8xf32", "3x3x8x16xf32", "2x8x8x16xf32")
    mlp = (ROOT / "examples/mlp.mlir").read_text()
    text = mlp + convolution.replace("@main", "@convolve") + models.softmax().replace("@main", "@normalize")
    weights = [f"mlp={tmp_path / 'bias.irpa'}"]
    result = run_tune(text, "auto", trials=3, jobs=2, parameters=weights, compiler_flags=SLOW_DEFAULT)
    of_timing = ("as long as its floor", "speed varied")  # These depend on what else the machine is doing.
    assert result.target == "cpu" and [w for w in result.warnings if not any(s in w for s in of_timing)] == []
    assert sorted(d.kind for d in result.dispatches) == [
        "contraction",
        "contraction",
        "convolution",
        "reduction",
    ]
    assert all(d.trials["ok"] >= 2 and d.trials.keys() <= {"ok", "duplicate"} for d in result.dispatches)
    assert result.spec and any(d.outcome == "improved" for d in result.dispatches)
    assert result.model.verdict == "faster" and result.model.outputs_match
    assert (list(result.basis.weights_by_file.values()), result.basis.synthetic_weights) == ([1], 2)


def test_the_kernel_of_these_tests_has_the_default_that_they_assume():
    assert threads(read(KERNEL).dispatches[0].default.text) == DEFAULT_THREADS


@pytest.mark.slow
def test_a_run_holds_two_lowerings_and_one_evaluator_builds_for_both(tmp_path):
    source, options = Source(str(write(tmp_path, matmul(32, 32, 65536)))), Options(target="gfx942", jobs=1)
    split = ("--iree-dispatch-creation-enable-split-reduction", "--iree-rocm-waves-per-eu=2")
    with open_context(source, options, Selection(), compiles=True, runs=False) as context:
        lowerings = [
            context.lower(context.own.with_flags(flags)).lowering for flags in ((), split, split[1:])
        ]
        assert context.lower(context.own.with_flags(split)).lowering is lowerings[1]
        built = context.evaluator.build([Candidate(d, DEFAULT) for one in lowerings for d in one.dispatches])
    assert [(one.flags, len(one.dispatches)) for one in lowerings] == [((), 1), (split, 2), (split[1:], 1)]
    assert lowerings[0].dispatches[0].name == lowerings[2].dispatches[0].name
    assert all(isinstance(artifact, Artifact) for artifact in built) and built[0] is not built[3]


@pytest.mark.slow
def test_guided_search_ends_near_the_best_of_a_recorded_space_and_ahead_of_random(tmp_path):
    name = "mm_4096x4096x4096_f16"
    header, results = read_recorded_space(ROOT / f"benchmarks/spaces/{name}.jsonl.gz")
    [task] = tasks((ROOT / f"benchmarks/kernels/{name}.mlir").read_text(), header["target"])
    task = replace(task, spaces={IREE: recorded_space(task.space, results)})
    best_us = min(time_us for result in results.values() for time_us in result.times_us)

    def found_us(search):
        run = replay_run(
            tmp_path, [task], lambda _, config: results[config], search=search, trials=48, fresh=True
        )
        return run.dispatches[0].time_us

    assert found_us("guided") <= 1.06 * best_us < found_us("random")


def keys_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {*(value if isinstance(value, dict) else ()), *(key for part in inner for key in keys_in(part))}


def test_tune_prints_the_json_that_its_page_shows(cli):
    arguments = "tune", ROOT / "examples/mlp.mlir", "--target", "cpu", "--dry-run", "--json"
    printed = json.loads(cli(*arguments).stdout)
    shown = re.search(r"(?s)\ntune   (.*?)\ncheck ", (ROOT / "docs/reference.md").read_text())[1]
    words = set(re.findall(r"\w+", shown))
    knobs = {name for dispatch in printed["dispatches"] for name in dispatch["knobs"] or ()}
    assert keys_in(printed) - knobs - words == set()
    assert printed["model"]["verdict"] == "not_run" and printed["spec"] is None
