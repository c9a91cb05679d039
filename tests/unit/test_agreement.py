"""The tolerance for a whole model comes from its reference: rounding passes, and one wrong layer does not."""

import numpy as np
import pytest

from specmgr.core import elements
from specmgr.core.agreement import ExpectedOutput, Sample, jittered, stride

ROUNDOFFS = {"f32": 2**-24, "f16": 2**-11, "bf16": 2**-8}
LAYERS, WIDTH = 12, 64


def network(element, seed):
    generator, kind = np.random.default_rng(seed), elements.dtype(element)
    weights = [(generator.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5).astype(kind) for _ in range(LAYERS)]
    return generator.normal(size=(16, WIDTH)).astype(kind), weights


def run(x, weights, parts=1, wrong=None):
    """Run residual layers. With more `parts`, sums are rounded in another order."""
    for layer, weight in enumerate(weights):
        pieces = zip(np.hsplit(x, parts), np.vsplit(weight, parts), strict=True)
        branch = sum((a.astype("f4") @ b.astype("f4")).astype(x.dtype) for a, b in pieces)
        if layer == wrong:  # As when the results of a tile land in each other's places.
            branch[:, ::2] = branch[::-1, ::2]
        x = (x + np.tanh(branch.astype("f4")).astype(x.dtype)).astype(x.dtype)
    return Sample.of(x)


def reference(element, x, weights):
    error = ROUNDOFFS[element]
    again = run(jittered(x, element, error), [jittered(weight, element, error) for weight in weights])
    return ExpectedOutput(run(x, weights), again, error)


def steady(values, error=2**-24):
    return ExpectedOutput(Sample.of(np.array(values)), Sample.of(np.array(values)), error)


@pytest.mark.parametrize("element", ROUNDOFFS)
@pytest.mark.parametrize("seed", range(3))
def test_another_order_of_sums_passes_and_any_one_wrong_layer_fails(element, seed):
    x, weights = network(element, seed)
    expected, error = reference(element, x, weights), ROUNDOFFS[element]
    assert expected.is_sound and expected.mismatch(run(x, weights, parts=4), error) is None
    assert all(expected.mismatch(run(x, weights, wrong=layer), error) for layer in range(LAYERS))


def test_a_model_in_f32_may_not_round_as_f16_does_unless_its_build_was_told_to():
    x, weights = network("f32", 0)
    narrow = run(x.astype("f2"), [weight.astype("f2") for weight in weights])
    expected = reference("f32", x, weights)
    assert expected.mismatch(narrow, ROUNDOFFS["f32"]) and not expected.mismatch(narrow, ROUNDOFFS["f16"])


def test_one_wrong_element_is_not_lost_among_many_right_ones():
    values = np.ones(100_000)
    expected, values[70_000] = steady(values, 2**-11), 1.5
    assert "element 70000 is 1.5, not 1" in expected.mismatch(Sample.of(values), 2**-11)


@pytest.mark.parametrize(
    ("wanted", "got", "passes"),
    [
        (1.0, np.nan, False),
        (1.0, np.inf, False),
        (-np.inf, 0.0, False),
        (-np.inf, -np.inf, True),
        (np.nan, 0.0, True),
    ],
)
def test_values_that_are_not_finite(wanted, got, passes):
    assert (steady([wanted, 1.0]).mismatch(Sample.of(np.array([got, 1.0])), 2**-24) is None) == passes


def test_a_few_indices_may_flip_only_where_floats_are_computed():
    flipped = Sample.of(np.array([1, *range(1, 100)], np.int32))
    assert steady(range(100)).mismatch(flipped, 2**-24) is None and steady(range(100), 0).mismatch(flipped, 0)
    assert steady(range(100)).mismatch(Sample.of(np.arange(100)[::-1]), 2**-24)


def test_outputs_that_are_random_or_not_finite_can_show_no_fault():
    first, second = map(Sample.of, np.random.default_rng(0).normal(size=(2, 100)))
    assert not ExpectedOutput(first, second, 2**-24).is_sound
    assert not steady([np.nan] * 9).is_sound and steady([-np.inf, 1.0]).is_sound


def test_the_values_of_a_mask_are_not_jittered():
    mask = np.array([0, 1, -1, -np.inf], np.float16)
    assert np.array_equal(jittered(mask, "f16", 2**-8), mask)


def test_a_sample_of_a_large_output_meets_every_column():
    assert stride(1000) == 1 and len({index % 4096 for index in range(0, 4096**2, stride(4096**2))}) == 4096


def test_labels_that_are_random_or_all_zero_prove_nothing():
    first, second = map(Sample.of, np.random.default_rng(0).integers(10, size=(2, 100)))
    assert not ExpectedOutput(first, second, 2**-24).is_sound
    assert not steady([0] * 9).is_evidence and steady([0]).is_evidence


def test_a_sparse_mask_may_not_be_lost_whole():
    assert steady(np.arange(1000) < 15).mismatch(Sample.of(np.zeros(1000, bool)), 2**-24)


def test_a_step_of_a_floor_may_flip():
    steps = np.arange(200.0)
    assert steady(steps).mismatch(Sample.of(np.where(steps == 174, 175, steps)), 2**-24) is None


def test_a_size_that_depends_on_the_data_may_move_only_as_far_as_rounding_moves_it():
    expected = ExpectedOutput(Sample.of(np.ones(100)), Sample.of(np.ones(99)), 2**-24)
    assert expected.mismatch(Sample.of(np.ones(98)), 2**-24) is None and not expected.is_evidence
    assert expected.mismatch(Sample.of(np.ones(0)), 2**-24) == "there are 0 elements, not 100"


def test_one_f32_element_may_lose_more_than_the_jitter_shows_but_not_a_percent():
    wanted = np.ones(50_000, np.float32)
    expected = ExpectedOutput(Sample.of(wanted), Sample.of(wanted), 2**-24)

    def mismatch(value):
        return expected.mismatch(Sample.of(np.append(wanted[1:], np.float32(value))), 2**-24)

    assert mismatch(1.002) is None and "is 1.01," in mismatch(1.01)
