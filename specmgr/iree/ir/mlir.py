"""Helpers for reading and spelling MLIR that hold for any dialect."""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

__all__ = ["ir"]

ANY_OP = "!transform.any_op"
_BARE_NAME = r"[A-Za-z_][\w$.]*"
DYNAMIC: int = ir.ShapedType.get_dynamic_size()

Shape = tuple[int | None, ...]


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


def find_outside_functions(root: Any, name: str) -> list[Any]:
    """Do as `find_ops` does without entering functions, which hold thousands of ops once they are lowered."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == name:
            found.append(op)
        return ir.WalkResult.SKIP if op.name.endswith(".func") else ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def top_level_ops(op: Any) -> list[Any]:
    """Return the ops in the first block of a module or a function."""
    return [view.operation for view in op.regions[0].blocks[0]]


def attribute(op: Any, name: str) -> Any:
    """Return one of an op's attributes, or None."""
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401 (it has no `get`)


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


def bytecode(op: Any) -> bytes:
    buffer = io.BytesIO()
    op.write_bytecode(buffer)
    return buffer.getvalue()


def serialized(module: Any) -> bytes:
    """Return a lowered model in a form that reads back whole, which is bytecode unless that would lose weights.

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
    """Return the first file, line and column within a location, or blanks if it has none."""
    places = (part for part in location_parts(location) if isinstance(part, ir.FileLineColLoc))
    return next(((p.filename, p.start_line, p.start_col) for p in places if p.filename), ("", 0, 0))


def symbol_name(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def reference(*path: str) -> str:
    """Spell a symbol, after the symbols that it is nested in, as MLIR does."""
    return "::".join(f"@{n if re.fullmatch(_BARE_NAME, n, re.ASCII) else quoted(n)}" for n in path)


def quoted(value: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in value.encode())
    return f'"{"".join(plain)}"'


def parse_sequence(text: str, context: Any) -> Any:
    """Parse one named sequence, which verifies only inside a transform module."""
    module = ir.Module.parse(f"module attributes {{transform.with_named_sequence}} {{{text}}}", context)
    return top_level_ops(module.operation)[0].clone(ip=False).operation


def holds_resource(op: Any) -> bool:
    """Whether any attribute in an op is a `dense_resource`. The bindings cannot look inside every attribute."""
    return "dense_resource<" in op.get_asm(use_local_scope=True, assume_verified=True)


# Find and rename the symbols that ops refer to.
#
# MLIR's own `replace_all_symbol_uses` misses two kinds of use: a `lowering_strategy`, which names a sequence with
# a string, and a nested reference that linking turns into a flat one.


SymbolPath = tuple[str, ...]
"""A symbol's name, after those of the modules that it is nested in."""
_Rename = Callable[[SymbolPath], str | None]


def path_of(value: Any) -> SymbolPath:
    return (value.value,) if isinstance(value, ir.FlatSymbolRefAttr) else tuple(value.value)


def symbol_uses(ops: Iterable[Any]) -> list[SymbolPath]:
    return [path for op in ops for name in op.attributes for path in _uses(op.attributes[name])]


def rename_uses(ops: Iterable[Any], rename: _Rename) -> None:
    """Give each use the name that `rename` returns for it. None leaves it as it is."""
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
        sizes = (info.workgroup_size or None, info.subgroup_size or None)
        return info.get(info.pass_pipeline, spec, *sizes, settings)
    return value
