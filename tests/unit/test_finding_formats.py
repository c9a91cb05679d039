import json
import re
from urllib.parse import unquote

import pytest

from specmgr.specs.lint.results import DESCRIPTIONS, format_findings
from specmgr.specs.spec import Finding

from support.paths import ROOT


@pytest.fixture(autouse=True)
def in_a_subfolder(tmp_path, monkeypatch):
    (tmp_path / "repository/.git").mkdir(parents=True)
    (tmp_path / "repository/sub").mkdir()
    monkeypatch.chdir(tmp_path / "repository/sub")


def finding(file="a.mlir", line=7, message="wrong"):
    return Finding("no-match", "warning", file, line, "rule", message, 3)


def sarif_results(*findings):
    return json.loads(format_findings(findings, "sarif"))["runs"][0]["results"]


def test_an_annotation_has_the_path_from_the_repository_s_root():
    assert format_findings([finding(), finding("../b.mlir", 0)], "github").splitlines() == [
        "::warning file=sub/a.mlir,line=7,col=3,title=specmgr no-match::sub/a.mlir:7: wrong",
        "::warning file=b.mlir,title=specmgr no-match::b.mlir: wrong",
    ]


def test_a_notice_counts_the_annotations_that_github_drops():
    assert "::notice" not in format_findings([finding()] * 10, "github")
    *annotations, notice = format_findings([finding()] * 13, "github").splitlines()
    assert len(annotations) == 13 and notice.startswith("::notice") and notice.endswith("3 more")


def test_names_stay_text_in_an_annotation():
    [line] = format_findings(
        [finding("a,line=1::50%.mlir", message="x\r\n::notice::%0A")], "github"
    ).splitlines()
    _, command, message = line.split("::", 2)
    properties = dict(pair.split("=", 1) for pair in command.partition(" ")[2].split(","))
    assert (unquote(properties["file"]), properties["line"]) == ("sub/a,line=1::50%.mlir", "7")
    assert unquote(message).endswith(r"x\r\n::notice::%0A")


def test_sarif_has_a_uri_and_a_line_for_each_finding(tmp_path):
    results = sarif_results(finding("é #1.mlir"), finding("../../outside.mlir", 0))
    places = [result["locations"][0]["physicalLocation"] for result in results]
    assert [(place["artifactLocation"]["uri"], place["region"]["startLine"]) for place in places] == [
        ("sub/%C3%A9%20%231.mlir", 7),
        ((tmp_path / "outside.mlir").as_uri(), 1),
    ]
    assert (results[0]["ruleId"], results[0]["level"]) == ("no-match", "warning")
    assert sarif_results() == []


def test_names_stay_text_in_sarif():
    [result] = sarif_results(finding(message="@{0} [here](1) has m = [512]"))
    assert result["message"]["text"] == "@{{0}} [here] (1) has m = [512]"


def test_every_code_in_the_docs_has_a_description():
    rows = re.findall(r"^\| (`.*`) \| (?:error|warning)", (ROOT / "docs/specs.md").read_text(), re.MULTILINE)
    codes = set(re.findall(r"[\w-]+", " ".join(rows)))
    assert len(codes) > 10 and codes <= DESCRIPTIONS.keys()
