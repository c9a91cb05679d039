import functools
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from specmgr.api import Options, Timing, tune
from specmgr.iree.pipeline_options import available_options
from specmgr.measure import reference
from specmgr.measure.reference import reference_names
from specmgr.tuning.policy import POLICY
from specmgr.tuning.run import open_run

from support.doubles import build_library
from support.models import write
from support.paths import NO_REFERENCE, NO_TRITON, ROOT

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "slow":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared():
    """Other projects' models and specs, which are kept beside the repository and not in it."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("there is no shared/ folder beside the repository")
    return folder


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def triton_only_on_request(request, monkeypatch):
    """Most tests are about IREE's own configs, so only those that are marked `triton` can import it."""
    if not request.node.get_closest_marker("triton"):
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.setenv("PYTHONPATH", str(NO_TRITON), prepend=":")


@pytest.fixture
def cli(tmp_path):
    """Run `specmgr` in a scratch folder, and check its exit status."""

    def run(*arguments, status=0, stdin=None, folder=tmp_path):
        command = [sys.executable, "-m", "specmgr", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


class HipDouble:
    """Controls the HIP double of every process that starts from now on. See doubles/hip_double.c."""

    def __init__(self, monkeypatch, log):
        self._monkeypatch = monkeypatch
        self._log = log
        self.set(log=log)
        monkeypatch.setattr(reference, "reference_names", lambda source, backend: [])
        monkeypatch.setenv("PYTHONPATH", str(NO_REFERENCE), prepend=":")

    def compute(self):
        """Have f32 matmuls give their true results, and runs in this process compare those with a reference."""
        self.set(compute=1)
        self._monkeypatch.setattr(reference, "reference_names", reference_names)

    def set(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"DOUBLE_{name.upper()}", str(value))

    def calls(self, device=None):
        """Return what has been called since the last look."""
        lines = [line.split(" ", 2) for line in self._log.read_text().splitlines()]
        if device is None:
            self._log.write_text("")
        return [call for _, where, call in lines if device in (None, int(where))]


@pytest.fixture(scope="session")
def rocm_double(tmp_path_factory):
    pytest.importorskip("hip", reason="hip-python is for Linux on x86-64")
    root = tmp_path_factory.mktemp("rocm")
    build_library("hip_double.c", root / "lib/libamdhip64.so")
    build_library("hiprtc_double.c", root / "lib/libhiprtc.so")
    return root


@pytest.fixture
def hip(rocm_double, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(rocm_double))
    monkeypatch.delenv("IREE_HIP_DYLIB_PATH", raising=False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    return HipDouble(monkeypatch, tmp_path / "hip.log")


@pytest.fixture(scope="session")
def cuda_double(tmp_path_factory):
    pytest.importorskip("cuda.bindings", reason="cuda-bindings is for Linux")
    library = tmp_path_factory.mktemp("cuda") / "libcuda.so.1"
    build_library("cuda_double.c", library, "-Wl,-soname,libcuda.so.1,-Bsymbolic")
    library.with_name("libcuda.so").symlink_to(library)
    return library.parent


@pytest.fixture
def cuda(cuda_double, monkeypatch):
    """Give every process that starts from now on the GPU of doubles/cuda_double.c."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_double), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def run_tune(tmp_path):
    """Tune a model's text briefly, with its output and its store in a scratch folder.

    A busy machine can leave any race of whole models unsettled, so the warning about that is left out.
    """

    def run(text, target="gfx942", name="model.mlir", on_progress=lambda progress: None, **options):
        usual = {"search": "random", "trials": 6, "jobs": 1, "timing": Timing(warmup_ms=1, rep_ms=10)}
        files = {"output": tmp_path / "spec.mlir", "db": tmp_path / "trials.db"}
        settings = Options(target=target, **usual | files | options)
        result = tune(write(tmp_path, text, name), settings, on_progress=on_progress)
        return replace(result, warnings=tuple(w for w in result.warnings if "too noisy to be sure" not in w))

    return run


@pytest.fixture
def db(tmp_path):
    return tmp_path / "trials.db"


@pytest.fixture
def policy(monkeypatch):
    """Change some thresholds for the runs of this process."""
    return lambda **changes: monkeypatch.setattr(
        "specmgr.commands.tune.open_run", functools.partial(open_run, policy=replace(POLICY, **changes))
    )


@pytest.fixture
def only_options(monkeypatch):
    """Have `pipeline=True` try only these options. Lowering a model under all would take most of a test's time."""

    def allow(*names):
        def available(*arguments):
            return [option for option in available_options(*arguments) if option.name in names]

        monkeypatch.setattr("specmgr.tuning.pipeline.available_options", available)

    return allow
