"""Compare specmgr's CUDA timer, and its HIP timer forwarded to CUDA, with Triton's do_bench on the same kernels.

Needs an NVIDIA GPU, the CUDA toolkit's headers, PyTorch and Triton.
"""

import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import torch
from common import matmul, read, scratch
from triton.testing import do_bench

from specmgr.bench import Timer, Timing
from specmgr.core.records import DEFAULT
from specmgr.devices import open_device
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Target
from specmgr.measure.buffers import Buffers
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.protocols import BuildSettings

SHAPES = [(512, 512, 256), (1024, 1024, 512), (2048, 2048, 1024), (4096, 2048, 2048), (4096, 4096, 4608)]
REPEATS = 3
TRITON_RUNS = 4  # Its median jumps between two values from run to run, so it takes more runs to pin down.


def build_forwarder(root: Path) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME") or Path(shutil.which("nvcc") or "").resolve().parent.parent)
    source = Path(__file__).parent.parent / "tests/doubles/hip_on_cuda.c"
    (root / "lib").mkdir()
    paths = [f"-I{toolkit}/include", f"-L{toolkit}/lib64/stubs"]
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, *paths, "-lcuda", "-o", root / "lib/libamdhip64.so"], check=True
    )
    os.environ["ROCM_PATH"] = str(root)


def rested(timer, *arguments, **options):
    """A GPU that is kept busy with large matmuls lowers its clock, by a few percent and at any moment."""
    time.sleep(0.25)
    return timer(*arguments, **options)


def main() -> None:
    with scratch() as folder:
        build_forwarder(folder)
        devices = {backend: open_device(backend, 0, flushes=False) for backend in ("cuda", "hip")}
        timers = {backend: Timer(device, Timing()) for backend, device in devices.items()}
        builder = LocalBuilder(
            BuildSettings("cuda", Target.parse("sm_80").flags, devices["cuda"].info.arch, 60)
        )
        stream = torch.cuda.ExternalStream(int(devices["cuda"]._stream))
        print("triton us  cuda/triton  hip/triton  spread:  triton     cuda      hip")
        for shape in SHAPES:
            (folder / "kernel.mlir").write_text(matmul(*shape))
            [dispatch] = read(folder / "kernel.mlir", "sm_80")[0].dispatches
            artifact, _ = builder.build(Candidate(dispatch, DEFAULT), final=True)
            buffers = Buffers(devices["cuda"], dispatch)
            buffers.fill_inputs()
            buffers.reset_outputs()
            times: dict[str, list[float]] = {"triton": [], "cuda": [], "hip": []}
            same = (artifact.code, artifact.kernels[0], buffers.launch, buffers._buffers)
            with (
                devices["cuda"].load(*same) as cuda,
                devices["hip"].load(*same) as hip,
                torch.cuda.stream(stream),
            ):
                cuda(), hip()
                for _ in range(REPEATS):
                    times["triton"] += [
                        1000 * rested(do_bench, cuda, return_mode="median") for _ in range(TRITON_RUNS)
                    ]
                    times["cuda"].append(statistics.median(rested(timers["cuda"].do_bench, cuda)))
                    times["hip"].append(statistics.median(rested(timers["hip"].do_bench, hip)))
            buffers.close()
            triton, *ours = (statistics.fmean(found) for found in times.values())
            spreads = "".join(f"{max(found) / min(found) - 1:9.2%}" for found in times.values())
            print(f"{triton:9.1f} {ours[0] / triton:12.4f} {ours[1] / triton:11.4f}{' ' * 8}{spreads}")
        builder.close()
    print(f"On {devices['cuda'].info.product}. Times are means of medians; a spread is their max over min.")


if __name__ == "__main__":
    main()
