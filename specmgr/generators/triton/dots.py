"""What the templates that use `tl.dot` share: its operands, its knobs on each vendor's chips, and its cost."""

import math
from collections.abc import Sequence

from specmgr.core import elements
from specmgr.core.graph import GpuTarget, InexpressibleError
from specmgr.core.index import Index
from specmgr.generators.gpu_model import GLOBAL_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE
from specmgr.generators.triton.source import Value
from specmgr.generators.triton.template import Setting, covering
from specmgr.generators.triton.writer import Writer
from specmgr.search.space import Choices

LEAST_SIDE = 16
"""The shortest side that `tl.dot` takes."""

CACHED_BYTES_PER_CYCLE = 2 * GLOBAL_BYTES_PER_CYCLE
"""Most of a product's tiles come from the cache, since other programs read them too."""

# The multiply-adds of one compute unit in a cycle, for operands of 16 bits.
_RATE = 1024
_HOPPER_RATE = 2 * _RATE
# Hopper's fastest instruction takes four warps and 64 rows.
_HOPPER_WARPS, _HOPPER_ROWS = 4, 64
# On Hopper, a smaller tile takes so many times as long as its instructions alone would.
_UNGROUPED_SLOWDOWN = 1.7


def narrowest(left: Value, right: Value) -> tuple[Value, Value]:
    """Return two factors in the narrowest type that they share."""
    if left.narrow and right.narrow and left.narrow.element == right.narrow.element:
        left, right = left.narrow, right.narrow
    if left.element != right.element or not (elements.is_float(left.element) or left.element == "i8"):
        raise InexpressibleError(f"no matrix instruction multiplies {left.element} by {right.element}")
    return left, right


def factor(writer: Writer, value: Value, outer: Index, summed: Index) -> Value:
    """Make a whole tile of a factor, with zeros beyond the end of the dimension that is summed over."""
    return writer.broadcast(writer.masked(value, writer.in_range(writer.varies(summed)), 0), outer, summed)


def dot(left: Value, right: Value, total: str = "") -> str:
    """Print a product that loses no precision. Triton's own defaults round f32 to TF32, and sum fp8 in few bits."""
    options = {"f32": ', input_precision="ieee"', "i8": ", out_dtype=tl.int32"}.get(left.element, "")
    if left.element.startswith("f8"):
        options = ", max_num_imprecise_acc=0"
    return f"tl.dot({', '.join(filter(None, [left.text, right.text, total]))}{options})"


def covering_side(size: int) -> int:
    """Return the shortest side of a product that covers a size, in at most two pieces."""
    first = max(covering(size) // 2, LEAST_SIDE)
    return first if size <= first else first + max(covering(size - first), LEAST_SIDE)


def least_depth(element: str) -> int:
    return 2 * LEAST_SIDE if elements.bits(element) == 8 else LEAST_SIDE


def stage_counts(target: GpuTarget, steps: int) -> Sequence[int]:
    """Return the depths of a loop's pipeline that are worth trying. Only a long loop can fill a deep one."""
    return (2,) if target.is_amd else [count for count in (2, 3, 4, 5, 6, 8) if count <= max(steps // 2, 3)]


def buffer_count(target: GpuTarget, warps: int, rows: int, stages: int) -> int:
    """Return how many copies of a tile are in shared memory. The last stage is in registers, except on Hopper."""
    return stages if _uses_warp_groups(target, warps, rows) else max(stages - 1, 1)


def waits(steps: int, stages: int) -> float:
    """Estimate how often a program waits for memory. More stages hide more of its steps' loads."""
    return 3.5 + 1.8 * steps * math.pow(max(stages - 1, 1), -2.5)


def vendor_knobs(setting: Setting, shared_bytes: float) -> Choices:
    """Return AMD's fine knobs, for a tiling that has so much shared memory with two stages."""
    target = setting.graph.target
    if not target.is_amd:
        return {}
    if not target.arch.startswith("gfx9"):
        return {"stages": (1,)}
    stages = (1, 3) if 2 * shared_bytes <= setting.chip.shared_memory_bytes else (1,)
    # Triton no longer packs K on gfx950, whose instructions are twice as deep.
    return {"stages": stages, "mfma": (16, 32)} | ({} if target.arch == "gfx950" else {"kpack": (2,)})


def cycles(
    target: GpuTarget, element: str, warps: int, rows: int, widths: Sequence[int], depth: int
) -> float:
    """Estimate the products of one tile with some others. Its warps wait for the multipliers or for shared memory."""
    size, columns = elements.bits(element) / 8, sum(widths)
    grouped = _uses_warp_groups(target, warps, rows)
    rate = (_HOPPER_RATE if grouped else _RATE) * 2 / size
    if element == "f32":
        rate = _RATE / 8
    if (
        grouped
    ):  # Each instruction reads its rows and all of its columns, and the next tiles arrive meanwhile.
        slabs = max(rows // _HOPPER_ROWS, warps // _HOPPER_WARPS)
        lines = slabs * _HOPPER_ROWS * len(widths) + rows // _HOPPER_ROWS * columns + rows + columns
    else:  # Each warp reads the rows and the columns of its own part, which is taken to be square.
        lines = sum(int(2 * (rows * width * warps) ** 0.5) for width in widths)
    slowdown = _UNGROUPED_SLOWDOWN if target.has_wgmma and not grouped else 1
    return slowdown * max(rows * columns * depth / rate, lines * depth * size / SHARED_BYTES_PER_CYCLE)


def operand_registers(target: GpuTarget, element: str, per_thread: float, depth: int) -> float:
    """Estimate what a thread holds of the factors. Only AMD's data-center chips have a matrix instruction for f32."""
    return float(per_thread**0.5 * depth) if element == "f32" and not target.arch.startswith("gfx9") else 0.0


def _uses_warp_groups(target: GpuTarget, warps: int, rows: int) -> bool:
    return target.has_wgmma and warps >= _HOPPER_WARPS and rows >= _HOPPER_ROWS
