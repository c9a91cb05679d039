"""Describe GPU configs by numbers that mean the same in every space, so that one model can learn from all of them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from specmgr.core import elements
from specmgr.core.ops import Op, Operand
from specmgr.core.records import Dispatch, Knobs
from specmgr.generators.iree.gpu.matmul_cost import has_mfma
from specmgr.generators.iree.tiles import Table
from specmgr.iree.target import Chip
from specmgr.search.cost_model.pretrained import fine_descriptors
from specmgr.search.space import Column, Descriptors, Estimate

PRETRAINED_BACKEND = "cuda"
"""The back end that the model was trained on. The descriptors leave out the knobs that only others have."""

_KINDS = ("contraction", "convolution", "attention", "reduction", "elementwise")
_PRESENT = ("mma_kind", "qk_mma", "igemm", "padding", "partial_reduction")
_VECTOR_BYTES = 16


def is_covered(op: Op, chip: Chip) -> bool:
    """Whether the pretrained model ranks an op's configs better than the analytic estimate does.

    Of AMD's published winners, which are all for CDNA, it does so for convolutions and attention but not for matmuls.
    """
    if chip.backend == PRETRAINED_BACKEND:
        return True
    return has_mfma(chip) and (op.kind == "attention" or op.as_matmul is not None)


def describe(
    dispatch: Dispatch, chip: Chip, estimate: Callable[[Sequence[Knobs]], Estimate], points: Sequence[Knobs]
) -> Descriptors:
    """Return a column for each descriptor. Sizes are given as their log2, and conditions as 0 or 1."""
    op, work, found = dispatch.op, dispatch.work, estimate(points)
    volume = math.prod(op.sizes) or 1
    columns = {name: np.log2(trait) for name, trait in found.traits.items()}
    columns["cost"] = np.log2(found.cost / volume)
    columns |= {name: np.array([name in point for point in points], float) for name in _PRESENT}
    distributed = [point.get("pipeline") == "VectorDistribute" for point in points]
    columns["distributes_vectors"] = np.array(distributed, float)
    columns |= fine_descriptors(points)
    loops = _loop_descriptors(op, chip, points)
    if op.as_matmul and columns["igemm"].any():
        implicit = _loop_descriptors(op.as_matmul, chip, points)
        loops = {name: np.where(columns["igemm"], implicit[name], own) for name, own in loops.items()}
    whole = {
        **{kind: float(op.kind == kind) for kind in _KINDS},
        "volume": math.log2(volume),
        "reduced": math.log2(math.prod(op.sizes[loop] for loop in op.reductions) or 1),
        "moved_bytes": math.log2(work.moved_bytes + 1),
        "other_ops_per_byte": math.log2(1 + work.other_ops / (work.moved_bytes + 1)),
        "fused_ops": math.log2(len(dispatch.ops)),
        "result_bits": math.log2(elements.bits((dispatch.ops[-1].operands or op.operands)[-1].element)),
    }
    return columns | loops | {name: np.full(len(points), value) for name, value in whole.items()}


def _loop_descriptors(op: Op, chip: Chip, points: Sequence[Knobs]) -> dict[str, Column]:
    """Say how each config's tile fits the op's loops and lies in its operands."""
    table, sizes = Table(op, points), np.maximum(op.sizes, 1)
    tile = np.maximum.reduce([table.tiles(name) for name in ("workgroup", "reduction", "partial_reduction")])
    if op.reductions:  # Under TileAndFuse, K is counted in instructions.
        depths = {mma.name: mma.k for mma in chip.mmas}
        units = [depths.get(str(p.get("mma_kind")), 1) if "subgroup" in p else 1 for p in points]
        tile[:, op.reductions[-1]] *= units
    tile = np.where(tile > 0, tile, sizes)
    covered = np.ceil(sizes / tile) * tile / sizes
    columns = {"odd_threads": _is_odd(table.number("threads", 1))}
    for name, loops in {"parallel": list(op.parallel), "reduction": list(op.reductions)}.items():
        columns[f"{name}_tile"] = np.log2(tile[:, loops].prod(axis=1))
        columns[f"{name}_waste"] = np.log2(covered[:, loops].prod(axis=1))
        columns[f"{name}_partial"] = (covered[:, loops] > 1).any(axis=1).astype(float)
        columns[f"{name}_odd"] = _is_odd(tile[:, loops].prod(axis=1))
        for level in ("thread", "lane_basis"):
            columns[f"{name}_{level}"] = np.log2(table.product(level, loops))
    columns["reduction_subgroups"] = np.log2(table.product("subgroup_basis", op.reductions))
    inputs = [operand for operand in op.operands[: -op.outputs] if operand.loops] or [op.operands[-1]]
    second = inputs[1] if len(inputs) > 1 else inputs[0]
    for name, operand in {"first": inputs[0], "second": second, "result": op.operands[-1]}.items():
        found = _operand_descriptors(op, operand, table, tile, covered)
        columns |= {f"{name}_{key}": column for key, column in found.items()}
    return columns


def _operand_descriptors(
    op: Op, operand: Operand, table: Table, tile: Column, covered: Column
) -> dict[str, Column]:
    width, ones = max(elements.bits(operand.element) // 8, 1), np.ones(len(tile))
    loops = sorted({loop for dim in operand.loops for loop in dim})
    row = [dim[-1] for dim in operand.loops[-1:] if dim]
    row_bytes, tile_bytes = (width * tile[:, chosen].prod(axis=1) for chosen in (row, loops))
    length_bytes = width * math.prod(op.sizes[loop] for loop in row)
    threads = table.number("threads", 1)
    return {
        "width": math.log2(width) * ones,
        "bytes": math.log2(width * math.prod(op.sizes[loop] for loop in loops) or 1) * ones,
        "along_reduction": float(any(loop in op.reductions for loop in row)) * ones,
        "alignment": math.log2(math.gcd(length_bytes, _VECTOR_BYTES)) * ones,
        "row_bytes": np.log2(row_bytes),
        "odd_row": _is_odd(row_bytes),
        "vector_bytes": np.log2(width * table.product("thread", row)),
        "partial": (covered[:, loops] > 1).any(axis=1).astype(float),
        "bytes_per_thread": np.log2(tile_bytes / threads),
        "whole_vectors": (tile_bytes % (threads * _VECTOR_BYTES) == 0).astype(float),
    }


def _is_odd(sizes: Column) -> Column:
    """Return 1 for each size that is not a power of two."""
    return np.asarray(np.log2(sizes) % 1 > 0, float)
