import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from test_tune import TOOLS

from specmgr import api
from specmgr.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    assert len(commands) == 3
    for command in commands:
        done = subprocess.run(command, shell=True, **beside_examples)
        assert done.returncode == 0, done.stderr
    assert "transform.foreach_match" in (tmp_path / "linked.spec.mlir").read_text()


def test_the_api_s_example_runs_and_every_public_name_is_listed(beside_examples):
    page = (ROOT / "docs/api.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], **beside_examples)
    assert done.returncode == 0 and "main_dispatch_1" in done.stdout, done.stderr
    assert [name for name in api.__all__ if f"`{name}" not in page] == []


def test_every_option_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    spellings = [parameter.opts for command in commands for parameter in command.params]
    assert [
        names for names in spellings if names[0][0] == "-" and not any(name in text for name in names)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
