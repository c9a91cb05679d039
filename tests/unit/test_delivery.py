"""The summary and the report say the same of what a run has left."""

from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from specmgr.cli.summary import print_summary
from specmgr.commands.report.standing import standing
from specmgr.options import Options
from specmgr.results import ModelResult, PipelineResult, SearchResult, TuneResult

NOTHING = TuneResult(None, None, "gfx942", "GPU", 1.0, SearchResult("guided", "guided"), ModelResult(), ())
OWN_FLAGS = {"command": "iree-compile @m.flags", "pipeline": PipelineResult("m.flags", (), ())}


def raced(speedup):
    return ModelResult(100.0, 100 / speedup, speedup, "same", outputs_match=True)


def both_accounts(capsys, **changes):
    result = replace(NOTHING, **changes)
    print_summary(result, Options())
    return capsys.readouterr().out, standing(SimpleNamespace(result=asdict(result)))


@pytest.mark.parametrize(
    ("changes", "cause", "tone"),
    [
        ({}, "this run found no rule to keep.", "plain"),
        ({"model": raced(1)}, "this run found no rule to keep.", "plain"),
        (OWN_FLAGS, "this run found no rule to keep.", "plain"),
        ({"device": None}, "nothing was run.", "plain"),
        ({"model": raced(0.5)}, "the model was slower with it.", "bad"),
        ({"model": raced(0.5), **OWN_FLAGS}, "the model was slower with it.", "bad"),
        ({"model": raced(2)}, "the model was slower with it at one of its sizes.", "bad"),
        ({"model": ModelResult(outputs_match=False)}, "every winner changed the model's outputs.", "bad"),
    ],
)
def test_both_give_the_same_cause_where_there_is_no_spec(capsys, changes, cause, tone):
    summary, page = both_accounts(capsys, **changes)
    words = f"No spec was written, since {cause}"
    assert words in summary and words in f"{page.headline}. {page.text}" and page.tone == tone
    assert ("m.flags, which adds nothing" in summary) == ("pipeline" in changes)


@pytest.mark.parametrize(
    ("changes", "line", "name"),
    [
        ({"spec": "m.mlir"}, "The spec is m.mlir.", "m.mlir"),
        ({"spec": "m.mlir", **OWN_FLAGS}, "The flags file is m.flags.", "m.flags"),
        ({"pipeline": PipelineResult("m.flags", ("--fuse",), ())}, "The flags file is m.flags.", "m.flags"),
        ({"command": "iree-compile @m.flags"}, "The earlier build stays", "The earlier build"),
    ],
)
def test_both_name_the_same_build(capsys, changes, line, name):
    summary, page = both_accounts(capsys, model=raced(2), **changes)
    assert line in summary and "No spec" not in summary and page.headline == f"{name} is ready to use"


def test_neither_advises_building_a_model_whose_run_failed(capsys):
    summary, page = both_accounts(capsys, failed=True, error="it is wrong")
    assert "since the run failed" in summary and "Build the model" not in summary
    assert (page.tone, page.text) == ("bad", "Error: it is wrong")
