"""Read and combine compiler flags: which target they name, and which of them can change a kernel's code."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from specmgr.core.errors import InputError, printable
from specmgr.core.files import StrPath
from specmgr.core.records import Backend, Flags
from specmgr.iree import release
from specmgr.iree.typed_only import is_typed_only

DEVICE_FLAG = "--iree-hal-target-device"
BACKENDS_FLAG = "--iree-hal-target-backends"
LOCAL_BACKENDS_FLAG = "--iree-hal-local-target-device-backends"
CPU_FLAG = "--iree-llvmcpu-target-cpu"
CPU_FEATURES_FLAG = f"{CPU_FLAG}-features"
CHIP_FLAGS: dict[Backend, str] = {"hip": "--iree-rocm-target", "cuda": "--iree-cuda-target"}

_ALIASES = {"--iree-hip-target": CHIP_FLAGS["hip"]}
_BACKENDS: dict[str, Backend] = {
    **dict.fromkeys(["hip", "rocm", "amdgpu"], "hip"),
    **dict.fromkeys(["local", "llvm-cpu"], "cpu"),
    "cuda": "cuda",
}
# These act before the dispatches are made, or only write files, so they cannot change a given dispatch's code.
_BEFORE_CODEGEN = re.compile(
    r"--iree-(input|preprocessing|global-opt|dispatch-creation|flow|hal-dump|opt-const)-"
    r"|--iree-opt-(aggressively-propagate-transposes|generalize-matmul|outer-dim-concat|strip-assertions)$"
    r"|--iree-opt-(experimental-early-)?data-tiling$|--iree-hal-preprocess-executables-with$"
)
# These choose the target or ask for output, so they are no part of the options that a spec is tuned under.
_NOT_OPTIONS = re.compile(
    r"--(?!iree-)|--iree-.*(dump|test-notify)|--iree-hal-(local-)?target-|--iree-(rocm|cuda)-target$"
    r"|--iree-llvmcpu-target-cpu(-features)?$"
)
_FLAG = re.compile(r"-+[a-zA-Z]")
_DEEPEST_FLAG_FILES = 8


def checked_flags(flags: Sequence[str]) -> Flags:
    """Replace each `@file` with its flags, and refuse those with which IREE would use another spec in place of ours."""
    expanded = expanded_flags(flags)
    for name, _ in named_values(expanded):
        if name in (release.SPEC_PATH_FLAG, "--iree-codegen-transform-dialect-library"):
            advice = "give its file to specmgr as a spec instead"
            raise InputError(f"{name} would replace the other specs; {advice}")
    return expanded


def named_values(flags: Sequence[str]) -> list[tuple[str, str]]:
    """Return each flag's name and value, in order. LLVM takes one dash or two, and `=` or a space."""
    pairs: list[tuple[str, str]] = []
    for flag in flags:
        if pairs and not _FLAG.match(flag):
            pairs[-1] = (pairs[-1][0], f"{pairs[-1][1]} {flag}".strip())
        else:
            name, _, value = f"--{flag.lstrip('-')}".partition("=")
            pairs.append((_ALIASES.get(name, name), value))
    return pairs


def codegen_flags(flags: Sequence[str]) -> list[tuple[str, str]]:
    """Return, in order, the flags that can change the code which a given dispatch compiles to."""
    return [(name, value) for name, value in named_values(flags) if not _BEFORE_CODEGEN.match(name)]


def options_among(flags: Sequence[str]) -> Flags:
    """Return the flags that can change a model's dispatches or their code, on whichever target.

    A device that is given as a whole attribute is among them, since it says more than a target's name does.
    """
    pairs = named_values(flags)
    return spelled(
        (name, value) for name, value in pairs if not _NOT_OPTIONS.match(name) or value.startswith("#")
    )


def spelled(pairs: Iterable[tuple[str, str]]) -> Flags:
    return tuple(f"{name}={value}" if value else name for name, value in pairs)


def with_flags(flags: Flags, added: Flags) -> Flags:
    """Add flags, which replace those of the same name."""
    names, pairs = {name for name, _ in named_values(added)}, named_values(flags)
    kept = [pair for pair in pairs if pair[0] not in names]
    return (*(flags if len(kept) == len(pairs) else spelled(kept)), *added)


def with_paths_changed(flags: Flags, change: Callable[[str], str]) -> Flags:
    """Change each part of a value that could be a path, as in `FILE`, `SCOPE=FILE,...` or `pass{option=FILE}`."""
    return spelled(
        (name, re.sub(r'[^=,{}"]*[./][^=,{}"]*', lambda part: change(part[0]), value))
        for name, value in named_values(flags)
    )


def passes_in(flags: Sequence[str]) -> str:
    """Return the preprocessing passes that the flags ask for, as text."""
    pipeline = dict(named_values(flags)).get(release.PASSES_FLAG, "")
    return pipeline.removeprefix("builtin.module(").removesuffix(")")


def passes_flag(*passes: str) -> Flags:
    """Return the flag that runs these passes in preprocessing, if there are any. IREE takes only one such flag."""
    listed = ", ".join(filter(None, passes))
    return (f"{release.PASSES_FLAG}=builtin.module({listed})",) if listed else ()


def fits_a_pass_option(path: StrPath) -> bool:
    """Whether MLIR can read a path as the value of a pass's option, in which nothing can be escaped."""
    text = os.fspath(path)
    depths = list(itertools.accumulate({"{": 1, "}": -1}.get(character, 0) for character in text))
    return min(depths) >= 0 and depths[-1] == 0 and not ('"' in text and "'" in text)


def require_fit_for_a_pass(path: str) -> None:
    if not fits_a_pass_option(path):
        cause = "it has a brace with no partner, or both kinds of quote"
        raise InputError(f"IREE cannot take the path {path} in a flag, since {cause}; use another name")


def transform_pass(spec: StrPath) -> str:
    """Print the pass that runs a preprocessing spec."""
    return f"{release.PREPROCESSING_SPEC_PASS}{{transform-spec-path={_quoted(spec)}}}"


def embedding_pass(spec: StrPath) -> str:
    """Print the pass that embeds a tuning spec in a model."""
    return f"{release.EMBED_SPEC_PASS}{{tuning-spec-path={_quoted(spec)}}}"


def _quoted(path: StrPath) -> str:
    require_fit_for_a_pass(text := os.fspath(path))
    return f"'{text}'" if '"' in text else f'"{text}"'


def range_spec_in(flags: Sequence[str]) -> str | None:
    """Return the path of the range spec that the flags name, if they name one."""
    value = dict(named_values(flags)).get(release.RANGE_SPEC_FLAG, "")
    pattern = rf"""builtin\.module\({release.PREPROCESSING_SPEC_PASS}{{transform-spec-path=["'](.*)["']}}\)"""
    return found[1] if (found := re.fullmatch(pattern, value)) else None


def split_off_rewrites(passes: str) -> tuple[str | None, str]:
    """Return the path of the rewrite spec that some passes start with, if they do, and the other passes."""
    path = r"""(["'])(?P<path>(?:(?:(?!\1).)*[./])?rewrites\.mlir)\1"""
    found = re.match(rf"{release.PREPROCESSING_SPEC_PASS}{{transform-spec-path={path}}}(?:, |$)", passes)
    return (found["path"], passes[found.end() :]) if found else (None, passes)


def without_flags(flags: Sequence[str], *names: str) -> Flags:
    return spelled(pair for pair in named_values(flags) if pair[0] not in names)


def asked_backends(flags: Sequence[str]) -> dict[Backend, str]:
    """Return the back ends that the flags ask for, each with a flag that does so."""
    found: dict[Backend, str] = {}
    for name, value in named_values(flags):
        given = f"{name}={value}"
        found |= {backend: given for backend, flag in CHIP_FLAGS.items() if flag == name}
        if name not in (DEVICE_FLAG, BACKENDS_FLAG, LOCAL_BACKENDS_FLAG):
            continue
        # A device may have a name before it and an ordinal after it, as in `gpu=hip[0]`.
        for device in re.findall(r"(?:^|[=,])([\w-]+)(?:\[\d+\])?(?=,|$)", value):
            if device not in _BACKENDS:
                raise InputError(f"{given} asks for {device}, but specmgr has only hip, cuda and llvm-cpu")
            if name != LOCAL_BACKENDS_FLAG:
                found[_BACKENDS[device]] = given
    return found


def named_target(flags: Sequence[str]) -> str | None:
    """Return the chip that the flags name, or `cpu`, if they name a target at all."""
    given, backends = dict(named_values(flags)), asked_backends(flags)
    if len(backends) > 1:
        raise InputError(f"the flags name two targets, {' and '.join(backends.values())}; keep one")
    if "cpu" in backends or (not backends and given.keys() & {CPU_FLAG, LOCAL_BACKENDS_FLAG}):
        return "cpu"
    return next((given[flag] for flag in CHIP_FLAGS.values() if flag in given), None)


def expanded_flags(flags: Sequence[str], typed: Sequence[str] = ()) -> Flags:
    """Replace each `@file` with its flags, and refuse those that count only on the command line.

    If a flag of that name is on the command line too, here or among `typed`, the file's is just left out.
    """
    typed_names = {
        name for name, _ in named_values([one for one in (*flags, *typed) if not one.startswith("@")])
    }
    expanded: list[str] = []
    for flag in flags:
        own = flags_in_file(flag[1:]) if flag.startswith("@") else (flag,)
        if flag.startswith("@") and (barred := [name for name, _ in typed_only_among(own)]):
            if untyped := [name for name in barred if name not in typed_names]:
                raise InputError(printable(f"{flag[1:]}: {only_when_typed(untyped[0])}"))
            own = without_flags(own, *barred)
        expanded += own
    return tuple(expanded)


def flags_in_file(file: StrPath, depth: int = 0) -> Flags:
    """Return the flags of a file and of those that it includes, unchecked. They are not for a compiler."""
    if depth == _DEEPEST_FLAG_FILES:
        raise InputError(f"the file of flags {file} includes itself")
    try:
        words = shlex.split(Path(file).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the flags in {file}: {error}") from error
    parts = (flags_in_file(word[1:], depth + 1) if word.startswith("@") else [word] for word in words)
    return require_flag_first(tuple(itertools.chain.from_iterable(parts)), file)


def require_flag_first(flags: Flags, file: StrPath) -> Flags:
    """Refuse a value at the start of a file's flags, which would join whatever flag came before them."""
    if flags and not _FLAG.match(flags[0]):
        raise InputError(printable(f"{file}: '{flags[0]}' is not a flag; flags start with --"))
    return flags


def typed_only_among(flags: Sequence[str]) -> list[tuple[str, str]]:
    return [pair for pair in named_values(flags) if is_typed_only(*pair)]


def only_when_typed(name: str) -> str:
    cause = "could run a program, load a library or write a file"
    return f"{name} {cause}, so it does not count in a file; give it on the command line, after --"
