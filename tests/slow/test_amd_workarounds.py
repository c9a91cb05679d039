"""Faults of IREE on AMD's chips that specmgr works around. Each test fails once IREE mends its fault."""

import pytest

from specmgr.core.errors import CompileError

from support.kernels import build_knobs
from support.models import matmul, tasks, write


def test_iree_lists_a_sparse_instruction_that_gfx90a_lacks():
    [newer], [older] = (tasks(matmul(8, 256, 256), target) for target in ("gfx942", "gfx90a"))
    sparse = next(t for t in newer.space.tilings if t.get("mma_kind") == "VDMFMA_F32_8x16x64x2_F16")
    assert build_knobs(newer, sparse).code and sparse not in older.space.tilings
    with pytest.raises(CompileError, match="cannot be converted to LLVM IR"):
        build_knobs(older, sparse, "gfx90a")


def test_iree_cannot_store_a_single_padded_row_of_several_instructions():
    [one_row], [two_rows] = (tasks(matmul(rows, 1000, 512)) for rows in (1, 2))
    wide = next(t for t in two_rows.space.tilings if t.get("subgroup") == (1, 2, 0))
    assert build_knobs(two_rows, wide).code and wide not in one_row.space.tilings
    with pytest.raises(CompileError, match="LLVM Translation failed"):
        build_knobs(one_row, wide)


def test_iree_crashes_on_a_matmul_with_few_rows_on_gfx950_and_the_error_has_the_cure(cli, tmp_path):
    command = ("tune", write(tmp_path, matmul(8, 1024, 1024)), "--target", "gfx950", "--dry-run")
    cure = cli(*command, status=2).stderr.partition("try `")[2].partition("`")[0]
    assert "contraction" in cli(*command, *cure.split()).stdout
