"""Under TileAndFuse, IREE unrolls the rows of a reduction that another follows, so long ones are never compiled."""

import threading
from dataclasses import replace

import pytest

from specmgr.core.errors import CompileError
from specmgr.generators.iree import build_space
from specmgr.generators.rules import Candidate
from specmgr.iree.quirks.unrolling import has_endless_default

from support.models import compiled, compiler, read, whole_model
from support.triton_models import FUSING, long_softmax, row_reduction


def only_dispatch(model):
    [dispatch] = read(model, "sm_80").dispatches
    return dispatch


def test_iree_still_writes_code_for_each_element_of_a_row():
    short, long = (compiled(Candidate(only_dispatch(long_softmax(n))), "sm_80").code for n in (33, 2001))
    assert len(long) > 1.5 * len(short)


def test_a_long_row_s_default_fails_at_once_and_none_of_its_kind_is_offered():
    short, long = (only_dispatch(long_softmax(length)) for length in (33, 50257))
    with pytest.raises(CompileError, match="IREE would unroll 50257 elements"):
        compiled(Candidate(long), "sm_80")
    chip = compiler("sm_80")[1]
    assert build_space(short, chip).tilings and not build_space(long, chip).tilings


def test_a_shorter_row_is_refused_only_under_options_that_the_run_has_added():
    dispatch = only_dispatch(long_softmax(6399))
    assert not has_endless_default(dispatch)
    with pytest.raises(CompileError, match="IREE would unroll 6399 elements"):
        compiled(Candidate(replace(dispatch, flags=FUSING)), "sm_80")


def test_a_lone_reduction_of_a_long_row_is_compiled():
    assert compiled(Candidate(only_dispatch(row_reduction("addf", columns=50257))), "sm_80").code


def test_a_build_that_is_stopped_before_its_turn_never_starts():
    with whole_model(long_softmax(50257), "sm_80") as whole:
        whole.abort(stop := threading.Event())
        assert whole.build(None, timeout_s=20, stop=stop).fault == "it was cancelled"
