"""A disk with no room is named as the cause, and nothing else gets the blame."""

import contextlib
import resource
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from specmgr.api import Options, SpecmgrError, db_list, db_merge, tune
from specmgr.core.records import DEFAULT
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Target
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.protocols import BuildSettings

from support.models import matmul, read, write
from support.spec_kit import rule, spec
from support.stored_runs import add_run, searched


@contextlib.contextmanager
def no_room():
    """Let no file grow, in this process or in those that it starts."""
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)


@pytest.mark.slow
def test_a_candidate_does_not_fail_for_lack_of_temporary_space(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    [dispatch] = read(matmul()).dispatches
    builder = LocalBuilder(BuildSettings("hip", Target.parse("gfx942").flags, "gfx942", 60))
    message = f"temporary files in {tmp_path}: .* set TMPDIR"
    with pytest.raises(SpecmgrError, match=message), contextlib.closing(builder), no_room():
        builder.build(Candidate(dispatch, DEFAULT), final=False)


@pytest.mark.slow
def test_a_run_with_no_temporary_folder_stops_before_any_trial(tmp_path, monkeypatch, db):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "gone"))
    with pytest.raises(SpecmgrError, match=r"temporary files in .*gone"):
        tune(write(tmp_path, matmul()), Options(target="gfx942", compile_only=True, trials=1, jobs=1, db=db))
    assert not db_list(db).runs


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("output", [[], ["-o", "/dev/full"]], ids=["standard output", "file"])
def test_link_says_that_the_disk_is_full(tmp_path, output):
    command = [sys.executable, "-m", "specmgr", "link", write(tmp_path, spec(rule("a", 128, 32))), *output]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.endswith(": No space left on device\n")
    assert done.stderr.splitlines()[-1].startswith("error: cannot write") and "linked" not in done.stderr


def test_a_merge_blames_the_store_that_cannot_grow(tmp_path, db, monkeypatch):
    add_run(db, {"a": searched("a")})
    add_run(other := tmp_path / "other.db", {"b": searched("b", 200)})
    connect = sqlite3.connect

    def with_no_room(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the present size.
        return connection

    monkeypatch.setattr(sqlite3, "connect", with_no_room)
    with pytest.raises(SpecmgrError, match=f"{db}: database or disk is full"):
        db_merge([other], db)
    assert len(db_list(db).runs) == 1
