"""Prove that the untuned model compiles, runs and agrees with its reference. Repair it, or say which layer is wrong.

Every later build is compared with that reference and with the untuned model, so all rest on this.
"""

import concurrent.futures
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from specmgr.core.records import Dispatch
from specmgr.measure.context import TuneContext, check_basis
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.protocols import Expected
from specmgr.measure.records import MOST_TAMENESS, CompiledModel, Failure, Weakness
from specmgr.measure.reference import Computed
from specmgr.measure.reference.job import NoReferenceError
from specmgr.model.extract import Lowering
from specmgr.results import (
    REFERENCE_WORDS,
    ModelResult,
    ReferenceName,
    UnprovedError,
    WrongDispatchError,
    layer_words,
)
from specmgr.specs.build import Build
from specmgr.tuning.dispatch_checks import DispatchChecks
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import DefaultCheck
from specmgr.tuning.uncompilable import compiles_with_a_rule, failing_defaults

_log = logging.getLogger(__name__)

Repaired = Callable[[], tuple[Build, Expected]]
"""Returns an untuned build with the repairs that have been found by now."""

_TICK_S = 0.1
# A model that takes longer to compile may have a default that never ends.
_SLOW_COMPILE_S = 120.0
_IF_UNCHECKED = (
    "If it needs real data, give --input and --parameters. `--allow unchecked` writes the spec all the same"
)


class Proof:
    """What a run knows of whether its model is right."""

    def __init__(
        self,
        context: TuneContext,
        bench: ModelBench,
        scheduler: Scheduler,
        whole_on_cpu_s: float,
        allows_unchecked: bool,
    ) -> None:
        """If the CPU needs over `whole_on_cpu_s` for the whole model, each dispatch is compared with it instead."""
        self._context, self.bench, self._scheduler = context, bench, scheduler
        self._whole_on_cpu_s, self._allows_unchecked = whole_on_cpu_s, allows_unchecked
        self.dispatches = DispatchChecks(context, scheduler)
        self.warnings: list[str] = []
        self.found = ModelResult()
        """Its fields that describe the check."""
        self._before_giving_up: ModelResult | None = None
        self._untried = list(context.references.names) if context.references else []
        self._running: tuple[ReferenceName, Computed] | None = None
        self._running_since_s = 0.0
        self._framework_error: str | None = None
        self._faults: dict[Build, Failure | None] = {}
        self._latest: Build | None = None
        self._slow_at_s: float | None = None
        """When the latest build will count as slow to compile, unless it has already."""

    def start(self, lowering: Lowering) -> None:
        """Have the first reference compute the model's outputs in the background, unless it has begun."""
        if self._context.references and self._untried == self._context.references.names:
            self._start_next(lowering)

    def start_dispatches(self, lowering: Lowering) -> None:
        """Start comparing the dispatches with the CPU, if the whole model will not show enough."""
        if self._needs_each_dispatch(lowering) or self._patience_s == 0:
            self.dispatches.start(lowering.dispatches, is_searching=True)

    def wait_for_quiet(self) -> None:
        """Let the reference end before anything is timed, where it would take cores or power from the device."""
        if self._running and self._context.evaluator.pauses_builders:
            concurrent.futures.wait([self._running[1]], self._patience_s)

    def compile(self, repaired: Repaired, after: Future[Any] | None = None) -> Future[CompiledModel]:
        """Start compiling the untuned model, unless that has begun. A build that lacks a new repair is stopped."""
        build, expected = repaired()
        if build != self._latest:
            if self._latest and self._latest.untuned == build.untuned:
                self.bench.abort(self._latest)
            self._latest, self._slow_at_s = build, time.monotonic() + _SLOW_COMPILE_S
        return self.bench.compile_once(build, expected, after)

    def advance(self, repaired: Repaired, tuned: Lowering) -> bool:
        """Start whatever `require` will need, and return whether all of that is done."""
        compiled, build = self.compile(repaired), repaired()[0]
        if compiled.done() and compiled.result().fault:
            self._check(repaired)
            # With a repair, the search goes on while the model is compiled again.
            return repaired()[0] == build
        self._repair_if_slow(repaired, wait=False)
        self.start_dispatches(tuned)
        has_reference = not self._running or self._running[1].done()
        if is_late := not has_reference and self._patience_s == 0:
            untuned = self._context.lower(repaired()[0]).lowering
            self.dispatches.start(untuned.dispatches, is_searching=True)
        is_all_done = (has_reference or is_late) and self.dispatches.is_idle
        return compiled.done() and is_all_done and not self.dispatches.awaits_kernels

    def require(self, repaired: Repaired, tuned: Lowering, advice: str) -> None:
        """Raise an error unless the untuned model is right. `advice` is for one that does not compile.

        `tuned` has the dispatches that will be delivered. Under chosen options, those are not the untuned model's.
        """
        suspect = self._context.lower(repaired()[0]).lowering
        if not (fault := self.baseline_fault(repaired)) and self._needs_each_dispatch(tuned):
            if fault := _wrong_dispatch(self.dispatches.doubts(tuned.dispatches)):
                suspect = tuned
            else:
                fault = self.baseline_fault(repaired)
        if fault and fault.status == "wrong_result":
            self.found = replace(self.found, reference_matches=False)
            problem = f"IREE MISCOMPILES this model, so nothing was written: {fault.message}"
            blame = self._blame(suspect)
            if suspect is tuned:
                raise WrongDispatchError(f"{problem}.\n{blame}.", f"IREE MISCOMPILES the model. {blame}")
            raise UnprovedError(f"{problem}.\n{blame}.")
        if fault and fault.status == "compile_error" and not self._allows_unchecked:
            raise UnprovedError(f"{fault.message}\n{advice}.")
        if fault:
            self.give_up(f"even untuned, {fault.message}")
        elif self.found.unchecked:
            self.give_up(self.found.unchecked)
        elif self.found.reference:
            self.found = replace(self.found, reference_matches=True)

    def give_up(self, reason: str) -> None:
        """End the run, since the whole model cannot be checked, unless the user has allowed that."""
        self._before_giving_up, self.found = self.found, ModelResult(unchecked=reason)
        if not self._allows_unchecked:
            raise UnprovedError(
                f"the model cannot be checked, so nothing was written: {reason}.\n{_IF_UNCHECKED}."
            )

    def try_again(self) -> None:
        """Take back `give_up`, since the model may work under other options."""
        self.found, self._before_giving_up = self._before_giving_up or self.found, None

    def baseline_fault(self, repaired: Repaired) -> Failure | None:
        """Check the build that others are compared with, and repair its defaults for as long as that helps."""
        while (build := repaired()[0]) not in self._faults:
            self._check(repaired)
        return self._faults[build]

    def _check(self, repaired: Repaired) -> None:
        """Note the fault of the build with the repairs so far, unless that is known. This may find more repairs."""
        if (build := repaired()[0]) in self._faults:
            return
        lowering = self._context.lower(build).lowering
        self._repair_if_slow(repaired, wait=True)
        if repaired()[0] != build:
            return
        if (model := self.compile(repaired).result()).fault:
            fault = self._compile_fault(model.fault, lowering.dispatches)
        elif self._context.device:
            self.await_reference(lowering)
            fault = self._dispatch_fault(lowering) if self.found.by_dispatch else None
            if repaired()[0] != build:  # The comparison of each dispatch has found a repair.
                return
            fault = fault or self._run_fault(model, lowering)
        else:
            fault = None
        if fault and fault.status != "compile_error":
            faulty = [
                dispatch for dispatch, check in self.dispatches.doubts(lowering.dispatches) if check.fault
            ]
            if fault.status == "crash":
                fault = replace(fault, message=fault.message + self._cause_of_crash(faulty))
        _log.info("the untuned model: %s", fault.message if fault else "no fault")
        self._faults[build] = fault

    def _cause_of_crash(self, faulty: Sequence[Dispatch]) -> str:
        """The framework's error comes first, since it may name an input that is out of range."""
        if self._framework_error:
            return f", and {self._framework_error}"
        return f". The likely cause is {_layer(faulty[0])}" if faulty else ""

    def _repair_if_slow(self, repaired: Repaired, wait: bool) -> None:
        """If the model is slow to compile, try to repair each default that runs out of time on its own."""
        compiled = self.compile(repaired)
        if not self._context.device or self._slow_at_s is None:
            return
        left_s = max(self._slow_at_s - time.monotonic(), 0)
        if (wait or not left_s) and not concurrent.futures.wait([compiled], left_s).done:
            self._slow_at_s, dispatches = None, self._context.lower(repaired()[0]).lowering.dispatches
            failing = failing_defaults(self._context.evaluator, self._scheduler, dispatches, "")
            self.dispatches.doubts([one for one, failure in failing if failure.status == "compile_timeout"])

    def await_reference(self, lowering: Lowering) -> None:
        """Go through the references until one serves, and have the bench hold every build to it."""
        self.start(lowering)
        while self._running:
            name, computed = self._running
            concurrent.futures.wait([computed], self._patience_s)
            # The CPU's whole model is waited for only until its dispatches, one by one, leave no doubt.
            if not computed.done():
                self.dispatches.start(lowering.dispatches)
            while not (computed.done() or self.dispatches.is_idle):
                concurrent.futures.wait([computed], _TICK_S)
            if computed.done() or self.dispatches.doubts(lowering.dispatches):
                problem = self._take(computed)
            else:
                problem = "it takes too long"
            self._running = None
            if problem and name == "cpu":
                _log.info("each dispatch is compared with the CPU, in place of the whole model: %s", problem)
                assert self._context.references is not None
                self._context.references.close()
                self.found = ModelResult(reference="cpu", by_dispatch=True)
            elif problem and self._untried:
                self.warnings.append(
                    f"{problem}. So its outputs are compared with those of its build for the CPU"
                )
                self._start_next(lowering)
            elif problem:
                self.found = ModelResult(unchecked=problem)

    def _start_next(self, lowering: Lowering) -> None:
        if self._context.references and self._untried:
            name = self._untried.pop(0)
            self._running = name, self._context.references.start(name, lowering)
            self._running_since_s = time.monotonic()

    @property
    def _patience_s(self) -> float | None:
        """How much longer to wait for the reference. A framework has no limit, since nothing else is as good."""
        is_cpu = self._running and self._running[0] == "cpu"
        return max(self._running_since_s + self._whole_on_cpu_s - time.monotonic(), 0) if is_cpu else None

    def _take(self, computed: Computed) -> str | None:
        """Wait for a reference and use it, or else say why another has to take its place."""
        try:
            outputs = computed.result()
        except NoReferenceError as error:
            if self._running and self._running[0] != "cpu":
                self._framework_error = str(error)
            return str(error)
        if outputs is Weakness.UNSTABLE:
            return str(outputs)
        if isinstance(outputs, Weakness):
            self.found = ModelResult(unchecked=_weak(outputs))
        else:
            self.bench.expected, self.bench.tameness = outputs, outputs.tameness
            self.found = ModelResult(reference=outputs.reference)
        return None

    def _needs_each_dispatch(self, lowering: Lowering) -> bool:
        """Synthetic weights can leave a model's outputs nearly the same whatever its early layers compute."""
        references, files = self._context.references, self._context.parameter_keys
        has_cpu = references is not None and "cpu" in references.names
        return has_cpu and (self.found.by_dispatch or check_basis(lowering, files).synthetic_weights > 0)

    def _dispatch_fault(self, lowering: Lowering) -> Failure | None:
        """Let the dispatches stand in for the whole model, which takes every one of them."""
        doubts = self.dispatches.doubts(lowering.dispatches)
        fault = _wrong_dispatch(doubts)
        if doubts and not fault:
            dispatch, check = doubts[0]
            reason = (
                f"the CPU is no reference for the whole model, nor for {_layer(dispatch)}: {check.finding}"
            )
            self.found = ModelResult(unchecked=reason)
        return fault

    def _run_fault(self, model: CompiledModel, lowering: Lowering) -> Failure | None:
        """Run a model. Where no reference has chosen the data, tame that until the outputs are finite."""
        bench = self.bench
        race = bench.race([model], lowering, timed=False)
        if bench.expected or self.found.unchecked:
            return race.faults[0]
        while race.weakness is Weakness.NOT_FINITE and bench.tameness < MOST_TAMENESS:
            bench.tameness += 1
            race = bench.race([model], lowering, timed=False)
        if race.weakness:
            bench.tameness, self.found = 0, ModelResult(unchecked=_weak(race.weakness))
        return race.faults[0]

    def _compile_fault(self, fault: str, dispatches: Sequence[Dispatch]) -> Failure | None:
        """Look for a rule for each default that does not compile, and stop at the first that has none."""
        evaluator, runs, mended = self._context.evaluator, self._context.device is not None, False
        for dispatch, failure in failing_defaults(evaluator, self._scheduler, dispatches, fault):
            if runs:
                mended = self._scheduler.latest_like(dispatch) is not None and not self.dispatches.doubts(
                    [dispatch]
                )
            elif mended := compiles_with_a_rule(evaluator, self._scheduler, dispatch):
                self.warnings.append(
                    f"IREE's own config for {_layer(dispatch)} does not compile, but others do. "
                    "Tune on the device, which writes a rule for it"
                )
            if not mended:
                return Failure("compile_error", f"IREE cannot compile {_layer(dispatch)}: {failure.message}")
        return None if mended and not runs else Failure("compile_error", fault)

    def _blame(self, lowering: Lowering) -> str:
        """Say which layer of a model that is wrong is at fault."""
        for dispatch, check in self.dispatches.doubts(lowering.dispatches):
            if check.fault:
                cure = "No config that was tried repairs it"
                if not self._scheduler.latest_like(dispatch):
                    cure = "It has no repair, since it has no other config or --only leaves it out"
                return f"The fault is in {_layer(dispatch)}: {check.fault.message}. {cure}"
        reference, references = self.found.reference, self._context.references
        place = (
            references and reference != "cpu" and references.first_wrong_layer(lowering, self.bench.tameness)
        )
        if reference and place:
            return f"IREE departs from {REFERENCE_WORDS[reference]} {place}"
        return "No dispatch is wrong on its own, so the fault lies in how IREE puts them together"


def _wrong_dispatch(doubts: Sequence[tuple[Dispatch, DefaultCheck]]) -> Failure | None:
    is_wrong = any(check.fault and check.fault.status == "wrong_result" for _, check in doubts)
    return Failure("wrong_result", "a dispatch's outputs differ from those of the CPU") if is_wrong else None


def _layer(dispatch: Dispatch) -> str:
    return layer_words(dispatch.name, dispatch.origin)


def _weak(weakness: Weakness) -> str:
    return f"{weakness}, even on tamer inputs" if weakness is Weakness.NOT_FINITE else str(weakness)
