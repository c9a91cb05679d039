"""The time to a written spec that is within 5% of the best, for specmgr and for the usual method of tuning.

Both work in specmgr's space, and the best is what a long guided run finds there. specmgr's time is that of the whole
command, from an empty store, with the fewest `--trials` in a doubling series whose spec meets the goal in a race.
The usual method tries configs in random order, with a process to compile each and another to time it. Its time is its
measured cost for each candidate, times the trials for each hit in a random sample. Nothing confirms its winner.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import baseline
from common import KERNELS, SPECMGR, read, scratch, spec_for

from specmgr.api import ModelOptions, bench
from specmgr.core.records import DEFAULT, Trial
from specmgr.iree.target import Target
from specmgr.store import Store

NEAR = 1.05
FEWEST_TRIALS = 8
TIMED_CANDIDATES = 2


class Kernel:
    """Runs `tune` on one kernel, each time with an empty store."""

    def __init__(self, name: str, target: str, folder: Path) -> None:
        self.model, self.target, self.folder = KERNELS / f"{name}.mlir", target, folder

    def tune(self, search: str, trials: int, seed: int = 0) -> tuple[dict, float, list[Trial]]:
        """Return the run's JSON, its wall time and its trials."""
        db, started = self.folder / f"{search}-{trials}-{seed}.db", time.monotonic()
        arguments = [
            "--target",
            self.target,
            "--search",
            search,
            "--trials",
            str(trials),
            "--seed",
            str(seed),
        ]
        command = [
            *SPECMGR,
            "tune",
            self.model,
            *arguments,
            "--db",
            db,
            "-o",
            db.with_suffix(".mlir"),
            "--json",
        ]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        wall_s = time.monotonic() - started
        with Store(db, read_only=True) as store:
            stored = (
                found for d in store.runs()[0].dispatches for found in store.trials(d["key"], d["name"])
            )
            return result, wall_s, [found.trial for found in stored]

    def meets_goal(self, spec: str | None, best: str) -> bool:
        options = ModelOptions(target=self.target, jobs=2)
        default, *ruled = bench(
            self.model, list(filter(None, [best, spec])), options, dispatches=True
        ).results
        return (ruled[1] if spec else default).median_us <= NEAR * ruled[0].median_us

    def specmgr(self, best: str, most_trials: int, seed: int) -> tuple[float, float]:
        """Return the seconds and the trials of the shortest run that meets the goal."""
        trials = FEWEST_TRIALS
        while trials <= most_trials:
            result, wall_s, made = self.tune("guided", trials, seed)
            if self.meets_goal(result["spec"], best):
                return wall_s, len(made)
            trials *= 2
        return math.inf, math.inf

    def usual_cost_s(self, sample: list[Trial]) -> float:
        """Return the usual method's seconds for each candidate, with all cores compiling."""
        target, cores = Target.parse(self.target), len(os.sched_getaffinity(0))
        [dispatch] = read(self.model, self.target)[0].dispatches
        dump = baseline.dump_dispatch(self.model, target, self.folder)
        specs = [self.folder / f"candidate{index}.mlir" for index in range(min(2 * cores, len(sample)))]
        for spec, trial in zip(specs, sample, strict=False):
            spec.write_text(spec_for(dispatch, trial.config))
        started = time.monotonic()
        with ThreadPoolExecutor(cores) as pool:
            built = list(
                filter(None, pool.map(lambda spec: baseline.compile_candidate(dump, target, spec), specs))
            )
        compiled = time.monotonic()
        for vmfb in (timed := built[:TIMED_CANDIDATES]):
            baseline.time_candidate(vmfb, target)
        return (compiled - started) / len(specs) + (time.monotonic() - compiled) / len(timed)


def report(kernel: Kernel, options: argparse.Namespace) -> str:
    long, _, _ = kernel.tune("guided", options.trials, seed=options.seeds)
    if long["spec"] is None:
        return "nothing beats the default"
    [best] = long["dispatches"]
    sample = [trial for trial in kernel.tune("random", options.sample)[2] if trial.config != DEFAULT]
    # Each run times the default, which carries the goal from one run to the other.
    goal = NEAR * best["best_us"] / best["baseline_us"]
    hits = sum(bool(trial.median_us) and trial.median_us <= goal * trial.default_us for trial in sample)
    usual_trials, each_s = len(sample) / max(hits, 1), kernel.usual_cost_s(sample)
    runs = [kernel.specmgr(long["spec"], options.trials, seed) for seed in range(options.seeds)]
    wall_s, trials = map(statistics.median, zip(*runs, strict=True))
    if wall_s == math.inf:
        return f"most runs of up to {options.trials} trials missed the goal"
    bound = "" if hits else "over "
    return (
        f"on {long['device']}\n"
        f"  specmgr: {wall_s:.1f} s, {trials:.0f} trials, {trials / wall_s:.2f} a second with start and end\n"
        f"  usual:   {bound}{each_s * usual_trials:.0f} s, {bound}{usual_trials:.0f} trials "
        f"({hits} hits in {len(sample)}), {1 / each_s:.2f} a second\n"
        f"  specmgr is {bound}{each_s * usual_trials / wall_s:.1f} times sooner"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["mmt_2048x1280x1280_f16", "mm_4096x4096x4096_f16", "mm_1024x1024x1024_f32"]
    parser.add_argument("kernels", nargs="*", default=usual)
    parser.add_argument("--target", default="sm_80")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=256, help="of the run that sets the goal")
    parser.add_argument("--sample", type=int, default=400, help="random trials")
    options = parser.parse_args()
    for name in options.kernels:
        with scratch() as folder:
            print(f"{name}: {report(Kernel(name, options.target, folder), options)}", flush=True)


if __name__ == "__main__":
    main()
