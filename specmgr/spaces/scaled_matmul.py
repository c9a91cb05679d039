"""Block-scaled matmuls, such as MXFP4, on the instructions that apply the scales themselves."""

import dataclasses
import functools

from specmgr import elements
from specmgr.records import Config, Knobs, Op, Operand
from specmgr.spaces import matmul, matmul_cost
from specmgr.spaces.configs import PLAIN_COPY, gpu_config, gpu_lowering, tiles
from specmgr.spaces.occupancy import CACHE_LINE_BYTES
from specmgr.spaces.space import Choices, Space
from specmgr.spaces.tiles import is_power_of_two
from specmgr.target import Chip

_INPUTS = (0, 1, 2, 3)


def space(op: Op, chip: Chip) -> Space | None:
    """Return None where the chip has no instruction for the op's types and block size."""
    if len(op.roles["block"]) != 1 or len(op.roles["k"]) < 2:
        return None
    view, size = _in_blocks(op), op.extent("block")
    mmas = tuple(
        dataclasses.replace(mma, k=mma.k // size, types=_types(view))
        for mma in chip.scaled_mmas
        if mma.types == _types(op) and mma.name.endswith(f"_B{size}")
    )
    chip = dataclasses.replace(chip, mmas=mmas)
    tilings = [
        {**tiling, "promote_operands": _INPUTS}
        for tiling in matmul.mma_tilings(view, chip, distributed=False, unpadded_banks=1)
        if "padding" not in tiling
    ]
    if not tilings:
        return None
    estimate = functools.partial(matmul_cost.estimate, view, chip)
    return Space(tilings, functools.partial(_config, op), estimate, functools.partial(_fine_knobs, op, chip))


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
    return dataclasses.replace(
        op,
        form="plain",
        sizes=tuple(1 if loop == block else size for loop, size in enumerate(op.sizes)),
        operands=(widened(lhs), widened(rhs), accumulator),
        roles={**op.roles, "k": (block, *(loop for loop in op.roles["k"] if loop != block))},
    )


def _fine_knobs(op: Op, chip: Chip, tiling: Knobs) -> Choices:
    """A swizzle needs tiles that are whole rows of banks. IREE crashes on three stages of prefetching here."""
    whole_rows = all(map(is_power_of_two, (*tiles(tiling, "workgroup"), *tiles(tiling, "reduction"))))
    return {"prefetch": (0,), **({"promotion": ("swizzle",)} if whole_rows else {})}


def _config(op: Op, knobs: Knobs) -> Config:
    lhs, rhs, accumulator = _types(op)
    entries = [
        f"mma_kind = #iree_gpu.scaled_mma_layout<intrinsic = {knobs['mma_kind']}, lhs_elem_type = {lhs}, "
        f"rhs_elem_type = {rhs}, acc_elem_type = {accumulator}>"
    ]
    if "promotion" in knobs:
        entries.append(f"promotion_types = [{_swizzle(lhs)}, {_swizzle(rhs)}, {PLAIN_COPY}, {PLAIN_COPY}]")
    others = {name: value for name, value in knobs.items() if name != "mma_kind"}
    return gpu_config(knobs, gpu_lowering(others, *entries))


def _swizzle(element: str) -> str:
    row, vector = (size * 8 // elements.bits(element) for size in (CACHE_LINE_BYTES, matmul.COPY_BYTES))
    swizzle = f"#iree_codegen.xor_shuffle<{row}, {vector}>"
    return f"#iree_gpu.swizzle_operand<copy_config = {PLAIN_COPY}, swizzle = {swizzle}>"
