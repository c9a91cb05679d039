"""Set up what `tune` and `bench` work with: the target, the model's lowerings, and an evaluator."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from specmgr.core.calls import SCOPE
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import DeviceInfo, Dispatch, Flags
from specmgr.devices import resolve_target, runs_on, target_name
from specmgr.iree.flags import checked_flags
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.measure.buffers import memory_needed
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.local import LocalExecutor
from specmgr.measure.model_compiler import Lowerings
from specmgr.measure.protocols import BuildSettings, Executor, ModelCompiler, ParameterKeys, ReferenceOf
from specmgr.measure.records import RunSettings
from specmgr.measure.reference import References
from specmgr.measure.reference.dispatches import cpu_references
from specmgr.model.extract import Lowering, Selection
from specmgr.model.importers import ImportedModel
from specmgr.model.inputs import read_parameter_files
from specmgr.model.preview import Preview
from specmgr.options import ModelOptions, Options
from specmgr.results import CheckBasis
from specmgr.specs.build import Build

# Running a dispatch on the CPU may take this many times the limit for compiling a candidate.
_REFERENCE_TIMEOUTS = 2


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
    lower: Callable[[Build], ModelCompiler]
    """Lowers the model as a build does, once for each. The evaluator takes the candidates of every lowering."""
    reference_of: ReferenceOf
    parameter_keys: ParameterKeys = field(default_factory=dict)
    release: Callable[[Build], None] = lambda build: None
    """Stops a lowering, and frees what it holds."""
    lowerings_at_once: Callable[[], int] = lambda: 1
    preview: Callable[[], Preview | None] = lambda: None
    rewrite_spec: Callable[[], str | None] = lambda: None
    """Returns the model's rewrite spec, if it has anything to rewrite."""
    lower_ahead: Callable[[Build], None] = lambda build: None
    """Starts a variant's lowering, which `lower` then waits for, or `release` stops."""
    references: References | None = None
    """The outputs of the whole model that its builds are compared with. None where nothing is to run."""

    @functools.cached_property
    def own(self) -> Build:
        """The build with the target's flags and the user's, and no others."""
        return Build.of(self.flags).opened()

    @property
    def product(self) -> str | None:
        return self.device.product if self.device else None

    def for_this_machine(self, build: Build) -> Build:
        """Spell a saved build as a run does, in which this machine's CPU is `host`."""
        return replace(build, flags=self.chip.with_host_unnamed(build.flags))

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
        from specmgr.devices.model_data import parameter_keys

        keys = parameter_keys(files)
    options = replace(options, target=target_name(options.target, user_flags))
    with contextlib.ExitStack() as owned:
        executor = owned.enter_context(contextlib.closing(_open_executor(options)))
        target, device = (
            _choose(executor, options)
            if runs
            else (resolve_target(options.target, (), options.devices), None)
        )
        first, chip = start_compiler(target, user_flags)
        owned.enter_context(first)
        if device:
            _check_device(target, chip, device, options)
            chip = narrowed(chip, device)

        # Builders and runners start now, so that they are ready by the time that the model has been lowered.
        flags, backend = target.flags_with(user_flags), target.backend
        building = BuildSettings(
            backend, flags, (device or chip).arch, options.compile_timeout_s, has_device=runs
        )
        running = RunSettings(backend, options.timing, options.run_timeout_s)
        runners = executor.runners(running) if runs else []
        builders = executor.builders(building, options.jobs) if compiles else []
        spill_bytes = options.max_spill_bytes if isinstance(options, Options) else 0
        # Compilers take memory bandwidth and power from an integrated GPU, as they take cores from the CPU.
        on_cpu = backend == "cpu" or bool(device and device.integrated)
        evaluator = Evaluator(builders, runners, on_cpu=on_cpu, max_spill_bytes=spill_bytes)
        evaluator.warnings += device.warnings if device else ()
        owned.callback(evaluator.close)

        lowerings = Lowerings(source, chip, replace(selection, weight_files=keys), building, first)
        owned.callback(lowerings.close)
        limit_s = _REFERENCE_TIMEOUTS * options.compile_timeout_s
        references = owned.enter_context(contextlib.closing(References(source, backend, user_flags, keys)))
        yield TuneContext(
            source=source,
            target=target,
            chip=chip,
            flags=flags,
            device=device,
            evaluator=evaluator,
            lower=lowerings.lower,
            reference_of=owned.enter_context(cpu_references(backend, max(len(builders) // 2, 1), limit_s)),
            parameter_keys=keys,
            release=lowerings.release,
            preview=lowerings.preview,
            rewrite_spec=lambda: lowerings.rewrite_spec,
            lower_ahead=lowerings.lower_ahead,
            references=references if device else None,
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
    given = [value.given for call in lowering.requests[0] for value in call.inputs if not value.storage]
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


_AnyOptions = TypeVar("_AnyOptions", bound=ModelOptions)


def selection_of(
    options: ModelOptions, *, needs_one_function: bool = False, assume_sizes: bool = False
) -> Selection:
    return Selection(
        function=options.function,
        inputs=tuple(options.inputs),
        sizes=tuple(options.sizes),
        calls=tuple(options.calls),
        needs_one_function=needs_one_function,
        assume_sizes=assume_sizes,
    )


def with_imported_data(options: _AnyOptions, model: Source) -> _AnyOptions:
    """Add an imported model's weights. The user's own come first."""
    if not isinstance(model, ImportedModel):
        return options
    if model.archive and not _has_every_weight(options.parameters, model.archive):
        options = replace(options, parameters=[*options.parameters, f"{SCOPE}={model.archive}"])
    return options


def _has_every_weight(parameters: Sequence[str], archive: Path) -> bool:
    if not (files := [file for file in read_parameter_files(parameters) if file[0] == SCOPE]):
        return False
    from specmgr.devices.model_data import parameter_keys

    [wanted] = parameter_keys([(SCOPE, str(archive))]).values()
    return not wanted.difference(*parameter_keys(files).values())
