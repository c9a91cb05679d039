"""Refuse a spec that has one of IREE's passes run a program or write a file."""

from typing import Any

from specmgr.core.errors import InputError, printable
from specmgr.iree.ir.mlir import BYTECODE_MAGIC, attribute, file_position, walk
from specmgr.iree.release import EMBEDDED_SPEC
from specmgr.iree.typed_only import is_harmless_option

_RUN_PASS = "apply_registered_pass"


def require_harmless_passes(module: Any, content: bytes, name: str) -> list[bytes]:
    """Check the passes that a module runs, and return the specs embedded in it, which need the same check.

    `content` is what the module was parsed from. It spares most modules the walk.
    """
    may_escape_names = not content.startswith(BYTECODE_MAGIC) and b"\\" in content
    if not (may_escape_names or _RUN_PASS.encode() in content or EMBEDDED_SPEC.encode() in content):
        return []
    embedded = []
    for op in walk(module):
        if (spec := attribute(op, EMBEDDED_SPEC)) is not None:
            embedded.append(bytes(memoryview(spec)))
        if op.name != f"transform.{_RUN_PASS}" or (options := attribute(op, "options")) is None:
            continue
        for option in (options[index] for index in range(len(options))):
            if not is_harmless_option(option.name, str(option.attr)):
                _, line, column = file_position(op.location)
                problem = f"the option '{option.name}' of the pass {attribute(op, 'pass_name')}"
                advice = "could run a program or write a file, which no spec may do; remove it"
                raise InputError(printable(f"{name}:{line}:{column}: error: {problem} {advice}"))
    return embedded
