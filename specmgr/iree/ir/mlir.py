"""Helpers for any dialect of MLIR: walk ops, read types and locations, print names, and rename symbols."""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

__all__ = ["ir"]

ANY_OP = "!transform.any_op"
BYTECODE_MAGIC = b"ML\xefR"
DYNAMIC: int = ir.ShapedType.get_dynamic_size()
_LIBRARY_FOLDERS = ("/torch/nn/", "/torch/_")
_TAG = "specmgr.tag "
_BARE_NAME = r"[A-Za-z_][\w$.]*"

Shape = tuple[int | None, ...]
SymbolPath = tuple[str, ...]
"""The names of the modules that a symbol is nested in, and then its own."""
_Rename = Callable[[SymbolPath], str | None]
_PLAIN_LOAD = re.compile(r"(= memref\.load %[\w#]+\[[^]]*\])(?= :)")


def walk(root: Any, inner_first: bool = False) -> list[Any]:
    """Return `root` and every op inside it, in program order. The transform dialect visits inner ops first."""
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.POST_ORDER if inner_first else ir.WalkOrder.PRE_ORDER)
    return found


def find_ops(root: Any, *names: str) -> list[Any]:
    return [op for op in walk(root) if op.name in names]


def top_level_ops(op: Any) -> list[Any]:
    """Return the ops in the first block of a module or a function."""
    return [view.operation for view in op.regions[0].blocks[0]]


def attribute(op: Any, name: str) -> Any:
    """Return one of an op's attributes, or None."""
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401 (it has no `get`)


def producer_name(value: Any) -> str | None:
    """Return the name of the op that defines a value, or None for a block's argument."""
    return value.owner.operation.name if isinstance(value, ir.OpResult) else None


def shape_and_element(kind: Any) -> tuple[Shape, str]:
    """Read a tensor or memref type. A scalar has an empty shape."""
    if isinstance(kind, ir.RankedTensorType | ir.MemRefType):
        return tuple(None if size == DYNAMIC else size for size in kind.shape), str(kind.element_type)
    # The bindings have no class for the type that wraps a binding's tensor.
    if wrapped := re.fullmatch(r"![\w.]+<\w+:(tensor<.*>)>", text := str(kind)):
        return shape_and_element(ir.Type.parse(wrapped[1], kind.context))
    return (), text


def loop_terms(expression: Any, factor: int = 1) -> list[tuple[int, int]]:
    """Return each loop that an affine expression uses, with its stride."""
    if isinstance(expression, ir.AffineDimExpr):
        return [(expression.position, factor)]
    if not isinstance(expression, ir.AffineBinaryExpr):
        return []
    if isinstance(expression, ir.AffineMulExpr) and isinstance(expression.rhs, ir.AffineConstantExpr):
        factor *= expression.rhs.value
    return loop_terms(expression.lhs, factor) + loop_terms(expression.rhs, factor)


def loops_of(affine_map: Any) -> list[int | None]:
    """Return the loop that indexes each dimension of an operand, or None where it takes arithmetic."""
    return [one.position if isinstance(one, ir.AffineDimExpr) else None for one in affine_map.results]


def affine_map(loop_count: int, loops: Iterable[int]) -> Any:
    return ir.AffineMap.get(loop_count, 0, list(map(ir.AffineDimExpr.get, loops)))


def maps_attribute(maps: Iterable[Any]) -> Any:
    return ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))


def operand_group(op: Any, group: int) -> list[Any]:
    sizes = list(op.attributes["operandSegmentSizes"])
    start = sum(sizes[:group])
    return list(op.operands)[start : start + sizes[group]]


def op_text(op: Any) -> str:
    """Print one op with its attributes inline, without verifying it."""
    text = op.get_asm(use_local_scope=True, assume_verified=True)
    # MLIR leaves these defaults out, and a load that is parsed without them no longer matches its original.
    return _PLAIN_LOAD.sub(r"\1 nontemporal(false) invariant(false)", text)


def bytecode(op: Any) -> bytes:
    buffer = io.BytesIO()
    op.write_bytecode(buffer)
    return buffer.getvalue()


def serialized(module: Any) -> bytes:
    """Serialize a lowered model as bytecode, or as text where bytecode would lose weights.

    Bytecode holds IREE's own attributes as text. A resource inside one of those comes back with no data.
    """
    code = bytecode(module)
    return module.get_asm(binary=True, enable_debug_info=True) if b"dense_resource<" in code else code


def location_parts(location: Any) -> Iterator[Any]:
    """Yield a location and all those within it. A callee comes before its caller."""
    yield location
    inner = []
    if isinstance(location, ir.NameLoc):
        inner = [location.child_loc]
    elif isinstance(location, ir.CallSiteLoc):
        inner = [location.callee, location.caller]
    elif isinstance(location, ir.FusedLoc):
        inner = location.locations
    for part in inner:
        yield from location_parts(part)


def file_position(location: Any) -> tuple[str, int, int]:
    """Return the first file, line and column within a location, or blanks if it has none.

    A file of the user's comes before PyTorch's own, and before a name such as `<stdin>`, which nobody can open.
    """
    places = [
        part for part in location_parts(location) if isinstance(part, ir.FileLineColLoc) and part.filename
    ]

    def rank(place: Any) -> tuple[bool, bool]:
        return place.filename.startswith("<"), any(folder in place.filename for folder in _LIBRARY_FOLDERS)

    best = min(places, key=rank, default=None)
    return ("", 0, 0) if best is None else (best.filename, best.start_line, best.start_col)


def layer_name(location: Any) -> str:
    """Return the first name within a location, or a blank. Importers put the name of a node or a module there."""
    names = (part.name_str for part in location_parts(location) if isinstance(part, ir.NameLoc))
    return next(filter(None, names), "")


def set_tag(op: Any, tag: int) -> None:
    """Give an op a number above 0. It is kept in the op's location, which passes hand on to the ops that replace it."""
    with op.context:
        op.location = ir.Location.fused([op.location], ir.StringAttr.get(f"{_TAG}{tag}"))


def tag_of(op: Any) -> int | None:
    """Return an op's tag. If it has replaced several ops that have one, return that of the first."""
    due = [op.location]
    for location in due:
        if isinstance(location, ir.FusedLoc):
            text = None if location.metadata is None else location.metadata.maybe_downcast()
            if isinstance(text, ir.StringAttr) and text.value.startswith(_TAG):
                return int(text.value.removeprefix(_TAG))
            due += location.locations
        elif isinstance(location, ir.CallSiteLoc):
            due.append(location.callee)
    return None


def symbol_name(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def reference(*path: str) -> str:
    """Print a reference to a symbol as MLIR does, such as `@module::@name`."""
    return "::".join(f"@{n if re.fullmatch(_BARE_NAME, n, re.ASCII) else quoted(n)}" for n in path)


def quoted(value: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in value.encode())
    return f'"{"".join(plain)}"'


def parse_sequence(text: str, context: Any) -> Any:
    """Parse one named sequence, which verifies only inside a transform module."""
    module = ir.Module.parse(f"module attributes {{transform.with_named_sequence}} {{{text}}}", context)
    return top_level_ops(module.operation)[0].clone(ip=False).operation


def path_of(value: Any) -> SymbolPath:
    return (value.value,) if isinstance(value, ir.FlatSymbolRefAttr) else tuple(value.value)


def symbol_uses(ops: Iterable[Any]) -> list[SymbolPath]:
    return [path for op in ops for name in op.attributes for path in _uses(op.attributes[name])]


def rename_uses(ops: Iterable[Any], rename: _Rename) -> None:
    """Give each use of a symbol the name that `rename` returns for it. None leaves it as it is.

    MLIR's own `replace_all_symbol_uses` misses two kinds of use: a `lowering_strategy`, which names a sequence with
    a string, and a nested reference that linking turns into a flat one.
    """
    for op in ops:
        for name in [name for name in op.attributes if _uses(op.attributes[name])]:
            with op.context:
                op.attributes[name] = _renamed(op.attributes[name], rename)


@functools.lru_cache(4096)
def _uses(value: Any) -> list[SymbolPath]:
    found: list[SymbolPath] = []
    with value.context:
        _renamed(value, found.append)
    return found


def _renamed(value: Any, rename: _Rename, key: str = "") -> Any:
    if isinstance(value, ir.FlatSymbolRefAttr | ir.SymbolRefAttr):
        return ir.FlatSymbolRefAttr.get(name) if (name := rename(path_of(value))) else value
    if key == "lowering_strategy" and isinstance(value, ir.StringAttr):
        return ir.StringAttr.get(rename((value.value,)) or value.value)
    if isinstance(value, ir.ArrayAttr):
        return ir.ArrayAttr.get([_renamed(item, rename) for item in value])
    if isinstance(value, ir.DictAttr):
        return ir.DictAttr.get({entry.name: _renamed(entry.attr, rename, entry.name) for entry in value})
    if value is None:
        return None
    if iree_gpu.LoweringConfigAttr.isinstance(value):
        config = iree_gpu.LoweringConfigAttr(value)
        return config.get(_renamed(config.attributes, rename))
    if iree_codegen.CompilationInfoAttr.isinstance(value):
        info = iree_codegen.CompilationInfoAttr(value)
        return info.get(_renamed(info.lowering_config, rename), _renamed(info.translation_info, rename))
    if iree_codegen.TranslationInfoAttr.isinstance(value):
        info = iree_codegen.TranslationInfoAttr(value)
        spec, settings = (_renamed(part, rename) for part in (info.codegen_spec, info.configuration))
        workgroup_size, subgroup_size = info.workgroup_size or None, info.subgroup_size or None
        return info.get(info.pass_pipeline, spec, workgroup_size, subgroup_size, settings)
    return value
