"""The indices that gathers and scatters are checked and timed on."""

import contextlib

import numpy as np
import pytest

from specmgr.core.numerics import index_values
from specmgr.core.records import DEFAULT
from specmgr.devices import open_device
from specmgr.generators.rules import Candidate
from specmgr.measure.buffers import Buffers

from support import models
from support.data_models import lookup, scatter

CAST = "%row = arith.index_cast %own : i32 to index"


def indexed(text, target="gfx942", **selection):
    """Return the one dispatch that has indices, and their tensor."""
    dispatches = models.read(text, target, **selection).dispatches
    [found] = [(d, t) for d in dispatches for t in d.launches[0].tensors if t.indices]
    return found


def values(text, **selection):
    _, tensor = indexed(text, **selection)
    return index_values(tensor.indices, tensor, 0)


def test_made_up_ids_are_spread_over_the_table():
    ids = values(lookup())
    assert len(set(ids)) == 64
    assert 0 <= ids.min() < 100
    assert 900 < ids.max() < 1000


@pytest.mark.parametrize(
    ("steps", "bounds"),
    [
        (["%c = arith.constant 3 : i32", "%own = arith.muli %id, %c : i32"], (334,)),
        (["%c = arith.constant 10 : i32", "%own = arith.addi %id, %c : i32"], (990,)),
        (["%c = arith.constant 32 : i32", "%own = arith.divsi %id, %c : i32"], (32_000,)),
        (["%c = arith.constant 500 : i32", "%own = arith.minsi %id, %c : i32"], (501,)),
        (["%c = arith.constant 700 : i32", "%own = arith.remsi %id, %c : i32"], (700,)),
        (["%j = arith.index_cast %column : index to i32", "%own = arith.addi %id, %j : i32"], (985,)),
        (
            [
                "%zero = arith.constant 0 : i32",
                "%size = arith.constant 1000 : i32",
                "%negative = arith.cmpi slt, %id, %zero : i32",
                "%wrapped = arith.addi %id, %size : i32",
                "%own = arith.select %negative, %wrapped, %id : i32",
            ],
            (1000,),
        ),
        (["%own = math.ctpop %id : i32"], ()),
    ],
)
def test_bounds_allow_for_the_arithmetic_on_an_index(steps, bounds):
    assert indexed(lookup("\n".join([*steps, CAST])))[1].indices.bounds == bounds


def test_a_scatter_repeats_positions_only_if_it_may():
    assert len(np.unique(values(scatter("true")).reshape(8, 2), axis=0)) == 8
    assert len(np.unique(values(scatter("false")).reshape(8, 2), axis=0)) < 8


def test_a_scatter_into_a_size_of_1_writes_each_row_inside_its_cache():
    dispatch, _ = indexed(scatter(), "cpu")
    artifact = models.compiled(Candidate(dispatch, DEFAULT), "cpu")
    _, tensor = indexed(scatter(), "cpu")
    assert tensor.indices.bounds == (1, 4096)
    with (
        contextlib.closing(open_device("cpu", 0, flushes=False)) as device,
        contextlib.closing(Buffers(device, dispatch)) as buffers,
        buffers.load(artifact) as run,
    ):

        def cache():
            buffers.expect(run)
            return np.frombuffer(b"".join(buffers.as_reference().outputs[0]), np.float32).reshape(4096, 64)

        buffers.fill_inputs()
        buffers.reset_outputs()
        before = cache()
        run()
        assert (cache() != before).any(axis=1).sum() == 8
