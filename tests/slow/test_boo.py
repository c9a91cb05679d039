"""What specmgr makes of MIOpenDriver's commands, against what iree-turbine's BOO does, and the spaces of those ops."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from specmgr.core.files import Source
from specmgr.core.records import TRITON
from specmgr.generators.rules import emit_spec
from specmgr.iree.flags import named_values
from specmgr.options import Options
from specmgr.tuning.plan import make_plan

from support.command_kit import NDHWC, NHWC, aten, flags_of, gets_config, lowered, model_of
from support.models import compiled
from support.paths import ROOT
from support.spec_kit import compiler
from support.triton_models import kernels_given

SIZES = "-n 4 -c 64 -H 16 -W 24 -k 128"
VOLUME = "-n 2 -c 32 --in_d 6 -H 16 -W 16 -k 64 --pad_d 1 -p 1 -q 1 --spatial_dim 3"
COMMANDS = [
    f"convbfp16 {SIZES} -p 1 -q 1 -b 1 {NHWC}",
    f"convfp16 {SIZES} -p 1 -q 1 -u 2 -v 2 -g 2 -F 2",
    f"convbfp16 {SIZES} -y 1 -x 1 -u 2 -v 2 -F 2 {NHWC}",
    f"conv {SIZES} -y 3 -x 1 -p 2 -l 2 -g 4 -F 4",
    f"convfp16 {SIZES} -k 64 -g 64 -p 1 -q 1 -F 10 {NHWC}",
    f"convbfp16 {VOLUME} -F 4 {NDHWC}",
    "gemmfp16 --a_w 32 --a_h 64 --b_w 128 --transA 1",
    "gemm -k 96 -m 64 -n 64 -F 2",
    aten("addmm", np.empty(128), np.empty((64, 96)), np.empty((128, 96)).T, 1, 1),
    aten("bmm", np.empty((64, 4, 96)).swapaxes(0, 1), np.empty((4, 96, 128))),
]
FUSILLI_CONV = f"conv --bf16 {SIZES} -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -l 1 -j 1 {NHWC} --spatial_dim 2"
FUSILLI = [
    *(f"{FUSILLI_CONV} -F {mode}" for mode in (1, 2, 4)),
    "matmul -M 64 -N 128 -K 96 -B 4 --a_type f16 --b_type f16 --out_type f16 --transB --bias --bias_type f16",
]


@pytest.fixture(scope="module")
def boo(tmp_path_factory):
    """BOO's MLIR for each command, and its flags. Its imports stay out of this process."""
    if importlib.util.find_spec("iree.turbine") is None:
        pytest.skip("iree-turbine is not installed")
    folder = tmp_path_factory.mktemp("boo")
    script = [sys.executable, ROOT / "tests/support/run_boo.py", folder / "boo.json"]
    done = subprocess.run(script, input="\n".join(COMMANDS), text=True, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "boo.json").read_text())


def test_rules_tuned_on_the_commands_take_effect_on_what_boo_compiles(boo):
    """The installed BOO may have another preprocessing pass than the latest, so both sets of flags are tried."""
    assert {name for name, _ in named_values(boo["flags"])} == dict(named_values(flags_of(COMMANDS))).keys()
    for flags in dict.fromkeys([flags_of(COMMANDS), tuple(boo["flags"])]):
        worker, chip = compiler("gfx942", flags)
        ours = lowered(model_of(*COMMANDS), flags)
        theirs = [d for text in boo["sources"] for d in lowered(Source("boo.mlir", text.encode()), flags)]
        assert {d.fingerprint for d in ours} == {d.fingerprint for d in theirs}
        tasks = make_plan(ours, chip).tasks
        configs = {task: task.space.config(task.space.tilings[0]) for task in tasks}
        spec = emit_spec([task.rule(config) for task, config in configs.items()])
        wanted = {member.fingerprint: configs[task] for task in tasks for member in task.members}
        assert [d.name for d in theirs if not worker.call(gets_config, d, spec, wanted[d.fingerprint])] == []


@pytest.mark.triton
def test_kernels_written_for_the_commands_take_effect_on_what_boo_compiles(boo):
    flags = flags_of(COMMANDS)
    worker, chip = compiler("gfx942", flags)
    theirs = [d for text in boo["sources"] for d in lowered(Source("boo.mlir", text.encode()), flags)]
    tasks = [
        task for task in make_plan(lowered(model_of(*COMMANDS), flags), chip).tasks if TRITON in task.spaces
    ]
    configs = {task: task.spaces[TRITON].config(task.spaces[TRITON].likeliest) for task in tasks}
    spec = emit_spec([task.rule(config) for task, config in configs.items()])
    wanted = {member.fingerprint: configs[task].text for task in tasks for member in task.members}
    assert len(wanted) >= len(COMMANDS)
    got = {
        d.fingerprint: worker.call(kernels_given, d.module, spec)[0]
        for d in theirs
        if d.fingerprint in wanted
    }
    assert got == wanted


def test_fusilli_s_flags_leave_boo_s_dispatches_as_they_are():
    alone, mixed = (lowered(model_of(*COMMANDS), flags_of(lines)) for lines in (COMMANDS, COMMANDS + FUSILLI))
    assert [d.ops for d in alone] == [d.ops for d in mixed]


@pytest.mark.parametrize("lines", [COMMANDS, FUSILLI], ids=["BOO", "fusilli"])
def test_each_command_gets_a_space_whose_best_estimate_compiles(lines):
    flags = flags_of(lines)
    chip = compiler("gfx942", flags)[1]
    tasks = make_plan(
        lowered(model_of(*lines), flags), chip, Options(only=["convolution", "contraction"])
    ).tasks
    assert len({task.representative.name.partition("_")[0] for task in tasks}) == len(lines)
    for task in tasks:
        space = task.space
        best = space.tilings[space.estimate(space.tilings).cost.argmin()]
        assert space.size > 100
        assert compiled(task.candidate(task.representative, space.config(best)), "gfx942", flags).code
