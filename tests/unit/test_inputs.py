import numpy as np
import pytest

from specmgr.core.calls import Argument
from specmgr.core.deadline import seconds
from specmgr.core.errors import InputError
from specmgr.model import inputs
from specmgr.model.inputs import input_files, read_inputs

TOKENS = [Argument("i64", (-1, -1)), Argument("f32", (2,)), Argument("i32", None)]


def bind_inputs(function, arguments, texts):
    return inputs.bind_inputs(function, arguments, read_inputs(texts))


def test_inputs_in_iree_s_spellings(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(6).reshape(2, 3))
    ids, pair, scalar = bind_inputs("f", TOKENS, [f"@{tmp_path / 'ids.npy'}", "2xf32=[1.5 2]", "7"]).inputs
    assert (ids.shape, ids.data.tolist()) == ((2, 3), [[0, 1, 2], [3, 4, 5]])
    assert (pair.data.tolist(), scalar.shape, int(scalar.data)) == ([1.5, 2.0], None, 7)
    assert bind_inputs("f", TOKENS, ["2x2xi64=1"]).inputs[0].data.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["8x128xf32"], r"is 8x128xf32, but argument 0 of @f is \?x\?xi64"),
        (["8xi64"], "is 8xi64, but"),
        (["0x4xi64"], "is 0x4xi64, but"),
        (["1x1xi64", "3xf32"], "argument 1 of @f is 2xf32"),
        (["1x1xi64", "2xf32=1 2 3"], "3 values for 2 elements"),
        (["8,128"], "such as 8x128xi64"),
        (["7"], "is no tensor, but argument 0"),
        (["2x2xi4=1 2 3 4"], "as 2 hexadecimal digits"),
        (["1x1xi64=08"], "base 8"),
        (["1xi8=300"], "300 does not fit in i8"),
        ([f"9999x9999xi64=@{__file__}"], "bytes left"),
        ([f"@{__file__}"], "magic string"),
        (["@absent.npy"], "No such file"),
        (["1x1xi64"] * 4, "takes 3 arguments"),
    ],
)
def test_a_wrong_input_is_explained(texts, message):
    with pytest.raises(InputError, match=message):
        bind_inputs("f", TOKENS, texts)


def test_a_big_endian_array_is_refused_as_iree_refuses_it(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4, dtype=">f4"))
    with pytest.raises(InputError, match="big-endian"):
        read_inputs([f"@{tmp_path / 'a.npy'}"])


def test_an_output_buffer_takes_any_storage_that_is_large_enough():
    arguments = [Argument("f32", (2, 2), storage=True)]
    assert all(
        bind_inputs("f", arguments, texts).inputs[0].storage for texts in ([], ["&16xi8"], ["&2x2xf32=1"])
    )
    with pytest.raises(InputError, match="is 15xi8, but"):
        bind_inputs("f", arguments, ["&15xi8"])


def test_the_files_of_the_inputs_are_known():
    assert input_files(["@a.npy", "2xf32=+b", "*c.npy", "2xf32=1", "2xf32"]) == ["a.npy", "b", "c.npy"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), ("90s", 90), ("5m", 300), ("1h30m", 5400), ("1.5H", 5400), ("1m 30s", 90), ("250ms", 0.25)],
)
def test_durations(text, expected):
    assert seconds("--budget", text) == expected


@pytest.mark.parametrize("text", ["", "soon", "-5", "5d", "1h30", "nan", "m"])
def test_what_is_no_duration(text):
    with pytest.raises(InputError, match="like 90, 90s, 5m or 1h30m"):
        seconds("--budget", text)
