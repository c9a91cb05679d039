"""Describe a compute op as an `Op`, whatever MLIR calls it. Spaces, matchers and lint all work from that."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg

from specmgr.core import elements
from specmgr.core.calls import ASSUMED_SIZES
from specmgr.core.ops import ARGMAX, GATHER, SCATTER, Form, Kind, Op, Operand
from specmgr.iree.ir import mlir
from specmgr.iree.ir.interpreter import Interpreter
from specmgr.iree.ir.mlir import attribute, find_ops, loop_terms, loops_of, shape_and_element, walk
from specmgr.iree.release import ATTENTION, ONLINE_ATTENTION

CONFIG_ATTRIBUTES = ("lowering_config", "decomposition_config")
_INCIDENTAL = {*CONFIG_ATTRIBUTES, "compilation_info", "linalg.memoized_indexing_maps", "operandSegmentSizes"}
_COMPUTE_OPS = ("linalg.", "iree_linalg_ext.", "tensor.pad", "iree_codegen.inner_tiled")
_NEVER_ROOTS = {
    *("linalg.fill", "linalg.copy", "linalg.pack", "linalg.unpack", "tensor.pad"),
    *("iree_linalg_ext.map_store", "iree_linalg_ext.map_load"),
}
_ALONG_ONE_DIMENSION = (ARGMAX, "iree_linalg_ext.scan", "iree_linalg_ext.sort")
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

_Classification = tuple[Kind, dict[str, tuple[int, ...]], Form]
"""An op's kind, the loops in each role, and its form."""


def compute_ops(function: Any) -> list[Any]:
    """Return the ops that have MLIR's tiling interface."""
    ops = (op for op in walk(function, inner_first=True) if op.name.startswith(_COMPUTE_OPS))
    return [op for op in ops if not op.name.endswith((".yield", ".index"))]


def root_index(ops: Sequence[Op]) -> int | None:
    """Return the op that IREE configures a dispatch by: the last that is more than elementwise, else the last.

    A scatter counts as elementwise, since it only stores what the ops before it compute.
    """
    candidates = [index for index, op in enumerate(ops) if op.name not in _NEVER_ROOTS]
    heavy = [index for index in candidates if ops[index].kind != "elementwise" and ops[index].name != SCATTER]
    return max(heavy or candidates, default=None)


def describe(op: Any, values: Interpreter | None = None) -> Op:
    """Describe any op. `values` gives the dynamic sizes, which are assumed without it."""
    steps = walk(op, inner_first=True)[:-1]
    body = tuple(step.name for step in steps)
    rounds_to = tuple(shape_and_element(step.result.type)[1] for step in steps if step.name == "arith.truncf")
    maps, outputs = indexing_maps(op), max(len(op.results), 1)
    operands = tuple(map(_operand, op.operands, maps or itertools.repeat(None)))
    attributes = attribute_list((key, op.attributes[key]) for key in op.attributes if key not in _INCIDENTAL)
    basic = Op(
        op.name, operands=operands, attributes=attributes, body=body, rounds_to=rounds_to, outputs=outputs
    )
    if maps is None:
        return basic
    count = maps[0].value.n_dims
    sizes: list[int | None] = [None] * count
    dynamic = [True] * count
    for value, mapping in zip(op.operands, maps, strict=True):
        stated, known = shape_and_element(value.type)[0], (values or Interpreter()).shape(value)
        # The maps of a data-tiled op leave out the dimensions within a tile.
        for loop, static, size in zip(loops_of(mapping.value), stated, known, strict=False):
            if loop is not None:
                sizes[loop] = sizes[loop] or size
                dynamic[loop] &= static is None
    written = {loop for result in basic.operands[-outputs:] for dim in result.loops for loop in dim}
    reductions = tuple(loop for loop in range(count) if loop not in written)
    if iterators := attribute(op, "iterator_types"):  # The bindings have no class for these enumerations.
        reductions = tuple(loop for loop, kind in enumerate(iterators) if "reduction" in str(kind))
    if op.name in _ALONG_ONE_DIMENSION:
        reductions = (op.attributes["dimension"].value,)
    if op.name == SCATTER and has_unique_indices(op):  # No two slices of its batch meet in the result.
        reductions = ()
    kind, roles, form = _classify(op, [mapping.value for mapping in maps], reductions, body)
    terms = (term for mapping in maps for result in mapping.value.results for term in loop_terms(result))
    window = linalg.infer_convolution_dimensions(op) if kind == "convolution" else None
    return replace(
        basic,
        sizes=tuple(size or ASSUMED_SIZES[0] for size in sizes),
        dynamic=tuple(dynamic),
        reductions=reductions,
        maps=str(maps),
        computation=_computation(op.regions[0].blocks[0]) if op.name == "linalg.generic" else "",
        strided=tuple(sorted({loop for loop, stride in terms if stride != 1})),
        kind=kind,
        roles=roles,
        steps={"strides": tuple(window.strides), "dilations": tuple(window.dilations)} if window else {},
        as_matmul=_as_matmul(op, sizes) if window and roles["n"] and roles["channel"] else None,
        form=form,
        inner_volume=_inner_volume(op, basic.operands) if op.name == "iree_codegen.inner_tiled" else 1,
    )


def roles_of(kind: str, maps: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """Return the loops in each role, given the maps of the inputs and then of the first result."""
    if kind == "attention":
        found = iree_codegen.get_attention_op_detail(maps[0], maps[1], maps[2], maps[-1])
    else:
        found = getattr(linalg, f"infer_{kind}_dimensions_from_maps")([*maps[:2], maps[-1]])
    return {role: tuple(getattr(found, name, ())) for role, name in ROLES[kind].items()}


def attribute_list(attributes: Iterable[tuple[str, Any]]) -> str:
    """Print attributes as the inside of an MLIR dictionary."""
    return ", ".join(f'"{name}" = {value}' for name, value in attributes)


def uses_indices(function: Any) -> bool:
    return bool(find_ops(function, "tensor.extract", "memref.load", GATHER, SCATTER))


def has_unique_indices(scatter: Any) -> bool:
    stated = attribute(scatter, "unique_indices")
    return stated is None or bool(stated.value)


def fingerprint(function: Any, values: Interpreter) -> str:
    """Hash what is computed, on which shapes. Names, locations and buffer offsets are left out."""
    digests: dict[Any, str] = {}

    def digest(value: Any) -> str:
        known = values.known.get(value)
        return str(known) if isinstance(known, int) else digests.get(value) or f"argument {value.type}"

    def visit(op: Any) -> str:
        if op.name == "hal.interface.binding.subspan":
            parts: list[object] = [op.attributes["binding"]]
        else:
            parts = [op.name, [f"{key}={op.attributes[key]}" for key in op.attributes if key != "layout"]]
            parts += map(digest, op.operands)
        parts += [(shape_and_element(result.type), values.shape(result)) for result in op.results]
        for block in (block for region in op.regions for block in region.blocks):
            digests.update({value: f"argument {i} {value.type}" for i, value in enumerate(block.arguments)})
            parts.append(effects(block))
        text = hashlib.sha256(repr(list(map(str, parts))).encode()).hexdigest()
        digests.update({result: f"{text}#{index}" for index, result in enumerate(op.results)})
        return text

    def effects(block: Any) -> list[str]:
        visited = [(view.operation, visit(view.operation)) for view in block.operations]
        return [text for op, text in visited if not len(op.results)]

    return hashlib.sha256(repr(effects(function.regions[0].blocks[0])).encode()).hexdigest()


def indexing_maps(op: Any) -> Any:
    """Return an array with a map for each operand, or None for an op whose loops are not known."""
    if op.name in (ATTENTION, ONLINE_ATTENTION, "iree_codegen.inner_tiled"):
        return op.attributes["indexing_maps"]
    if op.name in (GATHER, SCATTER):
        return _lookup_maps(op)
    if op.name not in _ALONG_ONE_DIMENSION:
        return linalg.get_indexing_maps(op)
    ranks = [len(shape_and_element(value.type)[0]) for value in op.operands]
    kept = [loop for loop in range(ranks[0]) if loop != op.attributes["dimension"].value]
    with op.context:
        loops = {0: [], ranks[0] - 1: kept, ranks[0]: list(range(ranks[0]))}
        return mlir.maps_attribute(mlir.affine_map(ranks[0], loops[rank]) for rank in ranks)


def _lookup_maps(op: Any) -> Any:
    """The loops of a gather or a scatter go through a batch of slices. A dimension that none indexes gets a 0."""
    first, *batched, last = (len(shape_and_element(value.type)[0]) for value in op.operands)
    count, table_rank = (last, first) if op.name == GATHER else (first, last)
    depth = len(op.attributes["dimension_map"])
    batch_rank = count - table_rank + depth
    with op.context:
        loops, zero = [ir.AffineDimExpr.get(loop) for loop in range(count)], ir.AffineConstantExpr.get(0)
        table = [zero] * depth + loops[batch_rank:]
        middle = [[*loops[:batch_rank], zero][:rank] for rank in batched]
        results = [table, *middle, loops] if op.name == GATHER else [loops, *middle, table]
        return mlir.maps_attribute(ir.AffineMap.get(count, 0, own) for own in results)


def _operand(value: Any, mapping: Any) -> Operand:
    shape, element = shape_and_element(value.type)
    results, is_tensor = mapping.value.results if mapping else (), isinstance(value.type, ir.RankedTensorType)
    return Operand(
        str(value.type),
        element,
        loops=tuple(tuple(loop for loop, _ in loop_terms(result)) for result in results),
        computed=mlir.producer_name(value) == "linalg.generic",
        tile_bytes=_tile_bytes(value, len(results)) if mapping else 0,
        shape=shape if is_tensor else None,
        encoded=is_tensor and value.type.encoding is not None,
    )


def _computation(block: Any) -> str:
    numbers = {argument: index for index, argument in enumerate(block.arguments)}
    parts = []
    for op in block:
        options = [str(op.attributes[name]) for name in op.attributes if not name.startswith("specmgr.")]
        operands = [f"%{numbers.get(operand, '')}" for operand in op.operands]
        inputs = ", ".join([*operands, *(option for option in options if not option.endswith("<none>"))])
        parts.append(f"{op.operation.name}({inputs})")
        numbers |= {result: len(numbers) + index for index, result in enumerate(op.results)}
    return " ".join(parts)


def _tile_bytes(value: Any, outer_rank: int) -> int:
    shape, element = shape_and_element(value.type)
    inner = shape[outer_rank:]
    return elements.size_bytes(element, math.prod(size or 1 for size in inner)) if inner else 0


def _inner_volume(op: Any, operands: Sequence[Operand]) -> int:
    """Return a tile's M*N*K: the square root of the product of its operands' M*K, N*K and M*N elements."""
    tiles = [
        math.prod(size or 1 for size in shape_and_element(op.operands[i].type)[0][len(operands[i].loops) :])
        for i in (0, 1, len(operands) - 1)
    ]
    return math.isqrt(math.prod(tiles))


def _as_matmul(op: Any, sizes: Sequence[int | None]) -> Op | None:
    details = iree_codegen.get_igemm_generic_conv_details(op)
    if details is None:
        return None
    maps = details.igemm_contraction_maps
    roles = roles_of("contraction", [mapping.value for mapping in maps])
    bounds = list(details.igemm_loop_bounds)
    origins = {matmul_loop: loop for loop, matmul_loop in details.conv_to_igemm_dim_map.items()}
    known = (b if b > 0 else sizes[origins[loop]] or ASSUMED_SIZES[0] for loop, b in enumerate(bounds))
    dynamic, operands = tuple(bound < 0 for bound in bounds), tuple(map(_operand, op.operands, maps))
    return Op(op.name, tuple(known), dynamic, roles["k"], operands, kind="contraction", roles=roles)


def _classify(
    op: Any, maps: Sequence[Any], reductions: Sequence[int], body: Sequence[str]
) -> _Classification:
    """Classify an op that has an affine map for each operand."""
    if op.name in (*_ALONG_ONE_DIMENSION, GATHER, SCATTER):
        return "reduction" if op.name == ARGMAX else "other", {}, "plain"
    if op.name in (ATTENTION, ONLINE_ATTENTION):  # The online form also returns each row's maximum and sum.
        return "attention", roles_of("attention", maps if op.name == ATTENTION else maps[:-2]), "plain"
    if not reductions:
        return "elementwise", {}, "plain"
    if op.name == "iree_codegen.inner_tiled" or linalg.isa_contraction_op(op):
        form: Form = "data_tiled" if op.name.endswith(("mmt4d", "inner_tiled")) else "plain"
        # A sum of one tensor, scaled by a scalar, has no loop that both operands share.
        if (roles := roles_of("contraction", maps))["k"]:
            return "contraction", roles, form
    if linalg.isa_convolution_op(op) and linalg.infer_convolution_dimensions(op):
        return "convolution", roles_of("convolution", maps), "plain"
    return _extended_contraction(op, maps, body) or ("reduction", {}, "plain")


def _extended_contraction(op: Any, maps: Sequence[Any], body: Sequence[str]) -> _Classification | None:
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
        return ("contraction", roles, "horizontal") if inputs == outputs + 1 else None
    if "arith.scaling_extf" in body and inputs == _SCALED_INPUTS:
        scaled = {expression.position for expression in maps[2].results}
        block = tuple(loop for loop in roles["k"] if loop not in scaled)
        return "contraction", {**roles, "block": block}, "scaled"
    return "contraction", roles, "fused"
