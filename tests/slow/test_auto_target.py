"""Which chip and which device `--target auto` picks."""

import pytest

from specmgr.api import InputError, Options, tune
from specmgr.devices import find_devices
from specmgr.iree.target import Target, start_compiler
from specmgr.measure.local import LocalExecutor

from support.models import matmul, write


@pytest.fixture(autouse=True)
def no_nvidia_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def chosen(target="auto", devices=None):
    target, device = LocalExecutor().choose_devices(target, devices)
    return target.name, device.product


def test_the_chip_is_that_of_the_chosen_device(hip, tmp_path):
    hip.set(devices="gfx1103,Integrated,1;gfx1100,Card,1")
    assert chosen(devices=[1]) == chosen("gfx1100") == ("gfx1100", "Card")
    assert tune(write(tmp_path, matmul()), Options(devices=[1], dry_run=True)).target == "gfx1100"


def test_a_chip_that_iree_lacks_is_passed_over(hip):
    hip.set(devices="gfx1036,Integrated,1;gfx1100,Card,1")
    assert chosen() == ("gfx1100", "Card")
    hip.set(devices="gfx1036,Integrated,1")
    target, [cpu] = find_devices("auto")
    assert (
        target.name == "cpu" and "no AMD GPU is used, since IREE cannot compile for gfx1036" in cpu.warnings
    )


def test_no_other_chip_is_suggested_for_one_that_iree_lacks():
    with pytest.raises(InputError, match=r"'gfx1030'; .* --target cpu"):
        start_compiler(Target.parse("gfx1030"))


@pytest.mark.parametrize(("chip", "older"), [("sm_88", "sm_86"), ("sm_130", "sm_120")])
def test_an_nvidia_chip_that_iree_lacks_gets_an_older_one_s_code(chip, older):
    assert Target.for_device("cuda", chip).name == older
    start_compiler(Target.parse(older))[0].close()
    with pytest.raises(InputError, match=f"use {older}"):
        start_compiler(Target.parse(chip))
