"""Compile whole models, probes, references on the CPU, and the configs of IREE's other heuristics."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from specmgr.compiler.config_reader import applied_config, carries
from specmgr.compiler.executables import launched_functions
from specmgr.compiler.flags import with_flags
from specmgr.compiler.session import Compiler
from specmgr.compiler.split_ops import SplittableOp, splittable_ops
from specmgr.compiler.target import Chip
from specmgr.dispatch.dynamic_ops import DynamicOp, dynamic_ops
from specmgr.dispatch.existing_rules import ExistingRules, find_existing_rules
from specmgr.dispatch.extract import Lowering, make_probes
from specmgr.errors import CompileError, WorkerError, one_line
from specmgr.files import Source
from specmgr.frontend.model import parse_model
from specmgr.measure.cpu_reference import cpu_references
from specmgr.measure.heuristic_configs import ask_heuristics
from specmgr.measure.protocols import BuildSettings, Expected, Heuristics, ModelBuild, ReferenceOf
from specmgr.records import DEFAULT, Dispatch, Flags
from specmgr.specs.apply import apply_spec
from specmgr.specs.link import RuleName, link_sources
from specmgr.specs.lint.tuned_options import other_options
from specmgr.specs.read import read_spec
from specmgr.specs.spec import Finding
from specmgr.worker import Worker

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")

# Compiling a whole model, and running a dispatch on the CPU, may take these multiples of the limit for a candidate.
_MODEL_TIMEOUTS = 120
_REFERENCE_TIMEOUTS = 2


@dataclass
class LocalModelCompiler:
    """A `ModelCompiler` on this machine. Its worker is the only process that holds the model's weights."""

    lowering: Lowering
    worker: Worker[Compiler]
    chip: Chip
    settings: BuildSettings
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def build(
        self, spec: str | None, expected: Expected = (), finish: bool = True, timeout_s: float | None = None
    ) -> ModelBuild:
        path, limit_s = self.lowering.path, timeout_s or _MODEL_TIMEOUTS * self.settings.timeout_s
        with self._lock:
            try:
                vmfb, fault = self.worker.call(_build, path, spec, expected, finish, timeout_s=limit_s)
            except CompileError as error:
                vmfb, fault = None, f"the model does not compile: {error.first}"
            except WorkerError as error:
                vmfb, fault = None, f"the compiler failed on the model: {one_line(error)}"
            return ModelBuild(vmfb, fault, self.worker.last_call_s)

    def existing_rules(self, specs: Sequence[Source]) -> ExistingRules:
        return self._call(find_existing_rules, self.lowering.dispatches, specs)

    def link(self, new: str | None, specs: Sequence[Source], without: Iterable[RuleName] = ()) -> str | None:
        tuned = [Source("<tuned>", new.encode())] if new else []
        linked = self._call(link_sources, [*tuned, *specs], set(without))
        return linked.text if linked.rules else None

    def other_options(self, specs: Sequence[Source], flags: Flags) -> list[Finding]:
        return self._call(_other_options, specs, flags)

    def probes(self) -> Mapping[str, Dispatch]:
        types = {element for dispatch in self.lowering.dispatches for element in dispatch.work.matmul_flops}
        return self._call(make_probes, self.chip, sorted(types))

    def splittable_ops(self, source: Source) -> list[SplittableOp]:
        return self._call(_splittable_ops, source)

    def dynamic_ops(self, dispatches: Sequence[Dispatch]) -> list[DynamicOp]:
        return self._call(dynamic_ops, dispatches)

    def heuristic_configs(self, dispatches: Sequence[Dispatch]) -> AbstractContextManager[Heuristics]:
        return ask_heuristics(dispatches, self.chip, with_flags(self.settings.flags, self.lowering.flags))

    def references(self, workers: int) -> AbstractContextManager[ReferenceOf]:
        return cpu_references(self.chip.backend, workers, _REFERENCE_TIMEOUTS * self.settings.timeout_s)

    def _call(self, function: Callable[[Compiler, *_Args], _Result], *args: *_Args) -> _Result:
        with self._lock:
            return self.worker.call(function, *args)


def _other_options(compiler: Compiler, specs: Sequence[Source], flags: Flags) -> list[Finding]:
    return list(other_options([read_spec(compiler, source) for source in specs], flags))


def _splittable_ops(compiler: Compiler, source: Source) -> list[SplittableOp]:
    module = parse_model(compiler, source)
    try:
        compiler.run(module, stop="abi")
        return splittable_ops(module)
    finally:
        module.erase()


def _build(
    compiler: Compiler, path: Path, spec: str | None, expected: Expected, finish: bool
) -> tuple[bytes | None, str | None]:
    module = apply_spec(compiler, path.read_bytes(), spec)
    functions = launched_functions(module, (dispatch for dispatch, _ in expected))
    for (dispatch, config), function in zip(expected, functions, strict=True):
        if config != DEFAULT and not carries(function, config):
            return None, f"its rule did not take effect on {dispatch.name}"
        if config == DEFAULT and applied_config(function) != dispatch.default:
            return None, f"a rule also lands on {dispatch.name}, for which it was not checked"
    if not finish:
        return None, None
    compiler.run(module, "executable-configurations")
    return compiler.vmfb(module), None
