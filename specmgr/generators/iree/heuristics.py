"""Find the configs that IREE's own heuristics choose when one of its GPU pipelines is switched off or on.

They help wherever an op went to the wrong pipeline. A flag can be set only once in a process, so each gets a
compiler of its own, which only configures dispatches.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from specmgr.core.errors import CompileError, WorkerError
from specmgr.core.records import DEFAULT, HEURISTIC, Config, Dispatch, Knobs
from specmgr.core.worker import Worker, in_background
from specmgr.generators.iree import in_place_of_microkernel
from specmgr.iree import spec_passes
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import applied_parts
from specmgr.iree.ir.executables import launched_function
from specmgr.iree.ir.mlir import bytecode
from specmgr.iree.ir.ops import compute_ops
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import EMBEDDED_SPEC, GPU_HEURISTICS_FLAG, ONE_THREAD_FLAG
from specmgr.iree.target import Chip
from specmgr.specs.apply import apply_spec

Heuristics = Sequence[Future[list[tuple[Dispatch, Config]]]]
"""For each compiler, the (dispatch, config) pairs that it chooses."""

_NO_FLAG = "no flag"
_TIMEOUT_S = 120.0


def _splits_reduction(dispatch: Dispatch, default: Knobs) -> bool:
    return "partial_reduction" in default and dispatch.kind != "attention"


def _fuses(kind: str) -> Callable[[Dispatch, Knobs], bool]:
    return lambda dispatch, default: dispatch.kind == kind and default.get("pipeline") == "TileAndFuse"


# Each flag, and whether it can change what a dispatch with this default gets.
_FLAGS: Mapping[str, Callable[[Dispatch, Knobs], bool]] = {
    _NO_FLAG: lambda dispatch, default: dispatch.rewrite is not None,
    "use-reduction-vector-distribution=false": _splits_reduction,
    "use-vector-distribution=false": lambda dispatch, default: (
        default.get("pipeline") == "VectorDistribute" and "partial_reduction" not in default
    ),
    "use-tile-and-fuse-matmul=false": _fuses("contraction"),
    "use-igemm=false": lambda dispatch, default: "igemm" in default,
    "use-direct-convolution=true": lambda dispatch, default: dispatch.kind == "convolution",
    "use-tile-and-fuse-convolution=false": _fuses("convolution"),
    "enable-outer-reduction-tile-and-fuse=false": _fuses("reduction"),
    "test-tile-and-fuse-vectorize=true": lambda dispatch, default: (
        default.get("pipeline") not in ("TileAndFuse", "VectorDistribute") and dispatch.kind != "elementwise"
    ),
}


@contextlib.contextmanager
def ask_heuristics(dispatches: Sequence[Dispatch], chip: Chip, flags: Sequence[str]) -> Iterator[Heuristics]:
    """Start a compiler for each flag that could matter. Their answers come in while the search runs."""
    given, answers = {flag.partition("=")[0] for flag in flags}, []
    with contextlib.ExitStack() as workers:
        for flag, matters in _FLAGS.items():
            asked = [dispatch for dispatch in dispatches if matters(dispatch, dispatch.default.knobs)]
            if asked and chip.backend != "cpu" and GPU_HEURISTICS_FLAG + flag.partition("=")[0] not in given:
                extra = [] if flag == _NO_FLAG else [GPU_HEURISTICS_FLAG + flag]
                worker = workers.enter_context(Worker(Compiler, (*flags, *extra, ONE_THREAD_FLAG)))
                answers.append(in_background(functools.partial(_ask, worker, flag, asked, chip)))
        yield answers


def _ask(
    worker: Worker[Compiler], flag: str, dispatches: Sequence[Dispatch], chip: Chip
) -> list[tuple[Dispatch, Config]]:
    found = []
    with worker:
        for dispatch in dispatches:
            with contextlib.suppress(WorkerError):  # A heuristic that crashes offers no config.
                config = worker.call(_heuristic_config, dispatch, timeout_s=_TIMEOUT_S)
                if config and config != dispatch.default and not is_miscompiled(dispatch, chip, config):
                    knobs = {**config.knobs, HEURISTIC: flag}
                    config = in_place_of_microkernel(dispatch, replace(config, knobs=knobs))
                    found.append((dispatch, config))
    return found


def _heuristic_config(compiler: Compiler, dispatch: Dispatch) -> Config | None:
    """Return the config that this compiler's heuristics choose for a dispatch, or None if no rule could set it."""
    code = dispatch.module
    try:
        if dispatch.rewrite:
            module = spec_passes.as_a_spec_sees(compiler, compiler.parse(code))
            spec_passes.apply(compiler, module, dispatch.rewrite.passes)
            del module.attributes[EMBEDDED_SPEC]
            code = bytecode(module)
        function = launched_function(apply_spec(compiler, code, None), dispatch.name, dispatch.workload)
    except CompileError:
        return None
    found, (config, followers) = compute_ops(function), applied_parts(function)
    same_root = (
        len(found) == len(dispatch.ops)
        and "lowering_config" in found[dispatch.root or 0].attributes
        and not any(a.op == dispatch.root and a.name == "lowering_config" for a in followers)
    )
    return config if same_root and config != DEFAULT else None
