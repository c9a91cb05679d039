"""Rewrite the matchers and the configs that still parse, but that IREE no longer matches or reads."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from specmgr.commands.upgrade.outline import VALUE, Block, Outline
from specmgr.core.errors import CompileError
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import config_families
from specmgr.iree.ir.mlir import (
    ANY_OP,
    affine_map,
    find_ops,
    ir,
    loops_of,
    maps_attribute,
    reference,
    top_level_ops,
)
from specmgr.iree.ir.ops import roles_of
from specmgr.iree.ir.text import STRING, Edit, Item, Text
from specmgr.iree.quirks.ignored import GENERALIZED_OP
from specmgr.iree.quirks.migrations import spelt_today
from specmgr.iree.release import ATTENTION, DAG_MATCH, ONLINE_ATTENTION, OP_GUARD
from specmgr.specs.analysis import RuleAnalysis
from specmgr.specs.matcher import Matcher, Sizes, Traits, example_traits, maps_of, structured_traits
from specmgr.specs.spec import Rule, reachable
from specmgr.specs.write import laid_out, sequence

SUFFIX = "_collapsed"
"""Ends the name of a variant that `add_variant` adds."""

_INITIALIZERS = ("tensor.empty", "linalg.fill", "arith.constant")
_RANKS = {"matvec": (2, 1, 1), "vecmat": (1, 2, 1), "dot": (1, 1, 0), "matmul": (2, 2, 2), "batch": (3, 3, 3)}
_COUNTS = ("subgroup_m_count", "subgroup_n_count")
_MARKERS = ("attention_qk_matmul", "attention_pv_matmul")
_DENORMAL_MODES = ('"preserve-sign"', '"positive-zero"')
_CONFIG = r"#iree_gpu\.lowering_config\s*<\s*\{"
_OLD_CPU_CONFIG = r"#iree_codegen\.lowering_config\s*<\s*tile_sizes\s*=\s*\["
_VECTOR_LEVELS = ("vector_common_parallel", "vector_reduction", "vector_inner_parallel")

NamedEdit = tuple[str, Edit]
"""An edit, after the name of the change that it is part of."""
Loops = dict[str, tuple[int, ...]]


def rewrite_matcher(
    compiler: Compiler, outline: Outline, rule: Rule, analysis: RuleAnalysis
) -> Iterator[NamedEdit]:
    """Yield the edits that make a rule's matcher match its op as IREE now shows it to a spec."""
    on_gpu = "gpu" in config_families(rule.ops)
    for symbol in reachable([rule.matcher]):
        if block := outline.by_name.get(f"@{symbol.name}"):
            yield from _rewrite_dags(outline, block, find_ops(symbol.op, DAG_MATCH), on_gpu)
            yield from _rewrite_attention_matchers(outline, block)
            yield from _rewrite_op_names(compiler, outline, block, analysis, on_gpu)


def rewrite_keys(outline: Outline, blocks: list[Block], analysis: RuleAnalysis) -> Iterator[NamedEdit]:
    """Rewrite the configs in these blocks, which are all for the op that the rule matches."""
    text = outline.text
    for block in blocks:
        for match in text.find(r"\bthread_basis(?=\s*=)", block.start, block.end):
            yield "lane-basis", Edit(*match.span(), "lane_basis")
        for match in text.find(r"\bllvm_func_attrs\s*=\s*\{", block.start, block.end):
            yield from (("denormal-mode", edit) for edit in _denormal_mode(text, match))
        for match in text.find(r"\b(qk|pv)_attrs\s*=\s*\{", block.start, block.end):
            yield from (("column-major", edit) for edit in _column_major(text, match.end() - 1))
        if analysis.config and analysis.config.family == "cpu":
            for match in text.find(_OLD_CPU_CONFIG, block.start, block.end):
                yield from (("cpu-tile-levels", edit) for edit in _cpu_tile_levels(text, match))
        for match in text.find(_CONFIG, block.start, block.end):
            items = text.items(match.end() - 1)
            if any(item.key in _COUNTS for item in items):
                role = _role(outline, blocks, block, match.start())
                yield from (("subgroup-basis", edit) for edit in _subgroup_basis(text, items, analysis, role))


def add_variant(outline: Outline, rule: Rule, analysis: RuleAnalysis) -> list[Edit]:
    """Add, after an old attention rule, a variant for the same op with its batch dimensions collapsed.

    IREE now collapses them unless a fused neighbor stops it, so a model can need either rule.
    There are no edits if the rule cannot have a variant.
    """
    name, block = rule.name + SUFFIX, outline.by_name.get(f"@{rule.name}")
    count = len(analysis.sizes("workgroup"))
    batch = attention_loops(analysis, count).get("batch", ()) if count > 5 else ()
    extra = len(batch) - 1
    if block is None or f"@{name}" in outline.by_name or extra < 1 or not _can_collapse(analysis, batch):
        return []
    types = list(map(str, rule.matcher.op.attributes["function_type"].value.results))
    constants = [_collapsed_config(str(term.constant), count, extra) for term in analysis.yields[1:]]
    body = [
        f"{OP_GUARD} %op : {ANY_OP}",
        *_collapsed(analysis.matcher, extra).checks(),
        *(f"%config{i} = transform.param.constant {c} -> {types[i + 1]}" for i, c in enumerate(constants)),
    ]
    results = list(zip(["%op", *(f"%config{i}" for i in range(len(constants)))], types, strict=True))
    variant = f"// {reference(rule.name)}, once IREE has collapsed the batch dimensions.\n"
    variant += laid_out(sequence(name, body, {"%op": ANY_OP}, results))
    indented = f"\n{variant}".replace("\n", f"\n{outline.indent(block.start)}")
    edits = [Edit(block.end, block.end, f"\n{indented}")]
    for pair in outline.pairs:
        if pair.key == block.name:
            listing = f",\n{outline.indent(pair.start)}{reference(name)} -> {reference(pair.value[1:])}"
            edits.append(Edit(pair.end, pair.end, listing))
    return edits


def attention_loops(analysis: RuleAnalysis, count: int) -> Loops:
    """Return an attention's loops by role. With no maps, assume the order that every frontend writes."""
    if maps := maps_of(analysis.matcher.traits):
        return roles_of("attention", maps[:5])
    m, n, k1, k2 = range(count - 4, count)
    return {"batch": tuple(range(m)), "m": (m,), "n": (n,), "k1": (k1,), "k2": (k2,)}


def _structured(traits: Traits, value: str, handle: str, outline: Outline, block: Block, offset: int) -> str:
    """Print a structured matcher for an op with these traits, to stand at `offset` in a block."""
    matcher = Matcher(structured_traits(traits))
    checks = matcher.checks(value, handle, taken=outline.source(block))
    return "\n".join(checks).replace("\n", f"\n{outline.indent(offset)}")


def _as_online(traits: Traits) -> Traits:
    """Turn attention's traits into online attention's, which sums in f32 and returns each row's maximum and sum."""
    maps = maps_of(traits)
    rows = _row_map(maps)
    return {
        **traits,
        "kind": "online_attention",
        "indexing maps": str(maps_attribute([*maps, rows, rows])),
        **{f"operand {index} type": "f32" for index in (4, 5, 6)},
    }


def _row_map(maps: list[Any]) -> Any:
    rows = set(loops_of(maps[0])) & set(loops_of(maps[-1]))
    return affine_map(maps[0].n_dims, sorted(loop for loop in rows if loop is not None))


def _rewrite_dags(outline: Outline, block: Block, ops: list[Any], on_gpu: bool) -> Iterator[NamedEdit]:
    text = outline.text
    statement = rf"(?:{VALUE}(?::\d+)?\s*,?\s*)*=?\s*{DAG_MATCH}\s+(?P<value>{VALUE})\s*\{{"
    for op, match in zip(ops, text.find(rf"(?=[%t]){statement}", block.start, block.end), strict=False):
        *producers, root, _ = top_level_ops(op)
        traits: Traits = example_traits(root)
        kind = traits.get("kind")
        used = any(list(result.uses) for result in op.results)
        if used or any(producer.name not in _INITIALIZERS for producer in producers):
            continue
        if kind == "attention" and len(root.operands) == 5:
            name, traits = "online-attention", _as_online(traits)
        # A generalized convolution keeps an attribute of IREE's own, so even a DAG of a generic misses it.
        elif kind == "convolution" or (kind == "contraction" and on_gpu and root.name != "linalg.generic"):
            name = "structured-matcher"
        else:
            continue
        signature = re.compile(r"\s*:\s*\([^)]*\)\s*->\s*\([^)]*\)")
        types = signature.match(text.code, text.closing(match.end() - 1) + 1)
        if types:
            new = _structured(traits, match["value"], str(op.operands[0].type), outline, block, match.start())
            yield name, Edit(match.start(), types.end(), new)


def _rewrite_attention_matchers(outline: Outline, block: Block) -> Iterator[NamedEdit]:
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


def _rewrite_op_names(
    compiler: Compiler, outline: Outline, block: Block, analysis: RuleAnalysis, on_gpu: bool
) -> Iterator[NamedEdit]:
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
        elif "kind" in analysis.matcher.traits and "indexing maps" in analysis.matcher.traits:
            yield "structured-matcher", Edit(*match.span("names"), '"linalg.generic"')
        elif len(names) == 1 and (traits := _named_traits(compiler, names[0], analysis)):
            new = _structured(traits, match["value"], match["type"], outline, block, match.start())
            yield "structured-matcher", Edit(*match.span(), new)


def _accumulator_types(outline: Outline, block: Block, attention: str) -> Iterator[NamedEdit]:
    text = outline.text
    getter = rf"({VALUE})\s*=\s*transform\.get_operand\s+{re.escape(attention)}\s*\[\s*4\s*\]"
    for output in text.find(getter, block.start, block.end):
        check = rf"cast_compatible_type\s+{re.escape(output[1])}\s*=\s*tensor<(?:[?\d]+x)*(\w+)>"
        for match in text.find(check, output.end(), block.end):
            yield "online-attention", Edit(*match.span(1), "f32")


def _named_traits(compiler: Compiler, name: str, analysis: RuleAnalysis) -> Traits | None:
    """Describe a named op of any size. Its types come from the matcher, or else from the instruction."""
    mma = analysis.config.lowering.mma if analysis.config else None
    taken = mma.types if mma else (None,) * 3
    types = [analysis.matcher.traits.get(f"operand {index} type", taken[index]) for index in range(3)]
    if layout := re.search(r"conv_(\d)d_(\w+)_(\w+)", name):
        ranks = (len(layout[2]), len(layout[3]), len(layout[2]) + (1 if "m" in layout[3] else 0))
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
    traits = example_traits(top_level_ops(find_ops(module, "func.func")[0])[0])
    return traits if "kind" in traits else None


def _denormal_mode(text: Text, attributes: re.Match[str]) -> Iterator[Edit]:
    items = text.items(attributes.end() - 1)
    for item in items:
        if item.key == "denormal-fp-math-f32":
            mode = item.value if item.value in _DENORMAL_MODES else '"none"'
            entry = f"iree_codegen.denormal_fp_math_f32 = #iree_codegen.denormal_fp_math<{mode}>"
            end = text.closing(attributes.end() - 1) + 1
            siblings = text.items(text.enclosing(attributes.start()))
            if any(sibling.key == "iree_codegen.denormal_fp_math_f32" for sibling in siblings):
                yield from text.remove(items, [item])
            elif len(items) == 1:
                yield Edit(attributes.start(), end, entry)
            else:
                yield from text.remove(items, [item])
                yield Edit(end, end, f", {entry}")


def _column_major(text: Text, opening: int) -> Iterator[Edit]:
    items = text.items(opening)
    if markers := [item for item in items if item.key in _MARKERS]:
        yield from text.remove(items, markers)
        for layout in text.find(r"mma_layout\s*<\s*\w+(?=\s*>)", opening, text.closing(opening)):
            yield Edit(layout.end(), layout.end(), ", col_major = true")


def _cpu_tile_levels(text: Text, config: re.Match[str]) -> Iterator[Edit]:
    """Name the tile levels, which were known by their places in a list. Only a list of six had cache levels."""
    levels, end = text.items(config.end() - 1), text.closing(config.end() - 1)
    cache_levels = ("cache_parallel", "cache_reduction") if len(levels) == 6 else ()
    names = ("distribution", *cache_levels, *_VECTOR_LEVELS)
    if len(levels) <= len(names) and all(level.value.startswith("[") for level in levels):
        yield Edit(*config.span(), "#iree_cpu.lowering_config<")
        named = zip(levels, names, strict=False)
        yield from (Edit(level.start, level.start, f"{name} = ") for level, name in named)
        yield Edit(end, end + 1, "")


def _role(outline: Outline, blocks: list[Block], block: Block, offset: int) -> str:
    """Say which of an attention's matmuls the config at `offset` is for: `qk`, `pv` or neither."""
    text = outline.text
    for user in blocks:
        for match in text.find(r"\b(qk|pv)_attrs\s*=\s*\{", user.start, user.end):
            end = text.closing(match.end() - 1)
            aliases = re.findall(r"#[\w$]+", text.code[match.end() : end])
            if match.end() <= offset < end or block.name in aliases:
                return match[1]
    return ""


def _subgroup_basis(text: Text, items: list[Item], analysis: RuleAnalysis, role: str) -> Iterator[Edit]:
    old = [item for item in items if item.key in _COUNTS]
    counts = {item.key: int(digits[0]) for item in old if (digits := re.match(r"\d+", item.value))}
    # TileAndFuse never read the counts: its `subgroup` tiling says the same.
    if analysis.pipeline == "TileAndFuse" or any(item.key == "subgroup_basis" for item in items):
        yield from text.remove(items, old)
        return
    tiles = analysis.sizes("workgroup")
    loops = _matmul_loops(analysis, tiles, role)
    if not (loops.get("m") and loops.get("n")) or max(loops["m"] + loops["n"]) >= len(tiles):
        return
    basis = [1] * len(tiles)
    for key, group in zip(_COUNTS, (loops["m"], loops["n"]), strict=True):
        # IREE used to hand subgroups to the outer loops first, as far as their tiles divide.
        left = counts.get(key, 1)
        for loop in group[:-1]:
            basis[loop] = math.gcd(left, tiles[loop] or 1)
            left //= basis[loop]
        basis[group[-1]] = left
    mapping = [loop for loop in range(len(tiles)) if loop not in loops.get("absent", ())]
    yield Edit(old[0].start, old[0].end, f"subgroup_basis = {[basis, mapping]}")
    yield from text.remove(items, old[1:])


def _matmul_loops(analysis: RuleAnalysis, tiles: list[int], role: str) -> Loops:
    """Return a matmul's `m` and `n` loops and, within an attention, the loops that are `absent` from it."""
    kind, maps = analysis.matcher.traits.get("kind"), maps_of(analysis.matcher.traits)
    if role and len(tiles) >= 4:
        loops = attention_loops(analysis, len(tiles))
        n, absent = ("k2", "n") if role == "qk" else ("n", "k1")
        return {"m": loops["m"], "n": loops[n], "absent": loops[absent]}
    if kind == "contraction" and maps:
        return roles_of("contraction", maps)
    if kind == "convolution" and maps:
        loops = roles_of("convolution", maps)
        return {"m": loops["batch"] + loops["image"], "n": loops["n"]}
    tiled = tuple(loop for loop, size in enumerate(tiles) if size)
    return {"m": tiled[:-1], "n": tiled[-1:]}


def _can_collapse(analysis: RuleAnalysis, batch: tuple[int, ...]) -> bool:
    """Whether the batch loops come first everywhere, and neither the matcher nor the config tells them apart."""
    leading = list(range(len(batch)))
    return (
        list(batch) == leading
        and all(loops_of(m)[: len(batch)] in (leading, []) for m in maps_of(analysis.matcher.traits))
        and not (analysis.matcher.others or analysis.matcher.dispatch)
        and all(dimension >= len(batch) for _, dimension in analysis.matcher.ranges)
        and all(size == 1 for size in analysis.sizes("workgroup")[: len(batch) - 1])
        and analysis.yields[0].name == "op"
        and all(term.constant is not None for term in analysis.yields[1:])
    )


def _merged(sizes: str | Sizes, extra: int) -> Sizes:
    assert isinstance(sizes, tuple)
    batch = sizes[: extra + 1]
    return (None if None in batch else math.prod(size or 1 for size in batch), *sizes[extra + 1 :])


def _collapsed(matcher: Matcher, extra: int) -> Matcher:
    """Return the matcher for the same op, with its first `extra` loops merged into the next one."""
    traits = dict(matcher.traits)
    shapes = {name: _merged(own, extra) for name, own in traits.items() if name.endswith("shape") and own}
    kept: Traits = {"op": ONLINE_ATTENTION, **{n: traits[n] for n in traits if n.endswith(" type")}}
    if maps := maps_of(traits):
        loops = ([loop - extra for loop in loops_of(m)[extra:] if loop is not None] for m in maps)
        traits["indexing maps"] = str(maps_attribute(affine_map(maps[0].n_dims - extra, o) for o in loops))
        if "batch" in traits:
            traits["batch"] = _merged(traits["batch"], extra)
        kept = structured_traits(traits)
    ranges = {(operand, dimension - extra): sizes for (operand, dimension), sizes in matcher.ranges.items()}
    return Matcher({**kept, **shapes}, ranges)


def _collapsed_config(config: str, count: int, extra: int) -> str:
    """Drop the outer batch loops from every tiling and basis of a printed attribute."""
    text, edits = Text(config), []
    for match in text.find(r"#iree_gpu\.lowering_config<\{"):
        for item in text.items(match.end() - 1):
            lists = list(map(json.loads, re.findall(r"\[[\d, ]*\]", item.value)))
            if item.key.endswith("_basis") and len(lists) == 2:
                counts, mapping = lists
                kept = [index for index in range(len(counts)) if index not in mapping[:extra]]
                basis = [[counts[index] for index in kept], [kept.index(index) for index in mapping[extra:]]]
                edits.append(Edit(item.value_start, item.end, str(basis)))
            elif item.key != "promote_operands" and len(lists) == 1 and len(lists[0]) == count:
                edits.append(Edit(item.value_start, item.end, str(lists[0][extra:])))
    return text.edited(edits)
