"""What the reference adds to a run's time, and whether it finds IREE's miscompiles unaided. This needs a GPU.

Each run makes a fixed number of trials from an empty store, so its time is not that of a budget. With `--unaided`,
the table of known miscompiles is emptied, and one run says what it has repaired. Each run first empties
specmgr's cache of Triton kernels, since otherwise only the first would compile them.

    python benchmarks/reference_cost.py model.pt2 --trials 16
    python benchmarks/reference_cost.py model.mlir --unaided --trials 1 -- --iree-opt-generalize-matmul
"""

import argparse
import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from unittest import mock

from common import scratch

from specmgr.api import Options, TuneResult, UnprovedError, tune
from specmgr.core.files import cache_path
from specmgr.model.open import open_model
from specmgr.results import check_words


@contextlib.contextmanager
def returning(value: object, *names: str) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch(name, return_value=value))
        yield


def run(model: str, options: Options) -> TuneResult:
    shutil.rmtree(cache_path() / "kernels", ignore_errors=True)
    with scratch() as folder, returning(None, "specmgr.measure.reference.cache.CachedOutputs.read"):
        try:
            result = tune(model, replace(options, output=folder / "spec.mlir", db=folder / "trials.db"))
        except UnprovedError as error:
            assert error.result is not None
            result = error.result
    print(f"{result.elapsed_s:5.1f} s  {check_words(result.model, None)}  {result.error or ''}", flush=True)
    return result


def cost(model: str, options: Options, repeats: int) -> None:
    without_s, with_s = [], []
    for _ in range(repeats):
        with_s.append(run(model, options).elapsed_s)
        with returning([], "specmgr.measure.reference.reference_names"):
            without_s.append(run(model, options).elapsed_s)
    print(f"with the reference, a run takes {median(with_s) / median(without_s):.2f} times as long")


def unaided(model: str, options: Options) -> None:
    with returning(False, "specmgr.iree.quirks.miscompiles.has_known_miscompiles"):
        result = run(model, options)
    repaired = [one.name for one in result.dispatches if "MISCOMPILES" in (one.reason or "")]
    print(f"repaired {len(repaired)} of {len(result.dispatches)} dispatches:", *repaired, sep="\n  ")
    print(*result.warnings, result.model, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for the compiler, after --")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--budget", type=float, metavar="SECONDS")
    parser.add_argument("--pipeline", action="store_true")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--unaided", action="store_true")
    given = parser.parse_intermixed_args()
    os.environ["CUDA_CACHE_DISABLE"] = (
        "1"  # Otherwise only the first run would wait for the driver's assembler.
    )
    logging.basicConfig(format="%(relativeCreated)6.0f ms  %(message)s", force=True)
    logging.getLogger("specmgr.tuning.proof").setLevel(logging.INFO)
    open_model(given.model)  # Nor should only the first run import the model.
    options = Options(
        trials=given.trials, budget_s=given.budget, pipeline=given.pipeline, compiler_flags=given.flags
    )
    if given.unaided:
        unaided(given.model, options)
    else:
        cost(given.model, options, given.repeats)


if __name__ == "__main__":
    main()
