"""Compile builds of a whole model, compare their outputs, race them, and find what is to blame for a fault."""

import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from specmgr.core import agreement, numerics
from specmgr.core.calls import Argument, Input, Request
from specmgr.core.errors import LoweringError, SpecmgrError, one_line
from specmgr.core.records import Dispatch
from specmgr.core.stats import Rounds
from specmgr.core.worker import in_background
from specmgr.iree.ptx import with_cubins
from specmgr.iree.quirks.unrolling import has_endless_default
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import Expected
from specmgr.measure.records import CompiledModel, Failure, ModelJob, ModelOutputs, ModelRace
from specmgr.model.extract import Lowering
from specmgr.specs.build import Build

_log = logging.getLogger(__name__)

_Suspect = TypeVar("_Suspect")
_Fault = TypeVar("_Fault")

# A build may take this long to compile, and this many times as long as one that it is compared with.
_LEAST_LIMIT_S, _SLOWEST = 120.0, 20


class ModelBench:
    """The one place where whole models are compiled and run, for `tune`, `bench` and `db export`."""

    def __init__(
        self, context: TuneContext, gets_kernel: Callable[[Dispatch], bool] = lambda _: False
    ) -> None:
        """A default that IREE would unroll for minutes is waited for, unless a kernel can take its place."""
        self._context, self._gets_kernel = context, gets_kernel
        self._compiled: dict[Build, Future[CompiledModel]] = {}
        self._stops: dict[Build, threading.Event] = {}
        self._dropped: set[Request] = set()
        """The other sizes at which the untuned model crashes."""
        self.expected: ModelOutputs | None = None
        """Once this is set, every model that races has to agree with it."""
        self.tameness = 0

    def compile_once(
        self, build: Build, expected: Expected = (), after: Future[Any] | None = None
    ) -> Future[CompiledModel]:
        """Compile a build that others will be compared with, once and in the background. `after` goes first."""

        def work() -> CompiledModel:
            concurrent.futures.wait([after] if after else [])
            return self._compile(build, expected, finish=True, limit_s=None, stop=stop)

        if build not in self._compiled:
            stop = self._stops[build] = threading.Event()
            self._compiled[build] = in_background(work)
        return self._compiled[build]

    def abort(self, build: Build) -> None:
        """Stop a compilation that `compile_once` has started, and forget it. One that has ended stays."""
        if build in self._compiled and not self._compiled[build].done():
            del self._compiled[build]
            self._context.lower(build).abort(self._stops.pop(build))

    @property
    def compiled_count(self) -> int:
        return sum(model.done() for model in list(self._compiled.values()))

    def compile(self, build: Build, expected: Expected = (), finish: bool = True) -> CompiledModel:
        """Compile a build, and check that it gives the `expected` configs. Unless `finish` is set, stop there."""
        times_s = [done.result().elapsed_s for done in list(self._compiled.values()) if done.done()]
        limit_s = _LEAST_LIMIT_S + _SLOWEST * max(times_s) if times_s else None
        return self._compile(build, expected, finish, limit_s)

    def race(
        self,
        models: Sequence[CompiledModel],
        lowering: Lowering,
        *,
        timed: bool = True,
        time_s: float = math.inf,
        needed: int = 1,
        checked: bool = False,
        first_is_tuned: bool = False,
    ) -> ModelRace:
        """Compare models with the first, and time those that agree with it, unless one of the first `needed` fails.

        Equal modules share one entry, so noise cannot make either lose. `lowering` says how to call the model.
        Models that have each been `checked` against one baseline may differ by twice the tolerance.
        Otherwise the first is that baseline. If it is untuned, a crash of it at another size only drops that size.
        """
        job = self._job(lowering, timed, time_s, checked)
        failed: dict[bytes, Failure] = {}
        may_drop_sizes = not (checked or first_is_tuned)
        models = [replace(one, vmfb=one.vmfb and with_cubins(one.vmfb, one.cubins)) for one in models]

        def fault_of(model: CompiledModel) -> Failure | None:
            return failed.get(model.vmfb) if model.vmfb else Failure("compile_error", model.fault or "")

        while not any(map(fault_of, models[:needed])):
            modules = list(dict.fromkeys(m.vmfb for m in models if m.vmfb and not fault_of(m)))
            race = self._run(job, modules)
            if race.crash:
                race = self._after_crash(job, modules)
            elif may_drop_sizes and _first_crashed(race) and self._drop_crashing_sizes(job, modules[0]):
                job = self._job(lowering, timed, time_s, checked)
                continue
            if any(race.faults):
                failed |= {one: fault for one, fault in zip(modules, race.faults, strict=False) if fault}
                continue

            def spread(table: Sequence[Rounds], modules: list[bytes] = modules) -> list[Rounds]:
                return [table[modules.index(m.vmfb)] if m.vmfb in modules else () for m in models if table]

            return replace(
                race,
                faults=tuple(map(fault_of, models)),
                rounds=spread(race.rounds),
                by_size=list(map(spread, race.by_size)) if lowering.sizes else [],
                by_call=list(map(spread, race.by_call)) if lowering.named_calls else [],
            )
        return ModelRace(tuple(map(fault_of, models)))

    def _compile(
        self,
        build: Build,
        expected: Expected,
        finish: bool,
        limit_s: float | None,
        stop: threading.Event | None = None,
    ) -> CompiledModel:
        try:
            compiler = self._context.lower(build)
        except LoweringError as error:
            return CompiledModel(None, one_line(error))
        spec = build.spec.read().decode() if build.spec else None
        refused = [d for d in compiler.lowering.dispatches if has_endless_default(d) and self._gets_kernel(d)]
        return compiler.build(spec, expected, finish, limit_s, refused, stop)

    def _job(self, lowering: Lowering, timed: bool, time_s: float, checked: bool) -> ModelJob:
        has_repeats = any(call.repeats > 1 for request in lowering.requests for call in request)
        one_weight = (1.0,) if has_repeats or lowering.named_calls else ()
        return ModelJob(
            modules=(),
            requests=lowering.requests,
            other_requests=tuple(one for one in lowering.other_requests if one not in self._dropped),
            parameters=lowering.parameters,
            parameter_files=tuple(self._context.parameter_keys),
            tolerance=(2 if checked else 1) * numerics.tolerance(lowering.dispatches),
            tameness=self.tameness,
            expected=None if checked else self.expected,
            roundoff=agreement.roundoff(lowering.dispatches),
            timed=timed,
            time_s=time_s,
            weights=tuple(size.weight for size in lowering.sizes) or one_weight,
        )

    def _run(self, job: ModelJob, modules: Sequence[bytes]) -> ModelRace:
        own, started = replace(job, modules=tuple(modules)), time.monotonic()
        race = self._context.evaluator.on_device(lambda runner: runner.race_models(own))
        what = "race" if job.timed else "check"
        _log.info("the %s of %d whole models took %.1f s", what, len(modules), time.monotonic() - started)
        return race

    def _drop_crashing_sizes(self, job: ModelJob, baseline: bytes) -> bool:
        """Run a baseline that has crashed at each other size in turn. Return whether any of those was to blame.

        A model need not state all that it assumes of its sizes, so such a size may be one that it never gets.
        One that its framework has run is valid, so there the crash is a fault.
        """
        alone = replace(job, other_requests=(), timed=False)
        valid = job.expected.by_request if job.expected and job.expected.reference != "cpu" else {}
        doubtful = [request for request in job.other_requests if request not in valid]
        if not doubtful or _first_crashed(self._run(alone, [baseline])):
            return False
        for request in doubtful:
            if crash := _first_crashed(self._run(replace(alone, other_requests=(request,)), [baseline])):
                self._dropped.add(request)
                self._context.evaluator.warnings.append(
                    f"the whole model is not checked at {_shapes(request)}, a size that you did not give, "
                    f"since even untuned {crash.message}"
                )
        return not self._dropped.isdisjoint(job.other_requests)

    def _after_crash(self, job: ModelJob, modules: Sequence[bytes]) -> ModelRace:
        """Find whose crash it was by timing the first module alone, and then each other beside it."""
        first, *others = modules
        races = [self._run(job, [first])]
        races += [] if races[0].crash else [self._run(job, [first, other]) for other in others]
        faults = tuple(race.crash or race.faults[-1] for race in races)
        again = ModelRace(faults) if any(faults) else self._run(job, modules)
        if again.crash:
            raise SpecmgrError(
                f"the models cannot be raced together, although each runs: {again.crash.message}"
            )
        return again


def _first_crashed(race: ModelRace) -> Failure | None:
    return next((fault for fault in race.faults[:1] if fault and fault.status == "crash"), None)


def _shapes(request: Request) -> str:
    def shapes(inputs: Sequence[Input]) -> str:
        return ", ".join(str(Argument(one.element, one.shape)) for one in inputs)

    return " and ".join(f"@{call.function}({shapes(call.inputs)})" for call in request)


def bisect(
    good: Sequence[_Suspect],
    suspects: Sequence[_Suspect],
    fault: _Fault,
    fault_of: Callable[[list[_Suspect]], _Fault | None],
) -> dict[_Suspect, _Fault]:
    """Halve the suspects, which cause a fault when they join `good`. Return those that are to blame, with their faults.

    Of two that fail only together, the later is blamed.
    """
    if len(suspects) == 1:
        return {suspects[0]: fault}
    culprits: dict[_Suspect, _Fault] = {}
    for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
        if found := fault_of([*good, *half]):
            culprits |= bisect(good, half, found, fault_of)
        good = [*good, *(suspect for suspect in half if suspect not in culprits)]
    return culprits
