"""The configs that IREE's own heuristics choose when one of its GPU pipelines is switched off or on.

They are the general cure for an op that went to the wrong pipeline. A flag can be set only once in a process,
so each gets a compiler of its own, which only configures dispatches.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Self

from specmgr.compiler import Compiler
from specmgr.dispatch import own_config
from specmgr.errors import WorkerError
from specmgr.records import Config, Dispatch, Knobs
from specmgr.spaces import in_place_of_microkernel
from specmgr.spaces.configs import read_knobs
from specmgr.spaces.miscompiles import is_miscompiled
from specmgr.target import Chip
from specmgr.worker import Worker, in_background

OPINION = "opinion"
"""The knob that marks such a config. Its value is the flag."""

_PREFIX = "--iree-codegen-llvmgpu-"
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


class Opinions:
    """It starts the compilers at once, and their answers come in while the search runs."""

    def __init__(self, dispatches: Sequence[Dispatch], chip: Chip, flags: Sequence[str]) -> None:
        self._chip = chip
        self._workers: list[Worker[Compiler]] = []
        self._coming: list[Future[list[tuple[str, Config]]]] = []
        given = {flag.partition("=")[0] for flag in flags}
        for flag, matters in _FLAGS.items():
            asked = [d for d in dispatches if matters(d, read_knobs(d.default.compilation_info))]
            if asked and chip.backend != "cpu" and _PREFIX + flag.partition("=")[0] not in given:
                self._start(flag, flags, asked)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    @property
    def is_done(self) -> bool:
        return not self._coming

    def take(self) -> list[tuple[str, Config]]:
        """The configs that have come in, with their dispatches' names. Their order never depends on timing."""
        found = []
        while self._coming and self._coming[0].done():
            found += self._coming.pop(0).result()
        return found

    def _start(self, flag: str, flags: Sequence[str], dispatches: Sequence[Dispatch]) -> None:
        extra = [] if flag == _NO_FLAG else [_PREFIX + flag]
        worker = Worker(Compiler, (*flags, *extra, "--mlir-disable-threading"))
        self._workers.append(worker)
        self._coming.append(in_background(lambda: _ask(worker, flag, dispatches, self._chip)))


def _ask(
    worker: Worker[Compiler], flag: str, dispatches: Sequence[Dispatch], chip: Chip
) -> list[tuple[str, Config]]:
    found = []
    with worker:
        for dispatch in dispatches:
            with contextlib.suppress(WorkerError):  # A heuristic that crashes has no opinion.
                config = worker.call(own_config, dispatch, timeout_s=_TIMEOUT_S)
                if config and config != dispatch.default and not is_miscompiled(dispatch, chip, config):
                    knobs = {**read_knobs(config.compilation_info), OPINION: flag}
                    config = in_place_of_microkernel(dispatch, dataclasses.replace(config, knobs=knobs))
                    found.append((dispatch.name, config))
    return found
