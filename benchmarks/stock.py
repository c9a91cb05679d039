"""Build a model with stock `iree-compile`, and time it by the host's clock, as its user would."""

import functools
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import read, scratch
from iree.compiler.tools.binaries import find_tool

from specmgr.api import load
from specmgr.bench import interleave
from specmgr.core import stats
from specmgr.devices.model_data import weight_indexes
from specmgr.devices.runtime import Runtime
from specmgr.iree.target import Target
from specmgr.model.extract import Lowering

ROUNDS, WARMUPS, SAMPLES = 15, 5, 15

Run = Callable[[], object]


def stock_build(model: Path, target: str, command: str | None) -> bytes:
    """Compile the model with the command that a run printed. None stands for the untuned model."""
    words = shlex.split(command)[:-2] if command else ["iree-compile", model, *Target.parse(target).flags]
    words[words.index("iree-compile")] = find_tool("iree-compile")
    return subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout


def stock_builds(model: Path, target: str, commands: Iterable[str | None]) -> list[bytes]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(functools.partial(stock_build, model, target), commands))


def stock_runs(model: Path, target: str, commands: Iterable[str | None]) -> list[Run]:
    """Compile the model with each command, and load it with synthetic weights and inputs."""
    return runtime_runs(read(model, target)[0], target, stock_builds(model, target, commands))


def runtime_runs(lowering: Lowering, target: str, modules: Iterable[bytes]) -> list[Run]:
    """Call modules in IREE's runtime, as `tune` does when it races them."""
    runtime = Runtime(Target.parse(target).backend, 0)
    runtime.provide_weights(weight_indexes(lowering.parameters, (), tameness=0))
    [bound] = runtime.bind([runtime.load(module) for module in modules], lowering.requests[0])
    runtime.prepare_to_time()
    return [call.run for call in bound]


def loaded_runs(lowering: Lowering, modules: Iterable[bytes], inputs: Sequence[object]) -> list[Run]:
    """Call modules through `load`, with the same synthetic weights."""
    runs = []
    with scratch() as folder:
        files = []
        for scope, index in weight_indexes(lowering.parameters, (), tameness=0).items():
            index.create_archive_file(str(path := folder / f"{scope}.irpa"))
            files.append(f"{scope}={path}")
        for module in modules:
            (vmfb := folder / "model.vmfb").write_bytes(module)
            runs.append(functools.partial(load(vmfb, parameters=files), *inputs))
    return runs


def medians_us(runs: Sequence[Run]) -> list[float]:
    """Time the runs in alternating rounds."""

    def turn(run: Run) -> list[float]:
        samples_us = []
        for _ in range(WARMUPS + SAMPLES):
            started = time.perf_counter()
            run()
            samples_us.append((time.perf_counter() - started) * 1e6)
        return samples_us[WARMUPS:]

    rounds = interleave([functools.partial(turn, run) for run in runs], ROUNDS)
    return [statistics.median(stats.medians(own)) for own in rounds]
