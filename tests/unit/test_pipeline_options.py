"""The table of options, the moves among them, flags files, and what a variant could reach."""

import shlex

import pytest

from specmgr.api import InputError, Options
from specmgr.iree.flags import passes_flag, passes_in
from specmgr.iree.ir.split_ops import SplittableOp
from specmgr.iree.pipeline_options import OPTIONS, available_options, flags_of, option_differences
from specmgr.specs.build import Build, flags_file_text
from specmgr.specs.spec import Stage
from specmgr.tuning.pipeline.pool import TaskOutlook, remaining_shares
from specmgr.tuning.pipeline.variants import Moves, split_options

BY_NAME = {option.name: option for option in OPTIONS}


def names(backend="hip", kinds=None, fixed="", allowed=()):
    return {option.name for option in available_options(backend, kinds, tuple(fixed.split()), allowed)}


def test_names_are_unique_and_partners_are_in_the_table_and_change_no_results():
    assert len(BY_NAME) == len(OPTIONS)
    assert not any(BY_NAME[name].risk for option in OPTIONS for name in option.partners)


def test_an_option_is_open_only_for_its_targets_and_its_kinds_of_op():
    assert "horizontal-fusion" in names("cuda") - names("cpu")
    assert "im2col" in names(kinds={"convolution"}) - names(kinds={"contraction"})


def test_the_users_flags_close_an_option_in_any_spelling_and_through_an_optimization_level():
    assert names() - names(fixed="-iree-opt-data-tiling=false") == {"data-tiling"}
    implied = {"outer-concat", "aggressive-fusion", "generalize-matmul"}
    assert names() - names(fixed="--iree-opt-level=O2") == implied


def test_an_options_passes_run_after_the_users():
    flags = flags_of([BY_NAME["channels-last"]], passes_flag("canonicalize"))
    assert passes_in(flags) == "canonicalize, iree-preprocessing-transpose-convolution-pipeline"


def test_options_that_rule_each_other_out_replace_each_other():
    moves = Moves(OPTIONS)
    assert moves.with_option([BY_NAME["channels-last"]], BY_NAME["channels-last-hwcf"]) == {
        BY_NAME["channels-last-hwcf"]
    }


@pytest.mark.parametrize(
    ("tuned", "used", "differences"),
    [
        ("--iree-opt-data-tiling", "-iree-opt-data-tiling=true --iree-rocm-target=gfx942", []),
        ("", "--iree-opt-data-tiling=false --iree-hal-dump-executable-files-to=x", []),
        ("--iree-opt-outer-dim-concat --iree-opt-strip-assertions", "--iree-opt-level=O1", []),
        ("--iree-opt-data-tiling", "", ["without --iree-opt-data-tiling"]),
        ("", "--iree-rocm-waves-per-eu=2", ["with --iree-rocm-waves-per-eu=2"]),
    ],
)
def test_options_are_compared_by_what_they_mean(tuned, used, differences):
    assert option_differences(tuple(tuned.split()), tuple(used.split())) == differences


@pytest.mark.parametrize("backend", ["hip", "cuda"])
@pytest.mark.parametrize("name", [None, 'a {a} "spec"\\', "it's"])
def test_a_flags_file_reads_back_as_it_was_written_with_one_flag_on_each_line(tmp_path, backend, name):
    flags = (f"--iree-hal-target-device={backend}", *flags_of([BY_NAME["channels-last-hwcf"]]))
    written, paths = Build(flags), {stage: tmp_path / f"{name}{stage.suffix}" for stage in Stage if name}
    for stage, spec in paths.items():
        spec.write_text(stage.noun)
        written = written.with_spec(stage.noun, stage)
    (path := tmp_path / "m.flags").write_text(text := flags_file_text(written.naming(paths)))
    assert Build.load(path) == written
    assert all(len(shlex.split(line)) == 1 for line in text.splitlines())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": True, "allow": ["strip-asertions"]}, "strip-assertions"),
        ({"allow": ["strip-assertions"]}, "add --pipeline"),
        ({"pipeline": True, "only": ["attention"]}, "--only cannot go with --pipeline"),
        ({"vmfb": "m.vmfb", "compile_only": True}, "a module that has been run"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Options(**options)


def test_only_an_op_that_leaves_compute_units_idle_is_split_and_into_parts_that_divide_it():
    def parts(rows, columns, length):
        op = SplittableOp("op", (length,), rows, columns, 1, "")
        return [option.split.parts for option in split_options([op], units=128)]

    assert parts(128, 256, 65536) == [32, 64, 128]
    assert parts(128, 256, 3 * 7 * 401) == [21]
    assert parts(4096, 4096, 65536) == parts(128, 256, 256) == []


def test_a_task_is_expected_to_come_as_close_to_its_floor_as_its_tuned_peers_but_less_so_with_each_trial():
    def share(trials, best_us=1000):
        peer = TaskOutlook("matmul", "contraction", 30, 50, floor_us=10, cost=0)
        own = TaskOutlook("matmul", "contraction", best_us, trials, floor_us=100, cost=0)
        return remaining_shares({"peer": peer, "own": own})["own"]

    assert share(0) == pytest.approx(0.3) and share(0) < share(4) < share(40) < 1
    assert share(0, best_us=200) == 1
