"""Mend matchers that still parse but no longer match, because IREE shows specs other ops than it did."""

import re
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from specmgr.compiler import Compiler, find_ops
from specmgr.errors import CompileError
from specmgr.specs.migrations import spelt_today
from specmgr.specs.pattern import DIMENSIONS, DYNAMIC, TYPE_OPERANDS, Pattern, Traits, maps_of, traits_of
from specmgr.specs.spec import Rule, reachable
from specmgr.specs.stale import GENERALIZED_OP
from specmgr.specs.text import STRING, Edit
from specmgr.upgrade.outline import VALUE, Block, Outline

ATTENTION, ONLINE_ATTENTION = "iree_linalg_ext.attention", "iree_linalg_ext.online_attention"

_DAG = "transform.iree.match.cast_compatible_dag_from_root"
_INITIALIZERS = ("tensor.empty", "linalg.fill", "arith.constant")
_RANKS = {"matvec": (2, 1, 1), "vecmat": (1, 2, 1), "dot": (1, 1, 0), "matmul": (2, 2, 2), "batch": (3, 3, 3)}

Mend = tuple[str, Edit]
"""An edit, after the name of the change that it is part of."""


def mend_matcher(compiler: Compiler, outline: Outline, rule: Rule, pattern: Pattern) -> Iterator[Mend]:
    on_gpu = any("#iree_gpu." in symbol.text for symbol in rule.symbols)
    for symbol in reachable([rule.matcher]):
        if block := outline.by_name.get(f"@{symbol.name}"):
            yield from _dags(outline, block, find_ops(symbol.op, _DAG), on_gpu)
            yield from _attention_matchers(outline, block)
            yield from _names(compiler, outline, block, pattern, on_gpu)


def structured_matcher(traits: Traits, value: str, handle: str, taken: str = "") -> list[str]:
    """Return the lines that match an op of this kind, types, maps and sizes, with no name from `taken`."""
    kind = str(traits["kind"])
    suffix = next(s for s in ("", *(f"_{n}" for n in range(1, 100))) if not re.search(rf"_dims{s}\b", taken))
    results = {name: f"%{name.replace(' ', '_')}_dims{suffix}" for name in DIMENSIONS[kind]}
    types = (
        f"{role}_type = {traits[f'operand {index} type']}" for role, index in TYPE_OPERANDS[kind].items()
    )
    maps = [f"affine_map<{affine_map}>" for affine_map in maps_of(traits)]
    lines = [
        f"{', '.join(results.values())} = transform.iree.match.{kind} {value},",
        f"  {', '.join(types)},",
        "  indexing_maps = [",
        *(f"    {affine_map}," for affine_map in maps[:-1]),
        f"    {maps[-1]}] : {handle} -> !transform.param<i64>",
    ]
    for name, result in results.items():
        sizes = [-1 if size in (None, DYNAMIC) else size for size in traits.get(name, ())]
        if set(sizes) - {-1} and name not in ("strides", "dilations"):  # The maps fix those two.
            lines.append(f"transform.iree.match.dims_equal {result}, {sizes} : !transform.param<i64>")
    return lines


def _as_online(traits: Traits) -> Traits:
    """An online attention accumulates in f32, and also writes each row's maximum and sum."""
    maps = maps_of(traits)
    rows = _row_map(maps)
    return traits | {
        "kind": "online_attention",
        "indexing maps": str(ir.ArrayAttr.get([ir.AffineMapAttr.get(m) for m in (*maps, rows, rows)])),
        **{f"operand {index} type": "f32" for index in (4, 5, 6)},
    }


def _row_map(maps: list[Any]) -> Any:
    query, output = maps[0], maps[-1]
    in_query = set(map(str, query.results))
    rows = sorted((loop for loop in output.results if str(loop) in in_query), key=lambda d: int(str(d)[1:]))
    return ir.AffineMap.get(output.n_dims, 0, rows)


def _dags(outline: Outline, block: Block, ops: list[Any], on_gpu: bool) -> Iterator[Mend]:
    text = outline.text
    statement = rf"(?:{VALUE}(?::\d+)?\s*,?\s*)*=?\s*{_DAG}\s+(?P<value>{VALUE})\s*\{{"
    for op, match in zip(ops, text.find(rf"(?=[%t]){statement}", block.start, block.end), strict=False):
        *producers, root, _ = (inner.operation for inner in op.regions[0].blocks[0])
        traits = traits_of(root)
        kind = traits.get("kind")
        if any(producer.name not in _INITIALIZERS for producer in producers) or any(
            list(r.uses) for r in op.results
        ):
            continue
        if kind == "attention" and len(root.operands) == 5:
            name, traits = "online-attention", _as_online(traits)
        # A generalized convolution keeps an attribute of IREE's own, so even a DAG of a generic misses it.
        elif kind == "convolution" or (kind == "contraction" and on_gpu and root.name != "linalg.generic"):
            name = "structured-matcher"
        else:
            continue
        types = re.compile(r"\s*:\s*\([^)]*\)\s*->\s*\([^)]*\)").match(
            text.code, text.closing(match.end() - 1) + 1
        )
        if types:
            lines = structured_matcher(
                traits, match["value"], str(op.operands[0].type), outline.source(block)
            )
            yield name, Edit(match.start(), types.end(), f"\n{outline.indent(match.start())}".join(lines))


def _attention_matchers(outline: Outline, block: Block) -> Iterator[Mend]:
    text = outline.text
    statement = (
        rf"\btransform\.iree\.match\.(?P<name>attention)\s+{VALUE}\s*,\s*query_type\s*=\s*(?P<query>\w+)[^\[]*?"
        r"(?P<output>output_type\s*=\s*\w+)\s*,\s*indexing_maps\s*=\s*\["
    )
    for match in text.find(statement, block.start, block.end):
        maps = text.items(match.end() - 1)
        spelt = [text.code[item.start : item.end] for item in maps]
        aliases = "".join(f"{outline.source(b)}\n" for b in reversed(outline.closure(spelt)))
        holder = ir.Module.parse(f"{aliases}module attributes {{specmgr.maps = [{', '.join(spelt)}]}} {{}}")
        rows = _row_map([attribute.value for attribute in holder.operation.attributes["specmgr.maps"]])
        scale = match["query"] if match["query"] in ("f16", "bf16") else "f32"
        types = f"scale_type = {scale}, output_type = f32, max_type = f32, sum_type = f32"
        added = f",\n{outline.indent(maps[-1].start)}affine_map<{rows}>" * 2
        yield "online-attention", Edit(*match.span("name"), "online_attention")
        yield "online-attention", Edit(*match.span("output"), types)
        yield "online-attention", Edit(maps[-1].end, maps[-1].end, added)


def _names(
    compiler: Compiler, outline: Outline, block: Block, pattern: Pattern, on_gpu: bool
) -> Iterator[Mend]:
    text = outline.text
    statement = (
        rf"\btransform\.match\.operation_name\s+(?P<value>{VALUE})"
        r"\s*\[(?P<names>[^\]]*)\]\s*:\s*(?P<type>[!\w.]+)"
    )
    for match in text.find(statement, block.start, block.end):
        strings = list(text.find(STRING, *match.span("names")))
        names = [text.original(string).strip('"') for string in strings]
        if ATTENTION in names and ONLINE_ATTENTION not in names:
            yield "online-attention", Edit(*strings[names.index(ATTENTION)].span(), f'"{ONLINE_ATTENTION}"')
            yield from _accumulator_types(outline, block, match["value"])
        elif not on_gpu or not all(re.fullmatch(GENERALIZED_OP, name) for name in names):
            continue
        elif "kind" in pattern.traits and "indexing maps" in pattern.traits:
            yield "structured-matcher", Edit(*match.span("names"), '"linalg.generic"')
        elif len(names) == 1 and (traits := _named_traits(compiler, names[0], pattern)):
            lines = structured_matcher(traits, match["value"], match["type"], outline.source(block))
            yield "structured-matcher", Edit(*match.span(), f"\n{outline.indent(match.start())}".join(lines))


def _accumulator_types(outline: Outline, block: Block, attention: str) -> Iterator[Mend]:
    text = outline.text
    getter = rf"({VALUE})\s*=\s*transform\.get_operand\s+{re.escape(attention)}\s*\[\s*4\s*\]"
    for output in text.find(getter, block.start, block.end):
        check = rf"cast_compatible_type\s+{re.escape(output[1])}\s*=\s*tensor<(?:[?\d]+x)*(\w+)>"
        for match in text.find(check, output.end(), block.end):
            yield "online-attention", Edit(*match.span(1), "f32")


def _named_traits(compiler: Compiler, name: str, pattern: Pattern) -> Traits | None:
    """Describe a named op of any size. Its types come from the matcher, or else from the instruction."""
    mma = re.search(
        r"#iree_gpu\.(?:virtual_)?mma_layout<[^>]*>", str(pattern.annotations.get("compilation_info"))
    )
    taken = ir.Attribute.parse(mma[0]).abc_element_types if mma else [None] * 3
    types = [pattern.traits.get(f"operand {index} type", taken[index]) for index in range(3)]
    if layout := re.search(r"conv_(\d)d_(\w+)_(\w+)", name):
        ranks = (len(layout[2]), len(layout[3]), len(layout[2]) + ("m" in layout[3]))
    else:
        ranks = _RANKS.get(name.removeprefix("linalg.").partition("_")[0], (0, 0, 0))
    if any(kind is None for kind in types):
        return None
    lhs, rhs, out = (f"tensor<{'?x' * rank}{kind}>" for rank, kind in zip(ranks, types, strict=True))
    op = f"{spelt_today(name)} ins(%a, %b : {lhs}, {rhs}) outs(%c : {out}) -> {out}"
    try:
        module = compiler.parse(f"func.func @f(%a: {lhs}, %b: {rhs}, %c: {out}) {{ %0 = {op}\n return }}")
    except CompileError:
        return None
    traits = traits_of(find_ops(module, "func.func")[0].regions[0].blocks[0].operations[0])
    return traits if "kind" in traits else None
