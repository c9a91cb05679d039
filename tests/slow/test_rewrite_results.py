"""A rewritten model gives the same results in fewer launches, and Triton can write all its kernels."""

import math
import re

import numpy as np
import pytest

from specmgr.core.records import DEFAULT, TRITON, Artifact
from specmgr.generators.triton import why_inexpressible
from specmgr.specs.build import Build
from specmgr.tuning.pipeline.forecast import best_by_forecast
from specmgr.tuning.pipeline.variants import Variant
from specmgr.tuning.plan import make_plan

from support.interpreted import mismatches
from support.models import compiled, compiler, read
from support.rewritable_models import (
    REWRITABLE,
    grouped_attention,
    grouped_convolution,
    normed_convolutions,
    spelt_attention,
    total,
)
from support.rewrites import CHANNELS_LAST, USUAL, lowered, rewriting, run_on_cpu
from support.triton_models import for_chip


def assert_same_results(folder, text, flags):
    for before, after in zip(run_on_cpu(folder, text), run_on_cpu(folder, text, flags), strict=True):
        tolerance = 1e-2 if before.dtype == np.float16 else 1e-4
        assert np.abs(before).max() > 0.1
        np.testing.assert_allclose(after, before, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", REWRITABLE)
def test_the_results_stay_the_same(name, tmp_path):
    text = REWRITABLE[name]("f32")
    assert_same_results(tmp_path, text, rewriting(tmp_path, text))


def test_a_rule_leaves_alone_a_model_in_which_its_patterns_do_not_share_their_inputs(tmp_path):
    assert_same_results(
        tmp_path, grouped_attention(own_angles=True), rewriting(tmp_path, grouped_attention())
    )


def test_a_rule_leaves_alone_a_model_that_has_another_constant_in_a_body(tmp_path):
    flags = rewriting(tmp_path, spelt_attention("mul", scale=0.25))
    assert_same_results(tmp_path, spelt_attention("mul", scale=0.5), flags)


@pytest.mark.parametrize(
    "name", [name for name in REWRITABLE if not re.search("maximum|sum|norm|convolution", name)]
)
def test_there_are_fewer_launches(name, tmp_path):
    text = REWRITABLE[name]("f16")
    before, after = read(text, flags=USUAL), lowered(text, rewriting(tmp_path, text, USUAL))
    assert sum(one.calls for one in after.dispatches) < sum(one.calls for one in before.dispatches)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_group_norm_between_convolutions_keeps_its_channels_last_and_makes_no_padded_copy(batch, tmp_path):
    text = normed_convolutions(batch=batch)
    called = [one for one in lowered(text, rewriting(tmp_path, text, CHANNELS_LAST)).dispatches if one.calls]
    images = [one for one in called if math.prod(one.op.sizes) >= batch * 32 * 20 * 18]
    assert not any(map(why_inexpressible, called))
    # The first only transposes the input. Each layer then has its convolution, its sums and its scaling.
    assert sum(one.calls for one in images) == 1 + 2 * 3


@pytest.mark.parametrize("groups", [4, 32])
def test_the_forecast_prefers_the_channels_of_every_convolution_last(groups, tmp_path):
    text = grouped_convolution("f16", groups)
    lowerings = read(text, flags=CHANNELS_LAST), lowered(text, rewriting(tmp_path, text, CHANNELS_LAST))
    before, after = variants = [Variant((), Build(), lowering.dispatches) for lowering in lowerings]
    assert after.launches <= before.launches and best_by_forecast(variants) is after


def test_the_forecast_prefers_two_steps_for_a_large_reduction_to_one_element(tmp_path):
    text = total("f16", rows=1024)
    lowerings = read(text, flags=USUAL), lowered(text, rewriting(tmp_path, text, USUAL))
    one, two = variants = [Variant((), Build(), lowering.dispatches) for lowering in lowerings]
    assert (one.launches, two.launches) == (1, 2) and best_by_forecast(variants) is two


@pytest.mark.triton
@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("name", [name for name in REWRITABLE if name != "pooled unevenly"])
def test_each_dispatch_compiles_by_itself_and_with_a_kernel_that_is_right(name, target, tmp_path, worker):
    text, flags = REWRITABLE[name]("f16"), CHANNELS_LAST if "convolution" in name else USUAL
    if target == "sm_80":
        flags += for_chip("sm_90a")[1]
    dispatches = [
        one for one in lowered(text, rewriting(tmp_path, text, flags), target).dispatches if one.calls
    ]
    assert [why_inexpressible(one) for one in dispatches if one.op.sizes] == [None] * len(dispatches)
    for task in make_plan(dispatches, compiler(target)[1]).tasks:
        space, dispatch = task.spaces[TRITON], task.representative
        for config in (DEFAULT, space.config(space.likeliest)):
            assert isinstance(compiled(task.candidate(dispatch, config), target, flags), Artifact)
        if target == "gfx942":
            assert worker.call(mismatches, dispatch, [space.likeliest]) == []
