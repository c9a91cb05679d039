"""A whole model's PTX is assembled ahead of its race, and the module that is delivered keeps the PTX."""

import re

import pytest

from specmgr.iree.ptx import PTX_START, assemble_model, with_cubins
from specmgr.iree.vmfb import read_module

from support.models import matmul, whole_model


@pytest.fixture(scope="module")
def model():
    with whole_model(matmul(256, 256, 256), "sm_90", has_device=True) as compiler:
        return compiler.build(None)


def test_the_module_that_races_has_a_cubin_in_the_place_of_its_ptx(model):
    raced, [cubin] = with_cubins(model.vmfb, model.cubins), model.cubins.values()
    assert PTX_START in model.vmfb and PTX_START not in raced and len(raced) == len(model.vmfb)
    assert raced.index(cubin) == model.vmfb.index(PTX_START) and re.search(rb"-arch sm_90\b", cubin)
    assert read_module("raced", raced) == read_module("delivered", model.vmfb)


def test_ptx_stays_if_it_is_for_a_later_chip_or_shorter_than_its_cubin(model):
    [ptx] = model.cubins
    assert not assemble_model(model.vmfb.replace(b".target sm_80", b".target sm_90"), "sm_80")
    assert with_cubins(model.vmfb, {ptx: bytes(len(ptx) + 1)}) == model.vmfb
