"""How many distinct, checked candidates end in a second, and how memory grows with their number."""

import argparse
from pathlib import Path

from common import KERNELS, run_watching_memory, scratch

from specmgr.store import Store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", default=KERNELS / "mmt_2048x1280x1280_f16.mlir")
    parser.add_argument("--search", default="random")
    parser.add_argument("--trials", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    peaks = []
    for count in options.trials:
        with scratch() as folder:
            arguments = [
                "--search",
                options.search,
                "--trials",
                count,
                "--db",
                folder / "db",
                "-o",
                folder / "spec",
            ]
            result, peak = run_watching_memory(["tune", options.model, *arguments])
            with Store(folder / "db", read_only=True) as store:
                stored = [
                    found for d in store.runs()[0].dispatches for found in store.trials(d["key"], d["name"])
                ]
        peaks.append(peak)
        checked = sum(found.trial.status in ("ok", "wrong_result") for found in stored)
        span_s = max(found.elapsed_s for found in stored) - min(found.elapsed_s for found in stored)
        compile_s = sum(found.trial.compile_s for found in stored) / len(stored)
        print(
            f"{len(stored)} trials, {checked} distinct and checked: {checked / span_s:.1f} a second, "
            f"{compile_s:.2f} s to compile each, peak {peak >> 20} MiB"
        )
    print(f"On {result['device']}, the peak grew by {peaks[-1] / peaks[0] - 1:.1%}")


if __name__ == "__main__":
    main()
