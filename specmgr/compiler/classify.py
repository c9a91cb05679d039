"""Tell what an op computes, and which part each of its loops plays, whatever MLIR calls the op."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from iree.compiler.dialects import iree_codegen, linalg

from specmgr.compiler.release import ATTENTION, ONLINE_ATTENTION
from specmgr.op_records import Form, Kind

_MULTIPLY_ADDS = ({"arith.mulf", "arith.addf"}, {"arith.muli", "arith.addi"})
_SCALED_INPUTS = 4


ROLES: Mapping[str, Mapping[str, str]] = {
    "contraction": {role: role for role in ("batch", "m", "n", "k")},
    "convolution": {
        **{"batch": "batch", "image": "output_image", "n": "output_channel"},
        **{"filter": "filter_loop", "channel": "input_channel", "group": "depth"},
    },
    "attention": {role: f"{role}_dims" for role in ("batch", "m", "n", "k1", "k2")},
}
"""For each kind of op, the roles of its loops in the order of IREE's matcher, with their names in the bindings."""


class Classification(NamedTuple):
    """An op's kind, the loops in each role, and its form."""

    kind: Kind
    roles: dict[str, tuple[int, ...]]
    form: Form = "plain"


def roles_of(kind: str, maps: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """Return the loops in each role, given the maps of the inputs and then of the first result."""
    if kind == "attention":
        found = iree_codegen.get_attention_op_detail(*maps[:3], maps[-1])
    else:
        found = getattr(linalg, f"infer_{kind}_dimensions_from_maps")([*maps[:2], maps[-1]])
    return {role: tuple(getattr(found, name, ())) for role, name in ROLES[kind].items()}


def classify(op: Any, maps: Sequence[Any], reductions: Sequence[int], body: Sequence[str]) -> Classification:
    """Classify an op that has an affine map for each operand."""
    if op.name in (ATTENTION, ONLINE_ATTENTION):  # The online form also returns each row's maximum and sum.
        return Classification("attention", roles_of("attention", maps if op.name == ATTENTION else maps[:-2]))
    if not reductions:
        return Classification("elementwise", {})
    if op.name == "iree_codegen.inner_tiled" or linalg.isa_contraction_op(op):
        form: Form = "data_tiled" if op.name.endswith(("mmt4d", "inner_tiled")) else "plain"
        return Classification("contraction", roles_of("contraction", maps), form)
    if linalg.isa_convolution_op(op) and linalg.infer_convolution_dimensions(op):
        return Classification("convolution", roles_of("convolution", maps))
    return _extended_contraction(op, maps, body) or Classification("reduction", {})


def _extended_contraction(op: Any, maps: Sequence[Any], body: Sequence[str]) -> Classification | None:
    """Recognize a matmul with more operands or a longer body than MLIR's contractions may have."""
    outputs = max(len(op.results), 1)
    inputs = len(maps) - outputs
    multiplies_and_adds = any(pair <= set(body) for pair in _MULTIPLY_ADDS)
    if inputs < 2 or not multiplies_and_adds or not all(m.is_projected_permutation for m in maps):
        return None
    roles = roles_of("contraction", maps[: inputs + 1])
    if not (roles["m"] and roles["n"] and roles["k"]):
        return None
    if outputs > 1:
        return Classification("contraction", roles, "horizontal") if inputs == outputs + 1 else None
    if "arith.scaling_extf" in body and inputs == _SCALED_INPUTS:
        scaled = {expression.position for expression in maps[2].results}
        block = tuple(loop for loop in roles["k"] if loop not in scaled)
        return Classification("contraction", {**roles, "block": block}, "scaled")
    return Classification("contraction", roles, "fused")
