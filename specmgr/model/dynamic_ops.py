"""Find the dispatches that IREE could specialize for ranges of their dynamic sizes, as preprocessing sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from specmgr.core.calls import SizeRange, SizeUse
from specmgr.core.records import Dispatch
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.executables import interpret, launched_function
from specmgr.iree.ir.ops import compute_ops, describe, root_index
from specmgr.iree.ir.specializations import assumed_ranges, is_sized_by_a_load, loop_sizes
from specmgr.specs.matcher import DispatchSignature, OpSignature

Point = tuple[int, ...]
"""The trip count of each of an op's loops."""


class Place(NamedTuple):
    """One launch of a dispatch, in a run of the model at one size."""

    dispatch: str
    at: str
    workload: tuple[int, ...]


@dataclass(frozen=True)
class DynamicOp:
    """The root op of the dispatches that are alike, with the sizes at which the model is tuned."""

    name: str
    """The name of the first of the dispatches."""
    signature: DispatchSignature
    assumed: tuple[SizeRange | None, ...]
    """The sizes that the model allows for each loop, or None for a static loop."""
    reductions: tuple[int, ...]
    points: Mapping[Point, Place] = field(compare=False)
    """The trip counts at which it is tuned, each with a launch that has them."""
    others: Mapping[Place, Point] = field(default_factory=dict, compare=False)
    """The trip counts of its launches at the sizes that are not tuned."""
    bounds: tuple[SizeRange, ...] = ()
    """If there are any, its tuned kernels are only for these sizes of each loop, and IREE's default takes the rest."""


def dynamic_ops(compiler: Compiler, dispatches: Sequence[Dispatch]) -> list[DynamicOp]:
    """Return the root op of each group of dynamic dispatches that have the same signature."""
    found: dict[DispatchSignature, DynamicOp] = {}
    for dispatch in dispatches:
        is_dynamic = dispatch.workload and dispatch.sizes
        if is_dynamic and not dispatch.export and (own := _read(compiler, dispatch)):
            first = found.setdefault(own.signature, own)
            pairs = zip(first.assumed, own.assumed, strict=True)
            assumed = tuple(one and other and SizeRange.around([one, other]) for one, other in pairs)
            points, others = {**own.points, **first.points}, {**own.others, **first.others}
            found[own.signature] = replace(first, assumed=assumed, points=points, others=others)
    return list(found.values())


def _read(compiler: Compiler, dispatch: Dispatch) -> DynamicOp | None:
    """Describe a dispatch's root op, if each dynamic loop is a size of the workload. IREE can test no other."""
    function = launched_function(compiler.parse(dispatch.module), dispatch.name, ())
    ops = compute_ops(function)
    described = [describe(op) for op in ops]
    if (root := root_index(described)) is None:
        return None
    launches = [dispatch.launches[use.launch] for use in dispatch.sizes]
    points = [loop_sizes(ops[root], interpret(function, launch.constants)) for launch in launches]
    by_ordinal, assumed = assumed_ranges(function), list[SizeRange | None]()
    for loop, static in enumerate(loop_sizes(ops[root], None)):
        sizes = [point[loop] for point in points]
        same = [own for i, own in by_ordinal.items() if [one.workload[i] for one in launches] == sizes]
        if static is None and not (same and is_sized_by_a_load(ops[root], described[root], loop)):
            return None
        assumed.append(SizeRange.around(same) if static is None else None)
    if not any(assumed):
        return None
    signature = DispatchSignature(tuple(map(OpSignature.of, described)), root)

    def located(use: SizeUse) -> tuple[Point, Place]:
        launch = dispatch.launches[use.launch]
        sizes = loop_sizes(ops[root], interpret(function, launch.constants))
        return tuple(size or 0 for size in sizes), Place(dispatch.name, use.at, launch.workload)

    others = {place: point for point, place in (located(use) for use in dispatch.uses if not use.tuned)}
    places = dict(map(located, dispatch.sizes))
    return DynamicOp(dispatch.name, signature, tuple(assumed), described[root].reductions, places, others)
