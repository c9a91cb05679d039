"""The `tune` command: read the model, choose the compiler's options if asked to, and tune it under them."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from specmgr.compiler.release import SPLIT_SPEC_FLAG
from specmgr.context import TuneContext, open_context
from specmgr.cost_model import forest
from specmgr.database.store import Store
from specmgr.dispatch.extract import Selection
from specmgr.errors import InputError
from specmgr.frontend.model import Model, open_model
from specmgr.options import Options
from specmgr.release_check import require_working_release
from specmgr.results import Progress, TuneResult
from specmgr.spaces.descriptors import PRETRAINED_BACKEND
from specmgr.spaces.narrowing import KnobFilter
from specmgr.specs.read import is_split_spec, open_specs
from specmgr.tuner.imported_model import with_imported_data
from specmgr.tuner.output import check_outputs, output_path, store_path
from specmgr.tuner.plan import check_knobs, make_plan
from specmgr.tuning_run import TuningRun, VariantLostError
from specmgr.variants.choose import PipelineChoice, PipelineChooser
from specmgr.variants.halving import Clock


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
