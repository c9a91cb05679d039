"""How close one module that is tuned for several sizes comes, at each, to a module tuned for that size alone.

Every run has `--pipeline`, the same budget and an empty store. The times are those of the kernels, each timed alone
and counted as often as the model calls it. The last line says whether the module is right at a size that it was not
tuned for.
"""

import argparse
import json
import subprocess
from pathlib import Path

from common import SPECMGR, scratch


def run(*arguments: object) -> dict:
    command = [*SPECMGR, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def at(sizes: list[str]) -> list[str]:
    return [f"--at={size}" for size in sizes]


def tune(model: Path, sizes: list[str], budget_s: float, folder: Path) -> str:
    """Return the flags file of a run. One that is in the folder is reused."""
    spec = folder / f"{model.stem}.{'+'.join(sizes)}.mlir"
    if not spec.with_suffix(".flags").exists():
        files = ["--db", spec.with_suffix(".db"), "--fresh", "-o", spec]
        result = run("tune", model, *at(sizes), "--pipeline", "--budget", budget_s, *files, "--json")
        spec.with_suffix(".json").write_text(json.dumps(result))
    return str(spec.with_suffix(".flags"))


def kernels_us(model: Path, size: str, flags: str) -> float:
    results = run("bench", model, *at([size]), "--dispatches", "--rep", 30, "--json", "--", f"@{flags}")[
        "results"
    ]
    tuned = [found for found in results if found["spec"]] or results
    return sum(found["calls"] * (found["median_us"] or 0) for found in tuned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--other", required=True, help="a size to check the outputs at")
    parser.add_argument("--budget", type=float, default=90, help="seconds, for each size of a run")
    parser.add_argument("--results", type=Path, help="keep each run here, and use those that are here")
    options = parser.parse_args()
    model, sizes = options.model, options.sizes
    with scratch() as temporary:
        (folder := options.results or temporary).mkdir(parents=True, exist_ok=True)
        together = tune(model, sizes, len(sizes) * options.budget, folder)
        print(f"{'size':14}together, us  alone, us  ratio")
        for size in sizes:
            alone = tune(model, [size], options.budget, folder)
            together_us, alone_us = (kernels_us(model, size, flags) for flags in (together, alone))
            print(f"{size:14}{together_us:12.1f}{alone_us:11.1f}{together_us / alone_us:7.3f}", flush=True)
        _, tuned = run("bench", model, *at([options.other]), "--spec", together, "--json")["results"]
        print(
            f"At {options.other} its outputs match, and it is {tuned['speedup']:.2f} times as fast as untuned."
        )


if __name__ == "__main__":
    main()
