"""Our table of chips against LLVM, which is what decides how many registers a kernel gets."""

import pytest

from specmgr.generators.gpu_model import register_limit

from support.kernels import build_knobs
from support.models import MMT, contract, tasks
from support.spec_kit import compiler

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1150", "gfx1151", "gfx1201"]


def square_tilings(target):
    [task] = tasks(contract(MMT, "1024x512xf16", "1024x512xf16", "1024x1024xf32"), target)
    fused = [t for t in task.space.tilings if "subgroup" in t and t["reduction"][2] == 1]
    return task, [t for t in fused if t["workgroup"] == (256, 256, 0) and "_16x16x16_" in t["mma_kind"]]


@pytest.mark.parametrize("target", CHIPS)
def test_a_kernel_that_wants_more_registers_gets_as_many_as_the_table_allows(target):
    task, [tiling, *_] = square_tilings(target)
    chip = compiler(target)[1]
    # Each thread has 256 accumulators, so no chip has room for them in a workgroup of this size.
    columns = 256 * chip.subgroup_sizes[0] // 64 // 16
    rows = 1024 // chip.subgroup_sizes[0] // 4
    tiles = {"workgroup": (rows * 64, 4 * columns * 16, 0), "subgroup": (4, columns, 0), "prefetch": 0}
    used = build_knobs(task, {**tiling, **tiles, "threads": 1024}, target).resources
    assert used.spill_bytes > 0 and used.registers == register_limit(chip, 1024)


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100", "gfx1151", "gfx1201"])
def test_the_largest_tiles_are_offered_where_they_fit(target):
    task, tilings = square_tilings(target)
    assert any(build_knobs(task, tiling, target).resources.spill_bytes == 0 for tiling in tilings)


def test_a_chip_has_its_usual_size_unless_a_product_is_named():
    units = {name: compiler(name)[1].compute_units for name in ("gfx942", "mi308x", "gfx1100", "rx7900xt")}
    assert units == {"gfx942": 304, "mi308x": 80, "gfx1100": 48, "rx7900xt": 42}


def test_an_rtx_3090_has_less_shared_memory_than_an_a100():
    assert [compiler(name)[1].shared_memory_bytes >> 10 for name in ("rtx3090", "a100")] == [99, 163]
