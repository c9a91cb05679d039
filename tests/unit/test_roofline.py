"""Floors, what they do to the search, and what a run says of a dispatch that stays far off."""

import pytest

from specmgr.core.records import Resources, Work
from specmgr.search.cost_model.roofline import Peaks

PEAKS = Peaks(latency_us=2, bytes_per_us=1000, ops_per_us=50, matmul_flops_per_us={"f16": 10_000})


@pytest.mark.parametrize(
    ("work", "floor_us"),
    [
        (Work(8000, {"f16": 10_000}), 10),
        (Work(1000, {"f16": 50_000}), 7),
        (Work(1000, {"f32": 1000}), 12),  # There is no instruction for it, so it takes multiply-adds.
        (Work(1000, {"i8": 50_000}), 7),
        (Work(1000, {}, 500), 12),
    ],
)
def test_a_floor_is_set_by_whatever_takes_longest(work, floor_us):
    assert PEAKS.floor_us(work) == pytest.approx(floor_us)


def test_hopper_s_own_instruction_lowers_only_the_floors_of_matmuls():
    product, copy = Work(0, {"f16": 160_000}), Work(8000)
    assert [PEAKS.with_wgmma().floor_us(work) for work in (product, copy)] == pytest.approx([12, 10])


def test_a_spill_counts_from_the_default_s():
    default = Resources(spill_bytes=1000)
    assert [Resources(spill_bytes=n).spills_beyond(default, 128) for n in (1128, 1132)] == [False, True]
