"""The commands on a project, as a user types them."""

import json
import re
import shutil
import subprocess

import pytest

from support.paths import ROOT, TOOLS
from support.spec_kit import EXAMPLES

PAGE = (ROOT / "docs/ci.md").read_text()
LAYER = '[models.layer]\nfile = "examples/layer.mlir"\n'
MLP = '[models.mlp]\nfile = "examples/mlp.mlir"\n'
UP = (EXAMPLES / "specs/up_projection.mlir").read_text()


@pytest.fixture
def project(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    return (tmp_path / "specmgr.toml").write_text


def report(cli, *arguments, status=0):
    return json.loads(cli(arguments[0], "--json", *arguments[1:], status=status).stdout)


def codes(result):
    return [(found["code"], found["file"]) for found in result["findings"]]


def test_the_page_s_project_is_checked_and_its_file_of_flags_works(project, cli, tmp_path):
    project(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)[0])
    result = report(cli, "check", "--strict", status=1)
    assert codes(result) == [("missing-spec", "specmgr.toml")] * 2
    assert [len(rule["matches"]) for rule in result["rules"]] == [1, 1]
    script = re.findall(r"```sh\n(printf.*?)```", PAGE, re.DOTALL)[0]
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=TOOLS, check=True)
    assert (tmp_path / "layer.vmfb").is_file()


def test_tune_bench_and_check_agree_on_a_model_s_spec(project, cli, tmp_path):
    """A rule that matches nothing is kept, so a spec is written whichever config wins."""
    shutil.copy(ROOT / "lit_tests/Inputs/cpu.mlir", tmp_path / "start.mlir")
    project(MLP + 'targets = ["gfx1201", "cpu"]\noutput = "out/{name}.{target}.mlir"\nspecs = "start.mlir"')
    quick = "--warmup", 1, "--rep", 10, "-j", 1
    tuned = report(cli, "tune", "mlp", "--trials", 1, *quick)
    assert (tuned["target"], tuned["spec"]) == ("cpu", "out/mlp.cpu.mlir")
    assert [found["spec"] for found in report(cli, "bench", "mlp", *quick)["results"]] == [
        None,
        tuned["spec"],
    ]
    checked = report(cli, "check", "--target", "cpu")
    assert {rule["file"] for rule in checked["rules"]} == {tuned["spec"], "start.mlir"}
    assert [code for code, file in codes(checked) if file == tuned["spec"]] == []


def test_the_command_line_wins_and_a_file_is_not_a_name(project, cli, tmp_path):
    project(MLP + 'targets = "gfx942"\nfunction = "absent"\npipeline = true')
    assert "absent" in cli("tune", "mlp", "--dry-run", status=2).stderr
    given = "--function", "main", "--no-pipeline", "--target", "cpu"
    result = report(cli, "tune", "mlp", "--dry-run", *given)
    assert (result["target"], result["pipeline"]) == ("cpu", None)
    assert "did you mean 'mlp'" in cli("bench", "mpl", status=2).stderr
    (tmp_path / "mlp").touch()
    assert "mlp is empty" in cli("tune", "mlp", "--dry-run", status=2).stderr


def test_a_machine_with_none_of_the_targets_can_only_compile(project, cli):
    project(LAYER + 'targets = ["gfx908", "gfx1150"]')
    assert "none of layer's targets" in cli("tune", "layer", status=2).stderr
    assert report(cli, "tune", "layer", "--dry-run")["target"] == "gfx908"


def test_a_shared_rule_is_dead_only_if_no_model_of_the_project_has_it(project, cli, tmp_path):
    (tmp_path / "examples/specs/stale.mlir").write_text(UP.replace("[2048]", "[4096]"))
    project('targets = "gfx942"\nspecs = "examples/specs/*.mlir"\n' + MLP + LAYER)
    assert codes(report(cli, "check")) == [("no-match", "examples/specs/stale.mlir")]
    assert codes(report(cli, "check", "mlp")) == []
    alone = report(cli, "check", "examples/specs/up_projection.mlir", "--model", "mlp")
    assert codes(alone) == [("no-match", "examples/specs/up_projection.mlir")]


def test_a_target_selects_the_models_that_list_it(project, cli):
    project(LAYER + 'targets = "gfx942"\nspecs = []\n' + MLP + 'targets = "cpu"')
    assert codes(report(cli, "check", "--target", "gfx942")) == []
    assert codes(report(cli, "check", "--target", "cpu")) == [("missing-spec", "specmgr.toml")]


def test_a_flags_file_from_another_machine_is_checked_with_the_spec_beside_it(project, cli, tmp_path):
    project(LAYER)
    option = "--iree-opt-level=O3"
    (tmp_path / "layer.spec.mlir").write_text(f"// options: {option}\n{UP}")
    assert codes(report(cli, "check")) == [("options-mismatch", "layer.spec.mlir")]
    flags = f"--iree-rocm-target=gfx942\n{option}\n--iree-codegen-tuning-spec-path=/elsewhere/layer.spec.mlir"
    (tmp_path / "layer.spec.flags").write_text(flags)
    result = report(cli, "check")
    assert codes(result) == [("moved-build", "layer.spec.flags")]
    assert (result["targets"], len(result["rules"][0]["matches"])) == (["gfx942"], 1)


def test_specs_that_name_no_target_are_checked_for_that_of_the_output(project, cli, tmp_path):
    project(LAYER + 'specs = "plain.mlir"')
    (tmp_path / "layer.spec.mlir").write_text(UP)
    (tmp_path / "plain.mlir").write_text(UP.replace("// target: gfx942", ""))
    assert report(cli, "check", "--strict")["targets"] == ["gfx942"]


def test_every_format_has_the_same_findings_and_status(project, cli, tmp_path):
    (tmp_path / "typo.mlir").write_text(UP.replace("promote_operands", "promote_operand"))
    given = "check", "typo.mlir", "--target", "gfx942", "--target", "gfx950"
    text = cli(*given, status=1).stderr
    assert text.startswith("typo.mlir:17:") and "only the last" not in text
    assert cli(*given, "--format", "github", status=1).stdout.startswith("::error file=typo.mlir,line=17,")
    [result] = json.loads(cli(*given, "--format", "sarif", status=1).stdout)["runs"][0]["results"]
    assert (result["ruleId"], result["level"]) == ("unknown-key", "error")
    assert "choose one" in cli(*given, "--format", "sarif", "--json", status=2).stderr


def test_a_check_with_nothing_to_check_says_what_to_give(cli):
    assert "give the specs to check" in cli("check", status=2).stderr
