"""Measure what the driver spends on each trial: the search, specs, the evaluator, the store and Ray's calls.

The builders and runners answer at once, with the model's real default code and a time drawn from the config,
so that the driver is all that is measured. No GPU is needed.
"""

import argparse
import contextlib
import functools
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from common import scheduler_for, search

from specmgr.core.records import DEFAULT, Artifact, Dispatch
from specmgr.generators.rules import Candidate
from specmgr.measure.context import open_context
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.replay import ReplayBuilder, ReplayRunner
from specmgr.model.extract import Selection
from specmgr.model.open import open_model
from specmgr.options import Options
from specmgr.search.cost_model.forest import preload
from specmgr.store import Store
from specmgr.tuning.plan import make_plan


@contextlib.contextmanager
def instant(code: Mapping[str, Artifact], cores: int, gpus: int, on_ray: bool) -> Iterator[Evaluator]:
    class Builder(
        ReplayBuilder
    ):  # Ray sends nested classes by value, so its workers need not import this file.
        def build(self, candidate: Candidate, final: bool) -> tuple[Artifact, float]:
            return replace(code[candidate.dispatch.name], digest=candidate.config.text), 0.0

    class Runner(ReplayRunner):
        def trial(
            self, dispatch: Dispatch, launch: int, default: Artifact, artifact: Artifact, best_us: float
        ):
            return [100 * random.Random(artifact.digest).lognormvariate(0, 0.3)] * 100

    make = functools.partial(Builder, None)
    with contextlib.ExitStack() as owned:
        builders, runners = [make() for _ in range(cores)], [Runner(str(gpu)) for gpu in range(gpus)]
        if on_ray:
            from specmgr.measure.ray import RemoteRunner, remote_builders
            from specmgr.measure.ray.connection import RayConnection

            connection = owned.enter_context(contextlib.closing(RayConnection("local")))
            (node,) = connection.nodes()
            farm = connection.spawn(node, *[make] * cores)
            devices = [connection.spawn(node, Runner) for _ in range(gpus)]
            for actor in (farm, *devices):
                actor.call(len)  # Start-up is not a cost of each trial.
            builders = remote_builders(farm, cores)
            runners = [RemoteRunner(actor, str(n), threading.Lock()) for n, actor in enumerate(devices)]
        yield owned.enter_context(contextlib.closing(Evaluator(builders, runners, max_spill_bytes=1 << 30)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).parent.parent / "examples/layer.mlir")
    parser.add_argument("--target", default="gfx942")
    parser.add_argument(
        "--trials", type=int, default=5000, help="searches are repeated until there are as many"
    )
    parser.add_argument("--cores", type=int, default=64)
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--ray", action="store_true", help="put the builders and runners in Ray actors")
    arguments = parser.parse_args()
    preload()
    options = Options(target=arguments.target, jobs=1, fresh=True)

    with open_context(
        open_model(arguments.model), options, Selection(), compiles=True, runs=False
    ) as context:
        tasks = make_plan(context.lower(context.own).lowering.dispatches, context.chip).tasks
        members = [member for task in tasks for member in task.runnable]
        built = context.evaluator.build([Candidate(member, DEFAULT) for member in members])
        code = {member.name: one for member, one in zip(members, built, strict=True)}
        with Store(Path(":memory:")) as store:
            real = scheduler_for(
                tasks, context.evaluator, store, replace(options, compile_only=True, trials=8)
            )
            search(real)
        compiles = [trial.compile_s for state in real.states for trial in state.own_trials.values()]

    trials, cpu_s, wall_s, seed = 0, 0.0, 0.0, 0
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "trials.db")) as store:
        while trials < arguments.trials:
            with instant(code, arguments.cores, arguments.gpus, arguments.ray) as evaluator:
                scheduler = scheduler_for(tasks, evaluator, store, replace(options, seed=seed))
                cpu_start, wall_start = time.process_time(), time.monotonic()
                search(scheduler)
                cpu_s += time.process_time() - cpu_start
                wall_s += time.monotonic() - wall_start
            trials, seed = trials + scheduler.ended, seed + 1

    rate, compile_s = trials / cpu_s, statistics.fmean(compiles)
    timing_s = (options.timing.warmup_ms + options.timing.rep_ms) / 1000
    print(f"{trials} trials of {len(members)} dispatches, in {seed} searches")
    print(f"driver CPU time: {1000 / rate:.2f} ms a trial, or {rate:.0f} trials a second")
    print(
        f"wall time: {trials / wall_s:.0f} trials a second, with the builders and runners on the same cores"
    )
    print(f"estimate: {rate * compile_s:.0f} cores at {compile_s:.2f} s a compilation (measured)")
    print(f"estimate: {rate * timing_s:.0f} GPUs at {timing_s:.3f} s a timing (--warmup plus --rep)")


if __name__ == "__main__":
    main()
