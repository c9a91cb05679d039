"""Give an old attention rule a twin for the same op with its batch dimensions collapsed.

IREE now collapses them unless a fused neighbour stops it, so a model can need either rule.
"""

import math
import re
from collections.abc import Iterator

from iree.compiler import ir

from specmgr.specs.guard import OP_GUARD
from specmgr.specs.linker import ANY_OP, laid_out
from specmgr.specs.pattern import Pattern, Sizes, loops_of, maps_of
from specmgr.specs.spec import Rule
from specmgr.specs.text import Edit, Text, reference
from specmgr.upgrade.keys import attention_loops, root_sizes
from specmgr.upgrade.matchers import ONLINE_ATTENTION, structured_matcher
from specmgr.upgrade.outline import Outline

SUFFIX = "_collapsed"

_ANY_VALUE = "!transform.any_value"


def add_twin(outline: Outline, rule: Rule, pattern: Pattern) -> list[Edit]:
    """Return the edits that put the twin after the rule, or none if the rule cannot have one."""
    name, block = rule.name + SUFFIX, outline.by_name.get(f"@{rule.name}")
    count = len(root_sizes(pattern, "workgroup"))
    batch = attention_loops(pattern, count).get("batch", ()) if count > 5 else ()
    extra = len(batch) - 1
    if block is None or f"@{name}" in outline.by_name or extra < 1 or not _can_collapse(pattern, batch):
        return []
    types = list(map(str, rule.matcher.op.attributes["function_type"].value.results))
    constants = [_collapsed_config(str(term.constant), count, extra) for term in pattern.yields[1:]]
    results = ", ".join(["%op", *(f"%config{i}" for i in range(len(constants)))])
    body = [
        f"{OP_GUARD} %op : {ANY_OP}",
        *_checks(pattern, extra),
        *(f"%config{i} = transform.param.constant {c} -> {types[i + 1]}" for i, c in enumerate(constants)),
        f"transform.yield {results} : {', '.join(types)}",
    ]
    twin = "\n".join(
        [
            f"// {reference(rule.name)}, once IREE has collapsed the batch dimensions.",
            f"transform.named_sequence {reference(name)}(%op: {ANY_OP} {{transform.readonly}})",
            f"    -> ({', '.join(types)}) {{",
            *(f"  {laid_out(line)}" for line in body),
            "}",
        ]
    )
    edits = [Edit(block.end, block.end, "\n" + f"\n{twin}".replace("\n", f"\n{outline.indent(block.start)}"))]
    for pair in outline.pairs:
        if pair.key == block.name:
            listing = f",\n{outline.indent(pair.start)}{reference(name)} -> {reference(pair.value[1:])}"
            edits.append(Edit(pair.end, pair.end, listing))
    return edits


def _can_collapse(pattern: Pattern, batch: tuple[int, ...]) -> bool:
    """The batch loops must lead everywhere, and neither the matcher nor the config may tell them apart."""
    leading = list(range(len(batch)))
    return (
        list(batch) == leading
        and all(loops_of(m)[: len(batch)] in (leading, []) for m in maps_of(pattern.traits))
        and not pattern.others
        and all(dimension >= len(batch) for _, dimension in (*pattern.multiples, *pattern.bounds))
        and all(size == 1 for size in root_sizes(pattern, "workgroup")[: len(batch) - 1])
        and pattern.yields[0].name == "op"
        and all(term.constant is not None for term in pattern.yields[1:])
    )


def _merged(sizes: str | Sizes, extra: int) -> Sizes:
    assert isinstance(sizes, tuple)
    batch = sizes[: extra + 1]
    return (None if None in batch else math.prod(size or 1 for size in batch), *sizes[extra + 1 :])


def _checks(pattern: Pattern, extra: int) -> Iterator[str]:
    traits = dict(pattern.traits)
    if maps := maps_of(traits):
        loops = [[loop - extra for loop in loops_of(m)[extra:] if loop is not None] for m in maps]
        collapsed = [
            ir.AffineMap.get(maps[0].n_dims - extra, 0, list(map(ir.AffineDimExpr.get, o))) for o in loops
        ]
        traits["indexing maps"] = str(ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, collapsed))))
        if "batch" in traits:
            traits["batch"] = _merged(traits["batch"], extra)
        yield from structured_matcher(traits, "%op", ANY_OP)
    else:
        yield f'transform.match.operation_name %op ["{ONLINE_ATTENTION}"] : {ANY_OP}'
    for index in range(7):
        value, shape = f"%operand{index}", traits.get(f"operand {index} shape")
        checks = []
        if shape:
            sizes = "".join(f"{size or '?'}x" for size in _merged(shape, extra))
            checks.append(f"cast_compatible_type {value} = tensor<{sizes}{traits[f'operand {index} type']}>")
        for (operand, dimension), size in pattern.multiples.items():
            checks += [f"dim_is_multiple_of {value}[{dimension - extra}], {size}"] * (operand == index)
        for (operand, dimension), (low, high) in pattern.bounds.items():
            ends = (
                "none" if size is None else f"{end} = {size}" for end, size in (("umin", low), ("umax", high))
            )
            limits = ", ".join(ends)
            checks += [f"dim_bounds {value}[{dimension - extra}], {limits}"] * (operand == index)
        if checks:
            yield f"{value} = transform.get_operand %op[{index}] : ({ANY_OP}) -> {_ANY_VALUE}"
            yield from (f"transform.iree.match.{check} : {_ANY_VALUE}" for check in checks)


def _collapsed_config(config: str, count: int, extra: int) -> str:
    """Drop the outer batch loops from every tiling and basis of a printed attribute."""
    text, edits = Text(config), []
    for match in text.find(r"#iree_gpu\.lowering_config<\{"):
        for item in text.items(match.end() - 1):
            lists = [
                list(map(int, re.findall(r"\d+", part))) for part in re.findall(r"\[[\d, ]*\]", item.value)
            ]
            if item.key.endswith("_basis") and len(lists) == 2:
                counts, mapping = lists
                kept = [index for index in range(len(counts)) if index not in mapping[:extra]]
                basis = [[counts[index] for index in kept], [kept.index(index) for index in mapping[extra:]]]
                edits.append(Edit(item.value_start, item.end, str(basis)))
            elif item.key != "promote_operands" and len(lists) == 1 and len(lists[0]) == count:
                edits.append(Edit(item.value_start, item.end, str(lists[0][extra:])))
    return text.edited(edits)
