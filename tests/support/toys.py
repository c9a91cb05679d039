"""Made-up dispatches and spaces, and whole runs that replay their times with no process."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from specmgr.core.calls import SizeUse
from specmgr.core.deadline import Deadline
from specmgr.core.files import Source
from specmgr.core.ops import Op, Operand
from specmgr.core.records import DEFAULT, IREE, Config, Dispatch, Launch, Tensor, Trial
from specmgr.iree.target import Chip, Target
from specmgr.measure.context import TuneContext
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.records import DispatchOutputs, Failure
from specmgr.measure.replay import Recorded, ReplayBuilder, ReplayCompiler, ReplayRunner
from specmgr.model.extract import Lowering
from specmgr.options import Options
from specmgr.search import create_strategy
from specmgr.search.space import Estimate, Space
from specmgr.specs.matcher import Matcher
from specmgr.tuning.plan import Plan
from specmgr.tuning.run import ChosenOptions, open_run
from specmgr.tuning.steps import tune_under
from specmgr.tuning.summary import conclude
from specmgr.tuning.task import Task, TaskState

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
GRID = [{"workgroup": (m, n), "reduction": (k,)} for m in SIZES for n in SIZES for k in SIZES]


def toy_space(tilings=GRID, fine=None):
    """Its estimate knows nothing, so only learning can help."""

    def estimate(points):
        return Estimate(np.ones(len(points)), {})

    def config(knobs):
        return Config(repr(sorted(knobs.items())), knobs=knobs)

    return Space(tilings, config, estimate, lambda tiling: fine or {}, tile_knobs=("workgroup", "reduction"))


def toy_time(knobs):
    sizes = np.log2([*knobs["workgroup"], *knobs["reduction"]])
    return (10 + np.abs(sizes - [5, 2, 6]).sum()) * (0.8 if knobs.get("lucky") == 2 else 1)


CHIP = Chip("hip", "gfx942")
DEFAULT_US = 100.0
WRONG = Recorded(failure=Failure("wrong_result", "element 0 differs"))


def toy_dispatch(name="a", calls=1, weights=(1.0,), **more):
    op = Op("linalg.generic", sizes=(64,), operands=(Operand("tensor<64xf32>", "f32", ((0,),)),))
    launches = tuple(Launch((size,), (), (), 0) for size in range(len(weights)))
    return Dispatch(name, calls, b"", name, (op,), 0, DEFAULT, launches, weights=weights, **more)


def dynamic_dispatch(name="a", rows=(64, 1), tuned=1, row_bytes=4, **more):
    """It is launched with each of these numbers of rows, and tuned at the first few."""
    launches = tuple(Launch((n,), (), (Tensor(0, 0, n * row_bytes, "f32", True, False),), 1) for n in rows)
    uses = tuple(SizeUse(f"{n}x8", index, 1, index < tuned) for index, n in enumerate(rows))
    return replace(toy_dispatch(name, weights=(1 / tuned,) * tuned, uses=uses, **more), launches=launches)


def toy_task(*members, tilings=GRID, **more):
    members = members or (toy_dispatch(),)
    return Task(members, Matcher({"op": f"toy.{members[0].name}"}), {IREE: toy_space(tilings)}, **more)


def toy_config(rows, columns=4, depth=64):
    """With 32 rows it is the fastest, at 10 us, and each step away by a factor of two adds 1 us."""
    return toy_space().config({"workgroup": (rows, columns), "reduction": (depth,)})


def toy_recording(dispatch, config):
    time_us = DEFAULT_US if config == DEFAULT else float(toy_time(config.knobs))
    return Recorded([time_us] * len(dispatch.launches))


def new_state(task, most_trials=None):
    return TaskState(task, {IREE: create_strategy("random", task.space, 0)}, most_trials)


def searched_state(task, *configs, recording=toy_recording):
    """Return the state of a search in which every member has tried the default and these configs."""
    state = new_state(task)
    for member in reversed(task.members):
        times = {config: recording(member, config).times_us[0] for config in (DEFAULT, *configs)}
        state.resume(member, [Trial(member.id, config, "ok", time_us) for config, time_us in times.items()])
    return state


@contextlib.contextmanager
def replay_context(dispatches, recording=toy_recording, compiler=ReplayCompiler, chip=CHIP, builders=1):
    model = compiler(Lowering((), Path(), tuple(dispatches), ((),), (), (), False, ()), recording)
    with contextlib.closing(
        Evaluator([ReplayBuilder(recording) for _ in range(builders)], [ReplayRunner()])
    ) as evaluator:
        target, device = Target(chip.backend, chip.arch), ReplayRunner.info
        lower, reference_of = lambda build: model, lambda dispatch: DispatchOutputs((), positive=False)
        yield TuneContext(Source("model.mlir"), target, chip, (), device, evaluator, lower, reference_of)


def replay_run(
    folder,
    tasks,
    recording=toy_recording,
    skipped=(),
    compiler=ReplayCompiler,
    run=None,
    chip=CHIP,
    **options,
):
    """Tune the tasks from a recording, with the spec and the store in `folder`.

    `run` may have `specs`, `on_progress`, a `policy`, and the deadline's `started`, `stop` and `hurry`.
    """
    members, run = [member for task in tasks for member in task.members], dict(run or {})
    plan = Plan(tuple(tasks), {dispatch.id: "it is a toy" for dispatch in skipped})
    usual = {"search": "random", "trials": 12, "db": folder / "trials.db", "output": folder / "spec.mlir"}
    settings, specs = Options(**usual | options), run.pop("specs", ())
    timing = {name: run.pop(name) for name in ("started", "stop", "hurry") if name in run}
    with (
        replay_context([*members, *skipped], recording, compiler, chip) as context,
        open_run(context, settings, specs, Deadline(settings.time_limit_s, **timing), **run) as opened,
    ):
        return conclude(opened, tune_under(opened, ChosenOptions(context.own, context.own), plan))
