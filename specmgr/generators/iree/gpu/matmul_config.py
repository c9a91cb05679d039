"""The config that a matmul's knobs stand for, the fine knobs of each tiling, and the interchange of its loops."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from specmgr.core.ops import Op
from specmgr.core.records import Config, Knob, Knobs, tiles
from specmgr.generators.gpu_model import CACHE_LINE_BYTES
from specmgr.generators.iree.gpu.matmul_tilings import COPY_BYTES, mma_tilings, widths
from specmgr.generators.iree.tiles import is_power_of_two
from specmgr.iree.knobs import (
    DIRECT_LOAD,
    PLAIN_COPY,
    conditional_transpose,
    gpu_config,
    gpu_lowering,
    swizzled_copy,
)
from specmgr.iree.quirks.miscompiles import is_transposed
from specmgr.iree.target import Chip, shared_bytes
from specmgr.search.space import Choices

_RESULT = 2


def fine_knobs(op: Op, chip: Chip) -> Callable[[Knobs], Choices]:
    """Return a function that gives a tiling's fine knobs. It caches each step, since many tilings share a tile."""
    choices = functools.cache(functools.partial(_choices, op, chip))
    transposes = functools.cache(functools.partial(_transposes, op))

    @functools.cache
    def of_tile(workgroup: Knob, reduction: Knob, mma_kind: Knob) -> tuple[bool, int]:
        """Return whether the result can be promoted, and the greatest common divisor of the operands' tiles."""
        sizes = _tile_sizes(op, chip, {"workgroup": workgroup, "reduction": reduction, "mma_kind": mma_kind})
        m, n, k = [math.prod([sizes[loop] for loop in op.roles[role]]) for role in "mnk"]
        return bool(mma_kind) and _result_fits(op, chip, sizes), math.gcd(m, n) * k

    def fine(tiling: Knobs) -> Choices:
        if "promote_operands" not in tiling:
            return {}
        fused, padded = tiling["pipeline"] == "TileAndFuse", "padding" in tiling
        result_fits, three_stages = False, True
        if fused:
            result_fits, copied = of_tile(
                tiling["workgroup"], tiling["reduction"], tiling.get("mma_kind", "")
            )
            # IREE often crashes on three stages if threads copy unequal shares.
            three_stages = copied % int(str(tiling["threads"])) == 0
        other_stages = 0 if tiling.get("prefetch") else 2
        stages = (other_stages, 3) if three_stages else (other_stages,)
        # TileAndFuse gets partial tiles wrong on a transposed grid.
        reorders = not padded and transposes(tiles(tiling, "workgroup"), fused)
        return choices(fused, padded, "mma_kind" in tiling, "igemm" in tiling, result_fits, reorders, stages)

    return fine


def _choices(
    op: Op,
    chip: Chip,
    fused: bool,
    padded: bool,
    matrix: bool,
    igemm: bool,
    result_fits: bool,
    reorders: bool,
    stages: tuple[int, ...],
) -> Choices:
    promoted: list[tuple[int, ...]] = [] if padded or op.outputs > 1 else [(0,), (1,)]
    # An operand that another op computes would otherwise be kept whole in shared memory.
    promoted = [only for only in promoted if not op.operands[1 - only[0]].computed]
    if igemm:  # The image is gathered as it is promoted.
        promoted = [only for only in promoted if only == (0,)]
    if result_fits:
        promoted.append((0, 1, _RESULT))  # The result is then written in whole rows.
    # A swizzle moves whole vectors. NVIDIA's instructions read narrower pieces, so IREE then ignores it.
    promotions = ["swizzle"] if fused and (chip.backend == "hip" or not matrix) else []
    if fused and matrix and chip.direct_loads and not padded and not igemm:
        promotions.append("direct_load")
    choices: Choices = {
        "unpadded_banks": (1,),
        "reorder": (1,) if reorders else (),
        "promote_operands": tuple(promoted),
        "promotion": tuple(promotions),
        # Only the ROCDL pipeline prefetches.
        "prefetch": stages if chip.backend == "hip" else (),
    }
    return {name: values for name, values in choices.items() if values}


def config(op: Op, chip: Chip, knobs: Knobs) -> Config:
    more = []
    if knobs["pipeline"] == "TileAndFuse":
        if str(knobs.get("mma_kind")).startswith("NV_MMA_SYNC"):
            more.append("convert_acc_gemm")  # IREE's own configs have it for all of these instructions.
        if knobs.get("reorder"):
            # IREE transposes the grid only if it reckons that this saves a fifth of the tile loads, on a chip
            # with the stated number of compute units. The square of the grid's rows maximizes that saving.
            more.append(conditional_transpose(compute_units=_grid(op, tiles(knobs, "workgroup"))[0] ** 2))
    if "promotion" in knobs:
        types = (_promotion(op, chip, knobs, operand) for operand in tiles(knobs, "promote_operands"))
        more.append(f"promotion_types = [{', '.join(types)}]")
    return gpu_config(knobs, gpu_lowering(knobs, *more))


def _tile_sizes(op: Op, chip: Chip, knobs: Knobs) -> list[int]:
    """Return a TileAndFuse tiling's size along each loop, in elements."""
    sizes = list(map(max, tiles(knobs, "workgroup"), tiles(knobs, "reduction")))
    name = knobs.get("mma_kind")
    sizes[op.roles["k"][-1]] *= next((mma.k for mma in chip.mmas if mma.name == name), 1)
    return sizes


def _result_fits(op: Op, chip: Chip, sizes: Sequence[int]) -> bool:
    """Whether shared memory also has room for the result, of which IREE may keep two copies."""
    total = 0
    for operand, width, copies in zip(op.factors, widths(op), (1, 1, 2), strict=True):
        *rows, row = [sizes[dim[-1]] for dim in operand.loops if dim] or [1]
        total += copies * shared_bytes(math.prod(rows), row * width)
    return total <= chip.shared_memory_bytes


def _grid(op: Op, workgroup: Sequence[int]) -> list[int]:
    return [op.sizes[loop] // workgroup[loop] for loop in op.parallel]


def _transposes(op: Op, workgroup: Sequence[int], fused: bool) -> bool:
    """Whether IREE would transpose the grid, which needs two loops."""
    if len(op.parallel) != 2 or min(grid := _grid(op, workgroup)) < 2:
        return False
    rows, columns = grid
    # This is IREE's own estimate of the tile loads, for the number of compute units that `config` states.
    first = min(columns, rows**2)
    plain_loads, transposed_loads = first + math.ceil(rows**2 / first), 2 * rows
    return not fused or transposed_loads < plain_loads * 4 // 5


def _promotion(op: Op, chip: Chip, knobs: Knobs, operand: int) -> str:
    if operand == _RESULT:
        return PLAIN_COPY
    if knobs["promotion"] == "direct_load":
        return DIRECT_LOAD
    sizes, width = _tile_sizes(op, chip, knobs), widths(op)[operand]
    shape = [sizes[dim[-1]] for dim in op.operands[operand].loops if dim]
    # Permute vectors within a row of banks, or within a row of the tile where that is longer.
    row = max(shape[-1], CACHE_LINE_BYTES // width)
    if not is_power_of_two(row) or math.prod(shape) % row:
        return PLAIN_COPY
    return swizzled_copy(row, COPY_BYTES // width)


def needs_interchange(op: Op, chip: Chip) -> bool:
    """Whether to reorder the op's loops, to work around the fault that `is_transposed` describes."""
    return is_transposed(op, chip) and any(mma_tilings(interchanged(op), chip, distributed=True))


def survives_interchange(op: Op, knobs: Knobs) -> bool:
    """Whether a tiling has a matrix instruction, or else gives each thread a tile that is its own transpose.

    The interchange leaves the result's indexing map a permutation. Without a matrix instruction, IREE's
    `ContractToChainFMA` then transposes each thread's tile of the result by mistake.
    """
    thread = tiles(knobs, "thread")
    return "mma_kind" in knobs or sum(thread[loop] > 1 for loop in op.parallel if thread) < 2


def interchanged(op: Op) -> Op:
    """Return the op with its N loops after its other parallel loops."""
    order = _safe_order(op)
    operands = tuple(
        replace(operand, loops=tuple(tuple(map(order.index, dim)) for dim in operand.loops))
        for operand in op.operands
    )
    loops = ", ".join(f"d{loop}" for loop in range(len(order)))
    results = (", ".join(f"d{dim[0]}" if dim else "0" for dim in operand.loops) for operand in operands)
    return replace(
        op,
        sizes=tuple(op.sizes[loop] for loop in order),
        dynamic=tuple(op.dynamic[loop] for loop in order),
        operands=operands,
        maps=f"[{', '.join(f'affine_map<({loops}) -> ({result})>' for result in results)}]",
        roles={role: tuple(sorted(map(order.index, found))) for role, found in op.roles.items()},
    )


def interchanged_knobs(op: Op, knobs: Knobs) -> Knobs:
    """Reorder the tile sizes of a config for the op, so that they are for `interchanged(op)`."""
    order = _safe_order(op)
    by_loop = (name for name in knobs if len(tiles(knobs, name)) == len(order) and name != "promote_operands")
    return {**knobs, **{name: tuple(tiles(knobs, name)[loop] for loop in order) for name in by_loop}}


def _safe_order(op: Op) -> tuple[int, ...]:
    """Return the old loop for each loop of `interchanged(op)`."""
    moved = iter(sorted(op.parallel, key=lambda loop: loop in op.roles["n"]))
    return tuple(loop if loop in op.reductions else next(moved) for loop in range(len(op.sizes)))
