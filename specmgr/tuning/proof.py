"""Prove that the untuned model compiles, runs and agrees with its reference. Repair it, or say which layer is wrong.

Every later build is compared with that reference and with the untuned model, so all rest on this.
"""

import concurrent.futures
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from specmgr.core.deadline import Deadline
from specmgr.core.records import Dispatch
from specmgr.generators.rules import Candidate
from specmgr.measure.context import TuneContext, check_basis
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.protocols import Expected
from specmgr.measure.records import MOST_TAMENESS, CompiledModel, Failure, ModelOutputs, Weakness
from specmgr.measure.reference import Computed
from specmgr.measure.reference.job import NoReferenceError
from specmgr.model.extract import Lowering
from specmgr.results import REFERENCE_WORDS, ModelResult, ReferenceName, UnprovedError, layer_words
from specmgr.specs.build import Build
from specmgr.tuning.baseline import varied_configs
from specmgr.tuning.dispatch_checks import DispatchChecks
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import TaskState

_log = logging.getLogger(__name__)

Repaired = Callable[[], tuple[Build, Expected]]
"""Returns an untuned build with the repairs that have been found by now."""

_ALLOW = "Add `--allow unchecked` to write the spec all the same"


@dataclass
class Proof:
    """What a run knows of whether its model is right."""

    context: TuneContext
    bench: ModelBench
    scheduler: Scheduler
    whole_on_cpu: Deadline
    """If the CPU has not run the whole model by then, each dispatch is compared with it instead."""
    allows_unchecked: bool
    warnings: list[str] = field(default_factory=list)
    found: ModelResult = field(default_factory=ModelResult)
    """Its fields that describe the check."""
    _names: list[ReferenceName] | None = None
    """The references that have yet to be ruled out, once the first has been started."""
    _computed: Computed | None = None
    _faults: dict[Build, Failure | None] = field(default_factory=dict)
    dispatches: DispatchChecks = field(init=False)

    def __post_init__(self) -> None:
        self.dispatches = DispatchChecks(self.context, self.scheduler)

    def start(self, lowering: Lowering) -> None:
        """Have the reference compute the model's outputs in the background, unless it has begun."""
        if self._names is None:
            self._names = list(self.context.references.names) if self.context.references else []
            self._start_next(lowering)

    def start_dispatches(self, lowering: Lowering) -> None:
        """Start comparing the dispatches that are being tuned with the CPU, if the whole model will not show enough."""
        if self._needs_each_dispatch(lowering):
            self.dispatches.start(lowering.dispatches)

    def wait_for_quiet(self) -> None:
        """Let the reference end before anything is timed, where it would take cores or power from the device."""
        if self._computed and self.context.evaluator.pauses_builders:
            concurrent.futures.wait([self._computed], self._patience_s)

    def is_ready(self, repaired: Repaired) -> bool:
        """Whether `require` would not have to wait. This starts compiling the build."""
        compiled = self.bench.compile_once(*repaired())
        has_reference = not self._computed or self._computed.done() or self._patience_s == 0
        return compiled.done() and (
            (has_reference and self.dispatches.is_idle) or bool(compiled.result().fault)
        )

    def require(self, repaired: Repaired, tuned: Lowering, advice: str) -> None:
        """Raise an error unless the untuned model is right. `advice` is for one that does not compile.

        `tuned` has the dispatches that will be delivered. Under chosen options, those are not the untuned model's.
        """
        if not (fault := self.baseline_fault(repaired)) and self._needs_each_dispatch(tuned):
            for dispatch, check in self.dispatches.doubts(tuned.dispatches):
                if check.fault and check.fault.status == "wrong_result":
                    self.give_up(
                        f"{_layer(dispatch)} differs from the CPU with every config: {check.fault.message}"
                    )
            fault = self.baseline_fault(repaired)
        if fault and fault.status == "wrong_result":
            self.found = replace(self.found, reference_matches=False)
            lowering = self.context.lower(repaired()[0]).lowering
            raise UnprovedError(
                f"IREE MISCOMPILES this model, so nothing was written: {fault.message}. {self._blame(lowering)}"
            )
        if fault and fault.status == "compile_error" and not self.allows_unchecked:
            raise UnprovedError(f"{fault.message}\n{advice}.")
        if fault:
            self.give_up(f"even untuned, {fault.message}")
        elif self.found.unchecked:
            self.give_up(self.found.unchecked)
        elif self.found.reference:
            self.found = replace(self.found, reference_matches=True)

    def give_up(self, reason: str) -> None:
        """End the run, since the whole model cannot be checked, unless the user has allowed that."""
        self.found = replace(self.found, reference=None, reference_matches=None, unchecked=reason)
        if not self.allows_unchecked:
            data = "If it needs real data, give --input and --parameters"
            raise UnprovedError(
                f"the model cannot be checked, so nothing was written: {reason}.\n{data}. {_ALLOW}."
            )

    def baseline_fault(self, repaired: Repaired) -> Failure | None:
        """Check the build that others are compared with, and repair its defaults for as long as that helps."""
        while (build := repaired()[0]) not in self._faults:
            model, lowering = (
                self.bench.compile_once(*repaired()).result(),
                self.context.lower(build).lowering,
            )
            if model.fault:
                fault = self._compile_fault(model.fault, lowering.dispatches)
            elif not self.context.device:
                fault = None
            elif not (fault := self.await_reference(lowering)):
                if repaired()[0] != build:  # The comparison of each dispatch has found a repair.
                    continue
                if (fault := self._run_fault(model, lowering)) and fault.status == "wrong_result":
                    self.dispatches.doubts(lowering.dispatches)
            _log.info("the untuned model: %s", fault.message if fault else "no fault")
            self._faults[build] = fault
        return self._faults[build]

    def _needs_each_dispatch(self, lowering: Lowering) -> bool:
        """Synthetic weights can leave a model's outputs nearly the same whatever its early layers compute."""
        references, files = self.context.references, self.context.parameter_keys
        has_cpu = references is not None and "cpu" in references.names
        return has_cpu and (self.found.by_dispatch or check_basis(lowering, files).synthetic_weights > 0)

    @property
    def _patience_s(self) -> float | None:
        """How much longer to wait for the reference. A framework is waited for, since nothing else is as good."""
        return max(self.whole_on_cpu.left_s, 0) if self._names == ["cpu"] else None

    def _start_next(self, lowering: Lowering) -> None:
        references = self.context.references
        self._computed = references.start(self._names[0], lowering) if references and self._names else None

    def await_reference(self, lowering: Lowering) -> Failure | None:
        """Go through the references until one serves. Return the fault of a dispatch, if the CPU has shown one."""
        self.start(lowering)
        while self._names and self._computed:
            concurrent.futures.wait([self._computed], self._patience_s)
            if self._names == ["cpu"] and not (
                self._computed.done() and not self._why_useless(self._computed)
            ):
                return self._by_dispatch(self._computed, lowering)
            if not (reason := self._why_useless(self._computed)):
                self._take(self._computed.result())
                return None
            del self._names[0]
            if self._names:
                self.warnings.append(
                    f"{reason}. So its outputs are compared with those of its build for the CPU"
                )
            else:
                self.found = replace(self.found, unchecked=reason)
            self._start_next(lowering)
        return None

    def _by_dispatch(self, whole: Computed, lowering: Lowering) -> Failure | None:
        """Compare each dispatch with the CPU. If that leaves a doubt, the whole model has to be waited for."""
        _log.info("each dispatch is compared with the CPU, from %.1f s", self.whole_on_cpu.elapsed_s)
        doubts = self.dispatches.doubts(lowering.dispatches)
        if doubts and not self._why_useless(whole):
            self._take(whole.result())
            return None
        assert self.context.references is not None
        self.context.references.close()
        self._computed, self.found = None, ModelResult(reference="cpu", by_dispatch=True)
        if any(check.fault for _, check in doubts):
            return Failure("wrong_result", "a dispatch's outputs differ from those of the CPU")
        for dispatch, check in doubts[:1]:
            reason = f"{self._why_useless(whole)}, and as for {_layer(dispatch)}, {check.finding}"
            self.found = ModelResult(unchecked=reason)
        return None

    def _why_useless(self, computed: Computed) -> str | None:
        """Wait for a reference, and say why another has to take its place."""
        try:
            return str(Weakness.UNSTABLE) if computed.result() is Weakness.UNSTABLE else None
        except NoReferenceError as error:
            return str(error)

    def _take(self, outputs: ModelOutputs | Weakness) -> None:
        self._computed = None
        if isinstance(outputs, Weakness):
            self.found = ModelResult(unchecked=_weak(outputs))
        else:
            self.bench.expected, self.bench.tameness = outputs, outputs.tameness
            self.found = ModelResult(reference=outputs.reference)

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
        mended = False
        for dispatch, failure in self._uncompilable(fault, dispatches):
            found = self.scheduler.latest_like(dispatch)
            if not (mended := found is not None and self._mends(dispatch, found[0])):
                return Failure("compile_error", f"IREE cannot compile {_layer(dispatch)}: {failure.message}")
            if not self.context.device:
                self.warnings.append(
                    f"IREE's own config for {_layer(dispatch)} does not compile, but others do. "
                    "A run on the device writes a rule for it"
                )
        return None if mended and not self.context.device else Failure("compile_error", fault)

    def _uncompilable(self, fault: str, dispatches: Sequence[Dispatch]) -> Iterator[tuple[Dispatch, Failure]]:
        """Compile the defaults a few at a time, starting with those at the place which the compiler has named."""

        def is_named(dispatch: Dispatch) -> bool:
            return any(place and place in fault for place in (dispatch.origin.node, dispatch.origin.source))

        evaluator, waiting = self.context.evaluator, iter(sorted(dispatches, key=is_named, reverse=True))
        while batch := list(itertools.islice(waiting, 2 * len(evaluator.builders))):
            members = (found[1] if (found := self.scheduler.latest_like(d)) else d for d in batch)
            built = evaluator.build([Candidate(member) for member in members])
            yield from ((d, one) for d, one in zip(batch, built, strict=True) if isinstance(one, Failure))

    def _mends(self, dispatch: Dispatch, state: TaskState) -> bool:
        if self.context.device:
            return not self.dispatches.doubts([dispatch])
        candidates = [state.task.candidate(state.task.representative, one) for one in varied_configs(state)]
        return not all(isinstance(built, Failure) for built in self.context.evaluator.build(candidates))

    def _blame(self, lowering: Lowering) -> str:
        """Say which layer of a model that is wrong is at fault."""
        for dispatch, check in self.dispatches.doubts(lowering.dispatches):
            if check.fault:
                return f"The fault is in {_layer(dispatch)}: {check.fault.message}. No config that was tried repairs it"
        reference, references = self.found.reference, self.context.references
        place = (
            references and reference != "cpu" and references.first_wrong_layer(lowering, self.bench.tameness)
        )
        if reference and place:
            return f"IREE departs from {REFERENCE_WORDS[reference]} {place}"
        return "No dispatch is wrong on its own, so the fault lies in how IREE puts them together"


def _layer(dispatch: Dispatch) -> str:
    return layer_words(dispatch.name, dispatch.origin)


def _weak(weakness: Weakness) -> str:
    return f"{weakness}, even on tamer inputs" if weakness is Weakness.NOT_FINITE else str(weakness)
