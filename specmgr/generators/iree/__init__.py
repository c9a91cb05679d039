"""The generator of IREE's own configs: a space for each kind of dispatch, and rules that attach a config to its ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from specmgr.core.ops import Kind
from specmgr.core.records import IREE, Annotation, Config, Dispatch, Knobs
from specmgr.generators.base import Action, TunedRule
from specmgr.generators.gpu_model import share_of_part
from specmgr.generators.iree import cpu
from specmgr.generators.iree.gpu import attention, descriptors, elementwise, matmul, matmul_config, reduction
from specmgr.iree.configs import applied_config, carries
from specmgr.iree.ir.mlir import ANY_OP
from specmgr.iree.knobs import annotated, config_parts
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import COMPILER_VERSION, MICROKERNEL
from specmgr.iree.target import Chip
from specmgr.search.space import Choices, Space
from specmgr.specs.spec import RuleNote
from specmgr.specs.write import PARAM, sequence

_GPU_SPACES: Mapping[Kind, Callable[[Dispatch, Chip], Space]] = {
    "contraction": matmul.contraction_space,
    "convolution": matmul.convolution_space,
    "attention": attention.space,
    "reduction": reduction.space,
    "elementwise": elementwise.elementwise_space,
    "other": elementwise.other_space,
}
_TILE_KNOBS = ("workgroup", "distribution", "reduction", "vector_common_parallel", "threads")


class IreeConfigs:
    """The `Generator` whose candidates are configs of IREE's own pipelines."""

    name = IREE
    version = COMPILER_VERSION
    replaces_code = False

    def refusal(self, dispatch: Dispatch, chip: Chip) -> str | None:
        if dispatch.root is None:
            return "it only moves data"
        if dispatch.kind == "other" and not dispatch.op.sizes:
            return f"there is no search space for {dispatch.op.name}"
        if dispatch.op.form == "scaled" and chip.backend == "cuda":
            return "IREE cannot compile a scaled matmul for NVIDIA, with any config"
        gains_op = any(annotation.op >= len(dispatch.ops) for annotation in dispatch.followers)
        # The op that a convolution gains only takes its batch dimension out again, and needs no config.
        if chip.backend == "cpu" and gains_op and dispatch.kind != "convolution":
            return (
                "IREE makes the op that packs its result after a spec has run, so no rule can configure that"
            )
        return None if dispatch.op.sizes else "it computes a single element"

    def space(self, dispatch: Dispatch, chip: Chip, flush_denormals: bool) -> Space:
        return build_space(dispatch, chip, flush_denormals)

    def action(self, rule: TunedRule) -> Action:
        dispatch, (info, annotations) = rule.dispatch, config_parts(rule.config.text)
        names = ["compilation_info", *(annotation.name for annotation in annotations)]
        ops = [dispatch.root, *(annotation.op for annotation in annotations)]
        if dispatch.rewrite:  # The passes make new ops, so the action finds those itself.
            name, body = f"rewrite_{rule.symbol}", _rewriting(dispatch.rewrite.passes, len(dispatch.ops))
            handles, ops = [f"%new#{op}" for op in ops], [None] * len(ops)
        else:
            words = (own.replace(".", "_").removesuffix("_config") for own in names[1:])
            name, body = "_and_".join(["apply_config", *words]), []
            handles = [f"%op{index}" for index in range(len(ops))]
        arguments: dict[str, str] = {}
        for index, (handle, own) in enumerate(zip(handles, names, strict=True)):
            arguments |= {f"%op{index}": ANY_OP, f"%value{index}": PARAM}
            body.append(f'transform.annotate {handle} "{own}" = %value{index} : {ANY_OP}, {PARAM}')
        values = zip(ops, [info, *(annotation.value for annotation in annotations)], strict=True)
        return Action(name, sequence(name, body, arguments), list(values))

    def took_effect(self, function: Any, config: Config) -> bool:
        return carries(function, config)

    def read(self, function: Any, note: RuleNote) -> Config:
        return applied_config(function)


def build_space(dispatch: Dispatch, chip: Chip, flush_denormals: bool = False) -> Space:
    """Build the space of a dispatch that the generator does not refuse."""
    default, root = dispatch.default.knobs, dispatch.root or 0
    if chip.backend != "cpu":
        chip = share_of_part(chip, dispatch.parts)
    interchanges = dispatch.kind == "contraction" and matmul_config.needs_interchange(dispatch.op, chip)
    if interchanges:
        default, ops = matmul_config.interchanged_knobs(dispatch.op, default), list(dispatch.ops)
        ops[root] = matmul_config.interchanged(dispatch.op)
        dispatch = replace(dispatch, ops=tuple(ops))
    space = (cpu.space if chip.backend == "cpu" else _GPU_SPACES[dispatch.kind])(dispatch, chip)
    if interchanges:
        safe = partial(matmul_config.survives_interchange, dispatch.op)
        space = replace(space, tilings=list(filter(safe, space.tilings)))
    shared: dict[str, tuple[int, ...]] = {}
    if chip.backend == "hip":  # Any GPU kernel can have these fine knobs, but only AMD's back end reads them.
        shared["waves_per_eu"] = (1, 2, 4, 8)
        if flush_denormals:
            shared["flush_denormals"] = (1,)

    def fine(tiling: Knobs) -> Choices:
        return {**space.fine(tiling), **{name: own for name, own in shared.items() if name not in tiling}}

    def config(knobs: Knobs) -> Config:
        found = in_place_of_microkernel(dispatch, space.config(knobs))
        if interchanges:  # A rule interchanges the op's loops by giving it other indexing maps.
            return annotated(found, Annotation(root, "indexing_maps", dispatch.op.maps))
        return found

    ignored = ("prefetch",) if chip.backend == "cuda" else ()
    full = replace(space, config=config, fine=fine, default=default, ignored=ignored, tile_knobs=_TILE_KNOBS)
    # No point of the space gives the default's code if that has a microkernel, other maps or wrong results.
    if not (dispatch.microkernel or interchanges or is_miscompiled(dispatch, chip, dispatch.default)):
        full = replace(full, default_point=full.as_point(default))
    if descriptors.is_covered(dispatch.op, chip):
        describe = partial(descriptors.describe, dispatch, chip, space.estimate)
        trained = chip.backend == descriptors.PRETRAINED_BACKEND
        full = replace(full, describe=describe, fully_described=trained)
    return full


def in_place_of_microkernel(dispatch: Dispatch, config: Config) -> Config:
    """Make a config switch a microkernel off. A spec cannot remove the attribute, so it sets a value to ignore."""
    if not dispatch.microkernel:
        return config
    return annotated(config, Annotation(dispatch.root or 0, MICROKERNEL, '"none"'))


def replacement_for(dispatch: Dispatch, space: Space) -> Config:
    """Return a config to take the place of a miscompiled default, with the same tiles where that is possible."""
    if dispatch.kind == "contraction" and space.default and "mma_kind" in space.default:
        return space.config(space.default)
    return space.config(space.likeliest)


def _rewriting(passes: Sequence[str], op_count: int) -> list[str]:
    """Run the passes on the function of `%op0`, and bind the compute ops that they leave to `%new`."""
    signature = f"({ANY_OP}) -> {ANY_OP}"
    return [
        f'%function0 = transform.get_parent_op %op0 <op_name = "func.func"> : {signature}',
        *(
            f'%function{i + 1} = transform.apply_registered_pass "{name}" to %function{i} : {signature}'
            for i, name in enumerate(passes)
        ),
        f"%ops = transform.structured.match interface{{TilingInterface}} in %function{len(passes)} : {signature}",
        f"%new:{op_count} = transform.split_handle %ops : ({ANY_OP}) -> ({', '.join([ANY_OP] * op_count)})",
    ]
