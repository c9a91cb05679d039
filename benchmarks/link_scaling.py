"""Time `specmgr link` on 1,000 and 10,000 rules, in files of ten whose symbols all clash.

Run: python benchmarks/link_scaling.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEMPLATE = (Path(__file__).parent.parent / "examples/specs/up_projection.mlir").read_text()
RULES_PER_FILE = 10
LIMIT_S, LIMIT_RATIO = 5.0, 12.0


def spec(first: int) -> str:
    start, end = TEMPLATE.index("  // 512x"), TEMPLATE.index("  transform.named_sequence @apply_config")
    rule, indices = TEMPLATE[start:end], range(RULES_PER_FILE)
    rules = [
        rule.replace("up_projection", str(i)).replace("%m, [512]", f"%m, [{128 * (first + i + 1)}]")
        for i in indices
    ]
    pairs = ", ".join(f"@match_{i} -> @apply_config" for i in indices)
    return (
        TEMPLATE[:start]
        + "".join(rules)
        + TEMPLATE[end:].replace("@match_up_projection -> @apply_config", pairs)
    )


def link_s(rules: int) -> float:
    """Return the wall time of the whole command, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{first}.mlir" for first in range(0, rules, RULES_PER_FILE)]
        for index, name in enumerate(names):
            Path(folder, name).write_text(spec(index * RULES_PER_FILE))
        cpu_before_s, started = cpu_s(), time.perf_counter()
        command = [sys.executable, "-m", "specmgr", "link", *names, "-o", "linked.mlir"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        elapsed_s = time.perf_counter() - started
        assert Path(folder, "linked.mlir").read_text().count(" -> @apply_config") == rules
    print(f"{rules:>6} rules: {elapsed_s:6.2f} s ({cpu_s() - cpu_before_s:.2f} s of CPU)")
    return elapsed_s


def cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    small_s, large_s = link_s(1_000), link_s(10_000)
    print(f"ratio: {large_s / small_s:.1f} (limits: {LIMIT_S:g} s, and a ratio of {LIMIT_RATIO:g})")
    sys.exit(small_s >= LIMIT_S or large_s / small_s > LIMIT_RATIO)
