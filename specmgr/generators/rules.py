"""Turn generators' configs into the rules of a spec, and find the configs that existing rules amount to."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, Candidate, Config, Dispatch
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import applied_config
from specmgr.iree.ir.executables import launched_function
from specmgr.iree.ir.mlir import ANY_OP, symbol_name
from specmgr.iree.ir.ops import root_index
from specmgr.iree.release import OP_GUARD
from specmgr.specs import guard
from specmgr.specs.apply import configure_with
from specmgr.specs.link import RuleName, link_sources
from specmgr.specs.matcher import Matcher
from specmgr.specs.read import read_spec
from specmgr.specs.write import PARAM, comment, foreach_match, include, laid_out, print_spec, sequence

REPAIR_NOTE = "keep this rule, since IREE's own config is wrong or does not compile"
"""This ends the comment above the rule of a repaired dispatch. Later runs recognize a repair by it."""
_LEAVE = "leave_to_the_compiler"


@dataclass(frozen=True)
class TunedRule:
    """A config for the dispatches that a matcher takes."""

    dispatch: Dispatch
    """One of those dispatches. It names the rule."""
    matcher: Matcher
    config: Config
    """With `DEFAULT`, the rule sets nothing, and only keeps later rules off what it matches."""
    comment: str = ""
    suffix: str = ""
    """Tells it from an earlier rule whose dispatch's name makes the same symbol."""

    @property
    def symbol(self) -> str:
        """The dispatch's name comes from the user's model, so it is made safe as a symbol."""
        return re.sub(r"\W+", "_", self.dispatch.name, flags=re.ASCII) + self.suffix

    @property
    def name(self) -> str:
        return f"match_{self.symbol}"


def emit_spec(rules: Sequence[TunedRule], header: Mapping[str, str] | None = None) -> str:
    """Print a spec in IREE's default-entrypoint form. Its rules leave dispatches that have a config alone."""
    rules = list(_with_unique_symbols(rules))
    actions = {_action_name(rule): _action(rule) for rule in rules}
    walk = foreach_match("%result", "%func", ((rule.name, _action_name(rule)) for rule in rules))
    definitions = [guard.dispatch_guard(), *actions.values(), *map(_matcher, rules)]
    entry = [walk, f"transform.yield %result : {ANY_OP}"]
    return print_spec("specmgr", header or {}, definitions, entry, default_form=True)


def _with_unique_symbols(rules: Sequence[TunedRule]) -> Iterator[TunedRule]:
    taken: set[str] = set()
    for rule in rules:
        renamed = (replace(rule, suffix=f"_{number}" if number else "") for number in itertools.count())
        unique = next(other for other in renamed if other.symbol not in taken)
        taken.add(unique.symbol)
        yield unique


def _matcher(rule: TunedRule) -> str:
    dispatch, annotations = rule.dispatch, rule.config.annotations
    # After a rewrite the ops are new, so the action finds them and the matcher yields only its own.
    handles = ["%op"]
    handles += ("%op" if dispatch.rewrite or a.op == dispatch.root else f"%op{a.op}" for a in annotations)
    body, helpers = rule.matcher.checks(), []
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
    if not dispatch.microkernel:  # The guards would take the microkernel's config for the user's.
        body = [f"{OP_GUARD} %op : {ANY_OP}", *body, include(guard.DISPATCH_GUARD_NAME, "%op")]
    values = {} if rule.config == DEFAULT else {"%config": rule.config.compilation_info}
    values |= {f"%extra{index}": annotation.value for index, annotation in enumerate(annotations)}
    body += (f"{name} = transform.param.constant {value} -> {PARAM}" for name, value in values.items())
    pairs = zip(handles, values, strict=False)
    results = [pair for h, name in pairs for pair in ((h, ANY_OP), (name, PARAM))] or [("%op", ANY_OP)]
    text = "\n\n".join([laid_out(sequence(rule.name, body, {"%op": ANY_OP}, results)), *helpers])
    return f"{comment(rule.comment)}\n{text}" if rule.comment else text


def _action_name(rule: TunedRule) -> str:
    if rule.config == DEFAULT:
        return _LEAVE
    if rule.dispatch.rewrite:
        return f"rewrite_{rule.symbol}"
    names = (a.name.replace(".", "_").removesuffix("_config") for a in rule.config.annotations)
    return "_and_".join(["apply_config", *names])


def _action(rule: TunedRule) -> str:
    if rule.config == DEFAULT:
        return sequence(_LEAVE, [], {"%op": ANY_OP})
    dispatch, annotations = rule.dispatch, rule.config.annotations
    names = ["compilation_info", *(annotation.name for annotation in annotations)]
    kinds = {"%op": ANY_OP, "%value": PARAM}
    arguments = {f"{value}{i}": kind for i in range(len(names)) for value, kind in kinds.items()}
    body, handles = [], [f"%op{i}" for i in range(len(names))]
    if dispatch.rewrite:
        body = _rewriting(dispatch.rewrite.passes, len(dispatch.ops))
        handles = [f"%new#{op}" for op in (dispatch.root, *(a.op for a in annotations))]
    body += (
        f'transform.annotate {handle} "{name}" = %value{i} : {ANY_OP}, {PARAM}'
        for i, (handle, name) in enumerate(zip(handles, names, strict=True))
    )
    return sequence(_action_name(rule), body, arguments)


def _rewriting(passes: Sequence[str], op_count: int) -> list[str]:
    """Run the passes on the function of `%op0`, and bind the compute ops that they leave to `%new`."""
    signature = f"({ANY_OP}) -> {ANY_OP}"
    return [
        f'%function0 = transform.get_parent_op %op0 <op_name = "func.func"> : {signature}',
        *(
            f'%function{i + 1} = transform.apply_registered_pass "{name}" to %function{i} : {signature}'
            for i, name in enumerate(passes)
        ),
        f"%ops = transform.structured.match interface{{TilingInterface}} in %function{len(passes)} : {signature}",
        f"%new:{op_count} = transform.split_handle %ops : ({ANY_OP}) -> ({', '.join([ANY_OP] * op_count)})",
    ]


@dataclass(frozen=True)
class ExistingRule:
    """A rule of the user's specs, and the candidate that it amounts to for one dispatch."""

    name: RuleName
    candidate: Candidate
    is_repair: bool = False
    """Whether its rule was written because the default is wrong."""


ExistingRules = Mapping[str, ExistingRule]
"""By the id of the dispatch that each configures."""


def find_existing_rules(
    compiler: Compiler, dispatches: Sequence[Dispatch], specs: Sequence[Source]
) -> ExistingRules:
    """Return the rule that configures each dispatch, if one does."""
    linked = link_sources(compiler, specs).text
    parsed = [read_spec(compiler, source) for source in specs]
    found = {}
    for dispatch in dispatches:
        if not dispatch.ops:
            continue
        module = compiler.parse(dispatch.module)
        choices = {pair[0].dispatch: pair for pair in configure_with(compiler, module, parsed)}
        function = launched_function(module, dispatch.name, dispatch.workload)
        (choice, rule), config = choices[symbol_name(function)], applied_config(function)
        if rule and choice.chosen_by == "rule" and config != DEFAULT:
            is_repair = any(line.endswith(REPAIR_NOTE) for line in rule.matcher.comment)
            candidate = Candidate(dispatch, config, linked)
            found[dispatch.id] = ExistingRule((choice.spec or "", rule.name), candidate, is_repair)
    return found
