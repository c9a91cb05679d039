"""Find which of a specialized kernel's ranges a matcher can test, by trying each.

IREE proves a bound by following a tensor back to its sizes, and it cannot follow one that is loaded from a binding.
"""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

from specmgr.calls import SizeRange
from specmgr.compiler.mlir import ANY_OP, ir
from specmgr.compiler.release import PREPROCESSING_SPEC_PASS
from specmgr.compiler.session import Compiler
from specmgr.specs.matcher import Matcher
from specmgr.specs.printer import include, print_spec, sequence

_MARK = "specmgr.range"


def provable_ranges(
    compiler: Compiler, module: Any, op: Any, options: Sequence[tuple[object, int, int, SizeRange]]
) -> tuple[tuple[int, int, SizeRange], ...]:
    """Of what `operand_ranges` gives, keep one operand, dimension and range that can be tested for each loop."""
    definitions = []
    entry = [f"%op = transform.structured.match attributes {{{_MARK}}} in %func : ({ANY_OP}) -> {ANY_OP}"]
    for number, (_, operand, dimension, sizes) in enumerate(options):
        checks = Matcher(ranges={(operand, dimension): sizes}).checks()
        mark = f'transform.annotate %op "{_MARK}{number}" : {ANY_OP}'
        definitions.append(sequence(f"test{number}", [*checks, mark], {"%op": ANY_OP}))
        # Suppressing a failure also carries on past it, so that has to happen one level up.
        definitions.append(sequence(f"try{number}", [include(f"test{number}", "%op")], {"%op": ANY_OP}))
        entry.append(include(f"try{number}", "%op", failures="suppress"))
    entry.append(f"transform.yield %func : {ANY_OP}")
    op.attributes[_MARK] = ir.UnitAttr.get(op.context)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(print_spec("ranges", {}, definitions, entry, False, splits=True))
        file.flush()
        compiler.run_passes(
            module, f"{PREPROCESSING_SPEC_PASS}{{transform-spec-path={json.dumps(file.name)}}}"
        )
    by_loop = {own[0]: own[1:] for number, own in enumerate(options) if f"{_MARK}{number}" in op.attributes}
    for name in [name for name in op.attributes if name.startswith(_MARK)]:
        del op.attributes[name]
    return tuple(sorted(by_loop.values(), key=lambda found: found[:2]))
