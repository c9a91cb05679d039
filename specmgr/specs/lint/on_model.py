"""Find the rules that do nothing on a model, and the dispatches in which rules match two ops."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.core.ops import Op
from specmgr.iree.ir.executables import dispatch_functions
from specmgr.iree.ir.mlir import file_position, symbol_name
from specmgr.iree.ir.ops import compute_ops, describe
from specmgr.iree.release import CONFIG_ANNOTATIONS
from specmgr.specs import guard
from specmgr.specs.apply import Choice
from specmgr.specs.lint.config_faults import Fault
from specmgr.specs.lint.static import Analyses, finding, shadowed_by
from specmgr.specs.matcher import traits_of
from specmgr.specs.preprocessing import RuleEffect
from specmgr.specs.spec import Finding, Rule, Spec

_NO_OP_NEAR = (2,)


@dataclass(frozen=True)
class UnmatchedFinding(Finding):
    """A rule matches nothing in one model. With several models, the finding with the least `distance` is shown."""

    nearest: str = ""
    """The end of the message, which names the nearest dispatch."""
    distance: tuple[int, ...] = _NO_OP_NEAR
    """Whether the nearest op is of another kind, in how many ways it differs, and whether the user configured it."""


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
                if rule.configures_its_op:
                    what = "the dispatches that it matches in this model"
                    findings.append(shadowed_by(spec, rule, self._spec_of[winner], winner, what))
            elif all(choice.chosen_by == "user" for choice, _ in outcomes):
                dispatch = outcomes[0][0].dispatch
                message = f"@{rule.name} never applies: the model sets its own config on {dispatch}"
                findings.append(finding(spec, rule, "shadowed", ("warning", message)))
        return findings

    def _unmatched(self, spec: Spec, rule: Rule) -> Finding:
        """Report a rule that matches nothing, with the op that comes nearest to matching."""
        if (analysis := self.analyses[rule]) is None or not self._ops:
            return _no_match(spec, rule)
        kind = analysis.matcher.traits.get("kind")

        def distance(candidate: tuple[str, Op]) -> tuple[bool, int, bool]:
            name, op = candidate
            by_user = self._chosen[name][0].chosen_by == "user"
            other_kind = kind not in (None, traits_of(op).get("kind"))
            return other_kind, len(analysis.matcher.differences(op)), by_user

        name, op = nearest = min(self._ops, key=distance)
        other_kind, _, by_user = least = distance(nearest)
        if other_kind:
            return _no_match(spec, rule, f", which has no {kind} op as a spec sees it", least)
        if differences := analysis.matcher.differences(op):
            reason = f"where {'; '.join(differences[:3])}"
        elif by_user:
            reason = "which has the user's own config"
        else:
            reason = "which fails a check other than those on names, types, maps and sizes"
        return _no_match(spec, rule, f"; nearest is {name}, {reason}", least)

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


def _no_match(spec: Spec, rule: Rule, nearest: str = "", distance: tuple[int, ...] = _NO_OP_NEAR) -> Finding:
    message = f"@{rule.name} matches nothing in the model{nearest}"
    plain = finding(spec, rule, "no-match", ("warning", message))
    return UnmatchedFinding(**vars(plain), nearest=nearest, distance=distance)
