import os
import re
import shutil
import subprocess
import sys

import pytest

from specmgr import api

from support.paths import PAGES, ROOT, TOOLS


@pytest.fixture
def beside_examples(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return {
        "cwd": tmp_path,
        "env": os.environ | {"PATH": TOOLS["PATH"]},
        "capture_output": True,
        "text": True,
    }


def test_the_readme_s_commands_run_as_written(beside_examples, tmp_path):
    commands = re.findall(r"^specmgr (?:tune|link|check) .*", PAGES[0].read_text(), re.MULTILINE)
    assert len(commands) == 4
    for command in commands:
        done = subprocess.run(command, shell=True, **beside_examples)
        assert done.returncode == 0, done.stderr
    assert "--iree-hal-target-device" in (tmp_path / "mlp.spec.flags").read_text()
    assert "transform.foreach_match" in (tmp_path / "linked.spec.mlir").read_text()


def test_the_api_s_example_runs_and_every_public_name_is_listed(beside_examples):
    page = (ROOT / "docs/reference.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], **beside_examples)
    assert done.returncode == 0 and "main_dispatch_1" in done.stdout, done.stderr
    assert [name for name in api.__all__ if f"`{name}" not in page] == []
