"""Print generators' configs as the rules of a spec, and find the configs that existing rules amount to."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, Config, Dispatch
from specmgr.generators import GENERATORS, Generators
from specmgr.generators.base import Action, TunedRule
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.executables import launched_function
from specmgr.iree.ir.mlir import ANY_OP, symbol_name
from specmgr.iree.ir.ops import root_index
from specmgr.iree.release import OP_GUARD
from specmgr.specs import guard
from specmgr.specs.apply import configure_with
from specmgr.specs.link import RuleName, link_sources
from specmgr.specs.read import read_spec
from specmgr.specs.spec import RuleNote
from specmgr.specs.write import PARAM, comment, foreach_match, include, laid_out, print_spec, sequence

_FALLBACK_NOTE = "this applies if the model changes, so that the kernel above no longer does"
_LEAVE = Action("leave_to_the_compiler", sequence("leave_to_the_compiler", [], {"%op": ANY_OP}))


@dataclass(frozen=True)
class Candidate:
    """A config to try on a dispatch."""

    dispatch: Dispatch
    config: Config = DEFAULT
    rule: TunedRule | str | None = field(default=None, repr=False, compare=False)
    """The rule that applies it, or a spec of the user's that has such a rule. The baseline needs neither."""

    def spec(self, generators: Generators = GENERATORS) -> str | None:
        """Return the spec to compile it with. A generator may take long over that, so a builder's worker asks."""
        if isinstance(self.rule, TunedRule):
            return emit_spec([self.rule], generators=generators)
        return self.rule or self.dispatch.baseline.spec


@dataclass(frozen=True)
class ExistingRule:
    """A rule of the user's specs, and the candidate that it amounts to for one dispatch."""

    name: RuleName
    candidate: Candidate
    is_repair: bool = False
    """Whether it was written because the default is wrong."""


ExistingRules = Mapping[str, ExistingRule]
"""By the id of the dispatch that each configures."""


def emit_spec(
    rules: Sequence[TunedRule], header: Mapping[str, str] | None = None, generators: Generators = GENERATORS
) -> str:
    """Print a spec in IREE's default-entrypoint form. Its rules leave dispatches that have a config alone."""
    pairs = [
        (rule, _LEAVE if rule.config == DEFAULT else generators[rule.config.generator].action(rule))
        for rule in _with_unique_symbols(_one_for_each_kernel(rules, generators))
    ]
    actions = {name: text for _, own in pairs for name, text in {**own.requires, own.name: own.text}.items()}
    walk = foreach_match("%result", "%func", ((rule.name, action.name) for rule, action in pairs))
    guards = map(guard.dispatch_guard, sorted({_is_for_gpu(action) for _, action in pairs}))
    definitions = [*guards, *actions.values(), *itertools.starmap(_matcher, pairs)]
    entry = [walk, f"transform.yield %result : {ANY_OP}"]
    return print_spec("specmgr", header or {}, definitions, entry, default_form=True)


def took_effect(function: Any, config: Config, generators: Generators) -> bool:
    """Ask the config's generator. A rule from one that is not installed here is taken at its word."""
    return config.generator not in generators or generators[config.generator].took_effect(function, config)


def find_existing_rules(
    compiler: Compiler, dispatches: Sequence[Dispatch], specs: Sequence[Source], generators: Generators
) -> ExistingRules:
    """Return the rule that configures each dispatch, if one does."""
    linked = link_sources(compiler, specs).text
    parsed = [read_spec(compiler, source) for source in specs]
    found = {}
    for dispatch in (dispatch for dispatch in dispatches if dispatch.ops):
        module = compiler.parse(dispatch.module)
        choices = {pair[0].dispatch: pair for pair in configure_with(compiler, module, parsed)}
        function = launched_function(module, dispatch.name, dispatch.workload)
        choice, rule = choices[symbol_name(function)]
        if rule is None or choice.chosen_by != "rule":
            continue
        if (note := rule.note).generator in generators:
            config = generators[note.generator].read(function, note)
        else:
            config = Config(f"@{rule.name}", note.knobs, note.generator)
        if config != DEFAULT:
            candidate = Candidate(dispatch, config, linked)
            found[dispatch.id] = ExistingRule((choice.spec or "", rule.name), candidate, note.repair)
    return found


def _one_for_each_kernel(rules: Sequence[TunedRule], generators: Generators) -> Iterator[TunedRule]:
    for rule in rules:
        if not (rule.members and generators[rule.config.generator].replaces_code):
            yield rule
            continue
        yield from (replace(rule, dispatch=member) for member in rule.members)
        baseline = rule.dispatch.baseline
        if baseline.is_repair and not generators[baseline.config.generator].replaces_code:
            yield replace(rule, config=baseline.config, note=RuleNote(_FALLBACK_NOTE, repair=True))


def _with_unique_symbols(rules: Iterable[TunedRule]) -> Iterator[TunedRule]:
    taken: set[str] = set()
    for rule in rules:
        renamed = (replace(rule, suffix=f"_{number}" if number else "") for number in itertools.count())
        unique = next(other for other in renamed if other.symbol not in taken)
        taken.add(unique.symbol)
        yield unique


def _is_for_gpu(action: Action) -> bool:
    return any("#iree_gpu." in value for _, value in action.values)


def _matcher(rule: TunedRule, action: Action) -> str:
    dispatch, body, helpers = rule.dispatch, rule.matcher.checks(), []
    handles = ["%op" if op in (None, dispatch.root) else f"%op{op}" for op, _ in action.values]
    if rule.matcher.dispatch:  # Only match ops may stand in a matcher itself, but it can include anything.
        ranged = (
            f"%op{root_index(dispatch.rewrite.before)}" if dispatch.rewrite and rule.matcher.ranges else "%op"
        )
        others = list(dict.fromkeys(handle for handle in (*handles, ranged) if handle != "%op"))
        helpers = [sequence(f"is_{rule.symbol}", body, {"%op": ANY_OP}, [(h, ANY_OP) for h in others])]
        call = include(f"is_{rule.symbol}", "%op", f"({ANY_OP}) -> ({', '.join([ANY_OP] * len(others))})")
        body = [f"{', '.join(others)} = {call}" if others else call, *rule.matcher.operand_checks(ranged)]
    if rule.matcher.assumptions:
        helpers.append(sequence(f"assumes_{rule.symbol}", rule.matcher.assumption_checks(), {"%op": ANY_OP}))
        body.append(include(f"assumes_{rule.symbol}", "%op"))
    body += (include(name, "%op") for name in action.requires)
    if not dispatch.microkernel:  # The guards would take the microkernel's config for the user's.
        body = [
            f"{OP_GUARD} %op : {ANY_OP}",
            *body,
            include(guard.dispatch_guard_name(_is_for_gpu(action)), "%op"),
        ]
    results = []
    for index, (handle, (_, value)) in enumerate(zip(handles, action.values, strict=True)):
        name = f"%extra{index - 1}" if index else "%config"
        body.append(f"{name} = transform.param.constant {value} -> {PARAM}")
        results += [(handle, ANY_OP), (name, PARAM)]
    matcher = sequence(rule.name, body, {"%op": ANY_OP}, results or [("%op", ANY_OP)])
    text = "\n\n".join([laid_out(matcher), *helpers])
    note = str(replace(rule.note, generator=rule.config.generator, knobs=rule.config.knobs))
    return f"{comment(note)}\n{text}" if note else text
