"""Build the stand-ins in tests/doubles. As a script, this builds the forwarder: `doubles.py FOLDER`."""

import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "doubles"
# The environment of the oldest IREE has them in another folder of its path.
CUDA_HEADERS = list(filter(Path.is_dir, (Path(folder, "nvidia/cu13/include") for folder in sys.path)))


def build_library(source, library, *options):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-O3",
        *(f"-I{folder}" for folder in CUDA_HEADERS),
        SOURCES / source,
        "-o",
        library,
        *options,
    ]
    subprocess.run(command, check=True)
    return library


def build_forwarder(root, *options):
    """Make `root` a ROCM_PATH whose HIP runs on NVIDIA's driver."""
    library = root / "lib/libamdhip64.so"
    return build_library("hip_on_cuda.c", library, *options, "-l:libcuda.so.1", "-Wl,--no-undefined")


def install_profiler(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (tool := folder / "rocprofv3").write_text(f"#!{sys.executable}\n{(SOURCES / 'rocprofv3.py').read_text()}")
    tool.chmod(0o755)
    return tool


if __name__ == "__main__":
    build_forwarder(Path(sys.argv[1]), *sys.argv[2:])
