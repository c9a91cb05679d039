"""Write rules as a tuning spec, laid out for people to read."""

import re
import textwrap
from collections.abc import Sequence

from specmgr.records import Matcher, Rule
from specmgr.specs.guard import DISPATCH_GUARD_NAME, OP_GUARD, dispatch_guard

_OP = "!transform.any_op"
_PARAM = "!transform.any_param"
_READ_OP = f"(%op: {_OP} {{transform.readonly}})"


def symbol(name: str) -> str:
    """Make a dispatch's name, which comes from the user's model, safe as a symbol."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII)


def emit_spec(rules: Sequence[Rule], header: Sequence[str] = ()) -> str:
    """The spec is in IREE's default-entrypoint form. Its rules leave dispatches that have a config alone."""
    actions = {_action_name(rule): _action(rule) for rule in rules}
    pairs = ",\n".join(f"    @match_{symbol(rule.name)} -> @{_action_name(rule)}" for rule in rules)
    entry = _sequence(
        f"@__kernel_config(%function: {_OP} {{transform.consumed}}) -> {_OP}\n"
        "    attributes {iree_codegen.tuning_spec_entrypoint}",
        [
            f"%result = transform.foreach_match in %function\n{pairs}\n  : ({_OP}) -> {_OP}",
            f"transform.yield %result : {_OP}",
        ],
    )
    body = "\n\n".join([dispatch_guard(), *actions.values(), *map(_rule, rules), entry])
    attributes = "iree_codegen.tuning_spec_with_default_entrypoint, transform.with_named_sequence"
    return "\n".join(
        [*map(_comment, header), f"module @specmgr attributes {{{attributes}}} {{", _indent(body), "}\n"]
    )


def _rule(rule: Rule) -> str:
    name, matcher, annotations = symbol(rule.name), rule.matcher, rule.config.annotations
    # After a rewrite the ops are new, so the action finds them and the matcher yields only its own.
    handles = ["%op" if matcher.passes or a.op == rule.root else f"%op{a.op}" for a in annotations]
    guarded = not matcher.replaces_microkernel
    body = [f"{OP_GUARD} %op : {_OP}"] if guarded else []
    helper = ""
    if matcher.whole_dispatch:
        # Only match ops may stand in a matcher itself, but it can include anything.
        others = [handle for handle in dict.fromkeys(handles) if handle != "%op"]
        types = ", ".join([_OP] * len(others))
        ending = f"transform.yield {', '.join(others)} : {types}" if others else "transform.yield"
        helper = "\n\n" + _sequence(f"@is_{name}{_READ_OP} -> ({types})", [matcher.checks, ending])
        results = f"{', '.join(others)} = " if others else ""
        body.append(f"{results}transform.include @is_{name} failures(propagate) (%op) : ({_OP}) -> ({types})")
    else:
        body.append(matcher.checks)
    if guarded:
        body.append(f"transform.include @{DISPATCH_GUARD_NAME} failures(propagate) (%op) : ({_OP}) -> ()")
    info = re.sub(
        r"(?<=info<)(?=lowering_config)|(?<=,) (?=translation_info)", "\n  ", rule.config.compilation_info
    )
    body.append(f"%config = transform.param.constant {info} -> {_PARAM}")
    yielded = ["%op", "%config"]
    for index, (handle, annotation) in enumerate(zip(handles, annotations, strict=True)):
        body.append(f"%extra{index} = transform.param.constant {annotation.value} -> {_PARAM}")
        yielded += [handle, f"%extra{index}"]
    types = ", ".join([_OP, _PARAM] * (len(annotations) + 1))
    body.append(f"transform.yield {', '.join(yielded)} : {types}")
    comment = f"{_comment(rule.comment)}\n" if rule.comment else ""
    return comment + _sequence(f"@match_{name}{_READ_OP}\n    -> ({types})", body) + helper


def _attribute_names(rule: Rule) -> list[str]:
    return ["compilation_info", *(annotation.name for annotation in rule.config.annotations)]


def _action_name(rule: Rule) -> str:
    if rule.matcher.passes:
        return f"rewrite_{symbol(rule.name)}"
    return "_and_".join(
        ["apply_config", *(symbol(name).removesuffix("_config") for name in _attribute_names(rule)[1:])]
    )


def _action(rule: Rule) -> str:
    names = _attribute_names(rule)
    arguments = ",\n    ".join(
        f"%op{i}: {_OP} {{transform.readonly}}, %value{i}: {_PARAM} {{transform.readonly}}"
        for i in range(len(names))
    )
    body, handles = [], [f"%op{i}" for i in range(len(names))]
    if rule.matcher.passes:
        body = _rewriting(rule.matcher)
        handles = [f"%new#{op}" for op in (rule.root, *(a.op for a in rule.config.annotations))]
    body += [
        f'transform.annotate {handle} "{name}" = %value{i} : {_OP}, {_PARAM}'
        for i, (handle, name) in enumerate(zip(handles, names, strict=True))
    ]
    return _sequence(f"@{_action_name(rule)}(\n    {arguments})", [*body, "transform.yield"])


def _rewriting(matcher: Matcher) -> list[str]:
    """Run the passes on the function of `%op0`, and bind the compute ops that they leave to `%new`."""
    last, types = len(matcher.passes), ", ".join([_OP] * matcher.rewritten_ops)
    return [
        f'%function0 = transform.get_parent_op %op0 <op_name = "func.func"> : ({_OP}) -> {_OP}',
        *(
            f'%function{i + 1} = transform.apply_registered_pass "{name}" to %function{i} : ({_OP}) -> {_OP}'
            for i, name in enumerate(matcher.passes)
        ),
        f"%ops = transform.structured.match interface{{TilingInterface}} in %function{last} : ({_OP}) -> {_OP}",
        f"%new:{matcher.rewritten_ops} = transform.split_handle %ops : ({_OP}) -> ({types})",
    ]


def _sequence(signature: str, body: Sequence[str]) -> str:
    return "\n".join([f"transform.named_sequence {signature} {{", *map(_indent, body), "}"])


def _indent(text: str) -> str:
    return textwrap.indent(text, "  ")


def _comment(text: str) -> str:
    return f"// {' '.join(text.split())}"
