"""Measure what the driver spends on each trial: the search, specs, the pipeline, the store and Ray's calls.

The stations answer at once, with the model's real default code and a time drawn from the config,
so that the driver is all that is measured. No GPU is needed.
"""

import argparse
import contextlib
import dataclasses
import functools
import runpy
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from specmgr.dispatch import Selection
from specmgr.evaluate.pipeline import Pipeline
from specmgr.model import open_model
from specmgr.records import DEFAULT, Artifact, Candidate
from specmgr.search.guided import preload
from specmgr.store import Store
from specmgr.tuning.campaign import Campaign
from specmgr.tuning.history import History
from specmgr.tuning.options import Options
from specmgr.tuning.plan import make_plan
from specmgr.tuning.workshop import open_workshop

DOUBLE = Path(__file__).parent.parent / "tests/doubles/instant_station.py"
InstantStation = runpy.run_path(str(DOUBLE), run_name="__main__")[
    "InstantStation"
]  # So Ray sends it by value.


@contextlib.contextmanager
def stations(code: Mapping[str, Artifact], cores: int, gpus: int, on_ray: bool) -> Iterator[tuple[Any, Any]]:
    make = functools.partial(InstantStation, code)
    if not on_ray:
        yield [make() for _ in range(cores)], [make(str(gpu)) for gpu in range(gpus)]
        return
    from specmgr.evaluate.cluster_link import Link
    from specmgr.evaluate.cluster_stations import RemoteRunner, remote_builders

    with contextlib.closing(Link("local")) as link:
        (node,) = link.nodes()
        farm, *devices = actors = [link.spawn(node, *[make] * count) for count in (cores, *[1] * gpus)]
        for actor in actors:
            actor.call(len)  # Start-up is not a cost of each trial.
        yield (
            remote_builders(farm, cores),
            [RemoteRunner(a, str(n), threading.Lock()) for n, a in enumerate(devices)],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).parent.parent / "examples/layer.mlir")
    parser.add_argument("--target", default="gfx942")
    parser.add_argument(
        "--trials", type=int, default=5000, help="searches are repeated until there are as many"
    )
    parser.add_argument("--cores", type=int, default=64)
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--ray", action="store_true", help="put the stations in Ray actors")
    arguments = parser.parse_args()
    preload()
    options = Options(target=arguments.target, jobs=1, fresh=True)

    with open_workshop(open_model(arguments.model), options, Selection(), compiles=True, runs=False) as shop:
        dispatches = shop.program.dispatches
        groups = make_plan(dispatches, shop.chip, (), False).groups
        members = [member for group in groups for member in group.runnable]
        built = shop.pipeline.build([Candidate(member, DEFAULT) for member in members])
        code = {
            member.name: one for member, one in zip(members, built, strict=True) if isinstance(one, Artifact)
        }
        with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "trials.db")) as store:
            few = dataclasses.replace(options, compile_only=True, trials=8)
            real = Campaign(groups, History(store, "", {}, dispatches, few, time.monotonic()), few)
            real.run(shop.pipeline, lambda: True)
            compiles = [
                t.compile_s for hunt in real.hunts for t in hunt.trials[hunt.group.lead.name].values()
            ]

    trials, cpu_s, wall_s, seed = 0, 0.0, 0.0, 0
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "trials.db")) as store:
        while trials < arguments.trials:
            seeded = dataclasses.replace(options, seed=seed)
            with (
                stations(code, arguments.cores, arguments.gpus, arguments.ray) as (builders, runners),
                Pipeline(builders, runners, on_cpu=False, max_spill_bytes=1 << 30) as pipeline,
            ):
                history = History(store, "", {"seed": seed}, dispatches, seeded, time.monotonic())
                campaign = Campaign(groups, history, seeded)
                cpu_start, wall_start = time.process_time(), time.monotonic()
                campaign.run(pipeline, lambda: True)
                cpu_s += time.process_time() - cpu_start
                wall_s += time.monotonic() - wall_start
            trials, seed = trials + campaign.ended, seed + 1

    rate, compile_s = trials / cpu_s, statistics.fmean(compiles)
    timing_s = (options.timing.warmup_ms + options.timing.rep_ms) / 1000
    print(f"{trials} trials of {len(members)} dispatches, in {seed} searches")
    print(f"driver CPU time: {1000 / rate:.2f} ms a trial, or {rate:.0f} trials a second")
    print(f"wall time: {trials / wall_s:.0f} trials a second, with the stations on the same cores")
    print(f"estimate: {rate * compile_s:.0f} cores at {compile_s:.2f} s a compilation (measured)")
    print(f"estimate: {rate * timing_s:.0f} GPUs at {timing_s:.3f} s a timing (--warmup plus --rep)")


if __name__ == "__main__":
    main()
