"""The values that are made up for a whole model's inputs."""

import numpy as np

from specmgr.core.calls import Call, Input
from specmgr.devices.model_data import with_values


def test_taming_leaves_no_length_of_zero_and_keeps_tables_and_given_integers():
    call = Call("main", (Input("i64", (64,)), Input("i64", (2, 32)), Input("i64", (2,), np.array([0, 7]))))
    usual, tamed = ([one.data.tolist() for one in with_values(call, level).inputs] for level in (0, 1))
    assert (set(usual[0]), set(tamed[0])) == ({0, 1}, {1})
    assert tamed[1:] == usual[1:] and set(tamed[1]) == {0, 1} and tamed[2] == [0, 7]
