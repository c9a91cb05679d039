"""Read a parsed rule back into a `Matcher` and the constants that it attaches."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specmgr.core.calls import SizeRange
from specmgr.iree.configs import CompilationInfo, read_config
from specmgr.iree.ir import mlir
from specmgr.iree.ir.mlir import ANY_OP, ir, top_level_ops
from specmgr.iree.release import DAG_MATCH, MATCH, OP_GUARD
from specmgr.specs import guard
from specmgr.specs.matcher import (
    TYPE_OPERANDS,
    DispatchSignature,
    Matcher,
    Traits,
    example_traits,
    fits,
    results_of,
)
from specmgr.specs.spec import Rule, Symbol
from specmgr.specs.write import sequence

_MAX_OPS_FOLLOWED = 10_000


@dataclass(frozen=True)
class Term:
    """A handle or parameter, named by how it derives from the matched op, which is `op`."""

    name: str
    constant: Any = None
    operand: int | None = None
    """Its position, if it is an operand of the matched op."""
    role: str | None = None
    """The role, such as `m`, if it is the sizes of the matched op's loops in that role."""


_MATCHED_OP = Term("op")


@dataclass(frozen=True)
class RuleAnalysis:
    """What a rule matches, and what it does to a match."""

    matcher: Matcher = field(default_factory=Matcher)
    example: Any = None
    """The op at the root of the matcher's DAG, if it has one."""
    yields: Sequence[Term] = ()
    annotations: dict[str, Any] = field(default_factory=dict)
    """The constants that the action puts on the matched op."""

    @property
    def config(self) -> CompilationInfo | None:
        return read_config(self.annotations.get("compilation_info"))

    @property
    def pipeline(self) -> object:
        return config.knobs.get("pipeline") if (config := self.config) else None

    def sizes(self, key: str) -> list[int]:
        """Return one of the tilings in the matched op's own config."""
        return config.lowering.sizes(key) if (config := self.config) else []


def analyze(rule: Rule) -> RuleAnalysis | None:
    """Read a rule, with the sequences that it includes. Return None for an entry point that stays whole."""
    if rule.action is None:
        return None
    matcher, action = _Reader(), _Reader()
    yields = matcher.follow(rule.matcher, [_MATCHED_OP])
    action.follow(rule.action, yields)
    return RuleAnalysis(matcher.matcher, matcher.example, yields, action.annotations)


class _Reader:
    """Steps through a sequence with symbolic values, and collects the conditions that it tests."""

    def __init__(self) -> None:
        self.example: Any = None
        self.annotations: dict[str, Any] = {}
        self._traits: dict[str, Any] = {}
        self._ranges: dict[tuple[int, int], SizeRange] = {}
        self._dispatch: DispatchSignature | None = None
        self._others: set[str] = set()
        self._ops_left = _MAX_OPS_FOLLOWED

    @property
    def matcher(self) -> Matcher:
        return Matcher(self._traits, self._ranges, self._dispatch, frozenset(self._others))

    def follow(self, symbol: Symbol, arguments: Sequence[Term]) -> list[Term]:
        terms = dict(zip(symbol.body.arguments, arguments, strict=False))
        operands: list[Term] = []
        for op in top_level_ops(symbol.op):
            self._ops_left -= 1
            operands = [terms.get(operand, Term("unknown")) for operand in op.operands]
            if op.name != "transform.yield":
                results = self._understand(symbol, op, operands)
                results = self._other(symbol, op, operands) if results is None else results
                terms.update(zip(op.results, results, strict=False))
        return operands

    def _understand(self, symbol: Symbol, op: Any, operands: list[Term]) -> list[Term] | None:
        """Record what an op tests and return its results, or return None if a `Matcher` cannot say that."""
        name, attributes = op.name.removeprefix(MATCH).removeprefix("transform."), op.attributes
        subject = operands[0] if operands else Term("none")
        if name == "param.constant":
            return [Term(str(attributes["value"]), attributes["value"])]
        if name == "include":
            callee = symbol.uses[mlir.path_of(attributes["target"])]
            if guard.is_dispatch_guard(callee):
                return []
            enforced = attributes["failure_propagation_mode"].value == guard.PROPAGATE
            followed = enforced and callee.body and self._ops_left > 0
            return self._include(callee, operands) if followed else None
        if name == "dims_equal" and subject.role:
            sizes = tuple(None if size == -1 else size for size in attributes["expected_values"])
            self._require({subject.role: sizes})
            return []
        if subject.operand is not None:
            return self._understand_of_operand(name, op, subject.operand)
        return self._understand_of_op(name, op, operands) if subject == _MATCHED_OP else None

    def _include(self, callee: Symbol, operands: list[Term]) -> list[Term]:
        """Follow an included sequence. One that tests just what a `DispatchSignature` would is read as that."""
        if operands == [_MATCHED_OP] and not self._dispatch and (found := DispatchSignature.guess(callee.op)):
            own, printed = _Reader(), _Reader()
            results = own.follow(callee, operands)
            with contextlib.suppress(ir.MLIRError):
                text = sequence("printed", found.checks(), {"%op": ANY_OP})
                op = mlir.parse_sequence(text, callee.op.context)
                printed.follow(Symbol(("printed",), op, 0, ()), operands)
            if own.matcher == printed.matcher:
                self._dispatch = found
                return results
        return self.follow(callee, operands)

    def _understand_of_operand(self, name: str, op: Any, index: int) -> list[Term] | None:
        if name == "cast_compatible_type":
            kind = op.attributes["target_type"].value
            if isinstance(kind, ir.RankedTensorType):
                shape, element = mlir.shape_and_element(kind)
                self._require({f"operand {index} type": element, f"operand {index} shape": shape})
            else:
                self._require({f"operand {index} type": str(kind)})
            return []
        if name not in ("dim_is_multiple_of", "dim_bounds"):
            return None
        keys = {"low": "lower_bound", "high": "upper_bound", "multiple": "size"}
        given = SizeRange(**{part: op.attributes[k].value for part, k in keys.items() if k in op.attributes})
        place = (index, op.attributes["dim"].value)
        self._ranges[place] = given & self._ranges.get(place, given)
        return []

    def _understand_of_op(self, name: str, op: Any, operands: list[Term]) -> list[Term] | None:
        attributes = op.attributes
        if op.name == OP_GUARD:
            return []
        if name == "annotate":
            if len(operands) == 2 and operands[1].constant is not None:
                self.annotations[attributes["name"].value] = operands[1].constant
            return []
        if name == "match.operation_name" and len(attributes["op_names"]) == 1:
            self._require({"op": attributes["op_names"][0].value})
            return []
        if name == "get_operand" and not {"is_inverted", "is_all"} & set(attributes):
            positions = list(attributes["raw_position_list"])
            if len(positions) == 1 and positions[0] >= 0:
                return [Term(f"operand {positions[0]}", operand=positions[0])]
        if name in TYPE_OPERANDS:
            self._require({"kind": name})
            for role, index in TYPE_OPERANDS[name].items():
                self._require({f"operand {index} type": str(attributes[f"{role}_type"].value)})
            if "indexing_maps" in attributes:
                self._require({"indexing maps": str(attributes["indexing_maps"])})
            return [Term(f"sizes of {role}", role=role) for role in results_of(name)]
        if op.name == DAG_MATCH:
            *producers, self.example, _ = top_level_ops(op)
            if "match.operation_name_only" not in self.example.attributes:
                self._require(example_traits(self.example))
                return None if producers else [Term("inputs"), Term("outputs")]
        return None

    def _other(self, symbol: Symbol, op: Any, operands: list[Term]) -> list[Term]:
        """Record a condition that specmgr cannot read, as a hash of the op and its operands."""
        parts = [op.name, *(term.name for term in operands), *(str(op.attributes[n]) for n in op.attributes)]
        if len(op.regions):
            parts.append(mlir.op_text(op))
        # A name means nothing outside its own spec.
        uses = mlir.symbol_uses(mlir.walk(op))
        parts += (symbol.uses[use].content_hash for use in uses if use in symbol.uses)
        digest = hashlib.sha256("\0".join([*parts, str(len(op.results))]).encode()).hexdigest()
        self._others.add(digest)
        return [Term(f"{digest}#{index}") for index in range(len(op.results))]

    def _require(self, traits: Traits) -> None:
        for name, value in traits.items():
            known = self._traits.setdefault(name, value)
            if isinstance(known, tuple) and isinstance(value, tuple) and len(known) == len(value):
                merged = tuple(new if old is None else old for old, new in zip(known, value, strict=True))
                known = self._traits[name] = merged
            if not fits(value, known):
                self._others.add(f"{name} = {value}")
