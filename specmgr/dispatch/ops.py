"""Describe the compute ops in a dispatch's function, and the config that they carry."""

import hashlib
import math
import re
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg

from specmgr import elements
from specmgr.dispatch.classify import Class, classify, matmul_roles
from specmgr.dispatch.interpreter import Interpreter, shape_and_element
from specmgr.inputs import ASSUMED_SIZES
from specmgr.records import Annotation, Config, Kind, Op, Operand

CONFIG_ATTRIBUTES = ("lowering_config", "decomposition_config")
_INCIDENTAL = {*CONFIG_ATTRIBUTES, "compilation_info", "linalg.memoized_indexing_maps", "operandSegmentSizes"}
_NEVER_ROOTS = {
    "linalg.fill",
    "linalg.copy",
    "linalg.pack",
    "linalg.unpack",
    "tensor.pad",
    "iree_linalg_ext.map_store",
    "iree_linalg_ext.map_load",
}


_ALONG_ONE_DIMENSION: dict[str, Kind] = {
    "iree_linalg_ext.arg_compare": "reduction",
    "iree_linalg_ext.scan": "other",
    "iree_linalg_ext.sort": "other",
}


def nested_ops(root: Any) -> list[Any]:
    """Every op inside `root`, in the order that the transform dialect walks them: inner ones first."""
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.POST_ORDER)
    return found[:-1]


def compute_ops(function: Any) -> list[Any]:
    """The ops that have MLIR's tiling interface."""
    return [
        op
        for op in nested_ops(function)
        if op.name.startswith(("linalg.", "iree_linalg_ext.", "tensor.pad", "iree_codegen.inner_tiled"))
        and not op.name.endswith((".yield", ".index"))
    ]


def root_index(ops: Sequence[Op]) -> int | None:
    """The op that IREE configures a dispatch by: the last that is more than elementwise, else the last."""
    candidates = [index for index, op in enumerate(ops) if op.name not in _NEVER_ROOTS]
    heavy = [index for index in candidates if ops[index].kind != "elementwise"]
    return max(heavy or candidates, default=None)


def describe(op: Any, values: Interpreter) -> Op:
    attributes = ", ".join(
        f'"{key}" = {op.attributes[key]}' for key in op.attributes if key not in _INCIDENTAL
    )
    body = tuple(inner.name for inner in nested_ops(op))
    maps = _indexing_maps(op)
    outputs = max(len(op.results), 1)
    if maps is None:
        operands = tuple(Operand(str(v.type), shape_and_element(v.type)[1], ()) for v in op.operands)
        return Op(op.name, operands=operands, attributes=attributes, body=body, outputs=outputs)
    count = maps[0].value.n_dims
    sizes: list[int | None] = [None] * count
    dynamic = [True] * count
    for value, mapping in zip(op.operands, maps, strict=True):
        stated = shape_and_element(value.type)[0]
        # The maps of a data-tiled op leave out the dimensions within a tile.
        for expression, static, size in zip(mapping.value.results, stated, values.shape(value), strict=False):
            if isinstance(expression, ir.AffineDimExpr):
                sizes[expression.position] = sizes[expression.position] or size
                dynamic[expression.position] &= static is None
    operands = _operands(op.operands, maps)
    written = {loop for result in operands[-outputs:] for dim in result.loops for loop in dim}
    reductions = tuple(loop for loop in range(count) if loop not in written)
    if "iterator_types" in op.attributes:
        reductions = tuple(
            i for i, kind in enumerate(op.attributes["iterator_types"]) if "reduction" in str(kind)
        )
    if op.name in _ALONG_ONE_DIMENSION:
        reductions = (op.attributes["dimension"].value,)
        kind, roles, form = Class(_ALONG_ONE_DIMENSION[op.name], {})
    else:
        kind, roles, form = classify(op, [mapping.value for mapping in maps], reductions, body)
    return Op(
        name=op.name,
        sizes=tuple(size or ASSUMED_SIZES[0] for size in sizes),
        dynamic=tuple(dynamic),
        reductions=reductions,
        operands=operands,
        maps=str(maps),
        attributes=attributes,
        body=body,
        kind=kind,
        roles=roles,
        as_matmul=_as_matmul(op, sizes)
        if kind == "convolution" and roles["n"] and roles["channel"]
        else None,
        form=form,
        outputs=outputs,
        inner_volume=_inner_volume(op, operands) if op.name == "iree_codegen.inner_tiled" else 1,
    )


def applied_config(function: Any) -> Config:
    """Spell out what a configured function carries, as a rule that would give it the same."""
    ops = compute_ops(function)
    carried = [
        Annotation(index, name, str(op.attributes[name]))
        for index, op in enumerate(ops)
        for name in CONFIG_ATTRIBUTES
        if name in op.attributes
    ]
    tiled = [annotation for annotation in carried if annotation.name == "lowering_config"]
    distributed = [a for a in tiled if re.search(r"\b(workgroup|distribution) =", a.value)] or tiled
    if not distributed or "translation_info" not in function.attributes:
        return Config("")
    root = distributed[-1]
    translation = function.attributes["translation_info"]
    return Config(
        f"#iree_codegen.compilation_info<lowering_config = {root.value}, translation_info = {translation}>",
        tuple(annotation for annotation in carried if annotation is not root),
    )


def carries(function: Any, config: Config) -> bool:
    """Whether a configured function has all of the config. IREE's own remark does not tell."""
    info = ir.Attribute.parse(config.compilation_info, function.context)
    info = iree_codegen.CompilationInfoAttr(info)
    wanted = {
        info.lowering_config,
        *(
            ir.Attribute.parse(annotation.value, function.context)
            for annotation in config.annotations
            if annotation.name in CONFIG_ATTRIBUTES
        ),
    }
    present = {
        op.attributes[n] for op in compute_ops(function) for n in CONFIG_ATTRIBUTES if n in op.attributes
    }
    return bool(function.attributes["translation_info"] == info.translation_info and wanted <= present)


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


def _indexing_maps(op: Any) -> Any:
    """An array with a map for each operand, or None for an op whose loops are not known."""
    if op.name in ("iree_linalg_ext.online_attention", "iree_codegen.inner_tiled"):
        return op.attributes["indexing_maps"]
    if op.name not in _ALONG_ONE_DIMENSION:
        return linalg.get_indexing_maps(op)
    ranks = [len(shape_and_element(value.type)[0]) for value in op.operands]
    kept = [loop for loop in range(ranks[0]) if loop != op.attributes["dimension"].value]
    with op.context:
        whole = ir.AffineMap.get_identity(ranks[0])
        reduced = ir.AffineMap.get(ranks[0], 0, [ir.AffineDimExpr.get(loop) for loop in kept])
        by_rank = {0: ir.AffineMap.get(ranks[0], 0, []), ranks[0] - 1: reduced, ranks[0]: whole}
        return ir.ArrayAttr.get([ir.AffineMapAttr.get(by_rank[rank]) for rank in ranks])


def _operands(values: Sequence[Any], maps: Any) -> tuple[Operand, ...]:
    return tuple(
        Operand(
            str(value.type),
            shape_and_element(value.type)[1],
            tuple(tuple(map(int, re.findall(r"d(\d+)", str(result)))) for result in mapping.value.results),
            isinstance(value, ir.OpResult) and value.owner.operation.name == "linalg.generic",
            _tile_bytes(value, len(mapping.value.results)),
        )
        for value, mapping in zip(values, maps, strict=True)
    )


def _tile_bytes(value: Any, outer_rank: int) -> int:
    shape, element = shape_and_element(value.type)
    inner = shape[outer_rank:]
    return elements.size_bytes(element, math.prod(size or 1 for size in inner)) if inner else 0


def _inner_volume(op: Any, operands: Sequence[Operand]) -> int:
    """The tiles of the two factors and the result hold M*K, N*K and M*N elements, whose product is a square."""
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
    roles = matmul_roles([mapping.value for mapping in maps])
    bounds = list(details.igemm_loop_bounds)
    origins = {matmul_loop: loop for loop, matmul_loop in details.conv_to_igemm_dim_map.items()}
    return Op(
        name=op.name,
        sizes=tuple(
            b if b > 0 else sizes[origins[loop]] or ASSUMED_SIZES[0] for loop, b in enumerate(bounds)
        ),
        dynamic=tuple(bound < 0 for bound in bounds),
        reductions=roles["k"],
        operands=_operands(op.operands, maps),
        kind="contraction",
        roles=roles,
    )
