"""Tune one GPU kernel at two sizes, and compare the peak host memory of all of specmgr's processes."""

from common import matmul, run_watching_memory, scratch

N, K = 4096, 256


def main() -> None:
    peaks = []
    for rows in (4096, 40960):
        with scratch() as folder:
            (model := folder / "kernel.mlir").write_text(matmul(rows, N, K))
            # Few compilers, since their memory would hide any growth.
            arguments = ["--trials", 16, "--jobs", 4, "--db", folder / "db", "-o", folder / "spec.mlir"]
            result, peak = run_watching_memory(["tune", model, *arguments])
        peaks.append(peak)
        tensors = 2 * K * (rows + N) + 4 * rows * N
        print(
            f"tensors {tensors >> 20} MiB: peak {peak >> 20} MiB (whole model: {result['model']['verdict']})"
        )
    print(f"On {result['device']}, the peak grew by {peaks[1] / peaks[0] - 1:.1%}")


if __name__ == "__main__":
    main()
