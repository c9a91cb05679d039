import numpy as np
import pytest

from specmgr.search.space import key

from support.kernels import KERNELS, build_knobs, task_of
from support.models import (
    MMT,
    contract,
    tasks,
)

ON_THE_CPU = [
    "f32",
    "unaligned",
    "dynamic",
    "matvec",
    "batched",
    "nhwc",
    "nchw",
    "depthwise",
    "softmax",
    "rows",
    "dilated",
    "attention",
    "masked",
    "decoding",
    "elementwise",
    "transposition",
]


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, target) for name in KERNELS for target in ("gfx942", "sm_80")]
    + [(name, "cpu") for name in ON_THE_CPU]
    + [
        (name, target) for name in ("f16", "attention", "rows") for target in ("gfx950", "gfx1100", "gfx1201")
    ],
)
def test_the_likeliest_config_takes_effect_and_compiles(name, target):
    task = task_of(name, target)
    tilings = task.space.tilings
    assert task.representative.kind == KERNELS[name][0]
    assert len({key(tiling) for tiling in tilings}) == len(tilings)
    estimate = task.space.estimate(tilings)
    assert np.isfinite(np.log([estimate.cost, *estimate.traits.values()])).all()
    artifact = build_knobs(task, tilings[estimate.cost.argmin()], target)
    assert artifact.code and (target == "cpu" or artifact.resources.registers > 0)


@pytest.mark.parametrize("target", ["gfx950", "sm_80"])
def test_every_fine_knob_changes_the_code(target):
    [task] = tasks(contract(MMT, "256x512xf16", "4096x512xf16", "256x4096xf32"), target, flush_denormals=True)
    tiling = next(
        t
        for t in task.space.tilings
        if t["workgroup"] == (128, 128, 0)
        and t["threads"] == 256
        and t["reduction"][2] == 2
        and "subgroup" in t
    )
    changes = [{name: value} for name, values in task.space.fine(tiling).items() for value in values[-2:]]
    usual = build_knobs(task, tiling, target).digest
    changed = {
        name for c in changes if build_knobs(task, {**tiling, **c}, target).digest != usual for name in c
    }
    assert changed == task.space.fine(tiling).keys()
    assert ("waves_per_eu" in changed) == ("prefetch" in changed) == (target != "sm_80")
