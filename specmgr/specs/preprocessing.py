"""The specs that run before a tuning spec: write them, apply them to a model, and say what their rules did.

A split spec sets the split sizes of reductions, in the model's preprocessing. A range spec has IREE make a kernel for
each range of a dispatch's sizes, and choose one at run time. It runs on each executable, since IREE first fuses and
collapses the model's ops into new ones, which have other loops and none of the old ones' attributes.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.core.calls import SizeRange
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.executables import dispatch_functions
from specmgr.iree.ir.mlir import ANY_OP, file_position, symbol_name, walk
from specmgr.iree.ir.specializations import ranges_attribute
from specmgr.iree.ir.split_ops import Split, split_loops
from specmgr.iree.release import DAG_MATCH, OP_GUARD
from specmgr.specs.link import Linker
from specmgr.specs.matcher import DispatchSignature
from specmgr.specs.spec import Rule, Spec, Stage
from specmgr.specs.write import PARAM, comment, foreach_match, include, print_spec, sequence

_MARK = "specmgr.matched"


@dataclass(frozen=True)
class RangeRule:
    """The size ranges to specialize for, in the dispatches that have one signature."""

    name: str
    signature: DispatchSignature
    ranges: Sequence[Sequence[SizeRange]]
    """For each kernel but the last, a range for each loop. The first that holds is taken."""
    note: str


@dataclass(frozen=True)
class RuleEffect:
    """What a rule of a split spec or a range spec did to a model."""

    matched: int
    """How many ops it matched."""
    dispatches: tuple[str, ...]
    """The dispatches in which one of these ops ended up split, or with ranges."""


def emit_split_spec(splits: Sequence[Split], header: Mapping[str, str]) -> str:
    """Print a split spec. Its matchers compare all attributes, so they leave an op that has a split alone."""
    named = {f"split_{number}_{split.op.name}": split for number, split in enumerate(splits)}
    matchers = {name: _split_matcher(name, split) for name, split in named.items()}
    return _emit(Stage.SPLIT, "splits", matchers, header)


def emit_range_spec(rules: Sequence[RangeRule], header: Mapping[str, str]) -> str:
    names = [re.sub(r"\W+", "_", f"ranges_{i}_{rule.name}", flags=re.ASCII) for i, rule in enumerate(rules)]
    matchers = {name: _range_matcher(name, rule) for name, rule in zip(names, rules, strict=True)}
    return _emit(Stage.RANGES, "ranges", matchers, header)


def lower_with(compiler: Compiler, module: Any, specs: Sequence[Spec]) -> dict[Rule, RuleEffect]:
    """Take a model, in place, to dispatches that have no config yet, with the split and range specs among `specs`."""
    splitting, ranging = ([spec for spec in specs if spec.stage is s] for s in (Stage.SPLIT, Stage.RANGES))
    effects = {}
    if splitting:
        compiler.run(module, stop="preprocessing")
        marked = _apply(compiler, module, splitting)
        places = {rule: [file_position(op.location) for op in ops] for rule, ops in marked.items()}
        compiler.run(module, "preprocessing", "executable-sources")
        split_places = {
            symbol_name(function): {file_position(loop.location) for loop in split_loops(function)}
            for function in dispatch_functions(module)
        }
        for rule, own in places.items():
            names = (name for name, found in split_places.items() if not found.isdisjoint(own))
            effects[rule] = RuleEffect(len(own), tuple(names))
    else:
        compiler.run(module, stop="executable-sources")
    if ranging:
        for rule, ops in _apply(compiler, module, ranging, "hal.executable").items():
            functions = (f for f in dispatch_functions(module) if not set(ops).isdisjoint(walk(f)))
            effects[rule] = RuleEffect(len(ops), tuple(map(symbol_name, functions)))
    return effects


def _apply(compiler: Compiler, module: Any, specs: Sequence[Spec], on: str = "") -> dict[Rule, list[Any]]:
    """Run the specs, and return the ops that each rule matched."""
    linker = Linker(specs, on_match=lambda i, handle: [f'transform.annotate %arg0 "{_MARK}{i}" : {handle}'])
    compiler.run_transform(module, linker.text(), on)
    matched: dict[Rule, list[Any]] = {rule: [] for linked in linker.rules for _, rule in linked.sources}
    for op in walk(module):
        for mark in [name for name in op.attributes if name.startswith(_MARK)]:
            del op.attributes[mark]
            for _, rule in linker.rules[int(mark.removeprefix(_MARK))].sources:
                matched[rule].append(op)
    return matched


def _emit(stage: Stage, name: str, matchers: Mapping[str, str], header: Mapping[str, str]) -> str:
    action = "apply_split" if stage is Stage.SPLIT else "apply_ranges"
    annotate = f'transform.annotate %op "{stage.annotation}" = %value : {ANY_OP}, {PARAM}'
    definitions = [sequence(action, [annotate], {"%op": ANY_OP, "%value": PARAM}), *matchers.values()]
    entry = [foreach_match("%result", "%func", ((matcher, action) for matcher in matchers))]
    return print_spec(name, header, definitions, [*entry, f"transform.yield %result : {ANY_OP}"], stage)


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
