"""The fine knobs of a matmul's tiling, and the config that a point stands for."""

import math
from collections.abc import Callable, Hashable

from specmgr.records import Config, Knobs, Op
from specmgr.spaces.configs import PLAIN_COPY, gpu_config, gpu_lowering, tiles
from specmgr.spaces.matmul import BANK_PADDING_BYTES, COPY_BYTES, widths
from specmgr.spaces.occupancy import CACHE_LINE_BYTES
from specmgr.spaces.space import Choices
from specmgr.spaces.tiles import is_power_of_two
from specmgr.target import Chip

_RESULT = 2
_DECIDING_KNOBS = ("pipeline", "threads", "workgroup", "reduction", "mma_kind", "promote_operands", "padding")


def fine_knobs(op: Op, chip: Chip) -> Callable[[Knobs], Choices]:
    """Tilings that differ only in how a tile is shared out have the same choices, which are worked out once."""
    known: dict[Hashable, Choices] = {}

    def choices(tiling: Knobs) -> Choices:
        key = tuple(map(tiling.get, _DECIDING_KNOBS))
        if key not in known:
            known[key] = _choices(op, chip, tiling)
        return known[key]

    return choices


def _choices(op: Op, chip: Chip, tiling: Knobs) -> Choices:
    if "promote_operands" not in tiling:
        return {}
    fused, padded, matrix = tiling["pipeline"] == "TileAndFuse", "padding" in tiling, "mma_kind" in tiling
    promoted: list[tuple[int, ...]] = [] if padded or op.outputs > 1 else [(0,), (1,)]
    # An operand that another op computes would otherwise be kept whole in shared memory.
    promoted = [only for only in promoted if not op.operands[1 - only[0]].computed]
    if "igemm" in tiling:  # The image is gathered as it is promoted.
        promoted = [only for only in promoted if only == (0,)]
    if fused and matrix and _result_fits(op, chip, tiling):
        promoted.append((0, 1, _RESULT))  # The result is then written in whole rows.
    # A swizzle moves whole vectors. NVIDIA's instructions read narrower pieces, so IREE then ignores it.
    promotions = ["swizzle"] if fused and (chip.backend == "hip" or not matrix) else []
    if fused and matrix and chip.direct_loads and not padded and "igemm" not in tiling:
        promotions.append("direct_load")
    choices: Choices = {
        "unpadded_banks": (1,),
        "reorder": (1,) if _transposes(op, tiling) else (),
        "promote_operands": promoted,
        "promotion": promotions,
        # Only the ROCDL pipeline prefetches.
        "prefetch": _other_stage_counts(op, chip, tiling) if chip.backend == "hip" else (),
    }
    return {name: values for name, values in choices.items() if values}


def _other_stage_counts(op: Op, chip: Chip, tiling: Knobs) -> tuple[int, ...]:
    """With three stages, IREE crashes on many a copy that does not give each thread as much as the next."""
    sizes = _tile_sizes(op, chip, tiling)
    m, n, k = (math.prod(sizes[loop] for loop in op.roles[role]) for role in "mnk")
    even = tiling["pipeline"] != "TileAndFuse" or math.gcd(m, n) * k % int(str(tiling["threads"])) == 0
    return (0 if tiling.get("prefetch") else 2, *((3,) if even else ()))


def config(op: Op, chip: Chip, knobs: Knobs) -> Config:
    more = []
    if knobs["pipeline"] == "TileAndFuse":
        if str(knobs.get("mma_kind")).startswith("NV_MMA_SYNC"):
            more.append("convert_acc_gemm")  # IREE's own configs have it for all of these instructions.
        if knobs.get("reorder"):
            # It transposes where that loads a fifth fewer tiles on a chip of so many units. This chip favours it most.
            units = _grid(op, knobs)[0] ** 2
            more.append(f"workgroup_reordering_strategy = #iree_gpu.conditional_transpose<1, {units}>")
    if "promotion" in knobs:
        types = (_promotion(op, chip, knobs, operand) for operand in tiles(knobs, "promote_operands"))
        more.append(f"promotion_types = [{', '.join(types)}]")
    return gpu_config(knobs, gpu_lowering(knobs, *more))


def _tile_sizes(op: Op, chip: Chip, knobs: Knobs) -> list[int]:
    """Under TileAndFuse, in elements for each loop."""
    sizes = list(map(max, tiles(knobs, "workgroup"), tiles(knobs, "reduction")))
    name = knobs.get("mma_kind")
    sizes[op.roles["k"][-1]] *= next((mma.k for mma in chip.mmas if mma.name == name), 1)
    return sizes


def _result_fits(op: Op, chip: Chip, tiling: Knobs) -> bool:
    """IREE may keep two copies of a promoted result in shared memory."""
    sizes = _tile_sizes(op, chip, tiling)
    total = 0
    for operand, width, copies in zip(op.factors, widths(op), (1, 1, 2), strict=True):
        *rows, row = [sizes[dim[-1]] for dim in operand.loops if dim] or [1]
        total += copies * math.prod(rows) * (row * width + BANK_PADDING_BYTES)
    return total <= chip.shared_memory_bytes


def _grid(op: Op, tiling: Knobs) -> list[int]:
    return [op.sizes[loop] // tiles(tiling, "workgroup")[loop] for loop in op.parallel]


def _transposes(op: Op, tiling: Knobs) -> bool:
    """IREE transposes only a grid of two loops. Under TileAndFuse it is choosier, and gets partial tiles wrong."""
    if len(op.sizes) - len(op.reductions) != 2 or "padding" in tiling or min(grid := _grid(op, tiling)) < 2:
        return False
    rows, columns = grid
    first = min(columns, rows**2)
    return tiling["pipeline"] == "VectorDistribute" or 2 * rows < (first - rows**2 // -first) * 4 // 5


def _promotion(op: Op, chip: Chip, knobs: Knobs, operand: int) -> str:
    if operand == _RESULT:
        return PLAIN_COPY
    if knobs["promotion"] == "direct_load":
        return "#iree_gpu.use_global_load_dma"
    sizes, width = _tile_sizes(op, chip, knobs), widths(op)[operand]
    shape = [sizes[dim[-1]] for dim in op.operands[operand].loops if dim]
    # Permute vectors within a row of banks, or within a row of the tile where that is longer.
    row = max(shape[-1], CACHE_LINE_BYTES // width)
    if not is_power_of_two(row) or math.prod(shape) % row:
        return PLAIN_COPY
    swizzle = f"#iree_codegen.xor_shuffle<{row}, {COPY_BYTES // width}>"
    return f"#iree_gpu.swizzle_operand<copy_config = {PLAIN_COPY}, swizzle = {swizzle}>"
