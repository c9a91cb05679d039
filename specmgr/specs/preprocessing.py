"""Write the specs that run before a tuning spec: split specs and range specs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specmgr.core.calls import SizeRange
from specmgr.iree.ir.mlir import ANY_OP
from specmgr.iree.ir.specializations import ranges_attribute
from specmgr.iree.ir.split_ops import Split
from specmgr.iree.release import (
    DAG_MATCH,
    OP_GUARD,
    SPECIALIZATION_RANGES,
    SPLIT_SIZES,
)
from specmgr.specs.matcher import DispatchSignature
from specmgr.specs.write import PARAM, comment, foreach_match, include, print_spec, sequence

_SPLIT_ACTION = "apply_split"
_MARK = "specmgr.split"


@dataclass(frozen=True)
class SplitEffect:
    """What a rule of a split spec did to a model."""

    matched: int
    """How many ops it matched."""
    dispatches: tuple[str, ...]
    """Those in which one of these ops ended up split."""


def emit_split_spec(splits: Sequence[Split], header: Mapping[str, str]) -> str:
    """Print a split spec. Its matchers compare all attributes, so they leave an op that has a split alone."""
    names = [f"split_{number}_{split.op.name}" for number, split in enumerate(splits)]
    annotate = f'transform.annotate %op "{SPLIT_SIZES}" = %sizes : {ANY_OP}, {PARAM}'
    action = sequence(_SPLIT_ACTION, [annotate], {"%op": ANY_OP, "%sizes": PARAM})
    entry = [foreach_match("%result", "%func", ((name, _SPLIT_ACTION) for name in names))]
    entry.append(f"transform.yield %result : {ANY_OP}")
    return print_spec(
        "splits", header, [action, *map(_split_matcher, names, splits)], entry, False, splits=True
    )


def _split_matcher(name: str, split: Split) -> str:
    sizes = ", ".join(f"{size} : index" for size in split.sizes)
    values = "!transform.any_value"
    body = [
        f"{OP_GUARD} %op : {ANY_OP}",
        f"%ins, %outs = {DAG_MATCH} %op {{\n{split.op.example}\n}} : ({ANY_OP}) -> ({values}, {values})",
        f"%sizes = transform.param.constant [{sizes}] -> {PARAM}",
    ]
    note = comment(f"A reduction of {split.op.lengths[0]} is split into {split.parts} parts.")
    return f"{note}\n" + sequence(name, body, {"%op": ANY_OP}, [("%op", ANY_OP), ("%sizes", PARAM)])


# Write range specs, which have IREE make a kernel for each range of a dispatch's sizes and choose at run time.
#
# A range spec runs on each executable, and not in the model's preprocessing. By then IREE has fused and collapsed
# the model's ops into new ones, which have other loops and none of the old ones' attributes.


_RANGE_ACTION = "apply_ranges"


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
    action = sequence(_RANGE_ACTION, [annotate], {"%op": ANY_OP, "%ranges": PARAM})
    entry = [foreach_match("%result", "%func", ((name, _RANGE_ACTION) for name in names))]
    entry.append(f"transform.yield %result : {ANY_OP}")
    return print_spec(
        "ranges", header, [action, *map(_range_matcher, names, rules)], entry, False, splits=True
    )


def _range_matcher(name: str, rule: RangeRule) -> str:
    root = rule.signature.ops[rule.signature.root or 0].name
    body = [
        f'transform.match.operation_name %op ["{root}"] : {ANY_OP}',
        include(f"is_{name}", "%op"),
        f"%ranges = transform.param.constant {ranges_attribute(rule.ranges)} -> {PARAM}",
    ]
    matcher = sequence(name, body, {"%op": ANY_OP}, [("%op", ANY_OP), ("%ranges", PARAM)])
    helper = sequence(f"is_{name}", rule.signature.checks(), {"%op": ANY_OP})
    return f"{comment(f'{rule.name}: {rule.note}')}\n{matcher}\n\n{helper}"
