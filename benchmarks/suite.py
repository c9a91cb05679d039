"""Tune each GPU kernel of the suite, then race the result against the best known config and the vendor's library.

Needs an NVIDIA GPU, PyTorch and Triton.
"""

import argparse
import re
import statistics

import torch
from common import KERNELS, best_known, scratch, write_best_known_spec
from torch.nn import functional
from triton.testing import do_bench

from specmgr.api import ModelOptions, Options, bench, tune

# The matmuls write f32, as the kernels do. The convolution has no such form, so it writes f16, and swiglu is not fused.
VENDOR = {
    "mm": lambda a, b: torch.mm(a, b, **_widening(a)),
    "mmt": lambda a, b: torch.mm(a, b.mT, **_widening(a)),
    "bmm": lambda a, b: torch.bmm(a, b.mT, **_widening(a)),
    "conv": functional.conv2d,
    "sumsq": lambda x: torch.linalg.vector_norm(x, dim=1),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "attention": lambda *qkv: functional.scaled_dot_product_attention(*(x[None] for x in qkv)),
}


def _widening(operand: torch.Tensor) -> dict[str, torch.dtype]:
    return {} if operand.dtype == torch.float32 else {"out_dtype": torch.float32}


def vendor_us(kernel: str) -> float:
    signature = (KERNELS / f"{kernel}.mlir").read_text().partition("->")[0]
    inputs = [
        torch.rand(
            [int(size) for size in shape.split("x")], device="cuda", dtype=getattr(torch, f"float{bits}")
        )
        for shape, bits in re.findall(r"tensor<([\dx]+)xf(\d+)>", signature)
    ]
    kind = kernel.partition("_")[0]
    if kind == "conv":
        image, weights = inputs[0].permute(0, 3, 1, 2), inputs[1].permute(3, 2, 0, 1)
        inputs = [image, weights.contiguous(memory_format=torch.channels_last)]
    return 1000 * do_bench(lambda: VENDOR[kind](*inputs), return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(best_known()))
    parser.add_argument("--budget", type=float, default=30, help="seconds for each kernel")
    parser.add_argument(
        "--pipeline", action="store_true", help="tune with --pipeline, as Hopper's matmuls need"
    )
    parser.add_argument("--db", help="keep the trials here")
    options = parser.parse_args()
    print(
        f"{'kernel':28} trials  default    tuned    known   vendor  default/tuned  tuned/known  tuned/vendor"
    )
    gains, gaps = [], []
    for kernel in options.kernels:
        model = KERNELS / f"{kernel}.mlir"
        with scratch() as folder:
            db = options.db or folder / "trials.db"
            settings = Options(
                target="sm_80",
                budget_s=options.budget,
                output=folder / "tuned.mlir",
                db=db,
                fresh=True,
                pipeline=options.pipeline,
            )
            result = tune(model, settings)
            specs = [write_best_known_spec(kernel, folder / "known.mlir")]
            specs += [result.spec] if result.spec and not options.pipeline else []
            race = bench(model, specs, ModelOptions(target="sm_80", jobs=3), dispatches=True)
        default, known, *tuned_if_any = (found.median_us for found in race.results)
        tuned, vendor = (*tuned_if_any, default)[0], vendor_us(kernel)
        if options.pipeline:  # Options change the dispatches, so this is from the run's own last race.
            tuned = sum(dispatch.total_us for dispatch in result.dispatches)
        gains.append(default / tuned)
        if kernel.endswith("_f16"):
            gaps.append(tuned / vendor)
        trials = sum(result.dispatches[0].trials.values())
        print(
            f"{kernel:28} {trials:6} {default:8.1f} {tuned:8.1f} {known:8.1f} {vendor:8.1f} "
            f"{gains[-1]:14.2f} {tuned / known:12.3f} {tuned / vendor:13.2f}",
            flush=True,
        )
    print(
        f"On {race.device}, in microseconds. Geometric mean over the default: {statistics.geometric_mean(gains):.3f}"
    )
    if gaps:
        print(f"The f16 kernels take {statistics.geometric_mean(gaps):.2f} times the vendor's time")


if __name__ == "__main__":
    main()
