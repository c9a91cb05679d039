"""A generator plugs in with one file. On the HIP double, the toy's 8 lanes beat any workgroup of IREE's."""

import json

from specmgr.api import check, link, report, show
from specmgr.generators import GENERATORS

from support.models import write
from support.runs import KERNEL, configured, spec_with
from support.toy_generator import Lanes


def test_its_winner_is_written_linked_shown_and_resumed(hip, run_tune, monkeypatch, tmp_path, db):
    def trials(run):
        exported = json.loads(report(db, run=run, format="json"))["trials"]
        return {(trial["generator"], trial["run"]) for trial in exported if not trial["default"]}

    monkeypatch.setitem(GENERATORS, "lanes", Lanes())
    first = run_tune(KERNEL)
    [dispatch], spec = first.dispatches, tmp_path / "spec.mlir"
    assert (dispatch.outcome, dispatch.generator, dispatch.config) == ("improved", "lanes", "8 lanes")
    assert first.model.outputs_match and trials(1) == {("iree", 1), ("lanes", 1)}
    assert "workgroup_size = [8, 1, 1]" in configured(first.command)

    other = write(tmp_path, spec_with(KERNEL.replace("512", "1024"), 64), "other.mlir")
    linked = write(tmp_path, link([spec, other]).text, "linked.mlir")
    assert [rule.generator for rule in show([linked]).rules] == ["lanes", "iree"]
    assert show([linked]).rules[0].knobs["lanes"] == 8
    assert check([spec], model=tmp_path / "model.mlir").findings == ()

    again = run_tune(KERNEL)
    assert again.spec_unchanged and trials(2) == trials(1)
    assert (again.dispatches[0].generator, again.dispatches[0].kept_from) == ("lanes", str(spec))

    monkeypatch.setitem(GENERATORS, "lanes", Lanes(version="2"))
    run_tune(KERNEL)
    assert trials(3) == {("iree", 1), ("lanes", 3)}

    monkeypatch.delitem(GENERATORS, "lanes")  # Its rule is a plain spec, so it still races, and stays.
    assert run_tune(KERNEL).spec_unchanged
