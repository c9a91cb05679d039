"""The CPU time of one candidate in a compile worker, against an `iree-compile` process. Needs no GPU."""

import argparse
import os
import random
from pathlib import Path

import baseline
import psutil
from common import KERNELS, read, scratch, spec_for

from specmgr.core.records import Artifact
from specmgr.generators.iree import build_space
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Target
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.protocols import BuildSettings


def children_cpu_s() -> float:
    return sum(os.times()[2:4]) + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", default=KERNELS / "mmt_2048x1280x1280_f16.mlir")
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--candidates", type=int, default=40)
    parser.add_argument("--likeliest", action="store_true", help="take the tilings with the best estimate")
    options = parser.parse_args()
    target = Target.parse(options.target)
    lowering, chip = read(options.model, options.target)
    [dispatch] = lowering.dispatches
    space = build_space(dispatch, chip)
    tilings = random.Random(0).sample(space.tilings, options.candidates)
    if options.likeliest:  # A guided search starts with these.
        order = space.estimate(space.tilings).cost.argsort(kind="stable")
        tilings = [space.tilings[index] for index in order[: options.candidates]]
    builder = LocalBuilder(BuildSettings(target.backend, target.flags, chip.arch, 60))
    builder.start()
    ours_s = theirs_s = 0.0
    with scratch() as folder:
        dump = baseline.dump_dispatch(options.model, target, folder)
        for knobs in tilings:
            config = space.config(knobs)
            (spec := folder / "spec.mlir").write_text(spec_for(dispatch, config))
            start_s = children_cpu_s()
            built, _ = builder.build(Candidate(dispatch, config, spec.read_text()), final=False)
            middle_s = children_cpu_s()
            vmfb = baseline.compile_candidate(dump, target, spec)
            assert isinstance(built, Artifact) == (vmfb is not None), f"the two disagree on {config.text}"
            ours_s, theirs_s = ours_s + middle_s - start_s, theirs_s + children_cpu_s() - middle_s
    builder.close()
    count = options.candidates
    print(
        f"CPU s: worker {ours_s / count:.3f}, iree-compile {theirs_s / count:.3f}; ratio {ours_s / theirs_s:.3f}"
    )


if __name__ == "__main__":
    main()
