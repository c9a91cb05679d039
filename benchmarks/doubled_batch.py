"""How close a run comes to a fresh run's result in a quarter of its trials, once the batch has doubled.

Four runs tune a transformer's layers: one at the first batch, which fills a store, and three at twice that. The fresh
one sets the goal. The warm one has the store and a quarter of the trials that the fresh one made, and the cold one has
as many trials and no store. One race of each dispatch then compares the three specs. The status is 1 if the warm run's
kernels take over 3% longer than the fresh run's.
"""

import argparse
import shlex
import sys
import time
from pathlib import Path

import layers
from common import scratch

from specmgr.api import ModelOptions, Options, Timing, TuneResult, bench, tune

NEAR = 1.03
LENGTH, WIDTH, HEADS = 256, 768, 12
TIMING = Timing(warmup_ms=5, rep_ms=30)
LAYERS = {
    "up": lambda batch: layers.linear(batch * LENGTH, 4 * WIDTH, WIDTH, gelu=True),
    "down": lambda batch: layers.linear(batch * LENGTH, WIDTH, 4 * WIDTH),
    "attention": lambda batch: layers.attention(batch * HEADS, LENGTH, LENGTH, WIDTH // HEADS),
    "norm": lambda batch: layers.layer_norm(batch * LENGTH, WIDTH),
}


def trials_of(result: TuneResult) -> list[int]:
    """Count the trials of each dispatch that was searched."""
    return [count for one in result.dispatches if (count := sum(one.trials.values())) > 1]


def compare(options: argparse.Namespace, folder: Path) -> float:
    """Print the runs and the race, and return the warm run's time over the fresh run's."""
    shared = {"target": options.target, "timing": TIMING, "compiler_flags": shlex.split(options.flags)}
    models = {batch: folder / f"batch{batch}.mlir" for batch in (options.batch, 2 * options.batch)}
    for batch, model in models.items():
        model.write_text("\n".join(LAYERS[name](batch)[1] for name in options.layers))
    first, doubled = models.values()

    def run(name: str, model: Path, trials: int, db: str, seed: int) -> TuneResult:
        files = {"db": folder / f"{db}.db", "output": folder / f"{name}.spec.mlir"}
        search = {"trials": trials, "seed": options.seed + seed, "triton": options.triton}
        result = tune(model, Options(**shared, **files, **search))
        print(
            f"{name}: {trials_of(result)} trials in {result.elapsed_s:.0f} s on {result.device}", flush=True
        )
        return result

    run("first", first, options.trials, "kept", seed=0)
    results = {"fresh": run("fresh", doubled, options.trials, "fresh", seed=1)}
    if not results["fresh"].spec:
        raise SystemExit("the fresh run found nothing faster than the defaults, so there is no goal")
    made = trials_of(results["fresh"])
    quarter = max(sum(made) // len(made) // 4, 2)
    results["warm"] = run("warm", doubled, quarter, "kept", seed=2)
    if options.cold:
        results["cold"] = run("cold", doubled, quarter, "cold", seed=2)

    specs = [result.spec for result in results.values() if result.spec]
    race = bench(doubled, specs, ModelOptions(**shared), dispatches=True)
    times_us = {(one.dispatch, one.spec): one.median_us for one in race.results}
    for own in zip(*(result.dispatches for result in results.values()), strict=True):
        cells = (
            f"{name} {times_us.get((one.name, result.spec)) or 0:.1f} us ({one.generator or 'default'})"
            for (name, result), one in zip(results.items(), own, strict=True)
        )
        print(f"{own[0].name}: {', '.join(cells)}")
    totals_us = {total.spec: total.kernel_us for total in race.totals}
    ratios = {name: totals_us[one.spec] / totals_us[results["fresh"].spec] for name, one in results.items()}
    print("Over the fresh run's time:", ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()))
    return ratios["warm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=["down", "attention"])
    parser.add_argument("--batch", type=int, default=4, help="before it doubles")
    parser.add_argument(
        "--trials", type=int, default=64, help="for each dispatch of the first and the fresh run"
    )
    parser.add_argument("--target", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-triton", dest="triton", action="store_false")
    parser.add_argument("--no-cold", dest="cold", action="store_false")
    parser.add_argument("--flags", default="", help="for the compiler, such as those that --pipeline chose")
    options, started = parser.parse_args(), time.monotonic()
    with scratch() as folder:
        ratio = compare(options, folder)
    print(f"{'Met' if ratio <= NEAR else 'Missed'}, in {time.monotonic() - started:.0f} s")
    sys.exit(ratio > NEAR)


if __name__ == "__main__":
    main()
