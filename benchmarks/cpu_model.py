"""Tune ResNet-18 with --pipeline on the CPU, and race it against untuned IREE, PyTorch and ONNX Runtime.

Stock `iree-compile` builds both of IREE's modules. This needs PyTorch, transformers, onnxscript and onnxruntime.
"""

import argparse
import functools
import time
from pathlib import Path

import onnxruntime
import psutil
import torch
from architectures import resnet18
from common import scratch
from models import export
from stock import Run, stock_runs

from specmgr.api import Options, tune
from specmgr.bench import interleave
from specmgr.core import stats

ROUNDS, SAMPLES = 41, 5
# The threads of PyTorch and of ONNX Runtime spin for a while after a call, which would slow the next contestant.
PAUSE_S = 0.3


def vendor_runs(folder: Path) -> dict[str, Run]:
    model, inputs = resnet18()
    torch.onnx.export(model, inputs, path := folder / "model.onnx", input_names=["image"], verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = psutil.cpu_count(logical=False)
    session, feed = onnxruntime.InferenceSession(path, settings), {"image": inputs[0].numpy()}
    return {
        f"PyTorch {torch.__version__}": lambda: model(*inputs),
        f"ONNX Runtime {onnxruntime.__version__}": lambda: session.run(None, feed),
    }


def turn(run: Run) -> list[float]:
    time.sleep(PAUSE_S)
    run()
    samples_ms = []
    for _ in range(SAMPLES):
        started = time.perf_counter()
        run()
        samples_ms.append((time.perf_counter() - started) * 1000)
    return samples_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=360, help="seconds")
    parser.add_argument("--graph", type=Path, help="the model, if it has been exported")
    options = parser.parse_args()
    with scratch() as folder:
        if not (graph := options.graph):
            export(resnet18(), graph := folder / "resnet18.mlir")
        files = {"output": folder / "spec.mlir", "db": folder / "trials.db"}
        result = tune(graph, Options(target="cpu", pipeline=True, budget_s=options.budget, **files))
        builds = {"IREE, untuned": None, "IREE, tuned": result.command}
        runs = vendor_runs(folder) | dict(zip(builds, stock_runs(graph, "cpu", builds.values()), strict=True))
    rounds = interleave([functools.partial(turn, run) for run in runs.values()], ROUNDS)
    times_ms = dict(zip(runs, map(stats.medians, rounds), strict=True))
    chosen = " + ".join(option.name for option in result.pipeline.options)
    print(f"On {result.device}, tuned in {result.elapsed_s:.0f} s, with {chosen or 'no options'}")
    print(f"{'':24}      ms  speedup over untuned IREE")
    for name, own_ms in times_ms.items():
        found = stats.compare(times_ms["IREE, untuned"], own_ms, stats.MODEL_MARGIN)
        paired_ms = stats.paired_time_us(times_ms["IREE, untuned"], own_ms)
        print(f"{name:24}{paired_ms:8.1f}  {found.speedup:.2f} ({found.low:.2f} to {found.high:.2f})")


if __name__ == "__main__":
    main()
