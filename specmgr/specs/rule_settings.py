"""Read all that a rule sets on the ops that it matches."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from specmgr.compiler.config_reader import constants, read_config
from specmgr.compiler.config_settings import settings_of
from specmgr.compiler.mlir import ir
from specmgr.compiler.release import SPLIT_SIZES
from specmgr.specs.analysis import RuleAnalysis
from specmgr.specs.spec import Rule, reachable

_PLAIN_OPS = {
    f"transform.{name}"
    for name in ("named_sequence", "annotate", "param.constant", "include", "print", "yield")
}
_TILINGS = {
    "tile": ("workgroup", "distribution"),
    "vector": ("vector_common_parallel",),
    "reduction": ("reduction", "partial_reduction", "vector_reduction"),
}


def rule_settings(rule: Rule, analysis: RuleAnalysis | None) -> dict[str, Any]:
    """Return the settings of the root op's config by their own names, and those of other annotations after theirs.

    An action that does more than annotate is known by a hash, under the name `action`.
    """
    found: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for name, value in _annotations(rule, analysis):
        counts[name] += 1
        label = f"{name}#{counts[name]}" if counts[name] > 1 else "" if name == "compilation_info" else name
        found |= {label: True} if value is None else settings_of(value, label)
    acting = rule.action or rule.matcher
    if any(op.name not in _PLAIN_OPS for symbol in reachable([acting]) for op in symbol.ops):
        found["action"] = acting.content_hash
    return found


def short_config(settings: dict[str, Any]) -> str:
    """Spell the main settings of a config, or name the annotations of a rule that sets none."""
    if SPLIT_SIZES in settings:
        return f"split {_tile(settings[SPLIT_SIZES]) or settings[SPLIT_SIZES]}"
    if "pipeline" not in settings:
        names = dict.fromkeys(name.partition(".")[0] if "_config" in name else name for name in settings)
        return " ".join(["sets", *sorted(names.keys() - {"action"})]) if names.keys() - {"action"} else "none"
    parts = [str(settings["pipeline"])]
    for label, keys in _TILINGS.items():
        parts += [f"{label}={tile}" for key in keys if (tile := _tile(settings.get(key)))][:1]
    instructions = (str(value) for name, value in settings.items() if name.endswith("mma_kind"))
    parts += dict.fromkeys(text.partition(",")[0].rpartition(" ")[2] for text in instructions)
    if threads := _tile([size for size in settings.get("workgroup_size", ()) if size > 1]):
        parts.append(f"threads={threads}")
    return " ".join(parts)


def _annotations(rule: Rule, analysis: RuleAnalysis | None) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each annotation, and then any config that could not be traced to one."""
    yields = analysis.yields if analysis else ()
    arguments = rule.action.body.arguments if rule.action else ()
    passed = {argument: term.constant for argument, term in zip(arguments, yields, strict=False)}
    ops, seen = rule.ops, set()
    for op in (op for op in ops if op.name == "transform.annotate"):
        name = op.attributes["name"].value
        if len(op.operands) == 1:
            yield name, None
            continue
        value, source = passed.get(op.operands[1]), op.operands[1]
        if isinstance(source, ir.OpResult) and source.owner.name == "transform.param.constant":
            value = source.owner.attributes["value"]
        if value is None and analysis:
            value = analysis.annotations.get(name)
        if value is not None:
            seen.add(value)
            yield name, value
    untraced = (value for value in constants(ops) if value not in seen)
    yield from (("compilation_info", value) for value in untraced if read_config(value))


def _tile(sizes: Any) -> str:
    return "x".join(str(size) for size in sizes if size) if isinstance(sizes, list) else ""
