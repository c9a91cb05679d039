"""What commands replace is kept, and what they make of a private file stays private."""

import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from specmgr.api import Options, db_merge, load_project, report, tune
from specmgr.model.importers.keep import keep_import
from specmgr.model.open import open_model
from specmgr.store import Store, default_path

from support.models import matmul, write
from support.onnx_models import linear, save
from support.spec_kit import MODEL, rule, spec
from support.stored_runs import add_run, searched


@pytest.fixture(autouse=True)
def usual_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = os.umask(0o022)
    yield
    os.umask(old)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "output", "kept"),
    [
        ("report", "report.html", "report.html.old"),
        ("link a.mlir -o out.mlir", "out.mlir", "out.old"),
        ("upgrade a.mlir --target gfx942 -o out.mlir", "out.mlir", "out.old"),
        (f"materialize {MODEL} --spec a.mlir --target gfx942 -o out.mlir", "out.mlir", "out.old"),
    ],
    ids=["report", "link", "upgrade", "materialize"],
)
def test_a_file_that_is_replaced_is_kept_once(cli, tmp_path, command, output, kept):
    add_run(default_path(), {"a": searched("a")})
    write(tmp_path, spec(rule("a", 128, 32)), "a.mlir")
    write(tmp_path, "mine", output).chmod(0o600)
    assert f"is kept as {kept}/1/{output}" in cli(*command.split()).stderr
    assert "is kept" not in cli(*command.split()).stderr
    [copy] = tmp_path.glob(f"{kept}/*/*")
    assert copy.read_text() == "mine" and mode(copy) == mode(output) == 0o600
    assert {path.name for path in tmp_path.glob("*.mlir")} <= {"a.mlir", output}


@pytest.mark.slow
def test_tune_keeps_the_report_that_it_replaces(cli, tmp_path):
    write(tmp_path, "mine", "run.html")
    model = write(tmp_path, matmul())
    cli("tune", model, "--target", "gfx942", "--compile-only", "--trials", 1, "-j", 1, "--report", "run.html")
    assert Path("run.html.old/1/run.html").read_text() == "mine"


def test_a_project_s_wildcard_takes_no_kept_copy(tmp_path):
    Path("specs/all.old/1").mkdir(parents=True)
    for name in ("specs/all.mlir", "specs/all.old/1/all.mlir"):
        Path(name).touch()
    write(tmp_path, "[models.m]\nfile = 'm.mlir'\nspecs = 'specs/**/*.mlir'", "specmgr.toml")
    assert load_project().specs("m", "auto") == [Path("specs/all.mlir")]


@pytest.mark.slow
def test_imported_weights_are_no_more_readable_than_their_model(tmp_path):
    model = open_model(save(linear(), tmp_path / "models/net.onnx", external=True))
    assert mode(tmp_path / "cache/specmgr") == 0o700
    for closed, bits, expected in [
        ("models/net.data", 0o644, 0o644),
        ("models/net.data", 0o640, 0o640),
        ("models", 0o700, 0o600),
    ]:
        Path(closed).chmod(bits)
        assert {mode(path) for path in keep_import(model, Path("net.spec.mlir"))} == {expected}


def test_a_cache_that_is_open_to_others_is_closed(tmp_path):
    default_path().parent.mkdir(0o755, parents=True)
    Store(default_path()).close()
    assert mode(default_path().parent) == 0o700


@pytest.mark.slow
@pytest.mark.parametrize("bits", [0o600, 0o644])
def test_a_new_store_is_no_more_readable_than_its_sources(tmp_path, db, bits):
    (model := write(tmp_path, matmul())).chmod(bits)
    tune(model, Options(target="gfx942", compile_only=True, trials=1, jobs=1, db=db))
    db_merge([db], "merged.db")
    assert mode(db) == mode("merged.db") == bits


@pytest.mark.parametrize("format", ["html", "json", "csv"])
def test_a_report_names_no_home_folder(db, monkeypatch, format):
    monkeypatch.setenv("HOME", "/scratch/zoë-k")
    *trials, last = searched("a")
    failed = replace(last, message="see\n/scratch/zoë-k/log and /home/colleague/log")
    add_run(db, {"a": [*trials, failed]}, model="/scratch/zoë-k/net.mlir")
    text = report(db, format=format)
    assert "/scratch/zo" not in text and "colleague" not in text
    assert ("~/log" if format == "csv" else "~/net.mlir") in text
