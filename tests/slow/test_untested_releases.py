"""The self-test and the warning. The installed IREE poses as another release, in every process, and may be broken."""

import json
import os
import subprocess
import sys

import pytest

from specmgr.commands.self_test import run_self_test

from support.models import matmul, write
from support.paths import ROOT

NIGHTLY = "3.99.0rc20300101"
SPEC = sorted((ROOT / "examples/specs").glob("*.mlir"))[0]
NO_CONFIG_IS_APPLIED = """
from specmgr.specs import apply
real = apply.apply_spec
apply.apply_spec = lambda compiler, code, spec, verify=True: real(compiler, code, None, verify)
"""
OLD_RUNTIME = """
import iree.runtime
def refuse(*_):
    raise RuntimeError("required module 'hal' version mismatch")
iree.runtime.VmContext = refuse
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give the compiler and the runtime other versions, and run `change` at the start of each Python process."""
    site = tmp_path / "site"
    (package := site / "iree_base_runtime-0.dist-info").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def pose(compiler, runtime=None, change=""):
        (package / "METADATA").write_text(f"Name: iree-base-runtime\nVersion: {runtime or compiler}\n")
        version = f"import iree.compiler.version\niree.compiler.version.VERSION = {compiler!r}\n"
        (site / "sitecustomize.py").write_text(version + change)

    return pose


def test_the_installed_release_passes_every_step():
    steps = run_self_test()
    assert [step for step in steps if step.failure] == []
    assert {"compiling with them for gfx942", "compiling with them for cpu"} < {step.name for step in steps}
    assert any(step.uses_runtime for step in steps)


def test_an_older_release_is_refused_with_the_command_that_mends_it(install, cli):
    install("3.12.0rc20260917")
    error = cli("link", SPEC, status=2).stderr
    assert "needs IREE 3.13 or later, but 3.12.0rc20260917 is installed; run `pip install iree-base-" in error


def test_a_nightly_tunes_with_one_warning_and_its_pass_is_remembered_by_version(install, cli, tmp_path):
    install(NIGHTLY)
    done = cli("tune", write(tmp_path, matmul()), "--target", "gfx942", "--compile-only", "--trials", 2)
    assert done.stderr.startswith(f"warning: IREE {NIGHTLY} is untested.")
    assert (done.stdout + done.stderr).count("is untested") == 1 and "3.13.0 and 3.14.0" in done.stderr

    install(NIGHTLY, change=NO_CONFIG_IS_APPLIED)
    assert "is untested" in cli("link", SPEC).stderr
    install("3.99.0rc20300102", change=NO_CONFIG_IS_APPLIED)
    assert "does not take effect" in cli("link", SPEC, status=2).stderr


def test_the_api_warns_its_caller_once_even_with_no_cache(install, tmp_path, monkeypatch):
    install(NIGHTLY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(write(tmp_path, "", "a-file")))
    script = write(tmp_path, "from specmgr.api import check\n" + f"check([{str(SPEC)!r}])\n" * 2, "user.py")
    done = subprocess.run([sys.executable, "-Walways", script], capture_output=True, text=True, check=True)
    assert done.stdout == "" and done.stderr.count("is untested") == 1
    assert f"user.py:2: UntestedReleaseWarning: IREE {NIGHTLY}" in done.stderr


@pytest.mark.parametrize("call", ["link([spec])", "show([spec])", "diff(spec, spec)"])
def test_the_api_s_readers_of_specs_warn_too(install, tmp_path, call):
    install(NIGHTLY, change="from specmgr.commands import self_test; self_test.run_self_test = list")
    script = write(tmp_path, f"from specmgr.api import *\nspec = {str(SPEC)!r}\n{call}\n", "user.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert f"user.py:3: UntestedReleaseWarning: IREE {NIGHTLY}" in done.stderr


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ("import iree.compiler.api as api; del api.Output", "importing the Python bindings"),
        (
            "from iree.compiler.api import ctypes_dl; del ctypes_dl._initializeGlobalCL",
            "finding the Python bindings: they lack iree.compiler.api.ctypes_dl:_initializeGlobalCL",
        ),
        (
            "import os, iree.compiler.api as api; api.Invocation.execute = lambda _: os._exit(3)",
            "reading a model for cpu: exited with status 3",
        ),
        (
            "from specmgr.iree import release; release.OP_GUARD += '_renamed'",
            "parsing a generated spec for cpu",
        ),
        (
            "from specmgr.specs.matcher import Matcher; real = Matcher.checks\n"
            "never = 'transform.match.operation_name %op [\"absent\"] : !transform.any_op'\n"
            "Matcher.checks = lambda *arguments: [never, *real(*arguments)]",
            "matching its rules for cpu",
        ),
        (
            "import re; from specmgr.iree import code_objects\n"
            "code_objects._CODE_START = re.compile(b'another format')",
            "compiling with them for gfx942: error: the executable holds neither",
        ),
    ],
    ids=["import", "binding", "crash", "syntax", "matching", "code"],
)
def test_a_release_that_fails_is_refused_with_what_broke(install, cli, tmp_path, change, broken):
    install(NIGHTLY, change=change)
    error = cli("check", SPEC, status=2).stderr
    assert f"IREE {NIGHTLY} fails specmgr's self-test at {broken}" in error
    assert "tested releases are 3.13.0 and 3.14.0; run `pip install" in error
    assert not list(tmp_path.glob("cache/specmgr/self-tests/*"))


def test_doctor_warns_of_a_nightly_that_works_and_fails_one_that_does_not(install, cli):
    def checks(status):
        return {
            one["name"]: one for one in json.loads(cli("doctor", "--json", status=status).stdout)["checks"]
        }

    install(NIGHTLY)
    release = checks(0)["release"]
    assert release["status"] == "warning" and f"IREE {NIGHTLY} is untested" in release["message"]
    install("3.99.0rc20300102", change=NO_CONFIG_IS_APPLIED)
    found = checks(1)
    assert "does not take effect" in found["release"]["message"] and found["self-test"]["status"] == "skipped"


def test_a_runtime_that_cannot_load_the_compilers_modules_stops_only_what_runs_code(install, cli, tmp_path):
    install("3.13.0rc20261016", runtime="3.11.0", change=OLD_RUNTIME)
    error = cli("bench", write(tmp_path, matmul()), "--target", "cpu", status=2).stderr
    assert "compiler 3.13.0rc20261016 with its runtime 3.11.0 fails" in error and "version mismatch" in error
    assert "iree-base-runtime==3.13.0" in error
    assert "IREE" not in cli("link", SPEC).stderr
