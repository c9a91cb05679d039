"""Say in a few words which ops a matcher takes."""

from collections.abc import Iterator
from typing import Any, cast

from specmgr.compiler.classify import ROLES
from specmgr.compiler.mlir import DYNAMIC, ir, loop_terms, loops_of
from specmgr.op_records import Kind
from specmgr.specs.dispatch_signature import DispatchSignature, OpSignature
from specmgr.specs.matcher import TYPE_OPERANDS, Matcher, Sizes, maps_of

_KINDS_BY_NAME: dict[str, Kind] = {
    **dict.fromkeys(("matmul", "matvec", "vecmat", "mmt4d", "inner_tiled", "contract"), "contraction"),
    "conv": "convolution",
    "attention": "attention",
    "arg_compare": "reduction",
}
_MULTIPLIES = {"arith.mulf", "arith.muli"}


def describe_matcher(matcher: Matcher) -> tuple[Kind, str]:
    """Return the kind of op, and the op with its shape and types. This needs a current MLIR context."""
    kind, text = _of_dispatch(matcher.dispatch) if matcher.dispatch else _of_op(matcher)
    return kind, ", ".join([text, *_ranges(matcher)])


def _of_op(matcher: Matcher) -> tuple[Kind, str]:
    traits = matcher.traits
    if (structured := str(traits.get("kind", ""))) in TYPE_OPERANDS:
        return _of_structured(matcher, structured)
    name, iterators = str(traits.get("op", "")), str(traits.get("iterator types", ""))
    kind: Kind = "reduction" if "reduction" in iterators else "elementwise" if iterators else "other"
    label = name or ("some op" if matcher.conditions else "any op")
    return _kind_by_name(name) or kind, " ".join([label, *_operands(matcher, with_types=True)])


def _of_structured(matcher: Matcher, structured: str) -> tuple[Kind, str]:
    """Give the sizes by their roles, and the operands' shapes too where the roles leave some size open."""
    traits, kind = matcher.traits, cast(Kind, matcher.kind)
    roles = {role: traits[role] for role in ROLES[kind] if traits.get(role)}
    sizes = [f"{role}={_sizes(found)}" for role, found in roles.items()]
    known = [size is not None for found in roles.values() for size in found]
    if (operands := list(_operands(matcher))) and not (known and all(known)):
        sizes = [*sizes, *operands] if any(known) else operands
    typed = (
        index for role, index in TYPE_OPERANDS[structured].items() if role not in ("scale", "max", "sum")
    )
    types = "x".join(str(traits.get(f"operand {index} type", "?")) for index in typed)
    return kind, " ".join([_contraction_name(matcher) if kind == "contraction" else kind, *sizes, types])


def _contraction_name(matcher: Matcher) -> str:
    """Tell a matmul from one whose operands are transposed, which is often all that two rules differ in."""
    lhs, rhs, result = ([*map(loops_of, maps_of(matcher.traits))] or [[], [], []])[:3]
    if len(lhs) < 2 or len(rhs) < 2:
        return "contraction"
    return "matmul" + "_transpose_a" * (lhs[-1] in result) + "_transpose_b" * (rhs[-1] not in result)


def _operands(matcher: Matcher, with_types: bool = False) -> Iterator[str]:
    traits = matcher.traits
    for index in sorted(int(name.split()[1]) for name in traits if name.endswith(" shape")):
        element = str(traits.get(f"operand {index} type", "")) if with_types else ""
        yield "x".join(filter(None, (_sizes(traits[f"operand {index} shape"]), element)))


def _sizes(sizes: str | Sizes) -> str:
    return "x".join("?" if size in (None, DYNAMIC) else str(size) for size in sizes)


def _of_dispatch(signature: DispatchSignature) -> tuple[Kind, str]:
    kinds = list(map(_kind_of, signature.ops))
    reducing = (index for index, kind in enumerate(kinds) if kind not in ("elementwise", "other"))
    root = next(reducing, len(kinds) - 1) if signature.root is None else signature.root
    op = signature.ops[root]
    types = " ".join(text.removeprefix("tensor<").removesuffix(">") for text in op.types)
    others = sum(bool(other.types) for other in signature.ops) - 1
    label = op.name if kinds[root] == "other" else kinds[root]
    return kinds[root], f"{label} {types}" + (f" fused with {others} more" if others > 0 else "")


def _kind_of(op: OpSignature) -> Kind:
    if named := _kind_by_name(op.name):
        return named
    attributes: Any = ir.DictAttr(ir.Attribute.parse(f"{{{op.attributes}}}"))
    if "iterator_types" not in attributes:
        return "other"
    if not any("reduction" in str(iterator) for iterator in attributes["iterator_types"]):
        return "elementwise"
    maps = [entry.value for entry in attributes["indexing_maps"]]
    if len(maps) < 3 or maps[0] == maps[1] or _MULTIPLIES.isdisjoint(op.body):
        return "reduction"
    return "convolution" if any(len(loop_terms(index)) > 1 for index in maps[0].results) else "contraction"


def _kind_by_name(name: str) -> Kind | None:
    return next((kind for word, kind in _KINDS_BY_NAME.items() if word in name.partition(".")[2]), None)


def _ranges(matcher: Matcher) -> Iterator[str]:
    for (operand, dimension), allowed in sorted(matcher.ranges.items()):
        bounds = f" {allowed.low}..{'' if allowed.high is None else allowed.high}"
        text = bounds * bool(allowed.low or allowed.high is not None)
        text += f" by {allowed.multiple}" * (allowed.multiple > 1)
        yield from [f"%{operand}[{dimension}]{text}"] if text else []
