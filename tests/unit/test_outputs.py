"""Outputs are checked before any work is done."""

import os
from pathlib import Path

import pytest

from specmgr.api import InputError, Options, tune
from specmgr.tuning.output import check_outputs


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.mlir", "old.mlir", "w.irpa", "x.npy", "flags"):
        Path(name).write_text("module {}")
    Path("alias").symlink_to("absent")
    os.link("model.mlir", "same.mlir")


@pytest.mark.parametrize(
    ("options", "report"),
    [
        ({"output": "x"}, "x"),
        ({}, "model.spec.mlir"),
        ({"output": "x", "db": "./x"}, None),
        ({"output": "alias", "db": "absent"}, None),
        ({"db": "x"}, "x"),
        ({"db": "model.mlir"}, None),
        ({"output": "same.mlir"}, None),
        ({"output": "old.mlir", "specs": ["old.mlir"]}, None),
        ({"output": "w.irpa", "parameters": ["m=w.irpa"]}, None),
        ({"inputs": ["@x.npy"]}, "x.npy"),
        ({"output": "flags", "compiler_flags": ["@flags"]}, None),
    ],
)
def test_an_output_may_not_be_an_input_or_another_output(options, report):
    with pytest.raises(InputError, match="is also an input or another output"):
        check_outputs("model.mlir", Options(**options), report and Path(report))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "/proc/spec.mlir"}, "cannot write /proc/spec.mlir"),
        ({"db": "/proc/trials.db"}, "cannot write /proc/trials.db"),
        ({"db": "/proc/new/trials.db"}, "cannot open the results store"),
        ({"output": "new/"}, "is a folder"),
        ({"output": "new/spec.mlir"}, "there is no folder new"),
    ],
)
def test_a_run_does_not_start_with_an_output_that_it_cannot_write(options, message):
    """Not even root can write to /proc. A unit test may start no process, so the run ends before any."""
    with pytest.raises(InputError, match=message):
        tune("model.mlir", Options(**options))


def test_outputs_that_are_no_files_may_be_the_same():
    assert check_outputs("model.mlir", Options(output=os.devnull), Path(os.devnull)) is None
