"""Race a model against itself, again and again, and count the verdicts. All should be `same`."""

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

from common import scratch

from specmgr.api import ModelOptions, bench

IDLE_SPEC = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%function: !transform.any_op {transform.readonly})
      -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.yield %function : !transform.any_op
  }
}"""

# Bursts of work at random moments disturb a timer more than a steady load does.
LOAD = """import random, time
while True:
    end = time.monotonic() + random.expovariate(10)
    while time.monotonic() < end: pass
    time.sleep(random.expovariate(20))"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--busy", type=int, default=0, help="how many processes load the CPU meanwhile")
    options = parser.parse_args()
    load = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(options.busy)]
    try:
        with scratch() as folder:
            (spec := folder / "idle.mlir").write_text(IDLE_SPEC)
            runs = [
                bench(options.model, [spec], ModelOptions(target=options.target)) for _ in range(options.runs)
            ]
    finally:
        for process in load:
            process.kill()
    speedups = [run.results[1].speedup for run in runs]
    verdicts = dict(Counter(run.results[1].verdict for run in runs))
    print(f"On {runs[0].device}: {verdicts}, with speedups from {min(speedups):.3f} to {max(speedups):.3f}")


if __name__ == "__main__":
    main()
