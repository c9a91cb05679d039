"""The spaces of contractions and convolutions, block-scaled and data-tiled ones included."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from specmgr.core import elements
from specmgr.core.ops import Op, Operand
from specmgr.core.records import Config, Dispatch, Knobs, tiles
from specmgr.generators.gpu_model import CACHE_LINE_BYTES
from specmgr.generators.iree.gpu import elementwise, matmul_config, matmul_cost, matmul_tilings, reduction
from specmgr.generators.iree.gpu.elementwise import block_tilings
from specmgr.generators.iree.tiles import Table, divides, gpu_knobs, is_power_of_two, spread
from specmgr.iree.knobs import PLAIN_COPY, gpu_config, gpu_lowering, scaled_mma_attribute, swizzled_copy
from specmgr.iree.quirks.miscompiles import is_transposed
from specmgr.iree.target import Chip
from specmgr.search.space import Choices, Estimate, Space

_SKINNY = 8
_FEW_TILINGS = 24
_SCALED_INPUTS = (0, 1, 2, 3)
_DATA_TILED_STEPS = (1, 2, 4, 8)
_DATA_TILED_PROMOTIONS = ((0, 1), (0,), (1,), ())


def contraction_space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    if op.form == "data_tiled":
        return _data_tiled_space(dispatch, chip)
    if op.form == "scaled" and (scaled := _scaled_space(op, chip)):
        return scaled
    tilings = list(matmul_tilings.mma_tilings(op, chip, distributed=True))
    if not tilings and op.roles["m"] and op.roles["n"]:
        tilings += matmul_tilings.thread_tilings(op, chip)
    # With few rows or columns there is little to reuse, and splitting K is what fills the chip.
    if min(op.extent("m"), op.extent("n")) <= _SKINNY:
        tilings += reduction.split_tilings(op, chip)
        tilings += reduction.column_tilings(op, chip)
    if len(tilings) < _FEW_TILINGS or not matmul_tilings.can_pad(op):
        tilings += block_tilings(op, chip)
    config, estimate = partial(matmul_config.config, op, chip), partial(matmul_cost.estimate, op, chip)
    return Space(tilings, config, estimate, matmul_config.fine_knobs(op, chip))


def convolution_space(dispatch: Dispatch, chip: Chip) -> Space:
    op, gemm = dispatch.op, dispatch.op.as_matmul
    tilings: list[Knobs] = []
    if gemm is not None and gemm.roles["m"] and gemm.roles["n"]:
        tilings += matmul_tilings.mma_tilings(gemm, chip, distributed=False, igemm=1)
        if tilings:
            tilings += _direct_tilings(op, chip)
        else:
            tilings += matmul_tilings.thread_tilings(gemm, chip, igemm=1)
    if gemm is None or not tilings:
        return elementwise.space(op, chip, block_tilings(op, chip))
    direct = _direct_view(op)

    def config(knobs: Knobs) -> Config:
        return matmul_config.config(gemm if knobs.get("igemm") else direct, chip, knobs)

    def estimate(points: Sequence[Knobs]) -> Estimate:
        implicit = Table(op, points).has("igemm")
        one, other = matmul_cost.estimate(gemm, chip, points), matmul_cost.estimate(direct, chip, points)
        traits = {name: np.where(implicit, one.traits[name], other.traits[name]) for name in one.traits}
        handicap = matmul_cost.DIRECT_CONVOLUTION if matmul_cost.has_mfma(chip) else 1
        return Estimate(np.where(implicit, one.cost, handicap * other.cost), traits)

    implicit, usual = matmul_config.fine_knobs(gemm, chip), matmul_config.fine_knobs(direct, chip)
    return Space(tilings, config, estimate, lambda tiling: (implicit if "igemm" in tiling else usual)(tiling))


def _direct_view(op: Op) -> Op:
    """View a convolution as the matmul that is left once its filter loops are tiled to 1."""
    roles = op.roles
    m, k = tuple(sorted(roles["batch"] + roles["image"])), roles["filter"] + roles["channel"]
    return replace(op, roles={"batch": roles["group"], "m": m, "n": roles["n"], "k": k})


def _direct_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield the tilings of IREE's direct path, which needs unit strides and whole tiles."""
    strided = set(op.strided) & set(op.roles["image"])
    direct = _direct_view(op)
    if op.roles["filter"] and op.roles["image"] and not strided and not is_transposed(direct, chip):
        tilings = matmul_tilings.mma_tilings(direct, chip, distributed=False, prefetch=0)
        yield from (tiling for tiling in tilings if "padding" not in tiling)


def _scaled_space(op: Op, chip: Chip) -> Space | None:
    """Build the space of a block-scaled matmul, unless the chip has no instruction for its types and block size."""
    if len(op.roles["block"]) != 1 or len(op.roles["k"]) < 2:
        return None
    view, size = _in_blocks(op), op.extent("block")
    usable = (mma for mma in chip.scaled_mmas if mma.types == _types(op) and mma.name.endswith(f"_B{size}"))
    mmas = tuple(replace(mma, k=mma.k // size, types=_types(view)) for mma in usable)
    chip = replace(chip, mmas=mmas)
    plain = matmul_tilings.mma_tilings(view, chip, distributed=False, unpadded_banks=1)
    tilings = [{**tiling, "promote_operands": _SCALED_INPUTS} for tiling in plain if "padding" not in tiling]
    if not tilings:
        return None
    estimate = partial(matmul_cost.estimate, view, chip)
    return Space(tilings, partial(_scaled_config, op), estimate, _scaled_fine_knobs)


def _types(op: Op) -> tuple[str, str, str]:
    lhs, rhs, accumulator = op.factors
    return lhs.element, rhs.element, accumulator.element


def _in_blocks(op: Op) -> Op:
    """View the op as a plain matmul whose elements are whole blocks, each with its scale."""
    [block] = op.roles["block"]

    def widened(operand: Operand) -> Operand:
        bits = elements.bits(operand.element) * op.sizes[block] + elements.bits(op.operands[2].element)
        return Operand(operand.type, f"i{bits}", tuple(dim for dim in operand.loops if block not in dim))

    lhs, rhs, accumulator = op.factors
    return replace(
        op,
        form="plain",
        sizes=tuple(1 if loop == block else size for loop, size in enumerate(op.sizes)),
        operands=(widened(lhs), widened(rhs), accumulator),
        roles={**op.roles, "k": (block, *(loop for loop in op.roles["k"] if loop != block))},
    )


def _scaled_fine_knobs(tiling: Knobs) -> Choices:
    """Offer a swizzle for whole rows of banks, and no prefetching. IREE crashes on three stages here."""
    whole_rows = all(map(is_power_of_two, (*tiles(tiling, "workgroup"), *tiles(tiling, "reduction"))))
    return {"prefetch": (0,), **({"promotion": ("swizzle",)} if whole_rows else {})}


def _scaled_config(op: Op, knobs: Knobs) -> Config:
    lhs, rhs, accumulator = _types(op)
    entries = [f"mma_kind = {scaled_mma_attribute(knobs['mma_kind'], lhs, rhs, accumulator)}"]
    if "promotion" in knobs:
        entries.append(f"promotion_types = [{_swizzle(lhs)}, {_swizzle(rhs)}, {PLAIN_COPY}, {PLAIN_COPY}]")
    others = {name: value for name, value in knobs.items() if name != "mma_kind"}
    return gpu_config(knobs, gpu_lowering(others, *entries))


def _swizzle(element: str) -> str:
    bits = elements.bits(element)
    return swizzled_copy(row=CACHE_LINE_BYTES * 8 // bits, vector=matmul_tilings.COPY_BYTES * 8 // bits)


def _data_tiled_space(dispatch: Dispatch, chip: Chip) -> Space:
    """Build the space of a data-tiled matmul.

    The encoding has fixed the instruction, the workgroup's tile and its threads. A config still chooses how many
    tiles of K go into one step, which operands pass through shared memory, and how far ahead they are fetched.
    """
    op, default = dispatch.op, dispatch.default.knobs
    k = op.roles["k"][-1]
    tilings: list[Knobs] = [
        {
            **gpu_knobs("TileAndFuse", default["threads"], default["subgroup_size"]),
            "workgroup": spread(op, {}, parallel=1),
            "reduction": spread(op, {k: step}, reduction=1),
            "unpadded_banks": 1,
            **({"promote_operands": promoted} if promoted else {}),
        }
        for step, promoted in itertools.product(_DATA_TILED_STEPS, _DATA_TILED_PROMOTIONS)
        if divides(op, k, step)
        and step * sum(op.operands[index].tile_bytes for index in promoted) <= chip.shared_memory_bytes
    ]

    def estimate(points: Sequence[Knobs]) -> Estimate:
        """Rank configs by their distance from IREE's own, which has one step at a time and both promoted."""
        steps = Table(op, points).product("reduction", [k])
        direct = np.array([3 - len(tiles(point, "promote_operands")) for point in points], float)
        return Estimate(np.sqrt(steps * direct), {"tile_k": steps, "direct": direct})

    def fine(tiling: Knobs) -> Choices:
        return {"prefetch": (2, 3)} if chip.backend == "hip" and "promote_operands" in tiling else {}

    return Space(tilings, gpu_config, estimate, fine)
