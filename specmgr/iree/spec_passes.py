"""Run IREE's configuration pipeline with exactly one spec, and the passes that a rule runs before it sets a config."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from specmgr.core.errors import CompileError
from specmgr.core.ops import Op
from specmgr.core.records import Backend
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import attribute, find_ops
from specmgr.iree.release import EMBED_SPEC_PASS, EMBEDDED_SPEC

BUILT_IN_ENTRY = re.compile(r"iree_codegen\.default_tuning_spec = #[\w.]+<[^>]*>,? ?")
"""The entry of a target attribute that names IREE's built-in spec."""

# Passes change the ops before a spec sees them, and on the CPU after it too. A spec with no entry point
# stops the pipeline at that very place, and leaves the IR there to be read.
_STOPPING_SPEC = "module attributes {transform.with_named_sequence} {}"

# This turns a strided 1x1 convolution into a strided slice and a contraction. IREE runs it too, but
# it declines there if an elementwise op computes the input, as a ReLU does in every residual network.
_SLICE_STRIDES = "iree-global-opt-convert-strided-contraction-to-contraction"

# The CPU's pipeline runs these just after the spec. They build the ops anew, without their configs.
_MATERIALIZE_ENCODINGS = "iree-codegen-materialize-device-encoding"
_PROPAGATE_LAYOUT = "iree-codegen-cpu-propagate-data-layout"
_REMATERIALIZE = "iree-codegen-rematerialize-parallel-ops"
_INSERT_BATCH = "iree-codegen-insert-batch-dim-for-batchless-conv"


def embedded_spec(module: Any) -> bytes | None:
    value = attribute(module, EMBEDDED_SPEC)
    return None if value is None else bytes(memoryview(value))


def built_in_spec(compiler: Compiler, module: Any) -> bytes | None:
    """Return the spec that ships with IREE for this target, if the compiler's flags enable it."""
    variants = find_ops(module, "hal.executable.variant")
    if not variants or not BUILT_IN_ENTRY.search(target := str(variants[0].attributes["target"])):
        return None
    probe = compiler.parse(f"module attributes {{hal.executable.target = {target}}} {{}}")
    compiler.run_passes(probe, EMBED_SPEC_PASS)
    return embedded_spec(probe)


def as_a_spec_sees(compiler: Compiler, module: Any) -> Any:
    """Take a module, in place, to the point of the pipeline at which specs run."""
    with contextlib.suppress(CompileError):
        run_with_only(compiler, module, _STOPPING_SPEC)
    return module


def run_with_only(compiler: Compiler, module: Any, spec: str) -> None:
    """Configure a module with this spec's text and no other."""
    # Once enabled, the built-in spec hides one that is embedded, so the targets must not name it meanwhile.
    targets = {str(v.attributes["target"]) for v in find_ops(module, "hal.executable.variant")}
    without = {target: BUILT_IN_ENTRY.sub("", target) for target in targets}
    _retarget(module, without)
    compiler.embed_spec(module, compiler.parse(spec))
    compiler.run(module, "executable-sources", "executable-configurations")
    del module.attributes[EMBEDDED_SPEC]
    _retarget(module, {new: old for old, new in without.items()})


def _retarget(module: Any, targets: dict[str, str]) -> None:
    for variant in find_ops(module, "hal.executable.variant"):
        target = targets[str(variant.attributes["target"])]
        variant.attributes["target"] = ir.Attribute.parse(target, module.context)


def passes_for(ops: Sequence[Op], backend: Backend) -> tuple[str, ...]:
    """Return the passes that a rule should run on a dispatch before it sets a config.

    Some ops cannot take a good config as a spec first sees them, so a rule runs IREE's own passes on the function
    and configures the op that they leave. A pass can still decline to change the ops.
    """
    if backend != "cpu":
        return (_SLICE_STRIDES,) if any(op.kind == "reduction" and op.strided for op in ops) else ()
    if any(operand.encoded for op in ops for operand in op.operands):
        return _MATERIALIZE_ENCODINGS, _PROPAGATE_LAYOUT, _REMATERIALIZE
    if any(op.kind == "convolution" for op in ops):
        return _REMATERIALIZE, _INSERT_BATCH
    return (_REMATERIALIZE,) if len(ops) > 1 else ()


def apply(compiler: Compiler, module: Any, passes: Sequence[str]) -> None:
    nested = f"builtin.module(func.func({', '.join(passes)}))"
    compiler.run_passes(module, f"hal.executable(hal.executable.variant({nested}))")
