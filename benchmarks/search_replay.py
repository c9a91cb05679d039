"""Replay a search on recorded spaces, and print the mean of the best time over the best found.

Each FILE is a gzipped space (see docs/performance.md). Its kernel is the .mlir of the same name, beside
it or in ../kernels. The compiler's default counts as one of the trials.
"""

import argparse
import dataclasses
import statistics
from pathlib import Path
from typing import get_args

from common import read

from specmgr.evaluate.replay import Replay
from specmgr.records import DEFAULT, Candidate, Dispatch
from specmgr.search import Search, create_strategy
from specmgr.spaces import build_space
from specmgr.spaces.configs import read_knobs
from specmgr.spaces.space import Space, key


def recorded_space(path: Path, replay: Replay) -> tuple[Dispatch, Space]:
    """The kernel's own space, with the recorded configs in place of its tilings."""
    name = path.name.partition(".")[0] + ".mlir"
    kernel = next((p for p in (path.parent / name, path.parent / "../kernels" / name) if p.exists()), None)
    if kernel is None:
        raise SystemExit(f"there is no {name} beside {path} or in ../kernels")
    program, chip = read(kernel, replay.target)
    dispatch = max(program.dispatches, key=lambda d: (bool(d.op.reductions), d.calls))
    configs = {}
    for config in replay.configs:
        knobs = dict(read_knobs(config.compilation_info))
        while key(knobs) in configs:  # They differ in something that has no knob.
            knobs["variant"] = int(str(knobs.get("variant", 0))) + 1
        configs[key(knobs)] = dataclasses.replace(config, knobs=knobs)
    tilings = [config.knobs for config in configs.values()]
    space = build_space(dispatch, chip)
    return dispatch, Space(tilings, lambda knobs: configs[key(knobs)], space.estimate, default=space.default)


def best_found_us(
    replay: Replay, dispatch: Dispatch, space: Space, search: Search, trials: int, seed: int
) -> float:
    strategy = create_strategy(search, space, seed)
    batch = [DEFAULT, *strategy.ask(min(replay.batch_size, trials) - 1)]
    while batch:
        for config in batch:
            replay.submit(Candidate(dispatch, config))
        for trial in replay.completed(0):
            strategy.tell(trial)
        batch = strategy.ask(min(replay.batch_size, trials - len(strategy.trials)))
    return min(trial.median_us for trial in strategy.trials if trial.median_us)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--search", choices=get_args(Search), default="guided")
    options = parser.parse_args()
    scores = []
    for path in options.files:
        replay = Replay(path)
        dispatch, space = recorded_space(path, replay)
        best_us = best_found_us(replay, dispatch, space, "exhaustive", space.size, 0)
        found = [
            best_found_us(replay, dispatch, space, options.search, options.trials, s)
            for s in range(options.seeds)
        ]
        scores.append(statistics.fmean(best_us / time_us for time_us in found))
        print(f"{path.name}: {scores[-1]:.4f} ({len(space.tilings)} configs)", flush=True)
    print(f"{statistics.fmean(scores):.4f}")


if __name__ == "__main__":
    main()
