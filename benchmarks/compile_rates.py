"""Sample the spaces of some models, and count how many candidates of each kind compile. Needs no GPU."""

import argparse
import random
import time
from collections import Counter, defaultdict
from pathlib import Path

from common import KERNELS, read, spec_for

from specmgr.evaluate.builder import BuildSettings
from specmgr.evaluate.machine import Machine
from specmgr.evaluate.pipeline import Pipeline
from specmgr.records import Artifact, Candidate
from specmgr.spaces import build_space, why_no_space
from specmgr.target import Target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", default=sorted(KERNELS.glob("*.mlir")))
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--samples", type=int, default=100, help="for each kind; 0 only builds the spaces")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    target, generator = Target.parse(options.target), random.Random(options.seed)
    spaces, slowest_s = defaultdict(list), 0.0
    for model in options.models:
        program, chip = read(model, options.target)
        for dispatch in program.dispatches:
            if dispatch.launches and not dispatch.obstacle and not why_no_space(dispatch, chip):
                started = time.perf_counter()
                space = build_space(dispatch, chip)
                if space.size > 1:
                    spaces[dispatch.kind].append((dispatch, space))
                slowest_s = max(slowest_s, time.perf_counter() - started)
    print(
        f"{sum(map(len, spaces.values()))} spaces for {target.name}; the slowest took {slowest_s:.2f} s to build"
    )

    builders = Machine().builders(BuildSettings(target.backend, target.flags, chip.arch, 30), None)
    with Pipeline(builders, [], on_cpu=False, max_spill_bytes=0) as pipeline:
        for kind, found in spaces.items() if options.samples else ():
            candidates = []
            for dispatch, space in generator.choices(found, k=options.samples):
                config = space.config(generator.choice(list(space.variants(generator.choice(space.tilings)))))
                candidates.append(Candidate(dispatch, config, spec_for(dispatch, config)))
            built = pipeline.build(candidates)
            failures = Counter(result.message[:100] for result in built if not isinstance(result, Artifact))
            print(f"{kind}: {1 - failures.total() / len(built):.0%} of {len(built)} compile", flush=True)
            for message, count in failures.most_common():
                print(f"  {count} x {message}")


if __name__ == "__main__":
    main()
