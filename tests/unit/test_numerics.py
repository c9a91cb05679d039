import numpy as np
import pytest

from specmgr.core import elements, numerics


def differ(actual, expected, element="f32", allowed=2e-4):
    actual, expected = (
        np.asarray(v).astype(elements.dtype(element)).view(np.uint8) for v in (actual, expected)
    )
    return numerics.mismatch(actual, expected, element, allowed)


VALUES = np.random.default_rng(0).normal(size=10_000)


def test_rounding_passes_and_one_wrong_element_does_not():
    assert differ(VALUES + 1e-5, VALUES) is None
    assert "element 777 is" in differ(VALUES + 0.01 * (np.arange(VALUES.size) == 777), VALUES)
    assert differ(np.roll(VALUES, 1), VALUES)


@pytest.mark.parametrize(
    "element", ["f64", "f32", "f16", "bf16", "f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "i32", "complex<f32>"]
)
def test_an_element_that_was_never_written_is_caught(element):
    expected = numerics.random_values(element, 1000, 0, indices=False, positive=True).view(np.uint8)
    actual = expected.copy()
    actual[-elements.dtype(element).itemsize :] = numerics.POISON
    assert numerics.mismatch(expected.copy(), expected, element, 0.15) is None
    assert "element 999" in numerics.mismatch(actual, expected, element, 0.15)


def test_what_is_not_finite_has_to_be_so_in_both():
    assert differ([-np.nan, np.inf, 1], [np.nan, np.inf, 1]) is None
    assert all(differ([a, 1], [b, 1]) for a, b in [(np.nan, 1), (1, np.nan), (1, np.inf), (-np.inf, np.inf)])


def test_a_mask_s_huge_values_do_not_hide_faults():
    masked = np.where(np.arange(VALUES.size) % 4 == 0, -1e30, VALUES)
    assert differ(np.where(masked > 0, 0, masked), masked)


def test_integers_are_exact_unless_floats_were_rounded_to_them():
    assert differ([2**60 + 1], [2**60], "i64", 0)
    assert differ([4], [5], "i8", 0) and differ([3], [5], "i8") and differ([4], [5], "i32")
    assert differ([4], [5], "i8") is None


def test_inputs_vary_and_indices_stay_in_range():
    assert set(numerics.random_values("i64", 100, 0, indices=True)) == {0, 1}
    assert 0 not in numerics.random_values("i32", 1000, 0, indices=False)
    first, second = (numerics.random_values("f32", 1000, seed, indices=False) for seed in (0, 1))
    assert len({*first, *second}) > 1990


def test_a_leaky_relu_s_small_values_do_not_tighten_the_comparison():
    expected = np.where(VALUES > 0.1, VALUES - 0.1, 0.01 * (VALUES - 0.1))
    near_the_kink = (VALUES > 0.1) & (VALUES < 0.2)
    assert differ(expected + 0.001 * near_the_kink, expected, "f16", 0.01) is None
    assert differ(expected + 0.02 * near_the_kink, expected, "f16", 0.01)


def test_a_relu_s_zeros_do_not_tighten_the_comparison():
    expected = np.maximum(np.linspace(-4, 4.01, 4001), 0).astype(np.float16)
    actual = expected.copy()
    actual[2001] += 0.005
    assert numerics.mismatch(actual.view(np.uint8), expected.view(np.uint8), "f16", 0.01) is None
    actual[2001] += 0.1
    assert numerics.mismatch(actual.view(np.uint8), expected.view(np.uint8), "f16", 0.01)


@pytest.mark.parametrize("element", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("length", [8, 1000, 150_000])
def test_inputs_for_an_argmax_have_no_ties(element, length):
    rows = numerics.untied_values(element, 600_000, seed=0).astype(float).reshape(-1, length)
    for extreme in (rows.max(axis=1), rows.min(axis=1)):
        assert ((rows == extreme[:, None]).sum(axis=1) == 1).all()


@pytest.mark.parametrize("element", ["f64", "f32", "f16", "bf16", "f8E4M3FN", "f8E5M2"])
def test_an_unwritten_element_does_not_pass_for_a_nan(element):
    expected = np.full(64, np.nan, elements.dtype(element)).view(np.uint8)
    assert numerics.mismatch(np.full_like(expected, numerics.POISON), expected, element, 0.1)


def test_elements_that_the_default_leaves_unwritten_do_not_widen_the_tolerance():
    expected = np.full(400, numerics.POISON, np.uint8)
    actual = expected.copy()
    expected.view(np.float32)[0], actual.view(np.float32)[0] = 1, 2
    assert numerics.mismatch(actual, expected, "f32", 0.01)


def test_an_element_is_judged_by_the_size_of_its_own_row():
    sizes = np.repeat([0.5] + [0.01] * 255, 64)
    expected = (sizes * np.random.default_rng(0).uniform(-1, 1, sizes.size)).astype(np.float32)
    expected[[5, 6405]] = 0.001
    for place, is_wrong in ((5, False), (6405, True)):
        actual = expected.copy()
        actual[place] += 0.004
        assert (
            bool(numerics.mismatch(actual.view(np.uint8), expected.view(np.uint8), "f32", 0.04)) == is_wrong
        )


@pytest.mark.parametrize(("element", "mask", "allowed"), [("f16", -1e4, 0.01), ("f32", -3e38, 2e-4)])
def test_a_wrong_element_beside_a_mask_is_found(element, mask, allowed):
    expected = np.where(np.arange(128) < 108, VALUES[:2048].reshape(16, 128), mask)
    actual = expected.copy()
    actual[3, 100] = 77
    assert "element 484 is 77" in differ(actual.ravel(), expected.ravel(), element, allowed)
