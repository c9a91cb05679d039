"""Load recorded spaces as tasks, and replay a search on them with the scheduler that `tune` uses."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from common import main_dispatch, read, scheduler_for, scratch, search

from specmgr.core.records import IREE, Config, Knobs, Trial
from specmgr.generators.iree import build_space
from specmgr.generators.rules import Candidate
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.replay import Recorded, ReplayBuilder, ReplayRunner, read_recorded_space, recorded_space
from specmgr.options import Options
from specmgr.search.guided import Guided
from specmgr.search.space import Space
from specmgr.search.strategy import Strategy
from specmgr.specs.matcher import Matcher
from specmgr.store import Store
from specmgr.tuning.task import Task


class Lockstep(Evaluator):
    """Ends every batch before the next is chosen, so that a seed always gives the same trials."""

    batch_size = 8
    submitted = 0

    def submit(self, candidate: Candidate) -> None:
        self.submitted += 1
        super().submit(candidate)

    def completed(self, timeout_s: float) -> list[Trial]:
        trials: list[Trial] = []
        while len(trials) < self.submitted:
            trials += super().completed(1)
        self.submitted = 0
        return trials


class ByEstimate(Strategy):
    """Tries the tilings in the order of the analytic estimate, and learns nothing."""

    name = "estimate"

    def propose(self) -> Iterator[Knobs]:
        return iter(self.by_estimate())


OTHERS = {"estimate": ByEstimate, "forest": Guided}
"""What the searches of `tune` are compared with."""


@dataclass(frozen=True)
class Recording:
    """A task whose space holds only the recorded configs, and what became of each."""

    name: str
    task: Task
    results: Mapping[Config, Recorded]

    @classmethod
    def load(cls, path: Path) -> "Recording":
        header, results = read_recorded_space(path)
        name = path.name.partition(".")[0]
        with scratch() as folder:
            (kernel := folder / "kernel.mlir").write_text(header.get("mlir") or _kernel_text(path, name))
            lowering, chip = read(kernel, header["target"])
        chip = replace(chip, compute_units=header.get("compute_units", chip.compute_units))
        dispatch = main_dispatch(lowering.dispatches)
        return cls(
            name,
            Task((dispatch,), Matcher(), {IREE: recorded_space(build_space(dispatch, chip), results)}),
            results,
        )

    def times_us(self) -> np.ndarray:
        """Return each tiling's time, which is infinite if it failed."""
        found = (self.results[self.task.space.config(tiling)].times_us for tiling in self.task.space.tilings)
        return np.array([min(own, default=np.inf) for own in found])

    def score(self, options: Options, strategy: Callable[[Space, int], Strategy] | None = None) -> float:
        """Return the best time over the best that a search finds. Configs are timed, whatever they spill."""
        builder = ReplayBuilder(lambda dispatch, config: self.results[config])
        evaluator = Lockstep([builder], [ReplayRunner()], max_spill_bytes=sys.maxsize)
        with Store(Path(":memory:")) as store, contextlib.closing(evaluator):
            scheduler = scheduler_for([self.task], evaluator, store, options)
            [state] = scheduler.states
            if strategy:
                state.strategies[IREE] = strategy(self.task.space, options.seed)
            search(scheduler)
        best_us = min(time_us for result in self.results.values() for time_us in result.times_us)
        return best_us / min(trial.median_us for trial in state.own_trials.values() if trial.median_us)


def _kernel_text(path: Path, name: str) -> str:
    for folder in (path.parent, path.parent / "../kernels"):
        if (kernel := folder / f"{name}.mlir").exists():
            return kernel.read_text()
    raise SystemExit(f"there is no {name}.mlir beside {path} or in ../kernels")
