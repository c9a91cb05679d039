"""The `tune` command, for a model or for a file of a kernel library's commands."""

import contextlib
import hashlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import InputError
from specmgr.core.files import Source, StrPath, write_atomically
from specmgr.devices import resolve_target, target_name
from specmgr.generators.iree.gpu.descriptors import PRETRAINED_BACKEND
from specmgr.iree.flags import checked_flags, with_flags
from specmgr.iree.release import SPLIT_SPEC_FLAG
from specmgr.measure.context import TuneContext, open_context
from specmgr.model.extract import Selection
from specmgr.model.library_commands import library_flags, read_commands
from specmgr.model.open import Model, open_model
from specmgr.options import Options
from specmgr.results import Progress, TuneResult
from specmgr.search.cost_model import forest
from specmgr.search.space import KnobFilter
from specmgr.specs.read import is_split_spec, open_specs
from specmgr.store import Store
from specmgr.tuning.imported_model import with_imported_data
from specmgr.tuning.output import check_outputs, output_path, store_path
from specmgr.tuning.pipeline import PipelineChoice, PipelineChooser
from specmgr.tuning.pipeline.halving import Clock
from specmgr.tuning.plan import check_knobs, make_plan
from specmgr.tuning.run import TuningRun, VariantLostError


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
    options, started = options or Options(), started or time.monotonic()
    require_working_release(runs=options.times_candidates)
    KnobFilter(options.knobs)  # One that is not well formed should not wait for the model to be read.
    on_progress(Progress("reading", 0.0))
    source = open_model(model, example_inputs, dynamic_shapes)
    options, specs = with_imported_data(options, source), open_specs(options.specs) if options.specs else []
    check_outputs(source, options)
    output, runs = output_path(source, options), options.times_candidates
    if not options.dry_run:  # A bad store should not wait for the model to be read.
        Store(store_path(options)).close()
    if split := next(filter(is_split_spec, specs), None):
        raise InputError(f"{split.name} is a split spec; give it after -- as {SPLIT_SPEC_FLAG}={split.name}")
    selection = Selection(
        options.function, tuple(options.inputs), assume_sizes=not runs, sizes=tuple(options.sizes)
    )
    stop, hurry = stop or threading.Event(), hurry or threading.Event()
    with open_context(source, options, selection, compiles=not options.dry_run, runs=runs) as context:
        if options.search == "guided" and runs and context.target.backend != PRETRAINED_BACKEND:
            forest.preload(wait=context.evaluator.pauses_builders)  # It would disturb the first timings.

        def run(choice: PipelineChoice | None) -> TuneResult:
            under = replace(context, added=choice.added if choice else ())
            _refuse_embedded_spec(under)
            plan = make_plan(
                under.dispatches, context.chip, options.only, options.flush_denormals, options.knobs
            )
            return TuningRun(
                under, plan, options, output, specs, started, on_progress, stop, hurry, choice
            ).run()

        def goes_on() -> bool:
            on_progress(Progress("choosing", time.monotonic() - started, device=context.product))
            return not (stop.is_set() or hurry.is_set())

        if not options.pipeline:
            check_knobs(context.dispatches, context.chip, options)
            return run(None)
        clock = Clock(options.time_limit_s, lambda: time.monotonic() - started, goes_on, hurry.is_set)
        with contextlib.closing(PipelineChooser(context, options, output, clock)) as chooser:
            _refuse_embedded_spec(chooser.context)
            check_knobs(chooser.context.dispatches, context.chip, options)
            choice = chooser.choose(specs, started)
            try:
                return run(choice)
            except VariantLostError as error:
                return run(choice.withdrawn(str(error)))


def _refuse_embedded_spec(context: TuneContext) -> None:
    if context.compiler.lowering.embeds_spec:
        raise InputError(
            f"{context.source.name} has a spec embedded, which a new one would replace; "
            "tune the model as it was before, and give that spec with --spec"
        )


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
    """Tune the convolutions and matmuls in a file of commands, into one spec. The rest is as for `tune`.

    The model that is made of them is written beside the spec, and the result's command names it.
    """
    options, started = options or Options(), started or time.monotonic()
    require_working_release(runs=options.times_candidates)
    log = read_commands(Source.open(commands))
    check_outputs(commands, options)
    own_flags = checked_flags(options.compiler_flags)
    if options.ray not in (None, "local") and target_name(options.target, own_flags) == "auto":
        raise InputError("the libraries' flags depend on the chip, so name the cluster's with --target")
    flags = library_flags(log.libraries, target := resolve_target(options.target, own_flags))
    # fusilli's own flags leave BOO's dispatches as they are, but BOO's can change fusilli's.
    is_mixed = "fusilli" in log.libraries and library_flags(["fusilli"], target) != flags
    warnings = (*log.warnings, *[_MIXED.format(name=log.name)] * is_mixed)

    output, content = output_path(commands, options), _signed("\n".join(log.functions()).encode())
    is_stream = output.exists() and not output.is_file()  # It is /dev/null or a pipe.
    model = _model_path(output_path(commands, Options()) if is_stream else output, options)
    result = tune(
        Source(str(model), content),
        replace(options, output=output, compiler_flags=with_flags(flags, own_flags)),
        on_progress=lambda update: on_progress(replace(update, warnings=(*warnings, *update.warnings))),
        stop=stop,
        hurry=hurry,
        started=started,
    )
    if options.times_candidates:
        write_atomically(model, content)
    return replace(result, warnings=(*warnings, *result.warnings))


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
