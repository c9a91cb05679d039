"""Builds as each release wrote them, in tests/released. Those of 0.2.0 name their specs by where they were then."""

import shutil

import pytest

from specmgr.api import InputError, check, diff, link, materialize, show
from specmgr.iree.release import COMPILER_VERSION

from support.paths import ROOT

BUILDS = {"0.1.0/deep.spec.mlir": 1, "0.2.0/deep.spec.flags": 1, "0.2.0/rows.spec.flags": 2}
PROJECT = '[models.rows]\nfile = "rows.mlir"\npipeline = true\nsizes = ["128x256", "512x256"]\n'


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/released", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def codes(result):
    return {finding.code for finding in result.findings} - {"compiler-mismatch"}


@pytest.mark.slow
@pytest.mark.parametrize(("build", "kernels"), BUILDS.items())
def test_every_rule_of_a_released_build_still_takes_effect(build, kernels):
    model = build.partition(".spec")[0] + ".mlir"
    choices = materialize(model, [build], target="gfx942").choices
    assert [choice.chosen_by for choice in choices].count("rule") == kernels
    checked = check([build], model=model)
    assert codes(checked) <= {"moved-build"} and all(rule.matches for rule in checked.rules)
    assert len(show([build]).rules) == len(checked.rules)


def test_check_says_when_iree_compile_would_not_find_a_moved_build_s_specs():
    assert codes(check(["0.2.0/deep.spec.flags"])) == {"moved-build"}


@pytest.mark.slow
def test_a_range_spec_is_read_like_any_other():
    ranges = "0.2.0/rows.spec.ranges.mlir"
    assert codes(check([ranges])) == set() and "ranges" in str(show([ranges]).rules[0].knobs)
    assert link([ranges, ranges]).rules == len(show([ranges]).rules)


@pytest.mark.slow
def test_diff_lists_the_options_that_differ(tmp_path, cli):
    old = tmp_path / "0.2.0/deep.spec.flags"
    old.with_name("deep.flags").write_text(old.read_text().replace("data-tiling=false", "data-tiling=true"))
    assert list(diff(old, old.with_name("deep.flags")).options) == ["--iree-opt-data-tiling"]
    assert "--iree-opt-data-tiling" in cli("diff", old, old.with_name("deep.flags")).stdout


@pytest.mark.slow
def test_a_project_s_build_passes_a_strict_check_until_it_has_a_bad_flag(tmp_path, cli):
    for path in tmp_path.glob("0.2.0/rows.*"):
        here = path.read_text().replace("/srv/models/", "").replace("3.14.0rc20261115", COMPILER_VERSION)
        (tmp_path / path.name).write_text(here)
    (tmp_path / "specmgr.toml").write_text(PROJECT + 'targets = "gfx942"\noutput = "rows.spec.mlir"\n')
    cli("check", "--strict")
    with (tmp_path / "rows.spec.flags").open("a") as flags:
        flags.write("--iree-no-such-flag\n")
    done = cli("check", "--strict", status=2)
    assert "--iree-no-such-flag" in done.stdout + done.stderr


def test_a_flags_file_is_refused_by_name_where_only_a_spec_will_do():
    with pytest.raises(InputError, match="is a flags file"):
        link(["0.2.0/deep.spec.flags"])


def test_a_flag_that_names_a_missing_file_is_not_blamed_on_the_target():
    flags = ["--iree-parameter-import=absent.irpa", "--iree-parameter-import-keys=weight"]
    with pytest.raises(InputError, match=r"absent\.irpa"):
        check(["0.1.0/deep.spec.mlir"], model="0.1.0/deep.mlir", compiler_flags=flags)
