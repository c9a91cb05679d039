"""Tell which flags and passes run a program, load a library or write a file. No file may ask for those.

Options are judged by the words in their names, so that one which a later release adds is covered too.
"""

import re

from specmgr.iree import release

_NAMES_A_FILE = re.compile(
    r"(^|-)(paths?|files?|filename|file-name|file-location|dir|directory|prefix|channel-base|from|to|with|params"
    r"|command|toolkit|opts|load-plugin|library|link-(bitcode|module)|listing|reproducer|substitutions)$"
    r"|^--(o|load)$|(^|-)(exec|view|dot)-|-substitute-|-(export|splat)-parameters$|-parameter-(export|splat)$"
)
# The compiler only reads these files. `spec_files` finds those that could in turn run a pass.
_READ_FLAGS = {
    release.SPEC_PATH_FLAG,
    "--iree-codegen-transform-dialect-library",
    release.SPLIT_SPEC_FLAG,
    "--iree-preprocessing-pdl-spec-filename",
}
# This matches only the option's name, so that nothing can hide from another search in what looks like its value.
_READ_OPTION = re.compile(
    r"""\{(transform-spec-path|tuning-spec-path|patterns-file)=(?=(?:"([^"]*)"|'([^']*)'|([\w./+-]+))\})"""
)
# LLVM and MLIR have thousands of options, and any whose value is a word could take it as the name of a file.
_TAKES_WORDS = re.compile(r"--(iree|mlir|amdgpu|nvptx|x86|aarch64|riscv)-[\w-]+")
_SWITCH_OR_NUMBER = re.compile(r"--[\w-]+=(|true|false|[-\d.]+)")


def is_typed_only(name: str, value: str) -> bool:
    """Whether a flag counts only on the command line. The name has two dashes."""
    if name in _READ_FLAGS:
        return False
    if name in (release.PASSES_FLAG, release.RANGE_SPEC_FLAG):
        options = re.findall(r"([\w-]+)\s*=", _READ_OPTION.sub("", value))
        is_tool = name == release.RANGE_SPEC_FLAG and not value.startswith("builtin.module(")
        return is_tool or any(map(_NAMES_A_FILE.search, options))
    is_known = _TAKES_WORDS.fullmatch(name) or _SWITCH_OR_NUMBER.fullmatch(f"{name}={value}")
    return not is_known or bool(_NAMES_A_FILE.search(name))


def is_harmless_option(name: str, value: str) -> bool:
    """Whether a spec may give a pass this option. The value is an attribute as MLIR prints it.

    MLIR joins the options into one text, so a value with `=` could add another. A `#` marks one that is computed.
    """
    return bool(re.fullmatch(r"[\w-]+", name)) and not (
        _NAMES_A_FILE.search(name) or re.search(r"[=#\\]", value)
    )


def spec_files(name: str, value: str) -> list[str]:
    """Return the specs that IREE reads by itself because of a flag."""
    if name in _READ_FLAGS:
        return [value]
    return ["".join(spellings) for _, *spellings in _READ_OPTION.findall(value)]
