"""Set up what `tune` and `bench` work with: the target, the model's lowerings, and an evaluator."""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from specmgr.core import numerics
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import DeviceInfo, Dispatch, Flags
from specmgr.devices import resolve_target, runs_on, target_name
from specmgr.iree.flags import checked_flags, with_flags
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.measure.buffers import memory_needed
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.local import LocalExecutor
from specmgr.measure.model_compiler import Lowerings
from specmgr.measure.protocols import (
    BuildSettings,
    Executor,
    ModelCompiler,
    ModelJob,
    ModelRace,
    ParameterKeys,
    RunSettings,
)
from specmgr.model.extract import Lowering, Selection
from specmgr.model.inputs import read_parameter_files
from specmgr.options import ModelOptions, Options
from specmgr.results import CheckBasis


@dataclass
class TuneContext:
    """The target, the compilers and the evaluator of one run."""

    source: Source
    target: Target
    chip: Chip
    flags: Flags
    """The compiler flags that all lowerings share: the target's and the user's."""
    device: DeviceInfo | None
    """None where nothing is to run."""
    evaluator: Evaluator
    lower: Callable[[tuple[str, ...]], ModelCompiler]
    """Lowers the model with more flags, once for each set. The evaluator takes the candidates of every lowering."""
    parameter_keys: ParameterKeys = field(default_factory=dict)
    added: Flags = ()
    """The flags of the lowering that is being worked on. With none, it is the one under the user's own flags."""
    release: Callable[[Flags], None] = lambda added: None
    """Stops a lowering, and frees what it holds."""
    lowerings_at_once: Callable[[], int] = lambda: 1

    @property
    def compiler(self) -> ModelCompiler:
        return self.lower(self.added)

    @property
    def all_flags(self) -> Flags:
        return with_flags(self.flags, self.added)

    @property
    def dispatches(self) -> tuple[Dispatch, ...]:
        return self.compiler.lowering.dispatches

    @property
    def product(self) -> str | None:
        return self.device.product if self.device else None

    @property
    def basis(self) -> CheckBasis:
        return check_basis(self.compiler.lowering, self.parameter_keys)

    @property
    def basis_warnings(self) -> list[str]:
        return list(unused_file_warnings(self.compiler.lowering, self.parameter_keys))

    def race_models(
        self, modules: Sequence[bytes], timed: bool = True, time_s: float = math.inf, slack: float = 1.0
    ) -> ModelRace:
        """Compare compiled models with the first of them, and race them if they agree. `slack` widens the tolerance."""
        own = self.compiler.lowering
        calling = (own.calls, own.other_calls, own.parameters, tuple(self.parameter_keys))
        job = ModelJob(tuple(modules), *calling, slack * numerics.tolerance(own.dispatches), timed, time_s)
        repeats = [call.repeats for call in own.calls if any(other.repeats > 1 for other in own.calls)]
        job = replace(job, weights=tuple([size.weight for size in own.sizes] or repeats))
        race = self.evaluator.on_device(lambda runner: runner.race_models(job))
        return race if own.sizes else replace(race, by_size=())

    def can_run(self, dispatch: Dispatch) -> bool:
        """Whether its sizes are known, and its tensors leave half of the device's memory free."""
        room = self.device.memory_bytes / 2 if self.device else 0
        return bool(dispatch.launches) and memory_needed(dispatch.launches[0]) <= room

    def check_memory(self, dispatches: Iterable[Dispatch]) -> None:
        for dispatch in (dispatch for dispatch in dispatches if dispatch.launches):
            if self.device and (needed := memory_needed(dispatch.launches[0])) > self.device.memory_bytes:
                raise InputError(
                    f"{dispatch.name} needs {needed / 2**30:.1f} GiB for its tensors, but the "
                    f"{self.device.product} has {self.device.memory_bytes / 2**30:.1f} GiB; "
                    "use smaller sizes, or leave it out with --only"
                )


@contextlib.contextmanager
def open_context(
    source: Source, options: ModelOptions, selection: Selection, *, compiles: bool, runs: bool
) -> Iterator[TuneContext]:
    """Choose the devices and start the workers. `compiles` and `runs` are about candidates."""
    user_flags, files = checked_flags(options.compiler_flags), read_parameter_files(options.parameters)
    keys: ParameterKeys = {}
    if files:  # A bad file should not turn up only after the search. IREE's runtime takes a second to import.
        from specmgr.devices.runtime import parameter_keys

        keys = parameter_keys(files)
    options = replace(options, target=target_name(options.target, user_flags))
    with contextlib.ExitStack() as owned:
        executor = owned.enter_context(contextlib.closing(_open_executor(options)))
        target, device = _choose(executor, options) if runs else (resolve_target(options.target), None)
        first, chip = start_compiler(target, user_flags)
        owned.enter_context(first)
        if device:
            _check_device(target, chip, device, options)
            chip = narrowed(chip, device)

        # Builders and runners start now, so that they are ready by the time that the model has been lowered.
        flags, backend = target.flags_with(user_flags), target.backend
        building = BuildSettings(backend, flags, (device or chip).arch, options.compile_timeout_s)
        running = RunSettings(backend, options.timing, options.run_timeout_s)
        runners = executor.runners(running) if runs else []
        builders = executor.builders(building, options.jobs) if compiles else []
        spill_bytes = options.max_spill_bytes if isinstance(options, Options) else 0
        # Compilers take memory bandwidth and power from an integrated GPU, as they take cores from the CPU.
        on_cpu = backend == "cpu" or bool(device and device.integrated)
        evaluator = Evaluator(builders, runners, on_cpu=on_cpu, max_spill_bytes=spill_bytes)
        evaluator.warnings += device.warnings if device else ()
        owned.callback(evaluator.close)

        lowerings = Lowerings(source, chip, selection, building, first)
        owned.callback(lowerings.close)
        yield TuneContext(
            *(source, target, chip, flags, device, evaluator, lowerings.lower, keys),
            release=lowerings.release,
            lowerings_at_once=lambda: min(lowerings.how_many_at_once(), options.jobs or sys.maxsize),
        )


def narrowed(chip: Chip, device: DeviceInfo) -> Chip:
    """Return the limits that both the compiler and the device keep to.

    IREE's table has one row for a family, so it gives an RTX 3090 the A100's shared memory.
    """
    return replace(
        chip,
        compute_units=device.compute_units,
        shared_memory_bytes=min(chip.shared_memory_bytes, device.shared_memory_bytes or sys.maxsize),
        max_threads=min(chip.max_threads, device.max_threads or sys.maxsize),
    )


def _open_executor(options: ModelOptions) -> Executor:
    if options.ray is None:
        return LocalExecutor()
    from specmgr.measure.ray import RayExecutor

    return RayExecutor(options.ray)


def _choose(executor: Executor, options: ModelOptions) -> tuple[Target, DeviceInfo]:
    try:
        return executor.choose_devices(options.target, options.devices)
    except InputError:
        # A misspelt target should not be blamed on a missing GPU.
        if options.target != "auto":
            start_compiler(Target.parse(options.target))[0].close()
        raise


def _check_device(target: Target, chip: Chip, device: DeviceInfo, options: ModelOptions) -> None:
    if not runs_on(chip, device):
        problem = f"code for {target.name} does not run on this {device.product} ({device.arch})"
        raise InputError(f"{problem}; use --target auto, or --compile-only")
    if options.timing.timer == "rocprof" and target.backend != "hip":
        raise InputError(f"--timer rocprof is for AMD GPUs, and the target is {target.name}")


def check_basis(lowering: Lowering, files: ParameterKeys) -> CheckBasis:
    wanted = {(parameter.scope, parameter.key) for parameter in lowering.parameters}
    counts = Counter[str]()
    for (scope, path), keys in files.items():
        found = wanted & {(scope, key) for key in keys}
        counts[path] += len(found)
        wanted -= found
    calls = lowering.calls[:1] if lowering.sizes else lowering.calls
    given = [value.given for call in calls for value in call.inputs if not value.storage]
    return CheckBasis(dict(counts), len(wanted), sum(given), len(given) - sum(given))


def unused_file_warnings(lowering: Lowering, files: ParameterKeys) -> Iterator[str]:
    counts = check_basis(lowering, files).weights_by_file
    for (_, path), keys in (entry for entry in files.items() if not counts[entry[0][1]]):
        if not lowering.parameters:
            advice = "the model loads none by name"
        elif named := next((parameter for parameter in lowering.parameters if parameter.key in keys), None):
            advice = f"write --parameters {named.scope + '=' if named.scope else ''}{path}"
        else:
            advice = f"the model's have names such as '{lowering.parameters[0].key}'"
        yield f"{path} gives none of the model's weights; {advice}"
