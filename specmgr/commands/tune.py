"""The `tune` command, for a model or for a file of a kernel library's commands."""

import contextlib
import hashlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from specmgr.commands.release_check import require_working_release
from specmgr.core.deadline import Deadline
from specmgr.core.errors import InputError
from specmgr.core.files import Source, StrPath, write_atomically
from specmgr.devices import find_devices, target_name
from specmgr.generators.iree.gpu.descriptors import PRETRAINED_BACKEND
from specmgr.iree.flags import checked_flags, named_target, with_flags
from specmgr.iree.target import Target
from specmgr.measure.context import TuneContext, open_context, selection_of, with_imported_data
from specmgr.model.importers import ImportedModel
from specmgr.model.library_commands import read_commands
from specmgr.model.library_commands.compiling import chip_warnings, library_flags, library_target
from specmgr.model.library_commands.problems import Library
from specmgr.model.open import Model, open_model
from specmgr.options import Options
from specmgr.results import Progress, TuneResult
from specmgr.search.cost_model import forest
from specmgr.search.space import KnobFilter
from specmgr.specs.build import Build
from specmgr.specs.read import open_specs, stage_of
from specmgr.specs.spec import Stage
from specmgr.store import Store
from specmgr.tuning.advice import uncovered_input_warnings
from specmgr.tuning.output import check_outputs, output_path, store_path
from specmgr.tuning.pipeline import tune_with_options
from specmgr.tuning.plan import check_knobs
from specmgr.tuning.run import ChosenOptions, Run, open_run
from specmgr.tuning.steps import tune_under
from specmgr.tuning.summary import conclude


def tune(
    model: Model,
    options: Options | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    stop: threading.Event | None = None,
    hurry: threading.Event | None = None,
    started: float | None = None,
    example_inputs: object = None,
    dynamic_shapes: object = None,
) -> TuneResult:
    """Tune a model, and write the spec if it is right and no slower.

    Setting `stop` ends the search early. What it has found by then is still confirmed, validated and written.
    Setting `hurry` does the same in as little time as it can, for a process that is about to be killed.
    The budget counts from `started`, a reading of `time.monotonic`, or else from now.
    A `torch.nn.Module` is exported with `example_inputs` and `dynamic_shapes`.
    """
    options = options or Options()
    signals = (stop or threading.Event(), hurry or threading.Event())
    deadline = Deadline(options.time_limit_s, started or time.monotonic(), *signals)
    require_working_release(runs=options.times_candidates)
    KnobFilter(options.knobs)  # One that is not well formed should not wait for the model to be read.
    on_progress(Progress("reading", 0.0))
    source = open_model(model, example_inputs, dynamic_shapes, trust=options.trust)
    options, specs = with_imported_data(options, source), _starting_specs(options)
    check_outputs(source, options)
    with (
        _context(source, options) as context,
        open_run(context, options, specs, deadline, on_progress) as run,
    ):
        tuning = tune_with_options(run) if options.pipeline else tune_under(run, _own_flags(run))
        return conclude(run, tuning)


def _starting_specs(options: Options) -> tuple[Source, ...]:
    specs = open_specs(options.specs) if options.specs else ()
    for spec in specs:
        if (stage := stage_of(spec)) is not Stage.TUNING:
            [flag] = Build().naming({stage: spec.name})
            raise InputError(f"{spec.name} is a {stage.noun}; give it after -- as {flag}")
    return specs


@contextlib.contextmanager
def _context(source: Source, options: Options) -> Iterator[TuneContext]:
    runs = options.times_candidates
    if not options.dry_run:  # A bad store should not wait for the model to be read.
        files = source.sources if isinstance(source, ImportedModel) else [source.name]
        Store(store_path(options), sources=files).close()
    selection = selection_of(options, assume_sizes=not runs)
    with open_context(source, options, selection, compiles=not options.dry_run, runs=runs) as context:
        if (
            options.search == "guided"
            and runs
            and (options.triton or context.target.backend != PRETRAINED_BACKEND)
        ):
            forest.preload(wait=context.evaluator.pauses_builders)  # It would disturb the first timings.
        yield context


def _own_flags(run: Run) -> ChosenOptions:
    own = run.context.own
    lowering = run.context.lower(own).lowering
    check_knobs(lowering.dispatches, run.context.chip, run.options)
    run.warnings += uncovered_input_warnings(lowering)
    return ChosenOptions(own, baseline=own)


_MIXED = (
    "{name} has both BOO's commands and fusilli's, so all are tuned under the flags of both; "
    "on this target a rule may then not match what fusilli compiles, which a file for each avoids"
)


def tune_commands(
    commands: StrPath,
    options: Options | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    stop: threading.Event | None = None,
    hurry: threading.Event | None = None,
    started: float | None = None,
) -> TuneResult:
    """Tune the problems in a list or a log of commands, into one spec. The rest is as for `tune`.

    The model that is made of them is written beside the spec, and the result's command names it.
    """
    options, started = options or Options(), started or time.monotonic()
    require_working_release(runs=options.times_candidates)
    log = read_commands(Source.open(commands))
    check_outputs(commands, options)
    own_flags = checked_flags(options.compiler_flags)
    if (name := target_name(options.target, own_flags)) == "auto":
        options, target = _on_this_machine(log.libraries, options)
        warnings = log.warnings
    else:
        target = Target.parse(name)
        warnings = (*log.warnings, *chip_warnings(Target.parse(named_target(own_flags) or name)))
    flags = library_flags(log.libraries, target)
    # fusilli's own flags leave BOO's dispatches as they are, but BOO's can change fusilli's.
    if "fusilli" in log.libraries and library_flags(["fusilli"], target) != flags:
        warnings += (_MIXED.format(name=log.name),)

    output, content = output_path(commands, options), _signed("\n".join(log.functions()).encode())
    is_stream = output.exists() and not output.is_file()  # It is /dev/null or a pipe.
    model = _model_path(output_path(commands, Options()) if is_stream else output, options)
    # A kernel's rule needs the library's very function, and fusilli may order its buffers otherwise than this model.
    triton = options.triton and "fusilli" not in log.libraries
    result = tune(
        Source(str(model), content),
        replace(options, output=output, compiler_flags=with_flags(flags, own_flags), triton=triton),
        on_progress=lambda update: on_progress(replace(update, warnings=(*warnings, *update.warnings))),
        stop=stop,
        hurry=hurry,
        started=started,
    )
    if options.times_candidates:
        write_atomically(model, content)
    return replace(result, warnings=(*warnings, *result.warnings))


def _on_this_machine(libraries: Collection[Library], options: Options) -> tuple[Options, Target]:
    """Resolve `auto` as the libraries would, so that candidates race against the default that their users run."""
    if options.ray not in (None, "local"):
        raise InputError("the libraries' flags depend on the chip, so name the cluster's with --target")
    chip, found = find_devices("auto", options.devices)
    asked = () if options.devices in (None, "all") else options.devices
    for ordinal, device in enumerate(found):
        if device.arch == chip.name and (not asked or ordinal in asked):
            if not (product := library_target(libraries, device)):
                break
            # With a product's name, a run would otherwise take the first device, whatever its chip.
            devices = options.devices if options.ray else options.devices or (ordinal,)
            return replace(options, target=product.name, devices=devices), product
    return options, chip


def _signed(body: bytes) -> bytes:
    """Put a line first which tells a model that specmgr wrote from one that has been edited since."""
    return (
        f"// Made by specmgr from commands. sha256 of the rest: {hashlib.sha256(body).hexdigest()}\n".encode()
        + body
    )


def _model_path(spec: Path, options: Options) -> Path:
    """Return the first of `NAME.commands.mlir`, `NAME.commands2.mlir` and so on that holds nothing of the user's."""

    def is_free(path: Path) -> bool:
        if any(
            other and os.path.realpath(other) == os.path.realpath(path)
            for other in (options.vmfb, options.db)
        ):
            return False
        if path.is_symlink() or not path.is_file():
            return not os.path.lexists(path)
        return (old := Source(str(path)).read()) == _signed(old.partition(b"\n")[2])

    stem, numbers = spec.stem.removesuffix(".spec"), itertools.chain([""], itertools.count(2))
    return next(filter(is_free, (spec.with_name(f"{stem}.commands{number}.mlir") for number in numbers)))
