"""Write range specs, which have IREE make a kernel for each range of a dispatch's sizes and choose at run time.

A range spec runs on each executable, and not in the model's preprocessing. By then IREE has fused and collapsed
the model's ops into new ones, which have other loops and none of the old ones' attributes.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specmgr.calls import SizeRange
from specmgr.compiler.mlir import ANY_OP
from specmgr.compiler.release import SPECIALIZATION_RANGES
from specmgr.compiler.specializations import ranges_attribute
from specmgr.specs.dispatch_signature import DispatchSignature
from specmgr.specs.printer import PARAM, comment, foreach_match, include, print_spec, sequence

_ACTION = "apply_ranges"


@dataclass(frozen=True)
class RangeRule:
    """The ranges for the dispatches that are alike."""

    name: str
    signature: DispatchSignature
    ranges: Sequence[Sequence[SizeRange]]
    """For each kernel but the last, a range for each loop. The first that holds is taken."""
    note: str


def emit_range_spec(rules: Sequence[RangeRule], header: Mapping[str, str]) -> str:
    names = [re.sub(r"\W+", "_", f"ranges_{i}_{rule.name}", flags=re.ASCII) for i, rule in enumerate(rules)]
    annotate = f'transform.annotate %op "{SPECIALIZATION_RANGES}" = %ranges : {ANY_OP}, {PARAM}'
    action = sequence(_ACTION, [annotate], {"%op": ANY_OP, "%ranges": PARAM})
    entry = [foreach_match("%result", "%func", ((name, _ACTION) for name in names))]
    entry.append(f"transform.yield %result : {ANY_OP}")
    return print_spec("ranges", header, [action, *map(_matcher, names, rules)], entry, False, splits=True)


def _matcher(name: str, rule: RangeRule) -> str:
    root = rule.signature.ops[rule.signature.root or 0].name
    body = [
        f'transform.match.operation_name %op ["{root}"] : {ANY_OP}',
        include(f"is_{name}", "%op"),
        f"%ranges = transform.param.constant {ranges_attribute(rule.ranges)} -> {PARAM}",
    ]
    matcher = sequence(name, body, {"%op": ANY_OP}, [("%op", ANY_OP), ("%ranges", PARAM)])
    helper = sequence(f"is_{name}", rule.signature.checks(), {"%op": ANY_OP})
    return f"{comment(f'{rule.name}: {rule.note}')}\n{matcher}\n\n{helper}"
