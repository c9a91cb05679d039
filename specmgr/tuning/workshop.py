"""Set up what `tune` and `bench` work with: the model read into dispatches, and a pipeline to run them."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from specmgr import verify
from specmgr.compiler import Compiler
from specmgr.devices import resolve_target
from specmgr.devices.runtime import index_parameters
from specmgr.dispatch import Program, Selection, read_program
from specmgr.errors import InputError, WorkerError
from specmgr.evaluate import whole_model
from specmgr.evaluate.builder import BuildSettings
from specmgr.evaluate.machine import Machine
from specmgr.evaluate.pipeline import Pipeline
from specmgr.evaluate.runner import RunSettings
from specmgr.evaluate.stations import Site
from specmgr.evaluate.workload import memory_needed
from specmgr.files import Source
from specmgr.inputs import read_parameter_files
from specmgr.materialize import checked_flags
from specmgr.model import start_compiler
from specmgr.records import DeviceInfo, Dispatch
from specmgr.target import Chip, Target
from specmgr.tuning.options import ModelOptions
from specmgr.worker import Worker

# Compiling a whole model may take this many times the limit for one candidate.
_MODEL_TIMEOUTS = 120


@dataclass(frozen=True)
class Workshop:
    target: Target
    chip: Chip
    flags: tuple[str, ...]
    """All of the compiler's."""
    device: DeviceInfo | None
    """None where nothing is to run."""
    compiler: Worker[Compiler]
    """For the whole model. It alone ever holds the weights."""
    program: Program
    pipeline: Pipeline
    parameter_files: tuple[tuple[str, str], ...]
    model_timeout_s: float

    def model_job(self, modules: Sequence[bytes], timed: bool = True) -> whole_model.Job:
        program = self.program
        tolerance = verify.tolerance(program.dispatches)
        return whole_model.Job(
            tuple(modules),
            program.calls,
            program.other_calls,
            program.parameters,
            self.parameter_files,
            tolerance,
            timed,
        )

    def can_run(self, dispatch: Dispatch) -> bool:
        """Whether its sizes are known, and its tensors leave half of the device's memory free."""
        return bool(
            self.device
            and dispatch.launches
            and 2 * memory_needed(dispatch.launches[0]) <= self.device.memory_bytes
        )

    def check_memory(self, dispatches: Sequence[Dispatch]) -> None:
        for dispatch in dispatches:
            if (
                self.device
                and dispatch.launches
                and (needed := memory_needed(dispatch.launches[0])) > self.device.memory_bytes
            ):
                raise InputError(
                    f"{dispatch.name} needs {needed / 2**30:.1f} GiB for its tensors, but the "
                    f"{self.device.product} has {self.device.memory_bytes / 2**30:.1f} GiB; "
                    "use smaller sizes, or leave it out with --only"
                )


@contextlib.contextmanager
def open_workshop(
    source: Source,
    options: ModelOptions,
    selection: Selection,
    *,
    compiles: bool,
    runs: bool,
    max_spill_bytes: int = 0,
) -> Iterator[Workshop]:
    extra_flags, files = checked_flags(options.compiler_flags), read_parameter_files(options.parameters)
    index_parameters(files)  # A bad file should not turn up only after the search.
    with contextlib.ExitStack() as owned:
        site = owned.enter_context(contextlib.closing(_open_site(options)))
        try:
            chosen = site.choose_devices(options.target, options.devices) if runs else None
        except InputError:
            if (
                options.target.strip().lower() != "auto"
            ):  # A misspelt target should not be blamed on a missing GPU.
                start_compiler(Target.parse(options.target))[0].close()
            raise
        target, device = chosen or (resolve_target(options.target), None)
        compiler, chip = start_compiler(target, extra_flags)
        owned.enter_context(compiler)
        if device:
            _check_device(target, chip, device, options)
            chip = dataclasses.replace(chip, compute_units=device.compute_units)

        # The stations start now, so that they are ready by the time that the model has been read.
        flags = target.flags_with(extra_flags)
        building = BuildSettings(
            target.backend, flags, device.arch if device else chip.arch, options.compile_timeout_s
        )
        running = RunSettings(target.backend, options.timing, options.run_timeout_s)
        runners = site.runners(running) if runs else []
        builders = site.builders(building, options.jobs) if compiles else []
        pipeline = Pipeline(
            builders, runners, on_cpu=target.backend == "cpu", max_spill_bytes=max_spill_bytes
        )
        owned.enter_context(pipeline)

        folder = owned.enter_context(tempfile.TemporaryDirectory(prefix="specmgr-"))
        try:
            program = compiler.call(read_program, source, chip, selection, Path(folder, "lowered.mlirbc"))
        except WorkerError as error:
            raise InputError(
                f"IREE's compiler crashed on {source.name}: {' '.join(str(error).split())}"
            ) from error
        yield Workshop(
            target,
            chip,
            flags,
            device,
            compiler,
            program,
            pipeline,
            files,
            _MODEL_TIMEOUTS * options.compile_timeout_s,
        )


def _open_site(options: ModelOptions) -> Site:
    if options.ray is None:
        return Machine()
    from specmgr.evaluate.cluster import Cluster

    return Cluster(options.ray)


def _check_device(target: Target, chip: Chip, device: DeviceInfo, options: ModelOptions) -> None:
    def version(arch: str) -> int:
        return int(arch.removeprefix("sm_"))

    if (target.backend == "hip" and chip.arch != device.arch) or (
        target.backend == "cuda" and version(chip.arch) > version(device.arch)
    ):
        raise InputError(
            f"code for {target.name} does not run on this {device.product} ({device.arch}); "
            "use --target auto, or --compile-only"
        )
    if options.timing.timer == "rocprof" and target.backend != "hip":
        raise InputError(f"--timer rocprof is for AMD GPUs, and the target is {target.name}")
