"""Time `specmgr show` and `diff` on 1,000 and 10,000 rules, and `db merge` on 100,000 and a million trials.

Run: python benchmarks/library_scaling.py [RULES [TRIALS]]

The arguments are the smaller sizes. Each time is of the whole command, so that of a tiny input is printed too.
It is the median of three runs, since a large merge waits for the disk. The stores take 3 GB of temporary space.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from link_scaling import TEMPLATE, cpu_s

from specmgr.core.records import Config, Resources, Trial
from specmgr.store import Store, digest

LIMIT_RATIO, REPEATS = 12.0, 3
TRIALS_PER_RUN, TRIALS_PER_DISPATCH, FAMILIES = 2_000, 100, 50


def spec(rules: int, edited: bool) -> str:
    """The edited spec has other names and the reverse order. One rule in ten is changed, and one is replaced."""
    start, end = TEMPLATE.index("  // 512x"), TEMPLATE.index("  transform.named_sequence @apply_config")
    names, texts = [], []
    for index in reversed(range(rules)) if edited else range(rules):
        names.append(f"{'new' if edited else 'old'}_{index}")
        rows = 128 * (index + 1) + 64 * (edited and index % 10 == 1)
        text = TEMPLATE[start:end].replace("up_projection", names[-1]).replace("%m, [512]", f"%m, [{rows}]")
        texts.append(text.replace("[0, 0, 4]", "[0, 0, 2]") if edited and index % 10 == 0 else text)
    pairs = ", ".join(f"@match_{name} -> @apply_config" for name in names)
    entry = TEMPLATE[end:].replace("@match_up_projection -> @apply_config", pairs)
    return TEMPLATE[:start] + "".join(texts) + entry


def write_store(path: Path, trials: int) -> None:
    draw, text = random.Random(path.name), TEMPLATE[TEMPLATE.index("#iree_codegen.compilation_info") :][:500]
    with Store(path) as store:
        for first in range(0, trials, TRIALS_PER_RUN):
            run, rows = store.begin_run(f"{path.stem}_{first}.mlir", {"target": "gfx942"}), []
            for index in range(first, min(first + TRIALS_PER_RUN, trials)):
                dispatch = index // TRIALS_PER_DISPATCH
                config = Config(f"{text}{index}", knobs={"workgroup": (128, 32, 0), "threads": 256})
                trial = Trial("", config, "ok", draw.uniform(10, 100), 20, Resources(96, 0, 8192))
                rows.append((digest(path.name, dispatch), digest(dispatch % FAMILIES), trial))
            store.add(run, draw.random(), rows, {})


def timed(folder: Path, expected: str, *arguments: str) -> tuple[float, float]:
    """Return the wall time and the CPU time of a command, which must print what is expected."""
    cpu_before_s, started = cpu_s(), time.perf_counter()
    command = [sys.executable, "-m", "specmgr", *arguments]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    times_s = time.perf_counter() - started, cpu_s() - cpu_before_s
    assert expected in done.stdout.splitlines()[-1], done.stdout[-300:]
    return times_s


def measure(rules: int, trials: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, edited in (("old.mlir", False), ("new.mlir", True)):
            (folder / file).write_text(spec(rules, edited))
        write_store(folder / "theirs.db", trials)
        write_store(folder / "ours.db", trials)
        counts = f"{rules // 10} added, {rules // 10} removed, {rules // 10} changed"
        merge = ("db", "merge", "theirs.db", "--db", "merged.db")

        def once() -> dict[str, tuple[float, float]]:
            shutil.copy(folder / "ours.db", folder / "merged.db")
            os.sync()  # Otherwise the merge's commit would wait for the copy to be written.
            return {
                "show": timed(folder, f"{rules} rules", "show", "old.mlir"),
                "diff": timed(folder, counts, "diff", "old.mlir", "new.mlir"),
                "db merge": timed(folder, f" {trials} trials", *merge),
                "db merge again": timed(folder, " 0 trials", *merge),
            }

        runs = [once() for _ in range(REPEATS)]
    return {command: sorted(run[command] for run in runs)[REPEATS // 2] for command in runs[0]}


def main(rules: int = 1_000, trials: int = 100_000) -> bool:
    """Print the times, and return whether any grew too fast."""
    least, small, large = measure(10, 10), measure(rules, trials), measure(10 * rules, 10 * trials)
    ratios = [large[command][0] / small[command][0] for command in small]
    for command, ratio in zip(small, ratios, strict=True):
        count, unit = (trials, "trials") if "db" in command else (rules, "rules")
        sizes = zip((10, count, 10 * count), (least[command], small[command], large[command]), strict=True)
        times = (
            f"{size} {unit} in {wall_s:.2f} s ({used_s:.2f} s of CPU)" for size, (wall_s, used_s) in sizes
        )
        print(f"{command}: {', '.join(times)}; ratio {ratio:.1f}")
    print(f"worst ratio: {max(ratios):.1f} (limit: {LIMIT_RATIO:g})")
    return max(ratios) > LIMIT_RATIO


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
