import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SUITE = Path(__file__).parent.parent / "lit_tests"
TESTS = sorted(path.relative_to(SUITE) for path in SUITE.rglob("*.mlir") if "Inputs" not in path.parts)


@pytest.mark.parametrize("test", TESTS, ids=str)
def test_lit(test, tmp_path):
    lit = Path(sys.executable).with_name("lit")
    done = subprocess.run([lit, "-v", f"-Doutput={tmp_path}", SUITE / test], capture_output=True, text=True)
    assert done.returncode == 0 and "Passed: 1" in done.stdout, done.stdout + done.stderr


def test_the_lit_tests_in_the_docs_pass(tmp_path):
    page = (SUITE.parent / "docs/ci.md").read_text()
    [config], [bare, whole] = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("python", "mlir")
    )
    shutil.copytree(SUITE.parent / "examples/specs", tmp_path / "specs")
    folder = tmp_path / "tests"
    folder.mkdir()
    (folder / "lit.cfg").write_text(config + f"config.environment['PYTHONPATH'] = {str(SUITE.parent)!r}\n")
    (folder / "bare.mlir").write_text(bare)
    (folder / "whole.mlir").write_text(whole + re.sub(r"//.*", "", bare))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["lit", "-v", "-j1", folder], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert "Passed: 2" in done.stdout, done.stdout + done.stderr
