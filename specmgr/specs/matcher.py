"""The conditions that a rule sets on an op or a whole dispatch, as data that can be printed and compared.

`analysis.py` reads a `Matcher` back from a spec.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from specmgr.core.calls import SizeRange
from specmgr.core.ops import Op
from specmgr.core.records import Dispatch
from specmgr.iree.ir.mlir import ANY_OP, DYNAMIC, attribute, find_ops, ir
from specmgr.iree.ir.ops import ROLES, attribute_list, describe
from specmgr.iree.release import ASSUMPTION, MATCH, ONLINE_ATTENTION

Sizes = tuple[int | None, ...]
"""None stands for any size, and `DYNAMIC` for a dynamic one only."""
Traits = Mapping[str, str | Sizes]
"""Facts about an op, such as `op`, `kind`, `indexing maps`, `operand 0 type`, `operand 0 shape` and `m`."""

TYPE_OPERANDS = {
    "contraction": {"lhs": 0, "rhs": 1, "output": 2},
    "convolution": {"lhs": 0, "rhs": 1, "output": 2},
    "attention": {"query": 0, "key": 1, "value": 2, "output": 4},
    "online_attention": {"query": 0, "key": 1, "value": 2, "scale": 3, "output": 4, "max": 5, "sum": 6},
}
"""For each of IREE's structured matchers, the operands whose element types it takes."""

_STEPS = ("strides", "dilations")
_CONVOLUTION_WORDS = {role: ROLES["convolution"][role] for role in ("image", "n", "channel", "group")}
_ANY_VALUE, _SIZES = "!transform.any_value", "!transform.param<i64>"
_SIGNATURE = f"({ANY_OP}) -> {ANY_OP}"
_GET_FUNCTION = f'%function = transform.get_parent_op %op <op_name = "func.func"> : {_SIGNATURE}'


@dataclass(frozen=True)
class OpSignature:
    """Identifies one compute op. A fill is known by its name alone."""

    name: str
    attributes: str = ""
    types: tuple[str, ...] = ()
    inner_ops: int = 0
    body: tuple[str, ...] = ()
    """The names of the ops inside it, without the terminator."""
    counts_operands: bool = field(default=False, compare=False)
    """Whether the number of its operands is tested. Indexing maps, where an op has them, already imply that."""

    @classmethod
    def of(cls, op: Op) -> "OpSignature":
        if op.name == "linalg.fill":
            return cls(op.name)
        counts = op.name.startswith("iree_linalg_ext.") and op.kind != "attention"
        types = tuple(one.type for one in op.operands)
        return cls(op.name, op.attributes, types, len(op.body), op.body[:-1], counts)


@dataclass(frozen=True)
class DispatchSignature:
    """The condition that a dispatch consists of exactly these compute ops.

    An elementwise op or a reduction alone is too common to match: the same one is the epilogue of some matmul.
    IREE's DAG matcher is of no use here, since it never matches a body that uses an outer constant.
    """

    ops: tuple[OpSignature, ...]
    root: int | None
    """The index of the op that is matched, or None for the function's `return`. A rule that runs passes waits for
    the `return`, since they must not erase an op that the spec has yet to visit."""

    @classmethod
    def of(cls, dispatch: Dispatch) -> "DispatchSignature":
        ops = map(OpSignature.of, dispatch.rewrite.before if dispatch.rewrite else dispatch.ops)
        return cls(tuple(ops), None if dispatch.rewrite else dispatch.root)

    @classmethod
    def guess(cls, sequence: Any) -> "DispatchSignature | None":
        """Return the signature whose `checks` a sequence seems to hold. The caller confirms that it does."""
        splits, merges = (find_ops(sequence, f"transform.{op}") for op in ("split_handle", "merge_handles"))
        with contextlib.suppress(LookupError, ValueError):
            handles = list(splits[0].results)
            root = handles.index(merges[0].operands[1]) if merges else None
            return cls(tuple(map(_read_op, handles)), root)
        return None

    def checks(self) -> list[str]:
        """Print the ops that test the dispatch of `%op`, and bind its compute ops to `%op0`, `%op1` and so on."""
        handles = [f"%op{index}" for index in range(len(self.ops))]
        lines = [
            _GET_FUNCTION,
            f"%ops = transform.structured.match interface{{TilingInterface}} in %function : {_SIGNATURE}",
            _split("%ops", ", ".join(handles), len(handles)),
        ]
        if self.root is None:
            lines.insert(0, _named("%op", "func.return"))
        else:
            lines.append(f"%root = transform.merge_handles deduplicate %op, %op{self.root} : {ANY_OP}")
            lines.append(_split("%root", "%is_root", 1))
        for handle, op in zip(handles, self.ops, strict=True):
            if not op.types:
                lines.append(_named(handle, op.name))
                continue
            if op.counts_operands:  # A filter with the wrong number of types fails the whole compilation.
                lines += _operand_count_checks(handle, len(op.types))
            lines += [
                f'{handle}_same = transform.structured.match ops{{["{op.name}"]}}',
                *([f"  attributes {{{op.attributes}}}"] if op.attributes else []),
                f"  filter_operand_types = [{', '.join(op.types)}] in {handle} : {_SIGNATURE}",
                _split(f"{handle}_same", f"{handle}_found", 1),
                f"{handle}_inside = transform.structured.match in {handle} : {_SIGNATURE}",
                _split(f"{handle}_inside", f"{handle}_body:{op.inner_ops + 1}", op.inner_ops + 1),
                *(_named(f"{handle}_body#{index}", name) for index, name in enumerate(op.body)),
            ]
        return lines


def _split(handle: str, results: str, count: int) -> str:
    """Print an op that fails, silenceably, unless the handle holds exactly `count` ops."""
    types = f"({ANY_OP}) -> ({', '.join([ANY_OP] * count)})"
    return f"{results} = transform.split_handle {handle} pass_through_empty_handle = false : {types}"


def _operand_count_checks(handle: str, count: int) -> list[str]:
    return [
        f"{handle}_operands = transform.get_operand {handle}[all] : ({ANY_OP}) -> {_ANY_VALUE}",
        f"{handle}_count = transform.num_associations {handle}_operands : ({_ANY_VALUE}) -> {_SIZES}",
        f"{handle}_wanted = transform.param.constant {count} : i64 -> {_SIZES}",
        f"transform.match.param.cmpi eq {handle}_count, {handle}_wanted : {_SIZES}",
    ]


def _named(value: str, name: str, handle: str = ANY_OP) -> str:
    return f'transform.match.operation_name {value} ["{name}"] : {handle}'


def _read_op(handle: Any) -> OpSignature:
    if not (matches := _users(handle, "structured.match")):
        return OpSignature(_read_name(handle))
    same, inside = sorted(matches, key=lambda op: "ops" not in op.attributes)
    [split] = _users(inside.result, "split_handle")
    return OpSignature(
        same.attributes["ops"][0].value,
        attribute_list((entry.name, entry.attr) for entry in attribute(same, "op_attrs") or ()),
        tuple(map(str, same.attributes["filter_operand_types"])),
        len(split.results) - 1,
        tuple(map(_read_name, list(split.results)[:-2])),
        counts_operands=bool(_users(handle, "get_operand")),
    )


def _read_name(handle: Any) -> str:
    return str(_users(handle, "match.operation_name")[0].attributes["op_names"][0].value)


def _users(handle: Any, name: str) -> list[Any]:
    return [use.owner.operation for use in handle.uses if use.owner.operation.name == f"transform.{name}"]


@dataclass(frozen=True)
class Matcher:
    """An op matches if it meets all of these conditions."""

    traits: Traits = field(default_factory=dict)
    ranges: Mapping[tuple[int, int], SizeRange] = field(default_factory=dict)
    """By operand and dimension."""
    dispatch: DispatchSignature | None = None
    """What the whole dispatch around the op must be."""
    others: frozenset[str] = frozenset()
    """The conditions that specmgr cannot read. Equal strings mean equal conditions."""
    assumptions: tuple[str, ...] = ()
    """What the op's function must assume of its sizes, as attributes. Once printed, they are read as `others`."""

    def __hash__(self) -> int:
        return hash(self.conditions)

    @classmethod
    def for_op(cls, op: Op) -> "Matcher | None":
        """Match an op of these types, maps and sizes wherever it stands, if IREE has a matcher for it."""
        traits = traits_of(op)
        masked = op.kind == "attention" and len(op.operands) != len(TYPE_OPERANDS["online_attention"])
        usable = "kind" in traits and op.form == "plain" and not masked
        return cls(structured_traits(traits)) if usable else None

    @property
    def kind(self) -> str | None:
        """The kind of op that it asks for, as in `Op.kind`."""
        online = self.traits.get("op") == ONLINE_ATTENTION
        return "attention" if online else str(self.traits.get("kind", "")).removeprefix("online_") or None

    @property
    def shaped_operands(self) -> list[int]:
        """The operands whose shapes it tests."""
        found = (re.fullmatch(r"operand (\d+) shape", name) for name in self.traits)
        return sorted(int(match[1]) for match in found if match)

    @functools.cached_property
    def conditions(self) -> frozenset[object]:
        """All of its conditions but the ranges, each of which is either met exactly or not at all."""
        found: set[object] = {*self.others, *self.assumptions, *filter(None, [self.dispatch])}
        for name, value in self.traits.items():
            if isinstance(value, str):
                found.add((name, value))
            else:
                found.add((name, len(value)))
                found.update((name, index, size) for index, size in enumerate(value) if size is not None)
        return frozenset(found)

    def covers(self, other: "Matcher") -> bool:
        """Whether it is sure to match every op that `other` does."""
        pairs = ((own, other.ranges.get(place, SizeRange())) for place, own in self.ranges.items())
        return self.conditions <= other.conditions and all(own & theirs == theirs for own, theirs in pairs)

    def differences(self, op: Op) -> list[str]:
        """Say which of the traits and ranges an op does not meet."""
        traits, words = traits_of(op), _CONVOLUTION_WORDS if self.traits.get("kind") == "convolution" else {}
        found = [
            f"{words.get(name, name).replace('_', ' ')} is {_shown(traits.get(name))}, not {_shown(wanted)}"
            for name, wanted in self.traits.items()
            if not fits(wanted, traits.get(name))
        ]
        for (operand, dimension), allowed in sorted(self.ranges.items()):
            shape = traits.get(f"operand {operand} shape", ())
            size = shape[dimension] if 0 <= dimension < len(shape) else None
            if isinstance(size, int) and size != DYNAMIC:
                place = f"dimension {dimension} of operand {operand} is {size}"
                if size % allowed.multiple:
                    found.append(f"{place}, not a multiple of {allowed.multiple}")
                if not allowed.low <= size <= (allowed.high or size):
                    found.append(f"{place}, outside {allowed.low} to {allowed.high or 'any size'}")
        return found

    def checks(self, value: str = "%op", handle: str = ANY_OP, taken: str = "") -> list[str]:
        """Print the transform ops that succeed only if `value` matches. They define no name that is in `taken`."""
        assert not self.others and "body" not in self.traits, "these conditions can only be read"
        traits, lines = self.traits, self.dispatch.checks() if self.dispatch else []
        if "op" in traits:
            lines.append(_named(value, str(traits["op"]), handle))
        if "kind" in traits:
            lines += _structured_checks(traits, value, handle, taken)
        return lines if self.dispatch else lines + self.operand_checks(value, handle)

    def operand_checks(self, value: str = "%op", handle: str = ANY_OP) -> list[str]:
        """Print the tests of shapes and ranges. With a `dispatch`, `checks` leaves these to its caller."""
        lines = []
        for index in sorted({*self.shaped_operands, *(operand for operand, _ in self.ranges)}):
            operand = f"transform.get_operand {value}[{index}] : ({handle}) -> {_ANY_VALUE}"
            lines.append(f"%operand{index} = {operand}")
            lines += (f"{MATCH}{check} : {_ANY_VALUE}" for check in self._operand_checks(index))
        return lines

    def assumption_checks(self) -> list[str]:
        """Print the tests of `assumptions`, which have to stand in a sequence that the matcher includes."""
        lines = [_GET_FUNCTION]
        for i, value in enumerate(self.assumptions):
            lines += [
                f'%same{i} = transform.structured.match ops{{["{ASSUMPTION}"]}}',
                f"  attributes {{assumptions = {value}}} in %function : {_SIGNATURE}",
                f"%found{i} = transform.split_handle %same{i} pass_through_empty_handle = false : {_SIGNATURE}",
            ]
        return lines

    def _operand_checks(self, index: int) -> Iterator[str]:
        if (shape := self.traits.get(f"operand {index} shape")) is not None:
            sizes = "".join(f"{size or '?'}x" for size in shape)
            yield f"cast_compatible_type %operand{index} = tensor<{sizes}{self.traits[f'operand {index} type']}>"
        for dimension, allowed in ((d, allowed) for (o, d), allowed in self.ranges.items() if o == index):
            if allowed.multiple > 1:
                yield f"dim_is_multiple_of %operand{index}[{dimension}], {allowed.multiple}"
            if allowed.low or allowed.high is not None:
                low = f"umin = {allowed.low}" if allowed.low else "none"
                high = "none" if allowed.high is None else f"umax = {allowed.high}"
                yield f"dim_bounds %operand{index}[{dimension}], {low}, {high}"


def traits_of(op: Op) -> dict[str, str | Sizes]:
    """List what a matcher could ask of an op."""
    traits: dict[str, str | Sizes] = {"op": op.name}
    for index, operand in enumerate(op.operands):
        traits[f"operand {index} type"] = operand.type if operand.shape is None else operand.element
        if operand.shape is not None:
            traits[f"operand {index} shape"] = tuple(DYNAMIC if n is None else n for n in operand.shape)
    if op.maps and (op.name.startswith("linalg.") or op.kind == "attention"):
        traits["indexing maps"] = op.maps
    if op.computation:
        kinds = ("reduction" if loop in op.reductions else "parallel" for loop in range(len(op.sizes)))
        traits |= {"iterator types": ", ".join(kinds), "body": op.computation}
    if op.kind in ROLES and (op.form == "plain" or op.name.endswith("mmt4d")):
        traits["kind"] = op.name.partition(".")[2] if op.kind == "attention" else op.kind
        for role, loops in op.roles.items():
            traits[role] = tuple(DYNAMIC if op.dynamic[loop] else op.sizes[loop] for loop in loops)
    return traits | dict(op.steps)


def structured_traits(traits: Traits) -> Traits:
    """Keep the traits that IREE's matcher for the op's kind can test. The maps imply strides and dilations."""
    kind = str(traits["kind"])
    types = (f"operand {index} type" for index in TYPE_OPERANDS[kind].values())
    roles = (role for role in results_of(kind) if role not in _STEPS and any(traits.get(role, ())))
    return {name: traits[name] for name in ("kind", *types, "indexing maps", *roles)}


def results_of(kind: str) -> tuple[str, ...]:
    """Name the lists of sizes that IREE's matcher for a kind of op returns."""
    return (*ROLES[kind.removeprefix("online_")], *(_STEPS if kind == "convolution" else ()))


def example_traits(op: Any) -> Traits:
    """List what an op in a DAG matcher asks for. A dynamic size there stands for any size."""
    return {
        name: value if isinstance(value, str) else tuple(None if size == DYNAMIC else size for size in value)
        for name, value in traits_of(describe(op)).items()
    }


def maps_of(traits: Traits) -> list[Any]:
    """Parse the indexing maps, if there are any, in the current MLIR context."""
    return [attribute.value for attribute in ir.Attribute.parse(str(traits.get("indexing maps", "[]")))]


def fits(wanted: str | Sizes, actual: str | Sizes | None) -> bool:
    if isinstance(wanted, str) or not isinstance(actual, tuple):
        return wanted == actual
    return len(wanted) == len(actual) and all(w in (None, a) for w, a in zip(wanted, actual, strict=True))


def _shown(value: str | Sizes | None) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join({None: 'any', DYNAMIC: '?'}.get(size, str(size)) for size in value)}]"
    return "absent" if value is None else re.sub(r"affine_map<\([^)]*\) -> (\(.*?\))>", r"\1", value)


def _structured_checks(traits: Traits, value: str, handle: str, taken: str) -> Iterator[str]:
    kind = str(traits["kind"])
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(1)))
    suffix = next(s for s in suffixes if not re.search(rf"_dims{s}\b", taken))
    results = {role: f"%{role}_dims{suffix}" for role in results_of(kind)}
    types = (f"{name}_type = {traits[f'operand {i} type']}" for name, i in TYPE_OPERANDS[kind].items())
    arguments = ", ".join(types)
    if maps := str(traits.get("indexing maps", "")):
        arguments += ",\n  indexing_maps = " + re.sub(r"(?<=[\[,]) ?(?=affine_map)", "\n    ", maps)
    yield f"{', '.join(results.values())} = {MATCH}{kind} {value},\n  {arguments} : {handle} -> {_SIZES}"
    for role in (role for role in results if role in traits):
        sizes = [-1 if size is None else size for size in traits[role]]
        yield f"{MATCH}dims_equal {results[role]}, {sizes} : {_SIZES}"
