"""Print specs, laid out for people to read. Tuned, linked and upgraded rules all go through here."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from specmgr import __version__
from specmgr.iree.ir.mlir import ANY_OP, reference
from specmgr.iree.ir.text import STRING
from specmgr.iree.release import DEFAULT_FORM_MARK, ENTRY_MARK
from specmgr.specs.spec import Stage

PARAM = "!transform.any_param"
SIGNATURE = "Tuning spec by specmgr"
"""The first line of each spec that specmgr writes starts with this."""

_CONFIG_PART_OR_STRING = re.compile(
    rf"{STRING}|(?:, |(?<=<)|(?<={{))(lowering_config|translation_info|[qp][kv]_attrs) = "
)


def print_spec(
    name: str,
    header: Mapping[str, str],
    definitions: Iterable[str],
    entry: Sequence[str],
    stage: Stage = Stage.TUNING,
    default_form: bool = False,
) -> str:
    """Print a whole spec. `entry` is the body of its entry point, whose argument is `%func`."""
    lines = [f"{SIGNATURE} {__version__}", *(f"{key}: {value}" for key, value in header.items())]
    head = f"@{stage.entry}(%func: {ANY_OP} {{transform.consumed}}) -> {ANY_OP}"
    attributes = "transform.with_named_sequence"
    if stage is Stage.TUNING:
        head += f"\n    attributes {{{ENTRY_MARK}}}"
        attributes = f"{DEFAULT_FORM_MARK}, {attributes}" if default_form else attributes
    symbols = textwrap.indent("\n\n".join([*definitions, _named_sequence(head, entry)]), "  ")
    head = f"module @{name} attributes {{{attributes}}} {{"
    return "\n".join([*map(comment, lines), "", head, symbols, "}\n"])


def sequence(
    name: str,
    body: Sequence[str],
    arguments: Mapping[str, str],
    results: Sequence[tuple[str, str]] = (),
    attributes: str = "",
) -> str:
    """Print a sequence that only reads its arguments. Arguments and results are values with their types.

    With one argument and at most one result, it is spelt as MLIR would, so that linking twice changes nothing.
    """
    listed = [f"{value}: {kind} {{transform.readonly}}" for value, kind in arguments.items()]
    values, types = (", ".join(result[part] for result in results) for part in (0, 1))
    inside = listed[0] if len(listed) == 1 else ",".join(f"\n    {argument}" for argument in listed)
    head = f"{reference(name)}({inside})"
    if results:
        head += f" -> {types}" if len(results) == 1 else f"\n    -> ({types})"
    head += f" attributes {{{attributes}}}" if attributes else ""
    last = f"transform.yield {values} : {types}" if results else "transform.yield"
    return _named_sequence(head, [*body, last])


def include(
    name: str, operand: str, signature: object = f"({ANY_OP}) -> ()", failures: str = "propagate"
) -> str:
    return f"transform.include {reference(name)} failures({failures}) ({operand}) : {signature}"


def foreach_match(
    result: str, root: str, rules: Iterable[tuple[str, str]], restrict_root: bool = False
) -> str:
    """Print a walk of `root` in which each op gets the action of the first matcher that takes it."""
    pairs = ",\n".join(f"    {reference(matcher)} -> {reference(action)}" for matcher, action in rules)
    head = f"{result} = transform.foreach_match {'restrict_root ' if restrict_root else ''}in {root}"
    return f"{head}\n{pairs}\n    : ({ANY_OP}) -> {ANY_OP}"


def comment(text: str) -> str:
    return f"// {' '.join(text.split())}"


def laid_out(text: str) -> str:
    """Give each part of a config a line of its own, since MLIR prints it all on one."""

    def split(match: re.Match[str]) -> str:
        if not match[1] or match.string.endswith("_attrs = {", 0, match.start()):
            return match[0]
        comma = "," if match[0].startswith(",") else ""
        return f"{comma}\n      {match[1]} = "

    return _CONFIG_PART_OR_STRING.sub(split, text) if "transform.param.constant" in text else text


def _named_sequence(head: str, body: Sequence[str]) -> str:
    ops = textwrap.indent("\n".join(body), "  ")
    return f"transform.named_sequence {head} {{\n{ops}\n}}"
