"""Made-up models whose dispatches depend on the compiler's options, for whole runs of `tune` with no process."""

import contextlib
from dataclasses import replace
from pathlib import Path

from specmgr.core.ops import Operand
from specmgr.core.records import DEFAULT
from specmgr.iree.pipeline_options import OPTIONS
from specmgr.measure.records import Failure
from specmgr.measure.replay import Recorded
from specmgr.model.extract import Lowering

from support.toys import replay_context, toy_dispatch, toy_space, toy_time

FLAGS = {option.name: option.flags for option in OPTIONS if option.flags}


def kernel(name, default_us, tuned_us=None):
    """Its name holds its times. Every candidate takes about `tuned_us`, or else as long as the default."""
    dispatch = toy_dispatch(f"{name}_{default_us}_{tuned_us or 0}")
    operand = Operand(f"tensor<64xf32, {dispatch.name}>", "f32", ((0,),))
    roles = {"image": (), "m": (), "n": (0,)}
    op = replace(dispatch.op, kind="convolution", form="data_tiled", roles=roles, operands=(operand,))
    return replace(dispatch, ops=(op,))


def recording(dispatch, config):
    name, default_us, tuned_us = dispatch.name.split("_")
    if name == "crashing":
        return Recorded(failure=Failure("crash", "an illegal address"))
    if name.startswith("broken") and config == DEFAULT and not dispatch.baseline.is_repair:
        return Recorded(failure=Failure("compile_error", "out of stack"))
    if config == DEFAULT or tuned_us == "0":
        return Recorded([float(default_us)])
    return Recorded([float(tuned_us) * (1 + toy_time(config.knobs) / 1000)])


def options_on(flags):
    return {name for name, own in FLAGS.items() if set(own) <= set(flags)}


def stand_in(monkeypatch, chip, dispatches_under, compiler_under, splits=lambda on: 0, user_flags=()):
    """Have `tune` find a model whose dispatches and compiler are functions of the names of the options that are on."""

    def lower(build):
        added, on = tuple(flag for flag in build.flags if flag not in user_flags), options_on(build.flags)
        dispatches = tuple(replace(dispatch, flags=added) for dispatch in dispatches_under(on))
        lowering = Lowering(added, Path(), dispatches, ((),), (), (), False, (), splits(on), splits(on))
        return compiler_under(on)(lowering, recording)

    @contextlib.contextmanager
    def open_context(*_, compiles, runs):
        with replay_context([], recording, chip=chip) as context:
            yield replace(context, lower=lower, flags=user_flags, device=context.device if runs else None)

    monkeypatch.setattr("specmgr.generators.iree.build_space", lambda *_: toy_space())
    monkeypatch.setattr("specmgr.commands.tune.open_context", open_context)
