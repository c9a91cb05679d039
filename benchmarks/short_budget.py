"""How close a short budget comes to a long one on whole models, and how much of it is spent outside the search.

Each run is a process of its own, with an empty store. The search lasts from the end of its first trial to that of
its last. Stock `iree-compile` builds both results, which then take turns.
"""

import argparse
from pathlib import Path

from common import scratch
from kept_runs import tune
from stock import medians_us, stock_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--budgets", type=float, nargs=2, default=[30, 180], help="seconds")
    parser.add_argument("--results", type=Path, help="keep each run here, and use those that are here")
    options = parser.parse_args()
    with scratch() as temporary:
        folder = options.results or temporary
        runs = {
            model: [tune(model, budget_s, folder) for budget_s in options.budgets] for model in options.models
        }
        print(f"{'model':26}  took  outside  trials  short, ms  long, ms  short/long")
        for model, (short, long) in runs.items():
            builds = [one["command"] for one in (short, long)]
            short_us, long_us = medians_us(stock_runs(model, short["target"], builds))
            run = f"{short['wall_s']:6.1f} {short['wall_s'] - short['search_s']:8.1f} {short['trials']:7}"
            times = f"{short_us / 1000:10.3f} {long_us / 1000:9.3f} {short_us / long_us:11.3f}"
            print(f"{model.stem:26}{run} {times}", flush=True)


if __name__ == "__main__":
    main()
