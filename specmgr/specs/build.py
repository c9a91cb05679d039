"""Write and read flags files. Each is a whole build for `iree-compile MODEL @FILE`: target, options and specs."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specmgr.core.files import Source, StrPath, is_same_file
from specmgr.core.records import Backend, Flags
from specmgr.iree.flags import (
    checked_flags,
    expanded_flags,
    named_values,
    spelled,
    with_flags,
    with_spec,
    without_spec,
)
from specmgr.iree.release import SPLIT_SPEC_FLAG
from specmgr.specs.read import is_split_spec, open_specs

SUFFIX = ".flags"


@dataclass(frozen=True)
class FlagsFile:
    """The build that a flags file describes."""

    flags: Flags
    """All but the one that names the tuning spec."""
    spec: str | None

    @classmethod
    def read(cls, path: StrPath) -> "FlagsFile":
        flags, spec = without_spec(expanded_flags([f"@{os.fspath(path)}"]))
        return cls(checked_flags(flags), spec)

    def text(self, backend: Backend) -> str:
        """Put each flag on a line. LLVM allows no comment, and reads only double quotes as a shell does."""
        flags = with_spec(self.flags, self.spec, backend) if self.spec else self.flags
        escaped = (re.sub(r'["\\]', r"\\\g<0>", flag) for flag in flags)
        return "".join(f'"{flag}"\n' if re.search(r"[\s'\\]", flag) else f"{flag}\n" for flag in escaped)


def is_flags_file(path: StrPath) -> bool:
    return Path(path).suffix == SUFFIX


def unpack_flags_files(specs: Sequence[StrPath], flags: Sequence[str]) -> tuple[tuple[Source, ...], Flags]:
    """Open the specs and check the flags, where a flags file may stand in place of a spec, or after an `@`.

    The specs that it names follow the others. That includes a split spec, which leaves the flags.
    """
    paths = [spec for spec in specs if not is_flags_file(spec)]
    files = [spec for spec in specs if is_flags_file(spec)]
    given, named = take_specs([*(f"@{os.fspath(file)}" for file in files), *flags])
    if (split := dict(named_values(given)).get(SPLIT_SPEC_FLAG)) and is_split_spec(Source(split)):
        given = spelled(pair for pair in named_values(given) if pair[0] != SPLIT_SPEC_FLAG)
        named.append(split)
    paths += (name for name in named if not any(is_same_file(name, path) for path in paths))
    return open_specs(paths) if paths or not files else (), given


def take_specs(flags: Sequence[str]) -> tuple[Flags, list[str]]:
    """Check flags as `checked_flags` does, but take the tuning spec out of each `@file`, and return those too."""
    merged: Flags = ()
    specs: list[str] = []
    for is_file, group in itertools.groupby(flags, lambda flag: flag.startswith("@")):
        if not is_file:
            merged += checked_flags(list(group))
        for found in (FlagsFile.read(flag[1:]) for flag in group):
            merged = with_flags(merged, found.flags)
            specs += filter(None, [found.spec])
    return merged, specs
