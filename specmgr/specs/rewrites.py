"""Write the rewrite spec of a model, which replaces some of its ops with equivalent ones that need fewer dispatches.

Each rule matches all the ops that it replaces, with their sizes. In another model it is either right or does nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from specmgr.core.errors import CompileError
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import ANY_OP
from specmgr.iree.release import COMPILER_VERSION, DAG_MATCH
from specmgr.iree.rewrites import KINDS, Rewrite, RewriteKind
from specmgr.iree.rewrites.pads import has_gathered_pads
from specmgr.specs.spec import Stage
from specmgr.specs.write import comment, foreach_match, include, print_spec, sequence

_VALUE, _COUNT = "!transform.any_value", "!transform.param<i64>"
_OP_TO_OP = f"({ANY_OP}) -> {ANY_OP}"
# What a matcher hands to its action: the function's arguments, the values to replace, and the op to call it after.
_FOUND = {"%inputs": _VALUE, "%outputs": _VALUE, "%last": ANY_OP}

# A step is one walk of the model, with its definitions and the names of its matchers and actions.
_Step = tuple[list[str], list[tuple[str, str]]]


def write_rewrite_spec(compiler: Compiler, module: Any) -> str | None:
    """Rewrite a model that is at the phase `abi`, and return the spec that does so, if there is anything to do."""
    steps: list[_Step] = []
    for kind in KINDS:
        before = [_lowering_of_pads()] if kind.lowers_pads and has_gathered_pads(module) else []
        try:
            if before:
                compiler.run_transform(module, _print(before))
            steps += before
            if rewrites := kind.find(module):
                compiler.run_transform(module, _print([step := _step(kind, rewrites)]))
                steps.append(step)
        except CompileError:  # The module may be half rewritten, but the steps so far are known to work.
            break
    return _print(steps) if steps else None


def _print(steps: Sequence[_Step]) -> str:
    """Print a spec. After each walk, the inliner puts the replacements in place and drops the ops that they replace."""
    entry, model = [], "%func"
    for number, (_, rules) in enumerate(steps):
        entry.append(foreach_match(f"%walked{number}", model, rules))
        model = f"%inlined{number}"
        entry.append(f'{model} = transform.apply_registered_pass "inline" to %walked{number} : {_OP_TO_OP}')
    entry.append(f"transform.yield {model} : {ANY_OP}")
    definitions = (definition for own, _ in steps for definition in own)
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
    return definitions, rules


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
        types = f"({ANY_OP}) -> ({_VALUE}, {_VALUE})"
        body.append(f"%ins{part}, %outs{part} = {DAG_MATCH} {root} {{\n{pattern.example}\n}} : {types}")
        inputs = [f"%in{part}_{number}" for number in range(len(pattern.arguments))]
        types = f"({_VALUE}) -> ({', '.join([_VALUE] * len(inputs))})"
        body.append(f"{', '.join(inputs)} = transform.split_handle %ins{part} : {types}")
        for argument, value in zip(pattern.arguments, inputs, strict=True):
            found.setdefault(argument, []).append(value)
    body += _same_value_checks([values for values in found.values() if len(values) > 1])
    inputs = [found[argument][0] for argument in sorted(found)]
    outputs = [f"%outs{part}" for part in range(len(roots))]
    body.append(f"%inputs = transform.merge_handles {', '.join(inputs)} : {_VALUE}")
    body.append(f"%outputs = transform.merge_handles {', '.join(outputs)} : {_VALUE}")
    results = [("%inputs", _VALUE), ("%outputs", _VALUE), (roots[rewrite.last], ANY_OP)]
    return sequence(f"find_{name}", body, {"%op": ANY_OP}, results)


def _same_value_checks(groups: Sequence[Sequence[str]]) -> Iterator[str]:
    """Check that the handles of each group are for one value, where several patterns share an input."""
    if groups:
        yield f"%one = transform.param.constant 1 : i64 -> {_COUNT}"
    for number, handles in enumerate(groups):
        yield f"%shared{number} = transform.merge_handles deduplicate {', '.join(handles)} : {_VALUE}"
        yield f"%count{number} = transform.num_associations %shared{number} : ({_VALUE}) -> {_COUNT}"
        yield f"transform.match.param.cmpi eq %count{number}, %one : {_COUNT}"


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
    return [matcher, sequence("lower_pad", lowering, {"%op": ANY_OP})], [("match_gathered_pad", "lower_pad")]
