import pytest

from support.interpreted import interpreter


@pytest.fixture(scope="module")
def worker():
    """A process that runs kernels in Triton's interpreter."""
    pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        with interpreter() as started:
            started.start()
            yield started
