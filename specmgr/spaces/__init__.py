"""Search spaces and matchers, in one file for each kind of dispatch."""

import dataclasses
from collections.abc import Callable, Mapping

from specmgr.records import Dispatch, Kind, Knobs, Matcher, Op
from specmgr.spaces import attention, contraction, convolution, cpu, elementwise, reduction
from specmgr.spaces.configs import read_knobs
from specmgr.spaces.space import Choices, Space, function_knobs
from specmgr.target import Chip

_GPU_SPACES: Mapping[Kind, Callable[[Dispatch, Chip], Space]] = {
    "contraction": contraction.space,
    "convolution": convolution.space,
    "attention": attention.space,
    "reduction": reduction.space,
    "elementwise": elementwise.space,
}
_OP_MATCHERS: Mapping[Kind, Callable[[Op], Matcher | None]] = {
    "contraction": contraction.matcher,
    "convolution": convolution.matcher,
    "attention": attention.matcher,
}


def why_no_space(dispatch: Dispatch, chip: Chip) -> str | None:
    if dispatch.root is None:
        return "it only moves data"
    if dispatch.kind not in (cpu.KINDS if chip.backend == "cpu" else _GPU_SPACES):
        what = dispatch.op.name if dispatch.kind == "other" else f"{dispatch.kind} dispatches on the CPU"
        return f"there is no search space for {what}"
    if chip.backend == "cpu" and cpu.is_rebuilt(dispatch):
        return "IREE drops the config of a convolution with a batch of one, as it rebuilds the op for the CPU"
    return None if dispatch.op.sizes else "it computes a single element"


def build_space(dispatch: Dispatch, chip: Chip, flush_denormals: bool = False) -> Space:
    """Build the space of a dispatch that `why_no_space` has nothing against."""
    space = cpu.space(dispatch, chip) if chip.backend == "cpu" else _GPU_SPACES[dispatch.kind](dispatch, chip)
    shared = function_knobs(chip, flush_denormals)

    def fine(tiling: Knobs) -> Choices:
        return {
            **space.fine(tiling),
            **{name: values for name, values in shared.items() if name not in tiling},
        }

    return dataclasses.replace(space, fine=fine, default=read_knobs(dispatch.default.compilation_info))


def op_matcher(op: Op) -> Matcher | None:
    """A matcher for this op wherever it stands, for the kinds that have one.

    See `matching.whole_dispatch`.
    """
    return _OP_MATCHERS[op.kind](op) if op.kind in _OP_MATCHERS else None
