"""Search spaces and matchers, in one file for each kind of dispatch."""

import dataclasses
from collections.abc import Callable, Mapping

from specmgr.records import MICROKERNEL, Annotation, Config, Dispatch, Kind, Knobs, Matcher, Op
from specmgr.spaces import (
    attention,
    contraction,
    convolution,
    cpu,
    elementwise,
    loop_order,
    reduction,
    serial,
)
from specmgr.spaces.configs import read_knobs
from specmgr.spaces.space import Choices, Space, function_knobs
from specmgr.target import Chip

_GPU_SPACES: Mapping[Kind, Callable[[Dispatch, Chip], Space]] = {
    "contraction": contraction.space,
    "convolution": convolution.space,
    "attention": attention.space,
    "reduction": reduction.space,
    "elementwise": elementwise.space,
    "other": serial.space,
}
_OP_MATCHERS: Mapping[Kind, Callable[[Op], Matcher | None]] = {
    "contraction": contraction.matcher,
    "convolution": convolution.matcher,
    "attention": attention.matcher,
}


def why_no_space(dispatch: Dispatch, chip: Chip) -> str | None:
    if dispatch.root is None:
        return "it only moves data"
    if dispatch.kind == "other" and not dispatch.op.reductions:
        return f"there is no search space for {dispatch.op.name}"
    if dispatch.op.form == "scaled" and chip.backend == "cuda":
        return "IREE cannot compile a scaled matmul for NVIDIA, with any config"
    return None if dispatch.op.sizes else "it computes a single element"


def build_space(dispatch: Dispatch, chip: Chip, flush_denormals: bool = False) -> Space:
    """Build the space of a dispatch that `why_no_space` has nothing against."""
    default = read_knobs(dispatch.default.compilation_info)
    root = dispatch.root or 0
    interchanges = dispatch.kind == "contraction" and loop_order.is_transposed(dispatch.op, chip)
    if interchanges:
        order = loop_order.safe_order(dispatch.op)
        default = loop_order.interchanged_knobs(default, order)
        ops = (loop_order.interchanged(op, order) if i == root else op for i, op in enumerate(dispatch.ops))
        dispatch = dataclasses.replace(dispatch, ops=tuple(ops))
    space = cpu.space(dispatch, chip) if chip.backend == "cpu" else _GPU_SPACES[dispatch.kind](dispatch, chip)
    shared = function_knobs(chip, flush_denormals)

    def fine(tiling: Knobs) -> Choices:
        return {
            **space.fine(tiling),
            **{name: values for name, values in shared.items() if name not in tiling},
        }

    def config(knobs: Knobs) -> Config:
        found = in_place_of_microkernel(dispatch, space.config(knobs))
        return loop_order.with_maps_of(dispatch.op, root, found) if interchanges else found

    return dataclasses.replace(space, config=config, fine=fine, default=default)


def in_place_of_microkernel(dispatch: Dispatch, config: Config) -> Config:
    """A spec cannot remove an attribute, but IREE ignores this one unless it is a microkernel's descriptor."""
    if not dispatch.microkernel:
        return config
    cleared = Annotation(dispatch.root or 0, MICROKERNEL, '"none"')
    return dataclasses.replace(config, annotations=(*config.annotations, cleared))


def op_matcher(op: Op) -> Matcher | None:
    """A matcher for this op wherever it stands, for the kinds that have one.

    See `matching.whole_dispatch`.
    """
    return _OP_MATCHERS[op.kind](op) if op.kind in _OP_MATCHERS and op.form == "plain" else None
