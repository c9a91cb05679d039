"""Search spaces: the configs that may be tried.

`_GPU_SPACES` names the file that each kind of dispatch starts from, and `cpu_kinds.py` does so for the CPU.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial

from specmgr.core.ops import Kind
from specmgr.core.records import Annotation, Config, Dispatch, Knobs
from specmgr.generators.iree import cpu
from specmgr.generators.iree.gpu import attention, descriptors, elementwise, matmul, matmul_config, reduction
from specmgr.generators.iree.gpu.limits import compute_units
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import MICROKERNEL
from specmgr.iree.target import Chip
from specmgr.search.space import Choices, Space, function_knobs

_GPU_SPACES: Mapping[Kind, Callable[[Dispatch, Chip], Space]] = {
    "contraction": matmul.contraction_space,
    "convolution": matmul.convolution_space,
    "attention": attention.space,
    "reduction": reduction.space,
    "elementwise": elementwise.elementwise_space,
    "other": elementwise.serial_space,
}


def why_no_space(dispatch: Dispatch, chip: Chip) -> str | None:
    if dispatch.root is None:
        return "it only moves data"
    if dispatch.kind == "other" and not dispatch.op.reductions:
        return f"there is no search space for {dispatch.op.name}"
    if dispatch.op.form == "scaled" and chip.backend == "cuda":
        return "IREE cannot compile a scaled matmul for NVIDIA, with any config"
    gains_op = any(annotation.op >= len(dispatch.ops) for annotation in dispatch.default.annotations)
    # The op that a convolution gains only takes its batch dimension out again, and needs no config.
    if chip.backend == "cpu" and gains_op and dispatch.kind != "convolution":
        return "IREE makes the op that packs its result after a spec has run, so no rule can configure that"
    return None if dispatch.op.sizes else "it computes a single element"


def build_space(dispatch: Dispatch, chip: Chip, flush_denormals: bool = False) -> Space:
    """Build the space of a dispatch that `why_no_space` has nothing against."""
    default = dispatch.default.knobs
    root = dispatch.root or 0
    if dispatch.parts > 1 and chip.backend != "cpu":  # The parts of a split reduction share the chip.
        chip = dataclasses.replace(chip, compute_units=max(compute_units(chip) // dispatch.parts, 1))
    interchanges = dispatch.kind == "contraction" and matmul_config.needs_interchange(dispatch.op, chip)
    if interchanges:
        order = matmul_config.safe_order(dispatch.op)
        default = matmul_config.interchanged_knobs(default, order)
        ops = (
            matmul_config.interchanged(op, order) if i == root else op for i, op in enumerate(dispatch.ops)
        )
        dispatch = dataclasses.replace(dispatch, ops=tuple(ops))
    space = (cpu.space if chip.backend == "cpu" else _GPU_SPACES[dispatch.kind])(dispatch, chip)
    if interchanges:
        safe = partial(matmul_config.survives_interchange, dispatch.op)
        space = dataclasses.replace(space, tilings=list(filter(safe, space.tilings)))
    shared = function_knobs(chip, flush_denormals)

    def fine(tiling: Knobs) -> Choices:
        return {**space.fine(tiling), **{name: own for name, own in shared.items() if name not in tiling}}

    def config(knobs: Knobs) -> Config:
        found = in_place_of_microkernel(dispatch, space.config(knobs))
        return matmul_config.with_maps_of(dispatch.op, root, found) if interchanges else found

    full = dataclasses.replace(space, config=config, fine=fine, default=default)
    if chip.backend == "cuda":
        full = dataclasses.replace(full, ignored=("prefetch",))
    # Some defaults are more than their knobs say, and some are wrong.
    if not (dispatch.microkernel or interchanges or is_miscompiled(dispatch, chip, dispatch.default)):
        full = dataclasses.replace(full, default_point=full.as_point(default))
    if descriptors.is_covered(dispatch.op, chip):
        describe = partial(descriptors.describe, dispatch, chip, space.estimate)
        trained = chip.backend == descriptors.PRETRAINED_BACKEND
        full = dataclasses.replace(full, describe=describe, fully_described=trained)
    return full


def in_place_of_microkernel(dispatch: Dispatch, config: Config) -> Config:
    """Make a config switch a microkernel off. A spec cannot remove the attribute, so it sets a value to ignore."""
    if not dispatch.microkernel:
        return config
    cleared = Annotation(dispatch.root or 0, MICROKERNEL, '"none"')
    return dataclasses.replace(config, annotations=(*config.annotations, cleared))


def replacement_for(dispatch: Dispatch, space: Space) -> Config:
    """Return a config to take the place of a miscompiled default, with the same tiles where that is possible."""
    if dispatch.kind == "contraction" and space.default and "mma_kind" in space.default:
        return space.config(space.default)
    return space.config(space.tilings[int(space.estimate(space.tilings).cost.argmin())])
