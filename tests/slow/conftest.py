import subprocess
import sys

import pytest

from specmgr.iree.target import Target

from support.interpreted import interpreter
from support.models import write
from support.runs import stock

LOADING = """
import ctypes
import numpy as np
from specmgr.api import load

def total(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name).value

model = load("model.vmfb")
"""


@pytest.fixture
def torch():
    """Importing PyTorch takes seconds, which collecting the quick tests should not."""
    module = pytest.importorskip("torch", reason="`make test-all` installs PyTorch")
    module.manual_seed(0)
    return module


@pytest.fixture(scope="module")
def worker():
    """A process that runs kernels in Triton's interpreter."""
    pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        with interpreter() as started:
            started.start()
            yield started


@pytest.fixture
def on_cuda(cuda, tmp_path, monkeypatch):
    """Run a script that has a text's `model` loaded on doubles/cuda_double.c, and the `total` of its counters."""
    monkeypatch.setenv("DOUBLE_AT_ONCE", "1")

    def run(text, script, *flags):
        flags = [*Target.parse("sm_80").flags, *flags]
        stock("iree-compile", write(tmp_path, text), *flags, "-o", tmp_path / "model.vmfb")
        subprocess.run([sys.executable, "-c", LOADING + script], cwd=tmp_path, check=True)

    return run
