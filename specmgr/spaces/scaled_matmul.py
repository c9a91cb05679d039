"""Block-scaled matmuls, such as MXFP4, on the instructions that apply the scales themselves."""

from dataclasses import replace
from functools import partial

from specmgr import elements
from specmgr.compiler import config_printer
from specmgr.compiler.config_printer import PLAIN_COPY, gpu_config, gpu_lowering, swizzled_copy
from specmgr.compiler.target import Chip
from specmgr.op_records import Op, Operand
from specmgr.records import Config, Knobs, tiles
from specmgr.spaces import matmul_cost, matmul_tilings
from specmgr.spaces.gpu_estimate import CACHE_LINE_BYTES
from specmgr.spaces.space import Choices, Space
from specmgr.spaces.tile_arithmetic import is_power_of_two

_INPUTS = (0, 1, 2, 3)


def space(op: Op, chip: Chip) -> Space | None:
    """Return None where the chip has no instruction for the op's types and block size."""
    if len(op.roles["block"]) != 1 or len(op.roles["k"]) < 2:
        return None
    view, size = _in_blocks(op), op.extent("block")
    usable = (mma for mma in chip.scaled_mmas if mma.types == _types(op) and mma.name.endswith(f"_B{size}"))
    mmas = tuple(replace(mma, k=mma.k // size, types=_types(view)) for mma in usable)
    chip = replace(chip, mmas=mmas)
    plain = matmul_tilings.mma_tilings(view, chip, distributed=False, unpadded_banks=1)
    tilings = [{**tiling, "promote_operands": _INPUTS} for tiling in plain if "padding" not in tiling]
    if not tilings:
        return None
    estimate = partial(matmul_cost.estimate, view, chip)
    return Space(tilings, partial(_config, op), estimate, partial(_fine_knobs, op, chip))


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


def _fine_knobs(op: Op, chip: Chip, tiling: Knobs) -> Choices:
    """Offer a swizzle for whole rows of banks, and no prefetching. IREE crashes on three stages here."""
    whole_rows = all(map(is_power_of_two, (*tiles(tiling, "workgroup"), *tiles(tiling, "reduction"))))
    return {"prefetch": (0,), **({"promotion": ("swizzle",)} if whole_rows else {})}


def _config(op: Op, knobs: Knobs) -> Config:
    lhs, rhs, _ = _types(op)
    entries = [f"mma_kind = {config_printer.scaled_mma_attribute(knobs['mma_kind'], *_types(op))}"]
    if "promotion" in knobs:
        entries.append(f"promotion_types = [{_swizzle(lhs)}, {_swizzle(rhs)}, {PLAIN_COPY}, {PLAIN_COPY}]")
    others = {name: value for name, value in knobs.items() if name != "mma_kind"}
    return gpu_config(knobs, gpu_lowering(others, *entries))


def _swizzle(element: str) -> str:
    row, vector = (
        size * 8 // elements.bits(element) for size in (CACHE_LINE_BYTES, matmul_tilings.COPY_BYTES)
    )
    return swizzled_copy(row, vector)
