"""Record trials on the layers of `layers.py`, as one space file for each. This needs a GPU.

Most trials are those of a guided search, since the fast configs are the ones that a model has to tell apart.
The others are random, so that it also sees what makes a config slow.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from common import WIDE_SPACES, main_dispatch, scheduler_for, search
from layers import LAYERS

from specmgr.core.files import Source
from specmgr.core.records import IREE, Knobs
from specmgr.measure.context import TuneContext, open_context
from specmgr.measure.replay import write_recorded_space
from specmgr.model.extract import Selection
from specmgr.options import Options
from specmgr.search.guided import Guided
from specmgr.store import Store
from specmgr.tuning.baseline import with_known_repair
from specmgr.tuning.plan import make_plan
from specmgr.tuning.task import Task

# Every layer gets this many more trials at a time, so that all have had about as many when the time is up.
TRIALS_PER_ROUND = 12
RANDOM_EVERY = 3
# The chance that a random config has each of its fine knobs changed.
FINE_CHANCE = 0.25


class Exploring(Guided):
    """A guided search that never gives up, and that mixes in random configs."""

    stops_early = False

    @functools.cached_property
    def _ranked(self) -> list[Knobs]:
        return self.by_estimate()

    def propose(self) -> Iterator[Knobs]:
        ranked = self._ranked
        for knobs in filter(self.is_new, super().propose()):
            if self.random.randrange(RANDOM_EVERY) == 0:
                yield self._varied(ranked[int(len(ranked) * self.random.random() ** 3)])
            yield knobs

    def _varied(self, tiling: Knobs) -> Knobs:
        changed = (choice for choice in self.space.fine(tiling).items() if self.random.random() < FINE_CHANCE)
        return {**tiling, **{name: self.random.choice(values) for name, values in changed}}


def tasks_of(context: TuneContext, names: list[str]) -> dict[str, Task]:
    """Return each layer's task. A default that IREE is known to miscompile is replaced."""
    tasks = {}
    for name in names:
        dispatch = main_dispatch(
            [d for d in context.lower(context.own).lowering.dispatches if d.name.startswith(name)]
        )
        [task] = make_plan([dispatch], context.chip).tasks
        tasks[name] = with_known_repair(task, context.chip)
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    parser.add_argument("--target", default="sm_80")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--trials", type=int, default=400, help="the most for each layer")
    parser.add_argument("--output", type=Path, default=WIDE_SPACES)
    arguments, started = parser.parse_args(), time.monotonic()
    options = Options(target=arguments.target, search="quick", compile_timeout_s=10)
    source = Source("layers.mlir", "\n".join(LAYERS[name] for name in arguments.layers).encode())
    with (
        open_context(source, options, Selection(), compiles=True, runs=True) as context,
        Store(Path(":memory:")) as store,
    ):
        tasks = tasks_of(context, arguments.layers)
        scheduler = scheduler_for(list(tasks.values()), context.evaluator, store, options)
        for state in scheduler.states:
            state.strategies[IREE], state.most_trials = Exploring(state.task.space, 0), 1
        reached = itertools.count(TRIALS_PER_ROUND, TRIALS_PER_ROUND)

        def goes_on() -> bool:
            waiting = (state for state in scheduler.states if not state.failure)
            if all(s.stats.asked >= min(s.most_trials, len(s.task.space.tilings)) for s in waiting):
                most = min(next(reached), arguments.trials)
                for state in scheduler.states:
                    state.most_trials = most
            return time.monotonic() - started < arguments.seconds

        search(scheduler, goes_on)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, state in zip(tasks, scheduler.states, strict=True):
        print(f"{name:48} {state.failure or dict(state.statuses)}")
        if state.default_us:
            header = {
                "kernel": name,
                "card": context.product,
                "target": context.target.name,
                "mlir": LAYERS[name],
            }
            header["compute_units"] = context.chip.compute_units
            write_recorded_space(arguments.output / f"{name}.jsonl.gz", header, state.own_trials.values())


if __name__ == "__main__":
    main()
