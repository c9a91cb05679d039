from pathlib import Path

import pytest

from specmgr.commands.project.file import load_project
from specmgr.core.errors import InputError

MODEL = '[models.net]\nfile = "net.mlir"\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    return write_file


@pytest.fixture
def load(write):
    def load_text(text):
        write("specmgr.toml", text)
        return load_project()

    return load_text


def test_paths_start_at_the_project_file_wherever_the_command_runs(write, monkeypatch):
    write("build.flags", "--a=1")
    write("lib/one.mlir")
    write("deep/down/pyproject.toml", "[project]\nname = 'uses-specmgr'")
    keys = """
        inputs = ["2x3xf32", "@x.npy", "4xf32=@raw.bin", "2xf32=1e+3 2"]
        parameters = ["scope=w.irpa", "plain.irpa"]
        sizes = ["1x8xi64,@ids.npy:3"]
        targets = "GFX942"
        flags = ["@build.flags"]
        specs = ["lib/*.mlir"]
        budget = "1m30s"
    """
    write("specmgr.toml", MODEL + keys)
    monkeypatch.chdir("deep/down")
    options = (project := load_project()).options("net")
    assert project.model("net").file == Path("../../net.mlir")
    assert options.inputs == ("2x3xf32", "@../../x.npy", "4xf32=@../../raw.bin", "2xf32=1e+3 2")
    assert options.parameters == ("scope=../../w.irpa", "../../plain.irpa")
    assert (options.target, options.sizes, options.budget_s) == ("gfx942", ("1x8xi64,@../../ids.npy:3",), 90)
    assert (options.compiler_flags, options.specs) == (("--a=1",), [Path("../../lib/one.mlir")])
    assert options.output == Path("../../net.gfx942.spec.mlir")


def test_a_signed_number_among_a_call_s_values_is_no_path(write, monkeypatch):
    write("specmgr.toml", MODEL + 'calls = ["step,2xf32=[1,+2],@x.npy:4"]')
    write("down/empty")
    monkeypatch.chdir("down")
    assert load_project().options("net").calls == ("step,2xf32=[1,+2],@../x.npy:4",)


def test_pyproject_holds_a_project_unless_there_is_a_file_of_our_own(write):
    write("pyproject.toml", "[tool.other]\nx = 1\n[tool.specmgr.models.a]\nfile = 'a.mlir'")
    assert list(load_project().models) == ["a"]
    write("specmgr.toml", "\ufeff" + MODEL.replace("\n", "\r\n"))
    assert list(load_project().models) == ["net"]
    assert list(load_project("pyproject.toml").models) == ["a"]


def test_another_program_s_broken_pyproject_is_passed_over(write, monkeypatch):
    write("specmgr.toml", MODEL)
    write("sub/pyproject.toml", "[[[")
    monkeypatch.chdir("sub")
    assert load_project().file == Path("../specmgr.toml")


def test_later_flags_and_a_given_target_win(load):
    shared = 'targets = ["gfx942"]\nflags = ["--a=1", "--b=1", "--c=1"]\nbudget = 5\n'
    project = load(shared + MODEL + 'flags = ["--b=2"]\nbudget = 7')
    options = project.options("net", target="cpu", compiler_flags=["--c", "3"])
    assert options.compiler_flags == ("--a=1", "--b=2", "--c", "3")
    assert (options.target, options.output, options.budget_s) == ("cpu", Path("net.cpu.spec.mlir"), 7)
    assert project.options("net", compiler_flags=["--iree-rocm-target=gfx950"]).target == "gfx950"


def test_a_wildcard_takes_nothing_that_tune_writes(load, write):
    written = ["net.cpu.mlir", "net.cpu.old.mlir", "net.cpu.partial2.mlir", "net.cpu.split.old.mlir"]
    written += ["net.cpu.ranges.mlir", "net.cpu.flags"]
    for name in ["b.mlir", "a[1].mlir", "other.gfx942.mlir", "other.cpu.imported.mlir", *written]:
        write(f"s/{name}")
    shared = (
        'targets = "cpu"\noutput = "s/{name}.{target}.mlir"\nspecs = ["s/b.mlir", "s/a[1].mlir", "s/*"]\n'
    )
    project = load(shared + MODEL + MODEL.replace("net", "other"))
    assert project.specs("net", "cpu") == [Path("s/b.mlir"), Path("s/a[1].mlir")]


def test_a_pattern_may_match_nothing_for_one_target_but_not_for_all(load, write):
    project = load(MODEL + 'targets = ["cpu", "gfx942"]\nspecs = "{target}/*.mlir"')
    with pytest.raises(InputError, match="no file matches"):
        project.specs("net", "cpu")
    write("gfx942/a.mlir")
    assert [project.specs("net", target) for target in ("cpu", "gfx942")] == [[], [Path("gfx942/a.mlir")]]


def test_bench_races_the_build_that_is_current(load, write, tmp_path):
    write("lib.mlir")
    project = load(MODEL + 'specs = "lib.mlir"')

    def contestants():
        return [path.name for path in project.contestants("net", "auto")]

    assert contestants() == ["lib.mlir"]
    write("net.spec.mlir")
    assert contestants() == ["net.spec.mlir"]
    write("net.spec.flags", f"--iree-codegen-tuning-spec-path={tmp_path}/net.spec.mlir")
    assert contestants() == ["net.spec.flags"]
    write("net.spec.flags", f"--iree-codegen-tuning-spec-path={tmp_path}/net.spec.old.mlir")
    assert contestants() == ["net.spec.mlir"]
    write("net.spec.flags", "--iree-codegen-tuning-spec-path=/elsewhere/net.spec.mlir")
    assert contestants() == ["net.spec.flags"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (MODEL + "target = 'cpu'", 3, "unknown key 'target' in [models.net]; did you mean 'targets'?"),
        (MODEL + "compiler-flags = []", 3, "did you mean 'flags'?"),
        (MODEL + "spec = 'a'", 3, "'output', which tune writes, or 'specs'"),
        (MODEL + "zebra = 1", 3, "the keys are file, function,"),
        ("\n[model.net]\nfile = 'a'", 2, "did you mean 'models'?"),
        ("inputs = []\n" + MODEL, 1, "it belongs in [models.NAME]"),
        ("[tool.specmgr]\nflag = []", 2, "in [tool.specmgr]; did you mean 'flags'?"),
        ("[models.net]\nfunction = 'f'", 1, "has no 'file'"),
        ("[[models]]\nfile = 'a'", 1, "must be a table, as in [models.NAME]"),
        ("[models]\nnet = 'a.mlir'", 2, "must be a table, as in [models.net]"),
        ("[models.'a/b']\nfile = 'a'", 0, "cannot name a model"),
        ("[models.llama3.1]\nfile = 'a'", 1, 'write [models."llama3.1"]'),
        ("", 0, "there is no model"),
        ("[models.net\n", 0, "this is not TOML"),
        (MODEL + "inputs = [1]", 3, "must be a list of strings"),
        (MODEL + "function = ''", 3, "must be a string"),
        (MODEL + "pipeline = 'yes'", 3, "true or false"),
        (MODEL + "budget = 'soon'", 3, "is not a duration"),
        (MODEL + "budget = 0", 3, "more than 0"),
        (MODEL + "flags = '--a=1 --b=2'", 3, "holds several flags"),
        (MODEL + "targets = ['auto']", 3, "leave 'targets' out"),
        (MODEL + "targets = 'gfx942, cpu'", 3, "is not one target"),
        (MODEL + "output = '{chip}.mlir'", 3, "but not {chip}"),
        (MODEL + "output = '{target}.mlir'", 3, "has no 'targets'"),
        (MODEL + "output = 'tuned/'", 3, "must name a file"),
        ("output = 'a.mlir'\n" + MODEL + "targets = ['cpu', 'gfx942']", 1, "must hold {target}"),
        ("output = 'a.mlir'\n" + MODEL + MODEL.replace("net", "b"), 4, "net and b both write a.mlir"),
    ],
)
def test_a_fault_is_named_with_its_line(load, text, line, words):
    with pytest.raises(InputError) as raised:
        load(text)
    assert words in str(raised.value)
    assert str(raised.value).startswith(f"specmgr.toml:{line}:1: error" if line else "specmgr.toml: error")


def test_an_unknown_model_gets_a_suggestion(load):
    with pytest.raises(InputError, match="did you mean 'net'"):
        load(MODEL).model("nett")


def test_a_file_that_is_nested_very_deeply_is_bad_input(tmp_path):
    (file := tmp_path / "specmgr.toml").write_text(f"flags = {'[' * 100_000}{']' * 100_000}")
    with pytest.raises(InputError, match="nested too deeply"):
        load_project(file)
