"""Export whole models from PyTorch, tune each with no compiler flags, and race it against PyTorch.

PyTorch runs as a CUDA graph, both as it is and after `torch.compile`.
Stock `iree-compile` builds the tuned model, with the command that `tune` printed.
Exporting needs PyTorch, transformers and iree-turbine, and no GPU. The race needs an NVIDIA GPU.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import torch
from architectures import ARCHITECTURES, CONVOLUTIONAL, Example, build
from common import scratch
from kept_runs import tune
from stock import Run, medians_us, stock_runs

from specmgr.results import DispatchResult, time_shares
from specmgr.search.cost_model.roofline import LARGE_SHARE


def export(example: Example, path: Path) -> None:
    """The weights become external parameters, which specmgr makes up as it runs the model."""
    from iree.turbine import aot

    model, inputs = example
    aot.externalize_module_parameters(model, external_scope="model")
    aot.export(model, *inputs).save_mlir(path)


@torch.no_grad()
def pytorch_run(name: str, compiled: bool) -> Run:
    model, inputs = build(name, "cuda")
    if compiled:
        torch.compiler.reset()  # Otherwise the models would use up its limit of recompilations.
        model = torch.compile(model, dynamic=False)
    for _ in range(3):  # The libraries choose their kernels before the capture.
        model(*inputs)
    return graph_run(model, inputs)


def graph_run(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Run:
    """Capture a call that has been warmed up as a CUDA graph, and return a function that replays it and waits."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(*inputs)

    def run() -> object:
        graph.replay()
        torch.cuda.synchronize()
        return model, inputs  # The graph reads their memory, so they have to stay alive.

    return run


def farthest_off(result: dict) -> float:
    """The largest ratio of time to floor among the dispatches that hold much of the tuned time."""
    dispatches = [DispatchResult(**fields) for fields in result["dispatches"]]
    shares = time_shares(dispatches)
    large = (d for d in dispatches if d.floor_us and shares.get(d.name, 0) > LARGE_SHARE)
    return max((d.time_us / d.floor_us for d in large), default=1)


def race(name: str, graph: Path, results: Sequence[dict]) -> list[float]:
    """Time what each run handed over, and PyTorch, in one race. Return the runs' times, and then `torch.compile`'s.

    The untuned time is the run's own.
    """
    target = results[0]["target"]
    runs = stock_runs(graph, target, [result["command"] for result in results])
    *times_us, eager_us, compiled_us = medians_us([*runs, pytorch_run(name, False), pytorch_run(name, True)])
    for result, tuned_us in zip(results, times_us, strict=True):
        label, untuned_us = result["label"], result["model"]["baseline_us"]
        if untuned_us is None:
            print(f"{label:49} has no spec that was checked on the whole model")
        else:
            times = "".join(f"{us / 1000:9.3f}" for us in (untuned_us, tuned_us, eager_us, compiled_us))
            ratios = (
                f"{tuned_us / eager_us:14.2f} {tuned_us / compiled_us:15.2f} {farthest_off(result):12.1f}"
            )
            print(f"{label:49}{times} {ratios} {result['wall_s']:8.0f}", flush=True)
        for option in result["pipeline"]["options"] if result["pipeline"] else ():
            print(f"  {option['name']}: {option['reason']}")
        for warning in result["warnings"]:
            print(f"  warning: {warning}", flush=True)
    return [*times_us, compiled_us]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ARCHITECTURES), help=", ".join(ARCHITECTURES))
    parser.add_argument("--budget", type=float, default=90, help="seconds for each model")
    parser.add_argument(
        "--graphs", type=Path, help="keep the exported models here, and use those that are here"
    )
    parser.add_argument("--results", type=Path, help="keep each run here, and use those that are here")
    parser.add_argument("--pipeline", action="store_true", help="tune with --pipeline")
    parser.add_argument(
        "--triton",
        choices=("with", "without", "both"),
        default="with",
        help="tune with Triton's kernels, with --no-triton, or in both ways for one race",
    )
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
        ratios = "tuned/PyTorch  tuned/compiled  tuned/floor"
        print(f"{'model':49}  untuned    tuned  PyTorch compiled  {ratios}  seconds")
        ways = {"with": [True], "without": [False], "both": [True, False]}[options.triton]
        kept, times = options.results or folder, {}
        for name, path in graphs.items():
            times[name] = race(
                name, path, [tune(path, options.budget, kept, options.pipeline, way) for way in ways]
            )
    print(
        f"Geometric mean over torch.compile's time: {geometric_mean(own[0] / own[-1] for own in times.values()):.2f}"
    )
    gains = [own[1] / own[0] for name, own in times.items() if name not in CONVOLUTIONAL]
    if options.triton == "both" and gains:
        print(f"Over the transformers, Triton's kernels are {geometric_mean(gains):.2f} times faster")


if __name__ == "__main__":
    main()
