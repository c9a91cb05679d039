"""Compile a whole model with a spec, and see what each dispatch got. This runs in a compiler's worker."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from specmgr.compiler import Compiler, find_ops, symbol_name
from specmgr.dispatch import configure
from specmgr.dispatch.executables import launched_function
from specmgr.dispatch.ops import applied_config, carries
from specmgr.errors import CompileError, WorkerError
from specmgr.records import DEFAULT, Config, Dispatch
from specmgr.worker import Worker


@dataclass(frozen=True)
class ModelBuild:
    vmfb: bytes | None = field(repr=False)
    fault: str | None
    """Why it did not compile, or which dispatch did not get the config that it was meant to."""
    elapsed_s: float


def build_model(
    worker: Worker[Compiler],
    lowered: Path,
    spec: str | None = None,
    expected: Sequence[tuple[Dispatch, Config]] = (),
    finish: bool = True,
    timeout_s: float | None = None,
) -> ModelBuild:
    """Unless `finish` is set, stop once the configs have been checked."""
    started = time.monotonic()
    try:
        vmfb, fault = worker.call(_build, lowered, spec, expected, finish, timeout_s=timeout_s)
    except CompileError as error:
        vmfb, fault = None, f"the model does not compile: {error.first}"
    except WorkerError as error:
        vmfb, fault = None, f"the compiler failed on the model: {' '.join(str(error).split())}"
    return ModelBuild(vmfb, fault, time.monotonic() - started)


def _build(
    compiler: Compiler,
    lowered: Path,
    spec: str | None,
    expected: Sequence[tuple[Dispatch, Config]],
    finish: bool,
) -> tuple[bytes | None, str | None]:
    module = configure(compiler, lowered.read_bytes(), spec)
    variants: Mapping[str, object] = {
        symbol_name(op): op.parent for op in find_ops(module, "hal.executable.export")
    }
    for dispatch, config in expected:
        function = launched_function(variants[dispatch.name], dispatch.name, dispatch.workload)
        if config != DEFAULT and not carries(function, config):
            return None, f"its rule did not take effect on {dispatch.name}"
        if config == DEFAULT and applied_config(function) != dispatch.default:
            return None, f"a rule also lands on {dispatch.name}, for which it was not checked"
    if not finish:
        return None, None
    compiler.run(module, "executable-configurations")
    return compiler.vmfb(module), None
