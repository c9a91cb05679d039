"""Tell what an op computes, and which part each of its loops plays, whatever MLIR calls the op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from iree.compiler.dialects import iree_codegen, linalg

from specmgr.records import Form, Kind

_MULTIPLY_ADDS = ({"arith.mulf", "arith.addf"}, {"arith.muli", "arith.addi"})
_SCALED_INPUTS = 4


class Class(NamedTuple):
    kind: Kind
    roles: dict[str, tuple[int, ...]]
    form: Form = "plain"


def classify(op: Any, maps: Sequence[Any], reductions: tuple[int, ...], body: Sequence[str]) -> Class:
    """Classify an op that has an affine map for each operand."""
    if op.name == "iree_linalg_ext.online_attention":
        found = iree_codegen.get_attention_op_detail(*(maps[i] for i in (0, 1, 2, len(maps) - 3)))
        roles = ("batch", "m", "n", "k1", "k2")
        return Class("attention", {role: tuple(getattr(found, f"{role}_dims")) for role in roles})
    if not reductions:
        return Class("elementwise", {})
    if op.name == "iree_codegen.inner_tiled":
        return Class("contraction", matmul_roles([*maps[:2], maps[-1]]), "data_tiled")
    if linalg.isa_contraction_op(op):
        form: Form = "data_tiled" if op.name.endswith("mmt4d") else "plain"
        return Class("contraction", matmul_roles(maps), form)
    if linalg.isa_convolution_op(op) and (found := linalg.infer_convolution_dimensions(op)):
        return Class(
            "convolution",
            {
                "batch": tuple(found.batch),
                "image": tuple(found.output_image),
                "n": tuple(found.output_channel),
                "filter": tuple(found.filter_loop),
                "channel": tuple(found.input_channel),
                "group": tuple(found.depth),
            },
        )
    return _extended_contraction(op, maps, body) or Class("reduction", {})


def matmul_roles(maps: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """The roles of the loops, given the maps of the left operand, the right operand and the result."""
    found = linalg.infer_contraction_dimensions_from_maps(list(maps))
    return {role: tuple(getattr(found, role, ())) for role in ("batch", "m", "n", "k")}


def _extended_contraction(op: Any, maps: Sequence[Any], body: Sequence[str]) -> Class | None:
    """Recognize a matmul with more operands or a longer body than MLIR's contractions may have."""
    outputs = max(len(op.results), 1)
    inputs = len(maps) - outputs
    if (
        inputs < 2
        or not any(pair <= set(body) for pair in _MULTIPLY_ADDS)
        or not all(mapping.is_projected_permutation for mapping in maps)
    ):
        return None
    roles = matmul_roles([*maps[:2], maps[inputs]])
    if not (roles["m"] and roles["n"] and roles["k"]):
        return None
    if outputs > 1:
        return Class("contraction", roles, "horizontal") if inputs == outputs + 1 else None
    if "arith.scaling_extf" in body and inputs == _SCALED_INPUTS:
        scaled = {expression.position for expression in maps[2].results}
        block = tuple(loop for loop in roles["k"] if loop not in scaled)
        return Class("contraction", {**roles, "block": block}, "scaled")
    return Class("contraction", roles, "fused")
