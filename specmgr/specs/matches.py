"""Find the rules that a model leaves idle, and the dispatches in which rules collide."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.compiler import file_position, symbol_name
from specmgr.specs import guard
from specmgr.specs.configs import Fault
from specmgr.specs.lint import Patterns, finding, shadowed_by
from specmgr.specs.pattern import Pattern, Traits, traits_of
from specmgr.specs.spec import CONFIG_ANNOTATIONS, Finding, Rule, Spec
from specmgr.specs.trace import Choice, dispatch_functions


@dataclass
class ModelMatches:
    """What the rules did on a model, beside what each would have matched alone."""

    module: Any
    specs: Sequence[Spec]
    patterns: Patterns
    outcome: list[tuple[Choice, Rule | None]]
    matches: dict[Rule, list[tuple[Any, Any]]]

    def __post_init__(self) -> None:
        self._spec_of = {rule: spec for spec in self.specs for rule in spec.rules}
        self._chosen = {choice.dispatch: (choice, rule) for choice, rule in self.outcome}
        self._ops: list[tuple[str, Traits]] = [
            (symbol_name(function), traits_of(op))
            for function in dispatch_functions(self.module)
            for op in function.regions[0].blocks[0]
            if op.operation.name.startswith(("linalg.", "iree_linalg_ext."))
            and op.operation.name != "linalg.fill"
        ]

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
                    message = f"@{rule.name} matches nothing in the model{self._nearest(self.patterns[rule])}"
                    findings.append(finding(spec, rule, "no-match", ("warning", message)))
            elif winner := next((other for _, other in outcomes if other in self._spec_of), None):
                if rule.configures_its_op:
                    what = "the dispatches that it matches in this model"
                    findings.append(shadowed_by(spec, rule, self._spec_of[winner], winner, what))
            elif all(choice.chosen_by == "user" for choice, _ in outcomes):
                message = (
                    f"@{rule.name} never applies: the model sets its own config on {outcomes[0][0].dispatch}"
                )
                findings.append(finding(spec, rule, "shadowed", ("warning", message)))
        return findings

    def _nearest(self, pattern: Pattern | None) -> str:
        if pattern is None or not self._ops:
            return ""
        kind = pattern.traits.get("kind")

        def distance(candidate: tuple[str, Traits]) -> tuple[bool, int, bool]:
            name, traits = candidate
            by_user = self._chosen[name][0].chosen_by == "user"
            return kind not in (None, traits.get("kind")), len(pattern.differences(traits)), by_user

        name, traits = min(self._ops, key=distance)
        if kind not in (None, traits.get("kind")):
            return f", which has no {kind} op as a spec sees it"
        if differences := pattern.differences(traits):
            return f"; nearest is {name}, where {'; '.join(differences[:3])}"
        if self._chosen[name][0].chosen_by == "user":
            return f"; nearest is {name}, which has the user's own config"
        return f"; nearest is {name}, which fails a check other than those on names, types, maps and sizes"

    def _double_matches(self) -> Iterator[Finding]:
        first_rule: dict[str, dict[Any, Rule]] = defaultdict(dict)
        for rule, pairs in self.matches.items():
            for function, op in pairs if "compilation_info" in rule.annotations else ():
                first_rule[symbol_name(function)].setdefault(op, rule)
        for dispatch, rules in first_rule.items():
            if len(rules) > 1:
                (op, rule), (other_op, other) = list(rules.items())[:2]
                places = [f"{o.name} at line {file_position(o.location)[1]}" for o in (op, other_op)]
                message = (
                    f"two matches in {dispatch}: @{rule.name} on {places[0]} and @{other.name} on {places[1]}"
                )
                fault: Fault = ("error", f"{message}; IREE refuses two configs in one dispatch")
                if all(map(guard.guards_dispatch, rules.values())):
                    fault = ("warning", f"{message}; the op that comes first wins")
                yield finding(self._spec_of[other], other, "double-match", fault)
