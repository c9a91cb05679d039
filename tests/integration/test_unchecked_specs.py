"""The mark of a spec that was never checked on the whole model."""

from pathlib import Path

import pytest

from specmgr.api import check, link, show, upgrade
from specmgr.specs.unchecked import with_unchecked

from support import spec_kit
from support.spec_kit import rule, spec

REASON = "the model timed out"
HEADER = "// target: gfx942\n\n"
FIRST, SECOND = (HEADER + spec(rule(name, rows, 64)) for name, rows in (("first", 256), ("second", 512)))


@pytest.fixture(autouse=True)
def specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("marked.mlir").write_text(with_unchecked(FIRST, REASON))
    Path("plain.mlir").write_text(SECOND)


def marks(text):
    Path("shown.mlir").write_text(text)
    return {shown.name: shown.unchecked for shown in show(["shown.mlir"]).rules}


def test_the_mark_is_set_replaced_and_removed_in_a_plain_spec_and_in_a_linked_one():
    for text in (FIRST, spec_kit.link(FIRST, SECOND).text):
        marked = with_unchecked(with_unchecked(text, "earlier"), "a; b\n[c] /home/me/m.mlir:3")
        assert set(marks(marked).values()) == {"a, b (c) m.mlir:3"}
        assert with_unchecked(marked, None) == text == with_unchecked(text, None)


@pytest.mark.slow
def test_check_warns_only_of_a_marked_spec_and_show_tells_it(cli):
    Path("marked.mlir").write_text(link(["marked.mlir"]).text)
    Path("plain.mlir").write_text(link(["plain.mlir"]).text)
    [found] = check(["marked.mlir", "plain.mlir"]).findings
    assert (found.code, found.severity, found.file) == ("unchecked", "warning", "marked.mlir")
    assert REASON in cli("check", "--strict", "marked.mlir", status=1).stderr
    assert f"1 unchecked on the whole model: {REASON}" in cli("show", "marked.mlir", "plain.mlir").stdout


@pytest.mark.slow
def test_the_mark_lasts_through_link_and_upgrade_for_as_long_as_its_rule_does():
    linked = link(["plain.mlir", "marked.mlir"])
    assert [found.code for found in linked.findings] == ["unchecked"]
    Path("library.mlir").write_text(linked.text)
    for text in (link(["library.mlir"]).text, upgrade(["library.mlir"]).text):
        assert marks(text) == {"second": None, "first": REASON}
    assert "unchecked" not in link(["library.mlir"], drop=["first"]).text
    assert marks(link(["library.mlir"], drop=["second"]).text) == {"first": REASON}
