"""Tune a language model's prefill and decode step as one module, and race its decode step against `torch.compile`.

The model has the architecture of SmolLM2-135M, a static cache, and random weights in f16. Nothing is downloaded.
Stock `iree-compile` builds the tuned module, with the command that `tune --pipeline` printed. PyTorch runs the same
module after `torch.compile`, as a CUDA graph. Each step is waited for, and ends with the logits on the device.
This needs PyTorch and transformers. With no NVIDIA GPU both run on the CPU, in f32, which only tests the script.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from common import scratch
from kept_runs import tune
from models import graph_run, require_same_replays
from stock import Run, medians_us, stock_build
from torch.export.pt2_archive._package import package_pt2
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from specmgr.api import load
from specmgr.model.open import open_model

SMOLLM = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
PROMPT_TOKENS, NEW_TOKENS, CACHE_LENGTH = 64, 128, 256
INPUTS = {
    "prefill": (torch.arange(PROMPT_TOKENS)[None] * 3, torch.tensor([0])),
    "decode": (torch.tensor([[7]]), torch.tensor([PROMPT_TOKENS])),
}
LARGEST_ERROR = 0.05


class Step(TorchExportableModuleWithStaticCache):
    """Adds tokens to the cache from a position on, and returns the logits of the next token."""

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return super().forward(tokens, cache_position=position)[:, -1]


def build(sizes: dict[str, int], dtype: torch.dtype, device: str) -> Step:
    """The weights are the same on each call."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
    model.generation_config.cache_implementation = "static"
    return Step(model.to(device, dtype), batch_size=1, max_cache_len=CACHE_LENGTH).eval()


@torch.no_grad()
def export(step: Step, path: Path) -> None:
    programs = {name: torch.export.export(step, inputs) for name, inputs in INPUTS.items()}
    package_pt2(str(path), exported_programs=programs)


def tuned_run(result: dict, device: str) -> tuple[Run, np.ndarray]:
    """Return the decode step of the module that a run handed over, and its logits after the prefill."""
    imported = result["imported"]
    with scratch() as folder:
        (vmfb := folder / "model.vmfb").write_bytes(
            stock_build(Path(imported["mlir"]), result["target"], result["command"])
        )
        model = load(vmfb, parameters=imported["parameters"])
    prefill, decode = ([one.to(device) for one in inputs] for inputs in INPUTS.values())
    model.prefill(*prefill)
    return lambda: model.decode(*decode), model.decode(*decode).double().cpu().numpy().ravel()


@torch.no_grad()
def pytorch_run(step: Step, device: str) -> tuple[Run, np.ndarray]:
    """Return the compiled decode step, and its logits after the prefill."""
    prefill, decode = ([one.to(device) for one in inputs] for inputs in INPUTS.values())
    step(*prefill)
    compiled = torch.compile(step, dynamic=False, fullgraph=True)
    for _ in range(3):  # The libraries choose their kernels before the capture.
        logits = compiled(*decode).double().cpu().numpy().ravel()
    if device == "cpu":
        return torch.no_grad()(lambda: compiled(*decode)), logits
    return graph_run(compiled, decode), logits


def race(result: dict, step: Step, device: str) -> None:
    (tuned, logits), (compiled, expected) = tuned_run(result, device), pytorch_run(step, device)
    require_same_replays(tuned)
    tuned_us, compiled_us = medians_us([tuned, compiled])
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    print(
        f"On {'the CPU' if device == 'cpu' else torch.cuda.get_device_name()} with PyTorch {torch.__version__}"
    )
    print(f"{'':14} step in ms  tokens a second")
    for name, step_us in (("tuned", tuned_us), ("torch.compile", compiled_us)):
        print(f"{name:14} {step_us / 1000:10.3f} {1e6 / step_us:16.0f}")
    print(f"The logits differ by {error:.1e} of their norm")
    if not error <= LARGEST_ERROR:
        raise SystemExit("The tuned module is wrong")
    print(f"Tokens a second over torch.compile's: {compiled_us / tuned_us:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=240, help="seconds for the tuning")
    parser.add_argument("--layers", type=int, help="use this many layers")
    parser.add_argument("--tiny", action="store_true", help="use one narrow layer, to test the script")
    parser.add_argument(
        "--results", type=Path, help="keep the model and the run here, and use those that are here"
    )
    parser.add_argument("--export-only", action="store_true", help="only export the model, in f16")
    parser.add_argument(
        "--tune-only", action="store_true", help="leave the race to a later run with --results"
    )
    options = parser.parse_args()
    sizes = TINY if options.tiny else SMOLLM
    sizes = sizes | {"num_hidden_layers": options.layers or sizes["num_hidden_layers"]}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = "float16" if device == "cuda" or options.export_only else "float32"
    with scratch() as folder:
        kept, started = (options.results or folder).absolute(), time.monotonic()
        path = kept / f"decoder_{sizes['num_hidden_layers']}x{sizes['hidden_size']}_{kind}.pt2"
        if not path.exists():
            kept.mkdir(parents=True, exist_ok=True)
            export(build(sizes, getattr(torch, kind), "cpu"), path)
            print(f"Exported {path.name} in {time.monotonic() - started:.0f} s", flush=True)
        if options.export_only:
            return
        started = time.monotonic()
        open_model(path)  # The run finds the import in the cache, and has all of its budget for tuning.
        print(f"Imported in {time.monotonic() - started:.0f} s", flush=True)
        result = tune(path, options.budget, kept, pipeline=True, calls=("prefill", f"decode:{NEW_TOKENS}"))
        print(f"Tuned in {result['wall_s']:.0f} s, with {result['trials']} trials", flush=True)
        for option in result["pipeline"]["options"] if result["pipeline"] else ():
            print(f"  {option['name']}: {option['reason']}")
        for warning in result["warnings"]:
            print(f"  warning: {warning}", flush=True)
        if not options.tune_only:
            race(result, build(sizes, getattr(torch, kind), device), device)


if __name__ == "__main__":
    main()
