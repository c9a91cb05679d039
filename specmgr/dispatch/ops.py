"""Describe the compute ops in a dispatch's function, and the config that they carry."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg

from specmgr.dispatch.interpreter import Interpreter, shape_and_element
from specmgr.inputs import ASSUMED_SIZES
from specmgr.records import Annotation, Config, Kind, Op, Operand

CONFIG_ATTRIBUTES = ("lowering_config", "decomposition_config")
_INCIDENTAL = {*CONFIG_ATTRIBUTES, "compilation_info", "linalg.memoized_indexing_maps", "operandSegmentSizes"}
_NEVER_ROOTS = {
    "linalg.fill",
    "linalg.copy",
    "tensor.pad",
    "iree_linalg_ext.map_store",
    "iree_linalg_ext.map_load",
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
    maps = op.attributes["indexing_maps"] if _is_attention(op) else linalg.get_indexing_maps(op)
    if maps is None:
        operands = tuple(Operand(str(v.type), shape_and_element(v.type)[1], ()) for v in op.operands)
        return Op(op.name, operands=operands, attributes=attributes, body=body)
    count = maps[0].value.n_dims
    sizes: list[int | None] = [None] * count
    dynamic = [True] * count
    for value, mapping in zip(op.operands, maps, strict=True):
        stated = shape_and_element(value.type)[0]
        for expression, static, size in zip(mapping.value.results, stated, values.shape(value), strict=True):
            if isinstance(expression, ir.AffineDimExpr):
                sizes[expression.position] = sizes[expression.position] or size
                dynamic[expression.position] &= static is None
    operands = _operands(op.operands, maps)
    written = {
        loop for result in operands[-max(len(op.results), 1) :] for dim in result.loops for loop in dim
    }
    reductions = tuple(loop for loop in range(count) if loop not in written)
    if "iterator_types" in op.attributes:
        reductions = tuple(
            i for i, kind in enumerate(op.attributes["iterator_types"]) if "reduction" in str(kind)
        )
    kind, roles = _classify(op, maps, reductions)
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
        *(ir.Attribute.parse(a.value, function.context) for a in config.annotations),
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


def _is_attention(op: Any) -> bool:
    return bool(op.name == "iree_linalg_ext.online_attention")


def _operands(values: Sequence[Any], maps: Any) -> tuple[Operand, ...]:
    return tuple(
        Operand(
            str(value.type),
            shape_and_element(value.type)[1],
            tuple(tuple(map(int, re.findall(r"d(\d+)", str(result)))) for result in mapping.value.results),
        )
        for value, mapping in zip(values, maps, strict=True)
    )


def _classify(op: Any, maps: Any, reductions: tuple[int, ...]) -> tuple[Kind, dict[str, tuple[int, ...]]]:
    if _is_attention(op):
        found = iree_codegen.get_attention_op_detail(*(maps[i].value for i in (0, 1, 2, len(maps) - 3)))
        roles = ("batch", "m", "n", "k1", "k2")
        return "attention", {role: tuple(getattr(found, f"{role}_dims")) for role in roles}
    if reductions and linalg.isa_contraction_op(op):
        return "contraction", _matmul_roles(linalg.infer_contraction_dimensions(op))
    if reductions and linalg.isa_convolution_op(op) and (found := linalg.infer_convolution_dimensions(op)):
        return "convolution", {
            "batch": tuple(found.batch),
            "image": tuple(found.output_image),
            "n": tuple(found.output_channel),
            "filter": tuple(found.filter_loop),
            "channel": tuple(found.input_channel),
            "group": tuple(found.depth),
        }
    return "reduction" if reductions else "elementwise", {}


def _matmul_roles(found: Any) -> dict[str, tuple[int, ...]]:
    return {role: tuple(getattr(found, role)) for role in ("batch", "m", "n", "k")}


def _as_matmul(op: Any, sizes: Sequence[int | None]) -> Op | None:
    details = iree_codegen.get_igemm_generic_conv_details(op)
    if details is None:
        return None
    maps = details.igemm_contraction_maps
    roles = _matmul_roles(linalg.infer_contraction_dimensions_from_maps([mapping.value for mapping in maps]))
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
