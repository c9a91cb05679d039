import gzip
import subprocess
import sys

from support.models import matmul, tasks
from support.paths import ROOT

BENCHMARKS = ROOT / "benchmarks"


def test_the_replay_benchmark_ends_with_its_score():
    space = BENCHMARKS / "spaces/swiglu_2048x14336_f16.jsonl.gz"
    count = len(gzip.decompress(space.read_bytes()).splitlines())

    def score(trials):
        command = [
            sys.executable,
            BENCHMARKS / "search_replay.py",
            space,
            "--trials",
            str(trials),
            "--seeds",
            "1",
        ]
        return float(
            subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
        )

    assert 0.8 < score(1) < 0.9  # The default alone.
    assert score(count) == 1


def test_the_winners_benchmark_finds_a_rule_s_tiling_and_its_rank(tmp_path):
    [task] = tasks(matmul(512, 512, 512))
    fused = [tiling for tiling in task.space.tilings if "subgroup" in tiling]
    costs = task.space.estimate(task.space.tilings).cost
    best = fused[task.space.estimate(fused).cost.argmin()]
    uncommon = {**fused[0], "workgroup": (16, 16, 0), "subgroup": (1, 1, 0), "threads": 64}
    uncommon |= {"mma_kind": "MFMA_F32_16x16x16_F16", "reduction": (0, 0, 17), "padding": (16, 16, 272)}
    for name, knobs in {"int8": best, "flux": uncommon}.items():
        spec = task.candidate(task.representative, task.space.config(knobs)).spec()
        (tmp_path / f"{name}.mlir").write_text(spec)

    command = [sys.executable, BENCHMARKS / "amd_winners.py", tmp_path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    development, held_out = (line.split()[1:5] for line in lines if line.startswith("all"))
    rank = (costs <= task.space.estimate([best]).cost[0]).sum()
    assert development == ["1", "100%", "100%", str(rank)] and held_out == ["1", "0%", "0%", "inf"]
