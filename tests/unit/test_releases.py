"""Which releases of IREE count as tested, and what depends on the release."""

import re
import tomllib
import warnings

import pytest

from specmgr.commands.release_check import require_working_release
from specmgr.iree import release
from specmgr.iree.pipeline_options import available_options
from specmgr.iree.quirks.migrations import migrate
from specmgr.iree.release import TESTED_RELEASES, install_command, is_at_least, is_tested, same_build

from support.paths import ROOT


@pytest.fixture
def install(monkeypatch):
    return lambda version: monkeypatch.setattr(release, "COMPILER_VERSION", version)


def test_a_release_is_tested_under_both_of_its_versions_and_its_other_nightlies_are_not():
    assert all(map(is_tested, ["3.13.0", "3.13.0rc20261016", "3.14.0", "3.14.0rc20261115"]))
    others = [
        "3.12.0",
        "3.14.0rc20261101",
        "3.14.1",
        "3.15.0rc20261201",
        "3.14.0.dev0+5332c68",
        "3.140.0",
        "",
    ]
    assert not any(map(is_tested, others))


@pytest.mark.parametrize(
    ("compiler", "runtime", "same"),
    [
        ("3.14.0rc20261115", "3.14.0", True),
        ("3.15.0rc20261201", "3.15.0rc20261201", True),
        ("3.15.0rc20261215", "3.15.0", True),
        ("3.14.0rc20261115", "3.13.0", False),
        ("3.14.0rc20261101", "3.14.0", False),
        ("3.15.0rc20261201", "3.15.0rc20261202", False),
    ],
)
def test_a_compiler_is_paired_with_its_own_runtime(compiler, runtime, same):
    assert same_build(compiler, runtime) == same


@pytest.mark.parametrize(
    ("version", "expected"),
    [("3.9.0", False), ("3.13.1", False), ("3.14.0rc20261020", True), ("4.0.0", True), ("0.dev0+abc", True)],
)
def test_releases_are_compared_as_numbers(install, version, expected):
    install(version)
    assert is_at_least("3.14") == expected


def test_the_advice_keeps_a_tested_compiler_and_otherwise_names_the_newest():
    assert install_command("3.13.0rc20261016").count("==3.13.0") == 2
    assert install_command("3.15.0rc20261201").count("==3.14.0") == 2


def test_the_releases_that_count_as_tested_are_those_that_ci_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = re.search(r"OLDEST_IREE := (\S+)", (ROOT / "Makefile").read_text())[1]
    [newest] = {one.partition("==")[2] for one in project["optional-dependencies"]["dev"] if "iree" in one}
    assert f"{oldest} and {newest}" == TESTED_RELEASES
    assert f"iree-base-compiler>={oldest.removesuffix('.0')}" in project["dependencies"]


def test_a_tested_release_starts_no_self_test_and_gets_no_warning(install, monkeypatch):
    install("3.13.0rc20261016")
    monkeypatch.setattr(release, "runtime_version", lambda: "3.13.0")
    with warnings.catch_warnings(action="error"):
        require_working_release(runs=True)


def test_an_option_is_left_out_of_a_release_that_lacks_it(install):
    def names(version):
        install(version)
        return {option.name for option in available_options("cpu", None, (), ())}

    assert names("3.15.0rc20261201") - names("3.13.0") == {"early-data-tiling"}


def test_a_spec_is_migrated_only_as_far_as_the_installed_release(install):
    old = (ROOT / "lit_tests/upgrade/attention-properties.mlir").read_text()
    install("3.12.0")
    assert "attention {indexing_maps" in migrate(old)[0] and "#iree_gpu.pipeline<" in migrate(old)[0]
    install("3.13.0")
    assert "attention <indexing_maps" in migrate(old)[0]
