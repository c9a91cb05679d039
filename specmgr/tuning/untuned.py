"""Time what a run does not tune: the probes of the device's peaks, and the dispatches that are skipped."""

import concurrent.futures
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future

from specmgr.core.errors import SpecmgrError
from specmgr.core.graph import Graph
from specmgr.core.records import Dispatch, Trial, failure_phrase
from specmgr.core.worker import in_background
from specmgr.generators.rules import Candidate
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import ModelCompiler
from specmgr.search.cost_model.roofline import Peaks, read_peaks


class UntunedTimes:
    """Hands the scheduler default configs to time, and keeps their times and the peaks that follow from them."""

    def __init__(self) -> None:
        self.times_us: dict[str, float] = {}
        self._uses_wgmma = False
        self._probed: Peaks | None = None
        self._problem: str | None = None
        self._coming: Future[Mapping[str, Dispatch]] | None = None
        self._probes: Mapping[str, Dispatch] = {}
        self.failures: dict[str, Trial] = {}
        self.skipped: list[Dispatch] = []
        self._urgent: list[Dispatch] = []
        self._waiting: list[Dispatch] = []
        self._pending: set[str] = set()
        self._cut_off = 0

    @property
    def peaks(self) -> Peaks | None:
        return self._probed.with_wgmma() if self._probed and self._uses_wgmma else self._probed

    @property
    def is_done(self) -> bool:
        return not (self._coming or self._waiting or self._urgent or self._pending)

    @property
    def skipped_us(self) -> float:
        return sum(dispatch.mean_calls * self.times_us.get(dispatch.id, 0) for dispatch in self.skipped)

    @property
    def has_all_skipped(self) -> bool:
        """Whether every skipped dispatch has been timed, or has failed."""
        return all(dispatch.id in self.times_us or dispatch.id in self.failures for dispatch in self.skipped)

    @property
    def warnings(self) -> list[str]:
        found = []
        if self._problem and not self.peaks:
            found.append(
                f"the device's peak rates could not be measured, so no dispatch has a floor: {self._problem}"
            )
        if self._cut_off:
            found.append(
                f"the run ended before {self._cut_off} skipped dispatches were timed, so the shares leave them out; "
                "a larger --budget would time them"
            )
        return found

    @property
    def backlog(self) -> int:
        return len(self._urgent) + len(self._pending)

    def probe(self, compiler: ModelCompiler) -> Future[Mapping[str, Dispatch]] | None:
        """Have the probes made, unless they have been. Return what to wait for before using the compiler."""
        if not (self._coming or self._probes or self._problem):
            self._coming = in_background(compiler.probes)
        return self._coming

    def set_peaks_for(self, dispatches: Iterable[Dispatch]) -> None:
        """Have the peaks count the instructions that these dispatches' target adds to the probes'."""
        graphs = (dispatch.graph for dispatch in dispatches)
        self._uses_wgmma = any(isinstance(own, Graph) and own.target.has_wgmma for own in graphs)

    def skip(self, dispatches: Sequence[Dispatch], stored_us: Mapping[str, float]) -> None:
        """Time the model's skipped dispatches in turns with the search. `stored_us` stands in until then."""
        self.skipped = list(dispatches)
        self._waiting = [d for d in dispatches if d.id not in self.times_us and d.id not in self.failures]
        self.times_us = {**stored_us, **self.times_us}

    def add(self, dispatches: Iterable[Dispatch]) -> None:
        """Have more dispatches timed, ahead of any search, unless they have been or are being timed."""
        known = {*self.times_us, *self.failures, *self._pending, *(dispatch.id for dispatch in self._urgent)}
        self._urgent += (dispatch for dispatch in dispatches if dispatch.id not in known)

    def due(self) -> list[Candidate]:
        """Return the dispatches that were added, and the probes once they have been made."""
        urgent, self._urgent = self._send(self._urgent), []
        if self._coming is None or not self._coming.done():
            return urgent
        try:
            self._probes = self._coming.result()
        except SpecmgrError as error:
            self._problem = str(error)
        self._coming = None
        return self._send(list(self._probes.values())) + urgent

    def probes_again(self) -> list[Candidate]:
        """After the search has been cancelled, return the probes that had not ended, and give up on the rest."""
        cancelled = [probe for probe in self._probes.values() if probe.id in self._pending]
        left = (d for d in self.skipped if d.id in self._pending or d in self._waiting)
        self._cut_off = sum(dispatch.id not in self.times_us for dispatch in left)
        self._waiting, self._urgent, self._pending = [], [], set()
        if self._coming:
            concurrent.futures.wait([self._coming])
        return self._send(cancelled) + self.due()

    def ask(self, count: int) -> list[Candidate]:
        """Return some of the skipped dispatches."""
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        return self._send(batch)

    def is_probe(self, key: str) -> bool:
        return any(probe.id == key for probe in self._probes.values())

    def tell(self, trial: Trial) -> None:
        self._pending.discard(trial.dispatch)
        if trial.median_us is not None:
            self.times_us[trial.dispatch] = trial.median_us
        else:
            self.failures[trial.dispatch] = trial
        if not self.is_probe(trial.dispatch):
            return
        if trial.median_us is None:
            self._problem = f"a probe {failure_phrase(trial.status)}: {trial.message}"
        if not any(map(self.is_probe, self._pending)):
            self._probed = read_peaks(self._probes, self.times_us)

    def _send(self, dispatches: Sequence[Dispatch]) -> list[Candidate]:
        self._pending.update(dispatch.id for dispatch in dispatches)
        return [Candidate(dispatch) for dispatch in dispatches]


def measure_peaks(evaluator: Evaluator, compiler: ModelCompiler, warnings: list[str]) -> Peaks | None:
    """Time the probes on an evaluator that has no other trials under way."""
    untuned = UntunedTimes()
    untuned.set_peaks_for(compiler.lowering.dispatches)
    untuned.probe(compiler)
    for candidate in untuned.probes_again():
        evaluator.submit(candidate)
    while not untuned.is_done:
        for trial in evaluator.completed(timeout_s=1):
            untuned.tell(trial)
    warnings += untuned.warnings
    return untuned.peaks
