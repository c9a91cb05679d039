"""Point flags at the split spec and the range spec that lie beside a tuning spec."""

from pathlib import Path

from specmgr.core.files import is_same_file
from specmgr.core.records import Flags
from specmgr.iree.flags import named_values, range_spec_flag, range_spec_in
from specmgr.iree.release import SPLIT_SPEC_FLAG
from specmgr.tuning.output import ranges_path, split_path


def with_final_paths(flags: Flags, spec: Path) -> Flags:
    """Point a variant's flags, which name temporary files, at the files beside a tuning spec."""
    return tuple(
        _naming(flag, ranges_path(spec) if range_spec_in([flag]) else split_path(spec))
        if _named(flag)
        else flag
        for flag in flags
    )


def names_spec(flags: Flags, path: Path) -> bool:
    return path.is_file() and any(is_same_file(named, path) for named in filter(None, map(_named, flags)))


def with_moved_spec(flags: Flags, old: Path, new: Path) -> Flags:
    return tuple(_naming(flag, new) if is_same_file(_named(flag) or new, old) else flag for flag in flags)


def _named(flag: str) -> str | None:
    return range_spec_in([flag]) or dict(named_values([flag])).get(SPLIT_SPEC_FLAG)


def _naming(flag: str, path: Path) -> str:
    path = path.absolute()
    return range_spec_flag(path) if range_spec_in([flag]) else f"{SPLIT_SPEC_FLAG}={path}"
