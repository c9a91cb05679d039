"""Sample the spaces of some models, and count how many of each model's candidates compile. Needs no GPU."""

import argparse
import contextlib
import random
import time
from collections import Counter
from pathlib import Path

from common import KERNELS, read

from specmgr.core.records import Artifact
from specmgr.iree.target import Target
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.local import LocalExecutor
from specmgr.measure.protocols import BuildSettings
from specmgr.tuning.plan import make_plan


def sample(model: Path, options: argparse.Namespace) -> None:
    """Every dispatch is as likely as any other, and so is every tiling and every setting of its fine knobs."""
    target, generator = Target.parse(options.target), random.Random(options.seed)
    lowering, chip = read(model, options.target, options.flag)
    started = time.perf_counter()
    tasks = make_plan(lowering.dispatches, chip, (), flush_denormals=False).tasks
    print(f"{model.stem} for {target.name}: {len(tasks)} spaces in {time.perf_counter() - started:.2f} s")
    if not (tasks and options.samples):
        return
    candidates = []
    for task in generator.choices(tasks, k=options.samples):
        knobs = generator.choice(list(task.space.variants(generator.choice(task.space.tilings))))
        candidates.append(task.candidate(task.representative, task.space.config(knobs)))
    settings = BuildSettings(target.backend, target.flags_with(tuple(options.flag)), chip.arch, 30)
    with contextlib.closing(Evaluator(LocalExecutor().builders(settings, None), [])) as evaluator:
        built = evaluator.build(candidates)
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
