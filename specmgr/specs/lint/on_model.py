"""Find the rules that do nothing on a model, and the dispatches in which rules match two ops."""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.core.ops import Kind, Op
from specmgr.core.records import IREE, TRITON
from specmgr.iree.ir.executables import dispatch_functions
from specmgr.iree.ir.mlir import file_position, symbol_name
from specmgr.iree.ir.ops import compute_ops, describe
from specmgr.iree.release import CONFIG_ANNOTATIONS
from specmgr.specs import guard
from specmgr.specs.apply import Choice
from specmgr.specs.describe import describe_matcher, kind_of
from specmgr.specs.lint.config_faults import Fault
from specmgr.specs.lint.static import Analyses, finding, shadowed_by
from specmgr.specs.matcher import Matcher, OpSignature
from specmgr.specs.preprocessing import RuleEffect
from specmgr.specs.spec import Finding, Rule, Spec

_NO_OP_NEAR = (sys.maxsize,)


@dataclass(frozen=True)
class UnmatchedFinding(Finding):
    """A rule matches nothing in one model. With several models, the finding with the least `distance` is shown."""

    nearest: str = ""
    """The end of the message, which names the nearest dispatch."""
    distance: tuple[int, ...] = _NO_OP_NEAR
    """In how many ways the nearest op differs, and whether the user configured it."""


@dataclass
class ModelMatches:
    """What the rules did on a model, and what each would have matched alone."""

    module: Any
    specs: Sequence[Spec]
    analyses: Analyses
    outcome: list[tuple[Choice, Rule | None]]
    matches: dict[Rule, list[tuple[Any, Any]]]

    def __post_init__(self) -> None:
        self._spec_of = {rule: spec for spec in self.specs for rule in spec.rules}
        self._chosen = {choice.dispatch: (choice, rule) for choice, rule in self.outcome}
        ops = ((symbol_name(f), op) for f in dispatch_functions(self.module) for op in compute_ops(f))
        self._ops = [(name, describe(op)) for name, op in ops if op.name != "linalg.fill"]

    @functools.cached_property
    def _kinds(self) -> list[tuple[Kind, Kind]]:
        """Each op's kind, and the kind that it seems to have in a matcher for its whole dispatch."""
        with self.module.context:
            return [(op.kind, kind_of(OpSignature.of(op))) for _, op in self._ops]

    def findings(self, known: Sequence[Finding]) -> list[Finding]:
        told = {(found.file, found.line) for found in known if found.code == "shadowed"}
        applied = {rule for _, rule in self.outcome}
        findings = list(self._double_matches())
        for rule, spec in self._spec_of.items():
            if rule in applied or (spec.file, rule.matcher.line) in told:
                continue
            outcomes = [self._chosen[symbol_name(function)] for function, _ in self.matches[rule]]
            if not outcomes:
                if rule.action is not None or rule.annotations & CONFIG_ANNOTATIONS:
                    findings.append(self._unmatched(spec, rule))
            elif winner := next((other for _, other in outcomes if other in self._spec_of), None):
                # A kernel that repairs a default is followed by a config that does, in case the model changes.
                is_fallback = rule.note.repair and winner.note.repair and winner.note.generator != IREE
                if rule.configures_its_op and not is_fallback:
                    what = "the dispatches that it matches in this model"
                    findings.append(shadowed_by(spec, rule, self._spec_of[winner], winner, what))
            elif all(choice.chosen_by == "user" for choice, _ in outcomes):
                dispatch = outcomes[0][0].dispatch
                message = f"@{rule.name} never applies: the model sets its own config on {dispatch}"
                findings.append(finding(spec, rule, "shadowed", ("warning", message)))
        return findings

    def _unmatched(self, spec: Spec, rule: Rule) -> Finding:
        """Report a rule that matches nothing, with the op that comes nearest to matching."""
        analysis = self.analyses[rule]
        with self.module.context:
            kind = describe_matcher(analysis.matcher)[0] if analysis else "other"
        alike = [
            pair for pair, kinds in zip(self._ops, self._kinds, strict=True) if kind in ("other", *kinds)
        ]
        if not alike:
            return _no_match(spec, rule, f", which has no {kind} op as a spec sees it" if self._ops else "")
        bare = [pair for pair in alike if self._chosen[pair[0]][0].chosen_by == "heuristics"]
        # The op that a repair was written for may have changed only in its sizes, and then be as wrong as before.
        needed = rule.note.repair and bool(bare)
        if analysis is None:
            return _no_match(spec, rule, needed=needed)
        matcher = analysis.matcher

        def distance(candidate: tuple[str, Op]) -> tuple[int, bool]:
            name, op = candidate
            return len(_differences(matcher, op)), self._chosen[name][0].chosen_by == "user"

        name, op = nearest = min(bare if needed else alike, key=distance)
        _, by_user = least = distance(nearest)
        if differences := _differences(matcher, op):
            reason = f"where {'; '.join(differences[:3])}"
        elif by_user:
            reason = "which has the user's own config"
        elif rule.note.generator == TRITON:
            reason = "but a kernel applies only to the very function and target that it was written for"
        else:
            reason = "which fails a check other than those on names, types, maps and sizes"
        return _no_match(spec, rule, f"; nearest is {name}, {reason}", least, needed)

    def _double_matches(self) -> Iterator[Finding]:
        first_rule: dict[str, dict[Any, Rule]] = defaultdict(dict)
        for rule, pairs in self.matches.items():
            if "compilation_info" in rule.annotations:
                for function, op in pairs:
                    first_rule[symbol_name(function)].setdefault(op, rule)
        for dispatch, rules in first_rule.items():
            if len(rules) > 1:
                (op, rule), (other_op, other) = list(rules.items())[:2]
                places = [f"{o.name} at line {file_position(o.location)[1]}" for o in (op, other_op)]
                both = f"@{rule.name} on {places[0]} and @{other.name} on {places[1]}"
                message = f"two matches in {dispatch}: {both}"
                fault: Fault = ("error", f"{message}; IREE refuses two configs in one dispatch")
                if all(map(guard.guards_dispatch, rules.values())):
                    fault = ("warning", f"{message}; the op that comes first wins")
                yield finding(self._spec_of[other], other, "double-match", fault)


def preprocessing_findings(specs: Sequence[Spec], effects: Mapping[Rule, RuleEffect]) -> Iterator[Finding]:
    """Find the rules of split specs and range specs that change nothing."""
    for spec, rule in ((one, rule) for one in specs for rule in one.rules if rule.action):
        if (effect := effects.get(rule)) and not effect.dispatches:
            message = (
                f"@{rule.name} matches, but IREE splits nothing: an option such as the propagation of "
                "transposes rebuilds the op without its split sizes"
            )
            if effect.matched:
                yield finding(spec, rule, "no-match", ("warning", message))
            else:
                yield _no_match(spec, rule)


def _differences(matcher: Matcher, op: Op) -> list[str]:
    """Say how an op differs from what a matcher asks for. One for a whole dispatch is compared by its likest op."""
    if not matcher.dispatch:
        return matcher.differences(op)
    own, (ops, root) = OpSignature.of(op), (matcher.dispatch.ops, matcher.dispatch.root)

    def from_op(wanted: OpSignature) -> list[str]:
        found = [f"op is {own.name}, not {wanted.name}"] if own.name != wanted.name else []
        for index, (given, kind) in enumerate(
            itertools.zip_longest(own.types, wanted.types, fillvalue="absent")
        ):
            found += [f"operand {index} is {given}, not {kind}"] if given != kind else []
        found += ["its maps or attributes differ"] if own.attributes != wanted.attributes else []
        return found + (["its body differs"] if own.body != wanted.body else [])

    return min(map(from_op, ops if root is None else [ops[root]]), key=len) + matcher.differences(op)


def _no_match(
    spec: Spec, rule: Rule, nearest: str = "", distance: tuple[int, ...] = _NO_OP_NEAR, needed: bool = False
) -> Finding:
    if needed:
        nearest += ". The rule is a repair, so IREE's own config may be WRONG here; tune the model again"
    message = f"@{rule.name} matches nothing in the model{nearest}"
    plain = finding(spec, rule, "no-match", ("error" if needed else "warning", message))
    return UnmatchedFinding(**vars(plain), nearest=nearest, distance=distance)
