"""Lower a model under each build's flags, in a compiler of its own, and compile it whole."""

import functools
import hashlib
import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import psutil

from specmgr.core.errors import CompileError, LoweringError, WorkerError, WorkerTimeoutError, one_line
from specmgr.core.files import Source, write_atomically
from specmgr.core.records import DEFAULT, Dispatch, Flags
from specmgr.core.worker import Worker, in_background
from specmgr.generators.iree.heuristics import Heuristics, ask_heuristics
from specmgr.generators.rules import ExistingRules, find_existing_rules, took_effect
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import applied_config
from specmgr.iree.flags import with_flags
from specmgr.iree.ir.executables import launched_functions
from specmgr.iree.ir.split_ops import SplittableOp, splittable_ops
from specmgr.iree.ptx import assemble_model
from specmgr.iree.quirks.unrolling import refuse_endless_unrolling
from specmgr.iree.release import NO_DIRECT_LOAD_FLAG
from specmgr.iree.target import Chip
from specmgr.measure.protocols import BuildSettings, Expected, ModelCompiler
from specmgr.measure.records import CompiledModel
from specmgr.model.dynamic_ops import DynamicOp, dynamic_ops
from specmgr.model.extract import Lowering, Selection, lower_model, make_probes
from specmgr.model.open import is_dump, parse_model
from specmgr.model.preview import Preview, preview
from specmgr.specs.apply import apply_spec, match_each_rule
from specmgr.specs.build import Build
from specmgr.specs.link import RuleName, link_sources
from specmgr.specs.lint.static import other_options
from specmgr.specs.read import read_spec
from specmgr.specs.rewrites import write_rewrite_spec
from specmgr.specs.spec import Finding

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")

# Compiling a whole model may take this many times the limit for a candidate.
_MODEL_TIMEOUTS = 120


@dataclass
class LocalModelCompiler:
    """A `ModelCompiler` on this machine. Its worker is the only process that holds the model's weights."""

    lowering: Lowering
    worker: Worker[Compiler]
    chip: Chip
    settings: BuildSettings
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _stop: threading.Event | None = None
    """That of the build that is under way."""

    def start(self) -> None:
        if self._lock.acquire(blocking=False):  # Otherwise its worker is at work already.
            try:
                self.worker.start()
            finally:
                self._lock.release()

    def build(
        self,
        spec: str | None,
        expected: Expected = (),
        finish: bool = True,
        timeout_s: float | None = None,
        refused: Sequence[Dispatch] = (),
        stop: threading.Event | None = None,
    ) -> CompiledModel:
        arguments = (self.lowering.path, spec, expected, refused, finish, self.settings)
        limit_s = timeout_s or _MODEL_TIMEOUTS * self.settings.timeout_s
        with self._lock:
            self._stop = stop
            try:
                if stop and stop.is_set():
                    return CompiledModel(None, "it was cancelled")
                model = self.worker.call(_build, *arguments, timeout_s=limit_s)
            except CompileError as error:
                model = CompiledModel(None, f"the model does not compile: {error.first}")
            except WorkerError as error:
                model = CompiledModel(None, f"the compiler failed on the model: {one_line(error)}")
            finally:
                self._stop = None
            _log.info("the whole model took %.1f s to compile", self.worker.last_call_s)
            return replace(model, elapsed_s=self.worker.last_call_s)

    def abort(self, stop: threading.Event) -> None:
        stop.set()
        if self._stop is stop:
            self.worker.kill()

    def existing_rules(self, specs: Sequence[Source]) -> ExistingRules:
        return self._call(find_existing_rules, self.lowering.dispatches, specs, self.settings.generators)

    def link(self, new: str | None, specs: Sequence[Source], without: Iterable[RuleName] = ()) -> str | None:
        tuned = [Source("<tuned>", new.encode())] if new else []
        linked = self._call(link_sources, [*tuned, *specs], set(without))
        return linked.text if linked.rules else None

    def other_options(self, specs: Sequence[Source], flags: Flags) -> list[Finding]:
        return self._call(_other_options, specs, flags)

    def unmatched_rules(self, spec: Source, targets: Collection[str]) -> list[str]:
        return self._call(_unmatched_rules, self.lowering.path, spec, targets)

    def probes(self) -> Mapping[str, Dispatch]:
        types = {element for dispatch in self.lowering.dispatches for element in dispatch.work.matmul_flops}
        return self._call(make_probes, self.chip, sorted(types))

    def splittable_ops(self, source: Source) -> list[SplittableOp]:
        return self._call(_splittable_ops, source)

    def dynamic_ops(self, dispatches: Sequence[Dispatch]) -> list[DynamicOp]:
        return self._call(dynamic_ops, dispatches)

    def heuristic_configs(self, dispatches: Sequence[Dispatch]) -> AbstractContextManager[Heuristics]:
        return ask_heuristics(dispatches, self.chip, with_flags(self.settings.flags, self.lowering.flags))

    def _call(self, function: Callable[[Compiler, *_Args], _Result], *args: *_Args) -> _Result:
        with self._lock:
            return self.worker.call(function, *args)


def _other_options(compiler: Compiler, specs: Sequence[Source], flags: Flags) -> list[Finding]:
    return list(other_options([read_spec(compiler, source) for source in specs], flags))


def _unmatched_rules(compiler: Compiler, path: Path, source: Source, targets: Collection[str]) -> list[str]:
    spec, module = read_spec(compiler, source), compiler.parse(path.read_bytes())
    try:
        unmatched = [rule for rule, ops in match_each_rule(compiler, module, [spec]).items() if not ops]
    finally:
        module.erase()
    # Only a spec that specmgr has tuned states its target.
    ours = (rule for rule in unmatched if set(spec.stated_targets(rule)) <= set(targets))
    return [rule.name for rule in ours if not rule.note.repair]


def _splittable_ops(compiler: Compiler, source: Source) -> list[SplittableOp]:
    module = parse_model(compiler, source)
    try:
        compiler.run(module, stop="abi")
        return splittable_ops(module)
    finally:
        module.erase()


def _rewrite_spec(compiler: Compiler, source: Source) -> str | None:
    module = parse_model(compiler, source)
    try:
        if is_dump(module):
            return None
        compiler.run(module, stop="abi", verify=False)
        return write_rewrite_spec(compiler, module)
    finally:
        module.erase()


def _build(
    compiler: Compiler,
    path: Path,
    spec: str | None,
    expected: Expected,
    refused: Sequence[Dispatch],
    finish: bool,
    settings: BuildSettings,
) -> CompiledModel:
    module = apply_spec(compiler, path.read_bytes(), spec)
    functions = launched_functions(module, (dispatch for dispatch, _ in expected))
    for (dispatch, config), function in zip(expected, functions, strict=True):
        if config != DEFAULT and not took_effect(function, config, settings.generators):
            return CompiledModel(None, f"its rule did not take effect on {dispatch.name}")
        if config == DEFAULT and applied_config(function) != dispatch.default:
            return CompiledModel(None, f"a rule also lands on {dispatch.name}, for which it was not checked")
    if not finish:
        return CompiledModel(None, None)
    for dispatch, function in zip(refused, launched_functions(module, refused), strict=True):
        refuse_endless_unrolling(dispatch, function)
    compiler.run(module, "executable-configurations")
    vmfb = compiler.vmfb(module)
    is_for_cuda_device = settings.has_device and settings.backend == "cuda"
    return CompiledModel(vmfb, None, cubins=assemble_model(vmfb, settings.arch) if is_for_cuda_device else {})


# A variant may take this many times as long to lower as the user's own flags did, or as one candidate may compile.
_SLOWEST, _FEWEST_TIMEOUTS = 20, 4
# A compiler is expected to need this many times the memory that the first one holds after its lowering.
_MEMORY_GROWTH = 2
# A larger file holds weights, so it is slow to parse twice, and its lowerings need memory that is not yet known.
_MOST_PREVIEWED_BYTES = 16 << 20


class Lowerings:
    """Keeps each lowering, or why there is none, until it is released. Different threads may ask for different ones."""

    def __init__(
        self,
        source: Source,
        chip: Chip,
        selection: Selection,
        settings: BuildSettings,
        first: Worker[Compiler],
    ) -> None:
        """`first` is the compiler that has the run's own flags."""
        self._source, self._chip, self._selection, self._settings = source, chip, selection, settings
        self._folder = tempfile.TemporaryDirectory(prefix="specmgr-")
        self._own, self._first = Build.of(settings.flags), first
        self._workers = {self._own: first}
        self._results: dict[Build, LocalModelCompiler | LoweringError] = {}
        self._ahead: dict[Build, Future[LocalModelCompiler]] = {}
        self._limit_s = _FEWEST_TIMEOUTS * settings.timeout_s

    def lower(self, build: Build) -> ModelCompiler:
        if (build := build.untuned) not in self._results:
            try:
                self._results[build] = self._lowered_ahead(build) or self._lower(build)
            except LoweringError as error:
                self._results[build] = error
        if isinstance(found := self._results[build], LoweringError):
            raise found
        return found

    def preview(self) -> Preview | None:
        """Guess what the model holds, unless it is large or crashes the parser, which its lowering will report."""
        if len(self._source.read(_MOST_PREVIEWED_BYTES)) == _MOST_PREVIEWED_BYTES:
            return None
        try:
            return self._first.call(preview, self._source)
        except WorkerError:
            return None

    @functools.cached_property
    def rewrite_spec(self) -> str | None:
        """The model's rewrite spec. It has none if the compiler fails on it, which its lowering will report."""
        try:
            return self._first.call(_rewrite_spec, self._source, timeout_s=self._limit_s)
        except (CompileError, WorkerError):
            return None

    def lower_ahead(self, build: Build) -> None:
        """Start on a variant that `lower` will probably be asked for."""
        self._ahead[build] = in_background(functools.partial(self._lower, build))

    def how_many_at_once(self) -> int:
        """Return how many more compilers the cores and the memory have room for."""
        needed = _MEMORY_GROWTH * max(self._first.memory_bytes(), 1)
        return int(max(min(os.cpu_count() or 1, psutil.virtual_memory().available // needed), 1))

    def release(self, build: Build) -> None:
        """End a variant's compiler, even in the middle of its work, and delete its copy of the model."""
        if ahead := self._ahead.pop(build, None):
            ahead.add_done_callback(_delete_copy)
        if build != self._own and (worker := self._workers.pop(build, None)):
            worker.close()
            if isinstance(found := self._results.pop(build, None), LocalModelCompiler):
                found.lowering.path.unlink()

    def close(self) -> None:
        workers, self._workers = self._workers, {}
        for worker in list(workers.values()):
            worker.close()
        self._folder.cleanup()

    def _lowered_ahead(self, build: Build) -> LocalModelCompiler | None:
        """Wait for a variant that was started ahead. Its time limit was a guess, so a failure gets another attempt."""
        ahead = self._ahead.pop(build, None)
        if ahead is None or (ahead.exception() and build in self._workers):
            return None
        return ahead.result()

    def _added_flags(self, build: Build) -> Flags:
        """Return what a build adds to the run's flags. Its specs get files that are named by their content."""
        added = build.overriding(self._own)
        paths = {}
        for stage, spec in added.specs.items():
            paths[stage] = Path(
                self._folder.name, hashlib.sha256(spec.read()).hexdigest()[:16] + stage.suffix
            )
            write_atomically(paths[stage], spec.read())
        return added.naming(paths)

    def _lower(self, build: Build) -> LocalModelCompiler:
        if added := self._added_flags(build):
            flags, room = with_flags(self._settings.flags, added), psutil.virtual_memory().available // 2
            self._workers[build] = Worker(Compiler, flags, memory_limit_bytes=room)
        worker = self._workers[build] if added else self._first
        path = Path(self._folder.name, f"{uuid.uuid4().hex}.mlirbc")
        own = self._results.get(self._own)
        traces = own.lowering.traces if isinstance(own, LocalModelCompiler) else None
        arguments = (self._source, self._chip, self._selection, path, added, traces)
        try:
            lowering = worker.call(lower_model, *arguments, timeout_s=self._limit_s if added else None)
        except WorkerError as error:
            what = "hung" if isinstance(error, WorkerTimeoutError) else "crashed"
            problem = f"IREE's compiler {what} on {self._source.name}: {one_line(error)}"
            if self._chip.direct_loads and "SIGFPE" in problem:
                # IREE divides by zero as it chooses the swizzle of a direct load for a sparse instruction.
                problem += f". On this chip a matmul with few rows does that; try `-- {NO_DIRECT_LOAD_FLAG}`"
            raise LoweringError(problem) from error
        finally:
            if added:  # Few variants are ever built whole, and their compilers then start again.
                worker.kill()
            else:
                self._limit_s = max(self._limit_s, _SLOWEST * worker.last_call_s)
        _log.info("a lowering with %d more flags took %.1f s", len(added), worker.last_call_s)
        return LocalModelCompiler(lowering, worker, self._chip, self._settings)


def _delete_copy(lowered: Future[LocalModelCompiler]) -> None:
    if not lowered.exception():
        lowered.result().lowering.path.unlink(missing_ok=True)
