"""Write the rewrite spec of a model, which replaces some of its ops with equivalent ones that need fewer dispatches.

Each rule matches all the ops that it replaces, with their sizes. It is therefore right in any model that it matches.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from specmgr.core.errors import CompileError
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import ANY_OP, find_ops, ir
from specmgr.iree.release import COMPILER_VERSION, DAG_MATCH
from specmgr.iree.rewrites import KINDS, Rewrite, RewriteKind
from specmgr.iree.rewrites.pads import has_gathered_pads
from specmgr.iree.rewrites.replacement import OuterConstant
from specmgr.specs.spec import Stage
from specmgr.specs.write import comment, foreach_match, include, print_spec, sequence

_log = logging.getLogger(__name__)

# IREE writes an updated argument in place, even from a dispatch that still reads it. A rewrite can make such a one.
_UPDATE = "hal.tensor.alias"
_VALUE, _COUNT = "!transform.any_value", "!transform.param<i64>"
_OP_TO_OP = f"({ANY_OP}) -> {ANY_OP}"
_DAG_TYPES = f"({ANY_OP}) -> ({_VALUE}, {_VALUE})"
# What a matcher hands to its action: the function's arguments, the values to replace, and the op to call it after.
_FOUND = {"%inputs": _VALUE, "%outputs": _VALUE, "%last": ANY_OP}


class _Step(NamedTuple):
    """One walk of the model."""

    definitions: list[str]
    rules: list[tuple[str, str]]
    """The names of its matchers and actions."""
    inlines: bool = True


def write_rewrite_spec(compiler: Compiler, module: Any, kinds: Sequence[RewriteKind] = KINDS) -> str | None:
    """Return the spec for a model that is at the phase `abi`, if it has anything to rewrite."""
    if find_ops(module, _UPDATE):
        return None
    rewritten, steps = module.clone(), list[_Step]()
    try:
        for kind in kinds:
            steps += _apply(compiler, rewritten, kind)
    except (
        CompileError,
        ir.MLIRError,
    ) as error:  # The copy may be half rewritten, so the others start again.
        _log.info("%s is left out, since it fails: %s", kind.name, error)
        return write_rewrite_spec(compiler, module, [other for other in kinds if other is not kind])
    finally:
        rewritten.erase()
    return _print(steps) if steps else None


def _apply(compiler: Compiler, module: Any, kind: RewriteKind) -> Iterator[_Step]:
    """Make one kind's rewrites, and yield the steps that did so."""
    if kind.lowers_pads and has_gathered_pads(module):
        compiler.run_transform(module, _print([step := _lowering_of_pads()]))
        yield step
    if rewrites := kind.find(module):
        patterns = (pattern for rewrite in rewrites for pattern in rewrite.patterns)
        constants = dict.fromkeys(constant for pattern in patterns for constant in pattern.constants)
        steps = [_sinking(kind, constants)] if constants else []
        steps.append(_step(kind, rewrites))
        compiler.run_transform(module, _print(steps))
        yield from steps


def _print(steps: Sequence[_Step]) -> str:
    """Print a spec. After each walk, the inliner puts the replacements in place and drops the ops that they replace."""
    entry, model = [], "%func"
    for number, step in enumerate(steps):
        entry.append(foreach_match(f"%walked{number}", model, step.rules))
        model = f"%walked{number}"
        if step.inlines:
            entry.append(
                f'%inlined{number} = transform.apply_registered_pass "inline" to {model} : {_OP_TO_OP}'
            )
            model = f"%inlined{number}"
    entry.append(f"transform.yield {model} : {ANY_OP}")
    definitions = (definition for step in steps for definition in step.definitions)
    return print_spec(
        Stage.REWRITES.annotation, {"compiler": COMPILER_VERSION}, definitions, entry, Stage.REWRITES
    )


def _step(kind: RewriteKind, rewrites: Sequence[Rewrite]) -> _Step:
    definitions, rules = [], []
    for number, rewrite in enumerate(rewrites):
        name = f"{kind.name}_{number}"
        function = f"{comment(kind.purpose)}\nutil.func private @{name}{rewrite.function}"
        definitions += [function, _finder(name, rewrite), _matcher(name, kind.anchor), _action(name)]
        rules.append((f"match_{name}", f"call_{name}"))
    return _Step(definitions, rules)


def _matcher(name: str, anchor: str) -> str:
    """A matcher may not split a handle itself, so it includes a sequence that does."""
    signature = f"({ANY_OP}) -> ({', '.join(_FOUND.values())})"
    body = [
        f'transform.match.operation_name %op ["{anchor}"] : {ANY_OP}',
        f"{', '.join(_FOUND)} = {include(f'find_{name}', '%op', signature)}",
    ]
    return sequence(f"match_{name}", body, {"%op": ANY_OP}, list(_FOUND.items()))


def _finder(name: str, rewrite: Rewrite) -> str:
    body = []
    found: dict[int, list[str]] = {}
    roots = []
    for part, pattern in enumerate(rewrite.patterns):
        root = "%op"
        for depth, operand in enumerate(pattern.path):
            body.append(
                f"%op{part}_{depth} = transform.get_producer_of_operand {root}[{operand}] : {_OP_TO_OP}"
            )
            root = f"%op{part}_{depth}"
        roots.append(root)
        body.append(f"%ins{part}, %outs{part} = {DAG_MATCH} {root} {{\n{pattern.example}\n}} : {_DAG_TYPES}")
        inputs = [f"%in{part}_{number}" for number in range(len(pattern.arguments))]
        types = f"({_VALUE}) -> ({', '.join([_VALUE] * len(inputs))})"
        body.append(f"{', '.join(inputs)} = transform.split_handle %ins{part} : {types}")
        for argument, value in zip(pattern.arguments, inputs, strict=True):
            found.setdefault(argument, []).append(value)
    body += [
        f"%model = transform.util.get_nearest_symbol_table %op : {_OP_TO_OP}",
        f'%updates = transform.structured.match ops{{["{_UPDATE}"]}} in %model : {_OP_TO_OP}',
        *_count_check("updates", ANY_OP, 0),
    ]
    body += _same_value_checks([values for values in found.values() if len(values) > 1])
    inputs = [found[argument][0] for argument in sorted(found)]
    outputs = [f"%outs{part}" for part in range(len(roots))]
    body.append(f"%inputs = transform.merge_handles {', '.join(inputs)} : {_VALUE}")
    body.append(f"%outputs = transform.merge_handles {', '.join(outputs)} : {_VALUE}")
    results = [("%inputs", _VALUE), ("%outputs", _VALUE), (roots[rewrite.last], ANY_OP)]
    return sequence(f"find_{name}", body, {"%op": ANY_OP}, results)


def _same_value_checks(groups: Sequence[Sequence[str]]) -> Iterator[str]:
    """Check that the handles of each group are for one value, where several patterns share an input."""
    for number, handles in enumerate(groups):
        yield f"%shared{number} = transform.merge_handles deduplicate {', '.join(handles)} : {_VALUE}"
        yield from _count_check(f"shared{number}", _VALUE, 1)


def _count_check(handle: str, kind: str, wanted: int) -> Iterator[str]:
    yield f"%{handle}_count = transform.num_associations %{handle} : ({kind}) -> {_COUNT}"
    yield f"%{handle}_wanted = transform.param.constant {wanted} : i64 -> {_COUNT}"
    yield f"transform.match.param.cmpi eq %{handle}_count, %{handle}_wanted : {_COUNT}"


def _action(name: str) -> str:
    """Call a replacement. Its own locations are stripped, so that its dispatches name the model's lines."""
    body = [
        f"%model = transform.util.get_nearest_symbol_table %last : {_OP_TO_OP}",
        f"%imported = transform.util.import_symbol @{name} into %model if undefined : {_OP_TO_OP}",
        f'%function = transform.apply_registered_pass "strip-debuginfo" to %imported : {_OP_TO_OP}',
        "transform.util.cast_and_call %function(%inputs) -> %outputs after %last",
        f"    : ({ANY_OP}, {_VALUE}, {_VALUE}, {ANY_OP}) -> {ANY_OP}",
    ]
    return sequence(f"call_{name}", body, _FOUND)


def _lowering_of_pads() -> _Step:
    """Turn each pad that is gathered from into a fill and an insertion, since no DAG matcher can match its body."""
    checks = [
        f'transform.match.operation_name %op ["tensor.extract"] : {ANY_OP}',
        f"%pad = transform.get_producer_of_operand %op[0] : {_OP_TO_OP}",
        f'transform.match.operation_name %pad ["tensor.pad"] : {ANY_OP}',
    ]
    lowering = [
        f"%pad = transform.get_producer_of_operand %op[0] : {_OP_TO_OP}",
        f"%insertion = transform.structured.rewrite_in_destination_passing_style %pad : {_OP_TO_OP}",
    ]
    matcher = sequence("match_gathered_pad", checks, {"%op": ANY_OP}, [("%op", ANY_OP)])
    action = sequence("lower_pad", lowering, {"%op": ANY_OP})
    return _Step([matcher, action], [("match_gathered_pad", "lower_pad")])


def _sinking(kind: RewriteKind, constants: Iterable[OuterConstant]) -> _Step:
    """Copy constants into the bodies that read them. The inliner would take them out again."""
    step = _Step([], [], inlines=False)
    for number, constant in enumerate(constants):
        # `get_producer_of_operand` would do, but each time that it fails it numbers all of the function's values.
        finding = [
            f'transform.match.operation_name %op ["{constant.reader}"] : {ANY_OP}',
            f"%parent = transform.get_parent_op %op : {_OP_TO_OP}",
            f"%value = transform.get_operand %op[{constant.operand}] : ({ANY_OP}) -> {_VALUE}",
            f"%constant = transform.get_defining_op %value : ({_VALUE}) -> {ANY_OP}",
        ]
        checks = [
            f'transform.match.operation_name %parent ["linalg.generic"] : {ANY_OP}',
            f"%ins, %outs = {DAG_MATCH} %constant {{\n%0 = arith.constant {constant.value}\n}} : {_DAG_TYPES}",
            f"%scope = transform.get_parent_op %constant : {_OP_TO_OP}",
            f'transform.match.operation_name %scope ["util.func", "func.func"] : {ANY_OP}',
        ]
        copying = (
            "%copy, %same = transform.structured.fuse_into_containing_op %constant into %parent "
            f": ({ANY_OP}, {ANY_OP}) -> ({ANY_OP}, {ANY_OP})"
        )
        matcher, action = (f"{verb}_constant_{number}_of_{kind.name}" for verb in ("match", "sink"))
        step.definitions.append(sequence(matcher, [*finding, *checks], {"%op": ANY_OP}, [("%op", ANY_OP)]))
        step.definitions.append(sequence(action, [*finding, copying], {"%op": ANY_OP}))
        step.rules.append((matcher, action))
    return step
