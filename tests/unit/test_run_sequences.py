"""No sequence of runs leaves a user with a slower build, one that does not build, or less than they had."""

import pickle
import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from specmgr.api import Options, load_project, tune
from specmgr.core.records import DEFAULT
from specmgr.iree.flags import checked_flags
from specmgr.iree.release import PASSES_FLAG, SPEC_PATH_FLAG

from support.replayed_specs import SpecReplayCompiler, toy_rules, toy_spec
from support.toy_variants import kernel, options_on, recording, stand_in
from support.toys import CHIP, toy_config

PROJECT = '[models.net]\nfile = "net.mlir"\ntargets = "gfx942"\noutput = "tuned/net.spec.mlir"\n'


def dispatches(on):
    """Tuning gains more than either option alone, and less than both."""
    first = kernel("gathered", 250, 150) if "im2col" in on else kernel("direct", 500, 200)
    return [first, kernel("packed", 100, 50) if "data-tiling" in on else kernel("plain", 300, 200)]


def built_us(flags):
    """Return the model's time with these flags, read as `iree-compile` does from the current folder."""
    flags = [word for f in flags for word in (shlex.split(Path(f[1:]).read_text()) if f[0] == "@" else [f])]
    paths = re.findall(r'tuning-spec-path="?([^"\n]*)', "\n".join(flags))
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


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Tune net.mlir from the current folder, into net.spec.mlir."""
    monkeypatch.chdir(tmp_path)
    (model := tmp_path / "net.mlir").write_text("module {}")

    def tuned(*flags, compiler=SpecReplayCompiler, **options):
        stand_in(monkeypatch, CHIP, dispatches, lambda on: compiler, user_flags=checked_flags(flags))
        usual = {"search": "random", "trials": 6, "db": tmp_path / "trials.db", "output": "net.spec.mlir"}
        return tune(model, Options(compiler_flags=flags, **usual | options))

    return tuned


def test_a_flags_file_comes_to_name_a_later_spec_unless_it_is_an_input(run):
    Path("net.spec.flags").write_text("--iree-opt-data-tiling\n")
    assert "is an input" in run("@net.spec.flags").warnings[0] and built_us(["@net.spec.flags"]) == 600
    run("--iree-opt-data-tiling")
    assert built_us(["@net.spec.flags"]) < 300


def test_a_flags_file_that_names_a_spec_elsewhere_races_with_that_one_and_is_kept_as_it_was(run):
    Path("good").mkdir()
    run(output="good/net.spec.mlir")
    Path("net.spec.flags").write_text(text := f"{SPEC_PATH_FLAG}=good/net.spec.mlir\n")
    Path("net.spec.mlir").write_text(toy_spec({"elsewhere": toy_config(1)}))
    before_us = built_us(["@net.spec.flags"])
    run(trials=1, fresh=True, vmfb="net.vmfb")
    assert module_us() == built_us(["@net.spec.flags"]) == before_us < 800
    assert Path("net.spec.old/1/net.spec.flags.orig").read_text() == text


def test_a_build_that_stays_leaves_the_file_beside_it_alone(run):
    assert run(pipeline=True, trials=1).spec is None
    Path("net.spec.mlir").write_text("// By hand")
    assert run(trials=1, vmfb="net.vmfb").kept is None and Path("net.spec.mlir").read_text() == "// By hand"


def test_a_build_without_the_user_s_passes_does_not_race(run):
    run(f"{PASSES_FLAG}=builtin.module(canonicalize)", pipeline=True)
    result = run(f"{PASSES_FLAG}=builtin.module(cse)")
    assert "(cse" in Path("net.spec.flags").read_text() and "did not race" in result.warnings[0]


def test_a_spec_that_was_tuned_under_other_flags_is_not_replaced_in_silence(run):
    class Compiler(SpecReplayCompiler):
        def other_options(self, specs, flags):
            return ["options-mismatch"]

    run("--iree-opt-data-tiling")
    assert "net.spec.old/1" in run(compiler=Compiler).warnings[0]


@pytest.mark.parametrize("value", ["{}", "scope={}", "one={0},two={0}"])
def test_the_paths_in_the_user_s_flags_start_from_the_same_folder_as_the_others(run, monkeypatch, value):
    Path("out").mkdir()
    Path("in").mkdir()
    monkeypatch.chdir("in")
    Path("weights.irpa").touch()
    run(
        f"--iree-parameter-import={value.format('weights.irpa')}",
        pipeline=True,
        output="../out/net.spec.mlir",
    )
    assert f"={value.format('../in/weights.irpa')}\n" in Path("../out/net.spec.flags").read_text()


def test_an_output_behind_a_link_and_dots_is_named_where_it_is(run):
    Path("far/away").mkdir(parents=True)
    Path("link").symlink_to("far/away")
    assert "@far/net.spec.flags" in run(pipeline=True, output="link/../net.spec.mlir").command
