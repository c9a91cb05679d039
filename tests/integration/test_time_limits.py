"""No command waits for ever for the compiler."""

import os
import time

import pytest

from specmgr.api import InputError, SpecmgrError, check, materialize
from specmgr.core.worker import Worker

from support.models import matmul, write
from support.runs import spec_with


def sleep(state):
    time.sleep(60)


def test_a_call_that_states_no_limit_has_the_usual_one(monkeypatch):
    monkeypatch.setenv("SPECMGR_TIMEOUT", "100ms")
    with Worker(object) as worker, pytest.raises(SpecmgrError, match=r"after 0\.1 s.*SPECMGR_TIMEOUT"):
        worker.call(sleep)


@pytest.mark.parametrize("value", ["soon", "0"])
def test_a_bad_limit_is_refused_by_name(value, monkeypatch):
    monkeypatch.setenv("SPECMGR_TIMEOUT", value)
    with pytest.raises(InputError, match="SPECMGR_TIMEOUT"):
        Worker(object)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        lambda model, specs, **flags: check(specs, model=model, **flags),
        lambda model, specs, **flags: materialize(model, specs, target="gfx942", **flags),
    ],
    ids=["check", "materialize"],
)
def test_a_compiler_that_hangs_on_a_model_is_stopped(command, tmp_path, monkeypatch):
    model, spec = write(tmp_path, matmul()), write(tmp_path, spec_with(matmul(), 64), "spec.mlir")
    # The compiler waits for a reader as it dumps the dispatch to this pipe.
    os.mkfifo(tmp_path / "module_main_dispatch_0.mlir")
    monkeypatch.setenv("SPECMGR_TIMEOUT", "5s")
    with pytest.raises(SpecmgrError, match=r"hung on .*model\.mlir: no answer after 5 s"):
        command(model, [spec], compiler_flags=[f"--iree-hal-dump-executable-sources-to={tmp_path}"])
