"""No sequence of runs leaves a project with a slower build, one that does not build, or less than it had."""

import pickle
import random
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from specmgr.api import load_project, tune
from specmgr.core.records import DEFAULT
from specmgr.iree.release import SPEC_PATH_FLAG

from support.replayed_specs import SpecReplayCompiler, toy_rules
from support.toy_variants import kernel, options_on, recording, stand_in
from support.toys import CHIP

PROJECT = '[models.net]\nfile = "net.mlir"\ntargets = "gfx942"\noutput = "tuned/net.spec.mlir"\n'


def dispatches(on):
    """Tuning gains more than either option alone, and less than both."""
    first = kernel("gathered", 250, 150) if "im2col" in on else kernel("direct", 500, 200)
    return [first, kernel("packed", 100, 50) if "data-tiling" in on else kernel("plain", 300, 200)]


def built_us(flags):
    """Return the model's time with these flags, read as `iree-compile` does from the current folder."""
    flags = [word for f in flags for word in (shlex.split(Path(f[1:]).read_text()) if f[0] == "@" else [f])]
    paths = [flag.partition("=")[2] for flag in flags if flag.startswith(SPEC_PATH_FLAG)]
    rules = toy_rules("".join(Path(path).read_text() for path in paths))
    return sum(recording(d, rules.get(d.name, DEFAULT)).times_us[0] for d in dispatches(options_on(flags)))


def shipped_us():
    """Return the time of the build that the project's page tells a user to ship."""
    model = load_project().model("net")
    flags_file, spec = model.flags_file("gfx942"), model.output("gfx942")
    return built_us(
        [f"@{flags_file}"] if flags_file else [f"{SPEC_PATH_FLAG}={spec}"] if spec.exists() else []
    )


def module_us():
    return pickle.loads(Path("net.vmfb").read_bytes()).times_us[0] if Path("net.vmfb").exists() else 800


def specs_and_modules():
    return {path.read_bytes() for pattern in ("*.spec.mlir", "*.vmfb") for path in Path().rglob(pattern)}


@pytest.mark.parametrize("seed", [*range(4), 21, 22, 27])
def test_builds_only_get_faster_and_all_that_is_replaced_is_kept(tmp_path, monkeypatch, seed):
    chance, folder = random.Random(seed), tmp_path / "project"
    (folder / "tuned").mkdir(parents=True)
    (folder / "net.mlir").write_text("module {}")
    (folder / "specmgr.toml").write_text(PROJECT)
    monkeypatch.chdir(folder)
    stand_in(monkeypatch, CHIP, dispatches, lambda on: SpecReplayCompiler)
    for step in range(6):
        if chance.random() < 0.4:
            monkeypatch.chdir(folder := folder.rename(tmp_path / f"moved {step}"))
        before = shipped_us(), module_us(), specs_and_modules()
        monkeypatch.chdir(chance.choice([folder, tmp_path]))
        options = replace(
            load_project(folder / "specmgr.toml").options("net", target="gfx942"),
            pipeline=chance.random() < 0.5,
            vmfb=folder / "net.vmfb" if chance.random() < 0.5 else None,
            db=tmp_path / f"{chance.randrange(3)}.db",
            search="random",
            trials=chance.choice([1, 2, 6]),
            budget_s=chance.choice([None, 0.01]),
            seed=chance.randrange(100),
        )
        result = tune(folder / "net.mlir", options)
        monkeypatch.chdir(folder)

        assert shipped_us() <= before[0] and module_us() <= before[1] and specs_and_modules() >= before[2]
        assert not result.vmfb or module_us() == pytest.approx(shipped_us())
        assert {path.name for path in Path("tuned").glob("*.mlir")} <= {"net.spec.mlir"}
        for path in Path("tuned").rglob("*.flags"):
            assert str(tmp_path) not in path.read_text() and built_us([f"@{path}"]) <= 800
    assert shipped_us() < 800
