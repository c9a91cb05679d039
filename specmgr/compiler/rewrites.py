"""The passes that a rule runs on a dispatch before it sets a config.

Some ops cannot take a good config as a spec first sees them. A rule can run IREE's own passes on the function,
and then configure the op that they leave.
"""

from collections.abc import Sequence
from typing import Any

from specmgr.compiler.session import Compiler
from specmgr.op_records import Op
from specmgr.records import Backend

# This turns a strided 1x1 convolution into a strided slice and a contraction. IREE runs it too, but
# it declines there if an elementwise op computes the input, as a ReLU does in every residual network.
_SLICE_STRIDES = ("iree-global-opt-convert-strided-contraction-to-contraction",)

# The CPU's pipeline runs these just after the spec. They build the ops anew, without their configs.
_MATERIALIZE_ENCODINGS = (
    "iree-codegen-materialize-device-encoding",
    "iree-codegen-cpu-propagate-data-layout",
)
_REMATERIALIZE = ("iree-codegen-rematerialize-parallel-ops",)
_INSERT_BATCH = ("iree-codegen-insert-batch-dim-for-batchless-conv",)


def passes_for(ops: Sequence[Op], backend: Backend) -> tuple[str, ...]:
    """Return the passes that may help these ops. A pass can still decline to change them."""
    if backend == "cpu" and any(operand.encoded for op in ops for operand in op.operands):
        return (*_MATERIALIZE_ENCODINGS, *_REMATERIALIZE)
    if backend == "cpu" and any(op.kind == "convolution" for op in ops):
        return (*_REMATERIALIZE, *_INSERT_BATCH)
    if backend == "cpu" and len(ops) > 1:
        return _REMATERIALIZE
    if backend != "cpu" and any(op.kind == "reduction" and op.strided for op in ops):
        return _SLICE_STRIDES
    return ()


def apply(compiler: Compiler, module: Any, passes: Sequence[str]) -> None:
    nested = f"builtin.module(func.func({', '.join(passes)}))"
    compiler.run_passes(module, f"hal.executable(hal.executable.variant({nested}))")
