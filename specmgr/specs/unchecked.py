"""Mark a spec whose rules were never checked on the whole model, and find the rules that have that mark.

The mark is a field of the header, so `link` copies it to each rule's origin, where it lasts as long as the rule does.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from specmgr.core.errors import counted, printable
from specmgr.specs.spec import UNCHECKED, Finding, Origin, Rule, Spec

# An origin separates its fields with semicolons, and has brackets around them.
_FIT_FOR_AN_ORIGIN = str.maketrans(";[]", ",()")


def with_unchecked(text: str, reason: str | None) -> str:
    """Mark all the rules in a spec's text as unchecked, for a reason. With None, remove the mark from them all."""
    mark = {} if reason is None else {UNCHECKED: _as_field(reason)}

    def marked(line: str) -> str:
        if (origin := Origin.read(line.strip())) is None or not (mark or UNCHECKED in origin.header):
            return line
        others = {name: value for name, value in origin.header.items() if name != UNCHECKED}
        return line.replace(line.strip(), str(replace(origin, header=others | mark)))

    lines = text.split("\n")
    end = next((index for index, line in enumerate(lines) if not line.startswith("//")), len(lines))
    header = [line for line in lines[:end] if not line.startswith(f"// {UNCHECKED}: ")]
    header += (f"// {name}: {value}" for name, value in mark.items())
    return "\n".join([*header, *map(marked, lines[end:])])


def why_unchecked(spec: Spec, rule: Rule) -> str | None:
    """Return the reason with which a rule, or an equal one that was merged into it, is marked."""
    return next((header[UNCHECKED] for header in spec.all_tuned_for(rule) if UNCHECKED in header), None)


def unchecked_findings(spec: Spec, rules: Iterable[Rule]) -> Iterator[Finding]:
    """Warn once for each reason with which some of these rules are marked."""
    by_reason: dict[str, list[Rule]] = {}
    for rule in rules:
        if reason := why_unchecked(spec, rule):
            by_reason.setdefault(reason, []).append(rule)
    for reason, (first, *others) in by_reason.items():
        if len(others) + 1 == len(spec.rules):
            subject, line, name = "this spec was", 1, None
        else:
            subject = f"and {counted(len(others), 'more rule')} were" if others else "was"
            subject, line, name = f"@{first.name} {subject}", first.matcher.line, first.name
        message = (
            f"{subject} never checked on the whole model ({reason}); `specmgr tune` on a device does that"
        )
        yield Finding("unchecked", "warning", spec.file, line, name, message)


def _as_field(reason: str) -> str:
    """Put a reason on one line. It may quote the compiler, so each absolute path in it is cut to its last part."""
    portable = re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", reason)
    return printable(" ".join(portable.translate(_FIT_FOR_AN_ORIGIN).split())) or "no reason was given"
