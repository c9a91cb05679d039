"""Build the smallest model that holds the op which a matcher describes."""

import math
import re
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from specmgr.specs.pattern import DYNAMIC, Pattern, loop_groups, loop_sizes, loops_of, maps_of
from specmgr.upgrade.keys import attention_loops, root_sizes
from specmgr.upgrade.matchers import ONLINE_ATTENTION

# The least size for a loop that the matcher leaves open. Other loops get enough for a few instructions.
_OPEN_SIZES = {"batch": 2, "filter": 3, "k2": 256}
_USUAL_OPEN_SIZE = 64


@dataclass(frozen=True)
class Sample:
    op: str
    """The op's operand shapes, for people."""
    alone: str
    """A model of the op, from which IREE forms a dispatch as it likes."""
    pinned: str
    """The same, with the op already in a dispatch, where IREE leaves its shape as it is."""


def sample_of(pattern: Pattern) -> Sample | None:
    """Return None if the matcher does not say enough about the op, in the current MLIR context."""
    traits = pattern.traits
    kind = (
        "attention"
        if traits.get("op") == ONLINE_ATTENTION
        else str(traits.get("kind", "")).removeprefix("online_")
    )
    maps = maps_of(traits) or _usual_maps(kind, pattern)
    if kind == "attention" and "operand 0 type" in traits:
        maps = maps[:5]
        query = str(traits["operand 0 type"])
        wide = query if query in ("f16", "bf16") else "f32"
        usual = (query, query, query, wide)
        types = [*(str(traits.get(f"operand {i} type", element)) for i, element in enumerate(usual)), wide]
    else:
        types = [str(traits.get(f"operand {index} type", "")) for index in range(len(maps))]
    dynamic = any(DYNAMIC in value for value in traits.values() if isinstance(value, tuple))
    if dynamic or not maps or not all(types) or not (kind or pattern.example is not None):
        return None
    sizes = _loop_sizes(pattern, maps, loop_groups(kind, maps) if kind else {})
    tensors = [_tensor(pattern, index, maps[index], sizes, element) for index, element in enumerate(types)]
    out = tensors[-1]
    inputs = [(f"%operand{index}", tensor) for index, tensor in enumerate(tensors[:-1])]
    names = ", ".join(name for name, _ in inputs)
    operands = f"ins({names} : {', '.join(tensors[:-1])}) outs(%start : {out})"
    spelt = f"indexing_maps = [{', '.join(f'affine_map<{affine_map}>' for affine_map in maps)}]"
    ops = [f"%start = tensor.empty() : {out}"]
    if kind == "attention":
        ops.append(f"{inputs.pop()[0]} = arith.constant 0.125 : {types[3]}")
        region = "{\n^bb0(%score: f32):\n  iree_linalg_ext.yield %score : f32\n}"
        op = f"iree_linalg_ext.attention <{spelt}> {operands} {region}"
    else:
        ops = [
            f"%empty = tensor.empty() : {out}",
            f"%zero = arith.constant {'0' if types[-1].startswith('i') else '0.0'} : {types[-1]}",
            f"%start = linalg.fill ins(%zero : {types[-1]}) outs(%empty : {out}) -> {out}",
        ]
        op = _linalg_op(pattern, maps, types, spelt, operands)
    body = "\n".join([*ops, f"%result = {op} -> {out}"])
    head = f"func.func @main({', '.join(f'{name}: {tensor}' for name, tensor in inputs)}) -> {out} {{"
    region = f"%pinned = flow.dispatch.region -> ({out}) {{\n{body}\nflow.return %result : {out}\n}}"
    return Sample(
        op=f"{kind or 'op'} of {', '.join(tensor.removeprefix('tensor<')[:-1] for _, tensor in inputs)}",
        alone=f"{head}\n{body}\nreturn %result : {out}\n}}",
        pinned=f"{head}\n{region}\nreturn %pinned : {out}\n}}",
    )


def _usual_maps(kind: str, pattern: Pattern) -> list[Any]:
    """Lay the op out as frontends do, for a matcher that takes any layout."""
    if kind == "attention" and (shape := pattern.traits.get("operand 0 shape")):
        count = len(shape) + 2
        loops = attention_loops(pattern, count)
        operands = ["batch m k1", "batch k2 k1", "batch k2 n", "", "batch m n"]
    elif kind == "contraction":
        loops, count = {}, 0
        for name in ("batch", "m", "n", "k"):
            rank = len(pattern.traits.get(name, () if name == "batch" else (None,)))
            loops[name], count = tuple(range(count, count + rank)), count + rank
        operands = ["batch m k", "batch k n", "batch m n"]
    else:
        return []
    indices = [[loop for name in operand.split() for loop in loops[name]] for operand in operands]
    return [ir.AffineMap.get(count, 0, list(map(ir.AffineDimExpr.get, found))) for found in indices]


def _loop_sizes(pattern: Pattern, maps: list[Any], groups: dict[str, tuple[int, ...]]) -> list[int]:
    groups = {name: group for name, group in groups.items() if name not in ("strides", "dilations")}
    fixed = loop_sizes(maps, pattern.traits)
    for name, group in groups.items():
        for loop, size in zip(group, pattern.traits.get(name, ()), strict=False):
            if isinstance(size, int) and size > 0:
                fixed[loop] = size
    names = {loop: name for name, group in groups.items() for loop in group}
    return [
        fixed.get(loop) or _open_size(pattern, maps, loop, names.get(loop)) for loop in range(maps[0].n_dims)
    ]


def _open_size(pattern: Pattern, maps: list[Any], loop: int, group: str | None) -> int:
    """Choose a size that the matcher allows and that the config's tiles divide."""
    workgroup, reduction = root_sizes(pattern, "workgroup"), root_sizes(pattern, "reduction")
    tile = workgroup[loop] if loop < len(workgroup) else 0
    if len(reduction) == maps[0].n_dims and reduction[loop]:
        # TileAndFuse counts a reduction's tile in instructions, which are up to 32 deep.
        in_instructions = "pipeline<TileAndFuse>" in str(pattern.annotations.get("compilation_info"))
        tile = reduction[loop] * (32 if in_instructions and group != "filter" else 1)
    least, most = 2 if tile == 1 else _OPEN_SIZES.get(group or "", _USUAL_OPEN_SIZE), None
    step = 1
    for operand, affine_map in enumerate(maps):
        for dimension in (d for d, index in enumerate(loops_of(affine_map)) if index == loop):
            step = math.lcm(step, pattern.multiples.get((operand, dimension), 1))
            low, high = pattern.bounds.get((operand, dimension), (None, None))
            least, most = max(least, low or 0), high or most
    whole = math.lcm(step, tile or 1)
    size = -(-least // whole) * whole
    return size if most is None or size <= most else most // step * step


def _tensor(pattern: Pattern, index: int, affine_map: Any, sizes: list[int], element: str) -> str:
    if not len(affine_map.results) and f"operand {index} shape" not in pattern.traits:
        return element
    given = pattern.traits.get(f"operand {index} shape") or [None] * len(affine_map.results)
    shape = []
    for size, expression in zip(given, affine_map.results, strict=False):
        terms = re.findall(r"d(\d+)(?: \* (\d+))?", str(expression))
        shape.append(size or 1 + sum((sizes[int(loop)] - 1) * int(factor or 1) for loop, factor in terms))
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def _linalg_op(pattern: Pattern, maps: list[Any], types: list[str], spelt: str, operands: str) -> str:
    if pattern.traits.get("op") in ("linalg.matmul", "linalg.batch_matmul"):
        return f"{pattern.traits['op']} {spelt} {operands}"
    kept = loops_of(maps[-1])
    iterators = ", ".join('"parallel"' if loop in kept else '"reduction"' for loop in range(maps[0].n_dims))
    if pattern.example is not None and pattern.example.name == "linalg.generic":
        printed = pattern.example.get_asm(use_local_scope=True)
        body = printed[printed.index("^bb0") : printed.rindex("}")]
    else:
        body = _multiply_add(*types)
    return f"linalg.generic {{{spelt}, iterator_types = [{iterators}]}} {operands} {{\n{body}}}"


def _multiply_add(lhs: str, rhs: str, out: str) -> str:
    widen, letter = ("extsi", "i") if out.startswith("i") else ("extf", "f")
    lines, factors = [f"^bb0(%lhs: {lhs}, %rhs: {rhs}, %sum: {out}):"], []
    for name, element in (("%lhs", lhs), ("%rhs", rhs)):
        factors.append(name if element == out else f"{name}_wide")
        lines += [f"{name}_wide = arith.{widen} {name} : {element} to {out}"] * (element != out)
    lines.append(f"%product = arith.mul{letter} {', '.join(factors)} : {out}")
    lines.append(f"%total = arith.add{letter} %sum, %product : {out}")
    return "\n".join([*lines, f"linalg.yield %total : {out}\n"])
