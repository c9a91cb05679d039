"""Record in a spec's header the options that it was tuned under, and find the specs that are used under others."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from specmgr.compiler.flags import named_values, options_among, range_spec_flag, range_spec_in, spelled
from specmgr.compiler.pipeline_options import option_differences
from specmgr.compiler.release import SPLIT_SPEC_FLAG
from specmgr.records import Flags
from specmgr.specs.spec import Finding, Spec

_NO_OPTIONS = "none"


def options_field(flags: Flags) -> str:
    """Return the header's value for a run with these flags. It has no path of the machine that made it."""
    ranges = (range_spec_flag(Path(path).name) if (path := range_spec_in([flag])) else flag for flag in flags)
    pairs = named_values(options_among(list(ranges)))
    listed = spelled((name, Path(value).name if name == SPLIT_SPEC_FLAG else value) for name, value in pairs)
    return shlex.join(listed) or _NO_OPTIONS


def other_options(specs: Sequence[Spec], flags: Flags) -> Iterator[Finding]:
    """Warn once for each spec and each set of options that its rules were tuned under, unless those are in force."""
    splits = (f"{SPLIT_SPEC_FLAG}={spec.file}" for spec in specs if spec.splits)
    used = (*flags, *splits)
    for spec in specs:
        first_rules = {spec.tuned_for(rule).get("options"): rule for rule in reversed(spec.rules)}
        for field, rule in first_rules.items():
            if field and (differences := option_differences(_flags_in(field), used)):
                line, name = (
                    (1, None) if spec.tuned_for(rule) is spec.header else (rule.matcher.line, rule.name)
                )
                message = (
                    f"tuned under other options: it is now used {', '.join(differences)}, "
                    "so its rules may not match, or not be the fastest"
                )
                yield Finding("options-mismatch", "warning", spec.file, line, name, message)


def _flags_in(field: str) -> Flags:
    try:
        return () if field == _NO_OPTIONS else tuple(shlex.split(field))
    except ValueError:  # The header was edited.
        return tuple(field.split())
