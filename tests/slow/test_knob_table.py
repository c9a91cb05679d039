"""The report's table of a config leaves out nothing in which two configs differ."""

import itertools
import random

import pytest

from specmgr.iree.configs import knob_tables
from specmgr.iree.knobs import config_parts

from support import special_models as special
from support.kernels import KERNELS
from support.models import MMT, contract, tasks

WIDE = contract(MMT, "256x512xf16", "4096x512xf16", "256x4096xf32")  # It has enough workgroups to reorder.
CASES = {
    f"{name} {target}": (KERNELS[name][1], target, ())
    for name in (
        "f32",
        "matvec",
        "nhwc",
        "nchw",
        "attention",
        "decoding",
        "softmax",
        "columns",
        "transposition",
    )
    for target in ("gfx942", "sm_80", "cpu")
    if (name, target) != ("columns", "cpu")
} | {
    "wide gfx950": (WIDE, "gfx950", ()),
    "wide sm_80": (WIDE, "sm_80", ()),
    "scaled": (special.mxfp4(), "gfx950", ()),
    "sort": (special.sort(64, 128), "gfx942", ()),
    "argmax": (special.argmax(), "gfx942", ()),
    "data tiled cpu": (KERNELS["f32"][1], "cpu", special.CPU_DATA_TILING),
    "data tiled gfx942": (KERNELS["f16"][1], "gfx942", special.GPU_DATA_TILING),
}


def is_set(value):
    return any(value) if isinstance(value, tuple) else bool(value)


@pytest.mark.parametrize("case", CASES)
def test_each_knob_in_which_two_configs_differ_has_a_row_that_differs(case):
    text, target, flags = CASES[case]
    found = tasks(text, target, flush_denormals=True, flags=flags, assume_sizes=True)
    assert found
    for space in (task.space for task in found):
        chance = random.Random(0)
        tilings = chance.choices(space.tilings, k=40)
        pairs = list(itertools.pairwise(tilings))
        pairs += (
            (t, {**t, name: value})
            for t in tilings[:8]
            for name, own in space.fine(t).items()
            for value in own
        )
        tables = knob_tables(space.config(knobs).text for pair in pairs for knobs in pair)
        for one, other in pairs:
            texts = [space.config(knobs).text for knobs in (one, other)]
            first, second = (tables[text] for text in texts)
            marked = {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}
            differing = {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}
            differing = {name for name in differing if is_set(one.get(name)) or is_set(other.get(name))}
            assert differing <= marked, (differing - marked, marked, one, other)


def test_the_configs_of_other_ops_are_in_the_table():
    [task] = tasks(KERNELS["softmax"][1], "gfx942")
    config = task.space.config(next(t for t in task.space.tilings if t["pipeline"] == "VectorDistribute"))
    [table] = knob_tables([config.text]).values()
    assert (annotations := config_parts(config.text)[1])
    assert {name.partition(":")[0] for name in table if ":" in name} == {f"op {a.op}" for a in annotations}


def test_a_config_that_is_empty_or_no_longer_parses_has_no_rows():
    assert knob_tables(["", "#iree_codegen.gone<1>"]) == {"": {}, "#iree_codegen.gone<1>": {}}
