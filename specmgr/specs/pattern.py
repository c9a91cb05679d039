"""What a matcher asks of an op, and what an op offers, in the same terms so that they can be compared."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg

from specmgr.specs.guard import OP_GUARD
from specmgr.specs.spec import Rule, Symbol

DYNAMIC = -(2**63)

Sizes = tuple[int | None, ...]
"""None stands for any size."""
Traits = dict[str, str | Sizes]
"""Such as `op`, `kind`, `indexing maps`, `operand 0 type`, `operand 0 shape` and `m`."""

DIMENSIONS = {
    "contraction": ("batch", "m", "n", "k"),
    "convolution": (
        *("batch", "output image", "output channel", "filter", "input channel", "depth"),
        *("strides", "dilations"),
    ),
    "attention": ("batch", "m", "n", "k1", "k2"),
    "online_attention": ("batch", "m", "n", "k1", "k2"),
}
TYPE_OPERANDS = {
    "contraction": {"lhs": 0, "rhs": 1, "output": 2},
    "convolution": {"lhs": 0, "rhs": 1, "output": 2},
    "attention": {"query": 0, "key": 1, "value": 2, "output": 4},
    "online_attention": {"query": 0, "key": 1, "value": 2, "scale": 3, "output": 4, "max": 5, "sum": 6},
}
_MAX_OPS_FOLLOWED = 10_000
_PROPAGATE = 1


@dataclass(frozen=True)
class Term:
    """A handle or parameter, named by how it derives from the matched op, which is `op`."""

    name: str
    constant: Any = None


@dataclass
class Pattern:
    traits: Traits = field(default_factory=dict)
    multiples: dict[tuple[int, int], int] = field(default_factory=dict)
    """What the size of (operand, dimension) must be a multiple of."""
    bounds: dict[tuple[int, int], tuple[int | None, int | None]] = field(default_factory=dict)
    others: set[str] = field(default_factory=set)
    """The conditions that are none of the above. Equal strings mean equal conditions."""
    example: Any = None
    """The op at the root of the matcher's DAG, if it has one."""
    yields: list[Term] = field(default_factory=list)
    annotations: dict[str, Any] = field(default_factory=dict)
    """The constants that the action puts on the matched op."""

    def conditions(self) -> frozenset[object]:
        """Return a set that holds those of any pattern that matches all that this one does."""
        atoms: set[object] = {*self.others, *self.multiples.items(), *self.bounds.items()}
        for name, value in self.traits.items():
            if isinstance(value, str):
                atoms.add((name, value))
            else:
                atoms.add((name, len(value)))
                atoms.update((name, index, size) for index, size in enumerate(value) if size is not None)
        return frozenset(atoms)

    def differences(self, traits: Traits) -> list[str]:
        """Say where an op with these traits falls short."""
        found = [
            f"{name} is {_shown(traits.get(name))}, not {_shown(wanted)}"
            for name, wanted in self.traits.items()
            if not _fits(wanted, traits.get(name))
        ]
        for (operand, dimension), size in self._sizes(traits):
            place = f"dimension {dimension} of operand {operand} is {size}"
            if size % self.multiples.get((operand, dimension), 1):
                found.append(f"{place}, not a multiple of {self.multiples[operand, dimension]}")
            low, high = self.bounds.get((operand, dimension), (None, None))
            if not (low or 0) <= size <= (high or size):
                found.append(f"{place}, outside {low or 0} to {high or 'any size'}")
        return found

    def _sizes(self, traits: Traits) -> Iterator[tuple[tuple[int, int], int]]:
        for operand, dimension in sorted({*self.multiples, *self.bounds}):
            for size in traits.get(f"operand {operand} shape", ())[dimension : dimension + 1]:
                if isinstance(size, int) and size != DYNAMIC:
                    yield (operand, dimension), size


def pattern_of(rule: Rule) -> Pattern | None:
    """Read a rule, with the sequences that it includes. An entry point that stays whole has no pattern."""
    if rule.action is None:
        return None
    reader = _Reader()
    yielded = reader.pattern.yields = reader.follow(rule.matcher, [Term("op")])
    action = _Reader()
    action.follow(rule.action, yielded)
    reader.pattern.annotations = action.pattern.annotations
    return reader.pattern


def traits_of(op: Any) -> Traits:
    op = op.operation
    traits: Traits = {"op": op.name}
    for index, operand in enumerate(op.operands):
        traits |= _type_traits(index, operand.type)
    maps = (
        op.attributes["indexing_maps"] if "indexing_maps" in op.attributes else linalg.get_indexing_maps(op)
    )
    if maps is None:
        return traits
    traits["indexing maps"] = str(maps)
    if op.name == "linalg.generic":
        traits["iterator types"] = ", ".join(re.findall(r"<(\w+)>", str(op.attributes["iterator_types"])))
        traits["body"] = _body(op.regions[0].blocks[0])
    affine_maps = [attribute.value for attribute in maps]
    if op.name in ("iree_linalg_ext.attention", "iree_linalg_ext.online_attention"):
        kind = op.name.partition(".")[2]
        output = affine_maps[-1 if kind == "attention" else -3]
        loops = loop_groups(kind, [*affine_maps[:3], output])
    elif op.name.startswith("linalg.") and linalg.isa_contraction_op(op):
        kind, loops = "contraction", loop_groups("contraction", affine_maps)
    elif op.name.startswith("linalg.") and linalg.isa_convolution_op(op):
        kind, loops = "convolution", loop_groups("convolution", affine_maps)
    else:
        return traits
    sizes = loop_sizes(affine_maps, traits)
    traits["kind"] = kind
    for name, group in loops.items():
        traits[name] = group if name in ("strides", "dilations") else tuple(map(sizes.get, group))
    return traits


def loop_groups(kind: str, maps: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """Say which loops make up each of a kind's `DIMENSIONS`. Strides and dilations are values, not loops."""
    if kind == "contraction":
        found = linalg.infer_contraction_dimensions_from_maps(list(maps))
        fields = DIMENSIONS[kind]
    elif kind == "convolution":
        found = linalg.infer_convolution_dimensions_from_maps(list(maps))
        fields = tuple(name.replace(" ", "_").replace("filter", "filter_loop") for name in DIMENSIONS[kind])
    else:
        found = iree_codegen.get_attention_op_detail(*maps[:3], maps[3 if len(maps) == 4 else 4])
        fields = tuple(f"{name}_dims" for name in DIMENSIONS[kind])
    if found is None:
        return {}
    return {
        name: tuple(map(int, getattr(found, f))) for name, f in zip(DIMENSIONS[kind], fields, strict=True)
    }


def loops_of(affine_map: Any) -> list[int | None]:
    """Return the loop that indexes each dimension of an operand, or None where it takes arithmetic."""
    return [int(text[1:]) if re.fullmatch(r"d\d+", text) else None for text in map(str, affine_map.results)]


def loop_sizes(maps: Sequence[Any], traits: Traits) -> dict[int, int]:
    """Return the sizes of the loops that the operands' shapes fix."""
    sizes: dict[int, int] = {}
    for index, affine_map in enumerate(maps):
        for loop, size in zip(loops_of(affine_map), traits.get(f"operand {index} shape", ()), strict=False):
            if loop is not None and isinstance(size, int) and sizes.get(loop, DYNAMIC) == DYNAMIC:
                sizes[loop] = size
    return sizes


def maps_of(traits: Traits) -> list[Any]:
    """Parse the indexing maps, if there are any, in the current MLIR context."""
    return [attribute.value for attribute in ir.Attribute.parse(str(traits.get("indexing maps", "[]")))]


class _Reader:
    def __init__(self) -> None:
        self.pattern = Pattern()
        self._ops_left = _MAX_OPS_FOLLOWED

    def follow(self, sequence: Symbol, arguments: Sequence[Term]) -> list[Term]:
        terms = dict(zip(sequence.body.arguments, arguments, strict=False))
        operands: list[Term] = []
        for view in sequence.body:
            op = view.operation
            self._ops_left -= 1
            operands = [terms.get(operand, Term("unknown")) for operand in op.operands]
            if op.name != "transform.yield":
                results = self._understand(sequence, op, operands)
                results = self._other(sequence, op, operands) if results is None else results
                terms.update(zip(op.results, results, strict=False))
        return operands

    def _understand(self, sequence: Symbol, op: Any, operands: list[Term]) -> list[Term] | None:
        """Record what an op asks for and return its results, or return None if that is beyond traits."""
        name, attributes = op.name.removeprefix("transform.").removeprefix("iree.match."), op.attributes
        subject = operands[0].name if operands else ""
        operand = re.fullmatch(r"operand (\d+)", subject)
        if name == "param.constant":
            return [Term(str(attributes["value"]), attributes["value"])]
        if name == "include":
            callee = sequence.uses[str(attributes["target"])]
            enforced = attributes["failure_propagation_mode"].value == _PROPAGATE
            if re.fullmatch(
                rf"(.*\n){{3}}.*transform\.foreach .*\n.*\n *{OP_GUARD}(.*\n){{3}}}}", callee.text
            ):
                return []
            return self.follow(callee, operands) if enforced and callee.body and self._ops_left > 0 else None
        if name == "dims_equal" and subject.startswith("sizes of "):
            sizes = tuple(None if size == -1 else size for size in attributes["expected_values"])
            self._require({subject.removeprefix("sizes of "): sizes})
            return []
        if operand and name == "cast_compatible_type":
            self._require(_wildcards(_type_traits(int(operand[1]), attributes["target_type"].value)))
            return []
        if operand and name == "dim_is_multiple_of":
            place, multiples = (int(operand[1]), attributes["dim"].value), self.pattern.multiples
            multiples[place] = math.lcm(multiples.get(place, 1), attributes["size"].value)
            return []
        if operand and name == "dim_bounds":
            place = (int(operand[1]), attributes["dim"].value)
            low, high = (
                attributes[n].value if n in attributes else None for n in ("lower_bound", "upper_bound")
            )
            return [] if self.pattern.bounds.setdefault(place, (low, high)) == (low, high) else None
        return self._understand_of_op(name, op, operands) if subject == "op" else None

    def _understand_of_op(self, name: str, op: Any, operands: list[Term]) -> list[Term] | None:
        attributes = op.attributes
        if name == "has_no_lowering_config":
            return []
        if name == "annotate":
            if len(operands) == 2 and operands[1].constant is not None:
                self.pattern.annotations[attributes["name"].value] = operands[1].constant
            return []
        if name == "match.operation_name" and len(attributes["op_names"]) == 1:
            self._require({"op": attributes["op_names"][0].value})
            return []
        if name == "get_operand" and not {"is_inverted", "is_all"} & set(attributes):
            positions = list(attributes["raw_position_list"])
            return [Term(f"operand {positions[0]}")] if len(positions) == 1 and positions[0] >= 0 else None
        if name in DIMENSIONS:
            self._require({"kind": name})
            for role, index in TYPE_OPERANDS[name].items():
                self._require({f"operand {index} type": str(attributes[f"{role}_type"].value)})
            if "indexing_maps" in attributes:
                self._require({"indexing maps": str(attributes["indexing_maps"])})
            return [Term(f"sizes of {dimension}") for dimension in DIMENSIONS[name]]
        if name == "cast_compatible_dag_from_root":
            ops = list(op.regions[0].blocks[0])
            root = self.pattern.example = ops[-2].operation
            if "match.operation_name_only" not in root.attributes:
                self._require(_wildcards(traits_of(root)))
                if len(ops) == 2:
                    return [Term("inputs"), Term("outputs")]
        return None

    def _other(self, sequence: Symbol, op: Any, operands: list[Term]) -> list[Term]:
        parts = [op.name, *(term.name for term in operands), *(str(op.attributes[n]) for n in op.attributes)]
        if len(op.regions):
            parts.append(op.get_asm(use_local_scope=True, assume_verified=True))
        if any("@" in part for part in parts):  # A name means nothing outside its own spec.
            parts.append(str(id(sequence)))
        digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()
        self.pattern.others.add(digest)
        return [Term(f"{digest}#{index}") for index in range(len(op.results))]

    def _require(self, traits: Traits) -> None:
        for name, value in traits.items():
            known = self.pattern.traits.setdefault(name, value)
            if isinstance(known, tuple) and isinstance(value, tuple) and len(known) == len(value):
                merged = tuple(new if old is None else old for old, new in zip(known, value, strict=True))
                known = self.pattern.traits[name] = merged
            if not _fits(value, known):
                self.pattern.others.add(f"{name} = {value}")


def _type_traits(index: int, kind: Any) -> Traits:
    if isinstance(kind, ir.RankedTensorType):
        return {f"operand {index} type": str(kind.element_type), f"operand {index} shape": tuple(kind.shape)}
    return {f"operand {index} type": str(kind)}


def _wildcards(traits: Traits) -> Traits:
    """In a matcher's type, `?` stands for any size."""
    return {
        name: value if isinstance(value, str) else tuple(None if size == DYNAMIC else size for size in value)
        for name, value in traits.items()
    }


def _body(block: Any) -> str:
    numbers = {argument: index for index, argument in enumerate(block.arguments)}
    parts = []
    for op in block:
        options = [str(op.attributes[name]) for name in op.attributes if not name.startswith("specmgr.")]
        operands = [f"%{numbers.get(operand, '')}" for operand in op.operands]
        inputs = ", ".join([*operands, *(option for option in options if not option.endswith("<none>"))])
        parts.append(f"{op.operation.name}({inputs})")
        numbers |= {result: len(numbers) + index for index, result in enumerate(op.results)}
    return " ".join(parts)


def _fits(wanted: str | Sizes, actual: str | Sizes | None) -> bool:
    if isinstance(wanted, str) or not isinstance(actual, tuple):
        return wanted == actual
    return len(wanted) == len(actual) and all(w in (None, a) for w, a in zip(wanted, actual, strict=True))


def _shown(value: str | Sizes | None) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join({None: 'any', DYNAMIC: '?'}.get(size, str(size)) for size in value)}]"
    return "absent" if value is None else re.sub(r"affine_map<\([^)]*\) -> (\(.*?\))>", r"\1", value)
