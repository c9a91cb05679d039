"""Measure the CPU time of `tune --dry-run` on models of many dispatches, no two of which are alike.

The driver's time goes to building the spaces. That of its worker is nearly all IREE's, which lowers the model.

Run: python benchmarks/dry_run_scaling.py [--layers 100 200] [--target gfx942]
"""

import argparse
import resource

from common import scratch
from layers import LAST, NONE, Layer

from specmgr.api import Options, tune

ROWS = 256


def model(layers: int) -> str:
    """Return a chain of ever wider layers. Each is a linear layer and a softmax, and so two dispatches."""
    chain, width = Layer("chain", "f16"), 64
    value = chain.tensor(ROWS, width)
    for _ in range(layers):
        depth, width = width, width + 64
        value = chain.op("linear", (ROWS, width), value, chain.tensor(width, depth), chain.tensor(width))
        value = chain.op("softmax.int", (ROWS, width), value, LAST, NONE)
    return chain.returning(value)[1]


def cpu_s() -> list[float]:
    """Return the CPU time so far of this process, and that of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return [usage.ru_utime + usage.ru_stime for usage in usages]


def measure(layers: int, target: str) -> None:
    with scratch() as folder:
        (path := folder / "chain.mlir").write_text(model(layers))
        before_s = cpu_s()
        result = tune(path, Options(target=target, dry_run=True))
    driver_s, worker_s = (after - before for before, after in zip(before_s, cpu_s(), strict=True))
    print(
        f"{len(result.dispatches):>5} dispatches: {driver_s:.1f} s in the driver, {worker_s:.1f} s in its worker"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[100, 200])
    parser.add_argument("--target", default="gfx942")
    arguments = parser.parse_args()
    for layers in arguments.layers:
        measure(layers, arguments.target)
