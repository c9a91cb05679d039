"""Export whole models from PyTorch, tune each with no compiler flags, and race it against PyTorch's CUDA graph.

Stock `iree-compile` builds the tuned model, with the command that `tune` printed.
Exporting needs PyTorch, transformers and iree-turbine, and no GPU. The race needs an NVIDIA GPU.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import torch
from architectures import ARCHITECTURES, Example, build
from common import scratch
from stock import Run, flags_of, medians_us, stock_runs

from specmgr.api import Options, TuneResult, tune
from specmgr.cost_model.roofline import LARGE_SHARE
from specmgr.results import time_shares


def export(example: Example, path: Path) -> None:
    """The weights become external parameters, which specmgr makes up as it runs the model."""
    from iree.turbine import aot

    model, inputs = example
    aot.externalize_module_parameters(model, external_scope="model")
    aot.export(model, *inputs).save_mlir(path)


def pytorch_run(name: str) -> Run:
    model, inputs = build(name, "cuda")
    for _ in range(3):  # The libraries choose their kernels before the capture.
        model(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(*inputs)

    def run() -> object:
        graph.replay()
        torch.cuda.synchronize()
        return model, inputs  # The graph reads their memory, so they have to stay alive.

    return run


def farthest_off(result: TuneResult) -> float:
    """The largest ratio of time to floor among the dispatches that hold much of the tuned time."""
    shares = time_shares(result.dispatches)
    large = (d for d in result.dispatches if d.floor_us and shares.get(d.name, 0) > LARGE_SHARE)
    return max((d.time_us / d.floor_us for d in large), default=1)


def race(name: str, graph: Path, budget_s: float, pipeline: bool, folder: Path) -> None:
    files = {"output": folder / f"{name}.spec.mlir", "db": folder / f"{name}.db"}
    result = tune(graph, Options(budget_s=budget_s, pipeline=pipeline, fresh=True, **files))
    (folder / f"{name}.json").write_text(json.dumps(dataclasses.asdict(result), indent=1))
    model = result.model
    if model.tuned_us is None:
        print(f"{name:26} has no spec that was checked on the whole model")
    else:
        runs = [
            *stock_runs(graph, result.target, [flags_of(result.command, result.target)]),
            pytorch_run(name),
        ]
        tuned_us, vendor_us = medians_us(runs)
        times = "".join(f"{us / 1000:9.3f}" for us in (model.baseline_us, tuned_us, vendor_us))
        ratios = f"{model.speedup:14.2f} {tuned_us / vendor_us:14.2f} {farthest_off(result):12.1f}"
        print(f"{name:26}{times} {ratios} {result.elapsed_s:8.0f}", flush=True)
    for option in result.pipeline.options if result.pipeline else ():
        print(f"  {option.name}: {option.reason}")
    for warning in result.warnings:
        print(f"  warning: {warning}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ARCHITECTURES), help=", ".join(ARCHITECTURES))
    parser.add_argument("--budget", type=float, default=90, help="seconds for each model")
    parser.add_argument(
        "--graphs", type=Path, help="keep the exported models here, and use those that are here"
    )
    parser.add_argument("--results", type=Path, help="keep each model's spec, trials and result here")
    parser.add_argument("--pipeline", action="store_true", help="choose compiler options too")
    parser.add_argument("--export-only", action="store_true")
    options = parser.parse_args()
    with scratch() as folder:
        graphs = {name: (options.graphs or folder) / f"{name}.mlir" for name in options.models}
        for name, path in graphs.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                export(build(name, "cpu"), path)
        if options.export_only:
            return
        print(f"On {torch.cuda.get_device_name()} with PyTorch {torch.__version__}, in milliseconds")
        print(f"{'model':26}  untuned    tuned  PyTorch  untuned/tuned  tuned/PyTorch  tuned/floor  seconds")
        for name, path in graphs.items():
            race(name, path, options.budget, options.pipeline, options.results or folder)


if __name__ == "__main__":
    main()
