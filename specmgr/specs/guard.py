"""The checks that make a rule give way to a config that is already there."""

import re

from specmgr.records import MICROKERNEL
from specmgr.specs.spec import Rule, Spec, Symbol, reachable
from specmgr.specs.text import reference

OP_GUARD = "transform.iree.match.has_no_lowering_config"
DISPATCH_GUARD_NAME = "dispatch_has_no_config"


def dispatch_guard(handle: str = "!transform.any_op", name: str = DISPATCH_GUARD_NAME) -> str:
    """Return a sequence that fails if any op in its argument's dispatch has a config.

    A matcher cannot hold these ops, but it can include them. It does so last, since they walk the function.
    """
    return f"""\
transform.named_sequence {reference(name)}(%arg0: {handle} {{transform.readonly}}) {{
  %0 = transform.get_parent_op %arg0 <isolated_from_above> : ({handle}) -> !transform.any_op
  %1 = transform.structured.match in %0 : (!transform.any_op) -> !transform.any_op
  transform.foreach %1 : !transform.any_op {{
  ^bb0(%arg1: !transform.any_op):
    {OP_GUARD} %arg1 : !transform.any_op
  }}
  transform.yield
}}"""


def handle_type(sequence: Symbol) -> str:
    return str(sequence.body.arguments[0].type)


def guards_op(rule: Rule) -> bool:
    return any(OP_GUARD in symbol.text for symbol in reachable([rule.matcher]))


def replaces_microkernel(rule: Rule) -> bool:
    """Whether the rule matches only an op to which IREE has given a microkernel, and with it a config.

    The guards would turn such a rule off. It needs none, since the config that it replaces is not the user's.
    """
    wanted = f"{MICROKERNEL} = #iree_codegen.ukernel_descriptor<"
    return MICROKERNEL in rule.annotations and any(wanted in s.text for s in reachable([rule.matcher]))


def guards_dispatch(rule: Rule) -> bool:
    loop = rf"transform\.foreach %.*\n.*\n *{OP_GUARD}"
    return any(re.search(loop, symbol.text) for symbol in reachable([rule.matcher]))


def shares_dispatches(spec: Spec) -> bool:
    """Whether some rule sets only a part of a config, and so counts on another rule in the same dispatch."""
    parts = {"lowering_config", "decomposition_config", "translation_info"}
    rules = [rule.annotations for rule in spec.rules if rule.action]
    return len(rules) > 1 and any(names & parts and "compilation_info" not in names for names in rules)


def starting_with_op_guard(matcher: str, handle: str) -> str:
    signature, _, body = matcher.partition("\n")
    return f"{signature}\n  {OP_GUARD} %arg0 : {handle}\n{body}"


def ending_with_include(matcher: str, handle: str, helper: str) -> str:
    """Make a printed matcher run `helper` on its op once all else has matched."""
    body, mark, results = matcher.rpartition("\n  transform.yield")
    include = f"transform.include {reference(helper)} failures(propagate) (%arg0) : ({handle}) -> ()"
    return f"{body}\n  {include}{mark}{results}"
