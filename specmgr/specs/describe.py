"""Describe a rule for `show` and `diff`: the ops that it matches, and the settings that it gives them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from specmgr.core.ops import Kind
from specmgr.iree.configs import constants, read_config, settings_of
from specmgr.iree.ir.mlir import DYNAMIC, ir, loop_terms, loops_of
from specmgr.iree.ir.ops import ROLES
from specmgr.iree.release import SPECIALIZATION_RANGES, SPLIT_SIZES
from specmgr.specs.analysis import RuleAnalysis
from specmgr.specs.matcher import TYPE_OPERANDS, DispatchSignature, Matcher, OpSignature, Sizes, maps_of
from specmgr.specs.spec import Rule, reachable

_KINDS_BY_NAME: dict[str, Kind] = {
    **dict.fromkeys(("matmul", "matvec", "vecmat", "mmt4d", "inner_tiled", "contract"), "contraction"),
    "conv": "convolution",
    "attention": "attention",
    "arg_compare": "reduction",
}
_MULTIPLIES = {"arith.mulf", "arith.muli"}
_PLAIN_OPS = ("named_sequence", "annotate", "param.constant", "include", "print", "yield")
_TILINGS = {
    "tile": ("workgroup", "distribution"),
    "vector": ("vector_common_parallel",),
    "reduction": ("reduction", "partial_reduction", "vector_reduction"),
}


def describe_matcher(matcher: Matcher) -> tuple[Kind, str]:
    """Return the kind of op, and the op with its shape and types. This needs a current MLIR context."""
    kind, text = _of_dispatch(matcher.dispatch) if matcher.dispatch else _of_op(matcher)
    return kind, ", ".join([text, *_ranges(matcher)])


def _of_op(matcher: Matcher) -> tuple[Kind, str]:
    traits = matcher.traits
    if (structured := str(traits.get("kind", ""))) in TYPE_OPERANDS:
        return _of_structured(matcher, structured)
    name, iterators = str(traits.get("op", "")), str(traits.get("iterator types", ""))
    kind: Kind = "other"
    if iterators:
        kind = "reduction" if "reduction" in iterators else "elementwise"
    label = name or ("some op" if matcher.conditions else "any op")
    return _kind_by_name(name) or kind, " ".join([label, *_operands(matcher, with_types=True)])


def _of_structured(matcher: Matcher, structured: str) -> tuple[Kind, str]:
    """Describe an op by the size of each role, and by its operands' shapes too where some size is open."""
    traits, kind = matcher.traits, cast(Kind, matcher.kind)
    roles = {role: traits[role] for role in ROLES[kind] if traits.get(role)}
    sizes = [f"{role}={_sizes(found)}" for role, found in roles.items()]
    known = [size is not None for found in roles.values() for size in found]
    if (operands := list(_operands(matcher))) and not (known and all(known)):
        sizes = [*sizes, *operands] if any(known) else operands
    typed = (i for role, i in TYPE_OPERANDS[structured].items() if role not in ("scale", "max", "sum"))
    types = "x".join(str(traits.get(f"operand {index} type", "?")) for index in typed)
    return kind, " ".join([_contraction_name(matcher) if kind == "contraction" else kind, *sizes, types])


def _contraction_name(matcher: Matcher) -> str:
    """Tell a matmul from one whose operands are transposed, which is often all that two rules differ in."""
    maps = [loops_of(mapping) for mapping in maps_of(matcher.traits)]
    if not maps or len(maps[0]) < 2 or len(maps[1]) < 2:
        return "contraction"
    lhs, rhs, result = maps[:3]
    name = "matmul_transpose_a" if lhs[-1] in result else "matmul"
    return name if rhs[-1] in result else f"{name}_transpose_b"


def _operands(matcher: Matcher, with_types: bool = False) -> Iterator[str]:
    traits = matcher.traits
    for index in matcher.shaped_operands:
        element = str(traits.get(f"operand {index} type", "")) if with_types else ""
        yield "x".join(filter(None, (_sizes(traits[f"operand {index} shape"]), element)))


def _sizes(sizes: str | Sizes) -> str:
    return "x".join("?" if size in (None, DYNAMIC) else str(size) for size in sizes)


def _of_dispatch(signature: DispatchSignature) -> tuple[Kind, str]:
    kinds = list(map(kind_of, signature.ops))
    reducing = (index for index, kind in enumerate(kinds) if kind not in ("elementwise", "other"))
    root = next(reducing, len(kinds) - 1) if signature.root is None else signature.root
    op = signature.ops[root]
    types = " ".join(text.removeprefix("tensor<").removesuffix(">") for text in op.types)
    others = sum(bool(other.types) for other in signature.ops) - 1
    label = op.name if kinds[root] == "other" else kinds[root]
    return kinds[root], f"{label} {types}" + (f" fused with {others} more" if others > 0 else "")


def kind_of(op: OpSignature) -> Kind:
    """Tell an op's kind from what a matcher knows of it. This needs a current MLIR context."""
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
        high = "" if allowed.high is None else allowed.high
        bounds = f" {allowed.low}..{high}" if allowed.low or allowed.high is not None else ""
        step = f" by {allowed.multiple}" if allowed.multiple > 1 else ""
        if bounds or step:
            yield f"%{operand}[{dimension}]{bounds}{step}"


def rule_settings(rule: Rule, analysis: RuleAnalysis | None) -> dict[str, Any]:
    """Return all that a rule sets. A setting outside the root op's config has its annotation's name as a prefix.

    If the action does more than annotate, the setting `action` has its hash.
    """
    found: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for name, value in _annotations(rule, analysis):
        counts[name] += 1
        label = "" if name == "compilation_info" else name
        if counts[name] > 1:
            label = f"{name}#{counts[name]}"
        found |= {label: True} if value is None else settings_of(value, label)
    acting = rule.action or rule.matcher
    names = {op.name.removeprefix("transform.") for symbol in reachable([acting]) for op in symbol.ops}
    if not names.issubset(_PLAIN_OPS):
        found["action"] = acting.content_hash
    return found


def short_config(settings: dict[str, Any]) -> str:
    """Summarize the main settings of a config, or name the annotations of a rule that sets none."""
    if SPLIT_SIZES in settings:
        return f"split {_tile(settings[SPLIT_SIZES]) or settings[SPLIT_SIZES]}"
    if SPECIALIZATION_RANGES in settings:
        return f"ranges {settings[SPECIALIZATION_RANGES]}"
    if "pipeline" not in settings:
        names = {name.partition(".")[0] if "_config" in name else name for name in settings} - {"action"}
        return " ".join(["sets", *sorted(names)]) if names else "none"
    parts = [str(settings["pipeline"])]
    for label, keys in _TILINGS.items():
        if tile := next(filter(None, (_tile(settings.get(key)) for key in keys)), None):
            parts.append(f"{label}={tile}")
    instructions = (str(value) for name, value in settings.items() if name.endswith("mma_kind"))
    parts += dict.fromkeys(text.partition(",")[0].rpartition(" ")[2] for text in instructions)
    if threads := _tile([size for size in settings.get("workgroup_size", ()) if size > 1]):
        parts.append(f"threads={threads}")
    return " ".join(parts)


def _annotations(rule: Rule, analysis: RuleAnalysis | None) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each annotation, and then any config that could not be traced to one."""
    yields = analysis.yields if analysis else ()
    arguments = rule.action.body.arguments if rule.action else ()
    passed = {argument: term.constant for argument, term in zip(arguments, yields, strict=False)}
    ops, seen = rule.ops, set()
    for op in (op for op in ops if op.name == "transform.annotate"):
        name = op.attributes["name"].value
        if len(op.operands) == 1:
            yield name, None
            continue
        value, source = passed.get(op.operands[1]), op.operands[1]
        if isinstance(source, ir.OpResult) and source.owner.name == "transform.param.constant":
            value = source.owner.attributes["value"]
        if value is None and analysis:
            value = analysis.annotations.get(name)
        if value is not None:
            seen.add(value)
            yield name, value
    untraced = (value for value in constants(ops) if value not in seen)
    yield from (("compilation_info", value) for value in untraced if read_config(value))


def _tile(sizes: Any) -> str:
    return "x".join(str(size) for size in sizes if size) if isinstance(sizes, list) else ""
