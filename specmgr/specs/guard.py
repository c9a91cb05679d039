"""Guards: the checks that stop a rule from replacing an existing config, and from applying on other chips."""

from dataclasses import dataclass
from typing import Any

from specmgr.iree.ir.mlir import ANY_OP, attribute, ir, quoted, top_level_ops
from specmgr.iree.release import MICROKERNEL, OP_GUARD
from specmgr.iree.target.attributes import VARIANT_NAMES, target_checks, target_conditions
from specmgr.specs.spec import Rule, Spec, Symbol, reachable
from specmgr.specs.write import sequence

NOT_ON, ONLY_ON = TARGET_MARKS = ("specmgr.not_on", "specmgr.only_on")
"""The attributes that mark a target guard, and name the chips or back ends that it fails on, or alone passes on."""

PROPAGATE = 1
"""The `failure_propagation_mode` of an include whose failure is its caller's."""

_DISPATCH_GUARD_OPS = [
    *("transform.named_sequence", "transform.get_parent_op", "transform.structured.match"),
    *("transform.foreach", OP_GUARD, "transform.yield", "transform.yield"),
]
_OFF_THE_CPU_OPS = [
    *("transform.get_parent_op", "transform.foreach"),
    *("transform.structured.match", "transform.match.operation_empty") * len(VARIANT_NAMES["cpu"]),
    "transform.yield",
]


@dataclass(frozen=True)
class TargetGuard:
    """A sequence that fails on some chips or back ends, or with the mark `ONLY_ON`, on all but those."""

    mark: str
    targets: tuple[str, ...]
    conditions: tuple[str, ...]
    """The attributes that a variant has on one of those targets."""

    @property
    def name(self) -> str:
        return ("is_" if self.mark == ONLY_ON else "is_not_") + "_or_".join(self.targets)

    def text(self, handle: str, name: str) -> str:
        checks = target_checks(self.conditions, handle, wanted=self.mark == ONLY_ON)
        return sequence(
            name, checks, {"%arg0": handle}, attributes=f"{self.mark} = {quoted(' '.join(self.targets))}"
        )


def is_target_guard(symbol: Symbol) -> bool:
    return any(mark in symbol.op.attributes for mark in TARGET_MARKS)


def not_on(rule: Rule) -> frozenset[str]:
    """Return the chips and back ends that a rule's target guards keep it off."""
    return _marked_targets(rule, NOT_ON)


def only_on(rule: Rule) -> frozenset[str]:
    """Return the chips and back ends that a rule's target guard keeps it to, if it has such a guard."""
    return _marked_targets(rule, ONLY_ON)


def known_targets(rule: Rule) -> list[Any]:
    """Return the target attributes on which such a guard lets the rule apply."""
    guards = (used for used in rule.matcher.uses.values() if ONLY_ON in used.op.attributes)
    wanted = (attribute(op, "op_attrs") for guard in guards for op in guard.ops)
    return [attributes["target"] for attributes in wanted if attributes and "target" in attributes]


def _marked_targets(rule: Rule, mark: str) -> frozenset[str]:
    values = (attribute(used.op, mark) for used in rule.matcher.uses.values())
    return frozenset(
        name for value in values if isinstance(value, ir.StringAttr) for name in value.value.split()
    )


def dispatch_guard_name(for_gpu: bool) -> str:
    return "gpu_dispatch_has_no_config" if for_gpu else "dispatch_has_no_config"


def dispatch_guard(for_gpu: bool, handle: str = ANY_OP, name: str = "") -> str:
    """Return a sequence that fails if any op in its argument's dispatch has a config.

    A matcher cannot hold these ops, but it can include them. It does so last, since they walk the function.
    A GPU's rule also has to fail on the CPU, where IREE evaluates the model's constants as it compiles.
    """
    off_the_cpu = target_checks(target_conditions("cpu", (), ()), handle, wanted=False) if for_gpu else []
    parent = f"%function = transform.get_parent_op %arg0 <isolated_from_above> : ({handle}) -> {ANY_OP}"
    body = [*off_the_cpu, parent, *guard_each_op("%function", "%ops")]
    return sequence(name or dispatch_guard_name(for_gpu), body, {"%arg0": handle})


def guard_each_op(root: str, result: str) -> list[str]:
    return [
        f"{result} = transform.structured.match in {root} : ({ANY_OP}) -> {ANY_OP}",
        f"transform.foreach {result} : {ANY_OP} {{\n^bb0(%arg1: {ANY_OP}):\n  {OP_GUARD} %arg1 : {ANY_OP}\n}}",
    ]


def is_dispatch_guard(symbol: Symbol) -> bool:
    first, *others = _DISPATCH_GUARD_OPS
    return [op.name for op in symbol.ops] in (_DISPATCH_GUARD_OPS, [first, *_OFF_THE_CPU_OPS, *others])


def guards_op(rule: Rule) -> bool:
    return any(op.name == OP_GUARD for op in _matcher_ops(rule))


def guards_dispatch(rule: Rule) -> bool:
    loops = (op for op in _matcher_ops(rule) if op.name == "transform.foreach")
    return any(top_level_ops(loop)[0].name == OP_GUARD for loop in loops)


def replaces_microkernel(rule: Rule) -> bool:
    """Whether the rule matches only an op to which IREE has given a microkernel, and with it a config.

    The guards would turn such a rule off. It needs none, since the config that it replaces is not the user's.
    """
    ops = _matcher_ops(rule) if MICROKERNEL in rule.annotations else []
    values = [value for op in ops for value in map(op.attributes.__getitem__, op.attributes)]
    tables = [*(op.attributes for op in ops), *(value for value in values if isinstance(value, ir.DictAttr))]
    return any(MICROKERNEL in table for table in tables)


def shares_dispatches(spec: Spec) -> bool:
    """Whether some rule sets only a part of a config, and so needs another rule to match in the same dispatch."""
    parts = {"lowering_config", "decomposition_config", "translation_info"}
    rules = [rule.annotations for rule in spec.rules if rule.action]
    return len(rules) > 1 and any(names & parts and "compilation_info" not in names for names in rules)


def add_op_guard(matcher: Any) -> None:
    """Make a matcher start with the guard on its own op, unless it has that guard."""
    block = matcher.regions[0].blocks[0]
    if not any(op.name == OP_GUARD and op.operands[0] == block.arguments[0] for op in top_level_ops(matcher)):
        start = ir.InsertionPoint.at_block_begin(block)
        ir.Operation.create(OP_GUARD, operands=[block.arguments[0]], loc=matcher.location, ip=start)


def add_include(matcher: Any, helper: str) -> None:
    """Make a matcher run `helper` on its op once all else has matched."""
    block = matcher.regions[0].blocks[0]
    with matcher.location, ir.InsertionPoint.at_block_terminator(block):
        mode = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), PROPAGATE)
        attributes = {"target": ir.FlatSymbolRefAttr.get(helper), "failure_propagation_mode": mode}
        ir.Operation.create("transform.include", operands=[block.arguments[0]], attributes=attributes)


def _matcher_ops(rule: Rule) -> list[Any]:
    return [op for symbol in reachable([rule.matcher]) for op in symbol.ops]
