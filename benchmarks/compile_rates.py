"""Sample the spaces of some models, and count how many of each model's candidates compile. Needs no GPU.

It also says how much of the work in contractions, convolutions and attention has candidates from the generator.
"""

import argparse
import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from common import KERNELS, read

from specmgr.core.records import IREE, Artifact, Dispatch
from specmgr.generators import GENERATORS
from specmgr.iree.pipeline_options import hopper_option
from specmgr.iree.target import Target, start_compiler, target_attribute
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.local import LocalExecutor
from specmgr.measure.protocols import BuildSettings
from specmgr.tuning.plan import make_plan


def flops(dispatches: Iterable[Dispatch]) -> int:
    return sum(one.calls * sum(one.work.matmul_flops.values()) for one in dispatches)


def sample(model: Path, options: argparse.Namespace) -> None:
    """Every dispatch is as likely as any other, and so is every tiling and every setting of its fine knobs."""
    generator, flags = random.Random(options.seed), tuple(options.flag)
    target = Target.parse("sm_80" if options.target == "sm_90a" else options.target)
    if options.target == "sm_90a":
        worker, _ = start_compiler(target)
        with worker:
            flags += hopper_option(worker.call(target_attribute)).flags
    lowering, chip = read(model, target.name, flags)
    started = time.perf_counter()
    tasks = make_plan(lowering.dispatches, chip).tasks
    tasks = [task for task in tasks if options.generator in task.spaces]
    share = flops(member for task in tasks for member in task.members) / max(flops(lowering.dispatches), 1)
    elapsed_s = time.perf_counter() - started
    print(
        f"{model.stem} for {options.target}: {len(tasks)} spaces in {elapsed_s:.2f} s, with {share:.1%} of the work"
    )
    if not (tasks and options.samples):
        return
    candidates = []
    for task in generator.choices(tasks, k=options.samples):
        space = task.spaces[options.generator]
        knobs = generator.choice(list(space.variants(generator.choice(space.tilings))))
        candidates.append(task.candidate(task.representative, space.config(knobs)))
    settings = BuildSettings(target.backend, target.flags_with(flags), chip.arch, 30)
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
    parser.add_argument("--target", default="gfx942", help="a chip, or sm_90a")
    parser.add_argument("--generator", choices=GENERATORS, default=IREE)
    parser.add_argument("--flag", action="append", default=[], help="for the compiler, as --flag=--iree-...")
    parser.add_argument("--samples", type=int, default=100, help="for each model; 0 only builds the spaces")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for model in options.models:
        sample(model, options)


if __name__ == "__main__":
    main()
