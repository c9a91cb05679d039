"""Print a function for each problem of a kernel library, and give the flags with which that library compiles it."""

import re
from collections.abc import Collection
from typing import Any

from specmgr.compiler.boo_ops import boo_convolution
from specmgr.compiler.flags import passes_flag
from specmgr.compiler.fusilli_ops import fusilli_convolution
from specmgr.compiler.mlir import attribute, symbol_name
from specmgr.compiler.problems import REPEATS, Library, MatmulProblem, Problem
from specmgr.compiler.release import SPLIT_REDUCTION_FLAG
from specmgr.compiler.target import Target
from specmgr.compiler.torch_text import TorchFunction, TorchTensor
from specmgr.errors import InputError
from specmgr.records import Flags

_BOTH_ON_AMD = (
    "--iree-opt-level=O3",
    "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
    SPLIT_REDUCTION_FLAG,
    *passes_flag("iree-preprocessing-backward-data-conv-pipeline"),
)
_FUSILLI_ON_AMD = (
    "--iree-flow-enable-pad-handling",
    "--iree-global-opt-propagate-transposes-through-conv",
    "--iree-global-opt-enable-sink-transpose-through-pad",
    "--iree-dispatch-creation-enable-aggressive-reshape-movement",
)
_BOO_ON_RDNA = ("--iree-dispatch-creation-split-reduction-low-parallelism",)
_BOO_ELSEWHERE = ("--iree-opt-level=O1",)
_RDNA_NAMES = ("gfx10", "gfx11", "gfx12", "rx", "r9", "w5", "w6", "w7")


def library_flags(libraries: Collection[Library], target: Target) -> Flags:
    """Return the flags that change the dispatches which these libraries get. For both, it is the flags of both."""
    boo, fusilli = "BOO" in libraries, "fusilli" in libraries
    if target.backend != "hip":
        return _BOO_ELSEWHERE * boo
    return (
        _BOTH_ON_AMD
        + _FUSILLI_ON_AMD * fusilli
        + _BOO_ON_RDNA * (boo and target.name.startswith(_RDNA_NAMES))
    )


def problem_function(problem: Problem, name: str, repeats: int, file: str, line: int) -> str:
    """Print a function that a run calls `repeats` times. IREE's errors in it name that line of the file."""
    escaped = "".join(
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in file.encode(errors="replace")
    )
    function = TorchFunction(f'loc("{escaped}":{line}:1)')
    if isinstance(problem, MatmulProblem):
        results = [_matmul(function, problem)]
    else:
        results = (boo_convolution if problem.library == "BOO" else fusilli_convolution)(function, problem)
    strict = "torch.assume_strict_symbolic_shapes, " * (problem.library == "fusilli")
    return function.text(name, results, f'{strict}iree.reflection = {{{REPEATS} = "{repeats}"}}')


def stated_repeats(function: Any) -> int:
    """Return how many times a run calls a function: once, unless `problem_function` printed it."""
    stated = {entry.name: entry.attr for entry in attribute(function, "iree.reflection") or ()}
    if REPEATS not in stated:
        return 1
    if not re.fullmatch("[1-9][0-9]*", text := str(getattr(stated[REPEATS], "value", ""))):
        raise InputError(f"{REPEATS} of @{symbol_name(function)} must be a whole number above 0")
    return int(text)


def _matmul(function: TorchFunction, matmul: MatmulProblem) -> TorchTensor:
    """Both libraries use PyTorch's own op."""
    batch = [matmul.batch] * (matmul.batch > 1)

    def operand(index: int, rows: int, columns: int) -> TorchTensor:
        dims = list(range(len(batch) + 2))
        order = [*dims[:-2], *dims[:-3:-1]] if matmul.transposed[index] else dims
        shape = [[*batch, rows, columns][dim] for dim in order]
        return function.permute(function.argument("ab"[index], shape, matmul.elements[index]), order)

    a, b = operand(0, matmul.m, matmul.k), operand(1, matmul.k, matmul.n)
    shape, element = [*batch, matmul.m, matmul.n], matmul.elements[2]
    op = "matmul" if matmul.library == "fusilli" else "bmm" if batch else "mm"
    product = function.aten(op, a, b, shape=shape, element=matmul.bias_element or element)
    if not matmul.bias_element:
        return product
    bias = function.argument("bias", [*[1] * len(batch), 1, matmul.n], matmul.bias_element)
    return function.aten("add.Tensor", product, bias, 1, shape=shape, element=element)
