"""Softmaxes, norms, argmaxes, and sums of rows or columns."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from specmgr.core import elements
from specmgr.core.ops import ARGMAX, Op
from specmgr.core.records import Annotation, Config, Dispatch, Knobs, tiles
from specmgr.generators.iree.gpu import elementwise
from specmgr.generators.iree.gpu.elementwise import block_tilings
from specmgr.generators.iree.tiles import divides, gpu_knobs, is_power_of_two, spread
from specmgr.iree.knobs import gpu_config, gpu_lowering
from specmgr.iree.quirks.unrolling import unrolled_elements
from specmgr.iree.target import Chip
from specmgr.search.space import Space, powers_of_two

_VECTORS = (1, 2, 3, 4, 6, 8, 12, 16)
_SUBGROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_MOST_PER_THREAD = 64
_TINY_ROW = 64
_LONGEST_UNROLLED_ROW = 256
# With more, a kernel takes seconds to compile, and it spills.
_MOST_UNROLLED = 1024


def space(dispatch: Dispatch, chip: Chip) -> Space:
    op = dispatch.op
    if op.name == ARGMAX:
        return elementwise.space(op, chip, _argmax_tilings(op, chip))
    tilings: list[Knobs] = []
    default = dispatch.default.knobs
    # A lone reduction suits both pipelines. It takes IREE a long analysis to tell whether fused ops can be
    # distributed along with one, so this goes by the pipeline that IREE chose.
    alone = all(other is op or other.name == "linalg.fill" for other in dispatch.ops)
    splits = "partial_reduction" in default
    if splits or (alone and len(op.operands) == 2):
        same_loops = all(dispatch.ops[follower.op].sizes == op.sizes for follower in _followers(dispatch))
        tilings += split_tilings(op, chip, rows=same_loops)
    along_rows = any(set(dim) & set(op.reductions) for dim in op.operands[0].loops[-1:])
    if not splits or (alone and (not along_rows or op.sizes[op.reductions[-1]] <= _TINY_ROW)):
        tilings += (
            one for one in block_tilings(op, chip) if unrolled_elements(dispatch, one) <= _MOST_UNROLLED
        )
    return elementwise.space(op, chip, tilings, partial(_config, dispatch))


def split_tilings(op: Op, chip: Chip, rows: bool = True) -> Iterator[Knobs]:
    """Yield tilings in which threads share a row, or several, and either loop over it or hold it whole."""
    last = op.reductions[-1]
    length = op.sizes[last]
    outer = [loop for loop in op.parallel if op.sizes[loop] > 1 and not op.dynamic[loop]][-1:] if rows else []
    subgroup_size = chip.subgroup_sizes[0]  # IREE reduces across lanes at the chip's preferred size only.
    for vector, subgroups in itertools.product(_VECTORS, _SUBGROUPS):
        # Rows that are too short for a subgroup always get tiny configs, with only some of its lanes.
        vectors = length // vector
        lanes = subgroup_size if op.dynamic[last] else math.gcd(subgroup_size, vectors)
        too_short = not op.dynamic[last] and vectors == 0
        if too_short or subgroups > (1 if lanes < subgroup_size else chip.max_threads // subgroup_size):
            continue
        stride = vector * lanes * subgroups
        # The whole row in one step makes a persistent reduction.
        for step in dict.fromkeys([stride, 2 * stride, 4 * stride, length]):
            each = step // stride * vector
            masked = op.dynamic[last] and is_power_of_two(step) and step <= max(2 * length, subgroup_size)
            if step % stride or each > _MOST_PER_THREAD or not (divides(op, last, step) or masked):
                continue
            for height, stacked in _heights(op, outer, _MOST_PER_THREAD // each, subgroups * subgroup_size):
                counts = {**dict.fromkeys(outer, stacked), last: subgroups}
                yield {
                    **gpu_knobs("VectorDistribute", subgroups * stacked * subgroup_size, subgroup_size),
                    "workgroup": spread(op, dict.fromkeys(outer, height * stacked), parallel=1),
                    "partial_reduction": spread(op, {last: step}, reduction=1),
                    "thread": spread(op, {last: vector}, reduction=1),
                    "lane_basis": spread(op, {last: lanes}, parallel=1, reduction=1),
                    "subgroup_basis": spread(op, counts, parallel=1, reduction=1),
                }


def column_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield tilings for an input that is contiguous along a parallel loop, as a matvec's weights often are.

    Vectors and some of the lanes run along that loop, so that loads are wide. The other lanes and all of the
    subgroups share the reduction.
    """
    last, subgroup_size = op.reductions[-1], chip.subgroup_sizes[0]
    largest = max(op.operands, key=lambda o: math.prod(op.sizes[loop] for dim in o.loops for loop in dim))
    inner = next((dim[-1] for dim in largest.loops[-1:] if dim), last)
    if inner in op.reductions:
        return
    widest = 128 // elements.bits(largest.element)
    for vector, along, subgroups, each in itertools.product(
        powers_of_two(widest // 4, widest),
        powers_of_two(1, subgroup_size),
        powers_of_two(1, chip.max_threads // subgroup_size),
        (1, 2, 4, 7, 8),
    ):
        across = subgroup_size // along
        step = each * across * subgroups
        # IREE sums the subgroups' parts with one lane for each, and silently drops those that get none.
        whole = divides(op, inner, vector * along) and divides(op, last, step)
        if whole and subgroups <= across and vector * along >= widest:
            yield {
                **gpu_knobs("VectorDistribute", subgroups * subgroup_size, subgroup_size),
                "workgroup": spread(op, {inner: vector * along}, parallel=1),
                "partial_reduction": spread(op, {last: step}, reduction=1),
                "thread": spread(op, {inner: vector}, reduction=1),
                "lane_basis": spread(op, {inner: along, last: across}, parallel=1, reduction=1),
                "subgroup_basis": spread(op, {last: subgroups}, parallel=1, reduction=1),
            }


def _argmax_tilings(op: Op, chip: Chip) -> Iterator[Knobs]:
    """Yield an argmax's tilings. IREE can neither mask one nor finish one across subgroups."""
    [loop] = op.reductions
    if not op.dynamic[loop]:
        yield from (one for one in split_tilings(op, chip) if tiles(one, "subgroup_basis")[loop] == 1)
    if op.dynamic[loop] or op.sizes[loop] <= _LONGEST_UNROLLED_ROW:
        yield from elementwise.whole_row_tilings(op, chip)


def _heights(op: Op, outer: list[int], most: int, threads: int) -> Iterator[tuple[int, int]]:
    """Yield pairs of the rows for each subgroup, and the subgroups that are stacked to take more rows."""
    heights, stacks = powers_of_two(1, min(most, 8)), powers_of_two(1, max(256 // threads, 1))
    for height, stacked in itertools.product(heights, stacks):
        if height * stacked == 1 or (outer and divides(op, outer[0], height * stacked)):
            yield height, stacked


def _followers(dispatch: Dispatch) -> list[Annotation]:
    """Return the other ops that IREE gives a config, such as the maximum and the division of a softmax."""
    return [annotation for annotation in dispatch.followers if annotation.name == "lowering_config"]


def _config(dispatch: Dispatch, knobs: Knobs) -> Config:
    if "partial_reduction" not in knobs:
        return gpu_config(knobs)
    followers = tuple(
        Annotation(follower.op, follower.name, gpu_lowering(_follow(dispatch, knobs, follower)))
        for follower in _followers(dispatch)
    )
    return gpu_config(knobs, annotations=followers)


def _follow(dispatch: Dispatch, knobs: Knobs, follower: Annotation) -> Knobs:
    """Return a fused op's knobs: the root's layout, along the loop that IREE's own config distributes."""
    usual = follower.knobs
    level = "serial" if "serial" in usual else "partial_reduction"
    layout = {level: tiles(knobs, "partial_reduction")}
    layout |= {name: tiles(knobs, name) for name in ("thread", "lane_basis", "subgroup_basis")}
    if dispatch.ops[follower.op].sizes == dispatch.op.sizes:
        return layout
    if not (steps := tiles(usual, level)):  # It has only the rows, as an op on the reduction's results does.
        return usual
    loop, last = steps.index(max(steps)), dispatch.op.reductions[-1]
    if dispatch.ops[follower.op].sizes[loop] != dispatch.op.sizes[last]:
        return usual
    return {
        name: tuple(sizes[last] if i == loop else size for i, size in enumerate(tiles(usual, name)))
        for name, sizes in layout.items()
    }
