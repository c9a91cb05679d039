"""Export whole models from PyTorch, tune each with no compiler flags, and race it against PyTorch.

PyTorch runs as a CUDA graph, both as it is and after `torch.compile`. Stock `iree-compile` builds the tuned model, with
the command that `tune` printed. It is called through `load` on PyTorch's tensors, and also in IREE's own runtime.
All of them reuse their inputs, and poll for the end of each call.
The time outside the kernels is the rest of a call, once the profiler's durations of its kernels are taken off.
Exporting needs PyTorch and transformers, and no GPU. The race needs an NVIDIA GPU.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import torch
from architectures import ARCHITECTURES, CONVOLUTIONAL, NO_GRAPH, Example, build
from common import read, scratch
from kept_runs import tune
from stock import Run, loaded_runs, medians_us, runtime_runs, stock_builds

from specmgr.model.importers import import_object
from specmgr.results import DispatchResult, time_shares
from specmgr.search.cost_model.roofline import LARGE_SHARE

MAX_AUTOTUNE = "max-autotune-no-cudagraphs"
WARM_CALLS, PROFILED_CALLS = 200, 20


def export(example: Example, path: Path) -> None:
    """Import a model as `tune` does, and keep it without its weights, which specmgr then makes up."""
    path.write_bytes(import_object(*example, dynamic_shapes=None).read())


@torch.no_grad()
def pytorch_run(name: str, mode: str | None) -> Run:
    """`mode` is that of `torch.compile`, or None for no compiling. Its compile time depends on PyTorch's cache."""
    (model, inputs), started = build(name, "cuda"), time.monotonic()
    if mode:
        torch.compiler.reset()  # Otherwise the models would use up its limit of recompilations.
        model = torch.compile(model, dynamic=False, mode=mode)
    for _ in range(3):  # The libraries choose their kernels before the capture.
        model(*inputs)
    if mode == MAX_AUTOTUNE:
        print(f"{name}: max-autotune took {time.monotonic() - started:.0f} s to compile", flush=True)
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


def kernels_us(run: Run) -> float:
    """Return how long the GPU's kernels and copies take in one call, at the clocks that a steady load leaves it."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA],
        schedule=torch.profiler.schedule(wait=0, warmup=WARM_CALLS, active=PROFILED_CALLS, repeat=1),
        acc_events=True,
    ) as profile:
        for _ in range(WARM_CALLS + PROFILED_CALLS):
            run()
            profile.step()
    on_gpu = (one for one in profile.events() if one.device_type == torch.autograd.DeviceType.CUDA)
    return sum(one.device_time_total for one in on_gpu) / PROFILED_CALLS


def outside_kernels(run: Run, call_us: float) -> str:
    outside_us = call_us - kernels_us(run)
    return f"{outside_us:.0f} us ({outside_us / call_us:.0%})"


def require_same_replays(run: Run) -> None:
    """IREE makes the first call, and the later ones are replayed, each into new memory."""
    first, *later = (run() for _ in range(5))
    for results in later:
        torch.testing.assert_close(results, first, rtol=0, atol=0, equal_nan=True)


def race(name: str, graph: Path, results: Sequence[dict], max_autotune: bool) -> list[tuple[Run, float]]:
    """Time what each run handed over, and PyTorch, in one race.

    Return each run's model with its time, and then `torch.compile`'s. The untuned time is the run's own.
    """
    target = results[0]["target"]
    modules = stock_builds(graph, target, [result["command"] for result in results])
    lowering = read(graph, target)[0]
    runs = loaded_runs(lowering, modules, build(name, "cuda")[1])
    for run in runs:
        require_same_replays(run)
    modes = [None, "default", *[MAX_AUTOTUNE] * max_autotune]
    peers = [pytorch_run(name, mode) for mode in modes]
    all_us = iter(medians_us([*runs, *runtime_runs(lowering, target, modules), *peers]))
    times_us, in_iree_us = ([next(all_us) for _ in results] for _ in range(2))
    eager_us, compiled_us, *autotuned_us = all_us
    for result, tuned_us, own_us in zip(results, times_us, in_iree_us, strict=True):
        label, untuned_us = result["label"], result["model"]["baseline_us"]
        if untuned_us is None:
            print(f"{label:49} has no spec that was checked on the whole model")
        else:
            times = "".join(
                f"{us / 1000:9.3f}" for us in (untuned_us, own_us, tuned_us, eager_us, compiled_us)
            )
            ratios = (
                f"{tuned_us / eager_us:14.2f} {tuned_us / compiled_us:15.2f} {farthest_off(result):12.1f}"
            )
            print(f"{label:49}{times} {ratios} {result['wall_s']:8.0f}", flush=True)
        if result["pipeline"]:
            print("  options:", ", ".join(option["name"] for option in result["pipeline"]["options"]))
        for warning in result["warnings"]:
            print(f"  warning: {warning}", flush=True)
    for own_us in autotuned_us:
        print(f"  max-autotune: {own_us / 1000:.3f}, and tuned/max-autotune is {times_us[0] / own_us:.2f}")
    return [*zip(runs, times_us, strict=True), (peers[1], compiled_us)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    raced = [name for name in ARCHITECTURES if name not in NO_GRAPH]
    parser.add_argument("models", nargs="*", default=raced, help=", ".join(ARCHITECTURES))
    parser.add_argument(
        "--budget", type=float, nargs="+", default=[60], help="seconds for each model; several are raced"
    )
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
    parser.add_argument("--max-autotune", action="store_true", help="race that mode of torch.compile too")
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
        print(f"{'model':49}  untuned  in IREE    tuned  PyTorch compiled  {ratios}  seconds")
        ways = {"with": [True], "without": [False], "both": [True, False]}[options.triton]
        kept, races = options.results or folder, {}
        for name, path in graphs.items():
            results = [
                tune(path, budget, kept, options.pipeline, way) for budget in options.budget for way in ways
            ]
            races[name] = race(name, path, results, options.max_autotune)
    for name, own in races.items():  # This comes last, since the profiler leaves launches slower.
        tuned, compiled = outside_kernels(*own[0]), outside_kernels(*own[-1])
        print(f"{name}: outside the kernels are {tuned} of a tuned call, and {compiled} of torch.compile's")
    times = {name: [call_us for _, call_us in own] for name, own in races.items()}
    print(
        f"Geometric mean over torch.compile's time: {geometric_mean(own[0] / own[-1] for own in times.values()):.2f}"
    )
    gains = [own[1] / own[0] for name, own in times.items() if name not in CONVOLUTIONAL]
    if options.triton == "both" and gains:
        print(f"Over the transformers, Triton's kernels are {geometric_mean(gains):.2f} times faster")


if __name__ == "__main__":
    main()
