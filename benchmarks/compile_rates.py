"""Sample the spaces of some models, and count how many of each model's candidates compile. Needs no GPU."""

import argparse
import random
import time
from collections import Counter
from pathlib import Path

from common import KERNELS, read

from specmgr.evaluate.builder import BuildSettings
from specmgr.evaluate.machine import Machine
from specmgr.evaluate.pipeline import Pipeline
from specmgr.records import Artifact
from specmgr.target import Target
from specmgr.tuning.plan import make_plan


def sample(model: Path, options: argparse.Namespace) -> None:
    """Every dispatch is as likely as any other, and so is every tiling and every setting of its fine knobs."""
    target, generator = Target.parse(options.target), random.Random(options.seed)
    program, chip = read(model, options.target, options.flag)
    started = time.perf_counter()
    groups = make_plan(program.dispatches, chip, (), flush_denormals=False).groups
    print(f"{model.stem} for {target.name}: {len(groups)} spaces in {time.perf_counter() - started:.2f} s")
    if not (groups and options.samples):
        return
    candidates = []
    for group in generator.choices(groups, k=options.samples):
        knobs = generator.choice(list(group.space.variants(generator.choice(group.space.tilings))))
        candidates.append(group.candidate(group.lead, group.space.config(knobs)))
    settings = BuildSettings(target.backend, target.flags_with(tuple(options.flag)), chip.arch, 30)
    with Pipeline(Machine().builders(settings, None), [], on_cpu=False, max_spill_bytes=0) as pipeline:
        built = pipeline.build(candidates)
    failures = Counter(
        f"{candidate.dispatch.name}: {result.message[:100]}"
        for candidate, result in zip(candidates, built, strict=True)
        if not isinstance(result, Artifact)
    )
    print(f"  {1 - failures.total() / len(built):.0%} of {len(built)} compile", flush=True)
    for message, count in failures.most_common():
        print(f"  {count} x {message}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", default=sorted(KERNELS.glob("*.mlir")))
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--flag", action="append", default=[], help="for the compiler, as --flag=--iree-...")
    parser.add_argument("--samples", type=int, default=100, help="for each model; 0 only builds the spaces")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for model in options.models:
        sample(model, options)


if __name__ == "__main__":
    main()
