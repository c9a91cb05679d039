"""The wording of `tune`'s progress, summary and warnings."""

import threading
from dataclasses import replace

import pytest

from specmgr.cli.summary import ProgressLine, print_summary, with_short_names
from specmgr.measure.replay import Recorded
from specmgr.options import Options
from specmgr.results import DispatchResult, Progress

from support.toys import replay_run, toy_dispatch, toy_task


def printed(result, capsys):
    print_summary(result, Options())
    return " ".join(capsys.readouterr().out.split())


def dispatches(*names):
    return [DispatchResult(name, "contraction", 1, "improved") for name in names]


def test_only_the_first_check_of_the_untuned_model_is_called_that(capsys):
    with ProgressLine(60, threading.Event()) as line:
        for step, phase in enumerate(["checking", "checking", "searching", "checking"]):
            line.update(Progress(phase, 15.0 * step))
    assert [one.partition(":")[0] for one in capsys.readouterr().err.splitlines()] == [
        "checking the untuned model",
        "checking the untuned model",
        "searching",
        "preparing the final comparison",
    ]


def test_a_reason_that_dispatches_share_is_said_of_each(tmp_path, capsys):
    result = replay_run(
        tmp_path, [toy_task(toy_dispatch(name)) for name in "ab"], lambda *_: Recorded([50.0])
    )
    assert "Each of a, b kept the default: nothing clearly beat" in printed(result, capsys)


@pytest.mark.parametrize(("earlier_us", "is_explained"), [(40.0, True), (60.0, False)])
def test_earlier_rules_that_seem_faster_are_explained(tmp_path, capsys, earlier_us, is_explained):
    result = replay_run(tmp_path, [toy_task()])
    text = printed(replace(result, model=replace(result.model, tuned_us=50, incumbent_us=earlier_us)), capsys)
    assert f"with the earlier rules it took {earlier_us} us" in text
    assert ("`specmgr bench`" in text) == is_explained


def test_a_warning_names_a_dispatch_as_the_table_does_but_keeps_its_commands_whole():
    name = "jit$async_dispatch_7_matmul"
    rest = f"Drop match_{name} from out/{name} and {name}.mlir"
    assert with_short_names(f"slow on {name}. {rest}", dispatches(name)) == f"slow on 7_matmul. {rest}"


def test_a_warning_keeps_the_names_that_only_their_functions_tell_apart():
    names = ["prefill_dispatch_0_matmul", "decode_dispatch_0_matmul"]
    assert with_short_names(names[0], dispatches(*names)) == names[0]
